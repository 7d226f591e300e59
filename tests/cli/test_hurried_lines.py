"""Real programs under the first line that a hurried user would type, and then the advised one."""

import re
import shutil

import pytest
from harness import lammps
from harness.commands import offer_for, rank_log, run, trials_in, write
from harness.processes import ROOT, need

pytestmark = pytest.mark.extended
PROGRAMS = ROOT / "tests/cluster/programs"
LR = "{lr~uniform(0.01,0.2)}"


def stop_of(line, folder, env=None):
    code, output = run(line, folder, env=env)
    assert (code, [each for each in trials_in(folder) if each.values]) == (2, []), output
    return output


def results_of(line, folder, env=None):
    code, output = run(line, folder, env=env)
    assert code == 0, output
    return [each for each in trials_in(folder) if each.values]


def test_lightning_cli(tmp_path):
    shutil.copy(PROGRAMS / "with_lightning_cli.py", tmp_path / "main.py")
    options = "--ranks 1 --trials 1 --minimize val_loss"
    arguments = f"fit --model.lr {LR} --trainer.max_epochs 3"

    output = stop_of(f"{options} -- python main.py {arguments}", tmp_path)

    assert f"start the command's relative paths with {tmp_path}/" in output
    options += " " + offer_for(output, "For the exact values")
    [trial] = results_of(f"{options} -- python {tmp_path}/main.py {arguments}", tmp_path)
    exact = pytest.approx(trial.params["lr"] * 1e-5, rel=1e-6)
    assert list(trial.intermediate_values.values()) == [exact] * 3


def test_a_lightning_script_that_was_not_given_its_devices(tmp_path):
    shutil.copy(PROGRAMS / "with_lightning_cli.py", tmp_path / "main.py")
    options = "--ranks 2 --ranks-per-trial 2 --trials 1 --minimize val_loss"
    options += " --metric-file {checkpoint_dir}/lightning_logs"
    program = f"python main.py fit --model.lr {LR} --trainer.max_epochs 2"
    program += " --trainer.default_root_dir {checkpoint_dir}"

    output = stop_of(f"{options} -- {program}", tmp_path)

    assert "Lightning's `devices` of {ranks}" in output
    [trial] = results_of(f"{options} -- {program} --trainer.devices {{ranks}}", tmp_path)
    assert trial.value == pytest.approx(trial.params["lr"] * 1e-5, rel=1e-6)


def test_lightgbm(tmp_path):
    write(
        tmp_path,
        "train.py",
        """
        import json, sys, lightgbm, numpy
        x = numpy.random.default_rng(0).normal(size=(400, 4))
        fit, holdout = (lightgbm.Dataset(part, part.sum(1) > 0) for part in (x[:300], x[300:]))
        params, curves = {"objective": "binary", "learning_rate": float(sys.argv[1])}, {}
        callbacks = [lightgbm.log_evaluation(), lightgbm.record_evaluation(curves)]
        lightgbm.train(params, fit, 5, [fit, holdout], ["fit", "holdout"], callbacks=callbacks)
        print("exactly", json.dumps(curves["holdout"]["binary_logloss"]))
        """,
    )
    options, program = "--ranks 1 --trials 1 --minimize binary_logloss", f"python train.py {LR}"

    output = stop_of(f"{options} -- {program}", tmp_path)

    number = re.search(r"holdout's binary_logloss: (\S+)", output)[1]
    [trial] = results_of(f"{options} {offer_for(output, number)} -- {program}", tmp_path)
    exact = re.findall(r"[\d.]+", rank_log(tmp_path, trial.number).partition("exactly")[2])
    assert trial.intermediate_values == pytest.approx(dict(enumerate(map(float, exact))), rel=1e-5)


def test_lammps(tmp_path):
    need("lmp")
    write(tmp_path, "in.melt", lammps.MELT.replace("run 100", "thermo 50\n    run 100"))
    options = "--ranks 2 --ranks-per-trial 2 --trials 1 --minimize Temp --step Step"
    program = "lmp -in in.melt -var t {t~uniform(1,2)}"

    output = stop_of(f"{options} -- {program}", tmp_path, lammps.ENV)

    options += " " + offer_for(output, "one job of Open MPI")
    [trial] = results_of(f"{options} -- {program}", tmp_path, lammps.ENV)
    log = rank_log(tmp_path, trial.number)
    assert (list(trial.intermediate_values), "on 2 procs" in log) == ([0, 50, 100], True)
    assert trial.value == pytest.approx(float(re.search(r"y=(\S+)", log)[1]))


def test_an_accelerate_script_trains_one_model_on_cpus(tmp_path):
    script = (PROGRAMS / "with_accelerate.py").read_text()
    write(tmp_path, "train.py", script.replace("cpu=True", ""))
    options = "--ranks 2 --ranks-per-trial 2 --trials 1 --minimize val_loss --step epoch"

    [trial] = results_of(f"{options} -- python train.py --lr {LR}", tmp_path, {"EPOCHS": "3"})

    assert list(trial.intermediate_values) == [0, 1, 2]
    assert "rank 1 of 2" in rank_log(tmp_path, trial.number, 1)


def test_a_script_that_logs_to_wandb(tmp_path):
    write(
        tmp_path,
        "train.py",
        """
        import os, sys, wandb
        wandb.init()
        for epoch in (1, 2):
            loss = float(sys.argv[1]) * 1e-5 / epoch
            wandb.log({"val_loss": loss})
            if os.path.exists("prints"):
                print("epoch", epoch, "val_loss", loss)
        wandb.finish()
        """,
    )
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    line = f"--ranks 2 --trials 2 --minimize val_loss -- python train.py {LR}"

    assert "have the program print it on a line of its own" in stop_of(line, tmp_path, env)

    (tmp_path / "prints").touch()
    trials = results_of(line, tmp_path, env)
    assert [each.value for each in trials] == [each.params["lr"] * 1e-5 / 2 for each in trials]
    assert "val_loss 0.0" in rank_log(tmp_path, trials[0].number)


@pytest.mark.parametrize("launcher", ["", "torchrun"])
def test_a_ddp_script_in_which_every_rank_prints(launcher, tmp_path):
    write(
        tmp_path,
        "train.py",
        """
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        for epoch in range(20):
            dist.barrier()
            print(f"[rank {dist.get_rank()}] epoch {epoch} loss {sys.argv[1]}")
        dist.destroy_process_group()
        """,
    )
    options = "--ranks 2 --ranks-per-trial 2 --trials 1 --minimize loss --step epoch"
    options += " --per-host" * bool(launcher)

    [trial] = results_of(f"{options} -- {launcher or 'python'} train.py {LR}", tmp_path)

    assert trial.intermediate_values == dict.fromkeys(range(20), trial.params["lr"])
