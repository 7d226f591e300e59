"""Reading a database URL, and refusing one whose password could be misread."""

from __future__ import annotations

import importlib.util
import re
import urllib.parse
from typing import TYPE_CHECKING

from optuna_mn import _passwords

if TYPE_CHECKING:
    from sqlalchemy.engine import URL

_ESCAPE = (
    "In a password, characters such as @ (%40), / (%2F), ? (%3F) and & (%26) must be "
    "percent-encoded: `urllib.parse.quote(password, safe='')` does that."
)
# An example with a password would be masked like a real one.
_NO_URL = (
    "`storage` is not a database URL. It should look like 'sqlite:///study.db' or "
    "'postgresql://user@host:5432/database', or be the path of a journal, which ends in .journal "
    "or .log."
)
_CREDENTIALS = re.compile(r"(?P<user>[^:/]*):(?P<password>[^@]*)@(?P<rest>.*)", re.DOTALL)
_IN_QUERY = re.compile(r"[?&]\w*(?:password|passwd|pwd)=(.*)", re.DOTALL | re.IGNORECASE)


def with_installed_driver(text: str) -> str:
    scheme, separator, rest = text.partition("://")
    dialect, plus, driver = scheme.partition("+")
    if not separator or dialect not in ("postgres", "postgresql"):
        return text
    if not plus:
        driver = next(filter(importlib.util.find_spec, ("psycopg", "psycopg2")), "psycopg2")
    return f"postgresql+{driver}://{rest}"


def parse(text: str) -> URL:
    """The errors never quote `text`, since it is not known which part of it is the password."""
    import sqlalchemy

    if not text.startswith("sqlite") and _is_ambiguous(text.partition("://")[2]):
        raise ValueError(
            "`storage` is not a database URL that can be read in only one way: it is unclear "
            f"where its password ends. {_ESCAPE}"
        )
    try:
        url = sqlalchemy.engine.make_url(text)
    except Exception:
        url = None
    if url is None or "@" in (url.host or ""):
        raise ValueError(_NO_URL + f" {_ESCAPE}" * ("://" in text))
    for password in (url.password, *url.normalized_query.get("password", ())):
        _passwords.remember(password or "")
    return url


def without_password(message: str, text: str) -> str:
    """A driver's message about the URL `text`, without what may be a part of its password."""
    parts = []
    if credentials := _CREDENTIALS.match(text.partition("://")[2]):
        parts.append(credentials["password"])
    if in_query := _IN_QUERY.search(text):
        # The options that follow a password are a part of it if its "&" was not escaped.
        parts += re.split("[&=]", in_query[1])
    spellings = {each for part in parts for each in (part, urllib.parse.unquote(part)) if each}
    for spelling in sorted(spellings, key=len, reverse=True):
        message = re.sub(rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])", "***", message)
    return _passwords.scrub(message)


def _is_ambiguous(after_scheme: str) -> bool:
    credentials = _CREDENTIALS.match(after_scheme)
    if credentials and (
        "@" in credentials["rest"]
        or re.search(r"\?\w+=", f"{credentials['user']}:{credentials['password']}")
    ):
        return True
    in_query = _IN_QUERY.search(after_scheme)
    if in_query is None:
        return False
    # With no "/" before it, SQLAlchemy takes all that precedes an "@" for the user's name.
    if "@" in in_query[1] and "/" not in after_scheme[: in_query.start()]:
        return True
    return any(option and "=" not in option for option in in_query[1].split("&")[1:])
