"""Fortran in each style, compiled against Tutti's modules, MPICH's and Open MPI's."""

from pathlib import Path

import pytest
from prebuilt import from_conda, wrapper

SOURCES = Path(__file__).parent / "fortran"
ABIS = ["standard", "mpich", "openmpi"]
STYLES = ["MPIF", "MPI", "F08"]


@pytest.fixture
def checks(build, run, tmp_path):
    """checks(abi, style, *flags) builds fortran/checks.F90."""

    def checks(abi, style, *flags, c=None, fortran=None):
        defines = [f"-D{style}", *["-DOURS"] * (abi == "standard" and style != "MPIF")]
        defines += ["-DMPICH_4_0"] * (abi == "mpich")
        # Debian's Open MPI has no partitions, and its MPICH's modules declare MPI_Parrived's flag an integer.
        defines += ["-DPARTITIONS"] * (abi != "openmpi" and (abi != "mpich" or style == "MPIF"))
        options = ["-ffree-line-length-none", "-fallow-argument-mismatch", "-w", *defines, "-o", "checks"]
        run(*c or [wrapper(build, abi, "mpicc")], "-fPIC", "-c", SOURCES / "attribute.c", cwd=tmp_path)
        command = fortran or [wrapper(build, abi, "mpifort")]
        run(*command, *options, SOURCES / "checks.F90", "attribute.o", *flags, cwd=tmp_path)
        return tmp_path / "checks"

    return checks


@pytest.mark.parametrize("abi", ABIS)
def test_each_style(checks, job, tmp_path, abi):
    """One test for an ABI, so that no sample leaves a style out."""
    for style in STYLES:
        assert job(3, checks(abi, style, "-O2"), cwd=tmp_path).stdout == "ok 3\n", style


@pytest.mark.parametrize("abi", ABIS)
def test_a_program_that_is_not_position_independent(checks, job, tmp_path, abi):
    assert job(2, checks(abi, "F08", "-fno-pie", "-no-pie"), cwd=tmp_path).stdout == "ok 2\n"


def test_the_styles_are_standard_fortran_and_mix_in_one_file(build, run, tmp_path):
    heads = ["use mpi_f08\ntype(MPI_File) :: file", "use mpi\ninteger :: file", "include 'mpif.h'\ninteger :: file"]
    call = "integer :: v(4), ierr\ncall MPI_File_write(file, v([1, 3]), 2, MPI_INTEGER, MPI_STATUS_IGNORE, ierr)"
    units = (f"subroutine s{i}(file, v)\n{head}\n{call}\nend subroutine\n" for i, head in enumerate(heads))
    (tmp_path / "a.f90").write_text("".join(units))
    for standard in ("f2003", "f2008", "f2018"):
        run(wrapper(build, "standard", "mpifort"), f"-std={standard}", "-c", "a.f90", cwd=tmp_path)


def test_sections_across_a_network(checks, job, tmp_path):
    assert job(3, checks("standard", "F08"), cwd=tmp_path, env={"TUTTI_TRANSPORTS": "tcp"}).stdout == "ok 3\n"


def test_sections_use_their_memory_rightly(checks, job, tmp_path):
    valgrind = ["valgrind", "-q", "--error-exitcode=1", "--undef-value-errors=no", "--leak-check=full"]
    job(1, *valgrind, "--errors-for-leak-kinds=definite", checks("standard", "F08", "-g"), cwd=tmp_path)


@pytest.mark.parametrize(
    ("headers", "libraries", "name"),
    [("mpi4py", "mpi4py", "mpifort"), ("mpi4py", "imb", "mpifort"), ("openmpi", "openmpi", "mpi_mpifh")],
    ids=["MPICH 5", "Intel MPI", "Open MPI 5"],
)
def test_the_fortran_library_of(checks, job, tmp_path, headers, libraries, name):
    """Their modules are of a newer compiler, so this is with mpif.h."""
    include, folder = f"-I{from_conda(headers)}/include", from_conda(libraries) / "lib"
    flags = [f"-L{folder}", f"-Wl,--disable-new-dtags,-rpath,{folder}", f"-l{name}", "-lmpi"]
    program = checks("other", "MPIF", *flags, c=["cc", include], fortran=["gfortran", include])
    assert job(2, program, cwd=tmp_path).stdout == "ok 2\n"


@pytest.mark.parametrize("abi", ABIS)
def test_fixed_form_and_mpi_1(build, job, run, tmp_path, abi):
    lenient = ["-fallow-argument-mismatch"] * (abi != "standard")  # Tutti's wrapper passes this by itself
    run(wrapper(build, abi, "mpif77" if abi != "standard" else "mpifort"), *lenient, SOURCES / "old.f", cwd=tmp_path)
    assert job(2, tmp_path / "a.out").stdout == "ok 2\n" * 2


MODERN = """
use mpi_f08
use, intrinsic :: iso_c_binding
type(MPI_Datatype) :: huge_type
type(MPI_Info) :: info
type(MPI_Status) :: status
type(c_ptr) :: address
integer(MPI_COUNT_KIND) :: count
integer, target :: buffer(200)
integer :: length, bytes, old(MPI_STATUS_SIZE)
character(len=3) :: value
logical :: found
type(MPI_Win) :: window
call MPI_Init()
call MPI_Type_contiguous(2_MPI_COUNT_KIND**33, MPI_BYTE, huge_type)
call MPI_Type_size(huge_type, count)
call MPI_Info_create(info)
call MPI_Info_set(info, 'key', 'abcde')
length = len(value)
call MPI_Info_get_string(info, 'key', length, value, found)
call MPI_Buffer_attach(buffer, 800)
call MPI_Buffer_detach(address, bytes)
status%MPI_TAG = 4
call MPI_Status_f082f(status, old)
call MPI_Sizeof((1d0, 0d0), bytes)
print '(*(g0, :, " "))', count, value, length, c_associated(address, c_loc(buffer)), old(MPI_TAG), bytes
call MPI_Win_create(buffer(::2), 400_MPI_ADDRESS_KIND, 4, info, MPI_COMM_WORLD, window)
end
"""


def test_what_only_mpi_f08_has_and_a_section_that_cannot_be_copied(build, run, tmp_path):
    run(wrapper(build, "standard", "mpifort"), "-xf95", "-ffree-form", "-", cwd=tmp_path, input=MODERN)
    result = run(tmp_path / "a.out", check=False)
    assert result.stdout == "8589934592 abc 5 T 4 16\n"
    assert "MPI_Win_create: base is an array section that is not contiguous" in result.stderr


@pytest.mark.parametrize("abi", ["standard", "openmpi"])
def test_a_fatal_error_names_its_function_and_no_output_is_lost(build, job, run, tmp_path, abi):
    (tmp_path / "a.f90").write_text("""
        use mpi
        call MPI_Init(ierr)
        open (10, file='log')
        write (10, '(a)') 'last words'
        call MPI_Close_port('none', ierr)
        end""")
    run(wrapper(build, abi, "mpifort"), "a.f90", cwd=tmp_path)
    assert 'MPI_Close_port: "none" is not' in job(1, "./a.out", cwd=tmp_path, check=False).stderr
    assert (tmp_path / "log").read_text() == "last words\n"


def test_an_abort_inside_an_output_statement(build, run, tmp_path):
    (tmp_path / "a.f90").write_text("""
        use mpi_f08
        call MPI_Init()
        print *, ends()
        contains
        integer function ends()
          call MPI_Abort(MPI_COMM_WORLD, 7)
        end function
        end""")
    run(wrapper(build, "standard", "mpifort"), "a.f90", cwd=tmp_path)
    assert run(tmp_path / "a.out", check=False).returncode == 7
