"""A search stops if a number might be wrong, and what it advises works. Real processes run."""

import re
import shlex
import sys
import time

import pytest
from harness import processes
from harness.commands import CLI, offer_for, run, trials_in, write
from harness.jobs import states
from harness.processes import wait_until

X = "{x~uniform(0,1)}"


def values_in(folder, name=None):
    return [trial.value for trial in trials_in(folder, name) if trial.values]


def each_has_its_own_x(folder, count, name=None):
    done = [trial for trial in trials_in(folder, name) if trial.values]
    return [trial.value == trial.params["x"] for trial in done] == [True] * count


def test_a_stop_ends_every_trial_at_once_and_the_corrected_line_goes_on_in_the_study(tmp_path):
    write(
        tmp_path,
        "train.sh",
        """
        echo "epoch 1 train loss 9"
        [ -e corrected ] || [ $2 = 1 ] || sleep 600
        echo "epoch 1 valid loss $1"
        [ -e corrected ] || sleep 600
        """,
    )
    line = f"--ranks 2 --trials 3 --minimize loss --first x=0.5 {{}} -- sh train.sh {X}"
    line = line.replace(X, "{{x~uniform(0,1)}} {{trial}}")

    code, output = run(line.format(""), tmp_path)

    assert (code, states(trials_in(tmp_path))) == (2, ["FAIL"] * 2), output
    assert output.count("For 9.0, add  --only train\n") == 1
    assert not re.search("Traceback|catch=|--study-name", output)
    (tmp_path / "corrected").touch()
    code, output = run(line.format("--only valid"), tmp_path)
    assert (code, each_has_its_own_x(tmp_path, 3)) == (0, True), output
    assert "Baseline trial 2: loss=0.5" in output


def test_the_first_complete_trial_settles_the_kind_of_line(tmp_path):
    write(
        tmp_path,
        "train.sh",
        """
        [ $1 = 0 ] || echo "initial loss 9"
        echo "$3 epoch 1 loss 0.5"
        echo "$3 epoch 2 loss $2"
        echo "best loss $([ $1 = 0 ] && echo $2 || echo 0.5)"
        """,
    )
    program = f"sh train.sh {{trial}} {X} {{optimizer~choice(adam,sgd)}}"

    for total in (2, 5):
        code, output = run(f"--ranks 1 --trials {total} --minimize loss -- {program}", tmp_path)
        assert code == 0, output

    curves = [trial.intermediate_values for trial in trials_in(tmp_path)]
    assert curves == [{0: 0.5, 1: trial.params["x"]} for trial in trials_in(tmp_path)]


def test_times_are_in_seconds_and_two_other_units_stop_with_a_new_studys_name(tmp_path):
    def tune(options, *choices):
        program = f"echo 'used {{x~choice({','.join(choices)})}}'"
        return run(f"--ranks 1 --sampler grid --minimize used {options} -- {program}", tmp_path)

    assert tune("--study-name time", "1.2s", "950ms")[0] == 0
    assert sorted(values_in(tmp_path)) == [0.95, 1.2]

    code, output = tune("--first 'x=1.2 GB'", "1.2 GB", "950 MB")

    assert (code, values_in(tmp_path, "echo")) == (2, [1.2]), output
    assert "(trial 0 had 1.2 GB)\n  used 950 MB" in output
    pasted = offer_for(output, "For 950.0")
    assert pasted.endswith(" --study-name echo-2")
    tune(f"{pasted} --first 'x=950 MB'", "1.2 GB", "950 MB")
    assert values_in(tmp_path, "echo-2") == [950]


def test_a_study_of_an_earlier_release_is_refused_only_if_it_read_a_unit_otherwise(tmp_path):
    line = "--ranks 1 --minimize t --trials {} -- sh -c 'echo t={{x~int(1,9)}}$(cat unit)'"
    write(tmp_path, "unit", "s")
    assert run(line.format(1), tmp_path)[0] == 0
    journal = tmp_path / "optuna-mn.journal"
    rows = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(row for row in rows if "optuna_mn:lines" not in row))

    assert run(line.format(2), tmp_path)[0] == 0
    write(tmp_path, "unit", "ms")
    code, output = run(line.format(3), tmp_path)

    assert (code, states(trials_in(tmp_path))) == (2, ["COMPLETE"] * 2 + ["FAIL"]), output
    assert re.search(r"(?s)an earlier release.*--learn-from.*needs --study-name sh-2", output)
    assert run("--study-name sh-2 --learn-from sh " + line.format(1), tmp_path)[0] == 0
    trial = trials_in(tmp_path, "sh-2")[0]
    assert trial.value == trial.params["x"] / 1000


@pytest.mark.parametrize("folder", ["{checkpoint_dir}", "."])
def test_a_bar_as_the_only_source_stops_and_names_the_file_that_the_trial_wrote(folder, tmp_path):
    write(
        tmp_path,
        "train.sh",
        """
        for n in 50 100; do printf '\\r%s%%|##| 1/2 [00:01<00:00, 7it/s, loss=0.000]' $n; done
        mkdir -p $2/logs/version_0; printf 'loss\\n%s\\n' $1 > $2/logs/version_0/metrics.csv
        """,
    )
    program = f"--minimize loss -- sh {tmp_path}/train.sh {X} {folder}"

    code, output = run(f"--ranks 1 --trials 2 {program}", tmp_path)

    assert (code, values_in(tmp_path)) == (2, []), output
    pasted = offer_for(output, "For the exact values")
    code, again = run(f"--ranks 2 --trials 2 {pasted} {program}", tmp_path)
    assert (code, each_has_its_own_x(tmp_path, 2)) == (0, True), output + again


@pytest.mark.parametrize("lines", [1, 2], ids=["at the end", "while they run"])
def test_ranks_that_are_copies_stop_the_search(lines, tmp_path):
    write(tmp_path, "train.sh", "echo y=$1\n" if lines == 1 else "echo y=9; echo y=$1; $WAIT")
    shape, program = "--ranks 2 --ranks-per-trial 2 --trials 1", f"--minimize y -- sh train.sh {X}"

    code, output = run(f"{shape} {program}", tmp_path, env={"WAIT": "sleep 600"})

    assert (code, states(trials_in(tmp_path))) == (2, ["FAIL"]), output
    assert "--framework mpi" in output and "--per-host" in output
    assert list(tmp_path.rglob("unstored-*")) == []
    pasted = offer_for(output, "one rank" if lines == 1 else "copies are meant")
    code, output = run(f"{shape} {pasted} {program}", tmp_path)
    assert (code, each_has_its_own_x(tmp_path, 1)) == (0, True), output


@pytest.mark.parametrize(
    ("port", "seconds"), [("int(os.environ['MASTER_PORT'])", 0), ("0", 3)], ids=["brief", "own"]
)
def test_ranks_that_have_connected_may_all_print(port, seconds, tmp_path):
    write(
        tmp_path,
        "train.py",
        f"""
        import os, socket, sys, time
        print("y=9", flush=True)
        if os.environ["RANK"] == "0":
            server = socket.create_server(("127.0.0.1", {port}))
            os.symlink(str(server.getsockname()[1]), "port")
            peer = server.accept()[0]
            # If both ends close in the same instant, the kernel may keep no trace of it.
            peer.recv(1)
            time.sleep(0.01)
        else:
            while not os.path.islink("port"):
                time.sleep(0.01)
            peer = socket.create_connection(("127.0.0.1", int(os.readlink("port"))))
            time.sleep({seconds})
        peer.close()
        print("y=" + sys.argv[1])
        """,
    )
    line = f"--ranks 2 --ranks-per-trial 2 --trials 1 --minimize y -- python train.py {X}"

    code, output = run(line, tmp_path)

    assert (code, each_has_its_own_x(tmp_path, 1)) == (0, True), output


# The trials wait for each other, so that they overlap.
TOGETHER = "mkdir .up-$1; until [ $(ls -d .up-* | wc -l) -ge 2 ]; do sleep 0.05; done; sleep 1\n"
READ_BACK = "sleep 1; echo y=$(cat $FILE)"
SAVE = "printf '%-100000s' $1"


@pytest.mark.parametrize(
    ("script", "named"),
    [
        (f"FILE=$2; {TOGETHER}echo $1 > $FILE; {READ_BACK}", "model.bin"),
        (f"FILE=model.bin; echo y=9; {TOGETHER}{SAVE} > $FILE; {READ_BACK}", ""),
        (
            f"FILE=out/model.bin; echo y=9; mkdir -p out; {TOGETHER}"
            f"{SAVE} > out/new$$; mv out/new$$ $FILE; {READ_BACK}",
            "",
        ),
    ],
    ids=["named", "after a report", "replaced"],
)
def test_two_trials_that_overwrite_one_file_stop_the_search(script, named, tmp_path):
    write(tmp_path, "train.sh", script.replace(".up-", f"{tmp_path}/.up-"))
    shape, program = "--ranks 2 --trials 2", f"--minimize y -- sh {tmp_path}/train.sh {X} {named}"

    code, output = run(f"{shape} {program}", tmp_path)

    assert (code, states(trials_in(tmp_path))) == (2, ["FAIL"] * 2), output
    assert re.search(r"overwritten \S*/model.bin", output)
    code, again = run(f"{shape} {offer_for(output, 'working directory')} {program}", tmp_path)
    assert (code, each_has_its_own_x(tmp_path, 2)) == (0, True), again
    if named:
        options = f"--study-name same {offer_for(output, 'never read back')}"
        assert run(f"{shape} {options} {program}", tmp_path)[0] == 0


def test_a_file_of_parameters_does_not_count_as_a_place_of_the_trials_own(tmp_path):
    write(tmp_path, "train.sh", f"FILE=$2; {TOGETHER}{SAVE} > $FILE; sleep 3; {READ_BACK}")
    write(tmp_path, "sweep.yaml", "parameters: {z: {values: [1, 2]}}")
    program = f"sh train.sh {X} m.bin '${{args_json_file}}'"

    code, output = run(f"--config sweep.yaml --ranks 2 --trials 2 --minimize y {program}", tmp_path)

    assert (code, values_in(tmp_path), "overwritten" in output) == (2, [], True), output


def test_trials_of_two_jobs_that_overwrite_one_file_stop_too(tmp_path):
    write(tmp_path, "train.sh", f"FILE=$2; {TOGETHER}{SAVE} > $FILE; sleep 3; {READ_BACK}")
    line = [*CLI, "run", *shlex.split(f"--ranks 1 --trials 2 --minimize y sh train.sh {X} m.bin")]

    with processes.Launched(line, tmp_path) as first, processes.Launched(line, tmp_path) as second:
        assert (first.wait(), second.wait()) == (2, 2), first.output + second.output

    assert values_in(tmp_path) == []


def test_downloads_logs_caches_and_files_of_their_own_are_no_reason_to_stop(tmp_path):
    write(
        tmp_path,
        "train.sh",
        f"""
        {SAVE} > data.bin; {TOGETHER.strip()}
        for epoch in 1 2 3 4 5 6; do
            echo "epoch $epoch y $1"
            sleep 0.2; echo "$1 $epoch" >> $2
            sleep 0.2; echo $1 > train.log; echo $1 > features.cache
            sleep 0.2; {SAVE} > model-$1.bin; echo $1 > result-$1.json
        done
        """,
    )
    line = f"--ranks 2 --trials 2 --minimize y -- sh train.sh {X} history.txt"

    with processes.Launched([*CLI, "run", *shlex.split(line)], tmp_path) as search:
        wait_until((tmp_path / "history.txt").exists)
        for _ in range(20):
            # The user is editing a file meanwhile.
            (tmp_path / "notes.txt").write_text("0.1234567890123456")
            time.sleep(0.1)
        assert search.wait() == 0, search.output

    assert each_has_its_own_x(tmp_path, 2)


def test_two_jobs_never_share_a_metric_file(tmp_path):
    write(tmp_path, "train.sh", "touch up; until [ -e go ]; do sleep 0.05; done; echo y=$1 > m.txt")
    line = f"--ranks 1 --trials 2 --minimize y --metric-file m.txt -- sh train.sh {X}"

    with processes.Launched([*CLI, "run", *shlex.split(line)], tmp_path) as first:
        wait_until((tmp_path / "up").exists)
        code, output = run(line, tmp_path)
        (tmp_path / "go").touch()
        assert first.wait() == 0, first.output

    assert (code, "would all write" in output, each_has_its_own_x(tmp_path, 2)) == (2, True, True)
    assert list(tmp_path.glob(".optuna-mn/*.lock")) == []


@pytest.mark.parametrize("argument", ["c.yaml", "tpl/c.yaml", "--config=./tpl/c.yaml"])
def test_a_command_that_names_the_unfilled_template_is_refused(argument, here, tmp_path):
    (tmp_path / "tpl").mkdir()
    write(tmp_path, "tpl/c.yaml", f"y: {X}")
    options = "run --dry-run --minimize y --template tpl/c.yaml"

    code, output = here(f"{options} -- cat {argument} {{checkpoint_dir}}")

    assert (code, "Write '{checkpoint_dir}/c.yaml' in its place" in output) == (2, True), output
    assert here(f"{options} -- cat {{checkpoint_dir}}/c.yaml")[0] == 0
    assert here(f"{options} --cwd {{checkpoint_dir}} -- cat c.yaml")[0] == 0


def test_trials_that_all_have_one_value_have_no_best(tmp_path):
    code, output = run(f"--ranks 2 --trials 3 --minimize y -- echo y=1 x={X}", tmp_path)

    assert (code, "Best trial" in output) == (0, False), output
    assert "All 3 trials have one value, y=1.0, so none is the best" in output


def test_in_python_a_stop_is_raised_whatever_is_caught(tmp_path):
    write(
        tmp_path,
        "tune.py",
        """
        import optuna_mn
        study = optuna_mn.create_study(comm=optuna_mn.Cluster("torch", ranks=1))
        command = optuna_mn.Command(lambda trial: ["echo", "y: 1 (2)"], metric="y")
        try:
            study.optimize(command, 5, catch=Exception)
        except ValueError as error:
            print(len(study.trials), "trial,", error)
        """,
    )

    code, output = processes.run([sys.executable, "tune.py"], tmp_path)

    assert (code, "1 trial, The search has stopped" in output) == (0, True), output
