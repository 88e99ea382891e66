"""Switches each allowance off in turn, and lists the sound subjects that then fail. One that none needs can go.

python -m benchmarks.allowances              the sound twins of the corpus
python -m benchmarks.allowances TESTS ...    whatever passes in these tests

Each judgement that has needed an allowance is made again without it, so one pass over the subjects is enough.
"""

import collections
import concurrent.futures
import multiprocessing
import os
import sys
import warnings
from unittest import mock

import pytest

from checks.cli.running import usable_cores
from checks.core.words import Verdict
from checks.judge import allowances, verdict

EXAMPLES_SHOWN = 3


def watching(notice):
    """`notice` gets the name of each allowance without which a judgement on the host would have failed."""
    judge = verdict._on_the_host

    def judge_without_each(actual, expected):
        found = judge(actual, expected)
        if found.verdict is not Verdict.FAIL and not expected.case.extreme:
            for name in found.allowances:
                others = [one for one in allowances.ALLOWANCES if one.name != name]
                with mock.patch.object(allowances, "ALLOWANCES", others):
                    if judge(actual, expected).verdict is Verdict.FAIL:
                        notice(name)
        return found

    return mock.patch.object(verdict, "_on_the_host", judge_without_each)


def needed_by_a_twin(index):
    from corpus import ENTRIES

    warnings.simplefilter("ignore")
    needed, entry = set(), ENTRIES[index]
    with watching(needed.add):
        if not entry.check(entry.sound).ok:
            print(f"FALSE ALARM {entry.name}", flush=True)
    return [(name, entry.name) for name in needed]


def needed_by_the_twins():
    from corpus import ENTRIES

    os.environ["OMP_NUM_THREADS"] = "1"
    with concurrent.futures.ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        return [pair for pairs in pool.map(needed_by_a_twin, range(len(ENTRIES))) for pair in pairs]


def needed_in_tests(arguments):
    pairs = set()
    with watching(lambda name: pairs.add((name, os.environ["PYTEST_CURRENT_TEST"].partition("::")[2]))):
        pytest.main(["-q", *arguments])
    return sorted(pairs)


def main():
    subjects = collections.defaultdict(list)
    for name, subject in needed_in_tests(sys.argv[1:]) if sys.argv[1:] else needed_by_the_twins():
        subjects[name].append(subject)
    for one in allowances.ALLOWANCES:
        if one.of_elements or one.of_arrays:
            print(f"{one.name}: {len(subjects[one.name])}", *subjects[one.name][:EXAMPLES_SHOWN], sep="\n    ")


if __name__ == "__main__":
    main()
