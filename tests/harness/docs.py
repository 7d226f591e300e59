"""The code samples in the README and the manual."""

import re

from harness.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def scripts(page):
    """A page's complete samples, by name. Each starts with a comment such as `# tune.py`."""
    blocks = re.findall(r"```python\n(# (\w+\.py)\b.*?)```", page.read_text(), re.DOTALL)
    return {name: text for text, name in blocks}


def script(page, name):
    return scripts(ROOT / "docs" / page)[name]
