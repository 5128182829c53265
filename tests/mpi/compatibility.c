/* What programs rely on because MPICH or Open MPI does it, where the standard leaves a choice. */
#include "checks.h"

#include <mpi-ext.h>

#ifdef MPIX_BFLOAT16 /* which only MPICH's ABI has */
enum { IS_MPICH = true };
#else
enum { IS_MPICH = false };
#endif

static int least_spread_of_three(int nodes)
{
    int least = nodes;
    for (int shortest = 1; shortest * shortest * shortest <= nodes; shortest++)
        for (int middle = shortest; shortest * middle * middle <= nodes; middle++)
            if (nodes % (shortest * middle) == 0 && nodes / (shortest * middle) - shortest < least)
                least = nodes / (shortest * middle) - shortest;
    return least;
}

void check_balanced_grids(void)
{
    static const struct {
        int nodes, count, given[6], wanted[6];
    } cases[] = {
        {1, 2, {0}, {1, 1}},
        {12, 6, {0}, {3, 2, 2, 1, 1, 1}},
        {5040, 3, {0}, {21, 16, 15}}, /* and not 20, 18 and 14, which have the same spread */
        {10080, 4, {0, 2}, {21, 2, 16, 15}},
        {331632, 5, {0}, {47, 14, 9, 8, 7}},
        {2147483647, 2, {0}, {2147483647, 1}},
        {1 << 30, 4, {0}, {256, 256, 128, 128}},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        int dims[6];
        memcpy(dims, cases[i].given, sizeof dims);
        MPI_Dims_create(cases[i].nodes, cases[i].count, dims);
        CHECK(memcmp(dims, cases[i].wanted, sizeof dims) == 0);
    }
    for (int nodes = 1; nodes < 8000; nodes++) {
        int dims[3] = {0};
        MPI_Dims_create(nodes, 3, dims);
        CHECK(dims[0] * dims[1] * dims[2] == nodes && dims[0] >= dims[1] && dims[1] >= dims[2]);
        CHECK(dims[0] - dims[2] == least_spread_of_three(nodes));
    }
}

void check_failed_creations(void)
{
    MPI_Comm comm = WORLD;
    MPI_Datatype type = MPI_INT;
    MPI_File file;
    MPI_Request request;
    memset(&file, 1, sizeof(MPI_File));
    memset(&request, 1, sizeof(MPI_Request));
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    check_error(MPI_Cart_create(WORLD, 1, &(int){size + 1}, &(int){false}, false, &comm), MPI_ERR_DIMS, "dims");
    check_error(MPI_Type_contiguous(-1, MPI_INT, &type), MPI_ERR_COUNT, "count");
    check_error(MPI_File_open(WORLD, "absent", MPI_MODE_RDONLY, MPI_INFO_NULL, &file), MPI_ERR_NO_SUCH_FILE, "absent");
    check_error(MPI_Irecv(NULL, 0, MPI_INT, size, 0, WORLD, &request), MPI_ERR_RANK, "source");
    CHECK(comm == MPI_COMM_NULL && type == MPI_DATATYPE_NULL && file == MPI_FILE_NULL && request == MPI_REQUEST_NULL);
    check_error(MPI_Comm_dup(WORLD, NULL), MPI_ERR_ARG, "newcomm is NULL");
}

static void make_unknown(MPI_Comm *comm, int *code, ...)
{
    CHECK(*comm == WORLD && *code == MPI_ERR_RANK);
    *code = MPI_ERR_UNKNOWN;
}

static void forgive(MPI_File *file, int *code, ...)
{
    CHECK(*file == MPI_FILE_NULL && *code == MPI_ERR_NO_SUCH_FILE);
    *code = MPI_SUCCESS;
}

void check_changed_code(void)
{
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(make_unknown, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    MPI_Errhandler_free(&handler);
    CHECK(MPI_Send(NULL, 0, MPI_INT, size, 0, WORLD) == MPI_ERR_UNKNOWN);
    MPI_File_create_errhandler(forgive, &handler);
    MPI_File_set_errhandler(MPI_FILE_NULL, handler);
    MPI_Errhandler_free(&handler);
    CHECK(MPI_File_delete("absent", MPI_INFO_NULL) == MPI_SUCCESS);
}

/* Under MPICH, an object with no handler of its own has the default one. */
void check_unchosen_handler(void)
{
    MPI_Comm early;
    MPI_Errhandler handler;
    MPI_Comm_dup(WORLD, &early);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_get_errhandler(early, &handler);
    CHECK(handler == MPI_ERRORS_ARE_FATAL);
    MPI_Errhandler_free(&handler);
    if (IS_MPICH)
        check_error(MPI_Send(NULL, 0, MPI_INT, size, 0, early), MPI_ERR_RANK, "dest");
    MPI_Comm_free(&early);
}

static void check_refused_by_mpich(int code, int error_class, const char *words)
{
    check_error(code, IS_MPICH ? error_class : MPI_SUCCESS, IS_MPICH ? words : "");
}

void check_aliases(void)
{
    int all[size], ones[size], places[size], byte_places[size], value = 1;
    MPI_Datatype types[size];
    for (int i = 0; i < size; i++) {
        all[i] = rank;
        ones[i] = 1;
        places[i] = i;
        byte_places[i] = i * (int)sizeof(int);
        types[i] = MPI_INT;
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
#define ALIASED(call) check_refused_by_mpich(call, MPI_ERR_BUFFER, "the same memory")
    ALIASED(MPI_Allreduce(&value, &value, 1, MPI_INT, MPI_SUM, WORLD));
    ALIASED(MPI_Reduce_local(&value, &value, 1, MPI_INT, MPI_SUM));
    CHECK(value == (IS_MPICH ? 1 : 2 * size));
    ALIASED(MPI_Allgather(&all[rank], 1, MPI_INT, all, 1, MPI_INT, WORLD));
    CHECK(all[size - 1] == (IS_MPICH ? rank : size - 1));
    ALIASED(MPI_Allgatherv(&all[rank], 1, MPI_INT, all, ones, places, MPI_INT, WORLD));
    ALIASED(MPI_Alltoall(all, 1, MPI_INT, all, 1, MPI_INT, WORLD));
    ALIASED(MPI_Scan(&value, &value, 1, MPI_INT, MPI_SUM, WORLD));
    ALIASED(MPI_Reduce(&value, &value, 1, MPI_INT, MPI_SUM, 0, MPI_COMM_SELF));
    ALIASED(MPI_Gather(all, 1, MPI_INT, all, 1, MPI_INT, 0, MPI_COMM_SELF));
    ALIASED(MPI_Scatter(all, 1, MPI_INT, all, 1, MPI_INT, 0, MPI_COMM_SELF));
    if (IS_MPICH) {
        ALIASED(MPI_Reduce_scatter_block(all, all, 1, MPI_INT, MPI_SUM, WORLD));
        ALIASED(MPI_Alltoallw(all, ones, byte_places, types, all, ones, byte_places, types, WORLD));
    }

    /* No alias: nothing moves, or recvbuf means nothing on this rank. */
    CHECK(MPI_Allreduce(&value, &value, 0, MPI_INT, MPI_SUM, WORLD) == MPI_SUCCESS);
    CHECK(MPI_Reduce(ones, rank ? ones : &value, 1, MPI_INT, MPI_SUM, 0, WORLD) == MPI_SUCCESS);
    CHECK(rank || value == size);
}

void check_environment(void)
{
    MPI_Info info;
    MPI_Session session;
    char text[MPI_MAX_INFO_VAL];
    int is_set;
    MPI_Info_get_string(MPI_INFO_ENV, "maxprocs", &(int){sizeof text}, text, &is_set);
    CHECK(is_set && strtol(text, NULL, 10) == size);
    MPI_Info_create_env(0, NULL, &info); /* it has only what it could have had before MPI_Init */
    MPI_Info_get_string(info, "maxprocs", &(int){sizeof text}, text, &is_set);
    CHECK(!is_set);

    MPI_Info_set(info, "thread_level", "MPI_THREAD_MANY");
    check_error(MPI_Session_init(info, MPI_ERRORS_RETURN, &session), MPI_ERR_INFO_VALUE, "'MPI_THREAD_MANY'");
    MPI_Info_set(info, "thread_level", " mpi_thread_funneled");
    CHECK(MPI_Session_init(info, MPI_ERRORS_RETURN, &session) == MPI_SUCCESS);
    MPI_Session_finalize(&session);
    MPI_Info_free(&info);

    int version;
    MPI_Get_version(&version, &(int){0}); /* 3 is Open MPI's */
    MPI_Abi_get_fortran_info(&info);
    MPI_Info_get_string(info, "mpi_real2_supported", &(int){sizeof text}, text, &is_set);
    CHECK(is_set && strcmp(text, version == 3 ? "false" : "true") == 0);
    MPI_Info_free(&info);
}

void check_markers(void)
{
    MPI_Datatype padded;
    MPI_Aint lb, extent;
    char name[MPI_MAX_OBJECT_NAME];
    MPI_Type_create_struct(3, (int[]){1, 1, 1}, (MPI_Aint[]){-4, 0, 20}, (MPI_Datatype[]){MPI_LB, MPI_INT, MPI_UB},
                           &padded);
    MPI_Type_get_extent(padded, &lb, &extent);
    CHECK(lb == -4 && extent == 24);
    MPI_Type_free(&padded);
    MPI_Type_get_name(MPI_C_FLOAT_COMPLEX, name, &(int){0});
    CHECK(strcmp(name, "MPI_C_COMPLEX") == 0);
}

/* Only rank 0 has memory. */
void check_empty_segment(void)
{
    MPI_Win win;
    double *own, seen;
    MPI_Win_allocate_shared(rank ? 0 : sizeof *own, 1, MPI_INFO_NULL, WORLD, &own, &win);
    for (int target = 0; target < size; target++) {
        MPI_Aint bytes;
        void *base;
        MPI_Win_shared_query(win, target, &bytes, &(int){0}, &base);
        CHECK(target ? !base && !bytes : base && bytes == sizeof *own);
    }
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    MPI_Win_fence(0, win);
    check_refused_by_mpich(MPI_Compare_and_swap(&(double){1}, &(double){0}, &seen, MPI_DOUBLE, 0, 0, win), MPI_ERR_TYPE,
                           "integer");
    MPI_Win_fence(0, win);
    MPI_Win_free(&win);
}

/* The first test knows the outcome of cancelling a send to oneself. */
void check_own_cancel(void)
{
    static char data[1 << 20];
    for (int round = 0; round < 400; round++) {
        MPI_Request request;
        MPI_Status status;
        int is_complete, is_cancelled, is_there;
        (round % 2 ? MPI_Issend : MPI_Isend)(data, 1 << round % 21, MPI_CHAR, rank, 0, WORLD, &request);
        MPI_Cancel(&request);
        MPI_Test(&request, &is_complete, &status);
        CHECK(is_complete);
        MPI_Test_cancelled(&status, &is_cancelled);
        MPI_Iprobe(rank, 0, WORLD, &is_there, &status);
        CHECK(is_cancelled && !is_there);
    }
}
