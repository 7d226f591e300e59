"""Sweep files, read as `optuna-mn run --config` reads them."""

import shlex
import textwrap
from pathlib import Path

from optuna.trial import FixedTrial

from optuna_mn._cli import run
from optuna_mn._cli.usage import Parser

HEAD = "program: train.py\nmetric: {name: loss}\n"
OPTIMIZERS = """
    optimizer: {values: [adam, sgd, rmsprop]}
    momentum: {values: [0.5, 0.9], when: {optimizer: [sgd, rmsprop]}}
    nesterov: {values: [true, false], when: {optimizer: sgd, momentum: 0.9}}
"""


def write_sweep(parameters, head=HEAD, folder=Path()):
    """With the default head, the first parameter is in line 4."""
    body = textwrap.indent(textwrap.dedent(parameters).strip(), "  ")
    (folder / "sweep.yaml").write_text(f"{head}parameters:\n{body}\n")
    (folder / "train.py").touch()


def checked(line="", config=("--config", "sweep.yaml")):
    """The options and the checked line, for `sweep.yaml` in the current folder."""
    parser = Parser(prog="optuna-mn")
    run.add_parser(parser.add_subparsers())
    options = parser.parse_args(["run", *config, *shlex.split(line)])
    return options, run.check(options)


def filled(line="", **params):
    return checked(line)[1].line.fill(FixedTrial(params), 7, 9, Path("/folder"))
