"""Linear recurrences over [batch, time, heads, dim]. Each takes an initial state, and returns its final one."""

import math
from collections.abc import Callable, Mapping
from math import inf, nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops._arguments import one_of, require
from refops._inputs import REAL, WEIGHT, Arg, Arrange, Inputs, Params
from refops._numerics import LN2, TEXTBOOK, in_float32, stored
from refops._op import Point, op
from refops._outputs import Outputs
from refops.activations import silu

_WITH_A_STATE = Outputs(optional=(1,), own_dtype=(1,), any_dtype=(1,))
# What the logarithm of a state loses at one step. A slow one outlasts many chunks. With a fast one, the inverse of a
# chunk's decay overflows float32.
_USUAL_DECAY, _DECAYS = 1 / 16, {"decay.slow": 1 / 1024, "decay.fast": 8}
_CHUNK = 64  # steps that a kernel takes at once
_TILES = [{"T": 300, "K": 64, "V": 64}, {"T": 256, "K": 32, "V": 32}, {"T": 136, "K": 128, "V": 64}]


def _decays(position: int, sign: int) -> Arrange:
    def arrange(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
        rate = next((rate for name, rate in _DECAYS.items() if recipe.endswith(name.split(".")[1])), _USUAL_DECAY)
        return {position: sign * rate * rng.exponential(size=arrays[position].shape)}

    return arrange


def _inputs(args: Mapping[str, Arg], arrange: Arrange, **traits: Any) -> Inputs:
    return Inputs(
        args,
        {"B": 2, "T": 8, "H": 2, "K": 16, "V": 16} | dict.fromkeys(traits.get("shared", ()), 2),
        batch="B",
        along="T",
        others="H",
        widths="K V",
        tiles=lambda params: _TILES,
        longest=131,
        recurrent=True,
        arrange=arrange,
        recipes=tuple(_DECAYS),
        **traits,
    )


def _has_shape(name: str, x: Array | None, *shapes: tuple[int, ...]) -> None:
    if x is not None:
        require(x.shape in shapes, f"`{name}` must have shape {' or '.join(map(str, shapes))}, not {x.shape}")


def _over_time(turn: Callable[..., tuple[Array, Array]], state: Array, *arrays: Array) -> tuple[Array, Array]:
    """Kernels keep their state in float32. It is the terms that they add, and what they read, that they round."""
    with in_float32():
        last, results = lax.scan(lambda state, items: turn(state, *items), state, [x.swapaxes(0, 1) for x in arrays])
    return stored(results.swapaxes(0, 1)), last


def _residue(x: Array) -> Array:
    """Zeros, computed so that a tolerance allows x's gradient one rounding of whatever gradient they get."""
    with in_float32():
        zeros = jnp.where(jnp.isfinite(x), x - lax.stop_gradient(x), 0)
    rounded = stored(zeros)
    with in_float32():
        return rounded - zeros


def _in_chunks(x: Array, g: Array) -> Array:
    """x as a chunked kernel uses it: rounded, and times the decay since its chunk began, which cancels again.

    Its rounding does not cancel in the gradient of g, however small that is. So a tolerance has to allow for it.
    """
    if not TEXTBOOK.value:
        return x
    length, count = x.shape[1], math.ceil(x.shape[1] / _CHUNK)
    with in_float32():
        padding = count * _CHUNK - length if count > 1 else 0
        logs = jnp.pad(jnp.broadcast_to(g, x.shape), [(0, 0), (0, padding), (0, 0), (0, 0)])
        chunks = logs.reshape(len(x), count, min(length, _CHUNK), *x.shape[2:])
        since = jnp.cumsum(chunks, 2).reshape(logs.shape)[:, :length]
    residue = _residue(since)
    with in_float32():
        x = x * (1 + residue)
    return stored(x)


def _read(state: Array, key: Array) -> Array:
    return (key[..., None] * state).sum(-2)


def _accumulate(state: Array, q: Array, k: Array, v: Array, decay: Array) -> tuple[Array, Array]:
    state = decay * state + k[..., None] * v[..., None, :]
    return state, _read(state, q)


def _prepared(q: Array, k: Array, v: Array, g: Array, state: Array | None, scale: float | None) -> list[Array]:
    """The first state, and then q times its scale, k, v and the decays of the state's rows."""
    fits = q.ndim == v.ndim == 4 and q.shape == k.shape and q.shape[:3] == v.shape[:3]
    require(fits, f"`q` {q.shape} and `k` {k.shape} must be [B, T, H, K], and `v` {v.shape} [B, T, H, V]")
    shape = (len(q), *q.shape[2:], v.shape[3])
    _has_shape("g", g, q.shape[:3], q.shape)
    _has_shape("state", state, shape)
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale
    g = g[..., None] if g.ndim == 3 else g
    with in_float32():
        q, decay = q * scale, jnp.exp(g[..., None])
    first = jnp.zeros(shape, q.dtype) if state is None else stored(state)
    return [first, _in_chunks(q, g), _in_chunks(k, g), stored(v), decay]


def _as_if_unerased(state: Array, q: Array, k: Array, v: Array, decay: Array) -> Array:
    """Zeros, computed so that a tolerance allows for the chunked form of the delta rule.

    That takes each gradient as if nothing in the chunk were erased, rounds it, and then subtracts what is. Where the
    keys are alike, these two nearly cancel.
    """
    residues = [_residue(x) for x in (state, k, v, decay)]
    with in_float32():
        state, k, v, decay = (lax.stop_gradient(x) + own for x, own in zip((state, k, v, decay), residues, strict=True))
    steps = np.arange(q.shape[1])[:, None, None, None]
    within = jnp.where((steps % _CHUNK > 0) | (steps == 0), decay, 0)
    y = _over_time(_accumulate, state, lax.stop_gradient(q), k, v, within)[0]
    return y - lax.stop_gradient(y)


_QUERIES, _VALUES, _STATE = REAL.over("B T H K"), REAL.over("B T H V"), WEIGHT.over("B H K V")
_GATES = Arg(role="weight", high=0)
_ONES = [[[[1]], [[1]]]]


@op(
    inputs=_inputs(
        {"q": _QUERIES, "k": _QUERIES, "v": _VALUES, "g": _GATES.over("B T H K", "B T H"), "state": _STATE},
        _decays(3, -1),
    ),
    outputs=_WITH_A_STATE,
    variants=[{}, {"scale": 1.0}],
    points=[
        Point((_ONES, _ONES, [[[[2]], [[3]]]], [[[-LN2], [-LN2]]], [[[[4]]]]), ([[[[4]], [[5]]]], [[[[5]]]])),
        Point((_ONES, _ONES, [[[[2]], [[3]]]], [[[0], [-inf]]]), ([[[[2]], [[3]]]], [[[[3]]]])),
        Point((_ONES, _ONES, [[[[2]], [[nan]]]], [[[0], [0]]]), ([[[[2]], [[nan]]]], [[[[nan]]]])),
    ],
)
def gated_linear_attention(
    q: Array, k: Array, v: Array, g: Array, state: Array | None = None, *, scale: float | None = None
) -> tuple[Array, Array]:
    """At each step S = exp(g) · S + kᵀ v, and the result is scale · q S. It returns these, and the last S [B, H, K, V].

    g is the logarithm of a decay for each row of S, [B, T, H, K], or for each head. `scale` defaults to 1/√K.
    """
    return _over_time(_accumulate, *_prepared(q, k, v, g, state, scale))


@op(
    inputs=_inputs(
        {
            "q": _QUERIES,
            "k": Arg("B T H K", structure="unit_rows"),
            "v": _VALUES,
            "g": _GATES.over("B T H", "B T H K"),
            "beta": Arg("B T H", "weight", low=0, high=1),
            "state": _STATE,
        },
        _decays(3, -1),
    ),
    outputs=_WITH_A_STATE,
    variants=[{}, {"scale": 1.0}],
    points=[
        Point((_ONES, _ONES, [[[[2]], [[3]]]], [[[0], [0]]], [[[1], [1]]]), ([[[[2]], [[3]]]], [[[[3]]]])),
        Point((_ONES, _ONES, _ONES, [[[-LN2], [0]]], [[[0], [0.5]]], [[[[6]]]]), ([[[[3]], [[2]]]], [[[[2]]]])),
    ],
)
def gated_delta_rule(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array | None = None, *, scale: float | None = None
) -> tuple[Array, Array]:
    """At each step S = exp(g) · S, then S = S + beta · kᵀ (v - k S), and the result is scale · q S.

    The rest is as in `gated_linear_attention`. It is stable for keys of length 1, and is checked on such.
    """

    def turn(state: Array, q: Array, k: Array, v: Array, decay: Array, beta: Array) -> tuple[Array, Array]:
        state = decay * state
        state = state + k[..., None] * (beta[..., None] * (v - _read(state, k)))[..., None, :]
        return state, _read(state, q)

    _has_shape("beta", beta, q.shape[:3])
    first, q, k, v, decay = _prepared(q, k, v, g, state, scale)
    y, last = _over_time(turn, first, q, k, v, decay, stored(beta))
    if not TEXTBOOK.value:
        return y, last
    unerased = _as_if_unerased(first, q, k, beta[..., None] * v, decay)
    with in_float32():
        return y + unerased, last


def _steps_and_rates(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
    return {**_decays(1, 1)(recipe, arrays, rng, params), 2: -rng.uniform(0.5, 2, arrays[2].shape)}


@op(
    inputs=_inputs(
        {
            "x": _VALUES,
            "delta": Arg("B T H", "weight", low=0),
            "a": _GATES.over("H", "H K"),
            "b": REAL.over("B T G K"),
            "c": REAL.over("B T G K"),
            "d": WEIGHT.over("H"),
            "state": WEIGHT.over("B H V K"),
        },
        _steps_and_rates,
        shared={"G": "H"},
    ),
    outputs=_WITH_A_STATE,
    points=[Point((_ONES, [[[1], [2]]], [-LN2], _ONES, _ONES, [10], [[[[6]]]]), ([[[[14]], [[13]]]], [[[[3]]]]))],
)
def selective_scan(
    x: Array, delta: Array, a: Array, b: Array, c: Array, d: Array | None = None, state: Array | None = None
) -> tuple[Array, Array]:
    """At each step S = exp(delta · a) · S + delta · xᵀ b, and the result is S cᵀ + d · x. The state is [B, H, V, K].

    Heads share the G groups of b and c. Mamba-2 has a [H]. Mamba-1 has a [H, K], V = 1, and a head for each channel.
    """
    fits = x.ndim == b.ndim == 4 and b.shape == c.shape and b.shape[:2] == x.shape[:2]
    fits = fits and b.shape[2] > 0 and x.shape[2] % b.shape[2] == 0
    require(fits, f"`x` {x.shape} must be [B, T, H, V], and `b` {b.shape} and `c` {c.shape} [B, T, G, K], G dividing H")
    heads, shape = x.shape[2], (len(x), *x.shape[2:], b.shape[3])
    _has_shape("delta", delta, x.shape[:3])
    _has_shape("a", a, (heads,), (heads, b.shape[3]))
    _has_shape("d", d, (heads,))
    _has_shape("state", state, shape)

    def turn(state: Array, x: Array, decay: Array, b: Array, c: Array) -> tuple[Array, Array]:
        state = decay[..., None, :] * state + x[..., None] * b[..., None, :]
        return state, _read(state.mT, c)

    with in_float32():
        g = delta[..., None] * (a[:, None] if a.ndim == 1 else a)
        decay = jnp.exp(g)
    b, c = (_in_chunks(own.repeat(heads // own.shape[2], 2), g) for own in (b, c))
    first = jnp.zeros(shape, x.dtype) if state is None else stored(state)
    y, last = _over_time(turn, first, x * delta[..., None], decay, b, c)
    return y if d is None else y + d[:, None] * x, last


@op(
    inputs=Inputs(
        {
            "x": REAL.over("B T H D", "B T D"),
            "weight": WEIGHT.over("H D W", "D W"),
            "bias": WEIGHT.over("H D", "D"),
            "state": WEIGHT.over("B W-1 H D", "B W-1 D"),
        },
        {"B": 2, "T": 16, "H": 2, "D": 16, "W": 4, "W-1": 3},
        batch="B",
        along="T",
        others="D H",
        rows=(1,),
        longest=1031,
        fit=lambda sizes, params: {"W-1": sizes["W"] - 1},
    ),
    outputs=Outputs(optional=(1,)),
    variants=[{}, {"activation": "silu"}],
    points=[
        Point(([[[1], [2], [nan]]], [[10, 1]]), ([[[1], [12], [nan]]], [[[nan]]])),
        Point(([[[3]]], [[100, 10, 1]], [0.5], [[[1], [2]]]), ([[[123.5]]], [[[2], [3]]])),
    ],
)
def causal_conv1d(
    x: Array, weight: Array, bias: Array | None = None, state: Array | None = None, *, activation: str | None = None
) -> tuple[Array, Array]:
    """Each channel of x [B, T, ...] correlated with its own W weights, the last of which meets the present step.

    The state is the W - 1 steps before, zeros by default. `activation` is None or "silu".
    """
    one_of("activation", activation, (None, "silu"))
    fits = x.ndim >= 2 and weight.ndim and weight.shape[:-1] == x.shape[2:] and weight.shape[-1]
    require(fits, f"`x` {x.shape} must be [B, T, channels...] and `weight` {weight.shape} [channels..., W]")
    length, shape = x.shape[1], (len(x), weight.shape[-1] - 1, *x.shape[2:])
    _has_shape("bias", bias, x.shape[2:])
    _has_shape("state", state, shape)
    steps = jnp.concatenate([jnp.zeros(shape, x.dtype) if state is None else state, x], 1)
    y = (jnp.stack([steps[:, tap : tap + length] for tap in range(weight.shape[-1])], -1) * weight).sum(-1)
    y = y if bias is None else y + bias
    return silu(y) if activation else y, steps[:, length:]
