/* Turns suspicions into losses, as a pure state machine. A suspicion is one rank's failure to connect to another, and
 * ends if the link heals. While a rank has one, it polls all ranks, and reaches one of these verdicts:
 *
 *   ranks on two hosts cannot reach a rank, which does not answer    a quorum evicts it
 *   so many do not answer that no quorum is left                     those that do answer withdraw
 *   a link stays cut, though both of its ends answer                 one end withdraws
 *
 * The sets that quorums evict are nested under any delay, so two groups never evict each other. Time only decides when
 * to ask, and how long a suspicion must last. The owner makes the same promises as for a consensus. */
#ifndef COMM_EVICTION_H
#define COMM_EVICTION_H

#include "base/base.h"

enum eviction_verdict { VERDICT_NONE, VERDICT_EVICTED, VERDICT_NO_QUORUM, VERDICT_CUT_LINK };

struct eviction_owner {
    int rank, size;
    bool needs_quorum;
    const bool *is_gone; /* by rank; it may grow between calls, and during `convict` */
    void *context;
    int (*host_of)(void *context, int rank); /* below `size` */
    bool (*suspects)(void *context, int rank);

    /* With no bytes, it only connects to the rank. */
    void (*send)(void *context, int rank, const void *data, size_t bytes);

    /* `rank` is lost, because of its link with `witness`. Only VERDICT_EVICTED comes for other ranks than this one.
     * The evictions of one call belong together, so no rank may hear of just some. */
    void (*convict)(void *context, int rank, enum eviction_verdict verdict, int witness);
};

/* Whether `count` of `size` ranks are a quorum. Any two quorums share a rank. */
static inline bool is_quorum(int count, int size, bool has_rank_0)
{
    return 2 * count > size || (2 * count == size && has_rank_0);
}

/* NULL if out of memory. It keeps this rank's votes, so it must last as long as the communicator. */
struct eviction *eviction_create(const struct eviction_owner *owner);
void eviction_destroy(struct eviction *eviction); /* NULL is allowed */

void eviction_receive(struct eviction *eviction, int from, const void *data, size_t bytes, double now);

/* Follows each message and each new suspicion. Returns when it is due again, or infinity. */
double eviction_tick(struct eviction *eviction, double now);

#endif
