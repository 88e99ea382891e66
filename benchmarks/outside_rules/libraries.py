"""The libraries, and the subjects of each."""

import functools
import importlib

from benchmarks.outside_rules.subject import Missing

# For each library: the file with its subjects, and what pip must install for it.
LIBRARIES = {
    "jax.scipy": ("with_jax_scipy", "jax"),
    "jax.nn": ("with_jax_nn", "jax"),
    "jax.numpy": ("with_jax_numpy", "jax"),
    "jax.lax": ("with_jax_lax", "jax"),
    "jax.image": ("with_jax_image", "jax"),
    "optax": ("with_optax", "optax"),
    "lineax": ("with_lineax", "lineax"),
    "optimistix": ("with_optimistix", "optimistix"),
    "diffrax": ("with_diffrax", "diffrax"),
    "jaxlie": ("with_jaxlie", "jaxlie"),
    "equinox": ("with_equinox", "equinox"),
    "flax": ("with_flax", "flax"),
    "torch": ("with_torch", "torch expecttest hypothesis"),
    "torch.modules": ("with_torch_modules", "torch expecttest hypothesis"),
}


@functools.cache
def subjects_of(library):
    """The subjects of one library by name, in a fixed order. Raises `Missing` if it cannot be imported."""
    file, packages = LIBRARIES[library]
    try:
        subjects = importlib.import_module(f"{__package__}.{file}").SUBJECTS
    except (ImportError, AttributeError) as error:  # the latter from a library that does not suit this JAX
        raise Missing(f"{error}. Run: pip install {packages}") from error
    named = {subject.name: subject for subject in subjects}
    if len(named) < len(subjects):
        raise ValueError(f"Two subjects of {library} have the same name.")
    return named


def library_of(name):
    """The library with which a subject's name begins, or the longest such."""
    for library in sorted(LIBRARIES, key=len, reverse=True):
        if name.startswith(f"{library}."):
            return library
    raise KeyError(f"{name} begins with none of: {', '.join(LIBRARIES)}")


def subject_named(name):
    """The subject that `--list` shows under this name."""
    return subjects_of(library_of(name))[name]
