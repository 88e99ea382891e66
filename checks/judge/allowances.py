"""The one table of allowances: the reasons for which a result that misses its tolerance is still no fault.

They are tried in this order, and only after a miss. A result records the names of those that it needed. A sound kernel
that fails is no reason for a new row: what it rounds otherwise belongs in the model of rounding, in `truth/`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from checks.judge import accuracy, controls, conventions, excuses, jumps, kinks, not_finite
from checks.judge.judgement import AS_THE_REFERENCE, Judgement
from checks.judge.marks import Marked
from checks.truth.expected import Expected


class Allowance(NamedTuple):
    name: str
    covers: str
    reason: str
    of_elements: Callable[[Sequence[Marked], Expected], None] | None = None  # marks those that it covers again
    of_arrays: Callable[[Judgement], Judgement] | None = None  # once the statistics are known


MASK = "mask"
ALLOWANCES = [
    Allowance(
        "float32 setting",
        "In float32, an element that is within its tolerance of the truth for settings that are rounded to float32.",
        "A kernel gets a Python float as a float32. In `1 - beta`, that rounding is magnified a thousandfold.",
        excuses.float32_setting,
    ),
    Allowance(
        "flushed argument",
        "An element of an elementwise op that is what zero would give in place of its subnormal argument.",
        "Many devices flush subnormal numbers to zero.",
        excuses.flushed_argument,
    ),
    Allowance(
        "beside a NaN",
        "A derivative in a row that has a NaN or an infinity among its arguments, or one that an infinite value sends "
        "a cotangent to.",
        "There is no derivative there. Whether 0 times NaN appears depends on the order of the steps.",
        not_finite.beside_a_nan,
        not_finite.without_rows_beside_a_nan,
    ),
    Allowance(
        "structural zero",
        "A derivative that is zero because a factor is, if it is within a few roundings of the array's largest one. A "
        "masked position is not covered.",
        "Another formula gets such a zero as a difference of large terms.",
        excuses.structural_zero,
    ),
    Allowance(
        "carried row",
        "A few elements of a gradient's row, whose errors together are within the float32 rounding of the whole row.",
        "Autodiff through a shift or a scale, as in `x - max(x)`, adds the rounding of the row to one element.",
        excuses.carried_row,
    ),
    Allowance(
        "steep",
        "A derivative that is infinite or near overflow, or whose argument is at either end of the range.",
        "It then matters whether the cotangent is applied first or last.",
        excuses.steep,
    ),
    Allowance(
        "convention",
        "A value for which an op declares a second convention, and the derivatives in its row.",
        "Sound libraries disagree there.",
        conventions.declared,
    ),
    Allowance(
        "float8 overflow",
        "An element that overflows a float8 format, or that is computed from one which does.",
        "Some casts saturate, and others give NaN or an infinity.",
        conventions.float8_overflow,
    ),
    Allowance(
        "leak",
        "A NaN in the row of a NaN argument, in an element that does not depend on that argument. A NaN in your own "
        "example, or in a cache, is covered only in a row whose truth has a NaN too.",
        "Fused kernels apply a mask by adding or multiplying, and a recurrence's parallel form masks the future so.",
        not_finite.leak,
    ),
    Allowance(
        "unread NaN",
        "A number where the reference has NaN, in an element that is the same whatever stands in the NaN's place.",
        "A plain reference multiplies a masked value, or a first gate, by zero. A kernel need not read it at all.",
        not_finite.unread_nan,
    ),
    Allowance(
        "no second derivative",
        "A second derivative in a row where the first one jumps.",
        "None exists there.",
        kinks.no_second_derivative,
    ),
    Allowance(
        "subgradient",
        "A derivative at a kink that lies among those beside it. Such elements are also left out of the statistics.",
        "Every subgradient is right.",
        kinks.subgradient,
        kinks.without_kinks,
    ),
    Allowance(
        AS_THE_REFERENCE,
        "In `verify`, a generated case that your own reference, run as it is written, fails in the same way and about "
        "as far. Where your own reference is unstable, an element within its wobble whose error is the reference's "
        "own or looks like noise. In `compare`, an element where the reference itself misses the truth and the "
        "candidate does as it does. Also an array that is no further from the truth than the reference's own.",
        "Two functions that err alike do not differ.",
        controls.does_as_the_reference,
        controls.as_far_as_the_reference,
    ),
    Allowance(
        "all noise",
        "A derivative of a value that is all rounding, if its draws are hardly better than zeros.",
        "Where every draw jumps, a kernel may lie anywhere between the jumps.",
        jumps.all_noise,
        jumps.without_noise,
    ),
    Allowance(
        "unseen jumps",
        "Elements whose errors together are less than those by which single draws jump.",
        "Where many scores are within a rounding of the largest, each draw jumps elsewhere, and so does a kernel.",
        jumps.unseen,
    ),
    Allowance(
        "near a jump",
        "An element that stronger draws move abruptly, and by as much as it is off. Also an integer that they change.",
        "Eight draws can miss a jump, such as two sharp scores changing places.",
        jumps.near,
    ),
    Allowance(
        "stated precision",
        "With a number as `precision`, an array whose relative error as a whole is within it, and none of whose "
        "elements is off by 8 times as much. Where the input magnifies rounding more than fourfold, the limit "
        "grows alike.",
        "The code is meant to be approximate, as a solver or an int8 attention is.",
        of_arrays=accuracy.within_the_stated_error,
    ),
    Allowance(
        "equal terms",
        "In float32 and float64, what a sum of n equal terms can lose: n/4 times eps, and at most 0.4%.",
        "A loop that adds one number again and again rounds the same way each time. A mean gives all its terms one "
        "gradient.",
        of_arrays=excuses.equal_terms,
    ),
    Allowance(
        "as the library",
        "In `compare`, a gradient in a half type that is no further off than the reference's steps are when the "
        "library runs their sums in that type.",
        "The candidate then only runs the same ops. Some of them keep a running sum in the half type.",
        of_arrays=controls.as_the_library,
    ),
    Allowance(
        "unseen kernel",
        "In `compare`, an array that is within 4 roundings of a half type, or 64 of a wider one, and has no bias.",
        "The reference calls a kernel of its own that has no float64 form, so its rounding is not known.",
        of_arrays=controls.unseen_kernel,
    ),
    Allowance(
        MASK,
        "In `compare`, an element between two layers where both models hold -1e4 or less, and one -1e9 or less.",
        "Any two such numbers mask a score alike. In the final result they are a difference like any other.",
    ),
]


def grant_to_elements(marked: Sequence[Marked], expected: Expected) -> list[str]:
    """Marks the elements that are covered again. Returns the names of the allowances that covered any."""
    needed = []
    for allowance in ALLOWANCES:
        if not any(m.failing.any() for m in marked):
            break
        before = [m.marks for m in marked]
        if allowance.of_elements:
            allowance.of_elements(marked, expected)
        if any(m.marks is not old for m, old in zip(marked, before, strict=True)):
            needed.append(allowance.name)
    return needed


def grant_to_arrays(found: Judgement) -> Judgement:
    for allowance in ALLOWANCES:
        if allowance.of_arrays and found.inaccurate_outputs and (other := allowance.of_arrays(found)) is not found:
            found = dataclasses.replace(other, actual=found.actual).needing([*found.allowances, allowance.name])
    return found
