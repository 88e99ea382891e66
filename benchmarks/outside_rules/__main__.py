"""Run `checks.assert_gradients` on public functions of other libraries, and count what it says.

Their gradients are presumed right, so each outcome but "ok" is a false alarm unless it proves to be a real fault. For
all libraries: `pip install optax lineax optimistix diffrax jaxlie equinox flax torch expecttest hypothesis`.
"""

import argparse
import fnmatch
import json
import os
from collections import Counter
from pathlib import Path

from benchmarks.outside_rules.libraries import LIBRARIES, library_of, subjects_of
from benchmarks.outside_rules.subject import Missing
from benchmarks.outside_rules.workers import records

ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
WITHOUT_A_GPU = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}


def names_in(libraries, part):
    """The names of these libraries' subjects, in one part or in all. Prints which libraries are missing."""
    for library in libraries:
        try:
            subjects = subjects_of(library)
        except Missing as error:
            print(f"{library} is missing: {error}")
            continue
        for place, subject in enumerate(subjects.values()):
            if part in (None, place % 2 if subject.part is None else subject.part):
                yield subject.name


def print_totals(found):
    print()
    groups = {library: [record for record in found if record["library"] == library] for library in LIBRARIES}
    for label, group in (groups | {"all": found}).items():
        if group:
            counts = Counter(record["outcome"] for record in group)
            outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
            print(f"{label:<14}{len(group):>4} in {sum(record['seconds'] for record in group):5.0f} s: {outcomes}")
    for outcome in sorted({record["outcome"] for record in found} - {"ok"}):
        names = sorted(record["name"] for record in found if record["outcome"] == outcome)
        print(f"\n{outcome}:", *names, sep="\n  ")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.outside_rules", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="subjects, or patterns like 'torch.linalg.*' (all)")
    parser.add_argument("--library", nargs="+", action="extend", choices=LIBRARIES, help="only these libraries")
    parser.add_argument("--part", type=int, choices=[0, 1, 2], help="only one of three separate sets of subjects")
    parser.add_argument("--order", type=int, choices=[1, 2], default=1, help="the highest derivative to check")
    parser.add_argument("--workers", type=int, default=1, metavar="N")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="the limit for each subject")
    parser.add_argument("--out", type=Path, default=Path("build/outside_rules.jsonl"), help="records are appended here")
    parser.add_argument("--list", action="store_true", help="only print the names")
    parser.add_argument("--validate", action="store_true", help="without refops: are values and gradients finite?")
    options = parser.parse_intermixed_args()
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    os.environ.update(ENVIRONMENT | (WITHOUT_A_GPU if options.device == "cpu" else {}))  # the workers inherit it

    try:
        named = [library_of(pattern) for pattern in options.names]
    except KeyError:  # a pattern that may match in any library
        named = []
    names = list(names_in(dict.fromkeys(options.library or named or LIBRARIES), options.part))
    if options.names:
        for pattern in options.names:
            if not fnmatch.filter(names, pattern):
                print(f"{pattern} is missing: it matches none of the chosen subjects, which --list shows.")
        names = [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in options.names)]
    if options.list:
        print(*names, sep="\n")
        return

    found, setting = [], {"order": options.order, "device": options.device, "validate": options.validate}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("a") as out:
        for record in records(names, options):
            found.append(record)
            print(json.dumps(record | setting), file=out, flush=True)
            print(f"{record['seconds']:6.1f} s  {record['outcome']:<12}{record['name']}", flush=True)
    print_totals(found)


if __name__ == "__main__":
    main()
