"""A failed start names its cause and uses up no trial, as when a host is out of processes."""

import os
import subprocess

import pytest
from harness.commands import drive, write
from harness.jobs import states

from optuna_mn._cluster.driver import known_causes

# The driver undoes the fault as soon as the search says that it waits.
UNTIL_IT_WAITS = """
        import errno, os, subprocess
        from optuna_mn._log import logger
        from optuna_mn._search.policy import blame

        blame.FIRST_REST = 1
        logger.addFilter(lambda record: "The search waits" in record.getMessage() and mend() or 1)
"""


def test_a_launcher_that_cannot_be_started_for_a_while(tmp_path):
    output, trials = drive(
        tmp_path,
        f"""{UNTIL_IT_WAITS}
        popen = subprocess.Popen

        def refusing(*arguments, **options):
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))

        def spoil(study, trial):
            subprocess.Popen = popen if trial.number else refusing

        def mend():
            subprocess.Popen = popen

        command = Command(lambda trial: ["echo", "y=1"], metric="y")
        make_study("mpi").optimize(command, 2, callbacks=[spoil])
        """,
    )

    assert states(trials) == ["COMPLETE"] * 2
    assert "Resource temporarily unavailable" in output.partition("The search waits")[2]


def test_an_agent_that_cannot_fork_for_a_while(tmp_path):
    write(
        tmp_path,
        "sitecustomize.py",
        """
        import errno, itertools, os

        fork, count = os.fork, itertools.count()

        def refusing():
            if next(count) > 2 and not os.path.exists("mended"):
                raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            return fork()

        os.fork = refusing
        """,
    )
    output, trials = drive(
        tmp_path,
        f"""{UNTIL_IT_WAITS}
        def mend():
            open("mended", "w").close()

        os.environ["PYTHONPATH"] = os.getcwd()
        make_study().optimize(Command(lambda trial: ["echo", "y=1"], metric="y"), 2)
        """,
    )

    assert states(trials) == ["COMPLETE"] * 2
    waiting = output.partition("The search waits")[2]
    assert "Rank 1: [Errno 11] Resource temporarily unavailable" in waiting


@pytest.fixture
def small_disk(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("Mounting a file system needs root.")
    (folder := tmp_path / "optuna-mn-logs").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "nr_inodes=40", "none", folder], check=True)
    yield
    subprocess.run(["umount", folder], check=True)


FILLING = """
        import contextlib, glob, itertools

        def fill():
            with contextlib.suppress(OSError):
                for name in itertools.count():
                    open(f"optuna-mn-logs/filler-{name}", "w").close()

        def mend():
            for path in glob.glob("optuna-mn-logs/filler-*"):
                os.remove(path)
"""


@pytest.mark.cluster
@pytest.mark.parametrize("when", ["between trials", "as the trial starts"])
def test_a_log_disk_that_has_no_inodes_left_for_a_while(tmp_path, small_disk, when):
    output, trials = drive(
        tmp_path,
        f"""{UNTIL_IT_WAITS}{FILLING}
        seen = set()

        def fill_once(now):
            if now == {when!r} and now not in seen:
                seen.add(now)
                fill()

        def arguments(trial):
            if trial.number:
                fill_once("as the trial starts")
            return ["echo", "y", trial.suggest_float("x", 0, 1)]

        callbacks = [lambda study, trial: fill_once("between trials")]
        make_study().optimize(Command(arguments, metric="y"), 2, callbacks=callbacks)
        """,
    )

    assert [trial.value for trial in trials] == [trial.params["x"] for trial in trials[:2]]
    assert "No space left on device" in output.partition("The search waits")[2]


@pytest.mark.cluster
def test_before_the_first_trial_it_raises_at_once(tmp_path, small_disk):
    output, trials = drive(
        tmp_path,
        f"""{FILLING}
        study = make_study()
        fill()
        try:
            study.optimize(Command(lambda trial: ["echo", "y=1"], metric="y"), 2)
        except optuna_mn.WorkerLostError as error:
            print("raised:", error)
        """,
    )

    assert trials == []
    assert "No space left on device" in output.partition("raised:")[2]


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("srun: error: task 0 launch failed: Error configuring interconnect", "--network=no_vni"),
        ("libfabric:cxi: fi_domain() failed: Function not implemented", "single_node_vni"),
        ("Unable to create step for job 7: Step limit reached for this job", "MaxStepCount"),
        ("error: Invalid generic resource (gres) specification", "more than the job has"),
        ('failed: execution daemon on host "node2" didn\'t accept task', "a slot for each GPU"),
        ("me@node2: Permission denied (publickey).", "with no password"),
        ("python: error while loading shared libraries: libpython3.12.so", "LD_LIBRARY_PATH"),
        ("env: '/env/bin/python3.12': No such file or directory", "at the same paths"),
        ("bash: line 1: /opt/mpi/bin/orted: No such file or directory", "needs this MPI"),
    ],
)
def test_the_one_cause_that_fits_an_output_is_named(output, words):
    [cause] = known_causes.fitting(output)

    assert words in cause


def test_a_file_that_may_not_be_read_is_not_taken_for_a_refused_login():
    assert known_causes.fitting("PermissionError: [Errno 13] Permission denied: 'data'") == []
