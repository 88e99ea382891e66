"""Errors that no single element shows. In a half type, a result can be 1% off throughout and every element look sound.

Each error is measured as z, in standard deviations of the draws. Three numbers are taken of z: its *rms* over the
array, its largest rms in one *row*, and its *slope*, the regression of the error on the truth. The draws get the same
three, and these set the limits. The sums are additive, so slices of an array, or several calls, can be pooled.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from checks.core.formats import FLOAT64, ONLY_IN_FLOAT64, Format, Precision, in_ulp
from checks.truth.noise import DRAWS
from checks.truth.tolerance import Tolerance, is_a_mask

_DRAWN_TO_REAL = 1 / 2  # a draw moves a number by up to eps, and rounding by up to half of that
# For each draw, and then for the one that rounds the constants, which is tried as it is.
_TO_REAL = np.array([_DRAWN_TO_REAL] * DRAWS + [1])
_LAST_ROUNDING = 1 / 4  # of eps: the deviation of the rounding to the result's dtype
_NEAREST = 0.505  # of eps: the error of a correctly rounded result, with room for float32's own beneath it
_LEAST_SIGNAL = 4  # the truth, in deviations
_LARGEST_Z = 8  # larger ones count as this, so that a few elements near a jump do not speak for all

# Sound kernels reach an rms of 0.6 and a row of 2.4, and their draws about 0.7 and 1.1.
_RMS_MARGIN, _LEAST_RMS = 1.7, 1.1
_ROW_MARGIN, _LEAST_ROW = 2.5, 2.5
_FEW_ELEMENTS = 6  # the rms of n elements may be this over √n larger, by chance
_FEWEST_VALUES = 8  # distinct ones, whose errors have an rms
_SLOPE_MARGIN = 7  # standard deviations, of which eight draws give only a rough estimate
# In eps. A store that truncates has a slope of 0.36, and 1% in bfloat16 is 1.28.
_SLOPE_OF_A_NOTE, _SLOPE_OF_A_FAULT = 0.15, 0.5
_NOISY = 1 / 2  # of a draw's Σ z². The draws round after every step, so a wrong result can be quieter than they are.
_TEMPERATURE_OF_A_FAULT = 1  # in eps. A kernel may round both its scale and log2(e), each by half of that.
# A store that truncates gives the cut-off truth nearly always, and a quarter of these are clearly not the nearest.
_CUT_OFF_SHARE, _MISROUNDED_SHARE, _FEWEST_MISROUNDED = 0.95, 1 / 8, 16

_EPS_IN_HALF = 0.5  # two roundings to nearest are 0.3 eps apart overall, and 1% in bfloat16 is 1.28
_EPS_IN_WIDER = 4  # approximations such as rsqrt are biased by less than 2 eps
_FEWEST_FOR_A_GAIN = 256  # elements. Fewer are held to their own tolerance alone.
# A loop over n squares drops the smallest, and so a norm's result grows by 0.006 (n eps)^1.5 for normal numbers.
_DROPPED_SQUARES = 1 / 64


class Gain(NamedTuple):
    """Of a norm's value in float32 or wider. A wrong `eps` moves all its elements one way, by a few roundings."""

    products: Any  # Σ error · truth, for the kernel and then for each draw
    drawn: Any  # Σ error² of one draw
    truths: Any  # Σ truth²
    count: Any

    def __add__(self, other: Any) -> "Gain":
        return Gain(*(a + b for a, b in zip(self, other, strict=True)))


class Scales(NamedTuple):
    """The half of one output's statistics that needs no result, as tables of its rows. A gate keeps it."""

    usable: Any
    stable: Any  # usable, and not swamped
    steady: Any  # stable, and in a row that has a typical error
    scale: Any  # 1 / σ
    signal: Any  # truth / σ
    from_the_row: Any  # for `is_nearest`
    squares: Any  # Σ z² of each draw in each row
    products: Any  # Σ z · truth / σ of each draw
    weight: Any  # Σ (truth / σ)²
    truths: Any  # Σ truth² in each row


class Sums(NamedTuple):
    """Of one output. An array has the kernel's number first, and then each draw's."""

    misrounded: Any  # elements that are not the nearest number to the truth
    stable: Any  # elements that count for the rms
    truncated: Any  # those of them that are the truth with its last bits cut off
    squares: Any  # Σ z²
    products: Any  # Σ z · truth / σ
    weight: Any  # Σ (truth / σ)²
    rows: Any  # the largest rms of a row
    row_length: Any
    row_error: Any  # the relative error of the kernel's worst row
    errors: Any  # Σ error²
    truths: Any  # Σ truth²

    def __add__(self, other: Any) -> "Sums":
        worse = self if self.rows[0] >= other.rows[0] else other
        total = Sums(*(a + b for a, b in zip(self, other, strict=True)))
        rows = np.maximum(self.rows, other.rows)
        return total._replace(rows=rows, row_length=worse.row_length, row_error=worse.row_error)


class Pattern(NamedTuple):
    is_fault: bool
    excess: float  # the statistic over its limit
    message: str
    detail: str
    gain: float = 0.0  # the relative error, if it is the same throughout
    temperature: float = 0.0  # the same of the argument of an exponential

    @property
    def way(self) -> tuple[float, float]:
        """In which direction the errors go. Mere scatter has none."""
        return np.sign(self.gain), np.sign(self.temperature)


def applies(tolerance: Tolerance, truth: Any) -> bool:
    is_computed = tolerance.format is not None and truth.dtype.kind in "fc" and not tolerance.format.only_stores
    return tolerance.precision.has_statistics and is_computed and not tolerance.exact and truth.size > 0


def explained_alone(precision: Precision) -> float:
    """The relative error that is rounding, whatever made the array."""
    return precision.eps * (_EPS_IN_HALF if precision.is_half else _EPS_IN_WIDER)


def has_a_gain(tolerance: Tolerance, truth: Any) -> bool:
    """Only a norm is held so closely. The accumulator of a product may be biased as much, and so may a softmax's."""
    is_real = truth.dtype.kind == "f" and tolerance.format is not None and not tolerance.is_quantised
    return tolerance.squares > 0 and is_real and not tolerance.precision.is_half and not tolerance.exact


def may_have_a_gain(xp: Any, tolerance: Tolerance, actual: Any, truth: Any) -> Any:
    """Whether it takes the draws to tell."""
    if not has_a_gain(tolerance, truth):
        return xp.asarray(False)
    products = xp.nansum((actual - truth) * truth)
    return abs(products) > explained_alone(tolerance.precision) * xp.nansum(truth * truth)


def gain_of(xp: Any, actual: Any, truth: Any, departures: Any, usable: Any) -> Gain:
    usable = usable & xp.isfinite(actual) & xp.isfinite(truth * truth) & xp.isfinite(departures[:DRAWS]).all(0)
    truth, errors = xp.where(usable, truth, 0), xp.where(usable, xp.stack([actual - truth, *departures[:DRAWS]]), 0)
    products = (errors * truth).reshape(len(errors), -1).sum(1)
    return Gain(products, (errors[1] ** 2).sum(), (truth**2).sum(), usable.sum())


def limit_of(gain: Gain, tolerance: Tolerance) -> float:
    """The largest gain that rounding explains. Equal inputs round alike, so a draw's whole error may be one."""
    if gain.count < _FEWEST_FOR_A_GAIN or not gain.truths:
        return math.inf
    precision, slopes = tolerance.precision, gain.products[1:] / gain.truths
    drawn = math.sqrt(gain.drawn / gain.truths) + _SLOPE_MARGIN * math.sqrt(np.mean(slopes**2))
    return explained_alone(precision) + drawn + _DROPPED_SQUARES * (tolerance.squares * precision.eps) ** 1.5


def pattern_of_a_gain(gain: Gain, tolerance: Tolerance) -> Pattern | None:
    limit, eps = limit_of(gain, tolerance), tolerance.precision.eps
    slope = float(gain.products[0] / gain.truths) if limit < math.inf else 0.0
    if not abs(slope) > limit:
        return None
    message = f"On average {amount(abs(slope))} too {'large' if slope > 0 else 'small'}."
    detail = f"The error's slope on the truth is {slope / eps:.2g} eps, where rounding explains {limit / eps:.2g}."
    return Pattern(True, abs(slope) / limit, message, detail, slope)


def is_nearest(tolerance: Tolerance, error: Any, truth: Any, from_the_row: Any) -> Any:
    """Whether it is a float32 result, rounded once. Where a sum cancels, that has an error `from_the_row`."""
    assert tolerance.format
    least = from_the_row + tolerance.format.subnormal + tolerance.flush
    return ~(error > _NEAREST * tolerance.precision.eps * abs(truth) + least)


def _cut_off(truth: Any, format: Format) -> Any:
    dropped = FLOAT64.fraction_bits - format.fraction_bits
    return (truth.view("int64") >> dropped << dropped).view("float64")


def _by_row(xp: Any, layers: Any, weights: Any) -> Any:
    """Σ layer · weights in each row of each layer. NumPy then makes no array of the products, and XLA fuses them."""
    return np.einsum("lrn,rn->lr", layers, weights) if xp is np else (layers * weights).sum(-1)


def _in_rows(xp: Any, tolerance: Tolerance, x: Any, truth: Any) -> Any:
    """As a table. Without rows, that has a single one."""
    has_rows = not tolerance.elementwise and truth.ndim > 0
    return xp.broadcast_to(x, truth.shape).reshape(-1, truth.shape[-1] if has_rows else truth.size)


def _along_the_truth(xp: Any, x: Any, truth: Any) -> Any:
    """A complex number counts with its part in the truth's direction."""
    return (x * xp.exp(-1j * xp.angle(truth))).real if truth.dtype.kind == "c" else x


def scales_of(
    xp: Any, tolerance: Tolerance, truth: Any, departures: Any, floor: Any, usable: Any, swamped: Any, along: Any = None
) -> Scales:
    """Of the `usable` elements. Those that are `swamped` count only for the slope, which is on `along` or the truth."""
    assert tolerance.format
    has_rows, departures = not tolerance.elementwise and truth.ndim > 0, _along_the_truth(xp, departures, truth)
    size = abs(truth) if truth.dtype.kind == "c" else truth
    truth, floor, usable, swamped = (_in_rows(xp, tolerance, x, truth) for x in (size, floor, usable, swamped))
    from_the_row = tolerance.least_from_the_row(xp, truth)
    drawn = departures.reshape(DRAWS + 1, *truth.shape).astype(float, copy=False)
    squared = drawn * drawn
    variance = _TO_REAL[0] ** 2 * squared[:DRAWS].mean(0) + _TO_REAL[DRAWS] ** 2 * squared[DRAWS]
    least = _LAST_ROUNDING * (tolerance.precision.eps * abs(truth) + floor)
    least += tolerance.format.subnormal + tolerance.flush
    is_drawn = xp.isfinite(variance)
    if xp is not np or not is_drawn.all():
        drawn, squared = xp.where(is_drawn, drawn, 0), xp.where(is_drawn, squared, 0)
    usable = usable & is_drawn & xp.isfinite(truth)
    usable = usable & (truth != 0) & ~is_a_mask(truth)  # an exact zero is structural, and has a rule of its own
    variance = xp.where(usable, variance + least**2, 0)
    if has_rows:
        variance = variance + variance.mean(-1, keepdims=True)
    truth, scale, stable = xp.where(usable, truth, 0), xp.where(usable, 1 / xp.sqrt(variance), 0), usable & ~swamped
    signal, steady = truth * scale, stable
    if along is not None:  # without its part along the truth, which a store that truncates would show too
        along = scale * xp.where(usable, along.reshape(truth.shape), 0)
        signal = along - signal * (along * signal).sum() / (signal**2).sum()
    if has_rows:  # a row that drowns in its own noise, as a tiny softmax weight can, has no typical error
        steady = stable & ((signal**2).sum(-1, keepdims=True) > _LEAST_SIGNAL**2 * usable.sum(-1, keepdims=True))
    # A draw is part of the variance, and so never far enough off to be cut.
    squares = _by_row(xp, squared, scale**2 * steady) * _TO_REAL[:, None] ** 2
    products = _by_row(xp, drawn, scale * signal).sum(1) * _TO_REAL
    truths = (truth * truth * stable).sum(-1)
    return Scales(usable, stable, steady, scale, signal, from_the_row, squares, products, (signal**2).sum(), truths)


def sums_of(xp: Any, tolerance: Tolerance, actual: Any, truth: Any, scales: Scales) -> Sums:
    """`actual` must be finite where `scales` takes it for usable."""
    assert tolerance.format
    actual, size = _along_the_truth(xp, actual, truth), abs(truth) if truth.dtype.kind == "c" else truth
    actual, truth = (_in_rows(xp, tolerance, x, truth) for x in (actual, size))
    error = xp.where(scales.usable, actual - truth, 0)
    z = xp.clip(error * scales.scale, -_LARGEST_Z, _LARGEST_Z)[None]
    squares = xp.concatenate([_by_row(xp, z, z[0] * scales.steady), scales.squares])
    errors, worst = _by_row(xp, error[None], error * scales.stable)[0], squares[0].argmax()
    return Sums(
        misrounded=(~is_nearest(tolerance, abs(error), truth, scales.from_the_row)).sum(),
        stable=scales.stable.sum(),
        truncated=(scales.stable & (actual == _cut_off(truth, tolerance.format))).sum(),
        squares=squares.sum(1),
        products=xp.concatenate([_by_row(xp, z, scales.signal).sum(1), scales.products]),
        weight=scales.weight,
        rows=xp.sqrt(squares.max(1) / truth.shape[1]),
        row_length=xp.asarray(truth.shape[1]),
        row_error=xp.sqrt(errors[worst] / scales.truths[worst]),
        errors=errors.sum(),
        truths=scales.truths.sum(),
    )


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{100 * share:,.0f}%"


def amount(share: float) -> str:
    """A relative error that was measured."""
    return in_ulp(share) if 0 < share < ONLY_IN_FLOAT64 else percent(share)


def _is_a_small_disturbance(sums: Sums) -> bool:
    """If not, errors are no longer in proportion to the roundings, and the draws say little about their pattern."""
    return bool(sums.stable > 0 and sums.weight > _LEAST_SIGNAL**2 * sums.stable)


def _slope_of_rounding(sums: Sums) -> float:
    """The largest slope that rounding explains."""
    slopes = sums.products / sums.weight
    spread = max(math.sqrt(np.mean(slopes[1 : 1 + DRAWS] ** 2)), _DRAWN_TO_REAL * sums.weight**-0.5)
    return float(_SLOPE_MARGIN * spread + abs(slopes[-1]))


def sensitivity(sums: Sums, eps: float) -> float:
    """A uniform relative error this large would fail, whichever way it points."""
    if not _is_a_small_disturbance(sums):
        return math.inf
    found = _slope_of_rounding(sums) + _SLOPE_OF_A_FAULT * eps + abs(sums.products[0] / sums.weight)
    is_cut_off = found * math.sqrt(sums.weight / max(sums.stable, 1)) > _LARGEST_Z / 2
    return math.inf if is_cut_off else float(found)


def _bias(sums: Sums, eps: float) -> Pattern | None:
    slope, explained = float(sums.products[0] / sums.weight), _slope_of_rounding(sums)
    if abs(slope) <= explained + _SLOPE_OF_A_NOTE * eps:
        return None
    limit = explained + _SLOPE_OF_A_FAULT * eps
    direction = "large" if slope > 0 else "small"
    detail = f"The error's slope on the truth is {slope / eps:.2g} eps, where rounding explains {explained / eps:.2g}."
    if abs(slope) <= limit:
        message = f"On average slightly too {direction}, by less than a rounding."
        return Pattern(False, abs(slope) / limit, message, detail)
    return Pattern(True, abs(slope) / limit, f"On average {percent(abs(slope))} too {direction}.", detail, slope)


def is_noisy(sums: Sums) -> bool:
    """In a few elements, any error is a multiple of any other, so these do not count."""
    has_enough = sums.stable >= _FEWEST_FOR_A_GAIN and _is_a_small_disturbance(sums)
    return has_enough and bool(sums.squares[0] > _NOISY * sums.squares[1 : 1 + DRAWS].mean())


def pattern_of_a_temperature(sums: Sums, eps: float) -> Pattern | None:
    """The slope of these sums is on the change that a factor on an exponential's argument makes."""
    if not sums.weight > 0:
        return None
    slope, limit = float(sums.products[0] / sums.weight), _slope_of_rounding(sums) + _TEMPERATURE_OF_A_FAULT * eps
    if not abs(slope) > limit:
        return None
    direction = "large" if slope > 0 else "small"
    message = f"Off as if the argument of a softmax or an exponential were {percent(abs(slope))} too {direction}."
    return Pattern(True, abs(slope) / limit, message, f"Rounding explains {percent(limit)}.", temperature=slope)


def _truncation(sums: Sums) -> Pattern | None:
    """The slope shows this too, but only where few roundings are shared by many elements."""
    has_enough = sums.misrounded >= max(_MISROUNDED_SHARE * sums.stable, _FEWEST_MISROUNDED)
    if not has_enough or sums.truncated < _CUT_OFF_SHARE * sums.stable:
        return None
    detail = f"{sums.truncated:,} of {sums.stable:,} elements are the truth with its last bits cut off."
    return Pattern(False, 1, "Rounded towards zero, and not to the nearest number.", detail)


def _scatter(sums: Sums) -> Pattern | None:
    rms = np.sqrt(sums.squares / sums.stable)
    limit = max(_RMS_MARGIN * rms[1 : 1 + DRAWS].max(), _LEAST_RMS) + _FEW_ELEMENTS / math.sqrt(sums.stable)
    if rms[0] <= limit:
        return None
    message = f"Off by {percent(relative_error(sums))} overall, which is more than rounding explains."
    detail = f"The rms error is {rms[0]:.2g} deviations; the limit is {limit:.2g}."
    return Pattern(True, rms[0] / limit, message, detail)


def _row(sums: Sums) -> Pattern | None:
    rms = sums.rows
    limit = max(_ROW_MARGIN * rms[1 : 1 + DRAWS].max(), _LEAST_ROW) + _FEW_ELEMENTS / math.sqrt(sums.row_length)
    if rms[0] <= limit:
        return None
    message = f"A whole row is off by {percent(float(sums.row_error))}."
    detail = f"Its rms error is {rms[0]:.2g} deviations; the limit is {limit:.2g}."
    return Pattern(True, rms[0] / limit, message, detail)


def relative_error(sums: Sums) -> float:
    return math.sqrt(sums.errors / sums.truths) if sums.truths else math.inf


def _repeats_few_values(sums: Sums) -> bool:
    """Equal inputs round alike. Then the draws' errors add up as those of a few elements do, and not of many."""
    draws = slice(1, 1 + DRAWS)
    return bool(_FEWEST_VALUES * np.sum(sums.products[draws] ** 2) > sums.weight * np.sum(sums.squares[draws]))


def pattern_of(sums: Sums, eps: float, at_kink: bool, elementwise: bool) -> Pattern | None:
    """The plainest description of a fault, or else a note.

    A kernel that has taken the other side of a kink scatters whole rows, so only its slope says anything. Nor is
    there an rms of a few values that are repeated.
    """
    if not sums.misrounded or not _is_a_small_disturbance(sums):
        return None
    bias = _bias(sums, eps)
    if at_kink or (elementwise and _repeats_few_values(sums)):
        return bias
    if bias and bias.is_fault and abs(bias.gain) > relative_error(sums) / 2:
        return bias
    return _scatter(sums) or _row(sums) or _truncation(sums) or bias
