"""The manual's first page, as it is typed there."""

import csv
import re
import shlex
import sys

import pytest
import yaml
from harness import docs, processes
from harness.commands import CLI

PAGE = "walkthrough.md"


def typed(words, folder, *more):
    program, *arguments = shlex.split(docs.snippet(PAGE, words, "sh"))
    start = [sys.executable] if program == "python" else CLI
    code, output = processes.run([*start, *more, *arguments], folder)
    assert code == 0, output
    return output


@pytest.mark.extended
def test_from_the_script_to_the_final_table_and_the_files(tmp_path):
    (tmp_path / "tune_vit.py").write_text(docs.script(PAGE, "tune_vit.py"))

    output = typed("python tune_vit.py", tmp_path)
    typed("export", tmp_path)

    header, *rows, _ = output[
        re.search(r"(?m)^Trial +In the search", output).start() :
    ].splitlines()
    shown = re.search(r"(?m)^Trial +In the search.*", (processes.ROOT / "docs" / PAGE).read_text())
    assert header.split() == shown[0].split()
    assert [row.count("±") for row in rows] in ([2] * 3, [2] * 4)
    assert sum("(baseline)" in row for row in rows) == 1
    confirmed = re.search(r"[\d.]+ ± [\d.]+", rows[0])[0]
    assert float(confirmed.split()[0]) > 0.7
    with open(tmp_path / "trials.csv", encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 24
    assert yaml.safe_load((tmp_path / "best.yaml").read_text()).keys() == {"lr", "weight_decay"}
    assert confirmed in (tmp_path / "report.html").read_text()
    assert len(list(tmp_path.glob("checkpoints/vit-confirm-*/trial-*"))) == len(rows)
