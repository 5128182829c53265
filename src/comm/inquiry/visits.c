#include "comm/inquiry/visits.h"

#include "comm/engine.h"
#include "comm/inquiry/survey.h"
#include "comm/inquiry/testimony.h"
#include "watch/jobs.h"
#include "watch/monitor.h"

#include <math.h>
#include <string.h>

/* ---- From outside ---- */

enum { MOST_VISITS = 16 };

/* Those who wait for a survey. */
static struct visit {
    struct survey *survey;
    struct monitor_address visitor;
} visits[MOST_VISITS];

static void end_visit(void *owner, struct picture *picture)
{
    struct visit *visit = owner;
    visit->survey = NULL;
    monitor_answer(&visit->visitor, picture);
}

static void on_request(const struct monitor_request *request, struct monitor_address *visitor)
{
    tutti_comm *comm = comm_find(request->serial);
    struct visit *visit = visits;
    while (visit < visits + MOST_VISITS && visit->survey)
        visit++;
    if (comm && comm->standings && visit < visits + MOST_VISITS) {
        visit->visitor = *visitor;
        visit->survey = survey_start(comm, &request->query, SURVEY_CURIOSITY, fmax(0, fmin(request->patience, 10)),
                                     end_visit, visit);
        return;
    }
    struct picture own = {0};
    picture_add(&own, report_create(&request->query));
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
        survey_cancel(visit->survey);
    memset(visits, 0, sizeof visits);
    monitor_close();
}

/* ---- From inside ---- */

struct outcome {
    struct picture picture;
    bool has_come;
};

static void hand_over(void *owner, struct picture *picture)
{
    *(struct outcome *)owner = (struct outcome){*picture, true};
    bell_ring(own_bell);
}

tutti_status tutti_comm_write_trace(tutti_comm *comm, const char *path)
{
    if (!comm || comm->is_inherited || !comm->is_made)
        return comm_explain(comm, "comm");
    if (!path)
        return fail(TUTTI_ERR_ARGUMENT, "path is NULL");
    struct outcome outcome = {0};
    struct waiter waiter = {0};
    struct query query = {.depth = JOURNAL_DEPTH, .most_posts = MOST_POSTS};
    engine_lock();
    bool has_started = survey_start(comm, &query, SURVEY_CURIOSITY, SURVEY_SECONDS, hand_over, &outcome);
    while (has_started && !outcome.has_come) {
        engine_unlock();
        engine_pause(&waiter, engine_progress(), INFINITY);
        engine_lock();
    }
    engine_unlock();
    waiter_reset(&waiter);
    if (!has_started)
        return fail(TUTTI_ERR_MEMORY, "no memory for %d ranks", comm->team.size);
    tutti_status status = picture_write_trace(&outcome.picture, path);
    picture_free(&outcome.picture);
    return status;
}
