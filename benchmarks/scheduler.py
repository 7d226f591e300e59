"""Microseconds for one decision of the scheduler, on 4,096 slots of unequal hosts."""

import random
import statistics
import time

from optuna_mn._cluster.driver.scheduler import Ask, Dismiss, Launch, Scheduler, Use
from optuna_mn._cluster.driver.slots import SlotPool

rng, times, next_steps = random.Random(0), [], []
scheduler = Scheduler(SlotPool({f"n{i}": [8, 4, 4, 16][i % 4] for i in range(512)}), None)
for trial in range(20_000):
    began = time.perf_counter()
    decisions = scheduler.decide(1)
    times.append(time.perf_counter() - began)
    for decision in decisions:
        match decision:
            case Ask():
                scheduler.enqueue(trial, rng.choice([1, 2, 4, 8, 16, 64]))
            case Launch(workers) | Use(workers):
                next_steps.append((scheduler.on_idle, workers))
            case Dismiss(workers):
                next_steps.append((scheduler.on_gone, workers))
    if not decisions:
        step, workers = next_steps.pop(rng.randrange(len(next_steps)))
        step(workers)
mean, high = statistics.fmean(times), statistics.quantiles(times, n=100)[-1]
print(f"A decision takes {1e6 * mean:.0f} us on average, and 99% take under {1e6 * high:.0f} us.")
