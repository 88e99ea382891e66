"""The ways in: arguments of verify, frameworks, and the pytest plugin."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from checks.frameworks import registry

ROOT = pathlib.Path(__file__).parents[1]


def shapes_seen(reference, *examples, arity=1, **options):
    seen = set()

    def kernel(*arrays):
        seen.add(tuple(x.shape for x in arrays))
        raise ArithmeticError

    checks.verify(
        [lambda x: kernel(x), lambda x, w: kernel(x, w)][arity - 1], reference, *examples, framework="numpy", **options
    )
    return seen


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ((2, 3, 8), {((2, 3, 8), (8,))}),
        ([(4, 8), (8,)], {((4, 8), (8,))}),
        ({"x": (4, 8)}, {((4, 8), (8,))}),
        ([[(4, 8), (8,)], [(2, 6), (6,)]], {((4, 8), (8,)), ((2, 6), (6,))}),
    ],
)
def test_pinned_shapes(shapes, expected):
    assert shapes_seen(refops.rms_norm, arity=2, shapes=shapes) == expected


def test_examples_fix_the_rank_and_skip_drops_families():
    seen = {
        shapes[0] for shapes in shapes_seen(refops.softmax, np.ones((2, 3, 8), "float32"), skip=("empty", "Size-1"))
    }
    assert len(seen) > 5 and all(len(shape) == 3 and min(shape) > 1 for shape in seen)


def test_parameters_with_defaults_are_not_taken_for_arrays():
    def kernel(x, weight=None, eps=1e-6):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(eps)) * weight

    checks.assert_matches(kernel, refops.rms_norm, framework="numpy", cases=["random"])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"dtypes": ["float31"]}, "Did you mean 'float3"),
        ({"dtypes": []}, "empty"),
        ({"device": "tpu"}, "cpu, gpu"),
        ({"device": "gpu:7"}, "GPU"),
        ({"framework": "troch"}, "'torch'"),
        ({"skip": ["emtpy"]}, "'empty'"),
        ({"cases": ["ignored"]}, "No case is left"),
        ({"params": {"dim": 0}}, "axis"),
        ({"params": {"axis": 5}}, "out of range"),
        ({"shapes": "big"}, "Cannot read shapes"),
        ({"precision": "low"}, "tf32"),
        ({"order": 3}, "order"),
        ({"shapes": (10**6, 10**6)}, "would need"),
    ],
)
def test_bad_arguments_name_cause_and_remedy(options, said):
    with pytest.raises(ValueError, match=said):
        checks.verify(jax.nn.softmax, refops.softmax, **options)


def test_a_composition_needs_examples():
    with pytest.raises(ValueError, match="example arrays"):
        checks.verify(jnp.exp, lambda x: refops.exp(x))


def test_a_forward_only_kernel_says_that_gradients_were_not_checked():
    kernel = lambda x: jax.pure_callback(np.exp, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
    report = checks.verify(kernel, refops.exp, cases=["random"])
    assert report.ok and "Not checked: gradients of exp" in str(report)


def test_eager_jax():
    def kernel(x):
        return x.at[x < 0].set(0)

    assert checks.verify(kernel, refops.relu, framework="jax.eager", cases=["random", "nan"]).ok


def test_a_printed_call_runs_as_printed():
    def naive(x, y):
        return jnp.log(jnp.exp(x * y) + 1)

    def fused(x, y):
        return refops.softplus(x * y)

    (finding,) = checks.verify(
        naive, fused, jnp.array([1.0, -2.0]), jnp.array([3.0, -4.0]), cases=["random", "large"], order=0
    ).failures
    with pytest.raises(AssertionError, match=f"Case {finding.case}"):
        exec(finding.reproduce, {"checks": checks, "np": np, "naive": naive, "fused": fused})


@pytest.mark.parametrize("framework", ["jax", "torch", "numpy", "cupy", "tensorflow"])
def test_every_op_has_its_line_in_the_table(framework):
    pytest.importorskip(framework)
    assert set(registry.table(framework)) == set(refops.OPS), f"mend checks/frameworks/{framework}/table.py"


def test_tensorflow():
    tf = pytest.importorskip("tensorflow")
    checks.assert_matches(
        tf.math.exp,
        refops.exp,
        framework="tensorflow",
        dtypes=["float32", "bfloat16", "complex64"],
        order=2,
        cases=["random", "empty"],
    )
    (finding,) = checks.verify(lambda x: tf.where(x > 0, x, 0.0), refops.relu, tf.ones(8)).failures
    assert (finding.subject, finding.kind) == ("tensorflow", "nan_dropped")


class TestPyTorch:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    def test_complex_gradients_are_converted_at_both_orders(self, torch):
        for kernel, reference in ((torch.mul, refops.multiply), (torch.abs, refops.abs)):
            report = checks.assert_matches(
                kernel, reference, framework="torch", dtypes=torch.complex64, order=2, cases=["random"]
            )
            assert [r.quantity for r in report.results if r.verdict == "pass"] == ["value", "grad", "jvp", "grad2"]

    def test_the_examples_give_framework_and_dtype(self, torch):
        report = checks.assert_matches(
            torch.nn.Softmax(-1), refops.softmax, torch.ones(2, 8, dtype=torch.bfloat16), cases=["random"]
        )
        assert {(r.subject, r.dtype) for r in report.results} == {("torch", "bfloat16")}

    def test_an_overwritten_input(self, torch):
        assert [f.kind for f in checks.verify(torch.relu_, refops.relu, torch.ones(8), cases=["random"]).failures] == [
            "overwritten"
        ]

    def test_a_loss_need_not_differentiate_its_targets(self, torch):
        report = checks.assert_matches(
            lambda x, t: (x - t.detach()) ** 2, refops.mse_loss, framework="torch", cases=["random"]
        )
        assert "no gradient for targets" in str(report)
        assert not checks.verify(lambda x, y: x * y.detach(), refops.multiply, framework="torch", cases=["random"]).ok

    def test_global_state_is_left_alone(self, torch):
        state = lambda: (
            torch.get_rng_state().tolist(),
            torch.get_float32_matmul_precision(),
            dict(jax.config.values),
            np.geterr(),
        )
        before = state()
        with torch.no_grad():
            report = checks.verify(
                lambda x: x.exp() + 0 * torch.rand(()),
                refops.exp,
                framework="torch",
                dtypes="float64",
                cases=["random"],
            )
        assert state() == before and {r.verdict for r in report.results} == {"pass"}

    def test_compiled(self, torch):
        assert checks.verify(torch.nn.functional.silu, refops.silu, framework="torch.compile", cases=["random"]).ok

    @pytest.mark.parametrize(
        ("name", "dtype", "case", "kind"),
        [
            ("hypot", "float32", "zeros", "nan"),
            ("layer_norm", "bfloat16", "tall+one_sign", "inaccurate"),
            ("sinh", "float32", "kinks", "infinity"),
        ],
    )
    def test_finds_the_known_faults_of_pytorch(self, torch, name, dtype, case, kind):
        kernel = {"layer_norm": lambda x, w, b: torch.layer_norm(x, w.shape, w, b)}.get(name) or getattr(torch, name)
        report = checks.verify(kernel, refops.OPS[name], framework="torch", dtypes=dtype, cases=[case])
        assert [finding.kind for finding in report.failures] == [kind]


class TestPlugin:
    @pytest.fixture
    def run(self, pytester, monkeypatch):
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setenv("JAX_PLATFORMS", "cpu")
        return lambda *args: pytester.runpytest_subprocess("-p", "refops._pytest", "-rs", *args)

    def test_marker_fixture_and_short_traceback_under_xdist(self, pytester, run):
        pytester.makepyfile(
            "import checks, numpy as np, pytest, refops\n"
            "@pytest.mark.gpu\ndef test_on_gpu(): assert False\n"
            "def test_relu(refops_device):\n"
            "    checks.assert_matches(lambda x: np.fmax(x, 0), refops.relu, framework='numpy', device=refops_device)\n"
        )
        result = run("-n", "1")
        result.assert_outcomes(failed=1, skipped=1)
        assert "needs a GPU" in result.stdout.str() and "verify.py" not in result.stdout.str()
        assert "has no GPU" in run("--refops-device", "cuda").stderr.str()

    def test_a_users_own_checks_module(self, pytester, run):
        pytester.makepyfile(
            checks="MINE = 1",
            test_own="import checks\ndef test_mine(): assert checks.MINE\n"
            "def test_ours(refops_device): assert refops_device",
        )
        result = run()
        result.assert_outcomes(passed=1, errors=1)
        assert "checks.py hides" in result.stdout.str()
