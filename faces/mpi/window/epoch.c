/* When a rank may access a window, and how its accesses are completed: fences, post and start, locks and flushes. */
#include "window.h"

#include <math.h>

static int check_mode(int mode, int allowed)
{
    return mode & ~allowed ? fail(MPI_ERR_ASSERT, "assert is %d, which has a bit that this call does not take", mode)
                           : MPI_SUCCESS;
}

/* ---- Completing ---- */

/* Sends FLUSH or UNLOCK if one is needed. *reply becomes true if the target has rejected an access since the last
 * flush. */
static int send_flush(struct win *win, int rank, bool unlocks, char *reply)
{
    struct target *target = &win->targets[rank];
    struct data result = data_of_bytes(reply, 1);
    if (!target->is_dirty && !unlocks)
        return MPI_SUCCESS;
    win->dirty_count -= target->is_dirty;
    target->is_dirty = false;
    struct am_header header = {unlocks ? UNLOCK : FLUSH, target->is_exclusive, .bytes = 1};
    return am_send(win, rank, header, NULL, NULL, &result, 0);
}

/* Completes all accesses to the ranks in [first, end). FLUSH_AND_UNLOCK also releases the locks of targets whose
 * control block is not mapped. */
static int complete(struct win *win, int first, int end, enum flushing flushing)
{
    bool needs_replies = flushing == FLUSH_AND_UNLOCK || (flushing == FLUSH_REMOTE && win->dirty_count);
    char one = 0, *replies = needs_replies && end - first > 1 ? allocate((size_t)(end - first), 1) : &one;
    int error = MPI_SUCCESS;
    for (int rank = first; needs_replies && rank < end && !error; rank++) {
        const struct target *target = &win->targets[rank];
        bool unlocks = flushing == FLUSH_AND_UNLOCK && target->lock == HELD && !target->control;
        error = send_flush(win, rank, unlocks, &replies[rank - first]);
    }
    int later_error = am_wait(win, end - first > 1 ? MPI_ANY_SOURCE : first);
    error = error ? error : later_error;
    const char *rejected = needs_replies ? memchr(replies, true, (size_t)(end - first)) : NULL;
    if (rejected && !error)
        error = fail(MPI_ERR_RMA_RANGE, "an access to rank %d was outside the memory that it has attached",
                     first + (int)(rejected - replies));
    if (replies != &one)
        free(replies);
    atomic_thread_fence(memory_order_seq_cst); /* pairs with the fence in the target's mpi_win_sync() or complete() */
    return error;
}

int mpi_win_sync(struct win *win)
{
    if (win->server) /* drive progress, so that a program that polls its memory need not wait for the service thread */
        tutti_probe(win->tutti, win->group->rank, TAG_AM, 0, NULL);
    atomic_thread_fence(memory_order_seq_cst); /* pairs with complete() */
    return engine_result(tutti_comm_status(win->tutti));
}

/* ---- Active-target synchronization ---- */

int mpi_win_fence(int mode, struct win *win)
{
    TRY(check_mode(mode, MPI_MODE_NOSTORE | MPI_MODE_NOPUT | MPI_MODE_NOPRECEDE | MPI_MODE_NOSUCCEED));
    win_mutex_lock(win);
    win->is_fenced = !(mode & MPI_MODE_NOSUCCEED);
    int error = win_mutex_unlock(win, complete(win, 0, win->group->size, FLUSH_REMOTE));
    tutti_status status = tutti_barrier(win->tutti, NULL);
    return error ? error : engine_result(status);
}

static int expose(struct win *win, const int *ranks, int count, bool notifies)
{
    if (win->exposure)
        return fail(MPI_ERR_RMA_SYNC, "the window is posted already");
    tutti_request **pending = win->exposure = allocate(2 * (size_t)count, sizeof(tutti_request *));
    win->exposure_count = 2 * count;
    for (int i = 0; i < count; i++) {
        TRY(engine_result(tutti_recv(win->tutti, NULL, 0, TUTTI_UINT8, ranks[i], TAG_COMPLETED, NULL, pending++)));
        if (notifies)
            TRY(engine_result(tutti_send(win->tutti, NULL, 0, TUTTI_UINT8, ranks[i], TAG_POSTED, pending++)));
    }
    return MPI_SUCCESS;
}

int mpi_win_post(struct group *group, int mode, struct win *win)
{
    int *ranks;
    TRY(check_mode(mode, MPI_MODE_NOCHECK | MPI_MODE_NOSTORE | MPI_MODE_NOPUT));
    int error = group_locate(group, win->group, "the window", &ranks);
    error = error ? error : expose(win, ranks, group->size, !(mode & MPI_MODE_NOCHECK));
    free(ranks);
    return error;
}

int mpi_win_wait(struct win *win, int *flag)
{
    if (!win->exposure)
        return fail(MPI_ERR_RMA_SYNC, "the window is not posted");
    int error = MPI_SUCCESS;
    for (; win->exposure_count; win->exposure_count--) {
        tutti_status status = (flag ? tutti_test : tutti_wait)(win->exposure[win->exposure_count - 1]);
        if (status == TUTTI_PENDING)
            break;
        error = error ? error : engine_result(status);
    }
    if (flag)
        *flag = !win->exposure_count;
    if (!win->exposure_count) {
        free(win->exposure);
        win->exposure = NULL;
    }
    return error;
}

int mpi_win_start(struct group *group, int mode, struct win *win)
{
    int *ranks;
    TRY(check_mode(mode, MPI_MODE_NOCHECK));
    if (win->is_started || win->lock_count || win->is_locked_all)
        return fail(MPI_ERR_RMA_SYNC, "the window is started or locked already");
    int error = group_locate(group, win->group, "the window", &ranks);
    for (int i = 0; i < group->size && !error && !(mode & MPI_MODE_NOCHECK); i++)
        error = engine_result(tutti_recv(win->tutti, NULL, 0, TUTTI_UINT8, ranks[i], TAG_POSTED, NULL, NULL));
    win_mutex_lock(win);
    for (int i = 0; i < group->size && !error; i++)
        win->targets[ranks[i]].is_started = true;
    win->is_started = !error;
    win->is_fenced = false;
    free(ranks);
    return win_mutex_unlock(win, error);
}

int mpi_win_complete(struct win *win)
{
    if (!win->is_started)
        return fail(MPI_ERR_RMA_SYNC, "the window is not started");
    win_mutex_lock(win);
    int error = complete(win, 0, win->group->size, FLUSH_REMOTE);
    for (int rank = 0; rank < win->group->size; rank++) {
        if (!win->targets[rank].is_started)
            continue;
        win->targets[rank].is_started = false;
        tutti_status status = tutti_send(win->tutti, NULL, 0, TUTTI_UINT8, rank, TAG_COMPLETED, NULL);
        error = error ? error : engine_result(status);
    }
    win->is_started = false;
    return win_mutex_unlock(win, error);
}

/* ---- Passive-target locks ----
 *
 * An origin that maps the target's control block takes a free lock with an atomic operation. Any other origin, and
 * any that must wait, queues at the target's server. */

bool lock_try(struct control *control, bool is_exclusive, uint32_t queue)
{
    uint32_t word = control->lock, conflicts = is_exclusive ? UINT32_MAX : LOCK_IS_EXCLUSIVE | LOCK_HAS_QUEUE;
    while (!(word & conflicts & ~queue))
        if (atomic_compare_exchange_weak(&control->lock, &word, word + (is_exclusive ? LOCK_IS_EXCLUSIVE : 1)))
            return true;
    return false;
}

bool lock_release(struct control *control, bool is_exclusive)
{
    return atomic_fetch_sub(&control->lock, is_exclusive ? LOCK_IS_EXCLUSIVE : 1) & LOCK_HAS_QUEUE;
}

/* If `unlocks_mutex` is set, drops the window's mutex while waiting, since another thread may need it to unlock
 * another target. */
static tutti_status await_grant(struct win *win, tutti_request *grant, double seconds, bool unlocks_mutex)
{
    if (unlocks_mutex)
        win_mutex_unlock(win, MPI_SUCCESS);
    tutti_status status = tutti_wait_for(grant, seconds);
    if (unlocks_mutex)
        win_mutex_lock(win);
    return status;
}

/* A shared lock queues behind an exclusive one, so that writers do not starve. That can deadlock: the readers that
 * block the writer may be waiting for this reader, as with MPI_Win_lock_all on two hosts. So after promote_after a
 * reader asks to go to the front of the queue. */
static int acquire(struct win *win, int rank, bool unlocks_mutex)
{
    static const double promote_after = 0.01; /* in seconds */
    struct target *target = &win->targets[rank];
    tutti_request *grant;
    target->lock = HELD;
    if (target->control && lock_try(target->control, target->is_exclusive, 0))
        return MPI_SUCCESS;
    TRY(engine_result(tutti_recv(win->tutti, NULL, 0, TUTTI_UINT8, rank, TAG_GRANT, NULL, &grant)));
    int error = am_send(win, rank, (struct am_header){LOCK, target->is_exclusive}, NULL, NULL, NULL, 0);
    tutti_status status =
        error || target->is_exclusive ? TUTTI_PENDING : await_grant(win, grant, promote_after, unlocks_mutex);
    if (status != TUTTI_PENDING)
        return engine_result(status);
    if (!error && !target->is_exclusive)
        error = am_send(win, rank, (struct am_header){PROMOTE_LOCK}, NULL, NULL, NULL, 0);
    if (error)
        tutti_cancel(grant);
    status = await_grant(win, grant, INFINITY, unlocks_mutex);
    return error ? error : engine_result(status);
}

/* Releases a lock in a mapped control block. Call complete() first, which releases any other by an UNLOCK message. */
static int release(struct win *win, int rank)
{
    struct target *target = &win->targets[rank];
    bool has_queue = target->lock == HELD && target->control && lock_release(target->control, target->is_exclusive);
    target->lock = UNLOCKED;
    if (!has_queue)
        return MPI_SUCCESS;
    TRY(am_send(win, rank, (struct am_header){RETRY_LOCKS}, NULL, NULL, NULL, 0));
    return am_wait(win, rank);
}

static int check_lockable(const struct win *win, int mode)
{
    TRY(check_mode(mode, MPI_MODE_NOCHECK));
    if (win->has_no_locks && !(mode & MPI_MODE_NOCHECK))
        return fail(MPI_ERR_RMA_SYNC, "the window was made with the hint no_locks");
    if (win->is_started || win->is_locked_all)
        return fail(MPI_ERR_RMA_SYNC, "the window is %s already", win->is_started ? "started" : "locked on all ranks");
    return MPI_SUCCESS;
}

static int lock_one(struct win *win, int rank, bool is_exclusive, int mode)
{
    struct target *target = &win->targets[rank];
    TRY(check_lockable(win, mode));
    if (target->lock != UNLOCKED)
        return fail(MPI_ERR_RMA_SYNC, "rank %d is locked already", rank);
    win->lock_count++;
    win->is_fenced = false;
    target->is_exclusive = is_exclusive;
    target->lock = NOCHECK;
    return mode & MPI_MODE_NOCHECK ? MPI_SUCCESS : acquire(win, rank, true);
}

int mpi_win_lock(int lock_type, int rank, int mode, struct win *win)
{
    if (lock_type != MPI_LOCK_SHARED && lock_type != MPI_LOCK_EXCLUSIVE)
        return fail(MPI_ERR_LOCKTYPE, "lock_type is %d, which is neither shared nor exclusive", lock_type);
    if (rank == MPI_PROC_NULL)
        return MPI_SUCCESS;
    TRY(group_check_rank(win->group, rank, "rank"));
    win_mutex_lock(win);
    return win_mutex_unlock(win, lock_one(win, rank, lock_type == MPI_LOCK_EXCLUSIVE, mode));
}

/* Locks on unmapped targets are deferred until the first access, so that a large job does not send a message to
 * every rank. */
static int lock_all(struct win *win, int mode)
{
    TRY(check_lockable(win, mode));
    if (win->lock_count)
        return fail(MPI_ERR_RMA_SYNC, "a rank is locked already");
    win->is_locked_all = true;
    win->is_fenced = false;
    for (int rank = 0; rank < win->group->size; rank++) {
        struct target *target = &win->targets[rank];
        target->is_exclusive = false;
        target->lock = mode & MPI_MODE_NOCHECK ? NOCHECK : DEFERRED;
        if (target->lock == DEFERRED && target->control)
            TRY(acquire(win, rank, false));
    }
    return MPI_SUCCESS;
}

int mpi_win_lock_all(int mode, struct win *win)
{
    win_mutex_lock(win);
    return win_mutex_unlock(win, lock_all(win, mode));
}

int epoch_check_access(struct win *win, int rank)
{
    const struct target *target = &win->targets[rank];
    if (target->lock == DEFERRED)
        return acquire(win, rank, false);
    if (!epoch_covers(win, target))
        return fail(MPI_ERR_RMA_SYNC, "no fence, start or lock has opened the window of rank %d", rank);
    return MPI_SUCCESS;
}

static int flush(struct win *win, int first, int end, enum flushing flushing)
{
    int error = complete(win, first, end, flushing);
    for (int rank = first; flushing == FLUSH_AND_UNLOCK && rank < end; rank++) {
        int later_error = release(win, rank);
        error = error ? error : later_error;
    }
    return error;
}

static NOINLINE int flush_in_general(int rank, struct win *win, int flushing)
{
    if (rank == MPI_PROC_NULL)
        return MPI_SUCCESS;
    TRY(group_check_rank(win->group, rank, "rank"));
    win_mutex_lock(win);
    if (win->targets[rank].lock == UNLOCKED || (flushing == FLUSH_AND_UNLOCK && win->is_locked_all))
        return win_mutex_unlock(win, fail(MPI_ERR_RMA_SYNC, "MPI_Win_lock has not locked rank %d", rank));
    win->lock_count -= flushing == FLUSH_AND_UNLOCK;
    return win_mutex_unlock(win, flush(win, rank, rank + 1, flushing));
}

/* After direct accesses, only the fence of complete() is left to do. */
SHORT_PATH int mpi_win_flush(int rank, struct win *win, int flushing)
{
    if (unlikely(!process.serial || flushing == FLUSH_AND_UNLOCK || (unsigned)rank >= (unsigned)win->group->size ||
                 win->targets[rank].lock == UNLOCKED || win->targets[rank].is_dirty || win->oldest))
        return flush_in_general(rank, win, flushing);
    atomic_thread_fence(memory_order_seq_cst);
    return MPI_SUCCESS;
}

int mpi_win_flush_all(struct win *win, int flushing)
{
    win_mutex_lock(win);
    if (!win->is_locked_all && (flushing == FLUSH_AND_UNLOCK || !win->lock_count))
        return win_mutex_unlock(win, fail(MPI_ERR_RMA_SYNC, "the window is not locked"));
    win->is_locked_all &= flushing != FLUSH_AND_UNLOCK;
    return win_mutex_unlock(win, flush(win, 0, win->group->size, flushing));
}

/* Like MPI_Win_flush_local_all, in any kind of epoch. */
int mpi_win_complete_origins(struct win *win)
{
    win_mutex_lock(win);
    return win_mutex_unlock(win, am_wait(win, MPI_ANY_SOURCE));
}
