"""The time until a good model, on real learning curves: choosing.py TASKS PART

TASKS is a folder whose `tasks.py` gives search spaces, curves and targets. PART is one of `PARTS`.
"""

import collections
import logging
import multiprocessing
import sys
from statistics import geometric_mean

import optuna
from replay import CONTENDERS, CUT_OFF, Setting, load_tasks, times_to_targets

FAMILIES = {"xgboost": "conditional", "nb301": "conditional"}
TPES = ["TPE", "TPE, Hyperband", "TPE, HalvingPruner"]
# These take ten times as long as the others or more, so they get fewer seeds.
SLOW = {*TPES[1:], "Syne Tune"}

Part = collections.namedtuple("Part", "peers settings seeds slow_seeds tasks_per_family")
BOTH = [Setting(slots) for slots in CUT_OFF]
PARTS = {
    "main": Part(["Random", "Random, HalvingPruner", *TPES], BOTH, 6, 2, None),
    # With a pruner, TPE is far slower here than without, and takes many times as long to replay.
    "noisy": Part(["TPE"], [Setting(8, noisy_reports=1_000)], 4, 1, None),
    "costly": Part(TPES, [Setting(slots, start_cost=1 / 20) for slots in CUT_OFF], 3, 1, None),
    "syne": Part(["Syne Tune"], [Setting(8)], 8, 1, 3),
}
# A trial on four ranks trains this many times as fast as on one.
SPEEDS_OF_FOUR_RANKS = (1.7**2, 1.4**2)


def run(case):
    folder, name, setting, _, index, seed = case
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    logging.getLogger("syne_tune").setLevel(logging.ERROR)
    return case, times_to_targets(CONTENDERS[name], load_tasks(folder)[index], setting, seed)


def measure(folder, part):
    """For each contender, number of slots and family: the times to all targets in all searches."""
    families = collections.defaultdict(list)
    for index, task in enumerate(load_tasks(folder)):
        families[FAMILIES.get(task.family, task.family)].append(index)
    cases = [
        (folder, name, setting, family, index, seed)
        for name in (*part.peers, "Ours")
        for setting in part.settings
        for family, indices in families.items()
        for index in indices[: part.tasks_per_family]
        for seed in range(part.slow_seeds if name in SLOW else part.seeds)
    ]
    times = collections.defaultdict(list)
    with multiprocessing.Pool() as pool:
        for (_, name, setting, family, _, _), of_search in pool.imap_unordered(run, cases):
            times[name, setting.slots, family] += of_search
    return list(families), times


def main(folder, name_of_part):
    part = PARTS[name_of_part]
    families, times = measure(folder, part)
    counts = [setting.slots for setting in part.settings]

    def mean(name, counts=counts, families=families, adjusted=float):
        groups = (times[name, slots, family] for slots in counts for family in families)
        return geometric_mean(geometric_mean(map(adjusted, group)) for group in groups)

    def row(name):
        by_slots = [mean(name, counts=[slots]) for slots in counts]
        return [mean(name), *by_slots, *(mean(name, families=[each]) for each in families)]

    rows = {name: row(name) for name in (*part.peers, "Ours")}
    rivals = [rows[name] for name in part.peers if name in (*TPES, "Syne Tune")]
    best = map(min, zip(*rivals, strict=True))
    rows["Ours is sooner by"] = [a / b for a, b in zip(best, rows["Ours"], strict=True)]
    titles = ["All", *(f"{slots} slots" for slots in counts), *families]
    print(f"| {name_of_part} | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(f'{cell:.2f}' for cell in cells)} |")
    for speed in SPEEDS_OF_FOUR_RANKS if name_of_part == "main" else ():
        # Four ranks for each trial make 32 slots into 8 faster ones.
        faster = mean("Ours", [8], adjusted=lambda t, speed=speed: min(t / speed, CUT_OFF[32]))
        gain = mean("Ours", [32]) / faster
        print(f"On 32 slots, four ranks at {speed:.1f} times the speed: {gain:.2f} times sooner.")


if __name__ == "__main__":
    main(*sys.argv[1:])
