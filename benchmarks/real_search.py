"""Real searches that train a network on the digits of scikit-learn: real_search.py [SEEDS]

On a GPU, eight trials share it. Otherwise each core runs one. Contenders take turns.
"""

import statistics
import sys
import tempfile

import optuna
import torch
from sklearn.datasets import load_digits

import optuna_mn

EPOCHS, BATCH, TRAINING_IMAGES = 40, 100, 1_200
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
SECONDS = 20 if DEVICE == "cuda" else 40
CONTENDERS = {
    "TPE, no pruner": (optuna.samplers.TPESampler, optuna.pruners.NopPruner),
    "TPE, median pruner": (optuna.samplers.TPESampler, optuna.pruners.MedianPruner),
    "Ours": (optuna_mn.CurveSampler, optuna_mn.HalvingPruner),
}
IMAGES, LABELS = load_digits(return_X_y=True)


def objective(trial, comm):
    torch.manual_seed(trial.number)
    width, layers = trial.suggest_int("width", 16, 512, log=True), []
    dropout = trial.suggest_float("dropout", 0, 0.8)
    activation = getattr(torch.nn, trial.suggest_categorical("activation", ["ReLU", "Tanh"]))
    for inputs in (64, width):
        layers += [torch.nn.Linear(inputs, width), activation(), torch.nn.Dropout(dropout)]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(width, 10)).to(DEVICE)
    optimizer = torch.optim.SGD(
        model.parameters(),
        lr=trial.suggest_float("lr", 1e-4, 3, log=True),
        momentum=trial.suggest_float("momentum", 0, 0.99),
        weight_decay=trial.suggest_float("weight_decay", 1e-6, 0.1, log=True),
    )
    noise = trial.suggest_float("noise", 0, 1)
    x, y = torch.tensor(IMAGES / 16).float().to(DEVICE), torch.tensor(LABELS).to(DEVICE)
    loss_of = torch.nn.functional.cross_entropy
    for epoch in range(EPOCHS):
        model.train()
        for batch in torch.randperm(TRAINING_IMAGES, device=DEVICE).split(BATCH):
            optimizer.zero_grad()
            loss_of(model(x[batch] + noise * torch.randn_like(x[batch])), y[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            loss = loss_of(model.eval()(x[TRAINING_IMAGES:]), y[TRAINING_IMAGES:]).item()
        trial.report(loss, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return loss


def search(name, seed, folder):
    """The seconds and the value of each trial that has completed in time."""
    sampler, pruner = CONTENDERS[name]
    sharing = 8 if DEVICE == "cuda" else 1
    study = optuna_mn.create_study(
        sampler=sampler(seed=seed),
        pruner=pruner(),
        comm=optuna_mn.Cluster("torch", trials_per_gpu=sharing, log_dir=folder),
        ranks_per_trial=1,
    )
    began = []

    def stop_in_time(study, trial):
        # The clock starts when the workers are ready, which is the same wait for all.
        began.append(trial.system_attrs["optuna_mn:placement"][0]["start"])
        if trial.datetime_complete.timestamp() > min(began) + SECONDS:
            study.stop()

    study.optimize(objective, callbacks=[stop_in_time], trial_timeout=120)
    complete = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    ends = [(trial.datetime_complete.timestamp() - min(began), trial.value) for trial in complete]
    return [(seconds, value) for seconds, value in ends if seconds <= SECONDS]


optuna.logging.set_verbosity(optuna.logging.ERROR)
results = {name: [] for name in CONTENDERS}
with tempfile.TemporaryDirectory() as folder:
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 5):
        for name, searches in results.items():
            searches.append(search(name, seed, folder))
            print(f"Seed {seed}, {name}: {min(v for _, v in searches[-1]):.4f}", flush=True)
bests = {name: [min(v for _, v in each) for each in of] for name, of in results.items()}
target = statistics.median(bests["TPE, no pruner"])
print(f"On {DEVICE}, the target is {target:.4f}: the median of what TPE reaches in {SECONDS} s.")
print("| | Seconds to the target | Seeds that reach it | Median best loss |\n|---|--:|--:|--:|")
for name, searches in results.items():
    times = [min((t for t, v in each if v <= target), default=SECONDS) for each in searches]
    reached = f"{sum(best <= target for best in bests[name])} of {len(times)}"
    seconds, best = statistics.geometric_mean(times), statistics.median(bests[name])
    print(f"| {name} | {seconds:.1f} | {reached} | {best:.4f} |")
