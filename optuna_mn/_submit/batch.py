"""Handing a line to ``sbatch``, as one array of jobs."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shlex
import shutil
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from optuna_mn._jobs import notes, slurm

# The user's own options come later, and so count instead.
_DEFAULTS = ("--job-name=optuna-mn", "--open-mode=append", "--requeue")
# The first sign that fits counts. Every refusal by a policy also says "job submit limit, user's
# size and/or time limits", so only the name before that tells its cause.
_ADVICE = {
    "invalid account": "Name an account of yours with --account. `sshare -U` lists them.",
    "MaxWall|time limit is invalid": (
        "Lower --time. The jobs are queued again at their limit, and their trials go on."
    ),
    "invalid partition|no partition": "`sinfo --summarize` lists the partitions and their limits.",
    "array specification": (
        "Lower --jobs to the MaxArraySize that `scontrol show config` gives. Submitting the line "
        "again adds jobs to the same search."
    ),
    "MaxSubmitJob": (
        "The site limits how many jobs you may have in the queue. Lower --jobs, or wait until "
        "some have ended."
    ),
    "unrecognized option|invalid option|is ambiguous": (
        "Only --jobs and --dry-run are optuna-mn's. `man sbatch` lists the others."
    ),
    "unable to open file": "Put the whole line after `--`, and only sbatch's options before it.",
    slurm.CONTROLLER_IS_AWAY: "Slurm is not answering. Try again later.",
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
        ours = [f"--array=0-{self.jobs - 1}", "--parsable", "--ignore-pbs", _export_all()]
        return ["sbatch", *ours, *self.options, str(self.folder / notes.SCRIPT)]

    @property
    def directory(self) -> str:
        """Where the jobs run."""
        return os.path.abspath(value_of(self.options, "--chdir", "-D") or os.curdir)

    def output_of(self, array: str, *, of_errors: bool = False) -> str:
        """The file's name, with ``%a`` for a job's index, and ``*`` for what only Slurm knows."""
        pattern = value_of(self.options, "--output", "-o") or os.environ.get("SBATCH_OUTPUT")
        if of_errors:
            errors = value_of(self.options, "--error", "-e") or os.environ.get("SBATCH_ERROR")
            pattern = errors or pattern
        known = {"%A": array, "%%": "%", "%a": "%a"}
        name = re.sub(r"%\d*.", lambda m: known.get(m[0], "*"), pattern or "slurm-%A_%a.out")
        return os.path.join(self.directory, name)

    def send(
        self, env: Mapping[str, str], journals: Sequence[str], sweep: bytes | None = None
    ) -> slurm.SbatchReply:
        """There is no array after an option such as ``--test-only``.

        A job refuses to make any of the `journals` anew, since they exist now. It reads `sweep`
        in place of its line's sweep file, which may be edited while the job is queued.
        """
        if not shutil.which("sbatch"):
            raise FileNotFoundError(
                "`sbatch` is not on the PATH. Run this on a login node of a Slurm cluster."
            )
        self.folder.mkdir(parents=True)
        for name, data in ((notes.SWEEP, sweep), (notes.SCRIPT, os.fsencode(self.script))):
            if data is not None:
                # Either may hold a password.
                (self.folder / name).touch(0o600)
                (self.folder / name).write_bytes(data)
        submission = notes.Submission(self.folder)
        submission.write("sent", sent := {"jobs": self.jobs, "journals": journals})
        answer = slurm.sbatch(self.command, env)
        if array := answer.array:
            output = self.output_of(array, of_errors=True)
            where = {"array": array, "cluster": answer.cluster, "output": output}
            submission.write("sent", sent | where | {"time": time.time()})
        # With --quiet, sbatch takes the jobs and gives no id.
        elif answer.is_refusal or "--test-only" in self.options:
            shutil.rmtree(self.folder)
            with contextlib.suppress(OSError):
                self.folder.parent.rmdir()
        if answer.is_refusal:
            refusal = ("Slurm has refused the jobs:", answer.remarks, advice_on(answer.remarks))
            raise slurm.SlurmError("\n".join(filter(None, refusal)))
        return answer


def advice_on(refusal: str) -> str | None:
    fixes = (fix for sign, fix in _ADVICE.items() if re.search(sign, refusal, re.IGNORECASE))
    return next(fixes, None)


def _export_all() -> str:
    """A site may set SBATCH_EXPORT=NONE, which only an option overrides."""
    settings = os.environ.get("SBATCH_EXPORT", "").split(",")
    return ",".join(["--export=ALL", *(each for each in settings if "=" in each)])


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
