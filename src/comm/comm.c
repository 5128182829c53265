/* A communicator's life once it is made. */
#include "base/settings.h"
#include "coll/host/host.h"
#include "coll/schedule/schedule.h"
#include "comm/create.h"
#include "comm/devices.h"
#include "link/peer.h"

#include <stdio.h>
#include <stdlib.h>

struct list all_comms = LIST_EMPTY(all_comms);
static uint32_t last_serial;

tutti_status comm_create(tutti_comm **created, tutti_comm *parent)
{
    tutti_status status = engine_enter();
    if (status != TUTTI_OK)
        return status;
    tutti_comm *comm = aligned_alloc(LINE_PAIR, round_up(sizeof *comm, LINE_PAIR));
    engine_lock();
    if (comm)
        *comm = (tutti_comm){.team.name = comm->name, .status = TUTTI_PENDING, .rank = -1, .size = -1, .references = 1};
    if (!comm || !mailbox_open(&comm->team.mailbox)) {
        engine_unlock();
        free(comm);
        engine_leave(true);
        return fail(TUTTI_ERR_MEMORY, "no memory for another communicator");
    }
    struct list *lists[] = {&comm->queue, &comm->in_queued, &comm->in_noticed, &comm->proposals};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    list_append(&all_comms, &comm->in_all);
    comm->serial = last_serial = last_serial % UINT32_MAX + 1;
    comm->timeout = parent ? parent->timeout : settings.timeout;
    if (parent)
        text_append(comm->name, sizeof comm->name, "%s.%llu", parent->name, (unsigned long long)++parent->children);
    else
        text_append(comm->name, sizeof comm->name, "unnamed");
    engine_unlock();
    *created = comm;
    return TUTTI_OK;
}

void comm_release(tutti_comm *comm)
{
    if (likely(atomic_fetch_sub_explicit(&comm->references, 1, memory_order_acq_rel) > 1) || comm->is_inherited)
        return;
    struct team *team = &comm->team;
    bool in_haste = comm->ends_in_haste;
    engine_lock();
    if (comm->seat)
        host_leave(team, comm->seat);
    for (int rank = 0; team->members && rank < team->size; rank++)
        peer_release(team->members[rank].address.peer);
    creations_review();
    engine_unlock();
    schedule_team_destroy(team->schedule);
    proxy_free(comm->proxy);
    for (int rank = 0; comm->members && rank < team->size; rank++)
        free(comm->members[rank].final_report);
    free(team->members);
    free(comm->members);
    free(comm->loss_text);
    free(comm->refusal);
    free(comm->verdict);
    free(comm);
    engine_leave(in_haste);
}

tutti_comm *comm_find(uint32_t serial)
{
    list_for_each(tutti_comm, comm, &all_comms, in_all)
        if (comm->serial == serial)
            return comm;
    return NULL;
}

void comms_disinherit(void)
{
    list_for_each(tutti_comm, comm, &all_comms, in_all) {
        snprintf(comm->cause, sizeof comm->cause, "\"%s\" belongs to the process that this one was forked from",
                 comm->name);
        comm->status = TUTTI_ERR_USAGE;
        comm->is_open = false;
        comm->is_inherited = true;
    }
    list_init(&all_comms);
}

tutti_status comm_explain(tutti_comm *comm, const char *argument)
{
    if (!comm)
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", argument);
    if (comm_has_failed(comm))
        return comm_error(comm);
    return fail(TUTTI_ERR_USAGE, "%s %s", argument, comm->is_made ? "has been finalized" : "is still being made");
}

int comm_flush(tutti_comm *comm)
{
    int unconfirmed = NOBODY;
    for (int rank = 0; comm->members && rank < comm->team.size; rank++)
        unconfirmed = peer_flush(comm->team.members[rank].address.peer) ? unconfirmed : rank;
    return unconfirmed;
}

bool comm_is_busy(const tutti_comm *comm)
{
    return !list_is_empty(&comm->queue) || load_relaxed(&comm->is_claimed) ||
           !list_is_empty(&comm->team.mailbox.posted) || !list_is_empty(&comm->team.mailbox.moving);
}

/* Needs the engine's lock. */
static void end_by(tutti_comm *comm, const char *deed, const char *reason, bool everywhere)
{
    char cause[ERROR_BYTES] = "";
    if (comm->rank >= 0)
        text_append(cause, sizeof cause, "rank %d ", comm->rank);
    text_append(cause, sizeof cause, "(host %s, pid %d) %s \"%s\"%s%s", own_info.host, own_info.pid, deed, comm->name,
                reason ? ": " : "", reason ? reason : "");
    if (everywhere)
        comm_fail_everywhere(comm, TUTTI_ERR_ABORTED, cause);
    else
        comm_fail(comm, TUTTI_ERR_ABORTED, cause);
}

struct parting {
    tutti_comm *comm;
    double start, noted;
    uint32_t witness; /* the serial of a communicator that has its wait on record */
};

/* Others may be waiting for this rank elsewhere, and must not blame it. */
static void note_parting(struct parting *parting, const struct peer *awaited)
{
    list_for_each(tutti_comm, other, &all_comms, in_all) {
        for (int rank = 0; other->is_made && other->members && rank < other->team.size; rank++) {
            if (other->team.members[rank].address.peer != awaited)
                continue;
            struct wait wait = {parting->noted - parting->start, .verb = "destroy", .awaited = rank};
            diagnosis_note_wait(other, WAIT_CREATION, parting, &wait);
            parting->witness = other->serial;
            return;
        }
    }
}

static bool has_parted(void *context)
{
    static const double note_seconds = 0.1;
    struct parting *parting = context;
    int rank = comm_flush(parting->comm);
    double now = rank == NOBODY ? 0 : clock_now();
    if (!parting->start)
        parting->start = parting->noted = now;
    if (now > parting->noted + note_seconds) {
        parting->noted = now;
        note_parting(parting, parting->comm->team.members[rank].address.peer);
    }
    return rank == NOBODY;
}

static void part(tutti_comm *comm)
{
    struct parting parting = {comm};
    engine_flush(has_parted, &parting, comm->ends_in_haste);
    if (!parting.witness)
        return;
    engine_lock();
    tutti_comm *witness = comm_find(parting.witness);
    if (witness)
        diagnosis_forget_wait(witness, WAIT_CREATION, &parting);
    engine_unlock();
}

tutti_status tutti_comm_destroy(tutti_comm *comm)
{
    if (!comm || comm->is_inherited)
        return TUTTI_OK;
    bool was_busy = device_prepare_detach(comm);
    engine_lock();
    was_busy |= comm->creation || comm_is_busy(comm);
    comm->ends_in_haste = was_busy || comm_has_failed(comm);
    if (!comm->ends_in_haste)
        comm_leave_last_words(comm);
    end_by(comm, "destroyed", was_busy ? "it had operations pending" : NULL, was_busy);
    agreements_close(comm);
    diagnosis_close(comm);
    mailbox_close(&comm->team.mailbox);
    list_remove(&comm->in_noticed);
    list_remove(&comm->in_all);
    comm->is_closed = true;
    engine_unlock();
    queue_drain(comm);
    device_detach(comm);
    part(comm);
    comm_release(comm);
    return TUTTI_OK;
}

static tutti_status check_own(tutti_comm *comm)
{
    return comm && !comm->is_inherited ? TUTTI_OK : comm_explain(comm, "comm");
}

tutti_status tutti_comm_abort(tutti_comm *comm, const char *reason)
{
    tutti_status status = check_own(comm);
    if (status != TUTTI_OK)
        return status;
    engine_lock();
    end_by(comm, "aborted", reason, true);
    engine_unlock();
    return TUTTI_OK;
}

tutti_status tutti_comm_revoke(tutti_comm *comm)
{
    tutti_status status = check_own(comm);
    if (status != TUTTI_OK)
        return status;
    engine_lock();
    comm->is_revoked = comm->is_made;
    end_by(comm, "revoked", NULL, false);
    engine_unlock();
    return TUTTI_OK;
}

tutti_status tutti_comm_finalize(tutti_comm *comm, tutti_request **request)
{
    tutti_request finalize;
    if (request)
        *request = NULL;
    if (!comm || !comm->is_open)
        return refuse(comm_explain(comm, "comm"));
    request_init(&finalize, REQUEST_FINALIZE, comm);
    finalize.number = 0;
    finalize.transfer = (struct transfer){.rank = NOBODY, .status = TUTTI_OK};
    return request_submit(&finalize, request);
}

int tutti_comm_rank(const tutti_comm *comm)
{
    return comm ? load_relaxed(&comm->rank) : -1;
}

int tutti_comm_size(const tutti_comm *comm)
{
    return comm ? load_relaxed(&comm->size) : -1;
}

int tutti_comm_host(const tutti_comm *comm, int rank)
{
    bool exists = comm && comm->is_made && rank >= 0 && rank < comm->team.size;
    return exists ? comm->team.members[rank].host : -1;
}

tutti_status tutti_comm_status(tutti_comm *comm)
{
    if (!comm)
        return comm_explain(comm, "comm");
    if (comm->proxy && !comm_has_failed(comm))
        proxy_check_peers(comm->proxy);
    tutti_status status = load_acquire(&comm->status);
    return status > TUTTI_PENDING ? comm_error(comm) : status;
}

int tutti_comm_lost(tutti_comm *comm, int *ranks, int capacity)
{
    int count = 0;
    engine_lock();
    for (int rank = 0; comm && comm->members && rank < comm->team.size; rank++)
        if (comm->members[rank].is_lost && count++ < capacity && ranks)
            ranks[count - 1] = rank;
    engine_unlock();
    return count;
}

tutti_status tutti_comm_set_name(tutti_comm *comm, const char *name)
{
    if (!comm || !name)
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", comm ? "name" : "comm");
    engine_lock();
    snprintf(comm->name, sizeof comm->name, "%s", name);
    engine_unlock();
    return TUTTI_OK;
}

tutti_status tutti_comm_set_timeout(tutti_comm *comm, double seconds)
{
    if (!comm)
        return comm_explain(comm, "comm");
    if (!(seconds >= 0))
        return fail(TUTTI_ERR_ARGUMENT, "seconds is %g, but must be 0 or more", seconds);
    engine_lock();
    comm->timeout = seconds;
    engine_unlock();
    return TUTTI_OK;
}
