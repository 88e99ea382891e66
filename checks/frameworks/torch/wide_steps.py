"""ATen operations on stacks of float64 tensors."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from checks.core.errors import is_out_of_memory, mentions
from checks.frameworks.steps import Stack, Step, StepKind, aligned, depth_of, draw
from checks.frameworks.torch import convolutions, steps
from checks.frameworks.torch.memory import View
from checks.frameworks.torch.modes import mapped
from checks.frameworks.torch.steps import AtenStep, plain_name, tensors_in
from checks.frameworks.torch.tensors import is_floating_tensor, wide_dtype

_WITH_A_CONSTANT = ("add", "sub", "rsub", "mul", "div")
_NO_FLOAT64 = ("not implemented for", "unsupported dtype", "unsupported data type", "got double", "not supported")


def constant_of(func: Any, args: Any) -> float | None:
    """The Python number in an op such as x * 0.1, which is an operand like any other."""
    name = plain_name(func)
    has_one = len(args) > 1 and isinstance(args[1], int | float) and is_floating_tensor(args[0])
    is_exact = has_one and name not in steps.COMPARISONS and isinstance(args[1], int)
    return float(args[1]) if has_one and not is_exact and name in (*_WITH_A_CONSTANT, *steps.COMPARISONS) else None


@contextlib.contextmanager
def unless_refused() -> Iterator[None]:
    """Passes over an op's complaint about its arguments."""
    try:
        yield
    except (RuntimeError, IndexError, TypeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise


@contextlib.contextmanager
def _float64_by_default() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class WideStep(AtenStep):
    """It is given the stacks of its tensors, and then that of its constant, if it has one."""

    lacks_float64 = False

    def __init__(
        self, func: Any, args: Any, kwargs: Any, outputs: Sequence[torch.Tensor], device: torch.device
    ) -> None:
        super().__init__(func, args, kwargs, outputs)
        self._args, self._kwargs = _in_its_own_range(self._plain, list(args)), dict(kwargs)
        self._outputs, self._device = outputs, device
        self._written = steps.outputs_of(func, args, kwargs, None)
        self._kwargs.pop("memory_format", None)
        self._has_constant = constant_of(func, args) is not None

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        return [y[0] for y in self.run_wide([x[None] for x in arrays], torch)]

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        if self.kind is StepKind.CAST or self._plain == "copy":
            (like,) = self._outputs
            source = stacks[-1]
            source = source.reshape(len(source), *[1] * (like.ndim + 1 - source.ndim), *source.shape[1:])
            return [source.to(wide_dtype(like.dtype)).expand(len(source), *like.shape)]
        with contextlib.nullcontext() if stacks and all(map(is_floating_tensor, stacks)) else _float64_by_default():
            if self._takes_whole_stacks(stacks):
                return self._call(aligned(stacks), depth_of(stacks))
            draws = [self._one_draw([x[0] for x in stacks])]
            for number in range(1, depth_of(stacks)):
                found = draws[0]  # a draw that has left the domain says nothing, and so is the truth
                with unless_refused():
                    found = self._one_draw([draw(x, number) for x in stacks])
                draws.append(found)
        return [each[0][None] if len(each) == 1 else torch.stack(each) for each in zip(*draws, strict=True)]

    def _takes_whole_stacks(self, stacks: Sequence[Stack]) -> bool:
        needs_a_scalar = self._func._overloadname == "Tensor" and self._plain in ("masked_fill", "fill")
        return steps.is_pointwise(self._func) and bool(stacks) and not needs_a_scalar and "out" not in self._kwargs

    def _one_draw(self, arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if self.kind is not StepKind.PRODUCT:  # many kernels rely on autograd to have done this
            arrays = [x.contiguous() for x in arrays]
        if self._func is torch.ops.aten.view.dtype:
            return self._in_its_own_dtypes(arrays)
        if self._plain == "_scaled_mm" and _has_plain_scales(*arrays) and self._outputs[0].itemsize > 1:
            a, b, a_scales, b_scales, *bias = arrays
            return [a @ b * a_scales * b_scales + sum(bias)]
        try:
            with convolutions.as_products(self._plain, self._args, self._outputs, self._device):
                return self._call(arrays)
        except RuntimeError as error:
            if self._plain and not mentions(error, _NO_FLOAT64):
                raise
            self.lacks_float64 = True
            return self._in_its_own_dtypes(arrays)

    def _in_its_own_dtypes(self, arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given = iter(arrays)
        args, kwargs = mapped(self._args, self._kwargs, lambda x: next(given).to(x, copy=True) if tensors_in(x) else x)
        found = steps.outputs_of(self._func, args, kwargs, self._func(*args, **kwargs))
        return [y.to(self._device, wide_dtype(y.dtype)) for y in found]

    def _call(self, arrays: Sequence[torch.Tensor], depth: int | None = None) -> list[torch.Tensor]:
        """On one draw, or on whole stacks of this depth."""
        given, func = iter(arrays), self._func

        def wide(x: Any) -> Any:
            if isinstance(x, torch.dtype):
                return wide_dtype(x)
            if isinstance(x, torch.device):
                return self._device
            if not torch.is_tensor(x):
                return x
            own = next(given)
            if any(x is y for y in self._written):
                return (own if depth is None else own.expand(depth, *own.shape[1:])).clone()
            return own

        args, kwargs = mapped(self._args, self._kwargs, wide)
        if self._has_constant:
            func, args[1] = func.overloadpacket, next(given)
            if self._plain in ("add", "sub", "rsub") and len(args) > 2:
                kwargs["alpha"] = args.pop()
        result = func(*args, **kwargs)
        return tensors_in(result) if self._has_constant else steps.outputs_of(func, args, kwargs, result)


def _has_plain_scales(a: Any, b: Any, a_scales: Any, b_scales: Any, *others: Any) -> bool:
    """One for each operand, or for each row and column, and at most a bias besides. Those of blocks are interleaved."""
    has_a_bias_at_most = [x.shape for x in others] in ([], [b.shape[1:]])
    is_by_row = (a_scales.shape, b_scales.shape) == ((len(a), 1), (1, b.shape[1]))
    return has_a_bias_at_most and (is_by_row or a_scales.numel() == b_scales.numel() == 1)


def _in_its_own_range(name: str, args: list[Any]) -> list[Any]:
    """Settings whose meaning depends on the dtype get the one that they have in the reference's own."""
    if name in ("_softmax", "_log_softmax"):
        args[2] = False
    elif name == "nan_to_num" and is_floating_tensor(args[0]):
        info = torch.finfo(args[0].dtype)
        given = [*args[1:], None, None, None]
        args[1:] = [usual if x is None else x for x, usual in zip(given, (0.0, info.max, info.min), strict=False)]
    elif name == "_fused_rms_norm" and args[3] is None:
        args[3] = torch.finfo(torch.promote_types(args[0].dtype, torch.float32)).eps
    return args


class Exact(Step):
    """A step that is defined on stacks alone."""

    kind = StepKind.EXACT

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        return [y[0] for y in self.run_wide([x[None] for x in arrays], torch)]


class Anchored(Exact):
    """A fused op. The truth is that of the op itself, and the draws depart from it as those of its formula do.

    It is given the op's `count` operands, and then the formula's result for each of the outputs `modelled`.
    """

    def __init__(self, step: WideStep, count: int, modelled: Sequence[int]) -> None:
        self.name, self._step, self._count, self._modelled = step.name, step, count, modelled

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        found = self._step.run_wide([x[:1] for x in stacks[: self._count]], xp)
        for index, part in zip(self._modelled, stacks[self._count :], strict=True):
            shortfalls = (part[:1] - part).nan_to_num_(0, 0, 0).reshape(len(part), *found[index].shape[1:])
            found[index] = found[index] - shortfalls  # adding a zero would lose the sign of -0
        return found


class Gathered(Exact):
    """The whole of a storage, from what was written through these views, in this order."""

    name = "view"

    def __init__(self, written: Sequence[View], length: int) -> None:
        self._written, self._length = written, length

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        view, first = self._written[0], stacks[0]
        if len(stacks) == 1 and view.is_whole(self._length):
            return [first.reshape(len(first), self._length)]
        unwritten = torch.nan if is_floating_tensor(first) else 0
        storages = first.new_full((depth_of(stacks), self._length), unwritten)
        for view, stack in zip(self._written, stacks, strict=True):
            once = [slice(None if stride else 1) for stride in view.strides]
            _within(view, storages)[:, *once] = _signed(view, stack)[:, *once]
        return [storages]


class Viewed(Exact):
    """What a view shows of the whole of a storage."""

    name = "view"

    def __init__(self, view: View) -> None:
        self._view = view

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        return [_signed(self._view, _within(self._view, stacks[0].contiguous()))]


def _within(view: View, storages: Stack) -> Stack:
    strides = (storages.shape[1], *view.strides)
    return storages.as_strided((len(storages), *view.shape), strides, storages.storage_offset() + view.offset)


def _signed(view: View, x: Stack) -> Stack:
    x = x.conj_physical() if view.conjugated else x
    return -x if view.negated else x


class Given(Step):
    """Numbers that were computed outside PyTorch, in the reference's own dtype."""

    name, kind = "aten.lift_fresh", StepKind.ROUNDED

    def __init__(self, x: torch.Tensor, device: torch.device) -> None:
        self.format, self._wide = steps.format_of([x]), x.to(device, wide_dtype(x.dtype), copy=True)

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        return [self._wide]

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        return [self._wide[None]]
