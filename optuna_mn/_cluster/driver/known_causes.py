"""What launchers print when they cannot start workers, and what the user can do about each."""

from __future__ import annotations

import re

from optuna_mn._cluster.command.containers import ADVICE
from optuna_mn._cluster.host.entry import PATH_VARIABLE
from optuna_mn._jobs.slurm import CONTROLLER_IS_AWAY

_CAUSES = {
    r"Error configuring interconnect": (
        "Slingshot allows only a few steps on a node at once, often three. If a trial stays on one "
        "node, give srun `--network=no_vni`. Otherwise put fewer trials on each node."
    ),
    r"(?i:cxi).*Function not implemented": (
        "On one node, Slingshot gives a step no network without `--network=single_node_vni`."
    ),
    r"Step limit reached": (
        "The job has used up its steps, which Slurm limits by MaxStepCount. Go on in a new job."
    ),
    r"Invalid generic resource|Insufficient GRES|More processors requested than permitted"
    r"|Requested node configuration is not available|Memory required by task is not available": (
        "The step asks for more than the job has. Leave GPUs, cores and memory out of the "
        "launcher's arguments, and ask for them in the job."
    ),
    CONTROLLER_IS_AWAY: ("Slurm's controller is down or too busy to start a step."),
    r"Invalid MPI type|can not load PMIx": (
        "Slurm cannot load this MPI plugin. Give srun another from `srun --mpi=list`, or use "
        "mpiexec as the launcher."
    ),
    r"execution daemon on host .* didn't accept task": (
        "Grid Engine starts only as many tasks on a host as the job has slots there. Ask it for a "
        "slot for each GPU, in a parallel environment with `control_slaves TRUE`."
    ),
    r"Host key verification failed": (
        "Ssh does not know this host's key, and nobody can confirm it. Log in to the host once."
    ),
    r"Permission denied \(|Access denied by pam": (
        "Ssh must log in to each host with no password. Set up a key, or use the scheduler's own "
        "launcher if the site allows no logins."
    ),
    r"Could not resolve hostname|(?i:unable to get host address)": (
        "A host's name is unknown here. Check its spelling."
    ),
    r"(kex|ssh)_exchange_identification": (
        "Sshd dropped the connection, as it does when too many log in at once (MaxStartups)."
    ),
    r"(orted|prted|hydra_pmi_proxy): (command not found|not found|No such file)": (
        "Every host needs this MPI at the same path."
    ),
    r"error while loading shared libraries": (
        "A library is missing there. Load its module before the script starts, so that "
        "LD_LIBRARY_PATH names its folder, and mount that folder in any container."
    ),
    r"python[\d.]*\W*: ((?i:no such file)|not found)|can't open file .*(entry|remote)\.py": (
        "The driver's Python is missing there. Every host, and any container, needs it and its "
        'modules at the same paths. If only an image has Python and torch, see "Containers" in '
        "docs/sites.md."
    ),
    f"KeyError: '{PATH_VARIABLE}'": f"The launcher's variables have not arrived. {ADVICE}",
}


def fitting(output: str) -> list[str]:
    return [cause for pattern, cause in _CAUSES.items() if re.search(pattern, output)]
