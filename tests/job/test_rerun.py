"""`study.rerun`, in a job and on a `Cluster`."""

import contextlib
import copy
import dataclasses
import functools
import os
import signal
import sys
import threading
import time

import numpy as np
import optuna
import pytest
from harness import processes
from harness.searching import extended

import optuna_mn
from optuna_mn._search.rerun.rerun_folder import RerunFolder, Run


def parabola(trial, comm):
    return trial.suggest_float("x", -1, 1) ** 2


def test_it_returns_rank_0s_result_and_stores_and_prunes_nothing(either_mode):
    def script(me):
        @dataclasses.dataclass
        class Model:
            weights: object
            facts: tuple

        def train(trial, comm):
            before = trial.params, trial.user_attrs
            x = trial.suggest_float("x", -1, 1)
            trial.report(1e9, 0)
            trial.set_user_attr("again", True)
            trial.study.set_user_attr("again", True)
            trial.study.enqueue_trial({"x": 0})
            (trial.checkpoint_dir / f"rank-{comm.rank}").touch()
            facts = trial.number, before, trial.should_prune(), trial.study.best_value, comm.size
            return Model(np.full(100_000, x + comm.rank), (*facts, trial.checkpoint_dir))

        pruner = optuna.pruners.ThresholdPruner(upper=1)
        study = me.study(pruner=pruner, checkpoint_dir="saved", keep_checkpoints=1)
        study.enqueue_trial({"x": 1})
        study.enqueue_trial({"x": 0.5}, {"data": "digits"})
        study.optimize(parabola, 2)
        study.enqueue_trial({"x": 0.75})
        model = study.rerun(train)
        assert (type(model).__name__, study.user_attrs, len(study.trials)) == ("Model", {}, 3)
        study.optimize(parabola, 1)
        return set(model.weights), model.facts

    job = either_mode(script, 2)

    weights, (*facts, folder) = job.value
    assert weights == {0.5}
    assert facts == [1, ({"x": 0.5}, {"data": "digits"}), False, 0.25, 2]
    assert sorted(path.name for path in folder.iterdir()) == ["rank-0", "rank-1"]
    assert folder.is_relative_to(job.folder / "saved")
    assert job.output.count(str(folder)) == 1
    assert job.output.count("finished with value") == 3
    assert "is run again on" not in job.output
    assert [(t.value, t.user_attrs, t.intermediate_values) for t in job.trials] == [
        (1, {}, {}),
        (0.25, {"data": "digits"}, {}),
        (0.5625, {}, {}),
    ]


def test_it_takes_a_trial_and_a_folder_and_warns_of_another_size(either_mode):
    def script(me):
        def train(trial, comm):
            finished = sum(each.state.is_finished() for each in study.trials)
            return trial.number, trial.params, comm.size, trial.checkpoint_dir, finished

        study = me.study(ranks_per_trial=1)
        study.optimize(parabola, 2)
        return study.rerun(train, study.trials[1], ranks=2, checkpoint_dir="final")

    job = either_mode(script, 2)

    assert job.value == (1, job.trials[1].params, 2, job.folder / "final", 2)
    assert job.output.count("Trial 1 had 1 rank(s), and is run again on 2.") == 1


def test_on_a_cluster_it_has_the_trials_size_and_a_death_is_raised(mpi_cluster):
    def script(me):
        def die(trial, comm):
            me.note("ran")
            os.kill(os.getpid(), signal.SIGKILL)

        me.study(ranks_per_trial=1).optimize(parabola, 1)
        study = me.study(load_if_exists=True)
        with pytest.raises(ValueError, match="`ranks` can be 1, 2"):
            study.rerun(parabola, ranks=3)
        with pytest.raises(optuna_mn.WorkerLostError, match="of trial 0 was killed by SIGKILL"):
            study.rerun(die)
        return study.rerun(lambda trial, comm: (comm.size, trial.checkpoint_dir.parts[-3]))

    job = mpi_cluster(script, 2)

    assert job.value == (1, "optuna-mn-checkpoints")
    assert (job.notes, job.states) == ([["ran"], []], ["COMPLETE"])


@pytest.mark.parametrize("either_mode", ["mpich", *extended("cluster-mpi")], indirect=True)
def test_a_failure_is_raised_on_every_rank_and_the_study_goes_on(either_mode):
    def script(me):
        def fail(trial, comm):
            if comm.rank == 1:
                raise MemoryError("on one rank")
            return comm.allreduce(1)

        def prune(trial, comm):
            raise optuna.TrialPruned("hopeless")

        study = me.study()
        study.optimize(parabola, 1)
        with pytest.raises(MemoryError, match="on one rank"):
            study.rerun(fail)
        with pytest.raises(optuna.TrialPruned, match="hopeless"):
            study.rerun(prune)
        with pytest.raises(ValueError, match=r"parameter 'y', but trial 0 has only \['x'\]"):
            study.rerun(lambda trial, comm: trial.suggest_int("y", 0, 9))
        with pytest.raises(TypeError, match="a lock, because it cannot be pickled"):
            study.rerun(lambda trial, comm: threading.Lock())
        study.optimize(parabola, 1)

    job = either_mode(script, 2)

    assert (job.value, job.states) == (None, ["COMPLETE"] * 2)


def test_bad_input_is_refused_on_every_rank(either_mode):
    def script(me):
        study, other = me.study(), optuna.create_study()
        with pytest.raises(ValueError, match="the study has none"):
            study.rerun(parabola)
        study.add_trial(optuna.create_trial(value=0))
        other.add_trial(optuna.create_trial(value=0))
        study.enqueue_trial({"x": 0})
        for arguments, kind, words in [
            ({"trial": other.best_trial}, ValueError, "another study's"),
            ({"trial": study.trials[1]}, ValueError, "trial 1 is WAITING"),
            ({"trial": {"x": 0}}, TypeError, "not dict"),
            ({"ranks": 0}, ValueError, "`ranks` must be a whole number"),
            ({"ranks": 3}, ValueError, "3"),
            ({"resume": True}, ValueError, "together with the `checkpoint_dir`"),
            ({"resume": "final", "checkpoint_dir": "a"}, ValueError, "`resume` must be False, or"),
            ({"stall_timeout": 0}, ValueError, "`stall_timeout` must be a number of seconds"),
            ({"checkpoint_dir": "output/below"}, NotADirectoryError, "`checkpoint_dir` must be"),
            ({"func": lambda trial: 0}, TypeError, r"is called with \(trial, comm\)"),
        ]:
            with pytest.raises(kind, match=words):
                study.rerun(**{"func": parabola} | arguments)
        with pytest.raises(RuntimeError, match="`rerun` cannot be called from an objective"):
            study.rerun(lambda trial, comm: study.rerun(parabola))
        with pytest.raises(ValueError, match=r"one of `study\.best_trials`"):
            me.study(study_name="two", directions=["minimize"] * 2).rerun(parabola)
        return len(study.trials)

    assert either_mode(script, 2).value == 2


def test_the_drop_in_reruns_too(mpich):
    def script(me):
        if me.rank == 0:
            optuna.create_study(study_name="test", storage=me.url)
        me.comm.barrier()
        study = optuna_mn.ChainerMNStudy(
            optuna.load_study(study_name="test", storage=me.url), me.comm
        )
        study.optimize(parabola, 2)
        return study.rerun(parabola) == study.best_value, len(study.trials)

    assert mpich(script, 2).value == (True, 2)


def test_a_command_is_run_again(mpi_cluster):
    def script(me):
        def arguments(trial):
            x = trial.suggest_int("x", 1, 9)
            return ["sh", "-c", f"echo loss={x}; touch {trial.checkpoint_dir}/rank-$RANK"]

        command = optuna_mn.Command(arguments, metric="loss")
        study = me.study(ranks_per_trial=1, checkpoint_dir="saved")
        study.optimize(command, 2)
        return study.rerun(command, ranks=2, checkpoint_dir="final") == study.best_value

    job = mpi_cluster(script, 2)

    assert (job.value, job.states) == (True, ["COMPLETE"] * 2)
    assert sorted(os.listdir(job.folder / "final")) == ["rank-0", "rank-1"]


def test_a_result_of_the_scripts_own_class_comes_back_as_that_class(tmp_path):
    script = """
import optuna, optuna_mn
SCALE = 1
class Model:
    def scale(self):
        return SCALE
study = optuna_mn.create_study(comm=optuna_mn.Cluster("mpi", ranks=1))
study.add_trial(optuna.create_trial(value=0))
model = study.rerun(lambda trial, comm: Model())
SCALE = 2
print("Got", type(model) is Model, model.scale())
"""
    (tmp_path / "tune.py").write_text(script)

    code, output = processes.run([sys.executable, "tune.py"], tmp_path)

    assert (code, "Got True 2" in output) == (0, True), output


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["torch", "cluster-torch"])
def test_ddp_trains_on_all_ranks_after_a_search_in_groups(launcher, kind):
    def script(me):
        def train(trial, comm):
            import torch

            model = torch.nn.Linear(1, 1, bias=False)
            ddp = torch.nn.parallel.DistributedDataParallel(model)
            ddp(torch.tensor([float(comm.rank())])).backward()
            return model, model.weight.grad

        study = me.study(ranks_per_trial=1)
        study.optimize(parabola, 2)
        model, gradient = study.rerun(train, ranks=2)
        study.optimize(lambda trial, comm: comm.size(), 1)
        return model.weight.item(), type(model.weight).__name__, gradient.item()

    job = launcher(kind)(script, 2)

    assert job.value[1:] == ("Parameter", 0.5)
    assert job.trials[2].value == 1


def resuming(trial, comm):
    model = trial.checkpoint_dir / "model"
    found = model.read_text() if model.exists() else None
    comm.barrier()
    if comm.rank == 0 and not found:
        model.write_text(f"of trial {trial.number}")
    return found


def test_a_folder_of_another_trials_rerun_is_renamed_even_with_resume(either_mode):
    def script(me):
        study = me.study()
        study.optimize(parabola, 2)
        first, second = study.trials
        changed = copy.deepcopy(first)
        changed.params["x"] = 0.25
        order = [first, first, second, first, changed]
        return [
            study.rerun(resuming, trial, checkpoint_dir="final", resume=True) for trial in order
        ]

    job = either_mode(script, 2)

    assert job.value == [None, "of trial 0", None, None, None]
    assert {path.parent.name: path.read_text() for path in job.folder.glob("final*/*")} == {
        "final": "of trial 0",
        "final-trial-0": "of trial 0",
        "final-trial-1": "of trial 1",
        "final-trial-0-2": "of trial 0",
    }
    assert job.output.count("held a rerun of another trial") == 3
    assert f"renamed to {job.folder / 'final-trial-1'}, and trial 0 starts afresh" in job.output
    assert "already holds files" not in job.output


def test_a_folder_with_the_users_own_files_stays_with_a_warning(mpich):
    def script(me):
        study = me.study()
        study.optimize(parabola, 2)
        return [study.rerun(resuming, trial, checkpoint_dir="mine") for trial in study.trials]

    (mpich.folder / "mine").mkdir()
    (mpich.folder / "mine/model").write_text("pretrained")
    job = mpich(script, 2)

    assert job.value == ["pretrained"] * 2
    assert job.output.count(f"{job.folder / 'mine'} already holds files") == 2
    assert [path.name for path in job.folder.glob("*mine*")] == ["mine"]


def test_the_parameters_that_a_failed_trial_never_asked_for_are_drawn(either_mode):
    def script(me):
        def objective(trial, comm, is_fixed=False):
            trial.suggest_float("x", 0, 1)
            if not is_fixed:
                raise MemoryError
            trial.suggest_float("y", 5, 6), trial.suggest_int("z", 0, 99)
            return trial.params

        study = me.study()
        study.enqueue_trial({"z": 42})
        study.optimize(objective, 1, catch=MemoryError)
        fixed = functools.partial(objective, is_fixed=True)
        return [study.rerun(fixed, study.trials[0]) for _ in range(2)]

    job = either_mode(script, 2)

    first, second = job.value
    assert first == second == job.trials[0].params | {"y": first["y"], "z": 42}
    assert 5 <= first["y"] <= 6 and list(job.trials[0].params) == ["x"]
    assert job.output.count(f"'y', so this run uses {first['y']!r}, drawn at random") == 2
    assert job.output.count("'z', so this run uses 42, as it was enqueued") == 2


def training(trial, comm, seed):
    """Return the seed of the model that it ends with, and whether it has resumed."""
    model = trial.checkpoint_dir / "model"
    found = model.read_text() if model.exists() else None
    comm.barrier()
    if trial.rank == 0 and not found:
        model.write_text(str(seed))
    comm.barrier()
    if os.path.exists(f"fail-{seed}"):
        raise MemoryError
    return int(found or seed), bool(found)


def test_three_seeds_in_one_folder_are_three_trainings(either_mode):
    def script(me):
        study = me.study()
        study.optimize(parabola, 1)
        functions = [functools.partial(training, seed=seed) for seed in (1, 2, 3, 3)]
        return [study.rerun(function, checkpoint_dir="final") for function in functions]

    job = either_mode(script, 2)

    assert job.value == [(1, False), (2, False), (3, False), (3, False)]
    assert sorted(path.read_text() for path in job.folder.glob("final*/model")) == list("1233")
    assert job.output.count("held a rerun with another function or other arguments") == 2
    assert job.output.count("held a finished rerun") == 1


def test_so_are_three_seeds_in_an_empty_folder_that_the_user_has_made(mpich):
    def script(me):
        study = me.study()
        study.optimize(parabola, 1)
        functions = [functools.partial(training, seed=seed) for seed in (1, 2, 3)]
        return [study.rerun(function, checkpoint_dir="final") for function in functions]

    (mpich.folder / "final").mkdir(mode=0o700)

    assert mpich(script, 2).value == [(1, False), (2, False), (3, False)]
    assert [path.stat().st_mode & 0o777 for path in mpich.folder.glob("final*")] == [0o700] * 3


@pytest.mark.parametrize("name", ["work", "trials"])
def test_the_working_folder_and_the_studys_are_never_renamed(tmp_path, monkeypatch, name):
    (tmp_path / "work").mkdir()
    (root := tmp_path / "trials").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    for number in (0, 1):
        folder = RerunFolder(tmp_path / name, Run("test", number, "{}"), root, resume=False)
        (folder.path / "model").touch()

    assert sorted(os.listdir(tmp_path)) == ["trials", "work"]


@pytest.mark.cluster
def test_a_mounted_folder_that_holds_another_rerun_is_refused(tmp_path):
    script = """
import os, subprocess
from optuna_mn._search.rerun.rerun_folder import RerunFolder, Run
subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "volume"], check=True)
(RerunFolder("volume", Run("test", 0, "{}"), None, resume=False).path / "model").touch()
try:
    RerunFolder("volume", Run("test", 1, "{}"), None, resume=False)
except OSError as error:
    print(error, os.listdir("volume"))
"""
    (tmp_path / "volume").mkdir()

    code, output = processes.run(["unshare", "--mount", sys.executable, "-c", script], tmp_path)

    assert (code, "['model']" in output) == (0, True), output
    assert "rerun of trial 0, and cannot be renamed" in output
    assert "Name a new folder inside it" in output


def test_an_unfinished_run_resumes_and_so_does_a_requeued_jobs(mpich):
    def script(me):
        def run(seeds, job, restarts, fails=None):
            results = []
            with pytest.MonkeyPatch.context() as patch, contextlib.suppress(MemoryError):
                patch.setenv("SLURM_JOB_ID", job)
                patch.setenv("SLURM_RESTART_COUNT", str(restarts))
                (me.folder / f"fail-{fails}").touch()
                for seed in seeds:
                    function = functools.partial(training, seed=seed)
                    results.append(study.rerun(function, checkpoint_dir="final"))
            (me.folder / f"fail-{fails}").unlink()
            return results

        study = me.study()
        study.optimize(parabola, 1)
        return [
            run([1, 2], "7", 0, fails=2),
            run([1, 2, 2], "7", 1),
            run([1, 3], "8", 2, fails=3),
            run([3], "9", 0),
        ]

    assert mpich(script, 1).value == [
        [(1, False)],
        [(1, True), (2, True), (2, False)],
        [(1, False)],
        [(3, True)],
    ]


def test_a_folder_of_an_earlier_release_is_resumed_only_on_request(mpich):
    def script(me):
        study = me.study()
        study.optimize(lambda trial, comm: 0, 1)
        function = functools.partial(training, seed=2)
        return [study.rerun(function, checkpoint_dir=name, resume=name == "a") for name in "ab"]

    for name in "ab":
        (mpich.folder / name).mkdir()
        (mpich.folder / name / "model").write_text("1")
        record = '{"study": "test", "trial": 0, "params": "{}"}'
        (mpich.folder / f".{name}.optuna-mn-rerun").write_text(record)

    assert mpich(script, 1).value == [(1, True), (2, False)]
    assert (mpich.folder / "b-trial-0/model").read_text() == "1"


@pytest.mark.parametrize("limit", ["trial_timeout", "stall_timeout"])
def test_a_frozen_rerun_times_out(either_mode, limit):
    def script(me):
        study = me.study()
        study.optimize(parabola, 1)
        study.rerun(lambda trial, comm: time.sleep(600), **{limit: 0.5})

    error = either_mode(script, 2).error

    assert (error.type, f"{limit}=0.5 s" in error.message) == ("TrialTimeoutError", True)
