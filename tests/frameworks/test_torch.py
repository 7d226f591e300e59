"""What is particular to torch: the default group, DDP, and the output helpers."""

import datetime
import gc
import time
import types
import weakref

import optuna
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import optuna_mn
from optuna_mn._comm.signing import Signer
from optuna_mn._comm.torch.transport import _StoreMailbox
from optuna_mn.torch import EpochOutputs, distributed_all_gather, world


def train(trial, fail=lambda step: None):
    model = torch.nn.Sequential(
        torch.nn.Linear(4, width := trial.suggest_int("width", 2, 64)), torch.nn.Linear(width, 1)
    )
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(ddp.parameters(), trial.suggest_float("lr", 1e-4, 1e-2, log=True))
    for step in range(6):
        optimizer.zero_grad()
        loss = ddp(torch.randn(8, 4)).square().mean()
        fail(step)
        loss.backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("torch", 2),
        pytest.param("torch-mpiexec", 2, marks=pytest.mark.extended),
        pytest.param("torch-alone", 1, marks=pytest.mark.extended),
    ],
)
def test_a_search_over_width_gives_every_rank_the_same_model(launcher, kind, ranks):
    def script(me):
        import sys

        def objective(trial, comm):
            assert comm is dist.group.WORLD
            groups.add(comm)
            me.note(
                (trial.params | {}, [p.tolist() for p in train(trial).parameters()], trial.params)
            )
            return trial.params["lr"]

        groups = set()
        me.study(sampler=optuna.samplers.TPESampler(seed=0)).optimize(objective, 3)
        return len(groups), world() is me.comm, "mpi4py.MPI" in sys.modules

    def plain_objective(trial):
        trial.suggest_int("width", 2, 64)
        return trial.suggest_float("lr", 1e-4, 1e-2, log=True)

    plain = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    plain.optimize(plain_objective, 3)
    job = launcher(kind).to_the_end(script, ranks)

    assert job.value == (1, True, kind == "torch-mpiexec")
    assert job.notes == [job.notes[0]] * ranks
    assert [note[2] for note in job.notes[0]] == [trial.params for trial in plain.trials]
    assert [trial.values for trial in job.trials] == [trial.values for trial in plain.trials]


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_failure_during_backward_costs_one_trial_and_frees_the_model(torchrun, culprit):
    def script(me):
        def objective(trial, comm):
            def fail(step):
                if (trial.number % 3, step, me.rank) == (0, 3, culprit):
                    raise torch.OutOfMemoryError("no room")

            me.note(sum(ref() is not None for ref in models))
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(f"{__name__}.DistributedDataParallel", watched)
                train(trial, fail)
            if trial.number == 2:
                raise optuna.TrialPruned
            return 0

        def watched(model):
            models.append(weakref.ref(model))
            return torch.nn.parallel.DistributedDataParallel(model)

        models = []
        gc.disable()
        try:
            me.study().optimize(objective, 5, catch=torch.OutOfMemoryError, failure_timeout=600)
        finally:
            gc.enable()
        return len(models)

    job = torchrun(script)

    assert job.value == 5
    assert job.states == ["FAIL", "COMPLETE", "PRUNED", "FAIL", "COMPLETE"]
    assert (job.failure(0)["rank"], job.failure(0)["type"]) == (culprit, "OutOfMemoryError")
    assert job.notes == [[0] * 5] * 3


@pytest.mark.parametrize(("culprit", "early"), [(0, "report"), (2, "return")])
@pytest.mark.extended
def test_a_rank_that_takes_fewer_ddp_steps_gets_lockstep_error(torchrun, culprit, early):
    def script(me):
        def objective(trial, comm):
            ddp = DistributedDataParallel(torch.nn.Linear(1, 1))
            for _ in range(3 if (trial.number, me.rank) == (0, culprit) else 4):
                ddp(torch.ones(1)).backward()
            if early == "report":
                trial.report(0, 0)
            return 0

        me.study().optimize(objective, 2, catch=optuna_mn.LockstepError)

    job = torchrun(script)

    assert job.states == ["FAIL", "COMPLETE"]
    assert f"rank {culprit}:     {early}" in job.failure(0)["message"]
    assert "a collective on `comm`   test_torch.py:" in job.failure(0)["message"]


@pytest.mark.extended
def test_ranks_that_wait_for_a_slow_one_in_their_own_collective_are_healthy(torchrun):
    def script(me):
        def objective(trial, comm):
            pair, tensor = dist.new_group([1, 2]), torch.ones(1)
            if me.rank:
                (dist.send if me.rank == 1 else dist.recv)(tensor, 3 - me.rank)
                time.sleep(6 * (me.rank == 1))
                dist.all_reduce(tensor, group=pair)
            trial.report(0, 0)
            return me.sum(1, comm)

        me.study().optimize(objective, 1)

    assert torchrun(script).states == ["COMPLETE"]


def test_an_objective_may_destroy_the_default_group(torchrun):
    def script(me):
        def objective(trial, comm):
            total = me.sum(1, comm)
            dist.destroy_process_group()
            return total

        me.study().optimize(objective, 2)
        return me.sum(1, me.comm)

    job = torchrun(script)

    assert job.value == 3
    assert [trial.value for trial in job.trials] == [3, 3]


@pytest.mark.extended
def test_a_users_group_is_accepted_and_never_destroyed(torchrun):
    def script(me):
        pair = dist.new_group([0, 2])
        if me.rank == 1:
            return None

        def objective(trial, comm):
            if trial.number == 0 and comm.rank() == comm.size() - 1:
                raise ValueError
            return optuna_mn.mean(1, comm) * me.sum(1, comm)

        sizes = []
        for size in (None, 1):
            study = me.study(study_name=str(size), comm=pair, ranks_per_trial=size)
            study.optimize(objective, 3, catch=ValueError)
            sizes.append(study.best_value)
        return study.rank, sizes, me.sum(1, pair)

    assert torchrun.to_the_end(script).values == [(0, [2, 1], 2), None, (1, [2, 1], 2)]


@pytest.mark.extended
def test_a_rank_blocked_in_a_users_group_is_out_of_reach(torchrun):
    def script(me):
        me.hurry_the_watchdog()

        def objective(trial, comm):
            return 1 / 0 if me.rank else me.sum(1, comm)

        me.study(comm=dist.new_group()).optimize(objective, 2, catch=Exception, failure_timeout=0)

    job = torchrun.to_the_end(script, 2)

    assert job.exit_code != 0
    assert (job.failure(0)["rank"], job.failure(0)["type"]) == (1, "ZeroDivisionError")


def test_world_refuses_a_second_backend(torchrun):
    assert "joined with backend 'gloo'" in torchrun(lambda me: world("nccl")).error.message


@pytest.mark.parametrize("ranks", [2, 3, 4, pytest.param(1, marks=pytest.mark.extended)])
def test_epoch_outputs_drop_a_samplers_padding(torchrun, ranks):
    def script(me):
        outputs, weight = EpochOutputs(), torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
        sampler = torch.utils.data.DistributedSampler(range(21))
        for index in torch.utils.data.DataLoader(range(21), 4, sampler=sampler):
            outputs.add(index=index, score=index[:, None] * weight, loss=torch.tensor(0.5))
            index.zero_()
        whole = outputs.gather(me.comm, indices="index")
        assert not whole["score"].requires_grad
        if me.rank == ranks - 1:
            outputs.add(only=torch.tensor(7))
        again = {key: rows.tolist() for key, rows in outputs.gather(me.comm).items()}
        return whole["score"].tolist(), whole["score"].dtype, set(whole["loss"].tolist()), again

    expected = [[i, i] for i in range(21)], torch.bfloat16, {0.5}, {"only": [7]}
    assert torchrun(script, ranks).value == expected


def test_epoch_outputs_refuse_steps_that_do_not_fit_and_keep_the_rest():
    outputs = EpochOutputs()
    outputs.add(a=torch.ones(2, 3), b=torch.ones(2))

    with pytest.raises(ValueError, match="same keys in every step"):
        outputs.add(a=torch.ones(2, 3))
    with pytest.raises(ValueError, match=r"shape \(4,\), but earlier ones had \(3,\)"):
        outputs.add(b=torch.ones(2), a=torch.ones(2, 4))
    assert {key: len(batches) for key, batches in outputs._batches.items()} == {"a": 1, "b": 1}


def test_distributed_all_gather(torchrun):
    def script(me):
        def gathered(**arguments):
            tensors = [torch.tensor(me.rank), torch.ones(me.rank, 1)]
            parts = distributed_all_gather(tensors, **arguments)
            return type(parts[0][0]).__name__, [[each.tolist() for each in part] for part in parts]

        with pytest.raises(ValueError, match="world_size=2"):
            gathered(world_size=2)
        return [
            gathered(world_size=3, no_barrier=True),
            gathered(valid_batch_size=1, is_valid=False, out_numpy=True),
            gathered(is_valid=torch.tensor(me.rank == 1), comm=me.comm),
        ]

    assert torchrun(script).value == [
        ("Tensor", [[0, 1, 2], [[], [[1]], [[1], [1]]]]),
        ("ndarray", [[0], [[]]]),
        ("Tensor", [[1], [[[1]]]]),
    ]


def test_distributed_all_gather_on_one_process_without_a_group():
    assert distributed_all_gather([torch.tensor(3)]) == [[torch.tensor(3)]]


def test_epoch_outputs_take_text(torchrun):
    def script(me):
        outputs = EpochOutputs()
        samples = [(index, f"word {index}") for index in range(7)]
        sampler = torch.utils.data.DistributedSampler(samples)
        outputs.add(index=[], text=[], references=[])
        for index, text in torch.utils.data.DataLoader(samples, 2, sampler=sampler):
            references = [[word, "or this"] for word in text]
            outputs.add(index=index, text=text, references=references)
            references[0].clear()
        with pytest.raises(ValueError, match="but earlier ones had text"):
            outputs.add(index=index, text=index, references=references)
        whole = outputs.gather(me.comm, indices="index")
        return whole["text"], whole["references"]

    words = [f"word {index}" for index in range(7)]
    assert torchrun(script).value == (words, [[word, "or this"] for word in words])


def test_a_list_of_views_is_gathered_without_the_tensor_behind_them(torchrun):
    def script(me):
        from optuna_mn._evaluation import pickling

        def items(rank):
            big = (torch.arange(100_000.0, requires_grad=True) + rank).reshape(100, -1)
            odd = [big[0, 0], big[:0], big[:, 1].bfloat16(), big[:3, :2].T.cfloat().conj()]
            odd += [torch.nn.Parameter(big[1, :3]), big[2, :3].to_sparse()]
            return [{"box": view} for view in [*big[:, :4], *odd]]

        whole = optuna_mn.gather(items(me.rank), me.comm)
        expected = [item for rank in range(me.size) for item in items(rank)]
        torch.testing.assert_close(whole, expected, rtol=0, atol=0)
        return len(pickling.dumps(items(me.rank), {})) < 20_000

    assert torchrun(script).value is True


def test_gathered_items_go_to_the_receivers_device():
    from optuna_mn._evaluation import pickling

    senders = {}
    data = pickling.dumps([torch.ones(2)], senders)

    assert senders == {"cpu": torch.device("cpu")}
    assert pickling.loads(data, {"cpu": torch.device("meta")})[0].is_meta


def test_a_sender_that_freezes_in_mid_post_holds_up_no_other_message():
    store = dist.HashStore()
    store.set_timeout(datetime.timedelta(seconds=5))
    mailbox = _StoreMailbox(store, types.SimpleNamespace(rank=0), signer := Signer(b"drawn"))
    slot = store.add("0/count", 1)
    mailbox.post(0, b"second")

    assert mailbox.collect() == [b"second"]
    store.set(f"0/{slot}", signer.signature(b"first", f"0/{slot}") + b"first")
    mailbox.post(0, b"third")
    assert (mailbox.collect(), mailbox.collect()) == ([b"first", b"third"], [])
