"""The reports, the value and the warnings that a program's output leads to."""

import math
import re
from pathlib import Path

import pytest

from optuna_mn._metrics import Settled, Watch
from optuna_mn._metrics.curve import Curve
from optuna_mn._metrics.text_reader import TextReader

OUTPUT = Path(__file__).parent / "output"


def read(output, metric, **options):
    """The reports by step, the value, and the warnings by topic."""
    watch = Watch((metric,), **options)
    reader, curve, reports = TextReader(watch), Curve(watch), {}
    for each in curve.add(reader.feed(output.encode()) + reader.finish()) + curve.finish():
        if each.step is not None:
            reports[each.step] = each.running
    curve.warn_of_missing(reader.names())
    assert (curve.ambiguity(), curve.only_rounded()) == (None, None)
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
        (TIMM, re.compile(r"Acc@1: +[\d.]+ \( *([\d.]+)\)"), {}, [61.5]),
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
        (TRAINER, "eval_loss", "epoch", "dropped", ["'0.25'", "'0.5'", "first value", "--step"]),
        ("y 1\nt 1\ny 2\nt 2", "y", "t", "order", ["y 1", "before its own", "--step"]),
        ("t 1\ny 5\nt 2\ny 6\nt 3", "y", "t", "order", ["step 3 follows it", "before its own"]),
        ("epoch 1 y 5", "y", "Epoch", "no step", ["'Epoch'", "epoch, y."]),
        ("y 5\n" * 10_001, "y", None, "limit", ["10000 reports"]),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_a_doubt_about_steps_is_a_warning_that_shows_the_lines_and_names_the_option(
    output, metric, step, topic, words
):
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
        ("keras", "val_loss", "Epoch"),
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


@pytest.mark.parametrize(
    ("rule", "direction", "reports"),
    [
        ("last", "minimize", [math.nan, 5, 1, 9, 3, math.nan]),
        ("best", "minimize", [math.nan, 5, 1, 1, 1, 1]),
        ("best", "maximize", [math.nan, 5, 5, 9, 9, 9]),
        ("mean:2", "minimize", [math.nan, math.nan, 3, 5, 6, math.nan]),
    ],
)
def test_each_report_is_the_value_so_far(rule, direction, reports):
    output = "y nan\ny 5\ny 1\ny 9\ny 3\ny nan"

    found, value, _ = read(output, "y", value=rule, directions=(direction,))

    assert [*found.values(), value] == pytest.approx([*reports, reports[-1]], nan_ok=True)


@pytest.mark.parametrize(
    ("rule", "reports"),
    [("best", {3: 2, 4: 2}), ("mean", {3: 4, 4: 5}), ("mean:2", {3: 4, 4: 7})],
)
def test_a_retry_goes_on_from_the_steps_before_its_first(rule, reports):
    output, earlier = "t 3 y 6\nt 3 y 100\nt 4 y 8", {1: 4, 2: 2, 3: 0}

    assert read(output, "y", step="t", value=rule, earlier=earlier)[:2] == (reports, reports[4])


@pytest.mark.parametrize(
    ("output", "settled", "values"),
    [
        ("start y 9\nepoch 1 y 5\nbest y 1\nepoch 2 y 6\nbest y 1", Settled("epoch"), [5, 6]),
        ("round 1 y 5\nround 2 y 6", Settled("epoch"), [5, 6]),
        ("train y 9", Settled("valid"), []),
        ("epoch 1 y 5\nbest y 1", Settled("epoch", is_sure_to_come=False), [5]),
    ],
)
def test_once_a_kind_is_settled_others_count_only_in_a_trial_that_lacks_it(output, settled, values):
    assert list(read(output, "y", settled={0: settled})[0].values()) == values


@pytest.mark.parametrize(
    ("output", "kind"),
    [
        ("adam epoch 1 y 5 (new best)\nfinal y 5.0", "epoch"),
        ("train y 1.0\nvalid y 1.0", None),
    ],
)
def test_the_kind_to_settle_on_holds_no_parameter_and_is_no_coincidence(output, kind):
    watch = Watch(("y",), parameters=frozenset(["adam"]))
    curve = Curve(watch)

    curve.add(TextReader(watch).feed(f"{output}\n".encode()))

    assert curve.kinds == [kind]
