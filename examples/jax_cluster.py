"""Tune a JAX model whose batch is sharded over the trial's ranks.

Run it with: python jax_cluster.py
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import optuna_mn

images, labels = load_digits(return_X_y=True)
images = images / 16


@functools.cache
def sharding():
    """JAX joins its peers once in a process, and a Cluster's workers keep theirs."""
    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    size, rank, gpu = (int(os.environ[name]) for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK"))
    jax.distributed.initialize(address, size, rank, [gpu], coordinator_bind_address=address)
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))


def loss(weights, x, y):
    return -(jax.nn.log_softmax(x @ weights) * jax.nn.one_hot(y, 10)).sum(1).mean()


def objective(trial, comm):
    lr = trial.suggest_float("lr", 0.1, 3, log=True)
    parts = (np.asarray(optuna_mn.shard(data[:1500], comm)) for data in (images, labels))
    x, y = (jax.make_array_from_process_local_data(sharding(), part) for part in parts)
    step = jax.jit(lambda weights, x, y: weights - lr * jax.grad(loss)(weights, x, y))
    weights = np.zeros((64, 10))
    for _ in range(100):
        weights = jax.block_until_ready(step(weights, x, y))

    x, y = (jnp.array(np.asarray(optuna_mn.shard(data[1500:], comm))) for data in (images, labels))
    hits = (x @ np.asarray(weights)).argmax(1) == y
    return optuna_mn.mean(hits.mean(), comm, weight=len(hits))


study = optuna_mn.create_study(direction="maximize", comm=optuna_mn.Cluster("mpi", ranks=2))
study.optimize(objective, n_trials=4, stall_timeout=600)
print(f"Best accuracy {study.best_value:.4f} with {study.best_params}")
