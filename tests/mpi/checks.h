/* `checks NAME [SEED [ROUNDS]]` runs one of these on all ranks. It is built for each binary interface. */
#ifndef CHECKS_H
#define CHECKS_H

#include "../engine/harness.h"

#include <mpi.h>

/* Each round of a property has a seed of its own. */
#define PROPERTIES(X) X(datatypes) X(matching) X(queues) X(collectives) X(files) X(windows) X(partitions)

/* clang-format off */
#define SCENARIOS(X) \
    X(send_modes) X(completions) X(cancelling) X(generalized) X(own_messages) X(progress) X(threads) X(operators) \
    X(any_in_order) X(reused_requests) X(bursts) X(deep_types) X(shadows) X(many_shadows) \
    X(neighbours) X(addresses) X(in_pieces) X(many_communicators) X(groups) X(attributes) X(errors) X(sessions) \
    X(own_handlers) X(session_buffers) X(freeing_twice) X(nothing_of_no_type) X(overlapping_view) X(view_of_longs) \
    X(balanced_grids) X(failed_creations) X(changed_code) X(aliases) X(environment) X(markers) X(empty_segment) \
    X(cancelled_sends) X(cancel_races) X(partition_order) X(partition_threads) X(partition_errors) X(tool) \
    X(unchosen_handler) X(own_cancel) \
    X(file_pointers) X(file_errors) X(file_calls) X(representations) X(full_disk) X(huge_file) X(locks) X(atomics) \
    X(busy_target) X(window_errors) X(file_gaps) X(file_sieving) X(file_mappings) X(file_closing) \
    X(file_neighbours) X(file_visibility) X(file_own_writes) X(file_names) X(file_atomic_mode) X(file_split_locks) \
    X(file_resize) X(file_folders) X(file_recreation) X(file_full_server) X(file_fuse_cache) X(file_lustre_stripes) \
    X(fault_none) X(fault_shrink) X(fault_messages) X(fault_any_source) X(fault_waitall) \
    X(fault_waitall_again) X(fault_finalize) X(fault_revoke) X(fault_creation) X(fault_intercomm) X(fault_window) \
    X(fault_file) X(fault_anytime) X(fault_cancels_and_partitions)
/* clang-format on */

#define DECLARE(name) void check_##name(void);
PROPERTIES(DECLARE)
SCENARIOS(DECLARE)

void tool_before_init(void);
void tool_after_finalize(void);

#define WORLD MPI_COMM_WORLD

extern int rank, size;

/* A number below `limit`: the same on all ranks, or this rank's own. */
int draw_common(int limit);
int draw_own(int limit);

uint32_t mix(uint32_t a, uint32_t b);

/* Fails unless `code` has that class, and its text those words. */
void check_error(int code, int wanted, const char *words);

#endif
