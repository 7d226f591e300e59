"""`Command` on a real `Cluster`. Each run also checks that no process is left behind."""

import re
import sys

import optuna
import pytest
from harness import processes
from harness.commands import drive, failure_of, rank_log, read_json, write
from harness.jobs import states
from harness.processes import BIN, ROOT

import optuna_mn

PROGRAMS = ROOT / "tests" / "cluster" / "programs"
ON_A_BAR = re.compile(r"val_loss: (\S+)")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"arguments": ["python", "train.py"], "metric": "loss"}, "must be a function"),
        ({"metric": []}, "must be a name"),
        ({"metric": re.compile(rb"(\d)")}, "pattern of text"),
        ({"metric": "loss="}, "only the name"),
        ({"metric": "loss", "step": ""}, "only the name"),
        ({"metric": ["a", re.compile(r"loss \S+")]}, "one group"),
        ({"metric": "a", "only": "b\nc"}, "from one line"),
        ({"metric": "a", "metric_rank": -1}, "or 'last'"),
        ({"metric": "a", "value": "first"}, "'last' or 'best'"),
        ({"metric": "a", "metric_file": ""}, "`metric_file` must be a path"),
        ({"metric": "a", "cwd": 3}, "`cwd` must be a path"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        optuna_mn.Command(**{"arguments": list} | arguments)


def test_a_command_needs_a_cluster_and_a_metric_for_each_direction(tmp_path):
    command = optuna_mn.Command(list, metric=["a", "b"])
    study = optuna_mn.create_study(comm=optuna_mn.Cluster("torch", ranks=1, log_dir=tmp_path))

    with pytest.raises(TypeError, match="needs a study on a `Cluster`"):
        optuna.create_study().optimize(command, 1)
    with pytest.raises(ValueError, match=r"2 metric\(s\), but the study has 1"):
        study.optimize(command, 1)
    assert study.trials == []


def test_in_a_job_a_command_is_refused_before_any_trial(mpich):
    def script(me):
        study = me.study()
        with pytest.raises(TypeError, match="needs a study on a `Cluster`"):
            study.optimize(optuna_mn.Command(list, metric="a"), 1)
        return len(study.trials)

    assert mpich(script, 2).value == 0


@pytest.mark.parametrize("framework", ["torch", pytest.param("mpi", marks=pytest.mark.extended)])
def test_each_rank_gets_its_arguments_as_text_and_the_first_ranks_output_counts(
    framework, tmp_path
):
    write(
        tmp_path,
        "program.py",
        """
        import json, os, sys, time
        rank = os.environ["RANK"]
        json.dump([sys.argv[1:], dict(os.environ)], open(f"rank-{rank}.json", "w"))
        print(f"loss=1{rank}")
        if rank == "0":
            time.sleep(0.5)  # The other rank has exited by now.
        print(f"loss=2{rank}", end="", file=sys.stderr)
        """,
    )
    texts = ["a b", 'it\'s "so"', "x; touch made", "$(touch made)", "*", "", "é\n:"]

    output, [trial] = drive(
        tmp_path,
        f"""
        def arguments(trial):
            x = trial.suggest_float("x", 0, 1)
            return [sys.executable, "program.py", x, trial.checkpoint_dir, *{texts!r}]

        make_study({framework!r}).optimize(Command(arguments, metric="loss"), 1)
        """,
    )

    assert (trial.value, trial.intermediate_values) == (20, {0: 10, 1: 20})
    assert "took 20.0 for 'loss' from this line: loss=20" in output
    for rank in "01":
        (x, folder, *rest), env = read_json(tmp_path / f"rank-{rank}.json")
        assert (float(x), rest) == (trial.params["x"], texts)
        assert [folder] == list(map(str, tmp_path.glob("checkpoints/*/trial-0")))
        assert (env["LOCAL_RANK"], env["WORLD_SIZE"]) == (rank, "2")
        assert ("TORCHELASTIC_RUN_ID" in env) == (framework == "torch")
        assert [name for name in env if name.startswith("OPTUNA_MN")] == []
        assert rank_log(tmp_path, 0, rank) == f"loss=1{rank}\nloss=2{rank}"
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("framework", ["torch", pytest.param("mpi", marks=pytest.mark.extended)])
def test_each_fault_costs_one_trial_and_leaves_no_grandchild(framework, tmp_path):
    write(
        tmp_path,
        "faulty.sh",
        """
        (setsid sh -c 'trap "" TERM; sleep 600' &)
        echo loss=5
        touch printed-$RANK-$1
        until [ -e printed-0-$1 ] && [ -e printed-1-$1 ]; do sleep 0.02; done
        case $1-$RANK in
            [01]-1) kill -SEGV $$ ;;
            2-1) echo it broke; exit 1 ;;
            3-*) trap '' TERM ;;
            4-*) echo loss=nan; exit ;;
            5-*) exit ;;
        esac
        sleep 600
        """,
    )

    _, trials = drive(
        tmp_path,
        f"""
        command = Command(lambda trial: ["sh", "faulty.sh", trial.number], metric="loss")
        study = make_study({framework!r}, pruner=optuna.pruners.NopPruner())
        study.optimize(command, 3, failure_timeout=0)
        study.optimize(command, 1, stall_timeout=0.5, failure_timeout=0)
        study.optimize(command, 2)
        """,
    )

    assert states(trials) == ["FAIL"] * 5 + ["COMPLETE"]
    assert [trial.system_attrs.get("retry_history") for trial in trials] == [None, [0]] + [None] * 4
    assert (trials[0].intermediate_values, trials[1].intermediate_values) == ({0: 5}, {0: 5})
    died, _, exited, hung, _ = map(failure_of, trials[:5])
    assert (
        (died["type"], died["rank"]) == (exited["type"], exited["rank"]) == ("WorkerLostError", 1)
    )
    assert "SIGSEGV" in died["message"]
    assert re.search(r"exited with code 1.*rank-1.log, ends:\nloss=5\nit broke", exited["message"])
    assert hung["type"] == "TrialTimeoutError"
    assert "printed nothing for stall_timeout=0.5 s" in hung["message"]


def test_a_pruned_command_gets_sigterm_even_under_a_wrapper_and_then_sigkill(tmp_path):
    write(
        tmp_path,
        "saves.sh",
        """
        trap 'sleep 0.6; touch saved-$RANK; exit 0' TERM
        touch ready-$RANK
        until [ -e ready-1 ]; do sleep 0.02; done
        echo step 3 loss=9
        while :; do sleep 0.05; done
        """,
    )

    _, trials = drive(
        tmp_path,
        """
        texts = "sh saves.sh; touch went-on", "trap '' TERM; echo step 3 loss=9; sleep 600"
        study = make_study(pruner=optuna.pruners.ThresholdPruner(upper=1))
        for failure_timeout in (600, 0):
            command = Command(scripts(*texts), metric="loss", step="step")
            study.optimize(command, 1, failure_timeout=failure_timeout)
        """,
    )

    assert states(trials) == ["PRUNED"] * 2
    assert [trial.intermediate_values for trial in trials] == [{3: 9}] * 2
    assert sorted(path.name for path in tmp_path.glob("saved-*")) == ["saved-0", "saved-1"]
    assert not (tmp_path / "went-on").exists()


def test_when_a_rank_fails_the_others_get_sigterm_and_then_sigkill(tmp_path):
    write(
        tmp_path,
        "fails.sh",
        """
        trap 'echo loss=7; sleep 0.3; touch saved-$RANK; exit 2' TERM
        [ $RANK = 1 ] && trap '' TERM
        touch ready-$RANK
        until [ -e ready-0 ] && [ -e ready-1 ] && [ $RANK = 2 ]; do sleep 0.05; done
        exit 1
        """,
    )

    _, [trial] = drive(
        tmp_path,
        """
        study = make_study(ranks=3, ranks_per_trial=3)
        study.optimize(Command(scripts("exec sh fails.sh"), metric="loss"), 1, failure_timeout=2)
        """,
    )

    failure = failure_of(trial)
    assert (failure["rank"], failure["interrupted"], trial.intermediate_values) == (2, False, {})
    assert "exited with code 1" in failure["message"]
    assert [path.name for path in tmp_path.glob("saved-*")] == ["saved-0"]


@pytest.mark.extended
def test_any_ranks_output_is_progress_and_several_metrics_report_nothing(tmp_path):
    _, [pruned, caught, trial] = drive(
        tmp_path,
        """
        def arguments(trial):
            if trial.number < 2:
                raise [optuna.TrialPruned, KeyError][trial.number]
            chatter = "for i in $(seq 30); do printf .; sleep 0.1; done"
            return ["sh", "-c", f"[ $RANK = 1 ] && {chatter}; echo a=1 b is 2; echo a=3"]

        command = Command(arguments, metric=["a", re.compile(r"b is (\\d)")])
        study = make_study(directions=["minimize", "maximize"])
        study.optimize(command, 3, catch=KeyError, stall_timeout=2)
        """,
    )

    assert (pruned.state.name, failure_of(caught)["type"]) == ("PRUNED", "KeyError")
    assert (trial.values, trial.intermediate_values) == ([3, 2], {})


@pytest.mark.parametrize(
    "megabytes", [20, pytest.param(1000, marks=pytest.mark.extended)], ids=["20MB", "1GB"]
)
def test_a_flood_of_output_reaches_the_log_and_not_the_driver(megabytes, tmp_path):
    flood = (
        f"head -c {megabytes // 10}000000 /dev/zero | tr '\\0' '\\377'; echo ' loss=2'; "
        f"yes 'nothing to see here' | head -c {megabytes}000000; echo loss=1"
    )

    output, trials = drive(
        tmp_path,
        f"""
        study = make_study(ranks=1, ranks_per_trial=1)
        for _ in range(2):
            study.optimize(Command(scripts("echo loss=0", {flood!r}), metric="loss"), 1)
            print("peak", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        """,
    )

    [log] = tmp_path.glob("optuna-mn-logs/*/trial-1/rank-0.log")
    size = log.stat().st_size
    log.unlink()
    before, after = map(int, re.findall(r"peak (\d+)", output))
    assert size == megabytes * 1_100_000 + 15
    assert trials[1].intermediate_values == {0: 2, 1: 1}
    assert after - before < 10_000  # KiB


@pytest.mark.extended
def test_reports_have_a_limit_and_the_last_match_is_still_the_value(tmp_path):
    output, [trial] = drive(
        tmp_path,
        """
        study = make_study(ranks=1, ranks_per_trial=1)
        study.optimize(Command(scripts("seq -f loss=%g 50000"), metric="loss"), 1)
        """,
    )

    assert (trial.value, len(trial.intermediate_values)) == (50_000, 10_000)
    assert "limit of 10000 reports" in output


def test_a_c_program_that_never_flushes_is_pruned_before_it_fills_a_buffer(tmp_path):
    source = (ROOT / "examples/command/relax.c").read_text()
    # After its first line it would go on for ever, unless it is stopped.
    stuck = source.replace("sweep, sum);", "sweep, sum);\nwhile (omega > 1.5) sleep(1);")
    (tmp_path / "relax.c").write_text(f"#include <unistd.h>\n{stuck}")
    assert processes.run([BIN / "mpicc", "relax.c", "-o", "relax"], tmp_path) == (0, "")

    _, trials = drive(
        tmp_path,
        """
        study = make_study("mpi", ranks=4, pruner=optuna.pruners.ThresholdPruner(upper=10))
        arguments = lambda trial: ["./relax", [1.0, 1.9][trial.number], 100]
        study.optimize(Command(arguments, metric="residual", step="sweep"), 2)
        """,
    )

    assert states(trials) == ["COMPLETE", "PRUNED"]
    assert [sorted(trial.intermediate_values) for trial in trials] == [[50, 100], [50]]


@pytest.mark.extended
def test_an_mpi_program_that_crashes_or_aborts_costs_one_trial(tmp_path):
    write(
        tmp_path,
        "faulty.c",
        r"""
        #include <mpi.h>
        #include <signal.h>
        #include <stdio.h>
        int main(int argc, char **argv) {
            int rank;
            MPI_Init(&argc, &argv);
            MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            printf("y=1\n");
            if (rank == 1 && *argv[1] == 's') raise(SIGSEGV);
            if (rank == 1 && *argv[1] == 'e') return 3;
            if (rank == 1 && *argv[1] == 'a') MPI_Abort(MPI_COMM_WORLD, 4);
            MPI_Barrier(MPI_COMM_WORLD);
            return MPI_Finalize();
        }
        """,
    )
    assert processes.run([BIN / "mpicc", "faulty.c", "-o", "faulty"], tmp_path) == (0, "")

    _, trials = drive(
        tmp_path,
        """
        faults = ["segfault", "exit", "abort", "none"]
        command = Command(lambda trial: ["./faulty", faults[trial.number]], metric="y")
        make_study("mpi", max_retries=0).optimize(command, 4)
        """,
    )

    assert states(trials) == ["FAIL", "FAIL", "FAIL", "COMPLETE"]
    for trial, cause in zip(trials, ("SIGSEGV", "exited with code 3", "MPI_Abort"), strict=False):
        assert cause in failure_of(trial)["message"]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("arguments", "metric", "rates", "upper"),
    [
        ([ROOT / "examples/command/train.py", "--lr={}", "--epochs={}"], "val_loss", (0.1, 9), 5),
        ([PROGRAMS / "with_lightning.py", "--lr={}", "--epochs={}"], ON_A_BAR, (0.1, 9), 50),
        ([PROGRAMS / "with_transformers.py", "--lr={}", "--epochs={}"], "eval_loss", (0.01, 99), 5),
        ([PROGRAMS / "with_hydra.py", "optimizer.lr={}", "epochs={}"], "val/loss", (0.1, 1.5), 2),
    ],
    ids=["ddp", "lightning", "transformers", "hydra"],
)
def test_an_unmodified_script_completes_and_is_pruned(arguments, metric, rates, upper, tmp_path):
    script, rate, epochs = map(str, arguments)
    # The diverging trial would run for hours.
    lines = [
        [sys.executable, script, rate.format(value), epochs.format(count)]
        for value, count in zip(rates, (3, 10**6), strict=True)
    ]

    _, trials = drive(
        tmp_path,
        f"""
        study = make_study(ranks=4, pruner=optuna.pruners.ThresholdPruner(upper={upper}))
        command = Command(lambda trial: {lines!r}[trial.number], metric={metric!r})
        study.optimize(command, 2, failure_timeout=3)
        """,
    )

    assert states(trials) == ["COMPLETE", "PRUNED"]
    reports = list(trials[0].intermediate_values.values())
    assert len(reports) >= 3
    assert trials[0].value == reports[-1] < reports[0]
    assert trials[1].datetime_start < trials[0].datetime_complete


def test_a_space_that_is_smaller_than_the_slots_is_tried_once(tmp_path):
    _, trials = drive(
        tmp_path,
        """
        study = make_study(ranks=4, ranks_per_trial=1, sampler=optuna.samplers.BruteForceSampler())
        arguments = lambda trial: ["echo", "y", trial.suggest_int("x", 0, 1)]
        study.optimize(Command(arguments, metric="y"))
        """,
    )

    assert sorted(trial.value for trial in trials) == [0, 1]


@pytest.mark.extended
def test_a_chatty_command_outlasts_a_driver_that_reads_nothing(tmp_path):
    """A callback that holds the GIL stops all of the driver's threads, as SIGSTOP does."""
    write(
        tmp_path,
        "chat.py",
        """
        import os, time
        while not os.path.exists("held"):
            time.sleep(0.01)
        for step in range(9000):
            print(f"loss={step}")
            time.sleep(0.0002)
        """,
    )

    _, trials = drive(
        tmp_path,
        """
        import ctypes

        def hold_up(study, trial):
            open("held", "w").close()
            ctypes.PyDLL(None).sleep(20 * trial.number)

        command = Command(scripts(f"{sys.executable} chat.py", "echo loss=1"), metric="loss")
        study = make_study(ranks_per_trial=1, pruner=optuna.pruners.NopPruner())
        study.optimize(command, 2, callbacks=[hold_up], stall_timeout=15)
        """,
    )

    assert [(trial.value, len(trial.intermediate_values)) for trial in trials] == [
        (8999, 9000),
        (1, 1),
    ]


def test_with_no_mpi_a_supervisors_death_is_not_put_down_to_mpi_abort(tmp_path):
    _, [trial] = drive(
        tmp_path,
        """
        study = make_study(ranks=1, ranks_per_trial=1, max_retries=0)
        study.optimize(Command(scripts("kill -KILL $PPID"), metric="y"), 1)
        """,
    )

    assert "was killed together with its supervisor. Its log" in failure_of(trial)["message"]


@pytest.mark.parametrize("framework", ["torch", "mpi"])
def test_per_host_a_command_runs_once_is_no_rank_and_has_all_of_its_trials_cores(
    framework, tmp_path
):
    _, [trial] = drive(
        tmp_path,
        f"""
        command = Command(scripts("env; taskset -cp $$; echo y=1"), metric="y", per_host=True)
        make_study({framework!r}).optimize(command, 1)
        """,
    )

    [log] = tmp_path.glob("optuna-mn-logs/*/trial-0/*")
    env = dict(re.findall(r"^(\w+)=(.*)", log.read_text(), re.MULTILINE))
    assert trial.intermediate_values == {0: 1}
    assert [name for name in env if re.search(r"RANK|WORLD|^PMI|^MASTER|ELASTIC", name)] == [
        "PET_NODE_RANK"
    ]
    assert (env["PET_NNODES"], env["PET_NPROC_PER_NODE"]) == ("1", "2")
    ours = processes.run(["sh", "-c", "taskset -cp $$"], tmp_path)[1].partition(":")[2]
    assert f"affinity list:{ours}" in log.read_text()
