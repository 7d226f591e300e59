"""``optuna-mn submit``: one search in several Slurm jobs."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from optuna_mn._cli import run
from optuna_mn._cli.run import run_options
from optuna_mn._cli.run.syntax import RESUMED
from optuna_mn._cli.usage import Parser, UsageError, attach_values, users_input, warn
from optuna_mn._cluster.command.launchers import python_module
from optuna_mn._cluster.sites import environment
from optuna_mn._jobs import last_study, slurm
from optuna_mn._passwords import hide_secrets_in, remember_secrets_in, scrub
from optuna_mn._storage import opening
from optuna_mn._storage.journal import file as journal
from optuna_mn._submit.batch import Batch, value_of

_EPILOG = """\
Every other option goes to sbatch as typed, except --array, --wrap and --signal. The line is a
script with a Cluster, or `optuna-mn run`. Submit it again to add jobs to the same search.

example:

  optuna-mn submit --jobs 8 --nodes 1 --gpus-per-node 4 --time 4:00:00 -- python tune.py
"""
_REFUSED = {
    "--array": "The jobs are one array already. Give their number with --jobs.",
    "--wrap": "Put the line after `--`.",
    "--signal": "Each job stops its trials before its time limit, and is queued again, by itself.",
}
# sbatch takes any beginning of an option that fits no other.
_SHORTEST = len("--ar")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "submit",
        help="run one search in several Slurm jobs",
        usage="%(prog)s [--jobs N] [--dry-run] [sbatch's options] -- PROGRAM [ARGUMENT ...]",
        description="Run one search in several Slurm jobs, which outlast their time limits.",
        epilog=_EPILOG,
        passes_on=True,
    )
    add = parser.add_argument
    add("--jobs", type=run_options.count, default=1, metavar="N", help="(default: 1)")
    add("--dry-run", action="store_true", help="check the line, and show what would be submitted")
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    if not options.line:
        raise UsageError("The line is missing. Put it after `--`, as in `optuna-mn submit --help`.")
    remember_secrets_in(options.line)
    _check_options(options.passed_on)
    with users_input():
        batch = Batch.of(options.jobs, options.passed_on, options.line)
        with _working_in(batch.directory):
            journals = _existing_journals(_check_line(options.line, options.jobs))
            swept = _sweep_file_of(options.line)
        if options.dry_run:
            shown = dataclasses.replace(batch, line=hide_secrets_in(batch.line))
            print(scrub(f"{shlex.join(batch.command)}\n\n{shown.script}"), end="")
            return 0
        try:
            answer = batch.send(environment.for_a_new_job(), journals, swept)
        except slurm.SlurmError as refusal:
            raise UsageError(str(refusal)) from None
    if answer.remarks:
        print(answer.remarks, file=sys.stderr)
    if array := answer.array:
        where = f" on {answer.cluster}" if answer.cluster else ""
        print(f"Submitted job {array}{where}, an array of {options.jobs}.")
        print(f"Its output goes to {batch.output_of(array).replace('%a', '*')}")
        with contextlib.suppress(slurm.SlurmError):
            if not slurm.may_be_requeued(array, answer.cluster):
                warn(
                    "Slurm will not queue these jobs again (Requeue=0), so each ends at its time "
                    "limit. Leave --no-requeue out, or submit the line again to carry on."
                )
    return 0


def _check_options(options: Sequence[str]) -> None:
    for before, word in zip(["=", *options], options, strict=False):
        name = "--array" if word.startswith("-a") else word.partition("=")[0]
        for refused, fix in _REFUSED.items():
            if len(name) >= _SHORTEST and refused.startswith(name):
                raise UsageError(f"submit takes no {refused}. {fix}")
        # sbatch would take such a word for the script.
        if not word.startswith("-") and ("=" in before or not before.startswith("-")):
            raise UsageError(f"{word!r} is no option of sbatch's. Put the line after `--`.")


def _check_line(line: Sequence[str], jobs: int) -> str | None:
    """Return the line's storage, if that shows."""
    if not shutil.which(line[0]):
        raise UsageError(
            f"There is no program {line[0]!r} to run. Start the line with one, as in "
            "`-- python tune.py`, and do not put the whole line in quotes."
        )
    if os.path.basename(line[0]) == "optuna-mn":
        return _check_run(line[1:], jobs)
    if python_module(line) == "optuna_mn" and "optuna_mn" in line:
        return _check_run(line[line.index("optuna_mn") + 1 :], jobs)
    if os.path.basename(line[0]).startswith("python") and line[1:2] and line[1].endswith(".py"):
        open(line[1], "rb").close()
    return None


def _check_run(arguments: Sequence[str], jobs: int) -> str:
    parser = Parser(prog="optuna-mn")
    run.add_parser(parser.add_subparsers(required=True, dest="subcommand"))
    options = parser.parse_args(attach_values(arguments, "--launcher-arg"))
    if options.dry_run or options.check_log is not None:
        raise UsageError(
            "This line runs no search. To try it out, give --dry-run to submit itself."
        )
    checked = run.check(options, jobs)
    if options.trials is None:
        raise UsageError(
            "Jobs that share a search need its total. Add --trials to the line"
            + ", or run_cap to the file" * bool(options.config)
            + "."
        )
    if path := journal.path_in(options.storage):
        journal.check(path, must_exist=False)
    elif (kind := opening.kind_of_url(options.storage)) in opening.IN_MEMORY or (
        kind == "sqlite" and jobs > 1
    ):
        raise UsageError(
            f"Jobs cannot share {options.storage}. Add `--storage study.journal` to the line, or "
            "the URL of a database server."
        )
    _check_steps(options, checked)
    return str(options.storage)


def _check_steps(options: argparse.Namespace, checked: run.Checked) -> None:
    """A retry that has resumed cannot count its reports, and so never shows any progress."""
    template, file = checked.line.template, checked.filled.paths.get("metric_file")
    ending = os.path.splitext(file or "")[1].lower()
    # Only TensorBoard's events bring their own steps.
    may_be_events = file is not None and (not ending or "tfevents" in file)
    if options.step or may_be_events or not template.uses("checkpoint_dir"):
        return
    effect = (
        "Without --step, a trial that resumes after a time limit makes no reports. It is not "
        "pruned, and is soon given up for lack of progress."
    )
    if ending in (".csv", ".tsv") or template.uses(RESUMED):
        raise UsageError(
            f"{effect} Name the {'column' if file else 'number'} that counts the steps, as in "
            "`--step epoch`. A program that never resumes can write to a folder with {trial} in "
            "its name, and needs no {checkpoint_dir}."
        )
    warn(effect)


def _sweep_file_of(line: Sequence[str]) -> bytes | None:
    """Also where `optuna-mn run` follows another program, such as env or a container's."""
    for index, (program, subcommand) in enumerate(itertools.pairwise(line)):
        if os.path.basename(program) in ("optuna-mn", "optuna_mn") and subcommand == "run":
            options = list(itertools.takewhile("--".__ne__, line[index:]))
            if (path := value_of(options, "--config")) and os.path.isfile(os.path.expanduser(path)):
                from optuna_mn._cli.run import sweep

                return sweep.contents_of(path)
    return None


def _existing_journals(storage: str | None) -> list[str]:
    """The line's own, and the one that was last run here, which a script may open again."""
    last = last_study.recall()
    storages = filter(None, (storage, last and last.storage))
    paths = (os.path.realpath(os.path.expanduser(each)) for each in storages)
    return sorted(set(filter(os.path.isfile, paths)))


@contextlib.contextmanager
def _working_in(directory: str) -> Iterator[None]:
    before = os.getcwd()
    os.chdir(directory)
    try:
        yield
    finally:
        os.chdir(before)
