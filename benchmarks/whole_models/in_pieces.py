"""How many faults of a model that runs in pieces `compare` names by their layer, and whether it passes sound ones.

python -m benchmarks.whole_models.in_pieces [second] [float32] [bfloat16] [names of cases]
"""

import sys

from benchmarks.whole_models import scoring

if __name__ == "__main__":
    scoring.score("in_pieces", sys.argv[1:])
