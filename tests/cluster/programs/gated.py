"""A training that resumes from its checkpoint, and makes only the steps that a test allows.

As a command: gated.py FOLDER X. The file `allow-trial-N`, or else `allow`, holds the steps allowed.
"""

import os
import sys
import time
from pathlib import Path

STEPS = 9


def allowed(folder):
    files = [each for each in (Path(f"allow-{folder.name}"), Path("allow")) if each.exists()]
    return int(files[0].read_text() or 0) if files else 1


def train(folder, x, report, is_first_rank=True):
    checkpoint = folder / "step"
    first = int(checkpoint.read_text()) if checkpoint.exists() else 0
    if is_first_rank:
        with open("starts", "a") as starts:
            print(folder.name, os.environ.get("SLURM_ARRAY_TASK_ID"), first, file=starts)
    for step in range(first, STEPS):
        while step >= allowed(folder):
            time.sleep(0.1)
        report(x + step, step)
        if is_first_rank:
            checkpoint.with_suffix(".new").write_text(str(step + 1))
            checkpoint.with_suffix(".new").replace(checkpoint)
    return x


if __name__ == "__main__":
    train(
        Path(sys.argv[1]),
        float(sys.argv[2]),
        lambda y, step: print(f"step={step} y={y}"),
        os.environ["RANK"] == "0",
    )
