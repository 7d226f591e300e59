"""The CSV file, with a row for each trial."""

from __future__ import annotations

import csv
import io
import json
import re
from typing import Any

from optuna_mn._cli.export.attempts import MergedTrial
from optuna_mn._cli.export.results import Results
from optuna_mn._sampling.ranking import is_feasible
from optuna_mn._search.code import versions

_OUR_PREFIX = "optuna_mn:"
_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def as_csv(results: Results) -> str:
    """The user's names get the prefixes of Optuna's data frame, so no two columns have one name."""
    trials = [each.trial for each in results.trials]
    params = sorted({name for trial in trials for name in trial.params})
    attrs = sorted({key for trial in trials for key in trial.user_attrs})
    count = len(results.study.directions)
    values = [f"values_{name}" for name in results.metrics or range(count)]
    values = values if count > 1 else ["value"]
    header = [
        *("number", "state", *values),
        *["feasible"] * any(trial.constraints for trial in trials),
        *(f"params_{name}" for name in params),
        *(f"user_attrs_{key}" for key in attrs if not key.startswith(_OUR_PREFIX)),
        *("steps", "last_step", "ranks", "attempts", "slot_hours"),
        *["gpu_hours"] * (results.hours.unit == "GPU"),
        *("code_version", "failure"),
    ]
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(_cell, header))
    for each in results.trials:
        row = _row(each, values, results)
        writer.writerow([_cell(row[column]) if column in row else "" for column in header])
    return file.getvalue()


def _row(merged: MergedTrial, values: list[str], results: Results) -> dict[str, Any]:
    """What is not known is left out, since None may be a parameter's value."""
    trial, stretches = merged.trial, [stretch for _, stretch in merged.spans]
    row = {
        "number": trial.number,
        "state": merged.state,
        **dict(zip(values, trial.values or (), strict=False)),
        **{f"params_{name}": value for name, value in trial.params.items()},
        **{f"user_attrs_{key}": value for key, value in trial.user_attrs.items()},
        "steps": len(trial.intermediate_values),
        "attempts": merged.attempts,
        "code_version": " ".join(versions.versions_of(trial)),
        "failure": merged.failure or "",
    }
    if trial.constraints or merged.state == "complete":
        row["feasible"] = is_feasible(trial)
    if trial.intermediate_values:
        row["last_step"] = trial.last_step
    if stretches:
        row["ranks"] = len(stretches[-1].slots)
        row["slot_hours"] = sum(len(each.slots) * results.duration_of(each) for each in stretches)
        row["gpu_hours"] = sum(results.size_of(s) * results.duration_of(s) for s in stretches)
    return row


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return str(value)
    text = value.replace("\0", r"\x00")
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
