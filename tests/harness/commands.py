"""Running searches over commands, and small programs to tune."""

import json
import re
import shlex
import sys
import textwrap

import optuna
import pytest

from harness import processes

CLI = [sys.executable, "-m", "optuna_mn"]


def run(line, folder, under=(), **options):
    """Run `optuna-mn run` with this line. Return the exit code and the output."""
    return processes.run([*under, *CLI, "run", *shlex.split(line)], folder, **options)


def storage_in(folder):
    """The default storage of `optuna-mn run` there, or the database that a test has named."""
    if (folder / "optuna-mn.db").exists():
        return f"sqlite:///{folder}/optuna-mn.db"
    backend = optuna.storages.journal.JournalFileBackend(str(folder / "optuna-mn.journal"))
    return optuna.storages.JournalStorage(backend)


def trials_in(folder, name=None):
    storage = optuna.storages.get_storage(storage_in(folder))
    try:
        [study] = (each for each in storage.get_all_studies() if name in (None, each.study_name))
        return storage.get_all_trials(study._study_id)
    finally:
        if engine := getattr(getattr(storage, "_backend", None), "engine", None):
            engine.dispose()


def failure_of(trial):
    return trial.user_attrs["optuna_mn:failure"]


def write(folder, name, text):
    (folder / name).write_text(textwrap.dedent(text))


def write_program(folder, name, body):
    """A shell script that can be run by its name."""
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)


def drive(folder, body):
    """Run `body` in a driver of its own. Return its output, and the study's trials."""
    head = """
        import functools, json, re, resource, sys
        import optuna, optuna_mn

        # The ranks of these small programs are meant to be copies.
        Command = functools.partial(optuna_mn.Command, metric_rank=0)

        def make_study(framework="torch", ranks=2, ranks_per_trial=2, **options):
            cluster = optuna_mn.Cluster(framework, ranks=ranks)
            return optuna_mn.create_study(
                storage="sqlite:///optuna-mn.db", comm=cluster, ranks_per_trial=ranks_per_trial,
                checkpoint_dir="checkpoints", **{"pruner": optuna.pruners.NopPruner()} | options,
            )

        def scripts(*texts):
            return lambda trial: ["sh", "-c", texts[trial.number]]
    """
    (folder / "driver.py").write_text(textwrap.dedent(head) + textwrap.dedent(body))
    code, output = processes.run([sys.executable, "driver.py"], folder)
    assert code == 0, output
    return output, trials_in(folder)


def read_json(path):
    return json.loads(path.read_text())


def run_script(folder, text, *arguments, launcher="alone", ranks=1):
    """Run `text` as a user's script, which must succeed, and return its output."""
    write(folder, "tune.py", text)
    code, output = processes.run(processes.command(launcher, ranks, "tune.py", *arguments), folder)
    assert code == 0, output
    return output


def rank_log(folder, trial=0, rank=0):
    [path] = folder.glob(f"optuna-mn-logs/*/trial-{trial}/rank-{rank}.log")
    return path.read_text()


def facts_of(here, options=""):
    """What `optuna-mn status --json` prints, through the fixture `here`."""
    code, output = here(f"status --json {options}")
    assert code == 0, output
    [line] = (line for line in output.splitlines() if line.startswith("{"))
    return json.loads(line, parse_constant=pytest.fail)


def offers_in(output):
    """The options that a stop offers, as they would be pasted, by the words before them."""
    lines = re.findall(r"(?m)^((?:For|If|To) .*\w)  (--.*)$", output)
    return dict(lines)


def offer_for(output, words):
    [options] = (each for lead, each in offers_in(output).items() if words in lead)
    return options
