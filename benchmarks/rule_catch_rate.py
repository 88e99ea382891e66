"""Faulty rules caught and sound twins passed: `checks.assert_gradients`, beside the frameworks' own checkers.

python -m benchmarks.rule_catch_rate [--device cpu|gpu] [--peers] [--only-peers] [--show] [NAME ...]

A name is that of a rule or of a law. A peer catches a fault only if it fails the fault and passes the twin.
"""

import argparse
import contextlib
import functools
import os
import textwrap
import warnings

# The mesh of the sharding rules. JAX reads these when it starts.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import chex  # noqa: E402
import jax  # noqa: E402
import jax.test_util  # noqa: E402
import torch  # noqa: E402

from corpus.rules import LAWS, RULES  # noqa: E402


def answer(rule, function, device):
    """The answer of refops, which is "pass", "fail" or "no answer", and its message."""
    try:
        rule.check(function, device)
    except AssertionError as error:
        text = str(error).strip()
        unchecked = text.startswith("The gradients of ") and "could not be checked" in text.splitlines()[0]
        return "fail" if text and not unchecked else "no answer", text
    except Exception as error:
        return "no answer", f"{type(error).__name__}: {error}"
    return "pass", ""


def in_float64(rule, device):
    """Fresh examples in float64. A Python float stays one, and a frozen tensor stays frozen."""

    def widen(x):
        if torch.is_tensor(x):
            return x.detach().double().requires_grad_(x.requires_grad)
        return x if isinstance(x, float) else x.astype("float64")

    return tuple(map(widen, rule.examples(device)))


@contextlib.contextmanager
def jax_in_float64():
    """`jax.enable_x64` holds in one thread only, and callbacks and partitioning rules run in others."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)


def check_grads(rule, function, device, modes):
    with jax_in_float64():
        args = in_float64(rule, device)
        jax.test_util.check_grads(on_jax_arrays(function), args, rule.order, modes)


def chex_gradients(rule, function, device, modes, variant=lambda f: f):
    with jax_in_float64():
        args = in_float64(rule, device)
        chex.assert_numerical_grads(on_jax_arrays(variant(function)), args, rule.order, modes=modes)


def chex_variants(rule, function, device):
    args = rule.examples(device)
    chex.assert_trees_all_close(jax.jit(function)(*args), function(*args), rtol=1e-4, atol=1e-5)


def on_jax_arrays(function):
    """The finite differences of check_grads are NumPy arrays, which a primitive's implementation may not expect."""
    return lambda *args: function(*(x if type(x) is float else jax.numpy.asarray(x) for x in args))


def gradcheck(rule, function, device, **options):
    torch.autograd.gradcheck(function, in_float64(rule, device), **options)


def gradgradcheck(rule, function, device, **options):
    torch.autograd.gradgradcheck(function, in_float64(rule, device), **options)


def opcheck(rule, function, device):
    torch.library.opcheck(function.operator, rule.examples(device))


def peers(rule):
    """Each peer that applies, with its trials: the plain one first, then those that count where the twin passes."""
    bind = functools.partial
    if rule.framework == "jax":
        modes = (["rev"], ["fwd", "rev"])
        plain = [bind(chex_gradients, modes=m) for m in modes]
        return {
            "check_grads": [bind(check_grads, modes=m) for m in modes],
            "chex": [*plain, *(bind(trial, variant=jax.jit) for trial in plain), chex_variants],
        }
    trials = [gradcheck, bind(gradcheck, check_forward_ad=True), bind(gradcheck, check_batched_grad=True)]
    trials.append(bind(gradcheck, check_forward_ad=True, check_batched_forward_grad=True))
    if rule.order == 2:
        trials += [
            gradgradcheck,
            *(bind(gradgradcheck, **{o: True}) for o in ("check_fwd_over_rev", "check_batched_grad")),
        ]
    return {"gradcheck": trials} | ({"opcheck": [opcheck]} if hasattr(rule.sound, "operator") else {})


def complaint(trial, rule, function, device):
    """What the trial raises, or None."""
    torch.manual_seed(0)
    try:
        trial(rule, function, device)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def by_peer(trials, rule, device):
    """Whether the peer catches the fault, whether it passes the twin, and its message."""
    if alarm := complaint(trials[0], rule, rule.sound, device):
        return False, False, f"twin: {alarm}"
    for trial in trials:
        found = complaint(trial, rule, rule.faulty, device)
        if found and not complaint(trial, rule, rule.sound, device):
            return True, True, found
    return False, True, ""


def measure(rule, options):
    """Prints the rule's line, and returns for each checker whether it caught the fault and passed the twin."""
    scores, words, messages = {}, [], {}
    if not options.only_peers:
        fault, messages["refops, fault"] = answer(rule, rule.faulty, options.device)
        twin, messages["refops, twin"] = answer(rule, rule.sound, options.device)
        scores["refops"] = fault == "fail", twin == "pass"
        words.append("refops " + {"fail": "caught", "pass": "MISSED", "no answer": "NO ANSWER"}[fault])
        words.append("twin " + {"fail": "FALSE ALARM", "pass": "passed", "no answer": "NO ANSWER"}[twin])
    if options.peers or options.only_peers:
        found = []
        for name, trials in peers(rule).items():
            caught, passed, messages[name] = by_peer(trials, rule, options.device)
            scores[name] = caught, passed
            found.append(scores[name])
            words.append(f"{name} {'caught' if caught else 'missed' if passed else 'fails the twin'}")
        scores["any peer"] = any(caught for caught, _ in found), all(passed for _, passed in found)
    print(f"{rule.law:<10} {rule.name:<42} {', '.join(words)}", flush=True)
    for name, message in messages.items():
        if options.show and message:
            print(textwrap.indent(f"{name}:\n{textwrap.indent(message, '  ')}", "    "), flush=True)
    return scores


def print_totals(measured):
    order = ("refops", "check_grads", "chex", "gradcheck", "opcheck", "any peer")
    names = [name for name in order if any(name in scores for _, scores in measured)]

    def row(label, chosen, column):
        marks = [[scores[name][column] for scores in chosen if name in scores] for name in names]
        print(f"{label:<14}" + "".join(f"{f'{sum(m)} of {len(m)}' if m else '-':>13}" for m in marks))

    print(f"\n{'faults caught':<14}" + "".join(f"{name:>13}" for name in names))
    for law in LAWS:
        if chosen := [scores for rule, scores in measured if rule.law == law]:
            row(law, chosen, 0)
    row("all", [scores for _, scores in measured], 0)
    row("twins passed", [scores for _, scores in measured], 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="rules or laws; all by default")
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--peers", action="store_true", help="also run the frameworks' own checkers")
    parser.add_argument("--only-peers", action="store_true", help="run only those")
    parser.add_argument("--show", action="store_true", help="print the messages")
    options = parser.parse_args()
    if unknown := set(options.names) - {rule.name for rule in RULES} - set(LAWS):
        parser.error(f"no rule or law is named {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if options.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    named = [rule for rule in RULES if not options.names or {rule.name, rule.law} & set(options.names)]
    chosen = [rule for rule in named if options.device == "gpu" or not rule.needs_a_gpu]
    print_totals([(rule, measure(rule, options)) for rule in chosen])
    if len(chosen) < len(named):
        print(f"\n{len(named) - len(chosen)} rule(s) left out, which need --device gpu")


if __name__ == "__main__":
    main()
