"""The MPI face's two binary interfaces: against MPICH's headers, and under programs that were built for MPICH."""

import os
import re
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "tutti")
LIBRARIES = {"standard": "mpi/libmpi_abi.so.1", "mpich": "mpich/libmpi.so.12"}
both = pytest.mark.parametrize("abi", LIBRARIES)

# What MPICH's headers have that is no part of a binary interface: their own helpers, and the numbers of QMPI's hooks.
NOT_COMPARED = re.compile(r"MPI_(ABI_[A-Z][a-z]+|AINT_FMT_\w+|\w+_T|T_\w+_INVALID)")


def prebuilt(path):
    if not (CACHE / path).exists():
        pytest.skip(f"needs {path} from conda-forge, which ./setup.sh test installs")
    return CACHE / path


def our_header(build, abi):
    return build / ("include/tutti/mpi/mpi.h" if abi == "standard" else "faces/mpi/mpich/mpi.h")


def their_header(abi):
    return prebuilt("mpi4py/include/" + ("mpi_abi.h" if abi == "standard" else "mpi.h"))


def functions_of(header):
    return re.findall(r"^\w+ P(MPI_\w+)\(", header.read_text(), re.MULTILINE)


def exports(run, library):
    lines = run("nm", "-D", "--defined-only", library).stdout.splitlines()
    return {name: kind for _, kind, name in map(str.split, lines)}


@both
def test_the_library_stands_where_it_is_and_exports_what_the_header_declares(build, run, abi):
    library, names = build / "lib/tutti" / LIBRARIES[abi], functions_of(our_header(build, abi))
    code = {name: kind for name, kind in exports(run, library).items() if kind in "TW" and name != "MPIR_Dup_fn"}
    assert code == {prefix + name: kind for name in names for prefix, kind in (("", "W"), ("P", "T"))}
    dynamic = run("readelf", "-d", library).stdout
    assert f"soname: [{library.name}]" in dynamic
    assert "runpath: [$ORIGIN/../..]" in dynamic


def test_the_header_is_strict_c_and_cxx(build, run):
    for compiler in (["cc", "-xc", "-std=c99"], ["c++", "-xc++", "-std=c++11"]):
        run(*compiler, "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only", our_header(build, "standard"))


def test_the_coverage_page_is_the_generated_one(build):
    page = Path(__file__).parents[1] / "docs/mpi-coverage.md"
    assert page.read_text() == (build / "faces/mpi/standard/mpi-coverage.md").read_text(), "copy the second to docs/"


@both
def test_nothing_of_mpichs_is_missing(build, run, abi):
    def names(header):
        text = run("cc", "-E", "-dD", "-P", "-I", header.parent, header).stdout
        constants = re.findall(r"^#define (MPI_\w+) +\S|\b(MPI_[A-Z0-9_]+)\s*(?:=|,\s*$|\s*\})", text, re.MULTILINE)
        return {*map("".join, constants), *re.findall(r"\b(P?MPI_[A-Z][a-z_]\w*)\(", text)}

    missing = names(their_header(abi)) - names(our_header(build, abi))
    assert " ".join(name for name in sorted(missing) if not NOT_COMPARED.fullmatch(name)) == ""


@both
def test_constants_layouts_and_prototypes_are_mpichs(build, run, tmp_path, abi):
    ours, theirs = our_header(build, abi), their_header(abi)
    text, their_text = ours.read_text(), run("cc", "-E", "-dD", "-I", theirs.parent, theirs).stdout
    constants = re.findall(r"#define (MPIX?_\w+)", text) + re.findall(r"(MPI_\w+) =", text)
    values = [name for name in constants if not name.endswith("DUP_FN") or abi == "standard"]
    values += [f"{ask}(MPI_{name})" for name in ("Status", "Aint", "Offset", "Count") for ask in ("sizeof", "alignof")]
    values += [f"offsetof(MPI_Status, MPI_{name})" for name in ("SOURCE", "TAG", "ERROR")]
    functions = [name for name in functions_of(ours) if f"P{name}(" in their_text]
    assert len(functions) >= 662
    typed = functions + [f"P{name}" for name in functions] + re.findall(r"typedef \w+ (MPI_\w+)\(", text)
    typed += [f"+{name}" for name in constants]
    source = "#include <cstddef>\n#include <cstdio>\n#include <typeinfo>\nint main() {"
    source += "".join(f'printf("{value} %ld\\n", (long){value});' for value in values)
    source += "".join(f'printf("{name} %s\\n", typeid({name}).name());' for name in typed) + "}"
    outputs = []
    for header in (ours, theirs):
        flags = ["-DMPICH_SKIP_MPICXX", "-w", "-I", header.parent, "-include", header]
        run("c++", "-xc++", *flags, "-", "-o", tmp_path / "values", input=source)
        outputs.append(set(run(tmp_path / "values").stdout.splitlines()))
    assert sorted(outputs[0] ^ outputs[1]) == []


PYTHON = """
import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
assert world.allgather({"rank": rank}) == [{"rank": r} for r in range(size)]
assert world.sendrecv("x" * 10**6 * rank, (rank + 1) % size) == "x" * 10**6 * ((rank - 1) % size)

table = np.full((1000, 8), float(rank))
column = MPI.DOUBLE.Create_vector(1000, 1, 8).Commit()
world.Iallreduce(MPI.IN_PLACE, [table, 1, column]).Wait()
assert (table[:, 0] == sum(range(size))).all() and (table[:, 1:] == rank).all()

try:
    world.Send(table, size)
except MPI.Exception as error:
    if rank == 0:
        print(MPI.Get_library_version(), size, error.Get_error_class() == MPI.ERR_RANK, error, sep="; ")
"""


def test_prebuilt_mpi4py(job):
    output = job(3, "--as", "mpich", prebuilt("mpi4py/bin/python"), "-c", PYTHON).stdout
    assert re.fullmatch(r"Tutti [\d.]+; 3; True; .*MPI_Send_c: dest is 3, but the ranks are 0 to 2\n", output)


HDF5 = """
import h5py
import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
assert MPI.Get_library_version().startswith("Tutti")
values = np.arange(40 * 30 * 60.0).reshape(40, 30, 60)
own = np.s_[:, :, world.rank :: world.size]
with h5py.File("parallel.h5", "w", driver="mpio", comm=world) as file:
    file.attrs["ranks"] = world.size
    file.create_dataset("alone", values.shape, "f8")[own] = values[own]
    for name, layout in {"plain": {}, "chunked": {"chunks": (7, 8, 9)}, "packed": {"compression": "gzip"}}.items():
        dataset = file.create_dataset(name, values.shape, "f8", **layout)
        with dataset.collective:
            dataset[own] = values[own]
            assert (dataset[own] == values[own]).all()
"""

SERIAL_HDF5 = """
import h5py
import numpy as np

with h5py.File("parallel.h5") as file:
    values = np.arange(40 * 30 * 60.0).reshape(40, 30, 60)
    print(h5py.get_config().mpi, file.attrs["ranks"], *(name for name in file if (file[name][:] == values).all()))
"""


def test_prebuilt_parallel_h5py(job, run, tmp_path):
    job(3, "--as", "mpich", prebuilt("h5py/bin/python"), "-c", HDF5, cwd=tmp_path)
    assert run("/usr/bin/python3", "-c", SERIAL_HDF5, cwd=tmp_path).stdout == "False 3 alone chunked packed plain\n"


@pytest.mark.parametrize("ranks", [2, pytest.param(5, marks=pytest.mark.full)])
def test_prebuilt_imb(job, ranks):
    command = [prebuilt("imb/bin/IMB-MPI1"), "-msglog", "18:19", "-iter", 5, "-npmin", ranks]
    result = job(ranks, "--as", "mpich", *command, env={"TUTTI_DEBUG": "version"})
    assert "Tutti" in result.stderr
    assert len(set(re.findall(r"# Benchmarking (\w+)", result.stdout))) >= 17
    assert "All processes entering MPI_Finalize" in result.stdout


def test_a_program_built_with_debians_mpich(job, run, tmp_path):
    source = """#include <mpi.h>
        #include <stdio.h>
        int main(void) {
            char version[MPI_MAX_LIBRARY_VERSION_STRING];
            int size;
            MPI_Init(NULL, NULL);
            MPI_Get_library_version(version, &size);
            MPI_Comm_size(MPI_COMM_WORLD, &size);
            printf("%.5s %d\\n", version, size);
            return MPI_Finalize();
        }"""
    if not list(Path("/usr/lib").glob("*/libmpich.so.12")):
        pytest.skip("needs Debian's mpich")
    flags = ["-I", their_header("mpich").parent, "-l:libmpich.so.12"]
    run("cc", "-xc", "-", *flags, "-o", tmp_path / "program", input=source)
    assert job(2, "--as", "mpich", tmp_path / "program").stdout == "Tutti 2\n" * 2
