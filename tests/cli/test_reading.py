"""`optuna-mn run` reads the number that the user means, from real processes."""

import re
import shlex
import sys

from harness import processes
from harness.commands import CLI, run, trials_in, write
from harness.jobs import states

X = "{x~int(1,1)}"


def test_a_metric_on_the_last_rank_is_pointed_out_then_stops_and_is_then_chosen(tmp_path):
    write(
        tmp_path,
        "pipeline.sh",
        """
        echo "stage $RANK"
        [ $RANK = 2 ] || exit 0
        echo 'at iteration 4 on validation set | lm loss value: 1.4E+00'
        echo 'at iteration 4 on test set | lm loss value: 1.6E+00'
        """,
    )

    def tune(options, metric="lm loss value"):
        shape = f"--ranks 3 --ranks-per-trial 3 --trials 2 --minimize '{metric}'"
        return run(f"{shape} {options} -- sh pipeline.sh {X}", tmp_path)

    code, output = tune("")
    assert (code, "printed by rank 2, so pass `--metric-rank last`" in output) == (2, True), output

    code, output = tune("--metric-rank 1", "lm_loss")
    assert code == 2, output
    assert re.search(r"error: .*rank 1 of trial .* did print: stage\. The other ranks", output)
    assert re.search(r"rank 0: +stage\n  rank 2: +iteration, value, stage\n", output)

    code, output = tune("--metric-rank last")
    assert (code, output.count("For 1.4, add  --only validation\n")) == (2, 1), output

    code, output = tune("--metric-rank 2 --only validation")
    assert code == 0, output
    done = [trial for trial in trials_in(tmp_path) if trial.value]
    assert [(trial.value, trial.intermediate_values) for trial in done] == [(1.4, {0: 1.4})] * 2


def test_each_metric_has_its_pattern(tmp_path):
    patterns = r"--pattern '\( *(.*)\)' --pattern 'in (\S+)'"
    line = f"--ranks 1 --trials 1 --maximize top1 --minimize time {patterns} --"

    code, output = run(f"{line} echo 'Acc@1: 100.000 ( 61.500) in 1:30' {X}", tmp_path)

    assert (code, states(trials_in(tmp_path))) == (0, ["COMPLETE"]), output
    assert "trial 0: top1=61.5, time=90.0" in output


def test_the_best_value_may_be_from_before_a_retry_unless_that_step_was_run_again(tmp_path):
    write(
        tmp_path,
        "dies.sh",
        """
        if [ -e tried ]; then printf 'step 3 acc 4\\nstep 4 acc 5\\nstep 5 acc nan'; exit; fi
        touch tried
        printf 'step 1 acc 1\\nstep 2 acc 7\\nstep 3 acc 9\\n'
        kill -SEGV $$
        """,
    )

    line = f"--ranks 1 --trials 2 --maximize acc --step step --value best -- sh dies.sh {X}"
    code, output = run(line, tmp_path)

    assert code == 0, output
    assert [trial.value for trial in trials_in(tmp_path)] == [None, 7, 5]


def test_check_log_shows_each_value_with_its_step_and_line_and_runs_nothing(here, tmp_path):
    (tmp_path / "a.log").write_text("epoch 1 | loss 5.9\nepoch 1 | \x1b[1mloss 4.5\a")

    code, output = here("run --check-log a.log --minimize loss --step epoch -- touch {x~int(0,0)}")

    assert code == 0
    assert output.splitlines()[:5] == [
        "    step  value         line",
        "       1  5.9           epoch 1 | loss 5.9",
        "       -  4.5           epoch 1 | loss 4.5 ",
        "The trial's loss would be 4.5, from: epoch 1 | loss 4.5 ",
        "optuna-mn: warning: two values have the step 1, once that is rounded down:",
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["a.log"]


def test_check_log_reads_a_metric_file_and_lists_its_names(here, tmp_path):
    (tmp_path / "a.csv").write_text("epoch,top1\n0,61.5\n1,60\n")

    code, output = here("run --check-log a.csv --maximize top1 --value best")
    assert (code, output.splitlines()[-1]) == (0, "The trial's top1 would be 61.5, from: 0,61.5")
    code, output = here("run --check-log a.csv --maximize Top1")
    assert (code, "names in it: epoch, top1." in output) == (2, True)
    (tmp_path / "a.csv").write_text("epoch,top1\n0,61.5\n", encoding="utf-16")
    code, output = here("run --check-log a.csv --maximize top1")
    assert (code, "must be in UTF-8" in output) == (2, True)


def test_check_log_may_be_piped_into_head(tmp_path):
    (tmp_path / "a.log").write_text("y=1\n" * 9000)
    line = f"{shlex.join(CLI)} run --check-log a.log --minimize y | head -1"

    assert processes.run(["sh", "-c", line], tmp_path) == (0, "    step  value         line\n")


def test_events_without_tensorboard_are_refused_with_the_package(here, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)

    code, output = here(f"run --minimize y --metric-file {{trial}}/*tfevents* -- echo {X}")

    assert (code, "`pip install tensorboard`" in output) == (2, True)
