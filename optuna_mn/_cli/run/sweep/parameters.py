"""A sweep file's parameters, with their groups and conditions, as a search space."""

from __future__ import annotations

import dataclasses
import graphlib
from collections.abc import Iterator, Mapping
from typing import Any

from optuna_mn._cli.run.distributions import Constant, Distribution, Range, Values, as_text
from optuna_mn._cli.run.space import Declaration, SearchSpace
from optuna_mn._cli.run.sweep import ranges
from optuna_mn._cli.run.sweep.document import Entry
from optuna_mn._cli.run.syntax import FOLDER
from optuna_mn._cli.usage import nearest, warn

_MOST_PARAMETERS = 1_000


@dataclasses.dataclass(frozen=True)
class _Clause:
    """One key of a ``when``."""

    entry: Entry
    group: tuple[str, ...]
    """The group that holds the parameter, or the group, whose condition this is."""


@dataclasses.dataclass(frozen=True)
class _Parameter:
    entry: Entry
    path: tuple[str, ...]
    clauses: tuple[_Clause, ...]


def read(entry: Entry) -> SearchSpace:
    found: dict[str, _Parameter] = {}
    for each in _parameters_in(entry, (), ()):
        if (first := found.setdefault(".".join(each.path), each)) is not each:
            raise each.entry.error(f"is given twice, also in line {first.entry.line}. Keep one.")
    if len(found) > _MOST_PARAMETERS:
        raise entry.error(f"holds {len(found)} parameters, and the limit is {_MOST_PARAMETERS}.")
    distributions = {name: ranges.read(each.entry) for name, each in found.items()}
    space = SearchSpace()
    for name in _parents_first(found):
        parameter = found[name]
        space[name] = distributions[name]
        if f"{{{FOLDER}}}" in str(space[name]):
            warn(
                f"{parameter.entry.place} stays as typed. Put {{{FOLDER}}} in the command instead."
            )
        space.declared[name] = Declaration(parameter.entry.place, parameter.path)
        if condition := _condition(parameter, found, space):
            space.conditions[name] = condition
    return space


def _parameters_in(
    entry: Entry, group: tuple[str, ...], outer: tuple[_Clause, ...]
) -> Iterator[_Parameter]:
    for key, each in entry.mapping().items():
        if not key or "=" in key or not key.isprintable():
            raise each.error("cannot be a parameter's name. Write one line of text, with no =.")
        if not isinstance(each.content, dict):
            form = "values: [...]" if isinstance(each.content, list) else "value: ..."
            raise each.error(f"must hold keys. Write {key}: {{{form}}}.")
        is_group = "parameters" in each.content
        keys = each.mapping((*(() if is_group else ranges.KEYS), "parameters", "when"))
        own = keys["when"].mapping().values() if "when" in keys else ()
        clauses = (*outer, *(_Clause(clause, group) for clause in own))
        if is_group:
            yield from _parameters_in(keys["parameters"], (*group, key), clauses)
        else:
            yield _Parameter(each, (*group, key), clauses)


def _parent_of(clause: _Clause, found: Mapping[str, _Parameter]) -> str:
    """A name is looked for in the clause's own group first, and then further out."""
    key = clause.entry.path[-1]
    for depth in range(len(clause.group), -1, -1):
        if (name := ".".join([*clause.group[:depth], key])) in found:
            return name
    raise clause.entry.error(f"names no parameter. {nearest(key, found)}")


def _parents_first(found: Mapping[str, _Parameter]) -> list[str]:
    """The order does not depend on the file's own, so a seed gives one search."""
    parents = {
        name: sorted({_parent_of(clause, found) for clause in found[name].clauses})
        for name in sorted(found)
    }
    try:
        return list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        circle = error.args[1][::-1]
        clause = next(c for c in found[circle[0]].clauses if _parent_of(c, found) == circle[1])
        raise clause.entry.error(
            f"closes a circle of conditions: {' needs '.join(circle)}. Remove one of them."
        ) from None


def _condition(
    parameter: _Parameter, found: Mapping[str, _Parameter], space: SearchSpace
) -> dict[str, frozenset[Any]]:
    condition: dict[str, frozenset[Any]] = {}
    for clause in parameter.clauses:
        parent = _parent_of(clause, found)
        needed = dict(space.conditions.get(parent, {}))
        values = _values_in(clause.entry, parent, space[parent])
        if not isinstance(space[parent], Constant):
            needed[parent] = values
        for name, allowed in needed.items():
            condition[name] = condition.get(name, frozenset(allowed)).intersection(allowed)
            if not condition[name]:
                raise clause.entry.error(
                    f"can never be met, since no value of {name} fits both it and the parameter's "
                    "other conditions. Remove one of them."
                )
    return condition


def _values_in(clause: Entry, parent: str, distribution: Distribution) -> frozenset[Any]:
    """The parent's values, as the study stores them."""
    if isinstance(distribution, Range) and not distribution.kind.endswith("int"):
        raise clause.error(
            f"names {parent}, which is {distribution}. A condition needs a parameter with listed "
            "values, or with whole numbers."
        )
    values = set()
    for each in clause.items() if isinstance(clause.content, list) else [clause]:
        try:
            values.add(distribution.parse(text := as_text(each.value())))
        except KeyError:
            fix = f"It is {distribution}."
            if isinstance(distribution, Values):
                fix = nearest(text, distribution.texts)
            raise each.error(f"asks for {text!r}, which is no value of {parent}. {fix}") from None
    return frozenset(values)
