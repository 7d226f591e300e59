"""A command's program that handles SIGTERM gets it once, and saves."""

import signal
import sys

import pytest
from harness import processes
from harness.commands import CLI, write

from optuna_mn._cluster.command import stopping

SAVING = """
    import multiprocessing, os, pathlib, signal, sys, time

    heard = []
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    worker.start()
    for signum in (signal.SIGTERM, *[signal.SIGINT, signal.SIGQUIT] * ("all" in sys.argv)):
        signal.signal(signum, lambda *args: heard.append(1))
    pathlib.Path("up").touch()
    while not heard:
        time.sleep(0.01)
    time.sleep(0.4)
    print("saving", flush=True)
    pathlib.Path("saved").write_text(f"{len(heard)} {worker.is_alive()}")
    # It leaves its worker behind.
    os._exit(0)
"""

# A supervisor's part, with no driver.
PARENT = """
    import contextlib, ctypes, os, runpy, signal, subprocess, sys, time

    stop = runpy.run_path(sys.argv[1])["StopSignal"](signal.SIGTERM)
    ctypes.CDLL(None).prctl(36, 1)
    subprocess.Popen(sys.argv[2:], stdin=subprocess.DEVNULL)
    while not os.path.exists("up"):
        time.sleep(0.01)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG):
            stop.send()
            time.sleep(0.02)
"""

INIT = """
    import signal, subprocess, sys, time

    child = subprocess.Popen(sys.argv[1:])
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    signal.sigwait([signal.SIGTERM])
    time.sleep(0.1)
    child.terminate()
    child.wait()
"""

RUN = f"{sys.executable} -S saving.py"
# The pause keeps two signals from being merged into one.
FORWARDING = "trap 'sleep 0.1; kill $child; wait $child' TERM; {} & child=$!; wait $child"
WRAPPERS = {
    "none": f"exec {RUN}",
    "plain": f"{RUN}; true",
    "a trap behind a foreground command": f"trap 'sleep 0.1 && touch trapped' TERM; {RUN}; true",
    "a trap at exit": f"trap true EXIT; {RUN}; true",
    "forwarding": FORWARDING.format(RUN),
    "forwarding to one that handles all signals": FORWARDING.format(f"{RUN} all"),
    "forwarding with no handler": f"exec {sys.executable} -S init.py {RUN}",
    "tee": f"{RUN} | tee log",
    "a trap that forgets its child": f"trap exit TERM; {RUN} & wait",
}


@pytest.mark.parametrize("shell", ["bash", "dash"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_under_a_wrapper(tmp_path, shell, wrapper):
    write(tmp_path, "saving.py", SAVING)
    write(tmp_path, "parent.py", PARENT)
    write(tmp_path, "init.py", INIT)
    line = [sys.executable, "parent.py", stopping.__file__, shell, "-c", WRAPPERS[wrapper]]

    code, output = processes.run(line, tmp_path, limit=60)

    assert code == 0, output
    assert (tmp_path / "saved").read_text() == "1 True"
    assert (tmp_path / "trapped").exists() == ("trapped" in WRAPPERS[wrapper])


WITH_A_DATA_LOADER = """
    import pathlib, signal, time, torch

    heard, steps = [], 0
    signal.signal(signal.SIGTERM, lambda *args: heard.append(1))
    for batch in torch.utils.data.DataLoader(range(10**6), num_workers=1):
        pathlib.Path("up").touch()
        time.sleep(0.05)
        if (steps := steps + len(heard)) >= 10:
            break
    pathlib.Path("saved").write_text(str(len(heard)))
"""


@pytest.mark.extended
def test_a_real_data_loader_outlives_the_signal_to_the_search(tmp_path):
    write(tmp_path, "train.py", WITH_A_DATA_LOADER)
    write(tmp_path, "job.sh", FORWARDING.format(f"{sys.executable} train.py"))
    line = [*CLI, "run", "--trials=1", "--minimize=y", "--", "bash", "job.sh", "{x~int(0,1)}"]

    with processes.Launched(line, tmp_path) as search:
        processes.wait_until((tmp_path / "up").exists)
        search.process.send_signal(signal.SIGTERM)

        assert search.wait() == 143, search.output
    assert (tmp_path / "saved").read_text() == "1"
