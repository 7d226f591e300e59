"""Studies of one name keep their logs apart."""

import shutil

from harness import processes
from harness.commands import CLI, run


def logs(folder, *arguments):
    code, output = processes.run([*CLI, "logs", *arguments], folder)
    assert code == 0, output
    return output.splitlines()[1:]


def test_in_two_storages_after_a_fresh_start_and_after_a_move(tmp_path):
    (first := tmp_path / "first").mkdir()

    def search(storage, value, trials=1):
        line = f"--storage {storage} --study-name s --trials {trials} --minimize y -- sh -c"
        code, output = run(f"{line} 'echo y={value}; : {{x~uniform(0,1)}}'", first)
        assert code == 0, output

    search("a.journal", 1)
    (first / "a.journal").unlink()
    search("a.journal", 2)
    search("b.journal", 3)
    search("b.journal", 3, trials=2)
    shutil.copy(first / "b.journal", first / "copy.journal")
    search("copy.journal", 3, trials=3)
    moved = shutil.move(first, tmp_path / "moved")

    assert logs(moved, "0", "--storage", "a.journal") == ["y=2"]
    assert logs(moved, "0", "--storage", "b.journal") == ["y=3"]
    assert len(list(moved.glob("optuna-mn-logs/s-*"))) == 4
