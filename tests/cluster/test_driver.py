"""What a `Cluster` gives its workers, whom it listens to, and what input it refuses."""

import contextlib
import os
import pickle
import socket
import sys
import threading

import optuna
import psutil
import pytest
from harness import processes
from harness.commands import rank_log
from harness.jobs import states
from harness.processes import OPENMPI
from harness.reference_searches import SEARCHES, mixed, two_objectives
from harness.searching import extended

import optuna_mn
from optuna_mn._cluster.host import cores
from optuna_mn._cluster.objective import shipping
from optuna_mn._cluster.wire import tcp

SCRIPT = """
import dataclasses, functools, os, pickle, sys
import optuna_mn

with open("top-level", "a") as file:
    print("ran", file=file)


class Diverged(Exception):
    pass


@dataclasses.dataclass
class Sample:
    size: int

    @functools.cached_property
    def double(self):
        return 2 * self.size


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def objective(trial, comm):
    assert trial.study is study
    trial.set_user_attr("hits", fibonacci.cache_info().hits)
    if trial.number == 1 and comm.rank == 1:
        raise Diverged("too far")
    return SCALE * sum(each.double for each in comm.allgather(Sample(fibonacci(5))))


study = optuna_mn.create_study(comm=optuna_mn.Cluster("mpi", ranks=2))
SCALE = 1
study.optimize(objective, 3, catch=Diverged)
SCALE = 2
study.optimize(objective, 1)
assert [trial.value for trial in study.trials] == [20, None, 20, 40]
assert [trial.user_attrs["hits"] > 0 for trial in study.trials] == [False, True, True, False]
assert not {"mpi4py.MPI", "torch", "chainer"} & set(sys.modules)
try:
    study.optimize(lambda trial, comm: (_ for _ in ()).throw(Diverged("again")), 1)
except Diverged:
    print("all is well")
"""


@pytest.mark.parametrize("mpi", ["mpich", pytest.param("openmpi", marks=pytest.mark.extended)])
def test_a_script_with_no_guard_runs_once_and_its_definitions_work_in_the_workers(tmp_path, mpi):
    (tmp_path / "tune.py").write_text(SCRIPT)
    python = OPENMPI / "python" if mpi == "openmpi" else sys.executable

    code, output = processes.run([python, "tune.py"], tmp_path)

    assert (code, output.splitlines()[-1]) == (0, "all is well"), output
    assert (tmp_path / "top-level").read_text() == "ran\n"
    assert 'tune.py", line 31, in objective\n    raise Diverged("too far")' in output


@pytest.mark.extended
def test_on_open_mpi_a_crash_costs_one_trial(mpi_cluster):
    def script(me):
        def objective(trial, comm):
            if (trial.number, me.rank) == (1, 1):
                os.abort()
            return me.sum(1, comm) * ("Open MPI" in sys.modules["mpi4py.MPI"].Get_library_version())

        me.study(ranks_per_trial=2).optimize(objective, total_trials=6)

    job = mpi_cluster.to_the_end(script, 4, argv=lambda *script: [OPENMPI / "python", *script])

    assert job.value is None
    assert [trial.value for trial in job.trials] == [2, None, 2, 2, 2, 2, 2]
    assert "rank 1 (host " in job.failure(1)["message"]
    assert "was killed by SIGABRT" in job.failure(1)["message"]


def stored(name, create, **arguments):
    objective, make = SEARCHES[name]
    sampler, pruner = make()
    directions = ["minimize", "maximize"] if objective is two_objectives else ["minimize"]
    study = create(
        study_name=name, sampler=sampler, pruner=pruner, directions=directions, **arguments
    )
    if objective is mixed:
        study.enqueue_trial({"x": 0.5, "huge": 2**40 - 1}, user_attrs={"by": "hand"})
    study.optimize(objective, n_trials=14)
    return [
        (t.number, t.state, t.values, t.params, t.intermediate_values, t.user_attrs, t.constraints)
        for t in study.trials
    ]


QUICK = ["tpe-hyperband", "nsga2"]


@pytest.mark.parametrize(
    "names", [QUICK, *extended([name for name in SEARCHES if name not in QUICK])]
)
def test_one_trial_at_a_time_gives_plain_optunas_trials(mpi_cluster, names):
    job = mpi_cluster(lambda me: {name: stored(name, me.study) for name in names}, 2)

    assert job.value == {name: stored(name, optuna.create_study) for name in names}


def test_trials_at_once_share_an_in_memory_study_and_repeat_no_point(mpi_cluster):
    def script(me):
        def objective(trial, comm):
            (me.folder / str(trial.number)).touch()
            me.wait_for("2")
            if trial.number == 3:
                trial.study.enqueue_trial({"x": 2.0})
                trial.study.set_user_attr("from", "a worker")
            return trial.suggest_float("x", 0, 2)

        plain = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=5))
        study = me.study(storage=None, sampler=plain.sampler, ranks_per_trial=1)
        study.optimize(objective, total_trials=20, show_progress_bar=True)
        wrapped = optuna_mn.MultiNodeStudy(plain, me.cluster(ranks=1))
        wrapped.optimize(lambda trial, comm: comm.size, 1)
        return {t.value for t in study.trials}, study.user_attrs, study.rank, plain.best_value

    job = mpi_cluster(script, 3)

    values, *rest = job.value
    assert (len(values), 2.0 in values) == (20, True)
    assert rest == [{"from": "a worker"}, 0, 1]
    assert "20/20" in job.output


@pytest.mark.extended
def test_a_driver_shares_its_total_with_a_job_and_waits_for_that_jobs_trial(mpi_cluster, mpich):
    def script(me, url, is_job):
        def objective(trial, comm):
            if is_job:
                (me.folder / "started").touch()
                me.wait_for("released")
            return float(is_job)

        def release(study, trial):
            if trial.number == 2:
                threading.Timer(1, (other / "released").touch).start()

        study = me.study(storage=url, load_if_exists=True)
        study.optimize(objective, total_trials=3, callbacks=[release])
        return [trial.value for trial in study.trials]

    url, other = f"sqlite:///{mpich.folder}/study.db", mpich.folder / "other"
    other.mkdir()
    job = mpich.start(lambda me: script(me, url, True), 1, other)
    processes.wait_until((other / "started").exists)

    driver = mpi_cluster(lambda me: script(me, url, False), 1)

    assert driver.value == job.finish().value == [1, 0, 0]
    assert driver.output.count("running in another job") == 1


def test_a_worker_sees_a_job_of_its_trials_size_and_only_its_gpus(cluster):
    names = [
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "MASTER_ADDR",
        "MINE",
        "OMP_NUM_THREADS",
    ]

    def script(me):
        def objective(trial, comm):
            (me.folder / str(trial.number)).touch()
            me.wait_for("1")
            env = os.environ
            me.note([env.get(name) for name in (*names, tcp.KEY_VARIABLE)] + [os.getcwd()])
            trial.set_user_attr("own", (env["CUDA_VISIBLE_DEVICES"], env["MASTER_PORT"]))
            print("from Python", trial.number, me.rank)
            sys.modules["ctypes"].CDLL(None).puts(b"from C")
            return me.sum(1, comm)

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", "7,2,3,5")
            patch.setenv("MINE", "a b")
            patch.delenv("OMP_NUM_THREADS")
            backend = "gloo" if me.is_torch else None
            study = me.study(comm=me.cluster(ranks=None, backend=backend), ranks_per_trial=2)
            study.optimize(objective, 2)

    job = cluster(script, 2)

    share = str(max(1, len(cores.usable()) // 4))
    for rank in ("0", "1"):
        seen = [rank, "2", rank, "2", "127.0.0.1", "a b", share, None, str(cluster.folder)]
        assert job.notes[int(rank)] == [seen] * 2
    gpus, ports = zip(*(trial.user_attrs["own"] for trial in job.trials), strict=True)
    assert (sorted(gpus), len(set(ports))) == (["3,5", "7,2"], 2)
    assert rank_log(cluster.folder, 1, 1) == "from Python 1 1\nfrom C\n"
    assert "from " not in job.output


@pytest.mark.extended
def test_chainermn_workers_train_together_and_the_driver_imports_no_chainer(launcher):
    def script(me):
        from harness.chainer_training import train

        study = me.study()
        study.optimize(lambda trial, comm: train(me, trial, comm), 2, catch=MemoryError)
        return states(study.trials), "chainer" in sys.modules

    job = launcher("cluster-chainermn").to_the_end(script, 2)

    assert job.value == (["FAIL", "COMPLETE"], False)
    assert job.notes[0] == job.notes[1] != []


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_strangers_delay_nobody_and_nothing_of_theirs_is_unpickled(mpi_cluster):
    def script(me):
        def visit(study, trial):
            if trial.number:
                return
            [listening] = [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]
            me.note(listening.laddr.ip)
            for data in [b"", b"GET /", os.urandom(64) + tcp.encode(Bomb()), pickle.dumps(Bomb())]:
                for _ in range(100):
                    strangers.enter_context(socket.create_connection(listening.laddr)).send(data)
            children = psutil.Process().children(recursive=True)
            with contextlib.suppress(psutil.Error):
                keys.update(child.environ().get(tcp.KEY_VARIABLE) for child in children)
                lines.extend(" ".join(child.cmdline()) for child in children)

        strangers, keys, lines = contextlib.ExitStack(), set(), []
        with strangers:
            study = me.study(comm=me.cluster(reuse_workers=False))
            study.optimize(lambda trial, comm: os.getpid(), 2, callbacks=[visit])
        [key] = keys - {None}
        files = (path.read_bytes() for path in me.folder.rglob("*") if path.is_file())
        return key in str(lines), any(key.encode() in data for data in files)

    job = mpi_cluster(script, 1)

    assert (job.value, job.notes) == ((False, False), [["127.0.0.1"]])
    assert len({trial.value for trial in job.trials}) == 2
    assert not (mpi_cluster.folder / "unpickled").exists()


def test_the_workers_are_not_sent_the_storage_url(tmp_path):
    study = optuna_mn.create_study(
        storage=f"sqlite:///{tmp_path}/secret.db",
        comm=optuna_mn.Cluster("torch", ranks=1, log_dir=tmp_path),
    )
    delegate = study.delegate
    work = optuna_mn._options.Work(lambda trial, comm: (study, delegate), (), [print])

    assert b"secret.db" in pickle.dumps(delegate)
    assert b"secret.db" not in shipping.pack(work, [study, delegate])


LOCK = threading.Lock()


def holding_a_lock(lock):
    def helper():
        return lock

    return lambda trial, comm: helper()


def sending(data):
    return lambda trial, comm: len(data)


@pytest.mark.parametrize(
    ("cluster_args", "study_args", "message"),
    [
        ({"framework": "jax"}, {}, "must be one of"),
        ({"ranks": 0}, {}, "`ranks` must be a whole number"),
        ({"hosts": ["a", "b"]}, {}, "must give each host's slots"),
        ({"hosts": {"-oProxyCommand=x": 1}}, {}, "is not a host's name"),
        ({"hosts": {"localhost": 2}, "ranks": 3}, {}, "has only 2 slot"),
        ({"launcher": "torchrun"}, {}, "must be 'srun', 'ssh', 'mpiexec' or the path"),
        ({"launcher": "mpiexec -n 2"}, {}, "Its arguments go in `launcher_args`"),
        ({"launcher": "ssh"}, {}, "cannot start MPI"),
        ({"launcher": "srun"}, {}, "needs a Slurm job"),
        ({"launcher": "/no/mpiexec"}, {}, "`/no/mpiexec`, which is not a program that you may"),
        ({"launcher_args": "-a b"}, {}, "must be a list of arguments"),
        ({"framework": "torch", "backend": "NCCL"}, {}, "NCCL needs a GPU for each rank"),
        ({"ranks": 2}, {"ranks_per_trial": 3}, "`ranks_per_trial` can be 1, 2"),
        ({"log_dir": None}, {}, "`log_dir` must be a folder's path, not None"),
        ({"setup": "register"}, {}, "`setup` must be a function without arguments"),
        ({"log_dir": "/dev/null/logs"}, {}, "`log_dir` must be a folder that you may write"),
    ],
)
def test_bad_settings_are_refused_before_a_study_is_made(
    tmp_path, cluster_args, study_args, message
):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        cluster = optuna_mn.Cluster(**{"framework": "mpi", "log_dir": tmp_path} | cluster_args)
        optuna_mn.create_study(storage=f"sqlite:///{tmp_path}/a.db", comm=cluster, **study_args)

    assert not (tmp_path / "a.db").exists()


def test_a_missing_launcher_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))

    with pytest.raises(FileNotFoundError, match="`mpiexec`, which is not on the PATH"):
        optuna_mn.create_study(comm=optuna_mn.Cluster("mpi", log_dir=tmp_path))


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (holding_a_lock(LOCK), "`lock`, used by `helper` cannot be pickled"),
        (sending(bytes(2000)), "`data` pickles to over 1 GB"),
    ],
)
def test_an_objective_that_cannot_be_sent_names_the_variable(
    tmp_path, monkeypatch, objective, message
):
    monkeypatch.setattr(shipping, "MAX_BYTES", 2000)
    study = optuna_mn.create_study(comm=optuna_mn.Cluster("torch", ranks=1, log_dir=tmp_path))

    with pytest.raises(TypeError, match=message):
        study.optimize(objective, 1)
    assert study.trials == []


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("arguments", ["--no-such-option", "Check that the launcher takes these arguments"]),
        ("module", ["No module named 'only_here'", "Every host needs the driver's Python"]),
    ],
)
def test_workers_that_cannot_start_use_up_no_trial(mpi_cluster, fault, words):
    def script(me):
        with pytest.MonkeyPatch.context() as patch:
            (me.folder / "only_here.py").write_text("def objective(trial, comm): pass")
            patch.syspath_prepend(me.folder)
            patch.delitem(sys.modules, "only_here", raising=False)
            from only_here import objective

            (me.folder / "only_here.py").unlink()
            cluster = me.cluster(launcher_args=["--no-such-option"] * (fault == "arguments"))
            me.study(comm=cluster, ranks_per_trial=1).optimize(objective, 5)

    job = mpi_cluster(script, 2)

    assert job.error.type == "WorkerLostError"
    assert [each for each in [*words, "The command was: "] if each not in job.error.message] == []
    assert job.states == []


def test_a_driver_that_was_started_as_several_ranks_says_so(mpich):
    job = mpich(lambda me: optuna_mn.create_study(comm=optuna_mn.Cluster("mpi")), 2)

    assert "has started this one as 2 ranks" in job.error.message


NOTEBOOK = [
    """
import time, optuna_mn
def objective(trial, comm):
    trial.report(trial.suggest_float("x", 0, 1), 0)
    open(f"running-{trial.number}", "w").close()
    time.sleep(600 * (trial.number == 1))
    return comm.allreduce(1)
study = optuna_mn.create_study(comm=optuna_mn.Cluster("mpi", ranks=2))
""",
    "study.optimize(objective, total_trials=3)",
    "assert [trial.value for trial in study.trials] == [2, None, 2, 2]",
]


@pytest.mark.extended
def test_a_search_in_a_notebook_is_interrupted_and_run_again(tmp_path):
    from jupyter_client.manager import KernelManager

    kernel = KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"))
    kernel.start_kernel(cwd=tmp_path, env=os.environ | processes.ENV)
    try:
        client = kernel.blocking_client()
        client.start_channels()
        client.wait_for_ready(60)

        def run(cell):
            return client.execute(cell, reply=True, timeout=60)["content"]

        assert run(NOTEBOOK[0])["status"] == "ok"
        # By default the kernel discards the cells that arrive just after it has reported an error.
        client.execute(NOTEBOOK[1], stop_on_error=False)
        processes.wait_until((tmp_path / "running-1").exists)
        kernel.interrupt_kernel()
        assert client.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
        assert psutil.Process(kernel.provisioner.pid).children() == []
        assert [run(cell)["status"] for cell in NOTEBOOK[1:]] == ["ok", "ok"]
        client.stop_channels()
    finally:
        kernel.shutdown_kernel(now=True)
