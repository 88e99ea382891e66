"""Running a user's model while it is watched: at the edges of its layers, or at every step."""

import abc
import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from checks.core.formats import Format
from checks.frameworks.backend import Backend
from checks.frameworks.layers import Crossing, Key, Port, Side, Visits, trained_on
from checks.frameworks.modules import Stored
from checks.frameworks.numbers import Numbers
from checks.frameworks.steps import Frame, Hook, Step, StepKind, Value

Entry = TypeVar("Entry")
CUSTOM_KERNEL = "custom kernel"  # the name of a step that the framework does not see
# For a step that also gives vectors, which may have either sign: the position of its values among its results.
VALUES_OF_A_DECOMPOSITION = {"aten._linalg_svd": 1, "aten._linalg_eigh": 0, "svd": 0, "eigh": 1}
_ONLY_RESULT = {**VALUES_OF_A_DECOMPOSITION, "aten._ctc_loss": 0}  # CTC fills its table only in part


class Tagged(NamedTuple):
    """An array, with the tag that an observer gave it: None, a number, or a number for each element."""

    array: Any
    tag: Any = None
    name: str = ""  # if no step has made it: "argument x", "parameter w" or "buffer mean"


class Observer:
    """Sees each step after it has run, in the framework's own arrays. It must not keep them without a copy."""

    def step(self, step: Step, inputs: Sequence[Tagged], outputs: Sequence[Any]) -> list[Any]:
        """Returns a tag for each output."""
        return [None] * len(outputs)

    def read(self, x: Tagged) -> Any:
        """Python, or a kernel that is not seen, is about to take its numbers. Returns its tag."""
        return x.tag

    def raised(self, inputs: Sequence[Tagged]) -> None:
        """A step has refused these."""

    def results(self, results: Sequence[Tagged], others: Sequence[Any]) -> bool:
        """What the function returned or changed, and then its gradients. Returns whether the run should go on.

        `others` are the parts of its result that are none of the framework's arrays.
        """
        return True


class Segment(abc.ABC):
    """The steps that led to some arrays, which can be taken again in float64."""

    backend: Backend
    kinds: frozenset[StepKind]
    names: Collection[str]  # of its steps
    formats: Collection[Format]
    largest: int  # elements in one array
    is_random: bool = False  # it draws from a generator, which another program may use otherwise
    has_unseen_steps: bool = False
    lacks_float64: bool = False  # a walk has met a step that runs only in its own dtype

    @abc.abstractmethod
    def walk(self, hook: Hook[Value], argument: Callable[[Any], Value]) -> Iterator[tuple[int, Value]]:
        """Each array with its position, as soon as it is made. `argument` takes in those that it starts from."""


def leading_to(ends: Iterable[Entry], before: Callable[[Entry], Iterable[Entry]]) -> list[Entry]:
    """The entries of a tape that these need, and themselves, in the order of their `number`."""
    found: set[Any] = set()
    waiting = list(ends)
    while waiting:
        entry = waiting.pop()
        if entry not in found:
            found.add(entry)
            waiting += before(entry)
    return sorted(found, key=lambda entry: entry.number)


def with_a_right_value(step: Step, outputs: Sequence[Any]) -> list[int]:
    """The positions of those of its outputs that can be judged."""
    return [i for i, y in enumerate(outputs) if math.prod(y.shape) and i == _ONLY_RESULT.get(step.name, i)]


class Opaque(Step):
    """Stands for what made an array out of sight. That is granted one rounding, at the size of the array's rows."""

    name, kind, by_norm = CUSTOM_KERNEL, StepKind.ROUNDED, True

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    def run_wide(self, stacks: Sequence[Any], xp: Any) -> list[Any]:
        return list(stacks)


@dataclasses.dataclass(frozen=True)
class RuleCall:
    """One call of a function whose derivative is written by hand."""

    name: str
    frames: Sequence[Frame]
    module: str
    written: Frame  # where the derivative is defined
    arrays: Sequence[Any]  # the floating arguments that need a gradient
    # From other such arrays to its floating results, and a function from their cotangents to the gradients.
    evaluate: Callable[[Sequence[Any]], tuple[list[Any], Callable[[Sequence[Any]], list[Any]]]]


@dataclasses.dataclass
class Run:
    """What is known of a run. It is filled in as that goes on."""

    visits: Visits
    leaves: list[Stored] = dataclasses.field(default_factory=list)  # its floating parameters and arguments
    differentiable: set[Crossing] = dataclasses.field(default_factory=set)  # a gradient could arrive at these
    passes: int = 0  # backward passes that were completed
    failure: Exception | None = None  # why the next one was not
    remarks: list[str] = dataclasses.field(default_factory=list)
    rules: list[RuleCall] = dataclasses.field(default_factory=list)


def every_result(run: Run) -> Mapping[Port, float]:
    return dict.fromkeys(trained_on([port for port in run.visits.whole.ports if port.side is Side.OUTPUT]), 1)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a model is to be run. Its compiled parts run as plain code, except those in `compiled`."""

    order: int = 0  # backward passes
    trained: Collection[str] | None = None  # leaves that get a gradient, beside those that ask for one
    # The results and leaves from which a pass may start, each with its cotangent if it is a scalar. Others' are random.
    seeds: Callable[[Run], Mapping[Port, float]] = every_result
    # It gets each array at the edge of a layer, and its source if the run is taped. It may return one to go on with.
    cross: Callable[[Crossing, Any, Any], Any] | None = None
    taped: bool = False
    compiled: Collection[Key] = ()  # nothing inside these is seen
    compiles: bool = False  # a JAX function that is among them is jitted, even if the user's own is not
    observer: Observer | None = None
    sees_steps: bool = True  # if not, the observer gets only the results
    finds_rules: bool = False


class Subject(abc.ABC):
    """A function or module with its arguments. Every run starts from the same state, and leaves it unchanged."""

    framework: ClassVar[str]
    can_compile_parts: ClassVar[bool] = False  # whether a plan's `compiled` may be layers inside compiled code
    name: str
    device: str
    numbers: Numbers

    @abc.abstractmethod
    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def array_from(x: Any) -> Any:
        """An argument that was given as another framework's array."""

    @abc.abstractmethod
    def run(self, plan: Plan) -> Run: ...

    @abc.abstractmethod
    def segment(self, sources: Sequence[Any]) -> Segment:
        """From the arrays that a taped run was given to go on with, and its leaves, to these."""

    @abc.abstractmethod
    def segment_of_step(
        self, step: Step, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> tuple[Segment, list[int]] | None:
        """One that an observer has just been shown, and the outputs that it gives. None if it cannot be repeated."""

    @abc.abstractmethod
    def snapshot(self, x: Any) -> Any:
        """The array as it is now, whatever happens to it later."""

    @abc.abstractmethod
    def on(self, device: str) -> Self:
        """With copies of its modules and arguments on that device."""

    @abc.abstractmethod
    def wants_gradients(self) -> bool: ...

    @abc.abstractmethod
    def parameter_dtype(self) -> str | None:
        """That of most of the parameters in its modules."""

    @abc.abstractmethod
    def adapt_to(self, other: "Subject") -> None:
        """Arguments that suit the other's parameters get the dtype and device of its own."""

    def close(self) -> None:
        return None


def commonest_dtype(sizes: Iterable[tuple[str, int]]) -> str | None:
    """`sizes` has the dtype of each array, and its number of elements."""
    totals: collections.Counter[str] = collections.Counter()
    for dtype, size in sizes:
        totals[dtype] += size
    return max(totals, key=totals.__getitem__, default=None)
