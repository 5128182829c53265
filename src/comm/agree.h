/* Agreement: some ranks of a parent exchange one entry each, and agree on who has done so. Unlike a collective, it
 * needs neither the parent's other ranks nor a healthy parent. Every call needs the engine's lock, unless it says
 * otherwise. */
#ifndef COMM_AGREE_H
#define COMM_AGREE_H

#include "comm/comm.h"

/* What it points to must last until agree_end(). */
struct agree_call {
    enum agree_kind {
        /* These fail if a member is gone, and may then succeed on some ranks only. */
        AGREE_ALL,
        AGREE_SUBSET,

        /* All that finish these have the same result. */
        AGREE_SHRINK,    /* fails if a member is gone */
        AGREE_SURVIVORS, /* a member that is gone has an entry of zeros */
        AGREE_FLAGS,     /* has no entries */
    } kind;
    const char *verb; /* for messages */
    tutti_comm *parent;
    tutti_comm *child; /* that is being created, or NULL */
    int *members;      /* ranks of the parent; NULL for all */
    int count;
    uint64_t tag; /* tells apart subsets with the same members */
    const void *entry;
    size_t entry_bytes;
    uint64_t flags;
    tutti_caller caller;
};

/* NULL if out of memory. */
struct agreement *agree_start(const struct agree_call *call);

/* TUTTI_PENDING, or the result; an error becomes the last error. This and the next two need no lock. */
tutti_status agree_status(const struct agreement *agreement);

/* All members' entries in order, after TUTTI_OK. The AND of their flags, or this rank's if they have not agreed. */
const void *agree_entries(const struct agreement *agreement);
uint64_t agree_flags(const struct agreement *agreement);

/* Gives the call a timeout of its own, as in comm_timeout(). */
void agree_set_timeout(struct agreement *agreement, double timeout);

/* Appends what it waits for. */
void agree_describe(const struct agreement *agreement, char *text, size_t capacity);

/* Frees it. If it is pending and has a child, that must have failed, and the members are told why. */
void agree_end(struct agreement *agreement);

/* Takes over the message. */
void agree_receive(tutti_comm *parent, struct control_message *message, int sender);

/* Lets one agreement, or all of a parent's, go as far as the messages and faults so far allow. */
void agree_review(struct agreement *agreement);
void agreements_review(tutti_comm *parent);

/* Before a destroy: ends the agreements of which `comm` is the parent. */
void agree_close(tutti_comm *comm);

#endif
