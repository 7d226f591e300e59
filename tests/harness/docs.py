"""The code samples in the README and the manual."""

import re

from harness.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def scripts(page):
    """A page's complete samples, by name. Each starts with a comment such as `# tune.py`."""
    return {name[1]: text for text in _blocks(page) if (name := re.match(r"# (\w+\.py)\b", text))}


def script(page, name):
    return scripts(ROOT / "docs" / page)[name]


def snippet(page, words):
    """The page's first sample that holds `words`, complete or not."""
    return next(text for text in _blocks(ROOT / "docs" / page) if words in text)
