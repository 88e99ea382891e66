"""PyTorch references, problem files and isolation on a GPU."""

import copy

import pytest

import checks
import refops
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


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("tf32", [False, True])
def test_a_recurrent_layer_is_its_own_reference(torch, kind, tf32):
    layer, x = getattr(torch.nn, kind)(64, 64, 2).cuda(), torch.randn(12, 8, 64, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
        checks.assert_matches(copy.deepcopy(layer), layer, x, cases=["example"])
        assert not is_close(layer(x)[0] * (1.02 if tf32 else 1.001), lambda x: layer(x)[0], x)
    due = copy.deepcopy(layer).double()(x.double())[0].detach().cpu().numpy()
    assert abs(refops.oracle(layer)(x)[0] - due).max() < 1e-13


def test_attention_that_is_causal_from_the_lower_right(torch):
    from torch.nn.attention.bias import causal_lower_right

    q, k, v = (torch.randn(2, 4, length, 64, device="cuda").bfloat16() for length in (48, 112, 112))
    attend = lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(q, k, v, causal_lower_right(48, 112))
    report = checks.audit(attend, q, k, v)
    assert report.ok and any("flash" in one.op for one in report.results), report


@pytest.mark.parametrize("gain", [1, 1.02])
def test_compiled_flex_attention_against_its_plain_self(torch, gain):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 256, 256)
    q, k, v = (torch.randn(2, 2, 256, 64, device="cuda").bfloat16() for _ in range(3))
    compiled = torch.compile(flex_attention)
    kernel = lambda q, k, v: (compiled(q, k, v, block_mask=mask).float() * gain).bfloat16()
    report = checks.verify(kernel, lambda q, k, v: flex_attention(q, k, v, block_mask=mask), q, k, v, cases=["example"])
    assert report.ok == (gain == 1) and report.coverage.gradients == ("q", "k", "v"), report


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
def test_fused_attention_against_a_plain_formula(torch, backend):
    def kernel(q, k, v):
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    plain = lambda q, k, v: ((q.float() @ k.float().mT / 8).softmax(-1) @ v.float()).to(q.dtype)
    arrays = [torch.randn(2, 4, 128, 64, device="cuda").bfloat16() for _ in range(3)]
    checks.assert_matches(kernel, plain, *arrays, cases=["example", "random", "large.30", "small"])


@pytest.mark.parametrize(
    "recipes",
    [
        "TensorWise TensorWise",
        "RowWise RowWise",
        "BlockWise1x128 BlockWise1x128",
        "BlockWise1x128 BlockWise128x128",
        "BlockWise128x128 BlockWise1x128",
    ],
)
def test_a_scaled_product_is_its_own_reference(torch, recipes):
    functional, (m, k, n) = torch.nn.functional, (256, 512, 384)
    a, b = (torch.randn(rows, k, device="cuda").to(torch.float8_e4m3fn) for rows in (m, n))
    scales = lambda *shape: 0.5 + torch.rand(shape, device="cuda")
    layouts = {
        "TensorWise": (scales(), scales()),
        "RowWise": (scales(m, 1), scales(1, n)),
        "BlockWise1x128": (scales(k // 128, m).T, scales(k // 128, n).T),
        "BlockWise128x128": (scales(m // 128, k // 128).T, scales(n // 128, k // 128).T),
    }
    (s, left), (t, right) = (
        (layouts[name][i], getattr(functional.ScalingType, name)) for i, name in enumerate(recipes.split())
    )
    product = lambda a, b: functional.scaled_mm(a, b.T, s, left, t, right, output_dtype=torch.bfloat16)
    checks.assert_close(product(a, b), product, a, b)
    assert not is_close((product(a, b).float() * 1.02).bfloat16(), product, a, b)


def test_grouped_products_are_their_own_references(torch):
    a, b = torch.randn(96, 64, device="cuda").bfloat16(), torch.randn(3, 32, 64, device="cuda").bfloat16()
    ends = torch.tensor([16, 64, 96], device="cuda", dtype=torch.int32)
    grouped = lambda a, b: torch.nn.functional.grouped_mm(a, b.mT, offs=ends)
    checks.assert_matches(grouped, grouped, a, b, cases=["example"])
    s, t, rows = (
        0.5 + torch.rand(96, device="cuda"),
        0.5 + torch.rand(3, 32, device="cuda"),
        torch.nn.functional.ScalingType.RowWise,
    )
    scaled = lambda a, b: torch.nn.functional.scaled_grouped_mm(a, b.mT, s, rows, t, rows, offs=ends)
    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    checks.assert_close(scaled(a, b), scaled, a, b)
    assert not is_close((scaled(a, b).float() * 1.02).bfloat16(), scaled, a, b)


def test_counts_and_scalars_that_are_kept_on_the_cpu_reach_the_kernel_there(torch):
    places = set()

    def kernel(x, scale, counts):
        places.add((x.device.type, scale.device.type, counts.device.type))
        return x * scale * counts.to(x.device)

    examples = torch.randn(8, 16, device="cuda"), torch.tensor(0.5), torch.arange(16) % 5 + 2
    report = checks.verify(kernel, lambda x, scale, counts: x * scale * counts.to(x.device), *examples, effort="quick")
    assert report.ok, report
    assert places - {("cpu", "cpu", "cpu")} == {("cuda", "cpu", "cpu")}


@pytest.mark.parametrize("wraps", [False, True])
def test_a_giant_case_is_run_though_its_rows_cannot_be_judged_apart(torch, wraps):
    def kernel(x):
        y = torch.empty_like(x)
        rows = 2**31 // x.shape[1] if wraps else None
        y[:rows] = x.roll(1, 0)[:rows]
        return y

    x = torch.randn(8, 64, device="cuda", dtype=torch.bfloat16)
    report = checks.verify(kernel, lambda x: x.roll(1, 0), x, cases=["random", "giant.end"], order=0)
    if "of free memory" in str(report):
        pytest.skip("This needs the GPU to itself.")
    assert [one.kind for one in report.failures] == ["nan"] * wraps, report
