"""What the driver and a supervisor or an agent say to each other. It imports little."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Mapping, Sequence

from optuna_mn._cluster.host.cores import Core
from optuna_mn._cluster.host.gpus import Gpus
from optuna_mn._metrics import Reading, Settled, Watch

# The driver waits longer, so a cut-off worker has ended itself before its trial is run again.
SUPERVISOR_PATIENCE = 10
DRIVER_PATIENCE = 15
# A worker prints its stack on this signal, without needing the GIL.
DUMP_STACK = signal.SIGVTALRM
LINK_VARIABLE = "OPTUNA_MN_LINK"


@dataclasses.dataclass(frozen=True)
class Hello:
    """The first message on a supervisor's own connection."""

    group_id: int
    rank: int
    hostname: str
    env: dict[str, str]
    """The supervisor's environment, as the launcher has made it."""
    gpus: Gpus
    cores: list[Core]
    free_port: int
    interface: str | None = None
    """The one that leads to the driver, if gloo would otherwise listen on loopback."""


@dataclasses.dataclass(frozen=True)
class LinkHello:
    """The first message on a second connection, which the supervisor hands to its child."""

    group_id: int
    rank: int


@dataclasses.dataclass(frozen=True)
class Receipt:
    """The driver sends this back as soon as it has read it. See `outbox.py`."""


@dataclasses.dataclass(frozen=True)
class Pin:
    """From the driver: keep the rank, and all that it starts, on these hardware threads."""

    cpus: list[int]


@dataclasses.dataclass(frozen=True)
class Start:
    """From the driver: start the rank's process."""

    argv: list[str]
    env: dict[str, str]
    cwd: str
    log: str
    gets_link: bool


@dataclasses.dataclass(frozen=True)
class CheckLogs:
    """From the driver, before it starts a trial for a command: try to write in this folder."""

    folder: str


@dataclasses.dataclass(frozen=True)
class CanStart:
    pass


@dataclasses.dataclass(frozen=True)
class CannotStart:
    """The host, and not the program, keeps the rank's process from starting."""

    problem: str


@dataclasses.dataclass(frozen=True)
class StartCommand(Start):
    """From the driver: start a rank of a command, which cannot speak for itself."""

    watch: Watch
    is_read: bool
    """Whether its metrics count. If not, the end of its log is searched, for the sake of advice."""
    look_every: float | None
    """How often to look for new output and send `Printed`, in seconds."""
    looks_for_mpi: bool
    looks_for_launcher: bool
    looks_for_peers: bool = False
    may_train_on_cpus: bool = False
    """It is one of several ranks under torch, and has been given no GPU."""
    ok_exit: frozenset[int] = frozenset()
    checkpoint_dir: str | None = None
    is_retry: bool = False
    has_own_cwd: bool = False
    """Whether no other trial has this working directory."""
    has_other_ranks: bool = False
    """Whether the command also runs on other ranks, one of which may write the metric file."""
    our_files: Sequence[str] | None = None
    """If given, it looks for files that it rewrites, apart from these."""


@dataclasses.dataclass(frozen=True)
class Settle:
    """From the driver: another trial has completed, and has settled the kinds of line."""

    kinds: Mapping[int, Settled]


@dataclasses.dataclass(frozen=True)
class StandBy:
    """From the driver: another rank runs the command for this host. The answer is `Exited`."""


@dataclasses.dataclass(frozen=True)
class StartedLauncher:
    """A command's first rank has started a program such as torchrun. It is sent once."""

    name: str


@dataclasses.dataclass(frozen=True)
class LoadedMpi:
    """A command's first rank has loaded an MPI library. It is sent once."""

    libraries: dict[str, str]
    """Each family of MPI that it has, with the library's path."""


@dataclasses.dataclass(frozen=True)
class Printed:
    """A command's rank has written something."""


@dataclasses.dataclass(frozen=True)
class Reports:
    reports: list[tuple[int, float, float]]
    """Each one's step, the trial's value so far, and the number that was read."""


@dataclasses.dataclass(frozen=True)
class Latest:
    """It is sent when the reports do not tell all: of a recorded metric, a unit or a value."""

    values: list[Reading | None]
    """For each of `Watch.wanted`."""
    is_reported: bool
    """Whether the first is the last report."""


@dataclasses.dataclass(frozen=True)
class Ambiguous:
    """A command's number may be wrong, as when it is unclear which in its output is the metric."""

    problem: str


@dataclasses.dataclass(frozen=True)
class Peers:
    """What a command's rank has shown of being one of several that train together."""

    ports: frozenset[tuple[int, int]]
    """The local and the remote port of each connection that it has held."""
    printed: int
    """On how many lines it has printed the metric, up to 2."""
    is_cleared: bool
    """It has been to the trial's rendezvous, or its connections cannot be seen."""


@dataclasses.dataclass(frozen=True)
class Rewrote:
    """A command's rank has written this whole file."""

    path: str
    size: int
    head: bytes
    write: int
    """It is the same for two ranks that have seen the same one write, and 0 after several."""


@dataclasses.dataclass(frozen=True)
class TooLateToPrune:
    """The rank that is read has exited with 0, and the last of what it wrote is yet to be read."""


@dataclasses.dataclass(frozen=True)
class Warn:
    """A doubt about a command's output that leaves its value as it is."""

    topic: str
    text: str


@dataclasses.dataclass(frozen=True)
class Output:
    """What the output of a rank that exits with 0 came to. It precedes `Exited` and `Gone`."""

    values: list[Reading | None]
    """For each of `Watch.wanted`."""
    names: list[str]
    """The names that were found, if one that was wanted is missing."""
    has_read_a_file: bool = False
    kinds: Sequence[str | None] = ()
    """For each value, the kind of line to settle on."""
    problem: str | None = None
    """Why the values may be wrong."""
    is_inherited: bool = False
    """Whether they are from what an earlier attempt has written."""

    def has_all(self, watch: Watch) -> bool:
        return None not in self.values[: len(watch.metrics)]


@dataclasses.dataclass(frozen=True)
class Unreadable:
    """A command's metric file is past a limit, or cannot be read at all."""

    problem: str


@dataclasses.dataclass(frozen=True)
class Signal:
    """From the driver: pass this on to the rank's process."""

    signum: int


@dataclasses.dataclass(frozen=True)
class Signalled:
    """Ctrl-C or SIGTERM has reached this supervisor or its rank, and not through the driver."""

    signum: int
    rank: int | None = None
    """The rank that it reached, if the sender may only have heard of it."""


@dataclasses.dataclass(frozen=True)
class Exited:
    """The rank's process has ended by itself. A negative status is a signal."""

    status: int
    is_unprompted: bool = False
    """It is a command's rank, and no signal can have made it exit early."""


@dataclasses.dataclass(frozen=True)
class Kill:
    """From the driver: end the rank's process and all its descendants."""

    log: str | None
    """Where the rank's output has gone, if no longer to the file that `Start` named."""
    dump_stack: bool = False


@dataclasses.dataclass(frozen=True)
class Killing:
    """The answer to `Kill`, with the end of the rank's output."""

    log: str
    tail: str


@dataclasses.dataclass(frozen=True)
class Gone:
    """No process of the rank is left. The supervisor exits when the driver hangs up."""


# The messages of a host's agent. It also sends `Signalled`.


@dataclasses.dataclass(frozen=True)
class AgentHello:
    """The first message on an agent's connection."""

    agent_id: int
    hello: Hello
    """What each of its supervisors will say, apart from its group, its rank and its port."""


@dataclasses.dataclass(frozen=True)
class Preload:
    """The driver's answer: import these modules as a worker on the host's first slot would."""

    modules: Sequence[str] = ()
    """With none, workers are started cold."""
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    cpus: Sequence[int] = ()
    cwd: str = "."
    users_folders: Sequence[str] = ()
    """The agent must import nothing from these."""


@dataclasses.dataclass(frozen=True)
class AgentReady:
    pass


@dataclasses.dataclass(frozen=True)
class CannotPreload:
    """No worker may be forked after these imports. The agent starts afresh, and connects again."""

    reason: str


@dataclasses.dataclass(frozen=True)
class StartRanks:
    """From the driver: start a supervisor for each of these ranks."""

    group_id: int
    ranks: list[int]


@dataclasses.dataclass(frozen=True)
class KillRanks:
    """From the driver: kill this group's supervisors, with all that they have started."""

    group_id: int


@dataclasses.dataclass(frozen=True)
class Obeyed:
    """The answer to each of those two, which shows that the agent is not frozen."""


@dataclasses.dataclass(frozen=True)
class SupervisorEnded:
    group_id: int
    rank: int
    error: OSError | None = None
    """What has kept it from starting."""
