"""Calls to flash-linear-attention, each at a commit that mended a fault of its result; newest first."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, HIDDEN, VOCABULARY, WIDTH, randn
from benchmarks.real_faults import fla_references as references
from benchmarks.real_faults.fixes import fixed_in

HEADS = (2, 128, 4, 64)  # batch, time, heads, width


def log_gates(*shape, dtype=torch.float32, grad=True):
    return F.logsigmoid(randn(*shape, dtype=dtype, grad=False)).requires_grad_(grad)


def packed(x):
    """The sequences of a batch end to end, as a batch of one."""
    return x.flatten(0, 1).unsqueeze(0)


def boundaries(x):
    """Where the sequences of `packed(x)` start and end."""
    return torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]


def convolution_examples():
    return randn(*HIDDEN), randn(WIDTH, 4, std=0.5), randn(WIDTH), randn(HIDDEN[0], WIDTH, 4)


def verify_sparse_attention(verify):
    from fla.ops.nsa import parallel_nsa

    def kernel(q, k, v):
        own = torch.arange(q.shape[1], device=q.device) // 64
        # The first block and the query's own; -1 marks an unused slot.
        blocks = torch.stack([torch.zeros_like(own), torch.where(own > 0, own, -1)], -1)
        blocks = blocks[None, :, None].repeat(k.shape[0], 1, k.shape[2], 1)
        return parallel_nsa(q, k, v, block_indices=blocks, block_counts=2, block_size=64)

    examples = randn(2, 256, 16, 64), randn(2, 256, 1, 64), randn(2, 256, 1, 64)
    return verify(kernel, references.first_and_own_block_attention, *examples)


@fixed_in(
    "flash-linear-attention",
    "fla",
    "de09abdfd6ba09df58907bb4f2637b902297dd2a",
    "The level scales were read past their end when the length is no multiple of 64, so a NaN or an infinity lying "
    "there reached the gradients.",
)
def fla_log_linear_attention(verify):
    from fla.ops.log_linear_attn import chunk_log_linear_attn

    def kernel(q, k, v, g, level_scales):
        return chunk_log_linear_attn(q, k, v, g, level_scales)[0]

    q, k = (randn(2, 256, 1, 64, dtype=torch.float32) for _ in range(2))
    v, level_scales = randn(2, 256, 4, 64, dtype=torch.float32), randn(2, 256, 4, 15, dtype=torch.float32)
    return verify(kernel, references.log_linear_attention, q, k, v, log_gates(2, 256, 4), level_scales)


@fixed_in(
    "flash-linear-attention",
    "fla",
    "3e432decd2462eb14582daa410e7805f802ca880",
    "A reverse sum was formed as the total less the forward sum, which loses small late values that follow large "
    "early ones.",
)
def fla_reverse_cumsum(verify):
    from fla.ops.utils import chunk_global_cumsum

    return verify(
        lambda s: chunk_global_cumsum(s, reverse=True),
        lambda s: s.flip(1).cumsum(1).flip(1),
        randn(2, 256, 4, dtype=torch.float32, grad=False),
    )


@fixed_in(
    "flash-linear-attention",
    "fla",
    "b67113b41e4730f8d598c284381142c6b78a2fbc",
    "The gate was loaded without a mask, so at a key width that is no power of two it was read past its end, and a "
    "large value or a NaN there made the output NaN.",
)
def fla_recurrent_kda(verify):
    from fla.ops.kda import fused_recurrent_kda

    def kernel(q, k, v, g, beta):
        return fused_recurrent_kda(q, k, v, g, beta.sigmoid(), use_qk_l2norm_in_kernel=True)[0]

    def reference(q, k, v, g, beta):
        return references.delta_rule(q, k, v, beta.sigmoid(), g)

    q, k, v = (randn(*HEADS, grad=False) for _ in range(3))
    return verify(kernel, reference, q, k, v, log_gates(*HEADS, grad=False), randn(*HEADS[:3], grad=False))


@fixed_in(
    "flash-linear-attention",
    "fla",
    "6d80721f74bfd49b229cb4112dacf21237f27989",
    "The initial state's gradient took the cotangent's channel stride for one and read the output with the "
    "cotangent's strides, which is wrong for a cotangent that is not contiguous.",
)
def fla_convolution_from_state(verify):
    from fla.modules.convolution import causal_conv1d

    def kernel(x, weight, bias, state):
        return causal_conv1d(x, weight, bias, initial_state=state, activation="silu")[0]

    def reference(x, weight, bias, state):
        return references.short_convolution(x, weight, bias, state)[0]

    return verify(kernel, reference, *convolution_examples())


@fixed_in(
    "flash-linear-attention",
    "fla",
    "a252c17d770df9f0d3e8d34bd6728150d49322e1",
    "For a sequence shorter than the filter less one, the final state's cotangent went to the wrong tokens and "
    "never reached the initial state.",
)
def fla_convolution_with_final_state(verify):
    from fla.modules.convolution import causal_conv1d

    # The oldest slot of a state feeds no later output, and the library passes no gradient through it.
    def kernel(x, weight, bias, state):
        y, state = causal_conv1d(x, weight, bias, initial_state=state, output_final_state=True, activation="silu")
        return y, state[..., 1:]

    def reference(x, weight, bias, state):
        y, state = references.short_convolution(x, weight, bias, state)
        return y, state[..., 1:]

    return verify(kernel, reference, *convolution_examples())


@fixed_in(
    "flash-linear-attention",
    "fla",
    "ebd4dd27c0038e73cee514130f8c3efd203cef37",
    "The squared ReLU and its gradient read and wrote past their tensors when the hidden activations number no "
    "multiple of 4096, and the previous token's gradient was stored past its end too.",
)
def fla_channel_mixing(verify):
    from fla.ops.rwkv7.channel_mixing import channel_mixing_rwkv7

    def kernel(x, before, mix, key_weight, value_weight):
        return channel_mixing_rwkv7(x, before, mix, key_weight, value_weight, inplace=False)[0]

    x, before, mix = randn(*HIDDEN), randn(HIDDEN[0], WIDTH), randn(1, 1, WIDTH, std=0.5)
    weights = randn(WIDTH, 4 * WIDTH, std=0.05), randn(4 * WIDTH, WIDTH, std=0.05)
    return verify(kernel, references.channel_mixing, x, before, mix, *weights)


@fixed_in(
    "flash-linear-attention",
    "fla",
    "a4a2624b0f4c1ab9593060acec4d7fd0dcebca32",
    "The sequences lay on a grid axis that ends at 65535, so the launch failed for a larger batch.",
)
def fla_recurrent_hgrn(verify):
    from fla.ops.hgrn import fused_recurrent_hgrn

    examples = randn(*HIDDEN), log_gates(*HIDDEN, dtype=torch.bfloat16)
    return verify(lambda x, g: fused_recurrent_hgrn(x, g)[0], references.gated_recurrence, *examples)


@fixed_in(
    "flash-linear-attention",
    "fla",
    "b9afc14acc1545ba4149f16895e945962ddaf9a9",
    "The state kernels put sequences times heads on a grid axis that ends at 65535, so the launch failed for a "
    "packed batch with more.",
)
def fla_packed_delta_rule(verify):
    from fla.ops.delta_rule import chunk_delta_rule

    def kernel(q, k, v, beta):
        inputs = map(packed, (q, k, v, beta.sigmoid()))
        return chunk_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=boundaries(q))[0].reshape(v.shape)

    def reference(q, k, v, beta):
        return references.delta_rule(q, k, v, beta.sigmoid())

    return verify(kernel, reference, randn(*HEADS), randn(*HEADS), randn(*HEADS), randn(*HEADS[:3]))


@fixed_in(
    "flash-linear-attention",
    "fla",
    "7bc4245590fb3d812ca9eb5bb877471471ace40c",
    "The loss was negated twice, so it and its gradient had the wrong sign on every input.",
)
def fla_grpo_loss(verify):
    from fla.modules.grpo import grpo_loss_with_old_logps

    def kernel(logps, reference_logps, old_logps, mask, rewards):
        return grpo_loss_with_old_logps(logps, reference_logps, old_logps, mask, logps.shape[1], rewards)

    logps = log_gates(8, 64), log_gates(8, 64, grad=False), log_gates(8, 64, grad=False)
    mask = torch.arange(64, device=DEVICE) < torch.randint(32, 65, (8, 1), device=DEVICE)
    return verify(kernel, references.clipped_policy_loss, *logps, mask, randn(8, dtype=torch.float32, grad=False))


@fixed_in(
    "flash-linear-attention",
    "fla",
    "31d15f7554bd5df05d3da6f75e09146279d2b1a8",
    "Offsets were computed in 32 bits and overflowed for an input of more than 2**31 elements.",
)
def fla_token_shift(verify):
    from fla.modules.token_shift import token_shift

    return verify(token_shift, lambda x: F.pad(x, (0, 0, 1, 0))[:, :-1] - x, randn(*HIDDEN))


@fixed_in(
    "flash-linear-attention",
    "fla",
    "40334f1cb2e3c893fa542dd5ff19a00f7767ed58",
    "With several heads, the offset that centres a chunk's gates came from another token or head, so products with "
    "its exponential overflowed or vanished where strong, uneven decay meets very large or very small inputs.",
)
def fla_dplr_with_safe_gate(verify):
    from fla.ops.generalized_delta_rule import chunk_dplr_delta_rule

    def transition(a, g):
        """A contracting low-rank term, and gates in the range that `safe_gate` asks for."""
        a = F.normalize(a, dim=-1)
        return a, -a, g.clamp(-5, 0)

    def kernel(q, k, v, a, g):
        return chunk_dplr_delta_rule(q, k, v, *transition(a, g), safe_gate=True)[0]

    def reference(q, k, v, a, g):
        return references.diagonal_plus_low_rank(q, k, v, *transition(a, g))

    return verify(kernel, reference, *(randn(*HEADS) for _ in range(4)), log_gates(*HEADS))


@fixed_in(
    "flash-linear-attention",
    "fla",
    "674f0852131332ddf0a7e9ef2fa7b3614e7331fc",
    "The backward pass recomputed the linear layer's input without its gate, so that layer's weight gradient was "
    "wrong on every input.",
)
def fla_gated_norm_linear(verify):
    from fla.modules.fused_norm_gate import rms_norm_swish_gate_linear

    def kernel(x, gate, norm_weight, weight, bias):
        return rms_norm_swish_gate_linear(x, gate, norm_weight, None, weight, bias)

    examples = randn(*HIDDEN), randn(*HIDDEN), randn(WIDTH), randn(512, WIDTH, std=0.05), randn(512)
    return verify(kernel, references.gated_norm_linear, *examples)


@fixed_in(
    "flash-linear-attention",
    "fla",
    "2cec2a333f069ad497bcef74266db9fe64f93d27",
    "For values wider than 128, each tile of the backward pass subtracted the whole softmax correction, so the "
    "query and key gradients were wrong.",
)
def fla_sparse_attention_2026_07(verify):
    return verify_sparse_attention(verify)


@fixed_in(
    "flash-linear-attention",
    "fla",
    "ccb0ff944cbff035fa59ac47a4cc8fd2e079bb17",
    "For values wider than 256, every tile of the output was stored over the first and the rest was left unwritten.",
)
def fla_attention_decoding(verify):
    from fla.ops.attn.decoding import attn_decoding_one_step

    def kernel(q, k, v):
        q, keys, values = (packed(x).contiguous() for x in (q, k, v))
        return attn_decoding_one_step(q, keys, values, cu_seqlens=boundaries(k)).transpose(0, 1)

    examples = randn(2, 1, 8, 64, grad=False), randn(*HEADS, grad=False), randn(*HEADS, grad=False)
    return verify(kernel, references.attention, *examples)


@fixed_in(
    "flash-linear-attention",
    "fla",
    "bd67d11782696e4ff54ee6cb411483621ed3d93d",
    "Tokens whose position is outside the table, as under the negative offsets of left padding, kept uninitialized "
    "memory as their output and gradient.",
)
def fla_rotary_with_offsets(verify):
    from fla.modules.rotary import rotary_embedding

    def kernel(x, cos, sin, offsets):
        return rotary_embedding(x, cos, sin, seqlen_offsets=offsets)

    angles = torch.arange(256, device=DEVICE)[:, None] * 10000 ** (-torch.arange(32, device=DEVICE) / 32)
    x, offsets = randn(*HEADS), torch.randint(64, HEADS[:1], device=DEVICE)
    return verify(kernel, references.rotary, x, angles.cos().to(x.dtype), angles.sin().to(x.dtype), offsets)


@fixed_in(
    "flash-linear-attention",
    "fla",
    "b9bdbcf2649a3c4f5a4af55493d35ae1cbe60d93",
    "The penalty's gradient was not multiplied by the cotangent, so it was wrong for any cotangent but one.",
)
def fla_l2_warp(verify):
    from fla.modules.l2warp import l2_warp

    loss = torch.tensor(2.5, device=DEVICE, requires_grad=True)
    logits = randn(4, 64, VOCABULARY, dtype=torch.float32)
    return verify(lambda loss, logits: l2_warp(loss, logits), references.with_top_logit_penalty, loss, logits)


@fixed_in(
    "flash-linear-attention",
    "fla",
    "f0394d2ec700425e958baaec5d30913850aed1d4",
    "A sequence's offset was computed in 32 bits and overflowed for queries of more than 2**31 elements.",
)
def fla_parallel_attention(verify):
    from fla.ops.attn import parallel_attn

    return verify(parallel_attn, references.causal_attention, randn(*HEADS), randn(*HEADS), randn(*HEADS))


@fixed_in(
    "flash-linear-attention",
    "fla",
    "f0e213dbd8b5fb90c3c7eca869ac1706d5377139",
    "A token's offset was computed in 32 bits and overflowed for queries of more than 2**31 elements.",
)
def fla_sparse_attention_2026_06(verify):
    return verify_sparse_attention(verify)


@fixed_in(
    "flash-linear-attention",
    "fla",
    "abfa403de2146b9a2ab762a603f8fdb61cc3c166",
    "A sequence's offset was computed in 32 bits and overflowed for a batch of more than 2**31 elements.",
)
def fla_solve_tril(verify):
    from fla.ops.utils import solve_tril

    def strictly_lower(a):
        row = torch.arange(a.shape[1], device=a.device) % a.shape[3]
        return torch.where(row[:, None, None] > torch.arange(a.shape[3], device=a.device), a, 0)

    return verify(
        lambda a: solve_tril(strictly_lower(a)),
        lambda a: references.chunk_inverses(strictly_lower(a)),
        randn(*HEADS, std=0.1, dtype=torch.float32, grad=False),
    )


@fixed_in(
    "flash-linear-attention",
    "fla",
    "5aea42b7740f9968f6418c6c60b78ea785ce6140",
    "The mask compared a token's place in the sequence with the length of one launch, so tokens after the first "
    "65536 got no output and no gradient.",
)
def fla_gate_output_correction(verify):
    from fla.ops.rwkv7.gate_output_correction import gate_output_correction

    o, gate = randn(2, 128, WIDTH), randn(2, 128, WIDTH)
    r, k, v = (randn(*HEADS) for _ in range(3))
    return verify(gate_output_correction, references.gated_output, o, r, k, randn(*HEADS[2:], std=0.1), v, gate)
