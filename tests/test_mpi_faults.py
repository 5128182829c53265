"""MPI's fault tolerance (ULFM), with ranks that are really killed."""

import re
from pathlib import Path

import pytest
from beds import Bed
from prebuilt import from_conda, from_debian, wrapper
from test_mpi import FAULTS, PROGRAM

pytestmark = pytest.mark.checked

WITH_FT = "--with-ft=ulfm"
PROC_FAILED, PROC_ABORTED, UNSUPPORTED_OPERATION = 101, 58, 55

SURVIVES = """
    MPI_Comm survivors;
    MPI_Comm_set_errhandler(ALL, MPI_ERRORS_RETURN);
    if (rank == 1)
        raise(SIGKILL);
    assert(MPI_Barrier(ALL) == MPIX_ERR_PROC_FAILED);
    MPIX_Comm_shrink(ALL, &survivors);
    MPI_Comm_size(survivors, &size);
    printf("%d left\\n", size)"""


@pytest.fixture
def program(build, run, tmp_path):
    """program(statements) builds them into a program, between MPI_Init and MPI_Finalize."""

    def program(statements):
        source = PROGRAM % ("#include <mpi-ext.h>\n#include <signal.h>", statements)
        run(build / "bin/tutti-mpicc", "-xc", "-", "-Werror", "-o", tmp_path / "program", input=source)
        return tmp_path / "program"

    return program


def deaths(text):
    """{rank: signal}, as the launcher has reported them."""
    return {
        int(rank): int(number) for rank, number in re.findall(r"rank (\d+) \(.*\) was killed by signal (\d+)", text)
    }


def assert_only_victims_died(*results):
    """The launcher tolerates a crash like any other death, so its status does not show one."""
    output, errors = "".join(result.stdout for result in results), "".join(result.stderr for result in results)
    assert deaths(errors) == {int(rank): 9 for rank in re.findall(r"rank (\d+) dies", output)}, errors


@pytest.mark.asan
@pytest.mark.tsan
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.quick] * (n == "fault_shrink")) for n in FAULTS])
def test_scenario(build, job, seed, tmp_path, name):
    """An even seed asks for MPI_THREAD_MULTIPLE."""
    for salt, (abi, transports) in enumerate([("mpi_abi", "shm"), ("mpi", "shm"), ("openmpi", "tcp")]):
        command = [build / f"tests/checks_{abi}", name, seed + salt]
        assert_only_victims_died(job(4 + salt, WITH_FT, *command, cwd=tmp_path, env={"TUTTI_TRANSPORTS": transports}))


@pytest.mark.parametrize("transports", ["shm", "tcp"])
def test_deaths_at_any_time(build, job, seed, full, tmp_path, transports):
    for salt in range(200 if full else 10):
        command = [build / "tests/checks_mpi_abi", "fault_anytime", seed + salt]
        assert_only_victims_died(job(7, WITH_FT, *command, cwd=tmp_path, env={"TUTTI_TRANSPORTS": transports}))


@pytest.mark.parametrize("name", ["fault_shrink", "fault_revoke", "fault_intercomm", "fault_window"])
def test_on_hosts_of_several_ranks_with_no_launcher(build, start, seed, name):
    with Bed(2) as bed:
        command = ["env", "TUTTI_WITH_FT=ulfm", build / "tests/checks_mpi_abi", name, seed]
        for rank in bed.start_ranks(start, *command, per_host=3):
            result = rank.finish(check=False)
            assert (result.returncode != 0) == ("dies" in result.stdout), result.stderr


@pytest.mark.parametrize("name", ["matching", "collectives", "windows", "files", "completions", "threads", "sessions"])
def test_a_job_with_no_fault_runs_as_ever(build, job, seed, tmp_path, name):
    assert_only_victims_died(job(3, WITH_FT, build / "tests/checks_mpi_abi", name, seed, 20, cwd=tmp_path))


@pytest.mark.parametrize(
    "flags", ["--with-ft ulfm", "--with-ft mpi", "-disable-auto-cleanup", "--enable-recovery", "--mca mpi_ft_enable 1"]
)
def test_each_spelling_of_mpirun(build, run, program, flags):
    result = run(build / "lib/tutti/mpi/bin/mpirun", "-n", 3, *flags.split(), program(SURVIVES))
    assert (result.stdout, deaths(result.stderr)) == ("2 left\n" * 2, {1: 9})


@pytest.mark.parametrize(("value", "is_on"), [("1", 1), ("0", 0)])
def test_mpichs_variable(job, program, value, is_on):
    executable = program('int *is_on; MPI_Comm_get_attr(ALL, MPIX_FT, &is_on, &flag); printf("%d", *is_on)')
    assert job(1, executable, env={"MPIR_CVAR_ENABLE_FT": value}).stdout == str(is_on)


@pytest.mark.parametrize("flags", [[], ["--with-ft=no"]])
def test_without_the_flag_a_death_ends_the_job(job, program, flags):
    executable = program("""
        int *is_on;
        MPI_Comm_set_errhandler(ALL, MPI_ERRORS_RETURN);
        MPI_Comm_get_attr(ALL, MPIX_FT, &is_on, &flag);
        MPIX_Comm_agree(ALL, in);
        if (rank == 1)
            sleep(1), raise(SIGKILL);
        int revoked = MPIX_Comm_revoke(ALL);
        dprintf(1, "%d %d %d\\n", *is_on, revoked, MPI_Barrier(ALL));
        pause()""")
    result = job(2, *flags, executable, check=False)
    assert (result.returncode, result.stdout) == (128 + 9, f"0 {UNSUPPORTED_OPERATION} {PROC_ABORTED}\n")


def test_with_the_default_handler_a_death_still_ends_the_job(job, program):
    """Rank 2 makes no call, and the launcher ends no rank."""
    executable = program("if (rank == 1) raise(SIGKILL); if (rank == 2) pause(); MPI_Barrier(ALL)")
    result = job(3, WITH_FT, executable, check=False)
    assert result.returncode == PROC_FAILED
    assert re.search("rank 0: MPI_Barrier: .*rank 1", result.stderr)


def test_an_abort_after_a_recovery_ends_the_job_with_its_code(job, program):
    executable = program(f"""{SURVIVES};
        MPIX_Comm_revoke(ALL);
        if (rank == 0)
            MPI_Abort(ALL, 7);
        if (rank == 2)
            pause();
        MPI_Barrier(survivors);
        dprintf(1, "went on\\n")""")
    result = job(4, WITH_FT, executable, check=False)
    assert result.returncode == 7
    assert "went on" not in result.stdout


@pytest.mark.parametrize("transports", ["shm", "tcp"])
@pytest.mark.parametrize(
    ("abort", "status"),
    [
        ("MPI_Abort(part, 7)", 7),
        ("MPI_Comm_set_errhandler(part, MPI_ERRORS_ABORT), MPI_Bcast(in, -1, MPI_INT, 0, part)", 2),
    ],
    ids=["call", "handler"],
)
def test_an_abort_ends_only_the_ranks_of_its_communicator(job, program, transports, abort, status):
    executable = program(f"""
        MPI_Comm part, survivors;
        MPI_Comm_split(ALL, rank % 2, 0, &part);
        MPI_Comm_set_errhandler(ALL, MPI_ERRORS_RETURN);
        MPIX_Comm_agree(ALL, in);
        if (rank == 0)
            {abort};
        if (rank % 2 == 0)
            pause();
        MPIX_Comm_shrink(ALL, &survivors);
        MPI_Comm_size(survivors, &size);
        printf("%d left\\n", size)""")
    result = job(5, WITH_FT, executable, env={"TUTTI_TRANSPORTS": transports}, check=False)
    assert (result.returncode, result.stdout, deaths(result.stderr)) == (status, "2 left\n" * 2, {2: 9, 4: 9})


@pytest.mark.parametrize(("launcher", "death"), [("mpiexec.hydra", "_exit(1)"), ("mpirun.openmpi", "raise(SIGKILL)")])
def test_with_a_hostfile(build, run, program, tmp_path, launcher, death):
    """Hydra ends any job in which a signal kills a rank."""
    executable = program(SURVIVES.replace("raise(SIGKILL)", death))
    for name in (launcher, "hydra_pmi_proxy"):  # which Hydra looks for beside itself
        (tmp_path / name).symlink_to(from_debian(name))
    (tmp_path / "hosts").write_text("localhost:3\n")
    command = [build / "bin/tutti", "run", WITH_FT, "--hostfile", tmp_path / "hosts", executable]
    result = run(*command, env={"PATH": f"{tmp_path}:/usr/bin"}, check=False)  # its status follows that launcher's rule
    assert result.stdout.count("2 left\n") == 2, result.stderr


@pytest.mark.parametrize(("folder", "header"), [("mpich4", "mpi.h"), ("openmpi", "mpi-ext.h")])
def test_a_program_that_was_built_for(job, run, tmp_path, folder, header):
    prefix = from_conda(folder)
    source = PROGRAM % (f"#include <{header}>\n#include <signal.h>", SURVIVES)
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
    run("cc", "-xc", "-", *flags, cwd=tmp_path, input=source)
    assert job(3, WITH_FT, tmp_path / "a.out").stdout == "2 left\n" * 2


def run_fortran(job, run, folder, compiler, *flags):
    run(compiler, Path(__file__).parent / "fortran/faults.F90", "-w", *flags, cwd=folder)
    assert job(4, WITH_FT, folder / "a.out").stdout == "ok\n" * 3, flags


def test_fortran_in_each_style(build, job, run, tmp_path):
    for style in ("-DMPIF", "-DMPI", "-DF08"):
        for extension in ([], ["-DEXT"]):
            run_fortran(job, run, tmp_path, wrapper(build, "standard", "mpifort"), style, *extension)


@pytest.mark.parametrize(
    ("folder", "library", "define"), [("mpi4py", "mpifort", "-DMPICH"), ("openmpi", "mpi_mpifh", "-DEXT")]
)
def test_fortran_that_was_built_for(build, job, run, tmp_path, folder, library, define):
    """Their modules are of a newer compiler, so this is with mpif.h. Open MPI 5.0 lacks MPIX_Comm_ishrink."""
    prefix = from_conda(folder)
    libraries = build / "lib/tutti/openmpi" if folder == "openmpi" else prefix / "lib"
    flags = [f"-I{prefix}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}", f"-l{library}", "-lmpi"]
    run_fortran(job, run, tmp_path, "gfortran", "-DMPIF", define, "-fallow-argument-mismatch", *flags)
