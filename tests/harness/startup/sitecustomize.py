"""Python runs this at the start of every process that a test or a benchmark launches."""

import atexit
import gc
import os
import sys

# A third of the time that torch takes to import goes to the garbage collector.
gc.set_threshold(200_000)
# Collecting all of torch at exit takes another second. The ranks of the harness's jobs still do
# it, since their tests check that a job exits cleanly, and so do the ranks of the benchmarks.
is_a_test = "PYTEST_CURRENT_TEST" in os.environ
is_torchrun = any(word.endswith("/torchrun") for word in sys.orig_argv[1:2])
if is_torchrun or (is_a_test and "harness.rank" not in sys.orig_argv):
    atexit.register(gc.freeze)


class BatchPolicyForTorch:
    """With more threads than cores, gloo's thread spins on a lock whose holder it has pre-empted.

    Under the batch policy a thread that wakes up pre-empts nobody. MPI is left as it is, since
    there the policy keeps the messenger's thread waiting.
    """

    def find_spec(self, name, *rest):
        if name == "torch.distributed" and hasattr(os, "SCHED_BATCH"):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


if is_a_test:
    sys.meta_path.insert(0, BatchPolicyForTorch())


def made_up_affinity(pid):
    """What this process's parent has been pinned to, or else all that Slurm has given the step."""
    if os.path.exists(pinned := f"pinned-{os.getppid()}"):
        with open(pinned) as file:
            return set(map(int, file.read().split()))
    first = int(os.environ["FIRST_MADE_UP_CPU"])
    return set(range(first, first + int(os.environ["SLURM_CPUS_ON_NODE"])))


def pin_to_made_up_cpus(pid, cpus):
    with open(f"pinned-{os.getpid()}", "w") as file:
        print(*cpus, file=file)


# A test Slurm's nodes have more cores than this machine, so Linux cannot confine steps to them.
if "FIRST_MADE_UP_CPU" in os.environ and "SLURM_STEP_ID" in os.environ:
    os.sched_getaffinity, os.sched_setaffinity = made_up_affinity, pin_to_made_up_cpus


def pose_as_a_host(event, arguments):
    if event == "os.putenv" and arguments[0] == b"RANK":
        os.environ["NCCL_HOSTID"] = f"host-{int(arguments[1])}"


# NCCL takes two ranks on one card if it believes that they are on different hosts.
if "RANKS_POSE_AS_HOSTS" in os.environ:
    # A forked worker gets its rank long after Python has started.
    sys.addaudithook(pose_as_a_host)
    if "RANK" in os.environ:
        os.environ["NCCL_HOSTID"] = "host-" + os.environ["RANK"]

# A worker joins its group before it runs any of a test's code.
if "MADE_UP_NCCL" in os.environ and sys.orig_argv[-1] == "worker":
    from harness import fake_nccl

    fake_nccl.install(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
