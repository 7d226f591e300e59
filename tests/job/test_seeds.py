"""`trial.seed`."""

import os

from optuna_mn._search.trials.seeds import seed_of


def test_no_two_trials_have_one_seed_and_every_library_takes_it():
    seeds = [seed_of(number, {}) for number in range(100_000)]

    assert (len(set(seeds)), min(seeds) > 0, max(seeds) < 899_000_000) == (100_000, True, True)
    # A study that has been started goes on with the same ones.
    assert seeds[:2] == [331804472, 126738032]


def test_every_rank_has_the_trials_seed_and_a_rerun_too(mpich):
    def script(me):
        def objective(trial, comm):
            me.note(trial.seed)
            return trial.number

        study = me.study()
        study.optimize(objective, 2)
        study.rerun(objective, study.trials[1])

    job = mpich(script, 2)

    assert job.notes == [[seed_of(number, {}) for number in (0, 1, 1)]] * 2


def test_a_retry_and_its_rerun_keep_the_seed(mpi_cluster):
    def script(me):
        def objective(trial, comm):
            if trial.number == 0:
                (me.folder / "first").write_text(str(trial.seed))
                os._exit(1)
            return trial.seed

        study = me.study(ranks_per_trial=1)
        study.optimize(objective, total_trials=1)
        return int((me.folder / "first").read_text()), study.best_value, study.rerun(objective)

    assert mpi_cluster(script, 1).value == (seed_of(0, {}),) * 3
