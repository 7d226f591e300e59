"""The status view's lines and tables. Every cell is a `Text`, in which Rich reads no markup."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import os
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.measure import Measurement
from rich.table import Column, Table
from rich.text import Text

from optuna_mn._cli.status.overview import Facts
from optuna_mn._cli.study_selection import title_of
from optuna_mn._log import printable

# The running trials share this many lines, and each has at least one.
_LINES_FOR_RUNNING = 24
_LINES_FOR_OTHERS = 3
_MOST_CAUSES = 4
_SUBMITTED = {
    "failed": ("has failed: {}", "have failed: {}"),
    "queued": ("is queued ({})", "are queued ({})"),
    "running": ("is running, outside `optimize`", "are running, outside `optimize`"),
}
_ALL = 10_000
_UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))


@dataclasses.dataclass(frozen=True)
class _Words:
    """A cell that shows as many whole words as its lines can hold, and counts the rest."""

    words: Sequence[str]
    lines: int
    rest: str = "+{}"

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, cell_len(" ".join(self.words)))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        width, shown = options.max_width, 0
        for line in range(self.lines):
            words = list(self.words[shown : shown + 1])
            while shown + len(words) < len(self.words):
                more = [*words, self.words[shown + len(words)]]
                if cell_len(" ".join(more) + self._note(line, shown + len(more))) > width:
                    break
                words = more
            shown += len(words)
            text, note = Text(" ".join(words)), self._note(line, shown)
            text.truncate(max(1, width - len(note)), overflow="ellipsis")
            yield text + note
            if shown == len(self.words):
                return

    def _note(self, line: int, shown: int) -> str:
        left = len(self.words) - shown
        return f" {self.rest.format(left)}" if left and line == self.lines - 1 else ""


class _Section(NamedTuple):
    columns: list[Column]
    rows: list[list[str | _Words]]
    weight: int = 1


def whole(facts: Facts) -> RenderableType:
    tables = [_table(section, _ALL, _ALL) for section in _sections(facts)]
    return Group(*_heading(facts), *_spaced(tables))


def fitted(facts: Facts, console: Console) -> RenderableType:
    """On a screen that is too small, each row gets one line, and then long tables are cut."""
    heading, sections = _heading(facts), _sections(facts)
    rows = sum(len(section.rows) for section in sections)
    if rows < console.height and _height(view := whole(facts), console) <= console.height:
        return view
    room = console.height - _height(Group(*heading), console) - len(sections)
    has_gaps = room - len(sections) >= min(rows, _LINES_FOR_RUNNING)
    # The tables take turns to get a row, and one with more weight has more turns.
    turns = sorted(
        (n / section.weight, index)
        for index, section in enumerate(sections)
        for n in range(len(section.rows))
    )
    given = collections.Counter(index for _, index in turns[: room - has_gaps * len(sections)])
    tables = [_table(section, given[index], 1) for index, section in enumerate(sections)]
    return Group(*heading, *(_spaced(tables) if has_gaps else tables))


def _spaced(tables: Sequence[RenderableType]) -> list[RenderableType]:
    return [part for table in tables for part in (Text(), table)]


def _height(view: RenderableType, console: Console) -> int:
    return len(console.render_lines(view))


def _heading(facts: Facts) -> list[Text]:
    if facts["study"] is None:
        return [Text("No study to show yet", "bold"), *_submitted(facts["submitted"])]
    done, total, left = facts["done"], facts["total"], facts["seconds_left"]
    progress = (
        f"{done} of {total} trials done ({done / total:.0%})" if total else f"{done} trials done"
    )
    if runs := facts["confirming"]:
        option = printable(shlex.join(["--study-name", runs]))
        progress += f", and the best are being confirmed. For those runs, add {option}"
    elif all(job["state"] == "silent" for job in facts["jobs"]):
        progress += ", and no job is running"
    elif left is not None:
        progress += f", about {_duration(left)} left"
    lines = [progress, ", ".join(f"{n} {state}" for state, n in facts["counts"].items() if n)]
    if (share := facts["slot_share"]) is not None:
        unrecorded = f", without {facts['unrecorded']} that have no record" * bool(
            facts["unrecorded"]
        )
        lines.append(f"Slot time spent in trials: {share:.0%}{unrecorded}")
        in_trials, in_jobs, unit = facts["hours"].values()
        lines.append(f"{in_trials:,.2f} {unit} hours in trials, and {in_jobs:,.2f} in jobs")
    if (front := facts["pareto_front"]) and front > len(facts["best"]):
        lines.append(
            f"The Pareto front has {front} trials, of which {len(facts['best'])} are shown"
        )
    if edited := sorted({name for trial in facts["best"] for name in trial["other_code"]}):
        lines.append(printable(f"Changed since some of the best trials: {', '.join(edited)}"))
    heading = [Text(title_of(facts["study"], facts["storage"]), "bold")]
    if facts["outage"]:
        old = printable(f"The storage is not answering, so this is old: {facts['outage']}")
        heading.append(Text(old, "red"))
    return heading + [Text(line) for line in lines if line] + _submitted(facts["submitted"])


def _submitted(jobs: Sequence[Facts]) -> list[Text]:
    """A line for each state and cause, failures first. They are no table, so no path is cut."""
    alike: dict[tuple[str, str], list[Facts]] = {}
    for job in sorted(jobs, key=lambda job: job["state"]):
        alike.setdefault((job["state"], job["cause"] or ""), []).append(job)
    lines = []
    for (state, cause), (first, *others) in list(alike.items())[:_MOST_CAUSES]:
        who = f"Job {first['name']}" + f" and {len(others)} more" * bool(others)
        what = _SUBMITTED[state][bool(others)].format(" ".join(cause.split()))
        lines.append(Text(printable(f"{who} {what}"), "red" if state == "failed" else ""))
        if state != "queued" and first["output"]:
            output = first["output"].removeprefix(os.getcwd() + os.sep)
            lines.append(Text(printable(f"  Output: {output}")))
    if hidden := sum(map(len, list(alike.values())[_MOST_CAUSES:])):
        lines.append(Text(f"--json lists {hidden} more submitted job(s)"))
    return lines


def _sections(facts: Facts) -> list[_Section]:
    if facts["study"] is None:
        return []
    lines = max(1, _LINES_FOR_RUNNING // max(1, len(facts["running"])))
    value = "Values" if len(facts["directions"]) > 1 else "Value"
    sections = [
        _Section(
            [
                _left("Job"),
                _left("Host"),
                *map(_right, ("Slots", "Trials", "Time")),
                _rest("State"),
            ],
            [_job(job) for job in facts["jobs"]],
        ),
        _Section(
            [*map(_right, ("Running", "Time", "Step", "Value")), _left("Hosts", 16), _rest()],
            [_running(trial, lines) for trial in facts["running"]],
            weight=4,
        ),
        _Section(
            [_right("Best"), _left(value, 36), _rest()],
            [_best(t, _LINES_FOR_OTHERS if n else _ALL) for n, t in enumerate(facts["best"])],
        ),
        _Section(
            [_right("Baseline"), _left(value, 36), _rest()],
            [_best(facts["baseline"], _LINES_FOR_OTHERS)] if facts["baseline"] else [],
        ),
    ]
    for kind, title in (("failures", "Failed"), ("interruptions", "Interrupted")):
        columns = [_left(title), _right("Count"), _right("Last"), _rest("Message")]
        sections.append(_Section(columns, [_cause(cause) for cause in facts[kind]]))
    return [section for section in sections if section.rows]


def _job(job: Facts) -> list[str | _Words]:
    silence = job["silent_seconds"]
    return [
        job["name"],
        _short(job["host"]),
        str(job["slots"]),
        str(len(job["trials"])),
        _duration(job["seconds"]),
        job["state"] if silence is None else f"silent for {_duration(silence)}",
    ]


def _running(trial: Facts, lines: int) -> list[str | _Words]:
    hosts = [printable(f"{_short(host)}:{ranks}") for host, ranks in trial["hosts"].items()]
    has_reported = trial["step"] is not None
    return [
        str(trial["number"]),
        _duration(trial["seconds"]),
        str(trial["step"]) if has_reported else "-",
        f"{trial['value']:.5g}" if has_reported else "-",
        _Words(hosts or ["-"], min(lines, _LINES_FOR_OTHERS)),
        _params(trial, lines),
    ]


def _best(trial: Facts, lines: int) -> list[str | _Words]:
    values = [f"{value:.6g}" for value in trial["values"] or ()] or [trial["state"]]
    values += ["(infeasible)"] * (not trial["feasible"])
    values += ["(other code)"] * bool(trial["other_code"])
    return [str(trial["number"]), _Words(values, lines), _params(trial, lines)]


def _cause(cause: Facts) -> list[str | _Words]:
    message = _Words(printable(cause["message"]).split(), _LINES_FOR_OTHERS, "...")
    return [cause["cause"], str(cause["count"]), str(cause["last_trial"]), message]


def _params(trial: Facts, lines: int) -> _Words:
    words = [
        printable(f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}")
        for name, value in trial["params"].items()
    ]
    return _Words(words, lines, "+{} more")


def _left(title: str, width: int = 22) -> Column:
    return Column(title, no_wrap=True, max_width=width)


def _right(title: str) -> Column:
    return Column(title, no_wrap=True, justify="right")


def _rest(title: str = "Parameters") -> Column:
    return Column(title, no_wrap=True, ratio=1)


def _table(section: _Section, most_rows: int, most_lines: int) -> Table:
    columns = [column.copy() for column in section.columns]
    if (count := len(section.rows)) > most_rows:
        columns[-1].header = f"{columns[-1].header} ({most_rows} of {count} rows)"
    table = Table(*columns, box=None, expand=True, pad_edge=False, padding=(0, 2, 0, 0))
    for row in section.rows[:most_rows]:
        table.add_row(*(_cell(cell, most_lines) for cell in row))
    return table


def _cell(cell: str | _Words, most_lines: int) -> RenderableType:
    if isinstance(cell, str):
        return Text(printable(cell))
    return dataclasses.replace(cell, lines=min(cell.lines, most_lines))


def _short(host: str) -> str:
    """A host's name without its domain. An address stays whole."""
    name = host.partition(".")[0]
    return host if name.isdigit() else name


def _duration(seconds: float) -> str:
    """As "45s", "12m05s" or "3h20m"."""
    whole = math.floor(seconds)
    for (unit, size), (smaller, its_size) in itertools.pairwise(_UNITS):
        if whole >= size:
            return f"{whole // size}{unit}{whole % size // its_size:02d}{smaller}"
    return f"{whole}s"
