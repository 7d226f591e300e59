"""The reports, the value and the warnings that a program's output leads to."""

import math
import re
from pathlib import Path

import pytest

from optuna_mn._metrics import Watch
from optuna_mn._metrics.curve import Curve
from optuna_mn._metrics.text_reader import TextReader

OUTPUT = Path(__file__).parent / "output"


def read(output, metric, **options):
    """The reports by step, the value, and the warnings by topic."""
    watch = Watch((metric,), **options)
    reader, curve, reports = TextReader(watch), Curve(watch), {}
    for found in reader.feed(output.encode()) + reader.finish():
        if (step := curve.add(found)) is not None:
            reports[step] = found.value
    curve.finish(reader.names())
    return reports, curve.values[0] and curve.values[0].value, curve.warnings


# Each has the shape of a well-known program's output, with made-up numbers.
TIMM = "Test: [4/4]  Acc@1: 100.000 ( 61.500)"
IMAGENET = (
    "Epoch: [0][1/500] Acc@1 0.4 (0.4)\nTest: [1/19] Acc@1 21.0 (21.0)\n * Acc@1 10.5 Acc@5 26.0"
)
FAIRSEQ = "epoch 7 | valid | loss 5.9\nepoch 7 | loss 4.5"
MEGATRON = (
    "at iteration 4 on validation set | lm loss value: 1.4E+00\n"
    "at iteration 4 on test set | lm loss value: 1.6E+00"
)
TRAINER = "".join(f"{{'eval_loss': '{6 - i}.8', 'epoch': '{i / 4}'}}\n" for i in range(1, 5))
BASELINES = "".join(f"| ep_rew_mean | 2{i}.5 |\n| total_timesteps | {2048 * i} |\n" for i in (1, 2))


@pytest.mark.parametrize(
    ("output", "metric", "options", "values"),
    [
        (TIMM, re.compile(r"Acc@1:.*\((.*)\)"), {}, [61.5]),
        (IMAGENET, "Acc@1", {"only": "*"}, [10.5]),
        (FAIRSEQ, "loss", {"only": "valid"}, [5.9]),
        (MEGATRON, "lm loss value", {"only": "validation"}, [1.4]),
        (TRAINER, "eval_loss", {}, [5.8, 4.8, 3.8, 2.8]),
        (BASELINES, "ep_rew_mean", {}, [21.5, 22.5]),
        ("mAP_0.5 0.38\nmAP_0.5:0.95 0.26", "mAP_0.5", {}, [0.38]),
        ("Total wall time: 0:12:31", "wall time", {}, [751]),
        ("real 1m21.469s", "real", {}, [81.469]),
        ("residual = 0.1234-105", "residual", {}, [1.234e-106]),
        ("residual 0.5\nresidual ********", "residual", {}, [0.5, math.nan]),
        ('{"val_loss": 0.5}\n{"val_loss": null}', "val_loss", {}, [0.5, math.nan]),
        ("Mon Jan 31 11:59 PM loss 1\nTue Feb 1 12:01 AM loss 2", "loss", {}, [1, 2]),
        ("run a3f9 loss 1 [64/600]\nrun b77c loss 2 [128/600]", "loss", {}, [1, 2]),
        ("loss 1 +/- 0.1, 12 it\nloss 2 +/- 0.1, 9 it", "loss", {}, [1, 2]),
        ("valid loss 2\nvalid loss 1 | best 1", "loss", {"only": "valid"}, [2, 1]),
    ],
)
def test_what_is_read_with_no_warning(output, metric, options, values):
    reports, value, warnings = read(output, metric, **options)

    assert (repr([*reports.values(), value]), warnings) == (
        repr([*map(float, values), float(values[-1])]),
        {},
    )


@pytest.mark.parametrize(
    ("output", "metric", "step", "topic", "words"),
    [
        (TIMM, "Acc@1", None, "numbers", [TIMM, "100 is used", "--pattern"]),
        (IMAGENET, "Acc@1", None, "kinds", [*IMAGENET.splitlines()[:2], "--only"]),
        (FAIRSEQ, "loss", None, "kinds", [*FAIRSEQ.splitlines(), "Both kinds are used", "--only"]),
        (MEGATRON, "lm loss value", None, "kinds", [*MEGATRON.splitlines(), "--only"]),
        ("loss 1 (train)\nloss 2 (test)", "loss", None, "kinds", ["(train)", "(test)"]),
        (
            "val_loss: 0.5, best val_loss: 0.3",
            "val_loss",
            None,
            "numbers",
            ["0.3 last", "--pattern"],
        ),
        ("Accuracy: 9500/10000", "Accuracy", None, "numbers", ["9500 is used"]),
        ("lightning-rich", "val_loss", "Epoch", "bar", ["val_loss: 5.998", "--metric-file"]),
        ("lightning-tqdm", "val_loss", None, "bar", ["progress bar", "--metric-file"]),
        (TRAINER, "eval_loss", "epoch", "dropped", ["'0.25'", "'0.5'", "first value", "--step"]),
        (
            BASELINES,
            "ep_rew_mean",
            "total_timesteps",
            "order",
            ["21.5", "before its own", "--step"],
        ),
        ("t 1\ny 5\nt 2\ny 6\nt 3", "y", "t", "order", ["step 3 follows it", "before its own"]),
        ("epoch 1 y 5", "y", "Epoch", "no step", ["'Epoch'", "epoch, y."]),
        ("y 5\n" * 10_001, "y", None, "limit", ["10000 reports"]),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_a_warning_shows_the_lines_and_names_the_option(output, metric, step, topic, words):
    if output.startswith("lightning"):
        output = (OUTPUT / f"{output}.txt").read_bytes().decode()

    warning = read(output, metric, step=step)[2][topic]

    assert [each for each in words if each not in warning] == []
    assert warning.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("program", "metric", "step"),
    [
        ("ddp", "val_loss", "epoch"),
        ("c", "residual", "sweep"),
        ("hydra", "val/loss", "Epoch"),
        ("transformers", "eval_loss", "epoch"),
    ],
)
def test_plain_real_output_gets_no_warning(program, metric, step):
    reports, _, warnings = read(
        (OUTPUT / f"{program}.txt").read_bytes().decode(), metric, step=step
    )

    assert (len(reports) >= 3, warnings) == (True, {})


def test_a_step_is_found_on_a_line_that_only_leaves_out():
    output = "epoch 1 train y 9\nvalid y 5\nepoch 2 train y 8\nvalid y 4\nvalid y 4"

    assert read(output, "y", step="epoch", only="valid") == ({1: 5, 2: 4}, 4, {})


def test_a_retry_does_not_count_its_values():
    assert read("y 5\ny 4", "y", may_count=False) == ({}, 4, {})
    assert read("t 3 y 5", "y", step="t", may_count=False) == ({3: 5}, 5, {})


@pytest.mark.parametrize(("best", "value"), [("minimize", 1), ("maximize", 9), (None, math.nan)])
def test_the_best_value_is_never_nan(best, value):
    assert read("y nan y 5 y 1 y 9 y 3 y nan", "y", best=best)[1] == pytest.approx(
        value, nan_ok=True
    )
