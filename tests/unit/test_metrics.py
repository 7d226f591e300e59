"""Reading metrics from a command's output."""

import ast
import itertools
import math
import random
import re
import sys
import tracemalloc
from pathlib import Path

import pytest

from optuna_mn._metrics import Reading, Watch, text_reader
from optuna_mn._metrics.text_reader import TextReader

OUTPUT = Path(__file__).parent / "output"


def read(output, metric="loss", step=None, cuts=()):
    data = output.encode() if isinstance(output, str) else output
    reader = TextReader(Watch(tuple(metric) if isinstance(metric, list) else (metric,), step))
    edges = [0, *sorted(cuts), len(data)]
    pieces = [data[a:b] for a, b in itertools.pairwise(edges)]
    found = [each for piece in pieces for each in reader.feed(piece)] + reader.finish()
    return [each for each in found if isinstance(each, Reading)]


def values(*args, **kwargs):
    return [reading.value for reading in read(*args, **kwargs)]


@pytest.mark.parametrize(
    ("program", "metric", "step", "expected"),
    [
        ("ddp", "val_loss", "epoch", [(0, 1.83116), (1, 1.257255), (2, 1.23155), (3, 1.205677)]),
        ("c", "residual", "sweep", [(50, 112.964), (100, 34.21349), (150, 10.36078)]),
        ("hydra", "val/loss", "Epoch", [(0, 0.36), (1, 0.1296), (2, 0.0467)]),
        ("hydra", "loss", "Epoch", [(0, 0.72), (1, 0.2592), (2, 0.0933)]),
        ("lightning-tqdm", "val_loss", "Epoch", [(0, 2.11), (1, 0.81), (2, 0.332)]),
        # This bar also shows the sanity check's value, and each epoch's during the next one.
        ("lightning-rich", "val_loss", "Epoch", [(0, 5.998), (1, 2.111), (2, 0.81), (2, 0.332)]),
        ("transformers", "eval_loss", "epoch", [(1, 1.207), (2, 0.8496), (3, 0.4757)]),
        ("transformers", "loss", "epoch", [(1, 1.347), (2, 1.111), (3, 0.7108)]),
    ],
)
def test_what_real_programs_wrote_to_a_terminal(program, metric, step, expected):
    output = (OUTPUT / f"{program}.txt").read_bytes()

    for cuts in ((), range(len(output))):
        assert [(r.step, r.value) for r in read(output, metric, step, cuts)] == expected


FORMS = [
    "{name}={number}",
    "{name} = {number}",
    "{name}: {number}",
    "{name}:{number},",
    "{name} {number}",
    "{name}\t{number}.",
    '{{"{name}": {number}, "lr": 5}}',
    '{{"{name}":"{number}"}}',
    '"{{\\"{name}\\": {number}}}"',
    "{{'{name}': {number}}}",
    "{{'{name}': '{number}'}}",
    "{name}=tensor({number})",
    "{name} tensor({number}, device='cuda:0')",
    "{{'{name}': tensor([{number}])}}",
    "{{'{name}': np.float64({number})}}",
    "{name}: Array({number}, dtype=float32)",
    "│ {name}    │    {number} │",
    "\x1b[1;32m{name}\x1b[0m=\x1b[38;5;56m{number}\x1b[0m",
    "época 3 ✓ {name}: {number}",
]
SPELLINGS = ["{!r}", "{:.4f}", "{:e}", "{:.2E}", "{:g}", "{:+.3f}", "{:.0f}", "{:,.2f}"]
NEIGHBOURS = ["best_{}", "{}_step", "val/{}", "{}/train", "a.{}", "{}.mean", "--{}", "{}2", "é{}"]


@pytest.mark.parametrize("seed", range(20))
def test_every_form_is_read_wherever_the_stream_is_cut(seed):
    rng = random.Random(seed)
    name = rng.choice(["loss", "val_loss", "val/top-1", "mAP@0.5", "f(x)", "val loss", "损失"])
    output, expected = b"", []
    for _ in range(150):
        number = rng.choice([rng.gauss(0, 1) * 10 ** rng.randint(-9, 9)] * 8 + [math.nan, math.inf])
        spelt = rng.choice(SPELLINGS).format(number)
        shown = rng.choice([name, rng.choice(NEIGHBOURS).format(name)])
        line = rng.choice(FORMS).format(name=shown, number=spelt) + rng.choice(["\n", "\r\n"])
        output += rng.choice([b"", b"\xff\xfe ", b"[rank0] "]) + line.encode()
        if shown == name:
            expected.append(float(spelt.replace(",", "")))
    cuts = rng.sample(range(len(output)), rng.choice([0, 10, 1000]))

    assert len(expected) > 40
    assert repr(values(output, name, cuts=cuts)) == repr(expected)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("loss= 0.15D-02", [0.0015]),
        ("loss=.5 loss=5.", [0.5, 5]),
        ("loss: -Infinity", [-math.inf]),
        ("loss: 93.5%", [93.5]),
        ("loss=1,acc=2", [1]),
        ("loss info: 3", []),
        ("loss 1.2.3", []),
        ("loss=0,25", []),
        ("loss: [0.3, 0.4]", []),
        ("loss\n3", []),
        ("Loss=3", []),
        ("saved epoch=3-loss=0.25.ckpt", []),
    ],
)
def test_spellings(line, expected):
    assert values(line) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0:12:31", 751),
        ("1:21.5", 81.5),
        ("1-02:00:01", 93601),
        ("1:02:00:01", 93601),
        ("2 days, 0:00:01.5", 172801.5),
        ("1m21.469s", 81.469),
        ("0m1.5s", 1.5),
        ("1h 2m 3s", 3723),
        ("00h:01m:02s", 62),
        ("1 min 21 sec", 81),
        ("1s500ms", 1.5),
        ("2h", 7200),
        ("950ms", 0.95),
        ("12.5 µs", 12.5e-6),
        ("3 ns", 3e-9),
        ("2 Minutes", 120),
        ("5 m", 5),
        ("2d", 2),
        ("5m 3 more", 300),
        ("5s 3ms/step", 5),
        ("0.1234-105", 1.234e-106),
        ("-.25+200", -2.5e199),
        ("0.5-0.7", 0.5),
        ("0.5-1000", 0.5),
        ("null", math.nan),
        ("None", math.nan),
        ("********", math.nan),
    ],
)
def test_times_exponents_and_missing_numbers(text, expected):
    for line in (f"loss {text}", f"loss: {text}, acc: 1", f'{{"loss": "{text}"}}'):
        assert values(line) == [pytest.approx(expected, rel=1e-12, abs=0, nan_ok=True)]


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        ("mAP_0.5", "mAP_0.5:0.95 0.26", []),
        ("mAP_0.5", '{"mAP_0.5:0.95": 0.26, "mAP_0.5": 0.38}', [0.38]),
        ("mAP@.5", "mAP@.5:.05:.95=tensor(0.26)", []),
        ("AP50", "AP50:95 0.26", []),
        ("mAP", "mAP 50-95: 0.26", []),
        ("loss", "loss 2=0.3", []),
        ("mAP_0.5", "mAP_0.5:0.38 mAP_0.5:0.95:0.26", [0.38]),
        ("f1", "f1:0.95 3/10", [0.95]),
        ("score", "score 95: 100%|█| 3/3", [95]),
        ("score", "score 95: 12it [00:01]", [95]),
        ("loss", "loss Nonesuch", []),
        ("loss", "***** loss *****", []),
        ("loss", "loss * 2", []),
    ],
)
def test_the_rest_of_a_longer_name_is_not_a_number(name, line, expected):
    assert values(line, name) == expected


def test_a_step_is_never_a_time_or_part_of_a_name():
    output = "Epoch 3:10 loss=1\nEpoch 4: 0.5 loss********\nEpoch None loss=1\n"

    assert [reading.step for reading in read(output, step="Epoch")] == [3, 4, 4]


BAR = "\rEpoch 1: 50%|█  | 1/2 [00:00<00:00, 9.1it/s, loss={}]"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("loss=1\nloss=1\r\nloss=1\r\r\nloss=1", [1, 1, 1, 1]),
        ("\rloss=1\rloss=1\rloss=2\rloss=2\n\rloss=2\rloss=1\n", [1, 2, 1]),
        ("loss=inf\rloss=inf\rloss=3\r", [math.inf, 3]),
        # What is printed above a bar counts each time, and the bar's old value does not come back.
        (BAR.format(9) + ("\r   \rloss=1\n" + BAR.format(9)) * 2, [9, 1, 1]),
        (BAR.format(9) + ("\r\x1b[2Kloss=1\n" + BAR.format(9)) * 2, [9, 1, 1]),
    ],
)
def test_only_a_redrawn_line_is_dropped_when_its_value_repeats(output, expected):
    assert values(output) == values(output, cuts=range(len(output.encode()))) == expected


def test_the_step_comes_from_the_same_line_or_else_an_earlier_one():
    output = "loss=9\nEpoch [2/9]\nloss=8\nloss=7 Epoch=3.5\nEpoch 4 loss 6 Epoch 1,000 loss 5\n"

    assert [reading.step for reading in read(output, step="Epoch")] == [None, 2, 3, 4, 1000]


def test_patterns_and_several_metrics():
    output = "took 3 s\n\x1b[1mscore\x1b[0m is 0.5\nscore is unknown\nthe score is 7\n"
    readings = read(output, [re.compile(r"^score is (\S+)$"), "took"])

    assert [(r.metric, r.value, r.line) for r in readings] == [
        (1, 3, "took 3 s"),
        (0, 0.5, "score is 0.5"),
    ]


def test_a_long_line_loses_and_repeats_no_value():
    output = "".join(f"best_loss=7 loss={i}.25 {'x' * (i % 90)} " for i in range(10_000))

    found = values(output, cuts=range(0, len(output), 4093))

    assert found == [i + 0.25 for i in range(10_000)]


@pytest.mark.parametrize("filler", [b"x", b"\r", b" ", b"\xff", b"\x1b[", b"no metric here\n"])
def test_memory_does_not_grow_with_the_output(filler):
    reader, piece = TextReader(Watch(("loss",))), filler * (65536 // len(filler))
    tracemalloc.start()
    try:
        assert not any(reader.feed(piece) for _ in range(100))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 2_000_000
    assert [reading.value for reading in reader.feed(b"\nloss=2\n")] == [2]


def test_it_knows_the_names_that_the_output_had():
    reader = TextReader(Watch(("val_loss",)))
    reader.feed((OUTPUT / "transformers.txt").read_bytes())

    assert {"loss", "eval_loss", "epoch"} <= set(reader.names())
    assert "'train_loss': '1.056'" in reader.tail()
    assert not {"\r", "\x1b"} & set(reader.tail())


def test_a_supervisor_imports_no_large_library_to_read_metrics():
    paths = Path(text_reader.__file__).parent.glob("*.py")
    nodes = [node for path in paths for node in ast.parse(path.read_text()).body]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]

    assert {name.split(".")[0] for name in names} - sys.stdlib_module_names == {"optuna_mn"}
