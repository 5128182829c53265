/* Creating a communicator. First its ranks learn each other's addresses: by a bootstrap, by an allgather on the parent,
 * or by an agreement. Then each connects to its neighbours. Every call needs the engine's lock. */
#ifndef COMM_CREATE_H
#define COMM_CREATE_H

#include "boot/bootstrap.h"
#include "comm/agree.h"
#include "comm/host_arena.h"

/* What a rank of the parent tells the others. */
union creation_entry {
    struct split_entry {
        int32_t color, key;
        uint64_t address[2]; /* its mailbox, and its shm_handle */
    } split;
    struct bootstrap_id id; /* in a grow; all zero if this rank was given none */
};

struct creation {
    /* The caller sets these. */
    enum { CREATE_INIT, CREATE_SPLIT, CREATE_GROW, CREATE_SUBSET, CREATE_SHRINK, CREATE_SURVIVORS } kind;
    const char *verb; /* for messages */
    tutti_comm *comm, *parent;
    int rank, size;           /* in the new communicator; not known at first in a split, nor among the survivors */
    int *members;             /* of a subset or a shrink: ranks of the parent, from malloc */
    uint64_t tag;             /* of a subset */
    union creation_entry own; /* in an init, the id */
    tutti_caller caller;

    /* What it waits for. At most one is set. */
    struct bootstrap *bootstrap;
    tutti_request *allgather;
    struct agreement *agreement;
    uint64_t *shm_handles; /* of all ranks, while it connects */
    int awaited;           /* a rank that it then waits for */

    struct host_arena_setup host_arena;

    double timeout;                                        /* its own, as in comm_timeout() */
    char prefix[NAME_BYTES + sizeof(tutti_function) + 16]; /* of errors */
    struct list in_all;
    struct timer timer;
    int ticks;
    bool is_reported;
};

/* A shrink must succeed on all of its ranks or on none, whatever becomes of them meanwhile. */
static inline bool creation_is_shrink(const struct creation *creation)
{
    return creation && creation->kind >= CREATE_SHRINK;
}

/* Whether the ranks of the new communicator are known before it starts. */
static inline bool creation_knows_ranks(const struct creation *creation)
{
    return creation->kind != CREATE_SPLIT && creation->kind != CREATE_SURVIVORS;
}

/* Starts comm->creation, which frees itself once the communicator is created or has failed. */
void creation_start(tutti_comm *comm);

/* The same for all ranks of one communicator, which need no bootstrap as they are in one process. Without the lock. */
void creation_start_all(tutti_comm **ranks, int size);

/* Lets each creation see what has changed: connections, agreements, and failures. */
void creations_review(struct engine *engine);

#endif
