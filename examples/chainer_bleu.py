"""Tune corpus BLEU, which cannot be averaged over ranks, on outputs of varying length.

mpiexec -n 2 python -m mpi4py examples/chainer_bleu.py
"""

import optuna_mn.chainer  # isort: skip  (first: it makes Chainer work on a current NumPy)

import chainer
import chainer.functions as F
import chainer.links as L
import chainermn
import numpy as np
import sacrebleu

from optuna_mn.chainer import MultiNodeAggregationEvaluator

# A generated language: each word has one translation, and the translation 0 is left out.
WORDS = 60
rng = np.random.default_rng(0)
dictionary = rng.integers(0, 20, WORDS).astype("i")
sentences = [rng.integers(0, WORDS, rng.integers(4, 16)).astype("i") for _ in range(501)]
train, validation = sentences[:400], sentences[400:]


def as_text(words):
    return " ".join(f"w{word}" for word in words if word != 0)


class Bleu(MultiNodeAggregationEvaluator):
    def preprocess(self, batch):
        return (batch,), [as_text(dictionary[sentence]) for sentence in batch]

    def aggregate(self, results):
        outputs, references = [], []
        for translated, expected in results:
            outputs += translated
            references += expected
        return {"bleu": sacrebleu.corpus_bleu(outputs, [references]).score}


def objective(trial, comm):
    width = trial.suggest_int("width", 2, 32, log=True)
    model = chainer.Sequential(L.EmbedID(WORDS, width), L.Linear(width, 20))
    adam = chainer.optimizers.Adam(trial.suggest_float("lr", 1e-3, 0.1, log=True))
    optimizer = chainermn.create_multi_node_optimizer(adam, comm).setup(model)
    words = np.concatenate(optuna_mn.shard(train, comm)[:])
    for _ in range(40):
        optimizer.update(lambda: F.softmax_cross_entropy(model(words), dictionary[words]))

    def translate(batch):
        return [as_text(model(sentence).array.argmax(axis=1)) for sentence in batch]

    batches = chainer.iterators.SerialIterator(optuna_mn.shard(validation, comm), 16, False)
    return Bleu(comm, batches, model, eval_func=translate)(None)["bleu"]


study = optuna_mn.create_study(
    study_name="bleu",
    storage="sqlite:///bleu.db",
    sampler=optuna_mn.CurveSampler(seed=0),
    direction="maximize",
    load_if_exists=True,
    comm=chainermn.create_communicator("naive"),
)
study.optimize(objective, n_trials=15)
if study.rank == 0:
    print(f"Best BLEU {study.best_value:.1f} with {study.best_params}")
