/* The messages of status queries, which query.c starts and reply.c answers. Service threads answer, so a rank
 * that computes or hangs does too.
 *
 * A query is source-routed: each hop is within one communicator, and the reply retraces the hops. So a query reaches
 * processes that its origin does not know, and needs no connection to every rank.
 *
 * In a large communicator, a query floods the tree whose links the ranks have had since its creation, and gathers its
 * route on the way. A rank that is gone or silent passes nothing on, so the origin starts a new flood behind it.
 * Each rank sends its subtree's replies back in one batch, but holds none for long: the rest may never come.
 *
 * A process that is asked for stacks answers twice: at once, as any other does, and again when it has read them. */
#ifndef DIAG_REPLY_H
#define DIAG_REPLY_H

#include "diag/internal.h"

enum { MAX_HOPS = 32 }; /* up and down the largest tree, and then on to outsiders */

struct hop {
    uint32_t serial; /* the sender's communicator to send on; 0 for the one that the query arrived on */
    int32_t rank;
};

struct hops {
    uint32_t length;
    struct hop hops[MAX_HOPS];
};

/* Starts each message. In a CONTROL_REPORT, one or more replies follow. */
struct query_header {
    uint64_t query;
    struct report_options options;
    struct query_origin origin;
    uint32_t target;  /* a member's rank, or an outsider's index among the targets */
    int32_t behind;   /* in a flood, the target's neighbour that it does not pass the query to; or else NOBODY */
    uint32_t is_last; /* in a flood, these replies are the last from the sender's subtree */
    struct hops out, back;
};

/* A report follows or, with `is_gone`, what became of the target. */
struct reply {
    uint32_t target, bytes;
    uint8_t is_gone, is_lost;
    uint16_t has_stacks; /* it is the target's second reply */
    struct hops route;
};

/* The communicator to send `hop` on, or NULL if the hop is invalid. */
struct diag_comm *hop_comm(struct engine *engine, struct hop hop, struct diag_comm *arrived_on);
void hop_send(struct diag_comm *comm, int rank, int kind, const struct query_header *header, const void *tail,
              size_t tail_bytes);

/* Answers a query that is for this process, and passes on any other. */
void query_answer(struct diag_comm *comm, struct query_header header, int sender);

/* Sends replies one hop back: with their batch if they have one, and there is memory for that. */
void replies_relay(struct engine *engine, struct query_header header, const void *replies, size_t bytes);

#endif
