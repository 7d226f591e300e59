"""Finding out what the ranks of trials that run at the same time are given."""

import types

from harness import processes
from harness.commands import CLI, read_json, trials_in
from harness.jobs import states
from optuna_mn._cluster.host import gpus

PROBE = processes.ROOT / "tests/cluster/programs/probe.py"


def probe_line(*options, trials, size=1, program=()):
    """A search whose trials only end if all of them run at once."""
    line = [*CLI, "run", f"--trials={trials}", f"--ranks-per-trial={size}", "--minimize=y"]
    line += ["--trial-timeout=120", "--timeout=60", "--metric-rank=0"]
    command = ["python", PROBE, "{trial}", trials * size, "{x~uniform(0,1)}", *program]
    return list(map(str, [*line, *options, "--", *command]))


def long_search(*options):
    """A search that is to be refused while its first trials run. Each notes its host."""
    program = "touch on-$(hostname); sleep 1; echo y={y~int(0,999)}"
    return [*CLI, "run", "--trials=99", "--minimize=y", *options, "--", "sh", "-c", program]


def probed(folder, output):
    """What each rank saw, in the order of trials and ranks. Every trial must have completed."""
    assert set(states(trials_in(folder))) == {"COMPLETE"}, output
    ranks = [types.SimpleNamespace(**read_json(path)) for path in folder.glob("seen-*.json")]
    return sorted(ranks, key=lambda each: (each.trial, each.rank))


def probe(folder, *options, under=(), env=None, **settings):
    """Run such a search after the words in `under`. Return what each rank saw, and the output."""
    # The harness sets this for all other tests.
    line = [*under, "env", "-u", "OMP_NUM_THREADS", *probe_line(*options, **settings)]
    code, output = processes.run(line, folder, 180, env=env)
    assert code == 0, output
    return probed(folder, output), output


def launcher_options(arguments):
    return [f"--launcher-arg={each}" for each in arguments]


def gpu_variables(rank):
    return {name: rank.env[name] for name in gpus.VARIABLES if name in rank.env}


def gpus_of_trials(ranks):
    """For each trial, the host and the GPU of each of its ranks."""
    found = {}
    for rank in ranks:
        [listed] = set(gpu_variables(rank).values())
        assert len(listed.split(",")) == int(rank.env["LOCAL_WORLD_SIZE"])
        gpu = listed.split(",")[int(rank.env["LOCAL_RANK"])]
        found.setdefault(rank.trial, []).append((rank.host, gpu))
    return list(found.values())
