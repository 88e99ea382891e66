"""`assert_gradients`."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.arguments import checked_seed
from checks.core.case import GIVEN
from checks.core.errors import UsageError, first_line, mentions
from checks.core.formats import narrow
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.differences.orders import Checked, Maps
from checks.differences.own_dtype import is_half
from checks.differences.real_map import Arrays, to_real
from checks.differences.rules import has_reverse_mode
from checks.differences.runs import topic_of
from checks.frameworks.model import Model
from checks.frameworks.subjects import model_of
from checks.gradients import scope
from checks.gradients.culprit import guilty_rule, origin_of_nan, rules_of, wrong_in_a_half_type
from checks.judge.due import Due, Item
from checks.report.report import Report

_LARGE = 120  # the largest magnitude of the edge case "large": beyond where eˣ overflows in float32
_FEW_ARGUMENTS = 4  # up to so many, each also takes an edge by itself
# What PyTorch says to a backward pass inside the function, or to the one that follows it.
_RUNS_BACKWARD_ITSELF = ("does not require grad", "backward through the graph a second time")


def assert_gradients(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    skip: str | Iterable[str] = (),
    order: int = 1,
    edges: bool = False,
    seed: int = 0,
) -> Report:
    """Raise AssertionError unless the derivatives of `fn(*args, **kwargs)`, up to `order`, agree with its own values.

    `fn` is a function or module of JAX or PyTorch. Its floating arguments are checked, and the parameters of every
    module that it is, takes or closes over. `skip` leaves some out, by name or by a pattern such as "*.bias".
    It is run in float64 where it can be, and in its own dtypes; a warning says what was concluded where it cannot. A
    check that could not be made raises too. `edges` also tries zeros, ties and large values in the same shapes.
    """
    __tracebackhide__ = True
    if not isinstance(order, int) or order < 1:
        raise UsageError(f"The order must be 1 or more, not {order!r}.")
    seed = checked_seed(seed)
    with model_of(fn, args, kwargs, closed_over=True) as whole, np.errstate(all="ignore"), _only_a_forward_pass(whole):
        whole.require_arrays()
        left_out = whole.left_out()
        skipped = scope.skipped(skip, whole.call.names, [*left_out.fixed, *left_out.out_of_reach])
        model, topic = whole.without(set(skipped)), topic_of(whole)
        maps, results = Maps(model, bool(left_out.conventions)), []
        orders = [Item(Quantity.GRAD.at_order(n), f"its derivative of order {n}") for n in range(1, order + 1)]
        due = Due(orders)
        if not any(y.size for y in maps.native.outputs) or not any(x.size for x in maps.given):
            raise UsageError(f"{model.name} takes or returns no floating-point element, so it has no gradient.")
        for case, arrays in itertools.chain([(GIVEN, maps.given)], _edges(maps) if edges else []):
            checked = list(maps.check(arrays, order, seed))
            for found in checked:
                quantity, seen = found.mode.at_order(found.order), _located(found, maps, arrays, seed)
                if seen.elements and not seen.verdict.is_fault:
                    seen = seen.but(gradients=tuple(model.call.names))
                results.append(topic.result(case, quantity, model.device, seen))
            if case == GIVEN:
                _settle(due, orders, checked, maps)
        looks_right = not any(result.verdict == Verdict.FAIL for result in results)
        hidden = wrong_in_a_half_type(maps, seed) if looks_right and is_half(maps.own_format) else None
        for seen in filter(None, [hidden, *scope.observations(skipped, left_out, maps.format_of_constants)]):
            results.append(topic.result(GIVEN, Quantity.GRAD, model.device, seen))
    results += [topic.result(GIVEN, item.quantity, model.device, seen) for item, seen in due.left() if looks_right]
    report = Report(results)
    if not report.ok:
        opening = "" if report.failures else f"The gradients of {model.name} could not be checked.\n"
        raise AssertionError(f"{opening}{report}")
    for note in report.notes:
        warnings.warn(f"{model.name}, case {note.case}: {note.message}", stacklevel=2)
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


def _settle(due: Due, orders: Sequence[Item], checked: Sequence[Checked], maps: Maps) -> None:
    """Forward mode will do for a function that has no other, such as a loop. But not if a rule is why it has none."""
    for order, item in enumerate(orders, 1):
        own = [found for found in checked if found.order == order and found.mode is not Quantity.VALUE]
        ran = [found for found in own if found.seen.verdict is not Verdict.UNSUPPORTED]
        if swamped := [found for found in ran if found.seen.kind is Kind.SWAMPED]:
            due.not_judged(item, swamped[0].seen.message)
        elif any(found.mode is Quantity.GRAD for found in ran) or (
            ran and not (order == 1 and _is_a_rule_to_blame(maps))
        ):
            due.judged(item)
        elif own:
            due.not_judged(item, own[0].seen.message)


def _is_a_rule_to_blame(maps: Maps) -> bool:
    """Whether one has no reverse mode, though its function has without it."""
    return any(
        rule.plain and has_reverse_mode(rule, rule.plain) and not has_reverse_mode(rule, rule.function)
        for rule in rules_of(maps)
    )


def _edges(maps: Maps) -> Iterator[tuple[str, Arrays]]:
    def large(x: np.ndarray) -> np.ndarray:
        return x * (_LARGE / np.abs(x).max(where=np.isfinite(x), initial=0)) if np.any(x) else x

    given, rng = maps.given, np.random.default_rng(0)
    changes: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "zeros": np.zeros_like,
        "zeros.some": lambda x: np.where(rng.random(x.shape) < 0.5, x, 0),
        "ties": np.ones_like,
        "large": large,
    }
    for name, change in changes.items():
        changed = [narrow(change(to_real(x)), x.dtype) for x in given]
        yield name, changed
        if name in ("zeros", "large") and 1 < len(given) <= _FEW_ARGUMENTS:
            yield from ((f"{name}.arg{i}", [*given[:i], changed[i], *given[i + 1 :]]) for i in range(len(given)))


def _located(found: Checked, maps: Maps, arrays: Arrays, seed: int) -> Observation:
    mode, order, seen = found
    if seen.verdict is not Verdict.FAIL or mode is Quantity.VALUE or seen.at:  # the judge's findings have their place
        return seen
    if (seen.kind, mode, order) == (Kind.NAN, Quantity.GRAD, 1):
        return seen.but(evidence=(*seen.evidence, *origin_of_nan(maps, arrays)))
    lines, cause = guilty_rule(maps, arrays, order, seed)
    return seen.but(evidence=(*seen.evidence, *lines), cause=seen.cause or cause)
