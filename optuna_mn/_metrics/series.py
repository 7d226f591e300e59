"""Choosing, from all the numbers that are found for one metric, those that are its values."""

from __future__ import annotations

import collections
import math

from optuna_mn._metrics import MOST_REPORTS, Reading, Settled, Source, kinds, units
from optuna_mn._metrics.numbers import digits_in

_MOST_KINDS = 12
# 0.1235 is surely a rounded 0.123456, but 0.5 need not be a rounded 0.53.
_DIGITS_OF_A_ROUNDED_NUMBER = 3


class Series:
    """The values are those of one kind of line. Any other kind may only repeat the last of them."""

    def __init__(self) -> None:
        self.last: Reading | None = None
        self.examples: dict[str, Reading] = {}
        """The last reading of each kind, up to the moment at which two of them differed."""
        self.is_ambiguous = False
        self.two_units: tuple[Reading, Reading] | None = None
        self.settled: Settled | None = None
        """If the trial prints this kind, no other counts."""
        self._count = 0
        self._shown: dict[str, int] = {}
        """How many of the values each kind has shown, without missing one."""
        self._with_unit: Reading | None = None
        self.redrawn: Reading | None = None
        self._summary: Reading | None = None
        self._has_value_since_bar = False
        self._held: collections.deque[Reading] = collections.deque(maxlen=MOST_REPORTS)
        """Readings that count only if no better ones come."""
        self._is_ending = False

    @property
    def kind(self) -> str | None:
        """The kind to settle on.

        The names of files and keys may differ from trial to trial, so they give none. Nor do
        training and validation lines that only happened to agree.
        """
        if self.last is None or self.last.span is None or self.last.selectors:
            return None
        own = kinds.splits_in(self.last.kind)
        alike = (kind for kind, count in self._shown.items() if count == self._count)
        return self.last.kind if all(kinds.splits_in(kind) <= own for kind in alike) else None

    @property
    def only_rounded(self) -> Reading | None:
        """The last rounded reading, if no plain line has told what the metric came to."""
        last, rounded = self.last, self.redrawn
        if rounded is None:
            return None if last else self._summary
        if last is None:
            return rounded
        if last.source is Source.LAST_DRAWING:
            return rounded if rounded.kind == last.kind else None
        return None if self._has_value_since_bar or repeats(rounded, last) else rounded

    def accepts(self, reading: Reading) -> bool:
        """Whether `reading` is the next value."""
        is_ordinary = reading.source is Source.PLAIN and self.settled is None
        if not is_ordinary and self._puts_aside(reading):
            return False
        kind, last = reading.kind, self.last
        if not (self.is_ambiguous and kind in self.examples):
            self.examples[kind] = reading
        if len(self.examples) > _MOST_KINDS:
            del self.examples[next(each for each in self.examples if last and each != last.kind)]
        if last and kind != last.kind:
            if repeats(reading, last):
                if self._shown.get(kind, 0) == self._count - 1 and len(self._shown) < _MOST_KINDS:
                    self._shown[kind] = self._count
                return False
            self.is_ambiguous |= self._shown.get(kind) != self._count
        if self.is_ambiguous:
            return False
        self._count += 1
        self.last, self._shown[kind] = reading, self._count
        self._has_value_since_bar = self.redrawn is not None
        self._check_unit(reading)
        return True

    def release(self) -> list[Reading]:
        """The output has ended. Return what has been held back, if nothing better has come."""
        self._is_ending = True
        return [] if self.last else list(self._held)

    def _puts_aside(self, reading: Reading) -> bool:
        if reading.source is Source.SUMMARY:
            self._summary = reading
        elif reading.source is Source.REDRAWN:
            self.redrawn = reading
        else:
            return not self._is_ending and self._may_be_passed_over(reading)
        return True

    def _may_be_passed_over(self, reading: Reading) -> bool:
        settled, is_chosen = self.settled, reading.source is not Source.UNCHOSEN
        if is_chosen and (settled is None or reading.kind == settled.kind):
            return False
        if is_chosen and settled and kinds.name_other_splits(reading.kind, settled.kind):
            return True
        if is_chosen and settled and self.last:
            return self.last.kind == settled.kind
        if is_chosen and settled and not settled.is_sure_to_come:
            return False
        self._held.append(reading)
        return True

    def _check_unit(self, reading: Reading) -> None:
        first = self._with_unit
        if first is None or reading.unit != first.unit:
            if first and units.differ(first, reading):
                self.two_units = self.two_units or (first, reading)
            elif units.is_telling(reading) and (first is None or reading.unit):
                self._with_unit = reading


def repeats(reading: Reading, last: Reading) -> bool:
    """Whether `reading` is the same number as `last`, to the digits that it shows."""
    if reading.value == last.value or (math.isnan(reading.value) and math.isnan(last.value)):
        return True
    (worth, _), (last_worth, last_digits) = _last_digit(reading), _last_digit(last)
    if last_digits >= _DIGITS_OF_A_ROUNDED_NUMBER:
        worth = max(worth, last_worth)
    return abs(reading.value - last.value) <= 0.500001 * worth


def _last_digit(reading: Reading) -> tuple[float, int]:
    """What its last digit is worth, and how many it shows. A number in a file is exact."""
    digits = digits_in(reading.line[reading.span[1] : reading.span[2]]) if reading.span else None
    if digits is None:
        return 0.0, 0
    # The value may have been converted from another unit.
    whole = int("".join(map(str, digits.digits)))
    worth = abs(reading.value) / whole if whole else float(f"1e{digits.exponent}")
    return worth if math.isfinite(worth) else 0.0, len(digits.digits)
