"""The failure policy: when a search gives up, and which hosts rest.

`step` is a pure function of the state, an event and the time. A job tells it only of its trials'
starts and ends, so it blames no host there.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable

from optuna_mn._log import logger
from optuna_mn._search.policy import blame, doubt, events


@dataclasses.dataclass(frozen=True)
class State:
    tally: doubt.Tally = dataclasses.field(default_factory=doubt.Tally)
    hosts: blame.Hosts = dataclasses.field(default_factory=blame.Hosts)


def step(state: State, event: events.Event, now: float) -> State:
    if isinstance(event, events.LostWithHost) and state.hosts.blamed_after(event.host, event.began):
        # The loss of a host is one failure, however many trials it had.
        event = dataclasses.replace(event, counts=False)
    tally, hosts = doubt.step(state.tally, event), blame.step(state.hosts, event, now)
    return State(tally, hosts)


class FailurePolicy:
    """Keeps the state of one call of ``optimize``, and logs what is decided.

    `hosts` is what earlier calls have found out.
    """

    def __init__(
        self, hosts: blame.Hosts | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._clock = clock
        self.state = step(State(hosts=hosts or blame.Hosts()), events.NewSearch(), clock())

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.state.tally.doubt)

    def error(self) -> BaseException:
        """The error to raise if no running trial has succeeded after too many failures."""
        return self.state.tally.error()

    def tell(self, event: events.Event) -> None:
        before, now = self.state, self._clock()
        self.state = after = step(before, event, now)
        if after.tally.doubt and not before.tally.doubt:
            count = len(after.tally.doubt)
            cause = f"{count} trials in a row have failed" if count > 1 else "No trial has a metric"
            logger.warning(
                f"{cause}. No more are started, unless one that is still running succeeds."
            )
        elif before.tally.doubt and not after.tally.doubt:
            logger.warning("A trial has got further, so the search goes on.")
        if after.hosts.rests is not before.hosts.rests:
            _log_rests(before.hosts, after.hosts)


def _log_rests(before: blame.Hosts, after: blame.Hosts) -> None:
    new: dict[tuple[float, str], list[str]] = {}
    for host, rest in after.rests.items():
        if host not in before.rests or before.rests[host].began != rest.began:
            new.setdefault((rest.seconds, rest.cause), []).append(host)
    for (seconds, cause), hosts in new.items():
        logger.warning(f"No trial starts on {', '.join(hosts)} for {seconds:g} s. {cause}")
    if back := [host for host in before.rests if host not in after.rests]:
        logger.info(f"All slots on {', '.join(back)} are in use again.")
