"""The errors that a user mends by changing the command or how it is read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from optuna_mn._cluster.wire.messages import Output
from optuna_mn._log import by_rank, name_ranks
from optuna_mn._metrics import Watch, quote, shown

_MOST_RANKS_SHOWN = 8


class CommandError(ValueError):
    pass


class MetricNotFoundError(CommandError):
    """A command exited with 0, and its metric could not be read."""


class UnsureResultError(CommandError):
    """A command's number might be wrong, so the search stops. Its message offers options."""

    @classmethod
    def of(cls, trial: int, problem: str) -> UnsureResultError:
        return cls(f"The search has stopped, since in trial {trial} {problem}")


class OtherMpiError(CommandError):
    """A command uses another MPI than the one whose ranks its launcher starts."""


def metric_not_found(
    trial: int, watch: Watch, outputs: Mapping[int, Output], reader: int, runners: Sequence[int]
) -> MetricNotFoundError:
    """`outputs` are by rank. `reader` is the rank that was read, of those that ran the command."""
    own = outputs[reader]
    who = f"{f'rank {reader}' if reader else 'the first rank'} of trial {trial}"
    if watch.file:
        return MetricNotFoundError(f"{who} exited, and {not_in_file(watch, own)}")
    message = f"{who} exited without printing {_missing_in(watch, own)}."
    others = {rank: outputs[rank] for rank in runners if rank != reader and rank in outputs}
    if found := [rank for rank, output in others.items() if output.has_all(watch)]:
        option = "last" if found[0] == runners[-1] else runners.index(found[0])
        return MetricNotFoundError(
            f"{message} It was printed by {name_ranks(found)}, so pass `--metric-rank {option}`."
        )
    message += f" {_advice_on(own.names)}"
    names = ((rank, ", ".join(each.names)) for rank, each in others.items() if each.names)
    if lines := by_rank(names).splitlines()[:_MOST_RANKS_SHOWN]:
        message = "\n".join([f"{message} The other ranks printed these names:", *lines, ""])
    return MetricNotFoundError(message)


def not_in_file(watch: Watch, output: Output) -> str:
    if not output.has_read_a_file:
        return (
            f"nothing was written to {watch.file} on its host. Check that path against the files "
            "that the program writes. What a file held before the trial does not count."
        )
    advice = "No name in it can be read. It must be in UTF-8, with the ending of its format."
    if output.names and "\ufffd" not in "".join(output.names):
        advice = (
            f"Check the spelling against the names in it: {shown(', '.join(output.names), None)}."
        )
    return f"{watch.file} has no {_missing_in(watch, output)}. {advice}"


def _missing_in(watch: Watch, output: Output) -> str:
    pairs = zip(watch.metrics, output.values, strict=False)
    missing = " or ".join(quote(metric) for metric, reading in pairs if reading is None)
    where = f" on a line that contains {watch.only!r}" if watch.only else ""
    return f"{missing} with a number{where}"


def _advice_on(names: Sequence[str]) -> str:
    if not names:
        return (
            "It printed no name with a number. Have it print one, as in `val_loss=0.25`, or use "
            "--metric-file or --pattern."
        )
    return f"Check the spelling against the names that it did print: {', '.join(names)}."
