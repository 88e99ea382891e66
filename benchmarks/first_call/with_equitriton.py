"""EquiTriton's spherical harmonics (github.com/IntelLabs/EquiTriton at 85f38e6de5b480fcece17b5b5530421335ee57f9)."""

import torch

from benchmarks.first_call.inputs import randn


def equitriton_spherical_harmonics(verify):
    from equitriton.sph_harm.bindings import SecondOrderSphericalHarmonics

    kernel = lambda vectors: SecondOrderSphericalHarmonics.apply(*vectors.unbind(-1))

    def reference(vectors):
        x, y, z = vectors.unbind(-1)
        second = x * z, x * y, (2 * y * y - x * x - z * z) / 12**0.5, y * z, (z * z - x * x) / 2
        return torch.cat([torch.ones_like(x)[..., None], 3**0.5 * vectors, 15**0.5 * torch.stack(second, -1)], -1)

    return verify(kernel, reference, randn(500, 3, dtype=torch.float32))
