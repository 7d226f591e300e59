"""The time of one judgement by `HalvingPruner`, in a small study and in a large one."""

import random
import statistics
import time

import optuna

import optuna_mn


def microseconds(finished):
    rng, times = random.Random(0), []
    study = optuna.create_study(pruner=optuna_mn.HalvingPruner())
    for _ in range(finished):
        reports = {step: rng.random() for step in range(50)}
        study.add_trial(optuna.create_trial(value=0, intermediate_values=reports))
    for _ in range(201):
        trial = study.ask()
        for step in range(2):
            trial.report(rng.random(), step)
        began = time.perf_counter()
        trial.should_prune()
        times.append(time.perf_counter() - began)
        study.tell(trial, 0)
    return 1e6 * statistics.median(times)


optuna.logging.set_verbosity(optuna.logging.WARNING)
small, large = microseconds(500), microseconds(50_000)
print(f"A judgement: {small:.0f} us among 500, {large:.0f} among 50,000, {large / small:.2f} x")
