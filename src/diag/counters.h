/* In a report, a counter is its value, its kind in one byte, and its labels: names and values in turn, each ended by a
 * zero, and one more zero after the last. */
#ifndef DIAG_COUNTERS_H
#define DIAG_COUNTERS_H

#include "diag/report.h"

#include <stdio.h>

#define COUNTERS(X)                                                                                                  \
    X(COUNTER_CALLS, "calls", "Operations that the rank has started.")                                               \
    X(COUNTER_BYTES, "bytes", "Bytes in the larger buffer of those operations.")                                     \
    X(COUNTER_WAITED, "waited_seconds", "Time that the rank has waited for the rank in the label awaited.")          \
    X(COUNTER_SENT, "link_sent_bytes", "Bytes that the process has sent to a peer, headers included.")               \
    X(COUNTER_RECEIVED, "link_received_bytes", "Bytes that the process has received from a peer, likewise.")         \
    X(COUNTER_RAIL_SENT, "rail_sent_bytes", "Bytes that the process has sent on a rail, with all of its flows.")     \
    X(COUNTER_RAIL_RECEIVED, "rail_received_bytes", "Bytes that the process has received on a rail, likewise.")      \
    X(COUNTER_FAILURES, "rail_failures", "Times that the rail has failed. It is down while they exceed recoveries.") \
    X(COUNTER_RECOVERIES, "rail_recoveries", "Times that the rail has rejoined.")                                    \
    X(COUNTER_SHARED, "link_shared_bytes", "Bytes of the rank's collectives that went through shared memory.")

enum counter_kind { COUNTERS(TUTTI_ENUMERATOR) COUNTER_KINDS };

#define LABELS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Its labels are those of `owner`, and then `labels`. */
void counter_write(FILE *stream, enum counter_kind kind, double value, const char *const *owner,
                   const char *const *labels);

/* For links_each_traffic(). */
struct traffic;
void counters_write_traffic(const struct traffic *traffic, void *stream);

typedef void counter_visitor(const tutti_counter *counter, void *context);
void counters_visit(const struct report *report, counter_visitor *visit, void *context);

#endif
