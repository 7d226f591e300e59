"""A study's trials in memory, indexed so that no routine question walks through all of them."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Container, Iterable, Iterator

from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import FIRST_ATTR, HISTORY_ATTR
from optuna_mn._compat import optuna as internals

_FINISHED = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)
_WAITING_AT_ONCE = 8


class TrialTable:
    """Its owner keeps threads apart. Trials are replaced, never changed."""

    def __init__(self) -> None:
        self.version = 0
        """It grows with each trial that is put."""
        self._trials: dict[int, FrozenTrial] = {}
        self._by_number: dict[int, FrozenTrial] = {}
        self._is_in_order = True
        self._running: dict[int, FrozenTrial] = {}
        self._queue = _Queue()
        self._counts: collections.Counter[TrialState] = collections.Counter()
        self._put_at: dict[int, int] = {}
        """Each trial's version, with the latest last."""
        self._best: FrozenTrial | None = None
        self._best_at = 0

    def __len__(self) -> int:
        return len(self._trials)

    def __contains__(self, trial_id: object) -> bool:
        return trial_id in self._trials

    def __getitem__(self, trial_id: int) -> FrozenTrial:
        return self._trials[trial_id]

    def get(self, trial_id: int) -> FrozenTrial | None:
        return self._trials.get(trial_id)

    def with_number(self, number: int) -> FrozenTrial | None:
        return self._by_number.get(number)

    def put(self, trial: FrozenTrial) -> None:
        trial_id = internals.trial_id(trial)
        if (replaced := self._trials.get(trial_id)) is not None:
            self._unindex(replaced)
        elif self._trials and next(reversed(self._trials.values())).number > trial.number:
            self._is_in_order = False
        self._trials[trial_id] = self._by_number[trial.number] = trial
        self._counts[trial.state] += 1
        if trial.state == TrialState.RUNNING:
            self._running[trial_id] = trial
        if trial.state == TrialState.WAITING:
            self._queue.put(trial)
        else:
            self._queue.discard(trial_id)
        self.version = self._put_at[trial_id] = self.version + 1

    def remove(self, trial_id: int) -> None:
        self._unindex(self._trials.pop(trial_id))
        self._queue.discard(trial_id)

    def select(self, states: Container[TrialState] | None = None) -> list[FrozenTrial]:
        """The trials in these states, by number."""
        if states is not None and not any(state in states for state in _FINISHED):
            waiting = list(self._queue.in_order()) if TrialState.WAITING in states else []
            if TrialState.RUNNING not in states:
                return waiting
            return sorted([*self._running.values(), *waiting], key=_number)
        if not self._is_in_order:
            ordered = sorted(self._trials.values(), key=_number)
            self._trials = {internals.trial_id(trial): trial for trial in ordered}
            self._is_in_order = True
        if states is None:
            return list(self._trials.values())
        return [trial for trial in self._trials.values() if trial.state in states]

    def waiting_ahead(self) -> list[int]:
        """The ids of the retries and the baseline, which start before other waiting trials."""
        return sorted(self._queue.ahead)

    def to_read_again(self) -> Iterator[list[FrozenTrial]]:
        """The trials that another worker may have changed, in one or more batches.

        Each has all the running trials. Put one batch's changes before asking for the next.
        """
        while True:
            front = list(itertools.islice(self._queue.in_order(), _WAITING_AT_ONCE))
            waiting = {internals.trial_id(t): t for t in (*front, *self._queue.out_of_turn())}
            yield [*self._running.values(), *waiting.values()]
            # Workers take waiting trials in order, so none has got past one that still waits.
            if len(front) < _WAITING_AT_ONCE or internals.trial_id(front[-1]) in self._queue:
                return

    def count(self, states: Container[TrialState]) -> int:
        return sum(count for state, count in self._counts.items() if state in states)

    def since(self, version: int) -> list[FrozenTrial]:
        """The trials that were put after the table had that version, by number."""
        newer = itertools.takewhile(lambda item: item[1] > version, reversed(self._put_at.items()))
        return sorted((self._trials[trial_id] for trial_id, _ in newer), key=_number)

    def best(self, direction: StudyDirection) -> FrozenTrial | None:
        """The first of the best complete trials, in a study with one objective."""
        sign = -1 if direction == StudyDirection.MAXIMIZE else 1
        candidates = [*filter(None, [self._best]), *self.since(self._best_at)]
        complete = [t for t in candidates if t.state == TrialState.COMPLETE and t.values]
        self._best = min(complete, key=lambda t: (sign * t.values[0], t.number), default=None)
        self._best_at = self.version
        return self._best

    def catch_up(self, storage: BaseStorage, study_id: int) -> None:
        """Read what may have changed in the storage of which this table is a copy."""
        if not self._trials:
            return self.put_changed(storage.get_all_trials(study_id, deepcopy=False))
        for batch in self.to_read_again():
            self.put_changed(read_changes(storage, study_id, batch, len(self)))

    def put_changed(self, trials: Iterable[FrozenTrial]) -> None:
        for trial in trials:
            if self.get(internals.trial_id(trial)) is not trial:
                self.put(trial)

    def _unindex(self, trial: FrozenTrial) -> None:
        trial_id = internals.trial_id(trial)
        self._counts[trial.state] -= 1
        self._running.pop(trial_id, None)
        del self._put_at[trial_id]
        if self._by_number.get(trial.number) is trial:
            del self._by_number[trial.number]
        if trial is self._best:
            self._best, self._best_at = None, 0


class _Queue:
    """The waiting trials, of which there may be many thousands."""

    def __init__(self) -> None:
        self._trials: dict[int, FrozenTrial] = {}
        self._is_in_order = True
        self.ahead: set[int] = set()
        self._not_looked_at: list[int] = []

    def __contains__(self, trial_id: int) -> bool:
        return trial_id in self._trials

    def put(self, trial: FrozenTrial) -> None:
        trial_id = internals.trial_id(trial)
        if self._trials and trial_id not in self._trials:
            self._is_in_order &= next(reversed(self._trials.values())).number < trial.number
        self._trials[trial_id] = trial
        if HISTORY_ATTR in trial.system_attrs or FIRST_ATTR in trial.system_attrs:
            self.ahead.add(trial_id)

    def discard(self, trial_id: int) -> None:
        self._trials.pop(trial_id, None)
        self.ahead.discard(trial_id)

    def in_order(self) -> Iterable[FrozenTrial]:
        if not self._is_in_order:
            self._trials = dict(sorted(self._trials.items(), key=lambda item: item[1].number))
            self._is_in_order = True
        return self._trials.values()

    def out_of_turn(self) -> list[FrozenTrial]:
        """The trials that are `ahead`, and at each call a few more of the rest.

        Only a direct write to the storage changes one of the rest before its turn.
        """
        self._not_looked_at = self._not_looked_at or list(self._trials)
        some = self._not_looked_at[-_WAITING_AT_ONCE:]
        del self._not_looked_at[-_WAITING_AT_ONCE:]
        return [self._trials[key] for key in (*self.ahead, *some) if key in self._trials]


def read_changes(
    storage: BaseStorage, study_id: int, unfinished: Iterable[FrozenTrial], next_number: int
) -> list[FrozenTrial]:
    """The `unfinished` trials as they are now, and all trials from `next_number` on."""
    trial_ids = [internals.trial_id(trial) for trial in unfinished]
    for number in itertools.count(next_number):
        try:
            trial_ids.append(storage.get_trial_id_from_study_id_trial_number(study_id, number))
        except KeyError:
            break
    return [storage.get_trial(trial_id) for trial_id in trial_ids]


def _number(trial: FrozenTrial) -> int:
    return trial.number
