"""A journal on a real GlusterFS, where a client may see a file as it was a second ago."""

import sys

import pytest
from harness import processes, shared_disks
from harness.commands import write

pytestmark = pytest.mark.cluster

THREE_CLIENTS = """
    import concurrent.futures
    import os

    import optuna
    from harness.processes import wait_until
    from harness.searching import journal, open_study
    from harness.shared_disks import mount_of

    from optuna_mn._storage.journal import beats
    from optuna_mn._storage.write_behind.backends import backend_for

    paths = [str(mount_of(client) / "study.journal") for client in range(3)]
    backends = [backend_for(open_study(path)) for path in paths]

    def count(backend, times=1):
        # The padding takes the file past the size up to which a client caches it whole.
        for _ in range(times):
            backend.change_study_attr("count", lambda old: [old[0] + 1 if old else 1, "." * 200])

    def say_count(when):
        count(backends[0])
        plain = optuna.load_study(study_name="test", storage=journal(paths[0]))
        print(when, plain._storage.get_study_system_attrs(0)["count"][0])

    for turn in range(99):
        count(backends[turn % 3])
    say_count("In turn:")

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(count, backends, [133] * 3))
    say_count("At once:")

    for turn in range(9):
        with open(paths[turn % 3], "ab") as file:
            file.write(b'{"op_code":4,"wor')
            file.flush()
            os.fsync(file.fileno())
        count(backends[(turn + 1) % 3])
    say_count("After cut lines:")

    heartbeat = backends[0].heartbeat
    for mark in (None, b"9", b"18"):
        wait_until(lambda: beats.read(paths[1], heartbeat.name) == mark, 30)
        for _ in range(9):
            heartbeat.beat()
"""


def test_no_change_under_the_lock_is_lost_between_three_clients(tmp_path):
    write(tmp_path, "clients.py", THREE_CLIENTS)

    line = shared_disks.beside("glusterfs", sys.executable, "clients.py")
    code, output = processes.run(line, tmp_path)

    assert code == 0, output
    assert {"In turn: 100", "At once: 500", "After cut lines: 510"} <= {*output.splitlines()}
