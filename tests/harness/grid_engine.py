"""A Grid Engine of our own on the test hosts, from Debian's programs. Each host has two slots."""

import contextlib
import re
from pathlib import Path

from harness import processes
from harness.hosts import ADDRESSES
from harness.processes import Launched, wait_until

SHARED, INSTALLED = Path("/usr/share/gridengine"), Path("/var/lib/gridengine")


def with_settings(text, **settings):
    """Grid Engine's files have a name and its value on each line."""
    for name, value in settings.items():
        text, count = re.subn(rf"(?m)^{name}\s.*", f"{name} {value}", text)
        assert count == 1, name
    return text


class GridEngine(contextlib.ExitStack):
    def __init__(self, hosts, home):
        super().__init__()
        self.hosts, self._home = hosts, home
        self.env = {"SGE_ROOT": str(home), "SGE_CELL": "default"}

    def start(self):
        self._make_cell()
        # With this variable the daemons stay in the foreground.
        env = self.env | {"SGE_ND": "1"}
        self.enter_context(Launched(self.hosts.on("node1", "sge_qmaster"), self._home, env))
        wait_until(lambda: self._run("qconf", "-sh")[0] == 0, 60, "Grid Engine's master")
        for host in ADDRESSES:
            self._run("qconf", "-ah", host)
            self("qconf", "-as", host)
            self.enter_context(Launched(self.hosts.on(host, "sge_execd"), self._home, env))
        self._load("-Ap", PARALLEL_ENVIRONMENT)
        queue = {"qname": "all.q", "hostlist": " ".join(ADDRESSES), "slots": 2, "pe_list": "mpi"}
        queue |= {"load_thresholds": "NONE", "shell": "/bin/sh", "tmpdir": self._home}
        self._load("-Aq", with_settings(self("qconf", "-sq"), **queue))
        self._load("-Msconf", with_settings(self("qconf", "-ssconf"), schedule_interval="0:0:1"))
        wait_until(lambda: "-NA-" not in self("qstat", "-f"), 60, "Grid Engine's hosts")

    def __call__(self, *argv):
        code, output = self._run(*argv)
        assert code == 0, output
        return output

    def _run(self, *argv):
        return processes.run(self.hosts.on("node1", *argv), self._home, 60, self.env)

    def _load(self, option, text):
        (self._home / "settings").write_text(text)
        self("qconf", option, self._home / "settings")

    def _make_cell(self):
        home, common = self._home, self._home / "default/common"
        for folder in (common, home / "db", home / "qmaster/job_scripts", home / "execd"):
            folder.mkdir(parents=True)
        for name in ("bin", "lib", "util", "utilbin"):
            (home / name).symlink_to(INSTALLED / name)
        (common / "act_qmaster").write_text("node1\n")
        places = {"spooling_params": home / "db", "qmaster_spool_dir": home / "qmaster"}
        bootstrap = (SHARED / "default-bootstrap").read_text()
        (common / "bootstrap").write_text(with_settings(bootstrap, admin_user="none", **places))
        settings = {
            "execd_spool_dir": home / "execd",
            "mailer": "/bin/true",
            "login_shells": "none",
        }
        configuration = (SHARED / "default-configuration").read_text()
        (home / "global").write_text(with_settings(configuration, min_uid=0, min_gid=0, **settings))
        tools = Path("/usr/lib/gridengine")
        self(tools / "spoolinit", "berkeleydb", "libspoolb", home / "db", "init")
        self(tools / "spooldefaults", "configuration", home / "global")
        self(tools / "spooldefaults", "complexes", SHARED / "util/resources/centry")
        self(tools / "spooldefaults", "usersets", SHARED / "util/resources/usersets")
        self(tools / "spooldefaults", "managers", "root")


PARALLEL_ENVIRONMENT = """\
pe_name mpi
slots 99
user_lists NONE
xuser_lists NONE
start_proc_args NONE
stop_proc_args NONE
allocation_rule $fill_up
control_slaves TRUE
job_is_first_task FALSE
urgency_slots min
accounting_summary FALSE
qsort_args NONE
"""
