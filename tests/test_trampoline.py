"""The library for MPItrampoline, and what `tutti run` sets for it and for JAX. test_jax.py has the real JAX."""

import shutil

import pytest

pytestmark = [pytest.mark.quick, pytest.mark.checked]

LIBRARY = "lib/tutti/mpi/libtutti_trampoline.so.2"
JAX_ON_MPI = {"JAX_CPU_COLLECTIVES_IMPLEMENTATION": "mpi"}


@pytest.fixture
def xla(build, tmp_path):
    """The client, in the folder by which XLA is known."""
    (tmp_path / "jaxlib").mkdir()
    return shutil.copy(build / "tests/trampoline_client", tmp_path / "jaxlib")


@pytest.mark.asan
def test_a_client_gets_what_the_standard_says(build, job):
    job(2, build / "tests/trampoline_client", "standard", env=JAX_ON_MPI)


@pytest.mark.asan
def test_xla_may_call_from_any_thread_until_it_exits(job, xla):
    job(2, xla, "xla", env=JAX_ON_MPI)


def test_xla_is_stopped_if_a_process_has_two_devices(job, xla):
    result = job(2, xla, "devices", env=JAX_ON_MPI, check=False)
    assert result.returncode
    assert "MPI_Comm_split: JAX's MPI collectives need exactly one device in each process" in result.stderr


def test_the_variable_is_enough_and_may_be_relative(build, job):
    job(2, "--keep-mpi", "tests/trampoline_client", "standard", env={"MPITRAMPOLINE_LIB": LIBRARY}, cwd=build)


def test_a_copy_without_the_face_says_what_it_lacks(build, job, tmp_path):
    env = {"MPITRAMPOLINE_LIB": shutil.copy(build / LIBRARY, tmp_path)}
    result = job(1, build / "tests/trampoline_client", "standard", env=env, check=False)
    assert result.returncode == 127
    assert f"MPI_Init_thread: cannot load Tutti's MPI: {tmp_path}/libmpi_abi.so.1" in result.stderr


def variables(job, *options, **env):
    return dict(line.partition("=")[::2] for line in job(1, *options, "env", env=env).stdout.splitlines())


def test_the_users_settings_stay(build, job):
    theirs = {"MPITRAMPOLINE_LIB": "theirs.so", "JAX_COORDINATOR_ADDRESS": "there:1"}
    assert variables(job, **JAX_ON_MPI)["MPITRAMPOLINE_LIB"] == str(build / LIBRARY)
    assert variables(job, **JAX_ON_MPI, JAX_COORDINATOR_PORT=7777)["JAX_COORDINATOR_ADDRESS"].endswith(":7777")
    assert variables(job, **theirs, **JAX_ON_MPI).items() >= theirs.items()


def test_only_a_job_for_jax_on_tutti_looks_like_open_mpis(job):
    added = {"OMPI_MCA_orte_hnp_uri", "OMPI_COMM_WORLD_SIZE", "JAX_COORDINATOR_ADDRESS", "MPITRAMPOLINE_LIB"}
    assert added <= variables(job, **JAX_ON_MPI).keys()
    assert not added & variables(job).keys()
    assert not added & variables(job, "--keep-mpi", **JAX_ON_MPI).keys()


@pytest.mark.parametrize("master", ["localhost:1234", "[::1]:1234"])
def test_the_coordinator_is_the_master(job, master):
    options = ["--nnodes=1", "--node-rank=0", f"--master={master}"]
    assert variables(job, *options, **JAX_ON_MPI)["JAX_COORDINATOR_ADDRESS"] == master


def test_a_job_inside_another_has_a_coordinator_of_its_own(build, job):
    inner = variables(job, build / "bin/tutti", "run", "-n", 1, **JAX_ON_MPI)
    assert inner["JAX_COORDINATOR_ADDRESS"] == f"{inner['MASTER_ADDR']}:{inner['MASTER_PORT']}"
