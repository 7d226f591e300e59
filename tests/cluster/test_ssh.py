"""Starting torch's workers over a real sshd, with no MPI. Run by `make test-cluster`."""

import signal
import sys

import psutil
import pytest
from harness import processes
from harness.commands import CLI, failure_of, trials_in, write
from harness.jobs import states
from harness.probing import gpu_variables, probe, probe_line
from harness.processes import wait_until

from optuna_mn._cluster.wire import tcp

pytestmark = pytest.mark.cluster


def test_trials_on_this_host_and_on_others_have_their_own_gpus_and_cores(hosts, sshd, tmp_path):
    (tmp_path / "machines").write_text("node1 slots=2\nnode2 slots=2\n")
    options, env = ["--hosts=machines", "--launcher=ssh"], {"ROCR_VISIBLE_DEVICES": "4,6"}

    ranks, _ = probe(tmp_path, *options, trials=4, under=hosts.on("node1"), env=sshd.env | env)

    given = sorted((rank.host, *gpu_variables(rank).values()) for rank in ranks)
    assert given == [(host, gpu) for host in ("node1", "node2") for gpu in "46"]
    places = [(rank.host, cpu) for rank in ranks for cpu in rank.cpus]
    assert len(set(places)) == len(places)
    logins = [server.output.count("Accepted publickey") for server in sshd.servers.values()]
    assert logins == [0, 1, 0]


def test_the_key_is_in_no_command_line_and_a_frozen_supervisor_is_killed(hosts, sshd, tmp_path):
    write(
        tmp_path, "train.sh", "[ $1 = 0 ] && { sleep 600 & echo $PPID > up-$RANK; wait; }; echo y=1"
    )
    options = ["--hosts=node[2-3]:1", "--launcher=ssh", "--ranks-per-trial=2", "--trials=1"]
    options.append("--metric-rank=0")
    line = [*CLI, "run", *options, "--minimize=y", "sh", "train.sh", "{trial}", "{x~int(0,9)}"]

    with processes.Launched(hosts.on("node1", *line), tmp_path, sshd.env) as search:
        marks = [tmp_path / f"up-{rank}" for rank in range(2)]
        wait_until(lambda: all(mark.exists() and mark.read_text() for mark in marks))
        supervisors = [psutil.Process(int(mark.read_text())) for mark in marks]
        key = supervisors[0].environ()[tcp.KEY_VARIABLE]
        lines = [" ".join(each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"])]
        supervisors[1].send_signal(signal.SIGSTOP)
        supervisors[0].children()[0].kill()
        assert search.wait() == 0, search.output

    assert any(each.endswith("remote.py") and sys.executable in each for each in lines)
    assert [each for each in lines if key in each] == []
    trials = trials_in(tmp_path)
    assert states(trials) == ["FAIL", "COMPLETE"]
    assert (
        "rank 0 (host node2) of trial 0 was killed by SIGKILL" in failure_of(trials[0])["message"]
    )


@pytest.mark.parametrize("option", ["--launcher=ssh", "--framework=mpi"])
def test_more_trials_start_on_a_host_than_sshd_lets_log_in_at_once(hosts, sshd, tmp_path, option):
    options = ["--hosts=node2:24", option]

    ranks, _ = probe(tmp_path, *options, trials=24, under=hosts.on("node1"), env=sshd.env)

    assert [rank.host for rank in ranks] == ["node2"] * 24
    assert "MaxStartups" not in sshd.servers["node2"].output


def test_a_host_whose_key_is_unknown_is_refused_with_the_cause(hosts, sshd, tmp_path):
    sshd.known_hosts.write_text("")
    line = probe_line("--hosts=node2:1", "--launcher=ssh", trials=1)

    code, output = processes.run(hosts.on("node1", *line), tmp_path, env=sshd.env)

    assert (code, trials_in(tmp_path)) == (1, [])
    assert "could not start on node2. The launcher exited.\nSsh does not know this host" in output
