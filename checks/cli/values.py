"""Reads the text that was given to a flag."""

import ast
import json
import math
import re
from collections.abc import Sequence
from typing import Any

from checks.core.errors import UsageError

# Python's parser raises the last two for text that is nested too deeply.
_UNREADABLE = (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError)


def read_words(values: Sequence[str], flag: str) -> list[str]:
    words = [word for value in values for word in re.split(r"[,\s]+", value) if word]
    if values and not words:
        raise UsageError(f"--{flag} is empty. Give it a value or leave it out.")
    return list(dict.fromkeys(words))


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Name):
        words = {"inf": math.inf, "true": True, "false": False}
        return words.get(node.id.lower(), node.id)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_value(node.operand)
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "range":
        return range(*map(ast.literal_eval, node.args))
    return ast.literal_eval(node)


def read_sizes(text: str) -> dict[str, Any]:
    try:
        node: Any = ast.parse(text.strip().removeprefix("sizes="), mode="eval").body
        return {_value(name): _value(own) for name, own in zip(node.keys, node.values, strict=True)}
    except _UNREADABLE:
        example = "{'K': (64, 128), 'T': range(16, 8193, 16)}"
        raise UsageError(f'Cannot read --sizes {text!r}. Write it like "{example}".') from None


def read_configs(text: str) -> Any:
    """A word stays as it is."""
    text = text.strip().removeprefix("configs=")
    try:
        return ast.literal_eval(text) if text.startswith("{") else text
    except _UNREADABLE:
        example = "{'my_kernel': 'BLOCK=128, num_warps=4'}"
        raise UsageError(f'Cannot read --configs {text!r}. Give all, or write it like "{example}".') from None


def read_writes(given: Sequence[str]) -> tuple[str | int, ...]:
    """Also as the list that a report prints."""
    words = [
        word.strip("\"'")
        for word in read_words([re.sub(r"^(writes=)?\[(.*)\]$", r"\2", one) for one in given], "writes")
    ]
    return tuple(int(word) if word.isdecimal() else word for word in words)


def read_params(text: str) -> dict[str, Any]:
    try:
        if text.strip().startswith("{"):
            return dict(json.loads(text) if '"' in text else ast.literal_eval(text))
        call: Any = ast.parse(f"f({text})", mode="eval").body
        if call.args or not all(keyword.arg for keyword in call.keywords):
            raise ValueError
        return {keyword.arg: _value(keyword.value) for keyword in call.keywords}
    except _UNREADABLE:
        raise UsageError(f'Cannot read --params {text!r}. Write it like "axis=-1, keepdims=True".') from None


def read_shapes(text: str) -> Any:
    try:
        found = ast.literal_eval(re.sub(r"(?<=\d)x(?=\d)", ",", text))
    except _UNREADABLE:
        raise UsageError(f'Cannot read --shapes {text!r}. Write it like "(4, 128)" or "[(4, 128), (128,)]".') from None
    return (found,) if isinstance(found, int) else found


def read_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"Cannot read --shard {text!r}. Write it like 1/4; the parts count from 1.")
    return int(match[1]), int(match[2])
