"""The lock under which a journal is appended to.

It has the name of Optuna's own lock, so the two exclude each other. Unlike that one it names its
holder, who can therefore tell when it has been broken, and never releases another's.
"""

from __future__ import annotations

import contextlib
import errno
import os
import random
import socket
import time
import uuid
from collections.abc import Callable

from optuna_mn._log import logger

BREAK_AFTER = 30.0
"""Seconds for which a lock must be seen to stand still, as in Optuna."""
_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.05
_LOOK_EVERY = 0.25
# A look that takes longer was held up by the file system, and so was the lock's holder.
_LONGEST_LOOK = 1.0

# The user may have seeded the module's own generator alike in every job.
_random = random.SystemRandom()


class LockLost(Exception):
    """Another process has broken the lock, because its holder seemed dead."""


class Lock:
    """One thread uses it at a time. It needs only ``O_EXCL``, and no clock but this host's."""

    def __init__(self, journal: str) -> None:
        self.while_waiting: Callable[[], None] = lambda: None
        self._journal = journal
        self._path = f"{journal}.lock"
        self._token = b""

    def acquire(self) -> None:
        # An error of the file system may have kept the last release from getting through.
        self.release()
        self._token = f"{socket.gethostname()} {os.getpid()} {uuid.uuid4().hex}".encode()
        # Those who wait together should not all break the lock in the same instant.
        patience = BREAK_AFTER * _random.uniform(1.0, 1.1)
        pause, seen, waited = _FIRST_PAUSE, None, 0.0
        looked_at = time.monotonic()
        while not self._try():
            if (now := time.monotonic()) - looked_at >= _LOOK_EVERY:
                waited, looked_at = waited + min(now - looked_at, _LONGEST_LOOK), now
                self.while_waiting()
                if (state := (self._holder(), self._size())) != seen:
                    seen, waited = state, 0.0
                elif waited > patience:
                    self._remove()
                    seen = None
                    logger.warning(
                        f"The lock {self._path} has been held for {BREAK_AFTER:g} s, probably by "
                        "a job that was killed or paused. It is broken."
                    )
            time.sleep(pause * _random.uniform(0.5, 1.0))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def check(self) -> None:
        """Call this just before each change to the journal."""
        if self._holder() != self._token:
            raise LockLost

    def release(self) -> None:
        if self._token and self._holder() == self._token:
            self._remove()
        self._token = b""

    def _try(self) -> bool:
        try:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            return False
        try:
            with open(descriptor, "wb") as file:
                file.write(self._token)
        except BaseException:
            self._remove()
            raise
        return True

    # These open their files, since NFS may answer a `stat` from its cache.

    def _holder(self) -> bytes | None:
        """It is None if there is no lock, or if it is Optuna's symbolic link."""
        try:
            with open(os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                return file.read()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE, errno.ELOOP, errno.EACCES):
                return None
            raise

    def _size(self) -> int:
        with open(self._journal, "rb") as file:
            return file.seek(0, os.SEEK_END)

    def _remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
