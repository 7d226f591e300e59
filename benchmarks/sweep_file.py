"""What a sweep file costs beside the same search on the line: sweep_file.py [ROUNDS]."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUN = [sys.executable, "-m", "optuna_mn", "run", "--minimize=loss", "--ranks=2"]
PROGRAM = ["--", "sh", "-c", "echo loss=${1#*=}", "sh"]


def seconds(line):
    folder = tempfile.mkdtemp()
    began = time.perf_counter()
    subprocess.run(line, cwd=folder, capture_output=True, check=True)
    elapsed = time.perf_counter() - began
    shutil.rmtree(folder)
    return elapsed


def compare(count, options, rounds):
    names = [f"x{index:04}" for index in range(count)]
    file = Path("sweep.yaml").absolute()
    file.write_text("parameters:\n" + "".join(f"  {x}: {{min: 0.0, max: 1.0}}\n" for x in names))
    lines = (
        [*RUN, options, *PROGRAM, *(f"--{x}={{{x}~uniform(0,1)}}" for x in names)],
        [*RUN, options, "--config", file, *PROGRAM, "${args}"],
    )
    times = [list(map(seconds, lines)) for _ in range(rounds)]
    line, swept = map(statistics.median, zip(*times, strict=True))
    print(f"| `{options}`, {count:,} parameters | {line:.2f} | {swept:.2f} | {swept / line:.2f} |")


print("| Seconds | Placeholders | A sweep file | Ratio |\n|---|--:|--:|--:|")
for case in ((15, "--dry-run"), (1000, "--dry-run"), (15, "--trials=40"), (1000, "--trials=4")):
    compare(*case, rounds=int(sys.argv[1]) if sys.argv[1:] else 5)
