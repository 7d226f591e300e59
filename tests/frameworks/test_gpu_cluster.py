"""A `Cluster` with two NCCL ranks, or two trials, on one card: `make test-gpu`."""

import ctypes
import importlib
import os
import signal
import sys
import time

import optuna
import psutil
import pytest
import torch
from harness.growing import growing, sizes
from harness.searching import logged

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


@pytest.fixture
def on_one_card(launcher):
    """Runs a script in a driver that has two slots on the first GPU."""
    assert torch.cuda.is_available(), "These tests need a GPU and a CUDA build of torch."
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    env = {"CUDA_VISIBLE_DEVICES": f"{card},{card}", "RANKS_POSE_AS_HOSTS": "1"}
    # Otherwise Accelerate tells DDP that rank 1 has the second card.
    env |= {"NCCL_SOCKET_IFNAME": "lo", "ACCELERATE_BYPASS_DEVICE_MAP": "true"}
    return lambda script: launcher("cluster-torch").to_the_end(script, 2, env=env)


def step(before_backward=lambda: None):
    """One step of DDP, and the mean of its gradients. They are 8 on rank 0, and 16 on rank 1."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(DEVICE))
    loss = model(torch.ones(8, 4, device=DEVICE)).sum() * (1 + torch.distributed.get_rank())
    before_backward()
    loss.backward()
    return model.module.bias.grad.item()


def device_side_assert():
    torch.zeros(1, device=DEVICE)[torch.tensor([5], device=DEVICE)].item()


FAULTS = {
    "an exception": (lambda: 1 / 0, ["ZeroDivisionError"]),
    "out of memory": (lambda: torch.empty(1 << 42, device=DEVICE), ["OutOfMemoryError"]),
    # NCCL's watchdog thread may meet the error first, and then it aborts the process.
    "a device-side assert": (
        device_side_assert,
        ["AcceleratorError", "RuntimeError", "WorkerLostError"],
    ),
    "a segfault": (lambda: ctypes.string_at(0), ["WorkerLostError"]),
    "a kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), ["WorkerLostError"]),
    "a stuck rank": (lambda: time.sleep(600), ["TrialTimeoutError"]),
    "a frozen rank": (lambda: os.kill(os.getpid(), signal.SIGSTOP), ["TrialTimeoutError"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_costs_one_trial_while_the_peer_waits_in_nccl(on_one_card, fault):
    def script(me):
        def objective(trial, comm):
            is_the_culprit = (trial.number, comm.rank()) == (1, 1)
            gradient = step(FAULTS[fault][0]) if is_the_culprit else step()
            me.note(("nccl" in torch.distributed.get_backend(), gradient))
            return gradient

        limits = {"stall_timeout": 30, "failure_timeout": 5}
        me.study().optimize(objective, 3, catch=Exception, **limits)

    job = on_one_card(script)

    assert (job.value, job.states) == (None, ["COMPLETE", "FAIL", "COMPLETE"]), job.output
    assert job.failure(1)["type"] in FAULTS[fault][1]
    assert job.notes == [[(True, 12)] * 2] * 2


def test_a_trial_grows_from_one_nccl_rank_to_two(on_one_card):
    def script(me):
        def objective(trial, comm):
            latest = trial.checkpoint_dir / "epoch.pt"
            for epoch in range(int(torch.load(latest)) if latest.exists() else 0, 5):
                me.note((epoch, step()))
                time.sleep(0.2)
                if comm.rank() == 0:
                    torch.save(torch.tensor(epoch + 1, device=DEVICE), latest)
                trial.report(epoch, epoch)
                trial.should_prune()
            return 0

        growing(me, objective)

    job = on_one_card(script)

    assert [(trial.value, sizes(trial)) for trial in job.trials] == [(0, [1, 2])], job.output
    assert [epoch for epoch, _ in job.notes[0]] == list(range(5))
    assert (job.notes[0][0], job.notes[0][-1], job.notes[1][-1]) == ((0, 8), (4, 12), (4, 12))


def test_ranks_that_talk_through_nccl_alone_are_not_taken_for_copies(on_one_card):
    def script(me):
        def alone(trial, comm):
            trial.report(torch.ones(1, device=DEVICE).item(), 0)
            return trial.should_prune()

        def together(trial, comm):
            torch.distributed.all_reduce(total := torch.ones(1, device=DEVICE))
            return total.item()

        warnings = []
        for objective in (alone, together):
            with logged() as messages:
                me.study(storage=None).optimize(objective, 1)
            warnings.append(sum("were copies" in text for text in messages))
        return warnings

    assert on_one_card(script).value == [1, 0]


def test_after_sigterm_the_ranks_take_more_steps_and_save(on_one_card):
    def script(me):
        def objective(trial, comm):
            heard, votes = [], torch.zeros(1, device=DEVICE)
            signal.signal(signal.SIGTERM, lambda *args: heard.append(True))
            if step() and trial.rank == 0:
                os.kill(driver, signal.SIGTERM)
            while not votes.item():
                torch.distributed.all_reduce(votes.fill_(len(heard)))
            # By now the watchdog would have broken the group of an objective with no handler.
            time.sleep(2)
            gradient = torch.tensor(step(), device=DEVICE)
            torch.save(gradient, me.folder / f"saved-{trial.rank}.pt")
            return 0

        driver = os.getpid()
        me.study().optimize(objective, 2)

    job = on_one_card(script)

    assert (job.error[:2], job.states) == (("SystemExit", "143"), ["FAIL", "WAITING"]), job.output
    assert [torch.load(path, "cpu").item() for path in job.folder.glob("saved-*")] == [12, 12]


def test_lightning_divides_the_data_and_is_pruned(on_one_card):
    def script(me):
        def objective(trial, comm):
            import lightning
            from harness.lightning_training import Module

            from optuna_mn.lightning import PruningCallback, trainer_kwargs

            class Noting(lightning.Callback):
                def on_train_batch_end(self, trainer, module, outputs, batch, index):
                    me.note((trial.number, batch.device.type, sorted(batch.tolist())))

            callbacks = [PruningCallback(trial, "score"), Noting()]
            trainer = lightning.Trainer(**trainer_kwargs(trial), max_epochs=2, callbacks=callbacks)
            data = torch.utils.data.DataLoader(range(4), 2)
            trainer.fit(Module(score=float(trial.number)), data, data)
            return 0

        me.study(pruner=optuna.pruners.ThresholdPruner(upper=0.5)).optimize(objective, 2)

    job = on_one_card(script)

    assert (job.value, job.states) == (None, ["COMPLETE", "PRUNED"]), job.output
    for notes in job.notes:
        assert [note[:2] for note in notes] == [(0, DEVICE), (0, DEVICE), (1, DEVICE)]
    for one, other in zip(*job.notes, strict=True):
        assert sorted(one[2] + other[2]) == [0, 1, 2, 3]


@pytest.mark.parametrize("has_callback", [True, False])
def test_the_trainer_gives_the_loss_of_one_process_on_the_cpu(on_one_card, tmp_path, has_callback):
    from harness.transformers_training import samples, trainer_for

    def script(me):
        def objective(trial, comm):
            from optuna_mn.transformers import PruningCallback

            callbacks = [PruningCallback(trial, "loss")] * has_callback
            arguments = {"use_cpu": DEVICE == "cpu", "average_tokens_across_devices": True}
            trainer = trainer_for(me.folder / "run", 2, callbacks, samples(8), **arguments)
            trainer.train()
            me.note(trainer.model.device.type)
            return trainer.evaluate()["eval_loss"]

        me.study().optimize(objective, 1)

    job = on_one_card(script)
    alone = trainer_for(tmp_path / "alone", 1, (), samples(8))
    alone.train()

    assert (job.value, job.notes) == (None, [[DEVICE]] * 2), job.output
    assert len(job.trials[0].intermediate_values) == 3 * has_callback
    assert job.trials[0].value == pytest.approx(alone.evaluate()["eval_loss"], rel=1e-2)


# CUDA refuses the driver's own list, which names one card twice.
OPENS_THE_GPU = """
import os, torch, unittest.mock
card = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0]
with unittest.mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=card):
    torch.zeros(1, device="cuda")
"""


@pytest.mark.parametrize("an_import_opens_it", [False, True])
def test_workers_are_forked_unless_an_import_has_opened_the_gpu(on_one_card, an_import_opens_it):
    def script(me):
        def objective(trial, comm):
            me.note((psutil.Process().cmdline()[2], step()))
            return torch.rand(1, dtype=torch.double, device=DEVICE).item()

        if an_import_opens_it:
            (folder := me.folder / "site-packages").mkdir()
            (folder / "lightning.py").write_text(OPENS_THE_GPU)
            sys.path.insert(0, str(folder))
        for name in ("lightning", *["transformers.trainer"] * (not an_import_opens_it)):
            importlib.import_module(name)
        me.study(comm=me.cluster(reuse_workers=False)).optimize(objective, 2)

    job = on_one_card(script)

    assert (job.value, job.states) == (None, ["COMPLETE"] * 2), job.output
    assert job.notes == [[("worker" if an_import_opens_it else "agent", 12)] * 2] * 2, job.output
    assert ("an import has opened a GPU" in job.output) == an_import_opens_it
    assert job.trials[0].value != job.trials[1].value


def test_a_greedy_trial_fails_alone_while_its_neighbour_takes_its_whole_share(launcher):
    assert torch.cuda.is_available(), "These tests need a GPU and a CUDA build of torch."
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

    def script(me):
        def objective(trial, comm):
            share = torch.cuda.get_device_properties(0).total_memory // 2 - (1 << 30)
            held = []
            if trial.number == 0:
                try:
                    while True:
                        held.append(torch.empty(share // 20, dtype=torch.uint8, device=DEVICE))
                finally:
                    me.note(len(held))
                    (me.folder / "full").touch()
                    me.wait_for("trained")
            me.wait_for("full")
            held.append(torch.empty(share * 8 // 10, dtype=torch.uint8, device=DEVICE))
            gradient = step()
            (me.folder / "trained").touch()
            return gradient

        study = me.study(comm=me.cluster(trials_per_gpu=2))
        study.optimize(objective, 2, catch=torch.OutOfMemoryError, trial_timeout=90)

    job = launcher("cluster-torch").to_the_end(script, 2, env={"CUDA_VISIBLE_DEVICES": card})

    assert (job.value, job.states) == (None, ["FAIL", "COMPLETE"]), job.output
    assert (job.failure(0)["type"], job.trials[1].value) == ("OutOfMemoryError", 8)
    assert job.notes[0] in ([18], [19], [20])
