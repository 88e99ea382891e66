"""The recorder for PyTorch: it runs each ATen op as it is, and gives it to an interpreter as a step.

The function sees the dtypes that it was written for, so its casts, `autocast` and `finfo` mean what they always do. But
if the interpreter decides, then whatever the function reads or branches on is the interpreter's.
"""

import contextlib
import functools
import math
import sys
import traceback
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Generic

import torch
from torch.utils.weak import WeakIdKeyDictionary

from checks.core.errors import NoFloat64, TooLarge
from checks.core.formats import FLOAT32, TF32, Format
from checks.frameworks.torch import formulas, ops, private
from checks.frameworks.torch.hollow import Hollows, NeedsValues
from checks.frameworks.torch.memory import Memory, View, storage_length
from checks.frameworks.torch.modes import EachOp
from checks.frameworks.torch.steps import AtenOp, operands_of, run_anywhere, unless_refused
from checks.frameworks.torch.tensors import is_floating_tensor, is_plain, like_of, mapped, tensors_in
from checks.program.program import Formula, Program, Recording
from checks.program.step import At, Frame, Interpreter, Place, Step, StepKind, Tag, Value, unchanged

_CALL_THE_USERS_CODE = ("checks.frameworks.function", "checks.frameworks.torch.autograd")
_MOST_FORMULAS = 2**10  # that are remembered
_formulas: dict[str, Formula | None] = {}


class Recorder(Generic[Value]):
    """`on_a_gpu` says whether the settings for TF32 count, wherever the function really runs."""

    models_rounding = True  # if so, the derivative of relu is given what relu got, and not what it gave
    hollows: Hollows | None = None  # if there are any, large results are not computed
    finds_loops = False  # whether each step gets its site
    patience: float = math.inf  # it gives up after so many ops

    def __init__(self, interpreter: Interpreter[Value], on_a_gpu: bool = False) -> None:
        self.interpreter, self._on_a_gpu = interpreter, on_a_gpu
        # A cycle would keep every array until Python's collector runs, and a GPU fills before that.
        self.memory: Memory[Value] = Memory(interpreter, weakref.proxy(self))
        self.random = ""  # an op that has drawn from the global generator
        self.follows_values = False  # whether other numbers could have led to other steps, or to an error
        self._before_relu: Any = WeakIdKeyDictionary()  # its result no longer says how near the kink was
        self._varying: Any = WeakIdKeyDictionary()  # the storages that depend on a floating argument
        self._recurrent_nodes: list[range] = []
        self._frames_of_nodes: dict[int, list[Frame]] = {}  # where each node of autograd was made, by its number
        self._is_in_a_recurrent_layer = self._numpy_has_numbers = False

    def recording(self) -> contextlib.AbstractContextManager[Any]:
        return EachOp(self.op)

    def give(self, x: torch.Tensor, value: Value) -> None:
        """From here on, `x` has no other history."""
        self._write(x, value, is_new=True)
        if is_floating_tensor(x):
            self._varying[x.untyped_storage()] = True

    def _varies(self, x: torch.Tensor) -> bool:
        return is_floating_tensor(x) and not private.is_all_zeros(x) and x.untyped_storage() in self._varying

    def value_of(self, x: torch.Tensor) -> Value:
        if not is_plain(x):
            raise NoFloat64(f"a result that is a {x.layout} {type(x).__name__}, and no plain tensor")
        return self.memory.value_of(x)

    def read(self, x: torch.Tensor) -> torch.Tensor:
        """What Python is to get, when it takes a tensor's numbers."""
        return self._seen(x) if is_plain(x) else x

    def _seen(self, x: torch.Tensor) -> torch.Tensor:
        if self.hollows and x in self.hollows:
            raise NeedsValues
        self.follows_values = True
        seen = self.interpreter.read(self.value_of(x))
        return seen.to(x.device) if self.interpreter.decides else x

    def hand_to_numpy(self, x: torch.Tensor) -> None:
        """NumPy gets the numbers in their own dtype. That may decide a branch, but nothing may come back from it."""
        self.read(x)
        self._numpy_has_numbers |= is_plain(x) and self._varies(x)

    @contextlib.contextmanager
    def recurrent_layer(self) -> Iterator[None]:
        """Runs one in plain ops, since a vendor's single op has no float64 form. It keeps cuDNN's setting for TF32."""
        first, self._is_in_a_recurrent_layer = private.next_node_number(), torch.backends.cudnn.enabled
        try:
            with private.vendor_libraries(cudnn=False, onednn=False):
                yield
        finally:
            if self._is_in_a_recurrent_layer:
                self._recurrent_nodes.append(range(first, private.next_node_number()))
            self._is_in_a_recurrent_layer = False

    def op(self, func: Any, args: Any, kwargs: Any) -> Any:
        self.patience -= 1
        if self.patience < 0:
            raise TooLarge("It takes too many steps.")
        args, kwargs = self._placed(func, args, kwargs)
        if ops.gives_a_python_value(func):
            args, kwargs = mapped(args, kwargs, self.read)
            return func(*args, **kwargs)
        if ops.allocates(func):
            return self._allocate(func, args, kwargs)
        if ops.only_checks(func):  # its operand already holds the truth's
            self.follows_values = True
            return self._run(func, args, kwargs)
        if self._numpy_has_numbers and ops.takes_numbers_in(func) and is_floating_tensor(args[0]):
            raise NoFloat64("the numbers that it computes in NumPy")
        return self._compute(func, args, kwargs)

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        inputs, written = self._inputs(func, args, kwargs), ops.written_by(func, args, kwargs)
        varies = any(map(self._varies, operands_of(func, args, kwargs)))
        if self.interpreter.decides:
            ops.require_indices_inside(func, args)
        result = self._run_as_decided(func, args, kwargs)
        made = [y for y in private.pytree.tree_leaves(result) if torch.is_tensor(y) and not y.is_meta]
        if varies and not all(map(is_plain, made)):
            self._note_a_sparse_result(func)
        outputs = ops.outputs_of(func, args, kwargs, result)
        if not outputs or any(map(private.is_all_zeros, outputs)):
            return result
        step = self._step_of(func, args, kwargs, result)
        if Tag.RANDOM in step.tags and not any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            self.random = self.random or ops.plain_name(func)
        for y, value in zip(outputs, self._take(step, inputs, outputs), strict=True):
            self._write(y, value, is_new=not any(y is x for x in written))
            if varies:
                self._varying[y.untyped_storage()] = True
            if self.interpreter.decides and not is_floating_tensor(y) and y.numel() and not ops.retypes(func):
                if self.interpreter.glance(value).shape != y.shape:
                    raise NoFloat64(f"{ops.shown_name(func)}, whose result has another shape there")
                y.copy_(self.interpreter.glance(value))
        if self.models_rounding and ops.is_relu(func) and View.of(result).is_whole(storage_length(result)):
            self._before_relu[result.untyped_storage()] = inputs[0]
        return result

    def _inputs(self, func: Any, args: Any, kwargs: Any) -> list[Value]:
        inputs, rectified = list(map(self.value_of, operands_of(func, args, kwargs))), ops.result_of_a_relu(func, args)
        if rectified is not None and is_plain(rectified) and rectified.untyped_storage() in self._before_relu:
            inputs[1] = self._before_relu[rectified.untyped_storage()]
        return inputs

    def _write(self, x: torch.Tensor, value: Value, is_new: bool) -> None:
        if self._before_relu and not private.is_all_zeros(x):
            self._before_relu.pop(x.untyped_storage(), None)
        self.memory.write(x, value, is_new)

    def _run_as_decided(self, func: Any, args: Any, kwargs: Any) -> Any:
        """What decides a shape is read, as Python would read it."""
        shaping = ops.shaping(func, args)
        seen = list(map(self._seen, shaping))
        if not shaping or not is_floating_tensor(shaping[0]):  # integers are kept equal to the interpreter's
            return self._run(func, args, kwargs)
        result = func(*seen, *args[1:], **kwargs)
        return private.pytree.tree_map(lambda y: y.to(args[0].dtype) if is_floating_tensor(y) else y, result)

    def _step_of(self, func: Any, args: Any, kwargs: Any, result: Any) -> Step:
        place, outputs = self._place(), ops.outputs_of(func, args, kwargs, result)
        facts = ops.facts_of(func, args, kwargs, outputs, place.backward)
        op = AtenOp(func, args, kwargs, result, facts["kind"])
        if facts["kind"] is StepKind.PRODUCT and facts["format"] == FLOAT32:
            facts["factors"] = self._factors(func)
        if plan := formulas.formula_of(func, args, kwargs):
            record = functools.partial(_recorded, op, plan.function, facts.get("factors"), place.backward)
            facts["formula"] = functools.cache(record)
            facts["tags"] |= {Tag.ONLY_A_FORMULA} if plan.gives_the_truth else set()
            facts["scratch"] = range(plan.results, len(outputs)) if plan.results else facts["scratch"]
        facts["exact"] = functools.cache(functools.partial(_exact_form, op, facts["kind"], plan and plan.function))
        return Step(run_wide=op.run_wide, outputs=list(map(like_of, outputs)), place=place, op=op, **facts)

    def _factors(self, func: Any) -> Format | None:
        node, setting = private.running_node(), ops.tf32_setting(func)
        number = private.number_of(node) if node else None
        if self._is_in_a_recurrent_layer or any(number in span for span in self._recurrent_nodes if node):
            setting = torch.backends.cudnn.rnn
        return TF32 if self._on_a_gpu and setting.fp32_precision == "tf32" else None

    def _allocate(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        for y in tensors_in(result):
            self.memory.allocate(y)
        return result

    # A model's recorder does these otherwise.

    def _placed(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """A reference runs on the CPU too, though it makes tensors on a GPU or closes over some."""
        tensors = [x for x in private.pytree.arg_tree_leaves(*args, **kwargs) if torch.is_tensor(x)]
        if len({x.device for x in tensors if x.ndim or x.is_cuda}) < 2 or ops.copies(func):
            return args, kwargs
        device = tensors[0].device if ops.may_write(func) else torch.device("cpu")

        def moved(x: Any) -> Any:
            if not torch.is_tensor(x) or x.device == device:
                return x
            other = x.to(device)
            if is_plain(x):
                self._write(other, self.value_of(x), is_new=True)
            return other

        return mapped(args, kwargs, moved)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return self.hollows.run(func, args, kwargs) if self.hollows else run_anywhere(func, args, kwargs)

    def _take(self, step: Step, inputs: list[Value], outputs: Sequence[torch.Tensor]) -> list[Value]:
        """Random numbers do not follow from the operands, so they are kept as they were drawn."""
        if Tag.RANDOM in step.tags:
            inputs = [self.interpreter.constant(self._kept(y)) for y in outputs]
            step = Step(step.name, StepKind.EXACT, unchanged, step.outputs, step.format, frozenset([Tag.RANDOM]))
        return self.interpreter.step(step, inputs)

    def _place(self) -> Place:
        node = private.running_node()
        place = At(backward=node is not None, site=_site() if self.finds_loops else None)
        if not self.interpreter.wants_frames:
            return place
        frames = _callers()
        if node is not None:  # it is blamed on the line whose derivative it takes
            frames += self._frames_of_nodes.get(private.number_of(node), [])
        self._frames_of_nodes.setdefault(private.next_node_number() - 1, frames)
        return place._replace(frames=frames)

    def place_of_a_view(self) -> Place:
        return self._place() if self.finds_loops else At()

    def _kept(self, x: torch.Tensor) -> torch.Tensor:
        """Its numbers as they are now, if they are to be computed with."""
        return x.clone() if self.interpreter.decides else x

    def first_met(self, whole: torch.Tensor) -> Value:
        """A tensor that a reference closes over is a constant."""
        return self.interpreter.constant(self._kept(whole))

    def never_written(self, whole: torch.Tensor) -> Value:
        if not self.interpreter.decides:  # it is only surveyed
            return self.interpreter.constant(whole)
        raise NoFloat64("a Triton or CUDA kernel, or whatever else was to fill memory that no PyTorch op has written")

    def _note_a_sparse_result(self, func: Any) -> None:
        """A sparse tensor is taken as a constant, so it must not be made from the arguments."""
        raise NoFloat64(f"{ops.shown_name(func)}, which makes a sparse or nested tensor")


def _site() -> Hashable:
    """The innermost instruction that is neither PyTorch's nor ours."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", "checks.")):
        frame = frame.f_back
    return (frame.f_code, frame.f_lasti) if frame else None


def _callers() -> list[Frame]:
    """Innermost first, up to where refops has called the function or begun its backward pass."""
    frames = []
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") in _CALL_THE_USERS_CODE:
            break
        frames.append((frame.f_code.co_filename, line))
    return frames


class _FormulaRecorder(Recorder[Any]):
    """The steps of a formula share the settings of the op that it stands for."""

    def __init__(self, func: Any, factors: Format | None, backward: bool) -> None:
        super().__init__(Recording())
        self.hollows, self._cut, self._at = Hollows(), factors, At(backward=backward)
        self._of_sums = ops.tags_of_inner_sums(func)

    def _take(self, step: Step, inputs: list[Any], outputs: Sequence[torch.Tensor]) -> list[Any]:
        tags = step.tags | self._of_sums if step.kind is StepKind.SUM else step.tags
        return super()._take(step._replace(tags=tags), inputs, outputs)

    def _factors(self, func: Any) -> Format | None:
        return self._cut

    def _place(self) -> Place:
        return self._at


def _exact_form(op: AtenOp, kind: StepKind, formula: Any) -> Any:
    """Its own, or else the steps that it is made of. One that only moves or picks numbers needs neither."""
    from checks.frameworks.torch import exact_forms  # it needs python-flint

    if (form := exact_forms.form_of(op, kind)) or kind in (StepKind.EXACT, StepKind.CAST):
        return form
    formula = formula or formulas.decomposition_of(op.func)
    found = formula and _recorded(op, formula, None, False)
    if not found or not found.positions:
        return None
    parts = [step.op for step in found.program.steps if isinstance(step.op, AtenOp)]
    is_circular = any((part.func, part.args) == (op.func, op.args) for part in parts)
    return None if is_circular else found


def _recorded(op: AtenOp, function: Any, factors: Format | None, backward: bool) -> Formula | None:
    """None if the op has no formula for these arguments. It is then one rounded step."""
    key = repr((op.func, op.args, op.kwargs, factors, backward))
    if key not in _formulas:
        if len(_formulas) > _MOST_FORMULAS:
            _formulas.clear()
        _formulas[key] = None
        with private.no_dispatch_modes(), private.no_function_modes(), private.no_autocast(), torch.no_grad():
            with unless_refused(), contextlib.suppress(NeedsValues):
                _formulas[key] = _record(op, function, _FormulaRecorder(op.func, factors, backward))
    return _formulas[key]


def _record(op: AtenOp, function: Any, recorder: _FormulaRecorder) -> Formula:
    assert recorder.hollows
    make = recorder.hollows.make
    arrays = [make(form.shape, form.dtype, None if 0 in form.strides else form.strides) for form in op.operands]
    sources = [recorder.interpreter.argument(like_of(x)) for x in arrays]
    for x, source in zip(arrays, sources, strict=True):
        recorder.give(x, source)
    args, kwargs = op.filled(arrays, lambda form: make(form.shape, form.dtype))
    with recorder.recording():
        result = function(*args, **kwargs)
    given = op.matching(result, ops.written_by(op.func, args, kwargs))
    program = Program([recorder.value_of(y) for y in given.values()])
    return Formula(program, [source.node for source in sources], list(given))
