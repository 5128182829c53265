#include "coll/coll.h"

#include "base/pool.h"

/* A premultiplied sum is two calls: the first gathers every rank's scalar. */
struct premul {
    struct call gather, sum;
    bool summing;
    uint64_t scales[];
};

static size_t premul_bytes(const struct team *team)
{
    return sizeof(struct premul) + (size_t)team->size * sizeof(uint64_t);
}

static enum step refuse(struct team *team, tutti_status status)
{
    team->failure = status;
    team->culprit = -1;
    return STEP_FAILED;
}

static ALWAYS_INLINE enum step start(struct team *team, const struct call *call, uint64_t signature)
{
    if (team->host_count == 1 && likely(!call->needs_plan)) {
        shm_coll_start(team, call, signature + team->history);
        team->history = hash_mix(team->history, signature);
        return shm_coll_step(team);
    }
    tutti_status status = executor_start(team, call, signature);
    if (!call->is_network_phase) /* of which the ranks of a host make different ones */
        team->history = hash_mix(team->history, kind_is(call->kind, PRIVATE_ARGUMENTS) ? call->kind : signature);
    return status == TUTTI_OK ? executor_step(team) : refuse(team, status);
}

static enum step follow_premul(struct team *team, enum step result)
{
    struct premul *premul = team->premul;
    if (result == STEP_DONE && !premul->summing) {
        premul->summing = true;
        result = start(team, &premul->sum, call_signature(&premul->sum, team->size));
    }
    if (result == STEP_DONE) {
        pool_free(premul, premul_bytes(team));
        team->premul = NULL;
    }
    return result;
}

static __attribute__((noinline)) enum step start_premul(struct team *team, const struct call *call)
{
    struct premul *premul = team->premul = pool_alloc(premul_bytes(team));
    if (!premul)
        return refuse(team, fail(TUTTI_ERR_MEMORY, "no memory for %d scalars", team->size));
    premul->summing = false;
    premul->sum = *call;
    premul->sum.reducer.scales = premul->scales;
    premul->gather = (struct call){.kind = CALL_ALLGATHER,
                                   .type = call->type,
                                   .send = {(char *)&premul->sum.reducer.scalar, call->reducer.operand_bytes},
                                   .recv = {(char *)premul->scales, call->reducer.operand_bytes},
                                   .reducer = NO_REDUCER};
    return follow_premul(team, start(team, &premul->gather, ~call_signature(&premul->gather, team->size)));
}

SHORT_PATH enum step coll_start(struct team *team, const struct call *call, uint64_t signature)
{
    if (unlikely(call->reducer.op == OP_PREMUL_SUM))
        return start_premul(team, call);
    return start(team, call, signature);
}

SHORT_PATH enum step coll_step(struct team *team)
{
    enum step result = team->runs_plan ? executor_step(team) : shm_coll_step(team);
    return unlikely(team->premul) ? follow_premul(team, result) : result;
}

void coll_stop(struct team *team)
{
    if (team->runs_plan)
        executor_stop(team);
    shm_coll_stop(team);
    pool_free(team->premul, premul_bytes(team));
    team->premul = NULL;
}
