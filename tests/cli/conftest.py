import pathlib
import shlex

import pytest

from checks.run import main


@pytest.fixture
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REFOPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(pathlib.Path(__file__).parents[2]))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(own_folder, capsys):
    def run(line):
        status = main(shlex.split(line))
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return run
