"""A search whose code is edited says so."""

import json
import re

import pytest
from harness import processes
from harness.commands import CLI, run, run_script, write

SCRIPT = """
    import sys
    import model, optuna_mn

    OFFSET = {offset}

    def objective(trial, comm):
        return model.loss() + OFFSET

    comm = optuna_mn.Cluster("mpi", ranks=2) if sys.argv[1] == "cluster" else None
    study = optuna_mn.create_study(
        study_name="s", storage="s.journal", load_if_exists=True, comm=comm, ranks_per_trial=2
    )
    study.optimize(objective, total_trials={total})
"""


def warnings_in(output):
    return re.findall(
        r"Trial (\d+) runs other code than trial (\d+) .* differs in (.*?)\. I", output
    )


def status(folder, *options):
    code, output = processes.run([*CLI, "status", *options], folder)
    assert code == 0, output
    return output


@pytest.mark.parametrize("mode", ["cluster", "job"])
def test_between_two_jobs_in_a_folder_that_is_named_like_a_library(tmp_path, mode):
    (folder := tmp_path / "ml-packages").mkdir()

    def job(total, offset, loss):
        write(folder, "model.py", f"def loss(): return {loss}")
        text, launcher = SCRIPT.format(offset=offset, total=total), {"job": "mpich"}.get(mode)
        return warnings_in(run_script(folder, text, mode, launcher=launcher or "alone", ranks=2))

    assert job(1, 0, "1") == job(2, 0, "1") == []
    assert "other code" not in status(folder)
    assert job(3, 1, "1") == [("2", "0", "tune.py (OFFSET)")]
    assert job(4, 0, "10") in (
        [("3", "0", "model.py"), ("3", "2", "tune.py (OFFSET)")],
        [("3", "2", "tune.py (OFFSET)"), ("3", "0", "model.py")],
    )

    best = json.loads(status(folder, "--json").splitlines()[-1])["best"]
    assert [trial["other_code"] for trial in best] == [
        ["model.py"],
        ["model.py"],
        ["the script (OFFSET)", "model.py"],
        [],
    ]
    shown = status(folder)
    assert shown.count("(other code)") == 3
    assert "Changed since some of the best trials: model.py, the script (OFFSET)" in shown


def test_a_module_that_new_workers_import_anew_gets_one_warning(tmp_path):
    for name in ("early", "late", "touched"):
        write(tmp_path, f"{name}.py", "VALUE = 1")
    output = run_script(
        tmp_path,
        """
        import pathlib
        import early, optuna_mn, touched

        def objective(trial, comm):
            import late

            comm.barrier()
            if trial.number == 1 and trial.rank == 0:
                for name, value in [("early", 10), ("late", 100), ("touched", 1)]:
                    pathlib.Path(f"{name}.py").write_text(f"VALUE = {value}")
            return early.VALUE + late.VALUE + touched.VALUE

        study = optuna_mn.create_study(comm=optuna_mn.Cluster("mpi", ranks=2))
        for trials in (3, 2, 1):
            study.optimize(objective, trials)
        print([trial.value for trial in study.trials])
        """,
    )

    assert str([3.0] * 3 + [111.0] * 3) in output
    assert warnings_in(output) == [("3", "0", "early.py"), ("3", "0", "late.py")]


def test_a_commands_script_and_configuration(tmp_path):
    def job(trials, script, configuration):
        write(tmp_path, "train.sh", f"{script}; echo $2 > $3")
        write(tmp_path, "a.yaml", configuration)
        line = "sh train.sh a.yaml {x~uniform(0,1)} {checkpoint_dir}/b.json"
        code, output = run(f"--trials {trials} --minimize y -- {line}", tmp_path)
        assert code == 0, output
        return warnings_in(output)

    assert job(2, "echo y=1", "a: 1") == job(3, "echo y=1", "a: 1") == []
    assert job(5, "echo y=2", "a: 2") == [("3", "0", "a.yaml, train.sh")]
    assert status(tmp_path).count("(other code)") == 3


def test_a_variable_that_differs_between_a_jobs_groups_is_no_edit(mpich):
    def script(me):
        def objective(trial, comm):
            (me.folder / f"group-{rank}").touch()
            me.wait_for(f"group-{1 - rank}")
            return 0

        rank = me.rank
        me.study(ranks_per_trial=1).optimize(objective, 4)

    job = mpich(script, 2)

    assert (job.value, warnings_in(job.output)) == (None, [])
    assert len({tuple(trial.system_attrs["optuna_mn:code"]) for trial in job.trials}) == 1
