"""Tune a ChainerMN network on scikit-learn's digits, with pruning.

mpiexec -n 2 python -m mpi4py examples/chainermn_digits.py [--storage postgresql://...]
"""

import argparse
import tempfile

import optuna_mn.chainer  # isort: skip  (first: it makes Chainer work on a current NumPy)

import chainer
import chainer.functions as F
import chainer.links as L
import chainermn
import numpy as np
import optuna
import sqlalchemy
from mpi4py import MPI
from sklearn.datasets import load_digits

from optuna_mn import ChainerMNStudy
from optuna_mn.chainer import ChainerPruningExtension, MultiNodeAggregationEvaluator

digits = load_digits()
samples = chainer.datasets.TupleDataset((digits.data / 16).astype("f"), digits.target.astype("i"))
train, validation = chainer.datasets.split_dataset_random(samples, 1500, seed=0)


class Accuracy(MultiNodeAggregationEvaluator):
    def aggregate(self, results):  # once, over every rank's batches
        hits = [scores.argmax(axis=1) == labels for scores, (labels,) in results]
        return {"accuracy": np.concatenate(hits).mean()}


def objective(trial, comm):
    network = chainer.Sequential()
    for layer in range(trial.suggest_int("layers", 1, 3)):
        network.append(L.Linear(trial.suggest_int(f"width_{layer}", 16, 256, log=True)))
        network.append(F.relu)
    network.append(L.Linear(10))

    sgd = chainer.optimizers.MomentumSGD(trial.suggest_float("lr", 1e-3, 0.3, log=True))
    optimizer = chainermn.create_multi_node_optimizer(sgd, comm).setup(L.Classifier(network))
    # Training needs equal shards, so that every rank takes the same number of steps.
    batches = chainer.iterators.SerialIterator(chainermn.scatter_dataset(train, comm), 32)
    # Evaluation needs unpadded ones, so that every sample counts once.
    held_out = chainer.iterators.SerialIterator(optuna_mn.shard(validation, comm), 128, False)
    evaluator = Accuracy(comm, held_out, network)

    updater = chainer.training.StandardUpdater(batches, optimizer)
    trainer = chainer.training.Trainer(updater, (20, "epoch"), out=tempfile.gettempdir())
    trainer.extend(evaluator)
    trainer.extend(ChainerPruningExtension(trial, "validation/accuracy", (1, "epoch")))
    trainer.run(show_loop_exception_msg=False)
    return evaluator(None)["accuracy"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--storage", default="sqlite:///digits.db", help="a SQLite or PostgreSQL URL")
parser.add_argument("--trials", type=int, default=30)
args = parser.parse_args()

comm = chainermn.create_communicator("naive")
if comm.rank != 0:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
# ChainerMNStudy wants the study on every rank. `optuna.load_study` would do; opened this way,
# ranks may race to create it, and `postgresql://` works with any driver.
own = optuna_mn.create_study(
    study_name="digits",
    storage=args.storage,
    direction="maximize",
    load_if_exists=True,
    comm=MPI.COMM_SELF,
).delegate
study = ChainerMNStudy(own, comm)
study.optimize(objective, n_trials=args.trials, show_progress_bar=True)

if comm.rank == 0:
    states = [trial.state.name for trial in study.trials]
    print(f"{states.count('COMPLETE')} complete and {states.count('PRUNED')} pruned trials.")
    print(f"Best: trial {study.best_trial.number}, accuracy {study.best_value:.4f}")
    print(f"with {study.best_params}")
    url = sqlalchemy.make_url(args.storage)  # prints with its password hidden
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg2")
    print(f"To browse the study, in this environment run: optuna-dashboard {url}")
