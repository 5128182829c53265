/* A process's part in another's status query: it answers, passes the query on, and relays the replies. */
#include "diag/reply.h"

#include "base/tree.h"

#include <stdlib.h>
#include <string.h>

enum { FULL_BATCH_BYTES = 8 << 20 };
static const double hold_seconds = 0.005; /* at each hop; well under a tick of query.c's, or a flood would seem stuck */

/* The replies that a rank holds back in a flood. */
struct reply_batch {
    struct diag_comm *comm;
    struct list in_all;
    struct timer timer;
    struct query_header header; /* as the query arrived */
    int unfinished;             /* the subtrees whose last reply is to come */
    char *replies;
    size_t bytes;
};

/* ---- Routing ---- */

void hop_send(struct diag_comm *comm, int rank, int kind, const struct query_header *header, const void *tail,
              size_t tail_bytes)
{
    size_t bytes = sizeof *header + tail_bytes;
    struct query_header *whole = bytes <= CONTROL_MAX_BYTES ? malloc(bytes) : NULL;
    if (!whole)
        return;
    *whole = *header;
    if (tail_bytes)
        memcpy(whole + 1, tail, tail_bytes);
    if (header->origin.purpose == QUERY_FAILURE) /* other queries must not fail a job by finding a rank gone */
        peer_connect(team_peer(comm->team, rank), false);
    link_send_notice(&comm->team->mailbox, team_address(comm->team, rank), kind, whole, bytes);
    free(whole);
}

struct diag_comm *hop_comm(struct engine *engine, struct hop hop, struct diag_comm *arrived_on)
{
    struct diag_comm *comm = hop.serial ? diag_comm_find(engine, hop.serial) : arrived_on;
    return comm && comm->members && hop.rank >= 0 && hop.rank < comm->team->size ? comm : NULL;
}

static void send_back(struct engine *engine, struct query_header header, const void *replies, size_t bytes)
{
    struct hop hop = header.back.hops[--header.back.length];
    struct diag_comm *comm = hop_comm(engine, hop, NULL);
    if (comm)
        hop_send(comm, hop.rank, CONTROL_REPORT, &header, replies, bytes);
}

/* ---- Replying ---- */

static void batch_send(struct reply_batch *batch)
{
    batch->header.is_last = batch->unfinished <= 0;
    if (batch->bytes)
        send_back(batch->comm->team->engine, batch->header, batch->replies, batch->bytes);
    free(batch->replies);
    batch->replies = NULL;
    batch->bytes = 0;
}

static void batch_end(struct reply_batch *batch)
{
    batch_send(batch);
    timer_cancel(&batch->timer);
    list_remove(&batch->in_all);
    free(batch);
}

/* A batch outlives its first message, so that the replies of a slow subtree still travel together. */
static void on_batch_due(struct timer *timer)
{
    struct reply_batch *batch = container_of(timer, struct reply_batch, timer);
    if (!batch->bytes) {
        batch_end(batch);
        return;
    }
    batch_send(batch);
    timer_set(timer->engine, timer, QUERY_SECONDS, on_batch_due);
}

/* All replies from a subtree have the same way back from here. */
static struct reply_batch *batch_find(struct engine *engine, const struct query_header *header)
{
    const struct hops *back = &header->back;
    list_for_each(struct reply_batch, batch, &engine->diag->batches, in_all)
        if (batch->header.query == header->query && batch->header.back.length == back->length &&
            !memcmp(batch->header.back.hops, back->hops, back->length * sizeof *back->hops))
            return batch;
    return NULL;
}

void replies_relay(struct engine *engine, struct query_header header, const void *replies, size_t bytes)
{
    struct reply_batch *batch = batch_find(engine, &header);
    if (batch && batch->bytes + bytes > FULL_BATCH_BYTES)
        batch_send(batch);
    char *all = batch ? realloc(batch->replies, batch->bytes + bytes) : NULL;
    if (!all) {
        header.is_last = false;
        send_back(engine, header, replies, bytes);
        return;
    }
    bool is_first = !batch->bytes;
    memcpy(all + batch->bytes, replies, bytes);
    batch->replies = all;
    batch->bytes += bytes;
    batch->unfinished -= header.is_last != 0;
    if (batch->unfinished <= 0)
        batch_end(batch);
    else if (is_first)
        timer_set(engine, &batch->timer, hold_seconds, on_batch_due);
}

/* This rank's own reply counts as one more subtree. */
static void batch_start(struct diag_comm *comm, const struct query_header *header, int subtrees)
{
    struct reply_batch *batch = malloc(sizeof *batch);
    if (!batch)
        return;
    *batch = (struct reply_batch){comm, .header = *header, .unfinished = subtrees + 1};
    list_append(&comm->team->engine->diag->batches, &batch->in_all);
    timer_set(comm->team->engine, &batch->timer, QUERY_SECONDS, on_batch_due);
}

void query_end_batches(struct diag_comm *comm)
{
    list_for_each(struct reply_batch, batch, &comm->team->engine->diag->batches, in_all)
        if (batch->comm == comm)
            batch_end(batch);
}

static void send_reply(struct engine *engine, const struct query_header *header, struct reply reply, const void *data)
{
    struct reply *whole = malloc(sizeof reply + reply.bytes);
    if (!whole)
        return;
    *whole = reply;
    memcpy(whole + 1, data, reply.bytes);
    replies_relay(engine, *header, whole, sizeof reply + reply.bytes);
    free(whole);
}

/* Ranks that have left sent their final reports only to connected peers, which may not include the query's origin. */
static void forward_final_reports(struct diag_comm *comm, int origin_rank)
{
    for (int rank = 0; rank < comm->team->size; rank++) {
        const struct report *report = comm->members[rank].final_report;
        if (report)
            link_send_notice(&comm->team->mailbox, team_address(comm->team, origin_rank), CONTROL_FINAL_REPORT, report,
                             report->bytes);
    }
}

static void flood(struct diag_comm *comm, const struct query_header *arrived)
{
    struct tree_node node = tree_node_of(comm->team->rank, comm->team->size, NULL);
    struct query_header header = *arrived;
    int subtrees = 0;
    header.out.length++;
    header.behind = comm->team->rank;
    for (int i = tree_neighbour_count(&node) - 1; i >= 0 && header.out.length <= MAX_HOPS; i--) {
        int rank = tree_neighbour(&node, i);
        if (rank == arrived->behind || member_is_gone(comm, rank))
            continue;
        header.target = (uint32_t)rank;
        header.out.hops[header.out.length - 1] = (struct hop){0, rank};
        hop_send(comm, rank, CONTROL_QUERY, &header, NULL, 0);
        subtrees++;
    }
    batch_start(comm, arrived, subtrees);
}

/* `header` is the one with which the query has arrived. */
static void send_stacks(struct engine *engine, const void *header, const struct report *stacks)
{
    uint32_t target = ((const struct query_header *)header)->target;
    send_reply(engine, header, (struct reply){target, (uint32_t)stacks->bytes, .has_stacks = true}, stacks);
}

void query_answer(struct diag_comm *comm, struct query_header header, int sender)
{
    struct reply reply = {header.target, .route = header.out};
    header.back.hops[header.back.length++] = (struct hop){comm->serial, sender};
    if (header.back.length == header.out.length) {
        bool is_flood = header.behind != NOBODY;
        if (is_flood)
            flood(comm, &header);
        struct report *report = report_create(comm->team->engine, &header.options);
        if (header.origin.purpose == QUERY_FAILURE && (header.out.length == 1 || is_flood) && header.origin.rank >= 0 &&
            header.origin.rank < comm->team->size)
            forward_final_reports(comm, header.origin.rank);
        header.is_last = is_flood;
        reply.bytes = report ? (uint32_t)report->bytes : 0;
        if (report)
            send_reply(comm->team->engine, &header, reply, report);
        free(report);
        header.is_last = false;
        stack_reader_start(comm->team->engine, &header.options.stacks, header.query, send_stacks, &header,
                           sizeof header);
        return;
    }
    struct hop next = header.out.hops[header.back.length];
    if (!(comm = hop_comm(comm->team->engine, next, comm)))
        return;
    if (member_is_gone(comm, next.rank)) {
        const char *ending = text_append_ending(EMPTY_TEXT, comm, next.rank);
        reply.is_gone = true;
        reply.is_lost = comm->members[next.rank].fate >= FATE_EXITED;
        reply.bytes = (uint32_t)strlen(ending);
        send_reply(comm->team->engine, &header, reply, ending);
    } else {
        hop_send(comm, next.rank, CONTROL_QUERY, &header, NULL, 0);
    }
}
