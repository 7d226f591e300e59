"""Which slots are free, and which of them a trial takes."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple


class Slot(NamedTuple):
    host: str
    device: int
    """Its place among the host's slots, which chooses its GPU."""


Slots = tuple[Slot, ...]
"""A trial's slots, in the order of its ranks. Each of its hosts has the same number."""


def hosts_of(slots: Iterable[Slot]) -> list[str]:
    return list(dict.fromkeys(slot.host for slot in slots))


def shape(size: int, counts: Iterable[int]) -> tuple[int, int] | None:
    """The fewest hosts that hold `size` in equal shares, and the share, given each host's room."""
    for hosts, count in enumerate(sorted(counts, reverse=True)[:size], 1):
        if size % hosts == 0 and count >= size // hosts:
            return hosts, size // hosts
    return None


class SlotPool:
    def __init__(self, slots: Mapping[str, int]) -> None:
        self.free_count = sum(slots.values())
        self._free = {host: list(range(count)) for host, count in slots.items()}
        self._usable = {host: set(range(count)) for host, count in slots.items()}
        self._order = {host: index for index, host in enumerate(slots)}

    @property
    def usable_count(self) -> int:
        return sum(map(len, self._usable.values()))

    def would_fit(self, size: int, held: Sequence[Slot]) -> bool:
        """Whether a trial of this size would fit once `held` had been given back."""
        if size > self.free_count + len(held):
            return False
        more = collections.Counter(host for host, device in held if device in self._usable[host])
        return (
            shape(size, (len(free) + more[host] for host, free in self._free.items())) is not None
        )

    def could_fit(self, size: int) -> bool:
        """Whether a trial of this size would fit if nothing else were running."""
        return shape(size, map(len, self._usable.values())) is not None

    def sizes_that_fit(self) -> list[int]:
        counts = sorted(map(len, self._usable.values()), reverse=True)
        return sorted({n * each for n, most in enumerate(counts, 1) for each in range(1, most + 1)})

    def take(self, size: int) -> Slots | None:
        found = size <= self.free_count and shape(size, map(len, self._free.values()))
        if not found:
            return None
        hosts, each = found
        # The fullest hosts that have room come first, which keeps whole hosts for large trials.
        roomy = [host for host, free in self._free.items() if len(free) >= each]
        chosen = sorted(roomy, key=lambda host: len(self._free[host]))[:hosts]
        slots: list[Slot] = []
        for host in sorted(chosen, key=self._order.__getitem__):
            slots += (Slot(host, device) for device in self._free[host][:each])
            del self._free[host][:each]
        self.free_count -= size
        return tuple(slots)

    def give_back(self, slots: Slots) -> None:
        for host, device in slots:
            if device in self._usable[host]:
                bisect.insort(self._free[host], device)
                self.free_count += 1

    def retire(self, slots: Sequence[Slot]) -> None:
        """Never give these out again. A trial that holds one keeps it until it ends."""
        for host, device in slots:
            self._usable[host].discard(device)
        self.remove(slots)

    def remove(self, slots: Sequence[Slot]) -> None:
        """Take these very slots, if they are free."""
        for host, device in slots:
            if device in self._free[host]:
                self._free[host].remove(device)
                self.free_count -= 1

    def slots_on(self, host: str) -> list[Slot]:
        return [Slot(host, device) for device in self._usable[host]]

    def are_usable(self, slots: Slots) -> bool:
        return all(device in self._usable[host] for host, device in slots)
