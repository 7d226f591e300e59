"""Why a group could not start, and on which of its hosts."""

from __future__ import annotations

import re

from optuna_mn._cluster.driver import known_causes
from optuna_mn._cluster.driver.attempt import describe_exit
from optuna_mn._cluster.driver.group import WorkerGroup
from optuna_mn._cluster.driver.slots import hosts_of
from optuna_mn._jobs.slurm import CONTROLLER_IS_AWAY
from optuna_mn.exceptions import WorkerLostError


def was_reached(group: WorkerGroup) -> bool:
    """Whether the launcher has started a supervisor on each slot, and none has been lost."""
    return all(rank.hello for rank in group.ranks) and not group.exits.lost


def lacked_the_controller(group: WorkerGroup) -> bool:
    """Whether Slurm's controller was away, which passes."""
    return bool(re.search(CONTROLLER_IS_AWAY, group.starter.output()))


def failed_start(group: WorkerGroup) -> WorkerLostError:
    """Why a group that is gone never became ready, or could not start its command."""
    exits, outputs = group.exits, [group.starter.output()]
    if exits.problem:
        cause = exits.problem
    elif exits.lost:
        cause = f"{group.slots[exits.lost[0]].host} {exits.how_lost}."
    else:
        rank, status = next(iter(exits.statuses.items()), (0, None))
        cause = f"Rank {rank} {describe_exit(status)}."
        outputs += [words.tail] if (words := group.ranks[rank].last_words) else []
    output = "\n".join(filter(None, outputs)) or "(nothing)"
    if exits.fix:
        fix = exits.fix
    elif known := known_causes.fitting(f"{cause}\n{output}"):
        fix = "\n".join(known)
    elif all(rank.hello for rank in group.ranks):
        fix = "Every host needs the driver's Python and modules, at the same paths."
    else:
        fix = "Check that the launcher takes these arguments, and can reach each of these hosts."
    return WorkerLostError(
        f"Workers could not start on {', '.join(hosts_of(group.slots))}. {cause.rstrip()}\n"
        f"{fix}\nThe command was: {group.starter.command_line}\nIts output ends:\n{output}"
    )


def unable_hosts(group: WorkerGroup) -> list[str]:
    """The hosts to which a failed start can be narrowed down."""
    exits = group.exits
    ranks = [index for index, rank in enumerate(group.ranks) if not rank.hello]
    if exits.unable is not None:
        ranks = [exits.unable]
    elif not (ranks or exits.problem):
        ranks = [exits.culprit_among(exits.statuses)]
    return hosts_of(group.slots[rank] for rank in ranks) or hosts_of(group.slots)
