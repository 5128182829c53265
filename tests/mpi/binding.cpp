// The callbacks of MPI 2's C++ binding, for which MPICH's and Open MPI's C++ libraries reach into the C one.
#include <mpi.h>

#include <cassert>
#include <cstdio>

static int handled, deletions;

static void larger(const void *in, void *inout, int length, const MPI::Datatype &datatype)
{
    assert(datatype == MPI::INT && length == 1);
    if (*static_cast<const int *>(in) > *static_cast<int *>(inout))
        *static_cast<int *>(inout) = *static_cast<const int *>(in);
}

static void note(MPI::Comm &comm, int *error, ...)
{
    assert(comm.Get_size() == MPI::COMM_WORLD.Get_size());
    handled = MPI::Get_error_class(*error);
}

static int copy(const MPI::Comm &, int, void *state, void *, void *out, bool &flag)
{
    *static_cast<void **>(out) = state;
    flag = true;
    return MPI::SUCCESS;
}

static int drop(MPI::Comm &comm, int, void *, void *)
{
    deletions += comm.Get_size() > 1;
    return MPI::SUCCESS;
}

int main(int argc, char **argv)
{
    MPI::Init(argc, argv);
    MPI::Intracomm comm = MPI::COMM_WORLD.Dup();
    int rank = comm.Get_rank(), size = comm.Get_size(), most;

    MPI::Op op;
    op.Init(larger, true);
    comm.Allreduce(&rank, &most, 1, MPI::INT, op);
    op.Free();
    assert(most == size - 1);

    int key = MPI::Comm::Create_keyval(copy, drop, &most);
    void *value;
    comm.Set_attr(key, &rank);
    MPI::Intracomm second = comm.Dup();
    assert(second.Get_attr(key, &value) && value == &most);
    second.Free();
    assert(deletions == 1);

    comm.Set_errhandler(MPI::Comm::Create_errhandler(note));
    comm.Send(&rank, 1, MPI::INT, size, 0);
    assert(handled == MPI::ERR_RANK);

    comm.Set_errhandler(MPI::ERRORS_THROW_EXCEPTIONS);
    try {
        comm.Send(&rank, -1, MPI::INT, 0, 0);
#ifdef OPEN_MPI // which can be built without exceptions
        assert(MPI::mpi_errno == MPI::ERR_COUNT);
#else
        assert(false);
#endif
    } catch (MPI::Exception &exception) {
        assert(exception.Get_error_class() == MPI::ERR_COUNT);
    }

    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    MPI_Get_library_version(version, &most);
    std::printf("%.5s\n", version);
    MPI::Finalize();
}
