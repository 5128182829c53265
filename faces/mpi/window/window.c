/* Creating, freeing and querying windows. */
#include "window.h"

#include <search.h>

/* What each rank allgathers at creation. A key is 0 if the memory cannot be mapped. */
struct peer_info {
    MPI_Aint size, unit;
    size_t memory_key, control_key;
};

/* ---- Creating and freeing ---- */

static void win_close(void *self)
{
    struct win *win = self;
    server_stop(win);
    watcher_remove(win->tutti);
    tutti_comm_destroy(win->tutti);
    win->tutti = NULL;
}

void windows_close_all(void)
{
    objects_visit(KIND_WIN, win_close);
}

static void win_destroy(void *self)
{
    struct win *win = self;
    attributes_destroy(&win->object);
    win_close(win);
    am_wait(win, MPI_ANY_SOURCE); /* nothing is pending unless the communicator has failed */
    mpi_free_mem(win->allocation);
    mpi_free_mem(win->own->control);
    tdestroy(win->regions, free);
    object_release(win->group);
    pthread_mutex_destroy(&win->mutex);
    free(win->targets);
    free(win->exposure);
}

/* Rank 0 allocates all parts, back to back. */
static int share_one_block(struct win *win)
{
    size_t total = 0, key = 0;
    int error = MPI_SUCCESS;
    for (int rank = 0; rank < win->group->size; rank++) {
        if (tutti_comm_host(win->tutti, rank) != 0)
            return fail(MPI_ERR_RMA_SHARED, "ranks 0 and %d of comm share no memory", rank);
        if (__builtin_add_overflow(total, win->targets[rank].size, &total))
            return fail(MPI_ERR_SIZE, "the ranks' sizes come to more than 64 bits");
    }
    if (win->group->rank == 0 && !(error = engine_result(tutti_mem_alloc(&win->allocation, total))))
        key = tutti_mem_key(win->allocation, total);
    TRY(error_share(win->tutti, error));
    TRY(engine_result(tutti_broadcast(win->tutti, &key, &key, sizeof key, TUTTI_UINT8, 0, NULL)));
    void *block = win->allocation;
    if (total && win->group->rank)
        error = engine_result(tutti_mem_map(win->tutti, 0, key, total, &block));
    TRY(error_share(win->tutti, error));
    char *part = block;
    for (int rank = 0; part && rank < win->group->size; part += win->targets[rank++].size)
        win->targets[rank].memory = part;
    win->base = win->own->memory;
    return MPI_SUCCESS;
}

static int exchange_peer_info(struct win *win)
{
    struct peer_info *peers = allocate((size_t)win->group->size, sizeof *peers), *own = &peers[win->group->rank];
    *own = (struct peer_info){win->size, win->own->unit, win->size ? tutti_mem_key(win->base, (size_t)win->size) : 0,
                              tutti_mem_key(win->own->control, sizeof(struct control))};
    int error = engine_result(tutti_allgather(win->tutti, own, peers, sizeof *own, TUTTI_UINT8, NULL));
    for (int rank = 0; rank < win->group->size && !error; rank++) {
        struct target *target = &win->targets[rank];
        if (target == win->own)
            continue;
        *target = (struct target){.size = peers[rank].size, .unit = peers[rank].unit};
        target->control = mappable_find(win->tutti, rank, peers[rank].control_key, sizeof(struct control));
        target->memory =
            target->control ? mappable_find(win->tutti, rank, peers[rank].memory_key, (size_t)target->size) : NULL;
    }
    free(peers);
    return error;
}

static int start_serving(struct win *win)
{
    uint8_t needs_am = win->flavor == MPI_WIN_FLAVOR_DYNAMIC;
    for (const struct target *target = win->targets; target < win->targets + win->group->size; target++)
        needs_am |= target->size && !(target->memory && target->control);
    TRY(engine_result(tutti_allreduce(win->tutti, &needs_am, &needs_am, 1, TUTTI_UINT8, TUTTI_MAX, NULL)));
    bool receives_am = needs_am && (win->size || win->flavor == MPI_WIN_FLAVOR_DYNAMIC);
    return receives_am || !win->has_no_locks ? server_start(win) : MPI_SUCCESS;
}

static int prepare_own_part(struct win *win)
{
    if (win->size < 0)
        return fail_negative(MPI_ERR_SIZE, "size", win->size);
    if (win->own->unit <= 0)
        return fail(MPI_ERR_DISP, "disp_unit is %lld, but must be 1 or more", (long long)win->own->unit);
    if (win->flavor == MPI_WIN_FLAVOR_CREATE) {
        struct data memory = data_of_bytes(win->base, (size_t)win->size);
        TRY(win->size && !win->base ? fail(MPI_ERR_BASE, "base is NULL") : data_require_host(&memory, "base"));
    } else if (win->flavor == MPI_WIN_FLAVOR_ALLOCATE) {
        TRY(mappable_allocate((size_t)win->size, &win->allocation));
        win->base = win->allocation;
    }
    win->own->memory = win->base;
    TRY(mappable_allocate(sizeof(struct control), &win->own->control));
    memset(win->own->control, 0, sizeof(struct control));
    return MPI_SUCCESS;
}

static int win_open(struct win *win, struct comm *comm)
{
    TRY(comm_require_intra(comm, "comm"));
    TRY(engine_result(tutti_comm_dup(comm->tutti, &win->tutti, NULL)));
    tutti_comm_set_name(win->tutti, "window");
    watcher_add(win->tutti, NULL);
    TRY(error_share(win->tutti, prepare_own_part(win)));
    TRY(exchange_peer_info(win));
    if (win->flavor == MPI_WIN_FLAVOR_SHARED)
        TRY(share_one_block(win));
    return start_serving(win);
}

static int win_create(int flavor, void *base, MPI_Aint size, MPI_Count unit, const struct info *info, struct comm *comm,
                      struct win **created)
{
    struct win *win = object_create(KIND_WIN, sizeof *win, win_destroy);
    errhandler_init(&win->object, NULL);
    pthread_mutex_init(&win->mutex, NULL);
    win->group = object_hold(comm->group);
    win->flavor = flavor;
    win->model = MPI_WIN_UNIFIED;
    win->attribute_unit = count_narrow(unit);
    win->base = base;
    win->size = size;
    win->has_no_locks = info_is(info, "no_locks", "true");
    win->targets = allocate((size_t)comm->group->size, sizeof *win->targets);
    win->own = &win->targets[comm->rank];
    *win->own = (struct target){.size = size, .unit = unit};
    int error = win_open(win, comm);
    if (error)
        object_release(win);
    else
        *created = win;
    return error;
}

int mpi_win_create(void *base, MPI_Aint size, MPI_Count disp_unit, struct info *info, struct comm *comm,
                   struct win **win)
{
    return win_create(MPI_WIN_FLAVOR_CREATE, base, size, disp_unit, info, comm, win);
}

int mpi_win_allocate(MPI_Aint size, MPI_Count disp_unit, struct info *info, struct comm *comm, void *baseptr,
                     struct win **win, int flavor)
{
    TRY(win_create(flavor, NULL, size, disp_unit, info, comm, win));
    memcpy(baseptr, &(*win)->base, sizeof(void *));
    return MPI_SUCCESS;
}

int mpi_win_create_dynamic(struct info *info, struct comm *comm, struct win **win)
{
    return win_create(MPI_WIN_FLAVOR_DYNAMIC, MPI_BOTTOM, 0, 1, info, comm, win);
}

int mpi_win_free(struct win **handle)
{
    struct win *win = *handle;
    bool is_damaged = process.tolerates_faults && tutti_comm_lost(win->tutti, NULL, 0) > 0;
    if (!is_damaged && (win->lock_count || win->is_locked_all || win->is_started || win->exposure))
        return fail(MPI_ERR_RMA_SYNC, "the window is still locked, started or posted");
    TRY(ignore_fault(mpi_win_fence(MPI_MODE_NOSUCCEED, win)));
    if (win->exposure) /* of a damaged window, which the watcher revokes */
        TRY(ignore_fault(mpi_win_wait(win, NULL)));
    TRY(meet_survivors(win->tutti)); /* after a failed fence, they may still access this rank's memory */
    TRY(attributes_delete(&win->object));
    object_release(win);
    *handle = NULL;
    return MPI_SUCCESS;
}

/* ---- Queries ---- */

int mpi_win_shared_query(struct win *win, int rank, MPI_Aint *size, MPI_Count *disp_unit, void *baseptr)
{
    if (win->flavor == MPI_WIN_FLAVOR_DYNAMIC)
        return fail(MPI_ERR_RMA_FLAVOR, "win is a dynamic one");
    if (rank == MPI_PROC_NULL) /* which means the first rank with a nonzero size */
        for (rank = 0; rank < win->group->size - 1 && !win->targets[rank].size;)
            rank++;
    TRY(group_check_rank(win->group, rank, "rank"));
    const struct target *target = &win->targets[rank];
    *size = target->memory ? target->size : 0;
    *disp_unit = target->unit;
    memcpy(baseptr, &(void *){*size ? target->memory : NULL}, sizeof(void *));
    return MPI_SUCCESS;
}

int mpi_win_get_group(struct win *win, struct group **group)
{
    *group = object_hold(win->group);
    return MPI_SUCCESS;
}

int mpi_win_set_info(struct win *win, struct info *info)
{
    (void)win, (void)info; /* no_locks, the only hint in use, is fixed at creation */
    return MPI_SUCCESS;
}

int mpi_win_get_info(struct win *win, struct info **info_used)
{
    info_put(*info_used = info_create(), "no_locks", win->has_no_locks ? "true" : "false");
    info_put(*info_used, "accumulate_ordering", "rar,raw,war,waw");
    info_put(*info_used, "accumulate_ops", "same_op_no_op");
    info_put(*info_used, "mpi_memory_alloc_kinds", "mpi,system");
    return MPI_SUCCESS;
}

bool win_predefines(struct win *win, int keyval, void **value)
{
    switch (keyval) {
    case MPI_WIN_BASE: *value = win->base; return true;
    case MPI_WIN_SIZE: *value = &win->size; return true;
    case MPI_WIN_DISP_UNIT: *value = &win->attribute_unit; return true;
    case MPI_WIN_CREATE_FLAVOR: *value = &win->flavor; return true;
    case MPI_WIN_MODEL: *value = &win->model; return true;
    default: return false;
    }
}
