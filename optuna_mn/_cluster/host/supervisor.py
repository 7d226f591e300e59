"""The process that a launcher or an agent starts for each rank. It imports little, to start fast.

It starts the rank's own process, tells the driver how that ended, and kills it with all its
descendants when the driver says so or is gone. None of that depends on the rank or its GIL.
"""

from __future__ import annotations

import ctypes
import dataclasses
import errno
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

from optuna_mn import _network
from optuna_mn._cluster.command import terminal
from optuna_mn._cluster.command.rank import CommandRank
from optuna_mn._cluster.host import cores, gpus, logs, parent, shared_memory
from optuna_mn._cluster.wire import messages, tcp
from optuna_mn._cluster.wire.outbox import Outbox

Env = dict[str, str]

_TAIL_BYTES = 3000
_TAIL_BYTES_WITH_STACK = 20_000
_TIME_TO_DUMP = 0.3
# A launcher kills the other supervisors when the first one exits, and they may not be done yet.
_TIME_FOR_OTHERS = 0.5
_CANNOT_RUN = 127
_EXHAUSTED = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


def main() -> None:
    """For a supervisor that a launcher has started."""
    group_id, rank_variables, *rest = sys.argv[1:]
    contact = tcp.Contact.from_launch(rest)
    rank = int(next(os.environ[name] for name in rank_variables.split(",") if name in os.environ))
    shared_memory.clear_for_step(os.environ)
    supervise(contact, dataclasses.replace(describe_host(), group_id=int(group_id), rank=rank))


def describe_host() -> messages.Hello:
    env = dict(os.environ)
    return messages.Hello(0, 0, socket.gethostname(), env, gpus.visible(env), cores.usable(), 0)


def supervise(contact: tcp.Contact, hello: messages.Hello, *, forks: bool = False) -> Env | None:
    """Look after the rank that `hello` names, until the driver hangs up.

    With `forks`, the worker is a fork of this process, in which this returns its environment.
    """
    driver = contact.connect()
    link = contact.narrowed_to(driver).connect()
    tcp.give_up_after(driver.socket, messages.SUPERVISOR_PATIENCE)
    address = driver.socket.getsockname()[0]
    if not address.startswith("127.") and _network.gloo_would_listen_on_loopback():
        hello = dataclasses.replace(hello, interface=_network.interface_with(address))
    # While this stays bound, the kernel gives the port to nobody else, and the rank may bind it.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("", 0))
        supervisor = Supervisor(driver, link.socket, forks=forks)
        link.send(messages.LinkHello(hello.group_id, hello.rank))
        driver.send(dataclasses.replace(hello, free_port=reserved.getsockname()[1]))
        return supervisor.run()


@dataclasses.dataclass
class _Fork:
    pid: int
    returncode: int | None = None


class Supervisor:
    def __init__(self, driver: tcp.Connection, link: socket.socket, *, forks: bool) -> None:
        self._forks = forks
        self._workers_env: Env | None = None
        """It is set only in the fork that is to be the worker."""
        self._driver = driver
        self._outbox = Outbox(driver.socket.sendall)
        self._link = link
        self._child: subprocess.Popen[bytes] | _Fork | None = None
        self._command: CommandRank | None = None
        self._log = ""
        self._problem = ""
        """Why the command's program could not be run."""
        self._signum: int | None = None
        """The signal with which the rank has been told to stop."""
        self._is_killing = False
        self._events = parent.Events(driver)

    def run(self) -> Env | None:
        parent.adopt_orphans()
        try:
            while True:
                if signums := self._wait():
                    self._on_signals(signums)
                for message in self._driver.arrived():
                    self._obey(message)
                    if self._workers_env:
                        return self._workers_env
                if self._command:
                    self._command.advance(self._signum)
        except (EOFError, OSError):
            if not self._is_killing:
                self._kill_all()
                self._driver.abort()
                time.sleep(_TIME_FOR_OTHERS)
            return None
        finally:
            if not self._workers_env:
                self._kill_all()
                logs.remove_if_empty(self._log)

    def _wait(self) -> set[int]:
        if not (command := self._command):
            return self._events.wait()
        wait, output = command.milliseconds_to_wait(), command.open_terminal
        return self._events.wait(1000 if wait is None else min(wait, 1000), filter(None, [output]))

    def _on_signals(self, signums: set[int]) -> None:
        for signum in signums.intersection(parent.STOP_SIGNALS):
            self._signum = signum
            self._outbox.put(messages.Signalled(signum))
        if (status := self._reap()) is None:
            return
        if self._command:
            self._command.on_exit(status)
        else:
            self._outbox.put(messages.Exited(status))

    def _obey(self, message: object) -> None:
        match message:
            case messages.Receipt():
                self._outbox.on_receipt()
            case messages.CheckLogs(folder):
                self._check_logs(folder)
            case messages.Pin(cpus):
                os.sched_setaffinity(0, cpus)
            case messages.Settle(kinds) if self._command and self._command.watcher:
                self._command.watcher.settle(kinds)
            case messages.StandBy():
                self._outbox.put(messages.Exited(0, is_unprompted=True))
            case messages.Start():
                self._start(message)
            # The rank shares our process group, so it has had any signal that we have had.
            case messages.Signal(signum) if self._signum is None:
                self._signum = signum
                (self._command.signal if self._command else self._signal)(signum)
            case messages.Kill(log, dump_stack):
                if self._command:
                    self._command.report_exit()
                if (status := self._reap()) is not None:
                    self._outbox.put(messages.Exited(status))
                if dump_stack:
                    self._dump_stack()
                path = log if log and os.path.exists(log) else self._log
                size = _TAIL_BYTES_WITH_STACK if dump_stack else _TAIL_BYTES
                self._outbox.put(messages.Killing(path, self._last_output(path, size)))
                self._is_killing = True
                # A process that was already on its way out keeps its own status.
                if (status := self._kill_all()) not in (None, -signal.SIGKILL):
                    self._outbox.put(messages.Exited(status))
                if self._command:
                    self._command.finish()
                # This comes before `Gone`, after which a trial that grows opens its log again.
                if self._log:
                    logs.remove_if_empty(path)
                self._outbox.put(messages.Gone())

    def _check_logs(self, folder: str) -> None:
        try:
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=folder) as as_for_a_trial:
                open(os.path.join(as_for_a_trial, "log"), "wb").close()
        except OSError as error:
            self._outbox.put(messages.CannotStart(str(error)))
        else:
            self._outbox.put(messages.CanStart())

    def _start(self, start: messages.Start) -> None:
        env = dict(start.env)
        if start.gets_link:
            self._link.set_inheritable(True)
            env[messages.LINK_VARIABLE] = str(self._link.fileno())
        try:
            os.makedirs(os.path.dirname(start.log), exist_ok=True)
            with open(start.log, "ab") as log:
                self._log, output = start.log, log.fileno()
                if isinstance(start, messages.StartCommand):
                    self._command = CommandRank(start, self._outbox.put)
                    if start.may_train_on_cpus and not gpus.has_any_accelerator():
                        # Otherwise Accelerate joins the ranks, and then trains a copy on each.
                        env.setdefault("ACCELERATE_USE_CPU", "true")
                    if self._command.terminal:
                        env, output = terminal.environment(env), self._command.terminal.theirs
                begin = self._fork if self._forks else _spawn
                self._child = begin(start, env, output)
        except OSError as error:
            is_the_programs = error.filename == start.argv[0] and error.errno not in _EXHAUSTED
            if is_the_programs and self._command:
                self._problem = f"On {socket.gethostname()}: {error}"
                self._outbox.put(messages.Exited(_CANNOT_RUN))
            else:
                self._outbox.put(messages.CannotStart(str(error)))
        self._link.close()
        if self._command and self._command.terminal:
            os.close(self._command.terminal.theirs)

    def _fork(self, start: messages.Start, env: Env, output: int) -> _Fork:
        """It leaves the child as `_spawn` would, but with this process's modules."""
        os.chdir(start.cwd)
        with open(os.devnull, "r+b") as nothing:
            if not (pid := self._events.fork()):
                parent.on_parents_death(signal.SIGKILL)
                for descriptor, source in enumerate((nothing.fileno(), output, output)):
                    os.dup2(source, descriptor)
                self._link.detach()
                self._workers_env = env
        return _Fork(pid)

    def _last_output(self, path: str, size: int) -> str:
        shown = self._command and self._command.watcher
        return self._problem or (shown.tail() if shown else _tail(path, size))

    def _signal(self, signum: int) -> None:
        if self._child and self._child.returncode is None:
            os.kill(self._child.pid, signum)

    def _dump_stack(self) -> None:
        """Have the rank write its main thread's stack to its log, even if it is stopped."""
        if not self._child or self._child.returncode is not None:
            return
        # Any thread of a stopped process may be the first to wake and take a plain signal.
        if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):  # New in glibc 2.30.
            tgkill(self._child.pid, self._child.pid, int(messages.DUMP_STACK))
        else:
            self._signal(messages.DUMP_STACK)
        self._signal(signal.SIGCONT)
        time.sleep(_TIME_TO_DUMP)

    def _reap(self) -> int | None:
        """Collect every child that has ended, and return the rank's status if it is among them."""
        status = None
        for pid, ended_with in parent.reap():
            if self._child and pid == self._child.pid:
                self._child.returncode = ended_with
                status = 0 if self._command and ended_with in self._command.ok_exit else ended_with
        return status

    def _kill_all(self) -> int | None:
        """Return once no descendant is left, with the rank's status if it ended meanwhile."""
        statuses = []
        while parent.kill_descendants():
            time.sleep(0.01)
            statuses.append(self._reap())
        return next((status for status in statuses if status is not None), None)


def _spawn(start: messages.Start, env: Env, output: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        start.argv,
        cwd=start.cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        # MPI's ranks reach their launcher through a descriptor that they inherit.
        close_fds=False,
        preexec_fn=functools.partial(parent.on_parents_death, signal.SIGKILL),
    )


def _tail(path: str, size: int) -> str:
    try:
        with open(path, "rb") as log:
            log.seek(max(0, os.path.getsize(path) - size))
            return log.read(size).decode(errors="replace").strip()
    except OSError:
        return ""
