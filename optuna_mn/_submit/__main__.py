"""``python -m optuna_mn._submit FOLDER LINE...``. Queued batch scripts name this module."""

import sys
from pathlib import Path

from optuna_mn._submit.runner import Runner

if __name__ == "__main__":
    sys.exit(Runner(Path(sys.argv[1])).run(sys.argv[2:]))
