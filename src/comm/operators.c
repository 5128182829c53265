/* The types' and operators' names, and the operators that programs make. */
#include "comm/arguments.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_USER_OP = 256, MAX_USER_OPS = 1 << 20 };

#define TYPE_SIZE(type, name, bytes) bytes,
const unsigned char type_sizes[] = {TUTTI_TYPES(TYPE_SIZE)};

struct entry {
    struct reducer reducer; /* OP_NONE while it is free */
    tutti_type type;        /* of a scalar */
    int next_free;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct {
    struct entry *entries;
    int count, first_free;
} table;

size_t tutti_type_size(tutti_type type)
{
    return (unsigned)type < TUTTI_TYPE_COUNT ? type_sizes[type] : 0;
}

const char *tutti_type_name(tutti_type type)
{
#define TYPE_NAME(type, name, bytes) name,
    static const char *const names[] = {TUTTI_TYPES(TYPE_NAME)};
    return (unsigned)type < TUTTI_TYPE_COUNT ? names[type] : NULL;
}

static struct entry *find(tutti_op op)
{
    struct entry *entry =
        op >= FIRST_USER_OP && op - FIRST_USER_OP < table.count ? &table.entries[op - FIRST_USER_OP] : NULL;
    return entry && entry->reducer.op != OP_NONE ? entry : NULL;
}

static struct entry copy_of(tutti_op op)
{
    pthread_mutex_lock(&lock);
    struct entry copy = find(op) ? *find(op) : (struct entry){.reducer.op = OP_NONE};
    pthread_mutex_unlock(&lock);
    return copy;
}

const char *tutti_op_name(tutti_op op)
{
#define OP_NAME(op, name) name,
    static const char *const names[] = {TUTTI_OPS(OP_NAME)[OP_PREMUL_SUM] = "premulsum", [OP_USER] = "user", NULL};
    return names[(unsigned)op < TUTTI_OP_COUNT ? op : copy_of(op).reducer.op];
}

tutti_status reducer_find(struct reducer *reducer, tutti_op op, tutti_type type)
{
    struct entry entry = copy_of(op);
    *reducer = entry.reducer;
    if ((unsigned)op < TUTTI_OP_COUNT)
        return fail(TUTTI_ERR_ARGUMENT, "op %s takes integers, not %s", tutti_op_name(op), tutti_type_name(type));
    if (reducer->op == OP_NONE)
        return fail(TUTTI_ERR_ARGUMENT, "op %d is not one of Tutti's, or has been destroyed", op);
    if (reducer->op == OP_PREMUL_SUM && entry.type != type)
        return fail(TUTTI_ERR_ARGUMENT, "type is %s, but the operator's scalar is %s", tutti_type_name(type),
                    tutti_type_name(entry.type));
    return TUTTI_OK;
}

tutti_status tutti_reduce_local(const void *left, void *right, size_t count, tutti_type type, tutti_op op)
{
    size_t bytes = 0;
    if (check_type(type) || check_count(count, type_sizes[type], "", &bytes) || check_buffer(left, bytes, "left") ||
        check_buffer(right, bytes, "right"))
        return TUTTI_ERR_ARGUMENT;
    if ((unsigned)op >= TUTTI_OP_COUNT)
        return fail(TUTTI_ERR_ARGUMENT, "op %d is not a built-in one", op);
    kernel_reduce *reduce = (kernels ? kernels : kernel_set_at(0))->reduce[type][op];
    if (!reduce)
        return reducer_find(&(struct reducer){0}, op, type);
    reduce(&(struct kernel_args){(const void *[]){left, right}, 2, count, right, .divisor = 2});
    return TUTTI_OK;
}

static bool grow(void)
{
    int count = table.count ? 2 * table.count : 16;
    struct entry *entries = count <= MAX_USER_OPS ? realloc(table.entries, (size_t)count * sizeof *entries) : NULL;
    if (!entries)
        return false;
    for (table.entries = entries; table.count < count; table.count++)
        entries[table.count] = (struct entry){.reducer.op = OP_NONE, .next_free = table.count + 1};
    return true;
}

static tutti_status add(tutti_op *op, struct entry entry)
{
    if (!op)
        return fail(TUTTI_ERR_ARGUMENT, "op is NULL");
    pthread_mutex_lock(&lock);
    bool has_room = table.first_free < table.count || grow();
    if (has_room) {
        int index = table.first_free;
        table.first_free = table.entries[index].next_free;
        table.entries[index] = entry;
        *op = FIRST_USER_OP + index;
    }
    pthread_mutex_unlock(&lock);
    return has_room ? TUTTI_OK : fail(TUTTI_ERR_MEMORY, "no room for another operator; the limit is %d", MAX_USER_OPS);
}

tutti_status tutti_op_create_premul_sum(tutti_op *op, const void *scalar, tutti_type type)
{
    if (check_type(type) || check_buffer(scalar, type_sizes[type], "scalar"))
        return TUTTI_ERR_ARGUMENT;
    struct entry entry = {{OP_PREMUL_SUM, .commutative = true, .operand_bytes = type_sizes[type]}, type};
    memcpy(&entry.reducer.scalar, scalar, type_sizes[type]);
    return add(op, entry);
}

tutti_status tutti_op_create_device_premul_sum(tutti_op *op, const void *scalar, tutti_type type)
{
    if (check_type(type) || check_buffer(scalar, type_sizes[type], "scalar"))
        return TUTTI_ERR_ARGUMENT;
    struct reducer reducer = {OP_PREMUL_SUM, true, .is_on_device = true, type_sizes[type], .scalar = (uintptr_t)scalar};
    return add(op, (struct entry){reducer, type});
}

tutti_status tutti_op_create(tutti_op *op, tutti_combine *combine, void *context, size_t operand_bytes, int commutative)
{
    if (!combine)
        return fail(TUTTI_ERR_ARGUMENT, "combine is NULL");
    if (operand_bytes < 1 || operand_bytes > (size_t)1 << 40)
        return fail(TUTTI_ERR_ARGUMENT, "operand_bytes is %zu, but must be 1 to 2^40", operand_bytes);
    return add(op, (struct entry){
                       {OP_USER, commutative, .operand_bytes = operand_bytes, .combine = combine, .context = context}});
}

tutti_status tutti_op_destroy(tutti_op op)
{
    pthread_mutex_lock(&lock);
    struct entry *entry = find(op);
    if (entry) {
        *entry = (struct entry){.reducer.op = OP_NONE, .next_free = table.first_free};
        table.first_free = op - FIRST_USER_OP;
    }
    pthread_mutex_unlock(&lock);
    return entry ? TUTTI_OK : fail(TUTTI_ERR_ARGUMENT, "op %d is not one that the program has made", op);
}
