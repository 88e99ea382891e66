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
    parts: tuple[str, ...] = ()  # the paths in the package that are needed, where the whole would import too much
    stand_ins: dict[str, str] = dataclasses.field(default_factory=dict)  # sources, by their paths from the package


def fixed_in(repository, package, commit, fault, **excerpt):
    return lambda call: Fix(repository, package, commit, fault, call, **excerpt)
