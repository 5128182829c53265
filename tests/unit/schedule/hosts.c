/* Stands in for the collectives of a host, on which nothing happens until all its ranks are there. */
#include "world.h"

#include <string.h>

static void run_host_call(const struct call **calls, int count)
{
    static const void *inputs[MANY];
    const struct call *first = calls[0];
    for (int local = 0; local < count; local++) {
        const struct call *call = calls[local];
        REQUIRE(call->kind == first->kind && call->root == first->root);
        REQUIRE(call->varied || (call->send.bytes == first->send.bytes && call->recv.bytes == first->send.bytes));
        bool scatters = call->kind == CALL_REDUCE_SCATTER;
        if (call->recv.bytes && (scatters || (call->kind == CALL_REDUCE && local == call->root))) {
            for (int other = 0; other < count; other++) {
                REQUIRE(block_bytes(&calls[other]->send, local) == call->recv.bytes);
                inputs[other] = block_start(&calls[other]->send, scatters ? local : 0);
            }
            call_reduce(call, &(struct kernel_args){inputs, count, .output = call->recv.base}, call->recv.bytes);
        }
        if (call->kind == CALL_BROADCAST && call->recv.bytes)
            memmove(call->recv.base, calls[call->root]->send.base, call->recv.bytes);
        for (int other = 0; call->kind == CALL_ALLGATHER && other < count; other++) {
            REQUIRE(block_bytes(&call->recv, other) == calls[other]->send.bytes);
            if (calls[other]->send.bytes)
                memmove(block_start(&call->recv, other), calls[other]->send.base, calls[other]->send.bytes);
        }
    }
}

void shm_coll_start(struct team *team, const struct call *call, uint64_t signature)
{
    static const struct call *calls[MANY];
    int first = world.first_on_host[team->members[team->rank].host], count = 0;
    REQUIRE(signature == trial.seed && !world.ranks[team->rank].host_call);
    world.ranks[team->rank].host_call = call;
    for (int rank = first; rank >= 0; rank = world.next_on_host[rank])
        if (!(calls[count++] = world.ranks[rank].host_call) || world.ranks[rank].host_done)
            return;
    run_host_call(calls, count);
    for (int rank = first; rank >= 0; rank = world.next_on_host[rank]) {
        world.ranks[rank].host_done = true;
        wake(rank, false);
    }
}

enum step shm_coll_step(struct team *team)
{
    if (!world.ranks[team->rank].host_done)
        return STEP_IDLE;
    shm_coll_stop(team);
    return STEP_DONE;
}

void shm_coll_stop(struct team *team)
{
    world.ranks[team->rank].host_done = false;
    world.ranks[team->rank].host_call = NULL;
}
