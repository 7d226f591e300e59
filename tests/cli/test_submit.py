"""What `optuna-mn submit` checks before it calls sbatch. Slurm's part is in `tests/cluster`."""

import os
import shlex
import sys

import pytest

from optuna_mn._submit.batch import Batch

RUN = "python -m optuna_mn run --minimize y"
PROGRAM = "-- echo '{x~int(0,9)}'"


@pytest.fixture(autouse=True)
def without_slurm(tmp_path, monkeypatch):
    (programs := tmp_path / "bin").mkdir()
    for name in ("python", "optuna-mn", "echo"):
        (programs / name).symlink_to(sys.executable)
    monkeypatch.setenv("PATH", str(programs))
    (tmp_path / "tune.py").touch()
    (tmp_path / "train.log").write_text("loss=1\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-- python tune.py", "`sbatch` is not on the PATH"),
        ("--jobs 2", "The line is missing"),
        ("--jobs 2 python tune.py", "The line is missing"),
        ("--jobs 0 -- python tune.py", "not a whole number above 0"),
        ("--array=0-3 -- python tune.py", "takes no --array.*--jobs"),
        ("-a0-3 -- python tune.py", "takes no --array"),
        ("--arr 0-3 -- python tune.py", "takes no --array"),
        ("--wrap 'ls' -- python tune.py", "takes no --wrap"),
        ("--signal B:USR1@60 -- python tune.py", "takes no --signal"),
        ("--time=5 job.sh -- python tune.py", "'job.sh' is no option"),
        ("-- 'python tune.py'", "do not put the whole line in quotes"),
        ("-- python tuen.py", "No such file or directory: 'tuen.py'"),
        ("-D bin -- python tune.py", "No such file or directory: 'tune.py'"),
        (f"-- {RUN} {PROGRAM}", "Add --trials"),
        (f"-- optuna-mn run --trials 5 {PROGRAM}", "Name the number to optimise"),
        (f"-- {RUN} --trails 5 {PROGRAM}", "nearest option is --trials"),
        (f"-- {RUN} --trials 5 -- echo", "no search space"),
        (f"-- {RUN} --trials 5 --dry-run {PROGRAM}", "--dry-run to submit itself"),
        (f"--jobs 2 -- {RUN} --trials 5 --storage sqlite:///a.db {PROGRAM}", "study.journal`"),
        (f"-- {RUN} --trials 5 --storage sqlite:// {PROGRAM}", "Add `--storage study.journal`"),
        (f"-- {RUN} --trials 5 --storage train.log {PROGRAM}", "not an Optuna journal"),
        (f"--jobs 2 -- {RUN} --trials 5 --metric-file m.csv {PROGRAM}", "m.csv"),
        # One job with one slot is no exception, since the line may be submitted again.
        (f"-- {RUN} --trials 5 --metric-file m.csv {PROGRAM}", "would all write m.csv"),
        ("-- optuna-mn status", "invalid choice: 'status'"),
    ],
)
def test_a_mistake_is_refused_and_nothing_is_written(here, arguments, words):
    code, output = here(f"submit {arguments}")

    assert code == 2
    assert all(part in output for part in words.split(".*")), output
    assert sorted(os.listdir()) == ["bin", "train.log", "tune.py"]


def test_a_dry_run_shows_the_options_as_typed_and_no_password(here):
    options = "--job-name 'a b' -N2 --gpus-per-node 4 --time=4:00:00 --exclusive -A me"
    # The login node need not have the slots, nor reach the server.
    line = f"{RUN} --trials 5 --ranks-per-trial 512 --per-host --metric-rank 1"
    line += f" --storage postgresql://me:secret@server/db {PROGRAM} '{{checkpoint_dir}}'"

    code, output = here(f"submit --jobs=8 {options} --dry-run -- {line}")

    assert code == 0, output
    assert f"sbatch --array=0-7 --parsable --ignore-pbs {options} " in output
    assert shlex.join(shlex.split(line.replace("secret", "***"))) in output
    assert "Without --step" in output
    assert sorted(os.listdir()) == ["bin", "train.log", "tune.py"]


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ([], "/work/slurm-7_*.out"),
        (["-o", "logs/%x-%A_%3a.txt"], "/work/logs/*-7_*.txt"),
        (["-oa", "--output=/logs/100%%"], "/logs/100%"),
    ],
)
def test_where_the_output_goes(options, path):
    assert Batch.of(2, ["--chdir", "/work", *options], ["true"]).output_of("7") == path
