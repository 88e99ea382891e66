"""AReaL's Triton kernels (areal==1.0.4)."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def areal_quantize_fp8_blocks(verify):
    from areal.engine.megatron_utils.fp8.kernels import blockwise_cast_to_fp8_triton

    def reference(weight):
        blocks = weight.float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scales = blocks.abs().amax((1, 3)).clamp(min=1e-10) / 448
        codes = (blocks / scales[:, None, :, None]).clamp(-448, 448)
        return codes.reshape(weight.shape).to(torch.float8_e4m3fn), scales

    return verify(blockwise_cast_to_fp8_triton, reference, randn(256, 512, std=0.02, grad=False))


def areal_expert_permutation(verify):
    from areal.experimental.models.archon.moe.kernels import generate_permute_indices

    def kernel(counts, length, alignment):
        ranks, experts = counts.shape
        return generate_permute_indices(counts.flatten(), experts, ranks, length, alignment)

    def reference(counts, length, alignment):
        owners = torch.arange(counts.shape[1], device=counts.device).repeat(len(counts))
        owners = owners.repeat_interleave(counts.flatten())
        sizes = (counts.sum(0).clamp(min=1) + alignment - 1) // alignment * alignment
        order = counts.new_full((length,), -1)
        for expert, start in enumerate((sizes.cumsum(0) - sizes).tolist()):
            tokens = (owners == expert).nonzero()[:, 0]
            order[start : start + len(tokens)] = tokens
        return order.int(), sizes.int(), sizes.cumsum(0).int()

    return verify(kernel, reference, torch.randint(20, (4, 8), dtype=torch.int32, device=DEVICE), 1024, 16)
