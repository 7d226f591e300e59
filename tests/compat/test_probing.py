"""What happens where the installed release of a library lacks a name that we use."""

import ast
import os
import re
import sys
from unittest import mock

import pytest
import torch
from harness import processes
from harness.commands import rank_log, write
from harness.mesh_training import train_on_a_mesh
from harness.processes import ROOT
from harness.transformers_training import IS_OLD, trainer_for

import optuna_mn
from optuna_mn._compat import probing

TOO_OLD = "optuna-mn needs torch 2.6 or later, but this is torch 2.5.1+cu121."


def last_words(folder, code):
    write(folder, "script.py", code)
    return processes.run([sys.executable, "script.py"], folder)[1].splitlines()[-1]


@pytest.mark.parametrize("version", ["2.6.0a0+ecf3bae40a.nv25.1", "2.6.0", "2.10.0+cpu", "3.0"])
def test_a_torch_that_will_do(version):
    assert probing.release(version) >= (2, 6)
    probing.check_torch(version)


@pytest.mark.parametrize("module", ["torch", "transformers"])
def test_an_old_torch_gets_one_sentence(tmp_path, module):
    code = f"import torch; torch.__version__ = '2.5.1+cu121'; import optuna_mn.{module}"

    assert last_words(tmp_path, code).endswith(f"VersionError: {TOO_OLD}")


def test_a_driver_refuses_an_old_torch_before_it_starts_a_trial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "torch-2.5.1.dist-info").mkdir()
    write(tmp_path, "torch-2.5.1.dist-info/METADATA", "Name: torch\nVersion: 2.5.1+cu121\n")
    monkeypatch.syspath_prepend(tmp_path)
    study = optuna_mn.create_study(comm=optuna_mn.Cluster("torch", ranks=1))

    with pytest.raises(ImportError, match=re.escape(TOO_OLD)):
        study.optimize(lambda trial, comm: 0, 1)

    assert study.trials == []


@pytest.mark.parametrize(
    ("module", "name", "ours", "advice"),
    [
        ("optuna.study", "Study._log_completed_trial", "", "Optuna 5.0 or 5.1"),
        (
            "lightning.pytorch.callbacks",
            "ModelCheckpoint._find_last_checkpoints",
            ".lightning",
            "Lightning 2.4 to 2.6",
        ),
    ],
)
def test_a_needed_name_that_is_missing_is_refused_at_once(tmp_path, module, name, ours, advice):
    said = last_words(tmp_path, f"import {module}; del {module}.{name}; import optuna_mn{ours}")

    assert re.search(rf"needs {module}\.{name}, which \w+ [\d.]+ lacks\. Install {advice}", said)


def test_an_attribute_of_instances_is_found_through_the_constructor():
    probing.require("Optuna", "5", "5", "optuna:Study._storage")

    with pytest.raises(ImportError, match=r"needs optuna\.Study\._nothing, no\.where\.a, which"):
        probing.require("Optuna", "5", "5", "optuna:Study._nothing", "no.where:a")


def without_a_name_of_dynamos():
    from torch._dynamo import convert_frame

    del convert_frame.FRAME_COMPILE_COUNTER


def without_a_name_of_accelerates():
    from accelerate import state

    del state.GradientState._shared_state


def without_a_constructor_of_groups():
    del torch.distributed.distributed_c10d._new_group_with_tag


def without_the_caches_of_dtensor():
    from torch.distributed.tensor import DTensor

    del DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding


def with_every_name():
    import accelerate  # noqa: F401
    import torch.distributed.tensor  # noqa: F401


@pytest.mark.extended
@pytest.mark.parametrize(
    "setup",
    [
        with_every_name,
        without_a_name_of_dynamos,
        without_a_name_of_accelerates,
        without_a_constructor_of_groups,
        without_the_caches_of_dtensor,
    ],
)
def test_without_a_name_for_cleaning_up_each_trial_gets_fresh_workers(launcher, setup):
    def script(me):
        def objective(trial, comm):
            me.note(os.getpid())
            print("A log that is empty is removed.")
            if setup in (with_every_name, without_the_caches_of_dtensor):
                torch.distributed.new_group()
            return me.sum(1, comm)

        me.study(comm=me.cluster(setup=setup)).optimize(objective, 2)

    job = launcher("cluster-torch")(script, 2)

    assert (job.value, [trial.value for trial in job.trials]) == (None, [2, 2])
    is_whole = setup is with_every_name
    assert [len(set(pids)) for pids in job.notes] == [1 if is_whole else 2] * 2
    assert ("lacks a name that we use" in rank_log(job.folder)) == (not is_whole)


@pytest.mark.extended
def test_a_launched_job_goes_on_without_such_a_name_and_says_so_once(torchrun):
    def script(me):
        without_a_constructor_of_groups()
        me.study().optimize(lambda trial, comm: me.sum(1, comm), 3)

    job = torchrun.to_the_end(script, 2)

    assert (job.value, [trial.value for trial in job.trials]) == (None, [2, 2, 2])
    assert job.output.count("_new_group_with_tag") == 2


@pytest.mark.extended
def test_workers_in_which_groups_pile_up_are_replaced(launcher):
    def script(me):
        kept = []

        def objective(trial, comm):
            me.note(os.getpid())
            kept.append(torch.distributed.new_group())
            return train_on_a_mesh(2)

        me.study().optimize(objective, 4)

    job = launcher("cluster-torch")(script, 4)

    assert [trial.value for trial in job.trials] == [pytest.approx(train_on_a_mesh(None))] * 4
    first, second, third, fourth = job.notes[0]
    assert first == second == third != fourth


def pose_as_an_old_transformers():
    import transformers

    # Loading the Trainer replaces the module's object.
    transformers.Trainer  # noqa: B018
    sys.modules["transformers"].__version__ = "4.57.0"


@pytest.mark.extended
def test_growth_under_an_old_trainer_is_refused_before_a_step_whatever_is_caught(launcher):
    def script(me):
        def objective(trial, comm):
            trainer_for(trial.checkpoint_dir, comm.size()).train()
            return 0

        cluster = me.cluster(setup=pose_as_an_old_transformers)
        study = me.study(comm=cluster, ranks_per_trial=1, grow_to=2, checkpoint_dir="saved")
        study.optimize(objective, 5, catch=Exception)

    job = launcher("cluster-torch")(script, 2)

    assert job.error.message.startswith("`grow_to` needs transformers 5.5 or later.")
    assert job.states in (["FAIL"], ["FAIL", "FAIL"])
    assert "With `catch=" not in job.output
    assert not list(job.folder.glob("saved/**/checkpoint-*"))


@pytest.mark.extended
def test_resuming_with_another_batch_takes_the_right_steps_or_is_refused(tmp_path):
    import optuna_mn.transformers

    optuna_mn.transformers.PruningCallback(mock.Mock(), "loss")
    trainer_for(tmp_path, 1, num_train_epochs=1).train()
    trainer = trainer_for(tmp_path, 2, num_train_epochs=2)

    if IS_OLD:
        with pytest.raises(ImportError, match=r"batch of 4 on each device needs transformers 5\.5"):
            trainer.train(resume_from_checkpoint=True)
    else:
        assert trainer.train(resume_from_checkpoint=True).global_step == 12


def test_no_private_name_of_a_library_is_used_outside_its_folder():
    """Every private attribute must be one that the package defines, or one of Python's own."""
    trees = {path: ast.parse(path.read_text()) for path in ROOT.glob("optuna_mn/**/*.py")}
    # Chainer is pinned, and has an adapter of its own.
    trees = {
        path: tree for path, tree in trees.items() if not {"_compat", "chainer"} & {*path.parts}
    }
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {
        node.attr
        for node in attributes
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    ours |= {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    pythons = {
        "_asdict",
        "_replace",
        "_exit",
        "_getframe",
        "_registry",
        "_current_frames",
        "_current_exceptions",
    }

    used = {node.attr for node in attributes if re.fullmatch(r"_[a-zA-Z]\w*", node.attr)}
    # These are of argparse, of ChainerMN, and of its old integration.
    used -= {"_option_string_actions", "_init_ranks", "_intra_rank", "_delegate"}

    assert len(used) > 500
    assert used - ours - pythons == set()
