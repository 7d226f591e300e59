"""The benchmarks of a `Cluster`, for run.py. Ray runs in a network namespace with only loopback."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import processes

HERE = Path(__file__).resolve().parent
RAY = Path(sys.prefix) / "ray" / "bin" / "python"
RESTARTS = {
    "crash": "After a crash",
    "growth": "For a growth",
    "fresh": "With reuse_workers=False",
}
CONTENDERS = {
    "job": "One job with groups, submitted again after each crash",
    "ray": "Ray Tune",
    "cluster": "`Cluster`",
    "growth": "`Cluster` with growth",
}


def isolated(*line):
    """Ray probes cloud metadata addresses, so it gets no network but its own loopback."""
    namespaces = ["--net"] if os.geteuid() == 0 else ["--net", "--map-root-user"]
    return ["unshare", *namespaces, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *line]


def recovery(bench):
    script, restarts = HERE / "recovery.py", {}
    cold = statistics.median(bench.result([sys.executable, script, "cold"]) for _ in range(5))
    print(f"A cold start: {cold:.2f} s")
    for case, label in RESTARTS.items():
        seconds = restarts[case] = bench.result([sys.executable, script, case])
        print(f"{label}: {seconds:.2f} s, {seconds / cold:.3f} of a cold start", flush=True)
    for contender in ("ray", "ray-reuse"):
        theirs = bench.result(isolated(RAY, script, contender))
        shares = ", ".join(f"{case} {restarts[case] / theirs:.3f}" for case in RESTARTS)
        print(f"{contender}, after a crash: {theirs:.2f} s. Ours over that: {shares}", flush=True)


def scale(bench):
    for script in ("many_ranks.py", "scheduler.py"):
        print(bench.output([sys.executable, HERE / script]), end="")


def tail(bench):
    plain, grown = (bench.result([sys.executable, HERE / "long_tail.py", *n]) for n in ([], [4]))
    print(f"One long trial: {plain:.1f} s, and {grown:.1f} s with growth, {plain / grown:.2f} x")


def search_once(bench, contender, seed, halving="asynchronous", framework="torch"):
    """The seconds from the launch to the end of the last epoch, and each epoch's line."""
    folder, began = Path(tempfile.mkdtemp(dir=bench.folder)), time.time()
    script = [HERE / "whole_search.py", contender, seed, bench.epoch, halving, framework]
    line = isolated(RAY, *script) if contender == "ray" else [sys.executable, *script]
    if contender == "job":
        line = processes.command("torchrun", 8, *script)
    for _ in range(4 if contender == "job" else 1):
        code, output = processes.run(line, folder, limit=900)
        if code == 0:
            break
    assert code == 0, output
    rows = [list(map(float, row.split())) for row in (folder / "epochs").read_text().splitlines()]
    assert len({row[0] for row in rows}) == 50
    epochs = [(int(i), int(ranks), end - took - began, took) for i, ranks, took, end in rows]
    seconds = max(start + took for _, _, start, took in epochs)
    print(f"Seed {seed}, {contender}: {seconds:.1f} s, {len(epochs)} epochs", flush=True)
    return seconds, epochs


def busy_share(runs):
    in_epochs = sum(ranks * took for _, epochs in runs for _, ranks, _, took in epochs)
    return in_epochs / 8 / sum(seconds for seconds, _ in runs)


def busy(bench):
    """A `Cluster` with growth, over more seeds than all the contenders have time for."""
    runs = [search_once(bench, "growth", seed) for seed in range(12)]
    shares = [busy_share([run]) for run in runs]
    start = statistics.fmean(min(epoch[2] for epoch in epochs) for _, epochs in runs)
    print(f"The slots are {busy_share(runs):.1%} busy; by seed, {min(shares):.0%} to", end="")
    print(f" {max(shares):.0%}. A search takes {statistics.fmean(run[0] for run in runs):.0f} s,")
    print(f"and its first epoch starts after {start:.1f} s.")


def search(bench):
    runs = {name: [] for name in CONTENDERS}
    for seed in range(bench.seeds):
        for name, results in runs.items():
            results.append(search_once(bench, name, seed))
    print("\n| | Seconds to finish | Slot time in epochs | `Cluster` ÷ this |\n|---|--:|--:|--:|")
    means = {name: statistics.fmean(run[0] for run in results) for name, results in runs.items()}
    for name, label in CONTENDERS.items():
        share, ratio = busy_share(runs[name]), means["cluster"] / means[name]
        print(f"| {label} | {means[name]:.0f} | {share:.0%} | {ratio:.2f} |")
    plot({name: results[0] for name, results in runs.items()})


def asynchronous(bench):
    """Growth's gain depends on how long the last trials happen to be, so it takes more seeds."""
    gain_of_growth(bench, "asynchronous", 3 * bench.seeds)


def synchronous(bench):
    """The same search with fewer long trials, which leaves growth more idle slots."""
    gain_of_growth(bench, "synchronous", bench.seeds)


def gain_of_growth(bench, halving, seeds):
    pairs = [
        [search_once(bench, name, seed, halving, "mpi")[0] for name in ("cluster", "growth")]
        for seed in range(seeds)
    ]
    plain, grown = map(statistics.fmean, zip(*pairs, strict=True))
    ratios = [without / with_growth for without, with_growth in pairs]
    print(f"Under {halving} halving: {plain:.0f} s, and {grown:.0f} s with growth", end="")
    print(f", {plain / grown:.2f} x; by seed, {min(ratios):.2f} to {max(ratios):.2f}")


def plot(runs):
    """Ray has no slots, so every panel draws each epoch on the first free rows near its last."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure((10, 4.6), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for axes, (name, (seconds, epochs)) in zip(panels.flat, runs.items(), strict=True):
        free_at, rows_of = [0.0] * 8, {}
        for index, ranks, start, took in sorted(epochs, key=lambda epoch: epoch[2]):
            held = rows_of.get(index, ())
            order = sorted(range(8), key=lambda row: (row not in held, free_at[row]))
            rows_of[index] = order[:ranks]
            for row in rows_of[index]:
                free_at[row] = start + took
                axes.barh(row, took, 0.85, start, color=colormaps["tab20"](index % 20))
        axes.set_title(f"{CONTENDERS[name].replace('`', '')}: {seconds:.0f} s", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0, 0].set_xlim(left=0)
    figure.supxlabel("Seconds. Each colour is a trial, and white is idle.", fontsize=10)
    figure.supylabel("Slot", fontsize=10)
    figure.savefig(HERE / "search.png", dpi=100)
