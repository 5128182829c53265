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
    refused = sum("later" in function.flags for function in functions)
    text = f"# MPI coverage\n\n{len(functions) - refused} functions work. The other {refused} are exported, and raise "
    text += "`MPI_ERR_UNSUPPORTED_OPERATION`.\nThe `MPIX_` forms of the persistent collectives are Open MPI 4.1's.\n"
    for chapter in dict.fromkeys(function.chapter for function in functions):
        text += f"\n## {chapter}\n"
        for label, later in (("Supported", False), ("Not supported", True)):
            chosen = [function for function in functions if function.chapter == chapter]
            names = sorted(f"`{full_name(f.name)}`" for f in chosen if ("later" in f.flags) == later)
            text += f"\n{textwrap.fill(f'{label}: ' + ', '.join(names), 120)}\n" if names else ""
    return text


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
