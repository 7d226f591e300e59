"""A `Command` that is read from its metric file, on a real `Cluster`."""

import re

import pytest
from harness.commands import drive, failure_of, rank_log, write
from harness.jobs import states


def test_a_metric_file_is_followed_in_each_trials_own_working_directory(tmp_path):
    # Trial 2 must have exited when its file is read, so it writes between the first two looks.
    write(
        tmp_path,
        "writes.sh",
        """
        echo loss=0 "$PWD"
        case $1 in
            0) printf 'step,loss\\n1,0.5\\n2,' > m.csv; sleep 0.5; printf 0.25 >> m.csv ;;
            1) printf 'step,loss\\n1,9\\n' > m.csv; sleep 600 ;;
            2) printf 'step,loss\\n1,9\\n2,0.75\\n' > next; sleep 0.1; exec mv next m.csv ;;
            3) printf 'step,acc\\n1,9\\n' > m.csv ;;
            4) head -c 5000000 /dev/zero | tr '\\0' x > m.csv; sleep 600 ;;
        esac
        """,
    )
    (tmp_path / "[a] 05").mkdir()
    (tmp_path / "[a] 05/m.csv").write_text("step,loss\n1,0.1\n")

    _, trials = drive(
        tmp_path,
        """
        arguments = lambda trial: ["sh", "../writes.sh", trial.number]
        command = Command(
            arguments, metric="loss", step="step", metric_file="*.csv", cwd="[a] {trial:02d}"
        )
        study = make_study(ranks_per_trial=1, pruner=optuna.pruners.ThresholdPruner(upper=1))
        study.optimize(command, 1)
        study.optimize(command, 5)
        """,
    )

    assert states(trials) == ["COMPLETE", "PRUNED", "COMPLETE", "FAIL", "FAIL", "FAIL"]
    curves = [trial.intermediate_values for trial in trials[:3]]
    assert curves == [{1: 0.5, 2: 0.25}, {1: 9}, {1: 9, 2: 0.75}]
    assert rank_log(tmp_path, 0) == f"loss=0 {tmp_path}/[a] 00\n"
    missing, too_long, stale = (failure_of(trial)["message"] for trial in trials[3:])
    assert (
        "has no 'loss' with a number. Check the spelling against the names in it: step, acc"
        in missing
    )
    assert "m.csv cannot be read: a row is longer than the limit of 4 MiB" in too_long
    assert f"nothing was written to {tmp_path}/[a] 05/*.csv" in stale


def test_two_running_trials_never_share_a_metric_file(tmp_path):
    output, trials = drive(
        tmp_path,
        """
        # The first trial runs until the second one has been refused.
        text = "until [ -e refused ]; do sleep 0.05; done; echo y=1 > result"

        def arguments(trial):
            if trial.number:
                open("refused", "w").close()
            return ["sh", "-c", text]

        try:
            command = Command(arguments, metric="y", metric_file=lambda trial: "result")
            make_study(ranks_per_trial=1).optimize(command, 2)
        except ValueError as error:
            print("raised:", error)
        """,
    )

    assert states(trials) == ["COMPLETE", "FAIL"]
    assert f"raised: Trials that run at the same time would all write {tmp_path}/result" in output


@pytest.mark.extended
def test_a_file_of_1_gb_that_appears_at_exit_is_read_to_its_end_in_bounded_memory(tmp_path):
    def writes(rows):
        body = f"yes 5,$(printf %09997d 0) | head -n {rows}"
        return f"(echo loss,x; {body}; echo 0.25,0) > next; mv next m.csv"

    output, trials = drive(
        tmp_path,
        f"""
        study = make_study(ranks=1, ranks_per_trial=1)
        for _ in range(2):
            texts = scripts({writes(1)!r}, {writes(100_000)!r})
            study.optimize(Command(texts, metric="loss", metric_file="m.csv"), 1)
            print("peak", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
        """,
    )

    size = (tmp_path / "m.csv").stat().st_size
    (tmp_path / "m.csv").unlink()
    before, after = map(int, re.findall(r"peak (\d+)", output))
    assert (size > 10**9, [trial.value for trial in trials]) == (True, [0.25] * 2)
    assert 0 <= after - before < 20_000 < before  # KiB


@pytest.mark.extended
def test_a_file_that_grows_is_progress_though_it_has_no_metric_yet(tmp_path):
    _, [trial] = drive(
        tmp_path,
        """
        text = "for i in $(seq 40); do echo busy >> out; sleep 0.1; done; echo y=1 >> out"
        study = make_study(ranks=1, ranks_per_trial=1)
        study.optimize(Command(scripts(text), metric="y", metric_file="out"), 1, stall_timeout=2)
        """,
    )

    assert trial.value == 1
