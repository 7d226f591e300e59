"""What the page of `optuna-mn export` says and plots."""

import math

import numpy as np
import optuna
import pytest
from harness.exports import add, new_study, report_of
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from optuna_mn._cli.export.report import slots

X = {"x": FloatDistribution(0, 1)}
BROKEN = {"type": "KeyError", "message": "why"}
LOST = {"type": "SystemExit", "message": "cut", "interrupted": True}


def importances_in(report, heading="Importances"):
    [plot] = report[heading].plots
    names = map(str.strip, plot["layout"]["yaxis"]["ticktext"])
    return dict(zip(names, plot["data"][0]["x"], strict=True))


def edge_notes(report):
    return [line for line in report[""].text.splitlines() if "edge" in line]


def test_the_best_and_the_baseline_and_the_failures(here):
    study = new_study(direction="maximize")
    add(study, 0.5, {"x": 0.1}, ranges=X, system={"optuna_mn:first": "0"}, ran=(0, 1, 0))
    add(study, 0.9, {"x": 0.2, "y": "a"}, ranges=X, ran=(0, 2, 1, 2))
    add(study, 1.0, {"x": 0.3}, ranges=X, constraints={"memory": 1})
    for failure in (BROKEN, BROKEN, LOST):
        add(study, failure=failure)

    report = report_of(here)

    assert report[""].text.strip() == (
        "Goal: maximize value. Trials: 3 complete, 2 failed, 1 interrupted. "
        "5.00 slot hours in trials, and 8.00 in jobs."
    )
    assert report["The best trials and the baseline"].rows == [
        ["", "Best: trial 1", "Baseline: trial 0", "Trial 2 (infeasible)"],
        ["value", "0.9", "0.5", "1"],
        ["x", "0.2", "0.1", "0.3"],
        ["y", "a", "", ""],
    ]
    assert report["Failures"].rows[1::2] == [
        ["KeyError", "2", "4", "why"],
        ["SystemExit", "1", "5", "cut"],
    ]
    assert "62% of the jobs' slot time" in report["Slots"].text


@pytest.mark.parametrize("sign", [1, -1], ids=["minimize", "maximize"])
def test_the_best_value_is_plotted_against_what_all_trials_had_used_by_then(here, sign):
    study = new_study(direction="minimize" if sign > 0 else "maximize")
    add(study, 1 * sign, ran=(0, 3, 0), gpus=2)
    add(study, 5 * sign, ran=(0, 1, 1), gpus=2)
    add(study, 7 * sign, ran=(1, 2, 1), gpus=2)
    add(study, 0, state="PRUNED", ran=(0, 4, 2, 3), gpus=2)
    add(study, 0, constraints={"memory": 1})

    points = report_of(here)["The best value against GPU hours"].points()

    assert points["complete"] == [(2, 5 * sign), (4, 7 * sign), (5.5, 1 * sign)]
    assert points["best"] == [(2, 5 * sign), (5.5, 1 * sign), (6.5, 1 * sign)]


def test_pruned_infeasible_and_failed_trials_have_ranks_and_interrupted_ones_have_none(here):
    study = new_study(direction="maximize")
    for x, more in enumerate(
        [
            {"value": 8, "reports": [5, 6, 7, 8]},
            {"value": 9, "reports": [4, 5, 6, 9]},
            {"state": "PRUNED", "reports": [1, 2]},
            {"state": "PRUNED", "reports": [1, 3]},
            {"value": 99, "constraints": {"memory": 1}},
            {"failure": BROKEN, "reports": [9, 9]},
            {"state": "PRUNED", "reports": [9, math.nan]},
            {"failure": LOST},
        ]
    ):
        add(study, params={"x": x}, ranges={"x": IntDistribution(0, 9)}, **more)

    assert report_of(here)["Each parameter against rank"].points() == {
        "best": [(1, 1)],
        "complete": [(0, 2)],
        "pruned": [(3, 3), (2, 4), (6, 6.5)],
        "infeasible": [(4, 5)],
        "failed": [(5, 6.5)],
    }


def test_the_failures_of_a_call_in_which_nothing_worked_have_no_rank(here):
    study = new_study()
    add(study, None, {"x": 0.1}, ranges=X, failure=BROKEN, ran=(0, 1, 0))
    add(study, 1, {"x": 0.2}, ranges=X)

    assert report_of(here)["Each parameter against rank"].points() == {"best": [(0.2, 1)]}


@pytest.mark.parametrize("end", [optuna.TrialPruned, FloatingPointError])
def test_the_parameter_that_ends_most_trials_is_the_most_important(here, end):
    def objective(trial):
        distance = abs(math.log10(trial.suggest_float("lr", 1e-6, 1, log=True)) + 3)
        dropout = trial.suggest_float("dropout", 0, 1)
        trial.suggest_categorical("idle", ["a", "b"])
        for step in range(2):
            trial.report(max(distance, 0.6) + dropout / 100, step)
        if distance > 0.6:
            raise end
        return dropout

    study = new_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(objective, 100, catch=FloatingPointError)

    ours = importances_in(report_of(here))

    assert sum(trial.state.name == "COMPLETE" for trial in study.trials) < 25
    assert (next(iter(ours)), sum(ours.values())) == ("lr", pytest.approx(1))
    assert ours["lr"] > 0.8
    assert next(iter(optuna.importance.get_param_importances(study))) == "dropout"


def test_conditional_parameters_changed_ranges_and_a_baseline_outside_its_range(here):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1 + trial.number // 20)
        if trial.suggest_categorical("kind", ["sgd", None]):
            trial.suggest_float("momentum", 0, 1)
        trial.suggest_int("fixed", 3, 3)
        return abs(x - 0.7)

    study = new_study(sampler=optuna.samplers.RandomSampler(0))
    study.enqueue_trial({"x": -2.0})
    with pytest.warns(UserWarning, match="out of range"):
        study.optimize(objective, 60)

    report = report_of(here)

    names, plots = list(importances_in(report)), report["Each parameter against rank"]
    assert (names[0], sorted(names)) == ("x", ["kind", "momentum", "x"])
    counts = [sum(map(len, plots.points(index).values())) for index in range(3)]
    assert counts == [sum(name in trial.params for trial in study.trials) for name in names]
    assert plots.plots[0]["layout"]["xaxis"]["range"] == pytest.approx([-2.2, 3.2])
    assert plots.plots[names.index("kind")]["layout"]["xaxis"]["ticktext"] == ["sgd", "None"]


@pytest.mark.parametrize(
    ("whole", "trials", "best", "note"),
    [
        (FloatDistribution(0, 1), 60, 2, "upper edge of the range of x, which ends at 1."),
        (FloatDistribution(1e-4, 1, log=True), 60, 0, "lower edge of the range of x, which ends"),
        (IntDistribution(1, 4), 60, 9, "upper edge of the range of x, which ends at 4."),
        (FloatDistribution(1e-4, 1, log=True), 60, 0.01, None),
        (FloatDistribution(0, 1), 60, 0.7, None),
        (IntDistribution(1, 3), 15, 9, None),
        (IntDistribution(1, 2), 60, 9, None),
        (CategoricalDistribution([1, 2, 3]), 60, 9, None),
    ],
)
def test_the_note_on_the_edge_of_a_range(here, whole, trials, best, note):
    study = new_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(trials):
        trial = study.ask({"x": whole, "idle": FloatDistribution(0, 1)})
        study.tell(trial, abs(trial.params["x"] - best))

    assert [note in each for each in edge_notes(report_of(here))] == [True] * bool(note)


def test_the_edge_of_a_parameter_that_matters_less_than_another_is_noted_too(here):
    study = new_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(400):
        trial = study.ask({name: FloatDistribution(0, 1) for name in ("x", "layers", "idle")})
        study.tell(trial, abs(trial.params["x"] - 0.5) - 0.22 * trial.params["layers"])

    [note] = edge_notes(report_of(here))
    assert "upper edge of the range of layers" in note


def test_a_range_that_was_widened_has_its_new_edge(here):
    study = new_study()
    for x in np.linspace(0, 1, 60).tolist():
        add(study, abs(x - 1), {"x": x}, ranges=X)
    assert len(edge_notes(report_of(here))) == 1

    add(study, 1, {"x": 2.0}, ranges={"x": FloatDistribution(0, 3)})

    assert edge_notes(report_of(here)) == []


def test_trials_that_all_have_one_value_give_no_importances_and_no_edge(here):
    study = new_study()
    for x in np.linspace(0, 1, 60).tolist():
        add(study, 1, {"x": x}, ranges=X)

    report = report_of(here)

    assert (report["Importances"].plots, edge_notes(report)) == ([], [])


def test_each_of_several_objectives_has_its_own_ranks(here):
    study = new_study(directions=["minimize", "maximize"], sampler=optuna.samplers.RandomSampler(0))
    study.set_metric_names(["loss", "speed"])
    study.optimize(lambda t: [t.suggest_float(name, 0, 1) for name in "ab"], 60)

    report = report_of(here)

    for metric, name in (("loss", "a"), ("speed", "b")):
        assert importances_in(report, f"Importances by {metric}")[name] > 0.8
    assert [note.split(" edge")[0] for note in edge_notes(report)] == [
        "The best trials by loss lie at the lower",
        "The best trials by speed lie at the upper",
    ]
    front = report["The objectives against each other"].points()["Pareto front"]
    assert front == [tuple(trial.values) for trial in study.best_trials]


def test_values_that_are_not_finite_leave_gaps_and_huge_ones_flatten_no_curve(here):
    study = new_study()
    add(study, -math.inf, reports=[1, math.nan, math.inf, 2])
    add(study, math.inf, reports=[1e300])
    add(study, 2, reports=np.linspace(3, 2, 50).tolist())

    report = report_of(here)

    assert report["Curves"].points()["best"] == [(0, 1), (1, None), (2, None), (3, 2)]
    assert report["Curves"].plots[0]["layout"]["yaxis"]["range"][1] < 20
    assert "far beyond the rest" in report["Curves"].text
    assert report["The best trials"].rows[1] == ["value", "-inf", "2", "inf"]
    assert report["The best value against trials"].points()["complete"] == [(3, 2)]


def test_a_study_with_no_trials_says_so(here):
    new_study()

    report = report_of(here)

    assert "Trials: none yet." in report[""].text
    assert "No trial is complete yet." in report["The best trials"].text
    assert [plot for section in report.values() for plot in section.plots] == []


def test_a_large_study_is_thinned_and_the_page_says_so(here, monkeypatch):
    monkeypatch.setattr(slots, "_MOST_BARS", 100)
    study = new_study()
    for n in range(1_200):
        reports = [n] * (300 if n == 0 else 1)
        add(study, n, {"x": n / 1_200}, ranges=X, reports=reports, ran=(n, n + 1, 0))

    report = report_of(here)

    curves, ranks = report["Curves"], report["Each parameter against rank"]
    assert (len(curves.plots[0]["data"]), len(curves.points()["best"])) == (200, 200)
    assert ("200 of 1,200 curves" in curves.text, "Of a long curve" in curves.text) == (True, True)
    assert (len(ranks.points()["complete"]), ranks.points()["best"]) == (999, [(0, 1)])
    assert "1,000 of the 1,200 ranked trials" in ranks.text
    [picture] = report["Slots"].plots
    assert picture["data"][-1]["text"] == [str(n) for n in range(1_100, 1_200)]
    assert picture["layout"]["xaxis"]["range"] == [1_100, 1_200]
    assert "Only the end of the search" in report["Slots"].text


def test_the_confirmed_table_is_shown_as_text(here, mpich):
    def script(me):
        def objective(trial, comm):
            trial.suggest_categorical("kind", ["<b>&"])
            trial.suggest_categorical("api_key", ["hunter2"])
            return 0.25

        study = me.study()
        study.optimize(objective, 1)
        return study.confirm(objective, seeds=2).cells[0]

    header = mpich(script, 1).value

    section = report_of(here, "--storage sqlite:///study.db")["Confirmed with new seeds"]
    assert (section.rows[0], section.rows[1][:4]) == (header, ["0", "0.25", "0.25", "2"])
    assert "kind=<b>&, api_key=***" in section.text
    assert "The seed was not used" in section.text
