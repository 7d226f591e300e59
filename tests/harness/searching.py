"""A search in the test's own process, with no ranks, on Optuna's own trials."""

import contextlib
import enum
import logging
import time

import optuna
import pytest

from optuna_mn._failure import Failure
from optuna_mn._log import logger
from optuna_mn._outcome import Completed, Failed, Pruned
from optuna_mn._search.search import Search
from optuna_mn._search.trials.store import TrialStore
from optuna_mn._storage import opening


class Subclass(optuna.storages.RDBStorage):
    """Goes through Optuna's models instead of our SQL."""


class NoTrial(enum.Enum):
    TOTAL_REACHED = enum.auto()
    """The study has `total_trials`, or every point of an exhaustive sampler."""
    NOT_YET = enum.auto()
    """The running trials will reach that total, unless one of them fails."""


class PlainSearch(Search):
    def start(self):
        """Start a trial if there is room for one."""
        room = self.room()
        if room is None:
            return NoTrial.TOTAL_REACHED
        return self.begin() if room else NoTrial.NOT_YET


def extended(*values):
    """Parameters that only `make test-all` runs."""
    return [pytest.param(value, marks=pytest.mark.extended) for value in values]


def journal(path):
    return optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(path)))


def open_study(storage, heartbeat_interval=30, max_retries=3, name="test", **arguments):
    """As `create_study` opens it."""
    opened = opening.open_storage(storage, heartbeat_interval, max_retries, must_exist=False)
    defaults = {"direction": None, "directions": None, "load_if_exists": True}
    defaults["sampler"] = optuna.samplers.RandomSampler(0)
    return opening.create(opened, defaults | {"study_name": name} | arguments)


@contextlib.contextmanager
def searching(study, total_trials=None, callbacks=(), **of_the_store):
    """One call of `optimize`. A trial that is left running is as if its job had been killed."""
    store = TrialStore(study, **of_the_store)
    try:
        with store.optimizing():
            yield store, PlainSearch(store, total_trials, callbacks, 0)
    finally:
        if engine := opening.server_of(study._storage):
            engine.dispose()


def optimize(study, objective, n_trials=100, **arguments):
    """Run `objective(trial)`. A `KeyboardInterrupt` loses its trial, and ends the search."""
    deadline = time.monotonic() + 60
    with searching(study, **arguments) as (_, search):
        for _ in range(n_trials):
            while (running := search.start()) is NoTrial.NOT_YET:
                assert time.monotonic() < deadline
                time.sleep(0.05)
            if running is NoTrial.TOTAL_REACHED:
                return
            try:
                outcome = Completed(objective(running.trial))
            except optuna.TrialPruned:
                outcome = Pruned()
            except KeyboardInterrupt as error:
                search.finish(running, Failed(Failure.of(error, 0)))
                return
            search.call_back(search.finish(running, outcome))


@contextlib.contextmanager
def logged():
    """The list of the messages that we log."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
