"""How `world()` finds the job's other ranks, whatever started them."""

import os
import pty
import socket
import sys

import pytest
from harness import processes
from harness.postgres import free_port
from harness.processes import BIN, Launched, wait_until

from optuna_mn._comm import launcher

SAY_RANK = "import optuna_mn.torch as t; w = t.world(); print(f'rank {w.rank} of {w.size}\\n')"
STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
SHELL = STEP | {"SLURM_PTY_PORT": "4000"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"SLURM_NTASKS": "4", "PMIX_MCA_gds": "hash"}, None),
        ({"PMI_PORT": "localhost:1", "PMI_ID": "2"}, (launcher.UNKNOWN, 2, 3)),
        ({"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "4"}, (launcher.UNKNOWN, 0, 4)),
        ({"JSM_NAMESPACE_RANK": "1", "JSM_NAMESPACE_SIZE": "6"}, (launcher.UNKNOWN, 1, 6)),
        ({"PMIX_RANK": "0"}, (launcher.UNKNOWN, 0, 1)),
        ({"PMI_FD": "5"}, (launcher.UNKNOWN, 0, 1)),
        (STEP | {"PMIX_RANK": "0", "PALS_RANKID": "0"}, ("srun", 0, 4)),
        (STEP | {"PMI_ID": "5", "MPI_LOCALRANKID": "1"}, (launcher.UNKNOWN, 5, 6)),
        (SHELL | {"PMI_RANK": "0", "PMI_SIZE": "4"}, None),
        (SHELL | {"SLURM_PROCID": "1"}, ("srun", 1, 4)),
        (SHELL | {"SLURM_TASK_PID": str(os.getpid())}, ("srun", 0, 4)),
        (SHELL | {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1"}, ("mpiexec", 1, 2)),
    ],
)
def test_the_innermost_launcher_counts(monkeypatch, env, expected):
    monkeypatch.setattr(os, "environ", env)

    assert launcher.detect() == expected


@pytest.mark.parametrize(("flags", "expected"), [("-ic", "None"), ("-c", "size=4")])
def test_only_a_command_of_an_interactive_shell_under_srun_is_alone(flags, expected):
    detect = f"import runpy; print(runpy.run_path('{launcher.__file__}')['detect']())"
    line = f'export SLURM_TASK_PID=$$; {sys.executable} -c "{detect}"; exit'

    shell, terminal = pty.fork()
    if shell == 0:
        os.execvpe("timeout", ["timeout", "--foreground", "60", "sh", flags, line], SHELL)
    with open(terminal, "rb", buffering=0) as screen:
        said = screen.readline().decode()
        os.waitpid(shell, 0)

    assert expected in said


def test_under_an_unknown_process_manager_mpi_is_asked(tmp_path):
    line = [BIN / "mpiexec", "-pmi-port", "-n", 2, sys.executable, "-c", SAY_RANK]

    code, output = processes.run(line, tmp_path)

    assert code == 0, output
    assert "rank 0 of 2" in output
    assert "rank 1 of 2" in output


@pytest.mark.extended
@pytest.mark.parametrize(
    ("env", "words"),
    [
        (SHELL, "rank 0 of 1"),
        ({"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "4"}, "started at least 4 processes, but MPI"),
        ({"PALS_RANKID": "0", "MPI4PY_LIBMPI": "absent.so"}, "only MPI can say where"),
    ],
)
def test_world_never_runs_one_of_several_processes_alone(tmp_path, env, words):
    code, output = processes.run([sys.executable, "-c", SAY_RANK], tmp_path, env=env)

    assert words in output
    assert (code == 0) == (env is SHELL)


@pytest.mark.extended
def test_a_slow_join_is_logged_and_listens_on_loopback_only(tmp_path):
    script = f"from optuna_mn._comm import slow_join; slow_join.SECONDS = 0.1; {SAY_RANK}"
    # A port that is reserved for the job, as a supervisor would keep it.
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("", 0))
        port = reservation.getsockname()[1]
        env = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": str(port)}
        env["MASTER_ADDR"] = socket.gethostname()
        with Launched([sys.executable, "-c", script], tmp_path, env | {"RANK": "0"}) as first:
            wait_until(lambda: "Rank 0 has waited 0.1 s for all 2 ranks" in first.output)
            [process] = first.survivors()
            listening = wait_until(
                lambda: [c.laddr for c in process.net_connections() if c.status == "LISTEN"]
            )
            second = processes.run(
                [sys.executable, "-c", script], tmp_path, env=env | {"RANK": "1"}
            )

            assert (first.wait(), second[0]) == (0, 0), first.output + second[1]
    assert listening == [("127.0.0.1", port)]


def test_a_slow_first_meeting_over_mpi_is_logged(mpich):
    def script(me):
        import optuna_mn
        from optuna_mn._comm import slow_join

        comm = me.comm.Dup()
        if me.rank == 1:
            wait_until(lambda: "has waited" in (me.folder / "output").read_text())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(slow_join, "SECONDS", 0.1)
            return optuna_mn.mean(me.rank, comm)

    job = mpich(script, 2)

    assert job.value == 0.5
    assert "Rank 0 has waited 0.1 s for all 2 ranks" in job.output


RESTARTED = """
import os, pathlib, signal, time
import optuna_mn, optuna_mn.torch

is_first_attempt = not os.path.exists("killed")
world = optuna_mn.torch.world()
optuna_mn.mean(0, world)
if is_first_attempt:
    if world.rank == 1:
        pathlib.Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(100)
restart = os.environ["TORCHELASTIC_RESTART_COUNT"]
print(f"restart {restart} gives {optuna_mn.mean(world.rank, world)}")
"""


@pytest.mark.extended
def test_a_job_restarts_although_its_agents_count_restarts_differently(tmp_path):
    (tmp_path / "tune.py").write_text(RESTARTED)
    line = [BIN / "torchrun", "--nnodes=2", "--max-restarts=1", "--local-addr=127.0.0.1"]
    line += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "tune.py"]

    with Launched(line, tmp_path) as one, Launched(line, tmp_path) as other:
        assert (one.wait(), other.wait()) == (0, 0), one.output + other.output

    assert "restart 0 gives 0.5" in one.output + other.output
    assert "restart 1 gives 0.5" in one.output + other.output
