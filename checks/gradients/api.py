"""`assert_gradients`."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.arguments import checked_seed, parse_laws
from checks.core.case import GIVEN
from checks.core.errors import UsageError, first_line, mentions
from checks.core.formats import FLOAT64, Format, parse_precision
from checks.core.result import Observation, Result
from checks.core.words import Kind, Law, Quantity, Verdict
from checks.differences.orders import Checked, Maps
from checks.differences.own_dtype import is_half
from checks.differences.real_map import Arrays
from checks.differences.runs import topic_of
from checks.frameworks.model import Model
from checks.frameworks.subjects import meeting_for, model_of, on_each
from checks.gradients import described, on_ranks, scope, thresholds
from checks.gradients import edges as edge_cases
from checks.gradients.culprit import located, short_of_digits, wrong_in_a_half_type
from checks.judge.due import Due, Item
from checks.laws import floats, modes, of_a_model
from checks.laws.findings import Found
from checks.report.report import Report

# What PyTorch says to a backward pass inside the function, or to the one that follows it.
_RUNS_BACKWARD_ITSELF = ("does not require grad", "backward through the graph a second time")

Seen = tuple[str, Quantity, Observation]  # the name of a case, and what was seen of one quantity


def assert_gradients(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    skip: str | Iterable[str] = (),
    order: int = 1,
    edges: bool = False,
    seed: int = 0,
    precision: str | float | None = None,
    laws: bool | str | Iterable[str] = True,
) -> Report:
    """Raise AssertionError unless the derivatives of `fn(*args, **kwargs)`, up to `order`, agree with its own values.

    `fn` is a function or module of JAX or PyTorch. Its floating arguments are checked, and the parameters of every
    module that it is, takes or closes over. It is run in float64 where it can be, and in its own dtypes; a warning
    says what was concluded where it cannot. A check that could not be made raises too. If it uses collectives, every
    rank makes this call, and it is checked as one function of the arrays of all.

    Args:
      args: the arguments of one call. `arg` gives an array bounds or a structure, which are kept when it is moved.
      skip: arrays to leave out, by name or by a pattern such as "*.bias".
      edges: also try zeros, ties, large and small values, and both sides of each threshold, in the same shapes.
      precision: the relative error that the function is meant to have, such as a solver's tolerance. Or "tf32",
        "float16" or "bfloat16", if it is meant to work below its dtype's precision.
      laws: the laws in which the function must agree with itself, as under `vmap` or `checkpoint`. True is all of
        linearity, wanted, batching, staging, modes, sharding and capture.
    """
    __tracebackhide__ = True
    (args, kwargs), domains = described.plain((args, kwargs))
    meeting = meeting_for("assert_gradients", fn, args, kwargs)
    ranks = meeting and meeting.at_once()
    seed, declared, chosen = on_each(ranks, lambda: _options(order, seed, precision, laws))
    check = _Check(False, declared, order, edges, seed, chosen, ())
    alone = functools.partial(_results_of, fn, args, kwargs, domains, skip, check)
    if not ranks:
        return _required(alone())
    options = on_ranks.Options(domains, skip, declared, seed, asks_for_more=order > 1 or edges)
    return _required(on_ranks.results_of(ranks, fn, args, kwargs, options, alone))


def _results_of(
    fn: Callable[..., Any], args: Any, kwargs: Any, domains: Any, skip: str | Iterable[str], check: "_Check"
) -> list[Result]:
    """In one process."""
    with model_of(fn, args, kwargs, closed_over=True) as whole, np.errstate(all="ignore"), _only_a_forward_pass(whole):
        whole.require_arrays()
        left_out, (numbers, keywords) = whole.left_out(), whole.floats()
        skipped = scope.skipped(skip, whole.call.names, [*left_out.fixed, *left_out.out_of_reach, *keywords], numbers)
        model = described.inside(whole, domains).without(set(skipped))
        numbers = [name for name in numbers if name not in skipped]
        check = dataclasses.replace(check, has_conventions=bool(left_out.conventions), floats=numbers)
        try:
            maps, seen = check.on(model)
        except Exception:
            if (eager := model.without_jit()) is None:
                raise
            maps, seen = check.on(eager)
        judged = {name for *_, one in seen for name in (*one.gradients, one.argument)}
        constants = [name for name in (*numbers, *keywords) if name not in judged and name not in skipped]
        left_out = dataclasses.replace(left_out, fixed=[*left_out.fixed, *constants])
        seen += [(GIVEN, Quantity.GRAD, one) for one in scope.observations(skipped, left_out, maps, check.laws)]
        topic = topic_of(whole)
    return [topic.result(case, quantity, model.device, one) for case, quantity, one in seen]


def _options(order: int, seed: int, precision: Any, laws: Any) -> tuple[int, Format | None, Sequence[Law]]:
    if not isinstance(order, int) or order < 1:
        raise UsageError(f"The order must be 1 or more, not {order!r}.")
    return checked_seed(seed), parse_precision(precision), parse_laws(laws)


def _required(results: Sequence[Result]) -> Report:
    __tracebackhide__ = True
    report, name = Report(results), results[0].op
    if not report.ok:
        opening = "" if report.failures else f"The gradients of {name} could not be checked.\n"
        raise AssertionError(f"{opening}{report}")
    for note in report.notes:
        warnings.warn(f"{name}, case {note.case}: {note.message}", stacklevel=3)
    return report


@contextlib.contextmanager
def _only_a_forward_pass(model: Model) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not mentions(error, _RUNS_BACKWARD_ITSELF):
            raise
        raise UsageError(
            f"{model.name} runs a backward pass itself, which assert_gradients has to do. Give it a function that only "
            "returns the loss, without `.backward()` or an optimiser's step. If the loss is made of a gradient, call "
            f"`requires_grad_()` on its inputs and `autograd.grad` with `create_graph=True`.\n{first_line(error)}"
        ) from error


@dataclasses.dataclass(frozen=True)
class _Check:
    """What has been asked for."""

    has_conventions: bool
    declared: Format | None
    order: int
    edges: bool
    seed: int
    laws: Sequence[Law]
    floats: Sequence[str]  # the names of the Python floats among the positional arguments

    def on(self, model: Model) -> tuple[Maps, list[Seen]]:
        maps = Maps(model, self.has_conventions, declared=self.declared)
        if not any(y.size for y in maps.native.outputs) or not any(x.size for x in maps.given):
            raise UsageError(f"{model.name} takes or returns no floating-point element, so it has no gradient.")
        seen = list(self._against_its_values(maps))
        faults = [one for *_, one in seen if one.verdict.is_fault]
        if not any(one.kind is Kind.MISSING for one in faults):  # it has a gradient to try them on
            seen += [(one.law.value, one.quantity, one.seen) for one in self._by_its_laws(maps, not faults)]
        return maps, seen

    def _against_its_values(self, maps: Maps) -> Iterator[Seen]:
        """What finite differences show, and then what was due and could not be judged."""
        orders = [Item(Quantity.GRAD.at_order(n), f"its derivative of order {n}") for n in range(1, self.order + 1)]
        due, looks_right = Due(orders), True
        for case, arrays in itertools.chain([(GIVEN, maps.given)], edge_cases.cases(maps) if self.edges else []):
            checked = _checked(maps, arrays, self.order, self.seed)
            for found in checked:
                seen = located(found, maps, arrays, self.seed)
                if seen.elements and not seen.verdict.is_fault:
                    seen = seen.but(gradients=tuple(maps.model.call.names))
                looks_right &= seen.verdict is not Verdict.FAIL
                yield case, found.mode.at_order(found.order), seen
            if case == GIVEN:
                scope.settle(due, orders, checked)
        if self.edges and (passed_over := thresholds.arguments_of(maps)[1]):
            names = [maps.model.call.names[i] for i in passed_over]
            yield GIVEN, Quantity.GRAD, Observation.remark(f"Not checked: the thresholds of {scope.listed(names)}.")
        hidden = wrong_in_a_half_type(maps, self.seed) if looks_right and is_half(maps.own_format) else None
        if looks_right and maps.own_format == FLOAT64 and not maps.declared:
            hidden = short_of_digits(maps, self.seed)
        if hidden:
            yield GIVEN, Quantity.GRAD, hidden
        if looks_right:
            yield from ((GIVEN, item.quantity, seen) for item, seen in due.left())

    def _by_its_laws(self, maps: Maps, looks_right: bool) -> Iterator[Found]:
        """A wrong derivative would only show again in the other pairs of modes."""
        if self.laws:
            yield from of_a_model.results(maps.model, self.laws, maps.is_large, self.declared, self.seed)
        if Law.WANTED in self.laws:
            yield from floats.results(maps.model, self.floats, self.declared, self.seed)
        if Law.MODES in self.laws and self.order > 1 and looks_right:
            yield from modes.results(maps, self.seed, over_reverse_mode=False)


def _checked(maps: Maps, arrays: Arrays, order: int, seed: int) -> list[Checked]:
    """Where there is no reverse mode, a rule that cannot be transposed may be why. That is a fault."""
    try:
        checked = list(maps.check(arrays, order, seed))
    except Exception:
        if not (found := of_a_model.untransposable(maps.model)):
            raise
        return [Checked(Quantity.GRAD, 1, found.seen)]
    is_lacking = any((mode, n, seen.verdict) == (Quantity.GRAD, 1, Verdict.UNSUPPORTED) for mode, n, seen in checked)
    if is_lacking and arrays is maps.given and (found := of_a_model.untransposable(maps.model)):
        return [*checked, Checked(Quantity.GRAD, 1, found.seen)]
    return checked
