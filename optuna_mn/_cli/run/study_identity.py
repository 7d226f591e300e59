"""Keeping a study to the command and the metrics that it was made for."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import difflib
import hashlib
import itertools
import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import check_distribution_compatibility
from optuna.trial import BaseTrial, TrialState
from rich.cells import cell_len

from optuna_mn._attributes import COMMAND_ATTR, HASH_ATTR, HISTORY_ATTR, READING_ATTR
from optuna_mn._cli.run.placeholders import Template
from optuna_mn._cli.run.run_options import Goal
from optuna_mn._cli.usage import UsageError
from optuna_mn._compat import optuna as internals
from optuna_mn._creation import create_study, load_study
from optuna_mn._passwords import hide_secrets_in, scrub
from optuna_mn._sampling.points import Distributions
from optuna_mn._study import MultiNodeStudy

_PARTS = {
    "goals": "metric",
    "command": "command",
    "parameters": "set of parameters",
    "step": "step",
    "options": "option or template",
    "hash": "command, in a part that is hidden like a password",
}
_INDENT = " " * len("  made for:  ")
_FIX = "Choose another name with --study-name"


@dataclasses.dataclass(frozen=True)
class StudyIdentity:
    """What trials must have in common to share a study, as the user would type it."""

    goals: str
    command: str
    parameters: str
    """Those of a sweep file."""
    step: str
    options: str
    hash: str
    """Of the command and the options. Their text hides more than secrets, when in doubt."""

    @classmethod
    def of(cls, options: argparse.Namespace, template: Template) -> StudyIdentity:
        fixed = template.without_ranges()
        pairs = [
            ("--only", options.only),
            *(("--pattern", each.pattern) for each in options.patterns or ()),
            ("--metric-file", fixed.paths.get("metric_file")),
            ("--metric-rank", options.metric_rank),
            ("--value", options.value != "last" and options.value),
            ("--cwd", fixed.paths.get("cwd")),
            *sorted(("--template", _name_and_hash(*each)) for each in fixed.files.items()),
        ]
        words = [word for option, value in pairs if value for word in (option, str(value))]
        command, words = hide_secrets_in(fixed.arguments), words + ["--per-host"] * options.per_host
        space = template.space
        swept = hide_secrets_in(
            [space.describe(n, with_bounds=False) for n in sorted(space.declared)]
        )
        return cls(
            " ".join(f"--{goal.direction} {shlex.quote(goal.metric)}" for goal in options.goals),
            scrub(shlex.join(command)),
            scrub(", ".join(swept)),
            shlex.join(["--step", options.step]) if options.step else "",
            scrub(shlex.join(words)),
            _hash_of(repr([command, words, *swept])),
        )


def _name_and_hash(path: str, text: str) -> str:
    return f"{os.path.basename(path)}#{_hash_of(text)}"


def _hash_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]


def open_study(
    goals: Sequence[Goal], asked: StudyIdentity, sample: BaseTrial, **arguments: Any
) -> MultiNodeStudy:
    """Create or load a study, and refuse one whose trials were run for something else.

    `sample` is a trial that has asked for every parameter.
    """
    directions = [goal.direction for goal in goals]
    try:
        study = create_study(directions=directions, load_if_exists=True, **arguments)
    except ValueError:
        # If the directions differ, `_claim` says so in the line's terms. Other errors come again.
        study = load_study(**arguments)
    assert study.delegate is not None
    _claim(study.delegate, goals, asked, sample)
    return study


def _claim(
    study: optuna.Study, goals: Sequence[Goal], asked: StudyIdentity, sample: BaseTrial
) -> None:
    storage, study_id = internals.storage_of(study), internals.study_id(study)
    # This is read first, since another job that is just starting stores its identity first.
    is_in_use = _is_in_use(study, sample.distributions)
    attrs, wanted = storage.get_study_system_attrs(study_id), dataclasses.asdict(asked)
    # Release 0.2.0 had none of the other options, and did not note its step.
    reading = attrs.get(READING_ATTR, {"step": asked.step, "options": ""})
    stored = {"parameters": ""} | attrs[COMMAND_ATTR] | reading if COMMAND_ATTR in attrs else None
    if stored:
        # Releases up to 0.3.0 kept no hash, and did not hide tokens.
        stored["hash"] = attrs.get(HASH_ATTR, asked.hash)
        if stored["command"] != asked.command:
            stored["command"] = _without_secrets(stored["command"])
    directions = [direction.name.lower() for direction in study.directions]
    if directions != [goal.direction for goal in goals]:
        made_for = stored["goals"] if stored else " ".join(f"--{each}" for each in directions)
        raise _differs(study, "direction or number of metrics", made_for, asked.goals)
    if stored != wanted and is_in_use:
        if stored is None:
            raise UsageError(
                f"The study {study.study_name!r} has trials that `optuna-mn run` did not make. "
                f"{_FIX}."
            )
        part = next(part for part in wanted if stored[part] != wanted[part])
        shown = "command" if part == "hash" else part
        raise _differs(study, _PARTS[part], stored[shown], wanted[shown])
    of_command = ["goals", "command"] + ["parameters"] * bool(asked.parameters)
    for attr, parts in ((COMMAND_ATTR, of_command), (READING_ATTR, ["step", "options"])):
        if attrs.get(attr) != (value := {part: wanted[part] for part in parts}):
            storage.set_study_system_attr(study_id, attr, value)
    if attrs.get(HASH_ATTR) != asked.hash:
        storage.set_study_system_attr(study_id, HASH_ATTR, asked.hash)


def _without_secrets(command: str) -> str:
    with contextlib.suppress(ValueError):
        return scrub(shlex.join(hide_secrets_in(shlex.split(command))))
    return command


def with_next_study(message: str, study: MultiNodeStudy) -> str:
    """Add a new study's name to each offer of options, if a corrected line cannot go on here."""
    assert study.delegate is not None
    if not _is_in_use(study.delegate, {}):
        return message
    taken = optuna.get_all_study_names(internals.storage_of(study.delegate))
    stem = re.sub(r"-\d+$", "", study.study_name)
    name = next(name for n in itertools.count(2) if (name := f"{stem}-{n}") not in taken)
    option = shlex.join(["--study-name", name])
    message = re.sub(r"(?m)^\S.*\w  --.*$", lambda offer: f"{offer[0]} {option}", message)
    return f"{message}\nThis study has finished trials, so the corrected line needs {option}"


def _is_in_use(study: optuna.Study, space: Distributions) -> bool:
    """Trials that only failed do not count, so that a corrected line can keep its study's name."""
    for trial in study.get_trials(deepcopy=False):
        if trial.state != TrialState.FAIL:
            is_enqueued = (
                trial.state == TrialState.WAITING and HISTORY_ATTR not in trial.system_attrs
            )
            if not is_enqueued:
                return True
        for name in space.keys() & trial.distributions.keys():
            try:
                check_distribution_compatibility(trial.distributions[name], space[name])
            except ValueError:
                return True
    return False


def _differs(study: optuna.Study, what: str, stored: str, asked: str) -> UsageError:
    stored, asked = stored or "(none)", asked or "(none)"
    stored_marks, asked_marks = _marks(stored, asked)
    lines = [f"  made for:  {stored}", stored_marks, f"  now:       {asked}", asked_marks]
    fix = f"{_FIX}."
    if study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
        option = shlex.join(["--learn-from", study.study_name])
        fix = f"{_FIX}, and add {option} to start with this study's best trials."
    heading = f"The study {study.study_name!r} was made for another {what}."
    rule = "Only the bounds of a range may change within a study."
    return UsageError("\n".join([heading, *filter(None, lines), f"{fix} {rule}"]))


def _marks(stored: str, asked: str) -> list[str]:
    """For each text, a line with ``^`` under the words that the other lacks. It may be empty."""
    texts = [re.findall(r"[\w.]+|.", text, re.DOTALL) for text in (stored, asked)]
    marks = [_INDENT, _INDENT]
    matcher = difflib.SequenceMatcher(None, texts[0], texts[1], autojunk=False)
    for tag, *ends in matcher.get_opcodes():
        for side, words in enumerate(texts):
            start, end = ends[2 * side : 2 * side + 2]
            marks[side] += (" " if tag == "equal" else "^") * cell_len("".join(words[start:end]))
    return [line.rstrip() for line in marks]
