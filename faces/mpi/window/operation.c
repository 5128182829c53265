/* Put, get and the accumulates: direct if the target's memory is mapped, and otherwise by active messages. */
#include "window.h"

#include <sched.h>

enum { MAX_SWAP_BYTES = 16 };

struct operation {
    struct walk walk;
    struct win *win;
    int rank;
    enum opcode opcode;
    const struct data *source, *result; /* the origin's outgoing and incoming data; either may be NULL */
    struct data target;                 /* target.origin is a byte displacement in the window */
    struct reducer reducer;             /* of an accumulate */

    /* For splitting the operation into active messages. */
    struct pattern pattern;
    size_t offset;
    int error;
};

static const struct data_names origin_names = {"origin_addr", "origin_count", "origin_datatype"};
static const struct data_names result_names = {"result_addr", "result_count", "result_datatype"};

/* ---- In place ---- */

/* A spin lock. The holder updates at most PIECE_BYTES, but may have been descheduled or have died, so the loop
 * yields and checks the communicator. */
static ALWAYS_INLINE int accumulate_lock(struct win *win, struct control *control)
{
    for (unsigned tries = 1; unlikely(atomic_exchange_explicit(&control->accumulate_lock, true, memory_order_acquire));)
        while (atomic_load_explicit(&control->accumulate_lock, memory_order_relaxed))
            if (++tries % 256 == 0 && sched_yield() == 0)
                TRY(engine_result(tutti_comm_status(win->tutti)));
    return MPI_SUCCESS;
}

static int accumulate_unlock(struct control *control)
{
    atomic_store_explicit(&control->accumulate_lock, false, memory_order_release); /* pairs with accumulate_lock() */
    return MPI_SUCCESS;
}

int accumulate_in_place(struct win *win, struct control *control, const struct reducer *reducer,
                        const struct slice *place, const void *operands, void *old)
{
    char copy[PIECE_BYTES], *values = place->start ? place->start : copy;
    TRY(accumulate_lock(win, control));
    if (!place->start)
        slice_pack(place, copy);
    if (old)
        memcpy(old, values, place->bytes);
    reduce_streams(operands, values, place->bytes / reducer->operand_bytes, (void *)reducer);
    if (!place->start && reducer->op->code != OP_NO_OP)
        slice_unpack(place, copy);
    return accumulate_unlock(control);
}

int swap_in_place(struct win *win, struct control *control, char *place, const char *new_and_expected, size_t bytes,
                  void *old)
{
    TRY(accumulate_lock(win, control));
    memcpy(old, place, bytes);
    if (memcmp(place, new_and_expected + bytes, bytes) == 0)
        memcpy(place, new_and_expected, bytes);
    return accumulate_unlock(control);
}

/* An accumulate is atomic for each predefined element, so a piece must hold whole elements. */
static size_t piece_bytes(const struct operation *operation)
{
    size_t element = (size_t)operation->target.type->basic->size;
    return MIN(operation->target.bytes, PIECE_BYTES - PIECE_BYTES % element);
}

static int accumulate_directly(const struct operation *operation, struct control *control)
{
    char copy[PIECE_BYTES], old[PIECE_BYTES];
    for (size_t done = 0, most = piece_bytes(operation); done < operation->target.bytes; done += most) {
        size_t piece = MIN(most, operation->target.bytes - done);
        struct slice place = slice_of_data(&operation->target, done, piece);
        struct slice source = operation->source ? slice_of_data(operation->source, done, piece) : (struct slice){0};
        if (source.bytes && !source.start)
            slice_pack(&source, copy);
        TRY(accumulate_in_place(operation->win, control, &operation->reducer, &place,
                                source.start ? source.start : copy, operation->result ? old : NULL));
        if (operation->result)
            data_unpack(operation->result, done, old, piece);
    }
    return MPI_SUCCESS;
}

static int run_directly(struct operation *operation, const struct target *target)
{
    size_t bytes = operation->target.bytes;
    operation->target.origin += (MPI_Aint)target->memory;
    if (operation->opcode == COMPARE_AND_SWAP)
        return swap_in_place(operation->win, target->control, data_buffer(&operation->target),
                             data_buffer(operation->source), bytes, data_buffer(operation->result));
    if (operation->opcode != PUT && operation->opcode != GET)
        return accumulate_directly(operation, target->control);
    struct slice there = slice_of_data(&operation->target, 0, bytes);
    struct slice here = slice_of_data(operation->opcode == PUT ? operation->source : operation->result, 0, bytes);
    slice_copy(operation->opcode == PUT ? &there : &here, operation->opcode == PUT ? &here : &there);
    return MPI_SUCCESS;
}

/* ---- By active messages ---- */

static void send_pattern(struct operation *operation)
{
    struct pattern *pattern = &operation->pattern;
    struct am_header header = {operation->opcode, .run_count = pattern->count, .bytes = pattern->bytes};
    if (operation->reducer.op) {
        header.op = (uint32_t)operation->reducer.op->code;
        header.type = operation->target.type->basic->code;
    }
    if (pattern->bytes && !operation->error)
        operation->error = am_send(operation->win, operation->rank, header, pattern->runs, operation->source,
                                   operation->result, operation->offset);
    operation->offset += pattern->bytes;
    pattern_clear(pattern, 0);
}

static void collect_runs(struct walk *walk, const struct runs *runs)
{
    struct operation *operation = (struct operation *)walk;
    pattern_add(&operation->pattern, runs);
    /* Send only whole elements. A padded pair such as MPI_SHORT_INT is two runs, so leave one entry spare for its
     * second run. */
    if (operation->pattern.count >= MAX_RUNS - 1 &&
        (!operation->reducer.op || operation->pattern.bytes % (size_t)operation->target.type->basic->size == 0))
        send_pattern(operation);
}

static int run_by_am(struct operation *operation, struct target *target)
{
    struct runs runs[MAX_RUNS];
    const struct data *place = &operation->target;
    operation->walk.visit = collect_runs;
    operation->pattern = (struct pattern){.runs = runs, .capacity = MAX_RUNS};
    for (size_t most = operation->reducer.op ? piece_bytes(operation) : place->bytes;
         operation->offset < place->bytes;) {
        datatype_walk(&operation->walk, place->type, place->origin, (MPI_Count)operation->offset,
                      (MPI_Count)MIN(most, place->bytes - operation->offset));
        send_pattern(operation);
    }
    operation->pattern.runs = NULL;
    /* A reply shows that all earlier messages are done, so no flush is needed. In a dynamic window only a flush
     * reports a rejected access. */
    bool is_dirty = !operation->result || operation->win->flavor == MPI_WIN_FLAVOR_DYNAMIC;
    operation->win->dirty_count += is_dirty - target->is_dirty;
    target->is_dirty = is_dirty;
    return operation->error;
}

/* ---- Checks ---- */

static int describe_own(struct data *data, const void *buffer, MPI_Count count, struct datatype *type,
                        const struct data_names *names)
{
    TRY(data_describe(data, buffer, count, type, names));
    return data_require_host(data, names->buffer);
}

/* As with a send and a receive, the receiving side may be larger than the data. */
static int check_lengths(struct operation *operation)
{
    const struct data *source = operation->source, *result = operation->result;
    size_t *bytes = &operation->target.bytes;
    if (source && source->bytes > *bytes)
        return fail(MPI_ERR_TRUNCATE, "origin_count comes to %zu bytes, but target_count to %zu", source->bytes,
                    *bytes);
    *bytes = source ? source->bytes : *bytes;
    if (result && *bytes > result->bytes)
        return fail(MPI_ERR_TRUNCATE, "target_count comes to %zu bytes, but %s to %zu", *bytes,
                    operation->opcode == GET ? "origin_count" : "result_count", result->bytes);
    return MPI_SUCCESS;
}

static int describe_target(struct operation *operation, MPI_Aint disp, MPI_Count count, struct datatype *type)
{
    static const struct data_names names = {"target_disp", "target_count", "target_datatype"};
    struct win *win = operation->win;
    TRY(group_check_rank(win->group, operation->rank, "target_rank"));
    TRY(data_describe(&operation->target, win, count, type, &names)); /* `win` is a dummy host address */
    if (operation->opcode != COMPARE_AND_SWAP)
        TRY(check_lengths(operation));
    operation->target.origin = disp;
    if (win->flavor == MPI_WIN_FLAVOR_DYNAMIC || !operation->target.bytes)
        return MPI_SUCCESS;
    if (disp < 0)
        return fail_negative(MPI_ERR_DISP, "target_disp", disp);
    const struct target *target = &win->targets[operation->rank];
    int128 origin = (int128)disp * target->unit, reach = (int128)(count - 1) * type->extent;
    int128 low = origin + type->true_lb + MIN(reach, 0),
           high = origin + type->true_lb + type->true_extent + MAX(reach, 0);
    if (low < 0 || high > target->size)
        return fail(MPI_ERR_RMA_RANGE, "target_disp and target_count give bytes %.0Lf to %.0Lf, but rank %d has %lld",
                    (long double)low, (long double)high - 1, operation->rank, (long long)target->size);
    operation->target.origin = (MPI_Aint)origin;
    return MPI_SUCCESS;
}

static int describe_accumulate(struct operation *operation, struct op *op, MPI_Count count, struct datatype *type)
{
    if (op->code == OP_USER)
        return fail(MPI_ERR_OP, "op must be a predefined one");
    if (op->code == OP_NO_OP && operation->opcode == ACCUMULATE)
        return fail(MPI_ERR_OP, "op is MPI_NO_OP, which only calls that fetch can have");
    if (!count || !type->size) /* with no data, any operator is valid */
        return MPI_SUCCESS;
    if (!type->basic)
        return fail(MPI_ERR_TYPE, "target_datatype mixes several predefined ones");
    if (operation->source && operation->source->bytes && operation->source->type->basic != type->basic)
        return fail(MPI_ERR_TYPE, "origin_datatype and target_datatype consist of different predefined ones");
    return reducer_describe(&operation->reducer, op, type);
}

static int dispatch(struct operation *operation)
{
    struct target *target = &operation->win->targets[operation->rank];
    TRY(epoch_check_access(operation->win, operation->rank));
    if (!operation->target.bytes)
        return MPI_SUCCESS;
    return target->memory && target->control ? run_directly(operation, target) : run_by_am(operation, target);
}

/* `request` is NULL except in MPI_Rput and its like. */
static int run(struct operation *operation, MPI_Aint disp, MPI_Count count, struct datatype *type,
               struct request **request)
{
    struct win *win = operation->win;
    if (operation->rank != MPI_PROC_NULL)
        TRY(describe_target(operation, disp, count, type));
    win_mutex_lock(win);
    int error = operation->rank == MPI_PROC_NULL ? MPI_SUCCESS : dispatch(operation);
    return win_mutex_unlock(win, error || !request ? error : am_request_create(win, request));
}

/* ---- Plain data in mapped memory, from a program with one thread in MPI ---- */

/* Where the target's data is, if it may be accessed at once and has `bytes`. NULL leaves it to the general path. */
static ALWAYS_INLINE char *find_place(const struct win *win, int rank, MPI_Aint disp, MPI_Count count,
                                      const struct datatype *type, size_t bytes)
{
    size_t offset, target_bytes;
    if (!process.serial || (unsigned)rank >= (unsigned)win->group->size || !is_plain(count, type, &target_bytes))
        return NULL;
    const struct target *target = &win->targets[rank];
    if (!target->memory || !target->control || target->lock == DEFERRED || !epoch_covers(win, target) ||
        __builtin_mul_overflow((size_t)disp, (size_t)target->unit, &offset) || offset > (size_t)target->size ||
        bytes > (size_t)target->size - offset || bytes != target_bytes || !bytes)
        return NULL;
    return target->memory + offset;
}

/* memmove(), without the call for the commonest size. */
static ALWAYS_INLINE void move_bytes(void *to, const void *from, size_t bytes)
{
    bytes == sizeof(uint64_t) ? memmove(to, from, sizeof(uint64_t)) : memmove(to, from, bytes);
}

/* For a predefined type on all sides, and an operator that the engine has. Returns whether it has made the call. */
static ALWAYS_INLINE bool accumulate_plain(const void *operands, void *old, MPI_Count count,
                                           const struct datatype *type, int rank, MPI_Aint disp, const struct op *op,
                                           struct win *win, int *error)
{
    size_t bytes;
    char *place;
    if (!is_plain_on_host(operands, count, type, &bytes) || !(type->engine_ops >> op->code & 1) ||
        bytes > PIECE_BYTES || old == operands || !(place = find_place(win, rank, disp, count, type, bytes)))
        return false;
    struct control *control = win->targets[rank].control;
    if ((*error = accumulate_lock(win, control)))
        return true;
    if (old)
        move_bytes(old, place, bytes);
    tutti_reduce_local(operands, place, (size_t)count * type->components, type->engine_type, op->code);
    accumulate_unlock(control);
    return true;
}

/* ---- The calls ---- */

static NOINLINE int put_or_get(const void *origin_addr, MPI_Count origin_count, struct datatype *origin_datatype,
                               int target_rank, MPI_Aint target_disp, MPI_Count target_count,
                               struct datatype *target_datatype, struct win *win, int puts, struct request **request)
{
    struct data own;
    struct operation operation = {{0}, win, target_rank, puts ? PUT : GET, puts ? &own : NULL, puts ? NULL : &own};
    TRY(describe_own(&own, origin_addr, origin_count, origin_datatype, &origin_names));
    return run(&operation, target_disp, target_count, target_datatype, request);
}

SHORT_PATH int mpi_put_get(const void *origin_addr, MPI_Count origin_count, struct datatype *origin_datatype,
                           int target_rank, MPI_Aint target_disp, MPI_Count target_count,
                           struct datatype *target_datatype, struct win *win, int puts, int form,
                           struct request **request)
{
    size_t bytes;
    char *place;
    if (form != BLOCKING || !is_plain_on_host(origin_addr, origin_count, origin_datatype, &bytes) ||
        !(place = find_place(win, target_rank, target_disp, target_count, target_datatype, bytes)))
        return put_or_get(origin_addr, origin_count, origin_datatype, target_rank, target_disp, target_count,
                          target_datatype, win, puts, request);
    move_bytes(puts ? place : (void *)origin_addr, puts ? origin_addr : place, bytes);
    return MPI_SUCCESS;
}

int mpi_accumulate(const void *origin_addr, MPI_Count origin_count, struct datatype *origin_datatype, int target_rank,
                   MPI_Aint target_disp, MPI_Count target_count, struct datatype *target_datatype, struct op *op,
                   struct win *win, int form, struct request **request)
{
    int error;
    if (form == BLOCKING && origin_datatype == target_datatype && origin_count == target_count &&
        accumulate_plain(origin_addr, NULL, origin_count, origin_datatype, target_rank, target_disp, op, win, &error))
        return error;
    struct data source;
    struct operation operation = {{0}, win, target_rank, ACCUMULATE, &source};
    TRY(describe_own(&source, origin_addr, origin_count, origin_datatype, &origin_names));
    TRY(describe_accumulate(&operation, op, target_count, target_datatype));
    return run(&operation, target_disp, target_count, target_datatype, request);
}

int mpi_get_accumulate(const void *origin_addr, MPI_Count origin_count, struct datatype *origin_datatype,
                       void *result_addr, MPI_Count result_count, struct datatype *result_datatype, int target_rank,
                       MPI_Aint target_disp, MPI_Count target_count, struct datatype *target_datatype, struct op *op,
                       struct win *win, int form, struct request **request)
{
    (void)form;
    struct data source, result;
    struct operation operation = {{0},    win, target_rank, GET_ACCUMULATE, op->code == OP_NO_OP ? NULL : &source,
                                  &result};
    if (operation.source)
        TRY(describe_own(&source, origin_addr, origin_count, origin_datatype, &origin_names));
    TRY(describe_own(&result, result_addr, result_count, result_datatype, &result_names));
    TRY(describe_accumulate(&operation, op, target_count, target_datatype));
    return run(&operation, target_disp, target_count, target_datatype, request);
}

int mpi_fetch_and_op(const void *origin_addr, void *result_addr, struct datatype *datatype, int target_rank,
                     MPI_Aint target_disp, struct op *op, struct win *win)
{
    int error;
    if (is_plain_on_host(result_addr, 1, datatype, &(size_t){0}) &&
        accumulate_plain(origin_addr, result_addr, 1, datatype, target_rank, target_disp, op, win, &error))
        return error;
    return mpi_get_accumulate(origin_addr, 1, datatype, result_addr, 1, datatype, target_rank, target_disp, 1, datatype,
                              op, win, BLOCKING, NULL);
}

int mpi_compare_and_swap(const void *origin_addr, const void *compare_addr, void *result_addr,
                         struct datatype *datatype, int target_rank, MPI_Aint target_disp, struct win *win)
{
    char both[2 * MAX_SWAP_BYTES];
    struct data new, expected, result;
    bool is_integral = datatype->ops & (1 << TUTTI_BAND | 1 << TUTTI_LAND);
    if (datatype->block_count || datatype->size > MAX_SWAP_BYTES || (follows_mpich && !is_integral))
        return fail(MPI_ERR_TYPE, "datatype must be a predefined integer, logical or byte");
    TRY(describe_own(&new, origin_addr, 1, datatype, &origin_names));
    TRY(describe_own(&expected, compare_addr, 1, datatype, &(struct data_names){"compare_addr", "", "datatype"}));
    TRY(describe_own(&result, result_addr, 1, datatype, &result_names));
    data_pack(&new, 0, both, new.bytes);
    data_pack(&expected, 0, both + new.bytes, new.bytes);
    struct data source = data_of_bytes(both, 2 * new.bytes);
    return run(&(struct operation){{0}, win, target_rank, COMPARE_AND_SWAP, &source, &result}, target_disp, 1, datatype,
               NULL);
}
