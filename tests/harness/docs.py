"""The project's pages, and the code samples in them."""

import re

from harness.processes import ROOT

README = ROOT / "README.md"
GUIDE = sorted((ROOT / "docs").glob("*.md"))
REFERENCE = sorted((ROOT / "docs/reference").glob("*.md"))
OTHERS = [ROOT / "benchmarks/README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
PAGES = [README, *GUIDE, *REFERENCE, *OTHERS]


def name_of(page):
    """Its path from the root, since pages in different folders may share a name."""
    return str(page.relative_to(ROOT))


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def scripts(page):
    """A page's complete samples, by name. Each starts with a comment such as `# tune.py`."""
    return {name[1]: text for text in blocks(page) if (name := re.match(r"# (\w+\.py)\b", text))}


def script(page, name):
    return scripts(ROOT / "docs" / page)[name]


def snippet(page, words, language="python"):
    """The page's first sample that holds `words`, complete or not."""
    return next(text for text in blocks(ROOT / "docs" / page, language) if words in text)
