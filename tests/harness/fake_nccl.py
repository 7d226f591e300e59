"""A stand-in for CUDA and NCCL, on gloo. It blocks where NCCL does, and records what is called."""

import ctypes
import types

import torch
import torch.distributed as dist

calls = []
state = types.SimpleNamespace(device=0, has_queued_kernel=False, abort_blocks=False)


def block():
    """In C code that has released the GIL, where no signal handler runs."""
    mutex = ctypes.create_string_buffer(128)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


def install(uuids):
    """Show this process GPUs with these UUIDs. Call it before `world()`."""
    real_init, real_destroy = dist.init_process_group, dist.destroy_process_group

    def init(backend, *, device_id, timeout, **arguments):
        calls.append(("init", backend, str(device_id), timeout.total_seconds()))
        real_init("gloo", timeout=timeout, **arguments)
        config = str(dist.BackendConfig(backend))
        dist.distributed_c10d._world.pg_backend_config[dist.group.WORLD] = config

    def destroy(group=None):
        calls.append("destroy")
        if state.has_queued_kernel:
            block()
        real_destroy(group)

    def abort(group):
        calls.append("abort")
        if state.abort_blocks:
            block()
        state.has_queued_kernel = False

    dist.init_process_group, dist.destroy_process_group = init, destroy
    dist.ProcessGroup.abort = abort
    dist.is_nccl_available = torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: len(uuids)
    torch.cuda.set_device = lambda index: setattr(state, "device", index)
    torch.cuda.current_device = lambda: state.device
    torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(
        uuid=uuids[index], total_memory=16 << 30
    )
    torch.cuda.set_per_process_memory_fraction = lambda *given: calls.append(("limit", *given))
    torch.cuda.empty_cache = lambda: calls.append("empty_cache")
