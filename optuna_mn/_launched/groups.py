"""Splitting the job into groups."""

from __future__ import annotations

from typing import Any

from optuna_mn._comm import Transport
from optuna_mn._log import by_rank


def split(job: Transport, ranks_per_trial: Any, grow_to: Any) -> Transport:
    """Collective: this rank's group."""

    def check() -> Any:
        if callable(ranks_per_trial) or grow_to is not None:
            what = "`grow_to`" if grow_to is not None else "A function for `ranks_per_trial`"
            raise ValueError(
                f"{what} needs a `Cluster`, since the groups of a launched job have one size. "
                "Pass `comm=optuna_mn.Cluster(...)`, and start the script with plain `python`."
            )
        return ranks_per_trial

    asked = job.check_in.from_all("ranks_per_trial", check)
    if any(value != asked[0] for value in asked):
        raise ValueError(
            "The ranks passed different values of `ranks_per_trial`. Pass the same on all.\n"
            + by_rank(enumerate(map(repr, asked)))
        )
    if ranks_per_trial is None:
        return job
    sizes = [size for size in range(1, job.size + 1) if job.size % size == 0]
    if isinstance(ranks_per_trial, bool) or ranks_per_trial not in sizes:
        raise ValueError(
            f"ranks_per_trial={ranks_per_trial!r} does not split {job.size} rank(s) into equal "
            f"groups. Use one of {sizes}, or start another number of ranks."
        )
    if ranks_per_trial != job.size and job.mailbox is None:
        raise RuntimeError(
            "Groups share their budget through a thread, but this MPI lacks MPI_THREAD_MULTIPLE. "
            "Use an MPI that has it, or start one job for each group on the same study."
        )
    return job.group(int(ranks_per_trial))
