"""What each rank of a test job runs: the scripts that the test sends it, one after another."""

import contextlib
import gc
import importlib
import os
import pickle
import re
import sys
import time
import traceback
from multiprocessing.connection import Client
from pathlib import Path

import optuna

import optuna_mn
from optuna_mn._launched import liveness
from optuna_mn._lockstep.watchdog import escalation


class Rank:
    """A script's one argument."""

    def __init__(self, kind, folder):
        self.folder = Path(folder)
        self.url = f"sqlite:///{folder}/study.db"
        self.is_torch = kind.startswith("torch")
        if self.is_torch:
            from optuna_mn.torch import world

            self.comm = world()
        else:
            from mpi4py import MPI

            self.comm = MPI.COMM_WORLD
        self.rank, self.size = self.comm.rank, self.comm.size

    def study(self, **arguments):
        defaults = {"study_name": "test", "storage": self.url, "comm": self.comm}
        # It leaves a study's first five trials alone, whatever they report.
        defaults["pruner"] = optuna.pruners.MedianPruner()
        return optuna_mn.create_study(**defaults | arguments)

    def note(self, value):
        """Tell the test something, even if this rank is killed a moment later."""
        with (self.folder / f"notes-{self.rank}").open("ab") as file:
            file.write(pickle.dumps(value))

    def sum(self, number, comm):
        """The framework's own allreduce."""
        if not self.is_torch:
            return comm.allreduce(number)
        import torch

        tensor = torch.tensor([float(number)])
        torch.distributed.all_reduce(tensor, group=None if comm is self.comm else comm)
        return tensor.item()

    def block(self):
        """Wait for ever in C code that has released the GIL, where no signal handler runs."""
        import ctypes

        mutex = ctypes.create_string_buffer(128)
        for _ in range(2):
            ctypes.CDLL(None).pthread_mutex_lock(mutex)

    def hurry_the_watchdog(self):
        """Shorten the grace before a job is ended, for tests that are not about its length."""
        escalation.UNWIND_SECONDS, escalation.ANSWER_SECONDS = 0.4, 0.5
        liveness.MARGIN = 2.5

    def prepare_to_stand_in(self):
        """A rank that stores another's trial has three seconds, too few to import on busy cores."""
        optuna.storages.RDBStorage("sqlite://")

    def wait_for(self, name):
        while not (self.folder / name).exists():
            time.sleep(0.01)


class OnCluster(Rank):
    """In the driver it is rank 0. The objective takes it along, and there it is the worker's."""

    def __init__(self, kind, folder, size):
        self.folder = Path(folder)
        self.url = f"sqlite:///{folder}/study.db"
        self.framework = kind.removeprefix("cluster-")
        self.is_torch = self.framework == "torch"
        self.size = size

    @property
    def rank(self):
        return int(os.environ.get("RANK", 0))

    @property
    def comm(self):
        return self.cluster()

    def cluster(self, **arguments):
        return optuna_mn.Cluster(self.framework, **{"ranks": self.size} | arguments)

    def study(self, **arguments):
        return super().study(**{"comm": self.cluster()} | arguments)


def note_shared_memory(path):
    """MPICH leaves its segments behind when a job is aborted, so the test removes them."""
    with contextlib.suppress(FileNotFoundError), path.open("a") as file:
        segments = re.findall(r"/dev/shm/mpich_\w+\n", Path("/proc/self/maps").read_text())
        file.writelines(set(segments))


def serve(address, kind, size):
    test = Client(address)
    home = os.getcwd()
    while (request := test.recv()) is not None:
        module, script, folder, is_last = request
        log = os.open(f"{folder}/output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        os.chdir(folder)
        # As a user's script would, in the order that it gives.
        importlib.import_module(module)
        me = OnCluster(kind, folder, int(size)) if "cluster" in kind else Rank(kind, folder)
        # Spares the collection after each failed trial a walk over everything imported so far.
        gc.freeze()
        note_shared_memory(Path(address).with_name("segments"))
        try:
            test.send((me.rank, pickle.loads(script)(me), None))
        except BaseException as error:
            seen = (type(error).__name__, str(error), "".join(traceback.format_exception(error)))
            test.send((me.rank, None, seen))
            if is_last:
                raise
        if is_last:
            return
        os.chdir(home)


if __name__ == "__main__":
    serve(*sys.argv[1:])
