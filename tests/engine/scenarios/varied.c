/* An all-to-all-v whose blocks take different ways: empty, through node leaders, in one piece, and in many. */
#include "scenarios.h"

enum { MOST_RANKS = 8, GUARD_BYTES = 4096, GUARD = 0xee };

static const size_t sizes[] = {0, 1, 1000, 8 * KIB + 1, 16 * KIB, 16 * KIB + 1, 256 * KIB + 1, 3 * MIB};

struct side {
    size_t counts[MOST_RANKS], bytes;
    uint8_t *data; /* a guard follows */
};

static uint8_t byte_of(int from, int to, size_t index)
{
    return (uint8_t)(index % 251 + (size_t)(from * MOST_RANKS + to));
}

static void side_alloc(struct side *side)
{
    for (int peer = 0; peer < MOST_RANKS; peer++)
        side->bytes += side->counts[peer];
    side->data = memset(allocate(side->bytes + GUARD_BYTES, 1), GUARD, side->bytes + GUARD_BYTES);
}

/* Checks the result unless the call fails, and the guard in any case. The sides bring only their counts. */
static tutti_status exchange(tutti_comm *comm, struct side send, struct side recv)
{
    int rank = tutti_comm_rank(comm);
    side_alloc(&send);
    side_alloc(&recv);
    uint8_t *next = send.data;
    for (int peer = 0; peer < MOST_RANKS; peer++)
        for (size_t i = 0; i < send.counts[peer]; i++)
            *next++ = byte_of(rank, peer, i);
    tutti_status status =
        tutti_alltoallv(comm, send.data, send.counts, NULL, recv.data, recv.counts, NULL, TUTTI_UINT8, NULL);
    next = recv.data;
    for (int peer = 0; status == TUTTI_OK && peer < MOST_RANKS; peer++)
        for (size_t i = 0; i < recv.counts[peer]; i++)
            CHECK(*next++ == byte_of(peer, rank, i));
    for (size_t i = 0; i < GUARD_BYTES; i++)
        CHECK(recv.data[recv.bytes + i] == GUARD);
    free(send.data);
    free(recv.data);
    return status;
}

static size_t size_between(int from, int to, uint64_t round)
{
    uint64_t key = (round * MOST_RANKS + (uint64_t)from) * MOST_RANKS + (uint64_t)to + 1;
    return sizes[(key * key * 0x9e3779b97f4a7c15 >> 40) % LENGTH(sizes)];
}

static void draw_counts(tutti_comm *comm, uint64_t round, struct side *send, struct side *recv)
{
    CHECK(tutti_comm_size(comm) <= MOST_RANKS);
    for (int peer = 0; peer < tutti_comm_size(comm); peer++) {
        send->counts[peer] = size_between(tutti_comm_rank(comm), peer, round);
        recv->counts[peer] = size_between(peer, tutti_comm_rank(comm), round);
    }
}

void scenario_varied_blocks(tutti_comm *world)
{
    for (uint64_t round = 0; round < 20; round++) {
        struct side send = {0}, recv = {0};
        set_context("rank %d, round %d", tutti_comm_rank(world), (int)round);
        draw_counts(world, round, &send, &recv);
        OK(exchange(world, send, recv));
    }
}

/* The last rank sends rank 0 another size than that expects, so an overrun would hit the guard. */
void scenario_mismatched_blocks(tutti_comm *world)
{
    static const size_t wrong[] = {0, 1000, 256 * KIB, 2 * MIB, 3 * MIB};
    int rank = tutti_comm_rank(world), last = tutti_comm_size(world) - 1;
    for (size_t round = 0; round < LENGTH(wrong) * LENGTH(wrong); round++) {
        size_t sent = wrong[round / LENGTH(wrong)], expected = wrong[round % LENGTH(wrong)];
        struct side send = {0}, recv = {0};
        tutti_comm *comm;
        set_context("rank %d, %zu bytes for %zu", rank, sent, expected);
        OK(tutti_comm_dup(world, &comm, NULL));
        OK(tutti_barrier(world, NULL)); /* or the failure might end a slow rank's dup */
        draw_counts(comm, round, &send, &recv);
        send.counts[0] = rank == last ? sent : send.counts[0];
        recv.counts[last] = rank == 0 ? expected : recv.counts[last];
        tutti_status status = exchange(comm, send, recv);
        CHECK(sent == expected ? status == TUTTI_OK : status == TUTTI_ERR_MISMATCH || (rank && status == TUTTI_OK));
        OK(tutti_barrier(world, NULL));
        tutti_comm_destroy(comm);
    }
}
