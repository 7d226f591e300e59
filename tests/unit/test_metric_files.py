"""Reading metrics from the files that programs write."""

import csv
import io
import itertools
import json
import math
import os
import random
import re
import tracemalloc

import pytest

from optuna_mn._metrics import UnreadableError, Watch, followed_file
from optuna_mn._metrics.curve import Curve
from optuna_mn._metrics.metric_files import MetricFiles


class Followed:
    """A trial that has begun to follow a path."""

    def __init__(self, path, metric="loss", **options):
        watch = Watch((metric,), file=str(path), **options)
        self.files, self.curve = MetricFiles(watch, skips_old=True), Curve(watch)
        self.path, self.reports = path, {}

    def look(self, is_last=False):
        self._add(itertools.chain.from_iterable(self.files.read(is_last=is_last)))
        return self.reports

    def write(self, data, mode="ab"):
        with open(self.path, mode) as file:
            file.write(data.encode() if isinstance(data, str) else data)
        return self.look()

    def finish(self):
        self.look(is_last=True)
        self._add(self.files.rest())
        self._note(self.curve.finish())
        return self.reports

    @property
    def value(self):
        return self.curve.values[0] and self.curve.values[0].value

    def _add(self, items):
        self._note(self.curve.add(items))

    def _note(self, values):
        self.reports |= {each.step: each.running for each in values if each.step is not None}

    @property
    def complaints(self):
        return [*self.curve.warnings.values(), *filter(None, [self.curve.ambiguity()])]


@pytest.fixture
def read(tmp_path):
    def whole(name, data, *args, **options):
        followed = Followed(tmp_path / name, *args, **options)
        followed.write(data)
        followed.finish()
        (tmp_path / name).unlink()
        return followed

    return whole


def as_table(rng, rows):
    out, delimiter = io.StringIO(), rng.choice(",;\t")
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    writer = csv.writer(out, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    pad = rng.choice([0, 14])
    out.write(rng.choice(["", "Results of the run\n\n", f"sep={delimiter}\n", '#{"t": 1}\n']))
    names = rng.sample(list(rows[0]), len(rows[0]))
    for row in [dict(zip(names, names, strict=True)), *rows]:
        cells = ["" if row[name] is None else row[name] for name in names]
        writer.writerow([str(cell).rjust(pad) for cell in cells] if pad else cells)
        out.write(rng.choice(["", "", "\n", delimiter * 2 + "\n"]))
    return "csv", out.getvalue()


def as_json(rng, rows):
    rows = [{key: each for key, each in row.items() if each is not None} for row in rows]
    if rng.random() < 0.3:
        rows = [row | {key: str(row[key]) for key in ("loss",) if key in row} for row in rows]
    style = {"indent": rng.choice([None, 2]), "ensure_ascii": rng.choice([True, False])}
    return rng.choice(
        [
            ("jsonl", "".join(json.dumps(row) + rng.choice(["\n", "\n\n"]) for row in rows)),
            ("json", "\n".join(json.dumps(row, **style) for row in rows)),
            ("json", json.dumps(rows, **style)),
            ("json", json.dumps({"epoch": 999, "log_history": rows}, **style)),
        ]
    )


def as_text(rng, rows):
    form = rng.choice(["epoch {} loss {}\n", 'epoch={}; loss="{}";\n\n', "é epoch: {}, loss: {}\n"])
    lines = [form.format(row["epoch"], row["loss"]) for row in rows if row["loss"] is not None]
    return "log", "".join(lines)


@pytest.mark.parametrize("spell", [as_table, as_json, as_text])
@pytest.mark.parametrize("seed", range(25))
def test_a_file_gives_the_same_reports_however_it_is_saved_and_cut(seed, spell, tmp_path):
    rng = random.Random(seed)
    losses = [rng.choice([None, 0.5, 0.5, math.nan, rng.gauss(0, 1) * 1e-7]) for _ in range(30)]
    note = 'é, "so"; \n{so}'
    rows = [{"epoch": n, "loss": each, "note": note} for n, each in enumerate([*losses, 0.25])]
    ending, text = spell(rng, rows)
    text = rng.choice([text, text.rstrip()]).replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    data = text.encode(rng.choice(["utf-8", "utf-8-sig"]))
    expected = {row["epoch"]: row["loss"] for row in rows if row["loss"] is not None}

    for step, count in itertools.product(["epoch", None], [0, 5, len(data) // 3]):
        followed = Followed(tmp_path / f"{step}-{count}.{ending}", step=step)
        edges = [0, *sorted(rng.sample(range(len(data)), count)), len(data)]
        for start, end in itertools.pairwise(edges):
            followed.write(data[start:end])

        wanted = expected if step else dict(enumerate(expected.values()))
        assert (repr(followed.finish()), followed.complaints) == (repr(wanted), [])


YOLO = (
    "                  epoch,      metrics/mAP50(B),   metrics/mAP50-95(B)\n"
    "                      1,                  0.38,                  0.26\n"
)


@pytest.mark.parametrize(
    ("name", "data", "metric", "options", "reports"),
    [
        ("summary.csv", "epoch,eval_top1\n0,61.5\n", "eval_top1", {"step": "epoch"}, {0: 61.5}),
        ("results.csv", YOLO, "metrics/mAP50-95(B)", {"step": "epoch"}, {1: 0.26}),
        ("a.CSV", "t,y\n1,\n,5\n2,NA\n3,6\n", "y", {"step": "t"}, {1: 5, 3: 6}),
        ("a.csv", "t,y\n1,5\ny,x,t\n6,0,2\n", "y", {"step": "t"}, {1: 5, 2: 6}),
        ("a.csv", "# y,t\n5,1\n", "y", {}, {0: 5}),
        ("a.csv", "t;y\n1;0,5\n2;-1,5e-3\n", "y", {}, {0: 0.5, 1: -0.0015}),
        ("a.csv", "t;y\n1;1,234\n2;0,5\n", "y", {"step": "t"}, {1: 1.234, 2: 0.5}),
        ("a.csv", 'y,z\n"1,234",1\n"2,000",0.5\n', "y", {}, {0: 1234, 1: 2000}),
        ("a.csv", "t,y\n1,950ms\n2,1.2 s\n", "y", {}, {0: 0.95, 1: 1.2}),
        ("a.csv", "y,y\n1,1\n2,2\n", "y", {}, {0: 1, 1: 2}),
        ("a.json", '{"best": {"y": 1}, "y": 2}', "y", {}, {0: 2}),
        ("a.json", '{"epoch_1": {"y": 1}, "epoch_2": {"y": 2}}', "y", {}, {0: 1, 1: 2}),
        ("a.csv", "y,z\n5,1\n0.1", "y", {}, {0: 5}),
        ("a.csv", "set,y\ntrain,1\nval,2\n", "y", {"only": "val"}, {0: 2}),
        ("a.csv", "monitor,y\ny,1\n", "y", {}, {0: 1}),
        ("a.csv", "a,y\nb,1\n", re.compile(r"b,(\d)"), {}, {0: 1}),
        ("a.json", '{"t": [1, 2], "y": [5, 6]}', "y", {"step": "t"}, {1: 5, 2: 6}),
        ("a.json", '{"a": {"y": 1}, "b": {"y": 2}, "s": {"t": 7}}', "b.y", {"step": "t"}, {7: 2}),
        ("a.json", '{"a": {"y": 1}, "b": {"y": 2}, "a.y": {}}', "a/y", {}, {0: 1}),
        ("a.json", '{"a.y": 1, "y": true} {"y": "soon"} {"y": ""} {"y": 2}', "y", {}, {0: 2}),
        ("a.jsonl", '{"m":"val","y":1}\n{"m":"fit","y":2}', "y", {"only": '"m":"val"'}, {0: 1}),
        ("a.jsonl", '{"y": 0.5}\n{"y": null}\n', "y", {}, {0: 0.5, 1: math.nan}),
    ],
)
def test_what_a_file_comes_to(read, name, data, metric, options, reports):
    followed = read(name, data, metric, **options)

    assert followed.reports == pytest.approx(reports, nan_ok=True)
    assert followed.complaints == []


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("tensor(0.3)", 0.3),
        ("tensor([0.3], device='cuda:0')", 0.3),
        ("93.5%", 93.5),
        ("12 MB/s", 12),
        ("1,234.5", 1234.5),
        ("0.15D-02", 0.0015),
        ("0:12:31", 751),
        ("[0.3, 0.4]", None),
        ("2026-01-31", None),
        ("1.234,5", None),
        ("3 of 4", None),
    ],
)
def test_a_cell_holds_one_number_or_none(read, cell, value):
    assert read("a.tsv", f"t\ty\n1\t{cell}\n", "y").value == value


@pytest.mark.parametrize(
    ("name", "data", "values", "words"),
    [
        ("a.csv", "t,y\n1,0,5\n2,7\n", [7], "more cells than the header's 2:\n  1,0,5"),
        ("a.csv", "t,y,z\n1,5\n", [5], "fewer cells"),
        ("a.jsonl", '{"y": 1}\n{"y": 2, "z{"y": 3}\n{"y": 4}\n', [1, 4], "is broken"),
        ("a.jsonl", '{"y": 1}\n{"y":\n{"y": 4}', [1, 4], "is broken"),
        ("a.jsonl", '{"y": 1}\n{"z": 0.12', [1], "is broken"),
    ],
)
def test_a_broken_row_that_cannot_change_the_value_is_a_warning(read, name, data, values, words):
    followed = read(name, data, "y")

    assert (list(followed.reports.values()), followed.curve.ambiguity()) == (values, None)
    assert words in "\n".join(followed.curve.warnings.values())


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", "t,y\n2,7\n1,0,5\n", "more cells than the header's 2:\n  1,0,5"),
        ("a.csv", "t;y\n1;1,234\n", "may mark decimals or thousands"),
        ("a.csv", 't,y\n1,"1,234"\n', "may mark decimals or thousands"),
        ("a.csv", "t;y\n1;1.234,5\n2;n/a\n", "'1.234,5' is not read as a number"),
        ("a.json", '{"y": "0,5"}', "'0,5' is not read as a number"),
        ("a.txt", "y=1\ny=0,25\n", "'0,25' is not read as a number"),
        ("a.csv", 't,y\n1,5\n"2,6\n3,7\n', "quote is never closed"),
        ("a.csv", "t,y\n1,900MB\n2,1.1GB\n", "two units, MB and GB"),
        ("a.jsonl", '{"y": 1}\n{"y": 0.12', "is broken"),
        ("a.jsonl", "{'y': 1}\n{'y': 2}\n", "double quotes"),
    ],
)
def test_a_value_that_cannot_be_read_for_sure_stops_with_the_cause(read, name, data, words):
    assert words in read(name, data, "y").curve.ambiguity()


@pytest.mark.parametrize(
    ("name", "data", "names"),
    [
        ("a.csv", "A title\nepoch;val loss\n1;2\n", ["epoch", "val loss"]),
        ("a.json", '{"val": {"acc": 1}, "name": "x", "f1": [2]}', ["val.acc", "f1"]),
        ("a.txt", "acc=1", ["acc"]),
    ],
)
def test_it_knows_the_names_that_a_file_had(read, name, data, names):
    assert read(name, data).files.names() == names


def test_a_file_that_is_rewritten_with_a_new_column_repeats_no_report(tmp_path):
    followed = Followed(tmp_path / "metrics.csv")

    assert followed.look() == {}
    assert followed.write("loss,step\n5,0\n5,1\n") == {0: 5, 1: 5}
    followed.write("", "wb")
    assert followed.write("acc,loss,step\n,5,0\n") == {0: 5, 1: 5}
    assert followed.write(",5,1\n1,5,2\n1,4") == {0: 5, 1: 5, 2: 5}


def test_a_file_that_holds_only_the_latest_value_reports_each(tmp_path):
    followed = Followed(tmp_path / "latest.json")

    for value in (5, 4, 5, 3):
        followed.write(json.dumps({"loss": value}), "wb")
        os.utime(followed.path, (value, value))

    assert (followed.finish(), followed.value) == ({0: 5, 1: 4, 2: 5, 3: 3}, 3)


FILLER = "no metric\n" * 1000


@pytest.mark.parametrize(
    ("name", "old", "mode", "new", "values"),
    [
        ("a.csv", "t,loss\n1,5\n", None, "", []),
        ("a.csv", "t,loss\n1,5", "ab", "", []),
        ("a.csv", "t,loss\n1,5\n", "ab", "2,4\n", [4]),
        ("a.csv", "t,loss,z\n1,5,0\n2,4.1", "ab", "2,4,0\n", [4]),
        ("a.csv", "t,loss\n1,5\n", "wb", "t,loss\n1,6\n2,4\n", [6, 4]),
        ("a.csv", "t,loss\n1,5\n", "wb", "t,loss\n1,5\n", [5]),
        ("a.jsonl", '{"loss": 5}\n{"lo', "ab", '{"loss": 4}\n', [4]),
        ("a.txt", "loss=0.5", "wb", "loss=0.55", [0.55]),
        ("a.txt", f"{FILLER}loss=5\n{FILLER}", "wb", f"{FILLER}loss=4\n{FILLER}", [4]),
        # The trial has copied the old rows, or only happens to start as the last one did.
        ("a.json", '[{"loss": 5}]', "wb", '[{"loss": 5}, {"loss": 6}]', [6]),
        ("a.json", '[{"loss": 5}]', "wb", '[{"loss": 6}, {"loss": 5}]', [6]),
        ("a.json", '[{"loss": 5}]', "wb", '[{"loss": 5}, {"loss": 5}]', [5]),
        ("a.csv", "loss\n5\n4", "wb", "a,loss\n,5\n,4\n1,6", [6]),
        ("a.csv", "loss\n5\n4\n", "wb", "loss\n5\n3\n", [5, 3]),
    ],
    ids=range(14),
)
def test_what_an_earlier_run_left_is_not_this_ones(name, old, mode, new, values, tmp_path):
    (tmp_path / name).write_text(old)
    os.utime(tmp_path / name, (0, 0))
    followed = Followed(tmp_path / name)

    assert followed.look() == {}
    if mode:
        followed.write(new, mode)

    assert (list(followed.finish().values()), followed.complaints) == (values, [])


def test_only_a_star_is_special_and_files_are_read_in_the_order_of_writing(tmp_path):
    def write(number):
        (tmp_path / f"[a]?/version_{number}").mkdir(parents=True)
        (tmp_path / f"[a]?/version_{number}/m.csv").write_text(f"loss\n{number}\n")

    write(8)
    followed = Followed(tmp_path / "[a]?/*/m.csv")
    write(9)
    assert (followed.look(), followed.curve.warnings) == ({0: 9}, {})
    write(11)
    write(100)

    assert (followed.finish(), followed.complaints) == ({0: 9, 1: 11, 2: 100}, [])


def test_copied_rows_stay_out_however_often_the_file_is_rewritten(tmp_path):
    rows = [{"loss": 5}, {"loss": 4}]
    (tmp_path / "all.json").write_text(json.dumps(rows))
    followed = Followed(tmp_path / "all.json", value="best")

    for value in (9, 8, 7):
        rows.append({"loss": value})
        followed.write(json.dumps(rows, indent=1)[:20], "wb")
        followed.write(json.dumps(rows, indent=1)[20:])

    assert followed.finish() == {0: 9, 1: 8, 2: 7}


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.log"])
def test_following_a_file_reads_what_was_added_and_little_more(name, tmp_path, monkeypatch):
    line = {"a.csv": "1,5\n", "a.jsonl": '{"loss": 5}\n', "a.log": "loss=5\n"}[name]
    followed, sizes, pread = Followed(tmp_path / name), [], os.pread
    followed.write(("t,loss\n" if name == "a.csv" else "") + line + " " * 2_000_000 + "\n")
    monkeypatch.setattr(
        followed_file.os, "pread", lambda *args: sizes.append(args[1]) or pread(*args)
    )

    assert (followed.look(), sizes) == ({0: 5}, [])
    assert followed.write(line) == followed.finish() == {0: 5, 1: 5}
    assert len(line) < sum(sizes) < 30_000


@pytest.mark.parametrize(
    ("name", "opening", "row"),
    [
        ("a.csv", "loss,x\n", "5,{}\n"),
        ("a.json", "[", '{{"loss": 5, "x": "{}"}},'),
        ("a.log", "", "loss=5 x={}\n"),
    ],
)
def test_memory_does_not_grow_with_the_file(name, opening, row, tmp_path):
    followed = Followed(tmp_path / name)
    (tmp_path / name).write_text(opening + row.format("0" * 20_000) * 1500)
    tracemalloc.start()
    try:
        assert len(followed.finish()) == 1500
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 5_000_000


@pytest.mark.parametrize(
    ("name", "opening", "megabytes", "words"),
    [
        ("a.csv", "loss\n", 5, "limit of 4 MiB"),
        ("a.json", '{"a": "', 33, "limit of 32 MiB"),
        ("a.json", '{"a":' * 100_000, 0, "recursion"),
    ],
    ids=["row", "object", "depth"],
)
def test_what_is_past_a_limit_is_refused_before_it_ends(name, opening, megabytes, words, tmp_path):
    with pytest.raises(UnreadableError, match=f"{name} cannot be read: .*{words}"):
        Followed(tmp_path / name).write(opening + "x" * (megabytes << 20))


def events(*values):
    """A file's bytes. Each value is a step, a tag and a number or text."""
    from tensorboard.compat.proto import event_pb2, summary_pb2
    from tensorboard.summary.writer.record_writer import RecordWriter
    from tensorboard.util.tensor_util import make_tensor_proto

    out = io.BytesIO()
    for step, tag, value in values:
        is_simple = step % 2 and not isinstance(value, str)
        held = {"simple_value": value} if is_simple else {"tensor": make_tensor_proto(value)}
        summary = summary_pb2.Summary(value=[summary_pb2.Summary.Value(tag=tag, **held)])
        RecordWriter(out).write(event_pb2.Event(step=step, summary=summary).SerializeToString())
    return out.getvalue()


def test_events_have_their_own_steps_wherever_their_file_is_cut(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/events.out.tfevents.0").write_bytes(events((1, "loss", 9.0)))
    followed = Followed(tmp_path, may_count=False)
    followed.path = tmp_path / "run/events.out.tfevents.1"

    for byte in events((3, "loss", 0.5), (3, "acc", 1.0), (4, "loss", "text"), (8, "loss", 0.25)):
        followed.write(bytes([byte]))

    assert (followed.finish(), followed.curve.warnings) == ({3: 0.5, 8: 0.25}, {})
    assert followed.files.names() == ["loss", "acc"]
    followed.write(b"damaged" * 9)
    followed.finish()
    assert "cut short or damaged" in followed.curve.warnings["events"]


def test_events_take_no_step(read):
    with pytest.raises(UnreadableError, match="leave out --step"):
        read("events.out.tfevents.1", events((1, "loss", 9.0)), step="epoch")
