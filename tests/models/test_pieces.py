"""`compare` of one model that is run in two ways: in pieces, and whole."""

import copy
import re

import numpy as np
import pytest

import checks
from checks.models.gathering.rows import Form

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.models.decoders import as_a_server, decoder, in_steps, loss_of, tokens, with_drafts  # noqa: E402

DTYPES = ["float32", "bfloat16"]
STEPS = [4] + [1] * 8
STARTS = [0, 5, 2]


def assert_ok_by_layer(found):
    assert found.ok, found
    assert not found.unaligned
    assert {"blocks.1.attention", "blocks.1.mlp.2"} <= {layer.path for layer in found.layers}


def named(found):
    assert not found.ok
    return found.origin.module, found.origin.phase


@pytest.mark.parametrize(
    ("dtype", "batch", "ours", "theirs"),
    [("bfloat16", 2, STEPS, 12), ("float32", 1, 5, 12), ("float32", 2, 12, [9, 1, 1, 1]), ("bfloat16", 2, 2, 5)],
)
def test_decoding_is_rounding_only_whichever_side_is_in_pieces(dtype, batch, ours, theirs):
    model = decoder(dtype)
    found = checks.compare(in_steps(model, ours), in_steps(model, theirs), tokens(batch))
    assert_ok_by_layer(found)
    assert "Only values were compared." not in found.notes


FAULTS_OF_A_CACHE = {
    "position": ("moved", lambda positions: positions + 1, 1),
    "late position": ("moved", lambda positions: positions + (positions >= 9), 6),
    "float8": ("stored", lambda x: x.to(torch.float8_e4m3fn), 1),
    "stale": ("stored", lambda x: torch.cat([x[:, :, :-1], x[:, :, -2:-1]], 2), 1),
    "other row": ("stored", lambda x: x.flip(0) if x.shape[2] == 7 else x, 4),
}


@pytest.mark.parametrize("fault", FAULTS_OF_A_CACHE)
def test_a_fault_of_the_cache_is_named_with_its_layer_and_its_first_step(fault):
    model, (name, planted, step) = decoder("bfloat16", depth=5), FAULTS_OF_A_CACHE[fault]
    setattr(model.blocks[3].attention, name, planted)
    found = checks.compare(in_steps(model, STEPS), model, tokens(), order=0)
    assert named(found) == ("blocks.3.attention", "forward")
    assert re.search(rf"in step {step} of the candidate's 9 .* at token \[\d, {step + 3}\]", found.origin.message)
    assert [layer.path for layer in found.layers if layer.verdict == "fail"] == ["blocks.3.attention"]


@pytest.mark.parametrize("prompt", [12, 100])
def test_a_long_prompt_does_not_hide_a_fault_in_a_few_decoded_tokens(prompt):
    model, ids = decoder("bfloat16"), tokens(1, prompt + 4)
    decode = in_steps(model, [prompt, 1, 1, 1, 1])
    assert_ok_by_layer(checks.compare(decode, model, ids, order=0))
    model.blocks[1].attention.stored = lambda x: x.to(torch.float8_e4m3fn)
    assert named(checks.compare(decode, model, ids, order=0))[0] == "blocks.1.attention"


@pytest.mark.parametrize(("shape", "axes"), [((2, 3, 4), (0, 1)), ((3, 2, 4), (1, 0)), ((2, 4, 3, 5), (0, 2))])
def test_the_index_of_some_tokens_takes_their_rows(shape, axes):
    x, rows = np.arange(np.prod(shape)).reshape(shape), np.array([1, 3, 5])
    table = np.moveaxis(x, axes, (0, 1)).reshape(6, -1)
    assert (x[Form(axes, table.shape[1:]).index_of(rows, shape)].reshape(3, -1) == table[rows]).all()


def test_a_half_cache_in_a_float32_model_is_a_fault_also_if_the_reference_has_it():
    model = decoder()
    model.blocks[1].attention.stored = lambda x: x.half()
    assert named(checks.compare(in_steps(model, STEPS), model, tokens(), order=0))[0] == "blocks.1.attention"
    model.blocks[1].attention.stored = lambda x: x * 1.001
    assert named(checks.compare(model, in_steps(model, STEPS), tokens(), order=0))[0] == "blocks.1.attention"


def test_a_detached_cache_is_a_fault_of_the_backward_pass():
    model = decoder()
    model.blocks[0].attention.stored = torch.Tensor.detach
    assert named(checks.compare(in_steps(model, 6), model, tokens())) == ("blocks.0.attention", "backward")


def test_decoding_without_a_cache_serves_as_the_reference():
    model = decoder("bfloat16")

    def again_and_again(ids):
        return torch.cat([model(ids[:, :4]), *(model(ids[:, :end])[:, -1:] for end in range(5, 9))], 1)

    assert_ok_by_layer(checks.compare(in_steps(model, STEPS[:5]), again_and_again, tokens(2, 8), order=0))
    model.blocks[1].attention.moved = lambda positions: positions - 1
    found = checks.compare(in_steps(model, STEPS[:5]), again_and_again, tokens(2, 8), order=0)
    assert named(found)[0] == "blocks.1.attention"


@pytest.mark.parametrize("way", [lambda model: as_a_server(model, 5), with_drafts], ids=["server", "drafts"])
def test_calls_that_follow_no_plan(way):
    model, ids = decoder("bfloat16"), tokens(3)
    ids[:, :3] = ids[0, :3]
    assert_ok_by_layer(checks.compare(*way(model), ids))
    for fault in (lambda x: x.to(torch.float8_e4m3fn), lambda x: -3 * x):
        model.blocks[1].attention.stored = fault
        assert named(checks.compare(*way(model), ids, order=0))[0] == "blocks.1.attention"


def test_decoding_in_inference_mode():
    model, infers = decoder("bfloat16"), torch.inference_mode()
    sides = infers(in_steps(model, STEPS)), infers(lambda ids: model(ids))
    assert_ok_by_layer(checks.compare(*sides, tokens()))
    model.blocks[1].attention.stored = lambda x: x.to(torch.float8_e4m3fn)
    assert named(checks.compare(*sides, tokens()))[0] == "blocks.1.attention"


def test_equal_tokens_and_a_module_beside_the_model_do_not_confuse_the_pieces():
    model, last = decoder(), nn.Identity()
    decode = in_steps(model, 3)
    found = checks.compare(lambda ids: last(decode(ids)), model, torch.ones(2, 6, dtype=int))
    assert found.ok, found
    assert found.unaligned == ["last"]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rnn, self.last = nn.Linear(6, 16), nn.GRU(16, 16, batch_first=True), nn.Linear(16, 4)

    def forward(self, x, state=None):
        y, state = self.rnn(self.first(x), state)
        return self.last(y), y[None, :, -1]


@pytest.mark.parametrize("kept", [1, 0.999, 0])
def test_a_recurrent_state_that_the_caller_carries(kept):
    torch.manual_seed(0)
    model = Recurrent()

    def in_chunks(x):
        state, found = None, []
        for part in x.split(3, 1):
            y, state = model(part, state if state is None else kept * state)
            found.append(y)
        return torch.cat(found, 1)

    found = checks.compare(in_chunks, lambda x: model(x)[0], torch.randn(2, 9, 6))
    assert found.ok if kept == 1 else named(found) == ("rnn", "forward"), found


def accumulated(model, pieces, at_the_end=False, weigh=True):
    def step(ids):
        count = (ids[:, 1:] != 0).sum()
        for part in ids.chunk(pieces):
            loss = loss_of(model, part, "sum") if weigh else loss_of(model, part) * count / pieces
            (loss if at_the_end else loss / count).backward()
        for x in model.parameters() if at_the_end else ():
            x.grad /= count
        return model.head.bias.grad

    return step


def with_unequal_counts(batch):
    ids = tokens(batch)
    ids[0, 4:] = 0
    return ids


@pytest.mark.parametrize(("dtype", "at_the_end"), [("bfloat16", False), ("float32", True), ("bfloat16", True)])
def test_accumulation_is_rounding_only_wherever_it_divides(dtype, at_the_end):
    model = decoder(dtype)
    assert_ok_by_layer(checks.compare(accumulated(model, 3, at_the_end), accumulated(model, 1), with_unequal_counts(5)))


def test_a_training_step_need_not_return_anything():
    model, ids = decoder(), with_unequal_counts(4)

    def step(**how):
        def train(ids):
            accumulated(model, **how)(ids)

        return train

    found = checks.compare(step(pieces=2), step(pieces=1), ids)
    assert_ok_by_layer(found)
    assert not found.notes
    assert named(checks.compare(step(pieces=2, weigh=False), step(pieces=1), ids)) == ("", "backward")
    nothing = checks.compare(lambda ids: model(ids).tolist() and None, lambda ids: model(ids).tolist() and None, ids)
    assert not nothing.ok
    assert not checks.compare(lambda ids: None, step(pieces=1), ids).ok  # a step that never ran
    assert not checks.compare(lambda ids: model(ids).tolist() and None, step(pieces=1), ids).ok


def test_a_training_step_is_judged_by_the_gradients_that_its_optimiser_gets():
    model, ids = decoder(), with_unequal_counts(4)
    optimiser, before = torch.optim.AdamW(model.parameters()), model.head.weight.clone()

    def step(pieces, change=lambda: None, update=optimiser.step, to_none=True):
        def train(ids):
            accumulated(model, pieces)(ids)
            change()
            update()
            optimiser.zero_grad(to_none)
            return ids.sum()

        return train

    assert_ok_by_layer(checks.compare(step(2, to_none=False), step(1), ids))
    for change in (lambda: model.words.weight.grad.mul_(2), model.words.zero_grad):
        assert named(checks.compare(step(2, change), step(1), ids)) == ("words", "backward")
    assert torch.equal(model.head.weight, before)
    for to_none in (True, False):
        found = checks.compare(*(step(pieces, update=lambda: None, to_none=to_none) for pieces in (2, 1)), ids)
        assert not found.ok and "clears them" in str(found)


class WithLearnedPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(40, 16), nn.Embedding(12, 16), nn.Linear(16, 40)

    def forward(self, ids):
        return self.head(self.words(ids) + self.places(torch.arange(ids.shape[1])[None]))


@pytest.mark.parametrize(("ours", "theirs"), [(2, 1), (1, 4)])
def test_the_gradient_of_a_table_that_the_batch_shares(ours, theirs):
    torch.manual_seed(0)
    model, ids = WithLearnedPositions(), tokens(4)
    other = copy.deepcopy(model)
    found = checks.compare(accumulated(model, ours), accumulated(other, theirs), ids)
    assert found.ok, found
    model.places.weight.register_hook(lambda x: x * 1.01)
    assert named(checks.compare(accumulated(model, ours), accumulated(other, theirs), ids)) == ("places", "backward")


@pytest.mark.parametrize("dtype", DTYPES)
def test_pieces_may_be_weighed_after_their_gradients_are_taken(dtype):
    model, ids = decoder(dtype), with_unequal_counts(4)

    def gradients(ids):
        return torch.autograd.grad(loss_of(model, ids), list(model.parameters()))

    def weighed(first):
        pairs = lambda ids: zip(*map(gradients, ids.chunk(2)), strict=True)
        return lambda ids: tuple(torch.lerp(b, a, first) for a, b in pairs(ids))

    assert_ok_by_layer(checks.compare(weighed(14 / 36), gradients, ids))
    assert named(checks.compare(weighed(1 / 2), gradients, ids))[0] == ""


def step_of(model, pieces, scale):
    def step(ids):
        losses = [loss_of(model, part) for part in ids.chunk(pieces)]
        for loss in losses:
            (scale * loss).backward()
        return sum(losses) / pieces

    return step


def test_a_mean_of_means_and_a_forgotten_division_are_faults_of_the_loop():
    model = decoder("bfloat16")
    found = checks.compare(step_of(model, 4, 1 / 4), step_of(model, 1, 1), with_unequal_counts(4))
    assert named(found)[0] == ""
    found = checks.compare(step_of(model, 4, 1), step_of(model, 1, 1), tokens(4))
    assert named(found) == ("", "backward")
    assert "4 times too large, which is the number of pieces" in found.origin.message


@pytest.mark.parametrize("width", [32, 512])
def test_a_gradient_of_many_pieces_may_round_its_running_total_but_not_lose_a_piece(width):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(width, width), nn.Tanh()).bfloat16(), torch.randn(96, width).bfloat16()

    def one_by_one(x, lost=None):
        pieces = [model[0](row) for row in x.split(1)]
        if lost:
            model[0].weight.requires_grad_(False)
            pieces[lost] = model[0](x[lost : lost + 1])
            model[0].weight.requires_grad_(True)
        return model[1](torch.cat(pieces))

    assert checks.compare(one_by_one, model, x).ok
    assert not checks.compare(lambda x: one_by_one(x, lost=7), model, x).ok


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing_unless_a_layer_is_not_repeatable(reentrant):
    model = decoder("bfloat16")
    saving = copy.deepcopy(model)
    for block in saving.blocks:
        block.forward = lambda *args, plain=block.forward: checkpoint(plain, *args, use_reentrant=reentrant)
    found = checks.compare(saving, model, tokens())
    assert found.ok, found
    mlp = saving.blocks[1].mlp
    mlp[1].forward = lambda x: nn.functional.gelu(x * (1.1 if torch._C._current_autograd_node() else 1))
    assert named(checks.compare(saving, model, tokens()))[0].startswith("blocks.1")


def mask_of(ids, side="left"):
    mask = torch.arange(ids.shape[1]) >= torch.tensor(STARTS)[:, None]
    return mask if side == "left" else mask.flip(1)


def ways_with(model, ids):
    """Each gives the logits of the real tokens."""
    left, right = mask_of(ids), mask_of(ids, "right")
    documents = left.nonzero()[:, 0]
    return {
        "left": lambda ids: model(ids, attention_mask=left)[left],
        "decoded": lambda ids: in_steps(model, [9, 1, 1, 1])(ids, left)[left],
        "right": lambda ids: model(torch.zeros_like(ids).masked_scatter(right, ids[left]))[right],
        "packed": lambda ids: model(ids[left][None], documents=documents)[0],
        "alone": lambda ids: torch.cat([model(row[None, n:])[0] for row, n in zip(ids, STARTS, strict=True)]),
    }


@pytest.mark.parametrize(
    ("ours", "theirs", "dtype"),
    [
        ("left", "alone", "bfloat16"),
        ("alone", "left", "float32"),
        ("packed", "left", "bfloat16"),
        ("right", "packed", "float32"),
        ("packed", "right", "float32"),
        ("right", "left", "float32"),
        ("left", "right", "float32"),
        ("decoded", "alone", "float32"),
    ],
)
def test_padded_packed_and_single_sequences_agree(ours, theirs, dtype):
    ways = ways_with(decoder(dtype), ids := tokens(3))
    assert_ok_by_layer(checks.compare(ways[ours], ways[theirs], ids))


def test_attention_to_padding_or_across_documents_is_named():
    model, ids = decoder("bfloat16"), tokens(3)
    faulty = copy.deepcopy(model)
    attention = faulty.blocks[1].attention
    attention.register_forward_pre_hook(lambda _, args: (*args[:2], torch.ones_like(args[2]).tril(), args[3]))
    for way in ("left", "packed"):
        found = checks.compare(ways_with(faulty, ids)[way], ways_with(model, ids)["alone"], ids, order=0)
        assert named(found)[0] == "blocks.1.attention"


def test_padding_in_a_result_is_left_out_on_either_side():
    model, ids = decoder(), tokens(3)
    ways, mask = ways_with(model, ids), mask_of(ids)

    def padded(ids):
        return model(ids, attention_mask=mask)

    def scattered(ids):
        return torch.zeros(3, 12, 40).masked_scatter(mask[..., None], ways["packed"](ids))

    assert_ok_by_layer(checks.compare(padded, ways["alone"], ids))
    for candidate in (ways["packed"], scattered):
        found = checks.compare(candidate, padded, ids)
        assert_ok_by_layer(found)
        assert "7 tokens of the reference's result are padding, and were not compared." in found.notes
    assert not checks.compare(lambda ids: scattered(ids).roll(1, 0), padded, ids).ok


@pytest.mark.parametrize("batch", [1, 2])
def test_tokens_that_are_missing_or_out_of_order_are_no_padding(batch):
    model, ids = decoder(), tokens(batch)
    ids[:, -2:] = 7
    assert not checks.compare(lambda ids: in_steps(model, 5)(ids[:, :-2]), model, ids).ok
    assert not checks.compare(lambda ids: in_steps(model, 5)(ids)[:, :-2], model, ids).ok
    assert not checks.compare(
        lambda ids: torch.cat([model(row[None]) for row in tokens(3).flip(0)]), model, tokens(3)
    ).ok


def test_a_layer_that_is_run_in_tiles_leaves_the_others_aligned_as_they_were():
    model = decoder("bfloat16")
    tiled = copy.deepcopy(model)
    for block in tiled.blocks:
        block.mlp.forward = lambda x, plain=block.mlp.forward: torch.cat([plain(part) for part in x.split(5, 1)], 1)
    assert_ok_by_layer(checks.compare(tiled, model, tokens()))
    tiled.blocks[1].mlp[1] = nn.SiLU()
    assert named(checks.compare(tiled, model, tokens()))[0] == "blocks.1.mlp.1"


def test_a_comparison_without_aligned_layers_says_first_what_it_would_have_seen():
    torch.manual_seed(0)
    weights, x = (torch.randn(8, 64, 64) / 6).bfloat16(), torch.randn(64, 64).bfloat16()

    def deep(x, dtype=torch.bfloat16):
        for weight in weights:
            x = torch.tanh(x.to(dtype) @ weight.to(dtype))
        return x.bfloat16()

    found = checks.compare(lambda x: deep(x, torch.float32), deep, x, order=0)
    assert found.ok
    assert str(found).startswith("No layer could be aligned")
    size = float(re.search(r"moves the result by about ([\d.]+)%", found.notes[0])[1]) / 100
    noise = 1 + size * torch.randn(64, 64).sign()
    assert checks.compare(lambda x: (deep(x, torch.float32) * noise**0.25).bfloat16(), deep, x, order=0).ok
    assert not checks.compare(lambda x: (deep(x, torch.float32) * noise**2).bfloat16(), deep, x, order=0).ok
    assert "No layer" not in str(checks.compare(nn.Tanh(), nn.Tanh(), x))
