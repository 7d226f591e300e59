"""What a submitted job's batch script runs. It runs the user's line, and deals with Slurm."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from optuna_mn._jobs import notes, slurm
from optuna_mn._submit import requeueing
from optuna_mn._submit.requeueing import Cause, Deadline

_TICK = 0.2
# An administrator may change the limit, and a suspension moves the end.
_ASK_EVERY = 30.0
_TIME_TO_STOP = 80.0
_CANNOT_RUN = 127
_STOPPING = {signal.SIGTERM, signal.SIGINT}


class Runner:
    def __init__(self, submission: Path) -> None:
        index = os.environ["SLURM_ARRAY_TASK_ID"]
        # A bare id could mean the whole array.
        self._id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}"
        self._job = notes.SubmittedJob(submission / index)
        self._signals: set[int] = set()
        self._deadline = Deadline(math.inf, math.inf)
        self._asked_at = -math.inf
        self._is_preempted = self._has_warned = False

    def run(self, line: list[str]) -> int:
        """Return the job's exit code."""
        for signum in (*_STOPPING, signal.SIGUSR1):
            signal.signal(signum, lambda signum, frame: self._signals.add(signum))
        job = self._job
        job.folder.mkdir(parents=True, exist_ok=True)
        runs = 1 if job.take("progress") else (job.read("runs") or 0) + 1
        job.write("runs", runs)
        job.take("lost")
        try:
            child = subprocess.Popen(line, env=os.environ | {notes.VARIABLE: str(job.folder)})
        except OSError as error:
            _say(f"The line cannot be run: {error}. Correct it, and submit it again.")
            return _CANNOT_RUN
        cause = self._watch(child)
        self._cancel_if_asked()
        status = -signal.SIGTERM if child.returncode is None else child.returncode
        if cause is Cause.EXITED and status == 0 and not job.read("searched"):
            _say(
                "The line has ended without a shared search. It must call `optimize` on a "
                f"`Cluster`, in a process that inherits the variable {notes.VARIABLE}."
            )
        stalled_runs = 0 if job.read("progress") else runs
        decision = requeueing.decide(cause, stalled_runs, is_stopped=job.submission.is_stopped)
        if decision.message:
            _say(decision.message)
        if decision.requeues:
            self._requeue()
        code = status if status >= 0 else 128 - status
        return code or int(cause is not Cause.EXITED)

    def _watch(self, child: subprocess.Popen[bytes]) -> Cause:
        while child.poll() is None:
            self._cancel_if_asked()
            self._ask_slurm()
            if cause := self._cause_to_stop():
                _say(f"{cause.value}, so its line is stopped.")
                until = min(self._deadline.requeue, time.monotonic() + _TIME_TO_STOP)
                _stop(child, math.inf if cause is Cause.SIGNALLED else until)
                return Cause.SIGNALLED if self._signals & _STOPPING else cause
            time.sleep(_TICK)
        # The driver cannot write its note if the whole file system is away.
        is_lost = self._job.read("lost") or self._job.read("runs") is None
        has_failed = child.returncode and not self._signals & _STOPPING
        return Cause.LOST if has_failed and is_lost else Cause.EXITED

    def _cause_to_stop(self) -> Cause | None:
        if self._signals & _STOPPING:
            return Cause.SIGNALLED
        if self._is_preempted:
            return Cause.PREEMPTED
        is_time = signal.SIGUSR1 in self._signals or time.monotonic() >= self._deadline.stop
        return Cause.TIME_LIMIT if is_time else None

    def _ask_slurm(self) -> None:
        """Pre-emption with a grace time signals only the workers, whose driver then says so."""
        now = time.monotonic()
        is_due = now - self._asked_at >= _ASK_EVERY or now >= self._deadline.stop
        if not (self._job.take("signalled") or is_due):
            return
        self._asked_at = now
        try:
            times = slurm.times_of(self._id)
        except slurm.SlurmError as error:
            if not self._has_warned:
                self._has_warned = True
                _say(f"Slurm has not told this job's time limit, and is asked again. {error}")
        else:
            self._deadline, self._is_preempted = Deadline.of(times, now), times.is_preempted

    def _cancel_if_asked(self) -> None:
        if request := self._job.take("cancel"):
            try:
                if cancelled := slurm.cancel_queued(**request):
                    _say(f"{len(cancelled)} queued job(s) of this search are cancelled.")
            except slurm.SlurmError as error:
                _say(f"The queued jobs could not be cancelled. Use `scancel` on them.\n{error}")

    def _requeue(self) -> None:
        try:
            slurm.requeue(self._id)
        except slurm.SlurmError as error:
            # Slurm may have ended the command itself, together with the job.
            if signal.SIGTERM not in self._signals:
                _say(
                    f"Slurm has refused to queue it again:\n{error}\nSubmit the line again to "
                    "carry on. If requeueing is turned off, submit more jobs than run at once, as "
                    "each takes over the trials of those before it."
                )


def _stop(child: subprocess.Popen[bytes], until: float) -> None:
    """Send SIGTERM to the line, also through a shell, and wait for it until that time at most.

    A driver's workers have process groups of their own, and hear of it from the driver.
    """
    processes = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError, psutil.Error):
            if process.pid == child.pid or os.getpgid(process.pid) == os.getpgrp():
                process.terminate()
                processes.append(process)
    while time.monotonic() < until and (child.poll() is None or any(map(_runs, processes))):
        time.sleep(_TICK)


def _runs(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"optuna-mn: {message}", file=sys.stderr, flush=True)
