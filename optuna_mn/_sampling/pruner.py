"""A pruner that needs no finished trial, and never judges a trial by its first report."""

from __future__ import annotations

import bisect
import collections
import contextlib
import heapq
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import optuna
from optuna.pruners import BasePruner
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import HISTORY_ATTR, JUDGED_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._options import check_count
from optuna_mn._sampling import ends, exhaustive, ranking
from optuna_mn._storage.follower import Follower

_DEFAULT_FIRST = 2
# Earlier reports of a long curve are mostly noise, and waiting for this share of it costs little.
_SKIPPED_SHARE = 1 / 25


class HalvingPruner(BasePruner):
    """Prunes the worse half of the trials at their reports number `first`, twice that, and so on.

    At its Nth report, a trial is compared with the Nth report of every trial that has one, running
    or finished. It goes on if it is in the better half, or ties with the last of that half. Reports
    are counted in the order of their steps, whose unit does not matter.

    A trial that has failed counts as the worst, whatever it had reported. ``nan`` is pruned if any
    trial has a number at that report, and two in a row are pruned at once if a complete trial has
    numbers at both. A trial is not pruned at the report at which every complete trial has ended.

    It is an ordinary Optuna pruner, and works in any study.

    Args:
        first: The report at which trials are first judged. It is at least 2, since a first report
            is often of an untrained model. By default it is 2, and once a trial has completed, the
            judgements before a twenty-fifth of the median complete trial's reports are skipped.
    """

    def __init__(self, first: int | None = None) -> None:
        why = "A trial's first report is often of an untrained model, so it is never judged."
        self._first = None if first is None else check_count("first", first, 2, advice=why)
        self._lock = threading.Lock()
        self._rungs: _Rungs | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_lock", "_rungs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock(), _rungs=None)

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        reports = len(trial.intermediate_values)
        if _ends_with_two_diverged_reports(trial, ranking.sign_of(study.direction)):
            with self._caught_up(study) as rungs:
                if reports in rungs.after_two_numbers and not rungs.is_the_last(reports):
                    return True
        if not (passed := self._rungs_up_to(reports)):
            return False
        # A trial that asks seldom may have passed several rungs. The latest one says the most.
        rung = passed[-1]
        # The record lets a trial ask often, or be retried, and still be judged once at each rung.
        judged = trial.system_attrs.get(JUDGED_ATTR)
        # An attempt may have been lost after it was told to stop. Its retry is then judged anew.
        is_void = judged and judged["pruned"] and judged["trial"] != trial.number
        if judged and not is_void and rung <= judged["reports"] <= reports:
            return bool(judged["pruned"] and judged["reports"] == reports)
        with self._caught_up(study) as rungs:
            # Nothing is recorded, so a trial that does report again is judged then.
            if rungs.is_the_last(reports):
                return False
            is_pruned = self._is_beaten(trial, rung, rungs)
        if trial.state == TrialState.RUNNING:
            record = {"trial": trial.number, "reports": reports, "pruned": is_pruned}
            storage = internals.storage_of(study)
            storage.set_trial_system_attr(internals.trial_id(trial), JUDGED_ATTR, record)
        return is_pruned

    def _rungs_up_to(self, reports: int) -> Sequence[int]:
        return ranking.rungs_up_to(reports, self._first or _DEFAULT_FIRST)

    def _is_beaten(self, trial: FrozenTrial, rung: int, rungs: _Rungs) -> bool:
        is_skipped = self._first is None and rung < _SKIPPED_SHARE * rungs.median_length()
        return not is_skipped and rungs.beats(rungs.losses_of(trial)[rung], rung, reduction=2)

    @contextlib.contextmanager
    def _caught_up(self, study: optuna.Study) -> Iterator[_Rungs]:
        study = exhaustive.behind(study)
        with self._lock:
            # If an error interrupts the update, the next call starts afresh.
            rungs, self._rungs = self._rungs, None
            if rungs is None or rungs.study is not study:
                rungs = _Rungs(study, self._rungs_up_to)
            rungs.catch_up()
            self._rungs = rungs
            yield rungs


class BracketPruner(HalvingPruner):
    """The rule of a sweep file: at each of these reports, the best one in `eta` goes on.

    Unless it `is_strict`, a trial is judged by its best report so far.
    """

    def __init__(self, brackets: Sequence[int], eta: float, is_strict: bool) -> None:
        super().__init__()
        self._brackets = sorted(set(brackets))
        self._eta = eta
        self._is_strict = is_strict

    def _rungs_up_to(self, reports: int) -> Sequence[int]:
        return self._brackets[: bisect.bisect_right(self._brackets, reports)]

    def _is_beaten(self, trial: FrozenTrial, rung: int, rungs: _Rungs) -> bool:
        curve, sign = ranking.curve_of(trial), ranking.sign_of(rungs.study.direction)
        counted = [curve[rung - 1]] if self._is_strict else curve
        return rungs.beats(min(ranking.loss_of(each, sign) for each in counted), rung, self._eta)


def _ends_with_two_diverged_reports(trial: FrozenTrial, sign: int) -> bool:
    reports = trial.intermediate_values
    if len(reports) < 2 or not _has_diverged(reports[max(reports)], sign):
        return False
    return _has_diverged(reports[heapq.nlargest(2, reports)[1]], sign)


def _has_diverged(value: float, sign: int) -> bool:
    return ranking.loss_of(value, sign) >= ranking.INFINITE


class _Rungs:
    """Keeps the losses at each rung in order, and the lengths of the complete trials.

    It looks again only at new and unfinished trials, so a judgement costs no more in a large study.
    """

    def __init__(self, study: optuna.Study, rungs_up_to: Callable[[int], Sequence[int]]) -> None:
        self.study = study
        self.after_two_numbers: set[int] = set()
        """The counts of reports at which a complete trial's last two were numbers."""
        self._rungs_up_to = rungs_up_to
        self._sign = ranking.sign_of(study.direction)
        self._follower = Follower(study)
        self._in_order: dict[int, list[float]] = collections.defaultdict(list)
        self._of_trial: dict[int, dict[int, float]] = {}
        self._settled: set[int] = set()
        """The trials that have finished, or have been retried."""
        self._lengths: list[int] = []

    def catch_up(self) -> None:
        for trial in self._follower.news():
            if trial.number in self._settled:
                continue
            earlier_attempts = trial.system_attrs.get(HISTORY_ATTR, ())
            self._settled.update(earlier_attempts)
            self._remove([*earlier_attempts, trial.number])
            losses = self._of_trial[trial.number] = self.losses_of(trial)
            for rung, loss in losses.items():
                bisect.insort(self._in_order[rung], loss)
            if trial.state.is_finished():
                self._settled.add(trial.number)
            if trial.state == TrialState.COMPLETE:
                self._add_complete(ranking.curve_of(trial))

    def is_the_last(self, reports: int) -> bool:
        return bool(self._lengths) and self._lengths[0] == reports == self._lengths[-1]

    def median_length(self) -> float:
        lengths, middle = self._lengths, len(self._lengths) // 2
        return (lengths[middle] + lengths[-middle - 1]) / 2 if lengths else 0

    def beats(self, own: float, rung: int, reduction: float) -> bool:
        """Whether the loss `own` is outside the share that goes on, which is one in `reduction`."""
        losses = self._in_order[rung]
        better = bisect.bisect_left(losses, own)
        return better >= (1 if own == ranking.WORST else max(1, len(losses) // reduction))

    def _add_complete(self, curve: list[float]) -> None:
        bisect.insort(self._lengths, len(curve))
        for count, pair in enumerate(itertools.pairwise(curve), 2):
            if count not in self.after_two_numbers and not any(
                _has_diverged(value, self._sign) for value in pair
            ):
                self.after_two_numbers.add(count)

    def _remove(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            for rung, loss in self._of_trial.pop(number, {}).items():
                losses = self._in_order[rung]
                del losses[bisect.bisect_left(losses, loss)]

    def losses_of(self, trial: FrozenTrial) -> dict[int, float]:
        curve = ranking.curve_of(trial)
        rungs = self._rungs_up_to(len(curve))
        if ends.has_failed_by_itself(trial):
            return dict.fromkeys(rungs, ranking.WORST)
        return {rung: ranking.loss_of(curve[rung - 1], self._sign) for rung in rungs}
