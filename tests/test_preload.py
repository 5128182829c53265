"""With no flag, a program gets Tutti in the ABI that it was built for, or fails and says why."""

import os
import re
import shutil
import sys

import pytest
from prebuilt import from_conda, from_debian, wrapper

HELLO = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int hello(void) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int size;
    MPI_Init(NULL, NULL);
    MPI_Get_library_version(version, &size);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    printf("%.5s %d\n", version, size);
    return MPI_Finalize();
}
int main(int argc, char **argv) { return argc > 1 ? system(argv[1]) : hello(); }
"""
TWO = "Tutti 2\n" * 2
INSTALLATIONS = {"mpich": ("mpi4py", "mpi"), "openmpi": ("openmpi", "mpi"), "standard": ("mpi4py", "mpi_abi")}
each_abi = pytest.mark.parametrize("abi", INSTALLATIONS)


@pytest.fixture
def compile_c(run, tmp_path):
    def compile_c(source, name, *flags, compiler="cc"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        run(compiler, "-w", "-xc", "-", "-xnone", *flags, "-o", tmp_path / name, input=source)
        return tmp_path / name

    return compile_c


@pytest.fixture
def with_rpath(compile_c):
    """with_rpath(abi, name, *flags) builds for conda-forge's MPI, with a path to it that beats LD_LIBRARY_PATH."""

    def with_rpath(abi, name="program", *flags, source=HELLO):
        folder, library = from_conda(INSTALLATIONS[abi][0]), INSTALLATIONS[abi][1]
        paths = [f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,--disable-new-dtags,-rpath,{folder}/lib"]
        return compile_c(source, name, *["-DMPI_ABI"] * (abi == "standard"), *flags, *paths, f"-l{library}")

    return with_rpath


@pytest.mark.parametrize("abi", ["mpich", "openmpi"])
def test_a_program_built_with_debians_wrapper(build, compile_c, job, run, abi):
    program = compile_c(HELLO, "program", compiler=wrapper(build, abi, "mpicc"))
    assert job(2, program).stdout == TWO
    assert run(build / "lib/tutti/mpi/bin/mpirun", "-n", 2, program).stdout == TWO
    assert job(2, "--as", abi, "--keep-mpi", program).stdout == TWO


@each_abi
def test_an_rpath_however_the_program_is_started(job, run, with_rpath, tmp_path, abi):
    program = with_rpath(abi)
    loader = re.search(r"interpreter: (.*)\]", run("readelf", "-l", program).stdout)[1]
    (tmp_path / "script").write_text(f'#!/bin/sh\nexport LD_LIBRARY_PATH=/nowhere\n"{program}"\n')
    (tmp_path / "script").chmod(0o755)
    python = [sys.executable, "-c", f"import subprocess; subprocess.run('{program}')"]
    for command in ([program], ["env", "A=1", program], [tmp_path / "script"], [loader, program], python):
        assert job(2, *command).stdout == TWO, command


def test_a_restart_leaves_no_trace(compile_c, job, with_rpath):
    source = '__attribute__((constructor)) void set(void) { setenv("LD_MINE", "1", 0); }'
    setter = compile_c(source, "setter.so", "-shared")
    show = 'env | grep -E "^(LD_|TUTTI_R)"; cat /proc/$PPID/comm'
    *variables, _ = job(1, "sh", "-c", show).stdout.splitlines()
    program = with_rpath("openmpi", "program", "-Wl,--no-as-needed", setter)
    (link := program.with_name("alias")).symlink_to(program)
    assert sorted(job(1, link, show).stdout.splitlines()) == sorted(["LD_MINE=1", *variables, "alias"])


@each_abi
def test_a_library_that_python_loads_later(compile_c, job, with_rpath, abi):
    """The MPI is two steps away."""
    inner = with_rpath(abi, "inner/libinner.so", "-shared", "-fPIC")
    flags = ["-shared", "-fPIC", f"-L{inner.parent}", "-linner", "-Wl,--disable-new-dtags,-rpath,$ORIGIN/inner"]
    outer = compile_c("int outer(void) { return hello(); }", "outer.so", *flags)
    assert job(2, sys.executable, "-c", f"import ctypes; ctypes.CDLL('{outer}').outer()").stdout == TWO


@pytest.mark.parametrize("abi", ["mpich", "openmpi"])
def test_dlopen_of_the_mpi_itself(compile_c, job, abi):
    folder = from_conda(INSTALLATIONS[abi][0]) / "lib"
    source = r"""#include <dlfcn.h>
        int main(int argc, char **argv) {
            char version[8192];
            void *mpi = dlopen(argv[1], RTLD_NOW);
            ((int (*)(char *, int *))dlsym(mpi, "MPI_Get_library_version"))(version, &argc);
            printf("%.5s %d\n", version, dlsym(mpi, "ompi_mpi_comm_world") != 0);
        }"""
    program = compile_c(source, "program", f"-Wl,--enable-new-dtags,-rpath,{folder}")
    for name in (folder / "libmpi.so", (folder / "libmpi.so").resolve(), "libmpi.so"):
        assert job(1, program, name).stdout == f"Tutti {int(abi == 'openmpi')}\n", name


LOADER = """#include <dlfcn.h>
    int main(int argc, char **argv) {
        void *library = dlopen(argv[1], RTLD_NOW);
        return !library || (argc > 2 && ((int (*)(void))dlsym(library, "hello"))());
    }"""


@pytest.mark.parametrize("abi", ["mpich", "openmpi"])
def test_a_library_with_an_rpath_to_debians_mpi(build, compile_c, job, abi):
    rpath = f"-Wl,--disable-new-dtags,-rpath,{from_debian('libmpich.so.12').parent}"
    compile_c(HELLO, "hello.so", "-shared", "-fPIC", rpath, compiler=wrapper(build, abi, "mpicc"))
    assert job(2, compile_c(LOADER, "loader"), "$ORIGIN/hello.so", "and call").stdout == TWO


def test_a_path_is_an_mpis_only_if_the_file_is_there(compile_c, job, tmp_path):
    """PyPI's mpi4py tries several in turn, and takes the ABI of the first that loads."""
    loader = compile_c(LOADER, "loader")
    assert job(1, loader, tmp_path / "libmpi.so.12", check=False).returncode == 1
    job(1, loader, from_conda("openmpi/lib/libmpi_mpifh.so.40"))


def test_fortrans_sentinels_in_a_library_that_is_loaded_later(job, run, tmp_path):
    (tmp_path / "sum.f90").write_text("""
        integer function total() bind(C)
          include 'mpif.h'
          call MPI_Init(ierr)
          n = 21
          call MPI_Allreduce(MPI_IN_PLACE, n, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, ierr)
          call MPI_Finalize(ierr)
          total = n
        end""")
    for folder, name in ((from_conda("mpi4py"), "mpifort"), (from_conda("openmpi"), "mpi_mpifh")):
        flags = [f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,--disable-new-dtags,-rpath,{folder}/lib"]
        run("gfortran", "-shared", "-fPIC", "sum.f90", *flags, "-Wl,--no-as-needed", "-lmpi", f"-l{name}", cwd=tmp_path)
        script = f"import ctypes; print(ctypes.CDLL('{tmp_path}/a.out').total())"
        assert job(2, sys.executable, "-c", script).stdout == "42\n" * 2


def test_dlopen_is_otherwise_as_it_was(compile_c, job, tmp_path):
    """It searches the run path of the library that calls it, tells why it fails, and brings no MPI along."""
    compile_c("int found;", "far/libfar.so", "-shared", "-fPIC")
    whole = (tmp_path / "far/libfar.so").read_bytes()
    (tmp_path / "far/libcut.so").write_bytes(whole[:200])
    source = r"""#include <dlfcn.h>
        void try(const char *name) { puts(dlopen(name, RTLD_NOW) ? "loaded" : dlerror()); }"""
    near = compile_c(source, "libnear.so", "-shared", "-fPIC", "-Wl,--enable-new-dtags,-rpath,$ORIGIN/far")
    source = r"""int main(void) {
            try("libfar.so"), try("libcut.so"), try("libabsent.so"), try("/"), try(0);
            return !system("grep -E 'libmpi|libtutti\\.so|nccl' /proc/$PPID/maps");
        }"""
    program = compile_c(source, "program", near)
    output = job(1, program).stdout
    assert output == job(1, "--keep-mpi", program).stdout
    assert [line == "loaded" for line in output.splitlines()] == [True, False, False, False, True]


def test_programs_of_three_abis_in_one_job(job, with_rpath):
    source = """#include <mpi.h>
        #include <stdio.h>
        int main(void) {
            double sum = 0, half = 0.5;
            MPI_Win win;
            MPI_Init(NULL, NULL);
            MPI_Win_create(&sum, sizeof sum, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
            MPI_Win_fence(0, win);
            for (int rank = 0; rank < 3; rank++)
                MPI_Accumulate(&half, 1, MPI_DOUBLE, rank, 0, 1, MPI_DOUBLE, MPI_SUM, win);
            MPI_Win_free(&win);
            MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
            printf("%g\\n", sum);
            return MPI_Finalize();
        }"""
    first, second, third = (with_rpath(abi, abi, source=source) for abi in INSTALLATIONS)
    assert job(1, first, ":", second, ":", third, env={"TUTTI_TRANSPORTS": "tcp"}).stdout == "4.5\n" * 3


def test_a_prefix_with_a_space(build, run, with_rpath, tmp_path):
    run("cmake", "--install", build, "--prefix", tmp_path / "a prefix")
    for flags in ([], ["--as", "openmpi"]):
        result = run(tmp_path / "a prefix/bin/tutti", "run", "-n", 2, *flags, with_rpath("openmpi"))
        assert (result.stdout, result.stderr) == (TWO, "")


def test_under_other_launchers(build, run, with_rpath, tmp_path):
    program, tutti = with_rpath("mpich"), build / "bin/tutti"
    (tmp_path / "hosts").write_text("localhost:2\n")
    for launcher in ("mpiexec.hydra", "mpirun.openmpi"):
        (folder := tmp_path / launcher).mkdir()
        (folder / launcher).write_text(f'#!/bin/sh\nexec "{from_debian(launcher)}" "$@"\n')
        (folder / launcher).chmod(0o755)
        path = {"PATH": f"{folder}:{os.environ['PATH']}"}
        assert run(tutti, "run", "--hostfile", tmp_path / "hosts", program, env=path).stdout == TWO
    assert run("mpiexec.hydra", "-n", 2, tutti, "run", "--as", "openmpi", with_rpath("openmpi")).stdout == TWO


@pytest.mark.parametrize("flags", [["mpiexec.hydra"], ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]])
def test_a_launcher_that_a_rank_starts_makes_a_job_of_its_own(job, with_rpath, flags):
    result = job(1, from_debian(flags[0]), *flags[1:], "-n", 2, with_rpath("mpich"))
    assert (result.stdout, result.stderr) == (TWO, "")


# ---- What cannot be served


def assert_refused(result):
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert "an MPI that Tutti cannot replace: one that is linked statically" in result.stderr


def test_a_static_mpich(compile_c, job):
    archive, include = from_debian("libmpich.a"), from_conda("mpi4py/include")
    flags = [f"-I{include}", archive, "-Wl,--unresolved-symbols=ignore-all,--no-as-needed", "-lm", "-lhwloc"]
    program = compile_c(HELLO, "program", *flags, "-lucp", "-lucs")
    assert_refused(job(2, program, check=False))
    assert "cannot replace" in job(2, "sh", "-c", f"{program}; true").stderr
    assert job(1, program).stdout == "MPICH 1\n"  # which is right


@pytest.mark.parametrize(
    ("folder", "name"),
    [("mpi4py", "libmpi.so.12"), ("imb", "libmpi.so.12"), ("openmpi", "libmpi.so.40"), ("", "libmpi.so.40")],
    ids=["MPICH 5", "Intel MPI", "Open MPI 5", "Open MPI 4.1"],
)
def test_an_mpi_of_an_unknown_name(compile_c, job, tmp_path, unshare, build, run, folder, name):
    library = from_conda(f"{folder}/lib/{name}") if folder else from_debian(name)
    copy = tmp_path / name.replace("mpi", "xyz")
    copy.write_bytes(library.read_bytes().replace(f"{name}\0".encode(), f"{copy.name}\0".encode()))
    include = from_conda("openmpi/include" if "40" in name else "mpi4py/include")
    paths = f"-Wl,--disable-new-dtags,-rpath,{tmp_path}:{library.parent}"
    program = compile_c(HELLO, "program", f"-I{include}", copy, paths)
    alone = [*unshare("--net"), "sh", "-c", 'ip link set lo up; exec "$@"', "sh"]
    assert_refused(run(*alone, build / "bin/tutti", "run", "-n", 2, program, check=False))


def test_keep_mpi_changes_nothing_in_the_environment(build, job, run, with_rpath):
    show = ["sh", "-c", "echo $LD_PRELOAD$LD_LIBRARY_PATH$PMI_FD$OMPI_MCA_pml$ASAN_OPTIONS"]
    assert job(2, "--keep-mpi", *show).stdout == run(*show).stdout * 2
    assert run(build / "lib/tutti/mpi/bin/mpirun", "-n", 1, "--keep-mpi", with_rpath("mpich")).stdout == "MPICH 1\n"


def test_nccl_is_replaced_only_on_request(compile_c, job):
    theirs = compile_c("int theirs;", "vendor/libnccl.so.2", "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2")
    source = "extern int theirs; int main(void) { return theirs; }"
    job(2, compile_c(source, "program", theirs, f"-Wl,--enable-new-dtags,-rpath,{theirs.parent}"))


# ---- Tools


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_sanitizers_with_mpi(job, with_rpath, sanitizer):
    program = with_rpath("mpich", "program", f"-fsanitize={sanitizer}")
    for flags in ([], ["--as", "mpich"]):
        assert job(2, *flags, program, env={"TSAN_OPTIONS": "report_bugs=0"}).stdout == TWO


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_sanitizers_still_find_faults(compile_c, job, compiler):
    source = "#include <stdlib.h>\nint main(void) { int *p = malloc(4); free(p); return *p; }"
    for sanitizer in ("address", "thread"):
        program = compile_c(source, "wrong", f"-fsanitize={sanitizer}", compiler=from_debian(compiler))
        assert "heap-use-after-free" in job(1, "env", "ASAN_OPTIONS=detect_leaks=0", program, check=False).stderr


def test_gdb(job, with_rpath):
    if not shutil.which("gdb"):
        pytest.skip("needs gdb")
    output = job(
        2, "gdb", "-nx", "-batch", "-ex", "break hello", "-ex", "run", "-ex", "continue", with_rpath("mpich", "a", "-g")
    ).stdout
    assert output.count("Breakpoint 1, hello ()") == output.count("Tutti 2\n") == 2


def test_valgrind(build, compile_c, job, with_rpath):
    def checked(*words, **options):
        result = job(2, *words[:-1], "valgrind", "--undef-value-errors=no", words[-1], **options)
        return result.stdout, result.stderr.count("ERROR SUMMARY: 0 errors"), result.stderr

    assert checked(compile_c(HELLO, "plain", compiler=wrapper(build, "openmpi", "mpicc")))[:2] == (TWO, 2)
    assert "under Valgrind, add `--as mpich`" in checked(with_rpath("mpich"), check=False)[2]
    assert checked("--as", "mpich", with_rpath("mpich"))[:2] == (TWO, 2)
