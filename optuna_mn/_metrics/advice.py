"""The messages with which a search stops if it is unsure which number is the metric.

Each shows the readings, and for each one the options that select it. A line that offers options
ends in them, after two spaces.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from optuna_mn._metrics import Reading, Source, Watch, kinds, patterns, quote, with_lines
from optuna_mn._metrics.text_reader import SUMMARY, TextReader

_AROUND = 100


def on_kinds(watch: Watch, readings: Sequence[Reading], bar: Reading | None) -> str:
    lines = list(dict.fromkeys(map(excerpt, readings)))
    is_one_line = len({each.line for each in readings}) == 1
    what = (
        f"has {len(readings)} numbers on this line"
        if is_one_line
        else "differs between these lines"
    )
    name = watch.wanted[readings[0].metric]
    # A pattern is exact, so it must itself keep off the lines that round, also those yet to come.
    summary = TextReader(watch).feed(f"{SUMMARY}{name} 0\n".encode())
    rounded = [each for each in (*summary, bar) if isinstance(each, Reading)]
    offers = []
    for reading in readings:
        others = [each for each in readings if each is not reading]
        offers.append(_offer(f"For {reading.value!r}", _selecting(watch, reading, others, rounded)))
    are_named = all(each.span and each.span[0] < each.span[1] for each in readings)
    options = _with_pattern(watch, readings[0].metric, patterns.for_name(str(name)))
    if options and are_named and len({each.line for each in readings}) == len(readings):
        offers.append(_offer("If they are all one curve", options))
    return with_lines(f"{quote(name)} {what}", lines, "\n".join(offers))


def on_units(watch: Watch, first: Reading, second: Reading) -> str:
    name = watch.wanted[second.metric]
    units = " and ".join(each.unit or "none" for each in (first, second))
    offers = ["The numbers cannot be compared. Have the program print them in one unit."]
    for each in (first, second) if isinstance(name, str) and second.span else ():
        unit = rf" ?{re.escape(each.unit)}(?![\w/])" if each.unit else r"(?![.,]?\w|%)"
        pattern = patterns.for_name(str(name)).replace(patterns.GROUP, rf"([-+.,\de]+){unit}")
        if not each.is_scaled and (options := _with_pattern(watch, each.metric, pattern)):
            offers.append(_offer(f"For {each.value!r}, and no number in another unit", options))
    lines = [excerpt(first), excerpt(second)]
    return with_lines(f"{quote(name)} has two units, {units}", lines, "\n".join(offers))


def on_rounded(watch: Watch, reading: Reading, files: Sequence[str] = ()) -> str:
    """`files` are sentences that offer metric files."""
    what = "is only in a progress bar, which rounds it, and may show that of the epoch before"
    if reading.source is Source.SUMMARY:
        what = "is only in a closing summary, where it is rounded"
    exact = (
        "For exact values, have the program print it on a line of its own, or write a file such "
        "as metrics.csv, for --metric-file."
    )
    options = _with_pattern(watch, reading.metric, patterns.selecting(watch, reading, []))
    offers = [*(files or [exact]), _offer(f"For {reading.value!r}, as it is shown", options)]
    name = watch.wanted[reading.metric]
    return with_lines(f"{quote(name)} {what}", [excerpt(reading)], "\n".join(offers))


def excerpt(reading: Reading) -> str:
    if reading.span is None or len(reading.line) <= 2 * _AROUND:
        return reading.line
    return reading.line[max(0, reading.span[0] - _AROUND) : reading.span[2] + _AROUND // 2]


def renaming(watch: Watch, index: int, name: str) -> str:
    option = "record" if index >= len(watch.metrics) else watch.directions[index]
    return f"in place of {quote(watch.wanted[index])} write  --{option} {shlex.quote(name)}"


def _offer(lead: str, options: str | None) -> str:
    return f"{lead}, {options or 'have the program give it a name of its own.'}"


def _selecting(
    watch: Watch, reading: Reading, others: Sequence[Reading], rounded: Sequence[Reading]
) -> str | None:
    for selector in reading.selectors:
        if not any(selector in each.selectors for each in others):
            return selector
    if reading.metric >= len(watch.metrics):
        return _with_longer_name(watch, reading, others)
    if len(watch.metrics) == 1 and not watch.only:
        for text in _own_words(reading):
            if not any(text in each.line for each in others):
                return f"add  --only {shlex.quote(text)}"
    return _with_pattern(
        watch, reading.metric, patterns.selecting(watch, reading, [*others, *rounded])
    )


def _own_words(reading: Reading) -> list[str]:
    """The words of its kind as they are printed. Those that name a split come first."""
    own = set(reading.kind.replace(":", " ").split())
    words = [word for word in re.findall(r"\w+(?:-\w+)*", reading.line) if word.lower() in own]
    words.sort(key=lambda word: word.lower() not in kinds.SPLITS)
    return [each for word in words for each in (word, f'"{word}"') if each in reading.line]


def _with_longer_name(watch: Watch, reading: Reading, others: Sequence[Reading]) -> str | None:
    """A recorded metric takes no pattern, but its name may have several words."""
    name = str(watch.wanted[reading.metric])
    word = reading.span and re.search(r"[^\W\d]\S* $", reading.line[: reading.span[0]])
    if word and not any(
        each.span and each.line[: each.span[0]].endswith(word[0]) for each in others
    ):
        return renaming(watch, reading.metric, word[0] + name)
    return None


def _with_pattern(watch: Watch, index: int, pattern: str | None) -> str | None:
    """Each metric needs a pattern once any has one."""
    if pattern is None or index >= len(watch.metrics):
        return None
    each = [
        pattern if n == index else patterns.for_name(str(name))
        for n, name in enumerate(watch.metrics)
    ]
    return "add  " + " ".join(f"--pattern {shlex.quote(text)}" for text in each)
