"""The manual's snippets that name no framework's own calls work under each framework."""

import re

import pytest
from harness import docs
from harness.commands import run_script
from harness.processes import ROOT
from harness.searching import extended

import optuna_mn

FRAMEWORKS = ["mpi", *extended("torch", "chainermn")]

CHECKPOINTING = """
import os, optuna, optuna_mn

COMMS = []

def load(path):
    return int(path.read_text())

def save(path, epoch):
    path.write_text(str(epoch))

def train_one_epoch():
    return optuna_mn.mean(0.0, COMMS[-1])

{snippet}

def dying_once(trial, comm):
    def report(loss, epoch, report=trial.report):
        report(loss, epoch)
        if (trial.number, epoch) == (0, 50):
            os._exit(1)
        steps.append(epoch)

    steps, trial.report = [], report
    COMMS.append(comm)
    objective(trial, comm)
    return steps[0]

study = optuna_mn.create_study(
    comm=optuna_mn.Cluster({framework!r}, ranks=2), ranks_per_trial=2, checkpoint_dir="saved"
)
study.optimize(dying_once, total_trials=1)
print("It resumed at", study.best_value)
"""


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_readmes_first_example(tmp_path, framework):
    script = docs.scripts(ROOT / "README.md")["tune.py"].replace('"mpi"', repr(framework))
    check = "x = study.best_params['x']; assert abs(study.best_value - (x * x - x + 0.5)) < 1e-9"

    output = run_script(tmp_path, script + check)

    assert output.count("finished with value") == 20


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_snippet_for_checkpoints_saves_and_resumes(tmp_path, framework):
    snippet = docs.snippet("script.md", "latest.pt")

    output = run_script(tmp_path, CHECKPOINTING.format(snippet=snippet, framework=framework))

    assert "It resumed at 51.0" in output


def test_no_objective_in_the_manual_or_the_examples_asks_comm_for_its_rank():
    texts = {docs.name_of(page): "".join(docs.blocks(page)) for page in docs.PAGES}
    for path in (ROOT / "examples").rglob("*.py"):
        objectives = re.findall(r"(?ms)^def objective.*?^\S", path.read_text())
        texts[path.name] = "".join(objectives)

    assert sum("trial.rank" in text for text in texts.values()) > 5
    assert [name for name, text in texts.items() if re.search(r"comm\.(rank|size)", text)] == []


def test_a_trials_rank_and_size_are_those_of_its_group(mpich_or_torch):
    def script(me):
        def objective(trial, comm):
            me.note((trial.rank, trial.world_size))
            (me.folder / f"group-{me.rank // 2}").touch()
            me.wait_for(f"group-{1 - me.rank // 2}")
            return 0

        me.study(ranks_per_trial=2).optimize(objective, 2)

    assert mpich_or_torch(script, 4).notes == [[(0, 2)], [(1, 2)]] * 2


def test_a_commands_arguments_know_the_trials_size(mpi_cluster):
    def script(me):
        study = me.study()
        echo = optuna_mn.Command(lambda trial: ["echo", f"n={trial.world_size}"], metric="n")
        study.optimize(echo, 1)
        return study.best_value

    assert mpi_cluster(script, 2).value == 2
