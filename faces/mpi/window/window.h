/* One-sided communication (RMA). An origin that can map a target's memory loads and stores directly. Any other
 * origin sends active messages (AMs), which the target's server handles one at a time. The server runs in whichever
 * thread is waiting in Tutti, or else in the engine's service thread. */
#ifndef TUTTI_MPI_WINDOW_H
#define TUTTI_MPI_WINDOW_H

#include "request.h"
#include "slice.h"

#include <pthread.h>

#pragma GCC visibility push(hidden)

/* Tags on win->tutti, which is the window's private communicator. */
enum { TAG_AM, TAG_PAYLOAD, TAG_REPLY, TAG_GRANT, TAG_POSTED, TAG_COMPLETED };

/* The locks of one rank's part of the window, in memory that the ranks of its host map. */
struct control {
    _Alignas(64) _Atomic uint32_t lock; /* MPI_Win_lock's: the count of shared holders, plus the LOCK_* bits */
    _Alignas(64) atomic_bool accumulate_lock;
};
enum { LOCK_IS_EXCLUSIVE = 1 << 29, LOCK_HAS_QUEUE = 1 << 30 };

struct target {
    char *memory;            /* NULL if it cannot be mapped */
    struct control *control; /* NULL if it cannot be mapped */
    MPI_Aint size, unit;
    /* This rank's lock on the target; NOCHECK is one that MPI_MODE_NOCHECK made unnecessary. */
    enum { UNLOCKED, NOCHECK, DEFERRED, HELD } lock;
    bool is_exclusive;
    bool is_started; /* in the group of MPI_Win_start */
    bool is_dirty;   /* it may have unfinished active messages from this rank */
};

/* An active message is this header, then `run_count` struct runs, then the data. Data above PIECE_BYTES follows
 * separately, with TAG_PAYLOAD. */
struct am_header {
    enum opcode {
        PUT,
        GET,
        ACCUMULATE,
        GET_ACCUMULATE,
        COMPARE_AND_SWAP,
        FLUSH,
        LOCK,
        PROMOTE_LOCK,
        UNLOCK,
        RETRY_LOCKS
    } opcode;
    bool is_exclusive; /* for LOCK and UNLOCK */
    uint32_t op, type; /* for an accumulate: op->code and the predefined type's `code` */
    size_t run_count, bytes;
};
enum { MAX_RUNS = 256, MAX_AM_BYTES = sizeof(struct am_header) + MAX_RUNS * sizeof(struct runs) + PIECE_BYTES };

struct win {
    struct object object;
    tutti_comm *tutti;
    struct group *group;
    int flavor, model, attribute_unit;
    char *base;
    MPI_Aint size;
    void *allocation; /* memory that the window must free, or NULL */
    bool has_no_locks;
    struct target *targets, *own;
    void *regions; /* a tsearch() tree of attached memory, under face_lock() */
    struct server *server;

    pthread_mutex_t mutex; /* guards the members below and `targets`; the server never takes it */
    bool is_fenced, is_started, is_locked_all;
    int lock_count, dirty_count;
    struct am *oldest, *newest;
    _Atomic uint64_t am_done;
    uint64_t am_started;
    atomic_int waiting_requests; /* MPI requests that wait for am_done to advance */

    tutti_request **exposure; /* the requests of an exposure epoch (MPI_Win_post to MPI_Win_wait), or NULL */
    int exposure_count;
};

/* ---- dynamic.c ---- */

/* Whether the runs, whose starts are absolute addresses, all lie in attached memory. */
bool win_has_attached(struct win *win, const struct runs *runs);

/* ---- operation.c ---- */

/* These are atomic with respect to each other. For accumulate_in_place(), `old` may be NULL and `place` has at most
 * PIECE_BYTES. */
int accumulate_in_place(struct win *win, struct control *control, const struct reducer *reducer,
                        const struct slice *place, const void *operands, void *old);
int swap_in_place(struct win *win, struct control *control, char *place, const char *new_and_expected, size_t bytes,
                  void *old);

/* ---- am.c ---- */

/* Lock and unlock the window's mutex, which the other functions of this file need. */
void win_mutex_lock(struct win *win);
int win_mutex_unlock(struct win *win, int error); /* returns `error` */

/* Sends one active message, which covers header.bytes of the streams of `source` and `result` from `offset` on.
 * Either of those may be NULL. */
int am_send(struct win *win, int rank, struct am_header header, const struct runs *runs, const struct data *source,
            const struct data *result, size_t offset);

/* Waits for local completion of all active messages to `rank`, or to every rank if that is MPI_ANY_SOURCE. */
int am_wait(struct win *win, int rank);

/* Creates a request that completes when all active messages sent so far are locally complete. */
int am_request_create(struct win *win, struct request **request);

/* ---- epoch.c ---- */

static inline bool epoch_covers(const struct win *win, const struct target *target)
{
    return target->lock != UNLOCKED || target->is_started || win->is_fenced;
}

/* Checks that an access epoch covers the target, and acquires its lock if that was deferred. Needs the window's
 * mutex. */
int epoch_check_access(struct win *win, int rank);

/* Returns whether it got the lock. `queue` is 0, except that the server passes LOCK_HAS_QUEUE to ignore that bit. */
bool lock_try(struct control *control, bool is_exclusive, uint32_t queue);

/* Returns whether other ranks are queued for the lock. */
bool lock_release(struct control *control, bool is_exclusive);

/* ---- server.c ---- */

int server_start(struct win *win);
void server_stop(struct win *win); /* does nothing if there is no server */

#pragma GCC visibility pop

#endif
