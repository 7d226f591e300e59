"""`optuna-mn run` on several hosts, through Slurm and through ssh. Run by `make test-cluster`."""

import shlex
import shutil
import sys
import time

import pytest
from harness import docs, processes
from harness.commands import CLI, failure_of, trials_in, write, write_program
from harness.hosts import OVER_TCP
from harness.jobs import states
from harness.processes import BIN, ENV, ROOT, wait_until
from harness.submitting import Submitted

pytestmark = pytest.mark.cluster
EXAMPLES = ROOT / "examples" / "command"
TEXT = "it's $(touch made); a  b"


@pytest.mark.parametrize(("how", "framework"), [("srun", "mpi"), ("srun", "torch"), ("ssh", "mpi")])
def test_a_trial_spans_two_hosts_and_its_text_stays_text(how, framework, hosts, tmp_path, request):
    assert processes.run([BIN / "mpicc", EXAMPLES / "relax.c", "-o", "relax"], tmp_path)[0] == 0
    write(tmp_path, "note.sh", 'echo "$(hostname) $1" > rank-$RANK; shift; exec "$@"')
    options, env, prefix = ["--framework", framework, "--ranks-per-trial", 2], dict(OVER_TCP), []
    if how == "srun":
        env |= request.getfixturevalue("slurm").env
        prefix = ["salloc", "--nodes=2", "--ntasks-per-node=1"]
    else:
        options += ["--hosts", "node1:1,node2:1"]
        options += [word for each in hosts.launcher_args for word in ("--launcher-arg", each)]
    metric, reports, *program = {
        "mpi": ["residual", 2, "./relax", "{x~uniform(1,1.5)}", 100],
        "torch": ["val_loss", 3, "python", EXAMPLES / "train.py", "--epochs={x~int(2,2)}"],
    }[framework]
    command = ["sh", "note.sh", f'{{text~choice("{TEXT}")}}', *program]
    line = [*CLI, "run", *options, "--trials", 1, "--minimize", metric, "--", *command]

    code, output = processes.run(hosts.on("node1", *prefix, *line), tmp_path, env=env)

    assert code == 0, output
    [trial] = trials_in(tmp_path)
    assert (trial.state.name, len(trial.intermediate_values)) == ("COMPLETE", reports)
    notes = [(tmp_path / f"rank-{rank}").read_text() for rank in range(2)]
    assert notes == [f"node1 {TEXT}\n", f"node2 {TEXT}\n"]
    assert not (tmp_path / "made").exists()


def wait_for_the_end(slurm, job):
    def state():
        time.sleep(0.5)
        found = slurm.field(job, "JobState")
        return found if found in ("COMPLETED", "FAILED", "CANCELLED") else None

    return wait_until(state)


def test_the_manuals_line_for_submit(slurm, tmp_path):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    # The checkout need not be installed.
    write_program(tmp_path, "optuna-mn", f'exec {sys.executable} -m optuna_mn "$@"')
    slurm.env |= OVER_TCP | {"PATH": f"{tmp_path}:{ENV['PATH']}"}
    typed = docs.snippet("submit.md", "# A command in two jobs", "sh").replace("\\\n", "")
    search = Submitted(slurm, tmp_path, "optuna-mn.journal")

    search.submit(*shlex.split(typed.replace("20", "2"), comments=True)[2:])

    assert {search.end_of(0), search.end_of(1)} <= {"COMPLETED", "CANCELLED"}, search.output()
    curves = [list(t.intermediate_values) for t in search.trials() if t.state.name == "COMPLETE"]
    assert curves in ([list(range(21))] * 2, [list(range(21))] * 3)
    assert search.output().count("Best trial ") == 1


def test_a_cancelled_job_does_not_complete_a_command_that_exits_0(slurm, tmp_path):
    write(tmp_path, "polite.sh", "trap 'exit 0' TERM; echo y=1; touch up-$RANK; sleep 600 & wait")
    line = [*CLI, "run", "--ranks-per-trial=2", "--minimize=y", "sh", "polite.sh", "{x~int(0,9)}"]
    options = ["--parsable", "--nodes=2", "--ntasks-per-node=1"]

    job = slurm("sbatch", *options, f"--wrap=exec {shlex.join(line)}", cwd=tmp_path)
    wait_until(lambda: len(list(tmp_path.glob("up-*"))) == 2)
    slurm("scancel", job)

    assert wait_for_the_end(slurm, job) == "CANCELLED"
    trials = trials_in(tmp_path)
    assert states(trials) == ["FAIL", "WAITING"], (tmp_path / f"slurm-{job}.out").read_text()
    assert failure_of(trials[0])["interrupted"]
