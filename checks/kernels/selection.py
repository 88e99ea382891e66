"""Holds a run to the cases that were asked for by name."""

from collections.abc import Collection

from checks.core.call import the_reference
from checks.core.case import SIZE_FAMILIES, families_of, matches
from checks.core.errors import OutsideDomain, UsageError, unknown
from checks.core.result import Observation, Result
from checks.core.words import Quantity
from checks.kernels.job import Job

NO_SUCH_FAMILY = "no such family"  # a symptom
_MOST_LISTED = 12  # names of cases in a message


def require_possible(wanted: str, pinned: bool, names: Collection[str]) -> None:
    """For a request that matched none of `names`. It is an error, unless it is a family that some ops do not have."""
    if pinned and families_of(wanted) & SIZE_FAMILIES:
        raise UsageError(f"The case {wanted!r} cannot run with pinned shapes. Leave out the shapes, or this case.")
    if "." in wanted:
        alike = [name for name in names if families_of(name) == families_of(wanted)][:_MOST_LISTED]
        raise unknown("case", wanted, names, f"Choose from {', '.join(alike)}" if alike else "Name a family of cases")


def gaps(job: Job) -> list[Result]:
    """A result for each requested family that this reference does not have. Raises for a case that cannot run."""
    found, suite = [], job.suite
    for wanted in job.only:
        try:
            if next(suite.cases([wanted]), None):
                continue
        except OutsideDomain:  # the run will say so
            continue
        if families_of(wanted) & SIZE_FAMILIES and any(matches(name, [wanted]) for name in suite.names([wanted])):
            raise UsageError(
                f"{the_reference(job.truth.name)} refuses the shapes of the case {wanted!r}. Leave it out."
            )
        require_possible(wanted, bool(suite.pinned), suite.names())
        seen = Observation.unsupported(f"It has no case of the family {wanted!r}.").but(symptom=NO_SUCH_FAMILY)
        found.append(job.topic.result("", Quantity.VALUE, job.devices[0], seen))
    return found
