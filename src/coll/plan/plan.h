/* A plan lists one rank's steps in a collective. A call is cut into segments, which are pipelined, and a segment into
 * blocks. Steps refer to blocks and not to bytes, so one plan serves every segment. */
#ifndef COLL_PLAN_PLAN_H
#define COLL_PLAN_PLAN_H

#include "coll/team.h"

#include <limits.h>

/* INPUT or OUTPUT, which are the call's buffers, or else scratch, which holds block b in slot `buffer + b`. Wide
 * scratch holds partial results in float32 for narrower floats, with block b from slot `buffer - WIDE + b *
 * widening`. */
typedef int buffer;
enum { INPUT = INT_MIN, OUTPUT, WIDE = 1 << 30 };

static inline bool buffer_is_wide(buffer place)
{
    return place > WIDE / 2;
}

static inline int slot_of(buffer place, int block, int widening)
{
    return buffer_is_wide(place) ? place - WIDE + block * widening : place + block;
}

struct span {
    int block, count;
};

enum opcode {
    PLAN_SEND,
    PLAN_RECEIVE,
    PLAN_COPY,
    PLAN_PRE_OP, /* from input to partial result: widens it, or scales it by this rank's scalar, or both */
    PLAN_NARROW, /* from a finished result in wide scratch */
    PLAN_REDUCE,
    PLAN_FINISH,      /* the reduction that completes a result, and so divides an average */
    PLAN_HOST_REDUCE, /* host phase: reduces all blocks, and leaves this rank with those of the span */
    PLAN_HOST_GATHER, /* host phase: gives every rank all blocks, of which this rank brings those of the span */
};

enum { ALL_LEADERS = -1 };

struct plan_step {
    enum opcode opcode;
    struct span span;
    buffer to;
    union {
        buffer from;
        int first_input; /* in the plan's inputs */
    };
    union {
        int peer;
        int input_count;
        int leader; /* the one rank of the host that has a span, or ALL_LEADERS */
    };

    /* Dependencies: how many of the plan's sends, and receives or steps, must be complete before this step starts. */
    int after_sends;
    union {
        int after_receives;
        int after_steps; /* of a receive */
    };
};

struct array {
    void *items;
    int count;
    size_t room; /* bytes */
};

struct plan {
    struct array steps;    /* run in order */
    struct array receives; /* posted in order, each as early as it can be */
    struct array inputs;   /* buffers */
    struct array shares;   /* for each rank of the host, the span that it handles across the network */
    int slots, host_phases;
};

void plan_free(struct plan *plan);

/* Writes a plan. Builders list steps as if each were complete before the next, and the writer works out the waits. */
struct writer {
    struct plan *plan;
    int blocks, sends;
    int widening;  /* how many times the bytes of its input a partial result has */
    bool in_place; /* each block of INPUT is that block of OUTPUT */
    bool out_of_memory;
    struct array uses;
};

void plan_begin(struct writer *writer, struct plan *plan, int blocks, int widening, bool in_place);
bool plan_end(struct writer *writer); /* false if memory ran out */

/* These allocate scratch: plan_scratch() for inputs and finished results, and plan_partial() for partial results. */
buffer plan_scratch(struct writer *writer, struct span span);
buffer plan_partial(struct writer *writer, struct span span);

/* The same scratch, numbered so that block b is where block b + `by` was. */
buffer plan_shift(const struct writer *writer, buffer scratch, int by);

/* A step on an empty span is left out, unless it is a host phase. A reduction reads and writes partial results, unless
 * it finishes one. */
void plan_send(struct writer *writer, struct span span, buffer from, int peer);
void plan_receive(struct writer *writer, struct span span, buffer to, int peer);
void plan_copy(struct writer *writer, struct span span, buffer to, buffer from);
void plan_move(struct writer *writer, enum opcode opcode, struct span span, buffer to, buffer from);
void plan_reduce(struct writer *writer, struct span span, buffer to, const buffer *inputs, int count, bool finish);
void plan_host(struct writer *writer, enum opcode opcode, struct span span, buffer to, buffer from, int leader);
void plan_share(struct writer *writer, struct span span);

#endif
