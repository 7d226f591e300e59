"""Running a test's function on every rank of a real job.

Starting a job costs seconds, so scripts that leave it alive share one.
"""

import collections
import contextlib
import dataclasses
import functools
import io
import marshal
import pickle
import socket
import tempfile
import time
import types
from multiprocessing import connection
from pathlib import Path

import cloudpickle
import optuna

from harness.postgres import with_driver
from harness.processes import LIMIT, Launched, command

LAUNCHERS = {"torch": "torchrun", "torch-mpiexec": "mpich", "torch-alone": "alone"}
LAUNCHERS |= dict.fromkeys(("cluster-mpi", "cluster-torch", "cluster-chainermn"), "alone")
POOLED_JOBS = 4

Error = collections.namedtuple("Error", "type message traceback")


@dataclasses.dataclass
class Result:
    folder: Path
    returned: dict
    raised: dict
    size: int
    output: str
    exit_code: int | None
    """None if the job is still there for the next script."""
    ranks: int
    """On a cluster, `size` counts only the driver."""

    @property
    def values(self):
        """What each rank's script returned."""
        problems = "".join(error.traceback for error in self.raised.values())
        assert len(self.returned) == self.size, f"{problems}\n{self.output}"
        assert not self.exit_code, self.output
        return [self.returned[rank] for rank in range(self.size)]

    @property
    def value(self):
        """What all ranks' scripts returned alike."""
        first, *others = self.values
        assert others == [first] * len(others)
        return first

    @property
    def errors(self):
        assert len(self.raised) == self.size, f"Only {list(self.raised)} raised.\n{self.output}"
        return [self.raised[rank] for rank in range(self.size)]

    @property
    def error(self):
        """What all ranks' scripts raised alike."""
        assert len({error[:2] for error in self.errors}) == 1, self.errors
        return self.errors[0]

    @property
    def notes(self):
        return [read_notes(self.folder, rank) for rank in range(self.ranks)]

    @functools.cached_property
    def trials(self):
        return stored_trials(f"sqlite:///{self.folder}/study.db")

    @property
    def states(self):
        return states(self.trials)

    def failure(self, number):
        return self.trials[number].user_attrs["optuna_mn:failure"]


def states(trials):
    return [trial.state.name for trial in trials]


def stored_trials(url, name=None):
    url = with_driver(url)
    storage = optuna.storages.RDBStorage(url, None, True, skip_table_creation=True)
    try:
        return optuna.load_study(study_name=name, storage=storage).trials
    finally:
        storage.engine.dispose()


def read_notes(folder, rank):
    notes = []
    with (
        contextlib.suppress(FileNotFoundError, EOFError),
        open(folder / f"notes-{rank}", "rb") as f,
    ):
        while True:
            notes.append(pickle.load(f))
    return notes


class _Pickler(cloudpickle.Pickler):
    """Keeps a function's file name, which error messages are expected to give."""

    def reducer_override(self, obj):
        if isinstance(obj, types.CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)

    @classmethod
    def dumps(cls, obj):
        buffer = io.BytesIO()
        cls(buffer).dump(obj)
        return buffer.getvalue()


class Job:
    def __init__(self, kind, size, env=None, argv=None):
        self.ranks = size
        self.size = 1 if kind.startswith("cluster") else size
        self._home = tempfile.TemporaryDirectory()
        address = f"{self._home.name}/socket"
        script = ("-m", "harness.rank", address, kind, str(size))
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            line = argv(*script) if argv else command(LAUNCHERS.get(kind, kind), size, *script)
            self.launched = Launched(line, self._home.name, env)
            listener.settimeout(LIMIT)
            try:
                accepted = [listener.accept()[0] for _ in range(self.size)]
            except TimeoutError:
                self.launched.kill()
                raise AssertionError(f"The job did not start.\n{self.launched.output}") from None
        self._ranks = [connection.Connection(rank.detach()) for rank in accepted]

    @property
    def alive(self):
        return self.launched.process.poll() is None

    def start(self, script, folder, *, is_last):
        self._folder, self._is_last = folder, is_last
        (folder / "output").write_text("")
        for rank in self._ranks:
            rank.send((script.__module__, _Pickler.dumps(script), str(folder), is_last))

    def finish(self, limit=LIMIT):
        deadline = time.monotonic() + limit
        returned, raised, pending = {}, {}, list(self._ranks)
        while pending:
            ready = connection.wait(pending, max(0, deadline - time.monotonic()))
            if not ready:
                self.launched.kill()
                raise AssertionError(f"The job hung.\n{self._output()}")
            for pipe in ready:
                pending.remove(pipe)
                with contextlib.suppress(EOFError, ConnectionError):
                    rank, value, error = pipe.recv()
                    if error:
                        raised[rank] = Error(*error)
                    else:
                        returned[rank] = value
        has_ended = self._is_last or len(returned) + len(raised) < self.size
        code = self.launched.wait(max(1, deadline - time.monotonic())) if has_ended else None
        return Result(self._folder, returned, raised, self.size, self._output(), code, self.ranks)

    def _output(self):
        return (self._folder / "output").read_text(errors="replace") + self.launched.output

    def dismiss(self):
        for rank in self._ranks:
            rank.send(None)

    def close(self):
        """A job that has survived its scripts must exit cleanly."""
        try:
            assert self.launched.wait() == 0, self._output()
        finally:
            self.discard()

    def discard(self):
        self.launched.kill()
        for rank in self._ranks:
            rank.close()
        with contextlib.suppress(FileNotFoundError):
            for segment in Path(self._home.name, "segments").read_text().split():
                Path(segment).unlink(missing_ok=True)
        self._home.cleanup()


class Pool:
    """Keeps the jobs that were used last. Only a few, because an idle one can hold gigabytes."""

    def __init__(self):
        self._jobs = {}

    def run(self, kind, size, script, folder):
        if (kind, size) not in self._jobs and len(self._jobs) == POOLED_JOBS:
            self._close([next(iter(self._jobs))])
        job = self._jobs.pop((kind, size), None) or Job(kind, size)
        try:
            job.start(script, folder, is_last=False)
            result = job.finish()
        except BaseException:
            job.discard()
            raise
        if job.alive:
            self._jobs[kind, size] = job
        else:
            job.discard()
        return result

    def close(self, only=None):
        """End every job, or those of one kind."""
        self._close([key for key in self._jobs if only in (None, key[0])])

    def _close(self, keys):
        jobs = [self._jobs.pop(key) for key in keys]
        with contextlib.ExitStack() as stack:
            for job in jobs:
                stack.callback(job.close)
            for job in jobs:
                job.dismiss()
