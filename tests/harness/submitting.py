"""Searches that `optuna-mn submit` runs on the test Slurm, and that a test lets advance."""

import contextlib
import re
import shutil
import sys
import time

import optuna
import psutil

from harness import processes
from harness.commands import CLI, write
from harness.processes import ROOT, wait_until
from optuna_mn._storage import opening

SCRIPT = """
    import os, sys, time
    import optuna, optuna_mn
    from gated import train

    def objective(trial, comm):
        x = trial.suggest_float("x", 0, 1)
        comm.barrier()
        return train(trial.checkpoint_dir, x, trial.report, comm.rank == 0)

    study = optuna_mn.create_study(
        study_name="gated", storage=sys.argv[1], load_if_exists=True, heartbeat_interval=2,
        comm=optuna_mn.Cluster("mpi"), checkpoint_dir="checkpoints",
        pruner=optuna.pruners.NopPruner(),
    )
    study.optimize(objective, total_trials=int(sys.argv[2]))
    print("Best trial", study.best_trial.number)
    while os.path.exists("linger"):
        time.sleep(0.1)
"""
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")


class Submitted:
    """One folder's submissions. Jobs are named by their index in the latest array."""

    def __init__(self, slurm, folder, storage="study.journal", name=None):
        self.slurm, self.folder, self.storage, self.array = slurm, folder, storage, None
        self.name = name
        """The study that is read, if the storage holds several."""
        self.under = []
        """A program under which the user types."""
        shutil.copy(ROOT / "tests/cluster/programs/gated.py", folder)
        write(folder, "tune.py", SCRIPT)

    def script(self, total):
        return [sys.executable, "tune.py", self.storage, total]

    def command(self, total, *more):
        options = ["--storage", self.storage, "--trials", total, "--minimize=y", "--step=step"]
        program = [sys.executable, "gated.py", "{checkpoint_dir}", "{x~uniform(0,1)}"]
        return [*CLI, "run", *options, *more, "--", *program]

    def cli(self, *arguments):
        """Type `optuna-mn` on the login node."""
        line = self.slurm.hosts.on("node1", *self.under, "env", "-u", "LAUNCHED_BY_TEST", *CLI)
        return processes.run([*line, *arguments], self.folder, env=self.slurm.env)

    def try_to_submit(self, *arguments):
        return self.cli("submit", *arguments)

    def submit(self, *arguments):
        code, output = self.try_to_submit(*arguments)
        assert code == 0, output
        self.array = re.search(r"Submitted job (\d+)", output)[1]
        return output

    def stop(self):
        code, output = self.cli("stop")
        assert code == 0, output
        return output

    def job(self, index):
        return f"{self.array}_{index}"

    def field(self, index, name):
        return self.slurm.field(self.job(index), name)

    def output(self, index="*"):
        files = sorted(self.folder.glob(f"slurm-{self.array}_{index}.out"))
        return "".join(file.read_text() for file in files)

    def wait(self, condition):
        def look():
            time.sleep(0.3)
            return condition()

        try:
            return wait_until(look)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.slurm('squeue')}\n{self.output()}") from None

    def end_of(self, index, array=None):
        def state():
            job = f"{array or self.array}_{index}"
            shown = self.slurm("squeue", "--noheader", "--states=all", "--format=%T", "-j", job)
            # Slurm keeps no record of a task that was cancelled before it was first looked at.
            return shown or "CANCELLED"

        self.wait(lambda: state() in ENDED)
        return state()

    def signal_the_limit(self, index):
        self.slurm("scancel", "--batch", "--signal=USR1", self.job(index))

    def kill(self, index):
        """SIGKILL for every process of the job, as if its node had lost power."""
        wanted = self.slurm.env | {"SLURM_ARRAY_JOB_ID": self.array}
        wanted = {name: wanted[name] for name in ("SLURM_CONF", "SLURM_ARRAY_JOB_ID")}
        victims = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if (
                    wanted | {"SLURM_ARRAY_TASK_ID": str(index)}
                ).items() <= process.environ().items():
                    process.suspend()
                    victims.append(process)
        assert victims
        for process in victims:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def allow(self, steps, trial=None):
        (self.folder / ("allow" if trial is None else f"allow-trial-{trial}")).write_text(
            str(steps)
        )

    def starts(self):
        """For each attempt: its first trial's number, its job's index and its first step."""
        file = self.folder / "starts"
        lines = file.read_text().splitlines() if file.exists() else []
        return [tuple(map(int, re.findall(r"\d+", line))) for line in lines]

    def trials(self):
        return self._read(lambda study: study.trials)

    def records(self):
        attrs = self._read(lambda study: study._storage.get_study_system_attrs(study._study_id))
        return attrs["optuna_mn:live"]["jobs"]

    def _read(self, read):
        where = self.storage if "://" in self.storage else self.folder / self.storage
        storage = opening.open_storage(where, None, 0, must_exist=True)
        try:
            return read(optuna.load_study(study_name=self.name, storage=storage))
        finally:
            if engine := opening.server_of(storage):
                engine.dispose()

    def wait_for_step(self, trial, step):
        """Until a running attempt of this trial has stored the step, and saved its checkpoint."""

        def has_it(each):
            is_its = each.system_attrs.get("failed_trial", each.number) == trial
            return is_its and each.state.name == "RUNNING" and each.last_step == step

        saved = f"*checkpoints/*/trial-{trial}/step"
        self.wait(lambda: [f.read_text() for f in self.folder.glob(saved)] == [str(step + 1)])
        self.wait(lambda: any(map(has_it, self.trials())))
