"""Workers that cannot die while the shared disk stalls, in the whole driver on a made-up clock."""

import functools

import pytest
from harness import simulation

from optuna_mn.exceptions import WorkerLostError


@pytest.mark.parametrize("is_the_disk", [True, False])
def test_their_slots_are_given_up_only_if_the_disk_is_not_the_cause(is_the_disk, monkeypatch):
    def are_blocked():
        return 30 < cluster.time < 120

    def held_up(method):
        def call(*args):
            if are_blocked():
                return cluster.after(120.1 - cluster.time, lambda: method(*args))
            return method(*args)

        return call

    cluster = simulation.SimulatedCluster({"a": 1}, reuse_workers=False)
    for name in ("_supervise", "terminate", "kill"):
        monkeypatch.setattr(simulation.Group, name, held_up(getattr(simulation.Group, name)))
    driver = functools.partial(
        simulation.Driver, disk_has_stalled=lambda: is_the_disk and are_blocked()
    )
    monkeypatch.setattr(simulation, "Driver", driver)

    error = cluster.optimize(simulation.train, 2)

    if is_the_disk:
        assert (error, cluster.states) == (None, ["COMPLETE"] * 2)
    else:
        assert isinstance(error, WorkerLostError)
