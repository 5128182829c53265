#include "comm/inquiry/testimony.h"

#include "comm/making.h"
#include "link/peer.h"
#include "watch/counters.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static bool shares_memory(const struct team *team)
{
    for (int rank = 0; rank < team->size; rank++)
        if (rank != team->rank && team->members[rank].host == team->members[team->rank].host)
            return true;
    return false;
}

static void write_counters(FILE *stream, const tutti_comm *comm)
{
    if (!comm->standings)
        return;
    char identity[16], own[16], other[16];
    snprintf(identity, sizeof identity, "%08" PRIx32, (uint32_t)comm->identity);
    snprintf(own, sizeof own, "%d", comm->team.rank);
    const char *const *owner = LABELS("comm", comm->name, "comm_id", identity, "rank", own);
    double collective_bytes = 0;
    for (unsigned kind = 0; kind < ACT_KINDS; kind++) {
        const struct tally *tally = &comm->journal.tallies[kind];
        double calls = (double)load_relaxed(&tally->calls);
        double bytes = (double)load_relaxed(&tally->bytes) * (double)act_blocks(kind, comm->team.size);
        if (calls == 0)
            continue;
        counter_write(stream, COUNTER_CALLS, calls, owner, LABELS("operation", act_name(kind)));
        counter_write(stream, COUNTER_BYTES, bytes, owner, LABELS("operation", act_name(kind)));
        collective_bytes += kind == CALL_SEND || kind == CALL_RECV ? 0 : bytes;
    }
    if (collective_bytes > 0 && shares_memory(&comm->team))
        counter_write(stream, COUNTER_SHARED, collective_bytes, owner, LABELS("link", lane_link.name));
    for (int rank = 0; rank < comm->team.size; rank++) {
        double seconds = load_relaxed(&comm->standings[rank].awaited_seconds);
        if (seconds == 0)
            continue;
        snprintf(other, sizeof other, "%d", rank);
        counter_write(stream, COUNTER_WAITED, seconds, owner, LABELS("awaited", other));
    }
}

static bool is_wanted(tutti_comm *comm, const struct query *query, uint32_t *others)
{
    struct wait waits[WAIT_KINDS];
    if (query->subject && comm->identity == query->subject)
        return true;
    if (query->is_subject_alone || (comm_has_failed(comm) && !comm->identity))
        return false;
    if (inquest_read_waits(comm, waits))
        return true;
    return (comm->identity || comm->making) && (*others)++ < query->most_posts;
}

static void write_post(struct post *post, tutti_comm *comm, const struct query *query, FILE *acts_stream)
{
    struct journal *journal = &comm->journal;
    struct act acts[JOURNAL_DEPTH];
    *post = (struct post){comm->identity, 0, comm->serial, comm->rank, comm->size, comm->status};
    post->is_ended_by_choice = comm->is_revoked || comm->is_closed;
    post->finished = load_acquire(&journal->finished);
    post->started = load_acquire(&journal->collectives.started);
    inquest_read_waits(comm, post->waits);
    memcpy(post->name, comm->name, sizeof post->name);
    if (comm->making && comm->making->meeting)
        post->meeting = meeting_id_key(&comm->making->own.id)->id;
    if (comm->making)
        making_describe(comm->making, post->note, sizeof post->note);
    else if (comm_has_failed(comm))
        text_append(post->note, sizeof post->note, "%s", comm->cause);

    uint64_t last_message = UINT64_MAX;
    bool looks_back = query->around && comm->identity == query->subject && query->depth < JOURNAL_DEPTH;
    post->last_collective = looks_back ? min_size(post->started, query->around + query->depth / 2) : post->started;
    post->collective_count = ring_read(&journal->collectives, &post->last_collective, query->depth, acts);
    fwrite(acts, sizeof *acts, post->collective_count, acts_stream);
    post->message_count = ring_read(&journal->messages, &last_message, query->depth, acts);
    fwrite(acts, sizeof *acts, post->message_count, acts_stream);
}

static void write_heading(struct report *report, uint32_t post_count)
{
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    *report = (struct report){.who = who_of(&own_card), .now = clock_now(), .post_count = post_count};
    report->epoch = (double)wall.tv_sec + (double)wall.tv_nsec * 1e-9 - report->now;
    report->is_blocked = engine_has_sleeper();
    snprintf(report->program, sizeof report->program, "%s", program_invocation_short_name);
}

struct report *report_create(const struct query *query)
{
    size_t most = 0, tail_bytes = 0;
    uint32_t count = 0, others = 0;
    char *tail = NULL;
    list_for_each(tutti_comm, comm, &all_comms, in_all)
        most++;
    struct report *draft = malloc(sizeof *draft + most * sizeof *draft->posts), *report = NULL;
    FILE *stream = draft ? open_memstream(&tail, &tail_bytes) : NULL;
    if (!stream) {
        free(draft);
        return NULL;
    }
    list_for_each(tutti_comm, comm, &all_comms, in_all)
        if (is_wanted(comm, query, &others))
            write_post(&draft->posts[count++], comm, query, stream);
    if (query->has_counters) {
        list_for_each(tutti_comm, comm, &all_comms, in_all)
            write_counters(stream, comm);
        counters_write_links(stream);
    }
    size_t head_bytes = sizeof *draft + count * sizeof *draft->posts;
    struct report *whole = fclose(stream) == 0 ? realloc(draft, head_bytes + tail_bytes) : NULL;
    if (whole) {
        write_heading(draft = whole, count);
        whole->rival = inquests_find_rival(query->subject);
        whole->bytes = head_bytes + tail_bytes;
        memcpy((char *)whole + head_bytes, tail, tail_bytes);
        report = report_accept(whole, whole->bytes);
    }
    free(draft);
    free(tail);
    return report;
}

tutti_status tutti_counters_each(counter_visitor *visit, void *context)
{
    if (!visit)
        return fail(TUTTI_ERR_ARGUMENT, "visit is NULL");
    engine_lock();
    bool has_any = !list_is_empty(&all_comms);
    struct report *report = has_any ? report_create(&(struct query){.has_counters = true}) : NULL;
    engine_unlock();
    if (report)
        counters_visit(report, visit, context);
    free(report);
    return report || !has_any ? TUTTI_OK : fail(TUTTI_ERR_MEMORY, "no memory for the counters");
}
