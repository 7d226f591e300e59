"""Successive halving whose last trials grow into the slots that the pruned ones leave free.

python examples/cluster_growth.py
"""

import argparse

import optuna
import torch
from sklearn.datasets import load_digits

import optuna_mn

# The global batch is fixed, and divides evenly among 1, 2, 4 or 8 ranks. Each rank takes its share,
# so a trial trains alike on any of these sizes.
GLOBAL_BATCH = 48

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=20)
parser.add_argument("--epochs", type=int, default=81)
args = parser.parse_args()

pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)


def objective(trial, comm):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    optimizer = torch.optim.Adam(model.parameters(), trial.suggest_float("lr", 1e-5, 0.1, log=True))

    latest, state = trial.checkpoint_dir / "latest.pt", {"epoch": -1}
    if latest.exists():
        state = torch.load(latest, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    for epoch in range(state["epoch"] + 1, args.epochs):
        # The order depends on the epoch alone, and not on the ranks or on what ran before.
        order = torch.randperm(1440, generator=torch.Generator().manual_seed(epoch))
        for batch in order.split(GLOBAL_BATCH):
            mine = batch[trial.rank :: trial.world_size]
            loss = torch.nn.functional.cross_entropy(model(x[mine].to(device)), y[mine].to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        held_out = list(optuna_mn.shard(range(1440, len(x)), comm))
        with torch.no_grad():
            scores = model.module(x[held_out].to(device)).cpu()
        loss = torch.nn.functional.cross_entropy(scores, y[held_out])
        state = {"epoch": epoch, "loss": float(optuna_mn.mean(loss, comm, weight=len(held_out)))}
        # The trial may leave at `should_prune`, so the checkpoint comes first.
        if trial.rank == 0:
            weights = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | weights, latest.with_suffix(".new"))
            latest.with_suffix(".new").replace(latest)
        trial.report(state["loss"], epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return state["loss"]


study = optuna_mn.create_study(
    study_name="growth",
    storage="sqlite:///growth.db",
    load_if_exists=True,
    comm=optuna_mn.Cluster("torch"),
    ranks_per_trial=1,
    grow_to=8,
    checkpoint_dir="checkpoints",
)
study.optimize(objective, total_trials=args.trials, stall_timeout=600)
print(f"Best loss {study.best_value:.4f} with {study.best_params}")
