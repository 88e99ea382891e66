"""Small random arguments for any op, built from its declaration."""

import numpy as np

# Where three or four along every dimension would be trivial, would hide a swap of two axes, or would be slow.
_SIZES = {
    "varlen_attention": {"T": 9, "S": 11, "B+1": 4},
    "paged_attention": {"S": 4},
    "grouped_matmul": {"M": 7},
    "topk_routing": {"E": 5},
    "adaptive_avg_pool2d": {"H": 5, "W": 7},
    "avg_pool1d": {"L": 7},
    **dict.fromkeys(["avg_pool3d", "max_pool3d"], {"N": 1, "H": 4, "W": 5}),
    **dict.fromkeys(["conv3d", "conv_transpose3d"], {"N": 1, "S": 2}),
    **dict.fromkeys(["gated_linear_attention", "gated_delta_rule", "selective_scan"], {"V": 2}),
    **dict.fromkeys(["cholesky", "solve", "solve_triangular", "inv", "det", "slogdet", "eigh"], {"N": 5}),
    **dict.fromkeys(["qr", "svd"], {"M": 5, "N": 4}),
}
_STRUCTURES = {
    "": lambda x: x,
    "unit_rows": lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
    "symmetric": lambda x: (x + x.mT) / 2,
    "positive_definite": lambda x: x @ x.mT + np.eye(x.shape[-1]),
    "lower": lambda x: np.tril(x + np.sign(x) * np.eye(x.shape[-1])),
    "upper": lambda x: np.triu(x + np.sign(x) * np.eye(x.shape[-1])),
}


def normal(*shapes):
    rng = np.random.default_rng(3)
    return [rng.normal(size=shape) for shape in shapes]


def small_sizes(op, settings):
    inputs = op._declared.inputs
    sizes = {name: min(size, 4 if name in inputs.along.split() else 3) for name, size in inputs.sizes.items()}
    sizes |= {"E": 4} | _SIZES.get(op.name, {})
    for groups, members in inputs.shared.items():
        sizes |= {groups: 2, members: 4}
    sizes |= {count: (sizes[length] + 1) // 2 for count, length in inputs.blocks.items()}
    return sizes | (inputs.fit(sizes, settings) if inputs.fit else {})


def small_arguments(op, params, rng, complex_=False):
    inputs, settings = op._declared.inputs, {**op._declared.defaults, **params}
    sizes = small_sizes(op, settings)
    shapes = [tuple(sizes[name] for name in arg.dims.split()) for arg in inputs.args.values()]
    arrays = []
    for arg, shape in zip(inputs.args.values(), shapes, strict=True):
        if arg.role == "mask":
            arrays.append(rng.random(shape) < 0.7)
        elif arg.role == "index" and arg.bound is None:
            arrays.append(np.zeros(shape, "int32"))  # for `arrange` to fill
        elif arg.role == "index":
            which, axis = arg.bound
            arrays.append(rng.integers(shapes[which][settings["axis"] if axis is None else axis], size=shape))
        elif complex_:
            arrays.append(np.complex64(rng.normal(size=shape) + 1j * rng.normal(size=shape)))
        else:
            structure = arg.structure(settings) if callable(arg.structure) else arg.structure
            numbers = rng.uniform(max(arg.low, -2) + 0.05, min(arg.high, 2) - 0.05, shape)
            arrays.append(np.float32(_STRUCTURES[structure](numbers)))
    arranged = inputs.arrange("random", arrays, rng, settings) if inputs.arrange else {}
    return [np.asarray(arranged.get(i, x), x.dtype) for i, x in enumerate(arrays)]
