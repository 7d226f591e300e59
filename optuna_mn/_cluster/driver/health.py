"""Noticing a search that gets nowhere, and a host on which nothing succeeds."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable

from optuna_mn._failure import Failure

MAX_LOSSES = 20
MAX_LOSSES_AT_FIRST = 5
MAX_DEATHS_ON_A_HOST = 5


class Health:
    """A trial is lost when it dies, times out or has its command fail."""

    def __init__(self) -> None:
        self._order = itertools.count(1)
        self._first_loss: Failure | None = None
        self._losses = 0
        self._last_report: dict[str, int] = {}
        self._last_result: dict[str, int] = {}
        self._deaths: dict[str, collections.deque[int]] = {}

    @property
    def dead_end(self) -> Failure | None:
        """The first of so many losses in a row that no more trials should start."""
        limit = MAX_LOSSES if self._last_report else MAX_LOSSES_AT_FIRST
        return self._first_loss if self._losses >= limit else None

    def on_report(self, hosts: Iterable[str]) -> None:
        self._first_loss, self._losses = None, 0
        self._last_report.update(dict.fromkeys(hosts, next(self._order)))

    def on_result(self, hosts: list[str]) -> None:
        self.on_report(hosts)
        self._last_result.update(dict.fromkeys(hosts, next(self._order)))
        for host in hosts:
            self._deaths.pop(host, None)

    def on_loss(self, failure: Failure, hosts: Iterable[str]) -> None:
        """`hosts` are those that may be to blame."""
        self._first_loss, self._losses = self._first_loss or failure, self._losses + 1
        for host in hosts:
            deaths = self._deaths.setdefault(host, collections.deque(maxlen=MAX_DEATHS_ON_A_HOST))
            deaths.append(next(self._order))

    def take_bad_hosts(self) -> list[str]:
        """The hosts whose trials kept dying while trials elsewhere got further. Each comes once."""
        bad = [
            host
            for host, deaths in self._deaths.items()
            if len(deaths) == MAX_DEATHS_ON_A_HOST
            and any(
                last.get(host, 0) < deaths[0] < max(last.values(), default=0)
                for last in (self._last_report, self._last_result)
            )
        ]
        for host in bad:
            del self._deaths[host]
        return bad
