/* Each scenario is a function that one rank runs, or a whole process if it makes its own communicators. */
#ifndef SCENARIOS_H
#define SCENARIOS_H

#include "../harness.h"

#define RANK_SCENARIOS(X)            \
    X(sum)                           \
    X(bad_collectives)               \
    X(bad_messages)                  \
    X(bad_communicators)             \
    X(bad_operators)                 \
    X(bad_groups)                    \
    X(barrier)                       \
    X(time_limits)                   \
    X(own_timeouts)                  \
    X(ids)                           \
    X(sent_before_destroy)           \
    X(destroy_pending)               \
    X(concurrent_threads)            \
    X(many_communicators)            \
    X(background)                    \
    X(far_offsets)                   \
    X(long_at_any_place)             \
    X(huge_buffers)                  \
    X(peer_exit)                     \
    X(idle)                          \
    X(busy_core)                     \
    X(shared_memory)                 \
    X(traffic)                       \
    X(varied_blocks)                 \
    X(mismatched_blocks)             \
    X(footprint)                     \
    X(first_message_outlives_sender) \
    X(stranger_leaves)               \
    X(map_stranger)                  \
    X(map_stopped_stranger)          \
    X(shared_results)

#define PROCESS_SCENARIOS(X) \
    X(plan_cache)            \
    X(log_is_kept)           \
    X(early_log)             \
    X(names)                 \
    X(signals_untouched)     \
    X(interrupted)           \
    X(forked_child)          \
    X(fork_in_describe)      \
    X(no_leaks)              \
    X(first_stops_in_init)

#define DECLARE_RANK_SCENARIO(name) void scenario_##name(tutti_comm *world);
#define DECLARE_PROCESS_SCENARIO(name) void scenario_##name(void);
RANK_SCENARIOS(DECLARE_RANK_SCENARIO)
PROCESS_SCENARIOS(DECLARE_PROCESS_SCENARIO)

extern const char *scenario_argument; /* the word after the scenario's name, or "" */

#endif
