"""The driver's side of the hosts' agents, with made-up processes and a made-up clock."""

from pathlib import Path
from unittest import mock

import pytest
from harness.searching import logged
from harness.simulation import MadeUp

from optuna_mn import Cluster
from optuna_mn._cluster.driver.config import ClusterConfig
from optuna_mn._cluster.driver.failed_starts import failed_start, unable_hosts
from optuna_mn._cluster.driver.fleet import Fleet
from optuna_mn._cluster.driver.scheduler import Launch
from optuna_mn._cluster.driver.slots import Slot
from optuna_mn._cluster.host.gpus import Gpus
from optuna_mn._cluster.sites.allocation import Allocation, Host
from optuna_mn._cluster.sites.launchers.ssh import Ssh
from optuna_mn._cluster.sites.local import ThisMachine
from optuna_mn._cluster.wire import messages
from optuna_mn._cluster.wire.listener import Closed


def config_for(launcher, framework="torch", **options):
    allocation = Allocation(ThisMachine(), tuple(Host(name, 2) for name in "abc"))
    return ClusterConfig(Cluster(framework, **options), allocation, launcher, Path(), 2)


class Site:
    """Three hosts, and one group that waits for the agents of the first two."""

    def __init__(self, **options):
        self.launched, self.peers, self.lost = [], {}, []
        backend = mock.Mock(now=lambda: 0, launch_agent=self._launch)
        workload = mock.Mock(preload=messages.Preload(["torch"]))
        config = config_for(MadeUp(), **options)
        self.fleet = Fleet(config, backend, workload, 30, lambda *said: self.lost.append(said[:2]))
        self.group = self.launch(0)

    def launch(self, group_id):
        self.fleet.launch(Launch(group_id, (Slot("a", 0), Slot("b", 0))))
        return self.fleet.groups[group_id]

    def connect(self, host, **env):
        """Return the modules that the agent is told to import."""
        agent_id = max(number for number, name in self.launched if name == host)
        self.peers[host] = mock.Mock()
        hello = messages.Hello(0, 0, host, env, Gpus(), [(0,), (1,)], 0)
        self.say(host, messages.AgentHello(agent_id, hello))
        return list(self.heard(host)[0].modules)

    def make_ready(self, *hosts):
        for host in hosts:
            self.connect(host)
            self.say(host, messages.AgentReady())

    def say(self, host, message):
        self.fleet.deliver(self.peers[host], message)
        self.fleet.start_launchers()

    def heard(self, host):
        return [call.args[0] for call in self.peers[host].send.call_args_list]

    def wait(self, seconds):
        self.fleet.advance(seconds, 0)

    def _launch(self, agent_id, host):
        self.launched.append((agent_id, host))
        return mock.Mock(
            error=None, any_has_exited=False, command_line=f"to {host}", output=lambda: f"of {host}"
        )


def test_every_host_gets_one_agent_and_a_group_starts_once_its_own_are_ready():
    site = Site()
    site.make_ready("a")
    assert not site.fleet.has_reached_all_hosts
    site.connect("b")
    assert (site.fleet.has_reached_all_hosts, site.heard("a")[1:]) == (True, [])

    site.say("b", messages.AgentReady())
    site.launch(1)

    assert site.heard("a")[1:] == [messages.StartRanks(0, [0])]
    assert site.heard("b")[1:] == [messages.StartRanks(0, [1])]
    assert [host for _, host in site.launched] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("never connects", "Not all had connected after 300 s"),
        ("never has imported", "The agent was not ready after 900 s"),
        ("dies in an import", "died while it was importing torch.\nWith `Cluster(..., preload="),
    ],
)
def test_an_agent_that_cannot_start_fails_its_groups_start_and_is_launched_anew(fault, words):
    site = Site()
    site.make_ready("a", "c")
    if fault != "never connects":
        site.connect("b")
    site.wait(899 if fault == "never has imported" else 299)
    assert not site.group.is_leaving

    site.say("b", Closed(False)) if fault == "dies in an import" else site.wait(2)
    site.launch(1)

    message = str(failed_start(site.group))
    assert words in message
    assert "The command was: to b\nIts output ends:\nof b" in message
    assert (unable_hosts(site.group), site.lost) == (["b"], [])
    assert [host for _, host in site.launched] == ["a", "b", "c", "b"]


def test_an_agent_is_frozen_only_if_it_leaves_an_order_unanswered():
    site = Site()
    site.make_ready("a", "b", "c")
    site.say("a", messages.Obeyed())
    site.wait(19)
    assert site.lost == []

    site.wait(1000)

    assert site.lost == [("b", "It has an agent that has been frozen for 20 s.")]
    assert (site.group.exits.lost, site.group.is_leaving) == ([1], True)


def test_the_death_of_an_agent_with_no_ranks_costs_its_host_and_no_group():
    site = Site()
    site.make_ready("a", "b", "c")

    site.say("c", Closed(False))

    assert (site.lost, site.group.is_leaving) == ([("c", "It has an agent that has died.")], False)


def test_ranks_keep_their_time_to_save_if_their_agent_is_killed_after_a_signal():
    site = Site()
    site.make_ready("a", "b")
    site.say("a", messages.Signalled(15))
    assert not site.group.is_leaving
    site.group.finish_task(0)

    site.say("b", messages.Signalled(15))
    site.say("b", Closed(False))

    assert (site.group.exits.signal, site.group.exits.lost) == ((1, 15), [])
    assert site.group.state.kill_at == 31


def test_an_agent_whose_imports_are_unfit_connects_again_and_is_cold_with_one_warning():
    site = Site()

    with logged() as log:
        for host in "ab":
            assert site.connect(host) == ["torch"]
            site.say(host, messages.CannotPreload("an import has opened a GPU"))
            assert site.connect(host) == []

    assert len([line for line in log if "an import has opened a GPU" in line]) == 1
    assert (len(site.launched), site.group.is_leaving) == (3, False)


@pytest.mark.parametrize(
    ("options", "env", "is_warm", "warns"),
    [
        ({}, {"OMP_PROC_BIND": "spread"}, False, True),
        ({}, {"OMP_PLACES": "cores"}, False, True),
        ({}, {"OMP_PROC_BIND": "FALSE", "OMP_PLACES": "cores"}, True, False),
        ({"preload": False}, {"OMP_PLACES": "cores"}, False, False),
    ],
)
def test_workers_are_cold_if_asked_or_if_openmp_places_their_threads(options, env, is_warm, warns):
    with logged() as log:
        modules = Site(**options).connect("a", **env)

    assert (bool(modules), bool(log)) == (is_warm, warns)


@pytest.mark.parametrize(
    ("arguments", "has_agents"),
    [
        *(
            (each, False)
            for each in ("--cpu-bind=cores", "-c 4", "--gpus-per-task=1", "--mpi=pmix")
        ),
        *((each, False) for each in ("--gpu-bind closest", "--ntasks-per-core=1", "--map-by l3")),
        *(
            (each, False)
            for each in ("--task-prolog=a", "-m block", "-ppn 4", "--hint=multithread")
        ),
        *((each, True) for each in ("", "--network=no_vni", "--container-image=tasks.sqsh")),
        *((each, True) for each in ("apptainer exec --nv --bind /data image.sif", "--mem=0")),
    ],
)
def test_arguments_about_tasks_or_binding_leave_the_ranks_to_the_launcher(arguments, has_agents):
    assert config_for(MadeUp(arguments.split())).has_agents == has_agents


def test_mpi_never_has_agents_and_ssh_always_has():
    assert not config_for(MadeUp(), "mpi").has_agents
    assert config_for(Ssh(["-c", "aes128-ctr"], [])).has_agents
