"""A framework's transformations of functions, as the laws need them: derivatives, `vmap`, `checkpoint` and so on."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from checks.core.case import Case, Operands
from checks.core.result import Observation
from checks.core.words import Quantity, Word
from checks.frameworks.function import Evaluation, Function
from checks.program.step import Frame

Flat = Callable[..., list[Any]]  # from arrays to a list of arrays
Compute = Callable[[Operands], Evaluation]  # on the framework's own arrays
Pending = Callable[[], Evaluation]  # runs something, and gives its results on the host. It raises what that raises.


class Part(Word):
    """What a piece of hand-written code is for."""

    FORWARD = "forward rule"  # it computes the value while the function is differentiated
    BACKWARD = "backward rule"
    FORWARD_MODE = "forward-mode rule"
    TRANSPOSE = "transpose rule"
    BATCHING = "batching rule"
    EAGER = "eager implementation"
    LOWERING = "lowering rule"
    PARTITIONING = "partitioning rule"


class Written(NamedTuple):
    """One hand-written part of a function that has rules of its own."""

    name: str  # of that function
    part: Part
    place: Frame

    def __str__(self) -> str:
        return f"the {self.part} of {self.name} at {self.place[0]}:{self.place[1]}"


class Transforms(abc.ABC):
    """For one function. Host arrays go in and come out, with complex gradients in JAX's convention."""

    compiles = False  # whether each further way of calling the function costs a compilation
    moveaxis: Callable[[Any, int, int], Any]  # as NumPy's, and inside `vmap` too

    def __init__(self, function: Function) -> None:
        self.function = function

    def require_staging(self) -> None:
        """Raises why the function is not run under `jit`, in a framework that has that."""
        return None

    @abc.abstractmethod
    def flat(self, *arrays: Any) -> list[Any]:
        """The function itself."""

    def on_the_same_memory(self, *arrays: Any) -> list[Any]:
        """Like `flat`, which may give it copies of the arrays."""
        return self.flat(*arrays)

    def plainly(self, case: Case, quantity: Quantity) -> Evaluation:
        """The ordinary call, with which all others are compared."""
        outcome = self.function.run(case, quantity)
        return Evaluation(outcome.values, outcome.derivatives)

    @abc.abstractmethod
    def hand_written(self, case: Case) -> list[Written]:
        """The parts that its value and its gradient call on."""

    def is_slow_to_compile(self, case: Case) -> bool:
        return False

    @abc.abstractmethod
    def cuts(self, case: Case) -> list[tuple[str, Frame]]:
        """Where the user's own code cuts a gradient off, each with the name of the call that does it."""

    @abc.abstractmethod
    def derive(self, flat: Flat, quantity: Quantity, operands: Operands, chosen: Sequence[int]) -> Evaluation:
        """GRAD is for the `chosen` arrays, and JVP for those that have a tangent. A missing derivative is zeros."""

    @abc.abstractmethod
    def vmap(self, function: Callable[..., Any], in_axes: tuple[Any, ...]) -> Callable[..., Any]:
        """Its results have the batch on their first axis."""

    def for_each_cotangent(self, operands: Operands, axes: Sequence[int], chosen: Sequence[int]) -> list[Any]:
        """The gradients for a batch of cotangents, as a Jacobian takes them."""

        def gradients(cotangents: Sequence[Any]) -> Sequence[Any]:
            return self.derive(self.flat, Quantity.GRAD, Operands(operands.arrays, cotangents), chosen).derivatives

        return self.vmap(gradients, (list(axes),))(list(operands.cotangents))

    @abc.abstractmethod
    def checkpoint(self, flat: Flat) -> Flat:
        """The same function, whose backward pass runs its forward pass again."""

    def is_pure(self, case: Case) -> bool:
        """Whether a second call gives the same values, if only the framework's own random state is put back."""
        return True

    @abc.abstractmethod
    def scan(self, flat: Flat) -> Flat:
        """A loop over the first axis of all its arrays."""

    @abc.abstractmethod
    def prepared(self, compute: Compute, operands: Operands) -> Pending:
        """Those that are prepared before the first of them is run may be compiled together."""

    def rehearse(self, compute: Compute, operands: Operands) -> None:
        """Raises what `compute` would, at the least cost."""
        self.prepared(compute, operands)()

    def without_jit(self, compute: Compute, operands: Operands) -> Pending | None:
        """None if that is how the function is run anyway."""
        return None

    def replayed(self, compute: Compute, first: Operands, second: Operands) -> Pending | None:
        """It is captured in a CUDA graph on the first operands, and replayed on the second. None without a GPU."""
        return None

    def on_one_device(self, compute: Compute, operands: Operands) -> Pending | None:
        """None unless the function runs over a mesh."""
        return None

    def custom_ops(self, case: Case, chosen: Sequence[int]) -> Iterator[Observation]:
        """The faults and gaps that the framework's own test finds in the ops that have been registered with it."""
        return iter(())

    @abc.abstractmethod
    def says_unsupported(self, error: Exception) -> bool:
        """Whether this is the framework's word that the function cannot be transformed so."""
