"""The plot of slots against time, and the share of slot time."""

import datetime

import optuna
import pytest
from harness.jobs import states
from harness.records import recorded_study

import optuna_mn

BEGAN = 1_700_000_000


def bars_of(figure):
    return {
        trace.name: [
            (row, round(start), round(start + length), *filter(None, [text]))
            for row, start, length, text in zip(
                trace.y, trace.base, trace.x, trace.text, strict=True
            )
        ]
        for trace in figure.data
    }


def plot_of(*trials):
    """Each trial is on slot 0 of one host, in a job that is given by its beginning and size."""
    study = optuna.create_study(study_name="made up")
    for (began, slots), start, end, more in trials:
        stretch = {"start": BEGAN + start, "end": None, "hosts": {"n1": [0]}}
        stretch |= {"period": [BEGAN + began, slots]} | more
        failure = {"optuna_mn:failure": {"type": "HeartbeatLapsed", "interrupted": True}}
        trial = optuna.create_trial(
            state=optuna.trial.TrialState["COMPLETE" if end else "FAIL"],
            value=0 if end else None,
            user_attrs={} if end else failure,
            system_attrs={"optuna_mn:placement": [stretch]},
        )
        trial.datetime_complete = datetime.datetime.fromtimestamp(BEGAN + (end or 1e6))
        study.add_trial(trial)
    return optuna_mn.plot_allocation(study)


def test_the_plot_has_a_numbered_bar_for_each_slot_of_each_stretch():
    figure = optuna_mn.plot_allocation(recorded_study())

    assert bars_of(figure) == {
        "Idle": [("n1:0", 0, 10), ("n1:1", 0, 10)],
        "Complete": [("n1:0", 0, 4, "0"), ("n1:0", 6, 10, "0"), ("n1:1", 6, 10, "0")],
        "Fail": [("n1:1", 1, 4, "1")],
    }
    assert figure.layout.title.text == "plain: 75% in trials"


def test_jobs_on_one_host_have_rows_of_their_own_and_the_time_between_jobs_is_blank():
    startup = {"startup": [BEGAN + 1, BEGAN + 3]}
    figure = plot_of(((0, 1), 4, 10, startup), ((5, 1), 6, 15, {}), ((100, 1), 100, 110, {}))

    one, two = "n1:0 (job 1)", "n1:0 (job 2)"
    assert bars_of(figure) == {
        "Idle": [(one, 0, 10), (one, 100, 110), (two, 5, 15)],
        "Starting workers": [(one, 1, 3)],
        "Complete": [(one, 4, 10, "0"), (one, 100, 110, "2"), (two, 6, 15, "1")],
    }
    assert figure.layout.title.text == "made up: 83% in trials"


def test_a_slot_that_no_trial_used_is_drawn_idle():
    figure = plot_of(((0, 2), 0, 10, {}))

    assert bars_of(figure)["Idle"] == [("n1:0", 0, 10), ("never used:0", 0, 10)]
    assert figure.layout.title.text == "made up: 50% in trials"


def test_a_killed_jobs_trial_lasts_as_long_as_the_job_is_known_to_have_run():
    figure = plot_of(((0, 2), 0, 10, {"hosts": {"n1": [1]}}), ((0, 2), 5, None, {}))

    assert bars_of(figure)["Interrupted"] == [("n1:0", 5, 10, "1")]
    assert figure.layout.title.text == "made up: 75% in trials"


def test_short_trials_are_told_apart_by_shade_and_have_no_outline():
    figure = plot_of(*(((0, 1), 60 * n, 60 * n + 60, {}) for n in range(500)))

    marker = figure.data[-1].marker
    assert (marker.line.width, len(set(marker.color[::2])), len(set(marker.color))) == (0, 1, 2)
    assert figure.layout.xaxis.title.text.startswith("Hours")
    assert sum(figure.data[-1].x) == pytest.approx(500 / 60)


def test_the_users_text_stays_text_in_the_plot():
    markup = "</script><a href='x'>$a$</a>"
    figure = optuna_mn.plot_allocation(recorded_study(markup, failure=markup))

    texts = [figure.layout.title.text, *(text for trace in figure.data for text in trace.hovertext)]
    assert [set("<>$") & set(text.replace("<br>", "")) for text in texts] == [set()] * 7
    assert "&lt;/script&gt;" in texts[-1]


def test_a_study_with_no_records_gives_an_empty_plot_that_says_so():
    study = optuna.create_study()
    study.optimize(lambda trial: 0, 1)

    figure = optuna_mn.plot_allocation(study)

    assert (figure.data, states(study.trials)) == ((), ["COMPLETE"])
    assert "no trial has a record" in figure.layout.title.text
