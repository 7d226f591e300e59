"""The mistakes in a line of ``optuna-mn run`` that can be found before anything is started."""

from __future__ import annotations

import argparse
import math
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from optuna_mn._cli.run.command_template import CommandTemplate
from optuna_mn._cli.run.distributions import Constant, Range
from optuna_mn._cli.run.placeholders import Filled, Template
from optuna_mn._cli.run.syntax import RESUMED
from optuna_mn._cli.usage import UsageError, warn
from optuna_mn._cluster.cluster import Cluster
from optuna_mn._cluster.command import Command, paths
from optuna_mn._cluster.command.arguments import to_argv
from optuna_mn._cluster.command.shared_files import shared_metric_file
from optuna_mn._cluster.command.workload import choose_reader, watch_for
from optuna_mn._cluster.driver.config import slots_for
from optuna_mn._cluster.driver.slots import shape
from optuna_mn._passwords import hide_secrets_in


def check_goals(options: argparse.Namespace) -> None:
    if not options.goals:
        advice = ""
        if "--minimize" in options.command or "--maximize" in options.command:
            advice = " Options go before the command."
        elif options.config:
            advice = f" Or give {options.config} a metric."
        elif options.command and options.command[0].endswith((".yaml", ".yml", ".json")):
            advice = " A sweep file is given with --config."
        raise UsageError(
            "Name the number to optimise as the program prints it, as in `--minimize val_loss` or "
            f"`--maximize accuracy`.{advice}"
        )
    if options.patterns and len(options.patterns) != len(options.goals):
        raise UsageError(
            f"There are {len(options.goals)} metric(s) and {len(options.patterns)} pattern(s). "
            "Give one --pattern for each metric, in the same order."
        )


def check_search(options: argparse.Namespace, line: CommandTemplate) -> None:
    template = line.template
    if not line.words:
        fix = f" Or name a program in {options.config}." * bool(options.config)
        raise UsageError(
            f"The command is missing. Put it after `--`, as in `optuna-mn run --help`.{fix}"
        )
    if options.config and not template.space.tuned:
        raise UsageError(
            f"There is no search space in {options.config}. Give a parameter values, or a range."
        )
    if not template.space:
        raise UsageError(
            f"There is no search space in `{shlex.join(hide_secrets_in(line.words))}`. Put a "
            "placeholder where a value is to be tuned, as in --lr '{lr~loguniform(1e-5,1e-1)}'."
        )
    for name, each in template.space.items():
        is_continuous = isinstance(each, Range) and "uniform" in each.kind and not each.step
        if options.sampler == "grid" and is_continuous:
            if declared := template.space.declared.get(name):
                raise UsageError(
                    f"{declared.place} is {each}, whose values a grid cannot list. Give it values "
                    "or the distribution q_uniform, or choose another method."
                )
            raise UsageError(
                f"--sampler grid cannot list the values of {name}, which is {each}. Write "
                f"{{{name}~choice(a,b,c)}}, or choose another sampler."
            )


def check_passing(template: Template, *, is_submitted: bool) -> None:
    """Under Weights & Biases, a program may fetch its parameters. Here it must be given them."""
    space = template.space
    switches = {parent for condition in space.conditions.values() for parent in condition}
    for name, declared in space.declared.items():
        if not template.passes(name):
            problem = (
                f"{declared.place} never reaches the program. Add ${{args}} to the file's command, "
                f"or add '${{args}}' or '{{{name}}}' to the line, with the quotes."
            )
            if not isinstance(space[name], Constant) and name not in switches:
                raise UsageError(f"{problem} Nothing is passed through wandb.config.")
            warn(problem)
    for name in template.variables:
        if name not in os.environ:
            problem = f"The command has ${{envvar:{name}}}, but that variable is not set."
            if not is_submitted:
                raise UsageError(f"{problem} Set it with `export {name}=...`.")
            warn(f"{problem} The jobs fail unless Slurm sets it.")


def check_sample(
    options: argparse.Namespace,
    line: CommandTemplate,
    sample: Filled,
    folder: Path,
    command: Command,
    cluster: Cluster,
    jobs: int | None,
) -> None:
    """Apply to a sample what each trial's command must pass.

    Each of `jobs` jobs is taken to run one trial on one host, and checks its own hosts later.
    """
    template, size = line.template, line.template.smallest_size
    cwd = os.path.abspath(sample.paths.get("cwd", os.curdir))
    if not template.varies("cwd"):
        paths.check_folder(cwd)
    _check_folder(options, line)
    _check_templates_are_filled(options.templates, sample.arguments, cwd, folder)
    counts = [size] * (jobs or 1)
    # A submitted line may be submitted again.
    slots = math.inf
    if jobs is None and (command.per_host or command.metric_file):
        found = slots_for(cluster, template.fixed_size or template.size)[0]
        counts, slots = list(found.gpus.values()), sum(found.slots.values())
    fewest = (shape(size, counts) or (1,))[0]
    # The slots that are left over on several hosts may make up one more trial.
    most = (shape(size, [count % size for count in counts]) or (1,))[0]
    choose_reader(command, range(fewest if command.per_host and jobs is None else size))
    try:
        to_argv(sample.arguments, cwd, most if command.per_host else None)
    except FileNotFoundError:
        if not {os.path.basename(each) for each in sample.arguments[:2]} & set(line.file_names):
            raise
    if file := sample.paths.get("metric_file"):
        paths.check_metric_file(watch_for(command, file, ()))
        if _is_one_file_for_all(line) and slots >= 2 * size and options.trials != 1:
            raise shared_metric_file(file)


def _is_one_file_for_all(line: CommandTemplate) -> bool:
    """Whether nothing that differs between trials is left in the path, once `..` is followed."""
    typed = {
        key: text.replace("{checkpoint_dir}", "/{checkpoint_dir}", text.startswith("{check"))
        for key, text in line.template.without_ranges().paths.items()
    }
    path = os.path.normpath(os.path.join(typed.get("cwd", ""), typed["metric_file"]))
    names = (*line.template.space.tuned, "trial", "checkpoint_dir", "seed")
    return not any(re.search(rf"\{{{re.escape(name)}[~:}}]", path) for name in names)


def _check_templates_are_filled(
    templates: Sequence[str], arguments: Sequence[str], cwd: str, folder: Path
) -> None:
    for template in templates:
        name, unfilled = os.path.basename(template), os.path.realpath(os.path.expanduser(template))
        filled = os.path.realpath(folder.expanduser() / name)
        for word in (part for each in arguments for part in (each, each.partition("=")[2])):
            meant = os.path.realpath(os.path.join(cwd, word))
            if meant != filled and (
                meant == unfilled or os.path.normpath(word) in (name, template)
            ):
                raise UsageError(
                    f"The command names {word}, so the program would not read the filled-in "
                    f"template. Write {shlex.quote('{checkpoint_dir}/' + name)} in its place, or "
                    f"write {name} and add --cwd '{{checkpoint_dir}}'."
                )


def _check_folder(options: argparse.Namespace, line: CommandTemplate) -> None:
    template = line.template
    if options.templates and not template.uses("checkpoint_dir", in_files=False):
        raise UsageError(
            "A template is written to each trial's {checkpoint_dir}, where the command does not "
            f"look. Pass it '{{checkpoint_dir}}/{line.file_names[0]}', or run it there with --cwd "
            "'{checkpoint_dir}'."
        )
    if not template.uses("checkpoint_dir") and (options.keep_checkpoints or template.uses(RESUMED)):
        need = (
            "--keep-checkpoints deletes" if options.keep_checkpoints else "{resumed(...)} looks in"
        )
        raise UsageError(
            f"{need} trials' folders, but the command is given none. Pass it one, as in --out "
            "'{checkpoint_dir}'."
        )
