"""The points that trials have taken, and the way to one that is still open.

An objective reveals its space one suggestion at a time, so the points form a tree. A **branch**
holds the trials that agree on the parameters so far, and its **room** is a lower bound on how many
more trials it takes without a repeat. A full branch has room of less than 1: the less, the more
often its points have been repeated.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution

from optuna_mn._sampling.space import count_of, value_at

Distributions = Mapping[str, BaseDistribution]
Params = Mapping[str, Any]
Condition = Mapping[str, Collection[Any]]
"""The values that other parameters must have, for a trial to ask for one more."""

# Once a space is used up, the points that have failed are the last to be repeated.
_WEIGHT_OF_A_FAILURE = 1_000
# A running trial may yet ask for more parameters, so its branch is the first of the full ones.
_ROOM_IN_DOUBT = 0.5


@dataclasses.dataclass(frozen=True)
class Point:
    params: Params
    """For a running trial, also the values that it is going to get."""
    asked: Distributions
    """The parameters that the trial has asked for, in order."""
    is_running: bool
    has_failed: bool = False


def is_met(condition: Condition, params: Params) -> bool:
    return all(name in params and params[name] in values for name, values in condition.items())


def _key(value: Any) -> Hashable:
    """It is the same for values that differ only by rounding, or by having been stored."""
    if isinstance(value, float):
        return "nan" if math.isnan(value) else float(f"{value:.14g}")
    if value is None or isinstance(value, int | str):
        return value
    return json.dumps(value, default=repr)


class _Branch:
    """It is split only when it is asked to be, so most of a large study's tree is never built."""

    __slots__ = ("_parts", "points", "room", "running")

    def __init__(self) -> None:
        self.points: dict[int, Point] = {}
        self.running: dict[int, Point] = {}
        self.room: float | None = None
        self._parts: dict[str, dict[Hashable, _Branch]] = {}

    def part(self, name: str, value: Any) -> _Branch:
        if name not in self._parts:
            self._parts[name] = {}
            for number, point in self.points.items():
                if name in point.params:
                    self._part_for(name, point).add(number, point)
        return self._parts[name].get(_key(value)) or _Branch()

    def add(self, number: int, point: Point) -> None:
        self.points[number], self.room = point, None
        if point.is_running:
            self.running[number] = point
        for name in self._parts.keys() & point.params.keys():
            self._part_for(name, point).add(number, point)

    def remove(self, number: int) -> None:
        point, self.room = self.points.pop(number), None
        self.running.pop(number, None)
        for name in self._parts.keys() & point.params.keys():
            self._part_for(name, point).remove(number)

    def _part_for(self, name: str, point: Point) -> _Branch:
        return self._parts[name].setdefault(_key(point.params[name]), _Branch())


class Points:
    """With `whole`, a trial is known to ask for just those parameters whose conditions it meets.

    There, a parameter comes after those that its condition names.
    """

    def __init__(
        self, whole: Distributions | None = None, conditions: Mapping[str, Condition] | None = None
    ) -> None:
        self.latest = dict(whole or {})
        """Each parameter's distribution, as it was last asked for."""
        self._whole = whole or {}
        self._conditions = conditions or {}
        self._changed: set[str] = set()
        """The parameters whose range has changed. Other ranges may depend on earlier values."""
        self._root = _Branch()

    def put(self, number: int, point: Point | None) -> None:
        """Set the point of a trial, or with None leave it open to others."""
        if number in self._root.points:
            self._root.remove(number)
        if point:
            self._root.add(number, point)

    def note(self, name: str, distribution: BaseDistribution, params: Params) -> None:
        """A trial has asked for this. `params` holds the values that it had got, in order."""
        if name in self._whole or self.latest.setdefault(name, distribution) == distribution:
            return
        self.latest[name] = distribution
        branch, chosen = self._root, dict[str, Any]()
        for earlier in params:
            if earlier == name:
                break
            branch, chosen = (
                branch.part(earlier, params[earlier]),
                chosen | {earlier: params[earlier]},
            )
        before = self._next(branch, chosen)
        if name in self._changed or (before and before[0] == name and before[1] != distribution):
            self._changed.add(name)
            # Any branch's room may have changed.
            points, self._root = self._root.points, _Branch()
            for number, point in points.items():
                self._root.add(number, point)

    def room(self) -> float:
        return self._room(self._root, {})

    def is_open(self, params: Params, given: Params) -> bool:
        """Whether `params` is a new point, as far as the parameters beyond those `given` go."""
        return all(
            self._room_with(branch, chosen, name, params[name]) >= 1
            for branch, chosen, name, _ in self._path(params, given)
            if name in params
        )

    def opened(self, params: Params, given: Params, rng: np.random.Generator) -> dict[str, Any]:
        """`params`, with other values wherever its own lead only to repeats."""
        moved = dict(params)
        for branch, chosen, name, distribution in self._path(moved, given):
            if name in moved and self._room_with(branch, chosen, name, moved[name]) >= 1:
                continue
            if (count := count_of(distribution)) == math.inf:
                continue
            # Among more values than there are trials, one is sure to be open.
            indices = rng.choice(int(count), int(min(count, len(branch.points) + 1)), replace=False)
            values = [value_at(index, distribution) for index in indices.tolist()]
            if name in moved:
                values.insert(0, moved[name])
            rooms = [self._room_with(branch, chosen, name, each) for each in values]
            moved[name] = values[int(np.argmax(np.minimum(rooms, 1)))]
        return moved

    def _path(
        self, params: Params, given: Params
    ) -> Iterator[tuple[_Branch, Params, str, BaseDistribution]]:
        """Each branch on the way to `params` that others have taken, with what it asks for next."""
        branch, chosen = self._root, dict[str, Any]()
        while branch.points and (asked := self._next(branch, chosen)):
            name, distribution = asked
            if name not in given:
                yield branch, chosen, name, distribution
            if name not in params:
                return
            branch, chosen = branch.part(name, params[name]), chosen | {name: params[name]}

    def _next(self, branch: _Branch, chosen: Params) -> tuple[str, BaseDistribution] | None:
        """The parameter that a trial in this branch asks for next, if there is one."""
        if self._whole:
            return next(self._sure_to_come(chosen), None)
        for point in reversed(branch.points.values()):
            for name, distribution in point.asked.items():
                if name not in chosen:
                    return name, self.latest[name] if name in self._changed else distribution
            if not (point.is_running or point.has_failed):
                return None
        if len(branch.running) == len(branch.points):
            for point in branch.running.values():
                for name in point.params:
                    if name not in chosen and name in self.latest:
                        return name, self.latest[name]
        return None

    def _sure_to_come(self, chosen: Params) -> Iterator[tuple[str, BaseDistribution]]:
        for name, distribution in self._whole.items():
            if name not in chosen and is_met(self._conditions.get(name, {}), chosen):
                yield name, distribution

    def _room_with(self, branch: _Branch, chosen: Params, name: str, value: Any) -> float:
        return self._room(branch.part(name, value), {**chosen, name: value})

    def _room(self, branch: _Branch, chosen: Params) -> float:
        if branch.room is None:
            branch.room = self._count_room(branch, chosen)
        return branch.room

    def _count_room(self, branch: _Branch, chosen: Params) -> float:
        if (asked := self._next(branch, chosen)) is None:
            points = branch.points.values()
            room = 1 - sum(_WEIGHT_OF_A_FAILURE if point.has_failed else 1 for point in points)
            is_in_doubt = not self._whole and 0 < len(branch.running) == len(points)
            return room + _ROOM_IN_DOUBT if is_in_doubt else room
        name, distribution = asked
        count = count_of(distribution)
        later = math.prod(count_of(each) for key, each in self._sure_to_come(chosen) if key != name)
        if count * later > len(branch.points):
            return count * later - len(branch.points)
        values = (value_at(index, distribution) for index in range(int(count)))
        rooms = [self._room_with(branch, chosen, name, value) for value in values]
        undecided = sum(name not in point.params for point in branch.running.values())
        return (sum(room for room in rooms if room >= 1) or max(rooms)) - undecided
