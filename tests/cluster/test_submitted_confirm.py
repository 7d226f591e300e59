"""`confirm` in submitted jobs of a real Slurm. Run by `make test-cluster`."""

import pytest
from harness.commands import write
from harness.hosts import OVER_TCP
from harness.jobs import states
from harness.submitting import SCRIPT, Submitted

pytestmark = pytest.mark.cluster
STEPS = 9
TABLE = "In the search"
CONFIRM = "print(study.confirm(objective, seeds=3))"


@pytest.fixture
def search(slurm, tmp_path):
    slurm.env |= OVER_TCP
    return Submitted(slurm, tmp_path, name="gated")


def confirming(search, line):
    """The search's one trial is number 0, and so is the first run. Both are allowed to finish."""
    search.allow(STEPS, trial=0)
    if line == "command":
        return search.command(1, "--study-name=gated", "--confirm=3")
    write(search.folder, "tune.py", f"{SCRIPT}    {CONFIRM}")
    return search.script(1)


@pytest.mark.parametrize("line", ["script", "command"])
def test_a_job_that_is_requeued_in_the_middle_repeats_no_finished_run(search, line):
    search.submit("-N1", "-n1", "--", *confirming(search, line))
    search.wait(lambda: len(search.starts()) == 3)
    search.name = "gated-confirm"

    # More often than a job may be queued again without progress.
    for step in range(4):
        search.allow(step + 1, trial=1)
        search.wait_for_step(1, step)
        search.signal_the_limit(0)
        search.wait(lambda step=step: (1, 0, step + 1) in search.starts())
    search.allow(STEPS, trial=1)
    search.allow(STEPS)

    assert (search.end_of(0), search.field(0, "Restarts")) == ("COMPLETED", "4"), search.output()
    first_steps = [(trial, step) for trial, _, step in search.starts()]
    assert first_steps == [(0, 0), (0, 0), *((1, step) for step in range(5)), (2, 0)]
    assert sorted(states(search.trials())) == ["COMPLETE"] * 3 + ["FAIL"] * 4
    assert search.output().count(TABLE) == 1
    assert "failed" not in search.output() and "missing" not in search.output()


def test_jobs_share_the_runs_of_a_search_that_has_reached_its_total(search):
    search.allow(STEPS, trial=0)
    search.submit("--", *search.command(1, "--study-name=gated"))
    assert search.end_of(0) == "COMPLETED"
    search.name = "gated-confirm"

    search.submit("--jobs=2", "-N1", "-n1", "--", *confirming(search, "command"))
    for run in (1, 2):
        search.wait_for_step(run, 0)
    search.allow(STEPS)

    assert [search.end_of(0), search.end_of(1)] == ["COMPLETED"] * 2, search.output()
    assert {job for run, job, _ in search.starts() if run} == {0, 1}
    assert states(search.trials()) == ["COMPLETE"] * 3
    assert search.output().count(TABLE) == 1


def test_an_objective_that_differs_in_each_run_is_not_queued_for_ever(search):
    line = confirming(search, "script")
    script = (search.folder / "tune.py").read_text().replace("comm.barrier()", "print(began)")
    write(search.folder, "tune.py", script.replace("\nstudy = ", "\nbegan = time.time()\nstudy = "))
    search.submit("-N1", "-n1", "--", *line)

    for starts in range(3, 7):
        search.wait(lambda starts=starts: len(search.starts()) == starts)
        search.wait(lambda n=starts: len(list(search.folder.glob("*/*confirm*/*/step"))) == n - 1)
        search.signal_the_limit(0)

    assert (search.end_of(0), search.field(0, "Restarts")) == ("FAILED", "3"), search.output()
