"""What parses as a line with placeholders, but is probably not what the user means."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from optuna_mn._cli.run import distributions
from optuna_mn._cli.run.distributions import Arguments, Choice, Distribution, Flag
from optuna_mn._cli.run.syntax import BUILT_IN, PLACEHOLDER, Source

_MOST_WARNINGS = 20


class Slips:
    """`space` grows as the line is parsed. A sure mistake raises `ValueError`."""

    def __init__(self, space: Mapping[str, Distribution]) -> None:
        self.warnings: list[str] = []
        self._space = space
        self._mentions: dict[str, tuple[Source, re.Match[str]]] = {}
        """Where each name in braces is first used, in an argument if it is in any."""
        self._inner: list[tuple[str, re.Match[str]]] = []
        """What looks like a placeholder inside a choice, and where that choice is."""

    def mention(self, source: Source, match: re.Match[str]) -> None:
        self._mentions.setdefault(match[0], (source, match))

    def check_names(self) -> None:
        """Call it once every parameter is known."""
        self._check_mentions()
        self._check_inner()

    def _check_mentions(self) -> None:
        known = dict.fromkeys((*self._space, *BUILT_IN))
        listed = ", ".join(f"{{{each}}}" for each in known)
        for typed, (source, match) in self._mentions.items():
            if match["use"] not in known and _is_arithmetic(match["use"] or match["sum"], known):
                raise ValueError(
                    f"{source.at(match.start())}, {typed} would be passed on as text, since "
                    "nothing is computed in a placeholder. List the values that you mean, as in "
                    "{width~int(64,512,64)}, or tie several arguments together with "
                    "{size~args(--heads 2 --width 128,--heads 4 --width 256)}. If your program "
                    f"computes it, write {typed[:-1]}:}}, which stays as typed."
                )
            if (name := match["formatted"]) in known:
                advice = "Only {trial} takes a format, such as {trial:03d}."
                self.warn(source, match, f"{typed} stays as typed. Write {{{name}}}. {advice}")
            elif (name := match["use"]) and name not in known and source.file:
                self.warn(source, match, f"{typed} stays as typed, since it is none of {listed}.")
            elif name and name not in known:
                raise ValueError(
                    f"{source.at(0)}, nothing defines {typed}. Use one of {listed}, or define it: "
                    f"{{{name}~uniform(0,1)}}. If it is a Python format for your program, write "
                    f"{{{name}:}}, which stays as typed."
                )

    def _check_inner(self) -> None:
        for place, match in self._inner:
            if match["name"] or (match["use"] or match["formatted"]) in (*self._space, *BUILT_IN):
                raise ValueError(
                    f"{place}, a placeholder inside another is not filled in. Write it beside the "
                    "other, as in {x~choice(a,b)}-{trial}. A parameter that only some choices "
                    "have needs a sweep file's condition."
                )

    def check_spelling(
        self, source: Source, match: re.Match[str], items: list[str], end: int
    ) -> None:
        name = match["name"]
        match self._space[name]:
            case Flag(text):
                texts: Sequence[str] = [text]
                self.check_one_argument(source, match, text)
            case Arguments(texts):
                pass
            case Choice(texts):
                if meant := distributions.meant_choices(items):
                    right = f"{{{name}~choice({','.join(meant)})}}"
                    self.warn(
                        source, match, f"{name} has only one choice. For several, write {right}."
                    )
                is_whole = source.file is None and (match.start(), end) == (0, len(source.text))
                is_spaced = any(re.fullmatch(r"[-\w.=]+(?: +[-\w.=]+)+", x.strip()) for x in items)
                if is_whole and is_spaced and not meant:
                    right = f"{{{name}~args({','.join(items)})}}"
                    self.warn(
                        source, match, f"each choice is one argument. For several, write {right}."
                    )
                if "" in texts and is_whole:
                    right = f"{{{name}~flag({max(texts) or '--option'})}}"
                    problem = "the empty choice is passed as an empty argument"
                    self.warn(
                        source, match, f"{problem}. To leave the argument out, write {right}."
                    )
            case _:
                return
        inside = (each for text in texts for each in PLACEHOLDER.finditer(text))
        self._inner += [(source.at(match.start()), each) for each in inside]

    def check_one_argument(self, source: Source, match: re.Match[str], text: str) -> None:
        is_whole = source.file is None and match.start() == 0
        if is_whole and (words := re.match(r"(-[\w-]+) +(.*)", text)):
            advice = f"Write {words[1]}={words[2]}, or a placeholder for each word."
            self.warn(source, match, f"'{text}' is passed as one argument. {advice}")

    def warn(self, source: Source, match: re.Match[str], problem: str) -> None:
        if len(self.warnings) < _MOST_WARNINGS:
            self.warnings.append(f"{source.at(match.start())}, {problem}")


def _is_arithmetic(text: str | None, known: Collection[str]) -> bool:
    """Whether `text` computes something from placeholders and numbers alone."""
    names = set(re.findall(r"(?<![\w.])[^\W\d][\w.]*(?![\w.]|\s*\()", text or ""))
    return bool(names) and names <= set(known) and re.search(r"[-+*/%^]", text or "") is not None
