import sys

import pytest
from helpers import BARS_GRAPH, MIXED_GRAPH, bars, mixed_frame

import elsewise as ew
from elsewise import cli


@pytest.fixture(scope="session")
def mixed_model():
    return ew.SCM(MIXED_GRAPH).fit(mixed_frame())


@pytest.fixture(scope="session")
def bars_model():
    return ew.SCM(BARS_GRAPH).fit(bars(700)[0])


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs the command line in a scratch folder; gives the exit code, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["elsewise", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run
