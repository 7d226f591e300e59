"""The rows of a rewritten metric file that are not new."""

from __future__ import annotations

import collections
import dataclasses

from optuna_mn._metrics import MOST_REPORTS, Found, Reading


@dataclasses.dataclass
class Repeats:
    """A file that is rewritten may list its earlier values again."""

    known: list[str] = dataclasses.field(default_factory=list)
    place: int = 0

    def is_new(self, found: Found) -> bool:
        if not isinstance(found, Reading) or self.place >= MOST_REPORTS:
            return True
        key, place = _key(found), self.place
        self.place += 1
        if self.known[place : place + 1] == [key]:
            return False
        self.known[place:] = [key]
        return True


class CopiedRows:
    """A program may rewrite a file with all the rows of earlier runs, and its own among them.

    It may also overwrite them, and happen to repeat some. So the old rows count as copied only if
    all of them are there, with at least one more.
    """

    def __init__(self, old: list[Found]) -> None:
        self._old = _counted(old)
        self._left = self._old.copy()
        self._held: list[Found] | None = []
        """It is None once the program is known to copy, or not to."""

    def restart(self) -> None:
        """The file has been rewritten again."""
        self._left = self._old.copy()
        self._held = None if self._held is None else []

    def sift(self, found: list[Found], *, is_whole: bool, is_last: bool = False) -> list[Found]:
        """`is_whole` tells that all of the file has been read, and `is_last` that no more comes."""
        if self._held is not None:
            self._held += found
            if not is_whole and len(self._held) <= self._old.total() + MOST_REPORTS:
                return []
            keys = _counted(self._held)
            if keys <= self._old and not is_last:
                return []
            if not keys > self._old:
                self._old, self._left = collections.Counter(), collections.Counter()
            found, self._held = self._held, None
        return list(filter(self._is_own, found)) if self._old else found

    def _is_own(self, found: Found) -> bool:
        if is_copied := isinstance(found, Reading) and self._left[key := _key(found)] > 0:
            self._left[key] -= 1
        return not is_copied


def _counted(found: list[Found]) -> collections.Counter[str]:
    return collections.Counter(_key(each) for each in found if isinstance(each, Reading))


def _key(reading: Reading) -> str:
    return repr((reading.metric, reading.value, reading.step))
