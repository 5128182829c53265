#include "comm/inquiry/status.h"

#include "comm/create.h"
#include "diag/counters.h"
#include "link/peer.h"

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
    if (!comm->members)
        return;
    char comm_id[16], own[16], other[16];
    snprintf(comm_id, sizeof comm_id, "%08" PRIx32, (uint32_t)comm->comm_id);
    snprintf(own, sizeof own, "%d", comm->team.rank);
    const char *const *owner = LABELS("comm", comm->name, "comm_id", comm_id, "rank", own);
    double collective_bytes = 0;
    for (unsigned kind = 0; kind < RECORD_KINDS; kind++) {
        const struct call_count *count = &comm->recorder.counts[kind];
        double calls = (double)load_relaxed(&count->calls);
        double bytes = (double)load_relaxed(&count->bytes) * (double)record_blocks(kind, comm->team.size);
        if (calls == 0)
            continue;
        counter_write(stream, COUNTER_CALLS, calls, owner, LABELS("operation", record_name(kind)));
        counter_write(stream, COUNTER_BYTES, bytes, owner, LABELS("operation", record_name(kind)));
        collective_bytes += kind == CALL_SEND || kind == CALL_RECV ? 0 : bytes;
    }
    if (collective_bytes > 0 && shares_memory(&comm->team))
        counter_write(stream, COUNTER_SHARED, collective_bytes, owner, LABELS("link", fifo_link.name));
    for (int rank = 0; rank < comm->team.size; rank++) {
        double seconds = load_relaxed(&comm->members[rank].awaited_seconds);
        if (seconds == 0)
            continue;
        snprintf(other, sizeof other, "%d", rank);
        counter_write(stream, COUNTER_WAITED, seconds, owner, LABELS("awaited", other));
    }
}

static bool is_wanted(tutti_comm *comm, const struct report_options *options, uint32_t *others)
{
    struct wait waits[WAIT_KINDS];
    if (options->subject && comm->comm_id == options->subject)
        return true;
    if (options->is_subject_alone || (comm_has_failed(comm) && !comm->comm_id))
        return false;
    if (diagnosis_read_waits(comm, waits))
        return true;
    return (comm->comm_id || comm->creation) && (*others)++ < options->max_idle_comms;
}

static void write_status(struct rank_status *status, tutti_comm *comm, const struct report_options *options,
                         FILE *records_stream)
{
    struct recorder *recorder = &comm->recorder;
    struct call_record records[RECORDER_DEPTH];
    *status = (struct rank_status){comm->comm_id, 0, comm->serial, comm->rank, comm->size, comm->status};
    status->is_ended_on_purpose = comm->is_revoked || comm->is_closed;
    status->finished = load_acquire(&recorder->finished);
    status->started = load_acquire(&recorder->collectives.started);
    diagnosis_read_waits(comm, status->waits);
    memcpy(status->name, comm->name, sizeof status->name);
    if (comm->creation && comm->creation->bootstrap)
        status->bootstrap = bootstrap_id_key(&comm->creation->own.id)->id;
    if (comm->creation)
        creation_describe(comm->creation, status->note, sizeof status->note);
    else if (comm_has_failed(comm))
        text_append(status->note, sizeof status->note, "%s", comm->cause);

    uint64_t last_message = UINT64_MAX;
    bool polls_back = options->around && comm->comm_id == options->subject && options->depth < RECORDER_DEPTH;
    status->last_collective =
        polls_back ? min_size(status->started, options->around + options->depth / 2) : status->started;
    status->collective_count = ring_read(&recorder->collectives, &status->last_collective, options->depth, records);
    fwrite(records, sizeof *records, status->collective_count, records_stream);
    status->message_count = ring_read(&recorder->messages, &last_message, options->depth, records);
    fwrite(records, sizeof *records, status->message_count, records_stream);
}

static void write_heading(struct report *report, uint32_t rank_count)
{
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    *report = (struct report){.id = process_id_of(&own_info), .now = clock_now(), .rank_count = rank_count};
    report->epoch = (double)wall.tv_sec + (double)wall.tv_nsec * 1e-9 - report->now;
    report->is_blocked = engine_has_sleeper();
    snprintf(report->program, sizeof report->program, "%s", program_invocation_short_name);
}

struct report *report_create(const struct report_options *options)
{
    size_t most = 0, tail_bytes = 0;
    uint32_t count = 0, others = 0;
    char *tail = NULL;
    list_for_each(tutti_comm, comm, &all_comms, in_all)
        most++;
    struct report *draft = malloc(sizeof *draft + most * sizeof *draft->ranks), *report = NULL;
    FILE *stream = draft ? open_memstream(&tail, &tail_bytes) : NULL;
    if (!stream) {
        free(draft);
        return NULL;
    }
    list_for_each(tutti_comm, comm, &all_comms, in_all)
        if (is_wanted(comm, options, &others))
            write_status(&draft->ranks[count++], comm, options, stream);
    if (options->has_counters) {
        list_for_each(tutti_comm, comm, &all_comms, in_all)
            write_counters(stream, comm);
        counters_write_links(stream);
    }
    size_t head_bytes = sizeof *draft + count * sizeof *draft->ranks;
    struct report *whole = fclose(stream) == 0 ? realloc(draft, head_bytes + tail_bytes) : NULL;
    if (whole) {
        write_heading(draft = whole, count);
        whole->other_query = diagnoses_find_rival(options->subject);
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
    struct report *report = has_any ? report_create(&(struct report_options){.has_counters = true}) : NULL;
    engine_unlock();
    if (report)
        counters_visit(report, visit, context);
    free(report);
    return report || !has_any ? TUTTI_OK : fail(TUTTI_ERR_MEMORY, "no memory for the counters");
}
