"""Chainer's evaluator and pruning extension."""

import itertools

import numpy as np
import optuna
import pytest
from harness.chainer_training import communicator
from harness.searching import extended
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score, roc_auc_score

from optuna_mn import shard
from optuna_mn.chainer import ChainerPruningExtension, MultiNodeAggregationEvaluator

import chainer  # isort: skip
from chainer import iterators, training  # isort: skip

DIGITS = load_digits()
X, Y = (DIGITS.data[:297] / 16).astype("f"), DIGITS.target[:297].astype("i")
W = np.stack([X[digit == Y].mean(0) - X.mean(0) for digit in range(10)])


class Net(chainer.Chain):
    def forward(self, x):
        assert not chainer.config.train
        assert not chainer.config.enable_backprop
        return chainer.functions.softmax(chainer.functions.dropout(x) @ W.T)


def metrics(scores, labels):
    return {
        "auc": roc_auc_score(labels, scores, multi_class="ovr"),
        "f1": f1_score(labels, scores.argmax(1), average="macro"),
    }


class Scores(MultiNodeAggregationEvaluator):
    def aggregate(self, results):
        scores, rests = zip(*results, strict=True)
        labels = [rest["t"] if isinstance(rest, dict) else rest[0] for rest in rests]
        return metrics(np.concatenate(scores), np.concatenate(labels))


class Handmade(chainer.dataset.Iterator):
    def __init__(self, data):
        self.data, self.position = data, 0

    def __next__(self):
        if self.position >= len(self.data):
            raise StopIteration
        self.position += 32
        return self.data[self.position - 32 : self.position]


ITERATORS = [
    lambda data: iterators.SerialIterator(data, 32, repeat=False),
    lambda data: iterators.MultithreadIterator(data, 32, repeat=False, shuffle=False),
    lambda data: iterators.MultiprocessIterator(data, 32, repeat=False, n_processes=1),
    Handmade,
]


def old_style(batch, device):
    assert device == -1
    return chainer.dataset.concat_examples(batch, device)


@chainer.dataset.converter()
def new_style(batch, device):
    assert isinstance(device, chainer.backend.Device)
    return chainer.dataset.concat_examples(batch, device)


@pytest.mark.parametrize("ranks", [3, *extended(1, 2, 4)])
def test_the_evaluator_gives_scikit_learns_one_process_metrics(mpich, ranks):
    def script(me):
        comm = communicator()
        import chainermn

        pairs = chainer.datasets.TupleDataset(X, Y)
        tabular = chainer.dataset.tabular.from_data({"x": X, "t": Y})
        transformed = chainer.datasets.TransformDataset(range(len(X)), lambda i: (X[i], Y[i]))
        parts = [shard(data, comm) for data in (pairs, tabular, transformed)]
        parts.append(chainermn.scatter_dataset(pairs, comm, force_equal_length=False))
        parts.append(pairs if me.rank == ranks - 1 else [])
        converters = itertools.cycle([None, old_style, new_style])
        results = []
        for make, part in itertools.product(ITERATORS, parts):
            with make(part) as iterator:
                evaluator = Scores(comm, iterator, Net(), -1, next(converters))
                results += [evaluator(None), evaluator(None)]
        return results

    with chainer.using_config("train", False), chainer.no_backprop_mode():
        expected = metrics(Net()(X).array, Y)

    assert mpich(script, ranks).value == [pytest.approx(expected, abs=1e-12)] * 40


def test_a_detection_style_subclass_needs_no_gpu(mpich):
    def script(me):
        class Detector(chainer.Link):
            def predict(self, images):
                return [np.arange(len(image)) for image in images], [len(i) for i in images]

        class Detection(MultiNodeAggregationEvaluator):
            def preprocess(self, batch):
                images, boxes = map(list, zip(*batch, strict=True))
                return (images,), (boxes,)

            def postprocess(self, in_values, results, rest_values):
                return results, rest_values

            def aggregate(self, results):
                predictions, truths = zip(*results, strict=True)
                found = [len(boxes) for batch, _ in predictions for boxes in batch]
                me.note((found, [box for (batch,) in truths for box in batch]))

        comm, model = communicator(), Detector()
        data = shard([(np.zeros(size), size) for size in range(7)], comm)
        iterator = iterators.SerialIterator(data, 2, repeat=False, shuffle=False)
        return Detection(comm, iterator, model, device=comm.intra_rank, eval_func=model.predict)(
            None
        )

    job = mpich(script)

    assert job.value is None
    assert job.notes == [[(list(range(7)), list(range(7)))], [], []]


def test_defaults_max_batches_and_the_progress_hook(mpich):
    def script(me):
        for_ever = iterators.SerialIterator(np.full((3, 1), me.rank, "f"), 1)
        with pytest.raises(ValueError, match="repeats for ever"):
            MultiNodeAggregationEvaluator(me.comm, for_ever, None)
        double = chainer.Sequential(lambda x: chainer.Variable(x) * 2)
        evaluator = MultiNodeAggregationEvaluator(
            me.comm,
            for_ever,
            double,
            max_batches=2,
            progress_hook=lambda batch: me.note(len(batch)),
        )
        return [(type(results), results.item(), rest) for results, rest in evaluator(None)]

    job = mpich(script, 2)

    assert job.value == [(np.ndarray, value, ()) for value in (0, 0, 2, 2)]
    assert job.notes == [[1, 1], []]


@pytest.mark.parametrize("where", ["aggregate", "postprocess"])
def test_an_error_is_raised_on_every_rank(mpich, where):
    def script(me):
        evaluator = MultiNodeAggregationEvaluator(me.comm, [[X[0]]], lambda x: x)
        setattr(evaluator, where, lambda *args: 1 / (me.rank - (where == "postprocess")))
        evaluator(None)

    assert mpich(script).error.type == "ZeroDivisionError"


def make_trainer(me, epochs):
    model = chainer.links.Classifier(chainer.links.Linear(64, 10))
    optimizer = chainer.optimizers.SGD()
    optimizer.setup(model)
    batches = iterators.SerialIterator(chainer.datasets.TupleDataset(X[:8], Y[:8]), 4)
    updater = training.updaters.StandardUpdater(batches, optimizer)
    return model, training.Trainer(updater, (epochs, "epoch"), out=str(me.folder))


def test_in_a_trainer_it_reports_on_every_rank_and_leaves_main_loss_alone(mpich):
    def script(me):
        class Count(MultiNodeAggregationEvaluator):
            def aggregate(self, results):
                return {"batches": len(list(results))}

        def observe(trainer):
            differs_from_the_evaluations = (
                trainer.observation["main/loss"].array != model.loss.array
            )
            me.note((trainer.observation["validation/batches"], differs_from_the_evaluations))

        model, trainer = make_trainer(me, 2)
        trainer.extend(Count(me.comm, [[(X[0], Y[0])]] * me.rank, model))
        trainer.extend(observe, trigger=(1, "epoch"))
        trainer.run()

    assert mpich(script).notes == [[(3, False)] * 2, [(3, True)] * 2, [(3, True)] * 2]


@pytest.mark.parametrize(
    ("trigger", "steps"),
    [
        (lambda: (1, "epoch"), [1, 2, 3]),
        (lambda: training.triggers.IntervalTrigger(3, "iteration"), [3, 6]),
        (lambda: training.triggers.ManualScheduleTrigger([1, 4, 5], "epoch"), [1, 4]),
    ],
)
def test_pruning_when_only_rank_0_has_the_observation(mpich, trigger, steps):
    def script(me):
        def objective(trial, comm):
            def observe(trainer):
                score = [0, trainer.updater.epoch, float("nan")][trial.number]
                chainer.report({"score": chainer.Variable(np.array(score, "f"))})

            _, trainer = make_trainer(me, 5)
            if me.rank == 0:
                trainer.extend(observe, priority=training.PRIORITY_WRITER)
            trainer.extend(ChainerPruningExtension(trial, "score", trigger()))
            trainer.run(show_loop_exception_msg=False)
            return 0

        me.study(pruner=optuna.pruners.ThresholdPruner(upper=2.5)).optimize(objective, 3)

    job = mpich(script)

    assert job.value is None
    assert job.states == ["COMPLETE", "PRUNED", "PRUNED"]
    assert sorted(job.trials[1].intermediate_values) == steps
    assert np.isnan(job.trials[2].intermediate_values[steps[0]])


@pytest.mark.parametrize(
    "trigger",
    [
        lambda: (3, "epoch"),
        lambda: (2, "epoch"),
        lambda: (5, "iteration"),
        lambda: training.triggers.ManualScheduleTrigger([2, 9], "epoch"),
    ],
)
def test_the_last_report_never_prunes(mpich, trigger):
    def script(me):
        def objective(trial, comm):
            _, trainer = make_trainer(me, 3)
            trainer.extend(ChainerPruningExtension(trial, "main/loss", trigger()))
            trainer.run()
            return 0

        me.study(pruner=optuna.pruners.ThresholdPruner(upper=-1)).optimize(objective, 1)

    job = mpich(script)

    assert (job.value, job.states) == (None, ["COMPLETE"])
    assert len(job.trials[0].intermediate_values) == 1


def test_a_key_that_never_appears_is_named_beside_those_that_do(mpich):
    def script(me):
        def objective(trial, comm):
            with pytest.raises(TypeError, match="`pruner_trigger` must be"):
                ChainerPruningExtension(trial, "main/loss", lambda trainer: True)
            _, trainer = make_trainer(me, 2)
            trainer.extend(ChainerPruningExtension(trial, "main/acc", (1, "epoch")))
            trainer.run()

        me.study().optimize(objective, 2)

    message = mpich(script).error.message

    assert "'main/acc' was never there" in message
    assert "['main/accuracy', 'main/loss']" in message
