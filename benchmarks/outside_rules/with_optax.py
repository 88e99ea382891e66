"""Subjects in Optax: its losses, projections and tree utilities."""

import jax
import numpy as np
from optax import losses

from benchmarks.outside_rules.examples import (
    fraction,
    given,
    integers,
    log_probabilities,
    normal,
    one_hot,
    positive,
    probabilities,
)
from benchmarks.outside_rules.subject import functions_of, in_part, written

X, CLASSES, SIGNS = normal(4, 5), integers(0, 5, 4), given([1, -1, -1, 1, 1, -1])
f = functions_of("optax.losses")


def ctc(logits, labels):
    """The second sequence has a padded frame and a padded label."""
    frames, letters = np.zeros(logits.shape[:2], np.float32), np.zeros(labels.shape, np.float32)
    frames[1, -1] = letters[1, -1] = 1
    return losses.ctc_loss(logits, frames, labels, letters)


def fenchel_young(scores, targets):
    return losses.make_fenchel_young_loss(jax.nn.logsumexp)(scores, targets)


SUBJECTS = [
    f("binary_dice_loss", normal(2, 6), integers(0, 2, 2, 6)),
    f("cosine_distance", X, X),
    f("cosine_similarity", X, X),
    written("optax.losses.ctc_loss", ctc, normal(2, 7, 4), integers(1, 4, 2, 3), needs=["optax.losses.ctc_loss"]),
    f("dice_loss", normal(2, 4, 3), probabilities(2, 4, 3)),
    f("generalized_kl_divergence", log_probabilities(4, 5), positive(4, 5)),
    f("hinge_loss", normal(6), SIGNS),
    f("huber_loss", X, X),
    f("kl_divergence", log_probabilities(4, 5), probabilities(4, 5)),
    f("kl_divergence_with_log_targets", log_probabilities(4, 5), log_probabilities(4, 5)),
    f("l2_loss", X, X),
    f("log_cosh", X, X),
    written(
        "optax.losses.make_fenchel_young_loss",
        fenchel_young,
        X,
        probabilities(4, 5),
        needs=["optax.losses.make_fenchel_young_loss"],
    ),
    f("multiclass_generalized_dice_loss", normal(2, 4, 3), probabilities(2, 4, 3)),
    f("multiclass_hinge_loss", X, CLASSES),
    f("multiclass_perceptron_loss", X, CLASSES),
    f("multiclass_sparsemax_loss", X, CLASSES),
    f("ntxent", normal(6, 4), given([0, 0, 1, 1, 2, 2])),
    f("perceptron_loss", normal(6), SIGNS),
    f("poly_loss_cross_entropy", X, one_hot(4, 5)),
    f("ranking_softmax_loss", X, positive(4, 5)),
    f("safe_softmax_cross_entropy", X, one_hot(4, 5)),
    f("sigmoid_binary_cross_entropy", X, fraction(4, 5)),
    f("sigmoid_focal_loss", X, fraction(4, 5), alpha=0.25),
    f("smooth_labels", one_hot(4, 5), 0.1),
    f("softmax_cross_entropy", X, probabilities(4, 5)),
    f("softmax_cross_entropy_with_integer_labels", X, CLASSES),
    f("sparsemax_loss", normal(6), integers(0, 2, 6)),
    f("squared_error", X, X),
    f("triplet_margin_loss", X, X, X),
]


def third_part():
    f, x = functions_of("optax.projections"), normal(6)
    for name in ["hypercube", "l1_ball", "l1_sphere", "l2_ball", "l2_sphere", "linf_ball", "non_negative", "simplex"]:
        yield f(f"projection_{name}", x)
    yield f("projection_box", x, -0.5, 0.8)
    yield f("projection_halfspace", x, x, -1.0)
    yield f("projection_hyperplane", x, x, normal())
    yield f("projection_vector", x, x)
    f = functions_of("optax.tree")
    yield f("add_scale", X, normal(), X)
    yield f("bias_correction", X, 0.9, given(3))
    yield f("max", X)
    yield f("norm", X)
    yield f("update_infinity_moment", X, positive(4, 5), 0.9, 1e-8)
    yield f("update_moment", X, X, 0.9, 1)
    yield f("update_moment_per_elem_norm", X, positive(4, 5), 0.99, 2)
    yield f("vdot", X, X)


SUBJECTS += in_part(2, third_part())
