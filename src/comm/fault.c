/* A failure floods along whatever connections there are, which reach all ranks from the start. */
#include "comm/fault.h"

#include "comm/create.h"
#include "comm/inquiry/status.h"
#include "link/peer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_HEIRS = 64 }; /* of a rank's last words */

struct failure_control {
    int32_t status, lost; /* the second is a rank, or NOBODY */
    char text[ERROR_BYTES];
};

void text_append_member(char *text, size_t capacity, const tutti_comm *comm, int rank)
{
    const struct peer_info *info = &comm->team.members[rank].address.peer->info;
    text_append(text, capacity, "rank %d (host %s, pid %d)", rank, info->host, info->pid);
}

void text_append_fate(char *text, size_t capacity, const tutti_comm *comm, int rank)
{
    text_append_member(text, capacity, comm, rank);
    text_append_ending(text, capacity, comm, rank);
}

void text_append_ending(char *text, size_t capacity, const tutti_comm *comm, int rank)
{
    const struct peer *peer = comm->team.members[rank].address.peer;
    if (peer->state == PEER_UNREACHABLE)
        text_append(text, capacity, " cannot be reached from host %s: %s", own_info.host,
                    peer->loss_detail ? peer->loss_detail : "no memory");
    else if (peer->state == PEER_EXITED && !peer->link && peer->loss_detail)
        text_append(text, capacity, " exited, or is behind a firewall: %s", peer->loss_detail);
    else if (peer->state == PEER_EXITED)
        text_append(text, capacity, " exited");
    else
        text_append(text, capacity, "%s",
                    comm->members[rank].departure ? " has destroyed its communicator" : " is lost");
}

bool comm_has_lost_touch(const tutti_comm *comm, int rank)
{
    return comm->members[rank].departure || comm->members[rank].is_lost;
}

/* ---- Spreading the word ---- */

static void tell(tutti_comm *comm, struct mailbox_address to, enum control_kind kind, int lost, const char *text)
{
    struct failure_control control = {load_relaxed(&comm->status), lost, ""};
    text_append(control.text, sizeof control.text, "%s", text);
    link_send_control(&comm->team.mailbox, to, kind, &control,
                      offsetof(struct failure_control, text) + strlen(control.text) + 1);
}

/* A host's ranks are all connected, so an informant on this host has told them itself. */
static void flood(tutti_comm *comm, enum control_kind kind, int lost, const char *text, int informant)
{
    const struct team *team = &comm->team;
    for (int rank = 0; comm->members && rank < team->size; rank++) {
        const struct team_member *member = &team->members[rank];
        bool is_told = informant != NOBODY && (rank == informant || (team->members[informant].host == member->host &&
                                                                     team->members[team->rank].host == member->host));
        if (rank != team->rank && !is_told && member->address.peer->link && !comm->members[rank].departure)
            tell(comm, member->address, kind, lost, text);
    }
}

bool comm_fail(tutti_comm *comm, tutti_status status, const char *cause)
{
    if (comm_has_failed(comm))
        return false;
    snprintf(comm->cause, sizeof comm->cause, "%s", cause);
    text_sanitize(comm->cause);
    store_release(&comm->status, status); /* pairs with comm_has_failed() */
    store_release(&comm->is_open, false);
    mailbox_fail(&comm->team.mailbox, status);
    diagnosis_close(comm);
    for (int kind = WAIT_COLLECTIVE; kind <= WAIT_MESSAGE; kind++)
        comm->diagnosis.waits[kind].waiter = NULL;
    if (comm->creation)
        creation_end(comm->creation);
    wakeup_signal(own_wakeup);
    return true;
}

static void fail_and_flood(tutti_comm *comm, tutti_status status, const char *cause, int informant)
{
    if (comm_fail(comm, status, cause))
        flood(comm, CONTROL_FAILED, comm->lost_since ? comm->first_lost : NOBODY, comm->cause, informant);
}

void comm_fail_everywhere(tutti_comm *comm, tutti_status status, const char *cause)
{
    fail_and_flood(comm, status, cause, NOBODY);
}

static bool mark_lost(tutti_comm *comm, int rank, const char *text)
{
    if (comm->members[rank].is_lost || rank == comm->team.rank)
        return false;
    comm->members[rank].is_lost = true;
    if (rank == 0)
        agreement_pass_on_verdict(comm);
    if (!comm->lost_since) {
        comm->lost_since = clock_now();
        comm->first_lost = rank;
        comm->loss_text = strdup(text);
    }
    return true;
}

void comm_learn_loss(tutti_comm *comm, int rank, const char *text, int informant)
{
    if (mark_lost(comm, rank, text))
        flood(comm, CONTROL_LOST, rank, text, informant);
}

void comm_borrow_loss(tutti_comm *comm)
{
    list_for_each(tutti_comm, other, &all_comms, in_all) {
        for (int rank = 0; other->lost_since && !comm->lost_since && rank < comm->team.size; rank++) {
            if (comm->team.members[rank].address.peer != other->team.members[other->first_lost].address.peer)
                continue;
            char text[ERROR_BYTES] = "";
            text_append_fate(text, sizeof text, comm, rank);
            comm_learn_loss(comm, rank, text, NOBODY);
        }
    }
}

void comm_tell_failure(tutti_comm *comm, struct mailbox_address to)
{
    tell(comm, to, CONTROL_FAILED, comm->lost_since ? comm->first_lost : NOBODY, comm->cause);
}

void comm_take_failure(tutti_comm *comm, struct control_message *control, int sender)
{
    const struct failure_control *failure = (const void *)control->data;
    if (control->bytes <= offsetof(struct failure_control, text) || failure->lost < NOBODY ||
        failure->lost >= comm->team.size)
        return;
    control->data[control->bytes - 1] = '\0';
    if (control->kind == CONTROL_LOST && failure->lost != NOBODY)
        comm_learn_loss(comm, failure->lost, failure->text, sender);
    if (control->kind != CONTROL_FAILED || failure->status <= TUTTI_PENDING || failure->status > TUTTI_ERR_CANCELLED)
        return;
    if (failure->lost != NOBODY)
        mark_lost(comm, failure->lost, failure->text);
    fail_and_flood(comm, (tutti_status)failure->status, failure->text, sender);
}

/* ---- Last words ---- */

/* A call in which this rank has heard from all others has been compared with theirs, and so have all before it. */
void comm_leave_last_words(tutti_comm *comm)
{
    const struct team *team = &comm->team;
    struct call_record record;
    uint64_t last = UINT64_MAX;
    if (!ring_read(&comm->recorder.collectives, &last, 1, &record) || record_is_synchronizing(&record, team->rank))
        return;
    struct report *report =
        report_create(&(struct report_options){comm->comm_id, .depth = 16, .is_subject_alone = true});
    for (int i = 1, heirs = 0; report && i < team->size; i++) {
        int rank = (team->rank + i) % team->size;
        if (team->members[rank].address.peer->link && !comm_has_lost_touch(comm, rank) &&
            (rank == record.rank || heirs++ < MOST_HEIRS))
            link_send_control(&team->mailbox, team->members[rank].address, CONTROL_LAST_WORDS, report, report->bytes);
    }
    free(report);
}

void comm_take_last_words(tutti_comm *comm, const struct control_message *control)
{
    struct report *report = report_accept(control->data, control->bytes);
    const struct rank_status *status = report && report->rank_count ? report->ranks : NULL;
    if (status && status->comm_id == comm->comm_id && status->size == comm->team.size &&
        !comm->members[status->rank].final_report)
        comm->members[status->rank].final_report = report;
    else
        free(report);
}
