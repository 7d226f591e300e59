"""What holds of a search in many jobs, whenever they are killed or paused."""

import collections
import contextlib
import os

import optuna
import pytest
from harness.many_jobs import PATH, STEPS, World
from harness.searching import journal

JOBS, TOTAL = 5, 12


def check_who_went_on(world):
    """What follows `optimize` runs again only for a higher total, or for a later submission."""
    for index, later in enumerate(world.went_on):
        assert later.finished >= later.submission.total
        for earlier in world.went_on[:index]:
            assert (
                (later.submission, later.index) == (earlier.submission, earlier.index)
                or later.submission.total > earlier.submission.total
                or later.submission.name not in earlier.knew_of
            )


def simulate(seed, folder, monkeypatch):
    """Check every promise, and return how often each kind of fault has come."""
    monkeypatch.chdir(folder)
    world = World(seed, monkeypatch, faults=seed % 4 * 4, share_requeued=1 - seed % 3 / 3)
    rng = world.rng

    def has_reached(total):
        return any(each.finished >= total for each in world.went_on)

    with contextlib.closing(world):
        world.submit(JOBS, TOTAL)
        if seed % 5 in (1, 2, 3):
            other, wait = TOTAL + rng.choice([-4, 0, 6, 6]), rng.choice([0, 60])
            world.later(rng.uniform(0, 8), lambda: world.submit(2, other, wait))
        if seed % 5 in (3, 4):
            world.later(rng.uniform(0, 8), world.stop)
        world.run()
        # Every submission that nobody has stopped or killed gets its trials.
        wanted = [each.total for each in world.submissions if each.name not in world.stopped]
        assert world.happened["cancel"] or all(map(has_reached, wanted))
        total = max(each.total for each in world.submissions)
        while not has_reached(total) or list(folder.glob("unstored-*.json")):
            world.faults_left *= not has_reached(total)
            world.submit(1, total)
            world.run()
        check_who_went_on(world)
        study = optuna.load_study(study_name="test", storage=journal(os.path.abspath(PATH)))
        attrs, trials = study._storage.get_study_system_attrs(0), study.trials

    complete = [trial for trial in trials if trial.state.name == "COMPLETE"]
    aside = {values[0] for key, values in attrs.items() if "second_result" in key}
    assert world.results <= {trial.value for trial in complete} | aside
    assert len({t.system_attrs.get("failed_trial", t.number) for t in complete}) == len(complete)
    assert total <= len(complete) <= total + JOBS + 1
    assert all(list(t.intermediate_values) == list(range(STEPS)) for t in complete)
    histories = [tuple(t.system_attrs.get("retry_history", [-t.number - 1])) for t in trials]
    assert len(set(histories)) == len(trials)
    return world.happened + collections.Counter(aside=len(aside))


@pytest.mark.parametrize("first_seed", range(0, int(os.environ.get("SEEDS", 60)), 30))
def test_no_result_is_lost_no_trial_finishes_twice_and_one_job_goes_on(first_seed, tmp_path):
    happened = collections.Counter()
    for seed in range(first_seed, first_seed + 30):
        (folder := tmp_path / str(seed)).mkdir()
        with pytest.MonkeyPatch.context() as monkeypatch:
            print("The seed is", seed)
            happened += simulate(seed, folder, monkeypatch)

    faults = ["kill in the lock", "pause in the lock", "kill in mid-write", "time limit"]
    steering = ["cancel", "stop", "cancelled in the queue", "slow save"]
    assert {*faults, *steering, "lost the lock", "woke to a taken trial"} <= happened.keys()
