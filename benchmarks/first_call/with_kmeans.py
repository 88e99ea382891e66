"""Flash-KMeans' Triton assignment (flash-kmeans==0.3.1)."""

import torch

from benchmarks.first_call.inputs import randn


def kmeans_nearest_centroid(verify):
    from flash_kmeans.assign_euclid_triton import euclid_assign_triton

    kernel = lambda points, centroids: euclid_assign_triton(points, centroids, points.float().square().sum(-1))

    def reference(points, centroids):
        return (points.float()[:, :, None] - centroids.float()[:, None]).square().sum(-1).argmin(-1).int()

    return verify(kernel, reference, *(randn(2, count, 64, dtype=torch.float16, grad=False) for count in (500, 40)))
