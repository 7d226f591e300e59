"""Which submitted jobs are in a search, and which of them is the last to leave it.

The roster is one attribute of the study, and each change to it is atomic. So of any jobs that leave
together, exactly one finds the others gone. The format is in ``docs/stored-format.md``.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple


@dataclasses.dataclass(frozen=True)
class Member:
    """One run of a submitted job."""

    name: str
    """It is new at each run."""
    submission: str
    index: int
    total: int

    @property
    def task(self) -> str:
        """It stays the same when the job is queued again."""
        return f"{self.submission}/{self.index}"


class Entry(NamedTuple):
    task: str
    beats: int = 0
    """The job's heartbeat on a SQL database. A journal has that in a file."""


class End(NamedTuple):
    """The search has ended for the jobs of these submissions, unless they ask for more trials."""

    submissions: list[str]
    total: int
    last: str | None
    """The task that goes on. It is None while a stopped search finishes its trials."""


class Verdict(enum.Enum):
    STAY = enum.auto()
    LEAVE = enum.auto()
    """The job exits."""
    GO_ON = enum.auto()
    """The job returns from ``optimize``."""


@dataclasses.dataclass(frozen=True)
class Roster:
    """Each change returns a new roster, and does no harm if it is made twice."""

    running: Mapping[str, Entry] = dataclasses.field(default_factory=dict)
    submissions: tuple[str, ...] = ()
    """All that have had a job in the search."""
    end: End | None = None

    @classmethod
    def parse(cls, stored: dict[str, Any] | None) -> Roster:
        if stored is None:
            return cls()
        running = {name: Entry(**entry) for name, entry in stored["running"].items()}
        return cls(running, tuple(stored["submissions"]), stored["end"] and End(**stored["end"]))

    def as_stored(self) -> dict[str, Any]:
        return {
            "running": {name: entry._asdict() for name, entry in self.running.items()},
            "submissions": list(self.submissions),
            "end": self.end and self.end._asdict(),
        }

    def end_for(self, me: Member) -> End | None:
        end = self.end
        return end if end and me.submission in end.submissions and me.total <= end.total else None

    def others(self, me: Member) -> set[str]:
        return self.running.keys() - {me.name}

    def verdict(self, me: Member) -> Verdict:
        """What `leaving` has decided."""
        if me.name in self.running:
            return Verdict.STAY
        end = self.end_for(me)
        return Verdict.GO_ON if end and end.last == me.task else Verdict.LEAVE

    def joining(self, me: Member) -> Roster:
        """The job's own run from before a requeue is over, whatever its heartbeat looks like."""
        if (end := self.end_for(me)) and end.last:
            return self.without(me.name)
        running = {name: entry for name, entry in self.running.items() if entry.task != me.task}
        running[me.name] = self.running.get(me.name, Entry(me.task))
        return Roster(running, tuple(sorted({*self.submissions, me.submission})), self.end)

    def beating(self, me: Member) -> Roster:
        if (entry := self.running.get(me.name)) is None:
            return self
        beaten = entry._replace(beats=entry.beats + 1)
        return dataclasses.replace(self, running={**self.running, me.name: beaten})

    def without(self, *names: str) -> Roster:
        running = {name: entry for name, entry in self.running.items() if name not in names}
        return dataclasses.replace(self, running=running)

    def stopping(self, me: Member, queued: Collection[str]) -> Roster:
        """`queued` names the submissions that may have jobs in the queue."""
        if self.end_for(me):
            return self
        return dataclasses.replace(self, end=self._end(me, queued, None))

    def leaving(self, me: Member, alive: set[str], then: IfAlone) -> Roster:
        """A job may leave the search to another that it has seen alive, since that leaves later."""
        others = self.others(me)
        if others & alive or ((end := self.end_for(me)) and end.last):
            return self.without(me.name)
        if others or then.verdict is Verdict.STAY:
            return self.joining(me)
        if then.verdict is Verdict.LEAVE:
            return self.without(me.name)
        return Roster({}, self.submissions, self._end(me, then.queued, me.task))

    def _end(self, me: Member, queued: Collection[str], last: str | None) -> End:
        earlier = self.end.submissions if self.end else ()
        return End(sorted({*earlier, *self.submissions, *queued, me.submission}), me.total, last)


class IfAlone(NamedTuple):
    """What a job is to do if it finds no other in the search."""

    verdict: Verdict
    queued: Collection[str] = ()
    """The submissions that may have jobs in the queue."""
