"""A one-node Slurm cluster of our own, on the first test host."""

import contextlib
import os
import subprocess

from harness.processes import ENV, Launched, wait_until

CONFIG = """\
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node1 CPUs=4
PartitionName=all Nodes=node1 Default=YES
"""


class Slurm(contextlib.ExitStack):
    def __init__(self, hosts, home):
        super().__init__()
        self._hosts, self._home = hosts, home
        self.env = {"SLURM_CONF": str(home / "slurm.conf")}

    def start(self):
        home = self._home
        (home / "slurm.conf").write_text(CONFIG.format(home=home))
        # Nothing here uses cgroups, and this version's plugin starts without them.
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (home / "spool").mkdir()
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._serve("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        wait_until((home / "munge.socket").exists)
        self._serve("slurmctld", "-D")
        # Its own shared memory, since MPICH names segments after job ids, which start at 1 again.
        self._serve("sh", "-c", "mount -t tmpfs none /dev/shm && exec slurmd -D")
        wait_until(lambda: self("sinfo", "-h", "-o", "%t") == "idle", 20, "Slurm's node")

    def _serve(self, *argv):
        self.enter_context(Launched(self._hosts.on("node1", *argv), self._home, self.env))

    def __call__(self, *argv, cwd=None):
        env = os.environ | ENV | self.env
        line = self._hosts.on("node1", *argv)
        done = subprocess.run(line, env=env, cwd=cwd, capture_output=True, text=True, timeout=60)
        return done.stdout.strip()

    def field(self, job, name):
        return self("scontrol", "-o", "show", "job", job).partition(f" {name}=")[2].split()[0]
