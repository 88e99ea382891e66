"""Linear recurrences over [batch, time, heads, dim]. Each takes an initial state, and returns its final one."""

from collections.abc import Mapping
from math import inf, nan
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from refops._arguments import one_of, require
from refops._exact import root_of
from refops._inputs import REAL, WEIGHT, Arg, Arrange, Inputs, Params
from refops._numerics import LN2, TEXTBOOK, in_float32, stored
from refops._op import Point, op
from refops._outputs import Outputs
from refops._scanning import accumulate, as_if_unerased, in_chunks, over_time, read
from refops.activations import silu

_WITH_A_STATE = Outputs(optional=(1,), own_dtype=(1,), any_dtype=(1,))
# What the logarithm of a state loses at one step. A slow one outlasts many chunks. With a fast one, the inverse of a
# chunk's decay overflows float32.
_USUAL_DECAY, _DECAYS = 1 / 16, {"decay.slow": 1 / 1024, "decay.fast": 8}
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


def _prepared(q: Array, k: Array, v: Array, g: Array, state: Array | None, scale: float | None) -> list[Array]:
    """The first state, and then q times its scale, k, v and the decays of the state's rows."""
    fits = q.ndim == v.ndim == 4 and q.shape == k.shape and q.shape[:3] == v.shape[:3]
    require(fits, f"`q` {q.shape} and `k` {k.shape} must be [B, T, H, K], and `v` {v.shape} [B, T, H, V]")
    shape = (len(q), *q.shape[2:], v.shape[3])
    _has_shape("g", g, q.shape[:3], q.shape)
    _has_shape("state", state, shape)
    scale = 1 / root_of(max(q.shape[-1], 1)) if scale is None else scale
    g = g[..., None] if g.ndim == 3 else g
    with in_float32():
        q, decay = q * scale, jnp.exp(g[..., None])
    first = jnp.zeros(shape, q.dtype) if state is None else stored(state)
    return [first, in_chunks(q, g), in_chunks(k, g), stored(v), decay]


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
    """At each step the state becomes S = exp(g) · S + kᵀ v, and the result is scale · q S.

    It returns the results [B, T, H, V] and the last state [B, H, K, V]. The first state is `state`, or zeros. g is the
    logarithm of a decay, either for each row of S, as [B, T, H, K], or for each head, as [B, T, H]. `scale` defaults to
    1/√K.
    """
    return over_time(accumulate, *_prepared(q, k, v, g, state, scale))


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

    The state, g, `scale` and the two outputs are as in `gated_linear_attention`. The recurrence is stable for keys of
    length 1, so a kernel is checked on such keys.
    """

    def turn(state: Array, q: Array, k: Array, v: Array, decay: Array, beta: Array) -> tuple[Array, Array]:
        state = decay * state
        state = state + k[..., None] * (beta[..., None] * (v - read(state, k)))[..., None, :]
        return state, read(state, q)

    _has_shape("beta", beta, q.shape[:3])
    first, q, k, v, decay = _prepared(q, k, v, g, state, scale)
    y, last = over_time(turn, first, q, k, v, decay, stored(beta))
    if not TEXTBOOK.value:
        return y, last
    unerased = as_if_unerased(first, q, k, beta[..., None] * v, decay)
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
    """At each step the state becomes S = exp(delta · a) · S + delta · xᵀ b, and the result is S cᵀ + d · x.

    It returns the results [B, T, H, V] and the last state [B, H, V, K]. Consecutive heads share one of the G groups of
    b and c. For Mamba-2, `a` has the shape [H]. For Mamba-1 it has the shape [H, K], V is 1, and each channel is a
    head.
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
        return state, read(state.mT, c)

    with in_float32():
        g = delta[..., None] * (a[:, None] if a.ndim == 1 else a)
        decay = jnp.exp(g)
    b, c = (in_chunks(own.repeat(heads // own.shape[2], 2), g) for own in (b, c))
    first = jnp.zeros(shape, x.dtype) if state is None else stored(state)
    y, last = over_time(turn, first, x * delta[..., None], decay, b, c)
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

    `state` holds the W - 1 steps before the first, and defaults to zeros. It returns the results, and the last W - 1
    steps as the next state. `activation` is None or "silu".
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
