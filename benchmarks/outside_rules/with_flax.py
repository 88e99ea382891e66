"""Subjects in `flax.linen`: layers, as functions of their parameters and inputs."""

import dataclasses

import jax
from flax import linen

from benchmarks.outside_rules.examples import integers, normal
from benchmarks.outside_rules.subject import Subject, found, written

SEQUENCES, IMAGES = normal(2, 5, 4), normal(2, 4, 4, 3)


def layer(name, *inputs, lstm_size=None, **options):
    path = f"flax.linen.{name}"

    def build(device="cpu"):
        module = found(path)(*([linen.LSTMCell(lstm_size)] if lstm_size else []), **options)

        def apply(parameters, *xs):
            return module.apply({**state, "params": parameters}, *xs, mutable=["batch_stats"])[0]

        call = written(path, apply, *inputs).build(device)
        with jax.default_device(jax.devices(device)[0]):
            state = dict(module.init(jax.random.key(0), *call.args))
        return dataclasses.replace(call, args=(state.pop("params"), *call.args))

    return Subject(path, build, part=2)


SUBJECTS = [
    layer("BatchNorm", IMAGES, use_running_average=False),
    layer("Conv", IMAGES, features=2, kernel_size=(3, 3), padding="CIRCULAR"),
    layer("ConvLocal", SEQUENCES, features=2, kernel_size=(3,)),
    layer("DenseGeneral", SEQUENCES, features=(2, 3)),
    layer("Embed", integers(0, 6, 2, 5), num_embeddings=6, features=4),
    layer("InstanceNorm", IMAGES),
    layer("MGUCell", normal(2, 3), normal(2, 4), features=3),
    layer("MultiHeadDotProductAttention", SEQUENCES, num_heads=2),
    layer("RMSNorm", SEQUENCES),
    layer("RNN", SEQUENCES, lstm_size=3),
]
