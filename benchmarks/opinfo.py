"""Every op of PyTorch's OpInfo database, on its own samples, against itself.

python -m benchmarks.opinfo [--device cuda] [--samples 2] [--seed 0] [--gradients] [NAME ...]

The database is read from the installed PyTorch, and needs the package `expecttest`. An op ends in the worst outcome of
its samples. Each should be OK, a confirmed fault of PyTorch's, or a refusal that names its reason.
"""

import argparse
import collections
import concurrent.futures
import multiprocessing
import random
import warnings

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import checks
import refops
from checks.cli.running import usable_cores
from checks.core.errors import UsageError

OK, NO_SAMPLE, REFUSED, CONFIRMED = "OK", "no sample with numbers", "refused", "fault of PyTorch"
UNJUDGED, ALARM, WRONG_TRUTH, CRASH = "not judged", "unconfirmed finding", "wrong truth", "crash"
BY_SEVERITY = [NO_SAMPLE, OK, REFUSED, CONFIRMED, UNJUDGED, ALARM, WRONG_TRUTH, CRASH]
SAME_TRUTH = 1e-9  # of the largest element: room for another order of the same steps in float64
PATIENCE = 60  # seconds for one op
UP_TO_SIGN = {"svd", "linalg.svd", "linalg.eig", "linalg.eigh"}  # float64 may turn a vector round
FAULTS_OF_PYTORCH = {}


def is_dense(x):
    return torch.is_tensor(x) and x.layout == torch.strided


def function_of(op, sample):
    """The op as a function of the sample's floating tensors, and those. It gives a list of tensors."""
    leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, x in enumerate(leaves) if is_dense(x) and (x.is_floating_point() or x.is_complex())]

    def function(*arrays):
        given = dict(zip(places, arrays, strict=True))
        first, args, kwargs = pytree.tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], tree)
        return [y for y in pytree.tree_leaves(op(first, *args, **kwargs)) if torch.is_tensor(y)]

    return function, [leaves[i] for i in places]


def own_copies(arrays):
    return [x.detach().clone().requires_grad_(x.requires_grad) for x in arrays]


def has_numbers(function, arrays):
    """Some ops need a GPU, and some samples read outside their own tensors."""
    try:
        return bool(arrays) and any(y.numel() for y in function(*own_copies(arrays)))
    except (RuntimeError, AssertionError):
        return False


def truth_differs(function, arrays, is_up_to_sign):
    """Whether refops' truth is not PyTorch's own float64 run, where that has float64 results."""
    try:
        due = function(*(x.to(torch.promote_types(x.dtype, torch.float64)) for x in arrays))
    except RuntimeError:
        return False
    for truth, y in zip(refops.oracle(function)(*own_copies(arrays)), due, strict=True):
        if y.dtype in (torch.float64, torch.complex128):
            if is_up_to_sign:
                truth, y = abs(truth), y.abs()
            y = y.detach().resolve_conj().resolve_neg().cpu().numpy()
            scale = abs(y[np.isfinite(y)]).max(initial=1)
            if truth.shape != y.shape or not np.allclose(truth, y, rtol=0, atol=SAME_TRUTH * scale, equal_nan=True):
                return True
    return False


def outcome_of(op, function, arrays, gradients):
    try:
        if gradients and op.supports_autograd:
            checks.assert_matches(function, function, *own_copies(arrays), cases=["example"])
        else:
            checks.assert_close(function(*own_copies(arrays)), function, *own_copies(arrays))
        return (WRONG_TRUTH if truth_differs(function, arrays, op.name in UP_TO_SIGN) else OK), ""
    except ValueError as error:
        return (REFUSED if "refops" in str(error) or isinstance(error, UsageError) else CRASH), str(error)
    except AssertionError as error:
        if op.full_name in FAULTS_OF_PYTORCH:
            return CONFIRMED, FAULTS_OF_PYTORCH[op.full_name]
        return (ALARM if "finding" in str(error).splitlines()[-1] else UNJUDGED), str(error)


def check_op(op, options, sender):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    found = [(NO_SAMPLE, "")]
    try:
        dtypes = [one for one in (torch.float32, torch.complex64) if one in op.supported_dtypes(options.device)]
        samples = (
            list(op.sample_inputs(options.device, dtypes[0], options.gradients and op.supports_autograd))
            if dtypes
            else []
        )
        random.Random(options.seed).shuffle(samples)
        for function, arrays in (function_of(op, sample) for sample in samples):
            if len(found) <= options.samples and has_numbers(function, arrays):
                found.append(outcome_of(op, function, arrays, options.gradients))
    except Exception as error:
        found.append((CRASH, repr(error)))
    sender.send(max(found, key=lambda one: BY_SEVERITY.index(one[0])))


def in_a_process(op, options):
    """So that an op which kills Python is counted too."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=check_op, args=(op, options, sender))
    process.start()
    process.join(PATIENCE)
    process.kill()
    outcome, detail = receiver.recv() if receiver.poll() else (CRASH, "Its process died, or took too long.")
    if outcome not in (OK, NO_SAMPLE):
        print(f"{outcome}: {op.full_name}: {' '.join(detail.split())[:400]}", flush=True)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--samples", type=int, default=2, help="of each op, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gradients", action="store_true")
    options = parser.parse_args()
    ops = [op for op in op_db if not options.names or op.full_name in options.names]
    with concurrent.futures.ThreadPoolExecutor(usable_cores()) as pool:
        counts = collections.Counter(pool.map(lambda op: in_a_process(op, options), ops))
    print(f"PyTorch {torch.__version__}, {len(ops)} ops:", *(f"{counts[one]} {one};" for one in BY_SEVERITY))


if __name__ == "__main__":
    main()
