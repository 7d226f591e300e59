"""The real driver and a real study, with made-up hosts and a made-up clock.

An objective here is a generator function that takes a `Trial`. It yields the seconds for which it
trains, or a `TrialCall` to get its answer, and returns the trial's value.
"""

import heapq
import itertools
import pickle
import signal
import time
import types
from pathlib import Path

import optuna

from harness.searching import logged
from optuna_mn import Cluster, TrialTimeoutError
from optuna_mn._cluster.cluster import memory_of
from optuna_mn._cluster.driver.config import ClusterConfig
from optuna_mn._cluster.driver.loop import Driver
from optuna_mn._cluster.driver.trials import Trials
from optuna_mn._cluster.host.gpus import Gpus
from optuna_mn._cluster.host.logs import Logs
from optuna_mn._cluster.objective.workload import ObjectiveWorkload
from optuna_mn._cluster.sites.allocation import Allocation, Host, shared_slots
from optuna_mn._cluster.sites.launchers.launcher import Launcher
from optuna_mn._cluster.sites.local import ThisMachine
from optuna_mn._cluster.wire import messages, protocol
from optuna_mn._cluster.wire.listener import Closed
from optuna_mn._failure import Failure
from optuna_mn._options import Limits
from optuna_mn._outcome import Completed, Failed, Pruned
from optuna_mn._ranks.rank_loop import Announcement
from optuna_mn._ranks.snapshot import Identity
from optuna_mn._search.budget import Budget
from optuna_mn._search.policy import FailurePolicy
from optuna_mn._search.progress import Progress
from optuna_mn._search.search import Search
from optuna_mn._search.trials.store import TrialStore
from optuna_mn._search.usage.placements import Period
from optuna_mn._storage.retries import Retry
from optuna_mn._trial_spec import TrialCall

CONNECT_SECONDS, LOAD_SECONDS = 0.5, 1.5
FOR_EVER = 1e9
TIME_LIMIT = 7200


def train(trial, epochs=3, seconds=10, first=0):
    x = yield TrialCall("suggest_float", ("x", 0, 1))
    for epoch in range(first, epochs):
        yield seconds
        yield TrialCall("report", (x, epoch))
        yield TrialCall("should_prune")
    return x


def resuming(epochs, seconds):
    """An objective that goes on from the last epoch which any of its attempts has reported."""

    def objective(trial):
        done = len(trial.cluster.study.trials[trial.number].intermediate_values)
        return train(trial, epochs, seconds, done)

    return objective


def crash(trial, status=-signal.SIGSEGV):
    trial.group.exit(trial.ranks - 1, status)
    yield FOR_EVER


class MadeUp(Launcher):
    def command_line(self, slots, argv, env):
        raise AssertionError("Nothing is run here.")


class Peer:
    """The driver's end of a connection to a supervisor or a worker."""

    address, transfer_at = "127.0.0.1", 0

    def __init__(self, hosts, on_message):
        self.is_open, self.send, self._hosts = True, on_message, hosts

    def say(self, *said):
        for message in said if self.is_open else ():
            self._hosts.on_arrival(self, message)
            self._hosts.arrived.append((self, message))

    def send_encoded(self, data):
        """The objective needs no sending here."""

    def give_up_after(self, seconds):
        """A test says when a host is lost."""

    def silent_for(self):
        return 0

    def close(self):
        self.is_open = False


class Group:
    """The supervisors and the workers of one launch. To the driver it is also their launcher."""

    command_line, error = "a made-up launcher", None

    def __init__(self, hosts, group_id, slots):
        self.slots, self.hosts = slots, {slot.host for slot in slots}
        self.launched_at = hosts.time
        self.is_frozen = self._is_connected = False
        self._world, self._id, self._ranks = hosts, group_id, range(len(slots))
        self._supervisors = [
            Peer(hosts, lambda message, rank=rank: self._supervise(rank, message))
            for rank in self._ranks
        ]
        self._links = [Peer(hosts, self._work) for _ in self._ranks]
        self._objective = self._trial = None
        self.is_started = False

    def start(self):
        self.is_started = True
        self._world.after(CONNECT_SECONDS, self._connect)

    def output(self):
        return ""

    @property
    def all_have_exited(self):
        """A supervisor exits when the driver hangs up, and the launcher after the last one."""
        return not any(supervisor.is_open for supervisor in self._supervisors)

    any_has_exited = all_have_exited

    def close(self):
        for peer in (*self._supervisors, *self._links):
            peer.close()

    terminate = kill = close

    def exit(self, rank, status):
        self._objective = None
        self._supervisors[rank].say(messages.Exited(status))

    def say(self, rank, message):
        self._links[rank].say(message)

    def lose(self, host):
        self._objective = None
        for slot, supervisor in zip(self.slots, self._supervisors, strict=True):
            if slot.host == host and self._is_connected:
                supervisor.say(Closed(host_lost=True))

    def _connect(self):
        if self.hosts & self._world.unreachable:
            return self.close()
        self._is_connected = True
        for rank, slot in enumerate(self.slots):
            self._links[rank].say(messages.LinkHello(self._id, rank))
            self._supervisors[rank].say(
                messages.Hello(self._id, rank, slot.host, {}, Gpus(), [(0,)], 1)
            )

    def _supervise(self, rank, message):
        match message:
            case messages.Start() if rank == 0 and self._world.load_error:
                self._links[0].say(protocol.CannotLoad(self._world.load_error, False))
            case messages.Start() if rank == 0:
                self._world.after(LOAD_SECONDS, lambda: self._links[0].say(protocol.Ready()))
            case messages.Signal(signum):
                self.exit(rank, -signum)
            case messages.Kill():
                self._objective = None
                self._supervisors[rank].say(messages.Killing("log", ""), messages.Gone())

    def _work(self, message):
        if isinstance(message, Announcement | protocol.Reply):
            self._answered_at = self._world.time
        match message:
            case _ if self.is_frozen:
                pass
            case Announcement(spec):
                self._trial = types.SimpleNamespace(
                    number=spec.number, ranks=len(self.slots), group=self, cluster=self._world
                )
                self._objective = self._world.objective(self._trial)
                self._step(self._objective)
            case protocol.Reply(failure=None):
                self._step(self._objective, pickle.loads(message.pickled).result)
            case protocol.Reply(failure=failure):
                self._step(self._objective, error=failure.rebuild())
            case protocol.TimeOut(_, limit):
                self._step(self._objective, error=TrialTimeoutError(limit))
            case protocol.Dismissal():
                for rank in self._ranks:
                    self.exit(rank, 0)

    def _step(self, objective, answer=None, error=None):
        if objective is None or objective is not self._objective:
            return
        try:
            asked = objective.throw(error) if error else objective.send(answer)
        except StopIteration as stop:
            outcome = Completed(stop.value)
        except optuna.TrialPruned:
            outcome = Pruned()
        except BaseException as raised:
            outcome = Failed(Failure.of(raised, 0, catch=self._world.catch))
        else:
            if isinstance(asked, TrialCall):
                seconds_run = self._world.time - self._answered_at
                return self._links[0].say(protocol.Request(pickle.dumps(asked), seconds_run))
            return self._world.after(asked, lambda: self._step(objective))
        if self._objective:
            self._objective = None
            self._links[0].say(protocol.TrialEnded(outcome))


class SimulatedCluster:
    """Takes the place of the driver's `Backend`. Time passes only while the driver polls."""

    def __init__(
        self,
        hosts,
        ranks_per_trial=1,
        grow_to=None,
        reuse_workers=True,
        max_retries=3,
        trials_per_gpu=1,
    ):
        self.time, self.arrived, self.groups, self.unreachable = 0.0, [], [], set()
        self.load_error, self._suspension = None, 0
        self.signals = types.SimpleNamespace(failure=None, signum=None)
        self.study = optuna.create_study(
            sampler=optuna.samplers.RandomSampler(0), pruner=optuna.pruners.NopPruner()
        )
        cluster = Cluster("torch", reuse_workers=reuse_workers)
        whole = [Host(name, slots) for name, slots in hosts.items()]
        allocation = Allocation(ThisMachine(), shared_slots(whole, trials_per_gpu, None))
        self._config = ClusterConfig(
            cluster,
            allocation,
            MadeUp(["--ntasks-per-core=1"]),
            Path("logs"),
            ranks_per_trial,
            grow_to,
        )
        self._store = TrialStore(self.study, retry=Retry(max_retries))
        self._due, self._order = [], itertools.count()

    def optimize(self, objective, n_trials=None, catch=(), callbacks=(), **limits):
        """Return the error that `optimize` would raise. `log` then holds what it has logged."""
        self.objective, self.catch = objective, catch
        config, store, limits = self._config, self._store, Limits(n_trials, **limits)
        identity, logs = Identity.of(self.study), Logs(config.log_dir)
        load = protocol.Load("torch", None, identity, None, limits, logs, None)
        policy = FailurePolicy(memory_of(config.cluster).hosts, self.now)
        trials = Trials(
            Search(store, limits.total_trials, callbacks, None),
            Budget(limits, self.time),
            policy,
            Progress(store, limits),
            catch,
            Period(time.time(), sum(config.allocation.slots.values())),
            lambda: bool(self.signals.failure),
            self.now,
        )
        workload = ObjectiveWorkload(load, store, limits)
        with logged() as self.log, store.optimizing():
            timeout = limits.failure_timeout
            Driver(config, self, workload, trials, policy, timeout, self.signals).run()
        assert all(group.all_have_exited for group in self.groups)
        self.has_lost_slots = trials.has_lost_slots
        return trials.error

    @property
    def states(self):
        return [trial.state.name for trial in self.study.trials]

    def failure(self, number):
        return self.study.trials[number].user_attrs["optuna_mn:failure"]

    def after(self, seconds, action):
        heapq.heappush(self._due, (self.time + seconds, next(self._order), action))

    def hold_up(self, seconds):
        """The workers go on, while the driver is busy or suspended."""
        until = self.time + seconds
        while self._due and self._due[0][0] <= until:
            self._do_next()
        self.time = until

    def suspend_the_driver(self, seconds):
        """It wakes as a real one may, from a poll that has seen nothing."""
        self._suspension = seconds

    def signal_the_driver(self, signum):
        self.signals.failure, self.signals.signum = Failure.of_signal(signum, None), signum

    def lose(self, host, seconds=FOR_EVER):
        self.unreachable.add(host)
        self.after(seconds, lambda: self.unreachable.discard(host))
        for group in self.groups:
            if host in group.hosts:
                group.lose(host)

    def now(self):
        return self.time

    def launch(self, group_id, slots):
        held = {slot for each in self.groups if not each.all_have_exited for slot in each.slots}
        assert held.isdisjoint(slots), f"{slots} are still in use."
        self.groups.append(Group(self, group_id, slots))
        return self.groups[-1]

    def listen(self, on_arrival):
        self.on_arrival = on_arrival

    def poll(self, seconds):
        assert self.time < TIME_LIMIT, "The search hangs."
        # As on a real clock, no two turns of the loop have the same time.
        until = self.time = self.time + 1e-4
        until += seconds
        while not self.arrived and self._due and self._due[0][0] <= until:
            self._do_next()
        if self._suspension:
            self.hold_up(self._suspension)
            self._suspension = 0
            return []
        if not self.arrived:
            self.time = until
        arrived, self.arrived = self.arrived, []
        return arrived

    def close(self):
        self._due.clear()

    def _do_next(self):
        due, _, action = heapq.heappop(self._due)
        self.time = max(self.time, due)
        action()
