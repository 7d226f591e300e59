"""One search in several jobs of a real Slurm. Run by `make test-cluster`."""

import json
import re
import signal
import sys

import psutil
import pytest
from harness.commands import CLI, write
from harness.hosts import OVER_TCP
from harness.jobs import states
from harness.processes import ROOT
from harness.slurm import AS_A_USER, Slurm, site_with_a_user
from harness.submitting import Submitted
from harness.sweeps import HEAD, OPTIMIZERS, write_sweep

pytestmark = pytest.mark.cluster
STEPS = 9
# The progress bar has "Best trial:".
BEST = "Best trial "
PREEMPTION = """
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=low Nodes=node1 PriorityTier=1 GraceTime={grace}
PartitionName=high Nodes=node1 PriorityTier=2
"""


@pytest.fixture
def search(slurm, tmp_path):
    slurm.env |= OVER_TCP
    return Submitted(slurm, tmp_path)


@pytest.mark.parametrize(
    ("line", "storage"), [("command", "journal"), ("script", "journal"), ("script", "postgresql")]
)
def test_four_jobs_outlast_a_cancel_a_kill_and_five_time_limits(search, line, storage, request):
    if storage == "postgresql":
        search.storage = request.getfixturevalue("server").new_database(by_socket=True)
    tasks = 2 if (line, storage) == ("script", "journal") else 1
    output = search.submit(
        "--jobs=5", "--hold", "-N1", "-n", tasks, "--", *getattr(search, line)(6)
    )
    assert f"{search.folder}/slurm-{search.array}_*.out" in output

    for index in range(4):
        search.slurm("scontrol", "release", search.job(index))
        search.wait_for_step(index, 0)
    search.slurm("scancel", search.job(1))
    search.kill(2)
    search.wait(lambda: "WAITING" in states(search.trials()))
    search.allow(1, trial=0)
    search.allow(STEPS)

    # It must not leave while the killed job's trial still looks alive.
    assert search.end_of(3) == "COMPLETED", search.output(3)
    assert states(search.trials()).count("COMPLETE") == 5
    assert {(1, 3, 1), (2, 3, 1)} <= set(search.starts())
    # The killed job's own heartbeat is watched apart from its trial's, and may lapse a beat later.
    search.wait(lambda: len(search.records()) == 1)
    for step in range(1, 6):
        search.allow(step + 1, trial=0)
        search.wait_for_step(0, step)
        search.signal_the_limit(0)
        search.wait(lambda step=step: (0, 0, step + 1) in search.starts())
    search.allow(STEPS, trial=0)

    ends = [search.end_of(index) for index in range(5)]
    assert ends == ["COMPLETED", "CANCELLED", "FAILED", "COMPLETED", "CANCELLED"], search.output()
    assert search.field(0, "Restarts") == "5"
    assert search.output().count(BEST) == search.output(0).count(BEST) == 1
    complete = [trial for trial in search.trials() if trial.state.name == "COMPLETE"]
    assert sorted(states(search.trials())) == ["COMPLETE"] * 6 + ["FAIL"] * 7
    for trial in complete:
        assert trial.intermediate_values == {n: trial.params["x"] + n for n in range(STEPS)}


def test_a_real_time_limit_and_then_three_runs_with_no_new_step(search):
    search.submit("--time=1", "--", *search.script(1))

    for runs in (2, 3, 4):
        search.wait(lambda runs=runs: len(search.starts()) == runs)
        search.signal_the_limit(0)

    assert (search.end_of(0), search.field(0, "Restarts")) == ("FAILED", "3"), search.output()
    assert search.output().count("It is queued again") == 3
    assert "A step must fit the time limit" in search.output()
    assert "DUE TO TIME LIMIT" not in search.output()
    assert states(search.trials()) == ["FAIL"] * 4 + ["WAITING"]
    assert search.output().count("was interrupted by SIGTERM") == 4
    assert "failed" not in search.output()
    assert search.output().count(f"Under Slurm job {search.job(0)},") == 4
    assert f"Job {search.job(0)} has failed: This job's time is up." in search.cli("status")[1]


def edit_script(search, old, new):
    script = (search.folder / "tune.py").read_text()
    assert old in script
    write(search.folder, "tune.py", script.replace(old, new))


def test_a_job_ends_once_three_trials_are_given_up_at_time_limits(search):
    edit_script(search, "checkpoint_dir=", "max_retries=0, ranks_per_trial=1, checkpoint_dir=")
    search.submit("-N1", "-n2", "--", *search.script(9))

    for trials in ((0, 1), (2, 3)):
        for trial in trials:
            search.wait_for_step(trial, 0)
        search.signal_the_limit(0)

    assert (search.end_of(0), search.field(0, "Restarts")) == ("FAILED", "1"), search.output()
    assert "4 trials have been given up at time limits" in search.output()


def test_the_end_spares_a_higher_total_and_the_same_line_for_another_study(search):
    edit_script(search, '"gated", storage', 'open("name").read(), storage')
    write(search.folder, "name", "gated")
    search.submit("--", *search.script(1))
    first = search.array
    search.wait_for_step(0, 0)
    later = {}
    for name, total in (("gated", 2), ("another", 1)):
        search.submit("--hold", "--", *search.script(total))
        later[name] = search.array
    search.allow(STEPS)

    assert search.end_of(0, first) == "COMPLETED"
    for name, search.array in later.items():
        write(search.folder, "name", name)
        search.slurm("scontrol", "release", search.job(0))
        assert (search.end_of(0), search.output().count(BEST)) == ("COMPLETED", 1), search.output()
    assert len(search.starts()) == 3


def test_status_shows_jobs_that_are_queued_or_have_died_at_import(search):
    edit_script(search, "import optuna,", "import tocrh, optuna,")
    search.submit("--jobs=3", "--hold", "--output=%j.log", "--", *search.script(1))
    search.slurm("scontrol", "release", search.job(0))
    assert search.end_of(0) == "FAILED"

    code, output = search.cli("status")

    [log] = search.folder.glob("[0-9]*.log")
    assert (code, " ".join(output.split())) == (
        0,
        f"No study to show yet Job {search.job(0)} has failed: It exited with 1. "
        f"ModuleNotFoundError: No module named 'tocrh' Output: {log.name} "
        f"Job {search.job(1)} and 1 more are queued (JobHeldUser)",
    )


@pytest.fixture
def strict_site():
    """An ordinary user's search, on a Slurm that hides its nodes and exports no variables."""
    with site_with_a_user("strict", more="PrivateData=nodes\nMessageTimeout=3\n") as (slurm, home):
        slurm.env |= {"SBATCH_EXPORT": "NONE"}
        search = Submitted(slurm, home)
        search.under = list(AS_A_USER)
        yield search


def test_an_ordinary_user_submits_from_inside_a_job_and_the_controller_is_away(strict_site):
    search, slurm = strict_site, strict_site.slurm
    gate = "print('Before {0}')\nwhile os.path.exists('{0}'): time.sleep(0.1)\nstudy{1}"
    edit_script(search, "study = ", gate.format("opening", " = "))
    edit_script(search, "study.optimize", gate.format("launching", ".optimize"))
    note = (
        "trial.set_user_attr('seen', [os.getuid(), comm.size, os.environ['SLURM_OOM_KILL_STEP']])"
    )
    edit_script(search, "comm.barrier()", note)
    for name in ("opening", "launching"):
        (search.folder / name).touch()
    # As in `srun --pty`, the user types in the first task of a step.
    search.under += ["srun", "--nodelist=node3", "--ntasks=2", "--gpus=1"]
    search.under += ["sh", "-c", '[ $SLURM_PROCID = 1 ] || exec "$@"', "sh"]
    search.submit("-N2", "--gpus-per-node=2", "--", "python", *search.script(1)[1:])

    def while_the_controller_is_away(act, words):
        slurm.stop_controller()
        before = search.output().count(words)
        act()
        search.wait(lambda: search.output().count(words) > before)
        slurm.start_controller()

    def reach_the_limit():
        def is_runner(line):
            return line[2:3] == ["optuna_mn._submit"] and str(search.folder) in line[3]

        [runner] = [
            p for p in psutil.process_iter(["cmdline"]) if is_runner(p.info["cmdline"] or [])
        ]
        runner.send_signal(signal.SIGUSR1)

    for name, words in {"opening": "is not answering", "launching": "controller is down"}.items():
        search.wait(lambda name=name: f"Before {name}" in search.output())
        while_the_controller_is_away((search.folder / name).unlink, words)
    search.wait_for_step(0, 0)
    while_the_controller_is_away(reach_the_limit, "is not answering")
    search.wait(lambda: search.field(0, "JobState") == "PENDING")
    slurm("scontrol", "update", f"job={search.job(0)}", "StartTime=now")
    search.allow(STEPS)

    assert (search.end_of(0), search.field(0, "Restarts")) == ("COMPLETED", "1"), search.output()
    assert search.trials()[-1].user_attrs["seen"] == [1, 4, "0"]


def test_what_follows_starts_again_after_a_requeue_or_a_new_submission(search):
    search.allow(STEPS)
    (search.folder / "linger").touch()
    search.submit("--jobs=2", "--hold", "--", *search.script(2))
    queued = search.array
    search.submit("--jobs=2", "--", *search.script(2))

    search.wait(lambda: BEST in search.output())
    last = int(BEST in search.output(1))
    assert search.end_of(1 - last) == "COMPLETED"
    # Nothing shows which study the earlier jobs are of, until one of them has run.
    search.slurm("scontrol", "release", f"{queued}_0")
    assert [search.end_of(index, queued) for index in (0, 1)] == ["COMPLETED", "CANCELLED"]
    assert BEST not in (search.folder / f"slurm-{queued}_0.out").read_text()
    search.slurm("scontrol", "requeue", search.job(last))
    search.wait(lambda: search.output(last).count(BEST) == 2)
    search.slurm("scancel", search.job(last))
    assert search.end_of(last) == "CANCELLED"
    (search.folder / "linger").unlink()
    before = search.trials()
    search.submit("--jobs=2", "--", *search.script(2))

    assert {search.end_of(0), search.end_of(1)} <= {"COMPLETED", "CANCELLED"}
    assert search.output().count(BEST) == 1
    assert search.trials() == before


@pytest.mark.parametrize("grace", [0, 600])
def test_a_job_is_preempted_twice(hosts, tmp_path, tmp_path_factory, grace):
    with Slurm(hosts, tmp_path_factory.mktemp("slurm")) as slurm:
        slurm.start(more=PREEMPTION.format(grace=grace))
        slurm.env |= OVER_TCP
        search = Submitted(slurm, tmp_path)
        search.submit("--partition=low", "-n2", "--", *search.script(1))

        for step in range(2):
            search.allow(step + 1)
            search.wait_for_step(0, step)
            slurm("sbatch", "--partition=high", "--exclusive", "--wrap=true", cwd=tmp_path)
            search.wait(lambda step=step: search.field(0, "Restarts") == str(step + 1))
        search.allow(STEPS)

        assert search.end_of(0) == "COMPLETED", search.output()
    last = search.trials()[-1]
    assert last.system_attrs["retry_history"] == [0, 1], search.output()
    assert list(last.intermediate_values) == list(range(STEPS))


def test_mpi_starts_beside_what_the_ranks_of_an_earlier_run_have_left(search):
    """MPICH names its shared memory after the job and the step, and a killed rank leaves it."""
    program = (search.folder / "gated.py").read_text()
    write(search.folder, "gated.py", f"from mpi4py import MPI\n{program}")
    line = search.command(1, "--framework=mpi", "--ranks-per-trial=2")
    search.submit("--nodelist=node1", "-n2", "--", *line)
    search.wait_for_step(0, 0)

    search.signal_the_limit(0)
    search.wait(lambda: search.field(0, "Restarts") == "1")
    search.allow(STEPS)

    assert search.end_of(0) == "COMPLETED", search.output()
    assert states(search.trials()) == ["FAIL", "COMPLETE"], search.output()


@pytest.mark.own_slurm
def test_a_job_that_loses_a_node_is_queued_again(search):
    search.submit("--nodes=2", "--ntasks-per-node=1", "--", *search.script(1))
    search.wait_for_step(0, 0)

    search.slurm("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
    search.wait(lambda: search.field(0, "Restarts") == "1")
    search.allow(STEPS)

    assert search.end_of(0) == "COMPLETED", search.output()
    assert (states(search.trials()), search.starts()[-1]) == (["FAIL", "COMPLETE"], (0, 0, 1))


IMPATIENT_DURING_THE_OUTAGE = """
import os, threading, time
from optuna_mn._storage.write_behind import worker
def shorten_the_limit():
    while not os.path.exists("outage"):
        time.sleep(0.05)
    worker.OUTAGE_LIMIT = 2
threading.Thread(target=shorten_the_limit, daemon=True).start()
"""


def test_a_job_that_loses_its_storage_is_queued_again(search, server):
    search.storage = server.new_database(by_socket=True)
    script = (search.folder / "tune.py").read_text()
    write(search.folder, "tune.py", IMPATIENT_DURING_THE_OUTAGE + script)
    search.submit("--", *search.script(1))
    search.wait_for_step(0, 0)

    server.stop()
    try:
        (search.folder / "outage").touch()
        search.allow(STEPS)
        search.wait(lambda: "lost its hosts or its storage" in search.output())
        (search.folder / "outage").unlink()
    finally:
        server.start()

    assert search.end_of(0) == "COMPLETED", search.output()
    assert states(search.trials()).count("COMPLETE") == 1


def test_mistakes_and_slurms_refusals(search):
    line = ["--", *search.script(1)]
    for options, words in {
        "--partition=none": ["invalid partition specified: none", "sinfo"],
        "--jobs=5000": ["Invalid job array specification", "Lower --jobs"],
        "--gpu-per-nod=1": ["unrecognized option", "man sbatch"],
    }.items():
        code, output = search.try_to_submit(options, *line)
        assert (code, [each for each in words if each not in output]) == (2, []), output
    code, output = search.try_to_submit("--test-only", *line)
    assert (code, "to start at" in output, "Submitted" in output) == (0, True, False), output
    assert not (search.folder / ".optuna-mn").exists()

    assert "Requeue=0" in search.submit("--no-requeue", *line)
    search.wait_for_step(0, 0)
    search.signal_the_limit(0)
    assert search.end_of(0) == "FAILED"
    assert "operation is presently disabled" in search.output()
    assert "Submit the line again" in search.output()

    search.storage = "sqlite:///study.db"
    search.submit("--jobs=3", "--hold", "--", *search.script(1))
    search.slurm("scontrol", "release", search.job(0))
    assert [search.end_of(index) for index in range(3)] == ["FAILED", "CANCELLED", "CANCELLED"]
    assert (search.field(0, "Restarts"), "study.journal" in search.output()) == ("0", True)


def test_the_line_stays_text(search):
    words = [
        "it's $(touch made); `a`  *",
        "\n#SBATCH --partition=none\n#PBS -q none\n",
        "",
        "-é\udcff",
    ]
    show = "import json, sys; print(json.dumps(sys.argv[1:]))"

    search.submit("-J", "a $name", "--output=out %A %a", "--", sys.executable, "-c", show, *words)

    assert search.end_of(0) == "COMPLETED"
    shown, warning = (search.folder / f"out {search.array} 0").read_text().splitlines()
    assert json.loads(shown) == words
    assert "without a shared search" in warning
    assert not (search.folder / "made").exists()


def test_queued_jobs_share_the_grid_of_a_sweep_file_as_it_was_submitted(search):
    command = "command: [sh, -c, 'echo loss=$#', sh, '${args}']\n"
    write_sweep(OPTIMIZERS, f"{HEAD}method: grid\nrun_cap: 9\n{command}", search.folder)
    line = [*CLI, "run", "--config", "sweep.yaml", "--storage", search.storage]
    search.submit("--jobs=2", "--hold", "--", *line)
    (search.folder / "sweep.yaml").write_text("half edited: [")

    search.slurm("scontrol", "release", search.array)

    assert {search.end_of(index) for index in range(2)} <= {"COMPLETED", "CANCELLED"}
    trials = search.trials()
    assert len(trials) == len({tuple(trial.params.values()) for trial in trials}) == 6
    assert all(trial.value == len(trial.params) for trial in trials)
    assert search.output().count(BEST) == 1


def test_a_sweep_files_target_ends_its_jobs_and_those_of_a_later_submission(search):
    head = "metric: {name: loss, target: 1}\nrun_cap: 1000\ncommand: [echo, loss=1, '${args}']\n"
    write_sweep("x: {min: 0.0, max: 1.0}", head, search.folder)
    line = [*CLI, "run", "--config", "sweep.yaml", "--storage", search.storage]
    counts = []

    for jobs in (2, 1):
        search.submit(f"--jobs={jobs}", "--", *line)
        assert {search.end_of(index) for index in range(jobs)} <= {"COMPLETED", "CANCELLED"}
        assert "has reached the target" in search.output()
        assert "To see every trial" in search.output()
        assert "without a shared search" not in search.output()
        counts.append(len(search.trials()))

    assert counts[0] == counts[1] < 10


def test_the_example_is_requeued_and_resumes(search):
    (search.folder / "examples").symlink_to(ROOT / "examples")
    [line] = re.findall(
        "^optuna-mn submit (.*)", (ROOT / "examples/cluster_digits.py").read_text(), re.M
    )
    search.storage = "digits.journal"
    search.submit(*line.replace("--jobs 2", "--jobs 1").split(), "--trials=2")
    search.wait(lambda: list(search.folder.glob("checkpoints/*/trial-0/latest.pt")))

    search.slurm("scontrol", "requeue", search.job(0))

    assert (search.end_of(0), search.field(0, "Restarts")) == ("COMPLETED", "1"), search.output()
    # The second trial's parameters are random, so it may be worse than the first.
    assert states(search.trials()) in (["FAIL", "COMPLETE", end] for end in ("COMPLETE", "PRUNED"))
    assert list(search.trials()[1].intermediate_values)[-1] == 19
    logs = search.folder.glob("optuna-mn-logs/*/trial-1/rank-0.log")
    assert "Resuming at epoch" in "".join(log.read_text() for log in logs)


def test_stop_reaches_running_and_queued_jobs_and_a_later_submission_runs(search):
    search.submit("--jobs=2", "--hold", "--", *search.script(9))
    assert "2 queued job(s) are cancelled" in search.stop()
    assert [search.end_of(index) for index in range(2)] == ["CANCELLED"] * 2
    search.submit("--hold", "--", *search.script(10))
    unknown = search.array
    search.submit("--jobs=3", "--hold", "--", *search.script(9))
    for index in range(2):
        search.slurm("scontrol", "release", search.job(index))
        search.wait_for_step(index, 0)

    output = search.stop()

    assert "2 running job(s) will finish their trials" in output
    assert f"To cancel them: scancel {unknown}" in output
    assert search.end_of(2) == "CANCELLED"
    search.wait(lambda: "The search was stopped" in search.output(1))
    search.signal_the_limit(1)
    search.allow(STEPS, trial=0)
    assert [search.end_of(index) for index in range(2)] == ["COMPLETED", "FAILED"], search.output()
    assert (search.field(1, "Restarts"), BEST in search.output()) == ("0", False)
    search.slurm("scontrol", "release", f"{unknown}_0")
    assert search.end_of(0, unknown) == "COMPLETED"
    assert states(search.trials()) == ["COMPLETE", "FAIL", "WAITING"]

    search.allow(STEPS)
    search.submit("--", *search.script(3))

    assert (search.end_of(0), search.output().count(BEST)) == ("COMPLETED", 1), search.output()
    assert states(search.trials()) == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]
