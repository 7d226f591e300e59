"""Which slots are free, and which of them a trial takes."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple


class Slot(NamedTuple):
    host: str
    device: int
    """Its place among the host's slots, which chooses its GPU."""


Slots = tuple[Slot, ...]
"""A trial's slots, in the order of its ranks. Each of its hosts has the same number."""


def hosts_of(slots: Iterable[Slot]) -> list[str]:
    return list(dict.fromkeys(slot.host for slot in slots))


def gpu_of(device: int, slots: int, gpus: int) -> int:
    """Which of a host's GPUs a slot is on. The slots of one GPU are next to each other."""
    return device * gpus // slots


def shape(size: int, counts: Iterable[int]) -> tuple[int, int] | None:
    """The fewest hosts that hold `size` in equal shares, and the share, given each host's room."""
    for hosts, count in enumerate(sorted(counts, reverse=True)[:size], 1):
        if size % hosts == 0 and count >= size // hosts:
            return hosts, size // hosts
    return None


class _Fit(NamedTuple):
    hosts: int
    each: int
    room: dict[str, int]
    """How many ranks each host could take."""
    level: int
    """Only this many GPUs of each host were looked at, or all for 0."""


class SlotPool:
    """A host is healthy, unless `restrict` has named it.

    If a host has fewer `gpus` than slots, its slots share them. A trial then takes at most one slot
    of each GPU, and goes where the fewest other trials are.

    With `spans_alike`, a trial on several hosts takes only GPUs that each of them has. So on a
    host of four and one of two, it can have GPUs 0 and 1 of each.
    """

    def __init__(
        self,
        slots: Mapping[str, int],
        gpus: Mapping[str, int] | None = None,
        *,
        spans_alike: bool = False,
    ) -> None:
        self._sizes = dict(slots)
        self._gpus = dict(gpus or slots)
        self.is_shared = self._gpus != self._sizes
        self._levels = sorted(set(self._gpus.values())) if spans_alike else []
        """How many GPUs the smallest of a trial's hosts may have, if that matters."""
        self._free_count = sum(slots.values())
        self._free = {host: list(range(count)) for host, count in slots.items()}
        self._usable = {host: set(range(count)) for host, count in slots.items()}
        self._working: dict[tuple[str, int], set[int]] = collections.defaultdict(set)
        """For each shared GPU, its slots that have a trial or are about to get one."""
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
    def unshared_count(self) -> int:
        """How many ranks could start now, each on a GPU that no other trial is using."""
        return sum(self._room(self._free_with(0), self._closed).values())

    @property
    def healthy_count(self) -> int:
        """Slots that share a GPU count as one."""
        return sum(self._room(self._usable, self._blamed).values())

    @property
    def is_restricted(self) -> bool:
        return bool(self._blamed)

    def is_open(self, slots: Slots) -> bool:
        return self._closed.isdisjoint(host for host, _ in slots)

    def is_healthy(self, host: str) -> bool:
        return host not in self._blamed

    def are_healthy(self, slots: Slots) -> bool:
        return not self._blamed or self._blamed.isdisjoint(host for host, _ in slots)

    def neighbours(self, slots: Iterable[Slot]) -> int:
        """The most other trials that are using one of these slots' GPUs."""
        others = (self._working[h, self._gpu(h, device)] - {device} for h, device in slots)
        return max(map(len, others)) if self.is_shared else 0

    def would_fit(self, size: int, held: Sequence[Slot]) -> bool:
        """Whether a trial of this size would fit once `held` had been given back."""
        if size > self._free_count + len(held):
            return False
        return self._find(size, self._free, self._closed, held) is not None

    def would_fit_alone(self, size: int, held: Sequence[Slot] = ()) -> bool:
        """The same, but on healthy hosts, and on GPUs that no other trial is using."""
        unshared = [slot for slot in held if not self.neighbours([slot])]
        return self._find(size, self._free_with(0), self._blamed, unshared) is not None

    def could_fit(self, size: int, *, healthy: bool = False) -> bool:
        """Whether a trial of this size would fit if nothing else were running."""
        left_out = self._blamed if healthy else self._written_off
        return self._find(size, self._usable, left_out) is not None

    def sizes_that_fit(self) -> list[int]:
        counts = sorted(self._room(self._usable, self._written_off).values(), reverse=True)
        return sorted({n * each for n, most in enumerate(counts, 1) for each in range(1, most + 1)})

    def take(self, size: int) -> Slots | None:
        if size > self.free_count:
            return None
        for left_out in (self._blamed, self._closed):
            for free in self._ever_more_crowded():
                if fit := self._find(size, free, left_out):
                    slots = self._choose(fit, free)
                    self.remove(slots)
                    self.occupy(slots)
                    return slots
        return None

    def occupy(self, slots: Slots) -> None:
        """These slots, which have been taken, get a new trial."""
        self._closed |= self._blamed.intersection(host for host, _ in slots)
        for host, device in slots if self.is_shared else ():
            self._working[host, self._gpu(host, device)].add(device)

    def vacate(self, slots: Iterable[Slot]) -> None:
        """These slots have no trial, though their workers may still hold them."""
        for host, device in slots if self.is_shared else ():
            self._working[host, self._gpu(host, device)].discard(device)

    def give_back(self, slots: Slots) -> None:
        self.vacate(slots)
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

    def _gpu(self, host: str, device: int) -> int:
        return gpu_of(device, self._sizes[host], self._gpus[host])

    def _load(self, host: str, device: int) -> int:
        """How many trials are using this slot's GPU."""
        return len(self._working[host, self._gpu(host, device)]) if self.is_shared else 0

    def _free_with(self, most: int) -> Mapping[str, list[int]]:
        """The free slots of the GPUs that at most this many trials are using."""
        if not self.is_shared:
            return self._free
        return {h: [n for n in free if self._load(h, n) <= most] for h, free in self._free.items()}

    def _ever_more_crowded(self) -> Iterator[Mapping[str, list[int]]]:
        return map(self._free_with, sorted({0, *map(len, self._working.values())}))

    def _choose(self, fit: _Fit, free: Mapping[str, list[int]]) -> Slots:
        def best_on(host: str) -> list[int]:
            on_each_gpu = {self._gpu(host, device): device for device in reversed(free[host])}
            # A trial on one host leaves the first GPUs to those that can use no others.
            gpus = sorted(on_each_gpu, reverse=bool(self._levels) and fit.hosts == 1)
            if fit.level and fit.hosts > 1:
                gpus = [gpu for gpu in gpus if gpu < fit.level]
            devices = sorted(map(on_each_gpu.__getitem__, gpus), key=lambda n: self._load(host, n))
            return sorted(devices[: fit.each])

        def preference(host: str) -> tuple[bool, int, int]:
            load = sum(self._load(host, n) for n in best_on(host)) if self.is_shared else 0
            # The fullest hosts that have room come first, which keeps whole hosts for large trials.
            return host in self._blamed, load, len(free[host])

        roomy = sorted((h for h, count in fit.room.items() if count >= fit.each), key=preference)
        hosts = sorted(roomy[: fit.hosts], key=self._order.__getitem__)
        return tuple(Slot(host, device) for host in hosts for device in best_on(host))

    def _find(
        self,
        size: int,
        devices: Mapping[str, Collection[int]],
        left_out: set[str],
        held: Sequence[Slot] = (),
    ) -> _Fit | None:
        """A trial's `shape` on `devices` and `held` together."""
        more: dict[str, list[int]] = {}
        for host, device in held:
            more.setdefault(host, [*devices[host]]).append(device)
        fits = []
        for level in self._levels or [0]:
            room = self._room({**devices, **more} if more else devices, left_out, level)
            if found := shape(size, room.values()):
                fits.append(_Fit(*found, room, level))
        return min(fits, key=lambda fit: fit.hosts, default=None)

    def _room(
        self, devices: Mapping[str, Collection[int]], left_out: set[str], level: int = 0
    ) -> dict[str, int]:
        """How many ranks of one trial these devices hold on each host."""
        if not (level or self.is_shared):
            return {host: len(each) for host, each in devices.items() if host not in left_out}
        hosts = (host for host in devices if host not in left_out and self._gpus[host] >= level)
        gpus = {host: {self._gpu(host, device) for device in devices[host]} for host in hosts}
        return {host: sum(not level or gpu < level for gpu in gpus[host]) for host in gpus}
