"""A subject, and the call that it stands for."""

import dataclasses
import pkgutil
import zlib
from collections.abc import Callable

import numpy as np

from benchmarks.outside_rules.examples import Example


class Missing(Exception):
    """The library or the function does not exist here."""


class Invalid(Exception):
    """A call's value or gradient is not finite, or it has no gradient."""


@dataclasses.dataclass
class Call:
    """A JAX function with its arguments. `declared` holds the options of `checks.arg`, by the argument's position."""

    fn: Callable
    args: tuple
    kwargs: dict = dataclasses.field(default_factory=dict)
    precision: float | None = None
    declared: dict = dataclasses.field(default_factory=dict)

    def check(self, order=1):
        """Returns the report of `checks.assert_gradients`, or raises what that raises."""
        import checks

        args = [checks.arg(x, **self.declared[i]) if i in self.declared else x for i, x in enumerate(self.args)]
        options = {} if self.precision is None else {"precision": self.precision}
        return checks.assert_gradients(self.fn, *args, kwargs=self.kwargs, order=order, **options)

    def validate(self):
        """Raises unless the call runs, with a finite value and a finite gradient. It does not use refops."""
        import jax

        def is_inexact(x):
            return isinstance(x, jax.Array) and x.dtype.kind in "fc"

        leaves, tree = jax.tree.flatten((self.args, self.kwargs))

        def loss(moved):
            args, kwargs = tree.unflatten([moved.get(i, x) for i, x in enumerate(leaves)])
            outputs = list(filter(is_inexact, jax.tree.leaves(self.fn(*args, **kwargs))))
            return sum((y.real * weights(y.shape)).sum() for y in outputs), outputs

        gradients, outputs = jax.grad(loss, has_aux=True)({i: x for i, x in enumerate(leaves) if is_inexact(x)})
        require_finite(outputs, "value")
        require_finite(list(gradients.values()), "gradient")


@dataclasses.dataclass(frozen=True)
class Subject:
    """A name, and `build(device)`, which returns the same `Call` each time or raises `Missing`.

    Without a `part`, the subject's place in its library's list decides: parts 0 and 1 take turns.
    """

    name: str
    build: Callable
    part: int | None = None


def in_part(part, subjects):
    return [dataclasses.replace(subject, part=part) for subject in subjects]


def weights(shape):
    """A fixed cotangent whose elements differ."""
    return np.random.default_rng(0).uniform(0.5, 1.5, shape).astype(np.float32)


def require_finite(arrays, what):
    if not arrays:
        raise Invalid(f"It has no {what}.")
    if not all(np.isfinite(array).all() for array in arrays):
        raise Invalid(f"Its {what} is not finite.")


def found(path):
    """The object with this dotted name."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise Missing(f"{path} does not exist in this version.") from error


def written(name, fn, *args, needs=(), precision=None, **kwargs):
    """A JAX subject that calls `fn`, or the function with the dotted name `fn`. Its examples are seeded by `name`.

    `needs` has the dotted names of what `fn` uses, without which the subject is missing.
    """

    def build(device="cpu"):
        import jax

        for path in needs:
            found(path)
        rng, place = np.random.default_rng(zlib.crc32(name.encode())), jax.devices(device)[0]

        def drawn(x):
            if not isinstance(x, Example):
                return x
            with jax.default_device(place):
                return jax.numpy.asarray(x.array(rng))

        return Call(
            found(fn) if isinstance(fn, str) else fn,
            tuple(map(drawn, args)),
            {key: drawn(x) for key, x in kwargs.items()},
            precision,
            {i: x.declared for i, x in enumerate(args) if isinstance(x, Example) and x.declared},
        )

    return Subject(name, build)


def functions_of(module):
    """A maker of subjects that call this module's functions directly. What follows a colon only tells names apart."""

    def subject(name, *args, **kwargs):
        return written(f"{module}.{name}", f"{module}.{name.partition(':')[0]}", *args, **kwargs)

    return subject
