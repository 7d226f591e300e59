"""Reading and appending to a journal that was given by its path."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import BaseJournalBackend, JournalFileBackend

from optuna_mn._compat import optuna as internals
from optuna_mn._log import logger
from optuna_mn._storage import client_caches
from optuna_mn._storage.journal import mending
from optuna_mn._storage.journal.lock import Lock, LockLost
from optuna_mn._storage.journal.reading import Cursor, JournalFault, Log, Overwritten, parse

T = TypeVar("T")

_SUFFIXES = (".journal", ".log")
_START = b'{"op_code":'


def path_in(storage: object) -> str | None:
    """The journal's real path, if `storage` is a path and not a URL."""
    is_text = isinstance(storage, str) and "://" not in storage
    if isinstance(storage, os.PathLike) or (is_text and str(storage).lower().endswith(_SUFFIXES)):
        return os.path.realpath(os.path.expanduser(os.fsdecode(storage)))  # type: ignore[arg-type]
    return None


def check(path: str, *, must_exist: bool) -> None:
    """Raise unless a journal is at `path`, or can be made there. It changes nothing."""
    if not os.path.isdir(os.path.dirname(path)):
        raise FileNotFoundError(
            f"The folder of the journal {path} does not exist. Create it, or fix the path."
        )
    if not os.path.exists(path):
        if must_exist:
            raise FileNotFoundError(f"The journal {path} does not exist. Check its path.")
        return
    if not os.path.isfile(path):
        raise ValueError(f"{path} is not a file. Name the journal itself, such as study.journal.")
    with open(path, "rb") as file:
        head = file.read(4096).lstrip(b" ")
    # A kill may have cut the very first line.
    if not (head.startswith(_START) or _START.startswith(head)):
        fix = f"Pass 'sqlite:///{path}'" if head.startswith(b"SQLite") else "Choose another name"
        raise ValueError(f"{path} exists, but is not an Optuna journal. It is left alone. {fix}.")


def open_journal(
    path: str, heartbeat_interval: float | None, retry: internals.StaleCallback, *, must_exist: bool
) -> JournalStorage:
    check(path, must_exist=must_exist)
    if not os.path.exists(path):
        # MooseFS raises this if another host makes the file in the same instant.
        with contextlib.suppress(FileExistsError):
            open(path, "ab").close()
    file = JournalFile(path, heartbeat_interval, retry)
    storage = JournalStorage(file)
    internals.set_journal_thread_lock(storage, file.thread_lock)
    return storage


def file_of(storage: BaseStorage) -> JournalFile | None:
    """It is None for a journal that the user has opened."""
    backend = internals.journal_backend(storage)
    return backend if isinstance(backend, JournalFile) else None


class JournalFile(BaseJournalBackend):
    """The same format as Optuna's ``JournalFileBackend``, with transactions.

    The storage above it holds `thread_lock` during each of its calls, and reads before or after it.
    """

    def __init__(
        self, path: str, heartbeat_interval: float | None, retry: internals.StaleCallback
    ) -> None:
        self.path = path
        self.heartbeat_interval = heartbeat_interval
        self.retry = retry
        self.lock = Lock(path)
        self.thread_lock = threading.RLock()
        self.save_lost: dict[int, Callable[[], str]] = {}
        """For each study's id, a function that is called once lines are overwritten, and says what
        it has saved. Only during that call can the storage still be read, as it was."""
        self._loss: str | None = None
        # The lambda looks the function up at each call, since a back end sets it later.
        self._cursor = Cursor(path, lambda: self.lock.while_waiting())
        self._is_locked = False
        self._is_read: bool | None = None
        """Within `one_view`, whether there is no more need to read."""
        self._batch: list[Log] | None = None

    @property
    def first_line(self) -> bytes:
        return self._cursor.first_line

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled study should load without optuna-mn.
        return JournalFileBackend, (self.path,)

    @contextlib.contextmanager
    def one_view(self) -> Iterator[None]:
        """Read the file only at the storage's first call, and after each append."""
        with self.thread_lock:
            self._is_read = False
            try:
                yield
            finally:
                self._is_read = None

    def exclusively(self, function: Callable[[], T]) -> T:
        """Call `function` while no other process writes. It starts again if the lock is broken."""
        with self.thread_lock:
            if self._is_locked:
                return function()
            while True:
                self._refuse_after_a_loss()
                self.lock.acquire()
                try:
                    self._is_locked = True
                    with contextlib.suppress(FileNotFoundError):
                        client_caches.renew_file(self.path)
                    with self._noticing_a_loss():
                        self._cursor.verify()
                    with self.one_view(), contextlib.suppress(LockLost):
                        return function()
                finally:
                    self._is_locked = False
                    self.lock.release()

    @contextlib.contextmanager
    def in_one_append(self) -> Iterator[list[Log]]:
        """Collect the storage's writes. It does not see them before its next read."""
        batch: list[Log] = []
        self._batch = batch
        try:
            yield batch
        finally:
            self._batch = None
        self.append_logs(batch)

    def append_logs(self, logs: list[Log]) -> None:
        if self._batch is not None:
            self._batch += logs
        elif logs:
            lines = "".join(json.dumps(log, separators=(",", ":")) + "\n" for log in logs)
            self.exclusively(lambda: self._append(lines.encode()))

    def read_logs(self, log_number_from: int) -> Iterator[Log]:
        if self._is_read:
            return
        self._refuse_after_a_loss()
        with self._noticing_a_loss():
            yield from self._cursor.read(log_number_from)
        if self._is_read is not None:
            self._is_read = True

    def _append(self, lines: bytes) -> None:
        self._is_read = False
        mending.mend(self.path, self.lock.check)
        # NFS finds the end of a file when it is opened, so that too happens under the lock.
        with open(self.path, "ab") as file:
            self.lock.check()
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())
            self._cursor.note_append(file.tell() - len(lines), lines)

    @contextlib.contextmanager
    def _noticing_a_loss(self) -> Iterator[None]:
        try:
            yield
        except Overwritten:
            self._loss = (
                f"The last lines of the journal {self.path} have been overwritten or lost, as "
                "happens if a job writes after its lock was broken. This job no longer uses the "
                "journal. Run the same command again."
            )
            was_read, self._is_read = self._is_read, True
            try:
                for save in self.save_lost.values():
                    self._loss = f"{self._loss} {save()}".rstrip()
            finally:
                self._is_read = was_read
            # The job may be ending, and have no further call that would raise the error.
            logger.error(self._loss)
        self._refuse_after_a_loss()

    def _refuse_after_a_loss(self) -> None:
        if self._loss:
            raise JournalFault(self._loss) from None


class ReadablePart(BaseJournalBackend):
    """A journal as it is now, up to its first damaged line."""

    def __init__(self, path: str) -> None:
        self._path = path

    def read_logs(self, log_number_from: int) -> Iterator[Log]:
        with open(self._path, "rb") as file:
            for line in itertools.islice(file, log_number_from, None):
                if (log := parse(line)) is None:
                    return
                yield log

    def append_logs(self, logs: list[Log]) -> None:
        raise NotImplementedError
