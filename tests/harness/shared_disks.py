"""A real network file system with three clients, each of which has its own cache.

`beside` gives a command line that starts the servers, mounts them, and then runs a command. All of
that lives in namespaces of its own, so no process, mount or address outlasts the command. Inside,
`on_client` gives a command line that sees one client's mount at the path `FOLDER`, as the hosts of
a site all see their shared disk at one path.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from harness.processes import need, need_network_namespaces, wait_until

CLIENTS = 3
FOLDER = "shared"
PROGRAMS = {"glusterfs": ["glusterd"], "moosefs": ["mfsmaster", "mfschunkserver", "mfsmount"]}

# Both file systems refuse a server on loopback.
_ADDRESS = "10.76.0.1"
_START_LIMIT = 60
_APART = ["--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]


def beside(kind, *argv):
    """Launch it in an empty folder, with the time limit of `processes`."""
    need_network_namespaces()
    need(*PROGRAMS[kind])
    return ["unshare", *_APART, sys.executable, "-m", __name__, kind, *argv]


def mount_of(client):
    return Path(f"client-{client % CLIENTS}").absolute()


def on_client(client, *argv):
    """The command keeps its process id, and starts in `FOLDER`."""
    enter = 'mount --bind "$1" "$2" && cd "$2" && shift 2 && exec "$@"'
    folders = mount_of(client), Path(FOLDER).absolute()
    return ["unshare", "--mount", "sh", "-c", enter, "enter", *folders, *argv]


@contextlib.contextmanager
def stalled():
    """MooseFS's master answers nobody meanwhile."""
    master = psutil.Process(int(Path("servers/mfsmaster.pid").read_text()))
    master.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        master.send_signal(signal.SIGCONT)


def _run(*argv):
    subprocess.run(list(map(str, argv)), check=True, timeout=_START_LIMIT)


def _serve(servers, *argv):
    with open(servers / f"{argv[0]}.log", "wb") as log:
        server = subprocess.Popen(list(map(str, argv)), stdout=log, stderr=log)
    (servers / f"{argv[0]}.pid").write_text(str(server.pid))


def _wait_for_port(port):
    def is_open():
        return any(c.laddr.port == port and c.status == "LISTEN" for c in psutil.net_connections())

    wait_until(is_open, _START_LIMIT, f"port {port}")


def _make_network(servers):
    _run("ip", "link", "add", "disk0", "up", "type", "veth", "peer", "disk1")
    _run("ip", "address", "add", f"{_ADDRESS}/24", "dev", "disk0")
    for link in ("lo", "disk1"):
        _run("ip", "link", "set", link, "up")
    socket.sethostname("server")
    (servers / "hosts").write_text(f"127.0.0.1 localhost\n{_ADDRESS} server\n")
    _run("mount", "--bind", servers / "hosts", "/etc/hosts")


def _start_glusterfs(servers):
    for state in ("/run", "/var/lib/glusterd", "/var/log/glusterfs"):
        _run("mount", "-t", "tmpfs", "none", state)
    _serve(servers, "glusterd", "--no-daemon")
    _wait_for_port(24007)
    _run("gluster", "--mode=script", "volume", "create", "disk", f"server:{servers}/brick", "force")
    _run("gluster", "volume", "start", "disk")
    for client in range(CLIENTS):
        _run("mount", "-t", "glusterfs", "server:/disk", mount_of(client))


def _start_moosefs(servers):
    def file(name, text):
        (servers / name).write_text(text)
        return servers / name

    def start(program, **settings):
        settings |= {"WORKING_USER": "root", "WORKING_GROUP": "root", "DATA_PATH": servers}
        # By default a server raises its own priority, and hides from the OOM killer.
        settings |= {"NICE_LEVEL": 0, "DISABLE_OOM_KILLER": 0}
        text = "".join(f"{key} = {value}\n" for key, value in settings.items())
        _serve(servers, program, "-f", "-c", file(f"{program}.cfg", text))

    (chunks := servers / "chunks").mkdir()
    file("metadata.mfs", "MFSM NEW")
    exports = file("exports", f"{_ADDRESS} / rw,maproot=0\n")
    start("mfsmaster", EXPORTS_FILENAME=exports, TOPOLOGY_FILENAME=file("topology", ""))
    _wait_for_port(9421)
    start("mfschunkserver", MASTER_HOST=_ADDRESS, HDD_CONF_FILENAME=file("disks", f"{chunks}\n"))
    for client in range(CLIENTS):
        _run("mfsmount", mount_of(client), "-H", _ADDRESS, "-o", "mfsnice=0,mfsallowoomkiller")
    # There is one chunk server, and deleted locks need not be kept in the trash.
    _run("mfssetgoal", 1, mount_of(0))
    _run("mfssettrashtime", 0, mount_of(0))
    wait_until(lambda: shutil.disk_usage(mount_of(0)).free, _START_LIMIT, "the chunk server")


def _main(kind, *argv):
    assert os.getpid() == 1, "It changes its network and its mounts, so start it with `beside`."
    servers = Path("servers").absolute()
    for folder in (servers, Path(FOLDER), *map(mount_of, range(CLIENTS))):
        folder.mkdir()
    _make_network(servers)
    {"glusterfs": _start_glusterfs, "moosefs": _start_moosefs}[kind](servers)
    command = subprocess.Popen(argv)
    # The first process of a namespace inherits its orphans, and must reap them.
    while (ended := os.wait())[0] != command.pid:
        pass
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
