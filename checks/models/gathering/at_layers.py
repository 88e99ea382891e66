"""Gathers the arrays at the ports of layers. A port that does not fit is left out, and its layer's caller is judged."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.formats import is_floating
from checks.frameworks.layers import Crossing, Key, Port, Side, Visit
from checks.models.gathering.gathered import Gathered
from checks.models.gathering.options import CLOSE, Option, chosen
from checks.models.gathering.scales import Scales, scales_of

_ROWS_TRIED = 4  # of an array that may have its rows in another order


class AtLayers:
    def __init__(self, gathered: Gathered) -> None:
        self._gathered, self._numbers = gathered, gathered.numbers
        self._left_out: set[int] = set()  # the identities of the candidate's tables that follow from other integers
        self.other_integers: dict[Key, str] = {}  # a sentence for each layer of the reference that is given some
        self.scales: Scales | None = None  # until the first gradient has come

    def cross(self, crossing: Crossing, own: Any) -> None:
        gathered, port = self._gathered, crossing.port
        if crossing.passes and not self._gradients_add_up(port):
            return
        options = gathered.options(crossing, own, gathered.ways[port.visit])
        if crossing.passes and not self._has_the_same_loss(port, options, own):
            return
        if not own.ndim and len(options) > 1 and not crossing.passes:  # each rank has a loss of its own
            return
        option = chosen(options)
        if crossing.passes:  # from now on, one that never came is zero
            gathered.run.differentiable.add(Crossing(gathered.alignment.ports[port], crossing.passes[:-1]))
        elif option and self._has_the_same_meaning(port, option, own):
            gathered.align(port, option)
        else:
            return
        if option:
            gathered.keep(crossing, option, options, own)

    def _has_the_same_loss(self, port: Port, options: Sequence[Option], own: Any) -> bool:
        """Up to its scales. A function that takes gradients itself may use any loss. Then only its results count."""
        if self.scales is None and own.any():
            nearest = min(options, key=lambda one: one.distance, default=None)
            self.scales = scales_of(nearest, own, self._numbers) if nearest else Scales()
        is_its_own = self._gathered.layouts[port].pieces.calls[0].has_own_gradient
        return not is_its_own or bool(self.scales and self.scales.explain_all)

    def _gradients_add_up(self, port: Port) -> bool:
        """Whether those of the pieces make up the reference's. They need not, if the caller carries a layer's state."""
        gathered, differentiable = self._gathered, self._gathered.run.differentiable
        if port not in gathered.layouts or gathered.layouts[port].is_shared:
            return False
        split, calls, _ = gathered.layouts[port].pieces
        if split.tokens and (split.tokens.has_repeats or not split.tokens.others_are_padding):
            return False
        visit, reference = gathered.visit_at(port), gathered.alignment.reference
        aligned = [other for other in visit.ports if other in gathered.layouts]
        if split.tokens and len(split.tokens.sources) > 1:
            left = [other for other in visit.ports if other not in aligned and other.side is Side.INPUT]
            if any(Crossing(other) in reference.differentiable for other in left):
                return False
        if len(calls) > 1:
            ours = {gathered.own_port(other, calls[-1]) for other in aligned}
            left = [own for own in calls[-1].ports if own not in ours and own.side is Side.INPUT]
            if any(Crossing(own) in differentiable for own in left):
                return False
        return any(Crossing(own) in differentiable for call in calls if (own := gathered.own_port(port, call)))

    def _has_the_same_meaning(self, port: Port, option: Option, own: Any) -> bool:
        """Other positions need not be wrong: rotary ones may all be shifted. So only their effect is judged."""
        visit, recorded = self._gathered.visit_at(port), self._gathered.recorded(Crossing(port), option.layout.pieces)
        if port.side is Side.INPUT and not is_floating(own) and option.distance:
            self._note_other_integers(port, option.array, own)
            return False
        if port.side is Side.OUTPUT and port.visit in self.other_integers and self._makes_a_table(visit):
            self._left_out.update(map(id, recorded))
        return self._left_out.isdisjoint(map(id, recorded)) and not self._has_other_rows(option, own)

    def _makes_a_table(self, visit: Visit) -> bool:
        """Whether it has neither weights nor layers of its own."""
        leaves = self._gathered.alignment.reference.leaves
        return not visit.children and not any(leaf.module == visit.path for leaf in leaves)

    def _note_other_integers(self, port: Port, given: Any, own: Any) -> None:
        place = self._numbers.first(given != own)
        ours, theirs = (self._numbers.on_the_host(x[place]) for x in (given, own))
        self.other_integers[port.visit] = (
            f"{port.visit[0] or 'the model'} is given {ours} as its {port.name}{list(place)}, "
            f"where the reference has {theirs}"
        )

    def _has_other_rows(self, option: Option, own: Any) -> bool:
        """Whether a table has its tokens in an order of its own, as when they are sorted by their experts."""
        if own.ndim != 2 or not is_floating(own) or option.distance <= CLOSE:
            return False
        given, due = self._numbers.wide(option.array), self._numbers.wide(own)
        errors = self._numbers.on_the_host((abs(given - due) ** 2).sum(-1))
        worst = np.argsort(-errors)[:_ROWS_TRIED]
        worst = worst[errors[worst] > errors.max() * CLOSE]
        nearest = [float((abs(given - due[row]) ** 2).sum(-1).min()) for row in worst]
        return len(worst) > 1 and bool((nearest <= CLOSE**2 * errors[worst]).all())
