"""What following a large metric file costs beside a small one: metric_file.py [MEGABYTES].

Each size is read in a new process, as a supervisor would read it. A row has 1 KB.
"""

import concurrent.futures
import io
import json
import resource
import sys
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from optuna_mn._metrics import Watch
from optuna_mn._metrics.curve import Curve
from optuna_mn._metrics.metric_files import MetricFiles

SMALL, ADDED_ROWS = 10, 100
OTHERS = {f"x{number}": 0.123456789012 for number in range(70)}


def event():
    values = [Summary.Value(tag=tag, simple_value=1) for tag in ("loss", *OTHERS)]
    out = io.BytesIO()
    RecordWriter(out).write(Event(summary=Summary(value=values)).SerializeToString())
    return out.getvalue()


def formats():
    """Each file's name, with its header and one row."""
    few = dict(list(OTHERS.items())[:45], loss=0.5)
    cells = ",".join(map(str, OTHERS.values()))
    return {
        "m.csv": (f"loss,{','.join(OTHERS)}\n".encode(), f"0.5,{cells}\n".encode()),
        "m.jsonl": (b"", f"{json.dumps(few)}\n".encode()),
        "m.log": (b"", f"{' '.join(f'{name}: {each}' for name, each in few.items())}\n".encode()),
        "m.tfevents": (b"", event()),
    }


def follow(name, megabytes):
    """The seconds for the whole file and for rows that are added to it, and the peak memory."""
    (header, row), path = formats()[name], Path(name).absolute()
    watch = Watch(("loss",), file=str(path))
    files, curve, seconds, count = (
        MetricFiles(watch, skips_old=True),
        Curve(watch),
        [],
        0,
    )
    rows = megabytes * 10**6 // len(row) // ADDED_ROWS * ADDED_ROWS
    with path.open("wb", buffering=0) as file:
        file.write(header)
        for added in [rows] + [ADDED_ROWS] * 21:
            for _ in range(added // ADDED_ROWS):
                file.write(row * ADDED_ROWS)
            began = time.perf_counter()
            for piece in files.read(is_last=False):
                count += len(curve.add(piece))
            seconds.append(time.perf_counter() - began)
    path.unlink()
    assert count == rows + 21 * ADDED_ROWS
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds[0], min(seconds[1:]), peak


def apart(*arguments):
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        return pool.submit(follow, *arguments).result()


if __name__ == "__main__":
    large = int(sys.argv[1]) if sys.argv[1:] else 1000
    print(f"| {large} MB against {SMALL} MB | Peak memory | Time for added rows | MB per second |")
    print("|---|--:|--:|--:|")
    for name in formats():
        (_, added, peak), (whole, added_late, peak_late) = apart(name, SMALL), apart(name, large)
        ratios = f"{peak_late / peak:.2f} | {added_late / added:.2f}"
        print(f"| `{name}` | {ratios} | {large / whole:.0f} |")
