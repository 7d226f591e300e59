"""A ChainerMN communicator, a study as old scripts share it, and a little training."""

import numpy as np
import optuna

import optuna_mn


def communicator():
    import optuna_mn.chainer  # noqa: F401

    import chainermn  # isort: skip

    return chainermn.create_communicator("naive")


def shared_study(me, **arguments):
    """As scripts for the old integration do it: every rank opens the study."""
    if me.rank == 0:
        optuna.create_study(study_name="test", storage=me.url)
    me.comm.barrier()
    return optuna.load_study(study_name="test", storage=me.url, **arguments)


def train(me, trial, comm):
    """Real data-parallel training. In trial 0, rank 1 runs out of memory in mid-epoch."""
    import chainer
    import chainermn

    model = chainer.links.Classifier(chainer.links.Linear(2, 2))
    optimizer = chainermn.create_multi_node_optimizer(chainer.optimizers.SGD(0.5), comm)
    optimizer.setup(model)
    x = np.random.default_rng(me.rank).normal(size=(64, 2)).astype("f")
    for step in range(30):
        if (trial.number, comm.rank, step) == (0, 1, 5):
            raise MemoryError
        optimizer.update(model, x, (x[:, 0] > 0).astype("i"))
    me.note(model.predictor.W.array.tolist())
    return optuna_mn.mean(model.accuracy, comm)
