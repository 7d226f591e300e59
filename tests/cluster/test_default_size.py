"""A `Cluster` with no `ranks_per_trial`."""

import optuna
import pytest
from harness.records import present
from harness.searching import logged, open_study

import optuna_mn
from optuna_mn._jobs.running_job import RunningJob
from optuna_mn._options import Limits
from optuna_mn._search.usage import trial_size
from optuna_mn._search.usage.placements import Period


def size_of(trial, comm):
    return comm.allreduce(1)


def test_a_later_job_keeps_the_size_or_says_that_it_is_too_small(mpi_cluster):
    def script(me):
        def on(ranks, **options):
            return me.study(comm=me.cluster(ranks=ranks), load_if_exists=True, **options)

        on(2).optimize(size_of, 1)
        on(4).optimize(size_of, 2)
        with pytest.raises(ValueError, match="too small for its study, whose trials have 2") as too:
            on(1).optimize(size_of, 1)
        assert "`ranks_per_trial=1`" in str(too.value)
        on(1).optimize(size_of, total_trials=3)
        on(1, ranks_per_trial=1).optimize(size_of, 1)

    job = mpi_cluster(script, 4)

    assert (job.value, [trial.value for trial in job.trials]) == (None, [2, 2, 2, 1])
    assert job.output.count("Each trial takes 2 rank(s)") == 1


def test_a_job_takes_the_size_of_one_that_has_only_just_started(mpi_cluster):
    def script(me):
        with (
            present(open_study(me.url)) as other,
            RunningJob(other.store, Period(1, 1), Limits(), print, lambda _: 1),
        ):
            me.study(load_if_exists=True).optimize(size_of, 2)

    job = mpi_cluster(script, 2)

    assert (job.value, [trial.value for trial in job.trials]) == (None, [1, 1])


def test_which_trial_sets_the_size():
    study, seen = optuna.create_study(), []

    with present(study) as job:
        for ranks, end in [(1, MemoryError()), (2, None), (3, 0.0), (4, 0.0)]:
            running = job.start(ranks)
            running.trial.report(0, 0)
            if end is not None:
                job.lifecycle.place(running, tuple(("n1", n) for n in range(8)))
                job.finish(running, end)
            seen.append(trial_size.established(study))

    assert seen == [None, 2, 3, 3]


def test_a_launched_job_of_another_size_warns(mpich):
    def script(me):
        for ranks in (1, None):
            me.study(ranks_per_trial=ranks, load_if_exists=True).optimize(size_of, 1)

    job = mpich(script, 2)

    assert job.output.count("The study's trials have 1 rank(s), and this job's have 2.") == 1


def on_the_world(trial, comm):
    from mpi4py import MPI

    return MPI.COMM_WORLD.allreduce(1)


def point_to_point(trial, comm):
    return comm.send(1, 0) if trial.rank else comm.recv()


def in_a_new_group(trial, comm):
    import torch

    torch.distributed.barrier(torch.distributed.new_group())
    return 0


def under_ddp(trial, comm):
    import torch

    return torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)).module.bias.item()


def alone(trial, comm):
    trial.report(trial.suggest_float("x", 0, 1), 0)
    return trial.should_prune()


def pruned_at_once_and_then_together(trial, comm):
    if trial.number == 0:
        raise optuna.TrialPruned
    return optuna_mn.mean(1, comm)


@pytest.mark.parametrize(
    ("kind", "together"),
    [
        ("cluster-mpi", [size_of, on_the_world, point_to_point, pruned_at_once_and_then_together]),
        pytest.param("cluster-torch", [in_a_new_group, under_ddp], marks=pytest.mark.extended),
    ],
)
def test_copies_are_told_after_the_first_trial(launcher, kind, together):
    def script(me):
        seen = []
        runs = [(alone, None), (alone, 2), *((objective, None) for objective in together)]
        for objective, size in runs:
            with logged() as messages:
                me.study(storage=None, ranks_per_trial=size).optimize(objective, 2)
            seen.append([text for text in messages if "were copies" in text])
        return seen

    [warning], *others = launcher(kind)(script, 2).value

    assert warning.startswith("The 2 ranks of trial 0 made no collective call, so they were copies")
    assert "`ranks_per_trial=1`" in warning
    assert others == [[]] * (1 + len(together))
