"""The trial works wherever Optuna's does: in helpers, in callbacks, and inside a model."""

import copy
import http.client
import importlib
import inspect
import json
import pickle
import socket
import sys
import warnings

import optuna
import pytest
from harness import processes
from harness.postgres import free_port
from optuna.artifacts import FileSystemArtifactStore, get_all_artifact_meta, upload_artifact
from optuna.exceptions import UpdateFinishedTrialError

import optuna_mn


def upload(trial, folder):
    store = FileSystemArtifactStore(folder)
    return upload_artifact(artifact_store=store, file_path=__file__, study_or_trial=trial)


def test_helpers_work_on_the_first_rank_and_say_so_on_another(either_mode):
    def script(me):
        def objective(trial, comm):
            warnings.simplefilter("ignore", FutureWarning)
            from optuna.terminator import report_cross_validation_scores as report_scores

            if comm.rank == 0:
                report_scores(trial, [0.25, 0.75])
                artifact = upload(trial, me.folder / "artifacts")
                me.note([meta.artifact_id == artifact for meta in get_all_artifact_meta(trial)])
            else:
                with pytest.raises(ValueError, match="this is rank 1 of trial 0"):
                    report_scores(trial, [0.25, 0.75])
                with pytest.raises(ValueError, match="on the trial's rank 0 alone"):
                    upload(trial, me.folder / "artifacts")
                me.note("refused")
            return trial.suggest_float("x", 0, 1)

        (me.folder / "artifacts").mkdir(exist_ok=True)
        study = me.study()
        study.optimize(objective, 1)
        return sorted(key.partition(":")[0] for key in study.best_trial.system_attrs)

    job = either_mode(script, 2)

    assert {"artifacts", "terminator"} <= set(job.value)
    assert job.notes == [[[True]], ["refused"]]
    assert job.trials[0].system_attrs["terminator:cv_scores"] == [0.25, 0.75]
    assert len(list((job.folder / "artifacts").iterdir())) == 1


def test_each_groups_first_rank_may_upload(mpich):
    def script(me):
        def objective(trial, comm):
            (me.folder / f"group-{me.rank}").touch()
            me.wait_for(f"group-{1 - me.rank}")
            upload(trial, me.folder)
            return 0

        study = me.study(ranks_per_trial=1)
        study.optimize(objective, 2)
        return [sum(key.startswith("artifacts:") for key in t.system_attrs) for t in study.trials]

    assert mpich(script, 2).value == [1, 1]


def test_a_copy_is_the_trial_and_a_pickle_is_a_record(either_mode):
    def script(me):
        def objective(trial, comm):
            model = {"trial": trial}
            assert copy.copy(trial) is copy.deepcopy(model)["trial"] is trial
            copy.deepcopy(model)["trial"].suggest_int("width", 4, 4)
            trial.set_user_attr("data", "digits")
            trial.set_constraint("memory", -1)
            me.note((pickle.dumps(model), sorted(dict(inspect.getmembers(trial)))))
            return 0

        me.study().optimize(objective, 2)

    job = either_mode(script, 2)

    assert job.value is None
    for _, (pickled, members) in job.notes:
        record = pickle.loads(pickled)["trial"]
        assert (type(record), record.number) == (optuna.trial.FrozenTrial, 1)
        assert record.suggest_int("width", 4, 4) == record.params["width"] == 4
        assert (record.user_attrs, record.constraints) == ({"data": "digits"}, {"memory": -1})
        assert b"sqlite" not in pickled
        assert b"optuna_mn." not in pickled
        assert {"params", "study"} <= set(members)


def test_a_trial_that_has_ended_refuses_calls_and_helpers(either_mode):
    def script(me):
        def objective(trial, comm):
            if trials:
                with pytest.raises(UpdateFinishedTrialError, match="trial 0 had ended"):
                    trials[0].report(1.0, 0)
                if comm.rank == 0:
                    with pytest.raises(UpdateFinishedTrialError, match="trial 0 had ended"):
                        upload(trials[0], me.folder)
                me.note(pickle.loads(pickle.dumps(trials[0])).number)
            trials.append(trial)
            return 0

        trials = []
        me.study().optimize(objective, 2)

    job = either_mode(script, 2)

    assert (job.value, job.notes) == (None, [[0], [0]])


def test_a_trial_from_ask_has_its_folder_and_takes_helpers(mpich):
    def script(me):
        study = me.study(checkpoint_dir="saved")
        trial = optuna_mn.MultiNodeTrial(study.ask() if me.rank == 0 else None, me.comm)
        x = trial.suggest_float("x", 0, 1)
        if me.rank == 0:
            upload(trial, me.folder)
            assert len(get_all_artifact_meta(trial)) == 1
            study.tell(trial, x)
        with pytest.raises(UpdateFinishedTrialError):
            trial.report(x, 0)
        return trial.checkpoint_dir

    job = mpich(script, 2)

    assert job.states == ["COMPLETE"]
    assert job.value == job.folder / "saved" / job.trials[0].system_attrs["optuna_mn:checkpoint"]


def test_a_shared_fixed_trial_says_what_it_lacks(mpich):
    def script(me):
        trial = optuna_mn.MultiNodeTrial(optuna.trial.FixedTrial({"x": 0.5}), me.comm)
        with pytest.raises(ValueError, match=r"use `study\.rerun`"):
            _ = trial.checkpoint_dir
        with pytest.raises(ValueError, match=["made from a FixedTrial", "is rank 1"][me.rank]):
            upload(trial, me.folder)
        return trial.suggest_float("x", 0, 1), "storage" in dict(inspect.getmembers(trial))

    assert mpich(script, 2).value == (0.5, False)


def functions_of_a_study_or_trial(*modules):
    return {
        f"{module.__name__}.{name}": function
        for module in map(importlib.import_module, modules)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if not name.startswith("_")
        and {"study", "trial", "study_or_trial"} & set(inspect.signature(function).parameters)
    }


@pytest.mark.extended
def test_the_reference_names_every_function_that_takes_a_trial_or_a_study():
    parts = "artifacts importance pruners samplers search_space storages study terminator trial"
    modules = ["optuna", *(f"optuna.{part}" for part in parts.split())]
    found = functions_of_a_study_or_trial(*modules, "optuna_dashboard", "optuna_dashboard.artifact")
    reference = (processes.ROOT / "docs/reference/api.md").read_text()

    assert len(found) > 10
    assert [name for name in found if name.rpartition(".")[2] not in reference] == []


@pytest.mark.extended
def test_every_plot_and_optunas_callbacks_take_the_study(mpich):
    def script(me):
        def objective(trial, comm):
            from optuna.terminator import report_cross_validation_scores

            # Each trial is worse than the last, so the terminator stops as soon as it may.
            loss = 2 * trial.number + sum(trial.suggest_float(name, 0, 1) for name in "xy")
            trial.report(loss, 0)
            if comm.rank == 0:
                report_cross_validation_scores(trial, [loss, loss + 1])
            return loss

        from optuna import terminator

        study, two = me.study(), me.study(study_name="two", directions=["minimize"] * 2)
        stagnation = terminator.BestValueStagnationEvaluator(max_stagnation_trials=0)
        stop = terminator.TerminatorCallback(terminator.Terminator(stagnation, min_n_trials=5))
        study.optimize(objective, 9, callbacks=[optuna.study.MaxTrialsCallback(3)])
        counts = [len(study.trials)]
        study.optimize(objective, 9, callbacks=[stop])
        two.optimize(lambda trial, comm: [trial.number, -trial.number], 3)
        special = {
            "plot_pareto_front": (two,),
            "plot_hypervolume_history": (two, [9, 9]),
        }
        plots = functions_of_a_study_or_trial(
            "optuna.visualization", "optuna.visualization.matplotlib"
        )
        for name, plot in plots.items():
            options = {"improvement_evaluator": stagnation} if "terminator" in name else {}
            assert plot(*special.get(plot.__name__, (study,)), **options) is not None
        space = optuna.search_space.IntersectionSearchSpace().calculate(study)
        return [*counts, len(study.trials)], len(plots) >= 24, sorted(space)

    assert mpich(script, 2).value == ([3, 5], True, ["x", "y"])


def fetch(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        return connection.getresponse().read()
    finally:
        connection.close()


@pytest.mark.extended
def test_a_running_dashboard_shows_a_trials_artifact_and_note(either_mode):
    def script(me):
        def objective(trial, comm):
            if comm.rank == 0 and trial.number == 1:
                import optuna_dashboard
                from optuna_dashboard.artifact import get_artifact_path

                me.note(get_artifact_path(trial, upload(trial, me.folder)))
                optuna_dashboard.save_note(trial, "first")
                optuna_dashboard.save_note(trial, optuna_dashboard.get_note(trial) + " second")
            return 0

        import optuna_dashboard
        import plotly.graph_objects

        study = me.study()
        study.optimize(objective, 2)
        optuna_dashboard.save_note(study, "of the study")
        optuna_dashboard.register_user_attr_form_widgets(
            study, [optuna_dashboard.TextInputWidget(user_attr_key="comment")]
        )
        optuna_dashboard.set_objective_names(study, ["loss"])
        if me.rank == 0:
            optuna_dashboard.save_plotly_graph_object(study, plotly.graph_objects.Figure())
        return optuna_dashboard.get_note(study)

    job = either_mode(script, 2)
    assert job.value == "of the study"
    port = free_port()
    program = f"{sys.prefix}/bin/optuna-dashboard"
    line = [program, "sqlite:///study.db", "--artifact-dir", job.folder, "--port", port]
    with processes.Launched([*map(str, line), "--host", "127.0.0.1"], job.folder) as dashboard:
        processes.wait_until(lambda: "Listening" in dashboard.output)
        processes.wait_until(lambda: is_open(port))
        shown = json.loads(fetch(port, "/api/studies/1"))
        content = fetch(port, job.notes[0][0])

    names = [[each["filename"] for each in trial["artifacts"]] for trial in shown["trials"]]
    assert names == [[], ["test_trial_uses.py"]]
    assert content.startswith(b'"""The trial works')
    assert [trial["note"]["body"] for trial in shown["trials"]] == ["", "first second"]
    assert shown["note"]["body"] == "of the study"
    assert (len(shown["plotly_graph_objects"]), len(shown["form_widgets"]["widgets"])) == (1, 1)


def is_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.extended
def test_the_mlflow_callback_logs_each_trial_once_and_a_tracked_one_in_its_run(either_mode):
    def script(me):
        def callback():
            from optuna_integration import MLflowCallback

            return MLflowCallback(f"sqlite:///{me.folder}/mlflow.db")

        def train(trial, comm):
            if comm.rank == 0:
                import mlflow

                mlflow.log_metric("inside", trial.number)
            return trial.suggest_float("x", 0, 1)

        def objective(trial, comm):
            track = callback().track_in_mlflow() if comm.rank == 0 else lambda func: func
            return track(lambda trial: train(trial, comm))(trial)

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
            import mlflow

            study = me.study()
            study.optimize(objective, 2, callbacks=[callback()])
            client = mlflow.MlflowClient(f"sqlite:///{me.folder}/mlflow.db")
            runs = client.search_runs([client.get_experiment_by_name("test").experiment_id])
        return sorted((run.data.metrics["inside"], run.data.metrics["value"]) for run in runs)

    job = either_mode(script, 2)

    assert job.value == [(trial.number, trial.value) for trial in job.trials]
