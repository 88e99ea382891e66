"""The values that an argument may take: its bounds, and its structure."""

import dataclasses
import enum
import math
from typing import Any

from checks.core.words import Word


class Structure(Word):
    SYMMETRIC = enum.auto()
    POSITIVE_DEFINITE = enum.auto()
    LOWER = enum.auto()
    UPPER = enum.auto()
    UNIT_ROWS = enum.auto()
    PROBABILITIES = enum.auto()
    OFFSETS = enum.auto()

    @property
    def is_square(self) -> bool:
        return self in (Structure.SYMMETRIC, Structure.POSITIVE_DEFINITE)

    @property
    def is_of_a_matrix(self) -> bool:
        return self.is_square or self in (Structure.LOWER, Structure.UPPER)

    @property
    def needs(self) -> str:
        if self is Structure.OFFSETS:
            return "integers along one axis"
        if self.is_square:
            return "floating-point numbers, and two last axes of one size"
        return f"floating-point numbers, and at least {'two axes' if self.is_of_a_matrix else 'one axis'}"

    def suits(self, shape: tuple[int, ...], is_floating: bool) -> bool:
        if self is Structure.OFFSETS:
            return not is_floating and len(shape) == 1
        if not is_floating or len(shape) < (2 if self.is_of_a_matrix else 1):
            return False
        return not self.is_square or shape[-1] == shape[-2]

    def project(self, xp: Any, x: Any) -> Any:
        """The part of a matrix that has this structure. Of a gradient, no other part has a meaning."""
        if self.is_square:
            return x / 2 + x.mT.conj() / 2
        if self is Structure.LOWER:
            return xp.tril(x)
        return xp.triu(x) if self is Structure.UPPER else x


@dataclasses.dataclass(frozen=True)
class Domain:
    low: float = -math.inf
    high: float = math.inf
    structure: Structure | None = None
    declared: bool = False  # by the user. One that was inferred still gets NaN and infinities.
    fixed: bool = False  # it keeps the example's values

    @property
    def admits_specials(self) -> bool:
        """Whether NaN, infinities and masks are tried."""
        return not self.declared and self.structure is None

    def restored(self, xp: Any, x: Any) -> Any:
        """An array that has been moved a little, brought back into the domain. This can be differentiated."""
        if math.isfinite(self.low):
            x = xp.where(x < self.low, self.low, x)
        if math.isfinite(self.high):
            x = xp.where(x > self.high, self.high, x)
        if self.structure is Structure.UNIT_ROWS:
            return x / (x * x.conj()).real.sum(-1, keepdims=True) ** 0.5
        if self.structure is Structure.PROBABILITIES:
            return x / x.sum(-1, keepdims=True)
        return self.structure.project(xp, x) if self.structure else x

    def keywords(self) -> str:
        """As `arg` takes them."""
        if self.fixed:
            return "fixed=True"
        bounds = [f"{name}={x:.6g}" for name, x in (("low", self.low), ("high", self.high)) if math.isfinite(x)]
        return ", ".join([*bounds, f'structure="{self.structure}"'] if self.structure else bounds)
