"""probe.py TRIAL RANKS: notes where this rank runs, and waits until RANKS ranks have done so."""

import glob
import json
import os
import socket
import sys
import time

trial, ranks = map(int, sys.argv[1:3])
seen = {
    "trial": trial,
    "rank": int(os.environ["RANK"]),
    "host": socket.gethostname(),
    "cpus": sorted(os.sched_getaffinity(0)),
    "env": dict(os.environ),
}
if "--mpi" in sys.argv:
    from mpi4py import MPI

    seen["mpi"] = [MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(1)]
with open(f"seen-{trial}-{seen['rank']}.json", "w") as file:
    json.dump(seen, file)
deadline = time.monotonic() + 90
while len(glob.glob("seen-*.json")) < ranks:
    assert time.monotonic() < deadline, "The other ranks did not run at the same time."
    time.sleep(0.1)
print("y=1")
