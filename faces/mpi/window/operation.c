/* Put, get and the accumulates: in place where the target's memory is mapped, and else cut into orders. */
#include "window.h"

#include <sched.h>

enum { LARGEST_SWAP = 16 };

struct operation {
    struct walk walk;
    struct win *win;
    int rank;
    enum verb verb;
    const struct data *given, *taken; /* either may be NULL */
    struct data target;               /* its origin is a displacement in bytes */
    struct fold fold;                 /* of an update */

    /* While it is cut into orders. */
    struct pattern pattern;
    size_t offset;
    int error;
};

static const struct data_names origin_names = {"origin_addr", "origin_count", "origin_datatype"};
static const struct data_names result_names = {"result_addr", "result_count", "result_datatype"};

/* ---- In place ---- */

/* The holder only copies one piece, but it may have lost its core, or its life. */
static int guard_take(struct win *win, struct control *control)
{
    for (unsigned tries = 1; atomic_exchange_explicit(&control->is_updating, true, memory_order_acquire);)
        while (atomic_load_explicit(&control->is_updating, memory_order_relaxed))
            if (++tries % 256 == 0 && sched_yield() == 0)
                TRY(engine_result(tutti_comm_status(win->engine)));
    return MPI_SUCCESS;
}

static int guard_give(struct control *control)
{
    atomic_store_explicit(&control->is_updating, false, memory_order_release); /* pairs with guard_take() */
    return MPI_SUCCESS;
}

int update_in_place(struct win *win, struct control *control, const struct fold *fold, const struct slice *place,
                    const void *operands, void *old)
{
    char copy[PIECE_BYTES], *values = place->start ? place->start : copy;
    TRY(guard_take(win, control));
    if (!place->start)
        slice_pack(place, copy);
    if (old)
        memcpy(old, values, place->bytes);
    fold_streams(operands, values, place->bytes / fold->operand_bytes, (void *)fold);
    if (!place->start && fold->op->code != OP_NO_OP)
        slice_unpack(place, copy);
    return guard_give(control);
}

int swap_in_place(struct win *win, struct control *control, char *place, const char *new_and_expected, size_t bytes,
                  void *old)
{
    TRY(guard_take(win, control));
    memcpy(old, place, bytes);
    if (memcmp(place, new_and_expected + bytes, bytes) == 0)
        memcpy(place, new_and_expected, bytes);
    return guard_give(control);
}

/* An update is atomic for each predefined element, so it is cut only between them. */
static size_t piece_bytes(const struct operation *operation)
{
    size_t element = (size_t)operation->target.type->basic->size;
    return MIN(operation->target.bytes, PIECE_BYTES - PIECE_BYTES % element);
}

static int update_directly(const struct operation *operation, struct control *control)
{
    char copy[PIECE_BYTES], old[PIECE_BYTES];
    for (size_t done = 0, most = piece_bytes(operation); done < operation->target.bytes; done += most) {
        size_t piece = MIN(most, operation->target.bytes - done);
        struct slice place = slice_of_data(&operation->target, done, piece);
        struct slice given = operation->given ? slice_of_data(operation->given, done, piece) : (struct slice){0};
        if (given.bytes && !given.start)
            slice_pack(&given, copy);
        TRY(update_in_place(operation->win, control, &operation->fold, &place, given.start ? given.start : copy,
                            operation->taken ? old : NULL));
        if (operation->taken)
            data_unpack(operation->taken, done, old, piece);
    }
    return MPI_SUCCESS;
}

static int run_directly(struct operation *operation, const struct target *target)
{
    size_t bytes = operation->target.bytes;
    operation->target.origin += (MPI_Aint)target->memory;
    if (operation->verb == SWAP_IF_EQUAL)
        return swap_in_place(operation->win, target->control, data_buffer(&operation->target),
                             data_buffer(operation->given), bytes, data_buffer(operation->taken));
    if (operation->verb != PUT && operation->verb != GET)
        return update_directly(operation, target->control);
    struct slice there = slice_of_data(&operation->target, 0, bytes);
    struct slice here = slice_of_data(operation->verb == PUT ? operation->given : operation->taken, 0, bytes);
    slice_copy(operation->verb == PUT ? &there : &here, operation->verb == PUT ? &here : &there);
    return MPI_SUCCESS;
}

/* ---- By orders ---- */

static void send_pattern(struct operation *operation)
{
    struct pattern *pattern = &operation->pattern;
    struct order order = {operation->verb, .run_count = pattern->count, .bytes = pattern->bytes};
    if (operation->fold.op) {
        order.op = (uint32_t)operation->fold.op->code;
        order.type = operation->target.type->basic->code;
    }
    if (pattern->bytes && !operation->error)
        operation->error = order_send(operation->win, operation->rank, order, pattern->runs, operation->given,
                                      operation->taken, operation->offset);
    operation->offset += pattern->bytes;
    pattern_clear(pattern, 0);
}

static void note_runs(struct walk *walk, const struct runs *runs)
{
    struct operation *operation = (struct operation *)walk;
    pattern_add(&operation->pattern, runs);
    /* A pair with a gap in it is two runs, so one entry is kept for the second. */
    if (operation->pattern.count >= MOST_RUNS - 1 &&
        (!operation->fold.op || operation->pattern.bytes % (size_t)operation->target.type->basic->size == 0))
        send_pattern(operation);
}

static int run_by_orders(struct operation *operation, struct target *target)
{
    struct runs runs[MOST_RUNS];
    const struct data *place = &operation->target;
    operation->walk.visit = note_runs;
    operation->pattern = (struct pattern){.runs = runs, .capacity = MOST_RUNS};
    for (size_t most = operation->fold.op ? piece_bytes(operation) : place->bytes; operation->offset < place->bytes;) {
        datatype_walk(&operation->walk, place->type, place->origin, (MPI_Count)operation->offset,
                      (MPI_Count)MIN(most, place->bytes - operation->offset));
        send_pattern(operation);
    }
    operation->pattern.runs = NULL;
    /* A reply tells as much as a flush would, unless the target may have turned the order down. */
    bool is_dirty = !operation->taken || operation->win->flavor == MPI_WIN_FLAVOR_DYNAMIC;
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

/* As in a message, the side that receives may have room to spare. */
static int check_lengths(struct operation *operation)
{
    const struct data *given = operation->given, *taken = operation->taken;
    size_t *bytes = &operation->target.bytes;
    if (given && given->bytes > *bytes)
        return fail(MPI_ERR_TRUNCATE, "origin_count comes to %zu bytes, but target_count to %zu", given->bytes, *bytes);
    *bytes = given ? given->bytes : *bytes;
    if (taken && *bytes > taken->bytes)
        return fail(MPI_ERR_TRUNCATE, "target_count comes to %zu bytes, but %s to %zu", *bytes,
                    operation->verb == GET ? "origin_count" : "result_count", taken->bytes);
    return MPI_SUCCESS;
}

static int describe_target(struct operation *operation, MPI_Aint disp, MPI_Count count, struct datatype *type)
{
    static const struct data_names names = {"target_disp", "target_count", "target_datatype"};
    struct win *win = operation->win;
    TRY(group_check_rank(win->group, operation->rank, "target_rank"));
    TRY(data_describe(&operation->target, win, count, type, &names)); /* any address on the host will do */
    if (operation->verb != SWAP_IF_EQUAL)
        TRY(check_lengths(operation));
    operation->target.origin = disp;
    if (win->flavor == MPI_WIN_FLAVOR_DYNAMIC || !operation->target.bytes)
        return MPI_SUCCESS;
    if (disp < 0)
        return fail_negative(MPI_ERR_DISP, "target_disp", disp);
    const struct target *target = &win->targets[operation->rank];
    wide origin = (wide)disp * target->unit, reach = (wide)(count - 1) * type->extent;
    wide low = origin + type->true_lb + MIN(reach, 0),
         high = origin + type->true_lb + type->true_extent + MAX(reach, 0);
    if (low < 0 || high > target->size)
        return fail(MPI_ERR_RMA_RANGE, "target_disp and target_count give bytes %.0Lf to %.0Lf, but rank %d has %lld",
                    (long double)low, (long double)high - 1, operation->rank, (long long)target->size);
    operation->target.origin = (MPI_Aint)origin;
    return MPI_SUCCESS;
}

static int describe_update(struct operation *operation, struct op *op, MPI_Count count, struct datatype *type)
{
    if (op->code == OP_USER)
        return fail(MPI_ERR_OP, "op must be a predefined one");
    if (op->code == OP_NO_OP && operation->verb == UPDATE)
        return fail(MPI_ERR_OP, "op is MPI_NO_OP, which only calls that fetch can have");
    if (!count || !type->size) /* any operator is defined on nothing */
        return MPI_SUCCESS;
    if (!type->basic)
        return fail(MPI_ERR_TYPE, "target_datatype mixes several predefined ones");
    if (operation->given && operation->given->bytes && operation->given->type->basic != type->basic)
        return fail(MPI_ERR_TYPE, "origin_datatype and target_datatype consist of different predefined ones");
    return fold_describe(&operation->fold, op, type);
}

static int dispatch(struct operation *operation)
{
    struct target *target = &operation->win->targets[operation->rank];
    TRY(epoch_admit(operation->win, operation->rank));
    if (!operation->target.bytes)
        return MPI_SUCCESS;
    return target->memory && target->control ? run_directly(operation, target) : run_by_orders(operation, target);
}

/* `request` is NULL unless one is wanted. */
static int run(struct operation *operation, MPI_Aint disp, MPI_Count count, struct datatype *type,
               struct request **request)
{
    struct win *win = operation->win;
    if (operation->rank != MPI_PROC_NULL)
        TRY(describe_target(operation, disp, count, type));
    win_enter(win);
    int error = operation->rank == MPI_PROC_NULL ? MPI_SUCCESS : dispatch(operation);
    return win_leave(win, error || !request ? error : errands_watch(win, request));
}

/* ---- The calls ---- */

int mpi_transfer(const void *origin_addr, MPI_Count origin_count, struct datatype *origin_datatype, int target_rank,
                 MPI_Aint target_disp, MPI_Count target_count, struct datatype *target_datatype, struct win *win,
                 int puts, int form, struct request **request)
{
    (void)form;
    struct data own;
    struct operation operation = {{0}, win, target_rank, puts ? PUT : GET, puts ? &own : NULL, puts ? NULL : &own};
    TRY(describe_own(&own, origin_addr, origin_count, origin_datatype, &origin_names));
    return run(&operation, target_disp, target_count, target_datatype, request);
}

int mpi_accumulate(const void *origin_addr, MPI_Count origin_count, struct datatype *origin_datatype, int target_rank,
                   MPI_Aint target_disp, MPI_Count target_count, struct datatype *target_datatype, struct op *op,
                   struct win *win, int form, struct request **request)
{
    (void)form;
    struct data given;
    struct operation operation = {{0}, win, target_rank, UPDATE, &given};
    TRY(describe_own(&given, origin_addr, origin_count, origin_datatype, &origin_names));
    TRY(describe_update(&operation, op, target_count, target_datatype));
    return run(&operation, target_disp, target_count, target_datatype, request);
}

int mpi_get_accumulate(const void *origin_addr, MPI_Count origin_count, struct datatype *origin_datatype,
                       void *result_addr, MPI_Count result_count, struct datatype *result_datatype, int target_rank,
                       MPI_Aint target_disp, MPI_Count target_count, struct datatype *target_datatype, struct op *op,
                       struct win *win, int form, struct request **request)
{
    (void)form;
    struct data given, taken;
    struct operation operation = {{0},   win, target_rank, FETCH_AND_UPDATE, op->code == OP_NO_OP ? NULL : &given,
                                  &taken};
    if (operation.given)
        TRY(describe_own(&given, origin_addr, origin_count, origin_datatype, &origin_names));
    TRY(describe_own(&taken, result_addr, result_count, result_datatype, &result_names));
    TRY(describe_update(&operation, op, target_count, target_datatype));
    return run(&operation, target_disp, target_count, target_datatype, request);
}

int mpi_fetch_and_op(const void *origin_addr, void *result_addr, struct datatype *datatype, int target_rank,
                     MPI_Aint target_disp, struct op *op, struct win *win)
{
    return mpi_get_accumulate(origin_addr, 1, datatype, result_addr, 1, datatype, target_rank, target_disp, 1, datatype,
                              op, win, BLOCKING, NULL);
}

int mpi_compare_and_swap(const void *origin_addr, const void *compare_addr, void *result_addr,
                         struct datatype *datatype, int target_rank, MPI_Aint target_disp, struct win *win)
{
    char both[2 * LARGEST_SWAP];
    struct data new, expected, taken;
    if (datatype->block_count || datatype->size > LARGEST_SWAP)
        return fail(MPI_ERR_TYPE, "datatype must be a predefined integer, logical or byte");
    TRY(describe_own(&new, origin_addr, 1, datatype, &origin_names));
    TRY(describe_own(&expected, compare_addr, 1, datatype, &(struct data_names){"compare_addr", "", "datatype"}));
    TRY(describe_own(&taken, result_addr, 1, datatype, &result_names));
    data_pack(&new, 0, both, new.bytes);
    data_pack(&expected, 0, both + new.bytes, new.bytes);
    struct data given = data_of_bytes(both, 2 * new.bytes);
    return run(&(struct operation){{0}, win, target_rank, SWAP_IF_EQUAL, &given, &taken}, target_disp, 1, datatype,
               NULL);
}
