/* The cost model. It sees only facts that all ranks share, so all choose alike. */
#ifndef COLL_PLAN_COST_H
#define COLL_PLAN_COST_H

#include "coll/plan/methods.h"

enum { MAX_WINDOW = 4 };

struct placement {
    int ranks, hosts;
    int fewest, most;  /* ranks on a host */
    int machine_cores; /* see struct team */
    double gbits;      /* likewise */
};

struct problem {
    enum call_kind kind; /* a barrier is an allreduce of nothing */
    struct placement placement;
    enum order order;
    bool varied;
    size_t bytes;   /* of all of one rank's blocks */
    size_t longest; /* the bytes of the longest block; SIZE_MAX if only pairs of ranks know sizes */
    size_t operand_bytes;
    bool is_premultiplied;
    int widening;   /* for a sum or product of 8- or 16-bit floats, how many times their bytes a float32 has; or 1 */
    bool may_round; /* partial results may stay in the call's type, which has float32's range */
};

struct choice {
    const struct method *method;
    int leaders;  /* how many ranks of each host run the algorithm, on a share each; 0 if all run it as one group */
    int slices;   /* of a share */
    int blocks;   /* of a segment */
    size_t piece; /* the bytes of a block */
    int window;   /* segments under way at once */
    double seconds;
    int widening;    /* the problem's, if partial results travel in float32; or 1 */
    bool has_pre_op; /* inputs are widened or scaled before any is sent */

    /* Not 0 in an aggregated all-to-all-v. The first segment then carries all sizes, and the blocks of up to this many
     * bytes. The other segments carry the longer blocks, by pairwise exchange. */
    size_t short_bytes;
};

/* Whether a side of the call has a block for each rank. If not, a segment is a range of the buffer, cut into blocks. */
static inline bool kind_has_blocks(enum call_kind kind)
{
    return kind_is(kind, SLICED | GATHER_SCATTER | KIND(ALLTOALL));
}

static inline size_t divide_up(size_t value, size_t unit)
{
    return value / unit + (value % unit != 0);
}

struct problem problem_of(const struct call *call, struct placement placement, const struct settings *with);

/* The best way to run a method, with no method if it does not apply. */
struct choice choice_with(const struct method *method, const struct problem *problem, const struct settings *with);
struct choice choice_best(const struct problem *problem, const struct settings *with);

size_t choice_segments(const struct choice *choice, const struct problem *problem);

/* Microseconds that a message spends between two hosts. */
double link_latency(const struct placement *placement, const struct settings *with);

/* Gbit/s that a host can send, and receive at the same time. */
double link_bandwidth(const struct placement *placement, const struct settings *with);

/* The time of the call if all ranks share one host. */
double host_seconds(const struct problem *problem);

#endif
