"""The adapter: a function of any framework, for kernel, reference and model alike."""

import abc
import contextlib
import dataclasses
import inspect
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from checks.core.call import Call, name_of
from checks.core.case import GIVEN, Case, Operands
from checks.core.errors import Unsupported
from checks.core.formats import coarsest, formats_of, is_floating, narrow
from checks.core.layouts import Layout, Storage, far_apart, lay_out
from checks.core.words import Quantity
from checks.frameworks.jax import devices
from checks.frameworks.steps import Hook, Stack, Step, StepKind, Survey, Value, depth_of, draw
from refops.toolkit import to_numpy, widen

# Warning filters, random state and PyTorch's modes belong to the whole process, so threads take turns.
ONE_AT_A_TIME = threading.RLock()


class Evaluation(NamedTuple):
    values: list[Any]  # the function's own outputs, which it returns while it is differentiated too
    derivatives: Sequence[Any] = ()  # None for one that it does not give

    def of(self, quantity: Quantity) -> Sequence[Any]:
        return self.values if quantity is Quantity.VALUE else self.derivatives


@dataclasses.dataclass(frozen=True)
class Outcome:
    """An evaluation in the arrays of its case, on the host or in JAX, and what the function did besides."""

    values: list[Any]
    derivatives: Sequence[Any | None] = ()
    places: Sequence[str] = ()  # the devices that held the results
    overwritten: Sequence[int] = ()  # positions among the arrays, then the cotangents
    overruns: Sequence[tuple[int, ...]] = ()  # the shapes of arrays of its own, just past which it wrote
    allocations: int = 0  # of such arrays, if they were watched
    left_out: Sequence[int] = ()  # arguments whose gradients were not asked for

    def of(self, quantity: Quantity) -> Sequence[Any]:
        return self.values if quantity is Quantity.VALUE else self.derivatives


# Runs a backward pass with these cotangents, laid out so.
Pullback = Callable[[Sequence[np.ndarray], Layout], Sequence[Any]]


class Function(abc.ABC):
    """A function on one device, as a function of the flat list `call.arrays`.

    Constructing it raises UsageError if the device is missing. Use it inside `with`, which afterwards puts back
    whatever running it has changed of the user's.
    """

    library: ClassVar[str]  # its name in a sentence
    device_kinds: ClassVar[tuple[str, ...]] = ("cpu", "gpu")
    strided: ClassVar[bool] = True  # whether its arrays can have strides
    differentiable: ClassVar[bool] = True
    has_inference_mode: ClassVar[bool] = False  # whether a function can tell that gradients are switched off
    compiles: ClassVar[bool] = False  # whether each new shape costs a compilation
    keeps_state: ClassVar[bool] = True  # whether its arrays can be written to, and so carry something between calls
    can_be_poisoned = False  # whether the memory that a function allocates can be prepared for it
    index_dtype: ClassVar[str] = "int32"
    advances_random_state = False  # if not, every call draws the same random numbers

    def __init__(self, fn: Callable[..., Any], call: Call, device: str) -> None:
        self.fn, self.call, self.device = fn, call, device
        self.name = name_of(fn)
        self._device = self.find_device(device)
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with ONE_AT_A_TIME:
            self._cleanup.callback(random.setstate, random.getstate())
            self._cleanup.callback(np.random.set_state, np.random.get_state())
        return self

    def __exit__(self, *details: object) -> None:
        with ONE_AT_A_TIME:
            self._cleanup.close()

    # The framework's devices and arrays.

    @staticmethod
    @abc.abstractmethod
    def find_device(device: str) -> Any:
        """The framework's own object for it."""

    @staticmethod
    def gpu_name(device: str) -> str:
        return ""

    @staticmethod
    @abc.abstractmethod
    def place_of(x: Any) -> str:
        """The device that an array is on."""

    @abc.abstractmethod
    def put(self, x: np.ndarray) -> Any:
        """A copy on the device."""

    def view(self, buffer: Any, storage: Storage) -> Any:
        """The array that `storage` describes, in `buffer`. Frameworks that have strides define this."""
        raise NotImplementedError

    def empty(self, length: int, dtype: np.dtype) -> Any:
        """A buffer that is never touched, and so costs only addresses on the host."""
        raise NotImplementedError

    def refill(self, own: Any, x: np.ndarray) -> None:
        """In place."""
        own[...] = self.put(x)

    def copy(self, own: Any) -> Any:
        return self.put(to_numpy(own))

    def has_same_bits(self, a: Any, b: Any) -> bool:
        return to_numpy(a).tobytes() == to_numpy(b).tobytes()

    def kept(self, y: Any) -> Any:
        """A result that no later call can write to."""
        return self.copy(y) if self.keeps_state else y

    def unlike(self, first: Evaluation, others: Sequence[Evaluation]) -> list[Evaluation]:
        """Those whose bits are not the first one's."""
        return [own for own in others if not all(map(self.are_identical, first, own))]

    def are_identical(self, first: Sequence[Any], second: Sequence[Any]) -> bool:
        """Bit for bit, so that there is nothing to judge. The arrays may be its own, the host's or JAX's."""
        return len(first) == len(second) and all(map(self._is_identical, first, second))

    def _is_identical(self, a: Any, b: Any) -> bool:
        if a is None or b is None:
            return a is b
        if tuple(a.shape) != tuple(b.shape):
            return False
        if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
            return to_numpy(a).dtype == to_numpy(b).dtype and Function.has_same_bits(self, a, b)
        a, b = (self.from_jax(x) if isinstance(x, jax.Array) else x for x in (a, b))
        return a.dtype == b.dtype and self.has_same_bits(a, b)

    def from_jax(self, x: Any) -> Any:
        """Without a copy, where the framework can share memory."""
        return self.put(np.asarray(x))

    @staticmethod
    def to_jax(y: Any) -> Any:
        """Something that `jax.device_put` takes. Without a copy, where the framework can share memory."""
        return to_numpy(y)

    # The function.

    @staticmethod
    def signature(fn: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(fn)

    @staticmethod
    def wants_gradient(thing: Any) -> bool:
        """Whether an array, or a module, says that it is to be differentiated."""
        return False

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """NaN and overflow are put in on purpose, so neither is cause for a warning."""
        with ONE_AT_A_TIME, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            yield

    def held(self) -> contextlib.AbstractContextManager[None]:
        """Around many calls, which it makes cheaper."""
        return self.scope()

    def value(self, arrays: Sequence[Any]) -> Evaluation:
        return self.evaluate(Quantity.VALUE, Operands(arrays))

    def begin(self, arrays: Sequence[Any], chosen: Sequence[int]) -> tuple[list[Any], Pullback]:
        """A forward pass whose backward pass, for the `chosen` arrays, can be run later and more than once."""
        raise Unsupported(f"refops cannot hold a backward pass of {self.library} back")

    def evaluate(self, quantity: Quantity, operands: Operands, inference: bool = False) -> Evaluation:
        """On the framework's own arrays. Raises Unsupported for a mode that the function lacks."""
        if quantity is not Quantity.VALUE and not self.differentiable:
            raise Unsupported(f"{self.library} has no derivatives")
        with self.scope():
            return self._evaluate(quantity, operands, inference)

    @abc.abstractmethod
    def _evaluate(self, quantity: Quantity, operands: Operands, inference: bool) -> Evaluation: ...

    def run(self, case: Case, quantity: Quantity, inference: bool = False) -> Outcome:
        """Complex gradients follow JAX's convention. Dense JAX arrays on its own device never leave that."""
        given = case.operands(quantity)
        layouts = [*(case.layouts or [Layout.DENSE] * len(case.arrays))]
        layouts += [case.cotangent_layout] * len(given.cotangents)
        stays = set(layouts) == {Layout.DENSE} and all(map(self._is_here, given.flat()))
        with self.scope():
            if stays:
                placed = list(map(self._share, given.flat()[: len(layouts)]))
            else:
                placed = list(map(self._place, map(np.asarray, given.flat()[: len(layouts)]), layouts))
            own, count = [x for x, _ in placed], len(case.arrays)
            tangents = [None if t is None else self.put(np.asarray(t)) for t in given.tangents]
            found = self.evaluate(quantity, Operands(own[:count], own[count:], tangents), inference)
            return dataclasses.replace(
                self._in_jax(found) if stays else self.fetch(found),
                places=self._places([y for y in found.of(quantity) if y is not None]),
                overwritten=[i for i, (_, has_changed) in enumerate(placed) if has_changed()],
            )

    def run_poisoned(self, case: Case, quantity: Quantity) -> Outcome:
        """With NaN in the memory that it allocates and does not fill. Frameworks that can be poisoned define this."""
        raise NotImplementedError

    @staticmethod
    def conjugated(arrays: Sequence[Any]) -> Sequence[Any]:
        """Cotangents or gradients, from JAX's complex convention to the framework's or back."""
        return arrays

    def fetch(self, found: Evaluation) -> Outcome:
        """Copies on the host."""
        values, derivatives = ([None if y is None else np.array(to_numpy(y)) for y in group] for group in found)
        return Outcome(values, derivatives)

    def _is_here(self, x: Any) -> bool:
        return isinstance(x, jax.Array) and x.dtype.kind != "c" and devices.place_of(x) == self.device

    def _in_jax(self, found: Evaluation) -> Outcome:
        device = devices.jax_device(self.device)

        def moved(y: Any) -> Any:
            return jax.device_put(self.to_jax(y) if self.place_of(y) == self.device else to_numpy(y), device)

        with devices.plain_settings(device):
            values, derivatives = ([None if y is None else moved(y) for y in group] for group in found)
        return Outcome(values, derivatives)

    def _share(self, x: Any) -> tuple[Any, Callable[[], bool]]:
        """Like `_place`, for a JAX array. The function gets a copy."""
        own = self.copy(self.from_jax(x))
        return own, lambda: not self.has_same_bits(own, self.from_jax(x))

    def _place(self, x: np.ndarray, layout: Layout) -> tuple[Any, Callable[[], bool]]:
        """The array on the device, and a test of whether it, or the memory around it, has been written to."""
        if not self.strided:
            return self.put(x), lambda: False
        if layout is Layout.FAR:
            length, storage = far_apart(x)
            own = self.view(self.empty(length, x.dtype), storage)
            self.refill(own, x)
            return own, lambda: not self.has_same_bits(own, self.put(x))
        storage = lay_out(x, layout)
        buffer = self.put(storage.buffer)
        return self.view(buffer, storage), lambda: storage.differs_from(to_numpy(buffer))

    def _places(self, results: Sequence[Any]) -> list[str]:
        return [self.place_of(y) for y in results]

    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Things with the shapes and dtypes of its results."""
        return self.run(Case(GIVEN, tuple(arrays)), Quantity.VALUE).values

    def is_safe_on_cpu(self, case: Case) -> bool:
        """Whether host arrays can do no harm to a function that is known to work on this GPU."""
        return True

    # Step by step. A framework that cannot look inside a function sees it as one step.

    def walk(
        self, hook: Hook[Value], quantity: Quantity, operands: Operands, values: Sequence[Value], whole: bool = False
    ) -> list[Value]:
        """Gives each step to `hook`. `values` are the hook's own for `operands.flat()`; so are the results.

        These are the quantity's. With `whole` the function's values come before any derivatives, and no step is spared.
        """
        return hook.step(_Opaque(self, quantity, operands, whole), list(values))

    def survey(self, arrays: Sequence[Any]) -> Survey:
        format = coarsest(formats_of([*arrays, *self.outputs(arrays)]))
        return Survey(frozenset([StepKind.ROUNDED]), None, format)


class _Opaque(Step):
    """A whole function as one rounded step. It runs in its own dtypes, even where float64 is asked for."""

    kind = StepKind.ROUNDED

    def __init__(self, function: Function, quantity: Quantity, like: Operands, whole: bool) -> None:
        self.name, self.format = function.name, coarsest(formats_of(like.arrays))
        self._function, self._quantity, self._like, self._whole = function, quantity, like, whole

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        given = iter(arrays)
        operands = self._like.map(lambda like: narrow(next(given), like.dtype))
        outcome = self._function.run(Case(GIVEN, *map(tuple, operands)), self._quantity)  # type: ignore[arg-type]
        if self._quantity is Quantity.VALUE:
            return outcome.values
        like = outcome.values if self._quantity is Quantity.JVP else operands.arrays
        derivatives = zeros_for_missing(outcome.derivatives, [x for x in like if is_floating(x)])
        return [*outcome.values, *derivatives] if self._whole else derivatives

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        draws = [self.run([draw(x, number) for x in stacks]) for number in range(depth_of(stacks))]
        return [widen(np.stack(each)) for each in zip(*draws, strict=True)]


def zeros_for_missing(derivatives: Sequence[np.ndarray | None], like: Sequence[Any]) -> list[np.ndarray]:
    """A derivative that a function does not give is zero."""
    return [np.zeros(x.shape, x.dtype) if y is None else y for y, x in zip(derivatives, like, strict=True)]


def flatten(result: Any, is_array: Callable[[Any], bool]) -> list[Any]:
    """The arrays of a result, in the order in which JAX flattens a reference's."""
    if is_array(result):
        return [result]
    if isinstance(result, dict):
        result = [result[key] for key in sorted(result)]
    if not isinstance(result, list | tuple):
        raise TypeError(f"the function returned {type(result).__name__}, not an array of its framework")
    return [leaf for part in result if part is not None for leaf in flatten(part, is_array)]
