"""`optuna-mn submit` with no Slurm, or with stand-ins. The real one is in `tests/cluster`."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from harness.commands import facts_of, write_program
from harness.records import present
from harness.searching import open_study
from harness.sweeps import HEAD, checked, write_sweep

from optuna_mn._cli.status.submitted_jobs import SubmittedJobs
from optuna_mn._jobs import notes, slurm
from optuna_mn._submit.batch import Batch, advice_on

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
        (f"-- {RUN} --trials 5 --metric-file '{{checkpoint_dir}}/m.csv' {PROGRAM}", "--step epoch"),
        (f"-- {RUN} --trials 5 {PROGRAM} '{{checkpoint_dir}}' '{{resumed(-r)}}'", "--step epoch"),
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
    assert f"sbatch --array=0-7 --parsable --ignore-pbs --export=ALL {options} " in output
    assert shlex.join(shlex.split(line.replace("secret", "***"))) in output
    assert "Without --step" in output
    assert sorted(os.listdir()) == ["bin", "train.log", "tune.py"]


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ([], "/work/slurm-7_%a.out"),
        (["-o", "logs/%x-%A_%3a.txt"], "/work/logs/*-7_*.txt"),
        (["-oa", "--output=/logs/100%%"], "/logs/100%"),
    ],
)
def test_where_the_output_goes(options, path):
    assert Batch.of(2, ["--chdir", "/work", *options], ["true"]).output_of("7") == path


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ("--metric-file '{checkpoint_dir}/m.csv' --step epoch", False),
        ("--metric-file '{checkpoint_dir}/events'", False),
        ("--metric-file '{checkpoint_dir}/result.json'", True),
        ("--metric-file 'out-{trial}/m.csv'", False),
    ],
)
def test_the_lines_that_the_refusal_of_a_missing_step_leaves_open(here, options, warns):
    code, output = here(f"submit --dry-run -- {RUN} --trials 5 {options} {PROGRAM}")

    assert (code, "Without --step" in output) == (0, warns), output


POLICY = (
    "\nsbatch: error: Batch job submission failed: Job violates accounting/QOS policy (job submit "
    "limit, user's size and/or time limits)"
)


@pytest.mark.parametrize(
    ("refusal", "advice"),
    [
        (f"QOSMaxWallDurationPerJobLimit{POLICY}", "Lower --time"),
        ("Requested time limit is invalid (missing or exceeds some limit)", "Lower --time"),
        ("Invalid account or account/partition combination specified", "--account"),
        (f"QOSMaxSubmitJobPerUserLimit{POLICY}", "Lower --jobs"),
        (f"AssocGrpBillingMinutes{POLICY}", None),
        (f"QOSMinGRES{POLICY}", None),
    ],
)
def test_advice_fits_the_refusal_or_there_is_none(refusal, advice):
    given = advice_on(refusal)

    assert advice in given if advice else given is None


def stand_in(name, output=""):
    """It notes its arguments in `requests`."""
    body = f'echo {name} "$SLURM_CLUSTERS" "$@" >> requests\necho {shlex.quote(output)}'
    write_program(Path("bin"), name, body)


def submit_three(here, answer="7", options=""):
    """Return the submission, and what `submit` has printed."""
    for name, output in {"sbatch": answer, "scontrol": "JobId=7", "scancel": ""}.items():
        stand_in(name, output)
    before = notes.submissions_in().keys()
    code, output = here(f"submit --jobs 3 {options} -- python tune.py")
    assert code == 0, output
    [name] = notes.submissions_in().keys() - before
    return notes.submissions_in()[name], output


@pytest.mark.parametrize(
    "line", ["optuna-mn run --config sweep.yaml", "echo a optuna-mn run --config=sweep.yaml"]
)
def test_a_job_reads_its_sweep_file_as_it_was_submitted(here, monkeypatch, line):
    write_sweep("x: {values: [1]}", f"{HEAD}run_cap: 3\n")
    stand_in("sbatch")
    assert here(f"submit -- {line}")[0] == 0
    [submission] = notes.submissions_in().values()
    os.remove("sweep.yaml")

    monkeypatch.setattr(notes, "this_job", lambda: submission.job(0))

    assert checked()[1].filled.arguments == ["python", "train.py", "--x=1"]
    assert (submission.folder / notes.SWEEP).stat().st_mode & 0o777 == 0o600


def test_a_sweep_file_is_checked_but_may_use_a_jobs_own_variables(here):
    command = "command: [echo, '${envvar:SLURM_TMPDIR}', '${args}']\n"
    line = "submit --dry-run -- optuna-mn run --config sweep.yaml --trials 2"

    write_sweep("x: {valeus: [1]}", HEAD + command)
    code, output = here(line)
    assert (code, "line 5 of sweep.yaml" in output) == (2, True)

    write_sweep("x: {values: [1]}", HEAD + command)
    code, output = here(line)
    assert (code, "unless Slurm sets it" in output) == (0, True)


def queue_shows(submission, *jobs):
    script = submission.folder.absolute() / notes.SCRIPT
    stand_in("squeue", "\n".join(f"{job}|{script}" for job in jobs))


def test_the_cluster_that_took_the_jobs_is_the_one_that_is_asked(here, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", "one,two")
    submission, output = submit_three(here, "7;two")
    queue_shows(submission, "7_0 0 PENDING Priority")

    assert "Submitted job 7 on two," in output
    assert "1 queued job(s) are cancelled" in here("stop")[1]
    requests = [line.split()[:2] for line in Path("requests").read_text().splitlines()]
    asked = [[name, "--clusters=two"] for name in ("scontrol", "squeue", "scancel")]
    assert requests == [["sbatch", "one,two"], *asked]


def test_a_sites_own_exports_are_kept(here, monkeypatch):
    monkeypatch.setenv("SBATCH_EXPORT", "NONE,A=b")

    assert " --export=ALL,A=b " in here("submit --dry-run -- python tune.py")[1]


def test_the_journal_that_was_last_run_here_is_noted_for_the_jobs(here):
    with present(open_study("a.journal")):
        submission, _ = submit_three(here)

    assert submission.sent["journals"] == [os.path.realpath("a.journal")]


def test_status_shows_queued_and_failed_jobs_before_and_after_a_study_exists(here):
    submission, _ = submit_three(here, options="--error=err-%A-%a")
    queue_shows(submission, "7_2 2 PENDING ReqNodeNotAvail, Reserved")
    Path("err-7-0").write_text("Traceback\nImportError: postgresql://me:secret@db\nbye\n")

    code, output = here("status")

    assert (code, output.splitlines()[1:]) == (
        0,
        [
            "Job 7_0 has failed: It was killed, or could not start. ImportError:",
            "postgresql://me:***@db",
            "  Output: err-7-0",
            "Job 7_2 is queued (ReqNodeNotAvail, Reserved)",
        ],
    )
    with present(open_study("a.journal")):
        assert [job["state"] for job in facts_of(here)["submitted"]] == ["failed", "queued"]
        submission.job(0).folder.mkdir()
        submission.job(0).write("joined", {"study": "another", "storage": None})
        assert facts_of(here)["submitted"] == []


def test_old_failures_are_left_out_and_a_watcher_seldom_asks_slurm(here):
    submit_three(here)
    Path("slurm-7_0.out").write_text("Error")
    queue_shows(submit_three(here, "8")[0], "8_1 1 RUNNING None")

    watcher = SubmittedJobs()

    assert [job["name"] for _ in range(3) for job in watcher.read(None)] == ["8_1"] * 3
    assert Path("requests").read_text().count("squeue") == 1


def test_a_whole_description_counts_though_scontrol_exits_with_1(here):
    """Recent releases do that under PrivateData=nodes."""
    stand_in("scontrol", "JobId=7\n  Nodes=n1 CPU_IDs=0-3")
    with open("bin/scontrol", "a") as script:
        script.write("exit 1")

    assert "CPU_IDs" in slurm.describe_with_nodes("7")
