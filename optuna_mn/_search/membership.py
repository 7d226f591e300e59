"""A submitted job's part in a shared search: joining it, and finding out when it may leave."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Callable, Collection, Sequence

from optuna_mn._attributes import ROSTER_ATTR
from optuna_mn._options import Callback
from optuna_mn._search.roster import IfAlone, Member, Roster, Verdict
from optuna_mn._search.search import EndedTrial, Search
from optuna_mn._search.trials.store import RECORD_TIME, TrialStore
from optuna_mn._storage import heartbeats
from optuna_mn._storage.journal import beats
from optuna_mn._storage.write_behind.journal import JournalBackend

_PAUSE = 0.5


class Membership:
    """It is made inside `store.optimizing`, on a storage with heartbeats.

    Args:
        queued: Lists the submissions that may have jobs in the queue.
    """

    def __init__(
        self,
        store: TrialStore,
        submission: str,
        index: int,
        total: int,
        queued: Callable[[], Collection[str]],
    ) -> None:
        buffer = store.buffer
        assert buffer is not None
        self._store = store
        self._buffer = buffer
        self._backend = backend = buffer.backend
        self._queued = queued
        self._heartbeat = backend.heartbeat if isinstance(backend, JournalBackend) else None
        name = self._heartbeat.name if self._heartbeat else uuid.uuid4().hex
        self.me = Member(name, submission, index, total)
        self.verdict = Verdict.STAY
        self.roster = Roster()
        """As this job last saw it in the storage."""
        self._watch = heartbeats.Watch[str](heartbeats.grace_of(backend.direct))

    @property
    def has_ended(self) -> bool:
        """Whether any job has stopped the search, or has been the last to leave it."""
        attrs = self._buffer.get_study_system_attrs(self._backend.study_id)
        return Roster.parse(attrs.get(ROSTER_ATTR)).end_for(self.me) is not None

    def join(self) -> None:
        self._change(lambda roster: roster.joining(self.me))
        self._buffer.at_each_beat.append(self._beat_and_look)
        self._buffer.refresh()

    def stop_search(self) -> None:
        queued = self._queued()
        self._change(lambda roster: roster.stopping(self.me, queued))

    def has_company(self, is_interrupted: Callable[[], bool]) -> bool:
        """Wait until it is known whether another job is in the search."""
        since = time.monotonic()
        while not is_interrupted():
            self._buffer.call(self._beat_and_look)
            others = self.roster.others(self.me)
            if not others or others & self._watch.alive(since):
                return bool(others)
            time.sleep(_PAUSE)
        return False

    def leave_if_idle(self, since: float) -> None:
        """The job has had nothing to run since that time, but the search goes on."""
        self._buffer.call(self._look)
        # A job stores its trials' ends before it leaves. So if the roster, which is read first,
        # shows no other job, the running trials are those of a worker that was not submitted.
        is_alone = not self.roster.others(self.me)
        self._store.refresh()
        if (alive := self._store.seen_to_beat(since)) and all(alive):
            self._try_to_leave(since, IfAlone(Verdict.LEAVE if is_alone else Verdict.STAY))

    def leave(self, is_interrupted: Callable[[], bool]) -> None:
        """The job starts no more trials. Wait until it is known whether it is the last."""
        since = time.monotonic()
        while self.verdict is Verdict.STAY and not is_interrupted():
            self._buffer.call(self._beat_and_look)
            self._store.refresh()
            self._store.retry_lapsed(())
            is_settled = all(self._store.seen_to_beat(since))
            then = IfAlone(Verdict.GO_ON if is_settled else Verdict.STAY, self._queued())
            if self._try_to_leave(since, then) is Verdict.STAY:
                time.sleep(_PAUSE)

    def drop_out(self) -> None:
        """After a signal or an error. If it fails, the others wait for the heartbeat to lapse."""
        if self.verdict is Verdict.STAY:
            self.verdict = Verdict.LEAVE
            with contextlib.suppress(Exception), self._buffer.worker.at_most(RECORD_TIME):
                self._change(lambda roster: roster.without(self.me.name))

    def _try_to_leave(self, since: float, then: IfAlone) -> Verdict:
        alive = self._watch.alive(since)

        def leaving(roster: Roster) -> Roster:
            return roster.leaving(self.me, alive, then)

        def leave() -> None:
            self.verdict = self._change(leaving).verdict(self.me)

        # Most tries change nothing, and need no lock.
        if leaving(self.roster).verdict(self.me) is not Verdict.STAY:
            self._buffer.call(leave)
        return self.verdict

    def _change(self, change: Callable[[Roster], Roster]) -> Roster:
        def store() -> Roster:
            stored = self._backend.change_study_attr(
                ROSTER_ATTR, lambda before: change(Roster.parse(before)).as_stored()
            )
            self.roster = Roster.parse(stored)
            return self.roster

        return self._buffer.worker.call(store)

    # The rest runs on the buffer's thread.

    def _beat_and_look(self) -> None:
        if self._heartbeat:
            self._heartbeat.beat()
        else:
            self._change(lambda roster: roster.beating(self.me))
        self._look()

    def _look(self) -> None:
        began = time.monotonic()
        attrs = self._backend.direct.get_study_system_attrs(self._backend.study_id)
        self.roster = Roster.parse(attrs.get(ROSTER_ATTR))
        marks = {name: heartbeats.Beat(self._mark(name)) for name in self.roster.others(self.me)}
        self._watch.note(marks, began, time.monotonic())
        # A job that starts later would have to watch the dead ones all over again. One that was
        # only paused puts itself back.
        dead = self._watch.lapsed()

        def tidy(roster: Roster) -> Roster:
            return roster.without(*dead).joining(self.me)

        if self.verdict is Verdict.STAY and tidy(self.roster) != self.roster:
            self._change(tidy)

    def _mark(self, name: str) -> object:
        if self._heartbeat:
            return beats.read(self._heartbeat.journal, name)
        return self.roster.running[name].beats


class SharedSearch(Search):
    """It has no more room once the job may leave, and its ``stop`` reaches the other jobs."""

    def __init__(
        self, store: TrialStore, membership: Membership, callbacks: Sequence[Callback]
    ) -> None:
        super().__init__(store, membership.me.total, callbacks, None)
        self._membership = membership
        self._idle_since: float | None = None

    def room(self, beside: Collection[int] = ()) -> float | None:
        if (room := super().room(beside)) is None or self._membership.has_ended:
            return None
        if room or self._running:
            self._idle_since = None
            return room
        self._idle_since = self._idle_since or time.monotonic()
        self._membership.leave_if_idle(self._idle_since)
        return 0 if self._membership.verdict is Verdict.STAY else None

    def call_back(self, ended: EndedTrial) -> None:
        super().call_back(ended)
        if self.was_stopped and not self._membership.has_ended:
            self._membership.stop_search()
