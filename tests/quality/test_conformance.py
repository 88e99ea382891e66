"""One table of results goes through every entry point, on the host and on a device, with equal verdicts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from checks.core.formats import narrow
from checks.kernels.job import Job
from checks.report import json_file
from checks.run import main
from checks.sweeps import driver
from tests.helpers import normal, on_second_device

EPS = 2.0**-23
# Each row: an op, an input, the result that a subject gives for it, and the verdict and kind that this earns.
TABLE = {
    "exact": (refops.relu, 1.5, 1.5, "pass", ""),
    "one ulp where nothing rounds": (refops.relu, 1.5, 1.5 + EPS, "fail", "inaccurate"),
    "a few ulp": (refops.exp, 1.5, np.exp(1.5) * (1 + 8 * EPS), "pass", ""),
    "within the conditioning": (refops.exp, 60.0, np.exp(60) * (1 + 500 * EPS), "pass", ""),
    "beyond rounding": (refops.exp, 1.5, np.exp(1.5) * (1 + 500 * EPS), "fail", "inaccurate"),
    "the other zero": (refops.abs, -0.0, -0.0, "note", "zero_sign"),
    "a flushed subnormal": (refops.exp, -90.0, 0.0, "note", "flushed"),
    "NaN dropped": (refops.relu, np.nan, 0.0, "fail", "nan_dropped"),
    "NaN made": (refops.exp, 1.5, np.nan, "fail", "nan"),
    "an overflow that is due": (refops.exp, 100.0, np.inf, "pass", ""),
    "an overflow that is not": (refops.exp, 80.0, np.inf, "fail", "infinity"),
    "an overflow left out": (refops.exp, 100.0, 3e38, "fail", "infinity"),
}
# Only an op can declare a floor or a convention, so these do not apply to a function that is its own reference.
DECLARED = {
    "within the floor": (refops.softplus, -20.0, 0.0, "note", "loose"),
    "another convention": (refops.round, 2.5, 3.0, "note", "convention"),
}
ROWS = pytest.mark.parametrize(
    ("op", "x", "y", "verdict", "kind"), (TABLE | DECLARED).values(), ids=[*TABLE, *DECLARED]
)


def kernel_of(op, x, y):
    """Right everywhere but at x."""

    def kernel(given):
        right = narrow(refops.oracle(op)(given), "float32")
        return np.where(given.view("uint32") == np.float32(x).view("uint32"), np.float32(y), right)

    return kernel


def worst(results):
    result = max(results, key=lambda r: ["unsupported", "pass", "note", "fail", "error"].index(r.verdict))
    return result.verdict, result.kind


@pytest.fixture
def reports(monkeypatch):
    """The reports of the assertions, failing ones too."""
    found = []
    monkeypatch.setattr("checks.kernels.closeness.require_ok", found.append)
    return found


@ROWS
def test_verify(op, x, y, verdict, kind):
    report = checks.verify(kernel_of(op, x, y), op, np.float32([x]), framework="numpy", cases=["example"])
    assert worst(report.results) == (verdict, kind)


@ROWS
@pytest.mark.parametrize("size", [1, 4099])
def test_assert_close(op, x, y, verdict, kind, size, judged_on, reports):
    given = np.append(np.ones(size - 1, "f"), np.float32(x))
    checks.assert_close(kernel_of(op, x, y)(given), op, given)
    assert worst(reports[0].results) == (verdict, kind)


@ROWS
def test_sweep(op, x, y, verdict, kind):
    start = int(np.float32(x).view("uint32")) >> 15 << 15
    job = Job(kernel=kernel_of(op, x, y), reference=op, framework="numpy", order=0, sweep=True)
    assert worst(driver.run(job, span=range(start, start + 2**15)).report.results) == (verdict, kind)


@ROWS
def test_stored_outputs(op, x, y, verdict, kind, tmp_path):
    array = lambda name: f'[{{name = "x", file = "{name}", dtype = "float32", shape = [1]}}]'
    case = {"id": '"a"', "op": f'"{op.name}"', "name": '"example"', "extreme": "false", "params": "{}", "unset": "[]"}
    case |= {"inputs": array("x"), "values": array("y"), "cotangents": "[]", "gradients": "[]"}
    lines = ['format = "refops-cases"', "version = 1", "[[case]]", *(f"{key} = {text}" for key, text in case.items())]
    (tmp_path / "cases.toml").write_text("\n".join(lines))
    np.float32([x]).tofile(tmp_path / "x")
    np.float32([y]).tofile(tmp_path / "y")
    main(["--judge", str(tmp_path), "--outputs", str(tmp_path), "--json", str(tmp_path / "report.json")])
    assert worst(json_file.load(tmp_path / "report.json").results) == (verdict, kind)


@pytest.mark.parametrize(("op", "x", "y", "verdict", "kind"), TABLE.values(), ids=list(TABLE))
def test_two_devices(op, x, y, verdict, kind):
    """Only a failure is a disagreement."""
    stock = {"relu": lambda x: jnp.maximum(x, 0), "exp": jnp.exp, "abs": jnp.abs}[op.name]

    def function(given):
        return jnp.full_like(given, y) if on_second_device() else stock(jax.lax.stop_gradient(given))

    try:
        agree = checks.assert_devices_agree(function, np.float32([x]), devices=("cpu", "cpu:1")).ok
    except AssertionError:
        agree = False
    assert agree == (verdict != "fail")


@pytest.mark.parametrize("dtype", ["float32", jnp.bfloat16])
@pytest.mark.parametrize(
    ("op", "shapes"),
    [(refops.layer_norm, [(64, 256)]), (refops.softmax, [(64, 256)]), (refops.matmul, [(16, 512), (512, 8)])],
)
def test_rows_get_the_same_marks_on_host_and_device(op, shapes, dtype, reports, monkeypatch):
    """The errors grow from far within the tolerance to far beyond it, so every threshold is crossed."""
    arrays = [(normal(*shape, seed=i) * 3).astype(dtype) for i, shape in enumerate(shapes)]
    truth = refops.oracle(op)(*arrays)
    for power in range(0, 14, 2):
        y = (truth * (1 + float(jnp.finfo(dtype).eps) * 2.0 ** (power - 2) * normal(*truth.shape))).astype(dtype)
        for limit in (2**40, 0):
            monkeypatch.setattr("checks.kernels.closeness.HOST_LIMIT", limit)
            checks.assert_close(y, op, *arrays)
        host, device = (
            (r.verdict, r.kind, r.wrong, r.unjudged, r.at) for (r,) in (one.results for one in reports[-2:])
        )
        assert host == device
    assert reports[0].ok and not reports[-1].ok
