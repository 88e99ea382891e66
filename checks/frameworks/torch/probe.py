"""Finds out what a PyTorch function's steps are like, and what it returns, at little cost.

Large operands are *hollow*: they have addresses, which nothing reads or writes. An op on one only gets its shapes.
"""

import collections
import dataclasses
import math
import sys
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from checks.core.errors import TooLarge
from checks.core.formats import Format, coarsest
from checks.frameworks.steps import FACTORED_PER_ELEMENT, PRODUCTS_PER_ELEMENT, SORT_COST, StepKind, Survey
from checks.frameworks.torch import steps
from checks.frameworks.torch.formulas import formula_of
from checks.frameworks.torch.modes import ALLOCATIONS, Mode, is_composite, mapped, on_one_device, only_takes_a_view
from checks.frameworks.torch.steps import SOFTMAXES, AtenStep, plain_name, tensors_in
from checks.frameworks.torch.tensors import is_floating_tensor

_MOST_COMPUTED = 2**24  # elements; among hollow operands, a larger result is hollow too
_LEAST_TURNS = 8  # an op that runs this often in one place is in a loop
_TURN_COST = 4  # a step in Python costs as much as this many in a JAX loop
_FUSED_STEPS = 4  # that a fused op is taken apart into, about
_MOST_REMEMBERED = 2**14  # results in `_shapes_of_results`, which would otherwise grow for as long as the process runs
_KEEPS_MASKS = {"add", "sub", "mul", "div", "where", "masked_fill", "_to_copy", "clone"}
_KEEPS_MASKS |= {"bitwise_not", "logical_not", "bitwise_and", "logical_and"}
_SELECTS = ("where", "masked_", "gather", "index", "embedding", "nll_loss", "tril", "triu")
_SCATTERS = ("scatter", "index_put", "index_add", "index_copy")
_IGNORES_A_LABEL = ("nll_loss_forward", "nll_loss2d_forward")
_IGNORED_BY_DEFAULT = -100
_SQUARES = ("pow", "square", "var", "std", "norm")
_READS_SHAPES = ("nonzero", "masked_select", "_unique", "unique", "bincount")
_shapes_of_results: dict[Hashable, Any] = {}  # PyTorch works most of them out in Python, which is slow


class NeedsValues(Exception):
    """The function reads a value that a hollow tensor does not have."""


@dataclasses.dataclass(frozen=True)
class _Known:
    """About a storage."""

    is_hollow: bool = False
    varies: bool = False  # it depends on a floating operand
    scores: frozenset[int] = frozenset()  # the operands whose -inf it would keep


class _Place(NamedTuple):
    op: str
    size: int  # of its result
    caller: Hashable


def _caller() -> Hashable:
    """The innermost instruction that is neither PyTorch's nor ours."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", "checks.")):
        frame = frame.f_back
    return (frame.f_code, frame.f_lasti) if frame else None


class Probe(Mode):
    """`hollow` are the positions of such operands. It gives up after `patience` steps."""

    def __init__(
        self, operands: Sequence[torch.Tensor], hollow: Collection[int] | None = None, patience: float = math.inf
    ) -> None:
        super().__init__()
        self._known: Any = WeakIdKeyDictionary()
        for i, x in enumerate(operands):
            self._known[x.untyped_storage()] = _Known(i in (hollow or ()), is_floating_tensor(x), frozenset([i]))
        self._spares, self._patience = hollow is not None, patience
        self._operands = {id(x.untyped_storage()): i for i, x in enumerate(operands)}
        self._seen: set[tuple[str, StepKind, Format | None, bool]] = set()
        self._runs: collections.Counter[_Place] = collections.Counter()
        self._reached: dict[str, set[int]] = collections.defaultdict(set)  # the operands whose scores each op got
        self._marks: set[tuple[int, int]] = set()
        self._names_a_mark = False
        self._work, self._mixes, self._reads_values, self._cuts_factors = 0, False, False, False
        self.written: set[int] = set()
        self.random: str = ""  # an op that draws from the global generator

    def watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        self._patience -= 1
        if self._patience < 0:
            raise TooLarge("It takes too many steps.")
        if only_takes_a_view(func):
            return self._view(func, args, kwargs)
        args, kwargs = on_one_device(func, args, kwargs)
        inputs = [self._known.get(x.untyped_storage(), _Known()) for x in tensors_in((args, kwargs))]
        if steps.takes_only_a_form(plain_name(func)):
            inputs = []
        is_hollow = any(x.is_hollow for x in inputs)
        if reads_values(func, args):
            if is_hollow:
                raise NeedsValues
            self._reads_values |= any(x.varies for x in inputs)
        elif self._spares and not is_hollow:
            is_hollow = self._is_large(func, args, kwargs)
        result = _hollow_result(func, args, kwargs) if is_hollow else steps.run_anywhere(func, args, kwargs)
        self._note(func, args, kwargs, result, inputs, is_hollow)
        return result

    def read(self, x: torch.Tensor) -> torch.Tensor:
        known = self._known.get(x.untyped_storage(), _Known())
        if known.is_hollow:
            raise NeedsValues
        self._reads_values |= known.varies
        return x

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The backward pass of a slice fills an array of the whole size."""
        if plain_name(func) in ("select", "slice"):
            self._work += args[0].numel() // _FUSED_STEPS
        return func(*args, **kwargs)

    @staticmethod
    def _is_large(func: Any, args: Any, kwargs: Any) -> bool:
        try:
            return any(
                y.numel() > _MOST_COMPUTED for y in pytree.tree_leaves(_meta(func, args, kwargs)) if y is not None
            )
        except (NeedsValues, AttributeError):
            return False

    def _note(self, func: Any, args: Any, kwargs: Any, result: Any, inputs: Sequence[_Known], is_hollow: bool) -> None:
        name, outputs = plain_name(func), steps.outputs_of(func, args, kwargs, result)
        varies, scores = any(x.varies for x in inputs), frozenset[int]().union(*(x.scores for x in inputs))
        for y in outputs:
            storage = y.untyped_storage()
            before = self._known.get(storage, _Known())
            kept = scores if name in _KEEPS_MASKS else frozenset()
            self._known[storage] = _Known(is_hollow or before.is_hollow, varies or before.varies, kept)
        for x in steps.outputs_of(func, args, kwargs, None):
            if id(x.untyped_storage()) in self._operands:
                self.written.add(self._operands[id(x.untyped_storage())])
        if steps.is_random(func) and not any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            self.random = self.random or name
        if mark := _mark_of(name, args):
            self._marks.update((operand, mark) for operand in scores)
            self._names_a_mark |= name not in _IGNORES_A_LABEL or mark != _IGNORED_BY_DEFAULT
        if not outputs or name in ALLOCATIONS:
            return
        step, size = AtenStep(func, args, kwargs, outputs), max(y.numel() for y in outputs)
        is_pointwise = steps.is_pointwise(func) or step.kind is StepKind.CAST
        is_fused = formula_of(func, args, kwargs) is not None
        self._seen.add((name, step.kind, step.format, varies))
        if is_fused and not is_pointwise:
            self._seen.add((name, StepKind.SUM, step.format, varies))
        self._reached[name] |= scores
        self._runs[_Place(name, size, _caller())] += 1
        self._mixes |= varies and not is_pointwise
        self._cuts_factors |= steps.cut_factors(step) is not None
        self._work += size * (SORT_COST if name in ("sort", "topk") else _FUSED_STEPS if is_fused else 1)
        if step.kind is StepKind.PRODUCT:
            self._work += size * step.terms // PRODUCTS_PER_ELEMENT
        elif step.by_norm:
            self._work += size * math.isqrt(size) // FACTORED_PER_ELEMENT

    def survey(self) -> Survey:
        names = {name for name, *_ in self._seen}
        varying = [(kind, format) for _, kind, format, varies in self._seen if varies]
        loops = {key: count for key, count in self._runs.items() if count >= _LEAST_TURNS}
        maxima = self._reached["amax"] | self._reached["max"]
        return Survey(
            kinds=frozenset(kind for _, kind, *_ in self._seen),
            computed=coarsest(format for kind, format in varying if kind.computes),
            stored=coarsest(format for _, format in varying),
            largest=max((place.size * loops.get(place, 1) for place in self._runs), default=0),
            work=self._work,
            turns=_TURN_COST * sum(loops.values()),
            scans=self._has_a_recurrence(loops),
            scatters=any(name.startswith(_SCATTERS) for name in names),
            selects=any(name.startswith(_SELECTS) for name in names),
            mixes=self._mixes,
            takes_squares=any(word in name for name in names for word in _SQUARES),
            reads_values=self._reads_values,
            cuts_factors=self._cuts_factors,
            logits=frozenset(maxima & self._reached["exp"]).union(
                *(self._reached[name] for name in (*SOFTMAXES, "logsumexp"))
            ),
            marks=frozenset(self._marks),
            marks_by_default=not self._names_a_mark,
        )

    @staticmethod
    def _has_a_recurrence(loops: Collection[_Place]) -> bool:
        """Each turn of one multiplies a state, adds to it, and reads a smaller result from it."""
        return len({place.size for place in loops}) > 1 and any(place.op in ("add", "addcmul") for place in loops)


def _mark_of(name: str, args: Any) -> int | None:
    """The negative integer that an op looks for, such as a loss's `ignore_index`."""
    if name in ("eq", "ne") or name in _IGNORES_A_LABEL:
        return args[-1] if type(args[-1]) is int and args[-1] < 0 else None
    return None


def reads_values(func: Any, args: Any) -> bool:
    """Whether its result is a Python value, or has a shape that follows the values."""
    name = plain_name(func)
    if name == "index":
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        return func is torch.ops.aten.repeat_interleave.Tensor
    return name in ("_local_scalar_dense", "equal", "allclose") or name.startswith(_READS_SHAPES)


def _form(x: Any) -> Any:
    return (x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else (type(x), x)


def _as_meta(x: Any) -> Any:
    if torch.is_tensor(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return torch.device("meta") if isinstance(x, torch.device) else x


def _meta(func: Any, args: Any, kwargs: Any) -> Any:
    """Its result, in tensors that have no memory."""
    key = func, repr(mapped(args, kwargs, _form))
    if key not in _shapes_of_results:
        if len(_shapes_of_results) > _MOST_REMEMBERED:
            _shapes_of_results.clear()
        args, kwargs = mapped(args, kwargs, _as_meta)
        try:
            _shapes_of_results[key] = func(*args, **kwargs)
        except NotImplementedError as error:
            raise NeedsValues from error
    return _shapes_of_results[key]


def hollow(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> torch.Tensor:
    try:
        return torch.empty(shape, dtype=dtype) if strides is None else torch.empty_strided(shape, strides, dtype=dtype)
    except RuntimeError as error:
        raise TooLarge(f"An array of shape {tuple(shape)} does not fit into memory.") from error


def _hollow_result(func: Any, args: Any, kwargs: Any) -> Any:
    if plain_name(func) == "_linalg_check_errors":
        return None
    like = _meta(func, args, kwargs)
    if like is not None and any(result.alias_info and result.alias_info.is_write for result in func._schema.returns):
        written = steps.outputs_of(func, args, kwargs, None)
        return written[0] if torch.is_tensor(like) else tuple(written)
    if torch.is_tensor(like):
        return hollow(like.shape, like.dtype, like.stride())
    return pytree.tree_map_only(torch.Tensor, lambda y: hollow(y.shape, y.dtype, y.stride()), like)
