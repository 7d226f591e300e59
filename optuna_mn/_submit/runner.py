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
from optuna_mn._submit.requeueing import Cause, Deadline, History, Polling

_TICK = 0.2
_TIME_TO_STOP = 80.0
_CANNOT_RUN = 127
_STOPPING = {signal.SIGTERM, signal.SIGINT}


class Runner:
    def __init__(self, submission: Path) -> None:
        self._id = str(slurm.job_name())
        self._job = notes.Submission(submission).job(int(os.environ["SLURM_ARRAY_TASK_ID"]))
        self._signals: set[int] = set()
        self._deadline = Deadline(math.inf, math.inf)
        self._polling = Polling()
        self._is_preempted = self._has_warned = False

    def run(self, line: list[str]) -> int:
        """Return the job's exit code."""
        for signum in (*_STOPPING, signal.SIGUSR1):
            signal.signal(signum, lambda signum, frame: self._signals.add(signum))
        job, runs = self._job, self._begin()
        try:
            child = subprocess.Popen(line, env=os.environ | {notes.VARIABLE: str(job.folder)})
        except OSError as error:
            self._fail(f"The line cannot be run: {error}. Correct it, and submit it again.")
            return _CANNOT_RUN
        cause = self._watch(child)
        status = -signal.SIGTERM if child.returncode is None else child.returncode
        code = status if status >= 0 else 128 - status
        history = History(
            0 if job.read("progress") else runs,
            sum(map(len, job.submission.from_all_jobs("given-up"))),
            any(job.submission.from_all_jobs("completed")),
            job.submission.is_stopped,
        )
        is_own_end = cause is Cause.EXITED and not (history.is_stopped or self._is_signalled)
        job.write("failure", code if is_own_end else 0)
        self._cancel_if_asked()
        decision = requeueing.decide(cause, history)
        if is_own_end and code == 0 and not job.read("searched"):
            self._fail(
                "The line has ended without a shared search. It must call `optimize` on a "
                f"`Cluster`, in a process that inherits the variable {notes.VARIABLE}."
            )
        elif decision.message:
            (_say if decision.requeues or history.is_stopped else self._fail)(decision.message)
        if decision.requeues:
            self._requeue()
        return code or int(cause is not Cause.EXITED)

    @property
    def _is_signalled(self) -> bool:
        return bool(self._signals & _STOPPING)

    def _begin(self) -> int:
        """Clear the notes of the last run, and return how many have begun since any progress."""
        job = self._job
        job.folder.mkdir(parents=True, exist_ok=True)
        job.write("output", os.path.realpath("/proc/self/fd/2"))
        runs: int = 1 if job.take("progress") else (job.read("runs") or 0) + 1
        job.write("runs", runs)
        for note in ("failure", "lost", "time-is-up"):
            job.take(note)
        return runs

    def _fail(self, message: str) -> None:
        self._job.write("failure", message)
        _say(message)

    def _watch(self, child: subprocess.Popen[bytes]) -> Cause:
        while child.poll() is None:
            self._cancel_if_asked()
            self._ask_slurm()
            if cause := self._cause_to_stop():
                _say(f"{cause.value}, so its line is stopped.")
                # Slurm may kill this process next, and `status` must not take that for a failure.
                self._job.write("failure", 0)
                self._job.write("time-is-up", cause is Cause.TIME_LIMIT)
                until = min(self._deadline.requeue, time.monotonic() + _TIME_TO_STOP)
                _stop(child, math.inf if cause is Cause.SIGNALLED else until)
                return Cause.SIGNALLED if self._is_signalled else cause
            time.sleep(_TICK)
        # The driver cannot write its note if the whole file system is away.
        is_lost = self._job.read("lost") or self._job.read("runs") is None
        has_failed = child.returncode and not self._is_signalled
        return Cause.LOST if has_failed and is_lost else Cause.EXITED

    def _cause_to_stop(self) -> Cause | None:
        if self._is_signalled:
            return Cause.SIGNALLED
        if self._is_preempted:
            return Cause.PREEMPTED
        is_time = signal.SIGUSR1 in self._signals or time.monotonic() >= self._deadline.stop
        return Cause.TIME_LIMIT if is_time else None

    def _ask_slurm(self) -> None:
        now, was_signalled = time.monotonic(), bool(self._job.take("signalled"))
        if not self._polling.is_due(now, self._deadline, was_signalled=was_signalled):
            return
        try:
            times = slurm.times_of(self._id)
        except slurm.SlurmError as error:
            self._polling.note_request(time.monotonic(), was_answered=False)
            if not self._has_warned:
                self._has_warned = True
                _say(f"Slurm has not told this job's time limit, and is asked again. {error}")
        else:
            self._polling.note_request(now, was_answered=True)
            self._deadline, self._is_preempted = Deadline.of(times, now), times.is_preempted

    def _cancel_if_asked(self) -> None:
        if not (request := self._job.take("cancel")):
            return
        try:
            tasks = slurm.tasks_of(request["submissions"], self._job.submitted_from)
            others = (t for t in tasks if f"{t.submission}/{t.place}" != request["spared"])
            if queued := [task for task in others if task.is_queued]:
                slurm.cancel_queued(queued)
                _say(f"{len(queued)} queued job(s) of this search are cancelled.")
        except slurm.SlurmError as error:
            _say(f"The queued jobs could not be cancelled. Use `scancel` on them.\n{error}")

    def _requeue(self) -> None:
        def requeue() -> None:
            # A request that seemed to fail may have arrived, or the user has cancelled the job.
            if not self._is_signalled:
                slurm.requeue(self._id)

        try:
            slurm.patiently(requeue, _say)
        except slurm.SlurmError as error:
            # Slurm may have ended the command itself, together with the job.
            if not self._is_signalled:
                self._fail(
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
