"""Handing a line to ``sbatch``, as one array of jobs."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shlex
import shutil
import subprocess
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path

from optuna_mn._jobs import notes
from optuna_mn._jobs.slurm import SlurmError

# The user's own options come later, and so count instead.
_DEFAULTS = ("--job-name=optuna-mn", "--open-mode=append", "--requeue")
_ADVICE = {
    "partition": "`sinfo --summarize` lists the partitions and their time limits.",
    "array specification": (
        "Lower --jobs to the MaxArraySize that `scontrol show config` gives. Submitting the line "
        "again adds jobs to the same search."
    ),
    r"submit\w* ?(job|limit)": "Lower --jobs, and submit the line again when some have ended.",
    "unrecognized option|invalid option|is ambiguous": (
        "Only --jobs and --dry-run are optuna-mn's. `man sbatch` lists the others."
    ),
    "unable to open file": "Put the whole line after `--`, and only sbatch's options before it.",
    "contact slurm controller": "Slurm is not answering. Try again later.",
}


@dataclasses.dataclass(frozen=True)
class Batch:
    folder: Path
    jobs: int
    options: Sequence[str]
    line: Sequence[str]

    @classmethod
    def of(cls, jobs: int, options: Sequence[str], line: Sequence[str]) -> Batch:
        return cls(Path(notes.FOLDER, uuid.uuid4().hex[:12]).absolute(), jobs, options, line)

    @property
    def script(self) -> str:
        """Slurm reads no directive after the first command, so the line cannot hold one."""
        runner = [sys.executable, "-m", "optuna_mn._submit", str(self.folder)]
        directives = "".join(f"#SBATCH {each}\n" for each in _DEFAULTS)
        return f"#!/bin/sh\n{directives}exec {shlex.join(runner)} {shlex.join(self.line)}\n"

    @property
    def command(self) -> list[str]:
        ours = [f"--array=0-{self.jobs - 1}", "--parsable", "--ignore-pbs"]
        return ["sbatch", *ours, *self.options, str(self.folder / notes.SCRIPT)]

    @property
    def directory(self) -> str:
        """Where the jobs run."""
        return os.path.abspath(value_of(self.options, "--chdir", "-D") or os.curdir)

    def output_of(self, array: str) -> str:
        pattern = value_of(self.options, "--output", "-o") or os.environ.get("SBATCH_OUTPUT")
        known = {"A": array, "%": "%"}
        name = re.sub(r"%\d*(.)", lambda m: known.get(m[1], "*"), pattern or "slurm-%A_%a.out")
        return os.path.join(self.directory, name)

    def send(self) -> str | None:
        """Return the array's id. There is none after an option such as ``--test-only``."""
        if not shutil.which("sbatch"):
            raise FileNotFoundError(
                "`sbatch` is not on the PATH. Run this on a login node of a Slurm cluster."
            )
        self.folder.mkdir(parents=True)
        # The line may hold a password.
        descriptor = os.open(self.folder / notes.SCRIPT, os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "wb") as file:
            file.write(os.fsencode(self.script))
        done = subprocess.run(self.command, capture_output=True, errors="replace", check=False)
        array = re.search(r"^(\d+)(;\S+)?$", done.stdout, re.MULTILINE)
        said = (done.stderr + done.stdout.replace(array[0] if array else "", "", 1)).strip()
        # With --quiet, sbatch takes the jobs and gives no id.
        if not array and (done.returncode or "--test-only" in self.options):
            shutil.rmtree(self.folder)
            with contextlib.suppress(OSError):
                self.folder.parent.rmdir()
        if not array and done.returncode:
            fixes = (fix for sign, fix in _ADVICE.items() if re.search(sign, said, re.IGNORECASE))
            fix = next(fixes, "Correct the options, and submit the line again.")
            raise SlurmError(f"Slurm has refused the jobs:\n{said}\n{fix}")
        if said:
            print(said, file=sys.stderr)
        return array[1] if array else None


def value_of(options: Sequence[str], long: str, short: str | None = None) -> str | None:
    """The last value that one of sbatch's options is given."""
    value = None
    for word, following in zip(options, [*options[1:], None], strict=False):
        if word in (long, short):
            value = following
        elif word.startswith(f"{long}="):
            value = word.partition("=")[2]
        elif short and word.startswith(short):
            value = word.removeprefix(short)
    return value
