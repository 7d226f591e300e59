"""The best trial's parameters, as a JSON or YAML file that a program can take as it is."""

from __future__ import annotations

import json
import re
from typing import Any

from optuna_mn._cli.export.redaction import HIDDEN
from optuna_mn._cli.export.results import Results
from optuna_mn._cli.nesting import nested
from optuna_mn._cli.usage import UsageError, warn

_OTHER_FILES = "A .csv or .html file shows the trials"


def as_json(results: Results) -> str:
    params = _best(results)
    try:
        return json.dumps(params, indent=2, allow_nan=False) + "\n"
    except ValueError:
        raise UsageError(
            "A parameter of the best trial is infinite or NaN, for which JSON has no number. "
            "Export a .yaml file."
        ) from None


def as_yaml(results: Results) -> str:
    import yaml

    class QuotingDumper(yaml.SafeDumper):
        """It quotes text such as ``1e-5`` too, which Hydra and YAML 1.2 take for a number."""

    QuotingDumper.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?\.?\d[\d_.eEo+-]*$"), list("-+.0123456789")
    )
    return yaml.dump(_best(results), Dumper=QuotingDumper, sort_keys=False, allow_unicode=True)


def _best(results: Results) -> dict[str, Any]:
    if (count := len(results.study.directions)) > 1:
        raise UsageError(
            f"This study has {count} objectives, so no one trial is the best, and there are no "
            f"parameters for a .json or .yaml file. {_OTHER_FILES}, to choose from."
        )
    if not results.facts["best"]:
        raise UsageError(
            "No trial is complete yet, so there are no best parameters for a .json or .yaml file. "
            f"{_OTHER_FILES} so far."
        )
    best = results.facts["best"][0]
    if not best["feasible"]:
        raise UsageError(
            "No complete trial meets its constraints, so there are no best parameters for a .json "
            f"or .yaml file. {_OTHER_FILES} so far."
        )
    params = dict(sorted(best["params"].items()))
    _check_names(params)
    if hidden := [name for name, value in params.items() if HIDDEN in str(value)]:
        warn(f"What looks like a secret is written as {HIDDEN}, in {', '.join(map(repr, hidden))}.")
    return nested({_path_of(name): value for name, value in params.items()})


def _path_of(name: str) -> tuple[str, ...]:
    """A name such as ``.5`` or ``a..b`` names no group."""
    parts = tuple(name.split("."))
    return parts if all(parts) else (name,)


def _check_names(params: dict[str, Any]) -> None:
    for name in params:
        path = _path_of(name)
        for group in (".".join(path[:depth]) for depth in range(1, len(path))):
            if group in params:
                raise UsageError(
                    f"The parameters {group!r} and {name!r} cannot be nested, since {group!r} "
                    "would be both a value and a group. Export a .csv file, which has a column "
                    "for each."
                )
