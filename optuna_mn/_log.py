"""Our logger, and the wording that several messages share."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
from collections.abc import Iterable, Iterator

import optuna

from optuna_mn._passwords import scrub


def _hide_passwords(record: logging.LogRecord) -> bool:
    record.msg, record.args = scrub(record.getMessage()), None
    return True


# A child of Optuna's logger, so that it follows `set_verbosity` and stays off the progress bar.
logger = optuna.logging.get_logger("optuna.mn")
logger.addFilter(_hide_passwords)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keep Optuna from logging that this thread has created a study in memory.

    The verbosity is left alone, because all threads share it.
    """
    thread = threading.get_ident()
    announcer = logging.getLogger(optuna.storages.InMemoryStorage.__module__)

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    announcer.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        announcer.removeFilter(is_from_another_thread)


def printable(text: object) -> str:
    """A name or a message must not move the cursor or change the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def name_ranks(ranks: Iterable[int]) -> str:
    """Spell a set of ranks as "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    runs = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        runs.append(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}")
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(runs)


def by_rank(texts: Iterable[tuple[int, str]]) -> str:
    """List what each rank says, with ranks that say the same on one line."""
    sides: dict[str, list[int]] = {}
    for rank, text in texts:
        sides.setdefault(text, []).append(rank)
    labels = {text: name_ranks(ranks) + ":" for text, ranks in sides.items()}
    width = max(map(len, labels.values()), default=0)
    return "\n".join(f"  {label:<{width}}  {text}".rstrip() for text, label in labels.items())
