"""The variables that describe a trial's ranks, in a job, in a worker and for a command."""

import os
import re

from optuna_mn._comm import torchrun

WORLD = torchrun.World(["a", "a", "b", "b"], "10.0.0.1", 29500, "run")
OF_RANK_3 = {
    "RANK": "3",
    "WORLD_SIZE": "4",
    "LOCAL_RANK": "1",
    "LOCAL_WORLD_SIZE": "2",
    "MASTER_ADDR": "10.0.0.1",
    "MASTER_PORT": "29500",
}


def test_a_worker_is_told_its_place_among_the_trials_ranks():
    assert WORLD.in_a_worker(3) == OF_RANK_3 | {"GROUP_RANK": "1"}


def test_a_command_gets_all_that_torchrun_sets():
    assert WORLD.as_under_torchrun(3) == OF_RANK_3 | {
        "GROUP_RANK": "1",
        "GROUP_WORLD_SIZE": "2",
        "ROLE_NAME": "default",
        "ROLE_RANK": "3",
        "ROLE_WORLD_SIZE": "4",
        "TORCHELASTIC_RUN_ID": "run",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }


def test_a_job_keeps_its_local_rank_and_has_only_its_own_variables_corrected(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    assert WORLD.in_a_job(3, device=5) == OF_RANK_3 | {"LOCAL_RANK": "5"}

    os.environ.update(LOCAL_RANK="7", NODE_RANK="9", TORCHELASTIC_USE_AGENT_STORE="True")
    corrected = {"LOCAL_RANK": "7", "NODE_RANK": "1", "TORCHELASTIC_USE_AGENT_STORE": "False"}
    assert WORLD.in_a_job(3, device=5) == OF_RANK_3 | corrected


def test_the_pattern_covers_every_variable_that_differs_between_worlds():
    names = WORLD.as_under_torchrun(0)

    assert [name for name in names if not re.fullmatch(torchrun.NAMES, name)] == ["ROLE_NAME"]
