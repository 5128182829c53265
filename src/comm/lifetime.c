/* Allocating a communicator, and destroying it. */
#include "coll/coll.h"
#include "comm/create.h"
#include "comm/device/attached.h"
#include "comm/exclusion.h"
#include "comm/suspicion.h"

#include <math.h>
#include <stdlib.h>

static void fail_after_diagnosis(struct diag_comm *diag, tutti_status status, const char *cause)
{
    tutti_comm *comm = container_of(diag, tutti_comm, diag);
    if (status == TUTTI_ERR_MISMATCH && diag->may_diverge) /* the other call has come before the news of the loss */
        collectives_fail_everywhere(comm, TEXT("\"%s\": %s", comm->name, LOSS_TEXT(diag, comm->first_lost)));
    else
        comm_fail_everywhere(comm, status, cause);
    creations_review(comm->engine);
}

tutti_status comm_alloc(struct engine *engine, tutti_comm **allocated, tutti_comm *parent)
{
    tutti_status status = engine_enter(engine);
    if (status != TUTTI_OK)
        return status;
    if (!engine->only_observes) /* ncclGetUniqueId() may have started the engine before the device was set */
        devices_report_current(engine);
    tutti_comm *comm = aligned_alloc(LINE_PAIR, round_up(sizeof *comm, LINE_PAIR));
    if (comm)
        *comm = (tutti_comm){engine,
                             .team = {engine, .rank = -1, .size = -1, .name = comm->name},
                             .status = TUTTI_PENDING,
                             .rank = -1,
                             .size = -1,
                             .references = 1,
                             .first_lost = NOBODY,
                             .diag = {&comm->team, fail_after_diagnosis}};
    engine_lock(engine);
    if (!comm || !mailbox_open(engine, &comm->team.mailbox)) {
        engine_unlock(engine);
        free(comm);
        engine_leave(engine, true);
        return fail(TUTTI_ERR_MEMORY, "no memory for another communicator");
    }
    LISTS_INIT(&comm->queue, &comm->in_queued, &comm->in_events, &comm->all_series);
    list_append(&engine->comms, &comm->in_all);
    diag_comm_open(&comm->diag);
    comm->timeout = parent ? parent->timeout : engine->settings.timeout;
    comm->tolerates_losses = parent && parent->tolerates_losses;
    if (parent)
        text_append(comm->name, sizeof comm->name, "%s.%llu", parent->name, (unsigned long long)++parent->children);
    else
        text_append(comm->name, sizeof comm->name, "unnamed");
    engine_unlock(engine);
    *allocated = comm;
    return TUTTI_OK;
}

/* No later destroy or exit waits for the messages that `comm` has sent. */
static void abandon_messages(const tutti_comm *comm)
{
    for (int rank = 0; comm->members && rank < comm->team.size; rank++)
        if (team_used_peer(&comm->team, rank))
            link_abandon(team_address(&comm->team, rank));
}

void comm_abort(tutti_comm *comm, const char *verb, const char *reason, bool everywhere)
{
    const struct peer_info *self = comm->engine->self;
    char cause[ERROR_BYTES] = "";
    comm->is_told = true;
    if (comm->rank >= 0)
        text_append_rank(cause, comm->rank, team_global_rank(&comm->team, comm->rank), self->host, self->pid);
    else
        text_append(cause, sizeof cause, "(host %s, pid %d)", self->host, self->pid);
    text_append(cause, sizeof cause, " %s \"%s\"%s%s", verb, comm->name, reason ? ": " : "", reason ? reason : "");
    if (everywhere) {
        comm_fail_everywhere(comm, TUTTI_ERR_ABORTED, cause);
        abandon_messages(comm);
    } else {
        comm_fail(comm, TUTTI_ERR_ABORTED, cause);
    }
    creations_review(comm->engine);
}

/* The communicator has failed, so one drive ends all of its collectives, once no other thread is inside one and no NIC
 * uses their buffers. */
static bool is_drained(void *context)
{
    tutti_comm *comm = context;
    return !comm->team.mailbox.draining && queue_drive(comm, false) != PROGRESS_CONTENDED;
}

static bool has_no_cancels(void *mailbox)
{
    return !mailbox_is_cancelling(mailbox);
}

void comm_close(tutti_comm *comm, bool device_is_busy)
{
    engine_lock(comm->engine);
    if (mailbox_is_cancelling(&comm->team.mailbox)) { /* a cancel must not make a complete send fail the others */
        engine_unlock(comm->engine);
        engine_wait(comm->engine, POLL_LINKS, has_no_cancels, &comm->team.mailbox, linger_seconds(comm->is_hurried));
        engine_lock(comm->engine);
    }
    bool was_busy = device_is_busy || comm->creation || comm_is_busy(comm);
    comm->is_abortive = was_busy || comm_has_failed(comm);
    if (!comm->is_abortive)
        diag_send_final_report(&comm->diag);
    agree_close(comm);
    suspicion_close(comm);
    exclusion_close(comm);
    fault_close(comm);
    diag_comm_close(&comm->diag);
    comm_abort(comm, "destroyed", was_busy ? "it had operations pending" : NULL, was_busy);
    mailbox_close(&comm->team.mailbox);
    list_remove(&comm->in_events);
    list_remove(&comm->in_all);
    comm->is_closed = true;
    engine_unlock(comm->engine);
    engine_wait(comm->engine, POLL_LINKS, is_drained, comm, INFINITY);
}

struct flush {
    tutti_comm *comm;
    double start, noted;
};

static bool is_flushed(void *context)
{
    static const double note_seconds = 0.1;
    struct flush *flush = context;
    tutti_comm *comm = flush->comm;
    int rank = comm_flush(comm);
    if (rank != NOBODY && clock_now() > flush->noted + note_seconds) {
        flush->noted = clock_now();
        diag_note_destroy(comm->engine, flush, comm_peer(comm, rank), flush->noted - flush->start);
    }
    return rank == NOBODY;
}

void comm_linger(tutti_comm *comm)
{
    static const double hurried_seconds = 0.25; /* enough for a peer that runs to acknowledge the last operation */
    double now = clock_now();
    struct flush flush = {comm, now, now};
    engine_wait(comm->engine, POLL_LINKS, is_flushed, &flush,
                fmin(linger_seconds(comm->is_abortive), comm->is_hurried ? hurried_seconds : INFINITY));
    engine_lock(comm->engine);
    comm->is_abortive |= comm->is_hurried;
    if (comm->is_abortive)
        abandon_messages(comm);
    if (flush.noted > flush.start)
        diag_note_destroy(comm->engine, &flush, NULL, 0);
    engine_unlock(comm->engine);
}

static __attribute__((noinline)) void comm_free(tutti_comm *comm)
{
    struct engine *engine = comm->engine;
    struct team *team = &comm->team;
    bool is_abortive = comm->is_abortive;
    assert(comm->is_closed && !comm->creation && list_is_empty(&comm->queue));
    engine_lock(engine);
    shm_team_leave(team);
    for (int rank = 0; team->members && rank < team->size && team->members[rank].contact; rank++)
        contact_release(engine, team->members[rank].contact);
    creations_review(engine);
    engine_unlock(engine);
    if (comm->proxy)
        list_for_each(struct work, work, &comm->proxy->works, in_proxy)
            work_release(work);
    executor_destroy(team->executor);
    diag_comm_free(&comm->diag);
    free(comm->proxy);
    free(team->members);
    free(team->global_ranks.table);
    free(comm->members);
    free(comm->is_gone);
    free(comm->loss_text);
    free(comm->withdrawal_text);
    free(comm);
    engine_leave(engine, is_abortive);
}

SHORT_PATH void comm_release_and_unlock(tutti_comm *comm)
{
    struct engine *engine = comm->engine;
    bool is_last = --comm->references == 0;
    engine_unlock(engine);
    if (unlikely(is_last) && !comm->is_inherited)
        comm_free(comm);
}

void comm_release(tutti_comm *comm)
{
    engine_lock(comm->engine);
    comm_release_and_unlock(comm);
}
