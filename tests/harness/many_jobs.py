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
from pathlib import Path

import optuna

from harness.searching import open_study
from optuna_mn._cluster.driver import submitted
from optuna_mn._failure import Failure
from optuna_mn._jobs import liveness, notes, registry, running_job, shared_search
from optuna_mn._options import Limits
from optuna_mn._outcome import Completed, Failed
from optuna_mn._search.lifecycle import Lifecycle
from optuna_mn._search.trials import store, trial_counts
from optuna_mn._search.usage.placements import Period
from optuna_mn._stack import PACKAGE_FOLDER
from optuna_mn._storage.journal import beats, lock
from optuna_mn._storage.write_behind import buffer
from optuna_mn._storage.write_behind.backends import backend_for

PATH = "study.journal"
STEPS = 3
TIME_LIMIT = 3000
SIGTERM = Failed(Failure.of_signal(15, None))
_TRACED = tuple(
    PACKAGE_FOLDER + part
    for part in (
        *("_storage/journal/", "_storage/rescue", "_storage/write_behind/journal"),
        *("_jobs/running_job", "_jobs/shared_search"),
        *("_search/search", "_search/trials/recovery", "_search/trials/store"),
    )
)
Submission = collections.namedtuple("Submission", "name total")
WentOn = collections.namedtuple("WentOn", "submission index finished knew_of")
"""`knew_of` names the submissions that existed before the job began to leave."""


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
        self.is_signalled = self.was_paused = False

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
        world.saving = {first: job for first, job in world.saving.items() if job is not self}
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
            self.was_paused = True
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
        if self not in world.queue:
            return
        world.queue.remove(self)
        self._maybe_arm(0.1)
        self.notes = notes.Submission(Path(notes.FOLDER, self.submission.name)).job(self.index)
        self.notes.folder.mkdir(exist_ok=True)
        sampler = optuna.samplers.RandomSampler(world.rng.randrange(2**32))
        study = open_study(PATH, heartbeat_interval=1, max_retries=100, sampler=sampler)
        with contextlib.suppress(SystemExit):
            self._search(study)
        self._cancel_if_asked()
        if self.is_signalled and not self.notes.submission.is_stopped:
            world.start(self.submission, self.index)

    def _search(self, study):
        """What `ClusterRun` does around its driver."""
        world, trials = self.world, store.TrialStore(study)
        period = Period(world.time + self.skew, self.slots)
        limits = Limits(total_trials=self.submission.total)

        def on_stop(is_now):
            submitted.stop_queued(self.notes, job)

        with trials.optimizing():
            job = running_job.RunningJob(trials, period, limits, on_stop, submitted=self.notes)
            submitted.check_study_is_the_same(self.notes, job, trials)
            with job:
                search = submitted.share(self.notes, job, trials, (), lambda: self.is_signalled)
                self._drive(Lifecycle(search, period, None, bool, world.errors.append), trials)
                self._maybe_arm(0.4)
                knew_of = {each.name for each in world.submissions}
                search.leave(lambda: self.is_signalled or bool(job.request))
            finished = len(study.get_trials(False, [optuna.trial.TrialState.COMPLETE]))
        if not (self.is_signalled or job.request):
            submitted.depart(self.notes, job, search.departure)
            world.went_on.append(WentOn(self.submission, self.index, finished, knew_of))

    def _cancel_if_asked(self):
        """What the runner does."""
        if request := self.notes.take("cancel"):
            self.world.cancel(**request)

    def _drive(self, lifecycle, trials):
        """What a driver does, with a trial that makes one step in each turn or two."""
        world, running, may_start = self.world, [], True
        while running or (may_start and not self.is_signalled):
            self._maybe_arm(0.02)
            trials.buffer.worker.routine()
            self._cancel_if_asked()
            if has_saved := self.is_signalled:
                self._save(trials, running)
            for each in list(running):
                if outcome := SIGTERM if has_saved else self._step(each):
                    running.remove(each)
                    self._maybe_arm(0.15)
                    lifecycle.finish(each, outcome)
                    if isinstance(outcome, Completed) and not world.is_over:
                        world.results.add(outcome.value)
            if may_start and not self.is_signalled and len(running) < self.slots:
                is_stopped = self.submission.name in world.stopped
                may_start = (room := lifecycle.room()) is not None
                assert not (room and is_stopped), "A stopped job starts trials."
                for _ in range(min(room or 0, self.slots - len(running))):
                    self._maybe_arm(0.1)
                    running += map(self._checked, filter(None, [lifecycle.start()]))
            self.sleep(0.5)

    def _save(self, trials, running):
        """The trials' ends are stored at the signal, and their workers take a while to save."""
        world, firsts = self.world, [first_attempt_of(each) for each in running]
        world.saving |= dict.fromkeys(firsts, self)
        trials.abandon(SIGTERM, store.RECORD_TIME)
        for _ in range(world.rng.randrange(20) if running else 0):
            world.happened["slow save"] += 1
            self.sleep(0.5)
            trials.buffer.worker.routine()
        world.saving = {first: job for first, job in world.saving.items() if job is not self}

    def _checked(self, running):
        saver = self.world.saving.get(first_attempt_of(running))
        # Either job may have been taken for dead while it was paused.
        assert not saver or saver.was_paused or self.was_paused, "A retry starts during the save."
        return running

    def _step(self, running):
        world, trial = self.world, running.trial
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


def first_attempt_of(running):
    return running.spec.facts["system_attrs"].get("failed_trial", running.spec.number)


class User(Job):
    """Someone who does one thing on the login node."""

    def __init__(self, world, act):
        super().__init__(world, None, None)
        self._optimize = act


class World:
    """`share_requeued` of the killed jobs are queued again, as after the loss of a node."""

    def __init__(self, seed, monkeypatch, faults, share_requeued):
        self.rng, self.faults_left = random.Random(seed), faults
        self.share_requeued = share_requeued
        self.time, self.is_over, self.turn = 0.0, False, threading.Semaphore(0)
        self.submissions, self.queue, self.went_on, self.errors = [], [], [], []
        self.stopped = set()
        """The names of the submissions that existed at the stop."""
        self.saving = {}
        """For the first attempt of each trial whose workers are saving, their job."""
        self.results, self.values = set(), itertools.count(1)
        """The values of the trials whose `finish` has returned."""
        self.happened = collections.Counter()
        self._jobs, self._due, self._order = [], [], itertools.count()
        self._patch(monkeypatch)

    def submit(self, jobs, total, wait=0):
        """The jobs stay in the queue for `wait` seconds at least."""
        name = f"submission-{len(self.submissions)}"
        (folder := Path(notes.FOLDER, name)).mkdir(parents=True)
        (folder / notes.SCRIPT).touch()
        self.submissions.append(submission := Submission(name, total))
        for index in range(jobs):
            self.start(submission, index, wait)

    def stop(self):
        """From a host that has no Slurm commands."""
        backend, existing = backend_for(open_study(PATH)), set(notes.submissions_in())
        stored = registry.change(backend, lambda old: old.stopping("me", existing, is_now=False))
        self.stopped = set(stored.stopped_submissions)
        self.happened["stop"] += 1

    def cancel(self, submissions, spared):
        for job in list(self.queue):
            name = job.submission.name
            if name in submissions and f"{name}/{job.index}" != spared:
                self.queue.remove(job)
                self.happened["cancelled in the queue"] += 1

    def later(self, seconds, act):
        self._launch(User(self, act), seconds)

    def run(self):
        """Return once every job has left or is dead."""
        while self._due and not self.errors:
            self.time, _, job = heapq.heappop(self._due)
            assert self.time < TIME_LIMIT, "The search hangs."
            job.turn.release()
            self.turn.acquire()
        if self.errors:
            raise self.errors[0]

    def start(self, submission, index, wait=0):
        self.queue.append(job := Job(self, submission, index))
        self._launch(job, wait + self.rng.choice([0, 0, self.rng.uniform(0, 10)]))

    def _launch(self, job, seconds):
        self._jobs.append(job)
        job.start()
        self.wake(job, seconds)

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
            before, job.size_at_check = getattr(job, "size_at_check", None), None
            if before is not None and job.fault == "kill" and self.rng.random() < 0.3:
                os.truncate(PATH, self.rng.randrange(before, os.path.getsize(PATH)))
                self.happened["kill in mid-write"] += 1
                job.die()

        def no_locks(*args):
            raise OSError

        def now():
            return self.time + me().skew

        clock = types.SimpleNamespace(monotonic=now, time=now, sleep=lambda s: me().sleep(s))
        of_jobs = (liveness, running_job, shared_search)
        for module in (beats, buffer, lock, store, trial_counts, *of_jobs):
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
