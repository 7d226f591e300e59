"""A scheduler with worker groups that have no processes, whose states a test changes by hand."""

import itertools

from optuna_mn._cluster.driver import states
from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.driver.scheduler import Dismiss, Launch, Scheduler, Use


class Scheduling:
    """It does to the groups what the driver would."""

    def __init__(self, pool, size, may_grow=False):
        self.pool, self.groups = pool, {}
        self.scheduler = Scheduler(pool, self.groups, size, may_grow=may_grow)
        self.enqueue = self.scheduler.enqueue
        self._clock = itertools.count()

    def decide(self, wanted):
        return list(map(self.carry_out, self.scheduler.decide(wanted)))

    def carry_out(self, decision):
        match decision:
            case Launch(group_id, slots, request):
                task, unused = states.Starting(0, request), {"patience": 0, "grace": 0}
                self.groups[group_id] = WorkerGroup(
                    group_id, slots, task, None, on_event=None, **unused
                )
            case Use(group_id):
                self.groups[group_id].run(states.Running("an attempt", 0))
            case Dismiss(group_id):
                self.groups[group_id].kill()
        return decision

    def on_idle(self, group_id):
        self.scheduler.settle(self.groups[group_id])
        self.groups[group_id].finish_task(next(self._clock))

    def on_gone(self, group_id):
        """Return the launch of the trial's larger group, if there is one."""
        return self.carry_out(self.scheduler.release(self.groups.pop(group_id)))

    def larger_size(self, group_id, most):
        return self.scheduler.larger_size(self.groups[group_id], most)

    def leave_to_grow(self, group_id, trial, size):
        group = self.groups[group_id]
        group.kill()
        group.leave_to_grow(self.scheduler.reserve(group, trial, size))

    def start_and_grow(self, trials, most):
        """Start a search's last trials, let each grow if it can, and return the new sizes."""
        grown = []
        for launch in self.decide(trials):
            self.on_idle(launch.group_id)
        for use in self.decide(trials):
            if size := self.larger_size(use.group_id, most):
                self.leave_to_grow(use.group_id, use.group_id, size)
                self.on_gone(use.group_id)
                grown.append(size)
        return grown
