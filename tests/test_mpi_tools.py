"""The compiler wrappers and mpirun, as build systems and tutorials use them."""

import os
import shutil

import pytest

HELLO = r"""
#include <mpi.h>
#include <stdio.h>
int main(int argc, char **argv) {
    int size;
    MPI_Init(&argc, &argv);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    printf("one of %d\n", size);
    return MPI_Finalize();
}
"""


def on_path(prefix):
    return {"PATH": f"{prefix}/lib/tutti/mpi/bin:{os.environ['PATH']}"}


@pytest.fixture
def shell(build, run, tmp_path):
    """shell(line) runs it with the usual names on the path, in a folder that has hello.c."""
    (tmp_path / "hello.c").write_text(HELLO)

    def shell(line, prefix=build, **options):
        __tracebackhide__ = True
        return run("sh", "-ec", line, env=on_path(prefix), cwd=tmp_path, **options)

    return shell


def test_a_tutorials_makefile(shell, tmp_path):
    (tmp_path / "Makefile").write_text(
        "MPICC?=mpicc\nhello: hello.o\n\t${MPICC} -o $@ $<\nhello.o: hello.c\n\t${MPICC} -Werror -c $<\n"
    )
    (tmp_path / "host_file").write_text("localhost:3\r\n")
    result = shell("make -s; mpirun -n 2 hello; mpiexec -f host_file ./hello; ./hello")
    assert (result.stdout, result.stderr) == ("one of 2\n" * 2 + "one of 3\n" * 3 + "one of 1\n", "")


def test_the_variables_that_choose_the_compilers(shell):
    """They are no settings of the library's, which must not take them for misspelled ones."""
    choose = "export TUTTI_MPICC='cc -DCHOSEN' TUTTI_MPICXX='c++ -DCHOSEN'"
    result = shell(f"{choose}; mpicc -show; mpicxx -show; mpicc hello.c -o hello; ./hello")
    assert [line.split()[:2] for line in result.stdout.splitlines()[:2]] == [["cc", "-DCHOSEN"], ["c++", "-DCHOSEN"]]
    assert result.stderr == ""


def test_cmake_finds_an_installation_that_has_moved(build, run, shell, tmp_path):
    run("cmake", "--install", build, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "a second")
    shutil.copy(tmp_path / "hello.c", tmp_path / "hello.cpp")
    (tmp_path / "hello.f90").write_text(
        "use mpi_f08\ncall MPI_Init()\ncall MPI_Comm_size(MPI_COMM_WORLD, n)\n"
        "print '(a, i0)', 'one of ', n\ncall MPI_Finalize()\nend\n"
    )
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.21)
        project(Hello C CXX Fortran)
        find_package(MPI 5.0 REQUIRED)
        add_executable(c hello.c)
        add_executable(cxx hello.cpp)
        target_link_libraries(c MPI::MPI_C)
        target_link_libraries(cxx MPI::MPI_CXX)
        add_executable(fortran hello.f90)
        target_link_libraries(fortran MPI::MPI_Fortran)
        message(STATUS "styles: ${MPI_Fortran_HAVE_F77_HEADER} ${MPI_Fortran_HAVE_F90_MODULE} "
                       ${MPI_Fortran_HAVE_F08_MODULE})
        add_custom_target(both
          COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 2 $<TARGET_FILE:c> : ./cxx : ./fortran)
        add_dependencies(both c cxx fortran)""")
    output = shell("cmake -G Ninja -B out; ninja -C out both", prefix).stdout
    assert f"Found MPI_CXX: {prefix}/lib/tutti/mpi/libmpi_abi.so" in output
    assert f"Found MPI_Fortran: {prefix}/lib/tutti/mpi/libtutti_fortran.so" in output
    assert "styles: TRUE TRUE TRUE" in output
    assert output.endswith("one of 4\n" * 4)


def test_autoconf(build, shell, tmp_path):
    if not shutil.which("autoconf"):
        pytest.skip("needs autoconf")
    (tmp_path / "configure.ac").write_text(
        "AC_INIT([a], [1])\nAC_PROG_CC\nAC_CHECK_FUNC([MPI_Init])\nAC_CHECK_HEADER([mpi.h])\n"
    )
    output = shell(f"autoconf; ./configure CC={build}/bin/tutti-mpicc").stdout
    assert "MPI_Init... yes" in output
    assert "mpi.h... yes" in output


def test_the_wrappers_show_what_they_would_run(build, shell):
    include, lib = f"-I{build}/include/tutti/mpi", f"{build}/lib/tutti/mpi"
    link = f"-L{lib} -Xlinker -rpath -Xlinker {lib} -lmpi_abi"
    assert shell("mpicxx -show; MPICH_CC='ccache gcc' mpicc -show -c 'a $b.c'; mpicc --showme:link").stdout == (
        f'c++ {include} {link}\nccache gcc {include} -c "a \\$b.c"\n{link}\n'
    )
    assert "gcc version" in shell("mpicc -cc=gcc -v").stderr


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ("-np 2 --oversubscribe --allow-run-as-root --bind-to none", "2"),
        ("--np=3 -x A=1 -x KEPT --mca pml ob1 --map-by slot", "3 1"),
        ("-n 1 -env A 'x y' -genv B=2 -genvall -wdir /usr", "1 x y 2 /usr"),
        ("-c 1 --mca btl_tcp_if_include lo,10.0.0.0/8", "1 =lo,10.0.0.0/8"),
        ("-n 1 -mca btl_tcp_if_exclude docker0", "1 ^=docker0"),
        ("-n 1 -iface lo", "1 =lo"),
        ("-host localhost:2,localhost", "3"),
        ("-hosts localhost -ppn 4", "4"),
        ("--map-by ppr:3:node", "3"),
    ],
)
def test_everyday_flags(shell, tmp_path, flags, line):
    show = f"echo $WORLD_SIZE $A $B $TUTTI_SOCKET_IFNAME ${{PWD#{tmp_path}}}"
    result = shell(f"mpirun {flags} sh -c '{show}'")
    assert (result.stdout, result.stderr) == (f"{line}\n" * int(line[0]), "")


def test_each_of_several_programs_has_its_own_folder_and_settings(shell):
    show = "sh -c 'echo $A$B $PWD'"
    output = shell(f"cd /; mpiexec -l -genv B b -env A a -wdir /usr {show} : -n 2 {show}").stdout
    assert sorted(output.splitlines()) == ["[0] ab /usr", "[1] b /", "[2] b /"]


def test_one_rank_a_core_by_default(build, run, shell):
    ranks = run(build / "bin/tutti", "run", "echo").stdout
    assert shell("mpirun echo").stdout == ranks != ""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "no program to run"),
        ("-np", "-np needs N"),
        ("-np two true", "-np must be a whole number from 1 to 1048576, not 'two'"),
        ("-hostfiel hosts true", "unknown option '-hostfiel'; did you mean '-hostfile'?"),
        ("-hostfile missing true", "cannot read the hostfile 'missing'"),
        ("-wdir missing true", "-wdir missing: No such file"),
        ("--tune /no/such/file true", "cannot read the file of flags"),
        ("-env A", "-env needs NAME VALUE"),
    ],
)
def test_mistakes(shell, words, message):
    result = shell(f"mpirun {words}", check=False)
    assert result.returncode == 2
    assert result.stderr.startswith(f"mpirun: {message}")


def test_other_hosts_are_left_to_a_launcher_with_the_variables_named(build, run, tmp_path):
    (tmp_path / "mpirun.openmpi").write_text('#!/bin/sh\nshift; /bin/cat "$1"; shift; echo "$A $PWD $*"\n')
    (tmp_path / "mpirun.openmpi").chmod(0o755)
    words = ["--keep-mpi", "-H", "a,b", "-N", "2", "-x", "A=1", "-wdir", "/usr", "program"]
    output = run(build / "lib/tutti/mpi/bin/mpirun", *words, env={"PATH": tmp_path}).stdout
    assert output == "a slots=2\nb slots=2\n1 /usr --oversubscribe --allow-run-as-root -x A -n 4 program\n"
