"""Deciding which worker groups to start, use and dismiss. It needs no process and no clock."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping

from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.driver.slots import Slot, SlotPool, Slots
from optuna_mn._cluster.driver.states import (
    Busy,
    Gone,
    Growing,
    Idle,
    Running,
    SlotRequest,
    Starting,
)

# Each waiting trial was sampled without the results that come in meanwhile, so few should wait.
MAX_WAITING = 4


@dataclasses.dataclass(frozen=True)
class Launch:
    group_id: int
    slots: Slots
    request: SlotRequest | None = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass(frozen=True)
class Use:
    """Run a waiting trial on this idle group, or for None a new trial."""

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


@dataclasses.dataclass
class _Plan:
    """The decisions of one call of `decide`, and the groups as those decisions will leave them."""

    pool: SlotPool
    idle: list[WorkerGroup]
    """The groups that may take a trial. The one that has been idle longest comes first."""
    soon_free: list[Slot]
    """The slots of the groups that are leaving, and have no trial to finish."""
    starting_for_new: int
    """How many groups are starting on healthy hosts, with no trial waiting for them."""
    decisions: list[Decision] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, pool: SlotPool, groups: Mapping[int, WorkerGroup]) -> _Plan:
        idle, soon_free, starting_for_new = {}, list[Slot](), 0
        for group in groups.values():
            state = group.state
            if isinstance(state, Busy):
                continue
            if isinstance(state, Idle):
                idle[group] = state.since
                pool.vacate(group.slots)
            elif group.is_leaving and group.attempt is None:
                soon_free += group.slots
            if isinstance(state.task, Starting) and state.task.request is None:
                starting_for_new += pool.are_healthy(group.slots)
        plan = cls(pool, sorted(idle, key=idle.__getitem__), soon_free, starting_for_new)
        plan._set_aside_closed()
        return plan

    def least_crowded(self, groups: Iterable[WorkerGroup]) -> WorkerGroup | None:
        """The first of the idle groups whose GPUs have the fewest other trials."""
        if not self.pool.is_shared:
            return next(iter(groups), None)
        return min(groups, key=lambda group: self.pool.neighbours(group.slots), default=None)

    def would_share_needlessly(self, group: WorkerGroup) -> bool:
        """Whether new workers could have GPUs to themselves, while this group has not."""
        return self.pool.neighbours(group.slots) > 0 and self.pool.would_fit_alone(len(group.slots))

    def clear_gpus(self, size: int) -> bool:
        """Dismiss idle groups of other sizes, if a trial of this size then need not share a GPU.

        Return whether the trial should wait for them to leave.
        """
        pool = self.pool
        if not pool.is_shared or pool.would_fit_alone(size):
            return False
        in_the_way = [g for g in self.idle if any(not pool.neighbours([s]) for s in g.slots)]
        held = self.soon_free + [slot for group in in_the_way for slot in group.slots]
        can_reuse = any(len(g.slots) == size and not pool.neighbours(g.slots) for g in in_the_way)
        if can_reuse or not pool.would_fit_alone(size, held):
            return False
        while not pool.would_fit_alone(size, self.soon_free):
            self.dismiss(in_the_way.pop(0))
        return True

    def use(self, group: WorkerGroup, trial: int | None) -> None:
        self.idle.remove(group)
        self.decisions.append(Use(group.id, trial))
        self.pool.occupy(group.slots)
        self._set_aside_closed()

    def launch(self, launch: Launch) -> None:
        self.decisions.append(launch)
        self._set_aside_closed()

    def dismiss(self, group: WorkerGroup) -> None:
        self.idle.remove(group)
        self.soon_free += group.slots
        self.decisions.append(Dismiss(group.id))

    def _set_aside_closed(self) -> None:
        """A group waits out its host's rest, since new workers may be unable to start there."""
        if not self.pool.is_restricted:
            return
        for group in [group for group in self.idle if not self.pool.is_open(group.slots)]:
            if any(self.pool.is_healthy(host) for host, _ in group.slots):
                self.dismiss(group)
            else:
                self.idle.remove(group)


class Scheduler:
    """Gives out the slots, and queues the trials that wait for some. It only reads `groups`.

    With one `size` for all trials, a group is started first and its trial second, so that workers
    which cannot start use up no trial. With None, each trial brings its size. Small trials may then
    start ahead of a large one that is waiting, but not for ever. Once they have used as many slots
    as the cluster has, the large one goes next.
    """

    def __init__(
        self,
        pool: SlotPool,
        groups: Mapping[int, WorkerGroup],
        size: int | None,
        *,
        may_grow: bool = False,
    ) -> None:
        self.pool = pool
        self._groups = groups
        self._size = size
        self._may_grow = may_grow
        self._all_slots = pool.free_count
        self._ids = itertools.count()
        self._waiting: list[SlotRequest] = []
        self._has_started_any = False

    @property
    def has_room(self) -> bool:
        """Whether a new trial, or one that waits, might get slots now."""
        if self._waiting or self.pool.free_count >= (1 if self._may_grow else self._size or 1):
            return True
        return any(isinstance(group.state, Idle) for group in self._groups.values())

    def smallest_need(self, wanted: float) -> int | None:
        """The size of the smallest trial that could run next, if there is any."""
        tasks = (group.state.task for group in self._groups.values())
        starting = [task.request for task in tasks if isinstance(task, Starting) and task.request]
        sizes = [request.old_size or request.size for request in self._waiting + starting]
        if wanted >= 1 and (self._size or len(self._waiting) < MAX_WAITING):
            sizes.append(self._size or 1)
        return min(sizes, default=None)

    def enqueue(self, trial: int, size: int) -> None:
        self._waiting.append(SlotRequest(trial, size))

    def withdraw(self, is_over: Callable[[int], object]) -> list[int]:
        """Take the waiting trials that are over off the queue, and return their numbers."""
        over = [request.trial for request in self._waiting if is_over(request.trial)]
        self._waiting = [request for request in self._waiting if request.trial not in over]
        return over

    def decide(self, wanted: float) -> list[Decision]:
        """What to do if `wanted` more trials may start. Carry it all out before asking again."""
        plan = _Plan.of(self.pool, self._groups)
        self._has_started_any |= bool(plan.idle)
        is_open = self._serve_waiting(plan)
        if is_open and self._size is not None:
            self._serve_new(plan, self._size, wanted)
        elif is_open and wanted >= 1:
            self._look_ahead(plan)
        if self._may_grow and wanted < 1:
            # Their slots are of more use to the trials that are left.
            for group in list(plan.idle):
                plan.dismiss(group)
        return plan.decisions

    def settle(self, group: WorkerGroup) -> None:
        """Call this before a group's task is dropped, to take back what the task holds."""
        match group.state.task:
            case Starting(request=SlotRequest() as request):
                self._waiting.insert(0, request)
            case Growing() as growth:
                self._waiting.insert(0, growth.request)
                self.pool.give_back(_without(growth.slots, group.slots))
            case Running(growth=Growing() as growth):
                self.pool.give_back(_without(growth.slots, group.slots))

    def release(self, group: WorkerGroup) -> Launch | None:
        """Take back the slots of a group that is gone. Return its trial's larger group, if any."""
        task = group.state.task
        if isinstance(group.state, Gone) and group.state.has_survivors:
            self.pool.retire(group.slots)
        elif isinstance(task, Growing) and self.pool.are_healthy(task.slots):
            self.pool.give_back(_without(group.slots, task.slots))
            return Launch(next(self._ids), task.slots, task.request)
        self.settle(group)
        self.pool.give_back(group.slots)
        return None

    def larger_size(self, group: WorkerGroup, most: int) -> int | None:
        """The size to which this group's trial could double now, leaving others their share.

        It grows only onto GPUs of its own, since it would slow any other trial there.
        """
        size = len(group.slots)
        if self._waiting or not _could_grow(group) or 2 * size > most:
            return None
        with_tasks = [each for each in self._groups.values() if each.state.task]
        others = [len(each.slots) for each in with_tasks if each is not group and _could_grow(each)]
        share = min(most, self.pool.healthy_count // max(1, len(with_tasks)))
        spare = self.pool.unshared_count - sum(_doubled(other, share) - other for other in others)
        larger = _doubled(size, min(max(share, 2 * size), size + spare))
        while larger > size and not self.pool.would_fit_alone(larger, group.slots):
            larger //= 2
        return larger if larger > size else None

    def reserve(self, group: WorkerGroup, trial: int, size: int) -> Growing:
        """Set slots aside for a size that `larger_size` has just given."""
        self.pool.give_back(group.slots)
        slots = self.pool.take(size)
        assert slots is not None
        self.pool.remove(group.slots)
        return Growing(SlotRequest(trial, size, len(group.slots)), slots)

    def _serve_waiting(self, plan: _Plan) -> bool:
        """Return whether later trials may have what is left."""
        passed_over: list[SlotRequest] = []
        for request in self._waiting[:]:
            if not request.old_size and plan.clear_gpus(request.size):
                return False
            if self._serve(plan, request):
                self._waiting.remove(request)
                for earlier in passed_over:
                    earlier.overtaken_by += request.size
                continue
            held = plan.soon_free + [slot for group in plan.idle for slot in group.slots]
            if self.pool.would_fit(request.size, held):
                # Idle groups of other sizes make room, and this trial goes next.
                while plan.idle and not self.pool.would_fit(request.size, plan.soon_free):
                    plan.dismiss(plan.idle[0])
                return False
            # Holding the others back does not help a trial that waits for a resting host.
            is_next = request.overtaken_by >= self._all_slots
            if is_next and self.pool.could_fit(request.size, healthy=True):
                return False
            passed_over.append(request)
        return True

    def _serve(self, plan: _Plan, request: SlotRequest) -> bool:
        same = plan.least_crowded(group for group in plan.idle if len(group.slots) == request.size)
        if same and not plan.would_share_needlessly(same):
            plan.use(same, request.trial)
        elif request.old_size:
            request.size, request.old_size = request.old_size, None
            return self._serve(plan, request)
        elif slots := self.pool.take(request.size):
            plan.launch(Launch(next(self._ids), slots, request))
        elif self._size is None and not self.pool.could_fit(request.size):
            plan.decisions.append(Refuse(request.trial, request.size))
        else:
            return False
        return True

    def _serve_new(self, plan: _Plan, size: int, wanted: float) -> None:
        while wanted >= 1 and (group := plan.least_crowded(plan.idle)):
            if len(group.slots) == size and not plan.would_share_needlessly(group):
                plan.use(group, None)
                wanted -= 1
            else:
                plan.dismiss(group)
        wanted -= plan.starting_for_new
        while wanted >= 1 and (slots := self.pool.take(size)):
            plan.launch(Launch(next(self._ids), slots))
            wanted -= 1

    def _look_ahead(self, plan: _Plan) -> None:
        if not self._has_started_any:
            # One rank shows that workers can start at all, before any trial depends on it.
            if not (self._groups or plan.decisions) and (slots := self.pool.take(1)):
                plan.launch(Launch(next(self._ids), slots))
        elif len(self._waiting) < MAX_WAITING and (plan.idle or self.pool.free_count):
            plan.decisions.append(Ask())


def _could_grow(group: WorkerGroup) -> bool:
    task = group.state.task
    return isinstance(task, Running) and task.growth is None


def _doubled(size: int, most: int) -> int:
    """`size`, doubled as often as it stays within `most`."""
    while 2 * size <= most:
        size *= 2
    return size


def _without(slots: Slots, others: Slots) -> Slots:
    taken = set(others)
    return tuple(slot for slot in slots if slot not in taken)
