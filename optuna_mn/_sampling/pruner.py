"""A pruner that needs no finished trial, and never judges a trial by its first report."""

from __future__ import annotations

import bisect
import collections
import math
import threading
from collections.abc import Iterable
from typing import Any

import optuna
from optuna.pruners import BasePruner
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import HISTORY_ATTR, JUDGED_ATTR
from optuna_mn._options import check_count
from optuna_mn._sampling import exhaustive
from optuna_mn._storage import internals
from optuna_mn._storage.follower import Follower

_Score = tuple[bool, float]
"""Whether a value is `nan`, and otherwise the value, negated if need be. Lower is better."""


class HalvingPruner(BasePruner):
    """Prunes the worse half of the trials at their reports number `first`, twice that, and so on.

    At its Nth report, a trial is compared with the Nth report of every trial that has one, running
    or finished. It goes on if it is in the better half, or ties with the last of that half. ``nan``
    is the worst value. Reports are counted in the order of their steps, whose unit does not matter.

    It is an ordinary Optuna pruner, and works in any study.

    Args:
        first: The report at which trials are first judged. It is at least 2, since a first report
            is often of an untrained model. With hundreds of reports in a trial, set it to about a
            twenty-fifth of their number.
    """

    def __init__(self, first: int = 2) -> None:
        why = "A trial's first report is often of an untrained model, so it is never judged."
        self._first = check_count("first", first, 2, advice=why)
        self._lock = threading.Lock()
        self._rungs: _Rungs | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_lock", "_rungs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock(), _rungs=None)

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        reports = len(trial.intermediate_values)
        if reports < self._first:
            return False
        # A trial that asks seldom may have passed several rungs. The latest one says the most.
        rung = _rungs_up_to(reports, self._first)[-1]
        # The record lets a trial ask often, or be retried, and still be judged once at each rung.
        judged = trial.system_attrs.get(JUDGED_ATTR)
        # An attempt may have been lost after it was told to stop. Its retry is then judged anew.
        is_void = judged and judged["pruned"] and judged["trial"] != trial.number
        if judged and not is_void and rung <= judged["reports"] <= reports:
            return bool(judged["pruned"] and judged["reports"] == reports)
        is_pruned = self._judge(exhaustive.behind(study), trial, rung)
        if trial.state == TrialState.RUNNING:
            record = {"trial": trial.number, "reports": reports, "pruned": is_pruned}
            storage = internals.storage_of(study)
            storage.set_trial_system_attr(internals.trial_id(trial), JUDGED_ATTR, record)
        return is_pruned

    def _judge(self, study: optuna.Study, trial: FrozenTrial, rung: int) -> bool:
        with self._lock:
            # If an error interrupts the update, the next call starts afresh.
            rungs, self._rungs = self._rungs, None
            if rungs is None or rungs.study is not study:
                rungs = _Rungs(study, self._first)
            rungs.catch_up()
            self._rungs = rungs
            return rungs.is_in_the_worse_half(trial, rung)


class _Rungs:
    """A rung is a report at which trials are judged. This keeps each one's scores in order.

    It looks again only at new and unfinished trials, so a judgement costs no more in a large study.
    """

    def __init__(self, study: optuna.Study, first: int) -> None:
        self.study = study
        self._first = first
        self._sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1
        self._follower = Follower(study)
        self._in_order: dict[int, list[_Score]] = collections.defaultdict(list)
        self._of_trial: dict[int, dict[int, _Score]] = {}
        self._retried: set[int] = set()

    def catch_up(self) -> None:
        for trial in self._follower.news():
            earlier_attempts = trial.system_attrs.get(HISTORY_ATTR, ())
            self._retried.update(earlier_attempts)
            self._remove([*earlier_attempts, trial.number])
            if trial.number not in self._retried:
                scores = self._of_trial[trial.number] = self._scores(trial)
                for rung, score in scores.items():
                    bisect.insort(self._in_order[rung], score)

    def is_in_the_worse_half(self, trial: FrozenTrial, rung: int) -> bool:
        scores = self._in_order[rung]
        better = bisect.bisect_left(scores, self._scores(trial)[rung])
        return better >= max(1, len(scores) // 2)

    def _remove(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            for rung, score in self._of_trial.pop(number, {}).items():
                scores = self._in_order[rung]
                del scores[bisect.bisect_left(scores, score)]

    def _scores(self, trial: FrozenTrial) -> dict[int, _Score]:
        reports = trial.intermediate_values
        steps = sorted(reports)
        values = {rung: reports[steps[rung - 1]] for rung in _rungs_up_to(len(steps), self._first)}
        return {
            rung: (True, 0.0) if math.isnan(value) else (False, self._sign * value)
            for rung, value in values.items()
        }


def _rungs_up_to(reports: int, first: int) -> list[int]:
    return [first << doublings for doublings in range((reports // first).bit_length())]
