"""How many faults of a parallel model `compare` names by layer and rank, and whether it passes sound ones.

python -m benchmarks.whole_models.on_ranks torch|jax 2|4 [second] [float32] [bfloat16] [names of cases]

The ranks are gloo's processes or JAX's CPU devices.
"""

import sys

import jax

from benchmarks.ranks.pool import Pool
from benchmarks.whole_models import scoring


def outcome_of(found, case, is_sound):
    outcome = scoring.outcome_of(found, case, is_sound)
    rank = getattr(case, "rank", None)  # JAX's cases name none
    if outcome == "named" and rank is not None and f"rank {rank}" not in found.origin.message:
        return "OTHER RANK"
    return outcome


def on_one_rank(words):
    import torch

    is_first = torch.distributed.get_rank() == 0
    return scoring.score("on_ranks", words, outcome_of, is_first)


def main(framework, size, *words):
    if framework == "torch":
        with Pool(int(size), seconds=3600) as pool:
            first, *others = pool.run(on_one_rank, words)
        print("The ranks agree." if all(other == first for other in others) else "THE RANKS DISAGREE.")
    else:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", int(size))
        scoring.score("in_jax", words, outcome_of)


if __name__ == "__main__":
    main(*sys.argv[1:])
