"""A ChainerMN search that picks up where it was stopped, in mid-epoch. Run it again to resume.

mpiexec -n 2 python -m mpi4py examples/chainer_resume.py
"""

import optuna_mn.chainer  # isort: skip  (first: it makes Chainer work on a current NumPy)

import chainer
import chainer.functions as F
import chainer.links as L
import chainermn
from sklearn.datasets import load_digits

digits = load_digits()
samples = chainer.datasets.TupleDataset((digits.data / 16).astype("f"), digits.target.astype("i"))
train, validation = chainer.datasets.split_dataset_random(samples, 1500, seed=0)


def objective(trial, comm):
    width = trial.suggest_int("width", 16, 128, log=True)
    network = chainer.Sequential(L.Linear(64, width), F.relu, L.Linear(width, 10))
    sgd = chainer.optimizers.MomentumSGD(trial.suggest_float("lr", 1e-3, 0.3, log=True))
    optimizer = chainermn.create_multi_node_optimizer(sgd, comm).setup(L.Classifier(network))
    batches = chainer.iterators.SerialIterator(chainermn.scatter_dataset(train, comm), 32)
    updater = chainer.training.StandardUpdater(batches, optimizer)
    trainer = chainer.training.Trainer(updater, (25, "epoch"), out=str(trial.checkpoint_dir))

    # A snapshot holds the model, the optimizer and the iterator's position. The shards are of
    # equal length, so rank 0's position fits every rank.
    latest = trial.checkpoint_dir / "latest"
    if latest.exists():
        chainer.serializers.load_npz(latest, updater, path="updater/")
        print(f"Rank {trial.rank} resumes at epoch {batches.epoch_detail:.2f}", flush=True)
    if trial.rank == 0:
        snapshot = chainer.training.extensions.snapshot(filename=latest.name)
        trainer.extend(snapshot, trigger=(50, "iteration"))
    trainer.run(show_loop_exception_msg=False)

    part = optuna_mn.shard(validation, comm)
    x, labels = chainer.dataset.concat_examples(part)
    return optuna_mn.mean(F.accuracy(network(x), labels), comm, weight=len(part))


study = optuna_mn.create_study(
    study_name="chainer-resume",
    storage="sqlite:///resume.db",
    direction="maximize",
    load_if_exists=True,
    comm=chainermn.create_communicator("naive"),
    checkpoint_dir="checkpoints",
    heartbeat_interval=5,
)
study.optimize(objective, total_trials=5)
if study.rank == 0:
    print(f"Best accuracy {study.best_value:.4f} with {study.best_params}")
