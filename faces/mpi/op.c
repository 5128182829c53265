/* Operators, and how each is applied to the streams of a datatype. */
#include "datatype.h"

#define ROW(name, number) [number] = {MPI_##name, "MPI_" #name}
static struct {
    MPI_Op handle;
    const char *name;
    struct op op;
} rows[OP_USER] = {
    ROW(SUM, TUTTI_SUM),   ROW(PROD, TUTTI_PROD),    ROW(MIN, TUTTI_MIN),    ROW(MAX, TUTTI_MAX),
    ROW(BAND, TUTTI_BAND), ROW(BOR, TUTTI_BOR),      ROW(BXOR, TUTTI_BXOR),  ROW(LAND, TUTTI_LAND),
    ROW(LOR, TUTTI_LOR),   ROW(LXOR, TUTTI_LXOR),    ROW(MINLOC, OP_MINLOC), ROW(MAXLOC, OP_MAXLOC),
    ROW(NO_OP, OP_NO_OP),  ROW(REPLACE, OP_REPLACE),
};

__attribute__((constructor)) static void predefine_ops(void)
{
    for (int code = 0; code < OP_USER; code++) {
        rows[code].op = (struct op){.code = code, .is_commutative = code < OP_REPLACE};
        if (rows[code].name) /* the engine has operators that MPI lacks */
            object_predefine(&rows[code].op, KIND_OP, (uintptr_t)rows[code].handle, rows[code].name);
    }
}

struct op *predefined_op(int code)
{
    return &rows[code].op;
}

static void op_destroy(void *self)
{
    struct op *op = self;
    if (op->destructor)
        op->destructor(op->state);
}

int mpi_op_create_x(MPIX_User_function_x *user_fn, MPIX_Destructor_function *destructor_fn, int commute,
                    void *extra_state, struct op **op)
{
    struct op *created = *op = object_create(KIND_OP, sizeof *created, op_destroy);
    created->code = OP_USER;
    created->is_commutative = commute;
    created->function = user_fn;
    created->destructor = destructor_fn;
    created->state = extra_state;
    return MPI_SUCCESS;
}

static void call_function(void *in, void *inout, MPI_Count length, MPI_Datatype datatype, void *function)
{
    ((MPI_User_function *)function)(in, inout, &(int){(int)length}, &datatype);
}

static void call_large_function(void *in, void *inout, MPI_Count length, MPI_Datatype datatype, void *function)
{
    ((MPI_User_function_c *)function)(in, inout, &length, &datatype);
}

int mpi_op_create(MPI_User_function *user_fn, int commute, struct op **op)
{
    return mpi_op_create_x(call_function, NULL, commute, user_fn, op);
}

int mpi_op_create_c(MPI_User_function_c *user_fn, int commute, struct op **op)
{
    return mpi_op_create_x(call_large_function, NULL, commute, user_fn, op);
}

int mpi_op_commutative(struct op *op, int *commute)
{
    *commute = op->is_commutative;
    return MPI_SUCCESS;
}

int reducer_describe(struct reducer *reducer, struct op *op, struct datatype *type)
{
    if (!op)
        return fail(MPI_ERR_OP, "op is null, freed or no operator");
    const struct datatype *basic = type->basic;
    bool is_arithmetic = op->code < OP_REPLACE && type->size;
    if (is_arithmetic && !(basic && basic->ops >> op->code & 1))
        return fail(MPI_ERR_OP, "op is %s, which is not defined on %s", op->object.name,
                    basic ? basic->object.name : "a datatype that mixes several");
    *reducer = (struct reducer){op, type, 1, is_arithmetic && basic->engine_ops >> op->code & 1};
    if (is_arithmetic || op->code == OP_USER)
        reducer->operand_bytes = (size_t)MAX(is_arithmetic ? basic->size : type->size, 1);
    return MPI_SUCCESS;
}

/* Calls a user-defined operator on buffers that have the datatype's layout, not packed ones. */
static void call_user(const struct reducer *reducer, MPI_Aint left, MPI_Aint right, MPI_Count count)
{
    for (MPI_Count done = 0; done < count; done += INT_MAX) {
        MPI_Datatype handle = (MPI_Datatype)object_get_handle(KIND_DATATYPE, reducer->type);
        MPI_Count length = MIN(count - done, INT_MAX);
        void *in = (void *)(left + done * reducer->type->extent),
             *inout = (void *)(right + done * reducer->type->extent);
        reducer->op->function(in, inout, length, handle, reducer->op->state);
    }
}

static void call_user_on_copies(const struct reducer *reducer, const char *left, char *right, size_t count)
{
    struct datatype *type = reducer->type;
    size_t size = (size_t)type->size, step = (size_t)llabs(type->extent);
    /* Elements that interleave go one at a time. */
    size_t most = step < (size_t)type->true_extent ? 1 : MIN(count, PIECE_BYTES / step + 1);
    MPI_Aint lowest = type->true_lb + MIN(type->extent, 0) * (MPI_Aint)(most - 1);
    size_t span = ((most - 1) * step + (size_t)type->true_extent + 128) / 64 * 64;
    char *room = reallocate(NULL, 2, span);
    struct data in = {.origin = ((MPI_Aint)room - lowest + 63) & -64, .type = type}, inout = in;
    inout.origin += (MPI_Aint)span;
    for (size_t done = 0; done < count; done += most) {
        size_t length = MIN(most, count - done);
        data_unpack(&in, 0, left + done * size, length * size);
        data_unpack(&inout, 0, right + done * size, length * size);
        call_user(reducer, in.origin, inout.origin, (MPI_Count)length);
        data_pack(&inout, 0, right + done * size, length * size);
    }
    free(room);
}

void reduce_streams(const void *left, void *right, size_t count, void *context)
{
    const struct reducer *reducer = context;
    const struct datatype *type = reducer->type;
    int code = reducer->op->code;
    if (!count || !type->size || code == OP_NO_OP)
        return;
    if (reducer->is_native)
        tutti_reduce_local(left, right, count * type->basic->components, type->basic->engine_type, code);
    else if (code == OP_REPLACE)
        memmove(right, left, count);
    else if (code != OP_USER)
        type->basic->arithmetic(code, left, right, count);
    else if (type->is_contiguous)
        call_user(reducer, (MPI_Aint)left - type->true_lb, (MPI_Aint)right - type->true_lb, (MPI_Count)count);
    else
        call_user_on_copies(reducer, left, right, count);
}

static size_t piece_bytes(const struct reducer *reducer)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): fail() never gives 0 */
    return MAX(PIECE_BYTES / reducer->operand_bytes, 1) * reducer->operand_bytes;
}

/* reduce_streams(), with `bytes` of the stream of `right`, from `offset` on, as the right operands. */
static void reduce_into(const struct reducer *reducer, const void *left, const struct data *right, size_t offset,
                        size_t bytes)
{
    if (!bytes)
        return;
    if (right->is_contiguous) {
        /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): fail() never gives 0 */
        reduce_streams(left, (char *)data_buffer(right) + offset, bytes / reducer->operand_bytes, (void *)reducer);
        return;
    }
    size_t most = MIN(bytes, piece_bytes(reducer));
    char *copy = reallocate(NULL, most, 1);
    for (size_t done = 0; done < bytes; done += most) {
        size_t piece = MIN(most, bytes - done);
        data_pack(right, offset + done, copy, piece);
        reduce_streams((const char *)left + done, copy, piece / reducer->operand_bytes, (void *)reducer);
        data_unpack(right, offset + done, copy, piece);
    }
    free(copy);
}

int mpi_reduce_local(const void *inbuf, void *inoutbuf, MPI_Count count, struct datatype *datatype, struct op *op)
{
    struct data in, inout;
    struct reducer reducer;
    TRY(data_describe(&in, inbuf, count, datatype, &(struct data_names){"inbuf", "count", "datatype"}));
    TRY(data_describe(&inout, inoutbuf, count, datatype, &(struct data_names){"inoutbuf", "count", "datatype"}));
    TRY(reducer_describe(&reducer, op, datatype));
    if (follows_mpich && inbuf == inoutbuf && in.bytes)
        return fail(MPI_ERR_BUFFER, "inbuf and inoutbuf are the same memory");
    TRY(data_require_host(&in, "inbuf"));
    TRY(data_require_host(&inout, "inoutbuf"));
    if (op->code == OP_USER) {
        call_user(&reducer, in.origin, inout.origin, count);
    } else if (in.is_contiguous) {
        reduce_into(&reducer, data_buffer(&in), &inout, 0, in.bytes);
    } else {
        char copy[PIECE_BYTES];
        for (size_t done = 0, piece; done < in.bytes; done += piece) {
            data_pack(&in, done, copy, piece = MIN(piece_bytes(&reducer), in.bytes - done));
            reduce_into(&reducer, copy, &inout, done, piece);
        }
    }
    return MPI_SUCCESS;
}
