"""Where an embedding's gradient is not its slope, on purpose."""

import inspect
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_SIGNATURE = inspect.signature(torch.nn.functional.embedding)


class TrueSlopes(TorchFunctionMode):
    """Switches off the options that make it so. `departures` has each table that they applied to."""

    def __init__(self) -> None:
        super().__init__()
        self.departures: list[tuple[torch.Tensor, str]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.embedding:
            return func(*args, **kwargs or {})
        given = _SIGNATURE.bind(*args, **kwargs or {}).arguments
        table, row = given["weight"], given.pop("padding_idx", None)
        if row is not None and (given["input"] == row % len(table)).any():
            self.departures.append((table, f"gives its padding row, {row % len(table)}, no gradient"))
        if given.pop("scale_grad_by_freq", False):
            self.departures.append((table, "divides each row's gradient by the number of its uses"))
        if given.pop("max_norm", None) is not None:
            self.departures.append((table, "shortens its long rows without a gradient for that"))
        return func(**given)
