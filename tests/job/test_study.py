"""The study object: its snapshot, its writes, and Optuna's tools."""

import pickle
import socket
import sys
import time

import optuna
import psutil
import pytest
from harness import processes
from harness.postgres import PASSWORD, with_driver

import optuna_mn


def parabola(trial, comm=None):
    return (trial.suggest_float("x", -1, 1) - trial.suggest_float("y", 0, 0.1)) ** 2


def test_importing_loads_no_framework_and_no_mpi(tmp_path):
    heavy = "{'mpi4py.MPI', 'torch', 'chainer', 'lightning'}"
    script = f"import sys, optuna_mn; print(sorted({heavy} & set(sys.modules)))"

    assert processes.run([sys.executable, "-c", script], tmp_path) == (0, "[]\n")


def test_a_script_runs_without_a_launcher(launcher):
    def script(me):
        study = optuna_mn.create_study()
        study.optimize(parabola, 2)
        return study.rank, study.comm.size, len(study.trials)

    assert launcher("alone").to_the_end(script, 1).value == (0, 1, 2)


def test_ranks_and_what_is_wrapped(launch):
    def script(me):
        study = me.study()
        return study.rank, study.local_rank, study.comm is me.comm, type(study.delegate).__name__

    assert launch(script).values == [
        (0, 0, True, "Study"),
        (1, 1, True, "NoneType"),
        (2, 2, True, "NoneType"),
    ]


@pytest.mark.parametrize("who", [{0}, {0, 1, 2}], ids=str)
def test_writes_act_once_and_show_at_once(launch, who):
    def script(me):
        study = me.study()
        if me.rank in who:
            study.enqueue_trial({"x": 0.5})
            study.enqueue_trial({"x": 0.5}, skip_if_exists=True)
            study.add_trial(optuna.create_trial(value=-1.0))
            study.set_user_attr("shape", (1, 2))
            study.sampler = optuna.samplers.PartialFixedSampler({"y": 0.0}, study.sampler)
            me.note((len(study.trials), study.best_value, study.user_attrs))
        study.optimize(parabola, 1)
        return [t.value for t in study.trials], study.user_attrs

    job = launch(script)

    assert job.value == ([0.25, -1.0], {"shape": [1, 2]})
    assert job.notes == [[(2, -1.0, {"shape": [1, 2]})] * (rank in who) for rank in range(3)]


def test_a_write_inside_a_trial_acts_once(launch):
    def script(me):
        def objective(trial, comm):
            if trial.number == 0:
                trial.study.enqueue_trial({"x": 0.25})
                trial.study.set_user_attr("seen", len(trial.study.trials))
            return trial.suggest_float("x", 0, 1)

        study = me.study()
        study.optimize(objective, 3)
        return [t.value == 0.25 for t in study.trials], study.user_attrs

    assert launch(script).value == ([False, True, False], {"seen": 2})


def test_ask_and_tell_are_for_rank_0(mpich):
    job = mpich(lambda me: me.study().ask().number)

    assert job.returned == {0: 0}
    assert [job.raised[rank].message[:19] for rank in (1, 2)] == ["`ask` is for rank 0"] * 2


def test_a_users_study_is_wrapped_and_left_as_it_was(launch):
    def script(me):
        own = optuna.create_study(storage=me.url) if me.rank == 0 else None
        before = dict(vars(own)) if own else None
        study = optuna_mn.MultiNodeStudy(own, me.comm)
        study.optimize(parabola, 3)
        if own:
            assert vars(own) == before
            assert own.trials == study.trials
            own.optimize(parabola, 1)
        study.optimize(parabola, 1)
        return len(study.trials)

    assert launch(script).value == 5


def test_the_snapshot_is_refreshed_when_optimize_raises(launch):
    def script(me):
        study = me.study()
        with pytest.raises(ZeroDivisionError):
            study.optimize(lambda trial, comm: 1 / (1 - trial.number), 3)
        return [t.state.name for t in study.trials]

    assert launch(script).value == ["COMPLETE", "FAIL"]


def test_only_rank_0_connects_and_all_read_the_finished_study(launch, server, database):
    port = server.port

    def script(me):
        def connections():
            own = psutil.Process().net_connections()
            return sum(bool(c.raddr) and c.raddr.port == port for c in own)

        def objective(trial, comm):
            me.note(connections() > before)
            return parabola(trial)

        class SlowToStore(optuna.samplers.RandomSampler):
            def after_trial(self, *args):
                time.sleep(0.3)

        before = connections() if me.rank else 0
        study = me.study(storage=database if me.rank == 0 else None, sampler=SlowToStore())
        study.optimize(objective, 2)
        assert PASSWORD.encode() not in pickle.dumps(study._storage.get_all_trials(study._study_id))
        return [t.state.name for t in study.trials], study.best_params

    job = launch(script)

    assert job.value[0] == ["COMPLETE"] * 2
    assert job.notes == [[True, True], [False, False], [False, False]]
    assert PASSWORD not in job.output


def test_ranks_branch_alike_while_another_worker_writes(mpich, database):
    def script(me):
        study = me.study(storage=database)
        study.add_trial(optuna.create_trial(value=0.0))
        url = with_driver(database)
        other = optuna.load_study(study_name="test", storage=url)

        def objective(trial, comm):
            # Each rank reads after one more write than the rank before it.
            for turn in range(me.size):
                if turn == me.rank:
                    other.add_trial(optuna.create_trial(value=other.best_value - 1))
                    me.note(study.best_value)
                comm.barrier()
            return 1

        study.optimize(objective, 3)
        return study.best_value

    job = mpich(script)

    assert job.notes == [[0, -3, -6]] * 3
    assert job.value == -9


def test_optunas_tools_take_the_study_as_it_is(mpich):
    def script(me):
        study = me.study(sampler=optuna.samplers.RandomSampler(0))
        study.set_metric_names(["loss"])
        study.optimize(parabola, 20)
        figure = optuna.visualization.plot_optimization_history(study)
        importances = optuna.importance.get_param_importances(study)
        return len(figure.data[0].x), next(iter(importances)), list(study.trials_dataframe())[:2]

    assert mpich(script, 2).value == (20, "x", ["number", "value_loss"])


def test_a_pickled_study_is_a_plain_one_without_the_url(mpich):
    def script(me):
        pickles = []
        study = me.study()
        study.optimize(parabola, 2, callbacks=[lambda live, _: pickles.append(pickle.dumps(live))])
        assert [len(pickle.loads(each).trials) for each in pickles] == [2, 2] * (me.rank == 0)
        assert b"sqlite" not in pickle.dumps(study)
        copy = pickle.loads(pickle.dumps(study))
        return type(copy), copy.best_params == study.best_params

    assert mpich(script).value == (optuna.Study, True)


def test_a_sub_communicator_runs_its_own_study(either_mpi):
    def script(me):
        half = me.comm.Split(me.rank == 2)
        study = optuna_mn.create_study(comm=half)
        study.optimize(lambda trial, comm: comm.allreduce(1), 2)
        half.Free()
        return study.rank, study.best_value

    assert either_mpi(script).values == [(0, 2), (1, 2), (0, 1)]


def test_local_rank_counts_within_each_host(mpich):
    def script(me):
        comm = me.comm.Dup()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: "aba"[me.rank])
            return optuna_mn.create_study(comm=comm).local_rank

    assert mpich(script).values == [0, 0, 1]


def test_an_artifact_is_uploaded_to_the_study_from_inside_a_trial(mpich):
    def script(me):
        def objective(trial, comm):
            artifact = None
            if me.rank == 0:
                artifact = optuna.artifacts.upload_artifact(
                    artifact_store=store, file_path=__file__, study_or_trial=trial.study
                )
            trial.set_user_attr("artifact", artifact)
            return 0

        store, study = optuna.artifacts.FileSystemArtifactStore(me.folder), me.study()
        study.optimize(objective, 1)
        [meta] = optuna.artifacts.get_all_artifact_meta(study)
        return meta.filename, meta.artifact_id == study.best_trial.user_attrs["artifact"]

    assert mpich(script).value == ("test_study.py", True)
