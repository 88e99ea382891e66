"""The pytest plugin."""

import importlib.metadata
import pathlib

import pytest

ROOT = pathlib.Path(__file__).parents[2]


class TestPlugin:
    @pytest.fixture
    def run(self, pytester, monkeypatch):
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setenv("JAX_PLATFORMS", "cpu")
        is_installed = importlib.metadata.entry_points(group="pytest11", value="pytest_refops")
        loading = [] if is_installed else ["-p", "pytest_refops"]
        return lambda *args: pytester.runpytest_subprocess(*loading, "-rs", *args)

    def test_marker_fixture_and_short_traceback_under_xdist(self, pytester, run):
        pytester.makepyfile(
            "import checks, numpy as np, pytest, refops\n"
            "@pytest.mark.gpu\ndef test_on_gpu(): assert False\n"
            "def test_relu(refops_device):\n"
            "    checks.assert_matches(lambda x: np.fmax(x, 0), refops.relu, framework='numpy', device=refops_device)\n"
        )
        result = run("-n", "1")
        result.assert_outcomes(failed=1, skipped=1)
        assert "needs a GPU" in result.stdout.str() and "verify.py" not in result.stdout.str()
        assert "has no GPU" in run("--refops-device", "cuda").stderr.str()

    def test_another_project_is_left_as_it_was(self, pytester, run):
        pytester.makeini("[pytest]\nmarkers = gpu: our own, for a mocked device")
        pytester.makeconftest("import sys\nassert 'jax' not in sys.modules")
        pytester.makepyfile(
            "import pytest, sys\n"
            "@pytest.mark.gpu\ndef test_theirs(): assert not {'jax', 'refops', 'checks'} & set(sys.modules)\n"
            "@pytest.mark.gpu\ndef test_ours(refops_device): assert False\n"
        )
        run().assert_outcomes(passed=1, skipped=1)
        run("--refops-device", "cpu").assert_outcomes(skipped=2)

    def test_the_marker_is_ours_in_a_module_that_imports_refops(self, pytester, run):
        pytester.makeconftest("def pytest_configure(config): config.addinivalue_line('markers', 'gpu')")
        marked = "import pytest\n@pytest.mark.gpu\ndef test_it(): pass\n"
        pytester.makepyfile(test_ours=f"from refops import relu\n{marked}", test_theirs=marked)
        run().assert_outcomes(passed=1, skipped=1)

    def test_a_users_own_checks_module(self, pytester, run):
        pytester.makepyfile(
            checks="MINE = 1",
            test_own="import checks\ndef test_mine(): assert checks.MINE\n"
            "def test_ours(refops_device): assert refops_device",
        )
        result = run()
        result.assert_outcomes(passed=1, errors=1)
        assert "checks.py hides" in result.stdout.str()
