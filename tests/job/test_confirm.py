"""`study.confirm`, in a job and on a `Cluster`."""

import functools
import importlib
import os
import random
import sys
from pathlib import Path

import optuna
import pytest
from harness.jobs import states, stored_trials
from scipy import stats

import optuna_mn


@pytest.fixture
def alone(launcher):
    return lambda script: launcher("mpich")(script, 1)


def luck(seed):
    return random.Random(seed).gauss(0, 0.01)


def noisy(trial, comm):
    x = trial.suggest_float("x", 0, 9)
    return x + luck(trial.seed) + luck(f"{trial.seed} {x}")


def searched(me, points, objective=noisy, **arguments):
    study = me.study(**arguments)
    for x in points:
        study.enqueue_trial({"x": x})
    study.optimize(objective, len(points) + ("baseline" in arguments), catch=ArithmeticError)
    return study


def runs_of(job):
    return stored_trials(f"sqlite:///{job.folder}/study.db", "test-confirm")


def test_the_best_trials_and_the_baseline_get_the_same_new_seeds(either_mode):
    def script(me):
        def train(trial, comm):
            value = noisy(trial, comm)
            trial.report(99, 0)
            facts = {"seed": str(trial.seed), "size": trial.world_size, "is_good": True}
            for key, fact in (facts | {"twice": 2 * value}).items():
                trial.set_user_attr(key, fact)
            (trial.checkpoint_dir / "value").write_text(repr(value))
            if trial.study.user_attrs.get("has_searched"):
                assert not trial.should_prune()
                study.stop()
                trial.study.stop()
            return value

        study = me.study(
            ranks_per_trial=1,
            baseline={"x": 8},
            pruner=optuna.pruners.ThresholdPruner(upper=1),
            checkpoint_dir="saved",
            keep_checkpoints=2,
        )
        for x in (5, 1.001, 1):
            study.enqueue_trial({"x": x})
        study.optimize(train, 4)
        study.set_user_attr("has_searched", True)
        result = study.confirm(train, 2, seeds=3)
        return result, str(result), study.trials

    job = either_mode(script, 2)

    result, table, trials = job.value
    runs, seeds = runs_of(job), {int(run.user_attrs["seed"]) for run in runs_of(job)}
    assert (len(trials), states(runs)) == (4, ["COMPLETE"] * 9)
    assert len(seeds) == 3 and seeds.isdisjoint(int(t.user_attrs["seed"]) for t in trials)
    assert {row.number for row in result.rows[:2]} == {2, 3}
    assert [row.mean for row in result.rows] == sorted(row.mean for row in result.rows)
    assert [row.clearly_worse for row in result.rows] == [False, False, True]
    for row in result.rows:
        x, trial = row.params["x"], trials[row.number]
        assert (row.params, row.search_value) == (trial.params, trial.value)
        assert set(row.values) == {x + luck(seed) + luck(f"{seed} {x}") for seed in seeds}
        interval = stats.t.interval(0.95, 2, row.mean, stats.sem(row.values))
        assert row.interval == pytest.approx(interval)
        assert row.metrics.keys() == {"size", "twice"}
        assert row.metrics["twice"].interval == pytest.approx([2 * end for end in interval])
        assert row.metrics["size"].values == [1] * 3
        assert (row.checkpoint_dir / "value").read_text() == repr(min(row.values))
    kept = set(job.folder.glob("saved/test-confirm-*/trial-*"))
    assert kept == {row.checkpoint_dir for row in result.rows}
    assert len(list(job.folder.glob("saved/*/trial-*"))) == 3 + 3
    assert len({str(run.system_attrs["optuna_mn:placement"][0]["hosts"]) for run in runs}) == 2
    assert table.splitlines()[3].startswith("0 (baseline)")
    assert table.count(" ± ") == 6
    assert "other code" not in job.output and "No trial is run" not in job.output


def test_maximising_with_fewer_trials_than_top_and_a_baseline_that_is_the_best(job_or_cluster):
    def script(me):
        study = searched(me, [1], direction="maximize", baseline={"x": 8}, storage=None)
        return [(r.number, r.is_baseline, r.clearly_worse) for r in study.confirm(noisy, 5).rows]

    job = job_or_cluster(script, 2)

    assert job.value == [(0, True, False), (1, False, True)]
    assert job.output.count("Only 2 trial(s) are complete") == 1
    assert job.output.count("finished with value") == 2 + 10


def test_a_later_call_runs_only_what_is_missing_and_mixes_in_no_other_function(either_mode):
    def script(me):
        calls = []

        def train(trial, comm, more=0):
            calls.append(trial.number)
            return noisy(trial, comm) + more

        study = searched(me, [1, 2], train)
        first = study.confirm(train, seeds=1)
        assert study.confirm(train, seeds=1) == first
        wider = study.confirm(train, 2, seeds=2)
        return first, wider, study.confirm(functools.partial(train, more=100), seeds=2)

    job = either_mode(script, 2)

    first, wider, longer = job.value
    assert states(runs_of(job)) == ["COMPLETE"] * (1 + 3 + 2)
    assert first.rows[0].interval is None and "A single run gives no interval" in str(first)
    assert wider.rows[0].values[:1] == first.rows[0].values
    assert longer.rows[0].values == [value + 100 for value in wider.rows[0].values]


def test_runs_of_an_edited_module_are_done_again_and_not_mixed_in(mpi_cluster):
    def script(me):
        def train(trial, comm):
            return importlib.import_module("recipe").MORE + noisy(trial, comm)

        def edit_before_run_3(trial):
            if trial.number == 3:
                Path("recipe.py").write_text("MORE = 1000")
            return 1

        sys.path.insert(0, os.getcwd())
        Path("recipe.py").write_text("MORE = 0")
        cluster = me.cluster(reuse_workers=False)
        study = searched(me, [1], comm=cluster, ranks_per_trial=edit_before_run_3)
        results = [study.confirm(train, seeds=2)]
        Path("recipe.py").write_text("MORE = 100")
        results += [study.confirm(train, seeds=2), study.confirm(train, seeds=2)]
        Path("recipe.py").write_text("MORE = 0")
        results.append(study.confirm(train, seeds=2))
        sys.path.pop(0)
        return [([round(v) for v in r.rows[0].values], r.rows[0].missing) for r in results]

    job = mpi_cluster(script, 1)

    assert job.value == [([1, 1], 0), ([1001], 1), ([1001, 1001], 0), ([1, 1], 0)]
    assert len(runs_of(job)) == 5


def test_failed_runs_are_counted_are_not_repeated_and_cost_the_first_place(either_mode):
    def script(me):
        def fragile(trial, comm):
            value = noisy(trial, comm)
            if trial.number == 2:
                raise OverflowError("The loss has diverged.")
            return value

        study = searched(me, [1, 2])
        with pytest.raises(OverflowError):
            study.confirm(fragile, 2, seeds=3)
        return study.confirm(fragile, 2, seeds=3, catch=OverflowError)

    job = either_mode(script, 2)

    steady, fragile = job.value.rows
    assert (steady.number, len(steady.values), len(fragile.values)) == (1, 3, 2)
    assert fragile.failures == {2: "OverflowError: The loss has diverged."}
    assert "2, 1 failed" in str(job.value) and "fails more often" in str(job.value)
    assert len(runs_of(job)) == 6


def test_runs_are_done_again_if_all_had_failed_or_one_was_interrupted(alone):
    def script(me):
        def train(trial, comm):
            if trial.number == 2:
                raise KeyboardInterrupt
            return noisy(trial, comm) + float(Path("data").read_text())

        study = searched(me, [1], storage=None)
        broken = study.confirm(train, seeds=2, catch=OSError)
        Path("data").write_text("0")
        with pytest.raises(KeyboardInterrupt):
            study.confirm(train, seeds=2)
        return broken, study.confirm(train, seeds=2)

    broken, mended = alone(script).value

    assert (broken.rows[0].values, len(broken.rows[0].failures)) == ([], 2)
    assert (len(mended.rows[0].values), mended.rows[0].failures) == (2, {})


def test_waiting_runs_of_another_function_are_left_to_it(alone):
    def script(me):
        study = searched(me, [1])
        unstarted = study.confirm(lambda trial, comm: 100, seeds=3, timeout=0)
        return unstarted, study.confirm(noisy, seeds=2)

    job = alone(script)

    unstarted, result = job.value
    assert "3 run(s) are missing" in str(unstarted)
    assert result.rows[0].mean == pytest.approx(1, abs=0.1)
    assert states(runs_of(job)) == ["WAITING"] * 3 + ["COMPLETE"] * 2


def test_a_seed_that_is_not_used_gives_no_interval_and_no_verdict(alone):
    def script(me):
        return searched(me, [1, 2]).confirm(lambda t, comm: t.suggest_float("x", 0, 9), 2, seeds=3)

    result = alone(script).value

    assert [(row.mean, row.interval, row.clearly_worse) for row in result.rows] == [
        (1, None, False),
        (2, None, False),
    ]
    assert "The seed was not used" in str(result) and "±" not in str(result)


def test_a_finalist_keeps_its_value_outside_a_narrowed_range(alone):
    def script(me):
        return searched(me, [7]).confirm(lambda t, comm: t.suggest_float("x", 0, 1), seeds=1)

    assert alone(script).value.rows[0].values == [7]


def test_a_parameter_that_a_finalist_lacks_is_never_sampled(either_mode):
    def script(me):
        searched(me, [1]).confirm(lambda trial, comm: trial.suggest_float("y", 0, 1))

    error = either_mode(script, 2).error

    assert error.type == "ValueError"
    assert "asks for the parameter 'y', but trial 0 has only ['x']" in error.message


def test_each_run_has_its_trials_size_whatever_the_study_is_opened_with(mpi_cluster):
    def script(me):
        def size(trial):
            return trial.suggest_int("ranks", 1, 2)

        def train(trial, comm):
            return trial.world_size + trial.params.get("ranks", 0) / 10

        study = me.study(ranks_per_trial=size)
        for ranks in (1, 2):
            study.enqueue_trial({"ranks": ranks})
        study.optimize(train, 2)
        sized = study.confirm(train, 2, seeds=1)
        fixed = me.study(load_if_exists=True).confirm(lambda t, comm: t.world_size, 2, seeds=1)
        with pytest.raises(ValueError, match=r"Trial 1 had 2 rank.* cannot hold that"):
            me.study(load_if_exists=True, comm=me.cluster(ranks=1)).confirm(train, 2)
        return [row.mean for row in sized.rows + fixed.rows]

    assert mpi_cluster(script, 2).value == [1.1, 2.2, 1, 2]


def test_bad_input_is_refused_on_every_rank_before_anything_is_stored(launcher):
    def script(me):
        def refusal(study, *arguments, **options):
            with pytest.raises((TypeError, ValueError)) as raised:
                study.confirm(*arguments, **options)
            return str(raised.value)

        study, command = searched(me, [1]), optuna_mn.Command(list, metric="loss")
        messages = [
            refusal(study, noisy, 0),
            refusal(study, noisy, seeds=2.5),
            refusal(study, noisy, seeds=10**9),
            refusal(study, noisy, trial_timeout=-1),
            refusal(study, lambda trial: 0),
            refusal(study, command),
            refusal(me.study(load_if_exists=True, ranks_per_trial=1), noisy),
            refusal(me.study(study_name="empty"), noisy),
            refusal(me.study(study_name="two", directions=["minimize"] * 2), noisy),
        ]
        assert optuna.get_all_study_names(me.url) == ["test", "empty", "two"]
        searched(me, [3], study_name="test-confirm")
        return [*messages, refusal(study, noisy)]

    job = launcher("mpich")(script, 2)

    causes = [
        "`top` must",
        "`seeds` must",
        "limit of 5000 runs",
        "`trial_timeout`",
        "(trial, comm)",
    ]
    causes += ["needs a study on a `Cluster`", "`ranks_per_trial=2`", "has none", "one objective"]
    for cause, message in zip([*causes, "trials of its own"], job.value, strict=True):
        assert cause in message
    assert [run.params for run in runs_of(job)] == [{"x": 3}]


def test_a_study_with_no_name_given_is_never_that_of_the_runs(alone):
    def script(me):
        searched(me, [1]).confirm(noisy, seeds=1)
        return optuna_mn.load_study(study_name=None, storage=me.url).study_name

    assert alone(script).value == "test"


def test_the_drop_in_confirms_too(launcher):
    def script(me):
        me.study()
        study = optuna_mn.ChainerMNStudy(
            optuna.load_study(study_name="test", storage=me.url), me.comm
        )
        study.optimize(noisy, 2)
        result = study.confirm(noisy, seeds=2)
        return result.rows[0].number == study.best_trial.number, len(result.rows[0].values)

    assert launcher("mpich")(script, 2).value == (True, 2)
