"""Known findings: a TOML file that the user owns."""

import dataclasses
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from checks.core.arguments import find_op
from checks.core.case import matches, parse_cases
from checks.core.devices import parse_device
from checks.core.errors import UsageError, unknown
from checks.core.formats import parse_dtype
from checks.core.result import Result
from checks.core.words import QUANTITIES_OF_ORDER, Kind, Verdict
from checks.report.files import parsed, read_text

VERSION = 1
_WHAT = "a TOML file of known findings"
KINDS = [kind for kind in Kind if kind not in (Kind.NONE, Kind.INTERNAL)]  # a failure of refops cannot be waived


def _choice(what: str, choices: Sequence[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.strip().lower() not in choices:
            raise unknown(what, text, choices)
        return text.strip().lower()

    return parse


def _any_name(text: str) -> str:
    try:
        return find_op(text).name
    except UsageError:
        return text.strip().lower()


# The first five say where a finding is, the last two what it is.
_KEYS: dict[str, Callable[[str], str]] = {
    "op": lambda text: find_op(text).name,
    "subject": lambda text: text.strip().lower(),
    "device": lambda text: " vs ".join(sorted(map(parse_device, text.lower().split(" vs ")))),
    "dtype": parse_dtype,
    "quantity": _choice("quantity", QUANTITIES_OF_ORDER[2]),
    "case": lambda text: parse_cases([text])[0],
    "kind": _choice("kind", KINDS),
}


@dataclasses.dataclass(frozen=True)
class KnownFinding:
    where: str
    reason: str
    wanted: Mapping[str, Sequence[str]]

    def covers(self, result: Result) -> bool:
        """Whether this check is one that the entry is about."""
        if not {result.op.lower(), result.kernel.lower()} & set(self.wanted["op"]):
            return False
        fields = {key: values for key, values in self.wanted.items() if key not in ("op", "case", "kind")}
        in_case = "case" not in self.wanted or matches(result.case, self.wanted["case"])
        return in_case and all(getattr(result, key).lower() in values for key, values in fields.items())

    def excuses(self, result: Result) -> bool:
        return self.covers(result) and result.kind in self.wanted.get("kind", KINDS)


def load(path: str, names_ops: bool = True) -> list[KnownFinding]:
    """Unless it `names_ops`, `op` may also be the name of the user's own reference or problem."""
    text = read_text(path, _WHAT)
    keys = _KEYS if names_ops else _KEYS | {"op": _any_name}
    try:
        # [[Finding]] and [[finding]] are one list, and must stay in order.
        data = parsed(tomllib.loads, re.sub(r"(?im)^(\s*)\[\[\s*finding\s*\]\]", r"\1[[finding]]", text), path, _WHAT)
    except tomllib.TOMLDecodeError as error:
        last = f"at line {len(text.splitlines())}"
        raise UsageError(f"{path} is not valid TOML: {str(error).replace('at end of document', last)}.") from None
    data = {key.lower(): value for key, value in data.items()}
    if data.get("version", VERSION) != VERSION:
        remedy = f"Write version = {VERSION}, without quotes, or upgrade refops."
        raise UsageError(f"{path} has version {data['version']!r}; this refops reads version {VERSION}. {remedy}")
    lines, tables = text.lower().split("\n"), data.get("finding", [])
    for key in data:
        if key != "version" and not (key == "finding" and isinstance(tables, list)):
            line = (_lines_matching(rf"[\s\[]*{re.escape(key)}", lines) or [1])[0]
            raise UsageError(f"{path}, line {line}: unexpected {key!r}. Start each entry with [[finding]].")
    starts = _lines_matching(r"\s*\[\[\s*finding", lines)
    return [
        _entry(table, f"{path}, line {starts[i] if i < len(starts) else 1}", keys) for i, table in enumerate(tables)
    ]


def _lines_matching(pattern: str, lines: Sequence[str]) -> list[int]:
    return [number for number, line in enumerate(lines, 1) if re.match(pattern, line)]


def _entry(table: Any, where: str, keys: Mapping[str, Callable[[str], str]]) -> KnownFinding:
    try:
        if not isinstance(table, dict):
            raise UsageError("start each entry with [[finding]].")
        fields = {key.lower(): value for key, value in table.items()}
        reason = fields.pop("reason", "")
        wanted = {}
        for key, value in fields.items():
            if key not in keys:
                raise unknown("key", key, [*keys, "reason"])
            values = value if isinstance(value, list) else [value]
            if not values or not all(isinstance(one, str) for one in values):
                raise UsageError(f"{key} must be text in quotes, or a list of such.")
            wanted[key] = [keys[key](one) for one in values]
        if not isinstance(reason, str) or not reason.strip() or "op" not in wanted:
            raise UsageError('each entry needs op = "..." and reason = "...".')
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    return KnownFinding(where, reason.strip(), wanted)


def apply(entries: Sequence[KnownFinding], results: Sequence[Result]) -> tuple[list[Result], list[KnownFinding]]:
    """The results with their reasons, and the stale entries: those whose checks ran and found no such thing."""
    used: set[int] = set()
    marked = []
    for result in results:
        found = [e for e in entries if e.excuses(result)] if result._is_fault or result.verdict == Verdict.NOTE else []
        used.update(map(id, found))
        marked.append(dataclasses.replace(result, known=found[0].reason) if found else result)
    ran = [r for r in results if r.verdict != Verdict.UNSUPPORTED]
    return marked, [entry for entry in entries if id(entry) not in used and any(map(entry.covers, ran))]
