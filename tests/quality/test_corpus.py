"""A slice of the corpus, and the causes that findings name. `benchmarks/catch_rate.py` runs all of it."""

import pytest

from checks.kernels.session import Site

pytest.importorskip("torch")

from corpus import ENTRIES, sizes  # noqa: E402

BY_NAME = {entry.name: entry for entry in ENTRIES}
# JAX kernels compile at each shape, so fewer of them are taken.
SLICE = [e for e in ENTRIES if e.framework != "jax"][::6] + [e for e in ENTRIES if e.framework == "jax"][::8]


def with_its_effort(entry):
    needs_sizes = getattr(sizes, entry.name, None) is entry or "window" in entry.params
    return pytest.param(entry, id=entry.name, marks=[pytest.mark.full_effort] if needs_sizes else [])


@pytest.mark.parametrize("entry", list(map(with_its_effort, SLICE)))
def test_the_fault_is_caught_and_its_twin_passes(entry, monkeypatch):
    def until_a_fault(site, job, run=Site.run):
        for result in run(site, job):
            yield result
            if result.verdict in ("fail", "error"):
                return

    monkeypatch.setattr(Site, "run", until_a_fault)
    assert entry.check(entry.faulty).failures
    report = entry.check(entry.sound)
    assert report.ok, str(report)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("relu_drops_nan", "NaN dropped"),
        ("sigmoid_overflows", "overflow"),
        ("log1p_cancels", "cancellation"),
        ("layer_norm_one_pass", "cancellation"),
        ("sum_narrow_accumulator", "accumulator"),
        ("matmul_tf32", "TF32"),
        ("silu_unwritten_tail", "unwritten tail"),
        ("softmax_assumes_unit_stride", "ignored strides"),
        ("multiply_lacks_conjugate", "conjugate"),
        ("sqrt_gradient_doubled", "constant factor of 2"),
    ],
)
def test_one_fault_is_one_finding_with_its_cause(name, cause):
    (finding,) = BY_NAME[name].check(BY_NAME[name].faulty).failures
    assert cause in finding.cause
