/* Queries of the cost model that run nothing: tutti_plan_each(), and the time of a discarded group. */
#include "coll/plan/executor.h"
#include "coll/plan/layout.h"

#include <math.h>
#include <string.h>

double coll_predict(struct team *team, const struct call *call)
{
    struct layout layout;
    if (!layout_init(&layout, team))
        return NAN;
    struct problem problem = problem_of(call, layout.placement, &team->engine->settings);
    layout_free(&layout);
    return team->host_count == 1 ? host_seconds(&problem) : choice_best(&problem, &team->engine->settings).seconds;
}

/* A message is a broadcast between two ranks. */
double coll_predict_message(const struct team *team, int peer, size_t bytes)
{
    bool is_near = peer < 0 ? team->host_count == 1 : team->members[peer].host == team->members[team->rank].host;
    struct placement pair = {2, is_near ? 1 : 2, is_near ? 2 : 1, is_near ? 2 : 1, team->machine_cores, team->gbits};
    struct call call = {.kind = CALL_BROADCAST, .type = TUTTI_UINT8, .reducer = NO_REDUCER};
    call.send.bytes = call.recv.bytes = bytes;
    struct problem problem = problem_of(&call, pair, &team->engine->settings);
    return is_near ? host_seconds(&problem) : choice_best(&problem, &team->engine->settings).seconds;
}

static tutti_status find_kind(const char *operation, enum call_kind *kind)
{
    char names[ERROR_BYTES] = "";
    for (*kind = 0; *kind <= CALL_ALLTOALL; ++*kind) {
        if (strcasecmp(operation, call_kind_name(*kind)) == 0)
            return TUTTI_OK;
        text_append(names, sizeof names, "%s %s", *kind ? "," : "", call_kind_name(*kind));
    }
    return fail(TUTTI_ERR_ARGUMENT, "the operation is \"%.64s\", but must be one of%s", operation, names);
}

static tutti_status check_cluster(const tutti_cluster *cluster)
{
    if (cluster->hosts < 1 || cluster->host_ranks < 1 || cluster->host_ranks > TUTTI_MAX_HOST_RANKS ||
        cluster->hosts > TUTTI_MAX_RANKS / cluster->host_ranks)
        return fail(TUTTI_ERR_ARGUMENT, "%d hosts of %d ranks are outside the limits: 1 to %d ranks a host, %d in all",
                    cluster->hosts, cluster->host_ranks, TUTTI_MAX_HOST_RANKS, TUTTI_MAX_RANKS);
    if (!isfinite(cluster->latency) || !isfinite(cluster->bandwidth) || cluster->latency < 0 || cluster->bandwidth < 0)
        return fail(TUTTI_ERR_ARGUMENT, "latency and bandwidth must be finite, and 0 or more");
    return TUTTI_OK;
}

static tutti_plan plan_of(struct choice choice, const struct problem *problem)
{
    return (tutti_plan){settings_algorithm_names[choice.method->algorithm], choice.method->title,
                        choice.leaders ? choice.leaders : problem->placement.most, choice_segments(&choice, problem),
                        choice.seconds};
}

tutti_status tutti_plan_each(tutti_cluster *cluster, const char *operation, size_t bytes,
                             void (*visit)(const tutti_plan *plan, void *context), void *context)
{
    if (!cluster || !operation || !visit)
        return fail(TUTTI_ERR_ARGUMENT, "the cluster, the operation and the visitor must not be NULL");
    if (bytes > PTRDIFF_MAX)
        return fail(TUTTI_ERR_ARGUMENT, "no buffer has %zu bytes", bytes);
    struct call call = {.type = TUTTI_FLOAT32,
                        .reducer = {TUTTI_SUM, .commutative = true, .operand_bytes = sizeof(float)}};
    struct settings with;
    if (find_kind(operation, &call.kind) != TUTTI_OK || check_cluster(cluster) != TUTTI_OK)
        return TUTTI_ERR_ARGUMENT;
    if (settings_read(&with, false) != TUTTI_OK)
        return TUTTI_ERR_SETTING;

    struct placement placement = {cluster->hosts * cluster->host_ranks, cluster->hosts, cluster->host_ranks,
                                  cluster->host_ranks, .gbits = nic_rates_gbits(nic_rates_of_host(&with))};
    with.latency = cluster->latency = cluster->latency ? cluster->latency : link_latency(&placement, &with);
    with.bandwidth = cluster->bandwidth = cluster->bandwidth ? cluster->bandwidth : link_bandwidth(&placement, &with);
    if (!kind_is(call.kind, REDUCTIONS))
        call.reducer = NO_REDUCER;
    call.send.bytes = call.recv.bytes = kind_has_blocks(call.kind) ? divide_up(bytes, placement.ranks) : bytes;
    struct problem problem = problem_of(&call, placement, &with);
    if (placement.hosts == 1) {
        visit(&(tutti_plan){"shm", "shared memory", 0, 1, host_seconds(&problem)}, context);
        return TUTTI_OK;
    }
    struct choice best = choice_best(&problem, &with);
    tutti_plan plan = plan_of(best, &problem);
    visit(&plan, context);
    for (const struct method *method = methods; method->title; method++) {
        struct choice other = choice_with(method, &problem, &with);
        if (other.method && other.method != best.method) {
            plan = plan_of(other, &problem);
            visit(&plan, context);
        }
    }
    return TUTTI_OK;
}
