"""Public functions of other libraries, on which the false alarms of `checks.assert_gradients` are counted.

To reproduce one subject:

    from benchmarks.outside_rules import subject_named

    call = subject_named("jax.scipy.linalg.cholesky").build("cpu")  # it has fn, args, kwargs and precision
    call.validate()  # without refops
    print(call.check(order=1))
"""

from benchmarks.outside_rules.libraries import subject_named

__all__ = ["subject_named"]
