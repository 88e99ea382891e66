"""Softmax splatting in CuPy (github.com/sniklaus/softmax-splatting at 43df87a387440446388f8aec72976c5e7a4a3996)."""

import os

import torch

from benchmarks.first_call.inputs import randn


def softsplat_forward_warp(verify):
    from softsplat import softsplat

    os.environ.setdefault("CUDA_HOME", "/usr/local/cuda")  # it wants a name, and includes nothing from there
    kernel = lambda image, flow, importance: softsplat(image, flow, importance, "soft")

    def reference(image, flow, importance):
        height, width = image.shape[2:]
        x = torch.arange(width, device=image.device) + flow[:, :1]
        y = torch.arange(height, device=image.device)[:, None] + flow[:, 1:]
        carried = torch.cat([image, torch.ones_like(importance)], 1) * importance.exp()
        landed = torch.zeros_like(carried).flatten(2)
        for column, across in (x.floor(), x.floor() + 1 - x), (x.floor() + 1, x - x.floor()):
            for row, down in (y.floor(), y.floor() + 1 - y), (y.floor() + 1, y - y.floor()):
                inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
                pixels = (row.long() * width + column.long()).where(inside, 0).expand_as(carried)
                landed = landed.scatter_add(2, pixels.flatten(2), (carried * across * down).where(inside, 0).flatten(2))
        return (landed[:, :-1] / (landed[:, -1:] + 1e-7)).view(image.shape)

    return verify(kernel, reference, *(randn(2, channels, 24, 32, dtype=torch.float32) for channels in (3, 2, 1)))
