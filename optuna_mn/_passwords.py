"""Keeping passwords and tokens out of messages, logs and stored attributes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

_QUOTED = r"""'(?:\\.|[^'\n])*'|"(?:\\.|[^"\n])*\""""
_NAME = r"(?:password|passwd|(?<![a-z])pwd)"
# A password may hold any character unescaped, so each pattern takes too much when in doubt.
_PATTERNS = [
    # Up to the line's last "@". After what looks like a port, it stops at a space.
    re.compile(r"://[^\s/:]*:(?P<secret>(?!\d+[/\s]).*|\S*)@"),
    re.compile(r"(?i)%3A%2F%2F(?:(?!%3A)\S)*%3A(?P<secret>\S*)%40"),
    re.compile(rf"(?i){_NAME}(?:=|%3D)(?P<secret>(?:{_QUOTED}|\{{.*\}})\S*|\S*[^\s'\"])"),
    re.compile(rf"(?i){_NAME}['\"]?\s*[:=]\s*(?P<secret>{_QUOTED})"),
    # A URL in quotes shows where a password with spaces ends.
    re.compile(rf"(?i)(['\"])[\w+]+://\S*?[?&]\w*{_NAME}=(?P<secret>.*)\1"),
]
# In a command, arguments are joined by a null character, so that each one's end is known.
_OPTION = re.compile(
    rf"""(?ix)
    (?: (?<![^\0\s])(?P<dashes>--?) | (?<![\w.-]) )
    (?P<name> (?:[\w.-]*?[_.-])? (?: token | secret | password | passwd
                                 | (?:api|access|secret|private|auth|wandb|license)[_-]?key ) )
    (?: = | (?(dashes) (?:\0|\ +)(?!-) | (?!) ) )
    (?P<secret> {_QUOTED} | [^\0]+ )"""
)
_IN_A_URL = re.compile(r"://[^\0\s/:]*:(?P<secret>(?!\d+/)[^\0\s]*)@")
# A language model has tokens too.
_OTHER_TOKEN = re.compile(
    r"(?i)(?:^|[_.-])(?:pad|padding|[bes]os|eo[dt]|unk|sep|cls|class|mask|start|end|stop|max|min|num|per"
    r"|special|placeholder|initializer|image|blank|sentinel|prefix|first|last)[_.-].*token$"
)
_NO_TOKEN = re.compile(r"(?i)true|false|none|[-+\d.e]{1,8}|<.*>|\[.*\]|.*\{.*\}.*")
_known: set[str] = set()


def remember(password: str, *, may_be_a_word: bool = True) -> None:
    """Have `scrub` hide this password wherever it stands, unless it could be an ordinary word."""
    if len(password) >= 6 and not (may_be_a_word and password.isalpha()):
        _known.add(password)


def scrub(text: str) -> str:
    spans = [match.span("secret") for pattern in _PATTERNS for match in pattern.finditer(text)]
    return _hidden(text, [*spans, *_remembered_in(text)])


def hide_remembered(text: str) -> str:
    return _hidden(text, _remembered_in(text))


def _remembered_in(text: str) -> Iterator[tuple[int, int]]:
    for password in tuple(_known):
        yield from (match.span() for match in re.finditer(re.escape(password), text))


def hide_secrets_in(arguments: Sequence[str]) -> list[str]:
    """A command without its passwords and tokens. Unlike `scrub`, it hides nothing else."""
    text = "\0".join(arguments)
    return _hidden(text, _secrets_in(text)).split("\0") if arguments else []


def remember_secrets_in(arguments: Sequence[str]) -> None:
    """Have `scrub` hide them, also where the program prints them."""
    text = "\0".join(arguments)
    for start, end in _secrets_in(text):
        secret = text[start:end].strip("'\"")
        # A URL's password is hidden where it stands, and is often a word such as "postgres".
        remember(secret, may_be_a_word=text.startswith("@", end))


def _secrets_in(text: str) -> Iterator[tuple[int, int]]:
    yield from (match.span("secret") for match in _IN_A_URL.finditer(text))
    position = 0
    while match := _OPTION.search(text, position):
        start, end = match.span("secret")
        is_own_argument = text[start - 1] == "\0" or text[match.start() - 1 : match.start()] in "\0"
        if is_own_argument:
            end = (text + "\0").index("\0", start)
        elif text[start] not in "'\"":
            end = start + len(re.split(r"\s", match["secret"])[0])
        is_token = match["name"].lower().endswith("token")
        is_other = _OTHER_TOKEN.search(match["name"]) or _NO_TOKEN.fullmatch(text, start, end)
        position = start if is_token and is_other else end
        if position == end > start:
            yield start, end


def _hidden(text: str, spans: Iterable[tuple[int, int]]) -> str:
    pieces: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start > position or not pieces:
            pieces += [text[position:start], "***"]
        position = max(position, end)
    return "".join([*pieces, text[position:]])
