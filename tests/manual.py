"""The code in the manual, taken from its pages so that the tests run what a reader sees."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def code_blocks(page, heading):
    """Those between that heading and the next, by their language."""
    _, section = re.split(rf"(?m)^#+ {re.escape(heading)}\n", (ROOT / page).read_text())
    return dict(re.findall(r"(?s)```(\w+)\n(.*?)```", section.partition("\n##")[0]))


def run_readme_example(run, heading, folder, before="", edit=lambda text: text, **options):
    """Saves the section's program in the folder, runs the section's commands there, and gives their output."""
    blocks = code_blocks("README.md", heading)
    script = blocks.pop("sh")
    ((language, program),) = blocks.items()
    (folder / {"c": "sum.c", "python": "sum.py"}[language]).write_text(edit(program))
    return run("sh", "-ec", before + edit(script), cwd=folder, **options).stdout
