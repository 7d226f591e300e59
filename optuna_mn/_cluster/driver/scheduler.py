"""Deciding which workers to start, use and dismiss. It does nothing itself, and needs no clock."""

from __future__ import annotations

import dataclasses
import itertools

from optuna_mn._cluster.driver.slots import SlotPool, Slots

# Each waiting trial was sampled without the results that come in meanwhile, so few should wait.
MAX_WAITING = 4


@dataclasses.dataclass(frozen=True)
class Launch:
    group_id: int
    slots: Slots


@dataclasses.dataclass(frozen=True)
class Use:
    """Run a waiting trial on these idle workers, or for None a new trial."""

    group_id: int
    trial: int | None = None


@dataclasses.dataclass(frozen=True)
class Dismiss:
    group_id: int


@dataclasses.dataclass(frozen=True)
class Ask:
    """Start a trial to learn its size, `enqueue` it, and `decide` again."""


@dataclasses.dataclass(frozen=True)
class Refuse:
    """This waiting trial can never fit the slots."""

    trial: int
    size: int


Decision = Launch | Use | Dismiss | Ask | Refuse


@dataclasses.dataclass(eq=False)
class _Request:
    trial: int
    size: int
    old_size: int | None = None
    """A grown trial goes on at this size, if its larger workers do not come."""
    overtaken_by: int = 0
    """How many slots have gone to later trials while this one waited."""


@dataclasses.dataclass
class _Growth:
    request: _Request
    slots: Slots
    has_left: bool = False


class Scheduler:
    """Keeps track of which workers hold which slots, and of the trials that wait for some.

    With one `size` for all trials, workers come first and their trial second, so that workers which
    cannot start use up no trial. With None, each trial brings its size. Smaller trials then fill
    the gaps, until they have overtaken a waiting trial by as many slots as there are.
    """

    def __init__(self, pool: SlotPool, size: int | None, *, may_grow: bool = False) -> None:
        self.pool = pool
        self._size = size
        self._may_grow = may_grow
        self._all_slots = pool.free_count
        self._ids = itertools.count()
        self._slots: dict[int, Slots] = {}
        self._starting: dict[int, _Request | None] = {}
        self._idle: dict[int, None] = {}
        self._busy: set[int] = set()
        self._stopping: set[int] = set()
        self._waiting: list[_Request] = []
        self._growing: dict[int, _Growth] = {}
        self._decided: list[Decision] = []
        self._has_started_any = False

    @property
    def has_room(self) -> bool:
        """Whether a new trial, or one that waits, might get slots now."""
        has_work = bool(self._decided or self._idle or self._waiting)
        return has_work or self.pool.free_count >= (1 if self._may_grow else self._size or 1)

    def enqueue(self, trial: int, size: int) -> None:
        self._waiting.append(_Request(trial, size))

    def forget_waiting(self) -> None:
        """The waiting trials have been ended."""
        self._waiting.clear()
        self._starting = dict.fromkeys(self._starting)
        for group_id in list(self._growing):
            self.cancel_growth(group_id)

    def decide(self, wanted: float) -> list[Decision]:
        """What to do, given that `wanted` more trials may start."""
        for group_id in list(self._idle):
            if not self.pool.are_usable(self._slots[group_id]):
                self._dismiss(group_id)
        is_open = self._serve_waiting()
        if is_open and self._size is not None:
            self._serve_new(self._size, wanted)
        elif is_open and wanted >= 1:
            self._look_ahead()
        if self._may_grow and wanted < 1:
            # Their slots are of more use to the trials that are left.
            for group_id in list(self._idle):
                self._dismiss(group_id)
        decided, self._decided = self._decided, []
        return decided

    def on_idle(self, group_id: int) -> None:
        """They have started, or have finished a trial and can run another."""
        self._has_started_any = True
        self._busy.discard(group_id)
        self._idle[group_id] = None
        if request := self._starting.pop(group_id, None):
            self._waiting.insert(0, request)

    def on_stopping(self, group_id: int) -> None:
        """They take no more trials. Their slots stay theirs until they are gone."""
        self._idle.pop(group_id, None)
        self._busy.discard(group_id)
        self._stopping.add(group_id)

    def on_gone(self, group_id: int) -> None:
        self.on_stopping(group_id)
        self._stopping.remove(group_id)
        if request := self._starting.pop(group_id, None):
            self._waiting.insert(0, request)
        growth = self._growing.get(group_id)
        if growth and growth.has_left and self.pool.are_usable(growth.slots):
            del self._growing[group_id]
            self.pool.give_back(_without(self._slots.pop(group_id), growth.slots))
            return self._launch(growth.slots, growth.request)
        if growth and growth.has_left:
            self._waiting.insert(0, growth.request)
        self.cancel_growth(group_id)
        self.pool.give_back(self._slots.pop(group_id))

    def larger_size(self, group_id: int, most: int) -> int | None:
        """The size to which this group's trial could double now, leaving others their share."""
        size = len(self._slots[group_id])
        if self._waiting or group_id in self._growing or 2 * size > most:
            return None
        others = [
            len(self._slots[group_id])
            for group_id in self._busy - {group_id} - self._growing.keys()
        ]
        trials = len(self._busy | self._growing.keys() | self._starting.keys())
        share = min(most, self.pool.usable_count // max(1, trials))
        spare = self.pool.free_count - sum(_doubled(other, share) - other for other in others)
        larger = _doubled(size, min(max(share, 2 * size), size + spare))
        while larger > size and not self.pool.would_fit(larger, self._slots[group_id]):
            larger //= 2
        return larger if larger > size else None

    def grow(self, group_id: int, trial: int, size: int) -> None:
        """Set slots aside for a size that `larger_size` has just given."""
        own = self._slots[group_id]
        self.pool.give_back(own)
        slots = self.pool.take(size)
        assert slots is not None
        self.pool.remove(own)
        self._growing[group_id] = _Growth(_Request(trial, size, len(own)), slots)

    def on_left_to_grow(self, group_id: int) -> None:
        """The larger workers are launched once these are gone."""
        self._growing[group_id].has_left = True

    def cancel_growth(self, group_id: int) -> None:
        if growth := self._growing.pop(group_id, None):
            self.pool.give_back(_without(growth.slots, self._slots[group_id]))

    def _serve_waiting(self) -> bool:
        """Return whether later trials may have what is left."""
        passed_over: list[_Request] = []
        for request in self._waiting[:]:
            if self._serve(request):
                self._waiting.remove(request)
                for earlier in passed_over:
                    earlier.overtaken_by += request.size
                continue
            held = [
                slot
                for group_id in (*self._idle, *self._stopping)
                for slot in self._slots[group_id]
            ]
            if self.pool.would_fit(request.size, held):
                self._make_room(request.size)
                return False
            if request.overtaken_by >= self._all_slots:
                return False
            passed_over.append(request)
        return True

    def _serve(self, request: _Request) -> bool:
        same = next(
            (group_id for group_id in self._idle if len(self._slots[group_id]) == request.size),
            None,
        )
        if same is not None:
            self._use(same, request.trial)
        elif request.old_size:
            request.size, request.old_size = request.old_size, None
            return self._serve(request)
        elif slots := self.pool.take(request.size):
            self._launch(slots, request)
        elif not self.pool.could_fit(request.size):
            self._decided.append(Refuse(request.trial, request.size))
        else:
            return False
        return True

    def _make_room(self, size: int) -> None:
        """Dismiss idle workers of other sizes, until a trial of this size will fit."""
        held = [slot for group_id in self._stopping for slot in self._slots[group_id]]
        for group_id in list(self._idle):
            if self.pool.would_fit(size, held):
                break
            held += self._slots[group_id]
            self._dismiss(group_id)

    def _serve_new(self, size: int, wanted: float) -> None:
        for group_id in list(self._idle):
            if wanted >= 1 and len(self._slots[group_id]) != size:
                self._dismiss(group_id)
            elif wanted >= 1:
                self._use(group_id, None)
                wanted -= 1
        wanted -= sum(request is None for request in self._starting.values())
        while wanted >= 1 and (slots := self.pool.take(size)):
            self._launch(slots, None)
            wanted -= 1

    def _look_ahead(self) -> None:
        if not self._has_started_any:
            # One rank shows that workers can start at all, before any trial depends on it.
            if not self._slots and (slots := self.pool.take(1)):
                self._launch(slots, None)
        elif len(self._waiting) < MAX_WAITING and (self._idle or self.pool.free_count):
            self._decided.append(Ask())

    def _launch(self, slots: Slots, request: _Request | None) -> None:
        group_id = next(self._ids)
        self._slots[group_id], self._starting[group_id] = slots, request
        self._decided.append(Launch(group_id, slots))

    def _use(self, group_id: int, trial: int | None) -> None:
        self._idle.pop(group_id, None)
        self._busy.add(group_id)
        self._decided.append(Use(group_id, trial))

    def _dismiss(self, group_id: int) -> None:
        self.on_stopping(group_id)
        self._decided.append(Dismiss(group_id))


def _doubled(size: int, most: int) -> int:
    """`size`, doubled as often as it stays within `most`."""
    while 2 * size <= most:
        size *= 2
    return size


def _without(slots: Slots, others: Slots) -> Slots:
    taken = set(others)
    return tuple(slot for slot in slots if slot not in taken)
