"""The trial calls a second that a driver answers for 2,048 simulated ranks in 256 trials.

The driver, its sockets and its SQLite study are real. One other process plays all the ranks.
"""

import dataclasses
import multiprocessing
import os
import pickle
import resource
import selectors
import time

import optuna

import optuna_mn
from optuna_mn._cluster.host.gpus import Gpus
from optuna_mn._cluster.sites.launchers.launcher import CommandLine, Launcher
from optuna_mn._cluster.wire import messages, protocol, tcp
from optuna_mn._outcome import Completed
from optuna_mn._ranks.rank_loop import Announcement
from optuna_mn._trial_spec import TrialCall

TRIALS, SIZE, STEPS = 256, 8, 40


class Simulated(Launcher):
    def command_line(self, slots, argv, env):
        group_id, _, port = argv[3:6]
        script = f'echo {group_id} {port} "${tcp.KEY_VARIABLE}" > launches; exec sleep 600'
        return CommandLine(["sh", "-c", script], env)


def calls():
    yield TrialCall("suggest_float", ("x", 0, 1))
    for step in range(STEPS):
        yield TrialCall("report", (1 / (1 + step), step))
        yield TrialCall("should_prune")


def connect_ranks(selector):
    """Each link's data is its trial's supervisors and the calls that it has yet to make."""
    launches = os.fdopen(os.open("launches", os.O_RDWR))
    for _ in range(TRIALS):
        group_id, port, key = launches.readline().split()
        supervisors = []
        for rank in range(SIZE):
            own, link = (tcp.connect(["127.0.0.1"], int(port), bytes.fromhex(key)) for _ in "ab")
            own.send(messages.Hello(int(group_id), rank, "localhost", {}, Gpus(), [(0,)], 1))
            link.send(messages.LinkHello(int(group_id), rank))
            supervisors.append(own)
            for connection in (own, link):
                data = (connection, rank, supervisors, calls())
                selector.register(connection.socket, selectors.EVENT_READ, data)


def play_ranks(result):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    selector, announced, answered = selectors.DefaultSelector(), [], 0
    connect_ranks(selector)

    def ask(link, rest):
        call = next(rest, None)
        link.send(protocol.Request(pickle.dumps(call), 0.0)) if call else None

    while selector.get_map():
        for key, _ in selector.select():
            connection, rank, supervisors, rest = key.data
            try:
                received = connection.arrived()
            except (EOFError, OSError):
                selector.unregister(key.fileobj)
                continue
            for message in received:
                if isinstance(message, protocol.Load) and rank == 0:
                    connection.send(protocol.Ready())
                elif isinstance(message, Announcement):
                    announced.append((connection, rest))
                    began = time.perf_counter()
                    for each in announced * (len(announced) == TRIALS):
                        ask(*each)
                elif isinstance(message, protocol.Reply):
                    assert message.failure is None, message.failure.traceback
                    ask(connection, rest)
                    if (answered := answered + 1) == TRIALS * (1 + 2 * STEPS):
                        result.value = answered / (time.perf_counter() - began)
                        for link, _ in announced:
                            link.send(protocol.TrialEnded(Completed(0.0)))
                elif isinstance(message, protocol.Dismissal):
                    for supervisor in supervisors:
                        supervisor.send(messages.Exited(0))
                elif isinstance(message, messages.Kill):
                    connection.send(messages.Gone())


def plain_rate():
    study = optuna.create_study()
    trials, began = [study.ask() for _ in range(TRIALS)], time.perf_counter()
    for call in calls():
        for trial in trials:
            getattr(trial, call.method)(*call.args)
    return TRIALS * (1 + 2 * STEPS) / (time.perf_counter() - began)


optuna.logging.set_verbosity(optuna.logging.WARNING)
os.mkfifo("launches")
rate = multiprocessing.Value("d")
ranks = multiprocessing.get_context("fork").Process(target=play_ranks, args=(rate,), daemon=True)
ranks.start()
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
cluster = optuna_mn.Cluster("torch", ranks=TRIALS * SIZE, backend="gloo")
study = optuna_mn.create_study(storage="sqlite:///many.db", comm=cluster, ranks_per_trial=SIZE)
# An argument about tasks keeps agents out, so that each group is launched by itself.
study._config = dataclasses.replace(study._config, launcher=Simulated(["--ntasks=8"]))
study.optimize(lambda trial, comm: 0, TRIALS)
os.remove("launches")
assert [len(trial.intermediate_values) for trial in study.trials] == [STEPS] * TRIALS
plain = plain_rate()
print(
    f"The driver answers {rate.value:.0f} calls/s, {rate.value / plain:.2f} times the "
    f"{plain:.0f} of plain Optuna in memory, with no sockets."
)
