"""One run of a model, with each op and each hand-written derivative judged by itself."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
from checks.report import json_file
from tests.helpers import normal


def test_a_sound_model(transformer):
    report = checks.audit(transformer(), transformer.tokens, kwargs={"labels": transformer.tokens})
    assert report.ok and not report.notes and "Not checked" not in str(report)
    seen = {(result.module, result.op, result.quantity) for result in report.results}
    assert {("blocks.2.act", "aten.gelu", "value"), ("blocks.0.norm", "aten.native_layer_norm_backward", "grad")} < seen


@pytest.mark.filterwarnings("ignore:(?s).*verriding a previously registered kernel")
def test_a_wrong_library_op_is_named_and_saved_small(torch, mlp, tmp_path):
    model = mlp()
    model[1].forward = lambda x: torch.erfc(x)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("erfc", lambda x: 1 - torch.erf(x) * (1 if x.dtype == torch.float64 else 1.001), "CPU")
        report = checks.audit(model, mlp.x)
    (finding,) = report.failures
    assert (finding.op, finding.module) == ("aten.erfc", "1")
    with np.load(finding.save(tmp_path / "case"), allow_pickle=False) as case:
        about = json.loads(case["about"].item())
        assert case["input0"].shape == (1, 1) and about["call"] == "torch.ops.aten.erfc.default(input0)"
    assert about["version"] == 1
    report.save(tmp_path / "audit.json")
    assert json_file.load(tmp_path / "audit.json").failures[0].module == "1"


def test_a_sum_that_the_library_keeps_in_bfloat16(torch):
    layer = torch.nn.Embedding(2, 256).bfloat16()
    assert checks.audit(layer, torch.zeros(3, dtype=torch.long)).ok
    (finding,) = checks.audit(layer, torch.zeros(4096, dtype=torch.long)).failures
    assert finding.op == "aten.embedding_dense_backward"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("factor", [1, 1.02, 0])
def test_a_custom_backward_is_held_to_its_forward(torch, mlp, steeper, dtype, factor, tmp_path):
    model, x = mlp().to(getattr(torch, dtype)), mlp.x.to(getattr(torch, dtype))
    model[2].register_forward_hook(lambda module, args, y: steeper(y, factor))
    results = [one for one in checks.audit(model, x).results if one.op == "Steeper"]
    assert [(one.module, one.verdict) for one in results] == [("2", "pass" if factor == 1 else "fail")]
    if factor != 1:
        assert np.load(results[0].save(tmp_path / "case.npz"))["input0"].shape == x.shape


def test_a_rule_that_is_wrong_only_in_the_models_dtype(torch, mlp):
    class Half(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)
        backward = staticmethod(lambda context, g: g * (2.06 if g.dtype == torch.bfloat16 else 2))

    assert checks.audit(Half.apply, mlp.x).ok
    assert "own dtype" in checks.audit(Half.apply, mlp.x.bfloat16()).failures[0].message


def test_a_rule_at_its_kinks_is_no_fault(torch, mlp):
    class Relu(torch.autograd.Function):
        forward = staticmethod(lambda context, x: (context.save_for_backward(x), x.relu())[1])
        backward = staticmethod(lambda context, g: g * (context.saved_tensors[0] > 0))

    assert checks.audit(Relu.apply, mlp.x.round()).ok


def test_a_rule_with_a_default_and_a_context_that_is_set_up_apart(torch, mlp):
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda x, factor=2: factor * x)
        setup_context = staticmethod(lambda context, inputs, output: None)
        backward = staticmethod(lambda context, g: (2 * g, None))

    scale = Scale.apply
    report = checks.audit(lambda x: scale(x), mlp.x)
    assert report.ok and "Scale" in [result.op for result in report.results if result.verdict == "pass"]
    assert [finding.op for finding in checks.audit(lambda x: scale(x, 2.02), mlp.x).failures] == ["Scale"]
    assert checks.audit(lambda x: x * torch.no_grad()(scale)(x, 2.02), mlp.x).ok


@pytest.mark.parametrize("is_reentrant", [True, False])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.02, "fail")])
def test_a_rule_inside_a_checkpoint_is_judged_once(torch, mlp, steeper, is_reentrant, factor, verdict):
    from torch.utils.checkpoint import checkpoint

    model = mlp()
    model[1].forward = lambda x: steeper(x, factor)
    report = checks.audit(lambda x: checkpoint(model, x, use_reentrant=is_reentrant), mlp.x.requires_grad_())
    assert [(one.module, one.verdict) for one in report.results if one.op == "Steeper"] == [("1", verdict)]


@pytest.mark.parametrize(("slope", "verdict"), [(2, "pass"), (2.02, "fail")])
def test_a_rule_under_vmap(torch, mlp, slope, verdict):
    class Double(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda context, inputs, output: None)
        backward = staticmethod(lambda context, g: slope * g)

    for mapped in (torch.vmap(Double.apply), torch.vmap(torch.vmap(Double.apply))):
        assert [one.verdict for one in checks.audit(mapped, mlp.x).results if one.op == "Double"] == [verdict]


def test_the_backward_of_a_custom_op(torch, mlp):
    @torch.library.custom_op("refops_test::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    triple.register_autograd(lambda context, g: 3.1 * g)
    (finding,) = checks.audit(triple, mlp.x).failures
    assert finding.op == "refops_test.triple.default" and finding.quantity == "grad"
    assert f"Its backward is at {__file__}:" in str(finding)
    with pytest.raises(AssertionError, match=r"(?s)Located in refops_test.triple.*backward at .*test_audit.py"):
        checks.assert_gradients(lambda x: triple(x).sin(), mlp.x[0])


@pytest.mark.parametrize(("slope", "wrong"), [(2, []), (2.02, ["input1"])])
def test_a_custom_op_with_lists_and_keywords(torch, mlp, slope, wrong):
    @torch.library.custom_op("refops_test::scaled", mutates_args=())
    def scaled(xs: list[torch.Tensor], *, factor: float = 1) -> list[torch.Tensor]:
        return [factor * x for x in xs]

    scaled.register_autograd(lambda context, gs: [2 * gs[0], slope * gs[1]])
    report = checks.audit(lambda x, y: scaled([x, y], factor=2), mlp.x, mlp.x[0].clone())
    assert [finding.argument for finding in report.failures] == wrong
    assert "Not checked" not in str(report)


def test_values_near_overflow_and_a_swallowed_infinity(torch):
    class Loud(torch.nn.Module):
        def forward(self, x):
            return (x * 400).square().clamp(max=100)

    half = torch.float16
    report = checks.audit(torch.nn.Sequential(Loud()), torch.tensor([0.5, 1], dtype=half))
    notes = {note.kind: note for note in report.notes}
    assert report.ok and "40000" in notes["near_overflow"].message and notes["swallowed"].module == "0"
    assert notes["swallowed"].op == "aten.clamp" and "aten.pow" in notes["swallowed"].message
    masked = lambda x: (x + (x < 0) * torch.finfo(half).min).masked_fill(x > 1, -torch.inf).softmax(0)
    assert not checks.audit(masked, torch.tensor([-1, 0.5, 2], dtype=half)).notes


def test_a_nan_that_arrives_and_an_exception_are_not_ok(torch):
    assert checks.audit(torch.log, -torch.ones(2)).failures[0].op == "aten.log"
    assert checks.audit(lambda x: x.sin() @ torch.ones(7), torch.ones(2)).failures[0].verdict == "error"
    assert not checks.audit(lambda x: x, torch.ones(2)).ok


def test_jax():
    def model(factor):
        sine = jax.custom_vjp(jnp.sin)
        sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (factor * g * jnp.cos(x),))
        return lambda x: sine(jax.nn.relu(x)).sum()

    assert checks.audit(model(1), normal(8)).ok
    (finding,) = checks.audit(model(1.02), normal(8)).failures
    assert "1.02 times" in finding.cause
    assert not checks.audit(jax.jit(jax.grad(model(1.02))), normal(8)).ok
    assert checks.audit(jax.jit(jax.grad(model(1))), normal(8)).ok


def test_a_softmax_over_a_vocabulary_is_sound(torch):
    logits = torch.randn(2, 50257, generator=torch.Generator().manual_seed(0)).index_fill(1, torch.tensor(0), 18)
    assert checks.audit(lambda x: x.log_softmax(-1), logits).ok


def test_a_table_that_an_op_fills_only_in_part(torch):
    torch.manual_seed(0)
    x, targets = torch.randn(50, 3, 20), torch.randint(1, 20, (3, 30))
    for rubbish in (float("nan"), 1.0):
        left_behind = torch.full((3, 50, 61), rubbish)  # the op's table takes its place in memory
        del left_behind
        loss = lambda x: torch.nn.functional.ctc_loss(x.log_softmax(-1), targets, [50, 40, 30], [30, 20, 10])
        assert checks.audit(loss, x).ok


@pytest.mark.parametrize(("name", "op"), [("svdvals", "svd"), ("eigvalsh", "eigh")])
def test_vectors_may_have_either_sign(torch, name, op):
    torch.manual_seed(0)
    x = torch.randn(200, 6, 6)
    for library, array in ((torch, x), (jnp, jnp.asarray(x.numpy()))):
        report = checks.audit(getattr(library.linalg, name), array + array.mT)
        assert report.ok and "Its vectors may have either sign" in str(report)
        (values,) = [one for one in report.results if one.op.endswith(op) and one.verdict == "pass"]
        assert values.elements == 200 * 6


def test_eigenvalues_may_come_in_any_order(torch):
    x = torch.randn(200, 6, 6, generator=torch.Generator().manual_seed(0))
    for library, array in ((torch, x), (jnp, jnp.asarray(x.numpy()))):
        report = checks.audit(lambda x, library=library: library.linalg.eigvals(x + x.mT), array)
        assert report.ok and "in no fixed order" in str(report)
