"""Draw docs/demo.png from the study that `make demo` left in digits.db."""

from pathlib import Path

import optuna
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[1]
study = optuna.load_study(study_name="digits", storage=f"sqlite:///{ROOT}/digits.db")

figure = Figure((7, 3.2), layout="constrained")
axes = figure.subplots()
for state, colour in (("COMPLETE", "#1f77b4"), ("PRUNED", "#e08214")):
    trials = [trial for trial in study.trials if trial.state.name == state]
    for trial in trials:
        epochs, accuracies = zip(*sorted(trial.intermediate_values.items()), strict=True)
        label = f"{len(trials)} {state.lower()}" if trial is trials[0] else None
        axes.plot(epochs, accuracies, "o-", c=colour, lw=1, ms=4, markevery=[-1], label=label)
axes.set(xlabel="Epoch", ylabel="Validation accuracy", ylim=(0.5, 1), xticks=range(0, 21, 5))
axes.set_title(f"make demo: {len(study.trials)} trials on two ranks, best {study.best_value:.3f}")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False, loc="lower right")
figure.savefig(ROOT / "docs" / "demo.png", dpi=110)
