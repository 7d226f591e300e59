"""A real sshd on each test host, and an `ssh` that knows their keys."""

import contextlib
import shutil
import subprocess

from harness.hosts import ADDRESSES
from harness.processes import ENV, Launched, wait_until

# Run by root, sshd wants this folder. The mount is private to the host.
_PREPARE = 'mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd && exec "$@"'
WITH_ITS_FOLDER = ["sh", "-c", _PREPARE, "sh"]


class Sshd(contextlib.ExitStack):
    def __init__(self, hosts, home):
        super().__init__()
        self._hosts, self._home = hosts, home
        self.known_hosts = home / "known_hosts"
        self.env = {"PATH": f"{home}:{ENV['PATH']}"}
        # MPICH does not look for ssh on the PATH.
        self.env["HYDRA_LAUNCHER_EXEC"] = str(home / "ssh")
        self.servers = {}

    def start(self):
        home = self._home
        for key in ("client", "host"):
            line = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / key]
            subprocess.run(line, check=True, timeout=60)
        self.known_hosts.write_text(f"* {(home / 'host.pub').read_text()}")
        (home / "config").write_text(
            f"IdentityFile {home}/client\nUserKnownHostsFile {self.known_hosts}\n"
        )
        (home / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {home}/config "$@"\n')
        (home / "ssh").chmod(0o755)
        # With this home folder, a login reads none of the files of whoever runs the tests.
        settings = [f"AuthorizedKeysFile={home}/client.pub", f"SetEnv=HOME={home}"]
        settings += ["AuthenticationMethods=publickey", "StrictModes=no", "PidFile=none"]
        line = [shutil.which("sshd"), "-D", "-e", "-f", "/dev/null", "-h", home / "host"]
        line += [f"-o{each}" for each in settings]
        for host in ADDRESSES:
            server = Launched(self._hosts.on(host, *WITH_ITS_FOLDER, *line), home)
            self.servers[host] = self.enter_context(server)
        wait_until(lambda: all("listening" in each.output for each in self.servers.values()), 60)
