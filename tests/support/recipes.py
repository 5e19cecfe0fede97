"""The manual's own examples, loaded so that tests can run them against real servers."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def recipe(page, heading, **replacements):
    """The names that the first example under a heading defines, with some of them replaced."""
    section = (DOCS / page).read_text().partition(f"\n## {heading}")[2]
    names = {"__name__": "recipe"}
    exec(re.search(r"(?ms)^```python\n(.*?)^```", section)[1], names)
    names.update(replacements)
    return names
