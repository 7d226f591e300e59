"""A metric file on a real GlusterFS, where a client may see an old size for a second."""

import shlex

import pytest
from harness import processes
from harness.commands import CLI, trials_in, write
from harness.processes import need

pytestmark = pytest.mark.cluster

# It runs in namespaces of its own, so its servers and mounts end with it.
WITH_TWO_MOUNTS = """
    set -e
    ip link set lo up
    ip link add one type veth peer two; ip address add 10.9.0.1/24 dev one; ip link set one up
    ip link set two up
    hostname server; echo '10.9.0.1 server' > hosts; mount --bind hosts /etc/hosts
    for folder in /run /var/lib/glusterd /var/log/glusterfs; do mount -t tmpfs none $folder; done
    glusterd
    gluster --mode=script volume create data server:$PWD/brick force
    gluster volume start data
    for each in writer reader; do mkdir $each; mount -t glusterfs server:/data $each; done
    "$@"
"""


def test_the_last_row_counts_though_another_rank_has_only_just_written_it(tmp_path):
    need("glusterd")
    write(tmp_path, "mounts.sh", WITH_TWO_MOUNTS)
    write(
        tmp_path,
        "train.sh",
        """
        [ $RANK = 0 ] && { until [ -e ended-$2 ]; do sleep 0.02; done; exit; }
        for row in y 9 8 7 $1; do sleep 0.3; echo $row >> writer/$2.csv; done
        touch ended-$2
        """,
    )
    line = "--ranks 2 --ranks-per-trial 2 --trials 3 --minimize y --metric-file reader/{trial}.csv"
    line += " -- sh train.sh {x~uniform(0,1)} {trial}"
    apart = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc"]

    code, output = processes.run(
        [*apart, "--kill-child", "sh", "mounts.sh", *CLI, "run", *shlex.split(line)], tmp_path
    )

    assert code == 0, output
    assert [trial.value == trial.params["x"] for trial in trials_in(tmp_path)] == [True] * 3
