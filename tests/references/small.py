"""Small random arguments for any op, built from its declaration."""

import numpy as np


def small_arguments(op, params, rng, complex_=False):
    inputs, settings = op._declared.inputs, {**op._declared.defaults, **params}
    sizes = {name: min(size, 4 if name in inputs.along else 3) for name, size in inputs.sizes.items()}
    sizes |= {"E": 4} | (inputs.fit(sizes, settings) if inputs.fit else {})
    shapes = [tuple(sizes[name] for name in arg.dims.split()) for arg in inputs.args.values()]
    arrays = []
    for arg, shape in zip(inputs.args.values(), shapes, strict=True):
        if arg.role == "mask":
            arrays.append(rng.random(shape) < 0.7)
        elif arg.role == "index":
            which, axis = arg.bound
            arrays.append(rng.integers(shapes[which][settings["axis"] if axis is None else axis], size=shape))
        elif complex_:
            arrays.append(np.complex64(rng.normal(size=shape) + 1j * rng.normal(size=shape)))
        else:
            arrays.append(np.float32(rng.uniform(max(arg.low, -2) + 0.05, min(arg.high, 2) - 0.05, shape)))
    return arrays
