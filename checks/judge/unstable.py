"""A second look at a judgement, where a user's reference is so unstable that its own wobble says little.

There, a kernel is held to what the problem allows. One that misses that only as the reference does gets a note.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.case import EXAMPLE, GIVEN, SWEEP
from checks.core.formats import FLOAT64, is_floating
from checks.core.result import Observation
from checks.core.words import Quantity
from checks.frameworks.backend import HOST
from checks.judge import accuracy, rules, samples, scatter
from checks.judge.controls import AsWritten
from checks.judge.judgement import AS_THE_REFERENCE, Judgement
from checks.judge.marking import summarise
from checks.judge.marks import Drawn, Mark, Marked
from checks.judge.samples import SAMPLE
from checks.judge.summary import Summary
from checks.judge.verdict import judge
from checks.oracles.screen import Look, Screen
from checks.program.origin import origin_of
from checks.program.step import Tag
from checks.truth import stability
from checks.truth.expected import Expected
from checks.truth.noise import DRAWS
from checks.truth.stability import FAR, ROUGHEST, Stability
from checks.truth.tolerance import Units
from refops.toolkit import TEXTBOOK

_MOST_EXACT_IF_GENERATED = 2**7  # elements of each of a run's many cases
_MOST_FETCHED = 2**24  # elements of a case that mixes them, and that the host takes over from a device
_WORTH_A_REMARK = 64  # times the cap. The formula then loses three digits more than the problem does.
_DUE = 2  # times the problem's own wobble, for an unstable element. A half type has few units, and keeps the cap.
_LESS_STABLE = 8  # times the reference's wobble: no kernel that rounds as it does is so far off
_NO_DIGITS = 4  # times the truth: a result that is off by more has none
_AS_FAR = 16  # times as far or as near as the reference's own error, for results with no digits
_NOTE = "Further off than the problem allows, but no less stable than the reference itself, whose formula cancels."


def reviewed(found: Judgement, as_written: AsWritten) -> Judgement:
    expected = found.expected
    if expected.spec.declared or not expected.reference.shows_its_steps:  # neither shows a formula of the user's
        return found
    if expected.is_assembled or found.is_misshapen or not found.counts.any():
        return found
    if not stability.may_be_unstable(expected) and not _may_have_a_rough_truth(found):
        return found
    with expected.backend.scope():
        if not stability.is_pointwise(expected):
            return _of_a_mixing_reference(found, as_written)
        if expected.backend is HOST and (expected.largest <= SAMPLE or expected.case.name == SWEEP):
            return _on_the_host(found, as_written) if _is_worth_a_look(found) else found
        if _may_have_a_rough_truth(found):
            found = _with_a_better_truth(found, as_written)
        if _is_the_users(expected) and stability.may_be_unstable(expected):
            return _by_its_suspects(found, as_written)
    return found


def remark_on(found: Judgement) -> Observation | None:
    """That the reference is unstable, and where."""
    if found.unstable is None:
        return None
    expected, where = found.unstable
    what = "The reference" if expected.quantity is Quantity.VALUE else "The reference's derivative"
    line = _line_to_blame(expected, where)
    return Observation.remark(
        f"{what} is unstable{f': {line} loses its digits' if line else ''} for some inputs. "
        "There, the tolerance is what the problem itself allows."
    )


def _line_to_blame(expected: Expected, where: np.ndarray) -> str:
    """The step that makes these elements unstable, and its place in the reference. The oracle's screen finds it."""
    if stability.is_pointwise(expected):
        expected = stability.sample_at(expected, np.flatnonzero(where)) or expected
    reference, operands = expected.reference, expected.operands
    backend = reference.backend_for(HOST, operands.arrays)
    screen: Any = Screen(backend, expected.computation.rules, Look.FOR_BLAME)
    with reference.on_one_thread(), HOST.scope(), TEXTBOOK(True):
        values = list(map(screen.argument, operands.flat()))
        results: list[Any] = reference.walk(backend, screen, expected.quantity, operands, values)
    blame = max((y.blame for y in results if y.blame), key=lambda one: one.gain, default=None)
    if blame is None:
        return ""
    origin = origin_of(blame.step, "", ("", 0))
    return f"{blame.step.name} at {origin.file}:{origin.line}" if origin.file else blame.step.name


def _is_the_users(expected: Expected) -> bool:
    return bool(expected.case.families & {EXAMPLE, GIVEN})


def _may_have_a_rough_truth(found: Judgement) -> bool:
    """A float64 kernel may be closer to the true result than the library is that the truth is computed with."""
    return found.expected.precision.compute == FLOAT64 and bool(found.counts[Mark.INACCURATE])


def _is_worth_a_look(found: Judgement) -> bool:
    """At a pointwise result. One that cannot miss is looked at only for the remark, where formulas tend to cancel."""
    expected = found.expected
    if expected.case.families & {EXAMPLE, GIVEN, SWEEP} or found.has_failures:
        return True
    if expected.case.families & {"small", "large"} and expected.quantity in (Quantity.VALUE, Quantity.GRAD):
        return True
    floor, least = stability.floor_of(expected), _DUE * expected.precision.eps
    pairs = zip(found.marked, expected.truth, strict=False)
    return any((abs(m.actual - y) > expected.precision.limit * (least * abs(y) + floor)).any() for m, y in pairs)


def _of_a_mixing_reference(found: Judgement, as_written: AsWritten) -> Judgement:
    """Sound kernels of stable references are spared all draws here."""
    expected = found.expected
    if expected.case.extreme:
        return found
    if expected.backend is not HOST:
        if not (_is_the_users(expected) and expected.largest <= _MOST_FETCHED and _is_blunt(found)):
            return found
        with HOST.scope():
            actual = [None if x is None else HOST.put(x) for x in found.actual]
            return _on_the_host(judge(actual, expected.on_the_host()), as_written)
    may_show = expected.has_drawn or ("large_mean" in expected.case.families and Tag.SUBTRACTS in expected.survey.tags)
    may_show = may_show and (expected.largest <= SAMPLE or _is_the_users(expected))
    if may_show or _may_have_a_rough_truth(found):
        return _on_the_host(found, as_written)
    for m, truth in zip(found.marked, expected.truth, strict=True):
        if m.drawn and is_floating(truth) and (abs(m.actual - truth) > stability.least_cap(expected, truth)).any():
            return _on_the_host(found, as_written)
    return found


def _is_blunt(found: Judgement) -> bool:
    """Whether the typical element of a value was allowed far more than a stable formula would be."""
    precision = found.expected.precision
    sharpest = 1 / (precision.limit * precision.eps * FAR * _WORTH_A_REMARK)
    for own, like in zip(found.summaries, found.expected.like, strict=True):
        is_known = own.reach > 0 or not precision.is_half or not own.has_power  # a half type may have had no draws
        if is_floating(like) and own.has_signal and is_known and own.reach < sharpest:
            return found.expected.quantity is Quantity.VALUE
    return False


def _with_a_better_truth(found: Judgement, as_written: AsWritten) -> Judgement:
    """Of a large pointwise result. If the truth is to blame for its worst failures, the others cannot be judged."""
    summaries = list(found.summaries)
    for sample in samples.of_the_worst(found):
        if sample.expected is None:
            return found
        with HOST.scope():
            after = _on_the_host(judge(sample.actual, sample.expected), as_written)
        if after.has_failures:
            return found
        for index, (own, new) in enumerate(zip(summaries, after.summaries, strict=True)):
            counts, cleared = own.counts.copy(), min(own.counts[Mark.INACCURATE], new.counts[Mark.PASS])
            counts[Mark.PASS], counts[Mark.INACCURATE] = counts[Mark.PASS] + cleared, counts[Mark.INACCURATE] - cleared
            summaries[index] = dataclasses.replace(own, counts=counts, units=new.units)
    for index, own in enumerate(summaries):
        counts = own.counts.copy()
        counts[Mark.NOT_HELD], counts[Mark.INACCURATE] = counts[Mark.NOT_HELD] + counts[Mark.INACCURATE], 0
        summaries[index] = dataclasses.replace(own, counts=counts)
    return dataclasses.replace(found, summaries=summaries, marked=())


def _by_its_suspects(found: Judgement, as_written: AsWritten) -> Judgement:
    """Of a large pointwise result."""
    precision = found.expected.precision
    for sample in samples.of_suspects(found, precision.limit * precision.eps * _DUE):
        if sample.expected is None:
            break
        with HOST.scope():
            before = judge(sample.actual, sample.expected)
            after = _on_the_host(before, as_written)
        if after is not before:
            each = enumerate(zip(found.summaries, before.summaries, after.summaries, strict=True))
            summaries = [_with_a_sample(whole, old, sample.in_the_whole(i, new)) for i, (whole, old, new) in each]
            is_excused = found.is_as_the_reference and not after.has_failures
            found = dataclasses.replace(found, summaries=summaries, marked=(), is_as_the_reference=is_excused)
            found = dataclasses.replace(found, unstable=found.unstable or after.unstable)
            found = found.needing([*found.allowances, *after.allowances])
    return found


def _with_a_sample(whole: Summary, before: Summary, after: Summary) -> Summary:
    counts = np.maximum(whole.counts - before.counts + after.counts, 0)
    is_as_it_was = whole.score > after.score and counts[int(whole.score)] > 0
    shown = whole if is_as_it_was else whole.at_the_place_of(after)
    units, has_power = max(whole.units, after.units), whole.has_power or after.has_power
    return dataclasses.replace(shown, counts=counts, units=units, has_power=has_power, waiver=after.waiver)


def _in_doubt(m: Marked, own: Stability, expected: Expected) -> np.ndarray:
    """The elements whose truth is to be computed exactly."""
    wanted = (own.doubt > 0) & ~m.having(Mark.NOT_HELD)
    if expected.precision.compute == FLOAT64 and is_floating(own.truth):
        wanted |= m.having(Mark.INACCURATE) & (abs(m.actual - own.truth) < ROUGHEST * abs(own.truth))
    if stability.is_pointwise(expected):  # an intermediate result may have left float64's range, or cancelled to zero
        is_lost = m.failing & np.isfinite(m.actual) & ~np.isfinite(own.truth)
        for x in expected.wide.arrays:
            is_lost &= np.isfinite(x)
        wanted |= is_lost
    return np.asarray(wanted)


def _on_the_host(found: Judgement, as_written: AsWritten) -> Judgement:
    expected, name = found.expected, found.expected.case.name
    pairs = zip(found.marked, found.summaries, strict=False)
    if not found.marked or any(m.failing.sum() != own.counts[Mark.INACCURATE :].sum() for m, own in pairs):
        return found  # an allowance has covered a whole array
    if stability.may_be_unstable(expected):
        stabilities = stability.stabilities_of(expected, doubts_all=name == SWEEP)
    else:
        stabilities = stability.as_it_is(expected)
    wanted = [_in_doubt(m, own, expected) for m, own in zip(found.marked, stabilities, strict=True)]
    if any(where.any() for where in wanted):
        most = SAMPLE if _is_the_users(expected) or name == SWEEP else _MOST_EXACT_IF_GENERATED
        stability.make_exact(expected, stabilities, wanted, [m.actual for m in found.marked], most)
    if not any(own.is_unstable.any() or own.is_exact.any() or own.doubt.any() for own in stabilities):
        return found
    return _marked_again(found, stabilities, wanted, as_written)


def _marked_again(
    found: Judgement, stabilities: Sequence[Stability], wanted: Sequence[np.ndarray], as_written: AsWritten
) -> Judgement:
    expected = found.expected.with_truth([own.truth for own in stabilities])
    marked, summaries, allowances = list(found.marked), list(found.summaries), found.allowances
    controls: Sequence[Any] | None = None
    unstable, fails_anew = None, False
    for index, own in enumerate(stabilities):
        if not is_floating(own.truth) or not own.truth.size or found.actual[index] is None:
            continue
        m, misses = _held_to_the_problem(marked[index], own, wanted[index], expected, index)
        waiver = summaries[index].waiver
        if misses.any():
            controls = controls or as_written(found.expected) or [None] * len(marked)
            is_excused = _as_the_reference(m, misses, own, controls[index], expected)
            m.remark(misses, Mark.INACCURATE)
            m.remark(is_excused, Mark.LOOSE)
            fails_anew |= bool((misses & ~is_excused).any())
            if is_excused.any():
                waiver, allowances = _NOTE, (*allowances, AS_THE_REFERENCE)
        old, marked[index] = summaries[index], m
        new = summarise(m, expected, index)  # the statistics stay those of the formula's own draws
        summaries[index] = dataclasses.replace(new, sums=old.sums, gain=old.gain, pattern=old.pattern, waiver=waiver)
        if misses.any() and not (abs(m.actual - own.truth) < abs(own.truth) / 2).any():  # zeros would get the note too
            summaries[index] = dataclasses.replace(summaries[index], has_power=old.has_power, reach=old.reach)
        is_told = own.is_unstable & (misses | _is_worth_a_remark(m, own, found.expected, index))
        if unstable is None and is_told.any() and not expected.case.extreme:
            unstable = found.expected, is_told
    changes: dict[str, Any] = {"expected": expected, "marked": marked, "summaries": summaries, "unstable": unstable}
    changes |= {"stabilities": stabilities, "is_as_the_reference": found.is_as_the_reference and not fails_anew}
    return accuracy.measured(dataclasses.replace(found, **changes).needing(allowances))


def _is_worth_a_remark(m: Marked, own: Stability, expected: Expected, index: int) -> Any:
    """Even where the kernel is right. The derivative of any norm cancels for a row of one element, so that is not."""
    if expected.quantity is not Quantity.VALUE and not stability.is_pointwise(expected):
        return False
    is_far = ~m.having(Mark.NOT_HELD) & (own.wobble > _WORTH_A_REMARK * own.cap)
    if expected.precision.compute == FLOAT64 and own.is_exact.any():  # then the draws alone take a jump for a loss
        is_far &= ~(abs(expected.truth[index] - own.truth) <= own.cap)
    return is_far


def _units(own: Stability, expected: Expected, index: int) -> tuple[Units, np.ndarray]:
    """With the wobble that they are made of. A truth in doubt adds that to its own loose unit, and not to its row's."""
    tolerance, floor = expected.tolerances[index], expected.computation.floor.at(HOST, expected.operands)
    due = own.cap if expected.precision.is_half else np.maximum(own.cap * _DUE / FAR, stability.floor_of(expected))
    wobble = np.where(own.doubt > 0, 0, np.where(own.is_unstable, due, own.wobble))
    floor = floor + np.where(own.doubt > 0, np.minimum(own.cap + own.doubt, own.wobble), 0)
    units = tolerance.units(np, own.truth, wobble, floor)
    if stability.is_pointwise(expected):  # a far larger neighbour is no reason for an error
        alone = dataclasses.replace(tolerance, elementwise=True).units(np, own.truth, wobble, floor)
        units = Units(*(np.where(own.is_unstable, a, b) for a, b in zip(alone, units, strict=True)))
    return units, wobble


def _held_to_the_problem(
    old: Marked, own: Stability, wanted: np.ndarray, expected: Expected, index: int
) -> tuple[Marked, np.ndarray]:
    """The output with its new units, and the elements that only the formula's own wobble has let through."""
    tolerance, (units, wobble) = expected.tolerances[index], _units(own, expected, index)
    marks = rules.marks(np, tolerance, old.actual, own.truth, units, ~old.having(Mark.NOT_HELD))
    unit, fails = np.broadcast_to(units.loose, marks.shape), marks >= Mark.INACCURATE
    drawn = Drawn(units, np.broadcast_to(wobble, (DRAWS + 1, *marks.shape)), 0.0)
    in_units = rules.error_in_units(np, old.actual, own.truth, unit, marks)
    m = Marked(old.actual, old.marks, tolerance.limit * unit, in_units, drawn, old.at_kink)
    was_within = (old.marks <= Mark.SWAMPED) | old.having(Mark.LOOSE) & (old.units <= tolerance.limit)
    m.remark(was_within & (marks == Mark.PASS) & (own.doubt == 0), Mark.PASS)
    m.remark(old.having(Mark.SWAMPED) & (marks == Mark.LOOSE) & (own.doubt == 0), Mark.PASS)
    failed = old.failing & wanted
    m.remark(failed & own.is_exact & ~fails, Mark.PASS)
    m.remark(failed & own.is_exact & (marks == Mark.INACCURATE), Mark.INACCURATE)
    if not (failed & own.is_exact & fails).any():  # then the truth is to blame for like failures beyond the budget too
        is_like = old.units <= 2 * old.units.max(where=failed & own.is_exact, initial=0)
        m.remark(failed & ~own.is_exact & old.having(Mark.INACCURATE) & is_like, Mark.NOT_HELD)
    return m, np.asarray(was_within & (marks == Mark.INACCURATE))


def _as_the_reference(m: Marked, misses: np.ndarray, own: Stability, control: Any, expected: Expected) -> np.ndarray:
    """Those of the misses that the kernel owes to a formula as unstable as the reference's, or less so."""
    is_pointwise = stability.is_pointwise(expected)
    misses = misses & own.is_unstable if is_pointwise else misses
    if control is None or control.shape != misses.shape:
        return misses
    error, size = m.actual - own.truth, abs(own.truth)
    is_alike = _is_alike(m, misses, own, HOST.widen(control), expected)
    misses = misses & (is_alike | (abs(error) <= _LESS_STABLE * own.wobble) | ~own.is_unstable)
    chosen = misses & (size > 0)
    if not (chosen & ~is_alike).any():
        return misses
    arguments = [np.broadcast_to(x, size.shape)[chosen] for x in expected.wide.arrays] if is_pointwise else []
    distinct = np.unique(np.stack([own.truth[chosen], *arguments]), axis=1, return_index=True)[1]
    side = np.sign(arguments[0].real) if arguments else np.zeros(chosen.sum())
    shares = [x[chosen] for x in ((error / own.truth).real, abs(error) / own.wobble, own.wobble / size)]
    found = scatter.Misses(*(x[distinct] for x in (*shares, side, is_alike[chosen])))
    may_be_few = is_pointwise or bool((chosen == own.is_unstable).all())  # if it mixes, a formula errs in every element
    is_wrong = scatter.is_a_wrong_formula(found, may_be_few, is_pointwise and _is_the_users(expected))
    return misses & is_alike if is_wrong else misses


def _is_alike(m: Marked, misses: np.ndarray, own: Stability, control: np.ndarray, expected: Expected) -> np.ndarray:
    """Where the kernel gives about what the reference gives as it is written, or what else a total loss leaves."""
    size, off, its_off = abs(own.truth), abs(m.actual - own.truth), abs(control - own.truth)
    is_as_far = (_AS_FAR * off >= its_off) & (_AS_FAR * its_off >= off)
    is_noise = (off <= _LESS_STABLE * own.wobble) & (is_as_far | (_AS_FAR * off >= own.wobble))
    is_alike = (abs(m.actual - control) <= its_off / 2) | (off > _NO_DIGITS * size) & is_noise
    # A zero is what is left when all digits cancel. But a slope of zero, with no noise beside it, is a constant branch.
    if expected.quantity is Quantity.VALUE or not stability.is_pointwise(expected) or (misses & (off > size)).any():
        is_alike |= (m.actual == 0) & (size <= _LESS_STABLE * own.wobble)
    # Noise comes in whole steps. By a truth such as 0.5 - 1e-13, many results of a noisy kernel are the nearest step.
    loud = (m.actual - own.truth).real[misses & (_AS_FAR * off >= own.wobble)]
    if (loud > 0).any() and (loud < 0).any():
        step = np.exp2(np.floor(np.log2(own.wobble / _AS_FAR)))
        is_alike |= (m.actual.real % step == 0) & (off < step)
    return np.asarray(is_alike)
