"""The manual is whole, and names what exists. frameworks/test_examples.py runs its scripts."""

import inspect
import re

import pytest
from harness import docs
from harness.processes import ROOT
from harness.surface import command_line

import optuna_mn

MANUAL = [*docs.GUIDE, *docs.REFERENCE]
MOST_WORDS_IN_THE_GUIDE = 14_000


def anchors(page):
    """Those of its headings. A comment in a sample is no heading."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    titles = re.findall(r"(?m)^#+ (.*)", prose)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_links_in_the_docs_lead_somewhere():
    for page in docs.PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{docs.name_of(page)}: {target}"
            if anchor:
                assert anchor in anchors(path), f"{docs.name_of(page)}: {target}#{anchor}"


@pytest.mark.parametrize("page", docs.PAGES[1:], ids=docs.name_of)
def test_a_page_is_listed_in_the_readme(page):
    assert f"({docs.name_of(page)})" in docs.README.read_text().partition("## Manual")[2]


@pytest.mark.parametrize("page", docs.GUIDE, ids=docs.name_of)
def test_a_page_of_the_guide_starts_with_something_to_copy(page):
    assert any(line.startswith("```") for line in page.read_text().splitlines()[:5])


def test_the_guide_stays_short():
    words = sum(len(page.read_text().split()) for page in docs.GUIDE)

    assert words <= MOST_WORDS_IN_THE_GUIDE, "Move details to docs/reference/."


@pytest.mark.parametrize(("page", "anchor"), [("sites.md", "containers"), ("script.md", "hydra")])
def test_the_headings_that_error_messages_name_exist(page, anchor):
    assert anchor in anchors(ROOT / "docs" / page)


def test_the_pages_that_the_code_names_exist():
    sources = [ROOT / "pyproject.toml", *(ROOT / "optuna_mn").rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"[\w/-]+\.md\b", path.read_text())}

    assert len(named) > 1
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_manual_has_every_option_and_every_argument_of_a_cluster():
    text = "".join(page.read_text() for page in MANUAL)
    options = {name.split()[-1] for name in command_line()} - {"--help", "--version"}
    wanted = [name for name in options if name.startswith("--")]
    wanted += [f"| `{name}` |" for name in inspect.signature(optuna_mn.Cluster).parameters]

    assert len(wanted) > 50
    assert [name for name in wanted if not re.search(rf"{re.escape(name)}(?![\w-])", text)] == []
