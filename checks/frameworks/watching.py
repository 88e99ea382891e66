"""Running a user's model while it is watched: at the edges of its layers, or at every step."""

import abc
import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from checks.frameworks.backend import Backend
from checks.frameworks.bound import Stored
from checks.frameworks.layers import Crossing, Key, OnRanks, Port, Side, Visits, trained_on
from checks.frameworks.model import Rule, Unseen
from checks.frameworks.numbers import Numbers
from checks.program.step import Step

NO_TAG = -1  # in a tag for each element, that of one which has none
# The results and leaves from which a backward pass may start. A scalar has its cotangent here. That of an array is
# random, and is zero where a NumPy array of booleans here, which broadcasts against it, is false.
Seeds = Mapping[Port, Any]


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

    def shared(self, x: Tagged) -> Any:
        """What its twin on another rank must know of an array that is sent there."""
        return None

    def adopted(self, array: Any, shared: Any) -> Any:
        """A tag for each element of an array that some rank has sent."""
        raise NotImplementedError

    def raised(self, inputs: Sequence[Tagged]) -> None:
        """A step has refused these."""

    def results(self, results: Sequence[Tagged], others: Sequence[Any]) -> bool:
        """What the function returned or changed, and then its gradients. Returns whether the run should go on.

        `others` are the parts of its result that are none of the framework's arrays.
        """
        return True


@dataclasses.dataclass
class Run:
    """What is known of a run. It is filled in as that goes on."""

    visits: Visits
    leaves: list[Stored] = dataclasses.field(default_factory=list)  # its floating parameters and arguments
    differentiable: set[Crossing] = dataclasses.field(default_factory=set)  # a gradient could arrive at these
    passes: int = 0  # backward passes that were completed
    is_a_training_step: bool = False  # the function has taken that pass itself, with PyTorch's `backward`
    has_cleared_gradients: bool = False  # and has left none at its parameters, nor given any to an optimiser
    failure: Exception | None = None  # why the next one was not
    remarks: list[str] = dataclasses.field(default_factory=list)
    rules: list[Rule] = dataclasses.field(default_factory=list)
    unseen_rules: Unseen = dataclasses.field(default_factory=dict)
    unsummed_axes: dict[str, int] = dataclasses.field(default_factory=dict)  # the mesh axes that lack a `psum`
    buffers: list[Stored] = dataclasses.field(default_factory=list)  # its floating state, such as running statistics
    written: set[str] = dataclasses.field(default_factory=set)  # the buffers that the forward pass has changed
    ranks: int = 1  # with more than one, a plan's `cross` may be shown an `OnRanks` in the place of an array
    shards: dict[str, OnRanks] = dataclasses.field(default_factory=dict)  # the leaves that differ between the ranks
    averages: bool = False  # whether its engine averages the ranks' gradients, as DDP and FSDP do


def every_result(run: Run) -> Seeds:
    return dict.fromkeys(trained_on([port for port in run.visits.whole.ports if port.side is Side.OUTPUT]), 1)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a model is to be run. Its compiled parts run as plain code, except those in `compiled`."""

    order: int = 0  # backward passes
    trained: Collection[str] | None = None  # leaves that get a gradient, beside those that ask for one
    seeds: Callable[[Run], Seeds] = every_result
    # It gets each array at the edge of a layer, and its source if the run is recorded. It may return one to go on with.
    cross: Callable[[Crossing, Any, Any], Any] | None = None
    by_rank: bool = False  # whether `cross` is shown the shards of a JAX mesh as an `OnRanks`, and not as a batch
    sees_layers: bool = True  # if not, `cross` needs only the function's own arrays
    recorded: bool = False
    compiled: Collection[Key] = ()  # nothing inside these is seen, unless there are `taps`
    # The compiled parts are compiled whole, with the user's compiler and options, but hand out the arrays at their
    # layers' ports: the run has the visits and crossings of a plain one. What `cross` returns is ignored.
    # Where that cannot be done, the run raises.
    taps: bool = False
    compiles: bool = False  # a JAX function that is among them is jitted, even if the user's own is not
    observer: Observer | None = None
    sees_steps: bool = True  # if not, the observer gets only the results
    gates: Any = None  # of one rank among several, if the observer is to see what the others send it
    finds_rules: bool = False
    runs_hooks: bool = False  # gradients are accumulated as in training, which is when ranks reduce them
    compares_shards: bool = False  # whether to look for results of a `shard_map` that lack a `psum`


class Watchable(abc.ABC):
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
    def backend_beside(self, x: Any) -> Backend:
        """The one on which the steps that made this array can be taken again."""

    @abc.abstractmethod
    def again(self, step: Step, arrays: Sequence[Any]) -> tuple[Step, list[Any]]:
        """One that an observer has been shown, as it is for operands of other shapes, and its results."""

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
    def adapt_to(self, other: "Watchable") -> None:
        """Arguments that suit the other's parameters get the dtype and device of its own."""

    def close(self) -> None:
        return None


def commonest_dtype(sizes: Iterable[tuple[str, int]]) -> str | None:
    """`sizes` has the dtype of each array, and its number of elements."""
    totals: collections.Counter[str] = collections.Counter()
    for dtype, size in sizes:
        totals[dtype] += size
    return max(totals, key=totals.__getitem__, default=None)
