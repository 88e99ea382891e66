"""Every first call by its name, in the order in which they start."""

from benchmarks.first_call import against_ops, with_cce, with_fla, with_liger, with_pallas, with_torch

LIBRARIES = {"fla": with_fla, "pallas": with_pallas, "cce": with_cce, "liger": with_liger, "torch": with_torch}
# These compile for long at each new shape, or loop over time. The libraries above are roughly the slowest first too.
SLOWEST = (
    "fla_chunk_gla",
    "torch_flex_attention",
    "fla_recurrent_gla",
    "torch_compiled_mlp",
    "cce_linear_cross_entropy",
    "pallas_mha",
    "liger_group_norm",
    "liger_linear_cross_entropy",
    "torch_cudnn_attention",
)
_FOUND = {
    name: call
    for library, module in LIBRARIES.items()
    for name, call in vars(module).items()
    if name.startswith(f"{library}_")
}
CALLS = {name: _FOUND[name] for name in (*SLOWEST, *_FOUND)}
AGAINST_OPS = {name: call for name, call in vars(against_ops).items() if name.startswith("op_")}
