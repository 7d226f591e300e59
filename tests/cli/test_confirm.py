"""`optuna-mn run --confirm`."""

import re
import shlex

import pytest
from harness import processes
from harness.commands import CLI, facts_of, run, trials_in, write_program
from harness.jobs import states

# It refuses an output folder that another trial has made, and takes its luck from the seed.
PROGRAM = 'mkdir "$3" && echo "loss=$1.$(($2 % 97)) acc=$(($2 % 7))"'
LINE = "--minimize loss --ranks 2 {} -- ./train '{{x~int(1,9)}}' '{{seed}}' 'out-{{trial}}'"


def test_the_line_confirms_once_its_total_is_reached_and_again_after_an_edit(tmp_path, here):
    write_program(tmp_path, "train", PROGRAM)
    line = LINE.format("--trials 3 --first x=9 --record acc --confirm 3 --finalists 2")

    for runs in (9, 9, 18):
        if runs == 18:
            write_program(tmp_path, "train", PROGRAM.replace("=$1", "=10$1"))
        code, output = run(line, tmp_path)

        assert code == 0, output
        assert states(trials_in(tmp_path, "train-confirm")) == ["COMPLETE"] * runs
        assert re.search(r"(?m)^Trial +In the search +Confirmed +Runs +acc +Verdict", output)
        mean = re.search(r"(?m)^0 \(baseline\) +9\.\d+ +([\d.]+) ± ", output)[1]
        assert int(float(mean)) == (109 if runs == 18 else 9)
        assert "warning" not in output
    assert len(trials_in(tmp_path, "train")) == 3
    for options in ("", "--storage optuna-mn.journal"):
        assert facts_of(here, options)["study"] == "train"
    facts = facts_of(here, "--study-name train-confirm")
    assert (facts["done"], facts["total"]) == (18, 18)
    assert "loss=10" in here("logs 17 --study-name train-confirm")[1]


def test_a_search_that_ends_short_of_its_total_is_not_confirmed(tmp_path, here):
    write_program(tmp_path, "train", PROGRAM)

    code, output = run(LINE.format("--trials 500 --timeout 0.01 --confirm 2"), tmp_path)

    assert code == 0 and "nothing is confirmed" in output, output
    assert "There is no study" in here("status --study-name train-confirm")[1]


def test_a_grid_is_confirmed_and_runs_that_all_fail_fail_the_line(tmp_path):
    write_program(tmp_path, "train", 'test "$2" -lt 100 && echo "loss=$1"')
    line = "--minimize loss --sampler grid --trials 9 --confirm 2 -- ./train '{x~int(1,2)}' {trial}"

    code, output = run(line, tmp_path)

    assert code == 1 and "0, 2 failed" in output, output
    assert "The line has no {seed}" in output


def test_status_and_stop_find_a_running_confirmation_by_its_search(tmp_path, here):
    waiting = 'test "$3" = out-0 || { touch waits; until test -e go; do sleep 0.1; done; }; '
    write_program(tmp_path, "train", waiting + PROGRAM)
    line = shlex.split(LINE.format("--ranks 1 --trials 1 --confirm 4"))

    with processes.Launched([*CLI, "run", *line], tmp_path) as job:
        processes.wait_until((tmp_path / "waits").exists)
        assert "being confirmed" in here("status")[1]
        code, output = here("stop")
        assert code == 0 and "train-confirm" in output, output
        processes.wait_until(lambda: "No more trials will start" in job.output)
        (tmp_path / "go").touch()
        assert job.wait() == 0

    assert "1, 3 missing" in job.output
    assert facts_of(here)["confirming"] is None


@pytest.mark.parametrize("kind", ["journal", "postgresql"])
def test_lines_that_start_together_do_each_run_once_and_export_shows_the_table(
    tmp_path, here, kind, request
):
    storage = request.getfixturevalue("database") if kind == "postgresql" else "a.journal"
    write_program(tmp_path, "train", f'echo "$1 $2" >> starts.log; sleep 0.1; {PROGRAM}')
    line = LINE.format(f"--trials 2 --sampler grid --storage {shlex.quote(storage)} {{}}")
    assert run(line.replace("{}", ""), tmp_path)[0] == 0
    words = [*CLI, "run", *shlex.split(line.replace("{}", "--confirm 20 --finalists 2"))]

    with processes.Launched(words, tmp_path) as one, processes.Launched(words, tmp_path) as other:
        assert (one.wait(), other.wait()) == (0, 0), one.output + other.output

    starts = (tmp_path / "starts.log").read_text().splitlines()
    assert len(starts) == len(set(starts)) == 2 + 40
    means = [re.findall(r"[\d.]+ ± [\d.]+(?= +20 )", job.output) for job in (one, other)]
    assert means[0] == means[1] and len(means[0]) == 2
    assert here(f"export a.html --storage {shlex.quote(storage)}")[0] == 0
    assert means[0][0] in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--trials 2 --finalists 2", "--finalists is for --confirm"),
        ("--confirm 3", "Add --trials"),
        ("--trials 2 --confirm 0", "not a whole number above 0"),
        ("--trials 2 --confirm 3000 --finalists 2", "limit of 5000 runs"),
        ("--trials 2 --confirm 3 --maximize acc", "by one metric"),
    ],
)
def test_a_mistake_is_refused_before_the_search(tmp_path, here, options, cause):
    write_program(tmp_path, "train", PROGRAM)

    code, output = here("run " + LINE.format(options))

    assert code == 2 and cause in output
    assert not (tmp_path / "optuna-mn.journal").exists()
