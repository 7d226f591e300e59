"""Many submitted jobs on one real journal, with made-up clocks and faults between any two lines.

Each job is a thread that runs our real storage and search code. Only one runs at a time, so a seed
decides everything. A killed job's thread is never resumed, so it cleans nothing up.
"""

import collections
import contextlib
import datetime
import fcntl
import heapq
import itertools
import os
import random
import sys
import threading
import types

import optuna

from harness.searching import open_study
from optuna_mn._failure import Failure
from optuna_mn._outcome import Completed, Failed
from optuna_mn._search import membership
from optuna_mn._search.lifecycle import Lifecycle
from optuna_mn._search.trials import store, trial_counts
from optuna_mn._search.usage.placements import Period
from optuna_mn._stack import PACKAGE_FOLDER
from optuna_mn._storage.journal import beats, lock
from optuna_mn._storage.write_behind import buffer

PATH = "study.journal"
STEPS = 3
TIME_LIMIT = 3000
_TRACED = tuple(
    PACKAGE_FOLDER + part
    for part in (
        *("_storage/journal/", "_storage/rescue", "_storage/write_behind/journal"),
        *(
            "_search/membership",
            "_search/search",
            "_search/trials/recovery",
            "_search/trials/store",
        ),
    )
)


class Over(BaseException):
    """The simulation has ended."""


class InlineWorker:
    """The storage's thread, folded into the job's own."""

    recovered_at, in_trouble, has_given_up = -float("inf"), False, False

    def __init__(self, routine, *_):
        self.routine = routine

    def call(self, function, if_slow=None):
        return function()

    def at_most(self, seconds):
        return contextlib.nullcontext()

    def wake_within(self, seconds=None):
        """The job calls `routine` at each of its turns."""

    hurry = close = wake_within


class Job(threading.Thread):
    def __init__(self, world, submission, index):
        super().__init__(daemon=True)
        self.world, self.submission, self.index = world, submission, index
        self.slots = world.rng.randint(1, 3)
        self.skew = world.rng.uniform(-12, 12) * 3600
        self.turn = threading.Semaphore(0)
        self.fault, self.lines_to_fault = None, 0
        self.size_at_check = None
        """It is set between the check of the lock and the write, the one window with no pause."""
        self.is_signalled = False

    def run(self):
        self.turn.acquire()
        sys.settrace(self._trace)
        try:
            if not self.world.is_over:
                self._optimize()
        except Over:
            pass
        except BaseException as error:
            self.world.errors.append(error)
        finally:
            sys.settrace(None)
            self.world.turn.release()

    def sleep(self, seconds):
        if not self.world.is_over:
            if seconds is not None:
                self.world.wake(self, seconds)
            self.world.turn.release()
            self.turn.acquire()
        if self.world.is_over:
            raise Over

    def die(self):
        world = self.world
        if world.rng.random() < world.share_requeued:
            world.start(self.submission, self.index)
        else:
            world.happened["cancel"] += 1
        self.sleep(None)

    def _trace(self, frame, event, argument):
        if event == "call":
            return self._trace if frame.f_code.co_filename.startswith(_TRACED) else None
        if event == "line" and self.size_at_check is None and not self.world.is_over:
            self.lines_to_fault -= 1
            if self.fault and self.lines_to_fault < 0:
                self._suffer()
            elif self.world.rng.random() < 0.004:
                self.sleep(self.world.rng.uniform(0, 0.02))
        return self._trace

    def _suffer(self):
        fault, self.fault = self.fault, None
        self.world.happened[fault] += 1
        self.world.happened[f"{fault} in the lock"] += self._holds_the_lock()
        if fault == "kill":
            self.die()
        elif fault == "pause":
            self.sleep(self.world.rng.uniform(1, 25))
        else:
            self.is_signalled = True

    def _holds_the_lock(self):
        frame = sys._getframe()
        while frame and frame.f_code.co_name != "exclusively":
            frame = frame.f_back
        return bool(frame and frame.f_locals["self"]._is_locked)

    def _maybe_arm(self, chance):
        rng = self.world.rng
        if not self.fault and self.world.faults_left and rng.random() < chance:
            self.world.faults_left -= 1
            self.fault = rng.choice(["kill", "pause", "pause", "time limit"])
            self.lines_to_fault = rng.randrange(rng.choice([100, 400, 1200]))

    def _optimize(self):
        world = self.world
        self._maybe_arm(0.1)
        sampler = optuna.samplers.RandomSampler(world.rng.randrange(2**32))
        study = open_study(PATH, heartbeat_interval=1, max_retries=100, sampler=sampler)
        trial_store = store.TrialStore(study)
        with trial_store.optimizing():
            member = membership.Membership(
                trial_store, self.submission, self.index, world.total, lambda: world.submissions
            )
            member.join()
            search = membership.SharedSearch(trial_store, member, ())
            self._drive(search, study._storage.worker)
            self._maybe_arm(0.4)
            member.leave(lambda: self.is_signalled)
            member.drop_out()
            finished = study.get_trials(False, [optuna.trial.TrialState.COMPLETE])
        if self.is_signalled:
            world.start(self.submission, self.index)
        else:
            world.verdicts.append((member.me.task, member.verdict.name, len(finished)))

    def _drive(self, search, worker):
        """What a driver does, with a trial that makes one step in each turn or two."""
        world, running, may_start = self.world, [], True
        lifecycle = Lifecycle(search, Period(0, self.slots), None, bool, world.errors.append)
        while running or (may_start and not self.is_signalled):
            self._maybe_arm(0.02)
            worker.routine()
            for each in list(running):
                if outcome := self._step(search, each):
                    running.remove(each)
                    self._maybe_arm(0.15)
                    lifecycle.finish(each, outcome)
                    if isinstance(outcome, Completed) and not world.is_over:
                        world.results.add(outcome.value)
            if may_start and not self.is_signalled and len(running) < self.slots:
                may_start = (room := lifecycle.room()) is not None
                for _ in range(min(room or 0, self.slots - len(running))):
                    self._maybe_arm(0.1)
                    running += filter(None, [lifecycle.start()])
            self.sleep(0.5)

    def _step(self, search, running):
        world, trial = self.world, running.trial
        if self.is_signalled:
            return Failed(Failure.of_signal(15, None))
        try:
            if running.ended_elsewhere():
                raise optuna.exceptions.UpdateFinishedTrialError
            trial.suggest_float("x", 0, 1)
            step = len(trial._cached_frozen_trial.intermediate_values)
            if step == STEPS:
                return Completed(float(next(world.values)))
            if world.rng.random() < 0.4:
                trial.report(step, step)
        except optuna.exceptions.UpdateFinishedTrialError as error:
            world.happened["woke to a taken trial"] += 1
            return Failed(Failure.of(error, None))
        return None


class World:
    """`share_requeued` of the killed jobs are queued again, as after the loss of a node."""

    def __init__(self, seed, monkeypatch, total, faults, share_requeued):
        self.rng, self.total, self.faults_left = random.Random(seed), total, faults
        self.share_requeued = share_requeued
        self.time, self.is_over, self.turn = 0.0, False, threading.Semaphore(0)
        self.submissions, self.verdicts, self.errors = [], [], []
        self.results, self.values = set(), itertools.count(1)
        """The values of the trials whose `finish` has returned."""
        self.happened = collections.Counter()
        self._jobs, self._due, self._order = [], [], itertools.count()
        self._patch(monkeypatch)

    def submit(self, jobs):
        """Return once every job has left or is dead."""
        self.submissions.append(name := f"submission-{len(self.submissions)}")
        for index in range(jobs):
            self.start(name, index)
        while self._due and not self.errors:
            self.time, _, job = heapq.heappop(self._due)
            assert self.time < TIME_LIMIT, "The search hangs."
            job.turn.release()
            self.turn.acquire()
        if self.errors:
            raise self.errors[0]

    def start(self, submission, index):
        self._jobs.append(job := Job(self, submission, index))
        job.start()
        self.wake(job, self.rng.choice([0, 0, self.rng.uniform(0, 10)]))

    def wake(self, job, seconds):
        heapq.heappush(self._due, (self.time + seconds, next(self._order), job))

    def close(self):
        self.is_over = True
        for job in self._jobs:
            job.turn.release()
            job.join()

    def _patch(self, monkeypatch):
        me, check = threading.current_thread, lock.Lock.check

        class Datetime(datetime.datetime):
            @classmethod
            def now(cls, tz=None):
                time = 1.8e9 + self.time + getattr(me(), "skew", 0)
                return datetime.datetime.fromtimestamp(time, tz)

        def check_lock(held):
            me().size_at_check = os.path.getsize(PATH)
            try:
                check(held)
            except lock.LockLost:
                self.happened["lost the lock"] += 1
                me().size_at_check = None
                raise

        def sync(descriptor):
            job = me()
            before, job.size_at_check = job.size_at_check, None
            if before is not None and job.fault == "kill" and self.rng.random() < 0.3:
                os.truncate(PATH, self.rng.randrange(before, os.path.getsize(PATH)))
                self.happened["kill in mid-write"] += 1
                job.die()

        def no_locks(*args):
            raise OSError

        clock = types.SimpleNamespace(
            monotonic=lambda: self.time + me().skew, sleep=lambda seconds: me().sleep(seconds)
        )
        for module in (beats, buffer, trial_counts, lock, membership, store):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(optuna.storages.journal._storage, "datetime", Datetime)
        monkeypatch.setattr(
            optuna.trial._frozen, "datetime", types.SimpleNamespace(datetime=Datetime)
        )
        monkeypatch.setattr(buffer, "Worker", InlineWorker)
        monkeypatch.setattr(lock, "BREAK_AFTER", 3)
        monkeypatch.setattr(lock, "_random", self.rng)
        monkeypatch.setattr(lock.Lock, "check", check_lock)
        monkeypatch.setattr(os, "fsync", sync)
        monkeypatch.setattr(fcntl, "flock", no_locks)
