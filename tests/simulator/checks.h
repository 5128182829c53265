/* What must hold in every run. The programs report here, and the checks compare that with what has really happened. A
 * check that fails ends the run. Each call is about the current process. */
#ifndef CHECKS_H
#define CHECKS_H

#include "process.h"

enum { MAX_RANKS = 64 };

/* In the flags of an agreement each rank clears the bit of its own number, and this one if its work has failed. */
#define FLAG_SUCCESS (1ULL << (MAX_RANKS - 1))

/* The ranks of the job's first communicator, or of one that a recovery has made. A set of them is a word of bits. */
struct group {
    int generation, size;
    struct proc *members[MAX_RANKS];
    uint64_t script; /* picks the steps that the members take */

    uint64_t destroyed;         /* the ranks that have destroyed this communicator */
    uint64_t dropped_child;     /* the ranks that have given up on one made from it */
    uint64_t failed_work;       /* the ranks that have cleared FLAG_SUCCESS */
    int agreements[MAX_RANKS];  /* that each rank has started */
    struct decision *decisions; /* checks.c's own */
};

/* Starts to watch for calls that do not end. `timeout` is that of init and grow. */
void checks_init(double timeout);

/* These enclose each call of the library. The second checks that an error has a cause, and returns `status`. */
void call_begin(enum phase phase, const char *name);
tutti_status call_end(const struct group *group, tutti_status status);

/* Precedes each tutti_comm_abort(). */
void check_abort(void);

void check_lost(const struct group *group, tutti_comm *comm);

/* `number` counts the group's agreements from 0. */
void check_agreement(struct group *group, int number, int rank, tutti_status status, uint64_t flags);

/* Follows a shrink that has succeeded. Returns the child's group. */
struct group *check_shrink(struct group *group, int rank, tutti_comm *child);

void check_warning(const char *text);

/* Follows the destroy of the last communicator. */
void check_descriptors(void);

#endif
