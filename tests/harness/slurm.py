"""A Slurm cluster of our own on the test hosts, whose cores and GPUs are made up."""

import contextlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.hosts import ADDRESSES, OVER_TCP, Hosts
from harness.processes import ENV, ROOT, Launched, need, need_network_namespaces, wait_until

AS_A_USER = ["setpriv", "--reuid=daemon", "--regid=daemon", "--clear-groups"]
CONFIG = """\
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=node[1-3] {cores} Gres=gpu:{gpus}
PartitionName=all Nodes=node[1-3] Default=YES
"""


class Slurm(contextlib.ExitStack):
    def __init__(self, hosts, home):
        super().__init__()
        self.hosts, self._home = hosts, home
        self.env = {"SLURM_CONF": str(home / "slurm.conf")}

    def start(self, cores="CPUs=4", gpus=2, gpu_flags="", more=""):
        need("slurmctld", "slurmd", "munged", "sbatch")
        home = self._home
        (home / "slurm.conf").write_text(CONFIG.format(home=home, cores=cores, gpus=gpus) + more)
        # Nothing here uses cgroups, and this version's plugin starts without them.
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-{gpus - 1}] {gpu_flags}\n")
        for gpu in range(gpus):
            os.mknod(home / f"gpu{gpu}", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._serve("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        wait_until((home / "munge.socket").exists)
        self.start_controller()
        # Its own shared memory, since MPICH names segments after job ids, which start at 1 again.
        for host in ADDRESSES:
            (home / f"spool-{host}").mkdir()
            self._serve("sh", "-c", "mount -t tmpfs none /dev/shm && exec slurmd -D", host=host)
        wait_until(lambda: self("sinfo", "-h", "-o", "%t") == "idle", what="Slurm's nodes")

    @contextlib.contextmanager
    def emptied_afterwards(self):
        """For one of several tests that share it."""
        env = dict(self.env)
        try:
            yield self
        finally:
            self.env = env
            # A job may put itself back into the queue as it ends.
            wait_until(self._is_empty_or_cancel, what="Slurm's jobs to end")

    def _is_empty_or_cancel(self):
        if jobs := self("squeue", "--noheader", "--format=%F").split():
            self("scancel", *set(jobs))
        return not jobs

    def start_controller(self):
        self._controller = self._serve("slurmctld", "-D")

    def stop_controller(self):
        self._controller.process.terminate()
        self._controller.process.wait(60)

    def _serve(self, *argv, host="node1"):
        return self.enter_context(Launched(self.hosts.on(host, *argv), self._home, self.env))

    def __call__(self, *argv, cwd=None):
        env = os.environ | ENV | self.env
        line = self.hosts.on("node1", *argv)
        done = subprocess.run(line, env=env, cwd=cwd, capture_output=True, text=True, timeout=60)
        return done.stdout.strip()

    def field(self, job, name):
        return self("scontrol", "-o", "show", "job", job).partition(f" {name}=")[2].split()[0]


@contextlib.contextmanager
def started_site(tmp_path_factory, name, *settings, **more):
    """A Slurm on hosts of its own, whose namespaces have this name."""
    need_network_namespaces()
    with (
        Hosts(tmp_path_factory.mktemp("hosts"), name) as hosts,
        Slurm(hosts, tmp_path_factory.mktemp("slurm")) as slurm,
    ):
        slurm.start(*settings, **more)
        yield slurm


@contextlib.contextmanager
def site_with_a_user(name, **settings):
    """A Slurm that an ordinary user can use, and that user's home folder."""
    need_network_namespaces()
    ours = [ROOT, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()]
    with tempfile.TemporaryDirectory() as temporary:
        (top := Path(temporary)).chmod(0o755)
        for folder in ("hosts", "slurm", "home"):
            (top / folder).mkdir()
        shutil.chown(top / "home", "daemon")
        with Hosts(top / "hosts", name, ours) as hosts, Slurm(hosts, top / "slurm") as slurm:
            slurm.start(**settings)
            slurm.env |= OVER_TCP | {"HOME": str(top / "home")}
            yield slurm, top / "home"
