#include "comm/inquiry/visits.h"

#include "comm/engine.h"
#include "comm/inquiry/query.h"
#include "comm/inquiry/status.h"
#include "diag/jobs.h"
#include "diag/monitor.h"

#include <math.h>
#include <string.h>

/* ---- From outside ---- */

enum { MOST_VISITS = 16 };

/* Those who wait for a status query. */
static struct visit {
    struct query *query;
    struct monitor_address visitor;
} visits[MOST_VISITS];

static void end_visit(void *owner, struct snapshot *snapshot)
{
    struct visit *visit = owner;
    visit->query = NULL;
    monitor_answer(&visit->visitor, snapshot);
}

static void on_request(const struct monitor_request *request, struct monitor_address *visitor)
{
    tutti_comm *comm = comm_find(request->serial);
    struct visit *visit = visits;
    while (visit < visits + MOST_VISITS && visit->query)
        visit++;
    if (comm && comm->members && visit < visits + MOST_VISITS) {
        visit->visitor = *visitor;
        visit->query = query_start(comm, &request->options, QUERY_CURIOSITY, fmax(0, fmin(request->timeout, 10)),
                                   end_visit, visit);
        return;
    }
    struct snapshot own = {0};
    snapshot_add(&own, report_create(&request->options));
    monitor_answer(visitor, &own);
}

tutti_status visits_open(void)
{
    memset(visits, 0, sizeof visits); /* a forked child has its parent's */
    return monitor_open(on_request);
}

void visits_close(void)
{
    for (struct visit *visit = visits; visit < visits + MOST_VISITS; visit++)
        query_cancel(visit->query);
    memset(visits, 0, sizeof visits);
    monitor_close();
}

/* ---- From inside ---- */

struct outcome {
    struct snapshot snapshot;
    bool has_come;
};

static void hand_over(void *owner, struct snapshot *snapshot)
{
    *(struct outcome *)owner = (struct outcome){*snapshot, true};
    wakeup_signal(own_wakeup);
}

tutti_status tutti_comm_write_trace(tutti_comm *comm, const char *path)
{
    if (!comm || comm->is_inherited || !comm->is_made)
        return comm_explain(comm, "comm");
    if (!path)
        return fail(TUTTI_ERR_ARGUMENT, "path is NULL");
    struct outcome outcome = {0};
    struct waiter waiter = {0};
    struct report_options options = {.depth = RECORDER_DEPTH, .max_idle_comms = MAX_IDLE_COMMS};
    engine_lock();
    bool has_started = query_start(comm, &options, QUERY_CURIOSITY, QUERY_SECONDS, hand_over, &outcome);
    while (has_started && !outcome.has_come) {
        engine_unlock();
        engine_pause(&waiter, engine_progress(), INFINITY);
        engine_lock();
    }
    engine_unlock();
    waiter_reset(&waiter);
    if (!has_started)
        return fail(TUTTI_ERR_MEMORY, "no memory for %d ranks", comm->team.size);
    tutti_status status = snapshot_write_trace(&outcome.snapshot, path);
    snapshot_free(&outcome.snapshot);
    return status;
}
