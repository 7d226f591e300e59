"""What ``confirm`` returns: a row for each finalist, which prints as a table."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Sequence

import optuna
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._compat import optuna as internals
from optuna_mn._sampling import ends, ranking
from optuna_mn._search.checkpoints import trial_folders
from optuna_mn._search.code import versions
from optuna_mn._search.confirm import finalists, table
from optuna_mn._search.confirm.finalists import Finalist
from optuna_mn._search.confirm.intervals import Measurement, is_clearly_worse
from optuna_mn._search.confirm.table import ConfirmedRow
from optuna_mn._storage import opening


@dataclasses.dataclass(frozen=True, repr=False)
class Confirmation:
    rows: list[ConfirmedRow]
    """The best comes first. A finalist ranks below those that have fewer failed runs."""

    @property
    def cells(self) -> list[list[str]]:
        """The table as text: its header, and then a line for each row."""
        return table.cells_of(self.rows)

    @property
    def notes(self) -> list[str]:
        """The sentences under the table."""
        return table.notes_on(self.rows)

    def __repr__(self) -> str:
        return table.as_text(self.rows)


def stored_confirmation(search: optuna.Study) -> Confirmation | None:
    """The result of the latest ``confirm`` of this search, as far as it has got. It only reads."""
    if (study := opening.study_of_runs(search)) is None:
        return None
    attrs = internals.storage_of(study).get_study_system_attrs(internals.study_id(study))
    latest = finalists.in_attrs(attrs)
    return confirmation_of(study, latest) if latest else None


def confirmation_of(study: optuna.Study, chosen: Sequence[Finalist]) -> Confirmation:
    """`study` holds the runs."""
    sign, ended = ranking.sign_of(study.direction), _ended_runs(study, chosen)
    runs = [[ended.get(name) for name in finalist.runs] for finalist in chosen]
    pairs = [(_row(each, its, sign), its) for each, its in zip(chosen, runs, strict=True)]
    pairs.sort(key=lambda pair: _place_of(pair[0], sign))
    (first, best_runs), *others = pairs
    rows = [first]
    for row, its in others:
        both = [
            (sign * own.values[0], sign * best.values[0])
            for own, best in zip(its, best_runs, strict=True)
            if own and best and own.state == best.state == TrialState.COMPLETE
        ]
        losses, best_losses = [own for own, _ in both], [best for _, best in both]
        is_worse = is_clearly_worse(losses, best_losses, len(chosen))
        rows.append(dataclasses.replace(row, clearly_worse=is_worse))
    return Confirmation(rows)


def _ended_runs(study: optuna.Study, chosen: Sequence[Finalist]) -> dict[str, FrozenTrial]:
    """The runs that have completed or failed by their own doing, by their names.

    If a file was edited between two runs, only those of its latest version count.
    """
    stored = finalists.latest_attempts(study.get_trials(deepcopy=False))
    attrs = internals.storage_of(study).get_study_system_attrs(internals.study_id(study))
    ended = {
        name: run
        for finalist in chosen
        for name in finalist.runs
        if (run := stored.get(name)) and run.state.is_finished() and not ends.teaches_nothing(run)
    }
    latest = dict[str, str]()
    for run in sorted(ended.values(), key=lambda run: run.datetime_start or 0):
        for code in versions.versions_of(run):
            latest |= versions.files_of(attrs, code)
    return {
        name: run
        for name, run in ended.items()
        if not versions.differing(attrs, versions.versions_of(run), latest)
    }


def _place_of(row: ConfirmedRow, sign: int) -> tuple[bool, bool, int, float]:
    return not row.is_feasible, not row.values, len(row.failures), ranking.loss_of(row.mean, sign)


def _row(finalist: Finalist, runs: Sequence[FrozenTrial | None], sign: int) -> ConfirmedRow:
    ended = [run for run in runs if run]
    complete = [run for run in ended if run.state == TrialState.COMPLETE]
    metrics: dict[str, list[float]] = {}
    for run in complete:
        for name, value in run.user_attrs.items():
            if isinstance(value, numbers.Real) and not isinstance(value, bool):
                metrics.setdefault(name, []).append(float(value))
    best_first = sorted(complete, key=lambda run: sign * run.values[0])
    return ConfirmedRow(
        **vars(Measurement.of([run.values[0] for run in complete])),
        number=finalist.number,
        params=finalist.params,
        search_value=finalist.value,
        is_baseline=finalist.is_baseline,
        is_feasible=finalist.is_feasible,
        metrics={name: Measurement.of(values) for name, values in metrics.items()},
        failures={run.number: _cause(run) for run in ended if run.state != TrialState.COMPLETE},
        missing=len(runs) - len(ended),
        checkpoint_dir=next(filter(None, map(trial_folders.recorded_folder, best_first)), None),
    )


def _cause(run: FrozenTrial) -> str:
    otherwise = "it was pruned" if run.state == TrialState.PRUNED else "no recorded cause"
    return ends.cause_of(run) or otherwise
