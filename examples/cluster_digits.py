"""A DDP search in which a crash costs one trial. Run it again to resume it.

python examples/cluster_digits.py

Or under Slurm, in two jobs that outlast their time limits:

optuna-mn submit --jobs 2 --gpus-per-node 2 --time 1:00:00 -- python examples/cluster_digits.py
"""

import argparse

import optuna
import torch
from sklearn.datasets import load_digits

import optuna_mn

EPOCHS, BATCH = 20, 48

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=12)
parser.add_argument("--ranks", type=int, help="by default all GPUs, or without any all cores")
parser.add_argument("--ranks-per-trial", type=int, default=2)
args = parser.parse_args()

pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)


def objective(trial, comm):
    # The script's top level runs only in the driver, so seeds are set here.
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    width = trial.suggest_int("width", 16, 256, log=True)
    layers = torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    optimizer = torch.optim.SGD(model.parameters(), trial.suggest_float("lr", 1e-3, 1, log=True))

    latest, first_epoch = trial.checkpoint_dir / "latest.pt", 0
    if latest.exists():
        state = torch.load(latest, map_location=device)
        model.load_state_dict(state["model"])
        first_epoch, accuracy = state["epoch"] + 1, state["accuracy"]
        print("Resuming at epoch", first_epoch)

    for epoch in range(first_epoch, EPOCHS):
        order = torch.randperm(1440, generator=torch.Generator().manual_seed(epoch))
        for batch in order.split(BATCH):
            mine = batch[trial.rank :: trial.world_size]
            loss = torch.nn.functional.cross_entropy(model(x[mine].to(device)), y[mine].to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        held_out = list(optuna_mn.shard(range(1440, len(x)), comm))
        with torch.no_grad():
            hits = model.module(x[held_out].to(device)).argmax(1).cpu() == y[held_out]
        accuracy = float(optuna_mn.mean(hits.float().mean(), comm, weight=len(held_out)))
        if trial.rank == 0:
            state = {"model": model.state_dict(), "epoch": epoch, "accuracy": accuracy}
            torch.save(state, latest.with_suffix(".new"))
            latest.with_suffix(".new").replace(latest)
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return accuracy


study = optuna_mn.create_study(
    study_name="digits",
    storage="digits.journal",
    load_if_exists=True,
    direction="maximize",
    comm=optuna_mn.Cluster("torch", ranks=args.ranks),
    ranks_per_trial=args.ranks_per_trial,
    checkpoint_dir="checkpoints",
)
study.optimize(objective, total_trials=args.trials, catch=torch.OutOfMemoryError, stall_timeout=600)
print(f"Best accuracy {study.best_value:.4f} with {study.best_params}")
