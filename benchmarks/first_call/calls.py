"""Every first call by its name, in the order in which they start."""

from importlib import import_module

from benchmarks.first_call import against_ops

# Each group was a blind draw once. The libraries in it are roughly the slowest first.
DRAWS = {
    "first": "fla pallas cce liger torch",
    "second": "scattermoe flag_attn accelerated_scan flash_attn attorch cupyx bitsandbytes",
    "third": "mlstm deepspeed vllm sglang lmdeploy lightllm xformers dion megablocks",
    "fourth": "axolotl recommenders flag_gems xma torchao transformer_engine verl sage megatron flashinfer",
    "fifth": "adasplash automodel trifast deepseek fbgemm stickbreaking gpt_oss colossalai aiter rwkv optimi",
    "sixth": (
        "xtuner nsa lightning openfold fastvideo spikingjelly muon pwc sae sparsify specforge "
        "torchtitan fastfold vmamba awq invariant areal lightx2v lion nanovllm"
    ),
    "seventh": (
        "protenix fox nemo trident nanogpt chitu olmo veomni vortex softsplat sam kmeans "
        "flashoptim efficientvit equitriton whisper turbodiffusion"
    ),
}
# These compile for long at each new shape, or loop over time.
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


def calls_of(draw):
    found = {
        name: call
        for library in DRAWS[draw].split()
        for name, call in vars(import_module(f"benchmarks.first_call.with_{library}")).items()
        if name.startswith(f"{library}_")
    }
    return {name: found[name] for name in (*SLOWEST, *found) if name in found}


CALLS = {name: call for draw in DRAWS for name, call in calls_of(draw).items()}
AGAINST_OPS = {name: call for name, call in vars(against_ops).items() if name.startswith("op_")}
