"""Which of a host's GPUs and cores each slot gets."""

import os

import pytest
from harness.commands import write_program
from harness.simulation import MadeUp

from optuna_mn._cluster.host import cores, gpus
from optuna_mn._cluster.sites import shares
from optuna_mn._cluster.sites.allocation import Host
from optuna_mn._cluster.wire.messages import Hello

CUDA, HIP, ROCR, INTEL, OPENCL = gpus.VARIABLES


@pytest.mark.parametrize(
    ("given", "second_slot"),
    [
        ({ROCR: "4,5"}, {ROCR: "5"}),
        ({HIP: "4, 5"}, {HIP: "5"}),
        ({INTEL: "0.0,0.1"}, {INTEL: "0.1"}),
        ({ROCR: "GPU-ab,GPU-cd"}, {ROCR: "GPU-cd"}),
        (dict.fromkeys([CUDA, ROCR, INTEL, OPENCL], "2,3"), {CUDA: "3", INTEL: "3"}),
        ({CUDA: "2,3", INTEL: "0"}, {CUDA: "3", INTEL: "0"}),
        (dict.fromkeys([HIP, ROCR], "2,3"), {HIP: "3"}),
        (dict.fromkeys([CUDA, HIP], "2,3"), {CUDA: "3"}),
        ({ROCR: "4,5,6,7", HIP: "2,3"}, {ROCR: "4,5,6,7", HIP: "3"}),
        ({ROCR: "4,5", CUDA: "0,1"}, {ROCR: "4,5", CUDA: "1"}),
        ({CUDA: "0,1,2", HIP: "1,2"}, {CUDA: "0,1,2", HIP: "2"}),
        ({CUDA: ""}, {CUDA: ""}),
        ({CUDA: "0,-1,2"}, {CUDA: ""}),
    ],
)
def test_one_variable_is_narrowed_within_the_users_restriction(given, second_slot):
    found = gpus.visible(given)

    assert found.showing(found.names[1:2]) == second_slot


@pytest.mark.parametrize(
    ("tool", "output", "variable"),
    [
        ("nvidia-smi", "0\n1\n", CUDA),
        ("amd-smi", "gpu,gpu_bdf\n0,0000:0c:00.0\n1,0000:22:00.0\n\n", ROCR),
        ("rocm-smi", "device,GPU ID\ncard0,0x740c\ncard1,0x740c\n", ROCR),
        ("xpu-smi", "Device ID\n0\n1\n", INTEL),
    ],
)
def test_with_no_restriction_the_vendors_tool_is_asked(
    tmp_path, monkeypatch, tool, output, variable
):
    for name, body in {"nvidia-smi": "exit 9", tool: f"printf '{output}'"}.items():
        write_program(tmp_path, name, body)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))

    assert gpus.visible({}) == gpus.Gpus(("0", "1"), variable)


@pytest.mark.parametrize(
    ("drivers", "launchers", "installed", "on_this_host", "on_another"),
    [
        ("2,3", None, "0123", "2,3", "2,3"),
        ("2,3", None, "", "2,3", "2,3"),
        ("2,3", "0,1", "0123", "0,1", "0,1"),
        ("2,3", None, "01", "2,3", "0,1"),
        ("GPU-a,GPU-b", None, "01", "GPU-a,GPU-b", "0,1"),
        ("", None, "01", "", "0,1"),
    ],
)
def test_the_drivers_restriction_holds_where_the_launcher_has_set_none(
    drivers, launchers, installed, on_this_host, on_another
):
    env = {CUDA: launchers} if launchers else {}
    hello = Hello(
        0, 0, "a", env, gpus.listed_in(env) or gpus.Gpus(tuple(installed), CUDA), [(0,)], 0
    )
    restriction = gpus.listed_in({CUDA: drivers})

    chosen = [
        ",".join(shares.gpus_of(Host("a", 2), hello, restriction, is_this_host=each).names)
        for each in (True, False)
    ]

    assert chosen == [on_this_host, on_another]


SIXTEEN = [(cpu,) for cpu in range(16)]
HYPERTHREADED = [(0, 4), (1, 5), (2, 6), (3, 7)]


@pytest.mark.parametrize(
    ("host", "usable", "cpus", "threads"),
    [
        (Host("a", 4), SIXTEEN, [[*range(n, n + 4)] for n in (0, 4, 8, 12)], 4),
        (Host("a", 3), SIXTEEN, [[*range(5)], [*range(5, 10)], [*range(10, 16)]], 5),
        (Host("a", 2, cores=4), SIXTEEN, [[*range(8)], [*range(8, 16)]], 2),
        (Host("a", 2, cores=8), HYPERTHREADED, [[0, 4, 1, 5], [2, 6, 3, 7]], 2),
        (Host("a", 8), HYPERTHREADED, [[cpu] for cpu in range(8)], 1),
        (Host("a", 9), HYPERTHREADED, [[]] * 9, 1),
        (Host("a", 4, cores=2), SIXTEEN, [[]] * 4, 1),
    ],
)
def test_slots_divide_the_cores(host, usable, cpus, threads):
    given = [shares.cores_of(host, usable, device) for device in range(host.slots)]

    assert given == [(each, threads) for each in cpus]


def test_hardware_threads_are_grouped_by_core_and_cores_by_socket(tmp_path, monkeypatch):
    for cpu in range(8):
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "physical_package_id").write_text(f"{cpu % 2}\n")
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(cores, "_CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(7)))

    assert cores.usable() == [(0, 4), (2, 6), (1, 5), (3,)]


@pytest.mark.parametrize(
    ("argument", "binds"),
    [
        *((each, True) for each in ("--cpu-bind=cores", "--bind-to", "-bind-to", "-c", "-c4")),
        *((each, False) for each in ("--map-by", "--container-image=a", "-configfile")),
    ],
)
def test_only_an_argument_that_binds_the_ranks_turns_pinning_off(argument, binds):
    assert MadeUp([argument]).is_told_how_to_bind == binds
