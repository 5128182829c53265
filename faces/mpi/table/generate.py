"""Writes one ABI's bindings, and the coverage page, from the tables beside it.

generate.py standard|mpich|openmpi FOLDER
"""

import sys
import textwrap
from pathlib import Path

import c_binding
import fortran_entries
import fortran_modules
import trampoline
from tables import Function, full_name, read_constants, read_functions


def coverage(functions: list[Function]) -> str:
    refused = [function for function in functions if "later" in function.flags]
    working = {function.name for function in functions if "later" not in function.flags}
    paragraphs = [
        "# MPI coverage",
        f"{len(working)} functions work: all of MPI 5, those that MPI 3 removed, ULFM's, and Open MPI "
        f"4.1's `MPIX_` forms of the persistent collectives. These {len(refused)} extensions are exported, and raise "
        "`MPI_ERR_UNSUPPORTED_OPERATION`:",
    ]
    for chapter in dict.fromkeys(function.chapter for function in refused):
        names = sorted(f"`{full_name(f.name)}`" for f in refused if f.chapter == chapter and not f.large)
        paragraphs.append(f"- {chapter}: {', '.join(names)}")
    return (
        "\n\n".join(textwrap.fill(text, 120, subsequent_indent="  " * (text[0] == "-")) for text in paragraphs) + "\n"
    )


def main(abi: str, folder: str) -> None:
    everything, constants = list(read_functions()), list(read_constants(abi))
    functions = [function for function in everything if function.is_in(abi)]
    in_c = [function for function in functions if "fortran" not in function.flags]
    files = c_binding.files(abi, in_c, constants)
    listed = [f for f in everything if not f.is_internal() and "fortran" not in f.flags]
    files["mpi-coverage.md"] = coverage(listed)
    in_fortran = [function for function in functions if "c" not in function.flags]
    if abi == "openmpi":  # its own modules call these, while MPICH's whole Fortran library calls C
        files |= fortran_entries.files_for_openmpi(in_fortran)
    if abi == "standard":
        files |= fortran_entries.files(in_fortran) | fortran_modules.files(in_fortran, constants)
        files |= trampoline.files(in_c, constants)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        Path(folder, name).write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
