"""What all suites share: options, markers, and processes that cannot outlive their test.

pytest [--build=FOLDER] [--full | --sample] [--gpu] [--python=PROGRAM] [--seed=N] [--record]
"""

import contextlib
import os
import random
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

# Whatever tells a rank how it was started or set up must come from the test alone.
INHERITED = ("TUTTI_", "SLURM_", "PMI_", "PMIX_", "OMPI_", "MASTER_", "LOCAL_RANK", "LOCAL_WORLD_", "RANK", "WORLD_")
INHERITED += ("NCCL_", "MCCL_", "JAX_", "MPITRAMPOLINE_", "MPIEXEC_", "MPI_LOCAL", "HYDRA_")
FEWEST_CASES = 3  # of one test, in a sample
NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}


def pytest_addoption(parser):
    parser.addoption("--build", type=Path, default=Path(__file__).parents[1] / "build", help="the build folder")
    parser.addoption("--full", action="store_true", help="run the slow tests too, and more cases of the others")
    parser.addoption(
        "--sample", action="store_true", help="of a test with many cases, run the half that the seed picks"
    )
    parser.addoption("--gpu", action="store_true", help="run the device tests on real GPUs, not on the stand-in")
    parser.addoption("--python", type=Path, help="an interpreter with setup.sh's torch_packages, in any versions")
    parser.addoption("--seed", type=int, default=1, help="the seed of the sample and of all random cases")
    parser.addoption("--record", action="store_true", help="record today's instruction counts and exported names")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")
    config.addinivalue_line("markers", "gpu: needs a real GPU, so it may skip in CI")
    config.addinivalue_line("markers", "smoke: part of the first minute of the GPU kit")
    config.addinivalue_line("markers", "quick: part of `./setup.sh test --quick`, which installs few packages")
    config.addinivalue_line("markers", "checked: a sample runs it on the checked preset's build, which has assertions")
    config.addinivalue_line("markers", "release: a sample runs it on the release build too, though it is `checked`")
    config.addinivalue_line("markers", "asan: runs on the asan preset's build too")
    config.addinivalue_line("markers", "tsan: runs on the tsan preset's build too")
    config.addinivalue_line("markers", "only_tsan: runs on no other build")


def left_out_of_sample(items, seed):
    cases = {}
    for item in items:
        cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
    for name, each in cases.items():
        yield from random.Random(f"{seed} {name}").sample(each, max(0, min(len(each) // 2, len(each) - FEWEST_CASES)))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    left_out = {item for item in items if item.get_closest_marker("full") and not config.getoption("full")}
    cache = config.getoption("build") / "CMakeCache.txt"
    if not cache.exists() or "TUTTI_SANITIZE:STRING=thread" not in cache.read_text():
        left_out.update(item for item in items if item.get_closest_marker("only_tsan"))
    if config.getoption("sample"):
        left_out.update(left_out_of_sample([item for item in items if item not in left_out], config.getoption("seed")))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_terminal_summary(terminalreporter, config):
    """Prints the command that repeats each failure."""
    reports = terminalreporter.getreports("failed") + terminalreporter.getreports("error")
    command = [*["CI=true"] * bool(os.environ.get("CI")), "pytest"]
    command += [
        f"--{name}={value}" for name in ("build", "seed", "python") if (value := config.getoption(name)) is not None
    ]
    command += [f"--{name}" for name in ("full", "gpu") if config.getoption(name)]
    for test in sorted({config.cwd_relative_nodeid(report.nodeid) for report in reports}):
        terminalreporter.write_line(f"To repeat: {shlex.join([*command, test])}")


def forbid_skip_in_ci(report, node):
    if report.skipped and os.environ.get("CI") and not node.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"only a test that needs a GPU may skip in CI: {report.longrepr}"


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    forbid_skip_in_ci((yield).get_result(), item)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    forbid_skip_in_ci((yield).get_result(), collector)


@pytest.fixture(scope="session")
def build(pytestconfig):
    """The build folder, laid out as an install prefix."""
    return pytestconfig.getoption("build").resolve()


@pytest.fixture(scope="session")
def full(pytestconfig):
    return pytestconfig.getoption("full")


@pytest.fixture(scope="session")
def seed(pytestconfig):
    return pytestconfig.getoption("seed")


def live_processes(session):
    """The ids of a session's processes, zombies apart."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):  # a deeper pattern would fail on a process that is exiting
        with contextlib.suppress(OSError):
            stat = (folder / "stat").read_text(errors="replace")
            state, _parent, _group, its_session = stat.rpartition(")")[2].split()[:4]
            if int(its_session) == session and state != "Z":
                found.append(int(folder.name))
    return found


class Process(subprocess.Popen):
    """A command in a session of its own. Its output goes to files, so that it never blocks on a reader."""

    def __init__(self, command, env=None, input="", **options):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(INHERITED)}
        env = inherited | NO_GPUS | {name: str(value) for name, value in (env or {}).items()}
        self.files = [tempfile.TemporaryFile() for _ in range(3)]
        self.files[0].write(input.encode())
        self.files[0].seek(0)
        options = dict(zip(("stdin", "stdout", "stderr"), self.files, strict=True)) | options
        super().__init__([str(word) for word in command], env=env, start_new_session=True, **options)

    def output(self, stream=1):
        """What it has written so far to standard output (1) or error (2)."""
        descriptor = self.files[stream].fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def family(self):
        """The ids of it and its descendants that still run."""
        return live_processes(self.pid)

    def finish(self, timeout=60, check=True):
        """Waits, and returns a CompletedProcess. Fails the test past `timeout`, or with `check` on a nonzero status."""
        __tracebackhide__ = True
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(timeout)
        result = subprocess.CompletedProcess(self.args, self.returncode, self.output(1), self.output(2))
        if result.returncode is None or (check and result.returncode):
            ending = f"still ran after {timeout} s" if result.returncode is None else f"ended with {result.returncode}"
            pytest.fail(f"{shlex.join(self.args)}\n{ending}\n{result.stdout[-4000:]}{result.stderr[:16000]}")
        return result

    def close(self):
        while family := self.family():
            for pid in family:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.wait()
        for file in self.files:
            file.close()


@pytest.fixture
def start():
    """start(*command, env={}, input="", **popen_options) gives a Process, which dies with the test, family and all."""
    with contextlib.ExitStack() as stack:

        def start(*command, **options):
            process = Process(command, **options)
            stack.callback(process.close)
            return process

        yield start


@pytest.fixture
def run(start):
    """run(*command, timeout=60, check=True, **start_options) gives the command's CompletedProcess."""

    def run(*command, timeout=60, check=True, **options):
        __tracebackhide__ = True
        return start(*command, **options).finish(timeout, check)

    return run


@pytest.fixture
def job(build, run):
    """job(ranks, *command, **run_options) runs it under `tutti run -n RANKS`."""

    def job(ranks, *command, **options):
        __tracebackhide__ = True
        return run(build / "bin/tutti", "run", "-n", ranks, *command, **options)

    return job


@pytest.fixture(scope="session")
def properties(build, seed):
    """The command of the property test. `properties --help` lists its options."""
    return [build / "tests/properties", f"--seed={seed}"]


@pytest.fixture(scope="session")
def scenarios(build):
    """The program that takes a name from engine/scenarios/scenarios.h."""
    return build / "tests/scenarios"


@pytest.fixture(scope="session")
def ends(build):
    """The program of jobs/ends.c."""
    return build / "tests/ends"


@pytest.fixture
def unshare(run):
    """unshare(*options) gives the start of a command that runs as root in new namespaces, or skips the test."""

    def unshare(*options):
        command = ["unshare", *(["--map-root-user"] if os.geteuid() else []), *options]
        if (trial := run(*command, "true", check=False)).returncode:
            pytest.skip(f"no namespaces here: {trial.stderr}")
        return command

    return unshare


@pytest.fixture
def real(pytestconfig):
    return pytestconfig.getoption("gpu")


@pytest.fixture
def driver(build, real, seed):
    """The environment in which programs find their drivers."""
    if not (build / "tests/device_properties").exists():
        pytest.skip("the device tests are built only where there is a CUDA toolkit")
    env = {"TUTTI_TIMEOUT": 30, "TUTTI_DEVICE_STAGING": 0.25, "TUTTI_DEVICE_BLOCKS": 3}
    if real:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
        return env | {"CUDA_VISIBLE_DEVICES": visible}
    path = [str(build / "tests/driver"), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return env | {"LD_LIBRARY_PATH": ":".join(path), "STANDIN_SEED": seed}


@pytest.fixture
def standin(driver, real):
    """For what only the stand-in can be made to do."""
    if real:
        pytest.skip("needs the stand-in")
    return driver
