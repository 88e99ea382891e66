"""Textbook definitions of the structured ops, as loops over NumPy arrays of mpmath numbers."""

import itertools
import math

import mpmath as mp
import numpy as np

from tests.references.formulas import FORMULAS
from tests.references.matrix_loops import MATRIX_LOOPS, TRANSFORMS
from tests.references.sequence_loops import SEQUENCE_LOOPS, capped

exp, log, sqrt = (np.vectorize(f, otypes=[object]) for f in (mp.exp, mp.log, mp.sqrt))


def reduction(of_row):
    def reduce(x, axis, keepdims, **params):
        axes = range(x.ndim) if axis is None else [a % x.ndim for a in np.atleast_1d(axis)]
        result = np.empty([1 if a in axes else n for a, n in enumerate(x.shape)], object)
        for place in np.ndindex(result.shape):
            row = x[tuple(slice(None) if a in axes else i for a, i in enumerate(place))]
            result[place] = of_row(list(row.ravel()), **params)
        return result if keepdims else result.squeeze(tuple(axes))

    return reduce


def along(of_row):
    return lambda x, axis, **params: np.apply_along_axis(lambda r: np.array(of_row(list(r), **params), object), axis, x)


def variance(row, correction):
    mean = mp.fsum(row) / len(row)
    return mp.fsum((x - mean) ** 2 for x in row) / (len(row) - correction)


def norm(row, ord):
    return max(map(abs, row)) if ord == np.inf else mp.fsum(abs(x) ** ord for x in row) ** (1 / mp.mpf(ord))


def logsumexp(row):
    return mp.log(mp.fsum(map(mp.exp, row)))


def standardised(x, axes, eps):
    mean = reduction(lambda row: mp.fsum(row) / len(row))(x, axes, True)
    return (x - mean) / sqrt(reduction(variance)(x, axes, True, correction=0) + eps)


def per_channel(y, weight, bias):
    shape = (-1,) + (1,) * (y.ndim - 2)
    return y * weight.reshape(shape) + bias.reshape(shape)


def group_norm(x, weight, bias, num_groups, eps):
    return per_channel(
        np.concatenate([standardised(g, (1, 2), eps) for g in np.split(x, num_groups, 1)], 1), weight, bias
    )


def class_loss(row_loss):
    def loss(scores, labels, ignore_index, reduction, **params):
        losses = [
            0 if i == ignore_index else row_loss(list(r), i, **params) for r, i in zip(scores, labels, strict=True)
        ]
        return reduced(np.array(losses, object), reduction, int((labels != ignore_index).sum()))

    return loss


def reduced(losses, reduction, count):
    return losses if reduction == "none" else mp.fsum(losses.ravel()) / (count if reduction == "mean" else 1)


def smoothed(row, label, label_smoothing, softcap):
    row, smoothing = [capped(x, softcap) for x in row], mp.mpf(label_smoothing)
    return logsumexp(row) - (1 - smoothing) * row[label] - smoothing * mp.fsum(row) / len(row)


def window(place, kernel, stride, padding, dilation, lengths):
    """The taps of the window at `place` that fall inside the array, each with the position that it reads."""
    for tap in itertools.product(*map(range, kernel)):
        at = tuple(p * stride - padding + t * dilation for p, t in zip(place, tap, strict=True))
        if all(0 <= a < n for a, n in zip(at, lengths, strict=True)):
            yield tap, at


def positions(lengths, kernel, stride, padding, dilation):
    return [(n + 2 * padding - dilation * (k - 1) - 1) // stride + 1 for n, k in zip(lengths, kernel, strict=True)]


def conv(x, w, stride, padding, dilation, groups):
    y = np.zeros((len(x), len(w), *positions(x.shape[2:], w.shape[2:], stride, padding, dilation)), object)
    for n, o, *place in np.ndindex(y.shape):
        first = o // (len(w) // groups) * w.shape[1]
        for tap, at in window(place, w.shape[2:], stride, padding, dilation, x.shape[2:]):
            y[n, o, *place] += mp.fsum(x[n, first + c, *at] * w[o, c, *tap] for c in range(w.shape[1]))
    return y


def conv_transpose(x, w, stride, padding, output_padding, dilation, groups):
    lengths = [
        (n - 1) * stride - 2 * padding + dilation * (k - 1) + output_padding + 1
        for n, k in zip(x.shape[2:], w.shape[2:], strict=True)
    ]
    y = np.zeros((len(x), groups * w.shape[1], *lengths), object)
    for n, c, *place in np.ndindex(x.shape):
        first = c // (len(w) // groups) * w.shape[1]
        for (tap, at), o in itertools.product(
            window(place, w.shape[2:], stride, padding, dilation, lengths), range(w.shape[1])
        ):
            y[n, first + o, *at] += x[n, c, *place] * w[c, o, *tap]
    return y


def pool(of_window):
    def pooled(x, kernel, stride, padding, **params):
        sizes, stride = (kernel,) * (x.ndim - 2), stride or kernel
        y = np.zeros((*x.shape[:2], *positions(x.shape[2:], sizes, stride, padding, 1)), object)
        for n, c, *place in np.ndindex(y.shape):
            inside = [x[n, c, *at] for _, at in window(place, sizes, stride, padding, 1, x.shape[2:])]
            y[n, c, *place] = of_window(inside, kernel ** len(sizes), **params)
        return y

    return pooled


def window_mean(inside, taps, count_include_pad):
    return mp.fsum(inside) / (taps if count_include_pad else len(inside))


def adaptive_avg_pool2d(x, size):
    y = np.zeros((*x.shape[:2], *np.broadcast_to(size, 2)), object)
    for n, c, *place in np.ndindex(y.shape):
        spans = zip(place, x.shape[2:], y.shape[2:], strict=True)
        bins = [
            slice(math.floor(i * length / count), math.ceil((i + 1) * length / count)) for i, length, count in spans
        ]
        y[n, c, *place] = x[n, c, *bins].mean()
    return y


def scatter_add(x, index, src, axis):
    y = x.copy()
    for place in np.ndindex(src.shape):
        y[(*place[:axis], index[place], *place[axis + 1 :])] += src[place]
    return y


def rms_norm(x, weight, eps):
    return x / sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps) * weight


def batch_norm_update(x, running_mean, running_var, momentum, correction):
    channels = [list(x[:, c].ravel()) for c in range(x.shape[1])]
    means = np.array([mp.fsum(channel) / len(channel) for channel in channels])
    variances = np.array([variance(channel, correction) for channel in channels])
    return running_mean + (means - running_mean) * momentum, running_var + (variances - running_var) * momentum


def routing_weights(row, k, score, normalize):
    scores = [mp.exp(x - logsumexp(row)) if score == "softmax" else 1 / (1 + mp.exp(-x)) for x in row]
    best = sorted(scores, reverse=True)[:k]
    return [x / mp.fsum(best) for x in best] if normalize else best


def adam_step(p, g, m, v, step, lr, betas, eps, weight_decay, decoupled):
    first, second = map(mp.mpf, betas)
    g = g if decoupled else g + p * weight_decay
    m, v = m * first + g * (1 - first), v * second + g**2 * (1 - second)
    direction = m / (1 - first**step) / (sqrt(v / (1 - second**step)) + eps)
    return p - (direction + p * weight_decay if decoupled else direction) * lr, m, v


def linear_cross_entropy(x, weight, labels, bias=0, **params):
    return class_loss(smoothed)(x @ weight.T + bias, labels, **params)


def unit(row, ord, eps):
    return [x / max(norm(row, ord), eps) for x in row]


def pairwise(name):
    def loss(*arrays, reduction="none", **params):
        losses = np.vectorize(lambda *xs: FORMULAS[name](*xs, **params), otypes=[object])(*arrays)
        return reduced(losses, reduction, losses.size)

    return loss


LOOPS = {
    **{name: pairwise(name) for name in FORMULAS},
    "prelu": lambda x, weight: np.where(x > 0, x, x * weight),
    "glu": along(lambda row: [a / (1 + mp.exp(-b)) for a, b in zip(row, row[len(row) // 2 :], strict=False)]),
    "sum": reduction(mp.fsum),
    "mean": reduction(lambda row: mp.fsum(row) / len(row)),
    "prod": reduction(mp.fprod),
    "max": reduction(max),
    "min": reduction(min),
    "argmax": reduction(lambda row: row.index(max(row))),
    "argmin": reduction(lambda row: row.index(min(row))),
    "var": reduction(variance),
    "std": reduction(lambda row, correction: mp.sqrt(variance(row, correction))),
    "vector_norm": reduction(norm),
    "logsumexp": reduction(logsumexp),
    "cumsum": along(lambda row: [mp.fsum(row[: i + 1]) for i in range(len(row))]),
    "cumprod": along(lambda row: [mp.fprod(row[: i + 1]) for i in range(len(row))]),
    "logcumsumexp": along(lambda row: [logsumexp(row[: i + 1]) for i in range(len(row))]),
    "sort": along(lambda row, descending: sorted(row, reverse=descending)),
    "topk": along(lambda row, k, largest: sorted(row, reverse=largest)[:k]),
    "softmax": along(lambda row: [mp.exp(x) / mp.fsum(map(mp.exp, row)) for x in row]),
    "log_softmax": along(lambda row: [x - logsumexp(row) for x in row]),
    "layer_norm": lambda x, weight, bias, eps: standardised(x, -1, eps) * weight + bias,
    "rms_norm": rms_norm,
    "add_rms_norm": lambda x, residual, weight, eps: (rms_norm(x + residual, weight, eps), x + residual),
    "batch_norm_update": batch_norm_update,
    "batch_norm": lambda x, weight, bias, eps: per_channel(standardised(x, 0, eps), weight, bias),
    "group_norm": group_norm,
    "instance_norm": lambda x, weight, bias, eps: per_channel(standardised(x, 2, eps), weight, bias),
    "normalize": along(unit),
    "cosine_similarity": lambda a, b, axis, eps: (
        along(unit)(a, axis, ord=2, eps=eps) * along(unit)(b, axis, ord=2, eps=eps)
    ).sum(axis),
    "nll_loss": class_loss(lambda row, label: -row[label]),
    "cross_entropy": class_loss(smoothed),
    "linear_cross_entropy": linear_cross_entropy,
    "matmul": lambda a, b: np.array([[mp.fsum(row * column) for column in b.T] for row in a]),
    "linear": lambda x, weight, bias: np.array([[mp.fsum(row * w) for w in weight] for row in x]) + bias,
    "cdist": lambda a, b, p: np.array([[norm(x - y, p) for y in b] for x in a]),
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], conv),
    **dict.fromkeys(["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"], conv_transpose),
    **dict.fromkeys(["max_pool1d", "max_pool2d", "max_pool3d"], pool(lambda inside, taps: max(inside))),
    **dict.fromkeys(["avg_pool1d", "avg_pool2d", "avg_pool3d"], pool(window_mean)),
    "adaptive_avg_pool2d": adaptive_avg_pool2d,
    "embedding": lambda indices, weight, padding_idx: np.array([weight[i] for i in indices]),
    "scatter_add": scatter_add,
    "topk_routing": lambda logits, **params: along(routing_weights)(logits, -1, **params),
    "adam_step": adam_step,
    **{name: along(of_row) for name, of_row in TRANSFORMS.items()},
    **MATRIX_LOOPS,
    **SEQUENCE_LOOPS,
}
