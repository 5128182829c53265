"""Writes a reference page from what the command says of itself: pages.py man|settings|mpirun TUTTI FILE"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

MAN = r""".TH TUTTI 1 "" "{version}"
.SH NAME
tutti \- start, measure and watch jobs that use collective communication
.SH SYNOPSIS
.B tutti
.I COMMAND
.RI [ ARGUMENT ...]
.br
.B tutti \-\-version
.SH DESCRIPTION
Tutti is a collective communication library behind the interfaces of NCCL, MCCL, MPI and PyTorch.
This command starts its jobs, measures them, and says which rank is at fault.
Under the names of nccl\-tests' programs, such as
.BR all_reduce_perf ,
it is
.BR "tutti perf" .
.SH COMMANDS
{commands}
.SH ENVIRONMENT
The settings are variables whose names start with
.BR TUTTI_ .
.B tutti info
lists each one, with its value and meaning.
.SH EXAMPLES
.nf
tutti run \-n 4 tutti perf allreduce \-b 8 \-e 64M \-f 4
tutti run \-n 4 \-\-as nccl ./program
.fi
"""

SETTINGS = """# Settings

Settings are environment variables. Spaces around a value are ignored, as is the case of a word from a list, and an
empty value means the default. A bad value is an error that names the variable, and a misspelled name gets a warning.
`tutti info` shows the values in force. Some of [NCCL's and MCCL's variables](nccl.md#settings) work too.
[`tutti run`](running.md#what-a-rank-gets) and the [MPI compiler wrappers](mpi.md#compile-and-run) have a few more.

| setting | default | meaning |
| --- | --- | --- |
{rows}

This page is made from the table in `src/base/settings.c`, by `cmake --build build --target settings_page`.
"""


FLAGS = """
## Flags

Each takes one dash or two. {levels}
This part is made from the table in `cli/run/flags.c`, by `cmake --build build --target mpirun_page`.
{sections}"""


def ask(*command: str) -> str:
    """Its output, with every setting at its default."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("TUTTI_", "NCCL_", "MCCL_"))}
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def to_roff(text: str) -> str:
    return re.sub(r"(?m)^(?=[.'])", r"\\&", text.rstrip().replace("\\", r"\e").replace("-", r"\-"))


def man(tutti: str) -> str:
    commands = [
        f".SS {name}: {to_roff(summary)}\n.nf\n{to_roff(ask(tutti, 'help', name))}\n.fi"
        for name, summary in re.findall(r"(?m)^  (\w+) +(.*)", ask(tutti, "help"))
        if name != "help"
    ]
    return MAN.format(version=ask(tutti, "--version").strip(), commands="\n".join(commands))


def to_markdown(text: str) -> str:
    return re.sub(r"[\\|*<`]", r"\\\g<0>", text)


def settings(tutti: str) -> str:
    rows = [
        f"| `{name}` | {fact['value'] and '`' + fact['value'] + '`'} | {to_markdown(fact['note'])} |"
        for name, fact in json.loads(ask(tutti, "info", "--json"))["settings"].items()
    ]
    return SETTINGS.format(rows="\n".join(rows))


def flag_row(names: str, text: str) -> str:
    *others, last = re.split(r",\s+", names)
    name, values = re.split(r"(?:[ =](?=[A-Z\[]|\w+\||seq$)|$)", last, maxsplit=1)
    meaning = "`".join(part if index % 2 else to_markdown(part) for index, part in enumerate(text.split("`")))
    return f"| {', '.join(f'`{each}`' for each in [*others, name])} | {to_markdown(values)} | {meaning} |\n"


def mpirun(tutti: str, page: str) -> str:
    """The page's own text, and then the flags."""
    _, about, *sections = ask(tutti, "mpirun", "--help").split("\n\n")
    tables = [
        f"\n### {section.partition(':')[0]}\n\n| flag | value | meaning |\n| --- | --- | --- |\n"
        + "".join(flag_row(*row) for row in re.findall(r"(?s)\n  (-.*?)\n      ([^\n]*)", section))
        for section in sections
    ]
    return page.partition("\n## Flags\n")[0] + FLAGS.format(levels=about.splitlines()[-1], sections="".join(tables))


if __name__ == "__main__":
    page, program, file = sys.argv[1:]
    path = Path(file)
    writers = {"man": man, "settings": settings}
    path.write_text(mpirun(program, path.read_text()) if page == "mpirun" else writers[page](program))
