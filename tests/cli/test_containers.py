"""A container that lets no variables in. `test_apptainer.py` has real ones, for a release."""

import pytest
from harness.commands import run, trials_in, write

from optuna_mn._cluster.driver import known_causes

CLEAN = "env -i PATH=$PATH SINGULARITY_CONTAINER=a.sif"


def search(folder, program, *, gpus="", ranks=1):
    write(folder, "train.sh", program)
    line = f"--ranks {ranks} --ranks-per-trial {ranks} --trials 1 --minimize y --metric-rank 0"
    line += " -- sh train.sh {x~int(0,9)}"
    return run(line, folder, env={"CUDA_VISIBLE_DEVICES": gpus})


@pytest.mark.parametrize(
    ("settings", "missing"), [({"gpus": "0"}, "CUDA_VISIBLE_DEVICES"), ({"ranks": 2}, "RANK")]
)
def test_it_stops_the_search(tmp_path, settings, missing):
    code, output = search(tmp_path, f"echo y=1; {CLEAN} sleep 100", **settings)

    assert (code, f"entered a container without {missing}, so" in output) == (2, True), output
    assert "leave out Apptainer's --cleanenv" in output
    assert [trial.value for trial in trials_in(tmp_path)] == [None]


@pytest.mark.parametrize(
    ("enter", "gpus"), [(CLEAN, ""), (f"{CLEAN} CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES", "0")]
)
def test_but_not_if_the_rank_has_all_that_it_needs(tmp_path, enter, gpus):
    inside = "env -u CUDA_VISIBLE_DEVICES sleep 1; echo y=1"

    code, output = search(tmp_path, f"{enter} sh -c '{inside}'", gpus=gpus)

    assert (code, [trial.value for trial in trials_in(tmp_path)]) == (0, [1]), output


def test_a_program_that_fails_at_once_without_its_rank_gets_the_advice(tmp_path):
    _, output = search(tmp_path, "env -u RANK python -c \"import os; os.environ['RANK']\"")

    assert "It was given RANK, but has not found it. A container must let" in output


def test_apptainer_writes_of_a_missing_python_in_lower_case():
    [cause] = known_causes.fitting("FATAL:   stat /a/bin/python3.11: no such file or directory")

    assert cause.startswith("The driver's Python is missing there.")
