"""What is particular to TensorFlow."""

import pytest

import checks
import refops


def test_tensorflow():
    tf = pytest.importorskip("tensorflow")
    checks.assert_matches(
        tf.math.exp,
        refops.exp,
        framework="tensorflow",
        dtypes=["float32", "bfloat16", "complex64"],
        order=2,
        cases=["random", "empty"],
    )
    (finding,) = checks.verify(lambda x: tf.where(x > 0, x, 0.0), refops.relu, tf.ones(8)).failures
    assert (finding.subject, finding.kind) == ("tensorflow", "nan_dropped")
