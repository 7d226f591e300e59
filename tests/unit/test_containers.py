"""Recognising a container that lets no variables in. `test_apptainer.py` runs real ones."""

import pytest

from optuna_mn._cluster.command import containers
from optuna_mn._cluster.driver import known_causes


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("apptainer exec --nv --cleanenv a.sif python", "--cleanenv"),
        ("env A=1 /opt/bin/singularity --quiet run -B /a -ce a.sif", "-ce"),
        ("apptainer exec --bind=/a --env A=1 -C a.sif python", "-C"),
        ("apptainer exec --compat a.sif python", "--compat"),
        ("apptainer exec --contain a.sif python", None),
        ("apptainer exec --nv a.sif python train.py -e 3 --cleanenv", None),
        ("python train.py exec -e", None),
    ],
)
def test_only_an_option_before_the_image_counts(line, found):
    assert containers.cleaning_option(line.split(), {}) == found


def test_so_does_apptainers_variable():
    env = {"APPTAINER_CLEANENV": "1"}

    assert containers.cleaning_option(["apptainer", "run", "a.sif"], env) == "APPTAINER_CLEANENV"
    assert containers.cleaning_option(["python", "a.py"], env) is None


@pytest.mark.parametrize(("gpus", "ranks"), [("0", 1), ("", 2)])
def test_it_is_refused_unless_the_rank_is_alone_and_has_no_gpu(gpus, ranks):
    line = ["apptainer", "exec", "-e", "a.sif", "python"]
    containers.check(line, {"CUDA_VISIBLE_DEVICES": ""}, 1)

    with pytest.raises(ValueError, match="The container's -e removes RANK"):
        containers.check(line, {"CUDA_VISIBLE_DEVICES": gpus}, ranks)


def test_apptainer_writes_of_a_missing_python_in_lower_case():
    [cause] = known_causes.fitting("FATAL:   stat /a/bin/python3.11: no such file or directory")

    assert cause.startswith("The driver's Python is missing there.")
