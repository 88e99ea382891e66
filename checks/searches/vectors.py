"""Finds out whether a function is elementwise, so that a search can give it many inputs in one vector."""

from collections.abc import Sequence

import numpy as np

from checks.core.case import GIVEN, Case, Like, Operands
from checks.core.words import Quantity
from checks.frameworks.function import Function
from checks.program.program import Program, Recording
from checks.program.step import Tag
from checks.searches.space import Space
from checks.searches.subject import BATCH
from checks.truth.exact import walk_of
from checks.truth.reference import Reference


def takes_vectors(
    function: Function, reference: Reference, own: Reference | None, examples: Sequence[np.ndarray], numbers: Space
) -> bool:
    """Whether each result follows from the numbers at its own place. `numbers` has one element of each example."""
    varied = {variable.position for variable in numbers.variables}
    if any(x.size != 1 for i, x in enumerate(examples) if i not in varied):
        return False
    if any(variable.domain.structure for variable in numbers.variables):
        return False
    try:
        shape = np.broadcast_shapes(*(x.shape for x in examples))
        keeps_the_shape = all(y.shape == shape for y in reference.outputs(examples))
        return keeps_the_shape and _ignores_places(function, numbers) and not (own and _gathers(own, numbers))
    except Exception:  # it takes only the examples' shapes
        return False


def _ignores_places(function: Function, numbers: Space) -> bool:
    """Whether it gives the same bits for numbers that stand elsewhere, among other ones."""
    rng, shape = np.random.default_rng(0), (2 * BATCH, numbers.example.size)
    rows = numbers.fitted(numbers.example * rng.uniform(0.5, 1.5, shape) + rng.uniform(0, 0.1, shape))
    kept = rng.permutation(BATCH)[: BATCH // 2]
    rows[BATCH : BATCH + len(kept)] = rows[kept]
    first, second = (function.run(Case(GIVEN, _vectors(numbers, own)), Quantity.VALUE) for own in np.split(rows, 2))
    pairs = zip(first.values, second.values, strict=True)
    return all(a.shape == (BATCH,) and a[kept].tobytes() == b[: len(kept)].tobytes() for a, b in pairs)


def _vectors(numbers: Space, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(x.ravel() for x in numbers.in_their_dtypes(rows))


def _gathers(own: Reference, numbers: Space) -> bool:
    """Whether a step makes fewer numbers of a whole vector. A branch may then go by these, though hardly ever."""
    vectors, recording = _vectors(numbers, np.repeat(numbers.example, BATCH, 0)), Recording()
    arguments = [recording.argument(Like(x.shape, x.dtype)) for x in vectors]
    outputs = walk_of(own, Quantity.VALUE, Operands(vectors))(recording, arguments)
    for node in Program([*outputs, *recording.reads, *recording.carried]).nodes:
        has_a_vector = any(BATCH in x.like.shape for x in node.inputs)
        if has_a_vector and node.step and Tag.MIXES in node.step.tags and node.step.size % BATCH:
            return True
    return False
