"""Searches from a sweep file, with real programs."""

import json
import shutil
import stat

import pytest
from harness import docs
from harness.commands import rank_log, run, trials_in, write
from harness.jobs import states
from harness.processes import ROOT
from harness.sweeps import HEAD, OPTIMIZERS, write_sweep

EXAMPLES = ROOT / "examples/command"
# Its loss is its first parameter's value, three times.
ECHO = """\
metric: {name: loss, %s}
command: [sh, -c, 'for n in 1 2 3; do echo loss=${1#*=}; sleep %s; done', sh, '${args}']
"""


def search(folder, options="", code=0):
    result = run(f"--config sweep.yaml --ranks 2 {options}", folder)
    assert result[0] == code, result[1]
    return result[1]


def test_a_grid_with_conditions_runs_each_point_once_and_the_baseline_first(tmp_path):
    command = "command: [sh, -c, 'echo loss=$(wc -c < $1); cat $1', sh, '${args_json_file}']\n"
    write_sweep(OPTIMIZERS, f"{HEAD}method: grid\n{command}", tmp_path)

    output = search(tmp_path, "--first optimizer=sgd --first momentum=0.5")

    trials = trials_in(tmp_path)
    assert states(trials) == ["COMPLETE"] * 6
    assert trials[0].params == {"optimizer": "sgd", "momentum": 0.5}
    assert sorted(tuple(trial.params.values()) for trial in trials) == [
        ("adam",),
        ("rmsprop", 0.5),
        ("rmsprop", 0.9),
        ("sgd", 0.5),
        ("sgd", 0.9, False),
        ("sgd", 0.9, True),
    ]
    for trial in trials:
        assert json.loads(rank_log(tmp_path, trial.number).splitlines()[-1]) == trial.params
    [file] = tmp_path.glob("optuna-mn-checkpoints/*/rerun-of-trial-*/*.json")
    assert (json.loads(file.read_text()), str(file) in output) == ({"optimizer": "adam"}, True)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "every point of the grid has been tried" in search(tmp_path)


def test_a_study_goes_on_with_other_ranges_and_refuses_other_parameters(tmp_path):
    head = "name: mine\nmethod: random\nrun_cap: %d\n" + ECHO % ("", 0)
    steps = "x: {distribution: q_uniform, min: %s, max: 0.7, q: 0.1}\n"
    write_sweep(steps % 0.6 + "y: {value: 1}", head % 2, tmp_path)
    search(tmp_path)
    write_sweep("y: {value: 1}  # Moved.\n" + steps % 0.3, head % 5, tmp_path)
    search(tmp_path)
    write_sweep(steps % 0.3 + "y: {value: 2}", head % 6, tmp_path)

    output = search(tmp_path, code=2)

    assert "made for another set of parameters" in output
    assert "y=1" in output and "y=2" in output and "--learn-from mine" in output
    assert [t.params["x"] == t.value for t in trials_in(tmp_path, "mine")] == [True] * 5


def test_a_target_ends_the_search_and_early_termination_prunes(tmp_path):
    early = "early_terminate: {type: hyperband, min_iter: 1}\nmethod: grid\n"
    write_sweep("x: {values: [1, 2, 3]}", early + ECHO % ("target: 1", 0.4), tmp_path)

    for _ in range(2):
        assert "Trial 0 has reached the target, 1" in search(tmp_path, "--ranks 1 --first x=1")
        assert states(trials_in(tmp_path)) == ["COMPLETE"]

    write_sweep("x: {values: [1, 2, 3]}", early + ECHO % ("target: 0.5", 0.4), tmp_path)
    search(tmp_path)
    assert states(trials_in(tmp_path)) == ["COMPLETE", "PRUNED", "PRUNED"]


@pytest.mark.parametrize("macro", ["no_hyphens", "override_hydra"])
def test_nested_parameters_reach_a_hydra_app_with_their_types(tmp_path, macro):
    parameters = """
        optimizer:
          parameters:
            name: {values: [adam, sgd]}
            lr: {values: [1e-5]}
            momentum: {value: 0.9, when: {name: sgd}}
        model:
          parameters:
            sizes: {values: [[64, "it's", 1e-5]]}
            head: {value: {bias: false, norm: null}}
            clip: {value: null}
    """
    command = f"command: [python, train.py, '${{args_{macro}}}']\n"
    write_sweep(parameters, f"{HEAD}method: grid\n{command}", tmp_path)
    write(
        tmp_path,
        "train.py",
        """
        import json, hydra, omegaconf

        node = {
            "optimizer": {"name": "", "lr": 1.0, "momentum": 0},
            "model": {"sizes": [], "head": {"bias": True, "norm": "layer"}, "clip": 1.0},
        }
        hydra.core.config_store.ConfigStore.instance().store(name="config", node=node)

        @hydra.main(version_base=None, config_name="config")
        def main(config):
            print("loss=1")
            print(json.dumps(omegaconf.OmegaConf.to_container(config)))

        main()
        """,
    )

    search(tmp_path, "--cwd .")

    trials = trials_in(tmp_path)
    assert sorted(trial.params["optimizer.name"] for trial in trials) == ["adam", "sgd"]
    for trial in trials:
        name = trial.params["optimizer.name"]
        assert json.loads(rank_log(tmp_path, trial.number).splitlines()[-1]) == {
            "optimizer": {"name": name, "lr": 1e-5, "momentum": 0.9 * (name == "sgd")},
            "model": {
                "sizes": [64, "it's", 1e-5],
                "head": {"bias": False, "norm": None},
                "clip": None,
            },
        }


def test_the_manuals_samples(here, tmp_path):
    assert docs.snippet("sweeps.md", "", "yaml") == (EXAMPLES / "sweep.yaml").read_text()
    (tmp_path / "train.py").touch()
    write(tmp_path, "sweep.yaml", HEAD + docs.snippet("sweeps.md", "nesterov", "yaml"))
    line = docs.snippet("sweeps.md", "--config", "sh").removeprefix("optuna-mn run")

    code, output = here(f"run --dry-run {line}")

    assert (code, "--optimizer=" in output, "warning" in output) == (0, True, False), output


@pytest.mark.extended
def test_the_example_trains_under_both_optimizers(tmp_path):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    line = (tmp_path / "sweep.yaml").read_text().splitlines()[0].removeprefix("# optuna-mn run")

    for total, name in enumerate(["adam", "sgd"], 1):
        code, output = run(f"{line} --trials {total} --first optimizer={name}", tmp_path)
        assert code == 0, output

    trials = trials_in(tmp_path)
    assert states(trials) == ["COMPLETE"] * 2
    assert [sorted(trial.params) for trial in trials] == [
        ["lr", "optimizer"],
        ["lr", "momentum", "optimizer"],
    ]
