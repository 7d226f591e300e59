"""A command's result is not lost, and is the one that the user has asked for."""

import os
import shlex
import shutil

import pytest
from harness import processes
from harness.commands import CLI, failure_of, run, trials_in, write
from harness.jobs import states
from harness.processes import wait_until

X = "{x~uniform(0,1)}"


def interrupted_then_run_again(line, folder):
    with processes.Launched([*CLI, "run", *shlex.split(line)], folder) as first:
        wait_until(lambda: (folder / "trained").exists() or first.process.poll() is not None)
        first.process.terminate()
        assert first.wait() == 143, first.output
    return run(line, folder)


@pytest.mark.parametrize(
    ("options", "output", "value"),
    [
        ("", "/dev/stdout", 0.4),
        ("--value best", "/dev/stdout", 0.3),
        ("--value mean:2", "/dev/stdout", 0.35),
        ("--value best --metric-file {checkpoint_dir}/m.txt", "$1/m.txt", 0.3),
    ],
)
def test_a_retry_with_nothing_left_to_train_has_its_inherited_value(
    options, output, value, tmp_path
):
    write(
        tmp_path,
        "train.sh",
        f"""
        [ -e $1/model ] && exit 0
        printf 'epoch %s loss %s acc 7\\n' 1 0.5 2 0.3 3 0.4 >> {output}
        touch $1/model; sleep 1; touch trained; sleep 600
        """,
    )
    options += " --ranks 1 --trials 1 --keep-checkpoints 1 --minimize loss --step epoch"
    line = f"{options} --record acc -- sh train.sh {{checkpoint_dir}} {X}"

    code, output = interrupted_then_run_again(line, tmp_path)

    lost, retry = trials_in(tmp_path)
    assert (code, states([lost, retry])) == (0, ["FAIL", "COMPLETE"]), output
    assert (retry.value, retry.user_attrs) == (value, {"acc": 7})
    assert len(list(tmp_path.glob("optuna-mn-checkpoints/*/trial-0/model"))) == 1


def test_rows_that_were_written_as_the_trial_was_ended_count_if_its_retry_adds_none(tmp_path):
    write(
        tmp_path,
        "train.sh",
        """
        [ -e trained ] && exit 0
        trap 'printf "epoch,loss\\n1,0.5\\n2,0.3\\n" > $1/m.csv; exit' TERM
        touch trained; sleep 600 & wait
        """,
    )
    options = "--ranks 1 --trials 1 --minimize loss --step epoch --metric-file {checkpoint_dir}/*"

    code, output = interrupted_then_run_again(
        f"{options} -- sh train.sh {{checkpoint_dir}} {X}", tmp_path
    )

    retry = trials_in(tmp_path)[1]
    assert (code, retry.value, retry.intermediate_values) == (0, 0.3, {1: 0.5, 2: 0.3}), output


@pytest.mark.parametrize(
    ("lines", "value"),
    [("1 0.5 2 0.3 2 0.2", 0.2), ("1 0.5", None)],
    ids=["past its last report", "unfinished"],
)
def test_the_inherited_value_is_the_last_one_and_needs_a_whole_curve(lines, value, tmp_path):
    write(
        tmp_path,
        "train.sh",
        f"""
        case $1 in
            1) printf 'epoch %s loss %s\\n' {lines}; sleep 1; kill -SEGV $$ ;;
            2) ;;
            *) printf 'epoch %s loss %s\\n' 1 9 2 8 ;;
        esac
        """,
    )
    line = f"--ranks 1 --trials 2 --minimize loss --step epoch -- sh train.sh {{trial}} {X}"

    code, output = run(line, tmp_path)

    retry = trials_in(tmp_path)[2]
    assert (code, retry.value) == (0, value), output
    assert value or "fewer reports than every complete trial" in failure_of(retry)["message"]


def test_trials_that_copy_each_others_rows_are_read_for_their_own(tmp_path):
    write(
        tmp_path,
        "train.py",
        """
        import json, os, sys
        rows = json.load(open("all.json")) if os.path.exists("all.json") else []
        rows += [{"y": 2}, {"y": float(sys.argv[1])}]
        json.dump(rows, open("all.json", "w"), indent=1)
        """,
    )
    options = "--ranks 1 --trials 3 --minimize y --value best --metric-file all.json"

    code, output = run(f"{options} -- python train.py {X}", tmp_path)

    assert code == 0, output
    for trial in trials_in(tmp_path):
        assert trial.intermediate_values == {0: 2, 1: trial.params["x"]}


def test_under_best_the_pruner_judges_the_best_so_far(tmp_path):
    write(
        tmp_path, "train.sh", "[ $1 = 3 ] && printf 'y=%s\\n' 0.1 9 && sleep 1 && echo y=9 && exit"
    )
    with (tmp_path / "train.sh").open("a") as script:
        script.write("\nprintf 'y=%s\\n' 1 1 1")
    options = "--ranks 1 --trials 4 --minimize y --value best --pruner auto"

    code, output = run(f"{options} -- sh train.sh {{trial}} {X}", tmp_path)

    last = trials_in(tmp_path)[3]
    assert (code, last.state.name, last.value) == (0, "COMPLETE", 0.1), output
    assert last.intermediate_values == {0: 0.1, 1: 0.1, 2: 0.1}


@pytest.mark.deadline
def test_a_command_that_exits_just_as_its_file_is_read_is_complete(tmp_path):
    # It notices that it is being read, and then exits.
    write(
        tmp_path,
        "train.py",
        """
        import os, sys, time
        path, rows = sys.argv[1], "1\\n1\\n1\\n" if sys.argv[2] == "0" else "9\\n9\\n"
        open(path + ".new", "w").write("y\\n" + rows)
        os.utime(path + ".new", (0, 0))
        os.rename(path + ".new", path)
        until = time.time() + 1
        while not os.stat(path).st_atime and time.time() < until:
            time.sleep(0.001)
        time.sleep(0.03)
        os._exit(0)
        """,
    )
    options = "--ranks 1 --trials 2 --minimize y --pruner halving --metric-file {trial}.csv"

    code, output = run(f"{options} -- python train.py {{trial}}.csv {{trial}} {X}", tmp_path)

    trials = trials_in(tmp_path)
    assert (code, states(trials), trials[1].value) == (0, ["COMPLETE"] * 2, 9), output


def test_ok_exit_args_record_and_seed(tmp_path):
    write(tmp_path, "solve.sh", 'echo "count $# seed $1"; exit $((10 * $#))')
    options = "--ranks 2 --sampler grid --maximize count --record seed --record sead"
    program = "sh solve.sh {seed} '{layers~args(64 64,,32)}'"

    code, output = run(f"{options} --ok-exit 10,20 -- {program}", tmp_path)

    trials = trials_in(tmp_path)
    assert code == 0, output
    assert {each.params["layers"]: each.value for each in trials} == {"": 1, "32": 2, "64 64": None}
    seeds = {each.value: each.user_attrs["seed"] for each in trials if each.value}
    assert len(set(seeds.values())) == 2
    assert f"sh solve.sh {seeds[2]:.0f} 32\n" in output
    assert output.count("printed no 'sead', so that is not recorded") == 1


def test_a_program_that_dies_in_init_process_group_is_told_of_per_host(tmp_path):
    write(
        tmp_path,
        "train.py",
        """
        import os
        if "RANK" in os.environ:
            from torch.distributed import init_process_group
            init_process_group(backend="nccl")
        print("y=1")
        """,
    )
    program = f"--minimize y -- python train.py {X}"

    output = run(f"--ranks 1 --timeout 1 {program}", tmp_path)[1]

    assert "To run it as a plain process, pass --per-host." in output
    assert run(f"--ranks 1 --trials 1 --per-host {program}", tmp_path)[0] == 0


def test_an_accent_is_read_and_shown_under_an_ascii_locale(tmp_path):
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    (tmp_path / "m.csv").write_bytes("précision,note\n0.5,été\n".encode())
    options = "--ranks 1 --trials 1 --maximize précision"

    code, output = run(f"{options} --check-log m.csv", tmp_path, env=env)
    assert (code, "would be 0.5, from: 0.5,été" in output) == (0, True), output
    program = "--metric-file {trial}.csv -- sh -c 'cp m.csv $0.csv' {trial}"
    code, output = run(f"{options} {program} {X}", tmp_path, env=env)
    assert (code, "Best trial 0: précision=0.5" in output) == (0, True), output


def test_a_terminal_gets_the_progress_bar(tmp_path):
    line = shlex.join([*CLI, "run", "--ranks=1", "--trials=2", "--minimize=y", "echo", f"y={X}"])

    code, output = processes.run(
        ["script", "-qec", f"stty cols 99 rows 40; {line}", os.devnull], tmp_path
    )

    assert (code, "2/2" in output) == (0, True), output


def test_the_closing_advice_installs_the_dashboard_if_that_is_missing(tmp_path):
    line = f"--ranks 1 --trials 1 --minimize y -- echo y={X}"

    output = run(line, tmp_path, env={"PATH": "/usr/bin:/bin"})[1]

    assert "pip install optuna-dashboard && optuna-dashboard " in output.splitlines()[-1]


def test_the_default_storage_is_a_journal_unless_the_old_database_exists(tmp_path, here):
    line = f"--ranks 1 --minimize y --trials {{}} -- echo y={X}".replace(X, "{{x~uniform(0,1)}}")
    assert run(line.format(1), tmp_path)[0] == 0
    shutil.rmtree(tmp_path / ".optuna-mn")
    assert "in optuna-mn.journal\n1 of 1" in here("status")[1]

    assert run("--storage sqlite:///optuna-mn.db " + line.format(2), tmp_path)[0] == 0
    assert run(line.format(3), tmp_path)[0] == 0

    assert "in sqlite:///optuna-mn.db\n3 of 3" in here("status")[1]
    assert "1 of 1" in here("status --storage optuna-mn.journal")[1]
