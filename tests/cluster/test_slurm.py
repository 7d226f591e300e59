"""The ways in which a job can ask Slurm for GPUs and cores. Run by `make test-cluster`.

Each node has 4 made-up GPUs, and 8 made-up cores of two hardware threads.
"""

import collections
import shlex
import shutil

import pytest
from harness.commands import write
from harness.hosts import OVER_TCP
from harness.probing import gpu_variables, gpus_of_trials, long_search, probe, probe_line, probed
from harness.processes import BIN, OPENMPI, run
from harness.slurm import Slurm, started_site

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("large-slurm")]
CORES = "Sockets=1 CoresPerSocket=8 ThreadsPerCore=2"
# No real CPU has such a number, so this machine's own layout does not matter.
FIRST_CPU = 10_000
NVIDIAS_AND_INTELS = ("CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
MADE_UP = {"FIRST_MADE_UP_CPU": str(FIRST_CPU)}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with started_site(tmp_path_factory, "large", CORES, gpus=4) as slurm:
        slurm.env |= OVER_TCP
        yield slurm


def in_a_job(slurm, folder, request, *options, has_made_up_cores=True, **settings):
    env = slurm.env | (MADE_UP if has_made_up_cores else {})
    under = slurm.hosts.on("node1", "salloc", *shlex.split(request))
    return probe(folder, *options, under=under, env=env, **settings)


def by_host(ranks):
    """On each host, every rank's GPU and its CPUs, in the order of the GPUs."""
    found = collections.defaultdict(list)
    for rank in ranks:
        [listed] = set(gpu_variables(rank).values())
        gpu = int(listed.split(",")[int(rank.env["LOCAL_RANK"])])
        found[rank.host].append((gpu, [cpu - FIRST_CPU for cpu in rank.cpus]))
        assert len(listed.split(",")) == int(rank.env["LOCAL_WORLD_SIZE"])
        assert rank.env["OMP_NUM_THREADS"] == str(len(rank.cpus))
    return {host: sorted(places) for host, places in found.items()}


def divided(gpus, each):
    return [(gpu, list(range(gpu * each, (gpu + 1) * each))) for gpu in range(gpus)]


@pytest.mark.parametrize(
    ("request_", "size", "expected"),
    [
        ("-N1 --gpus-per-node=4 --cpus-per-task=16", 1, {"node1": divided(4, 4)}),
        ("-N1 --ntasks-per-node=4 --gpus-per-task=1 -c2", 2, {"node1": divided(4, 2)}),
        ("-N2 --gpus=8 --cpus-per-gpu=2", 4, {"node1": divided(4, 2), "node2": divided(4, 2)}),
        ("-N2 --gpus=8 --exclusive", 8, {"node1": divided(4, 4), "node2": divided(4, 4)}),
        ("-n6 --gpus-per-task=1 -c2", 1, {"node1": divided(4, 2), "node2": divided(2, 2)}),
        ("-N1 --gres=gpu:2 -c8 --threads-per-core=1", 1, {"node1": divided(2, 8)}),
        ("-N1 --gpus=2 -c4 --hint=nomultithread", 1, {"node1": divided(2, 4)}),
    ],
)
def test_concurrent_trials_divide_what_the_job_was_given(site, tmp_path, request_, size, expected):
    slots = sum(map(len, expected.values()))

    ranks, output = in_a_job(site, tmp_path, request_, trials=slots // size, size=size)

    assert by_host(ranks) == expected
    assert all(rank.env["SLURM_CPUS_PER_TASK"] == str(len(rank.cpus)) for rank in ranks)
    assert all(tuple(gpu_variables(rank)) == NVIDIAS_AND_INTELS for rank in ranks)
    assert "[W " not in output


def test_a_trial_spans_hosts_that_have_unequal_numbers_of_gpus(site, tmp_path):
    """The last trial needs the GPUs that are left on two hosts, and the only one of the third."""
    request = "-N3 --gpus=9 --mincpus=4"

    ranks, _ = in_a_job(
        site, tmp_path, request, "--framework=mpi", trials=3, size=3, program=["--mpi"]
    )

    assert sorted(by_host(ranks).values(), key=len) == [divided(1, 4), divided(4, 1), divided(4, 1)]
    assert [rank.mpi for rank in ranks] == [[rank, 3] for rank in range(3)] * 3
    assert len({(rank.trial, rank.host) for rank in ranks}) == 5


@pytest.mark.parametrize("launcher", [BIN / "mpiexec", OPENMPI / "mpiexec"], ids=["mpich", "open"])
@pytest.mark.parametrize("size", [1, 2])
def test_mpiexec_on_unequal_hosts_gives_each_rank_its_own_gpu(site, tmp_path, launcher, size):
    options = ["--framework=mpi", f"--launcher={launcher}"]
    under = site.hosts.on("node3", "salloc", "-wnode[1-2]", "-n6", "--gpus-per-task=1", "-c2")
    env = site.env | MADE_UP

    ranks, _ = probe(tmp_path, *options, trials=6 // size, size=size, under=under, env=env)

    assert by_host(ranks) == {"node1": divided(4, 2), "node2": divided(2, 2)}


@pytest.mark.parametrize(("maker", "framework"), [("CUDA", "torch"), ("ROCR", "mpi")])
def test_a_list_that_the_user_has_narrowed_holds_on_each_node(site, tmp_path, maker, framework):
    # Slurm gives this step its variables as it does a batch script.
    step = ["srun", "--overlap", "--nodes=1", "--ntasks=1", "--gpus=4"]
    job = ["salloc", "-N2", "--gpus=8", "--mincpus=4", *step, "env", f"{maker}_VISIBLE_DEVICES=1,3"]
    under = site.hosts.on("node1", *job)

    ranks, output = probe(tmp_path, f"--framework={framework}", trials=4, under=under, env=site.env)

    assert "there are 4 slot(s)" in output
    given = sorted(gpu for trial in gpus_of_trials(ranks) for gpu in trial)
    assert given == [(f"node{n}", gpu) for n in "12" for gpu in "13"]


@pytest.mark.parametrize(
    ("listed", "code", "words"),
    [
        ("", 2, "CUDA_VISIBLE_DEVICES hides every GPU, but Slurm job"),
        ("3", 1, "keeps the search to GPU(s) 3, but on node2 Slurm gives it 0,1.\nLeave CUDA_"),
    ],
)
def test_a_list_that_cannot_hold_is_refused(site, tmp_path, listed, code, words):
    job = ["salloc", "-n6", "--gpus-per-task=1", "-c2", "env", f"CUDA_VISIBLE_DEVICES={listed}"]

    found, output = run(site.hosts.on("node1", *job, *long_search()), tmp_path, env=site.env)

    assert (found, words in output) == (code, True), output


def test_trials_that_share_a_gpu_have_cores_of_their_own(site, tmp_path):
    request = "-N1 --gpus=2 -c8"

    ranks, _ = in_a_job(site, tmp_path, request, "--trials-per-gpu=2", trials=4)

    assert by_host(ranks) == {"node1": [(n // 2, cpus) for n, cpus in divided(4, 2)]}


def test_trials_spread_over_unequal_hosts_before_they_share(site, tmp_path):
    request, options = "-n6 --gpus-per-task=1 -c2", ["--trials-per-gpu=2", "--framework=mpi"]

    ranks, _ = in_a_job(site, tmp_path, request, *options, trials=4, size=2)

    trials = gpus_of_trials(ranks)
    users = collections.Counter(gpu for trial in trials for gpu in trial)
    assert [len(set(trial)) for trial in trials] == [2] * 4
    assert sorted(users.values()) == [1, 1, 1, 1, 2, 2]


def test_sharing_is_refused_in_a_job_without_gpus(site, tmp_path):
    line = site.hosts.on("node1", "salloc", "-N1", *probe_line("--trials-per-gpu=2", trials=1))

    code, output = run(line, tmp_path, env=site.env)

    assert (code, "`--trials-per-gpu` is 2, but the allocation has no GPU" in output) == (2, True)


def test_steps_are_pinned_to_real_cores(site, tmp_path):
    request = "-N1 --ntasks=2 --gpus-per-task=1"

    ranks, _ = in_a_job(site, tmp_path, request, trials=2, has_made_up_cores=False)

    one, other = (set(rank.cpus) for rank in ranks)
    assert one and other and one.isdisjoint(other)


def test_a_site_that_sets_only_amds_variable(hosts, tmp_path, tmp_path_factory):
    with Slurm(hosts, tmp_path_factory.mktemp("slurm")) as slurm:
        slurm.start(gpu_flags="Flags=amd_gpu_env")

        ranks, _ = in_a_job(slurm, tmp_path, "-N1 --gpus=2 -c4", trials=2)

    assert by_host(ranks) == {"node1": divided(2, 2)}
    assert {name for rank in ranks for name in gpu_variables(rank)} == {"ROCR_VISIBLE_DEVICES"}


def submit(slurm, folder, *request, **settings):
    """Run a batch job to its end. Each of an array's tasks runs in a folder named for it."""
    line = shlex.join(["env", "-u", "OMP_NUM_THREADS", *probe_line(**settings)])
    own = '"task-$SLURM_ARRAY_TASK_ID"'
    # No task of an array starts its search before the other is running.
    wait = 'until [ -z "$SLURM_ARRAY_TASK_ID" ] || [ -d task-0 -a -d task-1 ]; do sleep 0.1; done'
    write(folder, "job.sh", f"#!/bin/sh\nmkdir {own}\n{wait}\ncd {own}\n{line} > output 2>&1\n")
    argv = slurm.hosts.on("node1", "sbatch", "--wait", "--time=5", *request, "job.sh")
    code, output = run(argv, folder, env=slurm.env | MADE_UP)
    outputs = {path.parent: path.read_text() for path in sorted(folder.glob("task-*/output"))}
    assert code == 0, (output, outputs)
    return [(probed(task, output), output) for task, output in outputs.items()]


def test_each_task_of_an_array_keeps_to_its_own_node(site, tmp_path):
    tasks = submit(site, tmp_path, "--array=0-1", "--gpus=3", "--cpus-per-task=6", trials=3)

    assert [by_host(ranks) for ranks, _ in tasks] == [{f"node{n}": divided(3, 2)} for n in (1, 2)]


def test_a_heterogeneous_job_says_which_component_it_uses(site, tmp_path):
    request = ["--gpus=2", "--cpus-per-task=4", ":", "--nodes=2", "--gpus-per-node=1"]

    [(ranks, output)] = submit(site, tmp_path, *request, trials=2)

    [(host, places)] = by_host(ranks).items()
    assert places == divided(2, 2)
    assert f"uses only the component that runs the script, on {host}." in output


@pytest.fixture
def without_slurms_commands(tmp_path):
    """The words that start a program on a PATH like a container's."""
    (folder := tmp_path / "bin").mkdir()
    (folder / "env").symlink_to(shutil.which("env"))
    return ["env", f"PATH={BIN}:{folder}"]


@pytest.mark.parametrize("framework", ["torch", "mpi"])
def test_a_job_of_one_node_needs_no_slurm_commands(
    site, tmp_path, without_slurms_commands, framework
):
    step = site.hosts.on("node1", "srun", "--nodelist=node2", "--gpus=2", *without_slurms_commands)

    ranks, _ = probe(tmp_path, f"--framework={framework}", trials=2, under=step, env=site.env)

    given = sorted((rank.host, *gpu_variables(rank).items()) for rank in ranks)
    assert given == [("node2", *((name, gpu) for name in NVIDIAS_AND_INTELS)) for gpu in "01"]
    assert set(ranks[0].cpus).isdisjoint(ranks[1].cpus)


@pytest.mark.parametrize("request_", ["--nodes=2", "--nodelist=node2"])
def test_other_nodes_than_the_drivers_need_them(site, tmp_path, without_slurms_commands, request_):
    line = ["salloc", request_, *without_slurms_commands, *probe_line(trials=1)]

    code, output = run(site.hosts.on("node1", *line), tmp_path, env=site.env)

    assert (code, "`scontrol` is not on the PATH" in output) == (2, True), output


@pytest.mark.parametrize(
    ("request_", "options"),
    [
        ("--gpus-per-node=2 -c4", "--hosts=node[1-2]:2"),
        ("--ntasks-per-node=2 --gpus-per-task=1 -c2", "--hosts=node[1-2]:2"),
        ("--gpus-per-node=2 -c4", f"--launcher={OPENMPI}/mpiexec"),
        ("--gpus-per-node=2 -c4", "--hosts=node[1-2]:2 --launcher=srun"),
    ],
    ids=["hosts", "hosts-gpus-per-task", "open-mpi", "hosts-srun"],
)
def test_other_launchers_and_listed_hosts_run_several_trials_on_each(
    site, tmp_path, request_, options
):
    # The driver is on neither node, as under `salloc` on a login node.
    under = site.hosts.on("node3", "salloc", "--nodelist=node[1-2]", *request_.split())
    env = site.env | MADE_UP

    ranks, _ = probe(tmp_path, "--framework=mpi", *options.split(), trials=4, under=under, env=env)

    assert by_host(ranks) == {"node1": divided(2, 2), "node2": divided(2, 2)}
