"""SAM 3's Triton kernels (github.com/facebookresearch/sam3 at 99d02f28c8d34610ab35559b72642b01f10fdb1e)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def focal_loss(logits, targets, alpha, gamma):
    missed = torch.lerp(logits.sigmoid(), (-logits).sigmoid(), targets)
    balance = (1 - alpha) + (2 * alpha - 1) * targets
    return balance * missed**gamma * F.binary_cross_entropy_with_logits(logits, targets, reduction="none")


def predictions(*shape):
    return randn(*shape, std=2, dtype=torch.float32), (torch.rand(shape, device=DEVICE) < 0.2).float()


def sam_focal_loss(verify):
    from sam3.train.loss.sigmoid_focal_loss import triton_sigmoid_focal_loss

    return verify(triton_sigmoid_focal_loss, focal_loss, *predictions(4, 3, 32, 32), 0.25, 2.0)


def sam_summed_focal_loss(verify):
    from sam3.train.loss.sigmoid_focal_loss import triton_sigmoid_focal_loss_reduce

    reference = lambda logits, targets, alpha, gamma: focal_loss(logits, targets, alpha, gamma).sum()
    return verify(triton_sigmoid_focal_loss_reduce, reference, *predictions(10, 1000), 0.25, 2.0)


def sam_distance_transform(verify):
    from sam3.model.edt import edt_triton

    def reference(masks):
        rows, columns = (torch.arange(size, device=masks.device).float() for size in masks.shape[1:])
        squares = torch.where(masks, torch.inf, 0.0)
        squares = (squares[:, :, None, :] + (columns[:, None] - columns) ** 2).amin(3)
        return (squares[:, None] + ((rows[:, None] - rows) ** 2)[..., None]).amin(2).sqrt()

    return verify(edt_triton, reference, torch.rand(2, 24, 32, device=DEVICE) < 0.9)
