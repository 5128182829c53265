#include "diag/internal.h"

#include <math.h>
#include <string.h>

static void write_labels(FILE *stream, const char *const *labels)
{
    for (; labels && *labels; labels++)
        fwrite(*labels, 1, strlen(*labels) + 1, stream);
}

void counter_write(FILE *stream, enum counter_kind kind, double value, const char *const *owner,
                   const char *const *labels)
{
    fwrite(&value, sizeof value, 1, stream);
    fputc(kind, stream);
    write_labels(stream, owner);
    write_labels(stream, labels);
    fputc('\0', stream);
}

void counters_write_traffic(const struct traffic *traffic, void *stream)
{
    const char *const *of_peer = LABELS("peer_host", traffic->peer->host, "peer_pid", TEXT("%d", traffic->peer->pid));
    const char *const *of_rail =
        LABELS("link", traffic->link, "interface", traffic->interface, "far_end", traffic->far_end);
    if (!traffic->interface) {
        counter_write(stream, COUNTER_SENT, (double)traffic->sent, LABELS("link", traffic->link), of_peer);
        counter_write(stream, COUNTER_RECEIVED, (double)traffic->received, LABELS("link", traffic->link), of_peer);
        if (traffic->round_trips)
            counter_write(stream, COUNTER_ROUND_TRIPS, (double)traffic->round_trips, LABELS("link", traffic->link),
                          of_peer);
        return;
    }
    counter_write(stream, COUNTER_RAIL_SENT, (double)traffic->sent, of_rail, of_peer);
    counter_write(stream, COUNTER_RAIL_RECEIVED, (double)traffic->received, of_rail, of_peer);
    counter_write(stream, COUNTER_FAILURES, traffic->failures, of_rail, of_peer);
    counter_write(stream, COUNTER_RECOVERIES, traffic->failures - traffic->is_down, of_rail, of_peer);
}

void counters_write_nic(const char *link, const char *name, const struct nic_counts *counts, void *stream)
{
    const char *const *of_nic = LABELS("link", link, "nic", name);
    counter_write(stream, COUNTER_NIC_BYTES, (double)counts->bytes, of_nic, NULL);
    counter_write(stream, COUNTER_NIC_COPIED, (double)counts->copied_bytes, of_nic, NULL);
    counter_write(stream, COUNTER_NIC_REGISTRATIONS, (double)counts->registrations, of_nic, NULL);
    counter_write(stream, COUNTER_NIC_RESETS, (double)counts->resets, of_nic, NULL);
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
#define ROW(kind, name, help) {name, help},
    static const tutti_counter kinds[] = {COUNTERS(ROW)};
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
