"""Fixtures that run programs on the Python package, as the wheel of `./setup.sh wheel` installs it.

A suite gets them with `pytest_plugins = ["wheels"]`.
"""

import os
import subprocess
from pathlib import Path

import pytest
from beds import Bed

ROOT = Path(__file__).parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tutti"


@pytest.fixture(scope="session")
def python(pytestconfig):
    program = (pytestconfig.getoption("python") or CACHE / "torch/bin/python").absolute()
    return program if program.exists() else pytest.skip(f"{program} is missing: ./setup.sh test installs it")


@pytest.fixture(scope="session")
def install(python):
    """install(what, folder) gives the variables with which programs find the package there."""

    def install(what, folder):
        options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--target", folder]
        subprocess.run([python, "-m", "pip", "install", *options, what], check=True)
        return {"PYTHONPATH": folder, "PATH": f"{folder}/bin:{os.environ['PATH']}", "OMP_NUM_THREADS": 1}

    return install


@pytest.fixture(scope="session")
def installed(install, tmp_path_factory):
    wheels = sorted(ROOT.glob("dist/tutti_ccl-*-abi3-manylinux*.whl")) or pytest.skip("run ./setup.sh wheel first")
    return install(wheels[-1], tmp_path_factory.mktemp("site"))


@pytest.fixture
def env(installed, tmp_path, full):
    return installed | {"FOLDER": tmp_path, "TMPDIR": tmp_path, "COMPILER": "inductor" if full else "aot_eager"}


@pytest.fixture
def torchrun(python, env, start):
    """torchrun(hosts, ranks_on_each, *arguments) gives the output. Even one host is a bed's, so its ports are free."""

    def torchrun(hosts, per_host, *arguments, **more_env):
        command = [python, "-m", "torch.distributed.run", f"--nnodes={hosts}", f"--nproc-per-node={per_host}"]
        with Bed(hosts) as bed:
            agents = [
                start(
                    *bed.on(host),
                    *command,
                    "--master-addr=host0",
                    f"--node-rank={host}",
                    *arguments,
                    env=env | more_env,
                )
                for host in bed.hosts
            ]
            return "".join(agent.finish(timeout=300).stdout for agent in agents)

    return torchrun


@pytest.fixture
def tutti_run(python, env, run):
    """It starts sooner than torchrun."""
    return lambda ranks, *arguments, **more_env: (
        run("tutti", "run", "-n", ranks, python, *arguments, env=env | more_env, timeout=120).stdout
    )
