"""Reading the manual's pages, and running their examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def section_of(page, heading):
    return (ROOT / f"docs/{page}.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


def run_examples(text):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
        assert "out" not in names or names["out"].isfinite().all()
    return names
