"""Every fix by its name, draw by draw and each in a seeded order, so that any stretch of a draw is a fair one."""

import random
from importlib import import_module

from benchmarks.real_faults.fixes import Fix

DRAWS = (
    ("attorch", "cce", "conch", "fla", "flash_attention", "liger", "mamba"),
    ("flag_gems", "lightllm", "lmdeploy", "torchao", "transformer_engine", "unsloth", "xformers"),
    (
        "axolotl",
        "batch_invariant_ops",
        "bitsandbytes",
        "fla_more",
        "flag_attention",
        "flag_gems_more",
        "generative_recommenders",
        "lightllm_more",
        "lightx2v",
        "lmdeploy_more",
        "specforge",
        "torchao_more",
        "torchtitan",
        "xtuner",
    ),
)


def _shuffled(libraries):
    modules = [import_module(f"benchmarks.real_faults.in_{library}") for library in libraries]
    found = {name: fix for module in modules for name, fix in vars(module).items() if isinstance(fix, Fix)}
    return {name: found[name] for name in random.Random(0).sample(sorted(found), len(found))}


FIXES = {name: fix for libraries in DRAWS for name, fix in _shuffled(libraries).items()}
