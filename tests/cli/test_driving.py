"""`optuna-mn run` starts programs as they expect to be started."""

import re
import shlex
import sys

import pytest
from harness import processes
from harness.commands import rank_log, run, trials_in, write, write_program
from harness.jobs import states


def test_an_empty_choice_is_passed_with_a_warning_and_a_flag_is_left_out(tmp_path):
    write(tmp_path, "count.sh", "echo arguments=$#")

    def tune(placeholder):
        line = f"--ranks 2 --sampler grid --minimize arguments -- sh count.sh {placeholder}"
        (tmp_path / "optuna-mn.journal").unlink(missing_ok=True)
        code, output = run(line, tmp_path)
        assert code == 0, output
        return {trial.params["amp"]: trial.value for trial in trials_in(tmp_path)}, output

    counts, output = tune(shlex.quote('{amp~choice(--amp,"")}'))
    assert counts == {"--amp": 1, "": 1}
    assert re.search(r"optuna-mn: warning: .*write \{amp~flag\(--amp\)\}", output)
    counts, output = tune("{amp~flag(--amp)}")
    assert (counts, "warning" in output) == ({True: 1, False: 0}, False)


def test_the_first_trial_is_run_once_and_again_only_if_the_line_was_wrong(tmp_path):
    first = "--first lr=1e-3 --first 'size = 32.0' --first amp=yes --first step=0.3"
    program = "echo y={lr~loguniform(1e-5,1)} s={size~choice(16,32)} {amp~flag(a)}"
    program += " {step~uniform(0,1,0.1)}"

    for metric, total, expected in [("Y", 1, 2), ("y", 2, 0), ("y", 3, 0)]:
        line = f"--ranks 1 --trials {total} --minimize {metric} {first} -- {program}"
        code, output = run(line, tmp_path)
        assert code == expected, output

    trials = trials_in(tmp_path)
    assert states(trials) == ["FAIL"] + ["COMPLETE"] * 3
    chosen = {"lr": 0.001, "size": 32, "amp": True, "step": 0.3}
    assert [trial.params == chosen for trial in trials] == [True, True, False, False]
    assert rank_log(tmp_path, 1) == "y=0.001 s=32 a 0.3\n"


def test_a_code_with_fixed_file_names_needs_no_shell_and_its_best_run_can_be_pasted(tmp_path):
    """As HPC Challenge does, it reads one file and appends to another in its working directory."""
    write_program(
        tmp_path, "solver", "sed -n 's/^\\(.*\\) NBs.*/HPL_Tflops=\\1/p' in.txt >> out.txt"
    )
    (tmp_path / "in.txt").write_bytes(b"\xe9 ${x} {trial:03d}\r\n{nb~int(32,96,32)} NBs\r\n")
    options = "--template in.txt --template solver --cwd {checkpoint_dir} --metric-file out.txt"
    line = f"--ranks 2 --sampler grid --maximize HPL_Tflops {options} -- ./solver"

    code, output = run(line, tmp_path)

    assert code == 0, output
    trials = trials_in(tmp_path)
    assert sorted((each.params["nb"], each.value) for each in trials) == [
        (n, n) for n in (32, 64, 96)
    ]
    best = max(trials, key=lambda trial: trial.value)
    [own] = tmp_path.glob(f"optuna-mn-checkpoints/*/trial-{best.number}")
    assert (own / "in.txt").read_bytes() == b"\xe9 ${x} 00%d\r\n96 NBs\r\n" % best.number
    pasted = re.search(r"Best trial.*\n(.*\n.*)", output)[1]
    assert processes.run(["sh", "-ec", pasted], tmp_path)[0] == 0
    for folder in (own, own.with_name(f"rerun-of-trial-{best.number}")):
        assert (folder / "out.txt").read_text() == "HPL_Tflops=96\n"

    (tmp_path / "in.txt").write_text("another {nb~int(32,96,32)} NBs")
    code, output = run(line, tmp_path)
    assert (code, "made for another option or template" in output) == (2, True)


def test_only_a_retry_that_has_saved_something_is_told_to_resume(tmp_path):
    write(tmp_path, "config", "")
    write(
        tmp_path,
        "train.sh",
        """
        echo "$1 $#" >> calls
        [ $1 = 2 ] && mkdir $2/deep && touch $2/deep/weights
        case $1 in 0|2) kill -SEGV $$ ;; esac
        echo y=1
        """,
    )
    program = "sh train.sh {trial} {checkpoint_dir} {x~int(0,9)} {resumed(--init_from=resume)}"

    code, output = run(
        f"--ranks 1 --trials 2 --minimize y --template config -- {program}", tmp_path
    )

    assert code == 0, output
    assert (tmp_path / "calls").read_text().splitlines() == ["0 3", "1 3", "2 3", "3 4"]


@pytest.mark.parametrize(("option", "is_distributed"), [("", 1), ("--per-host", 0)])
def test_per_host_a_script_like_nanogpt_does_not_take_itself_for_a_rank(
    option, is_distributed, tmp_path
):
    write(tmp_path, "train.py", "import os; print('ddp:', int(os.environ.get('RANK', -1) != -1))")
    line = f"--ranks 1 --trials 1 --minimize ddp {option} -- python train.py {{x~int(0,9)}}"

    code, output = run(line, tmp_path)

    assert (code, trials_in(tmp_path)[0].value) == (0, is_distributed), output


@pytest.mark.extended
@pytest.mark.parametrize(
    ("option", "starts"), [("", ["0 of 1"] * 2), ("--per-host", ["0 of 2", "1 of 2"])]
)
def test_a_wrapper_that_holds_torchrun_needs_per_host(option, starts, tmp_path):
    write(tmp_path, "rank.sh", 'echo "$RANK of $WORLD_SIZE" >> starts; echo y=1')
    write(
        tmp_path, "wrapper.sh", f"{sys.executable} {processes.BIN}/torchrun --no-python sh rank.sh"
    )
    line = f"--ranks 2 --ranks-per-trial 2 --trials 1 --minimize y {option} -- sh wrapper.sh"

    code, output = run(line + " {x~int(0,9)}", tmp_path)

    assert code == (0 if option else 2), output
    assert sorted((tmp_path / "starts").read_text().splitlines()) == starts
    assert bool(re.search("To start torchrun once.* add  --per-host", output)) == (not option)


def test_a_new_choice_is_marked_and_the_advice_goes_on_from_the_old_study(here, tmp_path):
    line = "--ranks 2 --minimize y {} -- echo y={{x~int(1,{})}} {{kind~choice({})}}"
    assert run(line.format("--sampler grid", 5, "a,b"), tmp_path)[0] == 0

    code, output = here("run " + line.format("--first x=1", 3, "a,b,new"))

    assert code == 2
    *_, asked, marks, advice = output.splitlines()
    assert "".join(a for a, b in zip(asked, marks, strict=False) if b == "^") == ", new"
    assert len(trials_in(tmp_path)) == 10
    option = re.search(r"--learn-from \S+", advice)[0]
    code, output = here("run " + line.format(f"--study-name next {option}x", 3, "a,b,new"))
    assert (code, "`--learn-from` names the study 'echox'" in output) == (2, True), output

    options = f"--study-name next {option} --trials 9 --first x=3 --first kind=new"
    code, output = run(line.format(options, 3, "a,b,new"), tmp_path)

    assert code == 0, output
    trials = trials_in(tmp_path, "next")
    assert [trial.value for trial in trials] == [3, 1, 1, 2, 2, 3, 3, 3, 3]
    assert re.search(r"Baseline trial 0: y=3.0\nBest trial [12]: y=1.0", output)
    words = [" ".join(each.split()) for each in here("status --study-name next")[1].splitlines()]
    assert words[words.index("Baseline Value Parameters") + 1] == "0 3 x=3 kind=new"
