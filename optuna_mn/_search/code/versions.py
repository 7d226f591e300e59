"""Recording each trial's code, and telling versions apart.

The format is in ``docs/reference/stored-format.md``.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from optuna_mn._attributes import CODE_ATTR
from optuna_mn._compat import optuna as internals
from optuna_mn._log import logger
from optuna_mn._options import Limits
from optuna_mn._search.code.files import Modules, Parts, checksum
from optuna_mn._search.code.objective import IN_SCRIPT, parts_of
from optuna_mn._storage import retries

_MOST_NAMED = 8


def versions_of(trial: FrozenTrial) -> list[str]:
    """Its latest comes last. It has several if it has resumed under other code."""
    return list(trial.system_attrs.get(CODE_ATTR, ()))


def stored_parts(study_attrs: Mapping[str, Any], version: str) -> Parts:
    return dict(study_attrs.get(f"{CODE_ATTR}:{version}", {}))


def files_of(study_attrs: Mapping[str, Any], version: str) -> Parts:
    """The version's parts, without what the objective uses from the script."""
    parts = stored_parts(study_attrs, version).items()
    return {name: value for name, value in parts if not name.startswith(IN_SCRIPT)}


def differing(study_attrs: Mapping[str, Any], versions: Iterable[str], parts: Parts) -> set[str]:
    """A part that only one side has does not count, since imports may depend on the parameters."""
    return {
        name
        for version in versions
        for name, other in stored_parts(study_attrs, version).items()
        if parts.get(name, other) != other
    }


def in_words(names: Collection[str], script: str = "the script") -> list[str]:
    """The files of these parts. The script's comes with what differs in it."""
    of_script = sorted(name.removeprefix(IN_SCRIPT) for name in names if name.startswith(IN_SCRIPT))
    shown = _some([name or "the objective" for name in of_script])
    files = sorted(name for name in names if not name.startswith(IN_SCRIPT))
    return [f"{script} ({shown})"] * bool(of_script) + files


class CodeVersions:
    """One thread uses it, for all of a study's calls of ``optimize`` in this process.

    The study of ``confirm``'s runs shares what is known to the one of its `search`. It warns of no
    other code, since it never compares such runs.
    """

    def __init__(self, study: optuna.Study, search: CodeVersions | None = None) -> None:
        self.modules: Modules = search.modules if search else Modules()
        """In a launched job, those of the first rank. An edit does not reach one that is loaded."""
        self._study = study
        self._compared: set[str] = set()
        self._warned_of: set[str] = set()
        self._warns = search is None
        self._changes: dict[str, tuple[str, str]] = search._changes if search else {}
        """For each part, its checksums before the searches and as the last one has left it."""

    def parts_now(self, objective: object, budget: Collection[float] = ()) -> Parts:
        """What a search itself does to a variable, such as a list of its results, is no edit."""
        parts = parts_of(objective, budget)
        for name, (before, after) in self._changes.items():
            if parts.get(name) == after:
                parts[name] = before
        return parts

    @contextlib.contextmanager
    def of_objective(self, objective: object, limits: Limits) -> Iterator[Parts]:
        """The objective's parts, for the time of a search."""
        given = (limits.n_trials, limits.total_trials, limits.timeout)
        budget = [limit for limit in given if limit is not None]
        parts = self.parts_now(objective, budget)
        try:
            yield parts
        finally:
            after = parts_of(objective, budget)
            self._changes |= {name: (parts[name], after[name]) for name in after.keys() & parts}

    def record(self, trial_id: int, parts: Parts) -> bool:
        """Call it as the trial starts, and whenever more of its parts are known.

        Return whether the version is new to the study.
        """
        storage, study_id = internals.storage_of(self._study), internals.study_id(self._study)
        version = checksum(json.dumps(parts, sort_keys=True).encode())
        trial, attrs = storage.get_trial(trial_id), storage.get_study_system_attrs(study_id)
        if is_new := f"{CODE_ATTR}:{version}" not in attrs:
            storage.set_study_system_attr(study_id, f"{CODE_ATTR}:{version}", parts)
        if self._warns and version not in self._compared:
            self._compared.add(version)
            self._compare(trial.number, parts, attrs)
        earlier = versions_of(trial) if trial.intermediate_values else []
        others = [each for each in earlier if stored_parts(attrs, each).items() - parts.items()]
        versions = [*others, version]
        if versions != versions_of(trial):
            storage.set_trial_system_attr(trial_id, CODE_ATTR, versions)
        return is_new

    def _compare(self, number: int, parts: Parts, attrs: Mapping[str, Any]) -> None:
        """Code under which every trial has failed has been mended, which needs no warning."""
        first_users: dict[str, int] = {}
        for trial in self._study.get_trials(deepcopy=False):
            if _counts(trial) and (trial.number != number or trial.intermediate_values):
                for version in versions_of(trial):
                    first_users.setdefault(version, trial.number)
        for version, other in first_users.items():
            if names := differing(attrs, [version], parts) - self._warned_of:
                self._warned_of |= names
                script = os.path.basename(getattr(sys.modules["__main__"], "__file__", ""))
                logger.warning(
                    f"Trial {number} runs other code than trial {other} did, so their results may "
                    f"not compare. It differs in {_some(in_words(names, script or 'the script'))}. "
                    "If that matters, go on in a new study, with `learn_from`. To edit freely "
                    "during a search, run it from a copy of the project."
                )


def _counts(trial: FrozenTrial) -> bool:
    if trial.state == TrialState.FAIL:
        return retries.was_lost(trial) and bool(trial.intermediate_values)
    return trial.state != TrialState.WAITING


def _some(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + rest
