"""Grid Engine, which is real here, and PBS and LSF, of which only the lists of hosts are."""

import re
import shlex

import pytest
from harness import processes
from harness.commands import trials_in, write, write_program
from harness.hosts import OVER_TCP
from harness.jobs import states
from harness.probing import gpu_variables, long_search, probe, probe_line, probed

from optuna_mn import Cluster
from optuna_mn._cluster.sites import choice

LISTS = {
    "PBS_NODEFILE": "node1\nnode1\nnode2\nnode2\nnode2\n",
    "PE_HOSTFILE": "node1 2 a.q@node1 UNDEFINED\nnode2 1 a.q@node2 0,0\nnode2 2 b.q@node2 <NULL>\n",
    "LSB_MCPU_HOSTS": "node1 2 node2 3 ",
}


def of_a_job(variable, folder, text=None):
    text = LISTS[variable] if text is None else text
    if variable == "LSB_MCPU_HOSTS":
        return {variable: text}
    (folder / variable).write_text(text)
    return {variable: str(folder / variable)}


@pytest.fixture
def slots_under(monkeypatch):
    def discover(env, framework="mpi", **arguments):
        for name, value in ({"CUDA_VISIBLE_DEVICES": ""} | env).items():
            monkeypatch.setenv(name, value)
        return choice.discover(Cluster(framework, **arguments)).slots

    return discover


@pytest.mark.parametrize("variable", LISTS)
@pytest.mark.parametrize(
    ("gpus", "arguments", "slots"),
    [
        ("", {}, {"node1": 2, "node2": 3}),
        ("0,1,2,3", {}, {"node1": 4, "node2": 4}),
        ("0", {"ranks": 4}, {"node1": 2, "node2": 2}),
        ("", {"ranks": 8}, {"node1": 4, "node2": 4}),
        ("", {"hosts": "other:7"}, {"other": 7}),
    ],
)
def test_slots_are_the_drivers_gpus_or_the_schedulers_count(
    slots_under, tmp_path, variable, gpus, arguments, slots
):
    env = of_a_job(variable, tmp_path) | {"CUDA_VISIBLE_DEVICES": gpus}

    assert slots_under(env, **arguments) == slots


def test_the_first_scheduler_that_is_present_counts(slots_under, tmp_path):
    env = {}
    for variable, text in [
        ("LSB_MCPU_HOSTS", "c 1"),
        ("PE_HOSTFILE", "b 1"),
        ("PBS_NODEFILE", "a"),
    ]:
        env |= of_a_job(variable, tmp_path, text)

        assert slots_under(env) == {text[0]: 1}


@pytest.mark.parametrize(
    ("variable", "text", "message"),
    [
        ("PBS_NODEFILE", "\n", "PBS_NODEFILE names no host"),
        ("PE_HOSTFILE", "a 1 q\nb two q\n", "Line 2 of the host file"),
        ("LSB_MCPU_HOSTS", "a 1 b", "must hold names and counts"),
    ],
)
def test_a_list_that_cannot_be_read_is_refused(slots_under, tmp_path, variable, text, message):
    with pytest.raises(ValueError, match=message):
        slots_under(of_a_job(variable, tmp_path, text))


def with_program(folder, name, body, env=processes.ENV):
    write_program(folder, name, body)
    return env | {"PATH": f"{folder}:{env['PATH']}"}


# Each gives a host the job's own GPUs there. As the real one, the first starts no shell, and
# passes on neither variables nor input.
_START = 'host=$1; shift; exec {enter} "$host" env'
_GPUS = "CUDA_VISIBLE_DEVICES=0,1"
REMOTE_SHELLS = {
    "PBS_NODEFILE": ("pbs_tmrsh", f'{_START} -i HOME=$PWD PATH=/usr/bin {_GPUS} "$@" </dev/null'),
    "LSB_MCPU_HOSTS": ("blaunch", f'[ $1 = -n ] && shift; {_START} {_GPUS} sh -c "$*"'),
}


@pytest.mark.cluster
@pytest.mark.parametrize("variable", REMOTE_SHELLS)
@pytest.mark.parametrize(
    "options",
    [["--framework=torch"], ["--framework=mpi", f"--launcher={processes.OPENMPI}/mpiexec"]],
    ids=["mpich", "open-mpi"],
)
def test_the_schedulers_own_program_starts_the_ranks_on_the_jobs_gpus(
    hosts, tmp_path, variable, options
):
    name, body = REMOTE_SHELLS[variable]
    env = with_program(tmp_path, name, body.format(enter=hosts.on("")[0]))
    env |= of_a_job(variable, tmp_path) | {"CUDA_VISIBLE_DEVICES": "2,3"}

    ranks, _ = probe(tmp_path, *options, trials=4, under=hosts.on("node1"), env=env)

    given = sorted((rank.host, *gpu_variables(rank).values()) for rank in ranks)
    assert given == [("node1", "2"), ("node1", "3"), ("node2", "0"), ("node2", "1")]


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("variable", "launcher"), [("PBS_NODEFILE", "mpiexec"), ("LSB_MCPU_HOSTS", "ssh")]
)
def test_ssh_will_do_only_if_the_job_has_all_gpus_of_its_hosts(
    hosts, sshd, tmp_path, variable, launcher
):
    env = with_program(tmp_path, "nvidia-smi", "seq 0 1", sshd.env | of_a_job(variable, tmp_path))
    shared = long_search(f"--launcher={launcher}", "--storage=shared.journal")

    code, output = processes.run(
        hosts.on("node1", *shared), tmp_path, env=env | {"CUDA_VISIBLE_DEVICES": "1"}
    )
    ranks, _ = probe(tmp_path, f"--launcher={launcher}", trials=4, under=hosts.on("node1"), env=env)

    assert (code, (tmp_path / "on-node2").exists()) == (1, False), output
    assert "The job has 1 GPU(s) on each host, but node2 was reached by ssh" in output
    assert f"Put `{REMOTE_SHELLS[variable][0]}` on the PATH" in output
    given = sorted((rank.host, *gpu_variables(rank).values()) for rank in ranks)
    assert given == [(host, gpu) for host in ("node1", "node2") for gpu in "01"]


@pytest.mark.cluster
@pytest.mark.parametrize("framework", ["torch", "mpi"])
def test_a_listed_host_with_too_few_gpus_is_refused_though_another_works(
    hosts, sshd, tmp_path, framework
):
    late = f"until [ -e {tmp_path}/on-node1 ] || [ $((i += 1)) = 80 ]; do sleep 0.1; done"
    tool = f"[ $(hostname) = node2 ] && {{ {late}; exec echo 0; }}; seq 0 1"
    line = long_search("--hosts=node[1-2]:2", f"--framework={framework}")

    env = with_program(tmp_path, "nvidia-smi", tool, sshd.env)
    code, output = processes.run(hosts.on("node1", *line), tmp_path, env=env)

    assert (code, (tmp_path / "on-node2").exists()) == (1, False), output
    assert re.search(r"node2 has 1 GPU\(s\).*\nCorrect the number for node2 in `", output), output
    assert set(states(trials_in(tmp_path))) <= {"COMPLETE"}


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("mpi", r"--hosts 127\.0\.0\.2,127\.0\.0\.3 --ppn 2 --cpu-bind none -n 4 "),
        ("torch", r"--hosts 127\.0\.0\.[23] --ppn 1 --cpu-bind none -n 1 .* agent "),
    ],
)
def test_the_mpiexec_of_pals_gets_its_own_options(tmp_path, framework, options):
    version = '[ $1 = --version ] && exec echo "mpiexec version 1.8.0 revision 0"'
    write_program(tmp_path, "mpiexec", f"{version}\nexit 1")
    env = of_a_job("PBS_NODEFILE", tmp_path, "127.0.0.2\n127.0.0.3\n" * 2)

    line = probe_line("--launcher=./mpiexec", f"--framework={framework}", trials=1, size=4)
    _, output = processes.run(line, tmp_path, env=env)

    assert re.search(f"mpiexec {options}", output), output


@pytest.mark.cluster
def test_a_job_of_grid_engine_uses_all_its_hosts(grid_engine, tmp_path):
    line = probe_line("--framework=mpi", trials=3, size=2, program=["--mpi"])
    write(tmp_path, "job.sh", f"PATH={processes.ENV['PATH']} exec {shlex.join(line)}\n")
    submit = ["qsub", "-sync", "y", "-cwd", "-V", "-j", "y", "-o", "output", "-l", "h_rt=180"]
    argv = grid_engine.hosts.on("node1", *submit, "-pe", "mpi", 6, "job.sh")

    code, said = processes.run(argv, tmp_path, env=grid_engine.env | OVER_TCP)

    output = (tmp_path / "output").read_text()
    assert code == 0, said + output
    ranks = probed(tmp_path, output)
    assert sorted(rank.host for rank in ranks) == [f"node{n}" for n in (1, 1, 2, 2, 3, 3)]
    first_line = output.splitlines()[1]
    assert "Under Grid Engine, there are 6 slot(s) on " in first_line and "node3:2" in first_line
    assert first_line.endswith(f"Logs go to {next(tmp_path.glob('optuna-mn-logs/*'))}")
    assert [rank.mpi for rank in ranks] == [[0, 2], [1, 2]] * 3
    places = [(rank.host, cpu) for rank in ranks for cpu in rank.cpus]
    assert len(set(places)) == len(places)


def test_the_log_names_the_first_of_many_hosts():
    line = choice.discover(Cluster("mpi", hosts="n[1-100]:8")).describe()

    assert line.startswith("Under no scheduler, there are 800 slot(s) on n1:8, n2:8, ")
    assert line.endswith(", n16:8 and 84 more hosts.")
