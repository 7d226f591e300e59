"""A plain DDP script, which knows nothing of Optuna.

    torchrun --standalone --nproc-per-node 2 train.py --lr 0.1

To tune it:

    optuna-mn run --ranks 4 --ranks-per-trial 2 --trials 20 \
        --minimize val_loss --step epoch --pruner auto -- \
        python train.py --lr '{lr~loguniform(1e-4,1)}' --out '{checkpoint_dir}'

Or with the sweep file beside it, which also tunes the optimizer:

    optuna-mn run --config sweep.yaml --ranks 4 --ranks-per-trial 2 --step epoch
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--optimizer", choices=["sgd", "adam"], default="sgd")
parser.add_argument("--momentum", type=float, help="only for sgd")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--out", type=Path, help="save a checkpoint here, and resume from it")
args = parser.parse_args()

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
dist.init_process_group("gloo" if device == "cpu" else "nccl")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
x = torch.randn(1280, 8).to(device)
y = x[:, :1].sin() + x[:, 1:2] * x[:, 2:3]
network = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
settings = {} if args.momentum is None else {"momentum": args.momentum}
kind = torch.optim.SGD if args.optimizer == "sgd" else torch.optim.Adam
optimizer = kind(network.parameters(), args.lr, **settings)

first_epoch = 0
if args.out and (args.out / "latest.pt").exists():
    first_epoch, weights, state = torch.load(args.out / "latest.pt", map_location=device)
    network.load_state_dict(weights)
    optimizer.load_state_dict(state)
model = nn.parallel.DistributedDataParallel(network)


def report(epoch):
    if rank == 0:
        loss = nn.functional.mse_loss(network(x[1024:]), y[1024:]).item()
        print(f"epoch {epoch}: val_loss={loss:.6f}")


report(first_epoch)
for epoch in range(first_epoch + 1, args.epochs + 1):
    for batch in torch.arange(1024).view(-1, 64):
        part = batch[rank::ranks]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[part]), y[part]).backward()
        optimizer.step()
    report(epoch)
    if args.out and rank == 0:
        args.out.mkdir(parents=True, exist_ok=True)
        torch.save((epoch, network.state_dict(), optimizer.state_dict()), args.out / "partial.pt")
        os.replace(args.out / "partial.pt", args.out / "latest.pt")

dist.destroy_process_group()
