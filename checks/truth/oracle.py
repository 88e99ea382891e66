"""`refops.oracle` for a PyTorch function, which has the judge's own truth."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.call import Call, Role, argument_names
from checks.core.errors import UsageError
from checks.core.formats import Precision
from checks.frameworks import registry
from checks.frameworks.backend import HOST
from checks.truth.draws import Rules
from checks.truth.eager import EagerReference
from checks.truth.reading import mentions_jax
from checks.truth.rounding import InFloat64
from refops.toolkit import is_array, to_numpy


def _bound(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[EagerReference, list[Any], str]:
    """With its arrays and their device. Python numbers stay as they are, unless no argument is an array."""
    if not any(map(is_array, jax.tree.leaves((args, kwargs)))):
        args = [np.asarray(x) if isinstance(x, float | complex) else x for x in args]
    names = argument_names(function, len(args), "arg{}")
    call = Call.of(names, args, kwargs, lambda x: Role.DATA if is_array(x) else Role.SETTING)
    arrays = [to_numpy(leaf.value) for leaf in call.arrays]
    home = max(filter(None, (registry.place_of(leaf.value) for leaf in call.arrays)), default="cpu")
    return EagerReference(function, {}, call, home, elementwise=False), arrays, home


def takes_tensors(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it gives tensors for these. Then it is PyTorch's, though JAX may run it too: `x.var()` differs there."""
    if mentions_jax(function):
        return False
    reference, arrays, _ = _bound(function, args, kwargs)
    try:
        return bool(reference.outputs(arrays))
    except UsageError:
        return False


def evaluate(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Raises what the function raises."""
    reference, arrays, home = _bound(function, args, kwargs)
    try:
        computed = reference.survey(arrays).computed
    except UsageError:  # such as a gradient that it takes itself; the run below says what else
        computed = None
    eager = reference.function(len(arrays))
    backend = eager.backend_on(home, HOST)
    interpreter = InFloat64(backend, Rules(Precision.of(arrays, [], computed)))
    return eager.whole_result(backend, interpreter, arrays, list(map(interpreter.argument, arrays)))
