"""Other people's MPI programs, as Debian and conda-forge built them."""

import re
import shutil

import pytest
from manual import code_blocks
from prebuilt import from_conda, from_debian

SAYS_ITS_NAME = {"TUTTI_DEBUG": "version"}

PYTHON = """
import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
assert world.allgather({"rank": rank}) == [{"rank": r} for r in range(size)]
assert world.sendrecv("x" * 10**6 * rank, (rank + 1) % size) == "x" * 10**6 * ((rank - 1) % size)

table = np.full((1000, 8), float(rank))
column = MPI.DOUBLE.Create_vector(1000, 1, 8).Commit()
world.Iallreduce(MPI.IN_PLACE, [table, 1, column]).Wait()
assert (table[:, 0] == sum(range(size))).all() and (table[:, 1:] == rank).all()

try:
    world.Send(table, size)
except MPI.Exception as error:
    if rank == 0:
        print(MPI.Get_library_version(), size, error.Get_error_class() == MPI.ERR_RANK, error, sep="; ")
"""


@pytest.mark.parametrize("folder", ["mpi4py", "openmpi", None], ids=["MPICH 5", "Open MPI 5", "Debian's"])
def test_mpi4py(job, folder):
    output = job(3, from_conda(f"{folder}/bin/python") if folder else "/usr/bin/python3", "-c", PYTHON).stdout
    assert re.fullmatch(r"Tutti [\d.]+; 3; True; .*MPI_Send(_c)?: dest is 3, but the ranks are 0 to 2\n", output)


HDF5 = """
import h5py
import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
assert MPI.Get_library_version().startswith("Tutti")
values = np.arange(40 * 30 * 60.0).reshape(40, 30, 60)
own = np.s_[:, :, world.rank :: world.size]
with h5py.File("parallel.h5", "w", driver="mpio", comm=world) as file:
    file.attrs["ranks"] = world.size
    file.create_dataset("alone", values.shape, "f8")[own] = values[own]
    for name, layout in {"plain": {}, "chunked": {"chunks": (7, 8, 9)}, "packed": {"compression": "gzip"}}.items():
        dataset = file.create_dataset(name, values.shape, "f8", **layout)
        with dataset.collective:
            dataset[own] = values[own]
            assert (dataset[own] == values[own]).all()
"""

SERIAL_HDF5 = """
import h5py
import numpy as np

with h5py.File("parallel.h5") as file:
    values = np.arange(40 * 30 * 60.0).reshape(40, 30, 60)
    print(h5py.get_config().mpi, file.attrs["ranks"], *(name for name in file if (file[name][:] == values).all()))
"""


def test_parallel_h5py(job, run, tmp_path):
    job(3, from_conda("h5py/bin/python"), "-c", HDF5, cwd=tmp_path)
    assert run("/usr/bin/python3", "-c", SERIAL_HDF5, cwd=tmp_path).stdout == "False 3 alone chunked packed plain\n"


@pytest.mark.parametrize("ranks", [2, pytest.param(5, marks=pytest.mark.full)])
def test_imb(job, ranks):
    command = [from_conda("imb/bin/IMB-MPI1"), "-msglog", "18:19", "-iter", 5, "-npmin", ranks]
    result = job(ranks, *command, env=SAYS_ITS_NAME)
    assert "Tutti" in result.stderr
    assert len(set(re.findall(r"# Benchmarking (\w+)", result.stdout))) >= 17
    assert "All processes entering MPI_Finalize" in result.stdout


MUMPS = """
from petsc4py import PETSc

n = 1000
matrix = PETSc.Mat().createAIJ([n, n], nnz=3)
for row in range(*matrix.getOwnershipRange()):
    for column in {max(row - 1, 0), row, min(row + 1, n - 1)}:
        matrix[row, column] = 2 if column == row else -1
matrix.assemble()
ones, product = matrix.createVecs()
ones.set(1)
matrix.mult(ones, product)
solver, solution = PETSc.KSP().create(), ones.duplicate()
solver.setOperators(matrix)
solver.setType("preonly")
solver.getPC().setType("lu")
solver.getPC().setFactorSolverType("mumps")
solver.solve(product, solution)
print(PETSc.COMM_WORLD.size, (solution - ones).norm() < 1e-8)
"""


def test_petsc4py_solves_with_mumps(job):
    result = job(3, from_conda("petsc/bin/python"), "-c", MUMPS, env=SAYS_ITS_NAME)
    assert result.stdout == "3 True\n" * 3
    assert "Tutti" in result.stderr


SWAP = """
from petsc4py import PETSc

rank, partner = PETSc.COMM_WORLD.rank, [1, 0, 2][PETSc.COMM_WORLD.rank]
matrix = PETSc.Mat().createAIJ([(1, 3), (1, 3)], nnz=3)
matrix[rank, partner] = 1
matrix.assemble()
vector, product = matrix.createVecs()
vector.array = rank
matrix.mult(vector, product)
print(product.sum(), product.array[0] == partner)
"""


@pytest.mark.parametrize("persistent", [0, 1], ids=["nonblocking", "persistent"])
def test_petsc4py_skips_a_neighbourhood_collective_on_a_rank_with_no_neighbours(job, persistent):
    options = {"PETSC_OPTIONS": f"-sf_type neighbor -sf_neighbor_persistent {persistent}"}
    assert job(3, from_conda("petsc/bin/python"), "-c", SWAP, env=options).stdout == "3.0 True\n" * 3


def test_hpcc(job, tmp_path):
    program = from_debian("hpcc")
    shutil.copy("/usr/share/doc/hpcc/examples/_hpccinf.txt", tmp_path / "hpccinf.txt")
    assert "Tutti" in job(4, program, cwd=tmp_path, env=SAYS_ITS_NAME).stderr
    report = (tmp_path / "hpccoutf.txt").read_text()
    assert "\nSuccess=1\n" in report
    assert "\nCommWorldProcs=4\n" in report
    assert "FAILED" not in report


@pytest.mark.parametrize("abi", ["openmpi", "mpich"])
def test_scalapack(job, tmp_path, abi):
    folder = from_debian(f"scalapack/{abi}-tests")
    for program, data in [("xdlu", "LU.dat"), ("xsqr", "QR.dat"), ("xzinv", "INV.dat")]:
        shutil.copy(folder / data, tmp_path)
        result = job(4, folder / program, cwd=tmp_path, env=SAYS_ITS_NAME)
        assert "Tutti" in result.stderr
        passed, failed = (int(count) for count in re.findall(r"(\d+) tests completed and", result.stdout))
        assert (passed > 100, failed) == (True, 0)


def test_the_readmes_lammps_example_gives_open_mpis_results(build, run, tmp_path):
    def thermodynamics(output):
        table = re.search(r"(?s)\n *Step Temp .*?\n(.*?)Loop time of \S+ on 2 procs", output)[1]
        return [float(number) for number in table.split()]

    from_debian("lmp")
    shutil.copy("/usr/share/lammps/examples/melt/in.melt", tmp_path)
    command = code_blocks("README.md", "A prebuilt MPI application")["sh"].splitlines()[-1]
    ours = run("sh", "-c", f'PATH={build}/bin:"$PATH"; {command}', cwd=tmp_path, env=SAYS_ITS_NAME)
    flags = ["--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,vader", "--mca", "pml", "ob1"]
    theirs = run(from_debian("mpirun.openmpi"), *flags, "-n", 2, "lmp", "-in", "in.melt", cwd=tmp_path)
    assert "Tutti" in ours.stderr
    assert thermodynamics(ours.stdout) == pytest.approx(thermodynamics(theirs.stdout), rel=1e-7)
