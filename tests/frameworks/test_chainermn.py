"""The drop-in for Optuna's ChainerMN integration."""

import sys
import types

import optuna
import pytest
from harness import processes
from harness.chainer_training import communicator, shared_study, train

import optuna_mn
from optuna_mn import ChainerMNStudy, ChainerMNTrial


def test_an_old_script_runs_and_gets_plain_optunas_trials(either_mpi):
    def objective(trial, comm=None):
        old = comm is not None
        x = trial.suggest_uniform("x", 0, 1) + trial.suggest_loguniform("y", 1, 2)
        x += trial.suggest_discrete_uniform("z", 0, 1, 0.5)
        return x + (
            trial.suggest_int("n", 0, 8, 2, False) if old else trial.suggest_int("n", 0, 8, step=2)
        )

    def script(me):
        own = shared_study(me)
        study = ChainerMNStudy(own, types.SimpleNamespace(mpi_comm=me.comm))
        study.sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=2)
        study.extra = me.rank
        study.optimize(objective, 5, None, (ValueError,))
        assert (study.delegate, own.extra, study.extra) == (own, me.rank, me.rank)
        assert own.sampler is study.sampler
        assert isinstance(study, optuna_mn.MultiNodeStudy)
        return [trial.params for trial in study.trials], study.best_value

    plain = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=2))
    with pytest.warns(FutureWarning):
        plain.optimize(objective, 5)
    job = either_mpi(script)

    assert job.value == ([trial.params for trial in plain.trials], plain.best_value)
    assert job.output.count("SQLite is not safe") == 1


def test_writes_go_to_each_ranks_delegate_and_stop_is_safe(mpich):
    def script(me):
        study = ChainerMNStudy(shared_study(me), communicator())
        study.set_user_attr(f"rank {me.rank}", True)
        study.optimize(lambda trial, comm: study.stop() or 0, 5)
        return len(study.trials), sorted(study.user_attrs)

    assert mpich(script).value == (1, ["rank 0", "rank 1", "rank 2"])


@pytest.mark.parametrize("fault", ["in-memory storage", "different names"])
def test_the_studies_must_be_shared(mpich, fault):
    def script(me):
        study = shared_study(me)
        if me.rank == 2:
            study = optuna.create_study(storage=me.url if fault == "different names" else None)
        ChainerMNStudy(study, communicator())

    error = mpich(script).error

    assert error.type == "ValueError"
    assert fault in error.message


def test_a_trial_built_directly(either_mpi):
    def script(me):
        study = optuna.create_study(sampler=optuna.samplers.GridSampler({"x": [2]}))
        real, comm = study.ask() if me.rank == 0 else None, communicator()
        trial = ChainerMNTrial(real, comm)
        assert (trial.delegate, trial.comm) == (real, comm)
        trial.set_system_attr("mine", me.rank)
        trial._call_with_mpi(lambda: real.set_user_attr("behind", "our back"))
        with pytest.raises(ZeroDivisionError):
            trial._call_with_mpi(lambda: 1 / me.rank)
        answers = trial.suggest_int("x", 0, 5), trial._call_with_mpi(lambda: me.rank + 7)
        return answers, trial._trial_id, trial.system_attrs, trial.user_attrs

    attrs = {"search_space": {"x": [2]}, "grid_id": 0, "mine": 0}
    assert either_mpi(script).value == ((2, 7), 0, attrs, {"behind": "our back"})


def test_running_out_of_memory_during_the_gradient_allreduce_costs_one_trial(either_mpi):
    def script(me):
        comm = communicator()
        before = dict(vars(comm))
        study = ChainerMNStudy(shared_study(me), comm)
        study.optimize(lambda trial, comm: train(me, trial, comm), 2, catch=(MemoryError,))
        assert vars(comm) == before
        return study.best_value

    job = either_mpi(script, 2)

    assert job.states == ["FAIL", "COMPLETE"]
    assert job.failure(0)["rank"] == 1
    assert job.value > 0.9
    assert job.notes[0] == job.notes[1]


@pytest.mark.parametrize("ranks_per_trial", [4, 2])
def test_a_communicator_that_averages_outside_mpi_comm_is_guarded(mpich, ranks_per_trial):
    def script(me):
        class LikePureNccl(type(communicator())):
            nccl_comm = None

            def multi_node_mean_grad(self, model, zero_fill=False):
                self.nccl_comm = self.nccl_comm or self.mpi_comm.Split(0)
                for _, parameter in sorted(model.namedparams()):
                    parameter.grad[...] = self.nccl_comm.allreduce(parameter.grad) / self.size

        def objective(trial, comm):
            assert (type(comm), comm.batched_copy) == (LikePureNccl, True)
            assert (comm.size, comm.intra_rank) == (ranks_per_trial, me.rank)
            used.append(comm)
            return train(me, trial, comm)

        comm, used = LikePureNccl(me.comm), []
        comm.set_config("batched_copy", True)
        comm.nccl_comm = me.comm.Dup()
        study = me.study(comm=comm, ranks_per_trial=ranks_per_trial)
        for _ in range(2):
            study.optimize(objective, 3, catch=MemoryError)
        return len(set(map(id, used)))

    job = mpich(script, 4)

    assert job.value == 1
    assert job.states == ["FAIL"] + ["COMPLETE"] * 5


def test_importing_chainer_through_us_works_and_leaves_numpy_alone(tmp_path):
    script = """
import numpy as np
before = set(vars(np))
import optuna_mn.chainer
import chainer, chainer.functions as F
added = {name for name in vars(np).keys() - before if not hasattr(vars(np)[name], "__file__")}
x = chainer.Variable(np.arange(4, dtype="f").reshape(1, 1, 2, 2))
F.sum(F.as_strided(F.flatten(F.resize_images(x, (3, 3))), (2,), (1,))).backward()
print(added, x.grad.sum())
"""
    assert processes.run([sys.executable, "-c", script], tmp_path) == (0, "set() 2.0\n")
