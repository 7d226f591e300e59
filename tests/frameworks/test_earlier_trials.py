"""What a trial leaves in its process does not spoil the next, in a job or on a `Cluster`."""

import json

import pytest
from harness import processes
from harness.commands import write

pytestmark = pytest.mark.extended


@pytest.mark.parametrize("kind", ["torch", "cluster-torch"])
def test_every_new_model_is_compiled_and_the_same_model_only_once(launcher, kind):
    # Trial 13 is itself over torch's limit of 8, which it would be alone too.
    depths = [[n] for n in range(1, 12)] + [[11], [1], range(12, 22), [22], [22]]

    def script(me):
        import torch

        graphs = []

        class Net(torch.nn.Module):
            def __init__(self, depth):
                super().__init__()
                self.layers = torch.nn.ModuleList(torch.nn.ReLU() for _ in range(depth))

            def forward(self, x):
                for layer in self.layers:
                    x = layer(x)
                return x

        def counting(graph, inputs):
            graphs.append(graph)
            return graph.forward

        def objective(trial, comm):
            graphs.clear()
            for depth in depths[trial.number]:
                torch.compile(Net(depth), backend=counting)(torch.ones(4))
            me.note(len(graphs))
            return 0

        me.study().optimize(objective, len(depths))

    job = launcher(kind)(script, 2)

    assert job.notes == [[1] * 11 + [0, 0, 8, 1, 0]] * 2


TRACKED = """
    import json, sys
    import lightning, optuna_mn, optuna_mn.torch, torch, wandb
    from lightning.pytorch.loggers import WandbLogger
    from optuna_mn.lightning import trainer_kwargs

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def objective(trial, comm):
        logger = WandbLogger(name=f"trial-{trial.number}")
        trainer = lightning.Trainer(**trainer_kwargs(trial), max_epochs=1, logger=logger)
        trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(4, 2), 2))
        if comm.rank() == 0:
            print(json.dumps([wandb.run.name, wandb.run.id]), file=open("runs", "a"))
        if trial.number == 1:
            raise MemoryError
        return 0

    on_a_cluster = sys.argv[1] == "cluster"
    comm = optuna_mn.Cluster("torch", ranks=2) if on_a_cluster else optuna_mn.torch.world()
    study = optuna_mn.create_study(comm=comm)
    seen = []
    note = lambda study, trial: seen.append(wandb.run and wandb.run.name)
    study.optimize(objective, 3, catch=MemoryError, callbacks=[note])
    assert wandb.run is None

    if not on_a_cluster:
        assert seen == [f"trial-{n}" for n in range(3) if study.rank == 0]
        with wandb.init(name="the script's own") as run:
            study.optimize(lambda trial, comm: 0, 1)
            assert wandb.run is run
"""


def exit_code(folder, run_id):
    """What a small offline run has recorded as its end. Its file and each record have a header."""
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = folder.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    data = path.read_bytes()[7:]
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        record, data = Record.FromString(data[7:end]), data[end:]
        if record.HasField("exit"):
            return record.exit.exit_code


@pytest.mark.parametrize("mode", ["job", "cluster"])
def test_each_trial_has_a_wandb_run_of_its_own(tmp_path, mode):
    processes.need_network_namespaces()
    write(tmp_path, "tune.py", TRACKED)
    only_loopback = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    launch = processes.command("torchrun" if mode == "job" else "alone", 2, "tune.py", mode)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}

    code, output = processes.run([*only_loopback, *launch], tmp_path, env=offline)

    assert code == 0, output
    names, ids = zip(*map(json.loads, (tmp_path / "runs").read_text().splitlines()), strict=True)
    assert names == ("trial-0", "trial-1", "trial-2")
    assert [exit_code(tmp_path, each) for each in ids] == [0, 1, 0]
