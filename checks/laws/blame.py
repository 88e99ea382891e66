"""Which hand-written rule breaks a law, and in which of its branches."""

import contextlib
import linecache
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from checks.core.words import Law, Quantity
from checks.frameworks.transforms import Part, Written
from checks.program.step import Frame

_OF_THE_VALUE = (Part.FORWARD, Part.FORWARD_MODE, Part.EAGER, Part.LOWERING)
_OF_THE_QUANTITY = {
    Quantity.VALUE: _OF_THE_VALUE,
    Quantity.GRAD: (Part.BACKWARD, Part.FORWARD_MODE, Part.TRANSPOSE, Part.FORWARD),
    Quantity.JVP: (Part.FORWARD_MODE,),
}
_OF_THE_LAW = {
    Law.BATCHING: (Part.BATCHING,),
    Law.SHARDING: (Part.PARTITIONING,),
    Law.STAGING: (Part.EAGER, Part.LOWERING),
}
_MOST_NAMED = 4  # suspects in a finding


def suspects(written: Sequence[Written], law: Law, quantity: Quantity) -> list[Written]:
    """The parts that are there for this law's transformation, or else those that compute this quantity."""
    for parts in (_OF_THE_LAW.get(law, ()), _OF_THE_QUANTITY[quantity]):
        if found := [one for one in written if one.part in parts]:
            is_linear_part = law is Law.LINEARITY  # a forward rule never sees a cotangent
            return [one for one in found if not (is_linear_part and one.part is Part.FORWARD)]
    return []


class _Instruction(NamedTuple):
    """Of Python's bytecode. One line may hold several branches."""

    function: Frame
    line: int
    offset: int


def _run_by(action: Callable[[], Any], functions: Collection[Frame]) -> list[_Instruction]:
    """What an action runs of these functions, in order. It may raise."""
    found: dict[_Instruction, None] = {}

    def follow(frame: Any, event: str, argument: Any) -> Any:
        function = frame.f_code.co_filename, frame.f_code.co_firstlineno
        if function not in functions:
            return None
        frame.f_trace_opcodes = True
        found[_Instruction(function, frame.f_lineno, frame.f_lasti)] = None
        return follow

    before = sys.gettrace()
    sys.settrace(follow)
    try:
        with contextlib.suppress(Exception):
            action()
    finally:
        sys.settrace(before)
    return list(found)


def branch_taken(
    written: Sequence[Written], wrong: Callable[[], Any], right: Sequence[Callable[[], Any]]
) -> tuple[Written, Frame] | None:
    """The first line on which only the wrong way runs something, in a part that a right way enters too."""
    parts = {one.place: one for one in written}
    usual = {instruction for action in right for instruction in _run_by(action, parts)}
    entered = {instruction.function for instruction in usual}
    for instruction in _run_by(wrong, parts):
        if instruction not in usual and instruction.function in entered:
            return parts[instruction.function], (instruction.function[0], instruction.line)
    return None


def sentences(found: Sequence[Written], branch: tuple[Written, Frame] | None) -> tuple[str, ...]:
    if branch:
        part, (file, line) = branch
        code = linecache.getline(file, line).strip()
        return (f"Located in {part}. Only this way takes its branch at line {line}:", f"  {code}")[: 2 if code else 1]
    if not found:
        return ()
    more = f" and {len(found) - _MOST_NAMED} more" if len(found) > _MOST_NAMED else ""
    return (f"It concerns {'; '.join(map(str, found[:_MOST_NAMED]))}{more}.",)
