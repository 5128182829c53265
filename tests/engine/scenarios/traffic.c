/* What a small call sends across the network, by the links' own counters. */
#include "scenarios.h"

enum { CALLS = 100, BLOCK = 1000, MOST_RANKS = 16 };

/* The bytes sent so far to each process on another host. */
struct sent {
    int count;
    long pids[MOST_RANKS];
    double bytes[MOST_RANKS];
};

static const char *label_of(const tutti_counter *counter, const char *name)
{
    for (int i = 0; i < counter->label_count; i++)
        if (strcmp(counter->labels[i].name, name) == 0)
            return counter->labels[i].value;
    fail("%s has no label %s", counter->name, name);
}

/* Leaves the difference between the last two readings. */
static void note_counter(const tutti_counter *counter, void *context)
{
    struct sent *sent = context;
    if (!strstr(counter->name, "link_sent_bytes") || strcmp(label_of(counter, "link"), "tcp") != 0)
        return;
    long pid = strtol(label_of(counter, "peer_pid"), NULL, 10);
    int peer = 0;
    while (peer < sent->count && sent->pids[peer] != pid)
        peer++;
    sent->count += peer == sent->count;
    sent->pids[peer] = pid;
    sent->bytes[peer] = counter->value - sent->bytes[peer];
}

static void call(tutti_comm *world, tutti_op premul)
{
    static char send[MOST_RANKS * BLOCK], recv[MOST_RANKS * BLOCK];
    size_t send_counts[MOST_RANKS], recv_counts[MOST_RANKS];
    const char *name = scenario_argument;
    for (int peer = 0; peer < MOST_RANKS; peer++) { /* every other block is empty */
        send_counts[peer] = peer % 2 ? BLOCK : 0;
        recv_counts[peer] = tutti_comm_rank(world) % 2 ? BLOCK : 0;
    }
    tutti_op op = strcmp(name, "avg") == 0 ? TUTTI_AVG : strcmp(name, "premulsum") == 0 ? premul : TUTTI_SUM;
    if (strcmp(name, "alltoall") == 0)
        OK(tutti_alltoall(world, send, recv, BLOCK, TUTTI_UINT8, NULL));
    else if (strcmp(name, "alltoallv") == 0)
        OK(tutti_alltoallv(world, send, send_counts, NULL, recv, recv_counts, NULL, TUTTI_UINT8, NULL));
    else
        OK(tutti_allreduce(world, send, recv, 8 * BLOCK / 2, TUTTI_BFLOAT16, op, NULL));
}

/* The argument is alltoall or alltoallv, or the operator of an allreduce of 8,000 bytes in bfloat16. Prints a line for
 * each rank of another host to which this one sends a tenth of a block or more: the bytes of one call. */
void scenario_traffic(tutti_comm *world)
{
    struct sent sent = {0};
    tutti_op premul;
    CHECK(tutti_comm_size(world) <= MOST_RANKS);
    OK(tutti_op_create_premul_sum(&premul, &(uint16_t){0}, TUTTI_BFLOAT16));
    for (int round = 0; round < 2; round++) { /* the first one connects */
        for (int i = 0; i < (round ? CALLS : 1); i++)
            call(world, premul);
        OK(tutti_barrier(world, NULL));
        OK(tutti_counters_each(note_counter, &sent));
        OK(tutti_barrier(world, NULL));
    }
    for (int peer = 0; peer < sent.count; peer++)
        if (sent.bytes[peer] / CALLS >= BLOCK / 10.0)
            printf("%.0f\n", sent.bytes[peer] / CALLS);
    OK(tutti_op_destroy(premul));
}
