"""PyTorch references, problem files and isolation on a GPU."""

import pytest

import checks
from checks import run
from tests.helpers import is_close, kinds

pytestmark = pytest.mark.gpu


def rms_norm(x, weight, eps):
    y = x.float()
    return (y * (y.pow(2).mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype) * weight


@pytest.mark.parametrize("gain", [1, 1.01])
def test_a_pytorch_reference_is_judged_at_a_training_size(torch, gain):
    x, weight = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((16384, 4096), 4096))
    kernel = lambda x, w, eps: (torch.rms_norm(x.float(), w.shape, w.float(), eps) * gain).to(x.dtype)
    report = checks.verify(kernel, rms_norm, x, weight, 1e-6, cases=["example"])
    assert report.ok == (gain == 1) and report.coverage.gradients == ("x", "weight"), report
    assert is_close(kernel(x, weight, 1e-6), rms_norm, x, weight, 1e-6) == (gain == 1)


def test_a_reference_may_use_autocast_and_tensors_of_its_own_on_the_gpu(torch):
    table = torch.randn(32, device="cuda")

    def reference(x, w):
        with torch.autocast("cuda", torch.bfloat16):
            return x @ w + table.bfloat16() + torch.ones(32, device="cuda", dtype=torch.bfloat16)

    x, w = torch.randn(8, 16, device="cuda"), torch.randn(16, 32, device="cuda")
    report = checks.assert_matches(reference, reference, x, w, cases=["random", "example", "tall"])
    assert not kinds(report.notes) & {"dtype"} and report.coverage.gradients == ("x", "w")


@pytest.mark.parametrize("gain", [1, 1.01])
def test_a_convolution_may_use_tf32_only_while_the_reference_does(torch, gain):
    model, x = torch.nn.Conv2d(64, 64, 3).cuda(), torch.rand(16, 64, 64, 64, device="cuda")
    result = model(x) * gain
    assert is_close(result, model, x) == (gain == 1)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert not is_close(result, model, x)


@pytest.mark.parametrize("skips_a_row", [False, True])
def test_a_filters_gradient_of_a_million_terms_may_be_truncated_but_not_miss_a_row(torch, skips_a_row):
    def kernel(x, w):
        y = torch.conv2d(x, w)
        last = torch.conv2d(x[:, :, -5:], w.detach() if skips_a_row else w)
        return torch.cat([y[:, :, :-1], last], 2)

    x, w = torch.rand(8, 64, 512, 256, device="cuda"), 0.01 * torch.randn(128, 64, 5, 7, device="cuda")
    report = checks.verify(kernel, torch.conv2d, x, w, cases=["example"])
    assert [(one.quantity, one.at[0]) for one in report.failures] == [("grad", 1)] * skips_a_row, report


@pytest.mark.parametrize("waits", ["both", "before", "after"])
def test_a_side_stream_must_wait_and_be_waited_for(torch, waits):
    side = torch.cuda.Stream()

    def kernel(x):
        y = torch.empty_like(x)
        if waits != "after":
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.tanh(x, out=y)
        if waits != "before":
            torch.cuda.current_stream().wait_stream(side)
        return y

    report = checks.verify(kernel, torch.tanh, torch.randn(64, 64, device="cuda"), cases=["streams"], order=0)
    assert report.ok == (waits == "both"), report


def test_the_memory_that_a_reference_has_freed_is_no_answer(torch):
    x = torch.rand(2048, 1024, device="cuda")
    report = checks.verify(torch.empty_like, torch.tanh, x, shapes=x.shape, cases=["random"], order=0)
    assert not report.ok


def test_a_sweep_takes_a_pytorch_reference(torch):
    swept = checks.sweep(torch.tanh, torch.tanh, dtype="bfloat16", framework="torch", device="gpu")
    assert swept.ok and swept.count == 2**16


def test_an_isolated_triton_kernel_may_lose_its_device(torch):
    from examples.triton_kernels import _relu

    def kernel(x):
        y = torch.empty_like(x)
        blocks = 2**20 if len(x) == 1 else x.numel() // 1024 + 1
        _relu[(blocks,)](x, y, 2**30 if len(x) == 1 else x.numel(), True, 1024)
        return y

    x = torch.randn(8, 64, device="cuda")
    report = checks.verify(kernel, torch.relu, x, cases=["single.all", "ragged.33"], order=0, isolate=True)
    assert [(one.case, one.verdict) for one in report.failures] == [("single.all", "error")], report
    assert any(one.case == "ragged.33" and one.verdict == "pass" for one in report.results)
    assert x.relu().sum().item() > 0


def test_a_solution_that_dies_at_another_shape_is_ok(torch, tmp_path, capsys):
    (tmp_path / "problem.py").write_text(
        "import torch\nModel = torch.nn.Tanh\nget_init_inputs = list\nget_inputs = lambda: [torch.rand(4096, 1024)]\n"
    )
    (tmp_path / "solution.py").write_text(
        "import torch\n"
        "class ModelNew(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x.detach()[torch.arange(4096, device=x.device)].tanh()\n"
    )
    status = run.main(["--problem", str(tmp_path / "problem.py"), "--subject", str(tmp_path / "solution.py")])
    printed = capsys.readouterr().out
    assert status == 0 and "written for one shape" in printed and "no backward pass" in printed, printed
