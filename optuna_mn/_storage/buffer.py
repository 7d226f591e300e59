"""Write-behind: the running trial lives in memory, and a background thread stores it in order."""

from __future__ import annotations

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import optuna
from optuna import distributions
from optuna.distributions import BaseDistribution
from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._failure import FAILURE_ATTR
from optuna_mn._storage import internals, rescue
from optuna_mn._storage.backend import Attrs, Backend, End, Write
from optuna_mn._storage.mirror import Mirror
from optuna_mn._storage.values import as_json
from optuna_mn._storage.worker import Outage, Worker

T = TypeVar("T")

MAX_QUEUED = 10_000
_INTERVAL = 0.25
_READ_INTERVAL = 0.5
# A retry needs the parameters, so they must be stored before a checkpoint can have been written.
_PARAM_DELAY = 0.02


class Buffer(Mirror):
    """Stands in for a study's storage during ``optimize``.

    Writes to the trials that it started are queued. Their end, and every other write, waits until
    the queue is stored. Reads come from memory, which the worker keeps about half a second old.
    """

    def __init__(self, study: optuna.Study, rescue_folder: Path | None) -> None:
        super().__init__(internals.study_id(study), study.study_name, study.directions)
        self.backend = Backend(internals.storage_of(study), self._study_id)
        self.worker = Worker(
            self._routine, lambda e: self.backend.may_pass(e), lambda: self.backend.disconnect()
        )
        self._rescue_folder = rescue_folder
        self._queue: list[Write] = []
        self._own: dict[int, Exception | None] = {}
        """The running trials that were started here, each with the error that spoiled it."""
        self._ending: dict[int, FrozenTrial] = {}
        self._distributions: dict[str, BaseDistribution] = {}
        self._read_at = self._beat_at = time.monotonic()

    def __reduce__(self) -> tuple[Any, ...]:
        # A callback may pickle the study, and should get an ordinary one.
        return optuna.storages.get_storage, (self.backend.cached,)

    def open(self) -> None:
        self.worker.call(self._load)
        self.worker.wake_within(_INTERVAL)

    def close(self) -> None:
        self.worker.close()
        self._own.clear()

    def call(self, function: Callable[[], T]) -> T:
        """Store the queue, then run `function` on the worker's thread, and wait for both."""

        def flushed() -> T:
            self._flush()
            return function()

        return self._rescuing(lambda: self.worker.call(flushed))

    def flush(self) -> None:
        if self._queue:
            self.call(lambda: None)

    def refresh(self) -> None:
        self.call(self._refresh)

    def try_refresh(self, patience: float) -> None:
        """For a fresher view that is not worth an error, or stopping training in an outage."""
        if not self.worker.in_trouble:
            with contextlib.suppress(Exception), self.worker.at_most(patience):
                self.worker.call(self._refresh)

    def create_new_trial(self, study_id: int, template_trial: FrozenTrial | None = None) -> int:
        if study_id != self._study_id:
            return int(self._elsewhere("create_new_trial", study_id, template_trial))
        if template_trial is not None and isinstance(self.backend.direct, RDBStorage):
            for name, distribution in template_trial.distributions.items():
                self._check_compatible(name, distribution)
        creation = self.backend.creation(template_trial)

        def create() -> int:
            trial = creation()
            self._adopt(trial, own=template_trial is None)
            if len(self._trials) <= trial.number:
                # Another worker has started one since the last read.
                self._refresh()
            return internals.trial_id(trial)

        return self.call(create)

    def set_trial_state_values(
        self, trial_id: int, state: TrialState, values: Sequence[float] | None = None
    ) -> bool:
        if trial_id in self._trials and state == TrialState.RUNNING and values is None:
            return self._claim(trial_id)
        if trial_id in self._trials and state.is_finished():
            self._end(trial_id, End(state, values))
            return True
        return super().set_trial_state_values(trial_id, state, values)

    def set_trial_param(
        self,
        trial_id: int,
        param_name: str,
        param_value_internal: float,
        distribution: BaseDistribution,
    ) -> None:
        if not self._may_queue(trial_id, param_name):
            return super().set_trial_param(trial_id, param_name, param_value_internal, distribution)
        if param_name not in self._distributions:
            # Another worker may have just introduced it.
            self.try_refresh(patience=0.0)
        self._check_compatible(param_name, distribution)
        stored = distributions.json_to_distribution(
            distributions.distribution_to_json(distribution)
        )
        self._distributions.setdefault(param_name, stored)
        self._enqueue(
            Write(trial_id, "param", param_name, (param_value_internal, stored)),
            params={param_name: stored.to_external_repr(param_value_internal)},
            distributions={param_name: stored},
        )
        self.worker.wake_within(_PARAM_DELAY)

    def set_trial_intermediate_value(
        self, trial_id: int, step: int, intermediate_value: float
    ) -> None:
        if not self._may_queue(trial_id, step):
            return super().set_trial_intermediate_value(trial_id, step, intermediate_value)
        write = Write(trial_id, "report", step, intermediate_value)
        self._enqueue(write, intermediate_values={step: intermediate_value})

    def set_trial_user_attr(self, trial_id: int, key: str, value: Any) -> None:
        self._set_trial_attr("user", trial_id, key, value)

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        self._set_trial_attr("system", trial_id, key, value)

    def _set_trial_attr(
        self, kind: Literal["user", "system"], trial_id: int, key: str, value: Any
    ) -> None:
        if isinstance(key, str) and self._may_queue(trial_id, key):
            stored = as_json(key, value)
            self._enqueue(Write(trial_id, kind, key, stored), **{f"{kind}_attrs": {key: stored}})
        else:
            self._write_trial(f"set_trial_{kind}_attr", trial_id, key, value)

    def _set_study_attr(self, kind: str, key: str, value: Any) -> None:
        stored = as_json(key, value)
        if not (self._own and isinstance(key, str) and _any_database_takes(key)):
            self._elsewhere(f"set_study_{kind}_attr", self._study_id, key, value)
            return self.refresh()
        self._make_room()
        with self._lock:
            self._queue.append(Write(None, "user" if kind == "user" else "system", key, stored))
            self._attrs = self._attrs | {kind: self._attrs[kind] | {key: stored}}
        # Samplers keep counters here, which other jobs must see soon.
        self.worker.wake_within(0.0)

    def _elsewhere(self, method: str, *args: Any) -> Any:
        return self.call(lambda: getattr(self.backend.direct, method)(*args))

    def _write_trial(self, method: str, trial_id: int, *args: Any) -> Any:
        result = self._elsewhere(method, trial_id, *args)
        if trial_id in self._trials:
            self.call(lambda: self._reread(trial_id))
        return result

    def _may_queue(self, trial_id: int, key: object) -> bool:
        """A write that the database might refuse goes there at once, to raise at its call."""
        if trial_id not in self._own or not _any_database_takes(key):
            return False
        # The record of a failure is what a spoiled trial still needs.
        if key != FAILURE_ATTR:
            self._make_room()
            if error := self._own.get(trial_id):
                raise error
        return True

    def _make_room(self) -> None:
        self._rescuing(self.worker.check)
        if len(self._queue) >= MAX_QUEUED:
            self.flush()

    def _enqueue(self, write: Write, **additions: dict[Any, Any]) -> None:
        assert write.trial_id is not None
        with self._lock:
            if write.trial_id not in self._own:
                raise UpdateFinishedTrialError("The trial has already finished.")
            trial = copy.copy(self._trials[write.trial_id])
            for field, added in additions.items():
                setattr(trial, field, getattr(trial, field) | added)
            self._trials[write.trial_id] = trial
            self._queue.append(write)

    def _check_compatible(self, name: str, distribution: BaseDistribution) -> None:
        if name in self._distributions:
            distributions.check_distribution_compatibility(self._distributions[name], distribution)

    def _claim(self, trial_id: int) -> bool:
        self.check_trial_is_updatable(trial_id, self._trials[trial_id].state)
        claim = self.backend.claim(trial_id)

        def start() -> bool:
            won = claim()
            self._adopt(self.backend.direct.get_trial(trial_id), own=won)
            return won

        return self.call(start)

    def _end(self, trial_id: int, end: End) -> None:
        trial = copy.copy(self._trials[trial_id])
        self.check_trial_is_updatable(trial_id, trial.state)
        trial.state, trial.values, trial.datetime_complete = end.state, end.values, end.time
        # If the database stays away, it is this first outcome that is worth saving.
        self._ending.setdefault(trial_id, trial)

        def store() -> None:
            try:
                self._flush(trial_id, end)
            except UpdateFinishedTrialError:
                self._disown(self.backend.direct.get_trial(trial_id))
                raise
            if trial_id in self._own and self._own[trial_id] is None:
                self._disown(self.backend.finished(trial))
            else:
                self._disown(self.backend.direct.get_trial(trial_id))

        self._rescuing(lambda: self.worker.call(store))

    def _rescuing(self, wait: Callable[[], T]) -> T:
        try:
            return wait()
        except Outage as outage:
            with self._lock:
                unstored = [self._ending.get(key, self._trials[key]) for key in self._own]
            saved = [rescue.save(self._name, trial, self._rescue_folder) for trial in unstored]
            advice = "; docs/storage.md shows how to add it to the study." if saved else ""
            raise Outage(f"{outage} {'. '.join(saved)}{advice}".strip()) from None

    # The rest runs on the worker's thread.

    def _load(self) -> None:
        if isinstance(self.backend.direct, RDBStorage):
            from optuna_mn._storage import sql

            if sql.suits(self.backend.cached):
                self.backend = sql.SqlBackend(self.backend.cached, self._study_id)
        self._merge(*self.backend.read_all())

    def _routine(self) -> float:
        now = time.monotonic()
        try:
            self._flush()
            interval = self.backend.heartbeat_interval
            if interval is not None and now - self._beat_at >= interval - _INTERVAL:
                for trial_id in list(self._own):
                    self.backend.beat(trial_id)
                self._beat_at = now
            if now - self._read_at >= _READ_INTERVAL or self.worker.in_trouble:
                self._refresh()
        except Exception as error:
            self._spoil(list(self._own), error)
        return _INTERVAL

    def _flush(self, ending: int | None = None, end: End | None = None) -> None:
        """Store the queue. Its last writes to the trial that is `ending` go with its `end`."""
        runs = [list(run) for _, run in itertools.groupby(self._queue[:], lambda w: w.trial_id)]
        last = runs.pop() if end and runs and runs[-1][0].trial_id == ending else []
        for run in runs:
            trial_id = run[0].trial_id
            try:
                if trial_id is not None:
                    self.backend.store(trial_id, run)
                for _, kind, key, value in run if trial_id is None else ():
                    store = getattr(self.backend.direct, f"set_study_{kind}_attr")
                    store(self._study_id, key, value)
            except Exception as error:
                self._spoil(list(self._own) if trial_id is None else [trial_id], error)
            del self._queue[: len(run)]
        if ending is not None and end is not None:
            # A trial that lacks some of its data must not pass for a finished one.
            if end.state != TrialState.FAIL and (spoiled := self._own.get(ending)):
                raise spoiled
            try:
                self.backend.store(ending, last, end)
            except Exception as error:
                self._spoil([ending], error)
                del self._queue[: len(last)]
                raise
            del self._queue[: len(last)]

    def _spoil(self, trial_ids: Iterable[int], error: Exception) -> None:
        """Keep an error that trying again cannot fix, for the trial's next call to raise."""
        if self.backend.may_pass(error):
            raise error
        with self._lock:
            for trial_id in self._own.keys() & trial_ids:
                self._own[trial_id] = self._own[trial_id] or error

    def _refresh(self) -> None:
        with self._lock:
            held, own = dict(self._trials), set(self._own)
        self._merge(*self.backend.read(held, own))

    def _merge(self, trials: list[FrozenTrial], attrs: Attrs) -> None:
        with self._lock:
            for trial in trials:
                trial_id = internals.trial_id(trial)
                if trial_id not in self._own and self._trials.get(trial_id) is not trial:
                    self._adopt(trial, own=False)
            self._attrs = {kind: dict(values) for kind, values in attrs.items()}
            for of_trial, kind, key, value in self._queue:
                if of_trial is None:
                    self._attrs[kind][key] = value
        self._read_at = time.monotonic()

    def _reread(self, trial_id: int) -> None:
        self._adopt(self.backend.direct.get_trial(trial_id), own=False)

    def _adopt(self, trial: FrozenTrial, *, own: bool) -> None:
        with self._lock:
            self._put([trial])
            for name, distribution in trial.distributions.items():
                self._distributions.setdefault(name, distribution)
            if own:
                self._own[internals.trial_id(trial)] = None

    def _disown(self, trial: FrozenTrial) -> None:
        with self._lock:
            self._own.pop(internals.trial_id(trial), None)
            self._ending.pop(internals.trial_id(trial), None)
            self._put([trial])


def _any_database_takes(key: object) -> bool:
    if isinstance(key, str):
        return len(key) <= 512 and key.isprintable()
    return isinstance(key, int) and 0 <= key < 1 << 31
