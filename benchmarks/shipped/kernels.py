"""The shipped kernels, each with its reference and its inputs at a training size."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import refops
from benchmarks.shipped import references, wrappers
from benchmarks.shipped.inputs import arrays, distributions, last_layer, logits_and_labels, norm, sequence


@dataclass(frozen=True)
class Kernel:
    load: Callable  # imports the kernel, and returns it as a function of arrays
    reference: Callable
    training: Callable  # a recipe for inputs at a training size
    examples: Callable | None = None  # a recipe for the examples that `verify` gets
    params: dict = field(default_factory=dict)
    framework: str = "torch"
    constant: tuple[int, ...] = ()  # the floating arguments that by design get no gradient
    effort: str = "default"  # "quick" for those that take half a minute or more to compile at a new shape


def _torch_attention(backend, causal=False, grouped=False):
    queries, keys = (2, 16, 2048, 128), (2, 4 if grouped else 16, 2048, 128)
    return Kernel(
        partial(wrappers.torch_attention, backend, causal),
        refops.attention,
        arrays(queries, keys, keys),
        examples=arrays((3, 4, 8, 16), (3, 2, 32, 16), (3, 2, 32, 16)) if grouped else None,
        params={"causal": causal},
    )


# Roughly the slowest first, which is the order in which they start.
KERNELS = {
    "fla_chunk_gla": Kernel(
        wrappers.fla_chunk_gla,
        references.gla,
        sequence(2, 2048, 4, 128, 256, gate="key"),
        examples=sequence(2, 64, 3, 16, 32, gate="key"),
        effort="quick",
    ),
    "fla_chunk_simple_gla": Kernel(
        wrappers.fla_chunk_simple_gla,
        references.retention,
        sequence(2, 2048, 8, 64, 128, gate=None),
        examples=sequence(2, 64, 3, 16, 32, gate=None),
        effort="quick",
    ),
    "fla_recurrent_simple_gla": Kernel(
        wrappers.fla_recurrent_simple_gla,
        references.simple_gla,
        sequence(2, 2048, 8, 64, 128, gate="head"),
        examples=sequence(2, 64, 3, 16, 32, gate="head"),
    ),
    "fla_layer_norm": Kernel(wrappers.fla_layer_norm, refops.layer_norm, norm(8192, 2560, bias=True)),
    "fla_rms_norm": Kernel(wrappers.fla_rms_norm, refops.rms_norm, norm(65536, 128, bias=False)),
    "fla_l2norm": Kernel(wrappers.fla_l2norm, references.l2norm, arrays((65536, 128)), examples=arrays((8, 64))),
    "fla_cross_entropy": Kernel(wrappers.fla_cross_entropy, refops.cross_entropy, logits_and_labels(512, 128256)),
    "pallas_mha_causal": Kernel(
        partial(wrappers.pallas_mha, causal=True),
        references.causal_attention,
        arrays(*[(2, 2048, 8, 64)] * 3),
        examples=arrays(*[(2, 64, 3, 32)] * 3),
        framework="jax",
    ),
    "pallas_mha": Kernel(
        wrappers.pallas_mha_heads_first, refops.attention, arrays(*[(2, 8, 2048, 64)] * 3), framework="jax"
    ),
    "pallas_layer_norm": Kernel(
        wrappers.pallas_layer_norm, refops.layer_norm, norm(3000, 5120, bias=True), framework="jax"
    ),
    "pallas_rms_norm": Kernel(
        wrappers.pallas_rms_norm, refops.rms_norm, norm(3000, 5120, bias=False), params={"eps": 1e-5}, framework="jax"
    ),
    "liger_linear_cross_entropy": Kernel(
        wrappers.liger_linear_cross_entropy,
        references.linear_cross_entropy,
        last_layer(3000, 1024, 32000),
        examples=last_layer(8, 32, 100),
    ),
    "liger_group_norm": Kernel(
        wrappers.liger_group_norm,
        refops.group_norm,
        norm(4, 64, 1024, bias=True),
        params={"num_groups": wrappers.GROUPS},
        effort="quick",
    ),
    "liger_cross_entropy": Kernel(
        partial(wrappers.liger_cross_entropy, "none"), refops.cross_entropy, logits_and_labels(512, 128256)
    ),
    "liger_cross_entropy_mean": Kernel(
        partial(wrappers.liger_cross_entropy, "mean"),
        refops.cross_entropy,
        logits_and_labels(512, 128256),
        params={"reduction": "mean"},
    ),
    "liger_layer_norm": Kernel(wrappers.liger_layer_norm, refops.layer_norm, norm(8192, 3072, bias=True)),
    "liger_rms_norm": Kernel(wrappers.liger_rms_norm, refops.rms_norm, norm(8192, 3072, bias=False)),
    "torch_cudnn": _torch_attention("cudnn"),
    "torch_cudnn_causal": _torch_attention("cudnn", causal=True),
    "torch_cudnn_grouped": _torch_attention("cudnn", grouped=True),
    "torch_flash": _torch_attention("flash"),
    "torch_flash_causal": _torch_attention("flash", causal=True),
    "torch_flash_grouped": _torch_attention("flash", grouped=True),
    "torch_efficient": _torch_attention("efficient"),
    "torch_efficient_causal": _torch_attention("efficient", causal=True),
    "liger_softmax": Kernel(wrappers.liger_softmax, refops.softmax, arrays((8192, 1500), std=2.0)),
    "liger_kl_div": Kernel(
        wrappers.liger_kl_div,
        refops.kl_div,
        distributions(512, 32000),
        examples=distributions(8, 64),
        params={"reduction": "batchmean"},
        constant=(1,),
    ),
    "pallas_softmax": Kernel(
        wrappers.pallas_softmax, refops.softmax, arrays((8192, 1500), std=2.0), framework="jax", constant=(0,)
    ),
    "fla_swiglu": Kernel(wrappers.fla_swiglu, refops.swiglu, arrays(*[(2048, 11008)] * 2)),
    "liger_swiglu": Kernel(wrappers.liger_swiglu, refops.swiglu, arrays(*[(2048, 11008)] * 2)),
    "liger_geglu": Kernel(
        wrappers.liger_geglu, refops.geglu, arrays(*[(2048, 9216)] * 2), params={"approximate": True}
    ),
}
