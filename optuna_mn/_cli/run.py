"""``optuna-mn run``: a thin layer on `Cluster` and `Command`."""

from __future__ import annotations

import argparse
import shlex
import signal
import sys
import warnings
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import OptunaError
from optuna.trial import FixedTrial, FrozenTrial, TrialState

from optuna_mn._cli import purpose, run_options
from optuna_mn._cli.distributions import Range
from optuna_mn._cli.placeholders import RESUMED, Template
from optuna_mn._cli.usage import UsageError, users_input
from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.command import Command
from optuna_mn._cluster.command.arguments import to_argv
from optuna_mn._cluster.command.mistakes import CommandError
from optuna_mn._cluster.command.workload import choose_reader
from optuna_mn._cluster.driver.config import slots_for
from optuna_mn._log import quietly
from optuna_mn._passwords import scrub
from optuna_mn._search import placements
from optuna_mn._storage import urls
from optuna_mn._storage.retries import HISTORY_ATTR
from optuna_mn._study import MultiNodeStudy

EXAMPLE = """\
example: 50 trials of a script that works under torchrun and prints "val_loss=0.25"

  optuna-mn run --ranks-per-trial 4 --trials 50 --minimize val_loss --pruner median -- \\
      python train.py --lr '{lr~loguniform(1e-5,1e-1)}' --out '{checkpoint_dir}'
"""
_PLACEHOLDERS = """\
placeholders, anywhere inside an argument and in single quotes:
  {x~uniform(a,b)}  {x~loguniform(a,b)}  {x~int(a,b)}  {x~logint(a,b)}  {x~choice(a,b,c)}
  {x} for the same value again, {trial}, {ranks} and {checkpoint_dir}
"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="tune a training command, unmodified",
        usage="%(prog)s (--minimize | --maximize) NAME [options] -- PROGRAM [ARGUMENT ...]",
        description="Tune a training command, unmodified. Leave out torchrun, mpiexec or srun.",
        epilog=f"{_PLACEHOLDERS}\n{EXAMPLE}",
    )
    run_options.add_options(parser)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    # Nothing is started or written until the whole line has been checked.
    with users_input():
        words = options.command[options.command[:1] == ["--"] :]
        template = Template(words, options.ranks_per_trial)
        _check(options, words, template)
        for warning in template.warnings:
            print(f"optuna-mn: warning: {scrub(warning)}", file=sys.stderr)
        name = options.study_name or run_options.default_study_name(words)
        sampler = run_options.make_sampler(options.sampler, options.seed)
        with quietly():
            sample = optuna.create_study(sampler=optuna.samplers.RandomSampler(options.seed)).ask()
        folder = Path(options.checkpoint_dir, name, "trial-0")
        argv = to_argv(_fill(template, sample, 0, folder))
        command = Command(
            lambda trial: (
                template.fill(trial, lambda name: _built_in(name, trial, template)).arguments
            ),
            metric=options.patterns or [goal.metric for goal in options.goals],
            step=options.step,
            only=options.only,
            metric_rank=options.metric_rank,
            value=options.value,
        )
        choose_reader(command, range(template.smallest_size))
        cluster = Cluster(
            options.framework,
            ranks=options.ranks,
            hosts=options.hosts,
            backend=options.backend,
            launcher=options.launcher,
            launcher_args=options.launcher_args,
            log_dir=options.log_dir,
        )
        if options.dry_run:
            _print_plan(cluster, template, argv)
            return 0
        study = purpose.open_study(
            options.goals,
            template,
            sample,
            storage=options.storage,
            study_name=name,
            sampler=sampler,
            pruner=run_options.PRUNERS[options.pruner](),
            comm=cluster,
            ranks_per_trial=template.fixed_size or template.size,
            checkpoint_dir=options.checkpoint_dir if template.uses("checkpoint_dir") else None,
            keep_checkpoints=options.keep_checkpoints,
        )
    code = _search(study, command, options)
    has_result = _print_best(study, template, options)
    print(f"To see every trial: optuna-dashboard {_dashboard_url(options.storage)}")
    return code or int(not has_result and bool(study.get_trials(False, [TrialState.FAIL])))


def _check(options: argparse.Namespace, words: list[str], template: Template) -> None:
    if not words:
        raise UsageError("The command is missing. Put it after `--`, as in `optuna-mn run --help`.")
    if not options.goals:
        late = "--minimize" in words or "--maximize" in words
        raise UsageError(
            "Name the number to optimise as the program prints it, as in `--minimize val_loss` or "
            "`--maximize accuracy`." + " Options go before the command." * late
        )
    if options.patterns and len(options.patterns) != len(options.goals):
        raise UsageError(
            f"There are {len(options.goals)} metric(s) and {len(options.patterns)} pattern(s). "
            "Give one --pattern for each metric, in the same order."
        )
    if not template.space:
        raise UsageError(
            f"There is no search space in `{shlex.join(words)}`. Put a placeholder where a value "
            "is to be tuned, as in --lr '{lr~loguniform(1e-5,1e-1)}'."
        )
    if options.keep_checkpoints and not template.uses("checkpoint_dir"):
        raise UsageError(
            "--keep-checkpoints deletes trials' folders, but the command is given none. Pass it "
            "one, as in --out '{checkpoint_dir}'."
        )
    if len(options.goals) > 1 and options.pruner != "none":
        raise UsageError("Optuna cannot prune with several metrics. Leave --pruner out.")
    for name, each in template.space.items():
        if options.sampler == "grid" and isinstance(each, Range) and _is_continuous(each):
            raise UsageError(
                f"--sampler grid cannot list the values of {name}, which is {each}. Write "
                f"{{{name}~choice(a,b,c)}}, or choose another sampler."
            )


def _is_continuous(each: Range) -> bool:
    return "uniform" in each.kind and each.step is None


def _built_in(name: str, trial: Any, template: Template) -> object:
    if name == RESUMED:
        files = (path for path in trial.checkpoint_dir.rglob("*") if path.is_file())
        return HISTORY_ATTR in trial.system_attrs and any(files)
    if name == "checkpoint_dir":
        return trial.checkpoint_dir
    return trial.number if name == "trial" else template.size(trial)


def _fill(template: Template, trial: Any, number: int, folder: Path) -> list[str]:
    """The command of a trial that is not running."""
    values = {"trial": number, "ranks": template.size(trial), RESUMED: False}
    folder = folder.expanduser().absolute()
    return template.fill(trial, lambda name: values.get(name, folder)).arguments


def _print_plan(cluster: Cluster, template: Template, argv: list[str]) -> None:
    size = template.fixed_size
    slots = slots_for(cluster, size or template.size)[0].slots
    print(f"Slots: {', '.join(f'{count} on {host}' for host, count in slots.items())}")
    print(f"Each trial takes {size or 'its own number'} of them.")
    print("Search space:")
    for name, distribution in template.space.items():
        print(f"  {name} ~ {distribution}")
    print(f"A sample command:\n  {shlex.join(argv)}")


def _search(study: MultiNodeStudy, command: Command, options: argparse.Namespace) -> int:
    """Run the search, and return the exit code."""
    try:
        study.optimize(
            command,
            total_trials=options.trials,
            timeout=options.timeout,
            trial_timeout=options.trial_timeout,
            stall_timeout=options.stall_timeout,
            show_progress_bar=bool(options.trials or options.timeout),
        )
    except (KeyboardInterrupt, SystemExit) as stop:
        print("The search was stopped. Run the same line again to carry on.", file=sys.stderr)
        return 128 + (signal.SIGINT if isinstance(stop, KeyboardInterrupt) else signal.SIGTERM)
    except (CommandError, FileNotFoundError) as mistake:
        raise UsageError(str(mistake)) from None
    except (OptunaError, OSError, RuntimeError, ValueError) as error:
        print(f"optuna-mn: the search has stopped: {scrub(str(error))}", file=sys.stderr)
        return 1
    return 0


def _print_best(study: MultiNodeStudy, template: Template, options: argparse.Namespace) -> bool:
    """Return whether there was one."""
    trials = study.best_trials
    if not trials:
        print("No trial has completed.")
        return False
    is_single = len(options.goals) == 1
    for trial in [study.best_trial] if is_single else trials:
        pairs = zip(options.goals, trial.values, strict=True)
        values = ", ".join(f"{goal.metric}={value!r}" for goal, value in pairs)
        print(f"{'Best' if is_single else 'Pareto-optimal'} trial {trial.number}: {values}")
        print(f"  {shlex.join(_command_of(trial, study, template, options))}")
    size = template.fixed_size or placements.size_of(study.best_trial if is_single else trials[0])
    launcher = f"torchrun --standalone --nproc-per-node {size} --no-python"
    if options.framework == "mpi":
        launcher = f"{shlex.quote(options.launcher or 'mpiexec')} -n {size}"
    print(f"To start its ranks on one machine, put this before it: {launcher}")
    return True


def _command_of(
    trial: FrozenTrial, study: MultiNodeStudy, template: Template, options: argparse.Namespace
) -> list[str]:
    try:
        folder = study.checkpoint_dir_of(trial)
    except (ValueError, FileNotFoundError):
        # It had none, or that has been deleted since. The command then starts afresh.
        folder = Path(options.checkpoint_dir, f"rerun-of-trial-{trial.number}")
    with warnings.catch_warnings():
        # A range may have changed since the trial ran.
        warnings.simplefilter("ignore")
        return _fill(template, FixedTrial(trial.params), trial.number, folder)


def _dashboard_url(storage: str) -> str:
    return shlex.quote(scrub(urls.with_installed_driver(storage)))
