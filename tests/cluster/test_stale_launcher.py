"""What a killed launcher of Open MPI leaves behind, where process ids repeat."""

import shlex

import pytest
from harness import processes
from harness.commands import CLI, trials_in, write
from harness.processes import OPENMPI

pytestmark = pytest.mark.cluster


def test_the_next_launch_starts_and_leaves_no_folder(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    line = [*CLI, "run", "--framework=mpi", f"--launcher={OPENMPI}/mpiexec", "--ranks=1"]
    line += ["--trials=1", "--minimize=y", "--", "echo", "y={y~int(0,9)}"]
    # The killed launcher's files are copied for each id that the next one may get.
    write(
        tmp_path,
        "job.sh",
        f"""
        ip link set lo up; unset PRTE_MCA_prte_tmpdir_base; export TMPDIR={temporary}
        {OPENMPI}/mpiexec -n 1 sh -c 'touch up; exec sleep 60' & killed=$!
        until [ -e up ]; do sleep 0.1; done; kill -9 $killed; wait
        for id in $(seq 10000 10200); do
            mkdir $TMPDIR/ompi.$id && cp $TMPDIR/ompi.$killed/pmix.* $TMPDIR/ompi.$id
        done
        echo 10000 > /proc/sys/kernel/ns_last_pid
        {OPENMPI}/mpiexec -n 1 true || echo "Open MPI cannot start here"
        {shlex.join(map(str, line))}
        """,
    )
    apart = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]

    code, output = processes.run([*apart, "sh", "job.sh"], tmp_path)

    assert (code, "Open MPI cannot start here" in output) == (0, True), output
    assert [trial.state.name for trial in trials_in(tmp_path)] == ["COMPLETE"]
    assert list(temporary.glob("optuna-mn-*")) == []
