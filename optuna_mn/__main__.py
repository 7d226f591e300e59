"""The entry point of both ``optuna-mn`` and ``python -m optuna_mn``."""

import sys

from optuna_mn import __version__, _cli


def main() -> int:
    return _cli.execute(sys.argv[1:], __version__)


if __name__ == "__main__":
    sys.exit(main())
