"""What gets built and installed, how setup.sh treats packages, and how a seed reaches the tests."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """
#include <tutti.h>
int main(void)
{
    tutti_comm *world;
    return tutti_comm_init_world(&world) || tutti_barrier(world, NULL) || tutti_comm_destroy(world);
}
"""


@pytest.fixture
def prefix(run, build, tmp_path):
    """An installation that has been moved since."""
    run("cmake", "--install", build, "--prefix", tmp_path / "first")
    return (tmp_path / "first").rename(tmp_path / "moved")


@pytest.mark.parametrize("compiler, language, standard", [("cc", "c", "c99"), ("c++", "c++", "c++11")])
def test_program_builds_and_runs_on_an_installation(run, prefix, tmp_path, compiler, language, standard):
    strict = [f"-std={standard}", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    paths = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    run(compiler, *strict, *paths, "-x", language, "-", "-ltutti", "-o", tmp_path / "program", input=PROGRAM)
    run(prefix / "bin/tutti", "run", "-n", 2, tmp_path / "program")


def test_installation_is_laid_out_like_the_build_and_does_not_need_it(run, build, prefix):
    files = [path for path in prefix.rglob("*") if path.is_file()]
    assert [path for path in files if not (build / path.relative_to(prefix)).exists()] == []
    binaries = [path.resolve() for path in files if path.read_bytes().startswith(b"\x7fELF")]
    libraries = run("ldd", *binaries).stdout
    assert f"{prefix}/bin/../lib/libtutti.so" in libraries
    assert f"{build}/" not in libraries
    assert "not found" not in libraries


def test_library_exports_the_header_and_nothing_else(run, build):
    header = run("cc", "-E", "-P", build / "include/tutti.h").stdout
    declared = set(re.findall(r"^(?!typedef)[\w *]+\b(tutti_\w+)\(", header, re.MULTILINE))
    symbols = run("nm", "--dynamic", "--defined-only", build / "lib/libtutti.so").stdout.splitlines()
    exported = {name.partition("@")[0] for _, kind, name in map(str.split, symbols) if kind != "A"}  # A: a version
    assert "tutti_allreduce" in declared
    assert exported == declared | {"tutti_current_caller"}


def test_exported_names_are_recorded_and_none_has_left(run, build, pytestconfig):
    """A name that nobody has recorded could leave unseen. --record adds names, and never drops one."""
    paths = [*build.glob("lib/**/*.so.*"), build / "lib/libnccl-profiler-tutti.so"]
    libraries = {path.name: path for path in paths if not path.is_symlink()}
    records = {path.stem: path for path in ROOT.glob("tests/exports/*.txt")}
    assert sorted(records) == sorted(libraries)
    for name, record in records.items():
        exported = set(run("nm", "-Dj", "--defined-only", libraries[name]).stdout.split())
        assert set(record.read_text().split()) - exported == set(), f"{name} has lost names that programs may use"
        if pytestconfig.getoption("record"):
            record.write_text("".join(f"{symbol}\n" for symbol in sorted(exported)))
        assert exported - set(record.read_text().split()) == set(), "run: pytest tests/test_workshop.py --record"


@pytest.mark.quick
@pytest.mark.checked
@pytest.mark.asan
@pytest.mark.tsan
def test_only_the_builds_for_tests_have_assertions(run, build):
    imported = run("nm", "--dynamic", "--undefined-only", build / "lib/libtutti.so").stdout
    assert ("__assert_fail" in imported) == (build.name in ("build-checked", "build-asan", "build-tsan"))


@pytest.mark.full
def test_an_old_cuda_toolkit_does_not_stop_the_build(run, tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text('#!/bin/sh\n[ "$1" = --version ] && echo "Cuda compilation tools, release 11.5, V11.5.119"\n')
    nvcc.chmod(0o755)
    result = run("cmake", "-GNinja", "-S", ROOT, "-B", tmp_path / "build", f"-DTUTTI_NVCC={nvcc}")
    assert "CUDA 11.5, and the kernels need 12.1" in " ".join(result.stderr.split())
    assert "fatbin" not in (tmp_path / "build/build.ninja").read_text()


def test_without_a_fortran_compiler_only_the_modules_are_left_out(run, tmp_path):
    run("cmake", "-GNinja", "-S", ROOT, "-B", tmp_path, "-DTUTTI_GFORTRAN=OFF")
    rules = (tmp_path / "build.ninja").read_text()
    assert ("libmpi_mpifh.so.40" in rules, "modules.o" in rules, "libtutti_fortran" in rules) == (True, False, False)
    assert sorted(path.name for path in tmp_path.glob("lib/tutti/mpi/bin/*")) == [
        "mpicc",
        "mpicxx",
        "mpiexec",
        "mpirun",
    ]


def test_man_page_has_the_help_of_every_command(run, build):
    page = run("groff", "-man", "-ww", "-Tascii", "-P-cbou", build / "share/man/man1/tutti.1")
    assert page.stderr == ""
    for command in ("run", "perf", "info", "status", "top", "doctor"):
        assert " ".join(run(build / "bin/tutti", "help", command).stdout.split()) in " ".join(page.stdout.split())


def test_the_settings_page_is_current(run, build, tmp_path):
    run(sys.executable, ROOT / "package/pages.py", "settings", build / "bin/tutti", tmp_path / "page")
    page = (ROOT / "docs/settings.md").read_text()
    assert "| `TUTTI_TIMEOUT` | `0` | Seconds" in page
    assert page == (tmp_path / "page").read_text(), "run: cmake --build build --target settings_page"


def test_completion(run, build):
    def complete(*words):
        script = 'source "$0"; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _tutti "$1" "${@: -1}" "${@: -2:1}"'
        file = build / "share/bash-completion/completions/tutti"
        return run("bash", "-c", script + '; echo "${COMPREPLY[@]}"', file, build / "bin/tutti", *words).stdout.split()

    assert complete("st") == complete("help", "st") == ["status"]
    assert complete("run", "--no") == ["--node-rank"]
    assert complete("run", "--as", "m") == ["mccl", "mpi", "mpich"]
    assert complete("perf", "allr") == ["allreduce"]
    assert complete("run", "./") == complete("nonsense", "--") == []


def write_script(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def setup_sh(run, tmp_path):
    """Runs setup.sh where the tools only print their arguments, and the given packages are missing."""

    def setup_sh(*words, wrapper=(), missing=""):
        write_script(tmp_path / "dpkg-query", f'case " {missing} " in *" $3 "*) exit 1;; esac; echo installed')
        for tool in ("apt-get", "cmake", "pytest"):
            write_script(tmp_path / tool, f'echo "ran {tool} $*" >&2')
        write_script(tmp_path / "ctest", f'{ROOT}/tests/unit/seeded.sh echo "ran a unit test with" >&2')
        return run(*wrapper, ROOT / "setup.sh", *words, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, check=False)

    return setup_sh


def test_setup_installs_only_what_the_command_lacks(setup_sh, unshare):
    result = setup_sh("build", wrapper=unshare(), missing="cmake libhwloc-dev libcmocka-dev")
    assert (result.returncode, result.stdout) == (0, "Installing cmake libhwloc-dev\n")
    assert re.search(r"^ran apt-get install( -\S+)* cmake libhwloc-dev$", result.stderr, re.MULTILINE)


def test_setup_leaves_apt_alone_if_nothing_is_missing(setup_sh):
    result = setup_sh("build")
    assert result.returncode == 0
    assert "ran cmake --build" in result.stderr
    assert "apt-get" not in result.stderr


def test_setup_lists_what_is_missing_without_root(setup_sh, unshare):
    result = setup_sh("build", wrapper=[*unshare(), "unshare", "--user"], missing="libhwloc-dev")
    assert result.returncode == 1
    assert result.stderr.endswith("apt-get install libhwloc-dev\n")
    assert "ran " not in result.stderr


def test_the_quick_tests_need_few_packages_and_get_the_seed(setup_sh):
    result = setup_sh("test", "--seed=268435455", "--quick", missing="python3-torch mpich slurm-wlm-basic-plugins")
    assert (result.returncode, result.stdout) == (0, "The seed is 268435455.\n")
    assert "\nran a unit test with 268435455\n" in result.stderr
    assert re.search(r"^ran pytest .*--seed=268435455 --build=build-checked -m quick$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("seed", ["", "-1", "010", "abc", "4294967296"])
def test_setup_refuses_a_seed_that_some_test_would_misread(setup_sh, seed):
    result = setup_sh("test", "--quick", f"--seed={seed}")
    assert result.returncode == 2
    assert result.stderr.startswith("usage:")


@pytest.mark.parametrize(("commit", "number"), [("f" * 40, 268435455), ("0000089" + "a" * 33, 137)])
def test_ci_takes_its_seed_from_the_commit(run, tmp_path, commit, number):
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    write_script(tmp_path / "git", f'[ "$*" = "rev-parse HEAD" ] && echo {commit}')
    write_script(tmp_path / "setup.sh", 'echo "$*"')
    assert run(tmp_path / ".ci/run", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}).stdout.splitlines() == [
        f"The seed of commit {commit} is {number}.",
        "lint",
        f"test --seed={number}",
        f"test-nfs --seed={number}",
    ]


FAILS_WITH_ONE_SEED = """
import pytest

@pytest.mark.parametrize("word", ["good", "it's bad"])
def test_word(build, seed, full, word):
    assert (build.name, seed, full, word) != ("other build", 77, True, "it's bad")
"""


def test_a_failure_prints_the_command_that_repeats_it(run, tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_words.py").write_text(FAILS_WITH_ONE_SEED)
    first = run("pytest", "-q", "-n2", "--build=other build", "--seed=77", "--full", cwd=tmp_path, check=False).stdout
    assert "1 failed, 1 passed in" in first
    [command] = re.findall(r"^To repeat: (.*)", first, re.MULTILINE)
    assert " 1 failed in " in run("sh", "-c", command, cwd=tmp_path, check=False).stdout
