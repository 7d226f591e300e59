"""Giving each printed value its step."""

from __future__ import annotations

import bisect

from optuna_mn._metrics import STEP_AFTER_VALUE, Found, Notice, Reading, to_step, with_lines
from optuna_mn._metrics.finder import Match

_STARTS_OF_ROWS = tuple("|│┃+├┣")


class Steps:
    """A value has the step before it on its line, or else after it, or else on an earlier line.

    A table with a row for each name may have the step's row below the metric's. So within a block
    of rows, a value that has no step above it waits for one below.
    """

    def __init__(self) -> None:
        self.waiting: list[Reading] = []
        self.is_above = False
        """Whether the block has a step that no value has taken."""
        self._step: int | None = None
        self._with_earlier_step: Reading | None = None
        """The last reading, if its step was not on its own line."""

    def assign(
        self, line: str, readings: list[tuple[int, Reading]], steps: list[Match]
    ) -> list[Found]:
        """Take each line's readings, with where they start. Return those whose step is known."""
        own = [(m.start, n) for m in steps if (n := to_step(m.quantity.value)) is not None]
        is_row = line.lstrip().startswith(_STARTS_OF_ROWS)
        has_value = is_row and any(reading.metric == 0 for _, reading in readings)
        is_below = bool(is_row and own and self.waiting and not has_value)
        if is_below:
            self._step = own[-1][1]
        is_news = bool(own) or has_value or not is_row
        found = self.release() if self.waiting and is_news else []
        for start, reading in readings:
            step = own[max(0, bisect.bisect(own, (start,)) - 1)][1] if own else self._step
            reading = reading._replace(step=step)
            # Only the first metric makes reports.
            if reading.metric == 0:
                self._with_earlier_step = None if own or is_row else reading
            waits = is_row and reading.metric == 0 and not (own or self.is_above)
            (self.waiting if waits else found).append(reading)
        if is_news:
            self.is_above = is_row and bool(own) and not (is_below or has_value)
        self._step = own[-1][1] if own else self._step
        return found

    def release(self) -> list[Found]:
        waiting, self.waiting = self.waiting, []
        return [reading._replace(step=self._step) for reading in waiting]

    def finish(self) -> list[Found]:
        found = self.release()
        if (last := self._with_earlier_step) and last.step not in (None, self._step):
            what = f"the last value has the step {last.step}, but the step {self._step} follows it"
            found.append(Notice("order", with_lines(what, [last.line], STEP_AFTER_VALUE)))
        return found
