"""A worker that is forked from its host's agent is like a new process, or is not forked."""

import os
import subprocess
import sys

import psutil
import pytest
from harness import processes
from harness.commands import read_json, run_script, write
from harness.processes import need, wait_until

import optuna_mn
from optuna_mn._cluster.objective import preloading

TWO_WAYS = """
import atexit, ctypes, gc, json, os, random, signal, sys, threading
import lightning, optuna_mn, psutil, transformers.trainer

def files():
    found = []
    for name in os.listdir("/proc/self/fd"):
        if os.path.exists(path := f"/proc/self/fd/{name}"):
            kind = os.path.splitext(os.readlink(path))[1] or os.readlink(path).split(":")[0]
            found.append((name if int(name) < 3 else "", "deleted" in kind or kind))
            found[-1] += (os.get_inheritable(int(name)),)
    return sorted(found, key=str)

def leave_work_for_the_exit(name):
    import helper

    atexit.register(os.mkdir, f"{name}.atexit")
    helper.unflushed = open(f"{name}.python", "w")
    helper.unflushed.write("whole")
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"whole", ctypes.c_void_p(libc.fopen(f"{name}.c".encode(), b"w")))

def objective(trial, comm):
    import accelerate, numpy, threadpoolctl, torch

    alike = {
        "files": files(),
        "env": os.environ | dict.fromkeys(("MASTER_PORT", "OPTUNA_MN_SCRIPT", "OPTUNA_MN_SECRET")),
        "lightning": lightning.pytorch.utilities.rank_zero_only.rank,
        "accelerate": (state := accelerate.PartialState(cpu=True)).process_index,
        "of accelerate": (state.local_process_index, state.num_processes),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "pools": sorted((p["prefix"], p["num_threads"]) for p in threadpoolctl.threadpool_info()),
        "cpus": sorted(os.sched_getaffinity(0)),
        "python's threads": sorted(thread.name for thread in threading.enumerate()),
        "handlers": [
            getattr(handler := signal.getsignal(signum), "name", type(handler).__name__)
            for signum in sorted(signal.valid_signals())
        ],
        "masks": [line for line in open("/proc/self/status") if line.startswith(("SigB", "SigI"))],
        "paths": (os.getcwd(), sys.argv, sorted(sys.path)),
        "switches": (gc.isenabled(), sys.stdout.write_through),
    }
    draws = [random.random(), numpy.random.random(), torch.rand(1, dtype=torch.double).item()]
    name = f"{way}-{trial.number}-{comm.rank()}"
    with open(f"{name}.json", "w") as file:
        json.dump({"alike": alike, "draws": draws, "role": psutil.Process().cmdline()[2]}, file)
    leave_work_for_the_exit(name)
    return 0

# Lightning has set the first, and the harness the others. The last would cut the exits short.
for name in ("PYTORCH_NVML_BASED_CUDA_CHECK", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS",
             "PYTHONUNBUFFERED", "PYTEST_CURRENT_TEST"):
    del os.environ[name]
for way, trials in (("warm", 2), ("cold", 1)):
    cluster = optuna_mn.Cluster("torch", ranks=2, preload=way == "warm", reuse_workers=False)
    optuna_mn.create_study(comm=cluster).optimize(objective, trials)
"""


@pytest.mark.extended
def test_a_forked_worker_is_like_a_cold_one(tmp_path):
    write(tmp_path, "helper.py", "def function(): pass")

    output = run_script(tmp_path, TWO_WAYS)

    seen = {path.stem: read_json(path) for path in sorted(tmp_path.glob("*.json"))}
    assert [each["role"] for each in seen.values()] == ["worker"] * 2 + ["agent"] * 4, output
    for name, each in seen.items():
        rank, alike = int(name[-1]), each["alike"]
        assert alike == seen[f"cold-0-{rank}"]["alike"]
        assert (alike["env"]["RANK"], alike["lightning"]) == (str(rank), rank)
        assert (alike["accelerate"], alike["of accelerate"]) == (rank, [rank, 2])
        assert (tmp_path / f"{name}.atexit").exists()
        assert [(tmp_path / f"{name}.{by}").read_text() for by in ("python", "c")] == ["whole"] * 2
    assert len({draw for each in seen.values() for draw in each["draws"]}) == 3 * len(seen)


WITH_A_LIBRARY = """
import os, sys
sys.path.insert(0, "site-packages")
import optuna_mn, psutil, transformers

def objective(trial, comm):
    import torch

    trial.set_user_attr("role", psutil.Process().cmdline()[2])
    trial.set_user_attr("agent", psutil.Process().parent().parent().memory_maps())
    return torch.ones(1 << 20).exp().log().mean()

os.environ["OMP_NUM_THREADS"] = "2"
study = optuna_mn.create_study(comm=optuna_mn.Cluster("torch", ranks=1))
study.optimize(objective, 1, trial_timeout=100)
role, maps = map(study.trials[0].user_attrs.get, ("role", "agent"))
print("started by", role, round(study.best_value), "libcuda" in str(maps))
"""


def install(folder, body):
    """A stand-in for transformers, which runs `body` when the agent imports it."""
    (folder / "site-packages").mkdir()
    text = f"import sys\nif 'agent' in sys.orig_argv:\n    {body}\n"
    (folder / "site-packages/transformers.py").write_text(text)


@pytest.fixture
def fake_driver(tmp_path):
    """Like NVIDIA's, it counts no devices before `cuInit`."""
    need("cc")
    source = """
        static int status = 3;
        int cuInit(unsigned flags) { return status = 0; }
        int cuDeviceGetCount(int *count) { return status; }
    """
    write(tmp_path, "cuda.c", source)
    line = ["cc", "-shared", "-fPIC", "cuda.c", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    subprocess.run(line, cwd=tmp_path, check=True, timeout=120)
    return f"import ctypes; driver = ctypes.CDLL('{tmp_path}/libcuda.so.1')"


def test_after_an_import_that_opens_the_gpu_workers_are_cold_and_the_agent_lets_it_go(
    tmp_path, fake_driver
):
    install(tmp_path, f"{fake_driver}; driver.cuInit(0)")

    output = run_script(tmp_path, WITH_A_LIBRARY)

    assert "started by worker 1 False" in output
    assert "are started cold, so each imports torch anew: an import has opened a GPU." in output


def test_an_import_may_load_the_gpus_driver_and_run_a_parallel_operation(tmp_path, fake_driver):
    install(tmp_path, f"{fake_driver}; import torch; torch.ones(1 << 20).exp()")

    output = run_script(tmp_path, WITH_A_LIBRARY)

    assert "started by agent 1 True" in output
    assert "[W " not in output


def test_an_agent_that_is_stuck_in_an_import_ends_with_its_driver(tmp_path):
    install(tmp_path, "import ctypes; open('stuck', 'w'); ctypes.PyDLL(None).sleep(600)")
    write(tmp_path, "tune.py", WITH_A_LIBRARY)

    with processes.Launched([sys.executable, "tune.py"], tmp_path) as driver:
        wait_until((tmp_path / "stuck").exists)
        assert len(psutil.Process(driver.process.pid).children()) == 1
        driver.process.kill()

        # This fails if the agent is still there after five seconds.
        assert driver.wait() < 0


PRELOADING = """
import os, sys, types
from optuna_mn._cluster.host import warm
from optuna_mn._cluster.wire.messages import Preload

gpus = types.SimpleNamespace(is_initialized=lambda: False)
sys.modules["torch"] = types.SimpleNamespace(cuda=gpus, xpu=gpus, __spec__=os.__spec__)
sys.path.insert(0, "site-packages")
try:
    print(warm.preload(Preload(["transformers"], dict(os.environ), [], ".", [os.getcwd()])))
except warm.UnfitToFork as unfit:
    print(unfit)
"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("import os; os.environ['SET'] = '1'", "{'SET': '1'}"),
        ("import missing", "the imports raised ModuleNotFoundError"),
        ("sys.modules['torch'].cuda.is_initialized = lambda: True", "has opened a GPU"),
        ("import threading; t = threading.Timer(9, id); t.daemon = True; t.start()", "the thread"),
        ("import os; cat = os.popen('cat', 'w')", "has started a process"),
        ("import datasets", "a library would import your "),
    ],
)
def test_which_imports_rule_out_forking(tmp_path, body, expected):
    install(tmp_path, body)
    write(tmp_path, "datasets.py", "print('It has run.')")

    output = run_script(tmp_path, PRELOADING, "agent")

    assert expected in output
    assert "It has run." not in output


def test_only_installed_frameworks_that_the_driver_has_imported_are_preloaded(monkeypatch):
    def module(name, file):
        made = type(sys)(name)
        made.__spec__ = type(os.__spec__)(name, None, origin=file)
        return made

    library = "/env/site-packages/file.py"
    loaded = {"__main__": sys.modules["__main__"], "timm": module("timm", library)}
    loaded["lightning"] = module("lightning", "/project/lightning.py")
    loaded["transformers.trainer"] = module("transformers.trainer", library)
    loaded["transformers.alias"] = loaded["transformers.trainer"]

    with monkeypatch.context() as patch:
        patch.setattr(sys, "modules", loaded)
        modules = preloading.of_this_script().modules

    assert set(modules) & set(loaded) == {"transformers.trainer"}
    assert "torch._dynamo" in modules


def test_preload_takes_no_list_of_modules():
    with pytest.raises(TypeError, match=r"True or False, not \['timm'\]"):
        optuna_mn.Cluster("torch", preload=["timm"])
