"""Which of the files that have changed a rank must have rewritten."""

import optuna
import pytest

from optuna_mn._cluster.command.rewrites import Change, own_files
from optuna_mn._cluster.command.shared_files import Rewrites
from optuna_mn._cluster.wire.messages import Rewrote

MODEL = Change(1000, 1000)


@pytest.mark.parametrize(
    ("changes", "written", "own"),
    [
        ({"a": MODEL}, 1000, ["a"]),
        ({"a": Change(1000, 2000)}, 990, ["a"]),  # Another trial has written it too.
        ({"a": MODEL, "b": MODEL}, 2000, ["a", "b"]),
        ({"a": MODEL, "b": MODEL}, 1000, []),  # One of them is another trial's.
        ({"a": MODEL, "b": Change(10, 10)}, 1000, ["a"]),
        ({"a": MODEL}, 0, []),  # The user has saved it.
        ({"a": Change(1000, 2000)}, 500, []),  # Two trials have appended to it.
        ({"a": MODEL}, 90_000, []),  # The rank was writing somewhere else.
    ],
)
def test_a_file_is_its_own_only_if_nothing_else_accounts_for_its_bytes(changes, written, own):
    assert own_files(changes, written) == own


@pytest.mark.parametrize(("longer", "is_shared"), [(b"one\ntwo\n", False), (b"two\ntwo\n", True)])
def test_both_trials_tell_an_append_from_an_overwrite(tmp_path, longer, is_shared):
    study, path = optuna.create_study(), tmp_path / "results"
    first, second = (Rewrites(study.ask(), {0, 1}) for _ in range(2))
    for write, (rewrites, data) in enumerate([(first, b"one\n"), (second, longer)], 1):
        path.write_bytes(data)
        rewrites.add(Rewrote(str(path), len(data), data, write))

    assert [bool(each.problem()) for each in (first, second)] == [is_shared] * 2
