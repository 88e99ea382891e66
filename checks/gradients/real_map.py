"""A model as a map between real arrays, which is what finite differences need."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.case import GIVEN, Case
from checks.core.formats import Format, coarsest, formats_of, is_floating, join, narrow
from checks.core.words import Quantity
from checks.frameworks.function import zeros_for_missing
from checks.frameworks.model import Model

Arrays = Sequence[np.ndarray]


def to_real(x: np.ndarray) -> np.ndarray:
    """In float64. A complex array gets a last axis of its two parts."""
    return narrow(np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else x, float)


def from_real(x: np.ndarray, like: Any) -> np.ndarray:
    return narrow(join(x[..., 0], x[..., 1]) if like.dtype.kind == "c" else x, like.dtype)


def _conjugate(x: np.ndarray) -> np.ndarray:
    """In JAX's convention, cotangents and gradients are the conjugates of those of the two parts."""
    return np.asarray(np.conj(x)) if np.iscomplexobj(x) else x


class RealMap:
    """It runs the model on arrays with the dtypes of `like`."""

    def __init__(self, model: Model, like: Arrays) -> None:
        self.model, self._like = model, like
        self._outputs = [y for y in model.outputs(like) if is_floating(y)]

    @functools.cached_property
    def format(self) -> Format:
        """The coarsest that its results pass through."""
        found = coarsest([self.model.survey(self._like).stored, *formats_of(self._like)])
        assert found
        return found

    def no_finer_than(self, format: Format | None) -> "RealMap":
        """For a function that rounds to `format` where its steps do not show it."""
        other = copy.copy(self)
        other.format = coarsest([self.format, format]) or self.format
        return other

    def case(self, xs: Arrays, cotangents: Arrays = (), tangents: Arrays = ()) -> Case:
        return Case(
            GIVEN,
            tuple(map(from_real, xs, self._like)),
            tuple(_conjugate(from_real(g, y)) for g, y in zip(cotangents, self._outputs, strict=False)),
            tuple(map(from_real, tangents, self._like)),
        )

    def values(self, xs: Arrays) -> list[np.ndarray]:
        return [to_real(y) for y in self.model.run(self.case(xs), Quantity.VALUE).values if is_floating(y)]

    def pull(self, xs: Arrays, cotangents: Arrays) -> list[np.ndarray]:
        """Reverse mode. Raises Unsupported if there is none."""
        found = self.model.run(self.case(xs, cotangents), Quantity.GRAD).derivatives
        return [to_real(_conjugate(y)) for y in zeros_for_missing(found, self._like)]

    def push(self, xs: Arrays, tangents: Arrays) -> list[np.ndarray]:
        """Forward mode. Raises Unsupported if there is none."""
        found = self.model.run(self.case(xs, tangents=tangents), Quantity.JVP).derivatives
        return list(map(to_real, zeros_for_missing(found, self._outputs)))

    def gradient(self, cotangents: Arrays) -> "RealMap":
        """The map from the arguments to their gradients for these cotangents."""
        return RealMap(self.model.gradient(self.case((), cotangents).cotangents), self._like)
