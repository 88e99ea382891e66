"""Helpers for the tables of library ops."""

from typing import Any


def named(module: Any, names: str) -> dict[str, Any]:
    """Functions that take the reference's arguments as they are."""
    return {name: getattr(module, name) for name in names.split()}


def lacking(names: str) -> dict[str, None]:
    return dict.fromkeys(names.split())


def spread(size: Any, rank: int) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, tuple | list) else (size,) * rank


def array_api(xp: Any) -> dict[str, Any]:
    """What NumPy, CuPy and jax.numpy share."""

    def sort(x: Any, *, axis: int, descending: bool) -> Any:
        return xp.flip(xp.sort(x, axis), axis) if descending else xp.sort(x, axis)

    return {
        **named(xp, "add subtract multiply divide negative reciprocal square abs sign copysign remainder fmod"),
        **named(xp, "floor_divide maximum minimum fmax fmin where floor ceil trunc round sqrt cbrt hypot exp exp2"),
        **named(xp, "expm1 log log2 log10 log1p logaddexp sin cos tan sinh cosh tanh sinc real imag conj angle"),
        **named(xp, "sum mean prod max min argmax argmin cumsum cumprod matmul"),
        **{f"a{name}": getattr(xp, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
        "pow": xp.power,
        "clip": lambda x, min, max: x if min is None and max is None else xp.clip(x, min, max),
        "var": lambda x, correction, **params: xp.var(x, ddof=correction, **params),
        "std": lambda x, correction, **params: xp.std(x, ddof=correction, **params),
        "vector_norm": getattr(xp.linalg, "vector_norm", xp.linalg.norm),
        "sort": sort,
    }


NOT_IN_ARRAY_LIBRARIES = lacking(
    "lerp rsqrt relu relu6 leaky_relu prelu elu selu celu gelu silu mish softplus softsign hardtanh hardsigmoid "
    "hardswish glu swiglu geglu logcumsumexp topk layer_norm rms_norm batch_norm group_norm instance_norm normalize "
    "cosine_similarity mse_loss l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits cross_entropy "
    "nll_loss kl_div sigmoid_focal_loss linear cdist conv1d conv2d conv_transpose2d max_pool1d max_pool2d avg_pool2d "
    "embedding scatter_add attention rope erf erfc erfinv ndtr log_ndtr lgamma digamma logit entr xlogy xlog1py "
    "sigmoid log_sigmoid softmax log_softmax logsumexp"
)
