/* When to query the ranks, and which rank reports the result.
 *
 * Many ranks notice a fault at once, but one query is enough. So low ranks start first, a rank that has been queried
 * delays its own query, and where two queries overlap, the higher rank cancels. */
#include "diag/diagnosis.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

double diagnosis_start_delay(const struct diag_comm *comm)
{
    return fmin((comm->team->rank >> 3) * 1e-3, 0.2);
}

const struct rank_status *snapshot_find_own(const struct snapshot *snapshot, const struct diag_comm *comm)
{
    return snapshot_find(snapshot, &(struct rank_status){comm->id, .size = comm->team->size}, comm->team->rank);
}

bool diag_send_if_connected(const struct diag_comm *comm, int rank, int kind, const void *data, size_t bytes)
{
    const struct team *team = comm->team;
    bool sends = rank != team->rank && team_has_link(team, rank) && comm->members[rank].fate == FATE_PRESENT;
    if (sends)
        link_send_notice(&team->mailbox, team_address(team, rank), kind, data, bytes);
    return sends;
}

static void note_recent_query(struct recent_query recent[2], uint64_t subject, double now)
{
    if (recent[0].subject != subject)
        recent[1] = recent[0];
    recent[0] = (struct recent_query){subject, now + quiet_seconds};
}

void diagnosis_cancel_query(struct diagnosis *diagnosis)
{
    query_cancel(diagnosis->query);
    diagnosis->query = NULL;
}

/* The other ranks have been told that a stall is logged, so it must be, with or without its stacks. */
static void finding_drop(struct diagnosis *diagnosis)
{
    struct finding *finding = diagnosis->finding;
    if (!finding)
        return;
    if (!finding->is_failure)
        log_later(LOG_WARN, "%s", finding->text);
    query_cancel(finding->query);
    snapshot_free(&finding->snapshot);
    free(finding);
    diagnosis->finding = NULL;
}

void diagnosis_stop(struct diagnosis *diagnosis)
{
    diagnosis_cancel_query(diagnosis);
    finding_drop(diagnosis);
    timer_cancel(&diagnosis->timer);
    timer_cancel(&diagnosis->deadline);
}

void diagnosis_start_query(struct diag_comm *comm, enum query_purpose purpose, double timeout, query_handler *handler)
{
    struct engine *engine = comm->team->engine;
    struct diagnosis *diagnosis = &comm->diagnosis;
    struct report_options options = {.around = diagnosis->number, .depth = RECORDER_DEPTH, .max_idle_comms = 8};
    diagnosis_cancel_query(diagnosis);
    diagnosis->purpose = purpose;
    diagnosis->queried_at[purpose] = clock_now();
    if (purpose != QUERY_FAILURE)
        note_recent_query(engine->diag->recent, comm->id, clock_now());
    diagnosis->query = query_start(comm, &options, purpose, timeout, handler, comm);
}

void diag_set_note(struct diag_comm *comm, const char *text)
{
    snprintf(comm->note, sizeof comm->note, "%.*s", ERROR_BYTES - 1, text);
    text_sanitize(comm->note);
}

bool finding_ask_for_stacks(struct diag_comm *comm, struct finding found, query_handler *handler)
{
    struct report_options options = {.stacks.may_stop = found.is_failure && !comm->is_observed};
    finding_drop(&comm->diagnosis);
    struct finding *finding =
        suspects_request(&found.suspects, &found.snapshot, &options.stacks) ? malloc(sizeof *finding) : NULL;
    if (!finding || !(found.query = query_start(comm, &options, QUERY_USER, QUERY_SECONDS, handler, comm))) {
        free(finding);
        return false;
    }
    *finding = found;
    comm->diagnosis.finding = finding;
    return true;
}

struct finding *finding_take(struct diag_comm *comm)
{
    struct finding *finding = comm->diagnosis.finding;
    comm->diagnosis.finding = NULL;
    finding->query = NULL; /* it has ended */
    return finding;
}

/* A stall may span communicators, so a stall query delays those of all of them. */
void diagnosis_yield_to(struct engine *engine, const struct query_origin *origin)
{
    double now = clock_now();
    bool is_failure = origin->purpose == QUERY_FAILURE;
    if (!is_failure)
        note_recent_query(engine->diag->recent, origin->subject, now);
    list_for_each(struct diag_comm, comm, &engine->diag->comms, in_all) {
        struct diagnosis *diagnosis = &comm->diagnosis;
        bool is_subject = comm->id == origin->subject;
        bool yields = is_subject ? origin->rank < comm->team->rank : origin->subject < comm->id;
        if (is_failure && !is_subject)
            continue;
        if (diagnosis->query && yields && is_failure == (diagnosis->purpose == QUERY_FAILURE)) {
            diagnosis_cancel_query(diagnosis);
            diagnosis->queried_at[diagnosis->purpose] = 0;
        }
        if (is_failure && yields)
            diagnosis->is_reporter = false;
        if (!is_failure)
            diagnosis->quiet_until = fmax(diagnosis->quiet_until, now + quiet_seconds);
        if (is_subject)
            diagnosis->queried_at[origin->purpose] = now;
    }
}
