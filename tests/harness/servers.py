"""Throwaway PgBouncer and MariaDB servers on loopback."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pymysql
import pytest

from harness.postgres import PASSWORD, free_port
from harness.processes import wait_until


def program(name, package):
    found = shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    return found or pytest.skip(f"No {name}: `apt install {package}`.")


@contextlib.contextmanager
def home():
    """A folder, and the option that has a server give up root's rights and use it."""
    with tempfile.TemporaryDirectory() as folder:
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")
        yield Path(folder), ["--user=nobody"] if os.geteuid() == 0 else []


@contextlib.contextmanager
def serving(line, port):
    def is_listening():
        assert process.poll() is None, f"{line[0]} has exited."
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(line, **quiet) as process:
        try:
            wait_until(is_listening)
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def pgbouncer(server, database):
    """The database's URL through a pool in transaction mode, whose clients share two sessions."""
    port = free_port()
    with home() as (folder, as_user):
        (folder / "users").write_text(f'"tester" "{PASSWORD}"\n')
        (folder / "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = md5\nauth_file = {folder}/users\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        with serving([program("pgbouncer", "pgbouncer"), *as_user, folder / "ini"], port):
            yield database.replace(f":{server.port}/", f":{port}/")


class MariaDB:
    def __init__(self, port):
        self.port = port
        self._names = itertools.count()

    def query(self, sql, url=None):
        database = url and url.rpartition("/")[2]
        server = {"host": "127.0.0.1", "port": self.port, "user": "root", "autocommit": True}
        with pymysql.connect(database=database, **server) as connection:
            cursor = connection.cursor()
            cursor.execute(sql)
            return cursor.fetchall()

    def new_database(self):
        name = f"optuna_{next(self._names)}"
        self.query(f"CREATE DATABASE {name}")
        return f"mysql+pymysql://root@127.0.0.1:{self.port}/{name}"


@contextlib.contextmanager
def mariadb():
    port = free_port()
    with home() as (folder, as_user):
        options = [
            "--no-defaults",
            *as_user,
            f"--datadir={folder}",
            f"--socket={folder}/socket",
            "--bind-address=127.0.0.1",
            f"--port={port}",
            # The system tables, which take long to make, are then not needed.
            "--skip-grant-tables",
            "--innodb-log-file-size=8M",
            "--innodb-flush-log-at-trx-commit=0",
        ]
        with serving([program("mariadbd", "mariadb-server"), *options], port):
            yield MariaDB(port)
