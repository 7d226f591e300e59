"""Placeholders in a command line, and the arguments that a program gets."""

import argparse
import json
import random
import struct
import sys
import types
from pathlib import Path

import numpy as np
import optuna
import pytest
import tomllib
import yaml
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from optuna_mn._cli.run.placeholders import Template
from optuna_mn._cli.run.syntax import RESUMED
from optuna_mn._cluster.command import launchers, paths
from optuna_mn._cluster.command.arguments import to_argv, to_text

BUILT_IN = {"trial": 7, "seed": 9, "ranks": 2, "checkpoint_dir": Path("/a b/{trial}")}


def fill(*arguments, **params):
    return Template(arguments).fill(optuna.trial.FixedTrial(params), BUILT_IN.get).arguments


@pytest.mark.parametrize(
    ("text", "distribution"),
    [
        ("{x~uniform(-1,.5)}", FloatDistribution(-1, 0.5)),
        ("{ x ~ loguniform( 1e-5, 1E-1 ) }", FloatDistribution(1e-5, 0.1, log=True)),
        ("{x~int(-2,+3)}", IntDistribution(-2, 3)),
        ("{x~logint(1,1e3)}", IntDistribution(1, 1000, log=True)),
        ("{x~LogUniform(1,2)}", FloatDistribution(1, 2, log=True)),
        ("{x~log_uniform(1,2)}", FloatDistribution(1, 2, log=True)),
        ("{x~int(16,70,16)}", IntDistribution(16, 64, step=16)),
        ("{x~uniform(0.1, 0.75, step=0.1)}", FloatDistribution(0.1, 0.7, step=0.1)),
        ("{x~flag(--amp)}", CategoricalDistribution([False, True])),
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
     "{epoch:02d}", "~key", "{~/a,~/b}", "a~b", "{a:1}", "${trial:-0}", "{{trial:03d}}",
     "{trial:}", "{trial: 3}", "{trial*2:}", "{print trial*2}", "{a+b}", "{{trial*2}}"],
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
        ("{x~uniform(0,1,2)}", "the step, 2, must fit between low and high"),
        ("{x~int(0,9,0)}", "must fit"),
        ("{x~uniform(0,1e308,1e-300)}", "1 to 1e15 times"),
        ("{x~int(0,9,1,1)}", "int(low,high,step)"),
        ("{x~loguniform(1,9,2)}", "with no step"),
        ("{x~flag()}", "as in flag(--option)"),
        ("{resumed(--from}", "does not end in"),
        ("{x~uniform(0,inf)}", "two finite numbers"),
        ("{x~uniform(a,1)}", "two finite numbers"),
        ("{x~int(0.5,3)}", "whole numbers"),
        ("{x~uniform(2,1)}", "Write uniform(1,2)"),
        ("{x~loguniform(0,1)}", "0 has no logarithm"),
        ("{x~logint(0,8)}", "0 has no logarithm"),
        ("{x~choice()}", "a choice is missing"),
        ("{x~choice(a,a)}", "listed twice"),
        ("{lr~uniform(0,2)}", "already uniform(0, 1)"),
        ("{x~choice(a-{trial},b)}", "as in {x~choice(a,b)}-{trial}"),
        ("{x~choice(a,{y~int(1,2)})}", "inside another is not filled in"),
        ("{x~flag(--lr={lr})}", "inside another is not filled in"),
        ("{lr*64}", "{width~int(64,512,64)}"),
        ("--a={ 2 * (lr + 1) }", "nothing is computed"),
        ("{lr/2}", "write {lr/2:}, which stays as typed"),
        ("{trial+1}", "nothing is computed"),
        ("--a={x~args(1 2,3)}", "must be a whole argument"),
        ("{x~args(1  2,1 2)}", "listed twice"),
        ("{x~args(it's,b)}", "quote in args is not closed"),
        ("{trial~int(0,1)}", "built in"),
        ("out/{Lr}", "nothing defines {Lr}. Use one of {lr}, {trial}"),
    ],
)
def test_a_mistake_is_refused_and_its_argument_quoted(argument, cause):
    with pytest.raises(ValueError) as raised:
        Template(["{lr~uniform(0,1)}", argument])

    assert f"'{argument}'" in str(raised.value)
    assert cause in str(raised.value)


def test_a_value_in_steps_is_written_as_it_would_be_typed():
    assert fill("{x~uniform(0,1,0.1)}", "{y~uniform(0,4,2)}", x=0.1 * 3, y=2.0) == ["0.3", "2.0"]
    assert Template(["{x~uniform(0,1,0.1)}"]).space["x"].parse(repr(0.1 * 3)) == 0.3


def test_a_flag_that_is_off_leaves_its_argument_out():
    arguments = ["{amp~flag(--amp=a, b)}", "", "{amp}", "x {amp}"]

    assert fill(*arguments, amp=True) == ["--amp=a, b", "", "--amp=a, b", "x --amp=a, b"]
    assert fill(*arguments, amp=False) == ["", "x "]


@pytest.mark.parametrize(
    ("resumes", "expected"), [(True, ["--from=/a b/{trial}/last"]), (False, [])]
)
def test_an_argument_for_resuming_may_hold_placeholders(resumes, expected):
    template = Template(["{resumed(--from={checkpoint_dir}/last)}"])

    assert template.fill(None, (BUILT_IN | {RESUMED: resumes}).get).arguments == expected


def test_the_trials_number_is_formatted_and_the_line_is_still_the_same_line():
    line = ["run-{trial:03d}", "{trial:>3}", "{resumed(--a)}"]

    assert fill(*line) == ["run-007", "  7"]
    assert Template(line).without_ranges().arguments == line


@pytest.mark.parametrize(
    ("argument", "value", "passed", "words"),
    [
        ('{x~choice(--amp,"")}', "", "", "write {x~flag(--amp)}"),
        ("{x~choice([16,32])}", "[16,32]", "[16,32]", "write {x~choice(16,32)}"),
        ("{x~choice(16 32)}", "16 32", "16 32", "write {x~choice(16,32)}"),
        ("{x~choice(a|b)}", "a|b", "a|b", "write {x~choice(a,b)}"),
        ("{x~choice(64 64,32)}", "64 64", "64 64", "write {x~args(64 64,32)}"),
        ("{x~flag(--opt adam)}", True, "--opt adam", "Write --opt=adam"),
        ("{x~int(1,2)}-{x:03d}", 1, "1-{x:03d}", "{x:03d} stays as typed"),
        ("{trial:%Y}", 0, "{trial:%Y}", "such as {trial:03d}"),
    ],
)
def test_a_likely_slip_is_passed_as_typed_with_a_warning(argument, value, passed, words):
    [warning] = Template([argument]).warnings

    assert (fill(argument, x=value), words in warning) == ([passed], True)


def test_what_is_plainly_meant_gets_no_warning():
    line = ['{a~choice("1 2")}', "{b~choice([1,2],[3])}", '--c={c~choice(x,"")}', "{epoch:02d}"]

    assert Template(line).warnings == []


def test_in_a_file_other_braces_stay_and_a_mistake_has_its_line():
    text = "${t} {t~int(1,2)}\r\nf'{epoch} {int(x)}' {t}{on~flag(x)}\n"
    template = Template([], files={"in.txt": text})

    filled = template.fill(optuna.trial.FixedTrial({"t": 2, "on": False}), BUILT_IN.get)

    assert filled.files == {"in.txt": "${t} 2\r\nf'{epoch} {int(x)}' 2\n"}
    assert [warning[:20] for warning in template.warnings] == ["In line 2 of in.txt,"] * 2
    with pytest.raises(ValueError, match=r"In line 3 of in\.txt, low is above high"):
        Template([], files={"in.txt": "\n\n{t~int(2,1)}"})


def test_a_float_reaches_argparse_exact():
    rng = random.Random(0)
    parser = argparse.ArgumentParser()
    parser.add_argument("--x", type=float)
    floats = [struct.unpack("d", struct.pack("Q", rng.getrandbits(64)))[0] for _ in range(300)]
    floats = [x for x in floats if np.isfinite(x)] + [-1e-5, 0.1, np.float32(0.1), np.float64(-2.5)]

    assert [parser.parse_args(["--x", to_text(x)]).x for x in floats] == list(map(float, floats))


@pytest.mark.parametrize("value", [2e-05, 1e16, -2e-05, -1e22, 1.5e-07, 0.1, 3.0])
def test_a_float_is_spelt_so_that_yaml_json_toml_and_python_all_read_it(value):
    template = Template([], files={"c.yaml": "{x~uniform(-1e30,1e30)}"})

    [text] = template.fill(optuna.trial.FixedTrial({"x": value}), None).files.values()

    read = [yaml.safe_load(text), json.loads(text), tomllib.loads(f"x={text}")["x"], float(text)]
    assert [(type(each), each) for each in read] == [(float, value)] * 4


def test_a_choice_of_numbers_is_one_in_yaml_too():
    template = Template(["{x}"], files={"c.yml": "{x~choice(1e-5,3e-4)}", "c.txt": "{x}"})

    filled = template.fill(optuna.trial.FixedTrial({"x": 1e-5}), None)

    assert (filled.arguments, filled.files) == (["1e-5"], {"c.yml": "1.0e-05", "c.txt": "1e-5"})


@pytest.mark.parametrize(
    ("value", "expected"), [("64 64", ["64", "64"]), ("", []), ("-t 'a b'", ["-t", "a b"])]
)
def test_args_gives_several_arguments_or_none(value, expected):
    assert fill("a", '{x~args(64  64, "", -t "a b")}', "z", x=value) == ["a", *expected, "z"]


def test_the_seed_is_built_in_unless_a_parameter_has_its_name():
    assert fill("{seed}") == ["9"]
    assert fill("{seed}", "{seed~int(0,5)}", seed=3) == ["3", "3"]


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

    with pytest.raises(ValueError, match="a whole job on each of a trial's 2 hosts"):
        launchers.check(line.split(), hosts=2)


def test_a_commands_paths_hold_placeholders_only_as_text():
    trial = types.SimpleNamespace(
        number=7, seed=9, params={"a.b": 0.5}, checkpoint_dir=Path("/{x}")
    )

    def filled(option):
        return paths.fill("cwd", option, trial, 2)

    assert filled("{checkpoint_dir}/{trial:03d}-{ranks}-{a.b}") == "/{x}/007-2-0.5"
    assert filled("{seed}") == "9"
    assert filled(Path("{trial}")) == filled(lambda trial: "{trial}") == "{trial}"
    with pytest.raises(ValueError, match=r"`cwd` holds \{lr\}, but there are only \{a.b\}, "):
        filled("{lr}")
