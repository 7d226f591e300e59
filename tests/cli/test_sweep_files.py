"""What a sweep file means. Searches that run one are in `test_sweeps.py`."""

import json
import math
import os
from pathlib import Path

import pytest
import yaml
from harness.sweeps import HEAD, OPTIMIZERS, checked, filled, write_sweep
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.pruners import MedianPruner, NopPruner
from optuna.samplers import RandomSampler, TPESampler

from optuna_mn import CurveSampler
from optuna_mn._cli.run.study_identity import StudyIdentity
from optuna_mn._sampling.grid import Grid

X = "x: {min: 0, max: 9}"
pytestmark = pytest.mark.usefixtures("here")


def logs(low, high):
    return FloatDistribution(low, high, log=True)


def exps(low, high):
    return logs(math.exp(low), math.exp(high))


@pytest.mark.parametrize(
    ("keys", "distribution", "is_said"),
    [
        ("min: 1, max: 5", IntDistribution(1, 5), False),
        ("min: 0, max: 0.5", FloatDistribution(0, 0.5), False),
        ("min: 1e0, max: 1e2", FloatDistribution(1, 100), False),
        ("min: -.5, max: '1e-5'", FloatDistribution(-0.5, 1e-5), False),
        ("distribution: uniform, min: 1, max: 5", FloatDistribution(1, 5), False),
        ("distribution: int_uniform, min: -1, max: 1e3", IntDistribution(-1, 1000), False),
        ("distribution: log_uniform, min: -9, max: -1", exps(-9, -1), False),
        ("distribution: log_uniform, min: 1e-5, max: 0.1", exps(1e-5, 0.1), True),
        ("distribution: log_uniform_values, min: 1e-5, max: 1E-1", logs(1e-5, 0.1), False),
        ("distribution: inv_log_uniform, min: 1, max: 3", exps(-3, -1), False),
        ("distribution: inv_log_uniform_values, min: 0.1, max: 3", logs(0.1, 3), False),
        ("distribution: q_uniform, min: 0.6, max: 4.5", IntDistribution(1, 4), False),
        ("distribution: q_uniform, min: 1, max: 11, q: 4", IntDistribution(0, 12, step=4), False),
        (
            "distribution: q_uniform, min: 0.05, max: 0.7, q: 0.1",
            FloatDistribution(0.1, 0.7, step=0.1),
            False,
        ),
        ("distribution: q_log_uniform, min: 0, max: 3", IntDistribution(1, 20, log=True), True),
        (
            "distribution: q_log_uniform_values, min: 0.1, max: 9",
            IntDistribution(1, 9, log=True),
            True,
        ),
        (
            "distribution: q_log_uniform_values, min: 32, max: 256, q: 8",
            IntDistribution(32, 256, step=8),
            True,
        ),
        ("distribution: q_log_uniform_values, min: 1e-4, max: 1, q: 1e-5", logs(1e-4, 1), True),
        ("distribution: normal", FloatDistribution(-2, 2), True),
        ("distribution: normal, mu: 0.1, sigma: 0.1", FloatDistribution(-0.1, 0.3), True),
        (
            "distribution: q_normal, mu: 100, sigma: 10, q: 5",
            IntDistribution(80, 120, step=5),
            True,
        ),
        ("distribution: log_normal, mu: -5", exps(-7, -3), True),
        ("distribution: q_log_normal, mu: 3", IntDistribution(3, 148, log=True), True),
        ("distribution: beta", FloatDistribution(0, 1), True),
        ("distribution: beta, a: 12, b: 12", FloatDistribution(0.3, 0.7), True),
        ("distribution: q_beta, q: 0.25", FloatDistribution(0, 1, step=0.25), True),
        ("values: [32, 8, 1e-5, 1e3]", CategoricalDistribution([1e-5, 8, 32, 1000]), False),
        (
            "distribution: categorical, values: [b, a, ~, no]",
            CategoricalDistribution(["a", "b", False, None]),
            False,
        ),
        (
            "values: [[1, 2], {b: 1, a: x}]",
            CategoricalDistribution(["[1, 2]", '{"a": "x", "b": 1}']),
            False,
        ),
        ("values: [1, true, 1.0]", CategoricalDistribution(["1", "1.0", "true"]), False),
        ("values: [1, .nan, .inf]", CategoricalDistribution([1, math.inf, "NaN"]), False),
        ("values: [a, b, a]", CategoricalDistribution(["a", "b"]), True),
        (
            "values: [a, b, c], probabilities: [0.1, 0, 0.9]",
            CategoricalDistribution(["a", "c"]),
            True,
        ),
        (
            "distribution: categorical_w_probabilities, values: [a], probabilities: [1]",
            CategoricalDistribution(["a"]),
            True,
        ),
    ],
)
def test_each_distribution(keys, distribution, is_said, capsys):
    write_sweep(f"x: {{{keys}}}")

    assert checked()[1].sample.distributions == {"x": distribution}
    assert (
        "In line 4 of sweep.yaml, parameters.x is searched as" in capsys.readouterr().err
    ) == is_said


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        ("1e-5", "1.0e-05"),
        ("2.5e6", "2500000"),
        ("0.0", "0.0"),
        ("1_000", "1000"),
        ("'1e-5'", "1e-5"),
        ("010", "010"),
        ("12:30", "12:30"),
        ("2024-01-31", "2024-01-31"),
        ("yes", "True"),
        ("null", "None"),
        ("[1, a]", "[1, 'a']"),
        ("'{trial} ${args} ${envvar:HOME} $(a); é'", "{trial} ${args} ${envvar:HOME} $(a); é"),
    ],
)
def test_a_constant_is_passed_and_is_no_parameter(typed, text):
    write_sweep(f"{X}\nc:\n  distribution: constant\n  value: {typed}")

    assert filled(x=1).arguments == ["python", "train.py", f"--c={text}", "--x=1"]
    assert list(checked()[1].sample.params) == ["x"]


PASSED = """
    on: {values: [true, false]}
    off: {value: false}
    a.b: {value: null}
    net:
      parameters:
        sizes: {value: [1, x]}
        unused: {value: 1, when: {on: false}}
"""
AS_JSON = {"on": True, "off": False, "a.b": None, "net": {"sizes": [1, "x"]}}
FOR_HYDRA = ["a.b=null", "net.sizes=[1, 'x']", "off=False", "on=True"]


@pytest.mark.parametrize(
    ("macro", "arguments"),
    [
        ("args", ["--a.b=None", "--net.sizes=[1, 'x']", "--off=False", "--on=True"]),
        (
            "args_no_equals",
            ["--a.b", "None", "--net.sizes", "[1, 'x']", "--off", "False", "--on", "True"],
        ),
        ("args_no_boolean_flags", ["--a.b=None", "--net.sizes=[1, 'x']", "--on"]),
        ("args_no_hyphens", FOR_HYDRA),
        ("args_append_hydra", [f"+{each}" for each in FOR_HYDRA]),
        ("args_override_hydra", [f"++{each}" for each in FOR_HYDRA]),
        ("args_json", [json.dumps(AS_JSON, sort_keys=True)]),
        ("args_json_file", ["/folder/optuna-mn-parameters.json"]),
    ],
)
def test_each_macro_of_the_parameters_in_the_file_and_on_the_line(macro, arguments):
    write_sweep(PASSED, f"{HEAD}command:\n- echo\n- ${{{macro}}}\n- last\n")

    in_file, on_line = filled(on=True), filled(f"-- true '${{{macro}}}'", on=True)

    assert in_file.arguments == ["echo", *arguments, "last"]
    assert on_line.arguments == ["true", *arguments]
    assert list(map(json.loads, in_file.files.values())) == [AS_JSON] * macro.endswith("file")


def test_the_other_macros(monkeypatch):
    monkeypatch.setenv("DATA", "{x} ${args}")
    words = ["${env}", "A=${envvar:DATA}/b", "${interpreter}", "${program}", "${args}", "o/${env}"]
    write_sweep(X, f"{HEAD}command: {json.dumps(words)}\n")

    expected = ["/usr/bin/env", "A={x} ${args}/b", "python", "train.py", "--x=1", "o/${env}"]
    assert filled(x=1).arguments == filled("-- " + " ".join(words), x=1).arguments == expected


def test_the_files_command_stays_text_but_for_the_trials_folder(capsys):
    words = [
        "{epoch}-{x}",
        "{y~int(1,2)}",
        "1e-5",
        "010",
        "true",
        "$(touch made) *",
        "${checkpoint_dir}/a",
    ]
    listed = "".join(f"- {each!r}\n" if each[0] in "{$" else f"- {each}\n" for each in words)
    write_sweep(X, f"{HEAD}command:\n- echo\n{listed}- -o={{checkpoint_dir}}\n- ${{args}}\n")

    assert filled(x=1).arguments == ["echo", *words, "-o=/folder", "--x=1"]
    assert "In line 5 of sweep.yaml, command stays as typed" in capsys.readouterr().err


def test_a_value_that_holds_the_trials_folder_is_warned_of(capsys):
    write_sweep(f"{X}\nout: {{value: '{{checkpoint_dir}}'}}")

    assert filled(x=1).arguments[2] == "--out={checkpoint_dir}"
    assert "line 5 of sweep.yaml, parameters.out stays as typed" in capsys.readouterr().err


def test_a_parameter_may_have_a_built_in_name():
    write_sweep("trial: {values: [1, 2]}\nseed: {values: [3]}\ncheckpoint_dir: {value: a}")

    line = "-- echo '${args}' {seed}"

    assert filled(line, trial=2, seed=3).arguments[1:] == [
        "--checkpoint_dir=a",
        "--seed=3",
        "--trial=2",
        "3",
    ]
    assert not checked(line)[1].line.template.uses("checkpoint_dir")


def test_a_line_uses_the_files_parameters_beside_its_own():
    write_sweep(f"{X}\ngpus: {{values: [1, 2]}}\nepochs: {{value: 3}}")

    line = "--ranks-per-trial {gpus} -- echo {x}-{epochs} '{y~int(1,5)}' {ranks} {trial}"

    assert filled(line, x=1, y=4, gpus=2).arguments == ["echo", "1-3", "4", "2", "7"]


@pytest.mark.parametrize(
    ("params", "arguments"),
    [
        ({"optimizer": "adam"}, "adam -v"),
        ({"optimizer": "rmsprop", "momentum": 0.9}, "rmsprop --momentum 0.9 -v"),
        ({"optimizer": "sgd", "momentum": 0.5}, "sgd --momentum 0.5 -v"),
        ({"optimizer": "sgd", "momentum": 0.9, "nesterov": False}, "sgd --momentum 0.9 -v n=False"),
    ],
)
def test_an_inactive_parameter_is_neither_asked_for_nor_passed(params, arguments):
    write_sweep(OPTIMIZERS)

    line = "-- echo {optimizer} --momentum {momentum} -v n={nesterov}"

    assert filled(line, **params).arguments[1:] == arguments.split()
    assert filled(**params).arguments[2:] == [f"--{k}={v}" for k, v in sorted(params.items())]


def test_conditions_of_groups_and_within_them():
    write_sweep(
        """
        kind: {values: [a, b]}
        layers: {min: 1, max: 3}
        net:
          when: {layers: [2, 3]}
          parameters:
            kind: {values: [a, b]}
            width: {value: 8, when: {kind: b}}
        rate: {value: 1, when: {net.width: 8}}
        """
    )

    def passed(layers, inner):
        arguments = filled(kind="b", layers=layers, **{"net.kind": inner}).arguments
        return [each[2:].partition("=")[0] for each in arguments[4:]]

    assert passed(1, "b") == []
    assert passed(2, "a") == ["net.kind"]
    assert passed(3, "b") == ["net.kind", "net.width", "rate"]


@pytest.mark.parametrize("ending", ["yaml", "json"])
def test_a_template_loses_the_lines_of_inactive_parameters(ending):
    write_sweep(OPTIMIZERS)
    lines = ["{", '"o": "{optimizer}",', '"m": {momentum},', '"n": {nesterov}', "}", ""]
    Path(name := f"a.{ending}").write_text("\n".join(lines))
    load = json.loads if ending == "json" else yaml.safe_load

    def read(**params):
        return load(
            filled(f"--template {name} -- cat {{checkpoint_dir}}/{name}", **params).files[name]
        )

    assert read(optimizer="adam") == {"o": "adam"}
    assert read(optimizer="sgd", momentum=0.5) == {"o": "sgd", "m": 0.5}
    assert read(optimizer="sgd", momentum=0.9, nesterov=True) == {"o": "sgd", "m": 0.9, "n": True}


def test_a_template_gets_a_list_with_its_types():
    write_sweep("x: {values: [[1e-5, null, no, '1', {a: 1.0}]]}")
    Path("a.yaml").write_text("x: {x}")
    _, line = checked("--template a.yaml -- cat {checkpoint_dir}/a.yaml")

    assert yaml.safe_load(line.filled.files["a.yaml"]) == {"x": [1e-5, None, False, "1", {"a": 1}]}


def test_first_takes_each_value_in_its_ordinary_spellings():
    write_sweep(
        OPTIMIZERS
        + "    a: {values: [null, 1e-5]}\n    b: {values: [[1, x], []]}\n    c: {value: 2}"
    )

    first = "optimizer=sgd momentum=.90 nesterov=true a=null b=[1,x] c=2"
    params = checked(" ".join(f"--first {each}" for each in first.split()))[1].first_params

    assert params == {
        "optimizer": "sgd",
        "momentum": 0.9,
        "nesterov": True,
        "a": None,
        "b": '[1, "x"]',
    }


TOP = """\
program: train.py
name: my sweep
method: random
run_cap: 12
metric: {name: val/acc, goal: maximize, target: 0.9, impute: worst, impute_while_running: false}
early_terminate: {type: hyperband, min_iter: 3}
description: A label
project: p
entity: e
kind: sweep
apiVersion: "1"
"""


def test_each_top_level_key_and_the_option_that_wins_over_it(capsys):
    write_sweep(X, TOP)

    options, line = checked()
    assert (options.goals, options.trials, options.target) == ([("maximize", "val/acc")], 12, 0.9)
    assert (line.study_name, isinstance(line.sampler, RandomSampler)) == ("my sweep", True)
    assert capsys.readouterr().err == ""

    options, line = checked("--minimize y --trials 3 --study-name n --sampler tpe --pruner median")
    assert (options.goals, options.trials, options.target) == ([("minimize", "y")], 3, None)
    assert (line.study_name, isinstance(line.sampler, TPESampler)) == ("n", True)
    assert isinstance(line.pruner, MedianPruner)
    assert "so it has no target" in capsys.readouterr().err

    _, line = checked("--sampler auto --pruner none")
    assert (type(line.sampler), type(line.pruner)) == (CurveSampler, NopPruner)


@pytest.mark.parametrize(
    ("key", "kind"), [("", CurveSampler), ("method: bayes", CurveSampler), ("method: grid", Grid)]
)
def test_the_defaults_and_the_other_methods(key, kind):
    write_sweep(X, f"{HEAD}{key}\nearly_terminate:\n")

    options, line = checked()

    assert (type(line.sampler), type(line.pruner), line.study_name) == (kind, NopPruner, "train")
    assert (options.goals, options.trials) == ([("minimize", "loss")], None)


@pytest.mark.parametrize(
    ("keys", "line", "reports", "eta", "is_strict"),
    [
        ("min_iter: 3", "", [3, 9, 27, 81], 3, True),
        ("min_iter: 3", "--prune-after 5", [9, 27, 81], 3, True),
        ("min_iter: 1, eta: 2.5, strict: false", "", [1, 2, 6, 15, 39, 97], 2.5, False),
        ("max_iter: 27, s: 2", "", [3, 9], 3, True),
        ("max_iter: 81, s: 9", "", [1, 3, 9, 27], 3, True),
        ("max_iter: 100, s: 3, eta: 2, min_iter: 20", "", [25, 50], 2, True),
        ("min_iter: 3, max_iter: 27", "", [3, 9], 3, True),
    ],
)
def test_early_termination(keys, line, reports, eta, is_strict):
    write_sweep(X, f"{HEAD}early_terminate: {{type: hyperband, {keys}}}\n")

    pruner = checked(line)[1].pruner

    assert (pruner._rungs_up_to(100), pruner._eta, pruner._is_strict) == (reports, eta, is_strict)


PLAIN = """\
program: train.py
metric:
  name: loss
  goal: maximize
parameters:
  lr:
    distribution: log_uniform_values
    min: 0.00001
    max: 0.1
  decay:
    distribution: log_uniform_values
    min: 0.00001
    max: 0.1
  opt:
    values:
      - adam
      - sgd
  nesterov:
    values: [true, false]
    when:
      opt: sgd
"""
SHORT = """\
# Réglages
parameters:
    nesterov: {when: {opt: [sgd]}, values: [No, True]}
    "opt": {distribution: categorical, values: ['sgd', "adam",]}   # Both.
    lr: &log {max: .1, min: 1e-5, distribution: log_uniform_values}
    decay: {<<: *log, min: !!float 1.0E-05}
metric: {goal: Maximize, name: 'loss'}
command: [python, train.py, "${args}"]
description: >
  Two
  lines
"""
WAYS = {
    "crlf and bom": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "markers": f"%YAML 1.1\n---\n{PLAIN}...\n",
    "last marker": f"---\n{PLAIN}---\n",
    "tabs after": PLAIN.replace(": ", ":\t").replace("\n", "\t# c\n"),
    "no last newline": PLAIN.rstrip(),
    "short": SHORT,
    "alias": SHORT.replace("{<<: *log, min: !!float 1.0E-05}", "*log"),
    "utf-16": SHORT.encode("utf-16"),
    "json": json.dumps(yaml.safe_load(PLAIN), separators=(",", ":")),
    "json with tabs": json.dumps(yaml.safe_load(PLAIN), indent="\t", sort_keys=True),
    "quoted numbers": PLAIN.replace("0.00001", '"1e-5"'),
}


def search_of(text):
    Path("train.py").touch()
    Path("sweep.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    options, line = checked("--seed 1")
    identity = StudyIdentity.of(options, line.line.template)
    return identity, list(line.sample.distributions.items()), line.filled.arguments


@pytest.mark.parametrize("way", WAYS)
def test_the_ways_of_saving_and_typing_it_give_one_search(way):
    assert search_of(WAYS[way]) == search_of(PLAIN)


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("max: 0.1", "max: 0.5", True),
        ("program", "run_cap: 3\nmethod: random\nprogram", True),
        ("- adam", "- adamw", False),
        ("opt: sgd", "opt: adam", False),
        ("[true, false]", "['True', 'False']", False),
        ("log_uniform_values", "uniform", False),
        ("parameters:", "parameters:\n  epochs: {value: 3}", False),
        ("maximize", "minimize", False),
    ],
)
def test_a_study_belongs_to_what_the_file_means(old, new, is_same):
    assert (search_of(PLAIN.replace(old, new))[0] == search_of(PLAIN)[0]) == is_same


def assert_refused(here, words, line=""):
    before = sorted(os.listdir())
    code, output = here(f"run --config sweep.yaml {line}")
    assert code == 2, output
    assert all(part in output for part in words.split("...")), output
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        (
            "x:\n  mn: 1\n  max: 2",
            "line 5 of sweep.yaml, parameters.x.mn is an unknown key...is min.",
        ),
        ("x:\n  max: 1\n  min: 2", "line 6 of sweep.yaml, parameters.x.min is 2...above max, 1"),
        (f"{X}\n{X}", "line 5 of sweep.yaml, parameters.x is given twice, also in line 4"),
        ("x:\n  min: 1\n  min: 2", "line 6...x.min is given twice"),
        (f"a.x: {{value: 1}}\na:\n  parameters:\n    {X}", "line 7...twice, also in line 4"),
        ("x: {min: 1}", "line 4...x lacks the key max"),
        ("x: {}", "x needs values"),
        ("x: 0.1", "Write x: {value: "),
        ("x: [1, 2]", "Write x: {values: ["),
        ("x: {values: []}", "x.values must be a list"),
        ("x: {values: 3}", "x.values is '3', but must be a list"),
        ("x: {min: a, max: 2}", "x.min is 'a', but must be a number"),
        ("x: {min: true, max: 2}", "x.min is 'true', but must be a number"),
        ("x: {min: 0, max: .inf}", "x.max is '.inf', but must be a number"),
        ("x: {min: 0, max: 1, q: 1}", "x.q is no key of the distribution int_uniform...q_uniform"),
        ("x: {values: [1], min: 1}", "x.min is no key of the distribution categorical"),
        ("x: {distribution: loguniform}", "x.distribution cannot be...nearest is log_uniform."),
        ("x: {distribution: int_uniform, min: 0.5, max: 2}", "must be a whole number"),
        ("x: {min: 0, max: 99999999999999999999}", "past 2**53"),
        ("x: {min: -1e308, max: 1e308}", "wider than a float"),
        ("x: {distribution: log_uniform_values, min: 0, max: 2}", "must be a number above 0"),
        (
            "x: {distribution: log_uniform, min: 16, max: 1024}",
            "exponent 1024...log_uniform_values",
        ),
        ("x: {distribution: q_uniform, min: 0, max: 0.4}", "Give another q"),
        ("x: {distribution: normal, sigma: -1}", "x.sigma is '-1'"),
        ("x: {values: [1, 2], probabilities: [1]}", "a share for each of the 2 values"),
        ("a=b: {values: [1]}", "cannot be a parameter's name"),
        (f"a:\n  value: 1\n  parameters:\n    {X}", "line 5...a.value is an unknown key"),
        ("x: {value: 1}", "no search space in sweep.yaml"),
        (
            "opt: {values: [a]}\nx: {value: 1, when: {otp: a}}",
            "line 5...x.when.otp names no parameter...is opt.",
        ),
        (
            "o: {values: [sgd]}\nx: {value: 1, when: {o: [sgd, sdg]}}",
            "line 5...x.when.o asks for 'sdg'...is sgd.",
        ),
        (f"{X}\ny: {{value: 1, when: {{x: 10}}}}", "no value of x. It is int(0, 9)"),
        (
            "x: {min: 0.0, max: 1}\ny: {value: 1, when: {x: 1}}",
            "needs a parameter with listed values",
        ),
        ("x: {values: [1], when: o is sgd}", "x.when is 'o is sgd', but must hold keys"),
        ("x: {values: [1], when: {x: 1}}", "line 4...circle of conditions: x needs x."),
        (
            "\n".join(f"{a}: {{values: [1], when: {{{b}: 1}}}}" for a, b in ("ab", "bc", "ca")),
            "line 4...a.when.b closes...a needs b needs c needs a.",
        ),
        (
            f"{OPTIMIZERS}    x: {{value: 1, when: {{optimizer: adam, momentum: 0.5}}}}",
            "line 7...can never be met",
        ),
        ("x: {value: !!python/object/apply:os.system [touch made]}", "line 4...has the tag"),
        ("x: {values: [%s]}" % ("9" * 400), "cannot be read as int"),
        ("x: {value: !!int a}", "cannot be read as int"),
        ("x: {values: [1, 2}", "line 4 of sweep.yaml, the text is not YAML"),
        ("x:\n\tmin: 1", "line 5 of sweep.yaml, the text is not YAML"),
        ("x: *none", "line 4...undefined alias"),
        ("x: &x {value: *x}", "limit of 1 MB"),
        ("x: {value: " + "[" * 200 + "]" * 200 + "}", "100 levels"),
        ("x: {value: " + "[" * 500_000, "line 4 of sweep.yaml"),
        ("\n".join(f"x{n}: {{value: 1}}" for n in range(1001)), "the limit is 1000"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_in_the_parameters(here, parameters, words):
    write_sweep(parameters)

    assert_refused(here, words)


@pytest.mark.parametrize(
    ("head", "words"),
    [
        (
            f"{HEAD}metod: grid",
            "line 3 of sweep.yaml, metod is an unknown key. The nearest is method.",
        ),
        (f"{HEAD}program: b.py", "line 3...program is given twice"),
        (f"{HEAD}method: bayesian", "method cannot be 'bayesian'. The nearest is bayes."),
        (f"{HEAD}method: custom", "method cannot be 'custom'"),
        (f"{HEAD}run_cap: 0", "run_cap is '0', but must be a number above 0"),
        *(
            (f"{HEAD}{key}: {{}}", f"line 3 of sweep.yaml, {key} cannot be honoured")
            for key in ("controller", "scheduler", "job", "image_uri", "metrics")
        ),
        ("program: train.py", "Or give sweep.yaml a metric"),
        ("metric: {name: a}", "name a program in sweep.yaml"),
        ("metric: loss", "metric is 'loss', but must hold keys, such as name"),
        ("metric: {goal: minimize}", "metric lacks the key name"),
        ("metric: {name: 'loss='}", "line 1 of sweep.yaml, metric.name cannot be read"),
        ("metric: {name: a, goal: maximum}", "The nearest is maximize."),
        ("metric: {name: a, impute: best}", "metric.impute can only be worst"),
        (f"{HEAD}early_terminate: {{type: envelope}}", "type cannot be 'envelope'"),
        (f"{HEAD}early_terminate: {{type: hyperband, max_iter: 9}}", "or max_iter and s"),
        (f"{HEAD}early_terminate: {{type: hyperband, max_iter: 2, s: 1}}", "has no bracket"),
        (f"{HEAD}early_terminate: {{type: hyperband, min_iter: 2, eta: 1}}", "above 1"),
        (f"{HEAD}early_terminate: {{type: hyperband, min_iter: 2, strict: 3}}", "true or false"),
        (f"{HEAD}command: python train.py", "command is 'python train.py', but must be a list"),
        (
            f"{HEAD}command:\n- echo\n- ${{arg}}",
            "line 5...unknown macro ${arg}. The nearest is ${args}.",
        ),
        (f"{HEAD}command:\n- sh\n- -c\n- echo ${{args}}", "line 6...an argument of its own"),
        (f"{HEAD}command:\n- echo\n- --a: b", "line 5...must be text"),
        (
            f"{HEAD}command: [python, train.py]",
            "parameters.x never reaches the program...wandb.config",
        ),
        (f"{HEAD}command: [echo, '${{envvar:UNSET_X}}', '${{args}}']", "export UNSET_X="),
        (f"{HEAD}command: ['${{env}}', torchrun, train.py, '${{args}}']", "--per-host"),
        ("metric: {name: a}\ncommand: ['${program}']", "has no program"),
        (f"{HEAD}---\n{HEAD}", "holds 2 YAML documents"),
    ],
)
def test_a_mistake_in_the_other_keys(here, head, words):
    write_sweep(X, f"{head}\n")

    assert_refused(here, words)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--first momentum=0.9", '--first sets momentum...optimizer is "rmsprop" or "sgd"'),
        ("--first momentum=0.9 --first optimizer=adam", "--first sets momentum"),
        ("--first optimizer=lion", "optimizer must be one of choice("),
        ("--sampler grid", "line 7 of sweep.yaml, parameters.lr is uniform(0.0, 1.0)...q_uniform"),
        ("-- python train.py", "never reaches the program"),
        ("-- sh -c 'run {momentum}' '${args}'", "momentum has a value only when...its own"),
        ("-- echo {lr}-{momentum} '${args}'", "momentum has a value only when"),
        ("--cwd {momentum}", "needs a value in every trial"),
        (
            "--template a.json",
            "In line 2 of a.json, momentum has a value only when...line of its own",
        ),
        ("-- echo '{lr~uniform(0,2)}'", "Write {lr}"),
        ("-- echo {trial} '${args}'", "line 8...has the name of the built-in {trial}"),
    ],
)
def test_a_mistake_on_the_line(here, line, words):
    write_sweep(f"{OPTIMIZERS}    lr: {{min: 0.0, max: 1}}\n    trial: {{value: 1}}")
    Path("a.json").write_text('\n{"lr": {lr}, "momentum": {momentum}}')

    assert_refused(here, words, line)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(99))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(99)
)
DEEP = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(1000))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (None, "--config sweep.yaml cannot be read: No such file"),
        (b"", "holds 0 YAML documents"),
        (b"- a", "line 1 of sweep.yaml, the file must hold keys"),
        (b"method: grid", "the file lacks the key parameters"),
        (b"# \xe9\n", "not text in UTF-8"),
        (b"#" * 1_000_001, "larger than the limit of 1 MB"),
        (BOMB.encode(), "limit of 1 MB with its aliases"),
        (MERGES.encode(), "limit of 1 MB with its aliases"),
        (DEEP.encode(), "100 levels"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_file_that_is_no_sweep_or_is_too_large(here, data, words):
    if data is not None:
        Path("sweep.yaml").write_bytes(data)

    assert_refused(here, words)


@pytest.mark.parametrize("macro", ["args", "args_no_equals", "args_json"])
def test_a_secret_is_neither_printed_nor_in_the_studys_identity(here, monkeypatch, macro):
    monkeypatch.setenv("MY_API_KEY", f"key-of-{macro}")
    command = f"command: [echo, '-k${{envvar:MY_API_KEY}}', '${{{macro}}}']\n"
    write_sweep(f"{X}\nhf_token: {{value: token-of-{macro}}}", HEAD + command)

    code, output = here("run --config sweep.yaml --dry-run")
    options, line = checked()

    assert (code, output.count("***")) == (0, 3), output
    assert "-of-" not in output + repr(StudyIdentity.of(options, line.line.template))
    assert " ".join(line.filled.arguments).count("-of-") == 2


def test_a_line_with_no_file_has_the_same_defaults_and_no_macros():
    _, line = checked("--minimize y -- echo '{x~int(1,1)}' '${args}' '${envvar:HOME}'", config=())

    assert (type(line.sampler), type(line.pruner)) == (CurveSampler, NopPruner)
    assert line.filled.arguments == ["echo", "1", "${args}", "${envvar:HOME}"]


def test_a_dry_run_shows_the_conditions_and_check_log_takes_the_metric(here):
    write_sweep(OPTIMIZERS)
    Path("train.log").write_text("loss=0.25\n")

    assert (
        '  nesterov ~ choice(false, true) when momentum is 0.9 and optimizer is "sgd"\n'
        in here("run --config sweep.yaml --dry-run")[1]
    )
    assert "loss would be 0.25" in here("run --config sweep.yaml --check-log train.log")[1]
