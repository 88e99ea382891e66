"""The faults that `outside_rules` has found in libraries, shown without refops: what each gives, and what is due.

python -m benchmarks.confirm_laws
"""

import jax
import jax.numpy as jnp
import torch
from torch.func import jacfwd, jacrev, vmap
from torch.nn import functional

MATRIX = torch.tensor([[2.0, 1.0], [0.5, 3.0]], dtype=torch.float64)
ROW = torch.tensor([1.0, 2.0, 4.0], dtype=torch.float64)


def gradient(function, x, cotangent=1.0):
    x = x.clone().requires_grad_()
    (found,) = torch.autograd.grad((function(x) * cotangent).sum(), x, materialize_grads=True)
    return found


def second_derivative(function, x):
    """Along the first element of x, and the same by differences."""
    step = torch.zeros_like(x)
    step.view(-1)[0] = 1e-4
    due = (function(x + step) - 2 * function(x) + function(x - step)) / 1e-8
    return jacfwd(jacfwd(function))(x).flatten()[0], due


def triangular_solve():
    solve = lambda a: torch.triangular_solve(ROW[:2, None], a)[0][1, 0]
    return jacfwd(solve)(MATRIX)[1, 0], jacrev(solve)(MATRIX)[1, 0]


def select_scatter():
    put = lambda value: torch.select_scatter(torch.zeros(3), value, 0, 0)
    both = lambda values: vmap(torch.select_scatter, (0, 0, None, None))(torch.zeros(2, 3), values, 0, 0)
    return gradient(both, torch.zeros(2)), gradient(lambda values: torch.stack(list(map(put, values))), torch.zeros(2))


def masked_select():
    first_twice = lambda x: x.masked_select(torch.tensor([[True, False], [True, False]]))
    return jacrev(first_twice)(torch.ones(2)), torch.autograd.functional.jacobian(first_twice, torch.ones(2))


def grid_sample():
    sample = lambda image, grid: functional.grid_sample(image, grid, align_corners=True)
    images, grids = torch.ones(2, 1, 1, 2, 2), torch.zeros(2, 1, 1, 1, 2)
    looped = torch.stack(list(map(sample, images, grids)))
    return list(vmap(sample, (1, 0))(images.movedim(0, 1), grids).shape), list(looped.shape)


def matrix_exp():
    a, scale = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), 2.0**24
    return (gradient(torch.matrix_exp, a, scale) / scale)[0, 0], gradient(torch.matrix_exp, a.double())[0, 0]


def group_norm():
    mean = lambda x: torch.native_group_norm(x, None, None, 1, 3, 1, 1, 1e-5)[1]
    return gradient(mean, ROW[None]), gradient(torch.mean, ROW[None])


def as_strided_scatter():
    scattered = lambda x: torch.as_strided_scatter(x, torch.ones(2), (2,), (1,))
    return gradient(scattered, torch.zeros(4)), gradient(lambda x: torch.cat([torch.ones(2), x[2:]]), torch.zeros(4))


def max_unpool():
    unpool = lambda x: functional.max_unpool1d(x, torch.tensor([[[1, 1]]]), 2)
    x = torch.ones(1, 1, 2)
    return gradient(unpool, x).flatten(), torch.stack([(unpool(x + e) - unpool(x)).sum() for e in torch.eye(2)])


def ctc_loss():
    loss = lambda scores: functional.ctc_loss(scores, torch.tensor([[1]]), [1], [1])
    scores = torch.full((1, 1, 2), 0.5).log()
    step = torch.tensor([0.01, 0.0])
    return gradient(loss, scores)[0, 0, 0], (loss(scores + step) - loss(scores)) / 0.01


def normal():
    def drawn(mean):
        return torch.normal(mean, 1.0, generator=torch.Generator().manual_seed(0))

    return gradient(drawn, torch.zeros(1)), drawn(torch.ones(1)) - drawn(torch.zeros(1))


def poisson_entropy():
    entropy = jax.scipy.stats.poisson.entropy
    return jax.jvp(entropy, (2.0,), (1.0,))[1], jax.grad(entropy)(2.0)


def root_find():
    import optimistix

    def total(starts, p):
        solve = lambda start: optimistix.root_find(lambda y, p: y**3 + y - p, optimistix.Newton(1e-5, 1e-5), start, p)
        return jax.vmap(solve)(starts).value.sum()

    try:
        return jax.grad(total, 1)(jnp.ones(2), 2.0), 0.5
    except ValueError as error:
        return str(error), 0.5


OF_ONE_NUMBER = {
    "layer_norm": (lambda x: functional.layer_norm(x, (3,))[0], ROW),
    "batch_norm": (lambda x: functional.batch_norm(x[:, None], None, None, training=True)[0, 0], ROW),
    "instance_norm": (lambda x: functional.instance_norm(x[None, None])[0, 0, 0], ROW),
    "det": (torch.linalg.det, MATRIX),
    "logdet": (torch.logdet, MATRIX),
    "solve": (lambda a: torch.linalg.solve(a, ROW[:2])[0], MATRIX),
    "householder_product": (lambda a: torch.linalg.householder_product(a.flip(0), ROW[:2] / 4)[1, 1], MATRIX),
}
OTHERS = [select_scatter, masked_select, grid_sample, matrix_exp, group_norm, as_strided_scatter, max_unpool, normal]
OTHERS += [ctc_loss, triangular_solve, poisson_entropy, root_find]


def show(name, got, due):
    print(
        f"{name:<40}",
        *(f"{label} {x.tolist() if hasattr(x, 'tolist') else x}" for label, x in (("gives", got), ("due", due))),
    )


def main():
    for name, (function, x) in OF_ONE_NUMBER.items():
        show(f"{name}, forward over forward", *second_derivative(function, x))
    for finding in OTHERS:
        show(finding.__name__, *finding())


if __name__ == "__main__":
    main()
