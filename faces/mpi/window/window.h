/* Windows. An origin that can map a target's memory loads and stores. Any other sends orders, which the target's
 * server carries out one at a time: in whichever thread waits in Tutti, or else in the service thread. */
#ifndef TUTTI_MPI_WINDOW_H
#define TUTTI_MPI_WINDOW_H

#include "request.h"
#include "slice.h"

#include <pthread.h>

#pragma GCC visibility push(hidden)

/* On the window's own communicator of the engine. */
enum { TAG_AM, TAG_PAYLOAD, TAG_REPLY, TAG_GRANT, TAG_POSTED, TAG_COMPLETED };

/* What the ranks of a host share about one rank's part. */
struct control {
    _Alignas(64) _Atomic uint32_t lock; /* the number of shared holders, and these bits */
    _Alignas(64) atomic_bool accumulate_lock;
};
enum { LOCK_IS_EXCLUSIVE = 1 << 29, LOCK_HAS_QUEUE = 1 << 30 };

struct target {
    char *memory;            /* NULL if it cannot be mapped */
    struct control *control; /* likewise */
    MPI_Aint size, unit;
    enum { UNLOCKED, NOCHECK, DEFERRED, HELD } lock; /* by this rank; trusted is with MPI_MODE_NOCHECK */
    bool is_exclusive;
    bool is_started; /* in the group of MPI_Win_start */
    bool is_dirty;   /* it may not have carried out all orders */
};

/* An order's message is this, then its runs, and then its data unless that is a message of its own. */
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
    bool is_exclusive; /* of a lock */
    uint32_t op, type; /* the codes of an update's predefined ones */
    size_t run_count, bytes;
};
enum { MAX_RUNS = 256, MAX_AM_BYTES = sizeof(struct am_header) + MAX_RUNS * sizeof(struct runs) + PIECE_BYTES };

struct win {
    struct object object;
    tutti_comm *engine;
    struct group *group;
    int flavor, model, attribute_unit;
    char *base;
    MPI_Aint size;
    void *allocation; /* that the window owns, or NULL */
    bool has_no_locks;
    struct target *targets, *own;
    void *regions; /* a tree of what is attached, under the face's lock */
    struct server *server;

    pthread_mutex_t mutex; /* over what follows, and the targets; the server never takes it */
    bool is_fenced, is_started, is_locked_all;
    int lock_count, dirty_count;
    struct am *oldest, *newest;
    _Atomic uint64_t am_done;
    uint64_t am_started;
    atomic_int waiting_requests; /* requests that wait for errands */

    tutti_request **exposure; /* between MPI_Win_post and MPI_Win_wait; else NULL */
    int exposure_count;
};

/* ---- dynamic.c ---- */

/* Whether the runs, which are at addresses, are all in attached memory. */
bool win_has_attached(struct win *win, const struct runs *runs);

/* ---- operation.c ---- */

/* Each is atomic against the others. `old` may be NULL in the first, whose slice has at most PIECE_BYTES. */
int accumulate_in_place(struct win *win, struct control *control, const struct reducer *reducer,
                        const struct slice *place, const void *operands, void *old);
int swap_in_place(struct win *win, struct control *control, char *place, const char *new_and_expected, size_t bytes,
                  void *old);

/* ---- am.c ---- */

/* Lock and unlock the window's mutex, which the other functions of this file need. */
void win_mutex_lock(struct win *win);
int win_mutex_unlock(struct win *win, int error); /* returns `error` */

/* One order: `bytes` of the streams from `offset` on. Either of them may be NULL. */
int am_send(struct win *win, int rank, struct am_header header, const struct runs *runs, const struct data *source,
            const struct data *result, size_t offset);

/* Waits until the program's buffers are free of all orders to that rank, or to MPI_ANY_SOURCE. */
int am_wait(struct win *win, int rank);

/* The request for all orders so far. */
int am_request_create(struct win *win, struct request **request);

/* ---- epoch.c ---- */

/* Checks that the target is open to access, and takes a lock that was deferred. Needs the window's mutex. */
int epoch_check_access(struct win *win, int rank);

/* Tells whether it took the lock. Only the server's queue passes LOCK_HAS_QUEUE for `queue`. */
bool lock_try(struct control *control, bool is_exclusive, uint32_t queue);

/* Tells whether others wait for it. */
bool lock_release(struct control *control, bool is_exclusive);

/* ---- server.c ---- */

int server_start(struct win *win);
void server_stop(struct win *win); /* there may be none */

#pragma GCC visibility pop

#endif
