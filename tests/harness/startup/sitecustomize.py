"""Python runs this at the start of every process that a test launches."""

import atexit
import gc
import sys

# A third of the time that torch takes to import goes to the garbage collector.
gc.set_threshold(200_000)
# The launcher itself is not under test, so it may skip the collection at exit too.
if sys.orig_argv[1:2] and sys.orig_argv[1].endswith("/torchrun"):
    atexit.register(gc.freeze)
