"""Each line of docs/commands.md, as it is typed there, with real programs."""

import re
import shutil

import optuna
import pytest
from harness import docs, lammps, processes
from harness.commands import rank_log, run, storage_in, trials_in, write
from harness.hosts import OVER_TCP
from harness.jobs import states
from harness.processes import BIN, ROOT, need

from optuna_mn._metrics import Reading, Watch
from optuna_mn._metrics.text_reader import TextReader

EXAMPLES, PROGRAMS = ROOT / "examples/command", ROOT / "tests/cluster/programs"


def line_for(comment):
    sample = docs.snippet("commands.md", f"# {comment}", "sh")
    return sample.partition("\noptuna-mn run ")[2].replace("\\\n", "")


def tune(folder, comment, options, env=None, **more):
    code, output = run(f"{options} {line_for(comment)}", folder, env=env or {}, **more)
    assert code == 0, output
    return output


def complete_one_and_prune_one(folder, comment, shape, env=None, **more):
    """Return the complete trial. The second one learns nothing, and would run for hours."""
    options, env = f"{shape} --pruner auto", env or {}
    good = f"{options} --trials 1 --first lr=0.05"
    output = tune(folder, comment, good, env | {"EPOCHS": "3"}, **more)
    study = optuna.load_study(study_name=None, storage=storage_in(folder))
    study.enqueue_trial({"lr": 1e-5})
    tune(folder, comment, f"{options} --trials 2", env | {"EPOCHS": "1000000"}, **more)

    trials = trials_in(folder)
    assert states(trials) == ["COMPLETE", "PRUNED"]
    reports = list(trials[0].intermediate_values.values())
    assert trials[0].value == reports[-1] < reports[0]
    assert "In trial" not in output
    return trials[0]


def test_the_page_starts_with_check_log(here, tmp_path):
    shutil.copy(ROOT / "tests/unit/output/ddp.txt", tmp_path / "train.log")

    code, output = here(f"run {line_for('Check a saved log')}")

    assert docs.snippet("commands.md", "", "sh").startswith("# Check a saved log")
    assert (code, "val_loss would be 1.205677" in output, "warning" in output) == (0, True, False)


def test_the_table_of_what_is_printed():
    page = (ROOT / "docs/reference/metrics.md").read_text()
    rows = page.partition("| Printed, on either stream")[2].partition("\n\n")[0].splitlines()[2:]
    found = []
    for row in rows:
        output = "\n".join([*re.findall("`(.*?)`", row.split(" | ")[0]), ""]).encode()
        readings = TextReader(Watch(("val_loss",))).feed(output)
        found.append([str(each.value) for each in readings if isinstance(each, Reading)])

    assert found == [
        ["0.3"] * 4,
        ["0.3"] * 3,
        ["1234.5", "1.234e-106"],
        ["751.0", "81.5"],
        ["0.95", "7200.0", "0.003"],
        ["30.0", "1.2", "950.0"],
        ["nan"] * 4,
        [],
        [],
    ]


@pytest.mark.extended
def test_lightning_is_read_exactly_from_its_csv_logger(tmp_path):
    shutil.copy(PROGRAMS / "with_lightning.py", tmp_path / "train.py")

    trial = complete_one_and_prune_one(tmp_path, "Lightning", "--ranks 2")

    exact = re.findall(r"exactly (\S+)", rank_log(tmp_path))[-3:]
    assert trial.intermediate_values == dict(enumerate(map(float, exact)))


@pytest.mark.extended
def test_the_trainer_is_read_from_its_tensorboard_events(tmp_path):
    shutil.copy(PROGRAMS / "with_transformers.py", tmp_path / "train.py")

    trial = complete_one_and_prune_one(tmp_path, "Hugging Face", "--ranks 2")

    printed = map(float, re.findall(r"'eval_loss': '(.*?)'", rank_log(tmp_path)))
    expected = dict(zip((4, 8, 12), printed, strict=True))
    assert trial.intermediate_values == pytest.approx(expected, rel=1e-3)


@pytest.mark.extended
def test_accelerate_launch_keeps_its_config(tmp_path):
    shutil.copy(PROGRAMS / "with_accelerate.py", tmp_path / "train.py")
    # Only for this type does it start several processes itself. The script asks for the CPU.
    config = {"distributed_type": "MULTI_GPU", "mixed_precision": "bf16", "num_processes": 8}
    config |= {"compute_environment": "LOCAL_MACHINE", "num_machines": 1, "machine_rank": 0}
    write(tmp_path, "accelerate.yaml", "".join(f"{key}: {each}\n" for key, each in config.items()))

    trial = complete_one_and_prune_one(tmp_path, "accelerate launch", "--ranks 2")

    assert list(trial.intermediate_values) == [0, 1, 2]
    assert sorted(re.findall(r"rank (\d) of 2 with bf16", rank_log(tmp_path))) == ["0", "1"]


@pytest.mark.cluster
@pytest.mark.parametrize("how", ["srun", "ssh"])
def test_a_plain_torchrun_spans_two_hosts(how, hosts, tmp_path, request):
    script = (
        (EXAMPLES / "train.py").read_text().replace("default=20", "default=os.environ['EPOCHS']")
    )
    note = "print(f'rank {rank} of {ranks} on {os.uname().nodename}\\n', end='')\n"
    note += "assert not {'SLURM_PROCID', 'SLURM_NTASKS', 'PMI_RANK'} & set(os.environ)\n"
    write(tmp_path, "train.py", script.replace("torch.manual_seed", note + "torch.manual_seed"))
    shape, under = "--hosts node1:2,node2:2 --launcher ssh", hosts.on("node1")
    if how == "srun":
        shape, under = "--ranks 4", hosts.on("node1", "salloc", "--nodes=2", "--ntasks-per-node=2")
    env = OVER_TCP | request.getfixturevalue("slurm" if how == "srun" else "sshd").env

    trial = complete_one_and_prune_one(tmp_path, "torchrun", shape, env, under=under)

    assert list(trial.intermediate_values) == [0, 1, 2, 3]
    ranks = [
        sorted(re.findall(r"rank (\d) of 4 on (\w+)", rank_log(tmp_path, 0, n))) for n in (0, 2)
    ]
    assert ranks == [[("0", "node1"), ("1", "node1")], [("2", "node2"), ("3", "node2")]]


def test_one_process_that_must_not_see_rank(tmp_path):
    write(
        tmp_path,
        "train.py",
        """
        import os, sys
        assert "RANK" not in os.environ and len(sys.argv) == 3
        for step, loss in enumerate([4.2, 1.5, 1.75]):
            print(f"step {250 * step}: train loss 1.0, val loss {loss:.4f}")
            print(f"iter {250 * step}: loss 1.0, time 9.5ms")
        """,
    )

    output = tune(tmp_path, "One process", "--trials 1")

    [trial] = trials_in(tmp_path)
    assert (trial.value, trial.intermediate_values) == (1.5, {0: 4.2, 250: 1.5, 500: 1.5})
    assert "In trial" not in output


@pytest.mark.extended
def test_hydra(tmp_path):
    shutil.copy(PROGRAMS / "with_hydra.py", tmp_path / "train.py")

    tune(tmp_path, "Hydra", "--trials 1 --first lr=0.1")

    assert len(trials_in(tmp_path)[0].intermediate_values) == 3
    assert len(list(tmp_path.glob("optuna-mn-checkpoints/*/trial-0/.hydra"))) == 1


def test_c_with_mpi(tmp_path):
    assert processes.run([BIN / "mpicc", EXAMPLES / "relax.c", "-o", "relax"], tmp_path)[0] == 0

    tune(tmp_path, "C or Fortran", "--ranks 2 --trials 2 --first omega=1.9")

    assert states(trials_in(tmp_path)) == ["COMPLETE"] * 2


def test_lammps_is_tuned_through_a_template_on_two_ranks(tmp_path):
    need("lmp")
    placeholder = (
        docs.snippet("commands.md", "LAMMPS", "sh").splitlines()[0].partition("holds: ")[2]
    )
    write(
        tmp_path,
        "in.melt",
        lammps.MELT.replace("run 100", f"{placeholder}\n    run 100").replace("${t}", "1.44"),
    )

    tune(tmp_path, "A code with an input file", "--ranks 2 --trials 3", lammps.ENV)

    trials = trials_in(tmp_path)
    assert states(trials) == ["COMPLETE"] * 3
    for trial in trials:
        [log] = tmp_path.glob(f"optuna-mn-checkpoints/*/trial-{trial.number}/log.lammps")
        assert f"neighbor {trial.params['skin']:.1f} bin" in log.read_text()
        assert f"Loop time of {trial.value:g} on 2 procs" in log.read_text()
