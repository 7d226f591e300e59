"""What holds of a search in many jobs, whenever they are killed or paused."""

import collections
import contextlib
import os

import optuna
import pytest
from harness.many_jobs import PATH, STEPS, World
from harness.searching import journal

from optuna_mn._search.roster import IfAlone, Member, Roster, Verdict

JOBS, TOTAL = 5, 12


def simulate(seed, folder, monkeypatch):
    """Check every promise, and return how often each kind of fault has come."""
    monkeypatch.chdir(folder)
    world = World(seed, monkeypatch, TOTAL, faults=seed % 4 * 4, share_requeued=1 - seed % 3 / 3)
    with contextlib.closing(world):
        world.submit(JOBS)
        while not (last := {each for each in world.verdicts if each[1] == "GO_ON"}):
            assert world.happened["cancel"], "Every job has left the rest to another."
            world.submit(1)
        assert len({task for task, _, _ in last}) == 1
        assert all(finished >= TOTAL for _, _, finished in last)
        if list(folder.glob("unstored-*.json")):
            world.faults_left = 0
            world.submit(1)
        study = optuna.load_study(study_name="test", storage=journal(os.path.abspath(PATH)))
        attrs, trials = study._storage.get_study_system_attrs(0), study.trials

    complete = [trial for trial in trials if trial.state.name == "COMPLETE"]
    aside = {values[0] for key, values in attrs.items() if "second_result" in key}
    assert world.results <= {trial.value for trial in complete} | aside
    assert len({t.system_attrs.get("failed_trial", t.number) for t in complete}) == len(complete)
    assert TOTAL <= len(complete) <= TOTAL + JOBS - 1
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
    assert {*faults, "cancel", "lost the lock", "woke to a taken trial"} <= happened.keys()


A, B = Member("a", "first", 0, 10), Member("b", "first", 1, 10)
GO_ON = IfAlone(Verdict.GO_ON, ["queued"])


def ended():
    return Roster().joining(A).leaving(A, set(), GO_ON)


def test_a_job_waits_until_it_knows_whether_another_is_alive():
    both = Roster().joining(A).joining(B)

    assert both.leaving(A, set(), GO_ON).verdict(A) is Verdict.STAY
    assert both.without("b").leaving(A, set(), GO_ON).verdict(A) is Verdict.GO_ON
    assert (after := both.leaving(A, {"b"}, GO_ON)).verdict(A) is Verdict.LEAVE
    # B has seen A alive too, but that was before A left.
    assert after.leaving(B, {"a"}, GO_ON).verdict(B) is Verdict.GO_ON


@pytest.mark.parametrize(
    ("later", "verdict"),
    [
        (Member("requeued", "first", 0, 10), Verdict.GO_ON),
        (B, Verdict.LEAVE),
        (Member("c", "queued", 0, 10), Verdict.LEAVE),
        (Member("c", "queued", 0, 11), Verdict.STAY),
        (Member("c", "submitted since", 0, 10), Verdict.STAY),
    ],
)
def test_what_a_job_does_that_starts_after_the_end(later, verdict):
    stored = Roster.parse(ended().as_stored())

    assert stored.joining(later).verdict(later) is verdict


def test_a_requeued_job_does_not_wait_for_its_own_earlier_run():
    again = Member("again", "first", 0, 10)

    assert Roster().joining(A).joining(again).others(again) == set()
