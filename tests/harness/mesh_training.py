"""A little training on a two-dimensional device mesh."""

import torch
from torch.distributed.device_mesh import init_device_mesh

import optuna_mn


def train_on_a_mesh(degree, fail=lambda place: None):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8))
    fail("before the mesh")
    if degree:
        mesh = init_device_mesh("cpu", (4 // degree, degree), mesh_dim_names=("dp", "tp"))
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        fail("after the mesh")
        parallel.parallelize_module(model, mesh["tp"], plan)
        # Before torch 2.9, FSDP2 fails on a CPU or computes a wrong loss on such a mesh.
        if torch.__version__ >= "2.9":
            fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        loss = model(torch.ones(4, 8)).square().mean()
        fail("before backward")
        loss.backward()
        optimizer.step()
    fail("before the mean")
    return optuna_mn.mean(loss.item(), mesh["dp"].get_group()) if degree else loss.item()
