"""The entry point of both ``optuna-mn`` and ``python -m optuna_mn``."""

import io
import sys

from optuna_mn import __version__, _cli


def main() -> int:
    # A program's text is read as UTF-8, and must be printable whatever the locale is.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    return _cli.execute(sys.argv[1:], __version__)


if __name__ == "__main__":
    sys.exit(main())
