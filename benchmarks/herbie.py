"""`digits` on the Hamming expressions of Herbie's benchmarks, and on the repairs that Herbie lists for them.

    python -m benchmarks.herbie herbie/bench/hamming

Each expression becomes JAX code with one step to a line. Every bad input is confirmed by mpmath.
"""

import argparse
import functools
import linecache
import math
import operator
import pathlib
import re
import time

import jax
import jax.numpy as jnp
import mpmath
import numpy as np

import checks

INFIX = {"+", "-", "*", "/"}
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
IN_JAX = {"fabs": "abs", "fmin": "minimum", "pow": "power", "atan": "arctan", "atan2": "arctan2"}
IN_MPMATH = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "pow": mpmath.power},
    **{"fmin": min, "fma": lambda a, b, c: a * b + c, "copysign": lambda a, b: abs(a) * (-1 if b < 0 else 1)},
    "cbrt": lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)),
}


def parse(text):
    """Nested lists of words."""
    stack = [[]]
    for token in re.findall(r'"[^"]*"|[()\[\]]|[^\s()\[\]]+', re.sub(r";.*", "", text)):
        if token in "([":
            stack.append([])
        elif token in ")]":
            stack[-2].append(stack.pop())
        else:
            stack[-1].append(token)
    return stack[0]


def in_jax(name, arguments, body, condition):
    """Outside its precondition the function gives NaN, so that it has no truth there."""
    lines = []

    def step(code):
        lines.append(f"    v{len(lines)} = {code}\n")
        return f"v{len(lines) - 1}"

    def emit(node, names):
        if isinstance(node, str):
            return names.get(node) or repr(float(node))
        head, *rest = node
        if head == "let":
            return emit(rest[1], names | {key: emit(value, names) for key, value in rest[0]})
        given = [emit(one, names) for one in rest]
        if head in ORDERS:
            return step(" & ".join(f"({a} {head} {b})" for a, b in zip(given, given[1:], strict=False)))
        if head in INFIX or head == "and":
            return step(
                f" {head.replace('and', '&')} ".join(given) if len(given) > 1 or head != "-" else f"-{given[0]}"
            )
        if head == "fma":  # JAX has none, though XLA may fuse the two
            return step("{} * {} + {}".format(*given))
        return step(f"jnp.{IN_JAX.get(head, head.replace('if', 'where'))}({', '.join(given)})")

    names = {one: one for one in arguments}
    result = emit(body, names)
    if condition:
        result = step(f"jnp.where({emit(condition, names)}, {result}, jnp.nan)")
    source, file = [f"def f({', '.join(arguments)}):\n", *lines, f"    return {result}\n"], f"<{name}>"
    linecache.cache[file] = (0, None, source, file)
    exec(compile("".join(source), file, "exec"), scope := {"jnp": jnp})
    return scope["f"]


def in_mpmath(node, names):
    if isinstance(node, str):
        return names[node] if node in names else mpmath.mpf(float(node))
    head, *rest = node
    if head == "let":
        return in_mpmath(rest[1], names | {key: in_mpmath(value, names) for key, value in rest[0]})
    if head == "if":
        return in_mpmath(rest[1 if in_mpmath(rest[0], names) else 2], names)
    given = [in_mpmath(one, names) for one in rest]
    if head in ORDERS:
        return all(map(ORDERS[head], given, given[1:]))
    if head in INFIX:
        return functools.reduce(IN_MPMATH[head], given if len(given) > 1 or head != "-" else [0, *given])
    return (IN_MPMATH.get(head) or getattr(mpmath, head))(*given)


def is_confirmed(function, arguments, body, found):
    point = np.atleast_1d(found.worst_input)
    with jax.enable_x64(True):
        actual = float(jax.jit(function)(*(np.full(512, x) for x in point))[0])
    with mpmath.workprec(8000):
        truth = in_mpmath(body, dict(zip(arguments, map(mpmath.mpf, point), strict=True))).real  # of the root of a zero
        return not abs(actual - truth) < min(found.ulp / 2, 2.0**50) * math.ulp(float(truth))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--order", type=int, default=1)
    options = parser.parse_args()
    checks.digits(lambda x: x + 1, 1.0)  # JAX starts
    times, counts = [], dict.fromkeys(["originals", "unstable", "step named", "repairs", "stable", "confirmed"], 0)
    for path in sorted(options.folder.glob("*.fpcore")):
        for _, arguments, *rest in parse(path.read_text(encoding="utf-8")):
            pairs = list(zip(rest[:-1:2], rest[1::2], strict=True))
            name, condition = dict(pairs)[":name"].strip('"'), dict(pairs).get(":pre")
            for number, body in enumerate([rest[-1], *(value[-1] for key, value in pairs if key == ":alt")]):
                function, start = in_jax(f"{name} {number}", arguments, body, condition), time.process_time()
                found = checks.digits(function, *[1.0] * len(arguments), order=options.order)
                times.append(time.process_time() - start)
                is_real = not found.stable and is_confirmed(function, arguments, body, found)
                origins = [one.origin for one in (found, *found.also) if one.origin]
                if number:
                    marks = {"repairs": True, "stable": found.stable, "confirmed": is_real}
                else:
                    is_named = any("magnifies" in origin.message for origin in origins)
                    marks = {"originals": True, "unstable": is_real, "step named": is_named}
                counts |= {key: counts[key] + mark for key, mark in marks.items()}
                verdict = "stable" if found.stable else "unstable" if is_real else "NOT CONFIRMED"
                print(
                    f"{f'  repair {number}' if number else name:36}{verdict:10}{found.ulp:8.2g} ULP {times[-1]:4.1f} s",
                    end="",
                )
                print("".join(f"  {one.primitive}: {one.message}" for one in origins[:1]))
    print(", ".join(f"{count} {key}" for key, count in counts.items()))
    print(f"Seconds of processor time: median {np.median(times):.2f}, most {max(times):.2f}")


if __name__ == "__main__":
    main()
