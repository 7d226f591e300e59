"""Microseconds for one decision of the scheduler, on 4,096 slots of unequal hosts."""

import random
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness.scheduling import Scheduling

from optuna_mn._cluster.driver.scheduler import Ask, Dismiss, Launch, Use
from optuna_mn._cluster.driver.slots import SlotPool

rng, times, next_steps = random.Random(0), [], []
groups = Scheduling(SlotPool({f"n{i}": [8, 4, 4, 16][i % 4] for i in range(512)}), None)
for trial in range(20_000):
    began = time.perf_counter()
    decisions = groups.scheduler.decide(1)
    times.append(time.perf_counter() - began)
    for decision in map(groups.carry_out, decisions):
        match decision:
            case Ask():
                groups.enqueue(trial, rng.choice([1, 2, 4, 8, 16, 64]))
            case Launch(group_id) | Use(group_id):
                next_steps.append((groups.on_idle, group_id))
            case Dismiss(group_id):
                next_steps.append((groups.on_gone, group_id))
    if not decisions:
        step, group_id = next_steps.pop(rng.randrange(len(next_steps)))
        step(group_id)
mean, high = statistics.fmean(times), statistics.quantiles(times, n=100)[-1]
print(f"A decision takes {1e6 * mean:.0f} us on average, and 99% take under {1e6 * high:.0f} us.")
