/* Agreement: some ranks of a parent exchange one entry each, and agree that all have done so. Unlike a collective, it
 * needs neither the parent's other ranks nor a healthy parent. Every call needs the engine's lock. */
#ifndef COMM_AGREE_H
#define COMM_AGREE_H

#include "comm/comm.h"

/* What it points to must last until the agreement has ended. */
struct agree_call {
    enum { AGREE_ALL, AGREE_SUBSET, AGREE_SHRINK } kind;
    tutti_comm *parent;
    tutti_comm *child;  /* is being created; an agreement that fails, fails it */
    const char *prefix; /* of errors, like `shrink of "world": ` */
    int *members;       /* ranks of the parent; NULL with AGREE_ALL */
    int count;
    uint64_t tag; /* tells apart subsets with the same members */
    const void *entry;
    size_t entry_bytes;
};

struct agreement;

/* NULL if out of memory. */
struct agreement *agree_start(const struct agree_call *call);

/* Goes as far as the messages and faults so far allow. Returns all members' entries, in order, once they have agreed,
 * and NULL until then. They last until agree_end(). */
const void *agree_progress(struct agreement *agreement);

/* Pings the members that are awaited. It is called now and then. */
void agree_ping(struct agreement *agreement);

/* A rank of the parent that it waits for; and the same in words. */
int agree_awaited(const struct agreement *agreement);
void agree_describe(const struct agreement *agreement, char *text, size_t capacity);

/* Frees it. Unless the members have agreed, the child must have failed, and they are told why. */
void agree_end(struct agreement *agreement);

/* Tells whether it has kept the message. */
bool agree_receive(tutti_comm *parent, struct control_message *message, int sender);

/* Forwards the commit of the shrink that created `comm`, if its leader has been lost. */
void agree_forward_commit(tutti_comm *comm);

/* Before a destroy: fails the agreements of which `comm` is the parent. */
void agree_close(tutti_comm *comm);

#endif
