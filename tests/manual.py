"""Reading the manual's pages, and running their examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def read_page(name):
    return (ROOT / ("README.md" if name == "README" else f"docs/{name}.md")).read_text(encoding="utf-8")


def section_of(page, heading):
    return read_page(page).split(f"\n## {heading}\n")[1].split("\n## ")[0]


def blocks_in(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_examples(text):
    """In order, and sharing their names, which are returned."""
    names, examples = {}, blocks_in(text, "python")
    assert examples
    for example in examples:
        exec(example, names)
        assert "out" not in names or names["out"].isfinite().all()
    return names
