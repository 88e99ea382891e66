"""PyTorch's grouped matrix product, which mixtures of experts use, as plain products. It has no float64 form."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from checks.frameworks.torch.steps import named_arguments, plain_name


def as_formula(func: Any, args: Any, kwargs: Any) -> tuple[Callable[..., Any], list[Any]] | None:
    """A function that gives the op's result, and its arguments. None for any other op, and with a bias."""
    if plain_name(func) != "_grouped_mm":
        return None
    given = named_arguments(func, args, kwargs)
    if given.get("bias") is not None:
        return None
    if given.get("offs") is None:
        return torch.bmm, list(args[:2])
    return _in_groups, [*args[:2], given["offs"].tolist()]


def _in_groups(left: torch.Tensor, right: torch.Tensor, ends: list[int]) -> torch.Tensor:
    """The groups divide the axis that a side with only two has in place of a third."""
    groups = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
    if left.ndim == right.ndim:
        return torch.stack([left[:, group] @ right[group] for group in groups])
    if left.ndim == 2:
        parts = [left[group] @ matrix for group, matrix in zip(groups, right, strict=True)]
        return torch.cat([*parts, left.new_zeros(len(left) - ends[-1], right.shape[2])])
    parts = [matrix @ right[:, group] for group, matrix in zip(groups, left, strict=True)]
    return torch.cat([*parts, left.new_zeros(left.shape[1], right.shape[1] - ends[-1])], 1)
