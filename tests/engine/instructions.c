/* Makes each small call for callgrind to count, as rank 0 of 2: see test_instructions.py.
 *
 * Rank 1 is told to go first, through the FIFOs "go" and "gone", so that rank 0 finds it there and does not wait. A
 * busy machine may still spoil a try, which then takes more instructions, so each is dumped apart and the least one
 * counts. */
#include <fcntl.h>
#include <mpi.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <tutti.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

enum { TRIES = 24, HEAD_START_MICROSECONDS = 300, WARMING_CALLS = 600, IN_FLIGHT = 32 };

static int rank, go, gone;
static float in[2], out[2];
static tutti_comm *own;

static void need(int failed, const char *what)
{
    if (failed) {
        fprintf(stderr, "rank %d: %s failed: %s\n", rank, what, tutti_last_error());
        exit(1);
    }
}

static void let_rank_1_go_first(void)
{
    char byte = 0;
    out[1] = 0;
    if (rank == 0)
        need(write(go, &byte, 1) != 1 || read(gone, &byte, 1) != 1 || usleep(HEAD_START_MICROSECONDS), "a FIFO");
    else
        need(read(go, &byte, 1) != 1 || write(gone, &byte, 1) != 1, "a FIFO");
    for (int i = 0; rank == 0 && i < WARMING_CALLS; i++) /* each takes the engine's lock, which so gets its bias back */
        tutti_comm_lost(own, NULL, 0);
}

static void end_try(const char *name, int status, float result)
{
    need(status || (rank == 0 && out[1] != result), name);
    CALLGRIND_DUMP_STATS_AT(name);
}

/* `result` is what rank 0 must find in its output. */
#define COUNT(name, result, call)           \
    for (int try = 0; try < TRIES; try++) { \
        let_rank_1_go_first();              \
        CALLGRIND_TOGGLE_COLLECT;           \
        int status = (int)(call);           \
        CALLGRIND_TOGGLE_COLLECT;           \
        end_try(name, status, result);      \
    }

static void count_tutti(tutti_comm *comm)
{
    tutti_type type = TUTTI_FLOAT32;
    COUNT("tutti_allreduce", 3, tutti_allreduce(comm, in, out, 2, type, TUTTI_SUM, NULL))
    COUNT("tutti_broadcast root", 0, tutti_broadcast(comm, in, rank ? out : in, 2, type, 0, NULL))
    COUNT("tutti_broadcast other", 2, tutti_broadcast(comm, in, out, 2, type, 1, NULL))
    COUNT("tutti_barrier", 0, tutti_barrier(comm, NULL))
    COUNT("tutti_send", 0,
          rank ? tutti_recv(comm, out, 2, type, 0, 0, NULL, NULL) : tutti_send(comm, in, 2, type, 1, 0, NULL))
    COUNT("tutti_recv", 2,
          rank ? tutti_send(comm, in, 2, type, 0, 0, NULL) : tutti_recv(comm, out, 2, type, 1, 0, NULL, NULL))
}

static void count_mpi(MPI_Comm comm)
{
    MPI_Datatype type = MPI_FLOAT;
    MPI_Status *none = MPI_STATUS_IGNORE;
    COUNT("MPI_Allreduce", 3, MPI_Allreduce(in, out, 2, type, MPI_SUM, comm))
    COUNT("MPI_Bcast root", 0, MPI_Bcast(rank ? out : in, 2, type, 0, comm))
    COUNT("MPI_Bcast other", 2, MPI_Bcast(rank ? in : out, 2, type, 1, comm))
    COUNT("MPI_Barrier", 0, MPI_Barrier(comm))
    COUNT("MPI_Send", 0, rank ? MPI_Recv(out, 2, type, 0, 0, comm, none) : MPI_Send(in, 2, type, 1, 0, comm))
    COUNT("MPI_Recv", 2, rank ? MPI_Send(in, 2, type, 0, 0, comm) : MPI_Recv(out, 2, type, 1, 0, comm, none))
}

static int send_many(MPI_Comm comm)
{
    MPI_Request requests[IN_FLIGHT];
    for (int i = 0; i < IN_FLIGHT; i++)
        MPI_Isend(in, 2, MPI_FLOAT, !rank, i, comm, &requests[i]);
    return MPI_Waitall(IN_FLIGHT, requests, MPI_STATUSES_IGNORE);
}

static int receive_many(MPI_Comm comm, int reverses, int takes_any)
{
    MPI_Request requests[IN_FLIGHT];
    for (int i = 0; i < IN_FLIGHT; i++)
        MPI_Irecv(out, 2, MPI_FLOAT, !rank, reverses ? IN_FLIGHT - 1 - i : i, comm, &requests[i]);
    for (int i = 0, index; i < IN_FLIGHT && takes_any; i++)
        MPI_Waitany(IN_FLIGHT, requests, &index, MPI_STATUS_IGNORE);
    return MPI_Waitall(takes_any ? 0 : IN_FLIGHT, requests, MPI_STATUSES_IGNORE);
}

static int reduce_nonblocking(MPI_Comm comm)
{
    MPI_Request request;
    return MPI_Iallreduce(in, out, 2, MPI_FLOAT, MPI_SUM, comm, &request) || MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void count_patterns(MPI_Comm comm)
{
    /* This comes before the bursts, after which the journal would time it or not, by how fast they had run. */
    static float gaps[4 * IN_FLIGHT];
    int offsets[IN_FLIGHT];
    MPI_Datatype type;
    for (int i = 0; i < IN_FLIGHT; i++)
        offsets[i] = 4 * i + i % 2;
    MPI_Type_create_indexed_block(IN_FLIGHT, 2, offsets, MPI_FLOAT, &type);
    MPI_Type_commit(&type);
    COUNT("MPI_Send of 32 blocks", 0,
          rank ? MPI_Recv(gaps, 1, type, 0, 0, comm, MPI_STATUS_IGNORE) : MPI_Send(gaps, 1, type, 1, 0, comm))
    MPI_Type_free(&type);

    int found;
    COUNT("32 MPI_Isend", 0, rank ? receive_many(comm, 0, 0) : send_many(comm))
    COUNT("32 MPI_Irecv", 2, rank ? send_many(comm) : receive_many(comm, 0, 0))
    COUNT("32 MPI_Irecv reversed", 2, rank ? send_many(comm) : receive_many(comm, 1, 0))
    COUNT("32 MPI_Irecv with MPI_Waitany", 2, rank ? send_many(comm) : receive_many(comm, 0, 1))
    COUNT("MPI_Iprobe", 0, MPI_Iprobe(MPI_ANY_SOURCE, 0, comm, &found, MPI_STATUS_IGNORE))
    COUNT("MPI_Iallreduce", 3, reduce_nonblocking(comm))

    MPI_Win win; /* Valgrind cannot map a peer's part, but a rank's own takes the same path */
    long *base, one = 1, old;
    MPI_Win_allocate(sizeof *base, sizeof *base, MPI_INFO_NULL, comm, &base, &win);
    MPI_Win_lock_all(0, win);
    COUNT("MPI_Put and flush", 0, MPI_Put(&one, 1, MPI_LONG, rank, 0, 1, MPI_LONG, win) || MPI_Win_flush(rank, win))
    COUNT("MPI_Fetch_and_op", 0, MPI_Fetch_and_op(&one, &old, MPI_LONG, rank, 0, MPI_SUM, win))
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
}

static void count_nccl(ncclComm_t comm)
{
    ncclDataType_t type = ncclFloat;
    COUNT("ncclAllReduce", 3, ncclAllReduce(in, out, 2, type, ncclSum, comm, NULL))
    COUNT("ncclBroadcast root", 0, ncclBroadcast(in, rank ? out : in, 2, type, 0, comm, NULL))
    COUNT("ncclBroadcast other", 2, ncclBroadcast(in, out, 2, type, 1, comm, NULL))
    COUNT("ncclSend", 0, rank ? ncclRecv(out, 2, type, 0, comm, NULL) : ncclSend(in, 2, type, 1, comm, NULL))
    COUNT("ncclRecv", 2, rank ? ncclSend(in, 2, type, 0, comm, NULL) : ncclRecv(out, 2, type, 1, comm, NULL))
}

int main(void)
{
    struct {
        tutti_id tutti;
        ncclUniqueId nccl;
    } ids;
    ncclComm_t nccl;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    go = open("go", O_RDWR);
    gone = open("gone", O_RDWR);
    in[1] = (float)rank + 1;
    need(rank == 0 && (tutti_id_create(&ids.tutti) || ncclGetUniqueId(&ids.nccl)), "making ids");
    MPI_Bcast(&ids, sizeof ids, MPI_BYTE, 0, MPI_COMM_WORLD);
    need(tutti_comm_init(&own, &ids.tutti, rank, 2, NULL) != TUTTI_OK, "init");
    need(ncclCommInitRank(&nccl, 2, ids.nccl, rank) != ncclSuccess, "init");
    if (rank == 0)
        puts(__VERSION__);

    CALLGRIND_START_INSTRUMENTATION;
    count_tutti(own);
    count_mpi(MPI_COMM_WORLD);
    count_nccl(nccl);
    count_patterns(MPI_COMM_WORLD);
    CALLGRIND_STOP_INSTRUMENTATION;

    need(ncclCommDestroy(nccl) || tutti_comm_destroy(own), "destroying");
    return MPI_Finalize();
}
