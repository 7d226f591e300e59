"""Finding a host's GPUs without opening one. It needs only the standard library."""

from __future__ import annotations

import dataclasses
import glob
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping

_CUDA, _HIP, _ROCR, _INTEL = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)
VARIABLES = (_CUDA, _HIP, _ROCR, _INTEL, "GPU_DEVICE_ORDINAL")
"""Each of these hides the GPUs that it does not list."""

# Each of these prints a row for each GPU, which starts with the GPU's number.
_TOOLS = (
    (_CUDA, ("nvidia-smi", "--query-gpu=index", "--format=csv,noheader")),
    (_ROCR, ("amd-smi", "list", "--csv")),
    (_ROCR, ("rocm-smi", "--showid", "--csv")),
    (_INTEL, ("xpu-smi", "discovery", "--dump", "1")),
)
_DEVICES = (
    "nvidia",
    "kfd",
    "dxg",
    "accel",
    "vfio/[0-9]",
    "neuron",
    "davinci",
    "cambricon",
    "mtgpu",
)
_ROW = re.compile(r"^(?:card)?(\d+)(?:,|\s*$)", re.MULTILINE)
# A number, Intel's card and tile, or an id.
_NAME = re.compile(r"\d+(\.\d+)*|(GPU|MIG)-.+")


@dataclasses.dataclass(frozen=True)
class Gpus:
    names: tuple[str, ...] = ()
    variable: str | None = None
    """The variable in which these names choose GPUs."""
    others: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Variables that list other GPUs, within which the names may count, as HIP's do in ROCR's."""
    twins: tuple[str, ...] = ()
    """Variables that list the same GPUs for another maker's runtime, and are narrowed alike."""

    def showing(self, names: Iterable[str]) -> dict[str, str]:
        """All of the `VARIABLES` that a process needs to see only these."""
        variables = (self.variable, *self.twins) if self.variable else ()
        return {**self.others, **dict.fromkeys(variables, ",".join(names))}


def lists_in(env: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """The GPUs that each of the `VARIABLES` lists, if it is set."""
    return {name: _listed(env[name]) for name in VARIABLES if name in env}


def listed_in(env: Mapping[str, str]) -> Gpus | None:
    """The GPUs to which the user or a scheduler has restricted a process, if either has."""
    lists = lists_in(env)
    if not lists:
        return None
    variable = next(iter(lists))
    # AMD's runtime reads CUDA's variable only if HIP's is not set.
    if lists.get(_HIP) and lists[_HIP] != lists[variable]:
        variable = _HIP
    # Slurm sets several for the same GPUs. Narrowing two of AMD's alike would hide every GPU.
    others = {name: env[name] for name in lists if lists[name] != lists[variable]}
    # But Intel's runtime reads none of the others.
    is_intel_a_twin = variable != _INTEL and lists.get(_INTEL) == lists[variable]
    return Gpus(lists[variable], variable, others, (_INTEL,) * is_intel_a_twin)


def visible(env: Mapping[str, str]) -> Gpus:
    if restricted := listed_in(env):
        return restricted
    for variable, line in _TOOLS:
        if shutil.which(line[0]):
            done = subprocess.run(line, capture_output=True, text=True, timeout=120, check=False)
            if done.returncode == 0 and (names := _ROW.findall(done.stdout)):
                return Gpus(tuple(names), variable)
    return Gpus()


def _listed(value: str) -> tuple[str, ...]:
    """CUDA reads a list up to its first bad name."""
    names = []
    for name in map(str.strip, value.split(",")):
        if not _NAME.fullmatch(name):
            break
        names.append(name)
    return tuple(names)


def has_any_accelerator() -> bool:
    """Whether this host has a device of any maker's, also one that no tool above lists."""
    return any(glob.glob(f"/dev/{name}*") for name in _DEVICES)
