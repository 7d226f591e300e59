"""A script for `accelerate launch`, which knows nothing of Optuna."""

import argparse
import os

import accelerate
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
args = parser.parse_args()

accelerator = accelerate.Accelerator(cpu=True)
rank, ranks = accelerator.process_index, accelerator.num_processes
print(f"rank {rank} of {ranks} with {accelerator.mixed_precision}\n", end="")
torch.manual_seed(0)
x, layer = torch.randn(32, 4), torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), args.lr))
for epoch in range(int(os.environ["EPOCHS"])):
    optimizer.zero_grad()
    accelerator.backward(model(x[rank::ranks]).square().mean())
    optimizer.step()
    accelerator.print(f"epoch {epoch} val_loss {layer(x).square().mean().item()}")
accelerator.end_training()
