"""The errors that refops raises on purpose, and how it reads those of frameworks."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_MOST_LINES, _MOST_CHARACTERS = 4, 800  # of an exception in a finding: compilers raise whole programs
# The word "memory" alone is no sign: an illegal memory access is the kernel's own fault.
_OUT_OF_MEMORY = ("out of memory", "resource_exhausted", "failed to allocate memory")
_OF_THE_DEVICE = (
    "cuda error",
    "cuda_error",
    "cudaerror",
    "illegal memory",
    "device-side assert",
    "[cuda]",
    "cudnn_status_exec",
    "previous error during capture",
)
NO_KERNEL_IN_CUBLAS = "cublas_status_not_supported"  # PyTorch calls this a CUDA error, but nothing has run
_NEVER_LAUNCHED = ("invalid argument", "invalid configuration", "too many resources", *_OUT_OF_MEMORY)


class UsageError(ValueError):
    """The request cannot be carried out. The message gives cause and remedy."""


class TooLarge(UsageError):
    """The truth does not fit into memory."""


class OutsideDomain(UsageError):
    """The reference raises for these inputs, or gives NaN though they are finite."""


class NoFloat64(UsageError):
    """A step cannot be run in float64, so a function that takes it has no truth."""

    def __init__(self, step: str) -> None:
        super().__init__(step)
        self.step = step

    def __str__(self) -> str:
        return (
            f"The reference has a step that cannot be run in float64, and so has no truth: {self.step}. "
            "Write that step with the framework's plain operations."
        )


class NoExactForm(UsageError):
    """A step cannot be done in exact arithmetic."""

    def __init__(self, step: Any) -> None:
        super().__init__(step.name)
        self.step = step

    def __str__(self) -> str:
        return f"The step {self.step.name} cannot be done in exact arithmetic."


class LostDigits(UsageError):
    """float64 has lost a result's digits, and exact arithmetic cannot restore them."""


class Unsupported(Exception):
    """The subject lacks an op, dtype or mode of differentiation."""


def unknown(what: str, name: object, known: Iterable[str], remedy: str = "") -> UsageError:
    known = [str(one) for one in known]
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {what} {name!r}.{hint} {remedy or 'Choose from ' + ', '.join(known)}.")


def describe(error: BaseException) -> str:
    """An exception in a few lines."""
    if isinstance(error, Unsupported | TooLarge | OutsideDomain | NoFloat64):
        return str(error)
    lines = [line for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    if len(lines) > _MOST_LINES:
        lines = [*lines[:2], "...", *lines[-2:]]
    return (f"{type(error).__name__}: " + "\n".join(lines))[:_MOST_CHARACTERS]


def first_line(error: BaseException) -> str:
    return describe(error).partition("\n")[0]


def without_frames(error: BaseException) -> BaseException:
    """For an error that is kept. Its frames, and those of its causes, would keep their arrays in memory."""
    error.__traceback__ = error.__cause__ = error.__context__ = None
    return error


def mentions(error: BaseException, phrases: Sequence[str]) -> bool:
    return any(phrase in str(error).lower() for phrase in phrases)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or mentions(error, _OUT_OF_MEMORY)


@contextlib.contextmanager
def needing_room(what: str) -> Iterator[None]:
    """Turns a framework's word that memory has run out into TooLarge."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error) or isinstance(error, UsageError):
            raise
        raise TooLarge(
            f"{what} ran out of memory. It needs about three times that of a plain forward and backward pass. "
            f"Use a smaller batch or a shorter sequence.\n{first_line(error)}"
        ) from without_frames(error)


def is_a_device_error(error: BaseException) -> bool:
    return mentions(error, _OF_THE_DEVICE) and not mentions(error, [NO_KERNEL_IN_CUBLAS])


def loses_the_device(error: BaseException) -> bool:
    """Whether every later CUDA call in this process would fail too."""
    return is_a_device_error(error) and not mentions(error, _NEVER_LAUNCHED)


@contextlib.contextmanager
def needing_a_live_device() -> Iterator[None]:
    """Turns a framework's word that the GPU is lost into a UsageError. It is for work that runs no kernel."""
    try:
        yield
    except Exception as error:
        if not loses_the_device(error) or isinstance(error, UsageError):
            raise
        raise UsageError(
            f"An earlier kernel has left the GPU of no more use to this process: {first_line(error)}\n"
            "Start a new process. With isolate=True, such a kernel takes down only a worker, which is replaced."
        ) from None


@contextlib.contextmanager
def no_rule_if(phrases: Sequence[str], accidents: Sequence[str]) -> Iterator[None]:
    """Turns a framework's word that a derivative rule is missing into Unsupported.

    Frameworks say so in one of `phrases`, and authors by raising NotImplementedError. One that mentions any of
    `accidents` comes from a rule that exists and is broken.
    """
    try:
        yield
    except Exception as error:
        declared = isinstance(error, NotImplementedError) and not mentions(error, accidents)
        if declared or mentions(error, phrases):
            raise Unsupported(describe(error)) from error
        raise
