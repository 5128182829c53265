/* Corners of the standard that few programs reach. */
#include "checks.h"

static int handled;

static void note_comm_error(MPI_Comm *comm, int *code, ...)
{
    CHECK(*comm == MPI_COMM_NULL);
    handled = *code;
}

static void note_session_error(MPI_Session *session, int *code, ...)
{
    (void)session;
    handled = *code;
}

static void expect_handled(int code, int wanted, const char *words)
{
    check_error(code, wanted, words);
    CHECK(handled == code);
    handled = MPI_SUCCESS;
}

/* The handlers of MPI_COMM_WORLD and MPI_COMM_SELF are fatal. */
void check_own_handlers(void)
{
    MPI_Errhandler of_comm, of_session;
    MPI_Session session;
    MPI_Group all, part;
    MPI_Comm comm;
    MPI_Comm_create_errhandler(note_comm_error, &of_comm);
    MPI_Session_create_errhandler(note_session_error, &of_session);
    expect_handled(MPI_Session_init(MPI_INFO_NULL, of_session, NULL), MPI_ERR_ARG, "session is NULL");
    MPI_Session_init(MPI_INFO_NULL, of_session, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &all);
    MPI_Group_incl(all, 1, &rank, &part);
    expect_handled(MPI_Group_incl(part, 1, &size, &(MPI_Group){0}), MPI_ERR_RANK, "ranks[0]");
    expect_handled(MPI_Comm_create_from_group(all, "a", MPI_INFO_NULL, of_comm, NULL), MPI_ERR_ARG, "newcomm is NULL");
    expect_handled(MPI_Comm_create_from_group(MPI_GROUP_NULL, "a", MPI_INFO_NULL, of_comm, &comm), MPI_ERR_GROUP,
                   "NULL");
    expect_handled(MPI_Intercomm_create_from_groups(part, 1, all, 0, "a", MPI_INFO_NULL, of_comm, &comm), MPI_ERR_RANK,
                   "local_leader is 1");
#ifdef OPEN_MPI
    CHECK(MPI_Session_set_info(session, MPI_INFO_ENV) == MPI_SUCCESS);
    expect_handled(MPI_Session_set_info(session, MPI_INFO_NULL), MPI_ERR_INFO, "MPI_INFO_NULL");
#endif
    MPI_Group_free(&part);
    MPI_Group_free(&all);
    MPI_Session_finalize(&session);
    MPI_Errhandler_free(&of_comm);
    MPI_Errhandler_free(&of_session);
}

static int bounce(MPI_Comm comm, int count)
{
    int own, data[100] = {7};
    MPI_Comm_rank(comm, &own);
    int error = MPI_Bsend(data, count, MPI_INT, own, 0, comm);
    data[0] = 0;
    CHECK(error || (!MPI_Recv(data, count, MPI_INT, own, 0, comm, MPI_STATUS_IGNORE) && data[0] == 7));
    return error;
}

/* Each buffer is smaller than the one that it hides, so the error shows which was used. */
void check_session_buffers(void)
{
    static char of_process[400], of_session[40], of_comm[4];
    MPI_Session session;
    MPI_Group all, own;
    MPI_Comm comms[4];
    void *address;
    int bytes;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &all);
    MPI_Comm_create_from_group(all, "all", MPI_INFO_NULL, MPI_ERRORS_RETURN, &comms[0]);
    MPI_Comm_dup(comms[0], &comms[1]);
    MPI_Comm_split(comms[1], rank, 0, &comms[2]);
    MPI_Comm_group(comms[2], &own);
    MPI_Comm_create_from_group(own, "own", MPI_INFO_NULL, MPI_ERRORS_RETURN, &comms[3]);
    MPI_Buffer_attach(of_process, sizeof of_process);
    CHECK(!bounce(comms[0], 100));
    MPI_Session_attach_buffer(session, of_session, sizeof of_session);
    CHECK(!bounce(WORLD, 100));
    for (size_t i = 0; i < LENGTH(comms); i++) {
        CHECK(!bounce(comms[i], 10));
        check_error(bounce(comms[i], 11), MPI_ERR_BUFFER, "has 40 bytes free");
        MPI_Comm_attach_buffer(comms[i], of_comm, sizeof of_comm);
        check_error(bounce(comms[i], 2), MPI_ERR_BUFFER, "has 4 bytes free");
        MPI_Comm_free(&comms[i]);
    }
    MPI_Buffer_detach(&address, &bytes);
    MPI_Group_free(&own);
    MPI_Group_free(&all);
    MPI_Session_finalize(&session);
}

static int count_deletion(MPI_Comm comm, int keyval, void *value, void *count)
{
    (void)comm, (void)keyval, (void)value;
    ++*(int *)count;
    return MPI_SUCCESS;
}

#define FREE_TWICE(function, handle, error_class)                    \
    do {                                                             \
        __typeof__(handle) copy = handle;                            \
        CHECK(function(&(handle)) == MPI_SUCCESS);                   \
        check_error(function(&copy), error_class, "has been freed"); \
    } while (0)

/* Something else still holds each object, and goes on using it. */
void check_freeing_twice(void)
{
    MPI_Comm comm;
    MPI_Group group, again;
    MPI_Datatype pair, pairs, inner;
    MPI_Errhandler handler;
    MPI_Request orphan, receive;
    int key, other_key, deletions = 0, other_deletions = 0, data[4] = {0};
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_split(WORLD, rank, 0, &comm);

    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, count_deletion, &key, &deletions);
    MPI_Comm_set_attr(comm, key, NULL);
    for (int i = 0; i < 3; i++) /* which is no error while an attribute has the key */
        CHECK(MPI_Comm_free_keyval(&(int){key}) == MPI_SUCCESS);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, count_deletion, &other_key, &other_deletions);

    MPI_Comm_group(comm, &group);
    MPI_Comm_group(comm, &again);
    CHECK(MPI_Group_free(&again) == MPI_SUCCESS);
    FREE_TWICE(MPI_Group_free, group, MPI_ERR_GROUP);

    MPI_Type_contiguous(2, MPI_INT, &pair);
    MPI_Type_contiguous(2, pair, &pairs);
    FREE_TWICE(MPI_Type_free, pair, MPI_ERR_TYPE);
    MPI_Type_get_contents(pairs, 1, 0, 1, data, NULL, &inner);
    FREE_TWICE(MPI_Type_free, inner, MPI_ERR_TYPE);
    MPI_Type_commit(&pairs);

    MPI_Comm_create_errhandler(note_comm_error, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    FREE_TWICE(MPI_Errhandler_free, handler, MPI_ERR_ERRHANDLER);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);

    MPI_Irecv(NULL, 0, MPI_INT, 0, 1, comm, &orphan);
    FREE_TWICE(MPI_Request_free, orphan, MPI_ERR_REQUEST);
    MPI_Ssend(NULL, 0, MPI_INT, 0, 1, comm);

    MPI_Irecv(data, 1, pairs, 0, 0, comm, &receive);
    MPI_Send((int[]){1, 2, 3, 4}, 4, MPI_INT, 0, 0, comm);
    FREE_TWICE(MPI_Comm_free, comm, MPI_ERR_COMM);
    CHECK(MPI_Wait(&receive, MPI_STATUS_IGNORE) == MPI_SUCCESS && data[3] == 4);
    CHECK(deletions == 1 && !other_deletions);
    MPI_Comm_free_keyval(&other_key);
    MPI_Type_free(&pairs);
}

void check_nothing_of_no_type(void)
{
    MPI_Datatype none = MPI_DATATYPE_NULL;
    MPI_Request requests[2];
    MPI_Status status;
    MPI_Win win;
    int *zeros = allocate((size_t)size, sizeof *zeros);
    MPI_Send(NULL, 0, none, MPI_PROC_NULL, 0, WORLD);
    MPI_Irecv(NULL, 0, none, rank, 3, WORLD, &requests[0]);
    MPI_Isend_c(NULL, 0, none, rank, 3, WORLD, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    MPI_Sendrecv(NULL, 0, none, rank, 4, NULL, 0, none, rank, MPI_ANY_TAG, WORLD, &status);
    CHECK(status.MPI_TAG == 4);
    MPI_Bcast(NULL, 0, rank ? MPI_DOUBLE : none, 0, WORLD);
    MPI_Allreduce(NULL, NULL, 0, none, MPI_SUM, WORLD);
    MPI_Gather(NULL, 0, none, NULL, 0, none, 0, WORLD);
    MPI_Alltoallv(NULL, zeros, zeros, none, NULL, zeros, zeros, none, WORLD);
    MPI_Win_create(NULL, 0, 1, MPI_INFO_NULL, WORLD, &win);
    MPI_Win_fence(0, win);
    MPI_Put(NULL, 0, none, 0, 0, 0, none, win);
    MPI_Win_fence(0, win);
    MPI_Win_free(&win);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    check_error(MPI_Send(zeros, 1, none, rank, 0, WORLD), MPI_ERR_TYPE, "MPI_DATATYPE_NULL");
    check_error(MPI_Type_contiguous(0, none, &none), MPI_ERR_TYPE, "MPI_DATATYPE_NULL");
    free(zeros);
}

/* The property `files` has the views that go backward. */
void check_overlapping_view(void)
{
    MPI_File file;
    MPI_Datatype twice;
    int data[2] = {5, 6};
    MPI_Type_create_indexed_block(2, 1, (int[]){0, 0}, MPI_INT, &twice);
    MPI_Type_commit(&twice);
    MPI_File_open(WORLD, "overlap", MPI_MODE_RDWR | MPI_MODE_CREATE | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file);
    MPI_File_write_all(file, data, 2, MPI_INT, MPI_STATUS_IGNORE);
    CHECK(MPI_File_set_view(file, 0, MPI_INT, twice, "native", MPI_INFO_NULL) == MPI_SUCCESS);
    check_error(MPI_File_write_at(file, 0, data, 2, MPI_INT, MPI_STATUS_IGNORE), MPI_ERR_TYPE, "parts that overlap");
    CHECK(!MPI_File_read_at(file, 0, data, 2, MPI_INT, MPI_STATUS_IGNORE) && data[0] == 5 && data[1] == 5);
    MPI_File_close(&file);
    MPI_Type_free(&twice);
}

/* A long has 4 bytes in external32, so this filetype would overlap and go backward only in memory. */
void check_view_of_longs(void)
{
    MPI_File file;
    MPI_Datatype longs;
    long written[4] = {1, -2, 3, -4}, read[4] = {0};
    MPI_Type_create_hindexed(2, (int[]){3, 1}, (MPI_Aint[]){0, 12}, MPI_LONG, &longs);
    MPI_Type_commit(&longs);
    MPI_File_open(WORLD, "longs", MPI_MODE_RDWR | MPI_MODE_CREATE | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file);
    CHECK(MPI_File_set_view(file, 32 * (MPI_Offset)rank, MPI_LONG, longs, "external32", MPI_INFO_NULL) == MPI_SUCCESS);
    CHECK(MPI_File_write_at(file, 0, written, 4, MPI_LONG, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    MPI_File_set_view(file, 32 * (MPI_Offset)rank, MPI_LONG, MPI_LONG, "external32", MPI_INFO_NULL);
    CHECK(!MPI_File_read_at(file, 0, read, 4, MPI_LONG, MPI_STATUS_IGNORE) && !memcmp(read, written, sizeof read));
    MPI_File_close(&file);
    MPI_Type_free(&longs);
}
