"""A host that has looked for a checkpoint before it existed, on a stand-in for NFS."""

import errno
import os
from pathlib import Path

import pytest
from harness.searching import open_study, searching

from optuna_mn import MultiNodeTrial
from optuna_mn._cluster.command.rank import CommandRank
from optuna_mn._cluster.wire.messages import StartCommand
from optuna_mn._failure import Failure
from optuna_mn._metrics import Watch
from optuna_mn._outcome import Failed
from optuna_mn._trial_spec import TrialCall


@pytest.fixture
def cache_as_missing(monkeypatch):
    """Such a name, and all below it, is missing here until the folder that holds it is opened."""
    missing = set()

    def looking_up(function, *, opens):
        def call(given, *args, **kwargs):
            path = None if isinstance(given, int) else Path(os.fsdecode(given))
            if path and missing & {path, *path.parents}:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), given)
            if opens:
                missing.difference_update([each for each in missing if each.parent == path])
            return function(given, *args, **kwargs)

        return call

    for name in ("stat", "open", "scandir"):
        monkeypatch.setattr(os, name, looking_up(getattr(os, name), opens=name != "stat"))
    return lambda *paths: missing.update(paths)


@pytest.mark.parametrize("program", ["an objective", "a command"])
def test_a_rank_finds_the_checkpoint(program, tmp_path, cache_as_missing):
    folder = tmp_path / "checkpoints" / "study" / "trial-0"
    (checkpoint := folder / "epochs" / "last.pt").parent.mkdir(parents=True)
    checkpoint.touch()
    cache_as_missing(checkpoint, *checkpoint.parents[:4])
    assert not os.path.exists(checkpoint)

    if program == "an objective":
        (asked := open_study(None).ask()).checkpoint_dir = folder
        assert MultiNodeTrial(asked).checkpoint_dir == folder
    else:
        probes = Watch(()), False, None, False, False
        start = StartCommand([], {}, ".", "log", False, *probes, checkpoint_dir=str(folder))
        CommandRank(start, print)

    assert os.path.exists(checkpoint)


def test_a_retry_does_not_start_afresh_though_its_folder_seemed_missing(tmp_path, cache_as_missing):
    study = open_study(tmp_path / "study.journal")
    with searching(study, checkpoint_dir=tmp_path / "checkpoints") as (_, search):
        lost = search.start()
        (folder := lost.spec.checkpoint_dir).mkdir(parents=True)
        lost.answer(TrialCall("report", (0.5, 0)))
        search.finish(lost, Failed(Failure.of_signal(15, None)))
        cache_as_missing(folder, folder.parent)

        retry = search.start()

    assert (retry.spec.number, retry.spec.checkpoint_dir) == (1, folder)
    assert study.trials[1].intermediate_values == {0: 0.5}
