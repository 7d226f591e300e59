"""A search by six drivers on one journal, which are killed, signalled and paused at random.

It fails unless no result is lost, no trial finishes twice, only a lapsed heartbeat leaves a gap in
a curve, one driver goes on, and plain Optuna and its dashboard open the file. The variable SEED
chooses the faults.

With the argument `moosefs` or `glusterfs`, which needs root, the drivers are spread over three
mounts of that file system, and run fewer trials.
"""

import collections
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import optuna

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness import postgres, processes, shared_disks

from optuna_mn._storage import client_caches

# It is set in the processes that run beside a network file system.
DISK = os.environ.get("CHAOS_DISK")
DRIVERS, TOTAL, STEPS = 6, 120 if DISK else 300, 8
TIME_LIMIT = 1200
SCRIPT = Path(__file__).resolve()
JOURNAL = "chaos.journal"
BREAK_AFTER = 4


def drive():
    import optuna_mn
    from optuna_mn._storage.journal import lock

    def objective(trial, comm):
        x = trial.suggest_float("x", 0, 1)
        saved = [int(each.name) for each in trial.checkpoint_dir.iterdir()]
        for step in range(max(saved, default=0), STEPS):
            time.sleep(0.5)
            trial.report(x + step, step)
            (trial.checkpoint_dir / str(step + 1)).touch()
        return x

    def note(study, trial):
        if trial.value is not None:
            with open(f"results-{os.getpid()}", "a") as file:
                print(repr(trial.value), file=file)

    lock.BREAK_AFTER = BREAK_AFTER
    optuna_mn.create_study(
        study_name="chaos",
        storage=JOURNAL,
        load_if_exists=True,
        sampler=optuna.samplers.RandomSampler(),
        comm=optuna_mn.Cluster("mpi", ranks=2),
        ranks_per_trial=1,
        checkpoint_dir="checkpoints",
        heartbeat_interval=1,
        max_retries=20,
    ).optimize(objective, total_trials=TOTAL, callbacks=[note])
    print("This driver goes on.")


def start(folder, index):
    """As Slurm starts a submitted job, at first and after a requeue."""
    notes, line = Path(".optuna-mn", "chaos", str(index)), [sys.executable, SCRIPT, "drive"]
    (folder / notes).mkdir(parents=True, exist_ok=True)
    if DISK:
        line, folder = shared_disks.on_client(index, *line), Path(shared_disks.FOLDER).absolute()
    return processes.Launched(line, Path.cwd(), {"OPTUNA_MN_JOB": str(folder / notes)})


def catch_in_the_lock(folder, drivers):
    """Stop a driver while it holds the journal's lock, and return its index."""
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        for index, driver in drivers.items():
            # Only the holder's own mount is sure to show the lock as it is.
            lock = view_of(folder, index) / f"{JOURNAL}.lock"
            with contextlib.suppress(OSError, IndexError):
                if int((token := lock.read_text()).split()[1]) == driver.process.pid:
                    driver.process.send_signal(signal.SIGSTOP)
                    time.sleep(0.02)
                    with contextlib.suppress(OSError):
                        if lock.read_text() == token:
                            return index
                    driver.process.send_signal(signal.SIGCONT)
    return None


def view_of(folder, index):
    return shared_disks.mount_of(index) if DISK else folder


def strike(rng, folder, drivers, counts):
    fault = rng.choice(["SIGKILL", "SIGTERM", "SIGSTOP"])
    is_aimed = fault != "SIGTERM" and counts[f"{fault} in the lock"] <= counts[fault]
    caught = catch_in_the_lock(folder, drivers) if is_aimed else None
    victim = drivers[rng.choice(list(drivers)) if caught is None else caught].process
    counts[fault + " in the lock" * (caught is not None)] += 1
    victim.send_signal(signal.Signals[fault])
    if fault == "SIGSTOP":
        time.sleep(rng.uniform(1, 3) * BREAK_AFTER)
        victim.send_signal(signal.SIGCONT)
    elif caught is not None:
        victim.wait()
        with open(view_of(folder, caught) / JOURNAL, "ab") as file:
            file.write(b'{"op_code":7,"worker_id":"cut')


def search(folder, rng, counts):
    """Return the output of the drivers that have exited with 0."""
    drivers, outputs = {index: start(folder, index) for index in range(DRIVERS)}, []
    deadline = time.monotonic() + TIME_LIMIT
    try:
        while drivers:
            assert time.monotonic() < deadline, "The search hangs."
            time.sleep(rng.uniform(1, 5))
            for index, driver in list(drivers.items()):
                if driver.process.poll() is not None:
                    # This fails if a process outlives its driver by five seconds.
                    code = driver.wait(1)
                    # A driver that wakes after its lock was broken may overwrite another's lines.
                    # That one then ends by design, and its results must still be there at the end.
                    if code == 1 and "have been overwritten or lost" in driver.output:
                        counts["lines overwritten"] += 1
                    else:
                        assert code in (0, 143, -9, -15), driver.output
                    if code:
                        drivers[index] = start(folder, index)
                    else:
                        outputs.append(drivers.pop(index).output)
            if drivers:
                strike(rng, folder, drivers, counts)
    finally:
        for driver in drivers.values():
            driver.kill()
    return outputs


def trials_on_the_dashboard(folder):
    port = postgres.free_port()
    line = [processes.BIN / "optuna-dashboard", JOURNAL, "--host", "127.0.0.1", "--port", port]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask():
        url = f"http://127.0.0.1:{port}/api/studies/0"
        with contextlib.suppress(OSError), direct.open(url) as reply:
            return json.load(reply)["trials"]

    with processes.Launched(line, folder):
        return processes.wait_until(ask, 60, "the dashboard")


def has_a_gap(trial):
    whole = {step: trial.value + step for step in range(STEPS)}
    assert trial.intermediate_values.items() <= whole.items()
    return trial.intermediate_values != whole


def main(folder, seed):
    counts = collections.Counter()
    outputs = search(folder, random.Random(seed), counts)
    client_caches.renew_file(str(folder / JOURNAL))

    backend = optuna.storages.journal.JournalFileBackend(str(folder / JOURNAL))
    trials = optuna.load_study(
        study_name="chaos", storage=optuna.storages.JournalStorage(backend)
    ).trials
    complete = [trial for trial in trials if trial.state.name == "COMPLETE"]
    ends = collections.Counter(trial.state.name for trial in trials)
    print(dict(sorted(counts.items())), dict(ends))
    assert TOTAL <= len(complete) < TOTAL + DRIVERS and not ends["RUNNING"]
    assert len({trial.value for trial in complete}) == len(complete)
    told = {float(word) for path in folder.glob("results-*") for word in path.read_text().split()}
    assert told and told <= {trial.value for trial in complete}
    gaps = [trial for trial in complete if has_a_gap(trial)]
    print(f"{len(gaps)} curve(s) lack reports that a killed or paused driver had not stored.")
    for trial in gaps:
        lost = (trials[n].user_attrs for n in trial.system_attrs["retry_history"])
        assert any(attrs["optuna_mn:failure"]["type"] == "HeartbeatLapsed" for attrs in lost)
    assert sum("This driver goes on." in output for output in outputs) == 1
    assert counts["SIGKILL in the lock"] and counts["SIGSTOP in the lock"]
    assert len(trials_on_the_dashboard(folder)) == len(trials)


def beside_a_disk(kind, folder):
    line = shared_disks.beside(kind, sys.executable, SCRIPT)
    code, output = processes.run(line, folder, TIME_LIMIT + 120, {"CHAOS_DISK": kind})
    print(output)
    assert code == 0


seed = int(os.environ.get("SEED", 0))
if sys.argv[1:] == ["drive"]:
    drive()
elif DISK:
    main(shared_disks.mount_of(0), seed)
else:
    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        if sys.argv[1:]:
            beside_a_disk(sys.argv[1], temporary)
        else:
            main(Path.cwd(), seed)
