"""A model as a map between real arrays, which is what finite differences need."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.case import GIVEN, Case, Like
from checks.core.formats import Format, coarsest, formats_of, is_floating, join, narrow
from checks.core.words import Quantity
from checks.frameworks.function import zeros_for_missing
from checks.frameworks.model import Model
from checks.program.survey import Survey

Arrays = Sequence[np.ndarray]


def in_parts(x: np.ndarray) -> np.ndarray:
    """A complex array gets a last axis of its two parts."""
    return np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else x


def to_real(x: np.ndarray) -> np.ndarray:
    """In parts, and in float64."""
    return np.asarray(in_parts(x), float)


def from_real(x: np.ndarray, like: Any) -> np.ndarray:
    """A copy."""
    return narrow(join(x[..., 0], x[..., 1]) if like.dtype.kind == "c" else x, like.dtype)


def are_alike(first: Arrays, second: Arrays, share: float) -> bool:
    """Whether each of the first is within this share of the second's norm from it."""
    if [y.shape for y in first] != [y.shape for y in second]:
        return False
    finite = ((a[np.isfinite(b)], b[np.isfinite(b)]) for a, b in zip(first, second, strict=True))
    return all(np.linalg.norm(a - b) <= share * np.linalg.norm(b) for a, b in finite)


def _conjugate(x: np.ndarray) -> np.ndarray:
    """In JAX's convention, cotangents and gradients are the conjugates of those of the two parts."""
    return np.asarray(np.conj(x)) if np.iscomplexobj(x) else x


class RealMap:
    """It runs the model on arrays with the dtypes of `like`. `given` are the user's own, in parts."""

    def __init__(self, model: Model, given: Arrays, like: Sequence[Like]) -> None:
        self.model, self.like, self._given, self._copies = model, like, given, True
        self.outputs = [
            Like(y.shape, y.dtype) for y in model.borrowing().outputs(self.case(given).arrays) if is_floating(y)
        ]

    @functools.cached_property
    def centre(self) -> list[np.ndarray]:
        """Its values for the user's own arrays."""
        return self.values(self._given)

    @functools.cached_property
    def survey(self) -> Survey:
        return self.model.survey(self.case(self._given).arrays)

    @functools.cached_property
    def format(self) -> Format:
        """The coarsest that its results pass through."""
        found = coarsest([self.survey.stored, *formats_of(self.like)])
        assert found
        return found

    def _but(self, **changes: Any) -> "RealMap":
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def no_finer_than(self, format: Format | None) -> "RealMap":
        """For a function that rounds to `format` where its steps do not show it."""
        return self._but(format=coarsest([self.format, format]))

    def with_true_slopes(self) -> "RealMap":
        return self._but(model=self.model.with_true_slopes())

    def without_copies(self) -> "RealMap":
        """For a caller whose arrays the function may overwrite."""
        return self._but(_copies=False)

    def _own(self, x: np.ndarray, like: Like) -> np.ndarray:
        return from_real(x, like) if self._copies or x.dtype != like.dtype else x

    def case(self, xs: Arrays, cotangents: Arrays = (), tangents: Arrays = ()) -> Case:
        outputs = self.outputs if cotangents else ()
        return Case(
            GIVEN,
            tuple(map(self._own, xs, self.like)),
            tuple(_conjugate(from_real(g, y)) for g, y in zip(cotangents, outputs, strict=False)),
            tuple(map(self._own, tangents, self.like)),
        )

    def values(self, xs: Arrays) -> list[np.ndarray]:
        return [to_real(y) for y in self.model.borrowing().run(self.case(xs), Quantity.VALUE).values if is_floating(y)]

    def values_and_gradients(self, xs: Arrays, cotangents: Arrays) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The gradients are in parts, but keep their dtypes. Raises Unsupported if there are none."""
        found = self.model.borrowing().run(self.case(xs, cotangents), Quantity.GRAD)
        gradients = [in_parts(_conjugate(y)) for y in zeros_for_missing(found.derivatives, self.like)]
        return [to_real(y) for y in found.values if is_floating(y)], gradients

    def pull(self, xs: Arrays, cotangents: Arrays) -> list[np.ndarray]:
        """Reverse mode. Raises Unsupported if there is none."""
        return list(map(to_real, self.values_and_gradients(xs, cotangents)[1]))

    def push(self, xs: Arrays, tangents: Arrays) -> list[np.ndarray]:
        """Forward mode. Raises Unsupported if there is none."""
        found = self.model.borrowing().run(self.case(xs, tangents=tangents), Quantity.JVP).derivatives
        return list(map(to_real, zeros_for_missing(found, self.outputs)))

    def pushed(self, tangents: Arrays) -> "RealMap":
        """The map from the arguments to the outputs' tangents for these."""
        return RealMap(self.model.pushed(self.case((), (), tangents).tangents), self._given, self.like)

    def gradient(self, cotangents: Arrays) -> "RealMap":
        """The map from the arguments to their gradients for these cotangents."""
        return RealMap(self.model.gradient(self.case((), cotangents).cotangents), self._given, self.like)
