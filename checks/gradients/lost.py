"""A gradient whose formula is right, but which the rounding of the user's own dtype has spoiled."""

import numpy as np

from checks.core.errors import Unsupported, UsageError
from checks.core.formats import FLOAT32
from checks.core.result import Observation
from checks.core.words import Quantity
from checks.differences.orders import Maps
from checks.differences.own_dtype import allowed_departure
from checks.differences.real_map import Arrays, are_alike, to_real
from checks.differences.runs import case_for, results_of
from checks.truth.blame import Seen, blame
from checks.truth.expected import Expected
from checks.truth.reference import OwnReference

_MOST_WORK = 2**14  # of a function whose steps are run in exact arithmetic, dozens of times, to find the line


def as_lost_to_rounding(seen: Observation, maps: Maps, arrays: Arrays, seed: int) -> Observation | None:
    """The finding in other words, if the steps that it takes in its own dtype are right when they do not round."""
    model, own = maps.model, maps.native.case(arrays).arrays
    if seen.argument not in model.call.names or maps.is_large:
        return None
    position, case = model.call.names.index(seen.argument), case_for(own, model.outputs(own), seed)
    try:
        unrounded = Expected(OwnReference(model), case, Quantity.GRAD).truth[position]
    except (Unsupported, UsageError):
        return None
    in_float64 = maps.wide.pull(arrays, [to_real(np.conj(g)) for g in case.cotangents])[position]
    if not are_alike([to_real(np.conj(unrounded))], [in_float64], allowed_departure(FLOAT32)):
        return None
    actual, dtype = results_of(model.run(case, Quantity.GRAD), case, Quantity.GRAD)[position], maps.native.format.name
    lines = []
    if maps.native.survey.work <= _MOST_WORK:
        index = tuple(map(int, np.unravel_index(np.nan_to_num(abs(actual - unrounded)).argmax(), actual.shape)))
        both = Seen(complex(actual[index]), complex(unrounded[index]))
        origin = blame(model, Quantity.GRAD, case.operands(Quantity.GRAD), position, index, both)
        lines = f"Lost in {origin}".splitlines() if origin else []
    return seen.but(
        message=f"The gradient is right in float64, and lost in {dtype}, the arguments' own dtype.",
        evidence=(*seen.evidence, *lines),
        cause="the same steps are right if they do not round. Rearrange them, or compute them in a wider dtype.",
    )
