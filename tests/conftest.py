import os
import signal

import pytest
from harness import jobs, planning, postgres, servers
from harness.grid_engine import GridEngine
from harness.hosts import Hosts
from harness.processes import OPENMPI, need, need_network_namespaces
from harness.slurm import Slurm, started_site
from harness.sshd import Sshd

TRANSPORTS = ["mpich", "openmpi", "torch"]


def pytest_configure():
    # A shell ignores Ctrl-C in a background command, and the jobs would inherit that from pytest.
    signal.signal(signal.SIGINT, signal.default_int_handler)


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
    """A test that runs on several launchers runs on MPICH in CI, and on the rest for a release."""
    items[:] = [item for item in items if not planning.is_a_repeat_on_a_cluster(item)]
    for item in items:
        if planning.launchers_of(item) - {"mpich", "cluster-mpi"}:
            item.add_marker(pytest.mark.release)
        if planning.shares_slurm(item):
            item.add_marker(pytest.mark.xdist_group(f"slurm-{item.module.__name__}"))
        elif group := planning.shared_jobs_of(item):
            item.add_marker(pytest.mark.xdist_group(group))
    if "PYTEST_XDIST_WORKER" in os.environ:
        items[:] = planning.mixed(items)


@pytest.fixture(scope="session")
def pool():
    pool = jobs.Pool()
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def free_torchs_memory(request, pool):
    """A worker runs a group's tests in a row, and then has no use for their gigabytes of jobs."""
    groups = [marker.args[0] for marker in request.node.iter_markers("xdist_group")]
    if "PYTEST_XDIST_WORKER" in os.environ and not any("torch" in group for group in groups):
        pool.close(only="torch")


class Launcher:
    """Runs `script(me)` on every rank. `me` is a `harness.rank.Rank`."""

    def __init__(self, kind, pool, folder):
        if kind == "openmpi" and not (OPENMPI / "mpiexec").exists():
            pytest.skip("No Open MPI: `make test-all` installs it.")
        self.kind = kind
        self.folder = folder
        self._pool = pool
        self.started = []

    def __call__(self, script, ranks=3):
        """In a job that later scripts use too, unless this one ends it."""
        return self._pool.run(self.kind, ranks, script, self.folder)

    def start(self, script, ranks=3, folder=None, **options):
        """In a job of its own, which exits as the script does."""
        job = jobs.Job(self.kind, ranks, **options)
        self.started.append(job)
        job.start(script, folder or self.folder, is_last=True)
        return job

    def to_the_end(self, script, ranks=3, **options):
        return self.start(script, ranks, **options).finish()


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
def hosts(request, tmp_path_factory):
    if planning.shares_slurm(request.node):
        yield request.getfixturevalue("modules_slurm").hosts
        return
    need_network_namespaces()
    with Hosts(tmp_path_factory.mktemp("hosts")) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def modules_slurm(tmp_path_factory):
    with started_site(tmp_path_factory, "shared") as slurm:
        yield slurm


@pytest.fixture
def slurm(request, hosts, tmp_path_factory):
    """The tests of a module share one, except those that are marked `own_slurm`."""
    if planning.shares_slurm(request.node):
        with request.getfixturevalue("modules_slurm").emptied_afterwards() as slurm:
            yield slurm
        return
    with Slurm(hosts, tmp_path_factory.mktemp("slurm")) as slurm:
        slurm.start()
        yield slurm


@pytest.fixture
def sshd(hosts, tmp_path_factory):
    need("sshd", "ssh")
    with Sshd(hosts, tmp_path_factory.mktemp("sshd")) as sshd:
        sshd.start()
        yield sshd


@pytest.fixture
def grid_engine(hosts, tmp_path_factory):
    need("sge_qmaster", "sge_execd", "qsub")
    with GridEngine(hosts, tmp_path_factory.mktemp("grid-engine")) as grid_engine:
        grid_engine.start()
        yield grid_engine
