"""The time until a good model, on real learning curves: pruning.py CURVES [replay | cluster]

CURVES is an .npz file of arrays with the shape (task, configuration, evaluation), in which lower
is better. A trial draws a configuration at random, and reports its evaluations one by one. A search
is over when a configuration whose last value is among the best 1% has run to its end.
"""

import heapq
import itertools
import multiprocessing
import random
import statistics
import sys
import time

import numpy as np
import optuna

import optuna_mn

SEEDS, SLOTS = range(11), (8, 32)
# Each has its defaults, as `optuna-mn run --pruner` makes it.
PRUNERS = {
    "none": optuna.pruners.NopPruner,
    "median": optuna.pruners.MedianPruner,
    "halving": optuna.pruners.SuccessiveHalvingPruner,
    "hyperband": optuna.pruners.HyperbandPruner,
    "auto": optuna_mn.HalvingPruner,
}
# A search is cut off at this many times the median of no pruning, which bounds a gain from below.
LONGEST = 5
SECONDS_PER_EVALUATION = 1.0


def draw(curves, seed, number):
    """A trial's curve, whether it is a good one, and the time of one evaluation, which is about 1.

    Every pruner meets the same trials in the same order.
    """
    rng = random.Random(f"{seed} {number}")
    curve, lasts = curves[rng.randrange(len(curves))], curves[:, -1]
    return curve.tolist(), (lasts < curve[-1]).sum() < len(curves) / 100, rng.uniform(0.9, 1.1)


def search(curves, seed, pruner, slots):
    """Run a real study on a simulated clock. Yield the time and the study after each report."""
    study = optuna.create_study(study_name=f"seed {seed}", pruner=PRUNERS[pruner]())
    events = []

    def start(now):
        trial = study.ask()
        curve, is_good, pace = draw(curves, seed, trial.number)
        heapq.heappush(events, (now + pace, trial.number, 0, trial, curve, is_good, pace))

    for _ in range(slots):
        start(0)
    while True:
        now, number, step, trial, curve, is_good, pace = heapq.heappop(events)
        trial.report(curve[step], step)
        if trial.should_prune():
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        elif step == len(curve) - 1:
            study.tell(trial, curve[step])
            if is_good:
                yield now, study
                return
        else:
            heapq.heappush(events, (now + pace, number, step + 1, trial, curve, is_good, pace))
            yield now, None
            continue
        start(now)


def median_time(curves, pruner, slots, limit):
    """The seeds share one clock, so the median is known as soon as the middle one is over."""
    searches = [search(curves, seed, pruner, slots) for seed in SEEDS]
    left = len(SEEDS) // 2 + 1
    for now, finished in heapq.merge(*searches, key=lambda event: event[0]):
        left -= finished is not None
        if not left or now >= limit:
            return min(now, limit)


def gains(curves, slots):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    plain = median_time(curves, "none", slots, float("inf"))
    return {p: plain / median_time(curves, p, slots, LONGEST * plain) for p in list(PRUNERS)[1:]}


def replay(sets):
    for slots in SLOTS:
        with multiprocessing.Pool() as pool:
            results = {
                name: pool.starmap(gains, [(task, slots) for task in tasks], chunksize=1)
                for name, tasks in sets.items()
            }
        everything = list(itertools.chain(*results.values()))
        print(f"| Gain on {slots} slots | {' | '.join(sets)} | Worst task | Beats auto on |")
        print("|---|" + "--:|" * (len(sets) + 2))
        for pruner in everything[0]:
            means = [statistics.geometric_mean(t[pruner] for t in ts) for ts in results.values()]
            cells = [f"{each:.2f}" for each in (*means, min(t[pruner] for t in everything))]
            wins = sum(task[pruner] > task["auto"] for task in everything)
            print(f"| {pruner} | {' | '.join(cells)} | {wins} of {len(everything)} |")
        for name, tasks in results.items():
            for index, task in enumerate(tasks):
                print(name, index, *(f"{p} {gain:.2f}" for p, gain in task.items()), flush=True)
        print()


def on_a_cluster(curves, seed=0, slots=32):
    """The first task and seed once more, with real workers that sleep for each evaluation."""

    def objective(trial, comm):
        curve, is_good, pace = draw(curves, seed, trial.number)
        began = max(time.time(), start)
        for step, value in enumerate(curve):
            time.sleep(max(0, began + (step + 1) * pace * SECONDS_PER_EVALUATION - time.time()))
            trial.report(value, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        if is_good:
            trial.set_user_attr("is_good", True)
            trial.study.stop()
        return curve[-1]

    *_, (expected, replayed) = search(curves, seed, "auto", slots)
    # The first wave starts together, as in the replay. Who reports first decides who is pruned.
    start = time.time() + 20
    study = optuna_mn.create_study(
        storage="search.journal",
        pruner=optuna_mn.HalvingPruner(),
        comm=optuna_mn.Cluster("torch", ranks=slots),
        ranks_per_trial=1,
    )
    study.optimize(objective)
    trials = study.trials
    good = min((t for t in trials if "is_good" in t.user_attrs), key=lambda t: t.datetime_complete)
    took = good.datetime_complete.timestamp() - start
    seconds = expected * SECONDS_PER_EVALUATION
    ended = [t for t in replayed.trials if t.state.is_finished() and t.number < len(trials)]
    same = sum(t.last_step == trials[t.number].last_step for t in ended)
    winner = max(ended, key=lambda t: t.datetime_complete).number
    print(f"Replay: trial {winner} after {seconds:.1f} s, with {len(replayed.trials)} started.")
    print(f"Cluster: trial {good.number} after {took:.1f} s, with {len(trials)} started.")
    print(f"That is {took / seconds:.2f} times as long.")
    print(f"Of the {len(ended)} trials that ended in the replay, {same} ended at the same step.")


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sets, parts = dict(np.load(sys.argv[1])), sys.argv[2:] or ["replay", "cluster"]
    if "replay" in parts:
        replay(sets)
    if "cluster" in parts:
        on_a_cluster(next(iter(sets.values()))[0])
