"""Write-behind: the running trial lives in memory, and a background thread stores it in order."""

from __future__ import annotations

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import optuna
from optuna import distributions
from optuna.distributions import BaseDistribution
from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import FAILURE_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._storage import opening, rescue
from optuna_mn._storage.mirror import Mirror
from optuna_mn._storage.values import as_json
from optuna_mn._storage.write_behind.backend import Attrs
from optuna_mn._storage.write_behind.backends import backend_for, fastest
from optuna_mn._storage.write_behind.commands import Claim, Create, End, Write
from optuna_mn._storage.write_behind.errors import StudyDeletedError
from optuna_mn._storage.write_behind.worker import Worker
from optuna_mn.exceptions import DatabaseOutageError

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

    def __init__(self, study: optuna.Study, saved: rescue.Rescue) -> None:
        super().__init__(internals.study_id(study), study.study_name, study.directions)
        storage = internals.storage_of(study)
        self.backend = backend_for(study)
        self.worker = Worker(
            self._routine,
            self.backend.may_pass,
            lambda: self.backend.disconnect(),
            opening.server_of(storage),
            opening.journal_path_of(storage) is not None,
        )
        self.at_each_beat: list[Callable[[], object]] = []
        """The worker's thread calls these once in each heartbeat interval."""
        self.at_each_turn: list[Callable[[], object]] = []
        """It calls these several times a second, after its routine reads."""
        self._saved = saved
        self._queue: list[Write] = []
        self._own: dict[int, Exception | None] = {}
        """The running trials that were started here, each with the first error in storing it."""
        self._ending: dict[int, FrozenTrial] = {}
        self._taken: dict[int, FrozenTrial] = {}
        """Those of the `_own` trials that someone else has ended, as they are stored."""
        self._distributions: dict[str, BaseDistribution] = {}
        self._read_at = self._beat_at = self._asked_at = time.monotonic()

    def __reduce__(self) -> tuple[Any, ...]:
        # A callback may pickle the study, and should get an ordinary one.
        return optuna.storages.get_storage, (self.backend.cached,)

    def open(self) -> None:
        self.call(self._load)
        self.worker.wake_within(_INTERVAL)

    def close(self) -> None:
        self.worker.close()
        self.backend.close()
        self._own.clear()

    def call(self, function: Callable[[], T]) -> T:
        """Store the queue, then run `function` on the worker's thread, and wait for both."""

        def flushed() -> T:
            self._flush()
            return function()

        with self._saving_after_an_outage():
            return self.worker.call(lambda: self._verified(flushed))

    def flush(self) -> None:
        if self._queue:
            self.call(lambda: None)

    def refresh(self) -> None:
        self.call(self._refresh)

    def try_refresh(self, patience: float) -> None:
        """For a fresher view that is not worth an error, or stopping training in an outage."""

        def refresh() -> None:
            self._flush()
            self._refresh()

        if not self.worker.in_trouble:
            with contextlib.suppress(Exception), self.worker.at_most(patience):
                self.worker.call(refresh)

    def ended_as(self, trial_id: int) -> FrozenTrial | None:
        """A trial that was started here, if it is known to have been ended since."""
        with self._lock:
            return (self._taken if trial_id in self._own else self._trials).get(trial_id)

    def create_new_trial(self, study_id: int, template_trial: FrozenTrial | None = None) -> int:
        if study_id != self._study_id:
            return int(self._elsewhere("create_new_trial", study_id, template_trial))
        if template_trial is not None and isinstance(self.backend.direct, RDBStorage):
            for name, distribution in template_trial.distributions.items():
                self._check_compatible(name, _as_stored(distribution))
        trial_id = self._create(Create.of(template_trial))
        assert trial_id is not None
        return trial_id

    def add_once(self, trial: FrozenTrial, unique_attr: str) -> bool:
        """Add a trial, unless the back end finds one with the same value of a system attribute."""
        return self._create(Create(trial, unique_attr=unique_attr)) is not None

    def end_with(self, trial_id: int, writes: Sequence[Write], end: End) -> None:
        """Store a trial's last data together with its end, for a worker that could not."""

        def store() -> None:
            try:
                self.backend.store(trial_id, writes, end)
            except UpdateFinishedTrialError:
                self._disown(self.backend.direct.get_trial(trial_id))
                raise
            self._disown(self.backend.direct.get_trial(trial_id))

        self.call(store)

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
        stored = self._distributions.get(param_name)
        # Equal choices can differ in type, as 1 and True do.
        if stored is None or stored != distribution or hasattr(distribution, "choices"):
            stored = _as_stored(distribution)
            self._check_compatible(param_name, stored)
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
        def call() -> Any:
            if method.startswith("set_"):
                self.backend.verify()
            return getattr(self.backend.direct, method)(*args)

        return self.call(call)

    def _write_trial(self, method: str, trial_id: int, *args: Any) -> Any:
        result = self._elsewhere(method, trial_id, *args)
        if trial_id in self._trials:
            self.call(lambda: self._reread(trial_id))
        return result

    def _may_queue(self, trial_id: int, key: object) -> bool:
        """A write that the database might refuse goes there at once, to raise at its call."""
        if trial_id not in self._own or not _any_database_takes(key):
            return False
        # The record of a failure is what a trial with such an error still needs.
        if key != FAILURE_ATTR:
            self._make_room()
            if error := self._own.get(trial_id):
                raise error
        return True

    def _make_room(self) -> None:
        if self.worker.has_given_up:
            with self._saving_after_an_outage():
                self.worker.check()
        if len(self._queue) >= MAX_QUEUED:
            self.flush()

    def _enqueue(self, write: Write, **additions: dict[Any, Any]) -> None:
        assert write.trial_id is not None
        with self._lock:
            # A report that is accepted and then dropped would leave a gap in a resumed curve.
            is_too_late = write.kind == "report" and write.trial_id in self._ending
            if write.trial_id not in self._own or is_too_late:
                raise UpdateFinishedTrialError("The trial has already finished.")
            trial = internals.copy_of(self._trials[write.trial_id])
            for field, added in additions.items():
                setattr(trial, field, getattr(trial, field) | added)
            self._trials.put(trial)
            self._queue.append(write)

    def _check_compatible(self, name: str, distribution: BaseDistribution) -> None:
        if name in self._distributions:
            distributions.check_distribution_compatibility(self._distributions[name], distribution)

    def _create(self, command: Create) -> int | None:
        def create() -> int | None:
            trial = self.backend.create(command)
            if trial is not None:
                self._adopt(trial, own=command.starts_here)
            if trial is None or len(self._trials) <= trial.number:
                # Another worker has added one since the last read.
                self._refresh()
            return None if trial is None else internals.trial_id(trial)

        return self.call(create)

    def _claim(self, trial_id: int) -> bool:
        self.check_trial_is_updatable(trial_id, self._trials[trial_id].state)
        command = Claim(trial_id)

        def claim() -> bool:
            won = self.backend.claim(command)
            if won or trial_id not in self._own:
                self._adopt(self.backend.direct.get_trial(trial_id), own=won)
            return won

        return self.call(claim)

    def _end(self, trial_id: int, end: End) -> None:
        trial = copy.copy(self._trials[trial_id])
        self.check_trial_is_updatable(trial_id, trial.state)
        trial.state, trial.values, trial.datetime_complete = end.state, end.values, end.time
        if trial_id not in self._own:
            return self.end_with(trial_id, [], end)
        # If it cannot be stored, it is this first outcome that is worth saving.
        first = self._ending.setdefault(trial_id, trial)
        try:
            # The process may be killed while it waits, so a slow end is saved in the meantime.
            self.worker.call(
                lambda: self._verified(lambda: self._store_end(trial, end)),
                lambda: self._saved.save(first),
            )
        except UpdateFinishedTrialError:
            if first.state != TrialState.FAIL:
                self._saved.save(first)
            raise
        except Exception as error:
            others = self._unstored() if self.worker.has_given_up else []
            note = self._saved.save_all([first, *others])
            raise rescue.noting(error, note) from error.__cause__
        self._saved.discard(trial.number, keep_result=end.state == TrialState.FAIL)

    @contextlib.contextmanager
    def _saving_after_an_outage(self) -> Iterator[None]:
        try:
            yield
        except DatabaseOutageError as outage:
            if not (self.worker.has_given_up and self._own):
                raise
            note = self._saved.save_all(self._unstored())
            raise rescue.noting(outage, note) from None

    def _unstored(self) -> list[FrozenTrial]:
        with self._lock:
            return [self._ending.get(key, self._trials[key]) for key in self._own]

    # The rest runs on the worker's thread.

    def _load(self) -> None:
        self.backend = fastest(self.backend)
        self._merge(*self.backend.read_all())

    def _verified(self, function: Callable[[], T]) -> T:
        """An error that the study's deletion has caused says so."""
        try:
            return function()
        except Exception as error:
            if not (self.backend.may_pass(error) or isinstance(error, StudyDeletedError)):
                self.backend.verify()
            raise

    def _store_end(self, trial: FrozenTrial, end: End) -> None:
        trial_id = internals.trial_id(trial)
        try:
            self._flush(trial_id, end)
        except UpdateFinishedTrialError:
            self.backend.verify()
            self._disown(stored := self.backend.direct.get_trial(trial_id))
            # Another job may have added the result from its file.
            if end.state == TrialState.FAIL or (stored.state, stored.values) != (
                trial.state,
                trial.values,
            ):
                raise
            return
        if trial_id in self._own and self._own[trial_id] is None:
            self._disown(self.backend.finished(trial))
        else:
            self._disown(self.backend.direct.get_trial(trial_id))

    def _routine(self) -> float:
        now = time.monotonic()
        try:
            self._flush()
            interval = self.backend.heartbeat_interval
            if interval is not None and now - self._beat_at >= interval - _INTERVAL:
                if own := list(self._own):
                    self.backend.beat(own)
                for task in list(self.at_each_beat):
                    task()
                self._beat_at = now
            if now - self._read_at >= _READ_INTERVAL or self.worker.in_trouble:
                self._refresh()
            if now - self._asked_at >= _READ_INTERVAL:
                self._find_taken()
                self._asked_at = now
            for task in list(self.at_each_turn):
                task()
        except Exception as error:
            self._keep_error(list(self._own), error)
        return _INTERVAL

    def _find_taken(self) -> None:
        """A quiet trial makes no write that the database could refuse."""
        if (own := list(self._own)) and (ended := self.backend.ended(own)):
            self._keep_error(ended, UpdateFinishedTrialError("Another worker has ended the trial."))

    def _flush(self, ending: int | None = None, end: End | None = None) -> None:
        """Store the queue. Its last writes to the trial that is `ending` go with its `end`."""
        with self._lock:
            # A driver's trials write in turn, and each run of one trial's writes is a transaction.
            self._queue.sort(
                key=lambda w: (w.trial_id is not None, w.trial_id == ending, w.trial_id or 0)
            )
            runs = [list(run) for _, run in itertools.groupby(self._queue, lambda w: w.trial_id)]
        last = runs.pop() if end and runs and runs[-1][0].trial_id == ending else []
        for run in runs:
            trial_id = run[0].trial_id
            try:
                if trial_id is None:
                    self.backend.store_study_attrs(run)
                else:
                    self.backend.store(trial_id, run)
            except Exception as error:
                self._keep_error(list(self._own) if trial_id is None else [trial_id], error)
            del self._queue[: len(run)]
        if ending is not None and end is not None:
            # A trial that lacks some of its data must not pass for a finished one.
            if end.state != TrialState.FAIL and (refusal := self._own.get(ending)):
                raise refusal
            try:
                self.backend.store(ending, last, end)
            except Exception as error:
                self._keep_error([ending], error)
                del self._queue[: len(last)]
                raise
            del self._queue[: len(last)]

    def _keep_error(self, trial_ids: Iterable[int], error: Exception) -> None:
        """Keep an error that trying again cannot fix, for the trial's next call to raise."""
        if self.backend.may_pass(error):
            raise error
        try:
            self.backend.verify()
        except Exception as cause:
            if self.backend.may_pass(cause):
                raise
            error = cause if isinstance(cause, StudyDeletedError) else error
        for trial_id in self._own.keys() & trial_ids:
            if isinstance(error, UpdateFinishedTrialError) and trial_id not in self._taken:
                self._taken[trial_id] = self.backend.direct.get_trial(trial_id)
            self._own[trial_id] = self._own[trial_id] or error

    def _refresh(self) -> None:
        batches = self._trials.to_read_again()
        while True:
            with self._lock:
                if (batch := next(batches, None)) is None:
                    return
                others = [t for t in batch if internals.trial_id(t) not in self._own]
            self._merge(*self.backend.read(others, self._trials))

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
        if own:
            # Optuna's `Trial` changes the dicts that it is given, which a journal still holds.
            trial = copy.deepcopy(trial)
        with self._lock:
            self._trials.put(trial)
            for name, distribution in trial.distributions.items():
                self._distributions.setdefault(name, distribution)
            if own:
                self._own[internals.trial_id(trial)] = None

    def _disown(self, trial: FrozenTrial) -> None:
        with self._lock:
            self._own.pop(internals.trial_id(trial), None)
            self._ending.pop(internals.trial_id(trial), None)
            self._taken.pop(internals.trial_id(trial), None)
            self._trials.put(trial)


def _as_stored(distribution: BaseDistribution) -> BaseDistribution:
    """Only this form can be compared with earlier trials', since JSON turns tuples into lists."""
    return distributions.json_to_distribution(distributions.distribution_to_json(distribution))


def _any_database_takes(key: object) -> bool:
    if isinstance(key, str):
        return len(key) <= 512 and key.isprintable()
    return isinstance(key, int) and 0 <= key < 1 << 31
