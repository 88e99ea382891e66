"""The chex layer."""

import chex
import numpy as np

import checks
import refops
from checks.judge import assertions


def test_disabling_chex_turns_no_failure_into_a_pass():
    chex.disable_asserts()
    try:
        assert not checks.verify(lambda x: x[:1], refops.relu, cases=["random"]).ok
        assert assertions.devices_differ([np.array([2.0])]) and assertions.wrong_place(["cpu"], "gpu")
        chex.assert_equal(0, 1)  # still switched off
    finally:
        chex.enable_asserts()
