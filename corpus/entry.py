"""The record of one fault, and the decorator that makes it from a kernel with a `fault` switch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Entry:
    """A kernel with one fault, and its twin with that fault mended.

    `params` are the keyword parameters of `reference`. `examples` is needed where that is not a refops op.
    """

    name: str
    reference: Callable[..., Any]
    faulty: Callable[..., Any]
    sound: Callable[..., Any]
    mechanism: str
    framework: str = "torch"
    dtype: str = "float32"
    params: dict = dataclasses.field(default_factory=dict)
    examples: Callable[[], tuple] | None = None
    order: int = 1

    def check(self, kernel: Callable[..., Any], **options: Any) -> Any:
        """The judge's report on `kernel`, which is usually `self.faulty` or `self.sound`."""
        import checks

        examples = self.examples() if self.examples else ()
        return checks.verify(
            kernel,
            self.reference,
            *examples,
            framework=self.framework,
            dtypes=[self.dtype],
            params=self.params,
            order=self.order,
            **options,
        )


def planted(reference, mechanism, **fields):
    """Replace `kernel(*arrays, fault)` by the Entry of that name."""

    def entry(kernel):
        faulty, sound = (functools.partial(kernel, fault=fault) for fault in (True, False))
        return Entry(kernel.__name__, reference, faulty, sound, mechanism, **fields)

    return entry
