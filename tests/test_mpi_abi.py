"""The MPI face's three binary interfaces, against the headers and libraries of MPICH, Intel MPI and Open MPI."""

import re
from pathlib import Path

import pytest
from prebuilt import from_conda, from_debian, wrapper

LIBRARIES = {"standard": "mpi/libmpi_abi.so.1", "mpich": "mpich/libmpi.so.12", "openmpi": "openmpi/libmpi.so.40"}
HEADERS = {"standard": "mpi4py/include/mpi_abi.h", "mpich": "mpi4py/include/mpi.h", "openmpi": "openmpi/include/mpi.h"}
each_abi = pytest.mark.parametrize("abi", LIBRARIES)

# What their headers have that is no part of a binary interface: their own helpers, and the numbers of QMPI's hooks.
NOT_COMPARED = re.compile(
    r"MPI_(ABI_[A-Z][a-z]+|AINT_FMT_\w+|\w+_T|T_\w+_INVALID|ATTR_PREDEFINED_KEY_MAX|INFO_KEY_SESSION_PSET_SIZE|Fint)"
)


def our_header(build, abi):
    return build / ("include/tutti/mpi/mpi.h" if abi == "standard" else f"faces/mpi/{abi}/mpi.h")


def their_header(abi):
    return from_conda(HEADERS[abi])


def functions_of(header):
    return re.findall(r"^\w+ P(MPI_\w+)\(", header.read_text(), re.MULTILINE)


def exports(run, library):
    """{name: (kind, size)}"""
    lines = run("nm", "-DP", "--defined-only", library).stdout.splitlines()
    return {name.partition("@")[0]: (kind, size) for name, kind, _, *size in map(str.split, lines)}


def imports(run, library):
    return {name.partition("@")[0] for name in run("nm", "-Dju", library).stdout.split()}


@each_abi
def test_the_library_stands_where_it_is_and_exports_what_the_header_declares(build, run, abi):
    library, names = build / "lib/tutti" / LIBRARIES[abi], functions_of(our_header(build, abi))
    code = {name: kind for name, (kind, _) in exports(run, library).items() if re.match("P?MPI_[A-Z](_|[a-z])", name)}
    code = {name: kind for name, kind in code.items() if kind in "TW"}
    assert code == {prefix + name: kind for name in names for prefix, kind in (("", "W"), ("P", "T"))}
    dynamic = run("readelf", "-d", library).stdout
    assert f"soname: [{library.name}]" in dynamic
    assert "runpath: [$ORIGIN/../..]" in dynamic


def library_of(folder, name):
    return from_conda(f"{folder}/lib/{name}") if folder else from_debian(name)


@pytest.mark.parametrize(("folder", "name"), [("", "libmpich"), ("mpich4", "libmpi"), ("mpi4py", "libmpi")])
def test_every_export_of_mpichs_is_ours_too(build, run, folder, name):
    missing = exports(run, library_of(folder, f"{name}.so.12")).keys() - exports(
        run, build / "lib/tutti/mpich/libmpi.so.12"
    )
    assert missing - {"_init", "_fini"} == set()


def test_all_that_intels_other_libraries_need_is_exported(build, run):
    theirs, ours = exports(run, library_of("imb", "libmpi.so.12")), exports(run, build / "lib/tutti/mpich/libmpi.so.12")
    for name in ("libmpifort.so.12", "libmpicxx.so.12"):
        assert imports(run, library_of("imb", name)) & theirs.keys() <= ours.keys()


@pytest.mark.parametrize("folder", ["", "openmpi"], ids=["4.1", "5"])
def test_what_open_mpi_gives_to_programs_is_ours_too(build, run, folder):
    """It exports all its inner names as well, which only its companions may need."""
    header = (from_conda("openmpi/include") if folder else from_debian("openmpi/include")) / "mpi.h"
    objects = set(re.findall(r"OMPI_PREDEFINED_GLOBAL\( ?MPI_\w+, (\w+)\)", header.read_text()))
    public = re.compile(
        r"(P?MPIX?|OMPI_C_MPI)_\w+(?<!_F90)|OMPI_Affinity_str|p?mpix?_(?!\w+_f90|conversion_fn_null_f)\w+"
    )
    companions = ["libmpi_usempif08.so.40", "libmpi_usempi_ignore_tkr.so.40", *["libmpi_cxx.so.40"] * (not folder)]
    needed = {name for companion in companions for name in imports(run, library_of(folder, companion))}
    assert len(objects) > 100
    for library in ("libmpi.so.40", "libmpi_mpifh.so.40"):
        theirs, ours = exports(run, library_of(folder, library)), exports(run, build / "lib/tutti/openmpi" / library)
        wanted = {name for name in theirs if public.fullmatch(name) or name in objects | needed}
        assert sorted(wanted - ours.keys()) == []
        copied = {name for name in wanted if name in objects or name.startswith(("MPI_F_STATUS", "MPI_F08_"))}
        assert [name for name in copied if theirs[name][0] in "BD" and theirs[name][1] != ours[name][1]] == []


def test_bytes_can_be_added_as_in_open_mpi(build, job, run, tmp_path):
    source = """#include <mpi.h>
        int main(void) {
            unsigned char byte = 200;
            MPI_Init(0, 0);
            MPI_Allreduce(MPI_IN_PLACE, &byte, 1, MPI_BYTE, MPI_SUM, MPI_COMM_WORLD);
            return MPI_Finalize() || byte != 144;
        }"""
    (tmp_path / "a.c").write_text(source)
    run(wrapper(build, "openmpi", "mpicc"), "a.c", cwd=tmp_path)
    job(2, tmp_path / "a.out")


def test_the_numbers_of_handles_are_open_mpis(build, job, run, tmp_path):
    text = our_header(build, "openmpi").read_text()
    theirs = run("cc", "-E", "-dM", their_header("openmpi")).stdout
    handles = [pair for pair in re.findall(r"#define (\w+) \(\(MPI_(\w+)\)ompi_", text) if f" {pair[0]} " in theirs]
    lines = [f'printf("{name} %d\\n", MPI_{kind.replace("Datatype", "Type")}_c2f({name}));' for name, kind in handles]
    source = (
        f"#include <mpi.h>\n#include <stdio.h>\nint main(void) {{ MPI_Init(0, 0); {''.join(lines)} MPI_Finalize(); }}"
    )
    folder = from_conda("openmpi")
    run("cc", "-xc", "-", f"-I{folder}/include", f"-L{folder}/lib", "-lmpi", cwd=tmp_path, input=source)
    numbers = dict(map(str.split, job(1, tmp_path / "a.out").stdout.splitlines()))
    fortran = "".join(path.read_text() for path in folder.glob("include/mpif-*handles.h"))
    declared = dict(re.findall(r"parameter \((\w+)=(\d+)\)", fortran))
    assert len(numbers.keys() & declared) > 100
    assert [name for name in numbers.keys() & declared if numbers[name] != declared[name]] == []


def test_the_headers_are_strict_c_and_cxx(build, run):
    for compiler in (["cc", "-xc", "-std=c99"], ["c++", "-xc++", "-std=c++11"]):
        headers = [our_header(build, "standard").with_name(name) for name in ("mpi.h", "mpi-ext.h")]
        run(*compiler, "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only", *headers)


@pytest.mark.parametrize(("abi", "their_name"), [("mpich", "mpi.h"), ("openmpi", "mpi-ext.h")])
def test_the_constants_and_prototypes_of_fault_tolerance_are_theirs(build, run, tmp_path, abi, their_name):
    ours, theirs = our_header(build, abi).with_name("mpi-ext.h"), their_header(abi).with_name(their_name)
    text, their_text = ours.read_text(), run("cc", "-E", "-I", theirs.parent, theirs).stdout
    constants = re.findall(r"#define (MPIX_\w+)", text)
    functions = [name for name in re.findall(r" (MPIX_Comm_\w+)\(MPI_Comm comm", text) if f"P{name}(" in their_text]
    assert len(constants) >= 3 and len(functions) >= 6
    source = "#include <cstdio>\n#include <typeinfo>\nint main() {"
    source += "".join(f'printf("{name} %d\\n", {name});' for name in constants)
    source += "".join(f'printf("{name} %s\\n", typeid({name}).name());' for name in functions) + "}"
    outputs = []
    for header in (ours, theirs):
        flags = ["-DMPICH_SKIP_MPICXX", "-I", header.parent, "-include", "mpi.h", "-include", header]
        run("c++", "-xc++", *flags, "-", "-o", tmp_path / "values", input=source)
        outputs.append(run(tmp_path / "values").stdout)
    assert outputs[0] == outputs[1]


def test_the_coverage_page_is_the_generated_one(build):
    page = Path(__file__).parents[1] / "docs/mpi-coverage.md"
    assert page.read_text() == (build / "faces/mpi/standard/mpi-coverage.md").read_text(), "copy the second to docs/"


@each_abi
def test_nothing_of_their_header_is_missing(build, run, abi):
    def names(header):
        text = run("cc", "-E", "-dD", "-P", "-I", header.parent, header).stdout
        constants = re.findall(r"^#define (MPI_\w+) +\S|\b(MPI_[A-Z0-9_]+)\s*(?:=|,\s*$|\s*\})", text, re.MULTILINE)
        return {*map("".join, constants), *re.findall(r"\b(P?MPI_[A-Z][a-z_]\w*)\(", text)}

    missing = names(their_header(abi)) - names(our_header(build, abi))
    assert " ".join(name for name in sorted(missing) if not NOT_COMPARED.fullmatch(name)) == ""


@each_abi
def test_constants_layouts_and_prototypes_are_theirs(build, run, tmp_path, abi):
    ours, theirs = our_header(build, abi), their_header(abi)
    text, their_text = ours.read_text(), run("cc", "-E", "-dD", "-I", theirs.parent, theirs).stdout
    constants = re.findall(r"#define (MPIX?_\w+)", text) + re.findall(r"(MPI_\w+) =", text)
    constants = [name for name in constants if abi == "standard" or re.search(rf"\b{name}\b", their_text)]
    values = [name for name in constants if not re.search(rf"#define {name} .*(MPIR_Dup_fn|OMPI_C_|ompi_)", text)]
    values += [f"{ask}(MPI_{name})" for name in ("Status", "Aint", "Offset", "Count") for ask in ("sizeof", "alignof")]
    values += [f"offsetof(MPI_Status, MPI_{name})" for name in ("SOURCE", "TAG", "ERROR")]
    functions = [name for name in functions_of(ours) if re.search(rf"(?<!define )P{name}\(", their_text)]
    assert len(functions) >= (430 if abi == "openmpi" else 662)
    typed = (
        functions
        + [f"P{name}" for name in functions]
        + [name for name in re.findall(r"typedef \w+ (MPI_\w+)\(", text) if abi != "openmpi" or name in their_text]
    )
    typed += [f"+{name}" for name in constants]
    source = "#include <cstddef>\n#include <cstdio>\n#include <typeinfo>\nint main() {"
    source += "".join(f'printf("{value} %ld\\n", (long){value});' for value in values)
    source += "".join(f'printf("{name} %s\\n", typeid({name}).name());' for name in typed) + "}"
    outputs = []
    for header in (ours, theirs):
        flags = ["-DMPICH_SKIP_MPICXX", "-w", "-I", header.parent, "-include", header]
        run("c++", "-xc++", *flags, "-", "-o", tmp_path / "values", input=source)
        outputs.append(set(run(tmp_path / "values").stdout.splitlines()))
    # Open MPI's constant is an int, its list is not const, and our status may lie wherever Fortran puts its integers.
    harmless = {"+MPI_DISPLACEMENT_CURRENT", "MPI_Pready_list", "PMPI_Pready_list", "alignof(MPI_Status)"}
    assert {line.rpartition(" ")[0] for line in outputs[0] ^ outputs[1]} == (harmless if abi == "openmpi" else set())


@pytest.mark.parametrize("abi", ["mpich", "openmpi"])
def test_the_cxx_binding_of(build, job, run, tmp_path, abi):
    run(wrapper(build, abi, "mpicxx"), Path(__file__).parent / "mpi/binding.cpp", "-w", cwd=tmp_path)
    assert job(3, tmp_path / "a.out").stdout == "Tutti\n" * 3


@pytest.mark.parametrize(("abi", "call"), [("mpich", "MPIX_Stream_progress"), ("openmpi", "OMPI_Affinity_str")])
def test_a_function_that_is_only_exported_names_itself(build, job, run, tmp_path, abi, call):
    source = f"int main(void) {{ MPI_Init(0, 0); {call}(0); }}"
    run("cc", "-w", "-xc", "-", "-xnone", build / "lib/tutti" / LIBRARIES[abi], cwd=tmp_path, input=source)
    assert f"{call}: Tutti does not support" in job(1, tmp_path / "a.out", check=False).stderr
