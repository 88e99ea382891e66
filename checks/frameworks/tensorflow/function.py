"""The adapter for TensorFlow functions."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from checks.core.case import Operands, cotangents_for
from checks.core.devices import device_name, missing, split
from checks.core.errors import Unsupported, describe
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation, Function, flatten


def _is_floating(x: Any) -> bool:
    return x.dtype.is_floating or x.dtype.is_complex


def _pull(function: Callable[[], Sequence[Any]], inputs: list[Any], cotangents: list[Any]) -> list[Any]:
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = function()
    pairs = [
        (y, g if y is None else tf.cast(g, y.dtype))
        for y, g in zip(outputs, cotangents_for(outputs, cotangents), strict=True)
    ]
    pairs = [(y, g) for y, g in pairs if y is not None]
    try:
        gradients = tape.gradient([y for y, _ in pairs], inputs, [g for _, g in pairs])
    except (LookupError, NotImplementedError) as error:  # no gradient is registered
        raise Unsupported(describe(error)) from error
    if all(g is None for g in gradients):
        raise Unsupported("the result is not connected to its inputs by a gradient")
    return [g if g is None else tf.convert_to_tensor(g) for g in gradients]


class TensorflowFunction(Function):
    library = "TensorFlow"
    strided = False
    keeps_state = False

    @staticmethod
    def find_device(device: str) -> Any:
        kind, index = split(device)
        found = len(tf.config.list_logical_devices(kind.upper()))
        if index >= found:
            raise missing(device, "TensorFlow", found, 'With an NVIDIA driver, run: pip install "tensorflow[and-cuda]"')
        return f"/{kind.upper()}:{index}"

    @staticmethod
    def gpu_name(device: str) -> str:
        physical = tf.config.list_physical_devices("GPU")[split(device)[1]]
        return tf.config.experimental.get_device_details(physical).get("device_name", "")

    @staticmethod
    def place_of(x: Any) -> str:
        spec = tf.DeviceSpec.from_string(x.device)
        return device_name(spec.device_type.lower(), spec.device_index)

    def _places(self, results: Sequence[Any]) -> list[str]:
        """Integer results are kept on the host by design."""
        return [self.place_of(y) for y in results if _is_floating(y)]

    def put(self, x: np.ndarray) -> Any:
        with tf.device(self._device):
            return tf.identity(tf.constant(x))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with super().scope(), tf.device(self._device):
            yield

    def _evaluate(self, quantity: Quantity, operands: Operands, inference: bool) -> Evaluation:
        if quantity is Quantity.JVP:
            raise Unsupported("TensorFlow derives its forward mode from the reverse one")
        values: list[Any] = []

        def floating_outputs() -> list[Any]:
            values[:] = self._results(operands.arrays, lambda result: flatten(result, tf.is_tensor))
            return list(filter(_is_floating, values))

        if quantity is Quantity.VALUE:
            floating_outputs()
            return Evaluation(values)
        # TensorFlow's complex gradient is the conjugate of JAX's at the conjugate cotangent.
        cotangents = [tf.math.conj(g) for g in operands.cotangents]
        if quantity is Quantity.GRAD:
            found = _pull(floating_outputs, list(filter(_is_floating, operands.arrays)), cotangents)
        else:
            moving = [x for x, t in zip(operands.arrays, operands.tangents, strict=True) if t is not None]
            tangents = [t for t in operands.tangents if t is not None]
            found = _pull(lambda: _pull(floating_outputs, moving, cotangents), moving, tangents)
        return Evaluation(values, [g if g is None else tf.math.conj(g) for g in found])
