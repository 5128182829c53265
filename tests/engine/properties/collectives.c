/* One round of collectives, on several communicators at once. Each rank picks its own way to start and end them. */
#include "properties.h"

#include <fenv.h>

enum style { BLOCKING, MIXED, REQUESTS, GROUP, GROUP_REQUEST };

struct part {
    struct call *call; /* NULL if the rank is not in the team */
    int team;
    tutti_request *request;
    uint64_t digest;
};

/* Starts one rank's calls. With `first_team`, it goes team by team from that one on, and not in the common order. */
static void start_calls(struct part *parts, int count, enum style style, const int *first_team, uint64_t *random)
{
    for (int pass = 0; pass < (first_team ? TEAMS : 1); pass++)
        for (struct part *part = parts; part < parts + count; part++) {
            if (!part->call || (first_team && part->team != (*first_team + pass) % TEAMS))
                continue;
            bool request = style == REQUESTS || (style == MIXED && draw(random, 2));
            call_start(part->call, request ? &part->request : NULL);
            if (style < GROUP && draw(random, 2))
                call_release_op(part->call);
        }
}

static void run_calls(const struct driver *driver, struct part *parts, int calls, uint64_t random)
{
    bool own_order = draw(&random, 4) == 0;
    random = hash(random, driver->teams[0][0].rank);
    enum style least = own_order || driver->rank_count > 1 ? REQUESTS : BLOCKING;
    enum style style = least + draw(&random, GROUP_REQUEST + 1 - least);
    int rounding = draw(&random, 4) ? FE_TONEAREST : FE_UPWARD, total = driver->rank_count * calls;
    int *order = allocate(total, sizeof *order);

    fesetround(rounding);
    if (style >= GROUP)
        OK(tutti_group_start());
    shuffle(&random, order, driver->rank_count);
    for (int i = 0; i < driver->rank_count; i++) {
        int first_team = (int)draw(&random, TEAMS);
        start_calls(parts + order[i] * calls, calls, style, own_order ? &first_team : NULL, &random);
    }
    tutti_request *group = NULL;
    if (style >= GROUP)
        OK(tutti_group_end(style == GROUP_REQUEST ? &group : NULL));
    complete(&random, group);
    shuffle(&random, order, total);
    for (int i = 0; i < total; i++)
        if (parts[order[i]].request) {
            call_describe(parts[order[i]].call);
            complete(&random, parts[order[i]].request);
        }
    CHECK(fegetround() == rounding);
    fesetround(FE_TONEAREST);
    free(order);
}

/* Where the reference cannot give a result's bits, they must still be the same on all ranks. */
static void compare_digests(struct driver *driver, const struct part *parts, int calls)
{
    uint64_t(*largest)[2] = allocate((size_t)driver->rank_count * calls, sizeof *largest);
    OK(tutti_group_start());
    for (int i = 0; i < driver->rank_count * calls; i++) {
        largest[i][0] = parts[i].digest;
        largest[i][1] = ~parts[i].digest;
        if (parts[i].call)
            OK(tutti_allreduce(driver->teams[i / calls][parts[i].team].comm, largest[i], largest[i], 2, TUTTI_UINT64,
                               TUTTI_MAX, NULL));
    }
    OK(tutti_group_end(NULL));
    for (int i = 0; i < driver->rank_count * calls; i++) {
        if (largest[i][0] != ~largest[i][1])
            fail("the ranks got different bits from this round's call at place %d", i % calls);
        driver->digest = hash(driver->digest, parts[i].digest);
    }
    free(largest);
}

void run_collectives(struct driver *driver, uint64_t random, size_t first_number, int calls)
{
    size_t max_bytes = calls > 8 && options.max_bytes > 256 * KIB ? 256 * KIB : options.max_bytes;
    struct part *parts = allocate((size_t)driver->rank_count * calls, sizeof *parts);
    for (int call = 0; call < calls; call++) {
        int team = (int)(draw(&random, 2) ? 0 : draw(&random, TEAMS));
        for (int rank = 0; rank < driver->rank_count; rank++) {
            struct part *part = &parts[rank * calls + call];
            part->team = team;
            if (driver->teams[rank][team].comm)
                part->call = call_prepare(&driver->teams[rank][team], driver->round, first_number + call, max_bytes);
        }
    }
    run_calls(driver, parts, calls, random);
    for (int i = 0; i < driver->rank_count * calls; i++)
        if (parts[i].call)
            parts[i].digest = call_check_and_free(parts[i].call);
    if (options.any_order)
        compare_digests(driver, parts, calls);
    free(parts);
}
