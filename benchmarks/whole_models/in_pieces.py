"""How many faults of a model that runs in pieces `compare` names by their layer, and whether it passes sound ones.

python -m benchmarks.whole_models.in_pieces [float32] [bfloat16] [names of cases]
"""

import sys

from benchmarks.whole_models import faults_in_pieces, scoring

if __name__ == "__main__":
    scoring.score(faults_in_pieces, sys.argv[1:])
