"""No part of a password reaches a message, a log or an attribute."""

import ast
import random
import traceback
import urllib.parse

import pytest
from harness.postgres import free_port
from harness.processes import ROOT

from optuna_mn._failure import Failure
from optuna_mn._log import logger
from optuna_mn._passwords import scrub
from optuna_mn._storage import opening, urls

PLACES = [
    "postgresql://user:{}@127.0.0.1:PORT/db",
    "postgresql://user@127.0.0.1:PORT/db?password={}",
    "postgresql://user:{0}@127.0.0.1:PORT/db?sslmode=disable&password={0}",
    "postgresql:///db?host=127.0.0.1&port=PORT&password={}",
    "mysql+pymysql://127.0.0.1:PORT/db?password={}",
]


def spellings(seed, separators):
    """URLs whose passwords are made of the words zq0, zq1 and so on."""
    rng, port = random.Random(seed), str(free_port())
    for place in PLACES * 12:
        words = [f"zq{index}{rng.choice(separators)}" for index in range(rng.randint(1, 3))]
        yield place.replace("PORT", port).format("".join(words) + "zq9")


def test_an_error_about_the_url_shows_no_part_of_its_password():
    for url in spellings(0, [*"@/:?&=#+%'\" ", "%40"]):
        with pytest.raises(Exception, match=r"percent-encode|Cannot open") as caught:
            opening.open_storage(url, None, 0, must_exist=False)

        assert "zq" not in "".join(traceback.format_exception(caught.value)), url


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:ab@c/de@host/db",
        "postgresql://user@host:5432/db?password=ab@cd",
        "postgresql://user:pw@host/db?password=ab@cd",
        "postgresql://host?password=ab@cd",
        "postgresql://host/db?password=ab&cd",
    ],
)
def test_a_url_with_two_readings_is_refused(url):
    with pytest.raises(ValueError, match=r"only one way.*percent-encode"):
        urls.parse(url)


@pytest.mark.parametrize(
    ("url", "password"),
    [
        ("postgresql://me@azure:a/b:c?d@host/db", "a/b:c?d"),
        ("postgresql://me:a%40b@host/db?sslmode=require", "a@b"),
        ("postgresql://me@host/db?password=a@b&sslmode=require", "a@b"),
        ("sqlite:///a:b@c@d.db", None),
    ],
)
def test_a_url_with_one_reading_is_accepted(url, password):
    parsed = urls.parse(url)

    assert parsed.query.get("password", parsed.password) == password


def test_an_exception_that_quotes_a_url_is_stored_without_the_password():
    for url in spellings(1, [*"@/:?&=#+%'\"", "%40"]):
        cut_inside = "x" * (1_990 - url.index("zq")) + f" {url} " + "x" * 4_000
        for text in (f"No route to {url} today", urllib.parse.quote(url, safe=""), cut_inside):
            assert "zq" not in repr(Failure.of(OSError(text), 0).record()), text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at postgresql://me:a b@host/db now", "at postgresql://me:***@host/db now"),
        ("at 'mysql://host/db?password=a b' now", "at 'mysql://host/db?password=***' now"),
        ("host=h password='a b' user=me", "host=h password=*** user=me"),
        ("{'password': 'a b', 'user': 'me'}", "{'password': ***, 'user': 'me'}"),
        ("http://host:80/x is down, tell me@host", "http://host:80/x is down, tell me@host"),
    ],
)
def test_the_log_hides_passwords_and_keeps_the_rest(text, shown, caplog):
    logger.addHandler(caplog.handler)
    try:
        logger.warning("%s", text)
    finally:
        logger.removeHandler(caplog.handler)

    assert set(caplog.messages) == {shown} == {scrub(shown)}


def test_none_of_our_own_texts_is_taken_for_a_password():
    texts = [
        node.value
        for path in (ROOT / "optuna_mn").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value
    ]
    for storage in ("nothing.txt", "postgresql://host:port/db"):
        with pytest.raises(ValueError, match="path of a journal") as caught:
            urls.parse(storage)
        texts.append(str(caught.value))

    assert len(texts) > 1000
    assert [text for text in texts if scrub(text) != text] == []
