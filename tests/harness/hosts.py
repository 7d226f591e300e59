"""Three hosts on this machine: network namespaces with their own names, joined by a switch."""

import contextlib
import json
import os
import shlex
import signal
import stat
import subprocess

from harness.processes import BIN, wait_until

ADDRESSES = {"node1": "10.77.0.1", "node2": "10.77.0.2", "node3": "10.77.0.3"}
# Left alone, MPI would find that both share a kernel and use shared memory.
OVER_TCP = {"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"}


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def mounts_that_open(paths, stash):
    """A script that lets every user reach these folders, in a mount namespace of its own."""
    aside, covers, back = [], set(), []
    for index, path in enumerate(paths):
        if closed := [each for each in path.parents if not each.stat().st_mode & stat.S_IXOTH]:
            (kept := stash / f"aside-{index}").mkdir()
            aside.append(["mount", "--rbind", path, kept])
            covers.add(("mount", "-t", "tmpfs", "-o", "mode=755", "none", closed[-1]))
            back += [["mkdir", "-p", path], ["mount", "--rbind", kept, path]]
    return "".join(f"{shlex.join(map(str, line))}\n" for line in (*aside, *covers, *back))


class Hosts:
    """`open_to_all` lists folders that ordinary users are to reach there, wherever they lie."""

    def __init__(self, folder, name="test", open_to_all=()):
        self._prefix = f"optuna-mn-{name}-{os.getpid()}-"
        self._folder = folder
        self.name_themselves(None)
        opening = mounts_that_open(open_to_all, folder)
        (folder / "mounts").write_text(f"mount --bind {folder}/hosts-$0 /etc/hosts\n{opening}")
        self._enter = folder / "enter"
        self._enter.write_text(f"""#!/bin/sh
host=$1; shift
# On the machine itself, this keeps gloo off the network. Here it would hide what gloo does.
[ "$GLOO_SOCKET_IFNAME" = lo ] && unset GLOO_SOCKET_IFNAME
exec ip netns exec {self._prefix}$host unshare --uts --mount sh -c \\
    'hostname "$0" && . {folder}/mounts && exec "$@"' "$host" "$@"
""")
        self._shell = folder / "remote-shell"
        self._shell.write_text(f"""#!/bin/sh
[ "$1" = -x ] && shift
host=$1; shift
exec {self._enter} "$host" sh -c "$*"
""")
        for script in (self._enter, self._shell):
            script.chmod(0o755)

    def __enter__(self):
        # The bridge has a namespace of its own, since MPICH fails on a host whose link is one.
        switch = self._prefix + "switch"
        ip("netns", "add", switch)
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for name, address in ADDRESSES.items():
            host = self._prefix + name
            ip("netns", "add", host)
            ip("-n", switch, "link", "add", name, "type", "veth", "peer", "link0", "netns", host)
            ip("-n", switch, "link", "set", name, "master", "bridge0", "up")
            ip("-n", host, "address", "add", f"{address}/24", "dev", "link0")
            for device in ("lo", "link0"):
                ip("-n", host, "link", "set", device, "up")
        # The carrier follows up to a second later, and MPI skips a link that lacks it.
        for name in ADDRESSES:
            for space, link in ((self._prefix + name, "link0"), (switch, name)):
                wait_until(lambda s=space, k=link: "state UP" in ip("-n", s, "link", "show", k), 10)
        return self

    def __exit__(self, *exc_info):
        for name in (*ADDRESSES, "switch"):
            for pid in ip("netns", "pids", self._prefix + name).split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            ip("netns", "delete", self._prefix + name)

    def name_themselves(self, address):
        """Have each host's own name resolve to this address there. Debian takes 127.0.1.1."""
        for host in ADDRESSES:
            known = {"localhost": "127.0.0.1"} | ADDRESSES | ({host: address} if address else {})
            lines = "".join(f"{known[name]} {name}\n" for name in known)
            (self._folder / f"hosts-{host}").write_text(lines)

    def on(self, host, *argv):
        return [self._enter, host, *argv]

    @property
    def launcher_args(self):
        """What MPICH's mpiexec needs to reach these hosts."""
        return ["-launcher", "ssh", "-launcher-exec", str(self._shell), "-iface", "link0"]

    def mpiexec(self, ranks_per_host, *argv):
        where = ["-hosts", "node1,node2", "-ppn", ranks_per_host, "-n", 2 * ranks_per_host]
        return self.on("node1", BIN / "mpiexec", *self.launcher_args, *where, *argv)

    def packets(self):
        [link] = json.loads(ip("-n", self._prefix + "node1", "-j", "-s", "link", "show", "link0"))
        return link["stats64"]["rx"]["packets"]

    def cut(self, host="node2"):
        ip("-n", self._prefix + host, "link", "set", "link0", "down")

    def mend(self, host="node2"):
        ip("-n", self._prefix + host, "link", "set", "link0", "up")
