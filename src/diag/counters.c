#include "diag/internal.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define ROW(kind, name, help) {name, help},
static const tutti_counter kinds[] = {COUNTERS(ROW)};

/* Where counters go: into a report, or else into sums by kind. */
struct sink {
    FILE *stream;
    double *totals;
};

static void write_labels(FILE *stream, const char *const *labels)
{
    for (; labels && *labels; labels++)
        fwrite(*labels, 1, strlen(*labels) + 1, stream);
}

static void counter_write(const struct sink *sink, enum counter_kind kind, double value, const char *const *owner,
                          const char *const *labels)
{
    FILE *stream = sink->stream;
    if (!stream) {
        sink->totals[kind] += value;
        return;
    }
    fwrite(&value, sizeof value, 1, stream);
    fputc(kind, stream);
    write_labels(stream, owner);
    write_labels(stream, labels);
    fputc('\0', stream);
}

static bool shares_memory(const struct team *team)
{
    for (int rank = 0; rank < team->size; rank++)
        if (rank != team->rank && team->members[rank].host == team->members[team->rank].host)
            return true;
    return false;
}

static void write_comm(const struct sink *sink, const struct diag_comm *comm)
{
    if (!comm->members)
        return;
    const char *const *owner = LABELS("comm", comm->team->name, "comm_id", TEXT("%08" PRIx32, (uint32_t)comm->id),
                                      "rank", TEXT("%d", comm->team->rank));
    double collective_bytes = 0;
    for (unsigned kind = 0; kind < RECORD_KINDS; kind++) {
        const struct call_count *count = &comm->recorder.counts[kind];
        double calls = (double)load_relaxed(&count->calls);
        bool is_per_rank = kind >= CALL_REDUCE_SCATTER && kind <= CALL_ALLTOALL; /* the recorder counts one block */
        double bytes = (double)load_relaxed(&count->bytes) * (is_per_rank ? comm->team->size : 1);
        if (calls == 0)
            continue;
        counter_write(sink, COUNTER_CALLS, calls, owner, LABELS("operation", record_kind_name(kind)));
        counter_write(sink, COUNTER_BYTES, bytes, owner, LABELS("operation", record_kind_name(kind)));
        collective_bytes += kind == CALL_SEND || kind == CALL_RECV ? 0 : bytes;
    }
    if (collective_bytes > 0 && shares_memory(comm->team))
        counter_write(sink, COUNTER_SHARED, collective_bytes, owner, LABELS("link", "shm"));
    for (int rank = 0; rank < comm->team->size; rank++) {
        double seconds = load_relaxed(&comm->members[rank].awaited_seconds);
        if (seconds == 0)
            continue;
        counter_write(sink, COUNTER_WAITED, seconds, owner, LABELS("awaited", TEXT("%d", rank)));
    }
}

static void write_traffic(const struct traffic *traffic, void *sink)
{
    const char *const *of_peer = LABELS("peer_host", traffic->peer->host, "peer_pid", TEXT("%d", traffic->peer->pid));
    const char *const *of_rail =
        LABELS("link", traffic->link, "interface", traffic->interface, "far_end", traffic->far_end);
    if (!traffic->interface) {
        counter_write(sink, COUNTER_SENT, (double)traffic->sent, LABELS("link", traffic->link), of_peer);
        counter_write(sink, COUNTER_RECEIVED, (double)traffic->received, LABELS("link", traffic->link), of_peer);
        if (traffic->round_trips)
            counter_write(sink, COUNTER_ROUND_TRIPS, (double)traffic->round_trips, LABELS("link", traffic->link),
                          of_peer);
        return;
    }
    counter_write(sink, COUNTER_RAIL_SENT, (double)traffic->sent, of_rail, of_peer);
    counter_write(sink, COUNTER_RAIL_RECEIVED, (double)traffic->received, of_rail, of_peer);
    counter_write(sink, COUNTER_FAILURES, traffic->failures, of_rail, of_peer);
    counter_write(sink, COUNTER_RECOVERIES, traffic->failures - traffic->is_down, of_rail, of_peer);
}

static void write_nic(const char *link, const char *name, const struct nic_counts *counts, void *sink)
{
    const char *const *of_nic = LABELS("link", link, "nic", name);
    counter_write(sink, COUNTER_NIC_BYTES, (double)counts->bytes, of_nic, NULL);
    counter_write(sink, COUNTER_NIC_COPIED, (double)counts->copied_bytes, of_nic, NULL);
    counter_write(sink, COUNTER_NIC_REGISTRATIONS, (double)counts->registrations, of_nic, NULL);
    counter_write(sink, COUNTER_NIC_RESETS, (double)counts->resets, of_nic, NULL);
}

static void write_links(struct engine *engine, struct sink *sink)
{
    links_each_traffic(engine, write_traffic, sink);
    links_each_nic(engine, write_nic, sink);
}

static void write_all(struct engine *engine, struct sink *sink)
{
    list_for_each(struct diag_comm, comm, &engine->diag->comms, in_all)
        write_comm(sink, comm);
    write_links(engine, sink);
}

void counters_write(struct engine *engine, FILE *stream)
{
    write_all(engine, &(struct sink){stream});
}

/* ---- Totals ---- */

_Static_assert(COUNTER_KINDS <= COUNT_OF(((struct engine *)0)->ended_counters), "each kind has a sum");

void counters_end_comm(const struct diag_comm *comm)
{
    write_comm(&(struct sink){.totals = comm->team->engine->ended_counters}, comm);
}

void counters_end_links(struct engine *engine)
{
    write_links(engine, &(struct sink){.totals = engine->ended_counters});
}

void diag_end_traffic(const struct traffic *traffic, void *engine)
{
    write_traffic(traffic, &(struct sink){.totals = ((struct engine *)engine)->ended_counters});
}

tutti_status diag_counter_total(struct engine *engine, int index, tutti_counter *total)
{
    double totals[COUNTER_KINDS];
    if (index < 0 || index >= COUNTER_KINDS)
        return fail(TUTTI_ERR_ARGUMENT, "index is %d, but the counters are 0 to %d", index, COUNTER_KINDS - 1);
    memcpy(totals, engine->ended_counters, sizeof totals);
    if (engine->is_running)
        write_all(engine, &(struct sink){.totals = totals});
    *total = kinds[index];
    total->value = totals[index];
    return TUTTI_OK;
}

/* ---- Reading ---- */

/* Copies the string at *at and advances past it. False if it has no terminator before `end`. */
static bool read_text(const char **at, const char *end, char text[NAME_BYTES])
{
    const char *zero = memchr(*at, '\0', (size_t)(end - *at));
    if (!zero)
        return false;
    snprintf(text, NAME_BYTES, "%s", *at);
    text_sanitize(text);
    *at = zero + 1;
    return true;
}

void counters_visit(const struct report *report, counter_visitor *visit, void *context)
{
    char texts[TUTTI_MAX_LABELS][2][NAME_BYTES];
    const char *pid = TEXT("%d", report->id.pid);
    const char *at = report->counters, *end = (const char *)report + report->bytes;
    while (end - at > (ptrdiff_t)sizeof(double) && (unsigned char)at[sizeof(double)] < COUNTER_KINDS) {
        tutti_counter counter = kinds[(unsigned char)at[sizeof(double)]];
        memcpy(&counter.value, at, sizeof counter.value);
        at += sizeof(double) + 1;
        counter.labels[counter.label_count++] = (tutti_label){"host", report->id.host};
        counter.labels[counter.label_count++] = (tutti_label){"pid", pid};
        for (; at < end && *at; counter.label_count++) {
            int label = counter.label_count;
            if (label == TUTTI_MAX_LABELS || !read_text(&at, end, texts[label][0]) ||
                !read_text(&at, end, texts[label][1]))
                return;
            counter.labels[label] = (tutti_label){texts[label][0], texts[label][1]};
        }
        if (at++ == end || !isfinite(counter.value))
            return;
        visit(&counter, context);
    }
}
