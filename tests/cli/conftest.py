import shlex

import pytest

import optuna_mn
from optuna_mn import _cli


@pytest.fixture
def here(tmp_path, monkeypatch, capsys):
    """Runs a line that starts no rank, in this process."""
    monkeypatch.chdir(tmp_path)

    def execute(line):
        try:
            code = _cli.execute(shlex.split(line), optuna_mn.__version__)
        except SystemExit as stop:
            code = stop.code
        return code, "".join(capsys.readouterr())

    return execute
