"""Which slots are free, and which of them a trial takes."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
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
    """A host is healthy, unless `restrict` has named it.

    With `spans_alike`, a trial on several hosts takes only devices that each of them has. So on a
    host of four slots and one of two, it can have devices 0 and 1 of each.
    """

    def __init__(self, slots: Mapping[str, int], *, spans_alike: bool = False) -> None:
        self._sizes = dict(slots)
        self._levels = sorted(set(slots.values())) if spans_alike else []
        """The sizes that the smallest of a trial's hosts may have, if that matters."""
        self._free_count = sum(slots.values())
        self._free = {host: list(range(count)) for host, count in slots.items()}
        self._usable = {host: set(range(count)) for host, count in slots.items()}
        self._order = {host: index for index, host in enumerate(slots)}
        self._blamed: set[str] = set()
        self._closed: set[str] = set()
        self._written_off: set[str] = set()

    def restrict(
        self, blamed: Iterable[str], closed: Iterable[str], written_off: Iterable[str] = ()
    ) -> None:
        """Each of these holds the next.

        Args:
            blamed: These hosts come last, and each closes as soon as it is given a trial.
            closed: These take no trial for now.
            written_off: These are no longer waited for.
        """
        self._blamed, self._closed, self._written_off = set(blamed), set(closed), set(written_off)

    @property
    def free_count(self) -> int:
        return self._free_count - sum(len(self._free[host]) for host in self._closed)

    @property
    def healthy_count(self) -> int:
        return sum(_counts(self._usable, self._blamed))

    @property
    def is_restricted(self) -> bool:
        return bool(self._blamed)

    def is_open(self, slots: Slots) -> bool:
        return self._closed.isdisjoint(host for host, _ in slots)

    def is_healthy(self, host: str) -> bool:
        return host not in self._blamed

    def are_healthy(self, slots: Slots) -> bool:
        return not self._blamed or self._blamed.isdisjoint(host for host, _ in slots)

    def would_fit(self, size: int, held: Sequence[Slot], *, healthy: bool = False) -> bool:
        """Whether a trial of this size would fit once `held` had been given back."""
        if size > self._free_count + len(held):
            return False
        left_out = self._blamed if healthy else self._closed
        return self._find(size, self._free, left_out, held) is not None

    def could_fit(self, size: int, *, healthy: bool = False) -> bool:
        """Whether a trial of this size would fit if nothing else were running."""
        left_out = self._blamed if healthy else self._written_off
        return self._find(size, self._usable, left_out) is not None

    def sizes_that_fit(self) -> list[int]:
        counts = sorted(_counts(self._usable, self._written_off), reverse=True)
        return sorted({n * each for n, most in enumerate(counts, 1) for each in range(1, most + 1)})

    def take(self, size: int) -> Slots | None:
        if size > self.free_count:
            return None
        found = self._find(size, self._free, self._blamed)
        if not (found := found or self._find(size, self._free, self._closed)):
            return None
        hosts, each, room = found
        roomy = [host for host, count in room.items() if count >= each]
        # The fullest hosts that have room come first, which keeps whole hosts for large trials.
        roomy.sort(key=lambda host: (host in self._blamed, len(self._free[host])))
        # A trial on one host leaves the first devices to those that can use no others.
        part = slice(-each, None) if self._levels and hosts == 1 else slice(each)
        slots: list[Slot] = []
        for host in sorted(roomy[:hosts], key=self._order.__getitem__):
            slots += (Slot(host, device) for device in self._free[host][part])
            del self._free[host][part]
        self._free_count -= size
        self.occupy(slots)
        return tuple(slots)

    def occupy(self, slots: Iterable[Slot]) -> None:
        """These slots, which have been taken, get a new trial."""
        self._closed |= self._blamed.intersection(host for host, _ in slots)

    def give_back(self, slots: Slots) -> None:
        for host, device in slots:
            if device in self._usable[host]:
                bisect.insort(self._free[host], device)
                self._free_count += 1

    def retire(self, slots: Slots) -> None:
        """Never give these out again, once they have been given back."""
        for host, device in slots:
            self._usable[host].discard(device)

    def remove(self, slots: Sequence[Slot]) -> None:
        """Take these very slots, if they are free."""
        for host, device in slots:
            if device in self._free[host]:
                self._free[host].remove(device)
                self._free_count -= 1

    def _find(
        self,
        size: int,
        devices: Mapping[str, Collection[int]],
        left_out: set[str],
        held: Sequence[Slot] = (),
    ) -> tuple[int, int, dict[str, int]] | None:
        """A trial's `shape` on `devices` and `held` together, and the room on each host."""
        fits = []
        for level in self._levels or [0]:
            if not level:
                room = {host: len(each) for host, each in devices.items() if host not in left_out}
            else:
                large = (h for h in devices if self._sizes[h] >= level and h not in left_out)
                room = {host: sum(device < level for device in devices[host]) for host in large}
            for host, device in held:
                if host in room and (not level or device < level):
                    room[host] += 1
            if found := shape(size, room.values()):
                fits.append((*found, room))
        return min(fits, key=lambda fit: fit[0], default=None)


def _counts(devices: Mapping[str, Sized], left_out: set[str]) -> list[int]:
    return [len(each) for host, each in devices.items() if host not in left_out]
