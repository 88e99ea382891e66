"""The adapter: a function of any framework, for kernel, reference and model alike."""

import abc
import contextlib
import copy
import dataclasses
import functools
import inspect
import random
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from checks.core.call import Call, name_of
from checks.core.case import GIVEN, Case, Like, Operands
from checks.core.errors import Unsupported
from checks.core.formats import coarsest, formats_of, is_floating, narrow
from checks.core.layouts import Layout
from checks.core.words import Quantity
from checks.frameworks.arrays import Arrays
from checks.frameworks.backend import Backend
from checks.frameworks.bound import Bound
from checks.frameworks.jax import devices
from checks.program.step import Interpreter, Stack, Step, StepKind, Value, depth_of, draw
from checks.program.survey import Survey
from refops.toolkit import to_numpy, widen

# Warning filters, random state and PyTorch's modes belong to the whole process, so threads take turns.
ONE_AT_A_TIME = threading.RLock()


@contextlib.contextmanager
def host_random_state_kept() -> Iterator[None]:
    """Puts back the global generators of Python and NumPy, from which a function of any framework may draw."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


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
    overwritten: Sequence[int] = ()  # without leave: positions among the arrays, then the cotangents
    overruns: Sequence[tuple[int, ...]] = ()  # the shapes of arrays of its own, just past which it wrote
    allocations: int = 0  # of such arrays, if they were watched
    left_out: Sequence[int] = ()  # arguments whose gradients were not asked for
    detached: Sequence[int] = ()  # values through which it says that no gradient flows

    def of(self, quantity: Quantity) -> Sequence[Any]:
        return self.values if quantity is Quantity.VALUE else self.derivatives


class Probed(NamedTuple):
    """What one run has shown of a function that is not traced."""

    outputs: Sequence[Like]
    survey: Survey
    written: Collection[int]  # the arguments that it writes to


# Runs a backward pass with these cotangents, laid out so.
Pullback = Callable[[Sequence[np.ndarray], Layout], Sequence[Any]]


class Function(Arrays):
    """A function on one device, as a function of the flat list `call.arrays`.

    Use it inside `with`, which afterwards puts back whatever running it has changed of the user's.
    """

    library: ClassVar[str]  # its name in a sentence
    bound_class: ClassVar[type[Bound]] = Bound
    differentiable: ClassVar[bool] = True
    has_inference_mode: ClassVar[bool] = False  # whether a function can tell that gradients are switched off
    compiles: ClassVar[bool] = False  # whether each new shape costs a compilation
    can_be_poisoned = False  # whether the memory that a function allocates can be prepared for it
    advances_random_state = False  # if not, every call draws the same random numbers
    is_a_peer = False  # it runs on the CPU only to be compared with a GPU, on small arrays

    def __init__(self, fn: Callable[..., Any], call: Call, device: str) -> None:
        super().__init__(device)
        self.fn, self.call, self.name = fn, call, name_of(fn)
        self.bound, self._cleanup = self.bound_class(fn, call.settings), contextlib.ExitStack()

    def __enter__(self) -> Self:
        with ONE_AT_A_TIME:
            self._cleanup.enter_context(host_random_state_kept())
            self._cleanup.enter_context(self.bound.kept())
        return self

    def __exit__(self, *details: object) -> None:
        with ONE_AT_A_TIME:
            self._cleanup.close()

    def _variant(self, **changes: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    @staticmethod
    def signature(fn: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(fn)

    @staticmethod
    def wants_gradient(thing: Any) -> bool:
        """Whether an array, or a module, says that it is to be differentiated."""
        return False

    @staticmethod
    def is_detached(y: Any) -> bool:
        """Whether a result of a call that is differentiated says that it has no gradient."""
        return False

    def _result(self, arrays: Sequence[Any]) -> Any:
        return self.bound.run(self.call, arrays)

    def _as_it_is_now(self, position: int, given: Any) -> Any:
        slot = self.call.slots.get(position)
        return self.bound.now_in(slot.name) if slot and slot.name and not slot.axes else given

    def _results(self, arrays: Sequence[Any], arrays_of: Callable[[Any], list[Any]]) -> list[Any]:
        """Calls it. These are the arrays that it returns, and then the arguments that are outputs."""
        call = self.call
        given = [call.projected[i].project(self.xp, x) if i in call.projected else x for i, x in enumerate(arrays)]
        result = self._result(given)
        if result is None and call.returns != 0 and (call.writable or call.written):
            outputs = tuple(given[i] for i in call.writable or call.written)
            result = outputs[0] if len(outputs) == 1 else outputs
        returned = [] if result is None else arrays_of(call.canonical(result) if call.canonical else result)
        if self.keeps_state:
            return [*(returned if call.returns != 0 else []), *(self._as_it_is_now(i, given[i]) for i in call.written)]
        # Its arrays cannot be written to. So it returns their new values, which the reference may do as well.
        return returned * 2 if len(returned) == len(call.written) == call.returns else returned

    def gradients_given(self, arrays: Sequence[Any]) -> dict[int, bool]:
        """For each array that is differentiated, whether it gets a gradient, or a rule written by hand owes it one."""
        return {i: True for i, x in enumerate(arrays) if is_floating(x)}

    def has_only_a_forward_pass(self, arrays: Sequence[Any]) -> bool:
        """Whether its framework returns derivatives all the same, which pass over the kernel that it calls."""
        return False

    def mesh_sizes(self, arrays: Sequence[Any]) -> dict[str, int]:
        """The axes of the mesh of devices that it runs over. Empty if it has none."""
        return {}

    def unsummed_axes(self, quantity: Quantity, operands: Operands) -> dict[str, int]:
        """The mesh axes along which shards hold different numbers for a result that has to be the same on all."""
        return {}

    def without_waiting(self, stale: Sequence[Any], arrays: Sequence[Any]) -> Evaluation | None:
        """Its value as the caller's next kernel would read it. None where there are no streams."""
        return None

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
        with self.scope():
            placed = []
            for i, (x, layout) in enumerate(zip(given.flat(), layouts, strict=False)):
                placed.append(self._place(x, layout, self.call.may_write(i)))
            own, count = [x for x, _ in placed], len(case.arrays)
            tangents = [None if t is None else self.adopt(t) for t in given.tangents]
            found = self.evaluate(quantity, Operands(own[:count], own[count:], tangents), inference)
            return dataclasses.replace(
                self.fetch(found, like=case.arrays),
                places=self._places([y for y in found.of(quantity) if y is not None]),
                overwritten=[i for i, (_, has_changed) in enumerate(placed) if has_changed()],
                detached=[i for i, y in enumerate(found.values) if self.is_detached(y)],
            )

    def run_poisoned(self, case: Case, quantity: Quantity) -> Outcome:
        """With NaN after its arguments, and in the memory that it allocates. Only some frameworks define this."""
        raise NotImplementedError

    @staticmethod
    def conjugated(arrays: Sequence[Any]) -> Sequence[Any]:
        """Cotangents or gradients, from JAX's complex convention to the framework's or back."""
        return arrays

    def unlike(self, first: Evaluation, others: Sequence[Evaluation]) -> list[Evaluation]:
        """Those whose bits are not the first one's."""
        return [own for own in others if not all(map(self.are_identical, first, own))]

    def fetch(self, found: Evaluation, like: Sequence[Any] = ()) -> Outcome:
        """Copies on the host. But if the arrays `like` are JAX's on its own device, the results stay there."""
        if like and all(map(self._is_here, like)):
            return self._in_jax(found)
        values, derivatives = ([None if y is None else np.array(to_numpy(y)) for y in group] for group in found)
        return Outcome(values, derivatives)

    def _in_jax(self, found: Evaluation) -> Outcome:
        device = devices.jax_device(self.device)

        def moved(y: Any) -> Any:
            return jax.device_put(self.to_jax(y) if self.place_of(y) == self.device else to_numpy(y), device)

        with devices.plain_settings(device):
            values, derivatives = ([None if y is None else moved(y) for y in group] for group in found)
        return Outcome(*jax.block_until_ready((values, derivatives)))  # an error in it is then still the function's

    def _places(self, results: Sequence[Any]) -> list[str]:
        return [self.place_of(y) for y in results]

    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Things with the shapes and dtypes of its results."""
        return self.run(Case(GIVEN, tuple(arrays)), Quantity.VALUE).values

    def is_safe_on_cpu(self, case: Case) -> bool:
        """Whether host arrays can do no harm to a function that is known to work on this GPU."""
        return True

    # Step by step. A framework that cannot look inside a function sees it as one step.

    def backend_for(self, judge: Backend) -> Backend:
        """The one whose arrays its steps take. It hands its results to `judge`."""
        return judge

    def walk(
        self, interpreter: Interpreter[Value], quantity: Quantity, operands: Operands, values: Sequence[Value]
    ) -> list[Value]:
        """Gives each step of a quantity to the interpreter, whose `values` stand for `operands.flat()`."""
        run = functools.partial(self._as_one_step, quantity, operands)
        step = Step(self.name, StepKind.ROUNDED, run, format=coarsest(formats_of(operands.arrays)))
        return interpreter.step(step, list(values))

    def survey(self, arrays: Sequence[Any]) -> Survey:
        return Survey(frozenset([StepKind.ROUNDED]), stored=coarsest(formats_of([*arrays, *self.outputs(arrays)])))

    def _as_one_step(self, quantity: Quantity, like: Operands, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        """It runs in its own dtypes, so it gives a tolerance for two of its runs, and no truth for anything else."""

        def one_draw(number: int) -> list[np.ndarray]:
            given = (draw(x, number) for x in stacks)
            operands = like.map(lambda x: narrow(next(given), x.dtype))
            outcome = self.run(Case(GIVEN, *map(tuple, operands)), quantity)  # type: ignore[arg-type]
            if quantity is Quantity.VALUE:
                return outcome.values
            arrays = outcome.values if quantity is Quantity.JVP else operands.arrays
            return zeros_for_missing(outcome.derivatives, [x for x in arrays if is_floating(x)])

        return [widen(np.stack(each)) for each in zip(*map(one_draw, range(depth_of(stacks))), strict=True)]


def zeros_for_missing(derivatives: Sequence[np.ndarray | None], like: Sequence[Any]) -> list[np.ndarray]:
    """A derivative that a function does not give is zero."""
    return [np.zeros(x.shape, x.dtype) if y is None else y for y, x in zip(derivatives, like, strict=True)]


def flatten(result: Any, is_array: Callable[[Any], bool]) -> list[Any]:
    """The arrays of a result, in the order in which JAX flattens a reference's."""
    if is_array(result):
        return [result]
    if dataclasses.is_dataclass(result) and not isinstance(result, dict):
        result = [getattr(result, field.name) for field in dataclasses.fields(result)]
    if isinstance(result, dict):
        result = [result[key] for key in sorted(result)]
    if not isinstance(result, list | tuple):
        raise TypeError(f"the function returned {type(result).__name__}, not an array of its framework")
    return [leaf for part in result if part is not None for leaf in flatten(part, is_array)]
