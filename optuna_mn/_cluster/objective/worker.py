"""A rank of the small job that runs an objective for the driver.

The ranks run their trials as a group of any job does. What differs is that the first rank asks the
driver, and that whatever would end a job asks the driver to kill these ranks.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import faulthandler
import importlib
import os
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import psutil

from optuna_mn._cluster.host.logs import remove_if_empty
from optuna_mn._cluster.objective import copies, debugging, gpu_memory, leftovers
from optuna_mn._cluster.objective.link import DriverLink, as_number, wait_to_be_killed
from optuna_mn._cluster.objective.script import SetupFailed
from optuna_mn._cluster.wire import messages, protocol, tcp
from optuna_mn._comm import transport_for, trial_comm_for
from optuna_mn._comm.messenger import Messenger
from optuna_mn._compat import probing, transformers
from optuna_mn._failure import Failure
from optuna_mn._lockstep.lockstep import Lockstep
from optuna_mn._lockstep.phases import Running
from optuna_mn._lockstep.watchdog.watchdog import TICK, Watchdog
from optuna_mn._log import logger
from optuna_mn._outcome import Completed, Failed, Outcome
from optuna_mn._ranks.context import StudyContext
from optuna_mn._ranks.rank_loop import Announcement, RankLoop
from optuna_mn._ranks.snapshot import Changes, Snapshot
from optuna_mn._search.code.files import Modules
from optuna_mn._trial_spec import TrialSpec, failure_in

_PULSE_INTERVAL = 10.0


def main() -> None:
    # Python 3.14 adds the C stack, which would push a rank's last words out of the report.
    options: dict[str, Any] = {"c_stack": False} if sys.version_info >= (3, 14) else {}
    faulthandler.enable(all_threads=False, **options)
    faulthandler.register(messages.DUMP_STACK, all_threads=False)
    opened = socket.socket(fileno=int(os.environ.pop(messages.LINK_VARIABLE)))
    opened.set_inheritable(False)
    link = DriverLink(tcp.Connection(opened))
    try:
        worker = Worker(link, link.receive())
    except (Exception, SystemExit) as error:
        is_of_setup = isinstance(error, SetupFailed)
        lines = traceback.format_exception(error.__cause__ if is_of_setup else error, limit=-6)
        link.send(protocol.CannotLoad("".join(lines), is_of_setup))
        wait_to_be_killed()
    worker.run()


class Worker:
    """Making one is collective. It owns the rank's watchdog."""

    def __init__(self, link: DriverLink, load: protocol.Load) -> None:
        comm = _join(load.framework, load.backend)
        job = transport_for(comm)
        if load.framework == "torch" and load.trials_per_gpu > 1:
            gpu_memory.limit(load.trials_per_gpu, job.local_rank)
        snapshot = Snapshot(load.identity, link if job.rank == 0 else None)
        context = StudyContext(comm, job, job, None, snapshot)
        study = load.make_study(load.identity.name, context, self.stop)
        self._has_had_traffic = copies.watch_traffic(load.framework)
        transformers.trials_may_grow = load.trials_may_grow
        work = load.script.load(study)
        self._modules, self._modules_told = Modules(), 0
        self._modules.look()
        # The driver keeps a trial's clocks, since it knows how long it kept the trial waiting.
        limits = dataclasses.replace(load.limits, trial_timeout=None, stall_timeout=None)
        trial_comm = trial_comm_for(comm, job, job)
        self._link = link
        self._logs = load.logs
        self._trial_log = ""
        self._job = job
        self._trial_comm = trial_comm
        self._messenger = Messenger(job, TICK)
        self._watchdog = Watchdog(job, job, trial_comm, self._messenger, limits, work.catch, self)
        self._ranks = RankLoop(
            study, context, work, limits, trial_comm, self._watchdog, self._begin_trial
        )
        self._failure_log = debugging.FailureLog(job.rank)
        self._trial_began = 0.0
        self._pulsed_at = self._shown_at = 0.0
        self._has_told_signal = False
        self._told_trouble_of: int | None = None

    def run(self) -> None:
        self._watchdog.start()
        self._messenger.start()
        try:
            self._job.barrier()
            with self._ranks.running():
                self._lead() if self._job.rank == 0 else self._ranks.follow(self._end_trial)
            self._trial_comm.close()
            self._messenger.close()
        except BaseException as error:
            self._watchdog.give_up(error)
        self._watchdog.close()

    def stop(self) -> None:
        if trial := self._watchdog.trial:
            trial.stop_requested = True
        self._link.send(protocol.StopSearch())

    def tick(self, now: float, is_healthy: bool) -> None:
        link, trial = self._link, self._watchdog.trial
        link.poll()
        if trial:
            self._tell_imports()
        if trial and link.time_out and link.time_out.trial == trial.number:
            self._watchdog.time_out(trial, link.time_out.limit)
        if trial and link.peer_failed and link.peer_failed.trial == trial.number:
            self._show_if_unblocked(trial, now)
        if self._watchdog.signal and not self._has_told_signal:
            self._has_told_signal = link.try_send(_signalled(self._watchdog.signal))
        alarm = trial.alarm if trial else None
        is_news = alarm and not alarm.secondary and alarm.trial != self._told_trouble_of
        if alarm and is_news:
            # The driver may answer by killing this rank.
            self._failure_log.write(alarm.outcome)
            if link.try_send(protocol.Trouble(alarm.trial, alarm.outcome)):
                self._told_trouble_of = alarm.trial
        if now - self._pulsed_at >= _PULSE_INTERVAL and link.try_send(protocol.Pulse()):
            self._pulsed_at = now

    def record(self, outcome: Outcome) -> None:
        """The driver stores an interrupted trial by itself."""

    def end(self, cause: Outcome, report: str, *, stand_in: bool) -> NoReturn:
        logger.critical(f"Ending these workers: {report}")
        cause = self._watchdog.known_outcome or cause
        self._failure_log.write(cause)
        # Only the first rank's value counts.
        if self._job.rank == 0 or not isinstance(cause, Completed):
            self._link.send(protocol.GaveUp(_plain(cause), report))
            wait_to_be_killed()
        os._exit(1)

    def _show_if_unblocked(self, trial: Lockstep, now: float) -> None:
        if now - self._shown_at < TICK:
            return
        self._shown_at = now
        # An exception that is on its way out may be running `finally` blocks, which may save.
        is_leaving = not isinstance(trial.phase, Running) or _is_handling_an_exception()
        if is_leaving or trial.waiting_at is not None or not self._watchdog.is_blocked(now):
            self._link.try_send(protocol.Unblocked(is_leaving, trial.has_agreed))

    def _lead(self) -> None:
        link = self._link
        link.send(protocol.Ready())
        while not self._watchdog.signal and (message := self._next_trial()):
            result = self._ranks.lead(message, link.answer)
            # The trial can end before the watchdog of the rank that was signalled has said so.
            if isinstance(result.outcome, Failed) and result.outcome.failure.signum:
                self._watchdog.on_signal(result.outcome.failure)
            if self._watchdog.signal:
                link.send(_signalled(self._watchdog.signal))
            outcome = _plain(result.outcome)
            # The driver gives dismissed workers little time, so an upload belongs to the trial.
            # This keeps its outcome in case it is killed meanwhile.
            if self._ranks.open_runs:
                link.send(protocol.Trouble(message.spec.number, outcome))
            is_spent = self._end_trial(outcome) or bool(probing.obstacles_to_reuse)
            _flush()
            have_talked = result.has_made_a_collective or self._has_had_traffic(
                self._trial_comm.comm
            )
            link.send(
                protocol.TrialEnded(
                    outcome,
                    result.stop_requested,
                    result.differing_call,
                    is_spent,
                    have_talked,
                )
            )
            self._ranks.clean_up()
        self._ranks.dismiss()

    def _next_trial(self) -> Announcement | None:
        while isinstance(message := self._link.receive(), Changes):
            self._ranks.update(message)
        return message if isinstance(message, Announcement) else None

    def _begin_trial(self, spec: TrialSpec) -> None:
        self._switch_log(spec)
        self._failure_log.begin_trial()
        self._trial_began = leftovers.uptime()
        debugging.explain_breakpoints(spec.number)
        self._tell_imports()

    def _tell_imports(self) -> None:
        """From either thread, during a trial. What cannot be sent now waits for the next tick."""
        self._modules.look()
        parts = self._modules.parts
        if len(parts) > self._modules_told and self._link.try_send(protocol.Imported(parts)):
            self._modules_told = len(parts)

    def _end_trial(self, outcome: Outcome) -> bool:
        """Collective. Return whether the trial has failed and left a process behind on any rank."""
        self._failure_log.write(outcome)
        self._tell_imports()
        self._ranks.finish_runs()
        if failure_in(outcome) is None:
            return False
        has_left_one = leftovers.end_processes_since(self._trial_began)
        return bool(self._job.reduce_max([has_left_one])[0])

    def _switch_log(self, spec: TrialSpec) -> None:
        """Send this rank's output, C code's included, to the trial's file."""
        _flush()
        path = self._logs.of_trial(spec.number, self._job.rank)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
        except OSError as error:
            logger.warning(f"The output of trial {spec.number} stays in this file: {error}")
        else:
            remove_if_empty(self._trial_log)
            self._trial_log = path


def _join(framework: str, backend: str | None) -> Any:
    """Collective: the communicator of all these workers."""
    if framework == "torch":
        from optuna_mn._comm.torch import groups

        return groups.world(backend)
    from optuna_mn._comm.mpi.transport import MPI  # type: ignore[attr-defined]

    if MPI.COMM_WORLD.size != int(size := os.environ["WORLD_SIZE"]):
        raise RuntimeError(
            f"{size} ranks were started, but MPI shows this one a world of {MPI.COMM_WORLD.size}. "
            "Use the mpiexec of the MPI that `python -m mpi4py --mpi-lib-version` names, or under "
            "Slurm choose from `srun --mpi=list`, as in `launcher_args=['--mpi=pmix']`."
        )
    MPI.COMM_WORLD.Barrier()
    _unlink_shared_memory()
    if framework == "mpi":
        return MPI.COMM_WORLD
    # The adapter lets Chainer load on today's NumPy.
    importlib.import_module("optuna_mn.chainer")
    import chainer
    import chainermn

    has_gpus = chainer.backends.cuda.available and os.environ.get("CUDA_VISIBLE_DEVICES")
    return chainermn.create_communicator(backend or ("pure_nccl" if has_gpus else "naive"))


def _unlink_shared_memory() -> None:
    """MPICH removes its segments only at a clean exit, so each crash would leave megabytes."""
    for mapping in psutil.Process().memory_maps():
        if mapping.path.startswith("/dev/shm/mpich_"):
            with contextlib.suppress(OSError):
                os.remove(mapping.path)


def _is_handling_an_exception() -> bool:
    """Whether the main thread is. Before Python 3.12 the exception comes in a tuple."""
    handled: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    return handled not in (None, (None, None, None))


def _signalled(failure: Failure) -> messages.Signalled:
    assert failure.signum is not None
    return messages.Signalled(failure.signum, failure.rank)


def _plain(outcome: Outcome) -> Outcome:
    if not isinstance(outcome, Completed):
        return outcome
    value = outcome.value
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    return Completed(list(map(as_number, value)) if is_list else as_number(value))


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL(None).fflush(None)
