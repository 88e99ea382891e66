"""A real run of a random program passes against that program. With one step 2% off, or left out, it fails."""

import os
import random

import numpy as np
import pytest

import checks
from tests.helpers import normal
from tests.quality.both import in_both, is_ok

SEEDS = sorted({*range(int(os.environ.get("REFOPS_PROGRAMS", "6"))), 34})  # 34 has three softmaxes in a row
ROWS, WIDTH, STEPS = 64, 128, 5
FACTOR = 1.02
# A fault counts where it has moved the result this far. Later steps may hide it, as a norm hides a factor.
VISIBLE = {"float32": 1e-4, "bfloat16": 0.015}
STEP_KINDS = {
    "tanh": lambda own, x, w: own.xp.tanh(x),
    "sine": lambda own, x, w: own.xp.sin(x),
    "gate": lambda own, x, w: x / (1 + own.xp.exp(-x)),
    "leaky": lambda own, x, w: own.xp.where(x > 0, x, 0.25 * x),
    "root": lambda own, x, w: own.xp.sqrt(x * x + 1),
    "affine": lambda own, x, w: x * 0.7 + w[0],
    "product": lambda own, x, w: x @ w,
    "residual": lambda own, x, w: x + x @ w.T,
    "centre": lambda own, x, w: x - x.mean(0),
    "norm": lambda own, x, w: x * ((x * x).mean(-1)[:, None] + 1e-3) ** -0.5,
    "softmax": lambda own, x, w: own.softmax(x) * 16,
    "attention": lambda own, x, w: x + own.softmax(x @ x.T / WIDTH) @ x,
}


def program(own, names, faulty=None, factor=None):
    """The step at the position `faulty` is scaled by the factor, or else left out."""

    def run(x, w):
        for position, name in enumerate(names):
            if position != faulty:
                x = STEP_KINDS[name](own, x, w)
            elif factor:
                x = own.cast(own.cast(STEP_KINDS[name](own, x, w), "float32") * factor, x.dtype)
        return x

    return run


@in_both
@pytest.mark.parametrize("dtype", VISIBLE)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_against_itself(own, dtype, seed):
    rng = random.Random(seed)
    names = rng.choices(list(STEP_KINDS), k=STEPS)
    arrays = normal(ROWS, WIDTH, seed=seed), normal(WIDTH, WIDTH, seed=seed + 1) / WIDTH**0.5
    args, wide = ([own.array(x, one) for x in arrays] for one in (dtype, "float32"))
    sound = program(own, names)
    checks.assert_matches(sound, sound, *args, cases=["example"])
    due, seen = np.asarray(sound(*wide)), 0
    for position, factor in ((rng.randrange(STEPS), None), (rng.randrange(STEPS), FACTOR), (STEPS - 1, FACTOR)):
        faulty = program(own, names, position, factor)
        if np.linalg.norm(np.asarray(faulty(*wide)) - due) > VISIBLE[dtype] * np.linalg.norm(due):
            assert not is_ok(checks.assert_close, faulty(*args), sound, *args), (names, position, factor)
            seen += 1
    assert seen
