"""The script that ssh runs on a host. It starts that host's processes, as mpiexec would.

It reads their command, their environment and their ranks from its input. It runs by its path, and
needs only the standard library.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time

RANK_VARIABLE = "RANK"
_POLL_MILLISECONDS = 50
# A supervisor that is not frozen ends its rank more thoroughly than we can.
_TIME_TO_CLEAN_UP = 0.5


def main() -> None:
    argv, env, ranks = json.load(sys.stdin.buffer)
    children = [
        subprocess.Popen(
            argv,
            env=os.environ | env | {RANK_VARIABLE: str(rank)},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        for rank in ranks
    ]
    signal.signal(signal.SIGTERM, lambda signum, frame: sys.exit(128 + signum))
    # Our output hangs up when the driver has ended its ssh, which is how it kills a frozen rank.
    hang_up = select.poll()
    hang_up.register(sys.stdout, 0)
    try:
        while not all(map(has_exited, children)):
            if hang_up.poll(_POLL_MILLISECONDS):
                return time.sleep(_TIME_TO_CLEAN_UP)
    finally:
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def has_exited(child: "subprocess.Popen[bytes]") -> bool:
    """This does not reap it, so its id cannot go to another process meanwhile."""
    return os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


if __name__ == "__main__":
    main()
