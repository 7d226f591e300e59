"""The script that ssh runs on a host. It starts the host's agent, and kills it if ssh ends.

It reads the agent's command and environment from its input. It runs by its path, and needs only
the standard library.
"""

import json
import os
import select
import signal
import subprocess
import sys

_POLL_MILLISECONDS = 50
# An agent that is not frozen ends its ranks more thoroughly than we can.
_TIME_TO_CLEAN_UP = 4.0


def main() -> None:
    argv, env = json.load(sys.stdin.buffer)
    agent = subprocess.Popen(argv, env=os.environ | env, stdin=subprocess.DEVNULL)
    signal.signal(signal.SIGTERM, lambda signum, frame: agent.send_signal(signum))
    # Our output hangs up when the driver has ended its ssh.
    hang_up = select.poll()
    hang_up.register(sys.stdout, 0)
    while agent.poll() is None and not hang_up.poll(_POLL_MILLISECONDS):
        pass
    agent.send_signal(signal.SIGCONT)
    try:
        agent.wait(_TIME_TO_CLEAN_UP)
    except subprocess.TimeoutExpired:
        agent.kill()


if __name__ == "__main__":
    main()
