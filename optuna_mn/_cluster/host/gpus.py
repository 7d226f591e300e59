"""Finding a host's GPUs without initialising CUDA. It needs only the standard library."""

from __future__ import annotations

import os
import shutil
import subprocess

VISIBLE = "CUDA_VISIBLE_DEVICES"


def listed(value: str) -> list[str]:
    """The GPUs in a value of ``CUDA_VISIBLE_DEVICES``, which CUDA reads up to the first bad one."""
    gpus = []
    for name in map(str.strip, value.split(",")):
        if not (name.isdigit() or name.startswith(("GPU-", "MIG-"))):
            break
        gpus.append(name)
    return gpus


def visible() -> list[str]:
    if VISIBLE in os.environ:
        return listed(os.environ[VISIBLE])
    if not shutil.which("nvidia-smi"):
        return []
    line = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    found = subprocess.run(line, capture_output=True, text=True, timeout=120, check=False)
    return found.stdout.split() if found.returncode == 0 else []
