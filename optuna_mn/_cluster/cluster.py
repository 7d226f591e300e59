"""The public description of where a driver runs its trials."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence

from optuna_mn._cluster import host_slots
from optuna_mn._options import check_count, check_number
from optuna_mn._search.policy.blame import Hosts

Setup = Callable[[], object]

FRAMEWORKS = ("mpi", "chainermn", "torch")
DEFAULT_LOG_DIR = "optuna-mn-logs"
MOST_TRIALS_PER_GPU = 64


@dataclasses.dataclass(init=False)
class Cluster:
    """Runs a study in this process, the driver, and each trial in workers that it starts.

    Pass it as ``comm``, and start the script with plain ``python``. A rank that crashes, freezes or
    is blocked then costs one trial. In a job of Slurm, PBS, Grid Engine or LSF, it uses the
    job's hosts.

    Args:
        framework: Chooses the objective's ``comm``: "mpi", "chainermn" or "torch".
        ranks: How many slots to use. A slot is the place of one rank, with one GPU if there are
            any. By default, all GPUs, or without any the job's tasks or the machine's cores.
        hosts: The slots on each host, as in ``{"node1": 8, "node2": 8}`` or ``"node[01-04]:8"``, or
            the path of a host file. By default, the hosts of the scheduler's job, or this machine.
        backend: ChainerMN's communicator or torch's backend. By default the one for GPUs, if any.
        launcher: What starts the workers: "srun", "ssh", "mpiexec", or the path of an mpiexec.
        launcher_args: More arguments for the launcher.
        log_dir: The folder for each trial's and rank's output.
        reuse_workers: Keep the workers between healthy trials.
        setup: A function that each rank calls once, before it loads the objective. Workers do not
            run the script, so this is the place for resolvers, registries and patches.
        preload: For "torch", import it once on each host, and fork the workers from there. With
            False, each worker is a new Python that does its own imports.
        trials_per_gpu: How many slots each GPU has, from 1 to 64. The ranks of one trial are always
            on different GPUs. The numbers in `hosts` then count GPUs. In a "torch" worker, torch's
            allocator is limited to this share of the GPU's memory, less 1 GB.
    """

    framework: str
    ranks: int | None
    hosts: dict[str, int] | None
    backend: str | None
    launcher_args: tuple[str, ...]
    log_dir: str
    reuse_workers: bool
    setup: Setup | None = None
    launcher: str | None = None
    preload: bool = True
    trials_per_gpu: int = 1

    def __init__(
        self,
        framework: str,
        *,
        ranks: int | None = None,
        hosts: Mapping[str, int] | str | os.PathLike[str] | None = None,
        backend: str | None = None,
        launcher: str | os.PathLike[str] | None = None,
        launcher_args: Sequence[str] = (),
        log_dir: str | os.PathLike[str] = DEFAULT_LOG_DIR,
        reuse_workers: bool = True,
        setup: Setup | None = None,
        preload: bool = True,
        trials_per_gpu: int = 1,
    ) -> None:
        if str(framework).lower() not in FRAMEWORKS:
            raise ValueError(
                f"`framework` must be one of {FRAMEWORKS}, not {framework!r}. Use 'torch' for "
                "Lightning and Hugging Face, and 'mpi' for anything else."
            )
        check_number("ranks", ranks, whole=True, above_zero=True)
        if isinstance(launcher_args, str):
            raise TypeError(
                f"`launcher_args` must be a list of arguments, such as {launcher_args.split()}."
            )
        if not isinstance(log_dir, str | os.PathLike):
            raise TypeError(
                f"`log_dir` must be a folder's path, not {log_dir!r}. The workers' output always "
                "goes to files, so leave it out to have them in 'optuna-mn-logs'."
            )
        if not (setup is None or callable(setup)):
            raise TypeError(
                f"`setup` must be a function without arguments, not {setup!r}. Pass the function "
                "itself, as in `setup=register`, and give it arguments with `functools.partial`."
            )
        if preload not in (True, False):
            raise TypeError(
                f"`preload` must be True or False, not {preload!r}. To have a part of Lightning or "
                "transformers preloaded, import it in the script."
            )
        self.framework = framework.lower()
        if backend is not None and (self.framework == "mpi" or not isinstance(backend, str)):
            raise ValueError(
                f"backend={backend!r} does not fit the framework {framework!r}. It names one of "
                "torch's backends or of ChainerMN's communicators, so leave it out for 'mpi'."
            )
        self.ranks = None if ranks is None else int(ranks)
        self.hosts = None if hosts is None else host_slots.read(hosts)
        self.backend = backend and backend.lower()
        self.launcher = None if launcher is None else _checked_launcher(launcher, self.framework)
        self.launcher_args = tuple(map(str, launcher_args))
        self.log_dir = os.fspath(log_dir)
        self.reuse_workers = reuse_workers
        self.setup = setup
        self.preload = bool(preload)
        advice = "To give a trial several GPUs, set `ranks_per_trial`."
        self.trials_per_gpu = check_count(
            "trials_per_gpu", trials_per_gpu, 1, MOST_TRIALS_PER_GPU, advice=advice
        )


@dataclasses.dataclass
class Memory:
    """What the calls of ``optimize`` and ``rerun`` on one `Cluster` have found out."""

    hosts: Hosts = dataclasses.field(default_factory=Hosts)
    has_run_a_trial: bool = False


def memory_of(cluster: Cluster) -> Memory:
    memory: Memory = vars(cluster).setdefault("_memory", Memory())
    return memory


def uses_nccl(cluster: Cluster, *, has_gpus: bool) -> bool:
    """NCCL takes only one rank on each GPU."""
    if cluster.backend is None:
        return has_gpus and cluster.framework != "mpi"
    return "nccl" in cluster.backend


def _checked_launcher(launcher: object, framework: str) -> str:
    text = os.fspath(launcher) if isinstance(launcher, str | os.PathLike) else ""
    if text.lower() == "ssh" and framework != "torch":
        raise ValueError(
            f"`launcher='ssh'` cannot start MPI, which the framework {framework!r} needs. Use "
            "mpiexec, which reaches other hosts over ssh by itself."
        )
    if re.fullmatch(r"srun|ssh|(mpiexec|mpirun)[\w.-]*", text.lower()):
        return text.lower()
    if os.sep in text and os.path.basename(text) not in ("srun", "ssh"):
        return os.path.abspath(os.path.expanduser(text))
    raise ValueError(
        f"`launcher` must be 'srun', 'ssh', 'mpiexec' or the path of an mpiexec, not {launcher!r}. "
        "Its arguments go in `launcher_args`."
    )
