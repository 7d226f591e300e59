"""`--pruner` and `--prune-after`."""

import argparse

import optuna
import pytest
from harness.commands import run, trials_in, write
from harness.jobs import states

from optuna_mn._cli.run import pruning

WARNING = "at its first report, which is often of an untrained model"


def pruned_at(name, after):
    """The report at which a hopeless trial is pruned, after many good ones."""
    options = argparse.Namespace(pruner=name, prune_after=after, goals=["y"], brackets=None)
    study = optuna.create_study(study_name="fixed", pruner=pruning.make_pruner(options))
    for value in [*[0] * 20, 1]:
        trial = study.ask()
        for count in range(1, 11):
            trial.report(value, count)
            if trial.should_prune():
                return count
        study.tell(trial, value)
    return None


@pytest.mark.parametrize(
    ("name", "after", "report"),
    [
        ("none", None, None),
        ("auto", None, 2),
        ("median", None, 1),
        ("halving", None, 1),
        *((name, 9, 9) for name in ("auto", "median", "halving", "hyperband")),
    ],
)
def test_prune_after_holds_every_pruner_back(name, after, report):
    assert pruned_at(name, after) == report


def test_hyperband_keeps_its_class_so_that_samplers_see_its_brackets():
    options = argparse.Namespace(pruner="hyperband", prune_after=3, goals=["y"], brackets=None)

    assert isinstance(pruning.make_pruner(options), optuna.pruners.HyperbandPruner)


@pytest.mark.parametrize(
    ("options", "reports", "warnings"),
    [
        ("--pruner median", 1, 1),
        ("--pruner median --prune-after 3", 3, 0),
        ("--pruner auto", 2, 0),
        pytest.param("--pruner halving", 1, 1, marks=pytest.mark.extended),
    ],
)
def test_a_search_says_once_that_it_has_pruned_at_a_first_report(
    tmp_path, options, reports, warnings
):
    program = """
        for step in 1 2 3; do echo "step=$step score=$(( $1 < 5 ))"; done
        [ $1 -lt 5 ] || sleep 600
    """
    write(tmp_path, "train.sh", program)
    line = f"--ranks 1 --trials 7 --maximize score --step step {options}"

    code, output = run(f"{line} -- sh train.sh {{trial}} {{x~uniform(0,1)}}", tmp_path)

    trials = trials_in(tmp_path)
    assert (code, states(trials)) == (0, ["COMPLETE"] * 5 + ["PRUNED"] * 2), output
    assert [len(trial.intermediate_values) for trial in trials[5:]] == [reports] * 2
    assert output.count(WARNING) == output.count("--prune-after N") == warnings


def test_a_leader_that_diverges_does_not_have_the_others_pruned(tmp_path):
    program = """
        if [ "$1" = 0 ]; then printf 'loss %s\\n' 1 0.1 0.1 0.1 nan; exit; fi
        for epoch in 1 2 3 4 5; do echo "loss $((10 + $1 - epoch))"; sleep 0.2; done
    """
    write(tmp_path, "train.sh", program)
    line = "--ranks 1 --trials 1 --minimize loss --pruner auto"

    code, output = run(f"{line} -- sh train.sh {{trial}} {{x~uniform(0,1)}}", tmp_path)

    assert (code, states(trials_in(tmp_path))) == (0, ["FAIL", "COMPLETE"]), output
