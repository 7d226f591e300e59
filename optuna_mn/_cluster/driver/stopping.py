"""Ctrl-C and SIGTERM in the driver."""

from __future__ import annotations

import threading
import time

from optuna_mn._failure import Failure
from optuna_mn._lockstep.signals import Signals
from optuna_mn._lockstep.watchdog.escalation import STORE_SECONDS
from optuna_mn._lockstep.watchdog.watchdog import TICK
from optuna_mn._log import logger
from optuna_mn._outcome import Failed
from optuna_mn._search.trials.store import RECORD_TIME, SAVE_AFTER, TrialStore
from optuna_mn.exceptions import DatabaseOutageError


class StopSignals:
    """Interrupts the sampler or a callback, and stores the running trials before a kill can come.

    An exception from another handler of the user's stops the search in the same way. The same
    thread saves the results that the driver is too busy to store, since a kill gives no warning.
    """

    def __init__(self, store: TrialStore) -> None:
        self.failure: Failure | None = None
        self.signum: int | None = None
        self._store = store
        self._signals = Signals(self._on_stop, self._interrupt)
        self._has_interrupted = False
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="optuna_mn-watchdog", daemon=True)

    def __enter__(self) -> StopSignals:
        self._signals.install()
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Raise what has stopped the search, if anything has."""
        self._closing = True
        self._signals.wake()
        self._thread.join()
        self._signals.close()
        self._take_deferred()
        # A signal cuts the wait for the database short, so it takes the place of an outage.
        if self.failure and (error is None or isinstance(error, DatabaseOutageError)):
            if error is not None:
                logger.warning(str(error))
            raise self.failure.rebuild() from None

    def has_come(self) -> bool:
        return self.failure is not None

    def terminate(self) -> None:
        self._signals.terminate()

    def _on_stop(self, signum: int) -> None:
        if self.failure is None:
            self.signum, self.failure = signum, Failure.of_signal(signum, None)

    def _interrupt(self) -> None:
        if self.failure and not self._has_interrupted:
            self._has_interrupted = True
            raise self.failure.rebuild()

    def _take_deferred(self) -> None:
        if (error := self._signals.take_deferred()) is not None and self.failure is None:
            self.failure = Failure.of(error, None, interrupted=True)

    def _run(self) -> None:
        store_at = None
        while not self._closing:
            self._signals.listen(TICK)
            self._take_deferred()
            self._store.save_arrivals(older_than=SAVE_AFTER)
            if self.failure:
                # Until then, a trial whose ranks have all returned can still bring its value.
                store_at = store_at or time.monotonic() + STORE_SECONDS
                if time.monotonic() >= store_at:
                    self._store.abandon(Failed(self.failure), RECORD_TIME)
