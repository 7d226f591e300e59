"""Passing what a command's supervisor has read on to its trial, in the driver."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from optuna_mn._cluster.command import inheritance
from optuna_mn._metrics import Reading, Watch
from optuna_mn._outcome import Pruned
from optuna_mn._search.search import RunningTrial
from optuna_mn._trial_spec import TrialCall

Report = tuple[int, float, float]

# A program often exits right after its last report, and is then worth more complete than pruned.
# A file takes longer, since many programs write all of it as they shut down.
_TIME_TO_EXIT, _TIME_TO_EXIT_AFTER_A_FILE = 0.01, 0.2


class Reporter:
    def __init__(self, running: RunningTrial, watch: Watch, clock: Callable[[], float]) -> None:
        self.latest: Sequence[Reading | None] = ()
        """For each of `Watch.wanted`, if the reports have not told all."""
        self._running = running
        self._watch = watch
        self._clock = clock
        self._may_prune = True
        self._verdict: tuple[float, Pruned] | None = None
        """When the trial is to be pruned, and why, unless it exits before."""
        self._after_verdict: list[Report] = []

    def report(self, reports: Sequence[Report]) -> None:
        running = self._running
        for step, value, printed in reports:
            if self._verdict:
                self._after_verdict.append((step, value, printed))
                continue
            if self._watch.value.startswith("mean"):
                inheritance.note_printed(running.trial, step, printed)
            running.answer(TrialCall("report", (value, step)))
            # Some pruners note a trial's progress when they are asked.
            if running.answer(TrialCall("should_prune")).result and self._may_prune:
                wait = _TIME_TO_EXIT_AFTER_A_FILE if self._watch.file else _TIME_TO_EXIT
                reason = Pruned(f"Its metric was {value:g} at step {step}.")
                self._verdict = (self._clock() + wait, reason)

    def record(self, values: Sequence[Reading | None], *, is_reported: bool = True) -> None:
        """`is_reported` tells whether the trial's value so far is its last report."""
        watch, trial, self.latest = self._watch, self._running.trial, values
        if values[0] and not is_reported and len(watch.metrics) == 1:
            inheritance.note_unreported(trial, values[0].value)
        for name, reading in zip(watch.records, values[len(watch.metrics) :], strict=True):
            if reading and repr(trial.user_attrs.get(name)) != repr(reading.value):
                self._running.answer(TrialCall("set_user_attr", (name, reading.value)))

    def on_success(self) -> None:
        """The program has exited with 0, so it is too late to prune it."""
        held, self._after_verdict = self._after_verdict, []
        self._may_prune, self._verdict = False, None
        self.report(held)

    def pruning_due(self, now: float) -> Pruned | None:
        return self._verdict[1] if self._verdict and now >= self._verdict[0] else None
