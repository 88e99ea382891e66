"""TensorFlow functions, eager or wrapped in tf.function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from checks.cases.case import Case
from checks.devices import device_name, missing, split
from checks.errors import Unsupported, describe
from checks.subjects.base import Outcome, Subject, flatten


def _is_floating(x: Any) -> bool:
    return x.dtype.is_floating or x.dtype.is_complex


def place_of(x: Any) -> str:
    spec = tf.DeviceSpec.from_string(x.device)
    return device_name(spec.device_type.lower(), spec.device_index)


class TensorflowSubject(Subject):
    strided = False

    def __init__(self, function: Callable[..., Any], device: str) -> None:
        super().__init__(function, device)
        kind, index = split(device)
        found = len(tf.config.list_logical_devices(kind.upper()))
        if index >= found:
            raise missing(device, "TensorFlow", found, 'With an NVIDIA driver, run: pip install "tensorflow[and-cuda]"')
        self._device = f"/{kind.upper()}:{index}"

    def run(self, case: Case, quantity: str) -> Outcome:
        if quantity == "jvp":
            raise Unsupported("TensorFlow derives its forward mode from the reverse one")
        with tf.device(self._device):
            arrays = [tf.identity(tf.constant(x)) for x in case.arrays]
            if quantity == "value":
                outputs = flatten(self.function(*arrays), tf.is_tensor)
            else:
                try:
                    outputs = [g if g is None else tf.math.conj(g) for g in self._derivative(quantity, arrays, case)]
                except LookupError as error:  # no gradient is registered
                    raise Unsupported(describe(error)) from error
        # Integer results are kept on the host by design.
        places = [place_of(y) for y in outputs if y is not None and _is_floating(y)]
        return Outcome([y if y is None else np.array(y.numpy()) for y in outputs], places)

    def _derivative(self, quantity: str, arrays: list[Any], case: Case) -> Sequence[Any]:
        """TensorFlow's complex gradient is the conjugate of JAX's at the conjugate cotangent."""
        cotangents = [tf.math.conj(tf.constant(g)) for g in case.cotangents]

        def pull(function: Callable[[], Sequence[Any]], inputs: list[Any], seeds: list[Any]) -> list[Any]:
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                outputs = function()
            pairs = [(y, g) for y, g in zip(outputs, seeds, strict=True) if y is not None]
            gradients = tape.gradient([y for y, _ in pairs], inputs, [g for _, g in pairs])
            if all(g is None for g in gradients):
                raise Unsupported("the result is not connected to its inputs by a gradient")
            return [g if g is None else tf.convert_to_tensor(g) for g in gradients]

        def floating() -> list[Any]:
            return list(filter(_is_floating, flatten(self.function(*arrays), tf.is_tensor)))

        if quantity == "grad":
            return pull(floating, list(filter(_is_floating, arrays)), cotangents)
        moving = [x for x, t in zip(arrays, case.tangents, strict=True) if t is not None]
        tangents = [tf.constant(t) for t in case.tangents if t is not None]
        return pull(lambda: pull(floating, moving, cotangents), moving, tangents)

    def from_jax(self, x: Any) -> Any:
        with tf.device(self._device):
            return tf.identity(tf.constant(np.asarray(x)))

    def to_jax(self, y: Any) -> Any:
        return y.numpy()

    def value(self, arrays: Sequence[Any]) -> Any:
        with tf.device(self._device):
            return self.function(*arrays)
