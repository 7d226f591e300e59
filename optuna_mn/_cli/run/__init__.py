"""``optuna-mn run``: a thin layer on `Cluster` and `Command`."""

from __future__ import annotations

import argparse
import dataclasses
import signal
import sys
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import OptunaError
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.trial import BaseTrial, TrialState

from optuna_mn._cli import default_storage
from optuna_mn._cli.run import (
    baseline,
    check_log,
    checks,
    confirming,
    pruning,
    run_options,
    sampling,
    study_identity,
    summary,
)
from optuna_mn._cli.run.command_template import CommandTemplate
from optuna_mn._cli.run.placeholders import Filled
from optuna_mn._cli.run.target import Target
from optuna_mn._cli.usage import UsageError, users_input, warn, with_options
from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.command import Command
from optuna_mn._cluster.command.mistakes import CommandError, UnsureResultError
from optuna_mn._cluster.driver import submitted
from optuna_mn._jobs import notes
from optuna_mn._log import quietly
from optuna_mn._passwords import scrub
from optuna_mn._search.confirm.result import Confirmation
from optuna_mn._search.trials.first_trials import FirstTrials
from optuna_mn._search.trials.seeds import seed_of
from optuna_mn._storage import opening
from optuna_mn._study import MultiNodeStudy

EXAMPLE = """\
example: 50 trials of a script that works under torchrun and prints "val_loss=0.25"

  optuna-mn run --ranks-per-trial 4 --trials 50 --minimize val_loss --pruner auto -- \\
      python train.py --lr '{lr~loguniform(1e-5,1e-1)}' --out '{checkpoint_dir}'
"""
_PLACEHOLDERS = """\
placeholders, anywhere inside an argument and in single quotes:
  {x~uniform(a,b)}  {x~loguniform(a,b)}  {x~int(a,b)}  {x~logint(a,b)}  {x~choice(a,b,c)}
  {x~uniform(a,b,step)}  {x~int(a,b,step)}  {x~flag(--option)}  {x~args(64 64,32)}
  {x} for the same value again, {trial}, {trial:03d}, {seed}, {ranks}, {checkpoint_dir}
  and {resumed(--option)}
"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="tune a training command, unmodified",
        usage="%(prog)s (--minimize | --maximize) NAME [options] -- PROGRAM [ARGUMENT ...]\n"
        "       %(prog)s --config FILE [options] [-- PROGRAM [ARGUMENT ...]]",
        description="Tune a training command, unmodified. Leave out mpiexec or srun.",
        epilog=f"{_PLACEHOLDERS}\n{EXAMPLE}",
    )
    run_options.add_options(parser)
    # Only a sweep file sets the last two.
    parser.set_defaults(execute=execute, brackets=None, target=None)


@dataclasses.dataclass(frozen=True)
class Checked:
    """A line that has passed every check which needs no storage."""

    line: CommandTemplate
    command: Command
    cluster: Cluster
    study_name: str
    sampler: BaseSampler
    pruner: BasePruner
    first_params: dict[str, Any]
    sample: BaseTrial
    """It has asked for every parameter, also for those that are inactive in it."""
    filled: Filled
    """The line for `sample`."""


def execute(options: argparse.Namespace) -> int:
    # Nothing is started or written until the whole line has been checked.
    with users_input():
        if options.check_log is not None:
            check_log.execute(options, _read_line(options)[1])
            return 0
        checked = check(options)
        line, template = checked.line, checked.line.template
        if options.dry_run:
            summary.print_plan(checked.cluster, template, checked.filled)
            return 0
        submitted.check_journal_is_there(options.storage)
        first_trials = _first_trials(options, checked)
        study = study_identity.open_study(
            options.goals,
            study_identity.StudyIdentity.of(options, template),
            checked.sample,
            storage=options.storage,
            study_name=checked.study_name,
            sampler=checked.sampler,
            pruner=checked.pruner,
            comm=checked.cluster,
            ranks_per_trial=template.fixed_size or template.size,
            checkpoint_dir=options.checkpoint_dir if template.needs_a_folder else None,
            keep_checkpoints=options.keep_checkpoints,
        )
        # They are added only now, since the study may have been made for another line.
        assert study.delegate is not None
        first_trials.add_to(study.delegate)
    code, confirmation = _run(study, checked.command, options)
    has_result = summary.print_best(study, line, options)
    if confirmation:
        print(f"\n{confirmation}\n")
    summary.print_where_to_look(options.storage)
    return code or int(not has_result and bool(study.get_trials(False, [TrialState.FAIL])))


def check(options: argparse.Namespace, jobs: int | None = None) -> Checked:
    """With `jobs`, the line is for that many jobs, whose hosts are not known yet."""
    options.storage = default_storage.resolved(options.storage)
    line, command = _read_line(options)
    checks.check_search(options, line)
    confirming.check(options, line.template)
    checks.check_passing(line.template, is_submitted=jobs is not None)
    space = line.template.space
    pruner = pruning.make_pruner(options)
    first_params = baseline.parse(options.first, space)
    name = options.study_name or run_options.default_study_name(line.words)
    with quietly():
        sample = optuna.create_study(sampler=optuna.samplers.RandomSampler(options.seed)).ask()
    for key, distribution in space.items():
        distribution.suggest(sample, key)
    folder = Path(options.checkpoint_dir, name, "trial-0")
    filled = line.fill(sample, 0, seed_of(0, {}), folder)
    sampler = sampling.make_sampler(
        options.sampler or "auto", options.seed, sample.distributions, space.conditions
    )
    cluster = Cluster(
        options.framework,
        ranks=options.ranks,
        hosts=options.hosts,
        backend=options.backend,
        launcher=options.launcher,
        launcher_args=options.launcher_args,
        log_dir=options.log_dir,
        trials_per_gpu=options.trials_per_gpu,
    )
    checks.check_sample(options, line, filled, folder, command, cluster, jobs)
    for warning in line.template.warnings:
        warn(warning)
    return Checked(line, command, cluster, name, sampler, pruner, first_params, sample, filled)


def _first_trials(options: argparse.Namespace, checked: Checked) -> FirstTrials:
    storage = None
    if options.learn_from is not None:
        storage = opening.open_storage(options.storage, None, 0, must_exist=False)
    name = checked.study_name
    return FirstTrials.checked(checked.first_params, options.learn_from, storage, name)


def _read_line(options: argparse.Namespace) -> tuple[CommandTemplate, Command]:
    options.command, swept = options.command[options.command[:1] == ["--"] :], None
    if options.config is not None:
        # Every subcommand would otherwise import the YAML library.
        from optuna_mn._cli.run import sweep

        swept = sweep.apply(options)
    line = CommandTemplate(options, swept)
    checks.check_goals(options)
    return line, line.to_command()


def _search(study: MultiNodeStudy, command: Command, options: argparse.Namespace) -> bool:
    """Run the search, and return whether its confirmation is due."""
    stored, target = study.delegate, Target(options.target)
    assert stored is not None
    # Submitted jobs share only their first search. If this one is over, that is the confirmation.
    is_over = options.confirm and confirming.has_reached_total(stored, options)
    if target.is_reached(stored) or is_over:
        if job := notes.this_job():
            job.write("searched")
        return bool(options.confirm)
    stops = confirming.count_stops(stored) if options.confirm else 0
    study.optimize(
        command,
        total_trials=options.trials,
        timeout=options.timeout,
        trial_timeout=options.trial_timeout,
        stall_timeout=options.stall_timeout,
        callbacks=[pruning.FirstReportWarning(options), target],
        show_progress_bar=bool(options.trials or options.timeout) and sys.stderr.isatty(),
    )
    return bool(options.confirm) and confirming.is_due(stored, options, target, stops)


def _run(
    study: MultiNodeStudy, command: Command, options: argparse.Namespace
) -> tuple[int, Confirmation | None]:
    """Search, and confirm if that is due. The first of the two is the exit code."""
    try:
        if not (_search(study, command, options) and study.best_trials):
            return 0, None
        timeouts = {"trial_timeout": options.trial_timeout, "stall_timeout": options.stall_timeout}
        table = study.confirm(command, options.finalists or 1, seeds=options.confirm, **timeouts)
        return int(not any(row.values or row.missing for row in table.rows)), table
    except (KeyboardInterrupt, SystemExit) as stop:
        if notes.this_job():
            # The search is not over. Its last job prints the result.
            raise
        print("The search was stopped. Run the same line again to carry on.", file=sys.stderr)
        signum = signal.SIGINT if isinstance(stop, KeyboardInterrupt) else signal.SIGTERM
        return 128 + signum, None
    except UnsureResultError as doubt:
        raise UsageError(study_identity.with_next_study(str(doubt), study)) from None
    except (CommandError, FileNotFoundError) as mistake:
        raise UsageError(with_options(str(mistake))) from None
    except (OptunaError, OSError, RuntimeError, ValueError) as error:
        print(f"optuna-mn: the search has stopped: {scrub(str(error))}", file=sys.stderr)
        return 1, None
