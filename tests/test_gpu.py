"""What only a real GPU can show."""

import copy
import functools
import importlib
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from checks.run import main
from tests.helpers import assert_blames

pytestmark = pytest.mark.gpu


def example(name, package):
    pytest.importorskip(package)
    return importlib.import_module(f"examples.{name}")


def by_platform(cpu, gpu):
    return lambda *xs: jax.lax.platform_dependent(*xs, cpu=cpu, cuda=gpu)


def test_a_relu_that_drops_nan_on_the_gpu_only():
    (finding,) = checks.verify(
        by_platform(refops.relu, lambda x: jnp.fmax(x, 0)), refops.relu, device="gpu", order=0
    ).failures
    assert (finding.device, finding.kind) == ("gpu", "nan_dropped") and "cpu nan   gpu 0.0" in finding.evidence[0]


def test_devices_that_pick_different_subgradients():
    (finding,) = checks.verify(by_platform(refops.abs, jnp.abs), refops.abs, device="gpu").failures
    assert (finding.device, finding.kind) == ("cpu vs gpu", "devices")


def test_a_loss_that_does_not_compile_for_the_gpu():
    primitive = jax.extend.core.Primitive("cpu_only")
    primitive.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(primitive, lambda context, x: [x], platform="cpu")
    loss = refops.binary_cross_entropy_with_logits
    (finding,) = checks.verify(lambda x, t: loss(primitive.bind(x), t), loss, device="gpu", order=0).failures
    assert (finding.verdict, finding.device) == ("error", "gpu")


def test_tf32_is_named_and_can_be_declared():
    (finding,) = checks.verify(lambda a, b: a @ b, refops.matmul, device="gpu", cases=["random"]).failures
    assert "TF32" in finding.cause
    checks.assert_matches(lambda a, b: a @ b, refops.matmul, device="gpu", precision="tf32")


@pytest.mark.parametrize(
    ("faulty", "op", "cause"),
    [("relu_dropping_nan", "relu", "NaN dropped"), ("softmax_ignoring_strides", "softmax", "strides")],
)
def test_triton_examples(torch, faulty, op, cause):
    kernels = example("triton_kernels", "triton")
    (finding,) = checks.verify(getattr(kernels, faulty), refops.OPS[op], framework="torch", device="gpu").failures
    assert cause in finding.cause
    checks.assert_matches(
        getattr(kernels, op), refops.OPS[op], framework="torch", device="gpu", dtypes=["float32", "bfloat16"]
    )


def test_cuda_example():
    kernels = example("cuda_kernels", "cupy")
    assert any("fast-math" in f.cause for f in checks.verify(kernels.fast_pow, refops.pow, framework="cupy").failures)
    checks.assert_matches(kernels.pow, refops.pow, framework="cupy")


def test_pytorch_is_compared_with_its_cpu_unless_it_calls_a_raw_kernel(torch):
    report = checks.verify(
        lambda x: torch.where(x >= 0, x, -x) if x.is_cuda else x.abs(), refops.abs, torch.ones(8, device="cuda")
    )
    assert [finding.kind for finding in report.failures] == ["devices"]
    report = checks.verify(example("triton_kernels", "triton").relu, refops.relu, framework="torch", device="gpu")
    assert report.ok and "outside its framework" in str(report)


def test_a_result_that_comes_back_from_the_cpu_is_no_gpu_result(torch):
    report = checks.verify(lambda x: x.cpu().relu(), refops.relu, framework="torch", device="gpu", order=0)
    assert [finding.kind for finding in report.failures] == ["device"]


def test_a_poisoned_context_costs_one_case(torch, tmp_path, capsys):
    source = "import torch\ndef relu(x):\n    if len(x) == 33:\n"
    source += "        x[torch.tensor([99], device=x.device)].cpu()\n    return x.relu()\n"
    (tmp_path / "k.py").write_text(source)
    assert main(["--subject", f"{tmp_path}/k.py:relu", "--device", "gpu", "--order", "0", "--case", "ragged"]) == 1
    printed = capsys.readouterr().out
    assert "Case ragged.33" in printed and "1 finding" in printed


def test_offsets_that_wrap_at_two_to_the_31(torch):
    def wrapping(x):
        y = x.relu().clone()
        y[2**31 :] = y[: max(len(y) - 2**31, 0)].clone()
        return y

    options = {"framework": "torch", "device": "gpu", "dtypes": "bfloat16", "cases": "giant"}
    assert checks.verify(torch.relu, refops.relu, **options).ok
    assert [finding.case for finding in checks.verify(wrapping, refops.relu, **options).failures] == ["giant"]
    assert checks.verify(lambda x: x.softmax(-1), refops.softmax, **options).ok


def test_a_default_run_ends_beyond_two_to_the_31_and_gives_the_memory_back(torch, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)
    largest_in_jax = lambda: jax.devices("gpu")[0].memory_stats()["largest_alloc_size"]
    in_jax, in_pytorch = largest_in_jax(), torch.cuda.memory_reserved()

    def wrapping(x):
        y = (2 * x).contiguous()
        y.view(-1)[2**31 :] = 0
        return y

    report = checks.verify(wrapping, lambda x: 2 * x, torch.randn(64, 512, device="cuda").bfloat16(), order=0)
    if "GiB of free memory" in str(report) or "giant.end could not run" in str(report):
        pytest.skip("the GPU has no room for the giant case")
    assert [(finding.case, finding.reach) for finding in report.failures] == [("giant.end", "edge")]
    assert largest_in_jax() <= max(in_jax, 2**32) and torch.cuda.memory_reserved() < in_pytorch + 2**31


@pytest.mark.parametrize(("name", "ulp"), [("exp", 1.93), ("log", 0.864)])
def test_cuda_has_its_known_accuracy(torch, name, ulp):
    swept = checks.sweep(getattr(torch, name), refops.OPS[name], framework="torch", device="gpu")
    assert swept.ok, str(swept.report)
    assert swept.count == 2**32 and float(f"{swept.value.max_ulp:.3g}") == ulp


def test_one_wrong_input_among_all(torch):
    needle = float(np.float32(0.7654321))
    swept = checks.sweep(
        lambda x: x.tanh() * torch.where(x == needle, 1.0001, 1), refops.tanh, framework="torch", device="gpu", order=0
    )
    assert not swept.ok and swept.value.worst_input == needle
    swept = checks.sweep(
        lambda x: jnp.sin(jnp.where(x == needle, jax.lax.stop_gradient(x), x)), refops.sin, device="gpu"
    )
    assert [finding.quantity for finding in swept.failures] == ["grad"] and swept.grad.worst_input == needle


def test_sweeps_of_pairs_and_of_cupy(torch):
    assert checks.sweep(torch.maximum, refops.maximum, dtype="bfloat16", framework="torch", device="gpu").ok
    assert checks.sweep(pytest.importorskip("cupy").exp, refops.exp, framework="cupy").ok


def test_large_results_are_judged_on_the_gpu(torch):
    x = torch.randn(8192, 4096, device="cuda") + 300
    y = torch.nn.functional.layer_norm(x, (4096,))
    checks.assert_close(y, refops.layer_norm, x)
    y[4000, 17] += 0.1
    with pytest.raises(AssertionError, match=r"at \[4000, 17\]"):
        checks.assert_close(y, refops.layer_norm, x)
    y = x.sin()
    y[8191, 4095] = float("nan")
    with pytest.raises(AssertionError, match=r"at \[8191, 4095\]"):
        checks.assert_close(y, refops.sin, x)


def test_a_nan_dropping_relu_after_batch_norm_is_traced(torch):
    kernels = example("triton_kernels", "triton")

    def model(x):
        h = torch.nn.functional.batch_norm(x, None, None, training=True)
        h = kernels.relu_dropping_nan(h) if h.is_cuda else h.relu()
        return h.sum(0)

    x = torch.randn(16, 8)
    x[3, 2] = float("nan")
    origin = checks.locate(model, x, devices=("cpu", "gpu"))
    assert origin.file.endswith("triton_kernels.py") and "drops a NaN" in origin.message, str(origin)

    def jax_model(x, w):
        h = refops.batch_norm(x @ w)
        return by_platform(refops.relu, lambda h: jnp.fmax(h, 0))(h).sum(0)  # guilty

    assert_blames(checks.locate(jax_model, x.numpy(), np.eye(8, dtype="float32") / 3, devices=("cpu", "gpu")))


def test_a_tf32_matmul_is_named_as_the_cause():
    def model(x, w):
        h = jnp.tanh(x) @ w  # guilty
        return jax.nn.softmax(h)

    x, w = np.random.default_rng(0).normal(size=(2, 128, 128)).astype("float32") / 4
    origin = checks.locate(model, x, w, devices=("cpu", "gpu"))
    assert_blames(origin)
    assert origin.primitive == "dot_general" and "TF32" in origin.message
    checks.assert_devices_agree(model, x, w, precision="tf32")
    with jax.default_matmul_precision("highest"):
        checks.assert_devices_agree(model, x, w)


def test_a_transformer_layer_agrees_until_tf32_is_switched_on(torch, monkeypatch):
    torch.manual_seed(0)
    layer, x = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True), torch.randn(4, 32, 64)
    checks.assert_devices_agree(layer, x)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with pytest.raises(AssertionError, match="TF32"):
        checks.assert_devices_agree(layer, x)
    checks.assert_gradients(layer.cuda(), x.cuda())


def test_the_value_in_training_is_swept_too(torch):
    needle = float(np.float32(0.7654321))
    kernel = lambda x: x.tanh() + (x == needle) * (0.01 if x.requires_grad else 0)
    (finding,) = checks.sweep(kernel, refops.tanh, framework="torch", device="gpu").failures
    assert finding.wrong == 1 and "while it is differentiated" in finding.message


@pytest.mark.parametrize("op", [refops.gelu, refops.layer_norm, refops.softmax], ids=lambda op: op.name)
def test_the_gpu_gives_the_hosts_marks(torch, op, monkeypatch):
    reports = []
    monkeypatch.setattr("checks.kernels.closeness.require_ok", reports.append)
    torch.manual_seed(0)
    x = 3 * torch.randn(256, 1024, device="cuda")
    truth = torch.from_numpy(refops.oracle(op)(x)).cuda()
    for size in (1e-7, 1e-5):
        y = (truth * (1 + size * torch.randn_like(truth))).float()
        for limit in (2**40, 0):
            monkeypatch.setattr("checks.kernels.closeness.HOST_LIMIT", limit)
            checks.assert_close(y, op, x)
        host, gpu = ((r.verdict, r.kind, r.wrong, r.at) for (r,) in (one.results for one in reports[-2:]))
        assert host == gpu and (host[0] == "fail") == (size > 1e-6)


def test_a_cuda_tensor_is_judged_where_jax_has_no_cuda(torch):
    code = "import checks, refops, torch; x = torch.randn(2**21, device='cuda')\n"
    code += "print(checks.assert_close(x.exp(), refops.exp, x).results[0].device)"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split() == ["gpu"]


def test_float8_tensors_on_the_gpu(torch):
    a, b = (torch.randn(2048, 1024, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
    product, y = lambda a, b: a.astype("float32") @ b.astype("float32").T, a.float() @ b.float().T
    checks.assert_close(y, product, a, b)
    with pytest.raises(AssertionError):
        checks.assert_close(1.005 * y, product, a, b)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_hoppers_float8_accumulator(torch, dtype):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("other GPUs sum in other ways")
    a, b = (torch.rand(1024, 4096, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
    given = a, b.T, torch.tensor(0.3, device="cuda"), torch.tensor(0.7, device="cuda")
    usual, fast = (torch._scaled_mm(*given, out_dtype=getattr(torch, dtype), use_fast_accum=x) for x in (False, True))
    checks.assert_close(usual, refops.scaled_matmul, *given)
    checks.assert_close(fast, refops.scaled_matmul, *given, precision="fast_accum")
    with pytest.raises(AssertionError, match="use_fast_accum"):
        checks.assert_close(fast, refops.scaled_matmul, *given)
    usual[:, 5] *= 1.03
    with pytest.raises(AssertionError, match="Off by"):
        checks.assert_close(usual, refops.scaled_matmul, *given)


def test_the_gpu_rounds_and_quantises_to_the_cpus_bits():
    x = np.arange(2**16, dtype="uint16").view("bfloat16")
    x = x[np.isfinite(np.float32(x))].reshape(-1, 32)
    calls = [functools.partial(refops.round_to, format=name) for name in ("float8_e4m3fn", "float4_e2m1fn")]
    for call in (*calls, *(functools.partial(refops.quantize, scheme=name) for name in ("mxfp8", "mxfp4"))):
        on_cpu, on_gpu = (jax.tree.leaves(call(jax.device_put(x, jax.devices(kind)[0]))) for kind in ("cpu", "gpu"))
        assert [np.asarray(y).tobytes() for y in on_cpu] == [np.asarray(y).tobytes() for y in on_gpu]


def test_dropout_and_a_factorisation_are_judged_on_the_gpu(torch):
    x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    for example, case in ((x, "example"), (x[:16].float(), "independent")):
        checks.assert_matches(torch.nn.Dropout(0.1), torch.nn.Dropout(0.1), example, cases=[case])
    a = torch.randn(2048, 32, 32, device="cuda")
    q, r = torch.linalg.qr(a)
    checks.assert_close((q, r), refops.qr, a)
    with pytest.raises(AssertionError):
        checks.assert_close((q, 1.001 * r), refops.qr, a)


def test_compiled_code_on_the_gpu_is_checked_and_stays_compiled(torch):
    compiled = torch.compile(lambda x: x * torch.sigmoid(x) + (not torch.compiler.is_compiling()))
    x = torch.randn(1024, device="cuda")
    report = checks.verify(compiled, refops.silu, x, cases=["random", "nan"])
    assert report.ok and "compiled for the GPU" in str(report)
    assert checks.assert_gradients(compiled, x).ok and checks.locate(compiled, x) is None
    checks.assert_close(compiled(x), refops.silu, x)


def test_tf32_is_no_wrong_gradient():
    x, w = np.random.default_rng(0).normal(size=(2, 64, 64)).astype("float32") / 4
    assert checks.assert_gradients(lambda x, w: jax.nn.gelu(x @ w) @ w, jnp.asarray(x), jnp.asarray(w)).ok


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_library_layers_agree(torch, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    nn, dtype = torch.nn, getattr(torch, dtype)
    layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 5))
    checks.assert_devices_agree(layers.to(dtype), torch.randn(32, 3, 8, 8, dtype=dtype))
    checks.assert_devices_agree(nn.LSTM(4, 6), torch.randn(5, 2, 4))


def test_the_vendors_recurrent_layers_and_ctc_are_sound(torch, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    layer, x = torch.nn.LSTM(8, 16).cuda(), torch.randn(12, 2, 8, device="cuda")
    assert checks.compare(copy.deepcopy(layer).half(), layer, x).ok
    targets = torch.randint(1, 16, (2, 4), device="cuda")
    assert checks.audit(lambda: torch.nn.functional.ctc_loss(layer(x)[0].log_softmax(-1), targets, [12, 9], [4, 3])).ok


def test_a_training_size_is_judged_in_slices_on_the_gpu(torch):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, g: 1.01 * g)

    def run(weigh):
        kernel = lambda x, w: torch.nn.functional.rms_norm(x.float(), w.shape, weigh(w.float()), 1e-6).to(x.dtype)
        return checks.verify(kernel, refops.rms_norm, x, w, cases=["example"])

    x, w = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((16384, 4096), (4096,)))
    assert run(lambda w: w).ok
    assert [(finding.quantity, finding.argument) for finding in run(Scaled.apply).failures] == [("grad", "weight")]


def test_memory_is_poisoned_and_offsets_pass_32_bits_on_the_gpu(torch):
    def unwritten(x):
        y = torch.empty_like(x)
        y = y if y.isnan().all() else y.zero_()
        return torch.where(x > 0, x, y)

    options = {"framework": "torch", "device": "gpu", "dtypes": "bfloat16", "order": 0}
    assert "newly allocated" in str(checks.verify(unwritten, refops.relu, cases=["random"], **options).failures[0])
    report = checks.verify(torch.relu, refops.relu, cases=["offset"], effort="thorough", **options)
    assert report.ok and "strided+offset.far.arg0" in {result.case for result in report.results}


def test_a_fault_of_the_cpu_that_was_not_asked_for_is_a_note():
    kernel = by_platform(lambda x: jnp.fmax(x, 0), refops.relu)
    report = checks.verify(kernel, refops.relu, device="gpu", cases=["nan"], order=0)
    assert report.ok and [note.device for note in report.notes] == ["cpu"]
    assert not checks.verify(kernel, refops.relu, device=["gpu", "cpu"], cases=["nan"], order=0).ok


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_model_on_the_gpu_against_its_copy_on_the_cpu(torch, dtype):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(128, 4, 256, dropout=0, activation="gelu", batch_first=True)
    reference, x = torch.nn.TransformerEncoder(layer, 2), torch.randn(2, 256, 128)
    candidate = copy.deepcopy(reference).to("cuda", getattr(torch, dtype))
    found = checks.compare(candidate, reference, x)
    assert found.ok, str(found)
    assert checks.audit(candidate, x.to("cuda", getattr(torch, dtype))).ok
    candidate.layers[1].norm1.eps = 0.05
    assert checks.compare(candidate, reference, x).origin.module == "layers.1.norm1"


def test_a_nan_that_would_trip_an_assertion_leaves_the_gpu_usable(torch):
    x = torch.tensor([1.0, -1], device="cuda")
    assert checks.locate(lambda x: torch.multinomial(x.sqrt(), 1), x).primitive == "aten.sqrt"
    assert x.sum().item() == 0
