"""Placeholders in a command line, and the arguments that a program gets."""

import argparse
import random
import struct
import sys
from pathlib import Path

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from optuna_mn._cli.placeholders import Template
from optuna_mn._cluster.command import launchers
from optuna_mn._cluster.command.arguments import to_argv, to_text

BUILT_IN = {"trial": 7, "ranks": 2, "checkpoint_dir": Path("/a b/{trial}")}


def fill(*arguments, **params):
    return Template(arguments).fill(optuna.trial.FixedTrial(params), BUILT_IN.get)


@pytest.mark.parametrize(
    ("text", "distribution"),
    [
        ("{x~uniform(-1,.5)}", FloatDistribution(-1, 0.5)),
        ("{ x ~ loguniform( 1e-5, 1E-1 ) }", FloatDistribution(1e-5, 0.1, log=True)),
        ("{x~int(-2,+3)}", IntDistribution(-2, 3)),
        ("{x~logint(1,1e3)}", IntDistribution(1, 1000, log=True)),
        ("{x~choice(16, 1e-3)}", CategoricalDistribution([16, 0.001])),
        ("{x~choice(1,1.0)}", CategoricalDistribution(["1", "1.0"])),
        ("{x~choice(adam,nan,3)}", CategoricalDistribution(["adam", "nan", "3"])),
        ("{x~choice([1,2],(3,4),{a:1})}", CategoricalDistribution(["[1,2]", "(3,4)", "{a:1}"])),
        ("""{x~choice("a,b", ')}', "")}""", CategoricalDistribution(["a,b", ")}", ""])),
        ("{x~choice(it's,$(b c);d's)}", CategoricalDistribution(["it's", "$(b c);d's"])),
    ],
)
def test_distributions(text, distribution):
    trial = optuna.create_study().ask()

    Template([text]).fill(trial, BUILT_IN.get)

    assert trial.distributions == {"x": distribution}


def test_placeholders_stand_anywhere_and_may_be_used_before_they_are_defined():
    arguments = [
        "run-{trial}-{a.b}",
        "a.b={a.b~int(1,9)}x{ranks}",
        '{"n":{a.b}}',
        "{checkpoint_dir}",
    ]

    assert fill(*arguments, **{"a.b": 3}) == ["run-7-3", "a.b=3x2", '{"n":3}', "/a b/{trial}"]


def test_a_choice_reaches_the_program_as_typed():
    assert fill("{x~choice(1e-3,007)}", "{y~choice(1e-3,007)}", x=0.001, y=7) == ["1e-3", "007"]


@pytest.mark.parametrize(
    "text",
    ['{"a": {"b": 1}}', "${x}", "${hydra:runtime.cwd}", "{{x}}", "{}", "{0}", "{a,b}", "{epoch:}",
     "{epoch:02d}", "~key", "{~/a,~/b}", "a~b", "{a:1}"],
)  # fmt: skip
def test_other_braces_stay_as_typed(text):
    assert fill(text) == [text]


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("{x~uniform(0,1)", "does not end in"),
        ("{x~uniform(0,1}", "does not end in"),
        ("{x~uniform}", "malformed"),
        ("{x~}", "malformed"),
        ("{~uniform(0,1)}", "malformed"),
        ("{2x~uniform(0,1)}", "malformed"),
        ("{x:uniform(0,1)}", "malformed"),
        ("--x~uniform(0,1)", "malformed"),
        ("{x~normal(0,1)}", "no distribution named normal"),
        ("{x~uniform(0)}", "two finite numbers"),
        ("{x~uniform(0,1,2)}", "two finite numbers"),
        ("{x~uniform(0,inf)}", "two finite numbers"),
        ("{x~uniform(a,1)}", "two finite numbers"),
        ("{x~int(0.5,3)}", "whole numbers"),
        ("{x~uniform(2,1)}", "Write uniform(1,2)"),
        ("{x~loguniform(0,1)}", "0 has no logarithm"),
        ("{x~logint(0,8)}", "0 has no logarithm"),
        ("{x~choice()}", "a choice is missing"),
        ("{x~choice(a,a)}", "listed twice"),
        ("{lr~uniform(0,2)}", "already uniform(0, 1)"),
        ("{trial~int(0,1)}", "built in"),
        ("out/{Lr}", "nothing defines {Lr}. Use one of {lr}, {trial}"),
    ],
)
def test_a_mistake_is_refused_and_its_argument_quoted(argument, cause):
    with pytest.raises(ValueError) as raised:
        Template(["{lr~uniform(0,1)}", argument])

    assert f"'{argument}'" in str(raised.value)
    assert cause in str(raised.value)


def test_a_float_reaches_argparse_exact():
    rng = random.Random(0)
    parser = argparse.ArgumentParser()
    parser.add_argument("--x", type=float)
    floats = [struct.unpack("d", struct.pack("Q", rng.getrandbits(64)))[0] for _ in range(300)]
    floats = [x for x in floats if np.isfinite(x)] + [-1e-5, 0.1, np.float32(0.1), np.float64(-2.5)]

    assert [parser.parse_args(["--x", to_text(x)]).x for x in floats] == list(map(float, floats))


def test_numbers_and_paths_become_text():
    argv = to_argv([Path(sys.executable), 3, np.int64(4), True, None, "a b"])

    assert argv == [sys.executable, "3", "4", "True", "None", "a b"]


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ("python train.py", "must return a list"),
        ([], "must return a list"),
        (["echo", [1, 2]], "an argument of its own"),
        (["echo", "a\0b"], "null character"),
        (["echo", "a" * 200_000], "131071 bytes"),
        (["torchrun", "--nproc-per-node", 2, "train.py"], "--per-host"),
        (["python3", "-u", "-m", "torch.distributed.run", "train.py"], "--per-host"),
        (["accelerate", "launch", "train.py"], "--per-host"),
        (["deepspeed", "train.py"], "--per-host"),
        (["/opt/mpi/bin/mpiexec.hydra", "./solver"], "--framework mpi"),
        (["srun", "./solver"], "Leave out srun"),
        (["no-such-program"], "does not exist"),
        (["python train.py"], "each word as an argument"),
        (["A=1", "echo"], "`env A=1 ...`"),
        ([sys.executable, "trian.py"], "'trian.py' does not exist"),
        (["train.py"], "`python train.py`"),
        (["solver"], "`./solver`"),
        (["./data"], "`chmod +x ./data`"),
    ],
)
def test_a_command_that_cannot_start_is_refused_with_the_fix(arguments, fix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, mode in (("train.py", 0o644), ("solver", 0o755), ("data", 0o644)):
        Path(name).touch(mode)

    with pytest.raises((TypeError, ValueError, FileNotFoundError)) as raised:
        to_argv(arguments)

    assert fix in str(raised.value)


@pytest.mark.parametrize(
    "line", ["accelerate launch a.py", "deepspeed a.py", "torchrun --standalone a.py"]
)
def test_a_launcher_for_one_host_is_refused_on_several(line):
    launchers.check(line.split(), hosts=1)
    launchers.check(["torchrun", "a.py"], hosts=2)

    with pytest.raises(ValueError, match="a whole job on each of the trial's 2 hosts"):
        launchers.check(line.split(), hosts=2)
