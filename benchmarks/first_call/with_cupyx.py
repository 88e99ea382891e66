"""The image and signal kernels of cupyx (cupy-cuda13x==14.2.0), called on PyTorch tensors through DLPack."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def on_tensors(function, **options):
    import cupy

    def kernel(*arguments):
        arrays = (cupy.from_dlpack(x.detach()) if torch.is_tensor(x) else x for x in arguments)
        return torch.from_dlpack(function(*arrays, **options))

    return kernel


def windows(image, size):
    """The square around each pixel, with the edge's pixels repeated beyond it."""
    padded = F.pad(image[None], (size // 2,) * 4, mode="replicate")[0]
    return padded.unfold(0, size, 1).unfold(1, size, 1)


def cupyx_gaussian_filter(verify):
    from cupyx.scipy.ndimage import gaussian_filter

    def reference(image, sigma):
        radius = int(4 * sigma + 0.5)
        taps = torch.arange(-radius, radius + 1, device=image.device, dtype=image.dtype)
        weights = (-0.5 * (taps / sigma) ** 2).softmax(0)
        return (windows(image, len(taps)) * weights[:, None] * weights).sum((-2, -1))

    return verify(on_tensors(gaussian_filter, mode="nearest"), reference, torch.rand(192, 256, device=DEVICE), 1.5)


def cupyx_median_filter(verify):
    from cupyx.scipy.ndimage import median_filter

    reference = lambda image, size: windows(image, size).flatten(-2).median(-1).values
    return verify(on_tensors(median_filter, mode="nearest"), reference, torch.rand(256, 256, device=DEVICE), 5)


def cupyx_map_coordinates(verify):
    from cupyx.scipy.ndimage import map_coordinates

    def reference(image, coordinates):
        height, width = image.shape
        y, x = coordinates[0].clamp(0, height - 1), coordinates[1].clamp(0, width - 1)
        top, left = y.floor().long(), x.floor().long()
        bottom, right = (top + 1).clamp(max=height - 1), (left + 1).clamp(max=width - 1)
        row = lambda index: torch.lerp(image[index, left], image[index, right], x - left)
        return torch.lerp(row(top), row(bottom), y - top)

    image, coordinates = torch.rand(128, 128, device=DEVICE), 127 * torch.rand(2, 96, 96, device=DEVICE)
    return verify(on_tensors(map_coordinates, order=1, mode="nearest"), reference, image, coordinates)


def cupyx_upfirdn(verify):
    from cupyx.scipy.signal import upfirdn

    def reference(taps, x, up, down):
        stuffed = x.new_zeros(len(x), (x.shape[1] - 1) * up + 1)
        stuffed[:, ::up] = x
        frames = F.pad(stuffed, (len(taps) - 1,) * 2).unfold(1, len(taps), down)
        return (frames * taps.flip(0)).sum(-1)

    taps = torch.sinc(torch.arange(-15, 16, device=DEVICE) / 3) * torch.hamming_window(31, False, device=DEVICE)
    return verify(on_tensors(upfirdn), reference, taps, randn(8, 4000, dtype=torch.float32, grad=False), 3, 2)


def cupyx_sosfilt(verify):
    from cupyx.scipy.signal import sosfilt
    from scipy.signal import butter

    def reference(sections, x):
        for b0, b1, b2, _, a1, a2 in sections:
            padded = F.pad(x, (2, 0))
            driven = b0 * padded[:, 2:] + b1 * padded[:, 1:-1] + b2 * padded[:, :-2]
            y = [torch.zeros_like(x[:, 0])] * 2
            for sample in driven.unbind(1):
                y.append(sample - a1 * y[-1] - a2 * y[-2])
            x = torch.stack(y[2:], 1)
        return x

    sections = torch.tensor(butter(4, 0.2, output="sos"), device=DEVICE, dtype=torch.float32)
    return verify(on_tensors(sosfilt), reference, sections, randn(8, 500, dtype=torch.float32, grad=False))
