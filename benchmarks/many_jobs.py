"""The benchmarks of one search in many jobs, for run.py.

As a script it is one of their drivers: many_jobs.py JOURNAL SLOTS TOTAL SECONDS
"""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import optuna

import optuna_mn

DRIVERS, SLOTS, SECONDS, ROUNDS = 32, 2, 10, 12
REPORTS = 10
# Every 3 s, another user's job leaves one of the 12 cores, and one that waits takes it.
CORES, OTHERS_SECONDS = 12, 36
BACKFILL = "SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1\n"


def drive(journal, slots, total, seconds):
    def objective(trial, comm):
        began = time.time()
        x = sum(trial.suggest_float(f"x{index}", 0, 1) for index in range(10))
        for step in range(REPORTS):
            time.sleep(seconds / REPORTS)
            trial.report(x, step)
            trial.should_prune()
        trial.set_user_attr("times", [began, time.time()])
        return x

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    optuna_mn.create_study(
        study_name="many",
        storage=journal,
        load_if_exists=True,
        sampler=optuna.samplers.RandomSampler(),
        comm=optuna_mn.Cluster("mpi", ranks=slots),
        ranks_per_trial=1,
    ).optimize(objective, total_trials=total)


def times_in(journal):
    backend = optuna.storages.journal.JournalFileBackend(str(journal))
    study = optuna.load_study(study_name="many", storage=optuna.storages.JournalStorage(backend))
    return [(trial, *trial.user_attrs["times"]) for trial in study.trials]


def busy_share(folder, drivers):
    """The share of slot time in epochs, from when every slot has a trial until the last starts."""
    from harness import processes

    journal, slots = Path(folder, f"{drivers}.journal"), drivers * SLOTS
    line = [sys.executable, __file__, journal, SLOTS, slots * ROUNDS, SECONDS]
    with contextlib.ExitStack() as jobs:
        for job in [jobs.enter_context(processes.Launched(line, folder)) for _ in range(drivers)]:
            assert job.wait(900) == 0, job.output
    trials, first = times_in(journal), {}
    for trial, start, _ in trials:
        [stretch] = trial.system_attrs["optuna_mn:placement"]
        first.setdefault((*stretch["period"], str(stretch["hosts"])), start)
    began, ended = max(first.values()), max(start for _, start, _ in trials)
    assert len(first) == slots and ended - began > 3 * SECONDS
    asleep = sum(
        SECONDS * max(0, min(end, ended) - max(start, began)) / (end - start)
        for _, start, end in trials
    )
    return asleep / slots / (ended - began), len(trials) - slots * ROUNDS


def drivers(bench):
    (one, _), (many, over) = (busy_share(bench.folder, count) for count in (1, DRIVERS))
    print(f"Slots busy: {one:.1%} with one driver, {many:.1%} with {DRIVERS}, {many / one:.3f} x")
    print(f"The total is over by {over}.")


def until_finished(jobs, cores):
    """Seconds from the submission to the last result, behind the same queue each time."""
    from harness.hosts import OVER_TCP, Hosts
    from harness.slurm import Slurm
    from harness.submitting import Submitted

    with contextlib.ExitStack() as undo:
        homes = [Path(undo.enter_context(tempfile.TemporaryDirectory())) for _ in range(3)]
        slurm = undo.enter_context(Slurm(undo.enter_context(Hosts(homes[0])), homes[1]))
        slurm.start(more=BACKFILL)
        slurm.env |= OVER_TCP
        search = Submitted(slurm, homes[2])

        def another_users(seconds):
            slurm("sbatch", "--time=1", "--output=/dev/null", f"--wrap=sleep {seconds}")

        for index in range(CORES):
            another_users(OTHERS_SECONDS * (index + 1) // CORES)
        began = time.time()
        line = [sys.executable, __file__, "many.journal", cores, 8, SECONDS]
        search.submit(f"--jobs={jobs}", f"--ntasks={cores}", "--time=2", "--", *line)
        for _ in range(3 * CORES):
            another_users(OTHERS_SECONDS)
        assert {search.end_of(index) for index in range(jobs)} <= {"COMPLETED", "CANCELLED"}
        trials = times_in(homes[2] / "many.journal")
        slurm("scancel", "--me")
    return min(start for _, start, _ in trials) - began, max(end for *_, end in trials) - began


def queue(bench):
    rounds = [[until_finished(4, 2), until_finished(1, 8)] for _ in range(bench.rounds)]
    small, large = (
        list(map(statistics.median, zip(*each, strict=True))) for each in zip(*rounds, strict=True)
    )
    for label, (first, last) in {"Four jobs of 2 cores": small, "One of 8": large}.items():
        print(f"{label}: the first trial starts after {first:.0f} s, the last ends at {last:.0f} s")
    print(f"The small jobs finish {large[1] / small[1]:.2f} times sooner.")


if __name__ == "__main__":
    drive(sys.argv[1], *map(int, sys.argv[2:]))
