/* Each scenario is one rank's part of a test on three or more ranks, all on CUDA. */
#ifndef SCENARIOS_H
#define SCENARIOS_H

#include "../gpu.h"

enum { COUNT = 20000, VICTIM = 1 };

struct rank {
    tutti_comm *comm, *host; /* `host` is never attached */
    int rank, size;
    tutti_device device;
    CUstream stream, other_stream;
    uint32_t *data, *spare, *pinned; /* COUNT elements each */
    _Atomic uint64_t *gate;
};

/* clang-format off */
#define SCENARIOS(X) \
    X(order) X(default_streams) X(scalar) X(destroy_beside_wait) X(finalize) X(same_bits) X(refusals) X(other_count) \
    X(other_operator) X(other_graph) X(other_message) X(other_block) X(aborted) X(absent) X(absent_sender) \
    X(stuck_stream) X(destroyed) X(killed) X(killed_in_graph) X(plain) X(attach_beside_wait) \
    X(long_group_of_one_rank) X(freed_while_pending) X(failed_broadcast) X(polled_graph) X(long_group) X(ring) X(chain) \
    X(mapped_buffers) X(partial_sums) X(never_asks) X(reused_buffer) X(overwritten) X(any_order) X(unlaunched_graph) \
    X(first_is_stopped) X(cycle_beside_graph) X(recaptured) X(graphs_after_abort)
/* clang-format on */

#define DECLARE(name) void name(struct rank *self);
SCENARIOS(DECLARE)

/* These work on `data`. After check(), it is `factor` times the sum of all ranks' fill(). */
void fill(struct rank *self, CUstream stream);
tutti_status sum(struct rank *self, CUstream stream, size_t count, tutti_op op);
void check(struct rank *self, CUstream stream, uint32_t factor);
void check_one_sum(struct rank *self, CUstream stream);
CUgraphExec capture_sum(struct rank *self, size_t count);

#endif
