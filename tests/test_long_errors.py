"""An error that is longer than its room is cut between characters, and only where an interface must cut it."""

import re

import pytest

pytestmark = pytest.mark.checked

# Its MPI_Barrier reaches this tutti_barrier(), which has the engine fail with a text as long as any.
SOURCE = r"""
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <tutti.h>

static const char *reason;

tutti_status tutti_barrier(tutti_comm *comm, tutti_request **request)
{
    tutti_comm_abort(comm, reason);
    return tutti_allreduce(comm, NULL, NULL, 0, TUTTI_INT32, TUTTI_SUM, request);
}

static int print(int error)
{
    char text[MPI_MAX_ERROR_STRING];
    int length;
    MPI_Error_string(error, text, &length);
    printf("%d\n%s\n", MPI_MAX_ERROR_STRING - length, text);
    return error;
}

int main(int argc, char **argv)
{
    MPI_File file;
    reason = argv[2];
    MPI_Init(&argc, &argv);
    print(MPI_File_open(MPI_COMM_SELF, reason, MPI_MODE_RDONLY, MPI_INFO_NULL, &file));
    if (strcmp(argv[1], "fatal") != 0)
        MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    int error = print(MPI_Barrier(MPI_COMM_WORLD));
    puts(tutti_last_error());
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
    return MPI_Comm_call_errhandler(MPI_COMM_WORLD, error);
}
"""


@pytest.mark.parametrize(("abi", "library"), [("standard", "mpi/libmpi_abi.so.1"), ("openmpi", "openmpi/libmpi.so.40")])
def test_mpi_passes_on_all_that_fits(build, run, tmp_path, abi, library):
    program, library = tmp_path / "program", build / "lib/tutti" / library
    folders = [f"-I{build}/faces/mpi/{abi}", f"-I{build}/include", f"-Wl,-rpath,{library.parent}:{build}/lib"]
    run("cc", *folders, "-o", program, "-xc", "-", "-xnone", library, build / "lib/libtutti.so", input=SOURCE)
    for padding in ("", "x", "xx"):  # so that each cut falls on each byte of a character
        reason = padding + "€" * 400 + padding
        returned = run(program, "return", reason, check=False)
        _, of_file, unused, string, whole = returned.stdout.splitlines()
        assert re.fullmatch(r".*: cannot open '\.\.\.€+x*': File name too long", of_file)
        assert whole.endswith("€...")
        assert 1021 <= len(whole.encode()) <= 1023
        assert string.endswith("€...")
        assert whole.startswith(string.partition("MPI_Barrier: ")[2].removesuffix("..."))
        assert 1 <= int(unused) <= 3
        assert f"MPI_Barrier: {whole})\n" in returned.stderr
        fatal = run(program, "fatal", reason, check=False).stderr
        printed = re.search(r"^tutti: rank 0: MPI_Barrier: (.*€\.\.\.)$", fatal, re.MULTILINE)[1]
        assert 1021 <= len(printed.encode()) <= 1023
