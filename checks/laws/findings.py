"""How a law's findings and gaps are worded."""

from typing import NamedTuple

from checks.core.errors import first_line
from checks.core.result import Observation
from checks.core.words import Law, Quantity

_LONGEST_REASON = 200  # characters


class Found(NamedTuple):
    law: Law
    quantity: Quantity
    seen: Observation
    has_several_suspects: bool = False  # of a fault


def broken(law: Law, message: str, seen: Observation) -> Observation:
    """A finding that names its law."""
    message = f"{law.is_broken} {message.replace(f'{law.is_broken} ', '')}"
    return seen.but(message=message, symptom=law, at=(), gradients=(), sensitivity=0.0, accuracy={})


def reason_of(error: Exception) -> str:
    """Its first sentence."""
    return first_line(error).partition(". ")[0][:_LONGEST_REASON]


def not_checked(what: str, error: Exception) -> Observation:
    reason = reason_of(error)
    return Observation.remark(f"Not checked: {what}. {reason[0].upper()}{reason[1:].removesuffix('.')}.")
