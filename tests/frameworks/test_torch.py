"""What is particular to PyTorch."""

import concurrent.futures
import warnings

import jax
import numpy as np
import pytest

import checks
import refops
from tests.helpers import kinds


class TestPyTorch:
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

    @pytest.mark.parametrize(
        ("name", "dtype", "case", "kind"),
        [
            ("hypot", "float32", "zeros", "nan"),
            ("layer_norm", "bfloat16", "tall+one_sign", "inaccurate"),
            ("sinh", "float32", "kinks", "infinity"),
        ],
    )
    def test_finds_the_known_faults_of_pytorch(self, torch, name, dtype, case, kind):
        if name == "sinh" and torch.sinh(torch.full((32,), 89.0)).isfinite().all():
            pytest.skip("this version of PyTorch has mended it")
        kernel = {"layer_norm": lambda x, w, b: torch.layer_norm(x, w.shape, w, b)}.get(name) or getattr(torch, name)
        report = checks.verify(kernel, refops.OPS[name], framework="torch", dtypes=dtype, cases=[case])
        assert [finding.kind for finding in report.failures] == [kind]


FEW = {"framework": "torch", "cases": ["random", "nan", "small"]}


def rule(torch, forward, backward):
    def saving(context, x):
        context.save_for_backward(x)
        return forward(x)

    methods = {"forward": saving, "backward": lambda context, g: backward(*context.saved_tensors, g)}
    return type("Rule", (torch.autograd.Function,), {name: staticmethod(f) for name, f in methods.items()}).apply


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize("surroundings", ["errors", "inference", "anomaly", "no_grad", "numpy"])
def test_a_sound_kernel_passes_whatever_surrounds_the_call(torch, surroundings):
    contexts = {
        "errors": lambda: warnings.catch_warnings(action="error"),
        "inference": torch.inference_mode,
        "anomaly": torch.autograd.detect_anomaly,
        "no_grad": torch.no_grad,
        "numpy": lambda: np.errstate(all="raise"),
    }
    with contexts[surroundings]():
        report = checks.verify(torch.sin, refops.sin, **FEW)
        swept = checks.sweep(torch.sin, refops.sin, dtype="bfloat16", framework="torch")
        assert checks.assert_gradients(torch.sin, torch.ones(3)).ok
        assert checks.locate(torch.log, -torch.ones(3)).primitive == "aten.log"
    assert {r.verdict for r in report.results} == {"pass"} and swept.ok and swept.grad


def test_threads(torch):
    filters = list(warnings.filters)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(lambda _: checks.verify(torch.sin, refops.sin, **FEW), range(12)))
    assert {r.verdict for report in reports for r in report.results} == {"pass"} and warnings.filters == filters


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(torch, reentrant):
    from torch.utils.checkpoint import checkpoint

    wrong = rule(torch, torch.sin, lambda x, g: 2 * g * x.cos())
    sound, faulty = (
        checks.verify(lambda x, f=f: checkpoint(f, x, use_reentrant=reentrant), refops.sin, **FEW)
        for f in (torch.sin, wrong)
    )
    assert sound.ok and ("grad", "pass") in {(r.quantity, r.verdict) for r in sound.results}
    assert [finding.quantity for finding in faulty.failures] == ["grad"]


def test_a_backward_that_is_broken_is_no_missing_one(torch):
    broken = rule(torch, torch.sin, lambda x, g: g * ((g > 0) & g))  # raises NotImplementedError for its dtype
    assert kinds(checks.verify(broken, refops.sin, **FEW).failures) == {"raised"}


def test_int64_labels_cause_no_warning(torch):
    kernel = lambda x, labels: torch.nn.functional.cross_entropy(x, labels, reduction="none")
    with warnings.catch_warnings(action="error"):
        assert checks.verify(kernel, refops.cross_entropy, framework="torch", cases=["random", "ignored"]).ok


@pytest.mark.parametrize("how", ["itself", "closure"])
def test_modules_and_random_state_are_left_as_they_were(torch, how):
    norm, x = torch.nn.BatchNorm1d(4, affine=False), torch.randn(6, 4)

    def closure(x):
        np.random.rand()
        return norm(x)

    kernel, before = {"itself": norm, "closure": closure}[how], np.random.get_state()[1].tolist()
    position = np.random.get_state()[2]
    checks.verify(kernel, refops.batch_norm, x, cases=["random"])
    checks.assert_gradients(kernel, x)
    checks.locate(kernel, x)
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()
    assert (np.random.get_state()[1].tolist(), np.random.get_state()[2]) == (before, position)


def test_an_optimiser_is_left_as_it_was(torch):
    layer = torch.nn.Linear(2, 1)
    optimiser, weight = torch.optim.Adam(layer.parameters()), layer.weight.detach().clone()
    layer.weight.grad = gradient = torch.ones(1, 2)

    def step(x):
        optimiser.zero_grad()
        layer(x).sum().backward()
        optimiser.step()
        return layer(x)

    assert checks.locate(step, torch.ones(3, 2)) is None
    assert torch.equal(layer.weight, weight) and layer.weight.grad is gradient and not optimiser.state
