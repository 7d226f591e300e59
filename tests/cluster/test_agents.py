"""The agent that starts a host's ranks for "torch": its faults, and what its ranks see of it."""

import os
import re
import signal
import sys

import psutil
import pytest
from harness import processes
from harness.commands import CLI, drive, failure_of, write
from harness.hosts import OVER_TCP
from harness.probing import launcher_options, probe
from harness.processes import BIN, OPENMPI, wait_until

from optuna_mn import _host_names
from optuna_mn._cluster.driver import agents
from optuna_mn._cluster.objective import attempt
from optuna_mn._log import logger
from optuna_mn._search.policy import blame

# A command's parent is its supervisor, and that one's is the agent.
AGENT = "$(cut -d' ' -f4 /proc/$PPID/stat)"
OF_ONE_LAUNCH = r"(JOB|STEP)_?ID$|_PID$|_PORT$|SUBMIT_DIR|STEP_NODELIST"


@pytest.mark.parametrize(
    "how", ["here", *(pytest.param(each, marks=pytest.mark.cluster) for each in ("ssh", "srun"))]
)
def test_a_frozen_rank_a_dead_agent_and_a_frozen_agent_are_each_got_over(request, launcher, how):
    def script(me):
        def objective(trial, comm):
            agent = psutil.Process().parent().parent()
            me.note(agent.pid)
            if me.rank == 1 and trial.number == 0:
                os.kill(os.getpid(), signal.SIGSTOP)
            if me.rank == 1 and trial.number == 1:
                agent.kill()
                me.block()
            if me.rank == 1 and trial.number == 2:
                agent.suspend()
            return me.sum(1, comm)

        def shorten_the_wait(study, trial):
            agents.TIME_TO_ANSWER = 5 if trial.number == 2 else 60

        def restore_it(record):
            agents.TIME_TO_ANSWER = 60 if "frozen for" in record.msg else agents.TIME_TO_ANSWER
            return True

        blame.FIRST_REST, attempt.TIME_TO_GIVE_UP = 1, 2
        logger.addFilter(restore_it)
        study = me.study(comm=me.cluster(reuse_workers=False, **arguments), max_retries=0)
        study.optimize(
            objective, 4, stall_timeout=8, failure_timeout=0, callbacks=[shorten_the_wait]
        )

    arguments, options, host = {}, {}, os.uname().nodename
    if how != "here":
        hosts, site = request.getfixturevalue("hosts"), {"ssh": "sshd", "srun": "slurm"}[how]
        prefix = ["salloc", "--nodes=2"] if how == "srun" else []
        arguments = {"ranks": None, "hosts": "node[1-2]:1", "launcher": how}
        options["env"], host = OVER_TCP | request.getfixturevalue(site).env, "node2"
        options["argv"] = lambda *line: hosts.on("node1", *prefix, sys.executable, *line)

    job = launcher("cluster-torch").to_the_end(script, 2, **options)

    assert (job.value, job.states) == (None, ["FAIL", "FAIL", "COMPLETE", "COMPLETE"]), job.output
    assert job.failure(0)["type"] == "TrialTimeoutError"
    assert (job.failure(1)["host"], job.failure(1)["interrupted"]) == (host, True)
    assert "is lost: its host has an agent that has died." in job.failure(1)["message"]
    assert f"No trial starts on {host} for 1 s. It has an agent that has died." in job.output
    assert f"No trial starts on {host} for 1 s. It has an agent that has been frozen" in job.output
    first, same, second, third = job.notes[1]
    assert (same, len({first, second, third})) == (first, 3)
    assert how == "here" or len(set(job.notes[0])) == 1


def test_what_a_killed_supervisor_leaves_is_ended_but_not_a_wrappers_helper(tmp_path):
    write(
        tmp_path, "enter.sh", 'tail --pid $$ -f /dev/null >log 2>&1 & echo $! >> helper; exec "$@"'
    )
    _, trials = drive(
        tmp_path,
        """
        first = "setsid sleep 600 & echo $! > left; kill -KILL $PPID; wait"
        others = [f"[ -e /proc/$(cat {name}) ]; echo y=$?" for name in ("left", "helper")]
        cluster = optuna_mn.Cluster("torch", ranks=1, launcher_args=["sh", "enter.sh"])
        url = "sqlite:///optuna-mn.db"
        study = optuna_mn.create_study(storage=url, comm=cluster, max_retries=0)
        study.optimize(Command(scripts(first, *others), metric="y"), 3)
        """,
    )

    assert [trial.value for trial in trials] == [None, 1, 0]
    assert len((tmp_path / "helper").read_text().split()) == 1


def test_a_signal_to_the_agent_reaches_its_ranks_and_one_to_a_rank_reaches_no_other(tmp_path):
    _, trials = drive(
        tmp_path,
        f"""
        waiting = "trap 'echo >> saved; exit' TERM; touch up; sleep 600 & wait"
        own_group = "until [ -e up ]; do sleep 0.1; done; kill -KILL 0"
        its_agent = "[ -e saved ] || kill {AGENT}; sleep 600"
        study = make_study(ranks=2, ranks_per_trial=1, max_retries=0)
        study.optimize(Command(scripts(waiting, own_group, its_agent), metric="y"), 3)
        """,
    )

    causes = [failure_of(trial)["message"] for trial in trials]
    assert ["killed by SIGTERM" in cause for cause in causes] == [True, False, True]
    assert (tmp_path / "saved").read_text() == "\n"


@pytest.mark.parametrize("ending", ["as usual", "by SIGKILL"])
def test_no_frozen_process_outlives_the_driver(tmp_path, ending):
    frozen = "$PPID; touch up; sleep 600" if ending == "by SIGKILL" else AGENT
    write(tmp_path, "train.sh", f"kill -STOP {frozen}; echo y=1")
    line = [
        *CLI,
        "run",
        "--ranks=1",
        "--trials=1",
        "--minimize=y",
        "sh",
        "train.sh",
        "{x~int(0,9)}",
    ]

    with processes.Launched(line, tmp_path) as search:
        if ending == "by SIGKILL":
            wait_until((tmp_path / "up").exists)
            search.process.kill()

        # This fails if any of its processes is still there five seconds after it.
        assert search.wait() == (-signal.SIGKILL if ending == "by SIGKILL" else 0), search.output


@pytest.mark.parametrize(
    "mpiexec", [BIN / "mpiexec", pytest.param(OPENMPI / "mpiexec", marks=pytest.mark.extended)]
)
def test_ranks_do_not_take_themselves_for_their_agents_mpi_job(tmp_path, mpiexec):
    options, own = ["--ranks=2", f"--launcher={mpiexec}"], {"PMI_NO_FORK": "1"}

    ranks, _ = probe(tmp_path, *options, trials=1, size=2, env=own, program=["--mpi"])

    assert [rank.mpi for rank in ranks] == [[0, 1]] * 2
    for rank in ranks:
        of_mpi = {name for name in rank.env if name.startswith(("PMI", "OMPI", "MPI"))}
        assert of_mpi == {*own, *(name for name in processes.ENV if name.startswith("OMPI"))}


@pytest.mark.cluster
@pytest.mark.parametrize(("nodes", "size"), [(2, 4), (1, 2)])
def test_a_rank_has_slurms_variables_of_a_step_of_its_trials_size(
    hosts, slurm, tmp_path, nodes, size
):
    seen = []
    for name, arguments in {"agents": [], "step": ["--distribution=block"]}.items():
        (folder := tmp_path / name).mkdir()
        under = hosts.on("node1", "salloc", f"--nodes={nodes}", "--gpus-per-node=2")
        options = launcher_options(arguments)
        ranks, _ = probe(folder, *options, trials=1, size=size, under=under, env=slurm.env)
        steps = {rank.env["SLURM_STEP_ID"] for rank in ranks}
        assert len(steps) == (nodes if name == "agents" else 1)
        seen.append(
            [{k: v for k, v in rank.env.items() if k.startswith("SLURM")} for rank in ranks]
        )

    differing = {k for a, b in zip(*seen, strict=True) for k in a | b if a.get(k) != b.get(k)}
    assert {name for name in differing if not re.search(OF_ONE_LAUNCH, name)} == set()
    assert {tuple(_host_names.expand(env["SLURM_STEP_NODELIST"])) for env in seen[0]} == {
        ("node1", "node2")[:nodes]
    }
    assert [env["SLURM_PROCID"] for env in seen[0]] == list(map(str, range(size)))
