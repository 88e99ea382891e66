"""An ATen op as the payload of a step: it can be run again on other operands, natively or in float64."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from checks.core.errors import NoFloat64, is_out_of_memory, mentions
from checks.frameworks.torch import collectives, ops, private
from checks.frameworks.torch.tensors import each_changed, is_floating_tensor, is_plain, mapped, tensors_in, wide_dtype
from checks.frameworks.torch.wide_forms import SCALED_PRODUCTS, WIDE_FORMS, quickest_convolution
from checks.program.step import Stack, StepKind, aligned, depth_of, draw

_NO_FLOAT64 = ("not implemented for", "unsupported dtype", "unsupported data type", "got double", "not supported")
# Two shares by which a custom op's operands are moved: one that float32 cannot see, and one that it can.
_FINE, _COARSE = 2.0**-34, 2.0**-10


@dataclasses.dataclass(frozen=True)
class Form:
    """Stands for a tensor among an op's arguments."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_read: bool = True  # if not, it is no operand of the step
    is_written: bool = False
    is_shaping: bool = False  # its values decide the shapes of the results


class _Text(str):
    def __repr__(self) -> str:
        return self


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


def operands_of(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors whose values an op reads."""
    unread = ops.unread_parameters(func)
    return tensors_in([x for key, x in (*enumerate(args), *kwargs.items()) if key not in unread])


def _as_its_wide_form(func: Any, args: Any, kwargs: Any) -> torch.Tensor:
    own = ops.named_arguments(func, args, kwargs)
    wide = ops.named_arguments(func, *mapped(args, kwargs, _widener(args[0].device)))
    return WIDE_FORMS[ops.plain_name(func)](wide, own).to(own["out_dtype"] or args[0].dtype)


def run_anywhere(func: Any, args: Any, kwargs: Any) -> Any:
    """The CPU has some ops only for float32 and wider, and lacks some products of float8 that a GPU has."""
    if ops.plain_name(func) in SCALED_PRODUCTS and not args[0].is_cuda:
        return _as_its_wide_form(func, args, kwargs)
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        halves = [x for x in tensors_in(args) if x.is_floating_point() and x.itemsize == 2]
        if not halves or not mentions(error, ["not implemented for"]) or ops.may_write(func):
            raise
    args, kwargs = mapped(args, kwargs, lambda x: x.float() if any(x is half for half in halves) else x)
    return private.pytree.tree_map(
        lambda y: y.to(halves[0].dtype) if is_floating_tensor(y) else y, func(*args, **kwargs)
    )


class AtenOp:
    """An op with its arguments, among which each plain tensor is only a Form. A sparse one stays, as a constant."""

    def __init__(self, func: Any, args: Any, kwargs: Any, result: Any, kind: StepKind) -> None:
        self.func, self._kind, outputs = func, kind, ops.outputs_of(func, args, kwargs, result)
        self._shapes, self._dtypes = [y.shape for y in outputs], [y.dtype for y in outputs]
        unread, written, shaping = (
            ops.unread_parameters(func),
            ops.written_by(func, args, kwargs),
            ops.shaping(func, args),
        )
        self.operands: list[Form] = []
        # For each part of its result, and then for each argument that it writes: which output that is, if any.
        self._returned = [_position(y, outputs) for y in _parts(result)]
        self._updated = [_position(x, outputs) for x in written]

        def form_of(key: int | str, x: Any) -> Any:
            if not is_plain(x):
                return x
            is_written, is_shaping = any(x is y for y in written), any(x is y for y in shaping)
            form = Form(tuple(x.shape), x.stride(), x.dtype, x.device, key not in unread, is_written, is_shaping)
            if form.is_read:
                self.operands.append(form)
            return form

        args, kwargs = ops.as_in_its_own_dtype(func, args, kwargs)
        self.args = [each_changed(x, functools.partial(form_of, i)) for i, x in enumerate(args)]
        self.kwargs = {name: each_changed(x, functools.partial(form_of, name)) for name, x in kwargs.items()}

    def filled(
        self, arrays: Sequence[Any], unread: Callable[[Form], Any], setting: Callable[[Any], Any] = lambda x: x
    ) -> tuple[list[Any], dict[str, Any]]:
        """Its arguments, with these arrays as the operands."""
        given = iter(arrays)

        def fill(x: Any) -> Any:
            if isinstance(x, Form):
                return next(given) if x.is_read else unread(x)
            return setting(x)

        return mapped(self.args, self.kwargs, fill)

    def matching(self, result: Any, written: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """Of the tensors that its formula has given and written, those that stand for its floating outputs."""
        pairs = [*zip(self._updated, written, strict=True), *zip(self._returned, _parts(result), strict=False)]
        floating = [(i, y) for i, y in pairs if i is not None and is_floating_tensor(y)]
        return {i: y for i, y in floating if y.numel() == self._shapes[i].numel() > 0}

    def call_text(self, count: int) -> str:
        names = [_Text(f"input{i}") for i in range(count)]
        args, kwargs = self.filled(names, lambda x: _Text(f"torch.empty({x.shape}, dtype={x.dtype})"))
        given = [*map(repr, args), *(f"{name}={x!r}" for name, x in kwargs.items())]
        return f"torch.ops.{self.func}({', '.join(given)})"

    def arguments_for(self, arrays: Sequence[torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """For a call on these operands that leaves them as they are."""
        arrays = [x.clone() if form.is_written else x for x, form in zip(arrays, self.operands, strict=True)]
        return self.filled(arrays, lambda x: torch.zeros(x.shape, dtype=x.dtype, device=x.device))

    def run(self, arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        args, kwargs = self.arguments_for(arrays)
        return ops.outputs_of(self.func, args, kwargs, self.func(*args, **kwargs))

    def run_narrow(self, stacks: Sequence[Stack]) -> list[Stack]:
        return self._draw_by_draw(self.run_as_written, stacks)

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        """After the stacks of its operands there may be that of its constant."""
        if self._kind is StepKind.CAST or ops.copies(self.func):
            (source,), (shape,) = stacks, self._shapes
            source = source.reshape(len(source), *[1] * (len(shape) + 1 - source.ndim), *source.shape[1:])
            return [source.to(wide_dtype(self._dtypes[0])).expand(len(source), *shape)]
        if self.func is torch.ops.aten.view.dtype:
            return self.run_narrow(stacks)
        if ops.is_a_whole_layer(self.func) or collectives.entry_of(self.func):
            raise NoFloat64(ops.shown_name(self.func))
        with contextlib.nullcontext() if stacks and all(map(is_floating_tensor, stacks)) else _float64_by_default():
            if stacks and ops.takes_whole_stacks(self.func):
                return self._in_float64(aligned(stacks), xp.device, depth_of(stacks))
            if stacks and not ops.plain_name(self.func):
                self._require_all_digits([x[0] for x in stacks], xp.device)
            return self._draw_by_draw(lambda arrays: self._one_draw(arrays, xp.device), stacks)

    def _draw_by_draw(self, run: Callable[[list[Any]], list[Any]], stacks: Sequence[Stack]) -> list[Stack]:
        """A draw that has left the domain says nothing, and so is the truth. It is the truth that decides a shape."""
        shaping = [i for i, form in enumerate(self.operands) if form.is_shaping]  # a constant's stack may follow
        stacks = [x[:1] if i in shaping else x for i, x in enumerate(stacks)]
        draws = [run([x[0] for x in stacks])]
        if shaping and [y.shape for y in draws[0]] != self._shapes:
            raise NoFloat64(f"{ops.shown_name(self.func)}, whose result has another shape there")
        for number in range(1, depth_of(stacks)):
            found = draws[0]
            with unless_refused():
                found = run([draw(x, number) for x in stacks])
            draws.append(found if [y.shape for y in found] == [y.shape for y in draws[0]] else draws[0])
        return [each[0][None] if len(each) == 1 else torch.stack(each) for each in zip(*draws, strict=True)]

    def run_as_written(self, arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        own = [x.to(form.device, form.dtype).contiguous() for x, form in zip(arrays, self.operands, strict=True)]
        return [y.to(arrays[0].device if arrays else y.device, wide_dtype(y.dtype)) for y in self.run(own)]

    def _one_draw(self, arrays: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        if self._kind is not StepKind.PRODUCT:  # many kernels rely on autograd to have done this
            arrays = [x.contiguous() for x in arrays]
        with quickest_convolution(ops.plain_name(self.func), self.args, self._shapes, device):
            found = self._in_float64(arrays, device)
        return self._with_its_own_signs(found, arrays) if ops.vectors_of(self.func) else found

    def _with_its_own_signs(self, found: list[torch.Tensor], arrays: Sequence[Any]) -> list[torch.Tensor]:
        """LAPACK may turn a vector round in float64. The truth has the signs that the op gives as it is run."""
        own, axes = self.run_as_written(arrays), ops.vectors_of(self.func)
        signs = {i: (found[i].conj() * own[i]).sum(axis).real < 0 for i, axis in axes.items() if found[i].ndim > 1}
        shared = min(signs.values(), key=lambda x: x.shape[-1], default=None)  # left and right ones turn together
        for i, is_turned in signs.items():
            assert shared is not None
            is_turned = torch.cat([shared, is_turned[..., shared.shape[-1] :]], -1)
            found[i] = torch.where(is_turned.unsqueeze(axes[i]), -found[i], found[i])
        return found

    def _in_float64(self, arrays: Sequence[Any], device: torch.device, depth: int | None = None) -> list[torch.Tensor]:
        """On one draw, or on whole stacks of this depth."""
        func, name, (operands, constant) = self.func, ops.plain_name(self.func), self._apart(arrays, depth)
        args, kwargs = self.filled(
            operands, lambda x: torch.zeros(x.shape, dtype=wide_dtype(x.dtype), device=device), _widener(device)
        )
        if name in WIDE_FORMS:
            own = ops.named_arguments(func, self.args, self.kwargs)
            return [WIDE_FORMS[name](ops.named_arguments(func, args, kwargs), own)]
        if constant:
            return tensors_in(ops.with_a_tensor_for_its_constant(func, args, kwargs, *constant))
        try:
            found = ops.outputs_of(func, args, kwargs, func(*args, **kwargs))
        except Exception as error:
            if is_out_of_memory(error) or (name and not mentions(error, _NO_FLOAT64)):
                raise
            raise NoFloat64(ops.shown_name(func)) from error
        if any(y.dtype != wide_dtype(y.dtype) and y.numel() for y in found):
            raise NoFloat64(ops.shown_name(func))
        return found

    def _apart(self, arrays: Sequence[Any], depth: int | None) -> tuple[list[Any], Sequence[Any]]:
        """The operands, of which those that it writes to are copies, and any constant."""
        operands = []
        for x, form in zip(arrays, self.operands, strict=False):
            if form.is_written:
                x = (x if depth is None else x.expand(depth, *x.shape[1:])).clone()
            operands.append(x)
        return operands, arrays[len(operands) :]

    def _require_all_digits(self, arrays: Sequence[torch.Tensor], device: torch.device) -> None:
        """A custom op may take float64 and compute in float32. Most of its results then ignore a fine move."""

        def results(share: float) -> list[torch.Tensor]:
            moved = [x * (1 + share) if is_floating_tensor(x) else x for x in arrays]
            return list(filter(is_floating_tensor, self._one_draw(moved, device)))

        for y, fine, coarse in zip(results(0), results(_FINE), results(_COARSE), strict=True):
            following = int(((coarse - y).abs() > _COARSE**2 * y.abs()).sum())
            if 2 * following > y.numel() and 4 * int(((fine - y).abs() > 0).sum()) < following:
                raise NoFloat64(ops.shown_name(self.func))


def _parts(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else [result]


def _position(x: Any, outputs: Sequence[torch.Tensor]) -> int | None:
    return next((i for i, y in enumerate(outputs) if y is x), None)


def _widener(device: torch.device) -> Callable[[Any], Any]:
    """For an op's settings."""

    def wide(x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return wide_dtype(x)
        if isinstance(x, torch.device):
            return device
        return x.to(device, wide_dtype(x.dtype)) if torch.is_tensor(x) else x

    return wide
