"""Each rank checks that the rank before it still answers, during trials and between them.

A frozen rank's own watchdog cannot run. Its group may have no other rank, or no trial whose
timeout the others could count, so only this check finds it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from optuna_mn._comm import Transport
from optuna_mn._comm.messenger import Messenger
from optuna_mn._failure import Failure
from optuna_mn._lockstep.watchdog.roll_call import LONG_WAIT
from optuna_mn._log import logger
from optuna_mn._options import Limits
from optuna_mn._trial_spec import TrialSpec
from optuna_mn.exceptions import TrialTimeoutError

_PING_INTERVAL = 0.5
# The ranks of a trial know more about its end, so they get time to end the job first.
MARGIN = 5.0
_LONGEST_TICK = 1.0
_TIME_TO_SEND = 1.0


@dataclasses.dataclass(frozen=True)
class Ping:
    pass


@dataclasses.dataclass(frozen=True)
class Alive:
    last_trial: TrialSpec | None


@dataclasses.dataclass(frozen=True)
class Silence:
    failure: Failure
    rank: int
    last_trial: TrialSpec | None


class Liveness:
    def __init__(
        self,
        job: Transport,
        messenger: Messenger,
        limits: Limits,
        last_trial: Callable[[], TrialSpec | None],
    ) -> None:
        self._job = job
        self._messenger = messenger
        self._limits = limits
        self._last_trial = last_trial
        self._watched = (job.rank - 1) % job.size
        self._watcher = (job.rank + 1) % job.size
        self._watched_trial: TrialSpec | None = None
        self._awaits_answer = False
        self._silent_for = 0.0
        self._pinged_at = self._ticked_at = 0.0
        self._has_warned = False
        messenger.subscribe(Ping, lambda ping: self._answer(self._last_trial()))
        messenger.subscribe(Alive, self._on_answer)

    def announce(self, spec: TrialSpec) -> None:
        """Tell the watcher of a trial before it starts, since it may freeze this rank at once."""
        if self._limits.shortest_timeout:
            self._answer(spec)
            self._messenger.flush(_TIME_TO_SEND)

    def tick(self, now: float) -> Silence | None:
        """Return the watched rank's silence, once it has outlasted the timeouts."""
        # A long tick means that this rank was frozen too, as when the whole job is suspended.
        passed, self._ticked_at = min(now - self._ticked_at, _LONGEST_TICK), now
        if self._job.size == 1 or self._job.mailbox is None:
            return None
        if not self._awaits_answer:
            self._silent_for = 0.0
            if now - self._pinged_at >= _PING_INTERVAL:
                self._awaits_answer, self._pinged_at = True, now
                self._messenger.send(self._watched, Ping())
            return None
        self._silent_for += passed
        name, seconds = self._limits.shortest_timeout or ("", LONG_WAIT)
        if self._silent_for >= min(max(seconds, _LONGEST_TICK), LONG_WAIT) and not self._has_warned:
            self._has_warned = True
            advice = f"`{name}` bounds this wait" if name else "Set `trial_timeout` to bound this"
            logger.warning(f"Waiting: {self._describe()} {advice}.")
        limit = seconds + self._limits.failure_timeout + MARGIN
        if self._suspect != self._watched:
            limit += _LONGEST_TICK
        if not name or self._silent_for < limit:
            return None
        error = TrialTimeoutError(f"{self._describe()} That is longer than {name}={seconds:g} s.")
        rank = self._suspect
        failure = dataclasses.replace(Failure.of(error, rank), host=self._job.hosts[rank])
        return Silence(failure, rank, self._watched_trial if rank == self._watched else None)

    @property
    def _suspect(self) -> int:
        """Torch's messages pass through rank 0's host, so without it nobody answers."""
        return 0 if self._messenger.is_stuck else self._watched

    def _describe(self) -> str:
        return (
            f"rank {self._suspect} (host {self._job.hosts[self._suspect]}) has not answered for "
            f"{self._silent_for:.0f} s. It is stopped, holds the GIL or is unreachable."
        )

    def _answer(self, spec: TrialSpec | None) -> None:
        self._messenger.send(self._watcher, Alive(spec and dataclasses.replace(spec, facts={})))

    def _on_answer(self, answer: Alive) -> None:
        self._watched_trial, self._awaits_answer = answer.last_trial, False
