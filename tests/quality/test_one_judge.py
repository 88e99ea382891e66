"""One table of sound and faulty functions, each in JAX and in PyTorch. Every entry point that can see one agrees."""

import pytest

import checks
from tests.helpers import normal
from tests.quality.both import in_both, is_ok

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL, LARGE = (64, 256), (4100, 256)  # the large one is judged on a device


def in_float32(own, function):
    return lambda x: own.cast(function(own.cast(x, "float32")), x.dtype)


def scaled_tanh(own, factor):
    return in_float32(own, lambda x: own.xp.tanh(x) * factor), own.xp.tanh


def scaled_norm(own, factor):
    norm = lambda x: x * (x * x).mean(-1)[:, None] ** -0.5
    return in_float32(own, lambda x: norm(x) * factor), norm


def scaled_scores(own, factor):
    reference = lambda x: own.softmax((x - x.mean(0)) * 0.6)
    return lambda x: own.softmax(own.cast(own.cast(x - x.mean(0), "float32") * 0.6 * factor, x.dtype)), reference


def accumulator(own, dtype):
    return lambda x: own.cast(own.added_in_a_loop(own.cast(x, dtype)), x.dtype), in_float32(own, own.added_in_a_loop)


def mask(own, number):
    return lambda x: own.xp.where(x > 1, number, x), lambda x: own.xp.where(x > 1, -1e9, x)


def scaled_rule(own, factor):
    backward = lambda x, g: (own.cast(2 * factor * own.cast(x, "float32") * g, x.dtype),)
    return own.with_rule(lambda x: x * x, backward), lambda x: x * x


def rule_beside_an_infinity(own, sign):
    kept = own.xp.arange(256) > 0
    banned = lambda x: own.xp.where(kept, 2 * x, -own.xp.inf)
    return own.with_rule(banned, lambda x, g: (own.xp.where(kept, 2 * sign * g, 0),)), banned


def partial_sums(own, dtype):
    """The gradient of a bias, which is the first row of the argument."""

    def backward(x, bias, g):
        parts = own.cast(own.cast(g, "float32").reshape(-1, 4, 256).sum(1), dtype)
        return g, own.cast(own.added_in_a_loop(parts), g.dtype)

    return own.with_rule(lambda x, bias: x + bias, backward), lambda x, bias: x + bias


# Each row: what makes the subject and the reference, its setting if sound and if faulty, the dtype and the shape.
VALUES = {
    "1.8% in bfloat16": (scaled_tanh, 1, 1.018, "bfloat16", SMALL),
    "1.8% in bfloat16, large": (scaled_tanh, 1, 1.018, "bfloat16", LARGE),
    "0.3% in float16": (scaled_tanh, 1, 1.003, "float16", SMALL),
    "scores 2% off in bfloat16": (scaled_scores, 1, 1.02, "bfloat16", SMALL),
    "scores 2% off in bfloat16, large": (scaled_scores, 1, 1.02, "bfloat16", LARGE),
    "a norm 20 eps off": (scaled_norm, 1, 1 + 20 * 2.0**-23, "float32", SMALL),
    "a bfloat16 accumulator": (accumulator, "float32", "bfloat16", "bfloat16", (256, 128)),
    "another mask": (mask, -1e9, -1e4, "float32", SMALL),
}
GRADIENTS = {
    "0.05% in float32": (scaled_rule, 1, 1.0005, "float32", SMALL),
    "2% in bfloat16": (scaled_rule, 1, 1.02, "bfloat16", SMALL),
    "2% in bfloat16, large": (scaled_rule, 1, 1.02, "bfloat16", LARGE),
    "negated beside an infinity": (rule_beside_an_infinity, 1, -1, "float32", SMALL),
    "partial sums in bfloat16": (partial_sums, "float32", "bfloat16", "bfloat16", (1024, 256)),
}


def rows_of(table):
    return pytest.mark.parametrize(("make", "sound", "faulty", "dtype", "shape"), table.values(), ids=list(table))


@in_both
@rows_of(VALUES)
def test_a_value(own, make, sound, faulty, dtype, shape):
    x = own.array(normal(*shape), dtype)
    for setting in (sound, faulty):
        subject, reference = make(own, setting)
        verdicts = {
            "verify": is_ok(checks.verify, subject, reference, x, cases=["example"], order=0),
            "assert_close": is_ok(checks.assert_close, subject(x), reference, x),
            "compare": is_ok(checks.compare, subject, reference, x, order=0),
        }
        if make is scaled_tanh and shape == SMALL:
            verdicts["sweep"] = is_ok(checks.sweep, subject, reference, dtype=dtype, framework=own.name, order=0)
        assert verdicts == dict.fromkeys(verdicts, setting == sound)


@in_both
@rows_of(GRADIENTS)
def test_a_gradient(own, make, sound, faulty, dtype, shape):
    args = [own.array(normal(*shape), dtype), *[own.array(normal(256), dtype)] * (make is partial_sums)]
    for setting in (sound, faulty):
        subject, reference = make(own, setting)
        verdicts = {
            "verify": is_ok(checks.verify, subject, reference, *args, cases=["example"]),
            "compare": is_ok(checks.compare, subject, reference, *args),
        }
        if shape != LARGE:  # finite differences take many calls
            verdicts["audit"] = is_ok(checks.audit, subject, *args)
            verdicts["assert_gradients"] = is_ok(checks.assert_gradients, subject, *args)
        assert verdicts == dict.fromkeys(verdicts, setting == sound)
