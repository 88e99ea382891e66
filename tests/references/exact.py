"""A JAX function's results in exact arithmetic, with refops' ops in their exact forms."""

import jax
import mpmath as mp

from checks.frameworks.jax.record import JaxOp, JaxRecorder
from checks.truth.exact import exactly
from refops.toolkit import EXACT, FlatJaxpr, enable_x64


def exact_results(function, *samples):
    """A `Known` in the place of each result. The first axis of every argument and result holds the samples."""
    with enable_x64(True), EXACT(True):
        traced, results = jax.make_jaxpr(function, return_shape=True)(*(x[0] for x in samples))
    program, device = FlatJaxpr(traced, merge=True, equation=JaxOp), jax.devices("cpu")[0]
    known = exactly(lambda interpreter, values: program.run(values, JaxRecorder(interpreter, device)), samples)
    return jax.tree.unflatten(jax.tree.structure(results), known)


def in_full(known, index):
    """One number of a result with its 32 digits, for mpmath. NaN if it is not known."""
    if not known.is_known[index]:
        return mp.nan
    return mp.mpmathify(known.nearest[index].item()) + mp.mpmathify(known.rest[index].item())
