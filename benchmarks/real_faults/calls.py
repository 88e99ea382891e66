"""Every fix by its name, in a seeded order, so that any stretch of them is a fair draw."""

import random
from importlib import import_module

from benchmarks.real_faults.fixes import Fix

LIBRARIES = ("attorch", "cce", "conch", "fla", "flash_attention", "liger", "mamba")
_MODULES = [import_module(f"benchmarks.real_faults.in_{library}") for library in LIBRARIES]
_FOUND = {name: fix for module in _MODULES for name, fix in vars(module).items() if isinstance(fix, Fix)}
FIXES = {name: _FOUND[name] for name in random.Random(0).sample(sorted(_FOUND), len(_FOUND))}
