"""Call kernels before and after real fixes, and count the faults that refops and `assert_close` catch.

FOLDER holds a clone of each repository that the files in_*.py name. It needs a GPU, and Triton, einops, PyYAML
and transformers. A fault is caught if a check fails before its fix that does not fail after it, or only by a tenth as
much.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.real_faults.calls import FIXES
from benchmarks.real_faults.trees import checked_out
from benchmarks.sharing import ENVIRONMENT

MENDED = 1 / 10  # of an error may be left after the fix, where another fault remains


def launch(name, side, skip, options):
    """Runs one call, with its output in OUT/NAME.SIDE.txt. Its record lacks "failing" if it did not finish."""
    fix, record = FIXES[name], options.out / f"{name}.{side}.json"
    tree = checked_out(fix, fix.commit + "^" * (side == "before"), options)
    environment = ENVIRONMENT | os.environ | {"PYTHONPATH": os.pathsep.join([str(tree), *sys.path])}
    record.unlink(missing_ok=True)
    found = {}
    for with_the_peer in (True, False):
        job = {"name": name, "record": str(record), "skip": skip, "with_the_peer": with_the_peer}
        job["seconds"] = options.timeout
        command = [sys.executable, "-u", "-m", "benchmarks.real_faults.subject", json.dumps(job)]
        with record.with_suffix(".txt").open("w") as log:
            try:
                subprocess.run(command, env=environment, stdout=log, stderr=log, timeout=options.timeout)
                has_ended = True
            except subprocess.TimeoutExpired:
                has_ended = False
        found = json.loads(record.read_text()) if record.exists() else {}
        if "failing" in found or not has_ended or any(found.get("peer", {"": True}).values()):
            break
    return found


def mended(before, after):
    """The checks that fail before the fix, and that it has mended."""

    def is_mended(case, quantity, kind):
        if after["reached"] is not None and case not in after["reached"]:  # that run was interrupted before it
            return False
        error, left = (side["errors"].get(f"{case} {quantity}", 0) for side in (before, after))
        return [case, quantity, kind] not in after["failing"] or left < MENDED * error

    return [check for check in before["failing"] if is_mended(*check)]


def measure(name, options):
    before = launch(name, "before", [], options)
    has_a_giant_fault = any(case.startswith("giant") for case, *_ in before.get("failing", []))
    after = launch(name, "after", [] if has_a_giant_fault else ["giant"], options)  # each has to wait for that case
    row = {"caught": False, "first": False, "findings after": bool(after.get("findings"))}
    for peer in ("defaults", "loose"):
        passed_before, passes_after = (side.get("peer", {}).get(peer) for side in (before, after))
        row |= {peer: passed_before is False and passes_after, f"{peer} fails after": passes_after is False}
    if "failing" not in before or "failing" not in after:
        outcome = "NO VERDICT"
    elif checks := mended(before, after):
        row |= {"caught": True, "first": before["findings"][0] in checks}
        outcome = f"caught{' first' * row['first']} by {checks[0][0]}/{checks[0][1]} and {len(checks) - 1} more"
    else:
        outcome = "MISSED"
    if before.get("reached") or after.get("reached"):
        outcome += ", interrupted"
    peers = " ".join(peer for peer in ("defaults", "loose") if row[peer]) or "neither"
    print(f"{name:<48}{before.get('seconds', 0):>4} s  {outcome}; assert_close: {peers}", flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_faults", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("names", nargs="*", metavar="NAME", help="fixes (all)")
    parser.add_argument("--skip", type=int, default=0, metavar="N", help="leave out the first N of the seeded order")
    parser.add_argument("--count", type=int, default=len(FIXES), metavar="N")
    parser.add_argument("--workers", type=int, default=14, metavar="N")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="the limit for each call")
    parser.add_argument("--out", type=Path, default=Path("build/real_faults"), metavar="FOLDER")
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - set(FIXES):
        parser.error(f"{unknown.pop()} is none of: {', '.join(FIXES)}")
    names = (options.names or list(FIXES))[options.skip :][: options.count]
    options.out.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(options.workers) as pool:
        rows = list(pool.map(lambda name: measure(name, options), names))
    total = {key: sum(bool(row[key]) for row in rows) for key in rows[0]}
    print(f"Of {len(rows)} faults, refops catches {total['caught']}, and {total['first']} with its first finding.")
    print(f"It has findings in {total['findings after']} after the fix, which may be other faults.")
    for peer, title in (("defaults", "at its defaults"), ("loose", "at 1e-2")):
        print(f"assert_close {title} catches {total[peer]}, and fails {total[f'{peer} fails after']} after the fix.")


if __name__ == "__main__":
    main()
