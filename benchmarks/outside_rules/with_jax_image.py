"""Subjects in `jax.image`."""

from benchmarks.outside_rules.examples import between, normal
from benchmarks.outside_rules.subject import functions_of, in_part

IMAGE, SCALE, SHIFT = normal(6, 5), between(1.1, 1.5, 2), between(-0.4, 0.4, 2)
f = functions_of("jax.image")

SUBJECTS = in_part(
    2,
    [
        *(f(f"resize:{method}", IMAGE, (4, 8), method) for method in ["cubic", "lanczos3", "linear", "nearest"]),
        *(
            f(f"scale_and_translate:{method}", IMAGE, (6, 5), (0, 1), SCALE, SHIFT, method)
            for method in ["cubic", "linear"]
        ),
    ],
)
