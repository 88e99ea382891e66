"""Subjects in `equinox.nn`: layers, as functions of their parameters and inputs."""

import dataclasses

import equinox as eqx
import jax

from benchmarks.outside_rules.examples import normal
from benchmarks.outside_rules.subject import Subject, found, written

SEQUENCE, IMAGE = normal(5, 4), normal(4, 5, 5)


def layer(name, sizes, *inputs, has_key=True):
    path = f"equinox.nn.{name}"

    def build(device="cpu"):
        with jax.default_device(jax.devices(device)[0]):
            module = found(path)(*sizes, **({"key": jax.random.key(0)} if has_key else {}))
        parameters, rest = eqx.partition(module, eqx.is_inexact_array)
        call = written(path, lambda parameters, *xs: eqx.combine(parameters, rest)(*xs), *inputs).build(device)
        return dataclasses.replace(call, args=(parameters, *call.args))

    return Subject(path, build, part=2)


SUBJECTS = [
    layer("AdaptiveAvgPool2d", [(2, 3)], IMAGE, has_key=False),
    layer("Conv2d", [4, 2, 3], IMAGE),
    layer("ConvTranspose1d", [5, 2, 3], SEQUENCE),
    layer("GRUCell", [4, 3], normal(4), normal(3)),
    layer("GroupNorm", [2, 4], IMAGE, has_key=False),
    layer("LayerNorm", [6], normal(6), has_key=False),
    layer("MLP", [4, 3, 8, 2], normal(4)),
    layer("MaxPool2d", [2, 2], IMAGE, has_key=False),
    layer("MultiheadAttention", [2, 4], SEQUENCE, SEQUENCE, SEQUENCE),
    layer("RotaryPositionalEmbedding", [4], SEQUENCE, has_key=False),
]
