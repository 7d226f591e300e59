"""Every rank sees the trials that plain Optuna gives."""

import time

import optuna
import pytest
from harness.reference_searches import SEARCHES, mixed, two_objectives

import optuna_mn


def search(name, create, storage):
    objective, make = SEARCHES[name]
    sampler, pruner = make()
    directions = ["minimize", "maximize"] if objective is two_objectives else ["minimize"]
    study = create(
        study_name=name, storage=storage, sampler=sampler, pruner=pruner, directions=directions
    )
    if objective is mixed:
        study.enqueue_trial({"x": 0.5, "huge": 2**40 - 1}, user_attrs={"by": "hand"})
    seen = []

    def watched(trial, comm=None):
        try:
            return objective(trial)
        finally:
            seen.append((trial.number, trial.params, trial.distributions, trial.user_attrs))
            seen.append(trial.constraints)

    study.optimize(watched, n_trials=14)
    stored = [
        (t.number, t.state, t.values, t.params, t.intermediate_values, t.user_attrs, t.constraints)
        for t in study.trials
    ]
    return repr(seen), stored, [t.number for t in study.best_trials]


@pytest.fixture(scope="session")
def plain():
    return {name: search(name, optuna.create_study, None) for name in SEARCHES}


@pytest.mark.parametrize(
    ("launch", "ranks"),
    [("mpich", 1), ("mpich", 3), ("openmpi", 2), ("torch", 3)],
    indirect=["launch"],
)
def test_trials_equal_plain_optunas(launch, ranks, plain):
    job = launch(lambda me: {name: search(name, me.study, me.url) for name in SEARCHES}, ranks)

    assert job.value == plain
    for name in ("tpe-median", "random-halving", "tpe-hyperband"):
        assert {trial[1].name for trial in plain[name][1]} == {"COMPLETE", "PRUNED"}
    assert len(plain["grid"][1]) == 12


@pytest.mark.parametrize("storage", ["memory", "sqlite in memory", "journal", "postgresql"])
@pytest.mark.extended
def test_trials_are_the_same_on_every_storage(mpich, storage, plain, request):
    url = request.getfixturevalue("database") if storage == "postgresql" else None

    def script(me):
        journal = optuna.storages.journal.JournalFileBackend("journal.log")
        chosen = {
            "memory": None,
            "sqlite in memory": "sqlite://",
            "journal": optuna.storages.JournalStorage(journal),
            "postgresql": url,
        }[storage]
        return {name: search(name, me.study, chosen) for name in names}

    # It is not buffered, so it is as slow as plain Optuna.
    names = ["tpe-median"] if storage == "sqlite in memory" else SEARCHES

    assert mpich(script, 2).value == {name: plain[name] for name in names}


def test_rank_0s_arguments_count_and_one_warning_says_so(job_or_cluster):
    def script(me):
        def objective(trial, comm):
            x = trial.suggest_int("x", 10 * me.rank, 10 * me.rank + 5)
            trial.set_user_attr(f"from-{me.rank}", me.rank)
            trial.report(me.rank, step=me.rank)
            return x + me.rank

        study = me.study()
        study.optimize(objective, 3)
        return [
            (t.value - t.params["x"], t.user_attrs, t.intermediate_values) for t in study.trials
        ]

    job = job_or_cluster(script)

    assert job.value == [(0, {"from-0": 0}, {0: 0.0})] * 3
    assert job.output.count("optuna_mn.mean") == 1


def test_equal_values_none_and_nan_give_no_warning(job_or_cluster):
    def script(me):
        def objective(trial, comm):
            trial.report(float("nan"), 0)
            trial.report([2, 2.0, None][me.rank], 1)
            return 1.0 if me.rank == 0 else None

        me.study().optimize(objective, 2)

    job = job_or_cluster(script)

    assert job.states == ["COMPLETE"] * 2
    assert "optuna_mn.mean" not in job.output


def test_an_error_in_the_answer_can_be_caught_on_every_rank(job_or_cluster):
    def script(me):
        def objective(trial, comm):
            with pytest.raises(ValueError, match="low"):
                trial.suggest_float("x", 1, 0)
            with pytest.raises(TypeError, match="'array' cannot be stored"):
                trial.set_user_attr("array", {1, 2})
            with pytest.raises(TypeError, match="'code' cannot be sent"):
                trial.set_user_attr("code", lambda: 0)
            return len(trial.user_attrs)

        study = me.study()
        study.optimize(objective, 1)
        return study.best_value, study.trials[0].user_attrs

    assert job_or_cluster(script).value == (0, {})


def test_properties_can_be_read_by_one_rank_alone(job_or_cluster):
    def script(me):
        def objective(trial, comm):
            trial.suggest_int("n", 4, 4)
            if me.rank == 2:
                me.note((trial.number, trial.params, trial.study is study, len(study.trials)))
                me.note(trial.datetime_start == study.trials[-1].datetime_start)
            return 0

        study = me.study()
        study.optimize(objective, 1)

    assert job_or_cluster(script).notes == [[], [], [(0, {"n": 4}, True, 1), True]]


@pytest.mark.parametrize("who", [{0}, {2}, {0, 1, 2}], ids=str)
@pytest.mark.on_a_cluster_only_with(who={2})
def test_stop(job_or_cluster, who):
    def script(me):
        def objective(trial, comm):
            if trial.number == 2 and me.rank in who:
                trial.study.stop()
            return 0

        study = me.study()
        study.optimize(objective, 10)
        stopped_at = len(study.trials)
        study.optimize(objective, 2)
        return stopped_at, len(study.trials)

    assert job_or_cluster(script).value == (3, 5)


def test_timeout_is_decided_once(launch):
    def script(me):
        def objective(trial, comm):
            time.sleep(0.1)
            me.note(trial.number)
            return 0

        study = me.study()
        study.optimize(objective, timeout=0.5 * (me.rank + 1))
        return list(range(len(study.trials)))

    job = launch(script)

    assert job.notes == [job.value] * 3
    assert len(job.value) <= 5


def test_callbacks_logs_and_the_progress_bar_appear_once(job_or_cluster):
    def script(me):
        def callback(live, trial):
            me.note((trial.number, trial.state.name, live.best_value, study.best_value))

        study = me.study(direction="maximize")
        callbacks = [callback, optuna.study.MaxTrialsCallback(2)]
        study.optimize(lambda t, comm: t.number, 5, callbacks=callbacks, show_progress_bar=True)
        return len(study.trials)

    job = job_or_cluster(script)

    assert job.value == 2
    assert job.notes == [[(0, "COMPLETE", 0, 0), (1, "COMPLETE", 1, 1)], [], []]
    assert job.output.count("Trial 1 finished with value: 1.0") == 1
    assert job.output.count("A new study created") == 1
    assert "2/5" in job.output


def test_a_trial_can_be_shared_for_ask_and_tell(launch):
    def script(me):
        study = me.study()
        real = study.ask() if study.rank == 0 else None
        x = optuna_mn.MultiNodeTrial(real, me.comm).suggest_float("x", 0, 1)
        if study.rank == 0:
            study.tell(real, x)
            me.note(study.best_value == x)
        study.optimize(lambda trial, comm: 2, 0)
        return x, study.best_value

    job = launch(script)

    assert job.value[0] == job.value[1]
    assert job.notes[0] == [True]
    assert "Warning" not in job.output
