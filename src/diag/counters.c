#include "diag/counters.h"

#include "link/peer.h"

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

struct traffic {
    uint64_t sent, received;
    unsigned failures;
    bool is_down;
};

static bool shares_link(const struct rail *rail, const struct rail *other)
{
    return rail->transport == other->transport;
}

static bool shares_interface(const struct rail *rail, const struct rail *other)
{
    return shares_link(rail, other) && strcmp(rail->interface, other->interface) == 0;
}

/* Sums up the rails that are like this one, if it is the first of them. They are down if all are. */
static bool sum_up(const struct rail *first, bool (*is_alike)(const struct rail *, const struct rail *),
                   struct traffic *sum)
{
    bool is_reached = false;
    *sum = (struct traffic){.is_down = true};
    list_for_each(struct rail, rail, &first->peer->channel.rails, in_channel) {
        is_reached |= rail == first;
        if (!is_alike(first, rail))
            continue;
        if (!is_reached)
            return false;
        sum->sent += rail->sent;
        sum->received += rail->received;
        sum->failures = rail->failures > sum->failures ? rail->failures : sum->failures;
        sum->is_down &= rail->failures != rail->recoveries || !rail->connection;
    }
    return sum->sent || sum->received;
}

static void write_link(FILE *stream, const char *const *of_peer, const char *link, uint64_t sent, uint64_t received)
{
    counter_write(stream, COUNTER_SENT, (double)sent, LABELS("link", link), of_peer);
    counter_write(stream, COUNTER_RECEIVED, (double)received, LABELS("link", link), of_peer);
}

static void write_rails(FILE *stream, const struct peer *peer, const char *const *of_peer)
{
    struct traffic sum;
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel) {
        if (sum_up(rail, shares_link, &sum))
            write_link(stream, of_peer, rail->transport->name, sum.sent, sum.received);
        if (!sum_up(rail, shares_interface, &sum))
            continue;
        const char *const *of_rail =
            LABELS("link", rail->transport->name, "interface", rail->interface, "far_end", rail->far_end);
        counter_write(stream, COUNTER_RAIL_SENT, (double)sum.sent, of_rail, of_peer);
        counter_write(stream, COUNTER_RAIL_RECEIVED, (double)sum.received, of_rail, of_peer);
        counter_write(stream, COUNTER_FAILURES, sum.failures, of_rail, of_peer);
        counter_write(stream, COUNTER_RECOVERIES, sum.failures - sum.is_down, of_rail, of_peer);
    }
}

static void write_peer(const struct peer *peer, void *stream)
{
    char pid[16];
    snprintf(pid, sizeof pid, "%d", peer->info.pid);
    const char *const *of_peer = LABELS("peer_host", peer->info.host, "peer_pid", pid);
    if (!peer->arena)
        write_rails(stream, peer, of_peer);
    else if (peer->fifos.out.position || peer->fifos.in.position)
        write_link(stream, of_peer, fifo_link.name, peer->fifos.out.position, peer->fifos.in.position);
}

void counters_write_links(FILE *stream)
{
    peers_visit(write_peer, stream);
}

/* ---- Reading ---- */

/* Copies the next text, and tells whether there is a whole one. */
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
    char pid[16], texts[TUTTI_MAX_LABELS][2][NAME_BYTES];
    snprintf(pid, sizeof pid, "%d", report->id.pid);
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
