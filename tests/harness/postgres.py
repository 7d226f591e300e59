"""A throwaway PostgreSQL server on loopback, and a proxy that misbehaves in front of it."""

import contextlib
import enum
import glob
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import psycopg2

from harness.processes import wait_until

WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
PORTS = itertools.count(20_000 + 200 * WORKER)
PASSWORD = "open-sesame-7"
HOW_TO_GET_ONE = (
    "No PostgreSQL server program: `apt install postgresql` or `brew install postgresql`."
)


def programs():
    """The folder of `initdb`, which Debian keeps off the PATH."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="")
    return Path(found).resolve().parent if found else None


def free_port():
    """A port that stays free: Linux hands out none below 32768, and each worker has its own."""
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", next(PORTS))) as probe,
        ):
            return probe.getsockname()[1]


def with_driver(url, driver="psycopg2"):
    """Plain Optuna needs the driver spelled out. Other kinds of URL stay as they are."""
    return url.replace("postgresql:", f"postgresql+{driver}:")


class Postgres:
    def __init__(self, prefix=(), address="127.0.0.1", syncs=True):
        """`prefix` is a command that the server runs under. Only benchmarks need `syncs`."""
        self._address = address
        self._syncs = syncs
        self.port = free_port()
        self._prefix = list(prefix)
        self._names = itertools.count()
        self._home = Path(tempfile.mkdtemp())
        (self._home / "password").write_text(PASSWORD)
        # The server refuses to run as root.
        self._as_user = ["runuser", "-u", "nobody", "--"] if os.geteuid() == 0 else []
        if self._as_user:
            shutil.chown(self._home, "nobody")
        options = ["-U", "tester", "--pwfile=password", "--auth-host=md5", "--auth-local=trust"]
        self._run("initdb", "-D", "data", "-E", "UTF8", "--locale=C", "--no-sync", *options)
        with (self._home / "data" / "pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet md5\n")
        self.start()

    def _run(self, program, *arguments):
        line = [*self._prefix, *self._as_user, programs() / program, *arguments]
        subprocess.run(line, cwd=self._home, check=True, stdout=subprocess.DEVNULL, timeout=60)

    def start(self):
        options = f"-h {self._address} -p {self.port} -k {self._home} -c fsync={self._syncs}"
        self._run("pg_ctl", "start", "-D", "data", "-w", "-l", "log", "-o", options)

    def stop(self):
        if (self._home / "data" / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "-D", "data", "-w", "-m", "fast")

    def close(self):
        self.stop()
        shutil.rmtree(self._home)

    def query(self, sql, url=None):
        database = url.rpartition("/")[2] if url else "postgres"
        server = {"host": str(self._home), "port": self.port, "user": "tester"}
        with contextlib.closing(psycopg2.connect(dbname=database, **server)) as connection:
            connection.autocommit = True
            cursor = connection.cursor()
            cursor.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def set_read_only(self, is_read_only):
        """As a standby is, for new sessions and old ones."""
        self.query("ALTER SYSTEM SET default_transaction_read_only = " + str(is_read_only))
        self.query("SELECT pg_reload_conf()")
        wanted = [("on" if is_read_only else "off",)]
        wait_until(lambda: self.query("SHOW transaction_read_only") == wanted, 10)

    def new_database(self, by_socket=False):
        """The server's socket is a file, which other network namespaces reach too."""
        name = f"optuna_{next(self._names)}"
        self.query(f"CREATE DATABASE {name}")
        if by_socket:
            return f"postgresql://tester@/{name}?host={self._home}&port={self.port}"
        return f"postgresql://tester:{PASSWORD}@{self._address}:{self.port}/{name}"


class Fault(enum.Enum):
    DROP = "The connection closes before the server gets the request."
    SWALLOW = "The server gets the request, and the connection closes before its reply."
    SILENCE = "Nothing more passes, and neither side is told."
    ORPHAN = "The client's side closes, and the server's stays open."


class Proxy:
    """Forwards to the server, adding `delay` to each request.

    While `swallow` says yes to a request, the server gets it and the client gets no reply.
    `fault` may return a `Fault` for a request.
    """

    def __init__(self, port, delay=0.0, swallow=lambda request: False, fault=lambda request: None):
        self.fault = fault
        self._target = port
        self._delay = delay
        self._swallow = swallow
        self._closed = threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def url(self, direct):
        return direct.replace(f":{self._target}/", f":{self.port}/")

    def close(self):
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        doomed = threading.Event()
        with client, socket.create_connection(("127.0.0.1", self._target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(
                target=self._reply, args=(server, client, doomed), daemon=True
            )
            replies.start()
            with contextlib.suppress(OSError):
                while request := client.recv(1 << 16):
                    time.sleep(self._delay)
                    fault = Fault.SWALLOW if self._swallow(request) else self.fault(request)
                    if fault in (Fault.DROP, Fault.ORPHAN):
                        client.shutdown(socket.SHUT_RDWR)
                    if fault in (Fault.SILENCE, Fault.ORPHAN):
                        self._closed.wait()
                    if fault is Fault.SWALLOW:
                        doomed.set()
                    elif fault:
                        break
                    server.sendall(request)
                server.shutdown(socket.SHUT_RDWR)

    def _reply(self, server, client, doomed):
        with contextlib.suppress(OSError):
            while (reply := server.recv(1 << 16)) and not doomed.is_set():
                client.sendall(reply)
            client.shutdown(socket.SHUT_RDWR)
