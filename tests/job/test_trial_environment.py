"""Child processes and libraries see the trial's ranks as their world."""

import os
import subprocess
import sys

import pytest
from harness.children import CHILD

import optuna_mn

NAMES = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]


def meet_the_other_group(me):
    (me.folder / f"group-{me.rank // 2}").touch()
    me.wait_for(f"group-{1 - me.rank // 2}")


def test_the_variables_describe_the_trial_and_are_put_back(launch):
    def script(me):
        def objective(trial, comm):
            meet_the_other_group(me)
            me.note([os.environ[name] for name in NAMES])
            return 0

        before = dict(os.environ)
        me.study(ranks_per_trial=2).optimize(objective, 2)
        return dict(os.environ) == before

    job = launch(script, 4)

    assert job.value is True
    seen = [note for [note] in job.notes]
    assert [note[:5] for note in seen] == [
        [str(rank % 2), "2", str(rank), "2", "127.0.0.1"] for rank in range(4)
    ]
    assert seen[0][5] == seen[1][5] != seen[2][5] == seen[3][5]


def test_an_mpi_job_of_one_group_keeps_its_environment(mpich):
    def script(me):
        before = dict(os.environ)
        me.study().optimize(lambda trial, comm: me.note(dict(os.environ) == before) or 0, 1)

    assert mpich(script, 2).notes == [[True], [True]]


@pytest.mark.extended
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_children_of_each_trial_form_a_world_of_their_own(torchrun, ranks):
    def script(me):
        def objective(trial, comm):
            if ranks == 4:
                meet_the_other_group(me)
            line = [sys.executable, "-c", CHILD, str(trial.number)]
            child = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True, timeout=90)
            me.note((trial.number, child.stdout.splitlines()[-1]))
            return 0

        me.study(ranks_per_trial=2).optimize(objective, 2)

    job = torchrun(script, ranks)

    assert job.value is None
    notes = sorted(note for notes in job.notes for note in notes)
    assert notes == [(0, "0.0 2")] * 2 + [(1, "1.0 2")] * 2


@pytest.mark.parametrize("made", ["nowhere", "before", "once"])
def test_accelerate_follows_the_trial_and_then_the_job(torchrun, made):
    def script(me):
        import torch
        from accelerate import Accelerator, PartialState
        from accelerate.state import AcceleratorState

        def samples(accelerator, comm):
            loader = accelerator.prepare(torch.utils.data.DataLoader(range(16), 2))
            return sorted(optuna_mn.gather([int(x) for batch in loader for x in batch], comm))

        def objective(trial, comm):
            meet_the_other_group(me)
            precision = ["no", "bf16"][len(precisions) % 2]
            accelerator = shared or Accelerator(cpu=True, mixed_precision=precision)
            precisions.append(precision)
            me.note((samples(accelerator, comm), accelerator.is_main_process))
            return 0

        AcceleratorState._reset_state(True)
        shared, precisions = Accelerator(cpu=True) if made == "once" else None, []
        if made == "before":
            PartialState(cpu=True)
        me.study(ranks_per_trial=2).optimize(objective, 5)
        after = shared or Accelerator(cpu=True)
        return samples(after, me.comm), after.is_main_process

    job = torchrun(script, 4)

    whole = list(range(16))
    assert job.values == [(whole, rank == 0) for rank in range(4)]
    for rank, notes in enumerate(job.notes):
        assert notes == [(whole, rank % 2 == 0)] * max(1, len(notes))


def test_a_trial_that_fails_while_accumulating_gradients_leaves_accelerate_clean(torchrun):
    def script(me):
        import torch
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState

        def objective(trial, comm):
            accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2 - trial.number)
            me.note((accelerator.sync_gradients, accelerator.gradient_state.in_dataloader))
            for _ in accelerator.prepare(torch.utils.data.DataLoader(range(16))):
                with accelerator.accumulate():
                    raise MemoryError

        AcceleratorState._reset_state(True)
        me.study().optimize(objective, 2, catch=MemoryError)

    assert torchrun(script, 4).notes == [[(True, False)] * 2] * 4
