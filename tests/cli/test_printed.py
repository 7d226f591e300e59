"""Output in the shapes of real programs', with made-up numbers, through `--check-log`."""

import datetime
import random
import re
from pathlib import Path

import pytest
from harness.commands import offers_in
from harness.processes import ROOT

OUTPUT = Path(__file__).parents[1] / "unit/output"
TIMM = "check 1  Acc@1: 25.0 (63.5)  Acc@5: 100.0 (95.8)"
BAR = "\rEpoch {}: 100%|####| 50/50 [00:01<00:00, 70it/s, val_loss={}]"


@pytest.fixture
def check(here, tmp_path):
    """Returns the exit code, the values by step, and the output."""

    def run(text, options, name="a.log"):
        (tmp_path / name).write_bytes(text.encode() + b"\n")
        code, output = here(f"run --check-log {name} {options}")
        rows = re.findall(r"(?m)^ +(\d+|-)  (?:\S+=)?(\S+)  ", output)
        return code, [(step if step == "-" else int(step), float(x)) for step, x in rows], output

    return run


def manuals_pattern():
    page = (ROOT / "docs/reference/metrics.md").read_text()
    return re.search(r"--pattern REGEX.*?`('Acc@1.*?')`", page)[1]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (
            "pass 0 val_loss 3.0e-06\npass 1 val_loss 1.4e-06\nwandb: val_loss 0.0",
            "--minimize val_loss",
            [3e-6, 1.4e-6],
        ),
        ("coco/AP: 0.58  coco/AP .5: 1.00  coco/AP .75: 0.68", "--maximize coco/AP", [0.58]),
        ("mAP_0.5 0.4\nmAP_0.5:0.95", "--maximize mAP_0.5", [0.4]),
        ("mAP_0.5:0.95\nmAP_0.5 0.4", "--maximize mAP_0.5", [0.4]),
        ("mAP_0.5:0.62\nmAP_0.5:0.62\nmAP_0.5:0.7", "--maximize mAP_0.5", [0.62, 0.62, 0.7]),
        ("val_loss=0.25\nsaved val_loss=0.25-200.ckpt", "--minimize val_loss", [0.25]),
        ("y=0.2\nremoved runs/a/ y=0.9/model.pt", "--minimize y", [0.2]),
        ("elapsed 1.2s\nelapsed 950ms", "--minimize elapsed", [1.2, 0.95]),
        ("y 0.5 min 0.1 max 0.9\ny 0.4 min 0.1 max 0.9", "--minimize y", [0.5, 0.4]),
        (
            "epoch 1 val_loss 0.5 (new best)\nepoch 2 val_loss 0.6",
            "--minimize val_loss",
            [0.5, 0.6],
        ),
        ("epoch 1 y 0.1235\nfinal y: 0.123456\nbest y 0.12", "--minimize y", [0.1235]),
        ("Test: [0/4] y: 25.0 (25.0)", "--minimize y", [25]),
        ("y 0.5 (best 0.4)\ny 0.6 (+0.1)\ny 0.3 (-0.3)", "--minimize y", [0.5, 0.6, 0.3]),
        ("y 0.5 3 epochs left\ny 0.4 2 May 2027", "--minimize y", [0.5, 0.4]),
        ("new best y 0.5\nepoch 1 y 0.5\nepoch 2 y 0.6", "--minimize y", [0.5, 0.6]),
        # A bar shows the training loss, and the program prints beside it.
        (
            "".join(f"\r 50%|# | 1/2 [00:01<00:01, 1it/s, y=9]epoch {n} y 0.{n}\n" for n in (1, 2)),
            "--minimize y",
            [0.1, 0.2],
        ),
        ("mrr 1 rank 0\nmrr 2 rank 3", "--maximize mrr", [1, 2]),
        ("e 1 y 3\ne 2 lr 0.1 y 2\ne 3 ckpt=best.pt y 1", "--minimize y", [3, 2, 1]),
        # Under a launcher, every rank prints to one terminal.
        ("[rank0] y 1\n[rank1] y 5\n[rank1] y 6\n[rank0] y 2", "--minimize y", [1, 2]),
        (
            "t 1 y 0.5 z 1t 1 y 0.5 z 1\n\nt 2 y 0.4 z 1\n".replace("t", "epoch"),
            "--minimize y --step epoch",
            [(1, 0.5), ("-", 0.5), (2, 0.4)],
        ),
        (
            "| gain | 22 |\n| ticks | 256 |\n| gain | 26 |\n| ticks | 512 |",
            "--maximize gain --step ticks",
            [(256, 22), (512, 26)],
        ),
        (
            "| ticks | 256 |\n| gain | 22 |\n| ticks | 512 |\n| gain | 26 |",
            "--maximize gain --step ticks",
            [(256, 22), (512, 26)],
        ),
        (
            "-----\n| time/ | |\n|  ticks | 128 |\n-----\n-----\n| rollout/ | |\n|  gain | 22 |\n"
            "| time/ | |\n|  ticks | 256 |\n-----",
            "--maximize gain --step ticks",
            [(256, 22)],
        ),
        (
            "pass  loss  score\n1  0.9  0.5\n2  0.7  0.6",
            "--minimize loss --step pass",
            [(1, 0.9), (2, 0.7)],
        ),
        (
            "Step Temp Press\n 0 3 -3.7\nWARNING: few neighbors\n 50 1.6 5.6\nLoop time of 0.1\n\n"
            "Section min max\n1 2 3",
            "--minimize Temp --step Step",
            [(0, 3), (50, 1.6)],
        ),
        (
            "E    #    LOSS NER  SCORE\n---  ---  --------  -----\n  0  200     41.50   0.25  *",
            "--minimize 'LOSS NER' --step '#'",
            [(200, 41.5)],
        ),
        ("┃ epoch ┃ y ┃\n┡━━━╇━━━┩\n│ 1/2 │ 0.5 │", "--minimize y --step epoch", [(1, 0.5)]),
        ("monitor   y\npatience  3\ntracking y\nepoch 1\ny 0.5", "--minimize y", [0.5]),
    ],
)
def test_what_is_read_in_silence(check, text, options, expected):
    code, values, output = check(text, options)

    expected = expected if isinstance(expected[0], tuple) else list(enumerate(expected))
    assert (code, values, "optuna-mn:" in output) == (0, expected, False), output


@pytest.mark.parametrize(
    ("name", "text", "metric", "expected"),
    [
        ("a.csv", "epoch,val_loss,note\n1,1.5,first pass\n2,0.8,steady", "val_loss", [1.5, 0.8]),
        ("a.csv", "epoch,y\n1,3\n2,1\nMean,2\nStd,1", "y", [3, 1]),
        (
            "a.json",
            '{"AP": 23.9, "iteration": 99, "loss": 0.9}\n{"AP": 75.7, "iteration": 300}',
            "AP",
            [23.9, 75.7],
        ),
    ],
)
def test_columns_and_keys_are_no_kinds_of_line(check, name, text, metric, expected):
    code, values, output = check(text, f"--minimize {metric}", name)

    assert (code, values, "optuna-mn:" in output) == (0, list(enumerate(expected)), False), output


def test_the_manuals_pattern_cannot_run_on_into_another_metric(check):
    assert check(TIMM, f"--maximize Acc@1 --pattern {manuals_pattern()}")[:2] == (0, [(0, 63.5)])


def printed(name):
    return (OUTPUT / f"{name}.txt").read_bytes().decode()


@pytest.mark.parametrize(
    ("text", "options", "curves", "name"),
    [
        (f"{TIMM}\n{TIMM.replace('25.0 (63.5', '100.0 ( 9.5')}", "--maximize Acc@1",
         {25: [25, 100], 63.5: [63.5, 9.5]}, "a.log"),
        ("wandb: val_loss 0.0", "--minimize val_loss", {0: [0]}, "a.log"),
        (BAR.format(1, "0.010") * 2 + BAR.format(2, "0.000") * 2, "--minimize val_loss",
         {0: [0.01, 0]}, "a.log"),
        ("start val_loss 2.3\n" + BAR.format(1, 0.5) * 2, "--minimize val_loss",
         {0.5: [0.5]}, "a.log"),
        (printed("lightning-tqdm"), "--minimize val_loss", {0.332: [2.11, 0.81, 0.332]}, "a.log"),
        (printed("lightning-rich"), "--minimize val_loss",
         {0.332: [5.998, 2.111, 0.81, 0.332]}, "a.log"),
        ("\rProgress: 50% avg.loss: 2.5\rProgress: 100% avg.loss: 2.1", "--minimize avg.loss",
         {2.1: [2.5, 2.1]}, "a.log"),
        ("".join(f"[{n}]\tfit's logloss: 0.4{n}\tholdout's logloss: 0.5{n}\n" for n in (1, 2)),
         "--minimize logloss", {0.41: [0.41, 0.42], 0.51: [0.51, 0.52]}, "a.log"),
        ("epoch 7 | loss 4.5\nepoch 7 | valid | loss 5.9\nepoch 8 | loss nan\n"
         "epoch 8 | valid | loss 5.5\nepoch 8 | test | loss 6.9\nwandb: loss 0.0",
         "--minimize loss", {4.5: [4.5, float("nan")], 5.9: [5.9, 5.5], 6.9: [6.9]}, "a.log"),
        ("at iteration 4 on validation set | lm loss value: 1.4E+00\n"
         "at iteration 4 on test set | lm loss value: 1.6E+00", "--minimize 'lm loss value'",
         {1.4: [1.4], 1.6: [1.6]}, "a.log"),
        ("y 0.5\nbest y 0.53\nwandb: y 0.0", "--minimize y", {0.5: [0.5], 0.53: [0.53]}, "a.log"),
        ("y 1\ny 2 (EMA)\ny 3\ny 4 (EMA)", "--minimize y", {1: [1, 3], 2: [2, 4]}, "a.log"),
        ("".join(f"[{n}]\tvalid_0's l2: {n}\tvalid_1's l2: {n}0\n" for n in (1, 2)),
         "--minimize l2", {1: [1, 2], 10: [10, 20]}, "a.log"),
        ("y=1 split=train\ny=2 split=val", "--minimize y", {1: [1], 2: [2]}, "a.log"),
        ("train/n 5 y 1\nval/n 5 y 2", "--minimize y", {1: [1], 2: [2]}, "a.log"),
        ("fold0 y 1\nfold1 y 2\nmean y 1.5", "--minimize y", {2: [1, 2], 1.5: [1.5]}, "a.log"),
        ("y: 0.5, best y: 0.3", "--minimize y", {0.5: [0.5], 0.3: [0.3]}, "a.log"),
        ("{'y': 1,234.5, 'old': {'y': 2}}", "--minimize y", {1234.5: [1234.5], 2: [2]}, "a.log"),
        ("Accuracy: 9500/10000 (95%)", "--maximize Accuracy",
         {9500: [9500], 10000: [10000], 95: [95]}, "a.log"),
        ("│ y │ 0.3 │ 0.4 │", "--minimize y", {0.3: [0.3], 0.4: [0.4]}, "a.log"),
        ("Mon 1 fit took 1.2 s\nMon 1 test took 0:01:00\nTue 2 fit took 950 ms",
         "--minimize took --only Mon", {1.2: [1.2], 60: [60]}, "a.log"),
        ("t  y  z\n1  0.9  0.5\n2  0.7  0.6\ntest y 3", "--minimize y",
         {0.7: [0.9, 0.7], 3: [3]}, "a.log"),
        ("mem 1.2 GB\nmem 950 MB", "--minimize mem", {1.2: [1.2], 950: [950]}, "a.log"),
        ("n=950\nn=1.2k", "--minimize n", {950: [950], 1.2: [1.2]}, "a.log"),
        ("set,y\ntrain,1\nval,2", "--minimize y", {1: [1], 2: [2]}, "a.csv"),
        ("t;y;y\n1;1;2", "--minimize y", {1: [1], 2: [2]}, "a.csv"),
        ('{"mode": "train", "y": 1, "interval": 5}\n{"mode": "val", "y": 2}', "--minimize y",
         {1: [1], 2: [2]}, "a.jsonl"),
        ('{"a": {"y": 1}, "b": {"y": 2}}', "--maximize y", {1: [1], 2: [2]}, "a.json"),
        ('{"y": 1}\n{"best": {"y": 2}}', "--maximize y", {1: [1], 2: [2]}, "a.json"),
    ],
    ids=lambda each: ascii(each)[1:25] if isinstance(each, str) else "",
)  # fmt: skip
def test_a_stop_offers_options_that_give_each_reading(check, text, options, curves, name):
    code, _, output = check(text, options, name)

    assert (code, "would be" in output) == (2, False), output
    found = {}
    for lead, pasted in offers_in(output).items():
        if number := re.match(r"For (\S+),", lead):
            line = pasted if "in place of" in lead else f"{options} {pasted}"
            code, values, again = check(text, line, name)
            assert code == 0, output + again
            found[float(number[1])] = [value for _, value in values]
    assert repr(found) == repr({float(k): list(map(float, v)) for k, v in curves.items()}), output


def test_lines_of_two_kinds_may_be_taken_for_one_curve(check):
    text = "warmup 1 y: 5\nepoch 1 y=4"

    pasted = offers_in(check(text, "--minimize y")[2])["If they are all one curve, add"]

    assert check(text, f"--minimize y {pasted}")[:2] == (0, [(0, 5), (1, 4)])


def test_with_several_metrics_each_gets_its_pattern(check):
    text, options = "time 3s\nfit y 1\ntest y 2", "--minimize time --minimize y"

    pasted = offers_in(check(text, options)[2])["For 2.0, add"]

    assert check(text, f"{options} {pasted}")[:2] == (0, [("-", 3), ("-", 2)])


def test_a_recorded_metric_is_chosen_by_only_or_by_a_longer_name(check):
    text = "train y 9 acc 0.9 lr 0.1\nvalid y 5 acc 0.5"
    output = check(text, "--minimize y --only valid --record acc --record lr")[2]
    assert re.findall(r"trial's (\w+) would be (\S+),", output) == [
        ("y", "5.0"),
        ("acc", "0.5"),
        ("lr", "0.1"),
    ]

    text = "y 1 train acc 0.9 valid acc 0.5"
    offers = offers_in(check(text, "--minimize y --record acc")[2])
    pasted = offers["For 0.5, in place of 'acc' write"]
    assert "valid acc would be 0.5" in check(text, f"--minimize y {pasted}")[2]


def test_of_several_files_each_is_offered(here, tmp_path):
    for folder, value in (("train", 1), ("validation", 2)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "m.csv").write_text(f"y\n{value}\n")

    code, output = here("run --check-log '*/m.csv' --metric-file '{trial}/*/m.csv' --minimize y")

    assert (code, offers_in(output)["For 2.0, add"]) == (
        2,
        "--metric-file '{trial}/validation/m.csv'",
    )


HEADS = [
    "",
    "{date:%Y-%m-%d %H:%M:%S},123 INFO ",
    "[{date:%a %d %b %Y, %I:%M %p}] ",
    "{date:%A, %B %d} | runs/{word}/train.py:12 | ",
    "{date:%m/%d/%y} [rank0] opt={word} ",
    "\x1b[32m{date:%H:%M:%S}\x1b[0m eta {eta} | ",
]
BODIES = [
    "epoch {n} val_loss {y}",
    "Epoch [{n}/99] lr={lr:g} train_loss=1.5 val_loss={y}",
    "{{'epoch': {n}, 'val_loss': {y}, 'acc': 0.5}}",
    "epoch {n}: \x1b[1mval_loss\x1b[0m: \x1b[36m{y}\x1b[0m, took {eta}",
    "{news}epoch {n} | val_loss {y} | {lr:.1e} lr",
]
REMARKS = [
    *[""] * 5,
    " (new best)",
    " *",
    " <- best on validation so far",
    " -- saved to /ckpt/{word}/val_loss={y}.pt",
    " | best_val_loss {y} | patience 3/5",
    " (no improvement for 2 epochs)",
    " (best 0.01)",
    " [{date:%d %B %Y}]",
    " test_acc 0.9 test acc 0.8",
]
OTHER_LINES = [
    *[""] * 6,
    "Downloading data:  40%|████      | 4/10 [00:01<00:01, 3.1MB/s]\r",
    "val_loss improved from 9.1 to {y}, saving\n",
    "New best val_loss: {y}\n",
    "EarlyStopping monitors val_loss\n",
    "UserWarning: 2 workers on 8 cores\n  warn(message)\n",
]


@pytest.mark.parametrize("seed", range(40))
def test_an_ordinary_log_never_stops(check, seed):
    rng = random.Random(seed)
    form, spelling = rng.choice(HEADS) + rng.choice(BODIES), rng.choice(["{:.4f}", "{:.3e}", "{}"])
    text, expected = "", []
    for n in range(30):
        y = spelling.format(rng.choice([rng.lognormvariate(0, 3)] * 9 + [0.5]))
        fields = {"n": n, "y": y, "lr": rng.random() ** 9, "word": rng.choice(["adam", "sgd"])}
        fields["date"] = datetime.datetime(2027, 1, 1) + datetime.timedelta(rng.uniform(0, 365))
        fields["eta"] = rng.choice(["3 min", "12s", "1 day, 0:00:03", "2 days, 1:00:00", "950 ms"])
        fields["news"] = rng.choice(["", "", "New best! ", "(improved) ", "[best] "])
        line = form + rng.choice(REMARKS) + rng.choice(["\n", "\r\n"]) + rng.choice(OTHER_LINES)
        text += line.format(**fields)
        expected.append(float(y))

    code, values, output = check(text + f"Final val_loss: {float(y):.2f}", "--minimize val_loss")

    assert (code, values, "optuna-mn:" in output) == (0, list(enumerate(expected)), False), output
