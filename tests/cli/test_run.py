"""`optuna-mn run`, as a user types it."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import optuna
import psutil
import pytest
from harness import docs, processes
from harness.commands import CLI, failure_of, read_json, run, trials_in, write
from harness.jobs import states
from harness.processes import BIN, ROOT, wait_until

import optuna_mn
from optuna_mn._cli.run import run_options, sampling

EXAMPLES = ROOT / "examples" / "command"


def typed_in(path):
    """The first `optuna-mn run` line of a page, or of a file's opening comment."""
    line = re.search(r"^[ *]*(optuna-mn run (?:.*\\\n)*.*)", path.read_text(), re.MULTILINE)[1]
    return re.sub(r"\\\n[ *]*", "", line)


def test_help_shows_a_whole_example_that_is_accepted(here, tmp_path):
    code, output = here("run --help")
    example = output[output.index("  optuna-mn run --ranks") :].replace("\\\n", "")
    (tmp_path / "train.py").touch()

    assert code == 0
    assert here("--version") == (0, f"optuna-mn {optuna_mn.__version__}\n")
    assert here(example.replace("optuna-mn run", "run --dry-run --ranks 4"))[0] == 0


def test_a_dry_run_shows_the_plan_and_writes_nothing(here, tmp_path):
    code, output = here(
        "run --dry-run --hosts a:8,b:8 --ranks-per-trial 4 --launcher-arg -v --maximize x -- "
        "echo '{n~int(3,3)} of {ranks}' -- --trials"
    )

    assert code == 0
    assert output.splitlines() == [
        "Slots: 8 on a, 8 on b",
        "Each trial takes 4 of them.",
        "Search space:",
        "  n ~ int(3, 3)",
        "A sample command:",
        "  echo '3 of 4' -- --trials",
    ]
    assert list(tmp_path.iterdir()) == []


GOOD = "-- echo {x~int(0,9)}"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--minimize y", "command is missing"),
        (GOOD, "--minimize val_loss"),
        ("echo {x~int(0,9)} --minimize y", "Options go before"),
        ("--minimize y -- echo 1", "no search space in `echo 1`"),
        ("--minimize y -- echo --x={x~int(9,0)}", "'--x={x~int(9,0)}'"),
        ("--minimize y -- torchrun train.py {x~int(0,9)}", "Pass --per-host"),
        ("--minimize y -- no-such-program {x~int(0,9)}", "does not exist"),
        (f"--minimize y= {GOOD}", "only the name"),
        (f"--minimise=y {GOOD}", "--minimise=y. The nearest option is --minimize"),
        (f"--minimize y --n-trials 5 {GOOD}", "The nearest option is --trials."),
        (f"--ranks_per_trial 2 --minimize y {GOOD}", "The nearest option is --ranks-per-trial."),
        (f"--minimize y --only -v {GOOD}", "as --only=VALUE"),
        (f"--minimize y --trials 1,5 {GOOD}", "whole number above 0"),
        (f"--minimize y --timeout 1h30 {GOOD}", "not a time"),
        (f"--minimize y --only '' {GOOD}", "`--only` must be some text"),
        (f"--minimize y --pattern y=( {GOOD}", "no regular expression"),
        (f"--minimize y --pattern y=.* {GOOD}", "has 0 groups"),
        (f"--minimize y --minimize z --pattern (.*) {GOOD}", "one --pattern for each metric"),
        (f"--minimize y --metric-rank=-1 {GOOD}", "nor last"),
        (f"--minimize y --metric-rank 1 {GOOD}", "`--metric-rank` is 1, but the command runs 1"),
        (f"--minimize y --maximize z --value best {GOOD}", "`--value` cannot be best with several"),
        (f"--minimize y --cwd nowhere {GOOD}", "/nowhere, which is no folder"),
        (f"--minimize y --cwd '' {GOOD}", "`--cwd` must be a path"),
        ("--minimize y --cwd {trial} -- ./solver {x~int(0,9)}", "/0, or an absolute one"),
        (f"--minimize y --cwd {{Trial}} {GOOD}", "nothing defines {Trial}"),
        (f"--minimize y --ranks 2 --metric-file m.csv {GOOD}", "read each other's values"),
        (f"--minimize y --step t --metric-file {{trial}}/*tfevents* {GOOD}", "leave out --step"),
        (f"--minimize y --template missing.in {GOOD}", "missing.in cannot be read: No such file"),
        (f"--minimize y --template /dev/zero {GOOD}", "limit of 16 MiB"),
        (f"--minimize y --template /bin/sh {GOOD}", "Save it as text"),
        (f"--minimize y --template /dev/null {GOOD}", "Pass it '{checkpoint_dir}/null'"),
        (f"--minimize y --template /dev/null --template /dev/./null {GOOD}", "have one name"),
        (f"--minimize y {GOOD} {{resumed(-r)}}", "as in --out '{checkpoint_dir}'"),
        (
            "--minimize y --per-host --hosts a:3,b:3 --ranks-per-trial 2 -- deepspeed {x~int(0,9)}",
            "divides a host's slots",
        ),
        (
            f"--minimize y --per-host --ranks 2 --ranks-per-trial 2 --metric-rank 1 {GOOD}",
            "runs 1 time",
        ),
        (f"--minimize y --value mean:0 {GOOD}", "or 'mean:5'"),
        (f"--minimize y --value median {GOOD}", "`--value` must be 'last' or 'best'"),
        (f"--minimize y --maximize z --value mean {GOOD}", "cannot be mean with several"),
        (f"--minimize y --record acc= {GOOD}", "only the name"),
        (f"--minimize y --ok-exit 10-20 {GOOD}", "such as 10,20"),
        (f"--minimize y --ok-exit 256 {GOOD}", "from 0 to 255"),
        (f"--minimize y {GOOD} {{x*64}}", "nothing is computed in a placeholder"),
        (f"--minimize y {GOOD} {{k~choice(a,{{x}})}}", "Write it beside the other"),
        (
            f"--minimize y --ranks 2 --cwd {{checkpoint_dir}} --metric-file ../m.csv {GOOD}",
            "read each other's values",
        ),
        (f"--minimize y --ranks 2 --metric-file m-{{ranks}}.csv {GOOD}", "each other's values"),
        (f"--minimize y --first z=1 {GOOD}", "sets none of the parameters x"),
        (f"--minimize y --first x=1 --first x=2 {GOOD}", "sets x twice"),
        (f"--minimize y --first x=10 {GOOD}", "x must be one of int(0, 9), not '10'"),
        (f"--minimize y --first x=0.5 {GOOD}", "x must be one of int(0, 9)"),
        ("--minimize y --first x=0.15 -- echo {x~uniform(0,1,0.1)}", "uniform(0, 1.0, 0.1)"),
        ("--minimize y --first x=-a -- echo {x~flag(-a)}", "true or false"),
        ("--minimize y --check-log missing.log", "missing.log is none"),
        (f"--minimize y --trials 0 {GOOD}", "whole number above 0"),
        (f"--minimize y --seed -1 {GOOD}", "from 0 to"),
        (f"--minimize y --timeout 1:30 {GOOD}", "1:30:00"),
        (f"--minimize y --hosts a,b {GOOD}", "node1:8,node2:8"),
        (f"--minimize y --hosts a:1,a:2 {GOOD}", "a new host"),
        (f"--minimize y --pruner mean {GOOD}", "median"),
        (f"--minimize y --maximize z --pruner median {GOOD}", "Leave --pruner out"),
        (f"--minimize y --maximize z --pruner auto {GOOD}", "Leave --pruner out"),
        (f"--minimize y --trials-per-gpu 0.5 {GOOD}", "whole number from 1 to 64"),
        (f"--minimize y --trials-per-gpu 65 {GOOD}", "whole number from 1 to 64"),
        (f"--minimize y --hosts a:1 --trials-per-gpu 2 --metric-file m {GOOD}", "each other's"),
        (f"--minimize y --prune-after 3 {GOOD}", "Add `--pruner auto`"),
        (f"--minimize y --pruner auto --prune-after 1 {GOOD}", "--prune-after 2 or more"),
        (f"--minimize y --pruner median --prune-after 0 {GOOD}", "whole number above 0"),
        ("--minimize y --sampler grid -- echo {x~uniform(0,1)}", "{x~choice(a,b,c)}"),
        (f"--minimize y --ranks 2 --ranks-per-trial 3 {GOOD}", "`--ranks-per-trial` can be 1, 2"),
        (f"--minimize y --hosts a:1 --ranks 2 {GOOD}", "Leave `--ranks` out"),
        (f"--minimize y --storage study.db {GOOD}", "sqlite:///study.db"),
    ],
)
def test_a_mistake_gets_one_message_and_exit_code_2(here, line, cause, tmp_path):
    code, output = here(f"run {line}")

    assert (code, len(output.splitlines())) == (2, 1)
    assert cause in output
    assert list(tmp_path.glob("optuna-mn.*")) == []


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("0.5s", 0.5), ("1h30m", 5400), ("1:30:00", 5400), ("2-00:00:01", 172801),
     ("2H", 7200), ("2 h", 7200), ("30sec", 30), ("1 day 2 hours", 93600), ("30m 1h", 5400),
     ("3_600", 3600)],
)  # fmt: skip
def test_times(text, seconds):
    assert run_options._duration(text) == seconds


@pytest.mark.parametrize("text", ["1000", "1_000", "1,000"])
def test_counts(text):
    assert run_options.count(text) == run_options._seed(text) == 1000


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python -u src/train.py --config other.py", "train"),
        ("python3 -u -m package.train", "package.train"),
        ("env A=b.py uv run fit.py", "fit"),
        ("./solver --mesh mesh.py", "solver"),
    ],
)
def test_the_study_is_named_after_the_script(command, name):
    assert run_options.default_study_name(command.split()) == name


@pytest.mark.parametrize("name", sampling.SAMPLERS)
def test_every_sampler_takes_the_seed(name):
    space = {"x": optuna.distributions.IntDistribution(0, 10**4)}

    def first():
        study = optuna.create_study(sampler=sampling.make_sampler(name, 3, space))
        return study.ask(space).params["x"]

    assert first() == first()


@pytest.mark.parametrize("name", [name for name in sampling.SAMPLERS if name != "gp"])
def test_every_sampler_stores_a_step_as_the_program_gets_it(name):
    space = dict.fromkeys("xy", optuna.distributions.FloatDistribution(0, 1, step=0.1))
    study = optuna.create_study(sampler=sampling.make_sampler(name, 3, space))

    for _ in range(30):
        trial = study.ask(space)
        study.tell(trial, abs(trial.params["x"] - 0.3) + abs(trial.params["y"] - 0.7))

    values = {value for trial in study.trials for value in trial.params.values()}
    assert {0.3, 0.7} <= values <= {tenths / 10 for tenths in range(11)}


def test_a_search_ends_with_a_command_to_paste_and_its_study_keeps_its_purpose(here, tmp_path):
    write(
        tmp_path,
        "train.py",
        """
        import json, sys
        json.dump(sys.argv[1:], open(f"arguments-{sys.argv[1]}.json", "w"))
        print("loss:", sys.argv[2], "other: 1")
        """,
    )
    write(tmp_path, "notes.txt", "")
    awkward = shlex.quote("""{text~choice("it's $(touch made); x")}""")
    line = "--ranks 2 --trials 3 --minimize loss -- python train.py {trial} {x~uniform(0,1)} "
    line += awkward + " {checkpoint_dir}"

    code, output = run(line, tmp_path)

    assert code == 0, output
    best = min(trials_in(tmp_path), key=lambda trial: trial.value)
    assert best.value == best.params["x"]
    assert (output.count("finished with value"), output.count("from this line")) == (3, 1)
    assert "\r" not in output and "%|" not in output
    assert output.endswith(f": optuna-dashboard {tmp_path}/optuna-mn.journal\n")
    pasted = re.search(rf"Best trial {best.number}: loss={best.value!r}\n(.*)", output)[1]
    first = read_json(tmp_path / f"arguments-{best.number}.json")
    assert f"The trial's own files are in {first[3]}\n" in output
    assert processes.run(["sh", "-c", pasted], tmp_path)[0] == 0
    again = read_json(tmp_path / f"arguments-100000{best.number}.json")
    assert again[1:3] == first[1:3]
    assert (Path(again[3]).name, os.listdir(again[3])) == (f"rerun-of-trial-{best.number}", [])
    assert first[2] == "it's $(touch made); x"
    assert not (tmp_path / "made").exists()

    for old, new, what in [
        ("--minimize loss", "--minimize other", "metric"),
        ("--minimize", "--maximize", "direction"),
        ("{trial}", "{trial} --fast", "command"),
        ("uniform(0,1)", "int(0,1)", "command"),
        *(
            ("--trials", f"{option} --trials", "step" if "step" in option else "option or template")
            for option in (
                "--step epoch",
                "--only a",
                "--pattern (.)",
                "--metric-file {trial}",
                "--value best",
                "--metric-rank last",
                "--cwd .",
                "--per-host",
                "--template notes.txt",
            )
        ),
    ]:
        code, output = here(f"run {line.replace(old, new)}")
        assert code == 2
        assert f"'train' was made for another {what}" in output
        assert "--study-name" in output
    code, output = here(f"run {line.replace('(0,1)', '(5,6)')}")
    assert (code, pasted in output) == (0, True)
    shutil.rmtree(tmp_path / "optuna-mn-checkpoints")
    code, output = here(f"run {line}")
    assert (code, pasted in output, "own files" in output) == (0, True, False)


def test_a_misspelt_metric_is_found_out_and_the_corrected_line_runs(tmp_path):
    line = "--ranks 2 --trials 2 --minimize val_los -- echo val_loss={x~uniform(0,1)} acc: 1"

    code, output = run(line, tmp_path)

    assert code == 2, output
    assert re.search(r"optuna-mn: error: .*'val_los'.*did print: val_loss, acc\.", output)
    assert "Traceback" not in output
    assert states(trials_in(tmp_path)) in (["FAIL"], ["FAIL"] * 2)
    code, output = run(line.replace("val_los ", "val_loss --step epoch "), tmp_path)
    assert code == 0, output
    assert output.count("printed no step 'epoch'") == 1


@pytest.mark.extended
def test_a_command_that_always_fails_stops_the_search(tmp_path):
    code, output = run(
        "--ranks 2 --trials 50 --minimize y -- sh -c 'echo no data; exit 3' {x~int(0,9)}", tmp_path
    )

    assert code == 1, output
    assert re.search(r"the search has stopped: .* exited with code 3.*\nno data", output)
    assert "Traceback" not in output


@pytest.mark.extended
def test_a_search_of_two_objectives_ends_at_its_timeout_with_its_pareto_front(tmp_path):
    line = "--timeout 5 --minimize a --maximize b -- echo a={x~choice(1)} b={trial}"

    code, output = run(line, tmp_path)

    assert code == 0, output
    last = trials_in(tmp_path)[-1].number
    assert re.findall("Pareto.*", output) == [f"Pareto-optimal trial {last}: a=1.0, b={last}.0"]


STOPPABLE = """
    trap 'exit 0' INT TERM
    echo "$1" >> folders-$RANK
    if [ $(wc -l < folders-$RANK) = 3 ]; then echo loss=9; fi
    echo loss=$2
    if [ $(wc -l < folders-$RANK) = 2 ]; then
        echo $$ > pid.$RANK && mv pid.$RANK waiting-$RANK
        sleep 600 & wait
    fi
"""
STOPPABLE_LINE = (
    "--ranks 2 --ranks-per-trial 2 --metric-rank 0 --trials 3 --minimize loss -- "
    "sh stoppable.sh {checkpoint_dir} {x~uniform(0,1)}"
)


@pytest.mark.parametrize(
    "how", ["Ctrl-C", "pre-emption", pytest.param("SIGTERM", marks=pytest.mark.extended)]
)
def test_a_stopped_search_carries_on_though_its_command_exited_0(how, tmp_path):
    write(tmp_path, "stoppable.sh", STOPPABLE)

    with processes.Launched([*CLI, "run", *shlex.split(STOPPABLE_LINE)], tmp_path) as first:
        wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2)
        if how == "pre-emption":
            # The commands hear first, then their supervisors, and the driver a while later.
            pids = [int(path.read_text()) for path in tmp_path.glob("waiting-*")]
            others = [each for each in first.survivors() if each.pid != first.process.pid]
            for process in sorted(others, key=lambda each: each.pid not in pids):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
            time.sleep(0.3)
        first.process.send_signal(signal.SIGINT if how == "Ctrl-C" else signal.SIGTERM)
        code = first.wait()

    assert code == (130 if how == "Ctrl-C" else 143), first.output
    assert "Run the same line again" in first.output
    assert "Traceback" not in first.output
    assert states(trials_in(tmp_path)) == ["COMPLETE", "FAIL", "WAITING"]
    assert failure_of(trials_in(tmp_path)[1])["interrupted"]

    code, output = run(STOPPABLE_LINE, tmp_path)

    assert code == 0, output
    trials = trials_in(tmp_path)
    assert states(trials) == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]
    assert trials[2].params == trials[1].params
    # With no --step, the retry keeps the reports that it inherited, and its loss of 9 is not one.
    assert trials[2].intermediate_values == trials[1].intermediate_values
    folders = (tmp_path / "folders-0").read_text().split()
    assert [folders.index(folder) for folder in folders] == [0, 1, 1, 3]


@pytest.mark.extended
def test_the_c_example_is_tuned_by_the_line_at_its_top(tmp_path):
    assert processes.run([BIN / "mpicc", EXAMPLES / "relax.c", "-o", "relax"], tmp_path)[0] == 0
    line = typed_in(EXAMPLES / "relax.c").removeprefix("optuna-mn run")

    code, output = run(f"--seed 0 {line}", tmp_path)

    assert code == 0, output
    assert len(trials_in(tmp_path)) == 20
    assert set(states(trials_in(tmp_path))) == {"COMPLETE", "PRUNED"}


def test_the_manual_and_the_example_show_the_same_line():
    sample = docs.snippet("commands.md", "# A DDP script", "sh")

    assert re.sub(r"\\\n *", "", sample).splitlines()[1] == typed_in(EXAMPLES / "train.py")


@pytest.mark.extended
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_line_works_as_typed_once_installed(source, tmp_path):
    copy, site, work = tmp_path / "copy", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT / "optuna_mn", copy / "optuna_mn")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if source == "git":
        identity = "-c user.name=test -c user.email=test@localhost"
        for line in ("init", "add .", f"{identity} commit -m copy"):
            subprocess.run(["git", *line.split()], cwd=copy, check=True, capture_output=True)
        target = f"git+file://{copy}"
    else:
        build = [sys.executable, "-m", "build", "--no-isolation", "--wheel", "-o", tmp_path, copy]
        assert processes.run(build, tmp_path)[0] == 0
        [target] = tmp_path.glob("*.whl")
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    code, output = processes.run(
        [sys.executable, "-m", "pip", "install", *options, target], tmp_path
    )
    assert code == 0, output
    work.mkdir()
    write(
        work,
        "train.py",
        """
        import os, sys
        if os.environ["RANK"] == "0":
            print("installed in", os.environ["PYTHONPATH"], "val_loss:", sys.argv[2])
        """,
    )
    env = {"PYTHONPATH": str(site), "PATH": f"{site / 'bin'}:{processes.ENV['PATH']}"}

    code, output = processes.run(["sh", "-c", typed_in(ROOT / "README.md")], work, env=env)

    assert code == 0, output
    assert "Best trial" in output
    assert (site / "bin" / "optuna-mn").exists()


def test_a_journal_serves_run_and_status(tmp_path, here):
    line = "--storage ~/a.journal --ranks 1 --trials 2 --minimize y -- echo 'y={x~int(0,9)}'"

    code, output = run(line, tmp_path, env={"HOME": str(tmp_path)})

    assert (code, f"optuna-dashboard {tmp_path}/a.journal" in output) == (0, True), output
    before = (tmp_path / "a.journal").read_bytes()
    for line in ("status --storage a.journal", "status"):
        assert "Study echo, in a.journal\n2 of 2 trials done (100%)" in here(line)[1]
    assert (tmp_path / "a.journal").read_bytes() == before
