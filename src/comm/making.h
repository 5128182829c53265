/* How a communicator comes to be. Its ranks learn each other's seats at a meeting, by a collective of the parent, or
 * by a muster; then each connects to its neighbours. All but making_request_end() need the engine's lock. */
#ifndef COMM_MAKING_H
#define COMM_MAKING_H

#include "boot/meeting.h"
#include "comm/request.h"

/* What a rank of the parent tells the others. */
union entry {
    struct place {
        int32_t color, key;
        uint64_t seat[2]; /* its mailbox, and its place in shared memory */
    } place;
    struct meeting_id id; /* in a grow; all zero if it has none */
};

struct making {
    enum { MAKING_INIT, MAKING_SPLIT, MAKING_GROW, MAKING_SUBSET, MAKING_SHRINK } kind;
    const char *verb; /* for messages */
    tutti_comm *comm, *parent;
    int rank, size;  /* in the new communicator; not known at first in a split */
    int *members;    /* of a subset or a shrink: ranks of the parent, from malloc */
    uint64_t tag;    /* tells its muster from others */
    union entry own; /* the id too, in an init */

    /* Of these, at most one is set. */
    struct meeting *meeting;
    tutti_request *exchange;
    struct muster *muster;
    uint64_t *seats; /* while it connects */

    struct list in_all;
    struct timer timer;
    int ticks;
    bool leads_host, is_reported;
};

static inline size_t entry_bytes(const struct making *making)
{
    return making->kind == MAKING_GROW ? sizeof making->own.id : sizeof making->own.place;
}

void making_start(tutti_request *request);

/* Makes communicators for `size` ranks of this process, whose makings have not started. */
void makings_run_here(tutti_comm **comms, int size);

/* Goes on, given an entry from each member of the muster, or from each rank of the parent. */
void making_resume(struct making *making, const void *entries);

/* Fails the making's communicator; the format gives what follows the verb. */
void making_fail(struct making *making, tutti_status status, const char *format, ...) PRINTF_LIKE(3);

/* Appends what it is waiting for. */
void making_describe(struct making *making, char *text, size_t capacity);

/* Frees it, once its communicator is made or has failed. */
void making_end(struct making *making);

void making_request_end(tutti_request *request, tutti_status status);
void exchange_end(tutti_request *exchange, tutti_status status);

/* Lets each making see what has changed among the peers. */
void makings_review(void);
void makings_open(void);

/* ---- muster.c: an exchange of entries that needs neither the parent's other ranks nor its health ---- */

void muster_start(struct making *making);
void muster_review(struct muster *muster);
void muster_remind(struct muster *muster);
int muster_awaited(const struct muster *muster); /* a rank of the parent */
void muster_describe(const struct muster *muster, char *text, size_t capacity);
void muster_end(struct muster *muster);

/* Tells whether it has kept the notice. */
bool muster_take_notice(tutti_comm *parent, struct notice *notice, int sender);

/* The communicator has lost rank 0, which may have led the shrink that made it. */
void muster_pass_on_verdict(tutti_comm *comm);

/* The parent is being destroyed. */
void musters_close(tutti_comm *parent);
void musters_open(void);

#endif
