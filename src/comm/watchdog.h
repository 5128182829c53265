/* The watchdog: a thread that waits for an operation checks now and then whether the wait is hopeless, because a rank
 * has gone, the ranks' calls differ, or the timeout has passed. If so, it has the communicator fail. */
#ifndef COMM_WATCHDOG_H
#define COMM_WATCHDOG_H

#include "comm/comm.h"

struct alarm;

/* For one operation. It starts all zero. */
struct watchdog {
    uint8_t polls;
    uint8_t service_turn; /* at the last test, with the top bit set */
    bool must_recheck;    /* a rank has left since the last check */
    bool has_ended; /* the last check has ended the messages with a lost rank, in a communicator that tolerates that */
    uint32_t left_count; /* the communicator's, before the last poll */
    uint64_t moves;
    double checked, idle; /* when it last checked, and for how many seconds nothing had moved by then */
    float next_ping;
    atomic_bool needs_end;        /* a transfer's has been checked or given a timeout */
    double timeout;               /* the operation's own, as in comm_timeout(); needs the engine's lock */
    struct wait_timer wait_timer; /* a message's; a collective's is in the recorder */
};

_Static_assert(sizeof(struct watchdog) <= CACHE_LINE, "every request clears one, in four stores");

/* A check would slow a spin down, but every sleep must follow one. */
static inline bool watchdog_is_due(struct engine *engine, struct watchdog *watchdog)
{
    return ++watchdog->polls == 0 || wakeup_is_armed(&engine->arena->wakeup);
}

/* For a test, which never sleeps and may come at any rate. A check reads the clock, which would double a test's cost.
 */
static inline bool watchdog_is_due_in_test(struct engine *engine, struct watchdog *watchdog)
{
    uint8_t last = watchdog->service_turn;
    watchdog->service_turn = (uint8_t)load_relaxed(&engine->service_turns) | 0x80;
    return (last && last != watchdog->service_turn) || watchdog->must_recheck || ++watchdog->polls == 0;
}

/* Follows a poll that found no progress in `transfer` or, if that is NULL, in the current collective. `kind` is as in a
 * call record. Tells whether to poll again before sleeping. */
bool watchdog_check(struct watchdog *watchdog, tutti_comm *comm, unsigned kind, const struct transfer *transfer);

/* Follows the end of a transfer whose watchdog has `needs_end`. `number` is its number in the recorder, or 0. */
void watchdog_end(struct watchdog *watchdog, tutti_comm *comm, uint64_t number);

/* For a rank that waits for nothing, but asks how the communicator is: a loss fails it as it would in a wait. */
void watchdog_check_idle(tutti_comm *comm);

/* ---- These need the engine's lock ---- */

/* Only a thread that waits for a message runs its watchdog. So a message with a timeout of its own also has an alarm,
 * in the service thread. Sets the timeout, and makes *alarm if that is NULL. Returns false if out of memory. */
bool alarm_set(struct alarm **alarm, tutti_comm *comm, unsigned kind, const struct transfer *transfer, double timeout);
void alarm_destroy(struct alarm *alarm);

/* Connects to a rank of this host for the call `verb`, and watches that wait like any other. TUTTI_PENDING means to
 * call again after a pause. */
tutti_status watchdog_connect(struct watchdog *watchdog, tutti_comm *comm, int rank, const char *verb);

/* A step of the current collective has failed. Fails the communicator, now or once the cause is known. */
void watchdog_fail_call(tutti_comm *comm, const struct call *call);

/* `sender` may be NOBODY. */
void watchdog_receive(tutti_comm *comm, const struct control_message *message, int sender);

#endif
