import os
import signal

import pytest
from harness import jobs, postgres, servers
from harness.hosts import Hosts
from harness.processes import OPENMPI, need
from harness.slurm import Slurm

TRANSPORTS = ["mpich", "openmpi", "torch"]
LAUNCHER_FIXTURES = ("launch", "either_mpi", "mpich_or_torch", "job_or_cluster", "cluster")


def pytest_configure():
    # A shell ignores Ctrl-C in a background command, and the jobs would inherit that from pytest.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # With more threads than cores, gloo's thread spins on a lock whose holder it has pre-empted.
    # Under this policy, which every job inherits, a thread that wakes up pre-empts nobody.
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_xdist_auto_num_workers():
    """Many tests wait half of the time. Each worker also keeps a few gigabytes of jobs alive."""
    return min(2 * (os.cpu_count() or 1), 6)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"A test may not skip in CI: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that runs on several launchers runs on MPICH in `make test`, and on the rest later."""
    items[:] = [item for item in items if not is_a_repeat_on_a_cluster(item)]
    for item in items:
        params = params_of(item)
        kinds = {params[name] for name in LAUNCHER_FIXTURES if name in params}
        if kinds - {"mpich", "cluster-mpi"}:
            item.add_marker(pytest.mark.extended)
        if group := shared_jobs_of(item, kinds | {params.get("kind")}):
            item.add_marker(pytest.mark.xdist_group(group))


def params_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def is_a_repeat_on_a_cluster(item):
    """A job is shared by many tests, but a `Cluster` starts its workers for each one."""
    params, chosen = params_of(item), item.get_closest_marker("on_a_cluster_only_with")
    if chosen is None or params["job_or_cluster"] != "cluster-mpi":
        return False
    return any(params[name] != value for name, value in chosen.kwargs.items())


def shared_jobs_of(item, kinds):
    """Tests that share jobs which are slow to start go to one worker, which starts them once."""
    if {"start", "to_the_end"} & set(item.function.__code__.co_names):
        return None
    if "torch" in kinds or "torchrun" in item.fixturenames:
        return f"torch-{item.path.parent.name}"
    if "chainer" in item.path.name:
        return "chainer"
    return "openmpi" if "openmpi" in kinds else None


@pytest.fixture(scope="session")
def pool():
    pool = jobs.Pool()
    yield pool
    pool.close()


class Launcher:
    """Runs `script(me)` on every rank. `me` is a `harness.rank.Rank`."""

    def __init__(self, kind, pool, folder):
        if kind == "openmpi" and not (OPENMPI / "mpiexec").exists():
            pytest.skip("No Open MPI: `make test-all` installs it.")
        self.kind = kind
        self.folder = folder
        self._pool = pool
        self.started = []

    def __call__(self, script, ranks=3, limit=60):
        """In a job that later scripts use too, unless this one ends it."""
        return self._pool.run(self.kind, ranks, script, self.folder, limit)

    def start(self, script, ranks=3, folder=None, **options):
        """In a job of its own, which exits as the script does."""
        job = jobs.Job(self.kind, ranks, **options)
        self.started.append(job)
        job.start(script, folder or self.folder, is_last=True)
        return job

    def to_the_end(self, script, ranks=3, limit=60, **options):
        return self.start(script, ranks, **options).finish(limit)


@pytest.fixture
def launcher(pool, tmp_path):
    made = []

    def make(kind):
        made.append(Launcher(kind, pool, tmp_path))
        return made[-1]

    yield make
    for job in (job for each in made for job in each.started):
        job.discard()


@pytest.fixture(params=TRANSPORTS)
def launch(request, launcher):
    """The contract: a test that uses this runs on every transport."""
    return launcher(request.param)


@pytest.fixture(params=[*TRANSPORTS, pytest.param("cluster-mpi", marks=pytest.mark.extended)])
def job_or_cluster(request, launcher):
    """The part of the contract that holds on a `Cluster` too, where only the driver returns."""
    return launcher(request.param)


@pytest.fixture(params=["cluster-mpi", "cluster-torch"])
def cluster(request, launcher):
    """The script runs once, in a driver, and `me.study()` is on a `Cluster` of that many slots."""
    return launcher(request.param)


@pytest.fixture(params=["mpich", "cluster-mpi"])
def either_mode(request, launcher):
    return launcher(request.param)


@pytest.fixture
def mpi_cluster(launcher):
    return launcher("cluster-mpi")


@pytest.fixture(params=["mpich", "openmpi"])
def either_mpi(request, launcher):
    return launcher(request.param)


@pytest.fixture(params=["mpich", "torch"])
def mpich_or_torch(request, launcher):
    return launcher(request.param)


@pytest.fixture
def mpich(launcher):
    return launcher("mpich")


@pytest.fixture
def torchrun(launcher):
    return launcher("torch")


@pytest.fixture(scope="session")
def server():
    if postgres.programs() is None:
        pytest.skip(postgres.HOW_TO_GET_ONE)
    server = postgres.Postgres(syncs=False)
    yield server
    server.close()


@pytest.fixture
def database(server):
    return server.new_database()


@pytest.fixture(scope="session")
def mariadb():
    with servers.mariadb() as server:
        yield server


@pytest.fixture
def hosts(tmp_path_factory):
    need("ip", "unshare")
    if os.geteuid() != 0:
        pytest.skip("Network namespaces need root.")
    with Hosts(tmp_path_factory.mktemp("hosts")) as hosts:
        yield hosts


@pytest.fixture
def slurm(hosts, tmp_path_factory):
    need("slurmctld", "slurmd", "munged", "sbatch")
    with Slurm(hosts, tmp_path_factory.mktemp("slurm")) as slurm:
        slurm.start()
        yield slurm
