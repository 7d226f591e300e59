"""Who can reach a torch trial's store and sockets, and what they can do there."""

import os
import pickle
import sys

import pytest
from harness import processes
from harness.commands import CLI, trials_in, write
from harness.hosts import ADDRESSES, OVER_TCP
from harness.processes import BIN

import optuna_mn

KINDS = ["torch", pytest.param("cluster-torch", marks=pytest.mark.extended)]


class Forged:
    """Unpickling it makes a folder."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("kind", KINDS)
def test_a_message_that_no_rank_has_signed_is_dropped_unread(launcher, kind):
    forged = pickle.dumps(Forged())

    def script(me):
        def objective(trial, comm):
            from optuna_mn._comm import transport_for

            mailbox = transport_for(comm).mailbox
            store, rank = mailbox._store, trial.rank
            # The last has a true signature, but for another place in the store.
            for signature in (b"", bytes(32), mailbox._signer.signature(forged, f"{rank}/0")):
                key = f"{rank}/{store.add(f'{rank}/count', 1)}"
                store.set(key, signature + forged)
                processes.wait_until(lambda key=key: not store.check([key]))
            return optuna_mn.mean(1, comm)

        me.study().optimize(objective, 1)

    job = launcher(kind).to_the_end(script, 2)

    assert (job.value, job.states) == (None, ["COMPLETE"])
    assert not (job.folder / "unpickled").exists()
    logs = "".join(path.read_text() for path in job.folder.glob("optuna-mn-logs/*/*/*.log"))
    assert (job.output + logs).count("is from no rank of this job") == 2


@pytest.mark.parametrize("call", ["broadcast", "allgather", "gather"])
def test_what_is_changed_on_its_way_over_gloo_is_refused(torchrun, call):
    def script(me):
        from optuna_mn._comm import PeerLost, transport_for

        job = transport_for(me.comm)
        receive = job._broadcast_into

        def changing(buffer):
            receive(buffer)
            if me.rank == 1 and (at := bytes(buffer).find(b"genuine")) >= 0:
                buffer[at : at + 7] = b"changed"

        calls = {"gather": lambda data: optuna_mn.gather([data], me.comm)}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(job, "_broadcast_into", changing)
            try:
                (calls.get(call) or getattr(job, call))(b"genuine")
            except PeerLost as error:
                return "no rank of its job has signed" in str(error)

    assert torchrun(script, 2).values == [None, True]


@pytest.mark.extended
def test_ranks_with_different_secrets_are_told_so(tmp_path):
    line = (
        f"OPTUNA_MN_SECRET=$RANK exec {sys.executable} -c 'import optuna_mn.torch as t; t.world()'"
    )

    code, output = processes.run(
        processes.command("torchrun", 2, "--no-python", "sh", "-c", line), tmp_path
    )

    assert code != 0
    assert "Give OPTUNA_MN_SECRET the same value on every rank" in output


LISTENING = """
    import sys
    import psutil, torch, optuna_mn, optuna_mn.torch

    def objective(trial, comm):
        group = torch.distributed.new_group() if trial.world_size > 1 else None
        if trial.number == 0:
            raise MemoryError
        sockets = psutil.Process().net_connections("tcp")
        own = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
        trial.set_user_attr("addresses", optuna_mn.gather(own, comm))
        return 0

    is_cluster = sys.argv[1] == "cluster"
    comm = optuna_mn.Cluster("torch", ranks=2) if is_cluster else optuna_mn.torch.world()
    study = optuna_mn.create_study(comm=comm)
    study.optimize(objective, 2, catch=MemoryError)
    if study.rank == 0:
        print("It listens on", set(study.best_trial.user_attrs["addresses"]))
"""


@pytest.mark.cluster
@pytest.mark.parametrize("kind", ["cluster", "torchrun", "alone"])
def test_a_trial_on_one_host_listens_on_loopback_only(hosts, tmp_path, kind):
    write(tmp_path, "tune.py", LISTENING)
    line = processes.command(kind.replace("cluster", "alone"), 2, "tune.py", kind)

    # This host's name resolves to its address on the network, which gloo would listen on.
    code, output = processes.run(hosts.on("node1", *line), tmp_path)

    assert code == 0, output
    assert "It listens on {'127.0.0.1'}" in output


ACROSS_HOSTS = """
    import os, sys, torch, optuna_mn, optuna_mn.torch

    def objective(trial, comm):
        if (trial.number, trial.rank) == (0, 1):
            raise MemoryError
        torch.distributed.all_reduce(total := torch.ones(1), group=torch.distributed.new_group())
        return total.item()

    if sys.argv[1] == "job":
        comm = optuna_mn.torch.world()
    elif sys.argv[1] == "own-group":
        # Only its own connections are told the interface, as NCCL's find it by themselves.
        os.environ["GLOO_SOCKET_IFNAME"] = "link0"
        torch.distributed.init_process_group("gloo")
        del os.environ["GLOO_SOCKET_IFNAME"]
        comm = torch.distributed.group.WORLD
    else:
        comm = optuna_mn.Cluster("torch", hosts="node[1-2]:1", launcher=sys.argv[1])
    study = optuna_mn.create_study(comm=comm)
    study.optimize(objective, 2, catch=MemoryError)
    print(f"The ranks are {study.best_value}")
    if sys.argv[1] == "own-group":
        torch.distributed.destroy_process_group()
"""


@pytest.fixture
def debian_hosts(hosts):
    hosts.name_themselves("127.0.1.1")
    yield hosts
    hosts.name_themselves(None)


@pytest.mark.cluster
@pytest.mark.parametrize("how", ["mpiexec", "srun", "a Cluster by ssh", "a Cluster by srun"])
def test_hosts_whose_own_names_resolve_to_loopback(debian_hosts, request, tmp_path, how):
    write(tmp_path, "tune.py", ACROSS_HOSTS)
    env = OVER_TCP | request.getfixturevalue("slurm" if "srun" in how else "sshd").env
    script = [sys.executable, "tune.py", how.rpartition(" by ")[2] if " by " in how else "job"]
    before = {
        "mpiexec": [BIN / "mpiexec", "-hosts", "node1,node2", "-n", 2],
        "srun": ["srun", "--nodes=2", "--ntasks-per-node=2"],
        "a Cluster by srun": ["salloc", "--nodes=2"],
    }.get(how, [])

    code, output = processes.run(debian_hosts.on("node1", *before, *script), tmp_path, env=env)

    assert (code, f"The ranks are {4.0 if how == 'srun' else 2.0}" in output) == (0, True), output


@pytest.mark.cluster
@pytest.mark.parametrize(("comm", "master"), [("job", "node1"), ("own-group", ADDRESSES["node1"])])
def test_the_same_under_torchrun(debian_hosts, tmp_path, comm, master):
    write(tmp_path, "tune.py", ACROSS_HOSTS)
    line = [BIN / "torchrun", "--nnodes=2", f"--master-addr={master}"]
    first, second = (
        debian_hosts.on(f"node{rank + 1}", *line, f"--node-rank={rank}", "tune.py", comm)
        for rank in range(2)
    )

    with processes.Launched(second, tmp_path) as other:
        code, output = processes.run(first, tmp_path)
        assert (code, other.wait()) == (0, 0), output + other.output

    assert "The ranks are 2.0" in output


@pytest.mark.cluster
@pytest.mark.parametrize("program", ["python", "torchrun"])
def test_the_same_for_a_command(debian_hosts, sshd, tmp_path, program):
    train = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier()"
    write(
        tmp_path,
        "train.py",
        f"{train}; print('y =', d.get_world_size()); d.destroy_process_group()",
    )
    options = ["--hosts=node[1-2]:1", "--ranks-per-trial=2", "--trials=1", "--minimize=y"]
    options += ["--per-host"] * (program == "torchrun")
    line = [*CLI, "run", *options, "--", program, "train.py", "{x~int(0,9)}"]

    code, output = processes.run(debian_hosts.on("node1", *line), tmp_path, env=sshd.env)

    assert (code, [trial.value for trial in trials_in(tmp_path)]) == (0, [2]), output
