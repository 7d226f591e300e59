"""Python runs this at the start of every process that a test or a benchmark launches."""

import atexit
import gc
import os
import sys

# A third of the time that torch takes to import goes to the garbage collector.
gc.set_threshold(200_000)
# Collecting all of torch at exit takes another second. The ranks of the harness's jobs still do
# it, since their tests check that a job exits cleanly, and so do the ranks of the benchmarks.
is_torchrun = any(word.endswith("/torchrun") for word in sys.orig_argv[1:2])
if is_torchrun or ("PYTEST_CURRENT_TEST" in os.environ and "harness.rank" not in sys.orig_argv):
    atexit.register(gc.freeze)
