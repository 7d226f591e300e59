"""`shard`, `gather`, `mean` and `AverageMeter` give the one-process result."""

import collections
import math

import numpy as np
import pytest

from optuna_mn import AverageMeter, gather, mean, shard

Pair = collections.namedtuple("Pair", "left right")
SIZES = [0, 1, 2, 3, 4, 5, 7, 21, 297]


def samples(size):
    rng = np.random.default_rng(size)
    dtype = rng.choice(["f4", "f8", "i2", "?", "c8", "U3", "M8[s]"])
    return {
        "array": rng.integers(0, 99, (size, *rng.integers(0, 4, rng.integers(0, 3)))).astype(dtype),
        "ragged": [list(range(length)) for length in rng.integers(0, 5, size)],
        "pair": Pair(rng.normal(size=size), np.array([{"i": i} for i in range(size)], object)),
    }


def rows(data, picked):
    picked = np.array(picked, int)
    return {
        "array": data["array"][picked],
        "ragged": [data["ragged"][row] for row in picked],
        "pair": Pair(*(part[picked] for part in data["pair"])),
    }


def assert_same(got, expected):
    np.testing.assert_array_equal(got["array"], expected["array"], strict=True)
    assert got["ragged"] == expected["ragged"]
    np.testing.assert_array_equal(got["pair"].left, expected["pair"].left, strict=True)
    np.testing.assert_array_equal(got["pair"].right, expected["pair"].right, strict=True)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_results_equal_one_processs(mpich_or_torch, ranks):
    def script(me):
        means = []
        for size in SIZES:
            data, mine = samples(size), shard(range(size), me.comm)
            assert size // ranks <= len(mine) <= math.ceil(size / ranks)
            assert_same(gather(rows(data, mine), me.comm), data)

            shuffled = np.random.default_rng(0).permutation(size)
            padded = np.resize(shuffled, math.ceil(size / ranks) * ranks)[me.rank :: ranks]
            assert_same(gather(rows(data, padded), me.comm, indices=padded), data)

            if size:
                scores = np.asarray(shard(data["pair"].left, me.comm))
                part = scores.mean() if len(scores) else float("nan")
                got = mean({"one": part, "two": np.array([part, 1])}, me.comm, weight=len(scores))
                meter = AverageMeter()
                for score in scores:
                    meter.update(score)
                means.append([got["one"], got["two"][0], meter.global_avg(me.comm)])
        return means

    means = mpich_or_torch(script, ranks).value

    expected = [[samples(size)["pair"].left.mean()] * 3 for size in SIZES[1:]]
    np.testing.assert_allclose(means, expected, rtol=1e-12)


def test_a_rank_without_samples_need_not_know_their_form(launch):
    def script(me):
        mine = {"x": np.ones((2, 3), ["f4", "", "f8"][me.rank])} if me.rank != 1 else {}
        whole = gather(mine, me.comm, indices=[[3, 2], [], [1, 0]][me.rank])["x"]
        average = mean({"a": 2.0} if me.rank else None, me.comm, weight=me.rank)
        return whole.shape, whole.dtype, gather([], me.comm), average

    assert launch(script).value == ((4, 3), np.float64, [], {"a": 2.0})


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (
            lambda c: gather({c.rank > 0: [1]}, c),
            ValueError,
            r"ranks 1-2:  dict with the keys \[True",
        ),
        (lambda c: gather({"x": np.ones((1, c.rank + 1))}, c), ValueError, r"`values\['x'\]`"),
        (lambda c: gather([1] if c.rank else np.ones(1), c), ValueError, "list of 1"),
        (lambda c: gather(np.array(["a" if c.rank else 1]), c), ValueError, "cannot join"),
        (lambda c: gather([1] if c.rank else 1.0, c), TypeError, "use `mean`"),
        (lambda c: gather([c.rank and (lambda: 0)], c), TypeError, "cannot send"),
        (lambda c: gather([1], c, indices=[0] * (c.rank + 1)), ValueError, "one index for each"),
        (lambda c: gather([1], c, indices=[0] if c.rank else None), ValueError, "cannot join"),
        (lambda c: mean(1, c, weight=0), ValueError, "the weight is 0 on every rank"),
        (lambda c: mean(1, c, weight=1 - c.rank), ValueError, "0 or more"),
        (lambda c: mean(1 if c.rank else None, c), TypeError, "must be a real number"),
        (lambda c: mean({c.rank: 1}, c), ValueError, "same keys and shapes"),
        (lambda c: mean(np.ones(c.rank + 1), c), ValueError, "same keys and shapes"),
        (lambda c: AverageMeter().global_avg(c), ValueError, "nothing to average"),
        (lambda c: shard(iter([1]), c), TypeError, "needs a sequence"),
    ],
)
def test_bad_input_raises_on_every_rank_and_leaves_them_in_step(mpich, call, kind, words):
    def script(me):
        with pytest.raises(kind, match=words):
            call(me.comm)
        return gather([me.rank], me.comm)

    assert mpich(script).value == [0, 1, 2]


def test_an_error_that_one_rank_caused_is_recorded_as_that_ranks(launch):
    def script(me):
        me.study().optimize(
            lambda t, comm: mean("x" if me.rank == 2 else 1, comm), 1, catch=TypeError
        )

    assert launch(script).failure(0)["rank"] == 2


def test_a_shard_is_a_lazy_view(mpich):
    def script(me):
        class Dataset:
            def __len__(self):
                return 7

            def __getitem__(self, index):
                read.append(index)
                return index * 10

        read = []
        part = shard(Dataset(), me.comm)
        assert read == []
        with pytest.raises(IndexError):
            part[len(part)]
        return list(part), part[-1], part[1:], part[np.array([1, 0])]

    assert mpich(script, 2).values == [
        ([0, 10, 20, 30], 30, [10, 20, 30], [10, 0]),
        ([40, 50, 60], 60, [50, 60], [50, 40]),
    ]


def test_average_meter_with_per_class_counts(mpich):
    def script(me):
        meter = AverageMeter()
        meter.update(99)
        meter.reset()
        if me.rank < 2:
            meter.update([1 + me.rank, float("nan"), 4], n=[1 + me.rank, 0, me.rank])
            meter.update([0, float("nan"), 1], n=[1, 0, 2])
        return np.asarray(meter.avg).tolist(), meter.global_avg(me.comm).tolist()

    whole = [1.0, 0.0, 8 / 5]
    assert mpich(script).values == [([0.5, 0, 1], whole), ([4 / 3, 0, 2], whole), (0, whole)]


@pytest.mark.extended
@pytest.mark.parametrize("launch", ["openmpi", "torch"], indirect=True)
def test_a_total_above_two_gigabytes(launch):
    def script(me):
        part = np.zeros(2**31 + 5 if me.rank else 3, np.uint8)
        part[[0, -1]] = 1 + 2 * me.rank, 2 + 2 * me.rank
        whole = gather(part, me.comm)
        return len(whole), whole[[0, 2, 3, -1]].tolist(), np.count_nonzero(whole)

    assert launch(script, 2).value == (2**31 + 8, [1, 2, 3, 4], 4)


def test_jax_arrays(mpich):
    def script(me):
        import jax.numpy as jnp

        mine = jnp.arange(me.rank * 2, me.rank * 2 + 3)
        half = mine.astype(jnp.bfloat16)
        whole = gather({"half": half, "pairs": mine[:, None] * jnp.ones(2)}, me.comm, indices=mine)
        averages = mean({"one": half[0], "each": half}, me.comm, weight=jnp.array(me.rank * 2 + 1))
        return (
            (str(whole["half"].dtype), whole["half"].astype(int).tolist(), whole["pairs"].shape),
            (averages["one"], averages["each"].tolist()),
        )

    job = mpich.to_the_end(script, 2)

    assert job.value == (("bfloat16", [0, 1, 2, 3, 4], (5, 2)), (1.5, [1.5, 2.5, 3.5]))
