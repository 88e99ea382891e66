"""`refops.oracle` for a PyTorch function, which has the judge's own truth. It is screened as it runs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.call import Call, Role, argument_names
from checks.core.errors import UsageError, first_line
from checks.core.formats import Precision
from checks.frameworks import registry
from checks.frameworks.backend import HOST, Backend
from checks.oracles.mending import TEN_DIGITS, mended, screening_of
from checks.oracles.screen import Screen
from checks.program.step import Interpreter, Value
from checks.truth.draws import Rules
from checks.truth.eager import EagerReference
from checks.truth.reading import mentions_jax
from checks.truth.rounding import InFloat64
from refops.toolkit import is_array, to_numpy, warn_of_no_estimate


class TorchCall:
    """A call of what may be a PyTorch function. Python numbers stay as they are, unless no argument is an array."""

    backend: Backend
    rules: Rules

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs

    @functools.cached_property
    def _call(self) -> Call:
        args, kwargs = self._args, self._kwargs
        if not any(map(is_array, jax.tree.leaves((args, kwargs)))):
            args = [np.asarray(x) if isinstance(x, float | complex) else x for x in args]
        names = argument_names(self._function, len(args), "arg{}")
        return Call.of(names, args, kwargs, lambda x: Role.DATA if is_array(x) else Role.SETTING)

    @functools.cached_property
    def arrays(self) -> Sequence[np.ndarray]:
        return [to_numpy(leaf.value) for leaf in self._call.arrays]

    @functools.cached_property
    def _home(self) -> str:
        return max(filter(None, (registry.place_of(leaf.value) for leaf in self._call.arrays)), default="cpu")

    @functools.cached_property
    def _reference(self) -> EagerReference:
        return EagerReference(self._function, {}, self._call, self._home, elementwise=False)

    def gives_tensors(self) -> bool:
        """If so it is PyTorch's, though JAX may run it too: `x.var()` differs there."""
        if mentions_jax(self._function):
            return False
        reference = self._reference
        try:
            return bool(reference.outputs(self.arrays))
        except UsageError:
            return False

    def evaluate(self) -> Callable[[], Any]:
        """Raises what the function raises. What it returns gives the mended result."""
        reference = self._reference
        try:
            computed = reference.survey(self.arrays).computed
        except UsageError:  # such as a gradient that it takes itself; the run below says what else
            computed = None
        self._eager = reference.function(len(self.arrays))
        self.backend = self._eager.backend_on(self._home, HOST)
        self.rules = Rules(Precision.of(self.arrays, [], computed))
        screen = Screen(self.backend, self.rules)
        values = list(map(screen.argument, self.arrays))
        try:
            outputs, filled = self._eager.walk_whole(self.backend, screen, self.arrays, values)
        except Exception as error:
            cause = first_line(error)
        else:
            if screen.largest_error_read > TEN_DIGITS:
                warn_of_no_estimate("the function hands Python a number that has lost digits, as `item` does")
            results = [self.backend.hand_over(y.value[0].clone()) for y in outputs]
            return lambda: filled(mended(self, results, screening_of(screen, self.backend, outputs), self.arrays))
        result = self._unscreened()  # if it was the function that raised, it does so again
        warn_of_no_estimate(cause)
        return lambda: result

    def _unscreened(self) -> Any:
        plain = InFloat64(self.backend, self.rules)
        outputs, filled = self._eager.walk_whole(
            self.backend, plain, self.arrays, list(map(plain.argument, self.arrays))
        )
        return filled([self.backend.hand_over(y.truth.clone()) for y in outputs])

    def walk(self, interpreter: Interpreter[Value], values: Sequence[Value]) -> list[Value]:
        return self._eager.walk_whole(self.backend, interpreter, self.arrays, values)[0]

    walk_exactly = walk
