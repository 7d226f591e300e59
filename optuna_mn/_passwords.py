"""Keeping passwords out of messages, logs and stored attributes."""

from __future__ import annotations

import re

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
_known: set[str] = set()


def remember(password: str) -> None:
    """Have `scrub` hide this password wherever it stands, unless it could be an ordinary word."""
    if len(password) >= 6 and not password.isalpha():
        _known.add(password)


def scrub(text: str) -> str:
    spans = [match.span("secret") for pattern in _PATTERNS for match in pattern.finditer(text)]
    for password in tuple(_known):
        spans += [match.span() for match in re.finditer(re.escape(password), text)]
    pieces: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start > position or not pieces:
            pieces += [text[position:start], "***"]
        position = max(position, end)
    return "".join([*pieces, text[position:]])
