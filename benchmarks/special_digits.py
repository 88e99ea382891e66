"""`digits` on the float64 functions of jax.scipy.special and torch.special, each in a process of its own.

    python -m benchmarks.special_digits [--device gpu] [--jobs 8] [PATTERN]

The value is held to mpmath, and the gradient to the function's own steps in exact arithmetic. Each unstable result is
then confirmed without refops, by one plain call and by mpmath's own derivative.
"""

import argparse
import concurrent.futures
import fnmatch
import json
import math
import subprocess
import sys
import time

import mpmath as mp
import numpy as np
import scipy.special
from jax import lax

# The bounds of each argument. Beyond these, mpmath takes too long or the result leaves float64's range.
WIDE, POSITIVE, UNIT, MODEST, SHAPE = (-1e6, 1e6), (0, 1e6), (0, 1), (-30, 30), (1e-3, 1e3)


def ndtri(p):
    """By Newton's method from SciPy's result, since 2p - 1 has no digits left in the lower tail."""
    x = mp.mpf(scipy.special.ndtri(float(p)))
    for _ in range(mp.mp.prec.bit_length() - 4):
        x -= (mp.ncdf(x) - p) / mp.npdf(x)
    return x


def spence(x):
    """mpmath's series is quick only for small arguments."""
    if x > 2:
        return -(mp.log(x) ** 2) / 2 - spence(1 / x)
    if x < 0.5:
        return mp.pi**2 / 6 - mp.log(x) * mp.log1p(-x) - mp.polylog(2, x)
    return mp.polylog(2, 1 - x) if x < 1.5 else -(mp.log(x) ** 2) / 2 - mp.polylog(2, 1 - 1 / x)


SHARED = {
    "digamma": (lambda x: mp.digamma(x) if x > 0 else mp.digamma(1 - x) - mp.pi * mp.cospi(x) / mp.sinpi(x), WIDE),
    "entr": (lambda x: -x * mp.log(x), POSITIVE),
    "erf": (mp.erf, WIDE),
    "erfc": (mp.erfc, WIDE),
    "erfcx": (lambda x: mp.exp(x * x) * mp.erfc(x), WIDE),
    "erfinv": (mp.erfinv, (-1, 1)),
    "expit": (lambda x: 1 / (1 + mp.exp(-x)), WIDE),
    "gammainc": (lambda a, x: mp.gammainc(a, 0, x, regularized=True), SHAPE, (0, 1e3)),
    "gammaincc": (lambda a, x: mp.gammainc(a, x, mp.inf, regularized=True), SHAPE, (0, 1e3)),
    "gammaln": (lambda x: mp.loggamma(x).real, WIDE),
    "i0": (lambda x: mp.besseli(0, x), WIDE),
    "i0e": (lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), WIDE),
    "i1": (lambda x: mp.besseli(1, x), WIDE),
    "i1e": (lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), WIDE),
    "log_ndtr": (lambda x: mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x)), WIDE),
    "logit": (lambda p: mp.log(p / (1 - p)), UNIT),
    "ndtr": (mp.ncdf, WIDE),
    "ndtri": (ndtri, UNIT),
    "polygamma": (lambda x: mp.psi(1, x), SHAPE),
    "xlog1py": (lambda x, y: x * mp.log1p(y), WIDE, (-1, 1e6)),
    "xlogy": (lambda x, y: x * mp.log(y), WIDE, POSITIVE),
    "zeta": (mp.zeta, (1, 10), (1e-3, 10)),
}
OF_JAX = {
    "beta": (mp.beta, SHAPE, SHAPE),
    "betainc": (lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True), (1e-3, 100), (1e-3, 100), UNIT),
    "betaln": (lambda a, b: mp.log(mp.beta(a, b)), (1e-3, 1e6), (1e-3, 1e6)),
    "boxcox": (lambda x, y: mp.expm1(y * mp.log(x)) / y, POSITIVE, MODEST),
    "boxcox1p": (lambda x, y: mp.expm1(y * mp.log1p(x)) / y, (-1, 1e6), MODEST),
    "dawsn": (lambda x: mp.sqrt(mp.pi) / 2 * mp.exp(-x * x) * mp.erfi(x), WIDE),
    "exp1": (mp.e1, SHAPE),
    "expi": (mp.ei, SHAPE),  # nearer to zero, these two take minutes
    "gamma": (mp.gamma, WIDE),
    "hyp1f1": (mp.hyp1f1, (0.1, 10), (0.1, 10), (-100, 100)),
    "hyp2f1": (mp.hyp2f1, (0.1, 10), (0.1, 10), (0.1, 10), (-0.99, 0.99)),
    "kl_div": (lambda p, q: p * mp.log(p / q) - p + q, POSITIVE, POSITIVE),
    "poch": (mp.rf, SHAPE, (0, 100)),
    "rel_entr": (lambda p, q: p * mp.log(p / q), POSITIVE, POSITIVE),
    "spence": (spence, POSITIVE),
}
OF_TORCH = {
    "airy_ai": (mp.airyai, (-1e3, 1e3)),
    **{f"bessel_j{n}": (lambda x, n=n: mp.besselj(n, x), WIDE) for n in (0, 1)},
    **{f"bessel_y{n}": (lambda x, n=n: mp.bessely(n, x), POSITIVE) for n in (0, 1)},
    **{f"modified_bessel_i{n}": (lambda x, n=n: mp.besseli(n, x), WIDE) for n in (0, 1)},
    **{f"modified_bessel_k{n}": (lambda x, n=n: mp.besselk(n, x), POSITIVE) for n in (0, 1)},
    **{f"scaled_modified_bessel_k{n}": (lambda x, n=n: mp.besselk(n, x) * mp.exp(x), POSITIVE) for n in (0, 1)},
    "exp2": (lambda x: mp.power(2, x), WIDE),
    "expm1": (mp.expm1, WIDE),
    "log1p": (mp.log1p, (-1, 1e6)),
    "sinc": (mp.sincpi, WIDE),
    "spherical_bessel_j0": (mp.sinc, WIDE),
}
# mpmath takes seconds for these at tiny arguments. So they are held to an exact formula, and mpmath only confirms.
IN_JAX = {
    "digamma": lax.digamma,
    "gammainc": lax.igamma,
    "gammaincc": lax.igammac,
    "ndtri": lambda p: lax.sqrt(2 + 0 * p) * lax.erf_inv(2 * p - 1),
}
SUBJECTS = {f"jax.{name}": one for name, one in (SHARED | OF_JAX).items()}
SUBJECTS |= {f"torch.{name}": one for name, one in (SHARED | OF_TORCH).items()}


def library(subject, device):
    """The function, what makes an array for it, and its value and gradient from one plain call."""
    framework, name = subject.split(".")
    if framework == "jax":
        import jax
        import jax.scipy.special as module

        jax.config.update("jax_enable_x64", True)
        array = lambda x: jax.device_put(np.full(512, x), jax.devices(device)[0])
        gradients = lambda xs: jax.jit(jax.grad(lambda xs: function(*xs).sum()))(xs)
        run = jax.jit
    else:
        import torch
        import torch.special as module

        array = lambda x: torch.full([512], x, dtype=torch.float64, device=device.replace("gpu", "cuda"))
        gradients = lambda xs: torch.autograd.grad(function(*(x.requires_grad_() for x in xs)).sum(), xs)
        run = lambda f: f
    own = getattr(module, name)
    function = (lambda x: own(1, x)) if name == "polygamma" else own
    return function, array, lambda xs: [run(function)(*xs)], gradients


def is_confirmed(found, truths, results):
    errors = [abs(float(y[0]) - truth) / math.ulp(float(truth)) for y, truth in zip(results, truths, strict=True)]
    return any(not error < min(found.ulp / 2, 2.0**50) for error in errors)


def one(subject, device):
    import checks

    function, array, values, gradients = library(subject, device)
    due, *bounds = SUBJECTS[subject]
    examples = [
        checks.arg(array(0.7 if high > 1 >= low + 0.5 else (low + high) / 2)[:1], low=low, high=high)
        for low, high in bounds
    ]
    reference = IN_JAX.get(subject.partition(".")[2], lambda *x: due(*x))
    if "bessel_k" in subject or "bessel_y" in subject:  # each is one step, whose exact form is the true function
        reference = None
    start, found = time.process_time(), checks.digits(function, *examples, reference=reference)
    row = {"subject": subject, "seconds": round(time.process_time() - start, 1), "text": str(found)}
    for name, own in (("value", found), ("gradient", found.grad)):
        if own is not None:
            point = np.atleast_1d(own.worst_input).tolist()
            row[name] = {"stable": own.stable, "ulp": own.ulp, "at": point, "condition": own.condition}
        if own is not None and not own.stable:
            with mp.workprec(200 + 2 * max(abs(math.frexp(x)[1]) for x in point) + 1100 * (name == "gradient")):
                exact, arrays = list(map(mp.mpf, point)), list(map(array, point))
                if name == "value":
                    row[name]["confirmed"] = is_confirmed(own, [mp.re(due(*exact))], values(arrays))
                else:
                    truths = [slope(due, exact, i) for i in range(len(exact))]
                    row[name]["confirmed"] = is_confirmed(own, truths, gradients(arrays))
    return row


def slope(function, point, position):
    step = abs(point[position] or mp.ldexp(1, -200)) * mp.ldexp(1, -100)
    moved = [x + step if i == position else x for i, x in enumerate(point)]
    return mp.re(function(*moved) - function(*point)) / step


def in_a_process(subject, options):
    command = [sys.executable, "-m", __spec__.name, "--one", "--device", options.device, subject]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=options.timeout)
    except subprocess.TimeoutExpired:
        return {"subject": subject, "error": f"no answer in {options.timeout} s"}
    if done.returncode:
        return {
            "subject": subject,
            "error": [line for line in done.stderr.splitlines() if "Error" in line][-1:] or "crashed",
        }
    return json.loads(done.stdout.splitlines()[-1])


def cell(found):
    if found is None:
        return "none"
    mark = "" if found["stable"] else " UNSTABLE" if found["confirmed"] else " NOT CONFIRMED"
    return f"{found['ulp']:.3g}{mark} at {', '.join(f'{x:.6g}' for x in found['at'])}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=int, default=120)
    parser.add_argument("--json", type=argparse.FileType("w"), help="for each subject a line, with the whole text")
    parser.add_argument("--one", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(one(options.patterns[0], options.device)))
        return
    chosen = [name for name in SUBJECTS if any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns)]
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        for row in pool.map(lambda name: in_a_process(name, options), chosen):
            text = row.get("error") or f"{cell(row['value'])} | {cell(row.get('gradient'))} | {row['seconds']} s"
            print(f"{row['subject']} | {text}", flush=True)
            if options.json:
                print(json.dumps(row), file=options.json, flush=True)


if __name__ == "__main__":
    main()
