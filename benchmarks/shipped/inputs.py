"""Recipes for seeded inputs. A recipe takes a NumPy generator and returns a list of NumPy arrays."""

import jax
import ml_dtypes
import numpy as np


def normal(rng, shape, mean=0.0, std=1.0):
    return rng.standard_normal(shape, dtype=np.float32) * std + mean


def arrays(*shapes, std=1.0):
    return lambda rng: [normal(rng, shape, std=std) for shape in shapes]


def norm(*shape, bias):
    """Activations, and a weight and perhaps a bias along axis 1."""

    def recipe(rng):
        made = [normal(rng, shape, mean=0.5), normal(rng, shape[1], mean=1.0, std=0.2), normal(rng, shape[1], std=0.2)]
        return made if bias else made[:2]

    return recipe


def logits_and_labels(rows, classes):
    """A tenth of the rows are padding."""

    def recipe(rng):
        labels = np.where(rng.random(rows) < 0.1, -100, rng.integers(classes, size=rows))
        return [normal(rng, (rows, classes), std=3.0), labels]

    return recipe


def distributions(rows, classes):
    """Log-probabilities, and probabilities."""

    def recipe(rng):
        p, q = (x / x.sum(-1, keepdims=True) for x in np.exp(normal(rng, (2, rows, classes))))
        return [np.log(p), q]

    return recipe


def last_layer(rows, width, classes):
    return lambda rng: [
        normal(rng, (rows, width)),
        normal(rng, (classes, width), std=width**-0.5),
        rng.integers(classes, size=rows),
    ]


def sequence(batch, time, heads, keys, values, gate):
    """q, k, v and a gate for each "key" or each "head", or None. Most gates are open, as in a trained model."""

    def recipe(rng):
        steps = (batch, time, heads)
        made = [normal(rng, (*steps, width)) for width in (keys, keys, values)]
        return made + ([normal(rng, (*steps, keys) if gate == "key" else steps, mean=2.0)] if gate else [])

    return recipe


def place(array, framework, device, requires_grad=False):
    """A NumPy array as the framework's own, in bfloat16 unless it holds integers."""
    floating = array.dtype.kind == "f"
    if framework == "jax":
        return jax.device_put(array.astype(ml_dtypes.bfloat16) if floating else array, jax.devices(device)[0])
    import torch

    tensor = torch.as_tensor(array).to("cuda" if device == "gpu" else "cpu", torch.bfloat16 if floating else None)
    return tensor.requires_grad_(floating and requires_grad)


def make(recipe, kernel, device):
    """The arguments that a recipe gives, ready for `kernel`."""
    made = recipe(np.random.default_rng(0))
    return [place(x, kernel.framework, device, i not in kernel.constant) for i, x in enumerate(made)]
