"""Warm starts: the imports that an agent does once, and making a fork of it a new worker."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import importlib
import importlib.machinery
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence

from optuna_mn._cluster.host import entry, parent
from optuna_mn._cluster.wire import messages

# With this, torch says whether there is a GPU without opening it.
_GENTLE_GPU_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_SET_IT_TOO = ("lightning.fabric", "lightning_fabric")
_OMP_PAUSE_SOFT = 1


class UnfitToFork(BaseException):
    """Its text says why. It is no `Exception`, so that the library that is importing lets it by."""


def preload(order: messages.Preload) -> dict[str, str]:
    """Do the imports, and return the variables that they have set."""
    _set_environment({_GENTLE_GPU_CHECK: "1", **order.env})
    # This comes before the imports' own handlers, so it runs after them.
    atexit.register(_spare, preloaded := list[str]())
    before, children = dict(os.environ), parent.children()
    # A third of the imports' time would go to collections that find next to nothing.
    gc.disable()
    try:
        os.chdir(order.cwd)
        with _pinned(order.cpus), _kept_out(order.users_folders):
            package = sys.modules["optuna_mn"]
            assert package.__spec__ and package.__spec__.loader
            package.__spec__.loader.exec_module(package)
            for name in order.modules:
                importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise UnfitToFork(f"the imports raised {error!r}") from None
    if left := _what_a_fork_would_lack(children):
        raise UnfitToFork(f"an import has {left}")
    # If an import has run a parallel operation, a fork would wait for these threads for ever.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_SOFT)
    preloaded += (name for name in sys.modules if name != "__main__")
    # A fork's collections then neither walk nor copy what has been imported.
    gc.freeze()
    gc.enable()
    if any(name in sys.modules for name in _SET_IT_TOO):
        del before[_GENTLE_GPU_CHECK]
    return {name: value for name, value in os.environ.items() if before.get(name) != value}


def run_worker(env: Mapping[str, str]) -> None:
    """In a fork: take on what a new process would have had from its start, and be its worker."""
    _set_environment(env)
    del os.environ[entry.PATH_VARIABLE]
    importlib.invalidate_caches()
    # Python's own `random` does this by itself after a fork.
    for name in ("numpy.random", "sympy.core.random"):
        if module := sys.modules.get(name):
            module.seed()
    sys.modules["torch"].default_generator.seed()
    _skip_earlier_exit_handlers()
    sys.modules[entry.MODULES["worker"]].main()


def _spare(preloaded: Iterable[str]) -> None:
    """At exit, keep Python from taking these modules apart, which for torch takes a while."""
    spared = [sys.modules.pop(name, None) for name in preloaded]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(spared))


def _skip_earlier_exit_handlers() -> None:
    """The same for their finalizers and C++ objects. What is made from now on is not skipped."""
    for finalizer in weakref.finalize._registry:  # type: ignore[attr-defined]
        finalizer.atexit = False
    libc = ctypes.CDLL(None)
    # C calls its handlers in reverse order, and those of `on_exit` with the exit code.
    libc.on_exit(libc._exit, None)
    libc.__cxa_atexit(libc.fflush, None, None)


def _set_environment(env: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(env)


@contextlib.contextmanager
def _pinned(cpus: Sequence[int]) -> Iterator[None]:
    """Libraries such as OpenBLAS count the cores as they are loaded."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus or before)
    yield
    os.sched_setaffinity(0, before)


class _Guard:
    """Refuses a module of the user's that a library would import in place of another library."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = list(folders)

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        finder = importlib.machinery.PathFinder
        own = None if path else finder.find_spec(name, self._folders)
        if own and own.origin and own == finder.find_spec(name):
            raise UnfitToFork(f"a library would import your {own.origin}")


@contextlib.contextmanager
def _kept_out(folders: Sequence[str]) -> Iterator[None]:
    guard = _Guard(folders)
    sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), guard)
    yield
    sys.meta_path.remove(guard)


def _what_a_fork_would_lack(earlier_children: set[int]) -> str | None:
    if _has_opened_a_gpu():
        return "opened a GPU"
    if "mpi4py.MPI" in sys.modules:
        return "loaded MPI"
    if others := [
        each.name for each in threading.enumerate() if each is not threading.main_thread()
    ]:
        return f"started the thread {others[0]}"
    return "started a process" if parent.children() - earlier_children else None


def _has_opened_a_gpu() -> bool:
    torch = sys.modules["torch"]
    if torch.cuda.is_initialized() or torch.xpu.is_initialized():
        return True
    # Any library may have started NVIDIA's driver, which refuses this call until one has.
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
            return True
    # AMD's runtime keeps this device open.
    return "/dev/kfd" in (os.path.realpath(each) for each in os.scandir("/proc/self/fd"))
