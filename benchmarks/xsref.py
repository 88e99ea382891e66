"""The exact forms of refops' ops against the tables of scipy/xsref, which hold SciPy's test inputs and their results.

python -m benchmarks.xsref <xsref>/src/xsref/tables/scipy_special_tests

It needs pyarrow. Where a result is more than 1 ULP from the table's, mpmath decides who is right. The exit status is 1
if it is not refops. None of these ops takes complex numbers, so the complex tables are left out.
"""

import collections
import pathlib
import sys

import mpmath as mp
import numpy as np
from pyarrow import parquet

import refops
from refops.toolkit import declaration_of
from tests.references.exact import exact_results
from tests.references.formulas import FORMULAS

OTHER_NAMES = {"expit": "sigmoid", "log_expit": "log_sigmoid", "gammaln": "lgamma"}
BITS = 2400  # enough for 1 - x at any float64 x
AGREES, WRONG_TABLE, WRONG = "Within 1 ULP", "Table wrong", "refops not confirmed"


def is_within_an_ulp(found, due):
    """In the dtype of the table."""
    with np.errstate(all="ignore"):
        rounded = due.dtype.type(found)
        return rounded == due or np.isnan(found) and np.isnan(due) or abs(found - float(due)) <= np.spacing(abs(due))


def by_mpmath(op, row):
    """None at a pole, and for arguments that are not finite."""
    if not np.isfinite(row).all():
        return None
    try:
        with mp.workprec(BITS):
            value = FORMULAS[op.name](*map(mp.mpf, row), **declaration_of(op).defaults)
    except (ValueError, ZeroDivisionError):
        return None
    return np.float64(value) if isinstance(value, mp.mpf) and mp.isfinite(value) else None


def verdict_of(op, row, found, tabled):
    if is_within_an_ulp(found, tabled):
        return AGREES
    due = by_mpmath(op, row)
    return WRONG_TABLE if due is not None and is_within_an_ulp(found, due) else WRONG


def check(op, inputs):
    """The verdicts on one table, and a line for each row that does not agree."""
    arrays = [column.to_numpy().astype(float) for column in parquet.read_table(inputs).columns]
    tabled = parquet.read_table(inputs.with_name(inputs.name.replace("In_", "Out_")))["out0"].to_numpy()
    known = exact_results(op, *arrays)
    verdicts, lines = collections.Counter(), []
    for found, is_known, due, *row in zip(known.nearest, known.is_known, tabled, *arrays, strict=True):
        verdict = verdict_of(op, row, found, due) if is_known else WRONG
        verdicts[verdict] += 1
        if verdict != AGREES:
            lines.append(f"{verdict}: {op.name}({', '.join(map(str, row))}) is {found}, and {due} in {inputs.name}")
    return verdicts, lines


def main(folder):
    kinds, total, lines = (AGREES, WRONG_TABLE, WRONG), collections.Counter(), []
    print("| Table | Op |", *(f"{kind} |" for kind in kinds))
    print("|---|---|" + "--:|" * len(kinds))
    for tables in sorted(folder.iterdir()):
        if op := refops.OPS.get(OTHER_NAMES.get(tables.name, tables.name)):
            verdicts = collections.Counter()
            for inputs in sorted(tables.glob("In_[df]*.parquet")):
                own_verdicts, own_lines = check(op, inputs)
                verdicts, lines = verdicts + own_verdicts, lines + own_lines
            total += verdicts
            print(f"| {tables.name} | {op.name} |", *(f"{verdicts[kind]:,} |" for kind in kinds), flush=True)
    print("| All | |", *(f"{total[kind]:,} |" for kind in kinds))
    print("", *lines, sep="\n")
    return int(total[WRONG] > 0 or not total)


if __name__ == "__main__":
    sys.exit(main(pathlib.Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
