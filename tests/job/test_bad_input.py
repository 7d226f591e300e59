"""One clear error on every rank, no hang, and nothing lost."""

import sys

import pytest
from harness import processes
from harness.jobs import stored_trials
from harness.postgres import PASSWORD, free_port

import optuna_mn


def zero(trial, comm):
    return 0


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"storage": "sqlite:///no/such/study.db"}, "FileNotFoundError", "Create the folder"),
        ({"storage": "study.db"}, "ValueError", "should look like 'sqlite:///study.db'"),
        ({"storage": "nosuch://db/x"}, "ValueError", "knows no database called 'nosuch'"),
        ({"storage": 5}, "TypeError", "`storage` must be a URL"),
        ({"comm": "world"}, "TypeError", "mpi4py intracommunicator, a ChainerMN communicator"),
        ({"heartbeat_interval": 0}, "ValueError", "`heartbeat_interval` must be"),
        ({"max_retries": -1}, "ValueError", "`max_retries` must be"),
        ({"checkpoint_dir": "output/below"}, "NotADirectoryError", "`checkpoint_dir` must be"),
        ({"ranks_per_trial": 2}, "ValueError", "Use one of [1, 3]"),
        ({"ranks_per_trial": 0}, "ValueError", "Use one of [1, 3]"),
        ({"ranks_per_trial": 1, "storage": None}, "ValueError", "cannot share an in-memory study"),
        ({"ranks_per_trial": 1, "storage": "sqlite://"}, "ValueError", "in-memory"),
    ],
)
def test_create_study(mpich_or_torch, arguments, kind, words):
    error = mpich_or_torch(lambda me: me.study(**arguments)).error

    assert error.type == kind
    assert words in error.message


def test_ranks_that_disagree_on_ranks_per_trial(launch):
    error = launch(lambda me: me.study(ranks_per_trial=1 if me.rank else None)).error

    assert "rank 0:     None\n  ranks 1-2:  1" in error.message


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"func": lambda trial: 0}, "TypeError", "Write `def objective(trial, comm):`"),
        ({"func": None}, "TypeError", "must be a function"),
        ({"n_trials": "5"}, "TypeError", "`n_trials` must be a whole number"),
        ({"total_trials": 2.5}, "ValueError", "`total_trials` must be a whole number"),
        ({"stall_timeout": -1}, "ValueError", "`stall_timeout` must be a number of seconds, above"),
        ({"trial_timeout": 0}, "ValueError", "`trial_timeout` must be a number of seconds, above"),
        ({"failure_timeout": None}, "TypeError", "`failure_timeout` must be"),
        ({"catch": "MemoryError"}, "TypeError", "`catch` must hold exception classes"),
        ({"callbacks": print}, "TypeError", "`callbacks` must be a list"),
    ],
)
def test_optimize_with_a_bad_argument_on_one_rank(mpich, arguments, kind, words):
    def script(me):
        me.study().optimize(**{"func": zero, "n_trials": 1} | (arguments if me.rank == 1 else {}))

    job = mpich(script)

    assert job.error.type == kind
    assert words in job.error.message
    assert job.trials == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "Pass `load_if_exists=True`"),
        ({"load_if_exists": True, "direction": "minimize"}, "['maximize'], but ['minimize']"),
        ({"load_if_exists": True, "directions": ["maximize"] * 2}, "Pass the same directions"),
    ],
)
def test_an_existing_study(launch, arguments, words):
    def script(me):
        me.study(direction="maximize").optimize(zero, 1)
        me.study(**arguments)

    job = launch(script)

    assert words in job.error.message
    assert job.states == ["COMPLETE"]


def test_loading_what_is_not_there(mpich):
    def script(me):
        with pytest.raises(FileNotFoundError, match="does not exist"):
            optuna_mn.load_study(study_name="test", storage=me.url)
        me.study()
        optuna_mn.load_study(study_name="tset", storage=me.url)

    assert "no study 'tset' in this storage, which holds ['test']" in mpich(script).error.message


def test_a_study_attribute_that_cannot_be_stored_or_sent(mpich):
    def script(me):
        with pytest.raises(TypeError, match="'set' cannot be stored"):
            me.study().set_user_attr("set", {1})
        me.study(storage=None).set_user_attr("code", lambda: 0)

    assert "'code' cannot be sent" in mpich(script).error.message


def test_one_rank_making_a_collective_call_alone(launch):
    def script(me):
        study = me.study()
        return optuna_mn.mean(1, me.comm) if me.rank == 0 else study.optimize(zero, 1)

    error = launch(script).error

    assert error.type == "LockstepError"
    assert "rank 0:     mean   test_bad_input.py:" in error.message


@pytest.mark.parametrize("fault", ["unreachable", "password", "in the query", "at sign", "driver"])
def test_database_errors_never_show_the_password(mpich, server, database, fault):
    url, words = {
        "unreachable": (database.replace(str(server.port), str(free_port())), "server is running"),
        "password": (database.replace(PASSWORD, PASSWORD + "{x}"), "Check the user, the password"),
        "in the query": (
            database.replace(f":{PASSWORD}", "") + f"?password={PASSWORD}x",
            "Check the user, the password",
        ),
        "at sign": (database.replace(PASSWORD, f"a@{PASSWORD}"), "percent-encoded"),
        "driver": (database.replace("postgresql:", "postgresql+pg8000:"), "pip install pg8000"),
    }[fault]

    job = mpich(lambda me: me.study(storage=url))

    assert words in job.error.message
    assert PASSWORD not in job.output + "".join(error.traceback for error in job.errors)


@pytest.mark.parametrize("scheme", ["postgresql", "postgres", "postgresql+psycopg2"])
def test_every_spelling_of_postgresql_works(mpich, database, scheme):
    url = database.replace("postgresql", scheme)

    assert mpich(lambda me: me.study(storage=url).optimize(zero, 1)).value is None
    assert len(stored_trials(database)) == 1


CREATE = ("-c", "import optuna_mn; print('rank', optuna_mn.create_study().rank)")


def test_no_mpi_library(tmp_path):
    code, output = processes.run([sys.executable, *CREATE], tmp_path, env={"MPI4PY_LIBMPI": "none"})

    assert code == 1
    assert "found no MPI library" in output
    assert "pip install mpich" in output


@pytest.mark.extended
def test_the_wrong_mpiexec(launcher, tmp_path):
    launcher("openmpi")
    line = [processes.BIN / "mpiexec", "-n", 2, processes.OPENMPI / "python", *CREATE]

    code, output = processes.run(line, tmp_path)

    assert code != 0
    assert output.count("Use the matching mpiexec") == 2


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, "rank 0"),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}, "Pass `--mpi=pmi2`"),
        ({"MASTER_ADDR": "127.0.0.1", "RANK": "0", "WORLD_SIZE": "2"}, "optuna_mn.torch.world()"),
    ],
)
def test_a_world_of_one_is_refused_only_among_several_processes(tmp_path, env, words):
    code, output = processes.run([sys.executable, *CREATE], tmp_path, env=env)

    assert words in output
    assert (code == 0) == (words == "rank 0")
