"""500 trials on a `Cluster`, under seeded faults of its workers, its driver and its PostgreSQL.

It fails unless the total is exact, nothing is left running, only frozen trials have timed out, and
the driver does not grow. The variable SEED chooses the faults, and FRAMEWORK is mpi or torch.
"""

import collections
import contextlib
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness import postgres, processes
from harness.jobs import states, stored_trials

TOTAL = 500
# The first driver is spared for this long, so that growth in it would show.
SPARED_FOR = 350
TO_WORKERS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM, signal.SIGINT, signal.SIGSTOP)
TO_DRIVER = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
STALL_TIMEOUT = 2
FRAMEWORK = os.environ.get("FRAMEWORK", "mpi")
KB_FOR_A_TRIAL = 25


def drive():
    import optuna

    import optuna_mn
    from optuna_mn._cluster.driver import group

    def objective(trial, comm):
        x = trial.suggest_float("x", 0, 1)
        for step in range(4):
            time.sleep(0.03)
            trial.report(optuna_mn.mean(x, comm), step)
        return x

    def measure(study, trial):
        me = psutil.Process()
        with open("usage", "a") as file:
            print(me.pid, me.memory_info().rss >> 10, me.num_threads(), me.num_fds(), file=file)

    # A worker that is stopped while it loads would hold its slots for a quarter of an hour.
    group.TIME_TO_LOAD = 10
    optuna_mn.create_study(
        study_name="chaos",
        storage=os.environ["STORAGE"],
        load_if_exists=True,
        sampler=optuna.samplers.RandomSampler(),
        comm=optuna_mn.Cluster(FRAMEWORK, ranks=6),
        ranks_per_trial=2,
        heartbeat_interval=1,
    ).optimize(
        objective,
        total_trials=TOTAL,
        callbacks=[measure],
        stall_timeout=STALL_TIMEOUT,
        failure_timeout=0.2,
    )


def usage(folder):
    lines = (folder / "usage").read_text().splitlines() if (folder / "usage").exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def end_driver(driver, counts):
    signum = min(TO_DRIVER, key=lambda each: counts["driver", each.name])
    counts["driver", signum.name] += 1
    driver.send_signal(signum)


def role_of(process):
    """An agent's forks keep its command line, so their ancestors tell them apart."""
    roles = [each.cmdline()[2:3] for each in (process, *process.parents())]
    if roles[0] == ["agent"]:
        return ("agent", "supervisor", "worker")[roles.count(["agent"]) - 1]
    return roles[0][0] if roles[0] in (["supervisor"], ["worker"]) else "launcher"


def strike(rng, driver, server, may_end_driver, counts):
    counts["faults", "tried"] += 1
    if (turn := counts["faults", "tried"] % 7) == 2:
        counts["driver", "SIGSTOP"] += 1
        driver.suspend()
        time.sleep(2 * STALL_TIMEOUT)
        driver.resume()
    elif turn == 5:
        counts["database", "stopped"] += 1
        server.stop()
        try:
            time.sleep(2 * STALL_TIMEOUT)
            if may_end_driver:
                counts["database", "stopped as the driver ends"] += 1
                end_driver(driver, counts)
                time.sleep(5)
        finally:
            server.start()
    elif may_end_driver and rng.random() < 0.3:
        end_driver(driver, counts)
    elif children := driver.children(recursive=True):
        victim, signum = rng.choice(children), rng.choice(TO_WORKERS)
        role = role_of(victim)
        # Only the driver can end a stopped supervisor, and the driver may be killed next.
        if signum != signal.SIGSTOP or role == "worker":
            counts[role, signum.name] += 1
            victim.send_signal(signum)


def main(folder, server, seed):
    url = server.new_database()
    rng, counts, code = random.Random(seed), collections.Counter(), None
    while code != 0:
        with processes.Launched(
            [sys.executable, __file__, "drive"], folder, {"STORAGE": url}
        ) as launched:
            trials_before = len(usage(folder))
            processes.wait_until(
                lambda n=trials_before: (
                    len(usage(folder)) > n or launched.process.poll() is not None
                )
            )
            while launched.process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    driver = psutil.Process(launched.process.pid)
                    strike(rng, driver, server, len(usage(folder)) > SPARED_FOR, counts)
                time.sleep(rng.uniform(0.5, 3))
            # This fails if a process outlives the driver by five seconds.
            code = launched.wait(1)
            assert code in (0, 143, -2, -9, -15), launched.output
        counts["driver", "started"] += 1

    trials = stored_trials(url)
    ends = collections.Counter(states(trials))
    failures = (trial.user_attrs.get("optuna_mn:failure") for trial in trials)
    causes = collections.Counter(failure["type"] for failure in failures if failure)
    rows = usage(folder)
    first = [row[1:] for row in rows if row[0] == rows[0][0]]
    early, late = (list(zip(*part, strict=True)) for part in (first[50:150], first[-100:]))
    memory = (statistics.median(late[0]) - statistics.median(early[0])) / 1024
    threads, files = (max(late[column]) - max(early[column]) for column in (1, 2))
    print(*(f"{who} {what}: {n}" for (who, what), n in sorted(counts.items())), sep="\n")
    print(
        dict(ends),
        dict(causes),
        f"Over {len(first)} trials: {memory:+.1f} MB, {threads:+} threads, {files:+} files",
    )
    assert (ends["COMPLETE"], ends["RUNNING"]) == (TOTAL, 0)
    assert causes["TrialTimeoutError"] <= counts["worker", "SIGSTOP"]
    assert counts["driver", "SIGSTOP"] and counts["database", "stopped"]
    assert not list(folder.glob("unstored-*"))
    # Each set of workers that is still exiting holds one file.
    assert threads <= 0 and files <= 3
    # The driver holds every finished trial, and the faults decide how many the first one sees.
    trials_between = len(first) - 150
    assert 1024 * memory < KB_FOR_A_TRIAL * trials_between


if sys.argv[1:] == ["drive"]:
    drive()
else:
    with (
        tempfile.TemporaryDirectory() as temporary,
        contextlib.closing(postgres.Postgres()) as ours,
    ):
        main(Path(temporary), ours, int(os.environ.get("SEED", 0)))
