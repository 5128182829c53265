/* What takes the place of mcclAllToAllv and mcclBatchAllToAllv, which MCCL 2.3 removed. One thread drives all ranks. */
#include <mccl.h>
#include <stdio.h>

/* Counts and offsets are in elements of `element_bytes` each. */
static mcclResult_t all_to_all_v(const void *send, const size_t *send_counts, const size_t *send_offsets, void *recv,
                                 const size_t *recv_counts, const size_t *recv_offsets, mcclDataType_t type,
                                 size_t element_bytes, mcclComm_t comm, musaStream_t stream)
{
    int size = 0;
    mcclGroupStart();
    mcclCommCount(comm, &size);
    for (int peer = 0; peer < size; peer++) {
        mcclSend((const char *)send + send_offsets[peer] * element_bytes, send_counts[peer], type, peer, comm, stream);
        mcclRecv((char *)recv + recv_offsets[peer] * element_bytes, recv_counts[peer], type, peer, comm, stream);
    }
    return mcclGroupEnd(); /* the outermost end returns the first error of any call inside */
}

enum { RANKS = 3, BATCH = 2, ROOM = RANKS + BATCH };

static struct exchange {
    int send[RANKS][ROOM], recv[RANKS][ROOM];
    size_t send_counts[RANKS], recv_counts[RANKS], offsets[RANKS];
} exchanges[RANKS][BATCH];

static size_t count_of(int from, int to, int item)
{
    return (size_t)(from + 2 * to) % RANKS + (size_t)item;
}

static int value_of(int from, int to, int item, size_t i)
{
    return i < count_of(from, to, item) ? 1000 * (from + 1) + 100 * to + 10 * item + (int)i : 0;
}

static void start(struct exchange *e, int rank, int item, mcclComm_t comm)
{
    for (int peer = 0; peer < RANKS; peer++) {
        e->send_counts[peer] = count_of(rank, peer, item);
        e->recv_counts[peer] = count_of(peer, rank, item);
        e->offsets[peer] = (size_t)peer * ROOM;
        for (size_t i = 0; i < ROOM; i++)
            e->send[peer][i] = value_of(rank, peer, item, i);
    }
    all_to_all_v(e->send, e->send_counts, e->offsets, e->recv, e->recv_counts, e->offsets, mcclInt, sizeof(int), comm,
                 NULL);
}

int main(void)
{
    mcclComm_t comms[RANKS] = {0};
    mcclGroupStart(); /* a batch is one more group around its items */
    mcclCommInitAll(comms, RANKS, NULL);
    for (int rank = 0; rank < RANKS; rank++)
        for (int item = 0; item < BATCH; item++)
            start(&exchanges[rank][item], rank, item, comms[rank]);
    if (mcclGroupEnd() != mcclSuccess) {
        fprintf(stderr, "%s\n", mcclGetLastError(NULL));
        return 1;
    }
    int wrong = 0;
    for (int rank = 0; rank < RANKS; rank++) {
        for (int item = 0; item < BATCH; item++)
            for (int peer = 0; peer < RANKS; peer++)
                for (size_t i = 0; i < ROOM; i++)
                    wrong += exchanges[rank][item].recv[peer][i] != value_of(peer, rank, item, i);
        mcclCommDestroy(comms[rank]);
    }
    printf("%d wrong elements\n", wrong);
    return wrong != 0;
}
