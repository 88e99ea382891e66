"""Rounding or a bug, and in which layer: two PyTorch models."""

import copy

import pytest

import checks
from tests.helpers import assert_blames

# Each fault, and the module and phase that are due.
FAULTS = {
    "tanh gelu": ("blocks.1.act", "forward"),
    "silu": ("blocks.1.act", "forward"),
    "eps": ("blocks.1.norm", "forward"),
    "scale": ("blocks.1.attention", "forward"),
    "mask": ("blocks.1.attention", "forward"),
    "transposed": ("blocks.1.attention.out", "forward"),
    "backward": ("blocks.1.up", "backward"),
}


def compared(candidate, transformer, **options):
    return checks.compare(
        candidate, transformer(), transformer.tokens, kwargs={"labels": transformer.tokens}, **options
    )


def named(found):
    return found.origin and (found.origin.module, found.origin.phase)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_another_dtype_is_rounding_only(transformer, dtype):
    found = compared(transformer(dtype), transformer)
    assert found.ok and found.origin is None and not found.unaligned, str(found)
    assert {"", "words", "blocks.2", "blocks.0.attention.mix"} < {layer.path for layer in found.layers}
    assert all(layer.error < 10 * layer.explained for layer in found.layers)


@pytest.mark.parametrize(
    ("dtype", "fault"), [(d, f) for d in ("float32", "bfloat16") for f in FAULTS if (d, f) != ("bfloat16", "tanh gelu")]
)
def test_a_fault_is_named_by_its_module_and_no_other(torch, transformer, steeper, dtype, fault):
    model = transformer(dtype)
    block = model.blocks[1]
    plant = {
        "tanh gelu": lambda: setattr(block.act, "approximate", "tanh"),
        "silu": lambda: setattr(block, "act", torch.nn.SiLU()),
        "eps": lambda: setattr(block.norm, "eps", 2e-5 if dtype == "float32" else 0.04),
        "scale": lambda: setattr(block.attention, "scale", 0.27),
        "mask": lambda: setattr(block.attention, "ahead", 1),
        "transposed": lambda: block.attention.out.weight.data.copy_(block.attention.out.weight.data.T.clone()),
        "backward": lambda: block.up.register_forward_hook(lambda module, args, y: steeper(y, 1.02)),
    }
    plant[fault]()
    found = compared(model, transformer)
    assert not found.ok and named(found) == FAULTS[fault], str(found)
    assert [layer.path for layer in found.layers if layer.verdict == "fail"] == [FAULTS[fault][0]]
    assert {"eps": "its eps is", "transposed": "is the transpose"}.get(fault, "") in found.origin.message
    if fault == "backward":
        assert_blames(found.origin)


def test_a_fault_that_the_result_hides_is_found(torch, mlp):
    faulty, sound = mlp(torch.nn.SiLU), mlp()
    faulty[2].weight.data.zero_(), sound[2].weight.data.zero_()
    assert torch.equal(faulty(mlp.x), sound(mlp.x))
    assert named(checks.compare(faulty, sound, mlp.x)) == ("1", "forward")


def test_two_functions_and_the_line_at_which_they_part(torch, mlp):
    def faulty(x):
        doubled = 2 * x
        gate = torch.sigmoid(1.01 * doubled)  # guilty
        return doubled * gate

    silu = lambda x: torch.nn.functional.silu(2 * x)
    assert checks.compare(lambda x: 2 * x * torch.sigmoid(2 * x), silu, mlp.x).ok
    assert_blames(checks.compare(faulty, silu, mlp.x).origin, phase="forward")


def test_code_between_layers_belongs_to_their_caller(transformer):
    model = transformer()
    block = model.blocks[2]
    block.forward = lambda x: (lambda x: x + block.down(block.act(block.up(x))))(
        x + 1.01 * block.attention(block.norm(x))
    )
    assert named(compared(model, transformer)) == ("blocks.2", "forward")


def test_a_gradient_that_only_one_side_has(torch, mlp):
    cut = mlp()
    cut[1].forward = lambda x: torch.nn.functional.gelu(x).detach()
    assert named(checks.compare(cut, mlp(), mlp.x)) == named(checks.compare(mlp(), cut, mlp.x)) == ("1", "backward")
    assert checks.compare(cut, mlp(), mlp.x, order=0).ok


def test_a_frozen_reference_still_gives_gradients(mlp, steeper):
    faulty, frozen = mlp(), mlp().requires_grad_(False)
    faulty[1].register_forward_hook(lambda module, args, y: steeper(y, 1.02))
    assert named(checks.compare(faulty, frozen, mlp.x)) == ("1", "backward")
    assert not any(x.requires_grad for x in frozen.parameters())


def test_second_derivatives(torch, mlp):
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda context, x: (context.save_for_backward(x), x.tanh())[1])
        backward = staticmethod(lambda context, g: g * (1 - context.saved_tensors[0].detach().tanh() ** 2))

    faulty, sound = mlp(torch.nn.Tanh), mlp(torch.nn.Tanh)
    faulty[1].forward = Once.apply
    assert checks.compare(faulty, sound, mlp.x).ok
    assert named(checks.compare(faulty, sound, mlp.x, order=2)) == ("1", "backward")
    assert checks.compare(copy.deepcopy(sound).bfloat16(), sound, mlp.x, order=2).ok


def test_the_path_for_inference_is_compared_too(torch, mlp):
    faulty, functional = mlp(), torch.nn.functional
    faulty[1].forward = lambda x: functional.gelu(x) if torch.is_grad_enabled() else functional.silu(x)
    assert "gradients switched off" in checks.compare(faulty, mlp(), mlp.x).origin.message


def test_precision_that_dtypes_do_not_show(torch, mlp):
    model, rounded = mlp(), mlp()
    rounded[0].register_forward_pre_hook(lambda module, args: args[0].bfloat16().float())
    assert named(checks.compare(rounded, model, mlp.x)) == ("0", "forward")
    assert checks.compare(rounded, model, mlp.x, precision="bfloat16").ok
    assert checks.compare(torch.autocast("cpu", torch.bfloat16)(lambda x: model(x)), model, mlp.x).ok


def test_one_wrong_element_among_millions(torch):
    x = torch.randn(2048, 1024, generator=torch.Generator().manual_seed(0))
    fault = torch.zeros_like(x).index_put((torch.tensor(1237), torch.tensor(5)), torch.tensor(0.25))
    found = checks.compare(lambda x: (x.tanh() + fault).bfloat16(), torch.tanh, x, order=0)
    assert "[1237, 5]" in found.origin.message


def test_masks_of_two_dtypes_are_the_same_mask(torch, mlp):
    def masked(dtype, least):
        return lambda x: x.to(dtype).masked_fill(x < least, torch.finfo(dtype).min)

    assert checks.compare(masked(torch.float16, 0), masked(torch.float32, 0), mlp.x).ok
    assert not checks.compare(masked(torch.float16, 0.1), masked(torch.float32, 0), mlp.x).ok


def test_what_did_not_run_is_not_ok(torch, mlp):
    model = mlp()
    assert not checks.compare(lambda x: None, model, mlp.x).ok
    dropping = lambda x: torch.nn.functional.dropout(x)
    found = checks.compare(lambda x: (torch.rand(1), dropping(x))[1], dropping, mlp.x)
    assert not found.ok and found.origin is None and "eval()" in str(found)
    found = checks.compare(
        lambda x: torch.special.zeta(x.abs() + 2, 1), lambda x: torch.special.zeta(x.abs() + 2, 1), mlp.x
    )
    assert not found.ok and "Gradients were not compared" in str(found)
    assert "float32[16], where float32[24]" in str(checks.compare(lambda x: x.sum(0), lambda x: x.sum(1), mlp.x))


def test_library_layers_with_paths_of_their_own(torch, mlp):
    nn = torch.nn
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    padding = {"src_key_padding_mask": torch.arange(12) > torch.tensor([[11], [5]])}
    assert checks.compare(copy.deepcopy(encoder).bfloat16(), encoder, mlp.x.view(2, 12, 16), kwargs=padding).ok
    others = nn.LSTM(16, 8), nn.utils.parametrizations.weight_norm(nn.Linear(16, 4)), mlp(lambda: nn.ReLU(inplace=True))
    assert all(checks.compare(copy.deepcopy(layer).double(), layer, mlp.x).ok for layer in others)
    assert checks.compare(
        nn.Embedding(5, 4, sparse=True, _weight=torch.eye(5, 4)),
        nn.Embedding(5, 4, _weight=torch.eye(5, 4)),
        torch.arange(3),
    ).ok


def test_nothing_of_the_users_changes(torch, mlp):
    nn, x = torch.nn, mlp.x.clone()
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout())

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        model[1].weight.data -= model[1].weight.grad
        return loss.item()

    before, random_state, call = copy.deepcopy(model.state_dict()), torch.get_rng_state(), nn.Module.__call__
    assert checks.compare(step, step, x).ok and checks.audit(step, x).ok and checks.locate(step, x) is None
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert torch.equal(x, mlp.x) and torch.equal(torch.get_rng_state(), random_state)
    assert model[1].weight.grad is None and nn.Module.__call__ is call and "data_ptr" not in vars(torch.Tensor)


@pytest.mark.parametrize("call", ["compare", "audit", "locate", "assert_gradients"])
def test_a_module_that_adds_a_hook_at_its_first_call_does_so_once(torch, mlp, call):
    class Doubled(torch.nn.Linear):
        is_hooked = False

        def forward(self, x):
            if not self.is_hooked:
                self.is_hooked, _ = True, self.inner.register_forward_hook(lambda module, args, y: 2 * y)
            return self.inner(super().forward(x))

    model = Doubled(16, 16)
    model.inner = torch.nn.Tanh()
    untouched = copy.deepcopy(model)
    found = getattr(checks, call)(*[model] * (2 if call == "compare" else 1), mlp.x)
    assert (found is None or found.ok) and torch.equal(model(mlp.x), untouched(mlp.x))


def test_a_lazy_module_still_works_afterwards(torch, mlp):
    model = torch.nn.Sequential(torch.nn.LazyLinear(4), torch.nn.LazyBatchNorm1d())
    assert checks.locate(model, mlp.x) is None
    assert model(mlp.x).shape == (24, 4) and model[0].in_features == 16


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"order": 3}, "`order` must be"),
        ({"kwargs": [1]}, "`kwargs` must be a mapping"),
        ({"kwargs": {"mask": 1}}, "The reference Sequential raised TypeError"),
        ({"names": {"stem": "0"}}, "Unknown layer of the candidate 'stem'"),
        ({"names": ["0"]}, "`names` must map"),
        ({"precision": "int4"}, "Unknown precision"),
    ],
)
def test_bad_input(mlp, options, said):
    with pytest.raises(ValueError, match=said):
        checks.compare(mlp(), mlp(), mlp.x, **options)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_layer_in_another_dtype(torch, mlp, kind):
    torch.manual_seed(0)
    layer, x = getattr(torch.nn, kind)(16, 8), mlp.x.reshape(4, 6, 16)
    half = copy.deepcopy(layer).bfloat16()
    assert checks.compare(half, layer, x).ok
    half.weight_ih_l0.data *= 1.05
    assert not checks.compare(half, layer, x).ok


def test_an_argument_that_can_have_no_gradient_gets_none(torch, mlp, steeper):
    loss, target = torch.nn.functional.soft_margin_loss, mlp.x.flip(0).sign()
    assert checks.compare(lambda x, y: loss(x.double(), y.double()), lambda x, y: loss(x, y), mlp.x, target).ok
    assert not checks.compare(lambda x, y: loss(steeper(x, 1.02), y), lambda x, y: loss(x, y), mlp.x, target).ok
    assert checks.audit(loss, mlp.x, target).ok


def test_a_vast_segment_gets_the_same_verdicts(torch, transformer, monkeypatch):
    monkeypatch.setattr("checks.models.segments._VAST", 0)
    monkeypatch.setattr("checks.truth.draws._AT_ONCE_ON_THE_HOST", 1000)
    model = transformer("bfloat16")
    model.blocks[2].attention.scale = 0.27
    assert [one.path for one in compared(model, transformer).layers if one.verdict == "fail"] == ["blocks.2.attention"]


def test_a_mixture_of_experts(torch, mlp):
    weights, ends = torch.randn(3, 16, 8, generator=torch.Generator().manual_seed(0)), [4, 4, 24]

    def grouped(x, weights):
        order = torch.empty(24, dtype=torch.long).index_put_((torch.arange(24).flip(0),), torch.arange(24))
        return torch._grouped_mm(x[order].tanh(), weights, torch.tensor(ends, dtype=torch.int32))

    def looped(x, weights, factor=1):
        parts = x.flip(0).tanh().bfloat16().tensor_split(ends[:-1])
        return torch.cat([part @ weight for part, weight in zip(parts, weights.bfloat16(), strict=True)]) * factor

    assert checks.compare(looped, grouped, mlp.x, weights).ok
    assert checks.compare(lambda *given: looped(*given, 1.03), grouped, mlp.x, weights).origin


def test_tf32_is_named_only_where_it_explains_the_error(torch, mlp):
    shortened = lambda x: (x.view(torch.int32) & -(2**13)).view(torch.float32)
    product = lambda x: x @ x.T
    assert "TF32" in checks.compare(lambda x: shortened(x) @ shortened(x).T, product, mlp.x, order=0).origin.message
    assert "TF32" not in checks.compare(lambda x: product(x) * 1.0002, product, mlp.x, order=0).origin.message


def test_a_cache_is_compared_and_the_users_own_is_left_alone(torch, mlp):
    class Cache:
        def __init__(self):
            self.keys = []

        def update(self, keys):
            self.keys.append(keys)

    def decoder(factor):
        return lambda x, cache: (cache.update(factor * x), (x.sin(), cache))[1]

    cache = Cache()
    assert checks.compare(decoder(1), decoder(1), mlp.x, cache).ok
    assert not checks.compare(decoder(1.01), decoder(1), mlp.x, cache).ok and not cache.keys


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(torch, mlp, steeper, reentrant):
    model, x = mlp(), mlp.x.requires_grad_()
    checkpointed = lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=reentrant)
    assert checks.compare(checkpointed, mlp(), x).ok
    model[1].register_forward_hook(lambda module, args, y: steeper(y, 1.02))
    assert checks.compare(checkpointed, mlp(), x).origin.phase == "backward"


def test_overflow_is_no_rounding_and_two_nans_are_no_pass(torch, mlp):
    model = mlp()
    model[0].weight.data *= 1e5
    origin = checks.compare(copy.deepcopy(model).half(), model, mlp.x).origin
    assert origin.module == "0" and "overflows float16" in origin.message
    spoiled = lambda x: x * torch.nan
    assert not checks.compare(spoiled, spoiled, mlp.x).ok


def test_the_scale_of_a_float16_loss_causes_no_overflow(mlp):
    steep = lambda x: (1000 * x).float().sum()
    assert checks.compare(lambda x: steep(x.half()), steep, mlp.x, precision="float16").ok
    half, model = mlp().half(), mlp()
    assert checks.compare(
        lambda x: 100 * half(x).float().abs().sum() / 8, lambda x: 100 * model(x).abs().sum() / 8, mlp.x
    ).ok


def test_a_model_that_was_left_in_training_mode(torch, mlp):
    found = checks.compare(mlp(torch.nn.Dropout), mlp(torch.nn.Dropout).eval(), mlp.x)
    assert "only one of the two is in training mode" in found.origin.message


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_script_and_tensors_made_for_inference(torch, mlp):
    model = mlp()
    script = torch.jit.script(model)
    with torch.inference_mode():
        assert checks.compare(script, model, mlp.x.clone()).ok


def test_a_query_that_sees_no_key_is_named_as_the_cause(torch, mlp):
    seen = torch.ones(24, 24, dtype=torch.bool).tril() & (torch.arange(24) >= 2)
    fused = lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, seen)
    plain = lambda x: (x @ x.mT / 4).masked_fill(~seen, -1e30).softmax(-1) @ x
    assert "sees no key" in checks.compare(plain, fused, mlp.x[None, None]).origin.message
    assert "sees no key" not in checks.compare(lambda x: 1.1 * fused(x), fused, mlp.x[None, None]).origin.message


def test_running_out_of_memory_names_the_remedy(torch, mlp):
    def vast(x):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 80.00 GiB")

    for call in (lambda: checks.compare(vast, torch.sin, mlp.x), lambda: checks.audit(vast, mlp.x)):
        with pytest.raises(ValueError, match="Use a smaller batch"):
            call()
