/* How a communicator comes to be. Its ranks learn each other's seats at a bootstrap, by a collective of the parent, or
 * by a agreement; then each connects to its neighbours. All but creation_request_end() need the engine's lock. */
#ifndef COMM_CREATION_H
#define COMM_CREATION_H

#include "boot/bootstrap.h"
#include "comm/request.h"

/* What a rank of the parent tells the others. */
union entry {
    struct place {
        int32_t color, key;
        uint64_t seat[2]; /* its mailbox, and its place in shared memory */
    } place;
    struct bootstrap_id id; /* in a grow; all zero if it has none */
};

struct creation {
    enum { CREATION_INIT, CREATION_SPLIT, CREATION_GROW, CREATION_SUBSET, CREATION_SHRINK } kind;
    const char *verb; /* for messages */
    tutti_comm *comm, *parent;
    int rank, size;  /* in the new communicator; not known at first in a split */
    int *members;    /* of a subset or a shrink: ranks of the parent, from malloc */
    uint64_t tag;    /* tells its agreement from others */
    union entry own; /* the id too, in an init */

    /* Of these, at most one is set. */
    struct bootstrap *bootstrap;
    tutti_request *exchange;
    struct agreement *agreement;
    uint64_t *seats; /* while it connects */

    struct list in_all;
    struct timer timer;
    int ticks;
    bool leads_host, is_reported;
};

static inline size_t entry_bytes(const struct creation *creation)
{
    return creation->kind == CREATION_GROW ? sizeof creation->own.id : sizeof creation->own.place;
}

void creation_start(tutti_request *request);

/* Makes communicators for `size` ranks of this process, whose makings have not started. */
void creations_run_here(tutti_comm **comms, int size);

/* Goes on, given an entry from each member of the agreement, or from each rank of the parent. */
void creation_resume(struct creation *creation, const void *entries);

/* Fails the making's communicator; the format gives what follows the verb. */
void creation_fail(struct creation *creation, tutti_status status, const char *format, ...) PRINTF_LIKE(3);

/* Appends what it is waiting for. */
void creation_describe(struct creation *creation, char *text, size_t capacity);

/* Frees it, once its communicator is made or has failed. */
void creation_end(struct creation *creation);

void creation_request_end(tutti_request *request, tutti_status status);
void exchange_end(tutti_request *exchange, tutti_status status);

/* Lets each making see what has changed among the peers. */
void creations_review(void);
void creations_open(void);

/* ---- agreement.c: an exchange of entries that needs neither the parent's other ranks nor its health ---- */

void agreement_start(struct creation *creation);
void agreement_review(struct agreement *agreement);
void agreement_remind(struct agreement *agreement);
int agreement_awaited(const struct agreement *agreement); /* a rank of the parent */
void agreement_describe(const struct agreement *agreement, char *text, size_t capacity);
void agreement_end(struct agreement *agreement);

/* Tells whether it has kept the control message. */
bool agreement_take_control(tutti_comm *parent, struct control_message *control, int sender);

/* The communicator has lost rank 0, which may have led the shrink that made it. */
void agreement_pass_on_verdict(tutti_comm *comm);

/* The parent is being destroyed. */
void agreements_close(tutti_comm *parent);
void agreements_open(void);

#endif
