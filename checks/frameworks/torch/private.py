"""Every name of PyTorch's that is not public. An upgrade that changes one is mended here, and nowhere else.

A name that is gone fails when it is used. One whose meaning has changed is caught by the canaries of `hooks.py`.
"""

import contextlib
import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from checks.core.patching import intercepted

__all__ = ["TorchDispatchMode", "decomposition_table", "pytree"]

Hook = contextlib.AbstractContextManager[None]

# The dispatcher.

no_dispatch_modes = _disable_current_modes
no_function_modes = torch._C.DisableTorchFunction
no_autocast = torch._C._DisableAutocast
is_inside_a_transform = torch._C._are_functorch_transforms_active  # of `torch.func`
storage_address = torch._C._storage_address  # it is another's once the storage has been freed
safe_softmax = torch._safe_softmax  # gives zeros for a row that is all -inf
op_names = torch._C._dispatch_get_all_op_names
scaled_mm = torch._scaled_mm


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """It is switched off anyway, and doing so again would double the cost of each op."""
        return False


def schema_of(func: Any) -> Any:
    """None for a higher-order op."""
    return getattr(func, "_schema", None)


def overload_of(func: Any) -> str:
    return func._overloadname


def has_kernel(func: Any, key: str) -> bool:
    name = func.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def is_a_wrapper(kind: type) -> bool:
    """Whether tensors of this class compute with other tensors that they hold, and have no memory of their own."""
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl  # type: ignore[attr-defined]


def is_all_zeros(x: torch.Tensor) -> bool:
    """Forward mode has zeros without memory."""
    return x._is_zerotensor()


def version_of(x: torch.Tensor) -> int:
    """How often it has been overwritten. One that was made under `torch.inference_mode` keeps no count."""
    return 0 if x.is_inference() else x._version


@contextlib.contextmanager
def vendor_libraries(cudnn: bool, onednn: bool) -> Iterator[None]:
    """Switches off those that are False. PyTorch's own test helpers forbid assigning to the public flags."""
    before = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled
    torch._C._set_cudnn_enabled(cudnn and before[0])
    torch._C._set_mkldnn_enabled(onednn and before[1])
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before[0])
        torch._C._set_mkldnn_enabled(before[1])


@contextlib.contextmanager
def quiet_vmap() -> Iterator[None]:
    """For each op without a batching rule, C++ would print a warning. Its setting cannot be read, and starts on."""
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield
    finally:
        torch._C._functorch._set_vmap_fallback_warning_enabled(True)


def keep_the_stream_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


# Modules.

CALL_OF_A_LAYER = torch.nn.Module._call_impl.__code__
COMPILED_PART = "_orig_mod"  # what `torch.compile` puts into the path of a module that it wraps
Dropout = torch.nn.modules.dropout._DropoutNd
flatten_weights_for_cudnn = torch._cudnn_rnn_flatten_weight


def tensor_tables(module: torch.nn.Module) -> list[Any]:
    """Its own parameters and its own buffers, by name."""
    return [module._parameters, module._buffers]


def is_saved(module: torch.nn.Module, buffer: str) -> bool:
    """Whether this buffer of its own is in its state dict. One that is not is a cache."""
    return buffer not in module._non_persistent_buffers_set


# Autograd.

running_node = torch._C._current_autograd_node  # None outside the backward pass


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def number_of(node: Any) -> int:
    return node._sequence_nr()


def function_of(node: Any) -> Any:
    """The `autograd.Function` whose backward it runs, or None."""
    return getattr(node, "_forward_cls", None)


def is_of_a_custom_op(function: Any) -> bool:
    """PyTorch makes a Function of the backward that a user registers."""
    return function.__module__.startswith("torch._library.autograd")


def without_vmap(function: Any) -> Any:
    """The user's own Function, if this is one that `vmap` has made of it."""
    while function.__module__ == "torch._functorch.autograd_function" and function.__name__.startswith("Vmapped"):
        function = inspect.getclosurevars(function.backward).nonlocals["autograd_function"]
    return function


def custom_op_of(function: Any) -> tuple[Any, Callable[..., Any]]:
    """The op, and the backward that was registered for it."""
    held = inspect.getclosurevars(function.backward).nonlocals
    if "orig_backward" in held:  # it is wrapped once more if the op takes or returns a list
        held = inspect.getclosurevars(held["orig_backward"]).nonlocals
    return held["op"], held["info"]._backward_fn


def functions_of_a_custom_op(op: Any) -> tuple[Any, Any, Any]:
    """Its implementation, backward and batching rule. Each is None unless `torch.library.custom_op` has it."""
    known = torch._library.custom_ops.OPDEFS.get(op._name)
    return (known._init_fn, known._backward_fn, known._vmap_fn) if known else (None, None, None)


def custom_op_arguments(frame: Any) -> tuple[Any, Any]:
    """The positional and keyword arguments of the custom op inside which this frame runs."""
    while frame.f_code.co_name != "autograd_impl":
        frame = frame.f_back
    return frame.f_locals["args"], frame.f_locals["keyword_only_args"]


def applied_functions(notice: Callable[[Any, Any, Any], None], under_no_grad: bool) -> Hook:
    """Users keep `Function.apply` in variables, so it cannot be replaced, and from PyTorch 2.14 it has no Python in it.

    But it asks the class for its `_backward_cls`, then switches gradients off, and then asks for its `forward`.
    """
    being_applied = None

    def noticed(function: Any, forward: Callable[..., Any], *args: Any) -> Any:
        has_a_context = bool(args) and isinstance(args[0], torch.autograd.function.BackwardCFunction)
        notice(function, args[1:] if has_a_context else args, sys._getframe(1))
        return forward(*args)

    def handle(look_up: Any, function: Any, name: str) -> Any:
        nonlocal being_applied
        found = look_up(function, name)
        if name == "_backward_cls" and (under_no_grad or torch.is_grad_enabled()):
            being_applied = function
        elif name == "forward" and function is being_applied:
            being_applied = None
            return functools.partial(noticed, function, found)
        return found

    return intercepted(torch.autograd.function.FunctionMeta, "__getattribute__", handle)


# Dynamo, and the higher-order ops that need it.


def is_dynamo_loaded() -> bool:
    """Until it is, nothing can have been compiled. Importing it takes seconds."""
    return "torch._dynamo" in sys.modules


def load_dynamo() -> None:
    importlib.import_module("torch._dynamo")


def is_compiled(function: Any) -> bool:
    return "_torchdynamo_orig_callable" in getattr(function, "__dict__", ())


def inductor() -> Callable[..., Any]:
    return torch._dynamo.lookup_backend("inductor")


@contextlib.contextmanager
def compilations(notice: Callable[[types.CodeType], None], settings: dict[str, int]) -> Iterator[None]:
    with torch._dynamo.config.patch(settings):
        with torch._dynamo.convert_frame.register_bytecode_hook(lambda code, new: notice(code)):
            yield


def forget_compiled(code: types.CodeType) -> None:
    torch._dynamo.eval_frame.remove_from_cache(code)
    torch._dynamo.pgo.get_code_state().pop(torch._dynamo.pgo.CodeId.make(code), None)


def keep_in_order(ops: Iterable[Any]) -> None:
    """No compiler drops, merges or reorders the calls of these custom ops."""
    for op in ops:
        torch.library._register_effectful_op(op._qualname, torch._library.effects.EffectType.ORDERED)


def unbroken(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo raises if it cannot trace this. It would otherwise run some of its callers eagerly, for good."""
    return torch._dynamo.error_on_graph_break(True)(function)


@contextlib.contextmanager
def programs_of_its_own() -> Iterator[None]:
    """What was compiled before is not used inside, and what is compiled inside is not used afterwards.

    Dynamo does not check whether a module has got hooks. It does check this flag, which changes no number.
    """
    is_on = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(is_on, warn_only=not only_warns)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(is_on, warn_only=only_warns)


def compiled_calls(notice: Callable[[Any], None]) -> Hook:
    def handle(choose: Any, callback: Any) -> Any:
        if callback:  # `torch.compiler.disable` comes this way too, without one
            notice(sys._getframe(2).f_locals["self"])
        return choose(callback)

    return intercepted(torch._dynamo.eval_frame, "_callback_from_stance", handle)


@contextlib.contextmanager
def unfused_flex_attention() -> Iterator[None]:
    """As PyTorch defines it in plain ops. Those can be differentiated on any device."""
    public = sys.modules.get("torch.nn.attention.flex_attention")
    with contextlib.ExitStack() as stack:
        if public:
            ops = importlib.import_module("torch._higher_order_ops.flex_attention")

            def plain(call: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
                return ops.math_attention(*args, **kwargs)

            stack.enter_context(intercepted(type(ops.flex_attention), "__call__", plain))
            stack.enter_context(intercepted(public, "_validate_device", lambda *given: None))
        yield


# Several ranks.

PENDING_RESULT = "torch.distributed._functional_collectives", "AsyncCollectiveTensor"  # its module and its class
CHECKPOINTED_PART = "_checkpoint_wrapped_module"  # what `checkpoint_wrapper` puts into the path of a module


def only_shapes_are_computed() -> bool:
    """A DTensor first tries each new op on tensors without numbers."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def process_group(given: Any) -> Any:
    """The one that an op has been given, by name or in a box."""
    if isinstance(given, str):
        return torch.distributed.distributed_c10d._resolve_process_group(given)  # type: ignore[arg-type]
    return torch.distributed.ProcessGroup.unbox(given) if isinstance(given, torch.ScriptObject) else given


def work_in(result: Any) -> Any:
    """Of an op of c10d. None if it has none, as when NCCL has put it on the current stream."""
    box = result[-1] if isinstance(result, tuple) else result
    return torch.distributed.Work.unbox(box) if isinstance(box, torch.ScriptObject) else None


def wait_for(result: Any, is_functional: bool) -> None:
    """That of a collective."""
    if is_functional:
        pytree.tree_map_only(torch.Tensor, torch.ops._c10d_functional.wait_tensor, result)
    elif work := work_in(result):
        work.wait()


def name_of_a_reduction(given: Any) -> str:
    """Such as "sum", of what an op has been given."""
    return given if isinstance(given, str) else torch.distributed.ReduceOp.RedOpType(given.op()).name.lower()


def is_of_fsdp(func: Any) -> bool:
    """FSDP wraps its copies to and from a collective in ops of its own, which are a few lines of Python."""
    return getattr(func, "namespace", "") == "fsdp" and has_kernel(func, "CPU")


def run_its_python(func: Any, args: Any, kwargs: Any) -> Any:
    """So that a mode sees the ops inside it. It is the same on every device."""
    return func._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)


def detach_from_fsdp(module: Any) -> list[tuple[Any, int]]:
    """Removes its hooks. Returns each parameter that it shards, with the number of mesh axes that it takes for that."""
    state = module._get_fsdp_state()
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()
    for name in [name for name in vars(module) if name.startswith("__composable_api")]:
        del vars(module)[name]  # it leads to tensors whose memory has been freed
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [
        (one.sharded_param, group.mesh_info.mesh.ndim) for group in filter(None, groups) for one in group.fsdp_params
    ]


def shard_of(x: Any) -> torch.Tensor:
    return x._local_tensor


def shard_place(x: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of this rank's part of a DTensor, and where that begins."""
    utils = importlib.import_module("torch.distributed.tensor._utils")
    return utils.compute_local_shape_and_global_offset(x.shape, x.device_mesh, x.placements)


def flags_of_a_reducer(engine: Any) -> dict[str, Any]:
    """The attributes in which DDP notes what its C++ half has done once and for all. They must not be put back."""
    names = ("_static_graph_delay_allreduce_enqueued", "_has_rebuilt_buckets")
    return {name: x for name, x in vars(engine).items() if name in names}


def abandon_step(engine: Any) -> None:
    """Makes a module of DDP or FSDP2 forget a step that it has begun."""
    if hasattr(engine, "reducer"):
        with contextlib.suppress(RuntimeError):  # it raises if, and only if, a backward pass was cut short
            return engine.reducer._check_reducer_finalized()
        engine.reducer._reset_state()
    elif engine._get_fsdp_state()._is_root and hasattr(engine, "reset_iter_state"):  # older versions have none
        engine.reset_iter_state()
