"""The record of one fix commit, and the decorator that makes it from a call."""

import dataclasses
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Fix:
    repository: str  # the name of its clone
    package: str  # the path of the importable package in it
    commit: str
    fault: str
    call: Callable  # gets `verify`, and returns its report


def fixed_in(repository, package, commit, fault):
    return lambda call: Fix(repository, package, commit, fault, call)
