"""All benchmarks, or those named: run.py [NAME ...]. `main` lists the names.

Contenders take turns within one run, and the figures are medians over the rounds.
"""

import argparse
import contextlib
import functools
import re
import statistics
import sys
import tempfile
import uuid
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

import many_jobs  # noqa: E402
import on_a_cluster  # noqa: E402
from harness import postgres, processes  # noqa: E402

OLD = Path(sys.prefix) / "old" / "bin"
REPLAY_PYTHON = Path(sys.prefix) / "replay" / "bin" / "python"
LABELS = {"ours": "optuna-mn", "plain": "plain Optuna", "old": "old integration"}


class Bench:
    recovery = on_a_cluster.recovery
    scale = on_a_cluster.scale
    tail = on_a_cluster.tail
    search = on_a_cluster.search
    busy = on_a_cluster.busy
    asynchronous = on_a_cluster.asynchronous
    synchronous = on_a_cluster.synchronous
    drivers = many_jobs.drivers
    queue = many_jobs.queue

    def __init__(self, server, folder, args):
        self.server, self.folder = server, folder
        self.rounds, self.seeds, self.epoch = args.rounds, args.seeds, args.epoch
        self.tasks = args.tasks

    def output(self, line, limit=900):
        code, output = processes.run(line, self.folder, limit=limit)
        assert code == 0, output
        return output

    def result(self, line):
        return float(re.search(r"^result (\S+)", self.output(line), re.MULTILINE)[1])

    def url(self, storage):
        if storage == "PostgreSQL":
            return postgres.with_driver(self.server.new_database())
        name = uuid.uuid4()
        return {"SQLite": f"sqlite:///{name}.db", "Journal": f"{name}.log"}.get(storage, "memory")

    def idle_time(self, contender, url, ranks=2, trials=25, epochs=20, prior=0):
        script = (HERE / "reference_trial.py", contender, url, trials, epochs, prior)
        if contender == "old":
            return self.result([OLD / "mpiexec", "-n", ranks, OLD / "python", *script])
        launchers = {"plain": "alone", "cluster": "alone", "ours": "mpich", "bare": "mpich"}
        launcher = launchers.get(contender, "torchrun")
        return self.result(processes.command(launcher, ranks, *script))

    def idle(self):
        storages = ("PostgreSQL", "SQLite", "Journal")
        cases = [("memory", "plain"), *((s, c) for s in storages for c in LABELS)]
        cases += [("PostgreSQL", "ours-torch"), ("PostgreSQL", "TorchDistributedTrial")]
        rounds = [[self.idle_time(c, self.url(s)) for s, c in cases] for _ in range(self.rounds)]
        ms = dict(zip(cases, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        floor = ms["memory", "plain"]
        print(f"Idle ms per trial. The floor, plain Optuna in memory, is {floor:.1f}.\n")
        print(
            "| Storage | optuna-mn | Plain Optuna | Old integration | Old ÷ ours | Ours ÷ floor |"
        )
        print("|---|--:|--:|--:|--:|--:|")
        for storage in storages:
            ours, plain, old = (ms[storage, contender] for contender in LABELS)
            ratios = f"{old / ours:.1f} | {ours / floor:.2f}"
            print(f"| {storage} | {ours:.1f} | {plain:.0f} | {old:.0f} | {ratios} |")
        ours, theirs = ms[cases[-2]], ms[cases[-1]]
        print(f"\ntorchrun: {ours:.1f}; TorchDistributedTrial {theirs:.0f}, {theirs / ours:.1f} x")
        plot(ms, storages, floor)

    def cluster(self):
        cases = [("plain", "memory"), ("ours", "PostgreSQL"), ("cluster", "PostgreSQL")]
        floor, *ours = self.medians(cases)
        for label, ms in zip(("In a job", "On a Cluster"), ours, strict=True):
            print(f"{label}: {ms:.1f} idle ms, {ms / floor:.2f} times the floor of {floor:.1f}")

    def crowded(self):
        """Ten busy processes share the cores, as data loaders would."""
        cases = [(contender, "memory") for contender in ("plain", "bare", "ours")]
        cases.append(("ours", "PostgreSQL"))
        with contextlib.ExitStack() as hogs:
            for _ in range(10):
                hogs.enter_context(
                    processes.Launched(["sh", "-c", "while :; do :; done"], self.folder)
                )
            crowded = self.medians(cases, trials=15)
        for case, ms, quiet in zip(cases, crowded, self.medians(cases, trials=15), strict=True):
            print(f"{case}: {ms:.0f} idle ms when crowded, {ms / quiet:.1f} times {quiet:.1f}")

    def medians(self, cases, **size):
        rounds = [
            [self.idle_time(c, self.url(s), **size) for c, s in cases] for _ in range(self.rounds)
        ]
        return list(map(statistics.median, zip(*rounds, strict=True)))

    def growth(self):
        print("| On PostgreSQL | optuna-mn | Old integration | Floor | Old ÷ ours | Ours ÷ floor |")
        print("|---|--:|--:|--:|--:|--:|")
        cases = {
            "4 ranks": {"ranks": 4},
            "8 ranks": {"ranks": 8, "trials": 10},
            "250 trials already in the study": {"prior": 250},
            "200 epochs": {"epochs": 200, "trials": 8},
            "2 ms added to each round trip": {},
        }
        with contextlib.closing(postgres.Proxy(self.server.port, delay=0.002)) as proxy:
            for label, case in cases.items():
                route = str if case else proxy.url
                ours, old = (
                    self.idle_time(contender, route(self.url("PostgreSQL")), **case)
                    for contender in ("ours", "old")
                )
                floor = self.idle_time("plain", "memory", **case)
                ratios = f"{old / ours:.1f} | {ours / floor:.2f}"
                print(f"| {label} | {ours:.1f} | {old:.0f} | {floor:.1f} | {ratios} |", flush=True)

    def in_a_big_study(self, part, url, *rest, ranks=2):
        script = (HERE / "big_study.py", part, url, *rest)
        return self.result(processes.command("mpich", ranks, *script))

    def empty_trial(self, storage, prior):
        url = self.url(storage)
        self.output(processes.command("alone", 1, HERE / "big_study.py", "fill", url, prior))
        return self.in_a_big_study("empty", url)

    def journal(self):
        rounds = [[self.empty_trial("Journal", n) for n in (500, 20_000)] for _ in range(5)]
        small, big = map(statistics.median, zip(*rounds, strict=True))
        print(f"Ms per trial: {small:.1f} among 500, {big:.1f} among 20,000, {big / small:.2f} x")

    def big(self):
        measure = self.in_a_big_study
        for storage in ("PostgreSQL", "SQLite"):
            small, big = (self.empty_trial(storage, prior) for prior in (500, 50_000))
            print(f"{storage}, ms per trial: {small:.1f} among 500, {big:.1f} among 50,000", end="")
            print(f", {big / small:.2f} x")
            ours, theirs = (
                measure("reports", self.url(storage), by) for by in ("sql", "interface")
            )
            print(
                f"  With reports: {ours:.1f} by sql.py, {theirs:.0f} by Optuna's interface", end=""
            )
            print(f", {theirs / ours:.1f} x")
            share = measure("sleep", self.url(storage), ranks=4)
            print(f"  A sleeping first rank: {share:.1%} of a core", flush=True)

    def memory(self):
        for mode, launcher in (("job", "mpich"), ("cluster", "alone")):
            lines = (
                processes.command(launcher, 2, HERE / "rank_memory.py", mode, n) for n in (0, 2000)
            )
            empty, big = map(self.result, lines)
            print(f"{mode}: {empty:.0f} MB, and {big:.0f} beside 2,000 trials, {big / empty:.2f} x")

    def watch(self):
        for storage in ("PostgreSQL", "SQLite", "Journal"):
            url = self.url(storage)
            self.output(processes.command("alone", 1, HERE / "big_study.py", "fill", url, 50_000))
            shown = self.output(processes.command("alone", 1, HERE / "watch.py", url))
            print(f"{storage}. {shown}", end="", flush=True)

    def groups(self):
        def rate(groups):
            script = (HERE / "groups.py", self.url("PostgreSQL"), 20 * groups)
            return self.result(processes.command("mpich", 2 * groups, *script))

        one, eight = rate(1), rate(8)
        print(f"Trials/s: 1 group {one:.3f}, 8 groups {eight:.3f}, {eight / one / 8:.1%} of 8 x")

    def replay(self, part):
        if not (self.tasks and (self.tasks / "tasks.py").is_file()):
            return print("The replay was not run. Give it the tasks with TASKS=FOLDER.")
        line = [REPLAY_PYTHON, HERE / "choosing.py", self.tasks.resolve(), part]
        print(self.output(line, limit=7200))

    choosing = functools.partialmethod(replay, "main")
    noisy = functools.partialmethod(replay, "noisy")
    costly = functools.partialmethod(replay, "costly")
    syne = functools.partialmethod(replay, "syne")

    def functions(self):
        print(self.output([sys.executable, HERE / "functions.py"], limit=3600))

    def suggestion(self):
        print(self.output([sys.executable, HERE / "suggestion.py"]))

    def real_search(self):
        print(self.output([sys.executable, HERE / "real_search.py"], limit=7200))

    def judgement(self):
        print(self.output([sys.executable, HERE / "judgement.py"]))

    def shared_gpu(self):
        print(self.output([sys.executable, HERE / "shared_gpu.py"]))

    def guard(self):
        print(self.output(processes.command("mpich", 2, HERE / "guard.py")))

    def gather(self):
        print(self.output(processes.command("mpich", 2, HERE / "gather.py")))

    def command(self):
        print(self.output(processes.command("alone", 1, HERE / "command.py")))

    def sweep_file(self):
        print(self.output(processes.command("alone", 1, HERE / "sweep_file.py")))

    def confirm(self):
        print(self.output([sys.executable, HERE / "confirm.py"]))

    def export(self):
        print(self.output([sys.executable, HERE / "export.py"], limit=3600))

    def metric_file(self):
        print(self.output(processes.command("alone", 1, HERE / "metric_file.py")))


def plot(ms, storages, floor):
    from matplotlib.figure import Figure

    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.subplots()
    colours = ("#1f77b4", "#b5b5b5", "#6e6e6e")
    for index, (contender, colour) in enumerate(zip(LABELS, colours, strict=True)):
        rows = [row + 0.27 * (index - 1) for row in range(len(storages))]
        widths = [ms[storage, contender] for storage in storages]
        bars = axes.barh(rows, widths, 0.25, color=colour, label=LABELS[contender])
        axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.axvline(floor, color="black", linestyle=":", label="in-memory floor")
    axes.set_yticks(range(len(storages)), storages)
    axes.invert_yaxis()
    axes.set_xlabel("Idle milliseconds per trial (less is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(HERE / "idle.png", dpi=110)


def main():
    everything = ["guard", "gather", "idle", "growth", "big", "groups", "command", "metric_file"]
    everything += ["sweep_file", "cluster", "crowded", "recovery", "scale", "tail"]
    everything += ["journal", "drivers", "queue", "watch", "confirm", "export", "memory"]
    everything += ["search", "busy", "asynchronous", "synchronous"]
    everything += ["choosing", "noisy", "costly", "syne", "functions", "real_search"]
    everything += ["suggestion", "judgement", "shared_gpu"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=everything)
    parser.add_argument("--rounds", type=int, default=2, help="for the parts that take medians")
    parser.add_argument("--seeds", type=int, default=4, help="for `search` and both halvings")
    parser.add_argument(
        "--epoch", type=float, default=3.0, help="its seconds, for those and `busy`"
    )
    parser.add_argument("--tasks", type=Path, help="the folder of tasks to replay")
    args = parser.parse_args()
    if not set(args.names) <= set(everything):
        parser.error(f"choose from {everything}")
    if postgres.programs() is None:
        parser.error(postgres.HOW_TO_GET_ONE)
    with contextlib.closing(postgres.Postgres()) as server, tempfile.TemporaryDirectory() as folder:
        for name in args.names:
            getattr(Bench(server, folder, args), name)()
            print(flush=True)


main()
