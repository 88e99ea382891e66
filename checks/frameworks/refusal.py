"""Tells a kernel that turns an input down in so many words from one that breaks on it."""

import dis
import types

from checks.core.case import Case
from checks.core.errors import NO_KERNEL_IN_CUBLAS, Unsupported, is_a_device_error, mentions
from checks.frameworks.triton import SlowToCompile, is_a_static_assert

_NO_KERNEL = ("no available kernel", "no kernel found to launch", "no viable backend", "no execution plans support")
_OF_THE_ALIGNMENT = ("not correctly aligned", "must be 16-byte aligned")  # the second is of Triton's descriptors
_NO_ROOM = ("out of resource: shared memory",)  # Triton's word that a tile of this size does not fit the GPU
_OF_THE_SHAPE = ("shape should be", "must be a multiple of")  # in checks whose frames a framework hides
# The words of a check in C++, which leaves no `raise` in the traceback.
_OF_THE_LAYOUT = ("must be contiguous", "must be a contiguous", "must have same dtype, device, and layout")
_OF_FLOAT8 = ("divisible by 16", "row-major and column-major", "invalid scaling configuration", NO_KERNEL_IN_CUBLAS)
# What these raise is about a mistake in the kernel, such as shapes that do not broadcast or code that does not compile.
_FRAMEWORKS = {"jax", "jaxlib", "torch", "triton", "numpy", "cupy", "cupyx", "tensorflow", "checks", "refops"}
_KERNEL_LIBRARIES = ("jax.experimental.pallas.ops.",)
_LACKING = ("not implement", "not support", "unsupported", "not differentiable", "no backward", "inference only")
# A kernel's own `raise` that has one of these says that it is not meant for training.
_NOT_FOR_TRAINING = (
    "autograd",
    "requires_grad",
    "require grad",
    "no_grad",
    "inference",
    "forward-only",
    "forward only",
)
# A rule that exists and is broken: it gives an op a dtype that the op does not take, or does not compile here.
_BROKEN_RULE = ("not implemented for '", "translation rule", "unsupported operand")
_NOT_IN_FLOAT8 = ("not implemented for 'float8",)  # PyTorch has no arithmetic in it, not even to add two gradients
_SPENT = ("modified by an inplace operation", "backward through the graph a second time")


def is_deliberate(error: BaseException) -> bool:
    """Whether the innermost frame is the kernel's own, and stands at a `raise` or an `assert`."""
    trace: types.TracebackType | None = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if trace is None or isinstance(error, SystemExit):
        return False
    module = trace.tb_frame.f_globals.get("__name__", "")
    if module.partition(".")[0] in _FRAMEWORKS and not module.startswith(_KERNEL_LIBRARIES):
        return False
    return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"


def _is_meant(error: BaseException) -> bool:
    """An error that only passes on a crash is that crash. But a lookup that fails is a way to say what is supported."""
    earlier = error.__cause__ or error.__context__
    if isinstance(error, Unsupported) and isinstance(earlier, NotImplementedError):  # it has that derivative elsewhere
        return True
    if mentions(error, (*_NO_KERNEL, *_OF_THE_ALIGNMENT, *_NO_ROOM, *_OF_THE_SHAPE, *_OF_THE_LAYOUT, *_OF_FLOAT8)):
        return True
    return is_deliberate(error) and (earlier is None or isinstance(earlier, KeyError) or _is_meant(earlier))


def says_no_derivative(error: BaseException) -> bool:
    """Of an error in a derivative: whether it is the library's word that it has none, and no accident."""
    if mentions(error, _NOT_IN_FLOAT8):
        return True
    if is_a_device_error(error) or mentions(error, _BROKEN_RULE):
        return False
    if not isinstance(error, RuntimeError | ValueError | AssertionError):
        return False
    return mentions(error, _LACKING) or (is_deliberate(error) and mentions(error, _NOT_FOR_TRAINING))


def is_refusal(error: BaseException, case: Case) -> bool:
    """Of a generated shape, layout or way of calling. An empty batch must work, and a device error is never meant."""
    if is_a_device_error(error) or "empty" in case.families:
        return False
    if isinstance(error, SlowToCompile) or is_a_static_assert(error):
        return True
    if "grouped" in case.families:  # few kernels claim it, and most say so only by accident
        return True
    if "twice" in case.families and mentions(error, _SPENT):
        return True
    return _is_meant(error)
