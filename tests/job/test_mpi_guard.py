"""The objective's `comm` under MPI."""

import numpy as np
import pytest

import optuna_mn


def collectives(comm):
    """A call of every blocking collective, by name."""
    from mpi4py import MPI

    one, out, each, spare = np.ones(1), np.empty(1), np.ones(comm.size), np.empty(comm.size)
    counts = [1] * comm.size
    typed = (counts, [8 * rank for rank in range(comm.size)]), [MPI.DOUBLE] * comm.size
    arguments = {
        "Barrier barrier Dup Clone Split": (),
        "Bcast": (one,),
        "Gather Allgather": (one, spare),
        "Gatherv Allgatherv": (one, [spare, counts]),
        "Scatter Scatterv Reduce_scatter_block": (each, out),
        "Reduce_scatter": (each, out, counts),
        "Alltoall Alltoallv": (each, spare),
        "Alltoallw": ([each, *typed], [spare, *typed]),
        "Reduce Allreduce Scan Exscan": (one, out),
        "bcast gather allgather reduce allreduce scan exscan": (1,),
        "scatter alltoall": (counts,),
    }
    return {name: args for names, args in arguments.items() for name in names.split()}


def test_no_rank_enters_a_collective_that_a_failed_rank_will_not_join(either_mpi):
    def script(me):
        calls = list(collectives(me.comm).items())

        def objective(trial, comm):
            name, arguments = calls[trial.number // 2]
            if trial.number % 2 and me.rank == 1:
                raise ValueError
            made = getattr(comm, name)(*arguments)
            if isinstance(made, type(me.comm)):
                made.Free()
            return 0

        study = me.study(storage=None)
        study.optimize(objective, 2 * len(calls), catch=ValueError, failure_timeout=5)
        return [trial.state.name for trial in study.trials]

    assert either_mpi(script).value == ["COMPLETE", "FAIL"] * 30


def test_it_is_a_real_intracomm_that_outlives_the_trial(either_mpi):
    def script(me):
        kept = []

        def objective(trial, comm):
            with pytest.raises(RuntimeError, match="do not free it"):
                comm.Free()
            kept.append(comm)
            return 0

        me.study().optimize(objective, 2)
        return isinstance(kept[0], type(me.comm)), kept[0] is kept[1], kept[0].allreduce(1)

    assert either_mpi(script).value == (True, True, 3)


def test_the_first_reduction_of_objects_does_not_duplicate_it(either_mpi):
    """mpi4py would hold the GIL meanwhile, so a peer that was lost would stop the watchdog too."""

    def script(me):
        copies, counts = [], []

        def objective(trial, comm):
            key = comm.Create_keyval(copy_fn=lambda *_: copies.append(1))
            comm.Set_attr(key, None)
            for call in (lambda: comm.allreduce(1), lambda: comm.Dup().Free()):
                call()
                counts.append(len(copies))
            return 0

        fresh = me.comm.Dup()
        optuna_mn.create_study(comm=fresh).optimize(objective, 1)
        fresh.Free()
        return counts

    assert either_mpi(script).value == [0, 1]


@pytest.mark.parametrize("leftover", ["message", "non-blocking collective"])
def test_what_a_failed_trial_began_does_not_reach_the_next(either_mpi, leftover):
    def script(me):
        pending = []

        def objective(trial, comm):
            if trial.number == 0 and me.rank == 1:
                raise ValueError
            got = np.zeros(1)
            if leftover != "message":
                pending.append(comm.Iallreduce(np.full(1, trial.number / 2), got))
            elif me.rank == 0:
                comm.send(trial.number, dest=1)
            trial.report(0, 0)
            if leftover != "message":
                pending.pop().Wait()
                return got[0]
            return comm.bcast(comm.recv(source=0) if me.rank == 1 else None, root=1)

        study = me.study()
        study.optimize(objective, 2, catch=ValueError)
        return study.best_value

    assert either_mpi.to_the_end(script, 2).value == 1


def test_communicators_do_not_pile_up(mpich):
    def script(me):
        import optuna_mn

        # MPICH has room for about 2,000, and each of these needs four.
        for _ in range(600):
            comm = me.comm.Dup()
            total = optuna_mn.mean(me.rank, comm)
            comm.Free()
        return total

    assert mpich(script, 2).value == 0.5


@pytest.mark.parametrize("path", ["_multi_node_mean_grad_async", "_multi_node_mean_nccl"])
def test_no_rank_enters_nccl_for_double_buffering_or_batch_normalisation_alone(mpich, path):
    def script(me):
        nccl = me.comm.Dup()
        members = {"mpi_comm": me.comm, path: lambda self, number: nccl.allreduce(number)}

        def objective(trial, comm):
            if (trial.number, me.rank) == (0, 1):
                raise MemoryError
            return getattr(comm, path)(1)

        study = me.study(comm=type("LikePureNccl", (), members)())
        study.optimize(objective, 2, catch=MemoryError, failure_timeout=5)
        return [trial.value for trial in study.trials]

    assert mpich(script, 2).value == [None, 2]
