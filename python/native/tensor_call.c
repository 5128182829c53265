/* From the arguments of a torch.distributed backend's method to an operation of the engine. As in tensor.h, false with
 * no exception declines them. Sizes are in bytes until to_elements(). */
#include "tensor.h"

#include <math.h>
#include <stdlib.h>

/* A call's input or output. Its blocks, one for each rank, are equal and back to back unless the buffer has counts. */
struct side {
    const char *name;
    struct buffer *buffer;
    size_t bytes; /* from the buffer's address to the end of its last block */
};

struct reader {
    struct tensors tensors;
    struct call call;
    struct side input, output;
    size_t rank, size;
    size_t *free_lists; /* room for the counts and offsets of both sides, if the call is varied */
};

/* ---- Sides ---- */

static PyObject *read_tensor(struct reader *reader, PyObject *argument, struct side *side)
{
    struct span span = {NULL};
    PyObject *tensor = tensor_read_only(&reader->tensors, argument, &span);
    side->buffer->address = span.address;
    side->bytes = span.bytes;
    return tensor;
}

static void give_lists(struct reader *reader, struct side *side)
{
    side->buffer->counts = reader->free_lists;
    side->buffer->offsets = reader->free_lists + reader->size;
    reader->free_lists += 2 * reader->size;
}

/* Separate tensors become blocks at offsets from the lowest. Torch wraps their list in another, except in alltoall. */
static bool read_list(struct reader *reader, PyObject *list, struct side *side)
{
    if (PyList_Size(list) == 1 && PyList_CheckExact(PyList_GetItem(list, 0)))
        list = PyList_GetItem(list, 0);
    if (PyList_Size(list) != (Py_ssize_t)reader->size) {
        PyErr_Format(PyExc_ValueError, "a list has %zd tensors, but the group has %zu ranks", PyList_Size(list),
                     reader->size);
        return false;
    }
    give_lists(reader, side);
    size_t *counts = side->buffer->counts, *offsets = side->buffer->offsets, start = SIZE_MAX, end = 0;
    for (size_t rank = 0; rank < reader->size; rank++) {
        struct span span;
        PyObject *tensor = PyList_GetItem(list, (Py_ssize_t)rank);
        if (!tensor || !tensor_read(&reader->tensors, tensor, &span))
            return false;
        counts[rank] = span.bytes;
        offsets[rank] = (size_t)span.address;
        if (span.bytes && offsets[rank] < start)
            start = offsets[rank];
        if (span.bytes && offsets[rank] + span.bytes > end)
            end = offsets[rank] + span.bytes;
    }
    for (size_t rank = 0; rank < reader->size; rank++)
        offsets[rank] = counts[rank] ? offsets[rank] - start : 0;
    side->buffer->address = end ? (char *)start : NULL;
    side->bytes = end ? end - start : 0;
    return true;
}

/* Divides a tensor's rows among the ranks as `splits` says, or equally if that list is empty. */
static bool read_splits(struct reader *reader, PyObject *tensor, PyObject *splits, struct side *side)
{
    Py_ssize_t rows = tensor_rows(tensor), given = PyList_Size(splits), size = (Py_ssize_t)reader->size, sum = 0;
    if (rows < 0 || given < 0)
        return false;
    if (!given && rows % size) {
        PyErr_Format(PyExc_ValueError, "the %s has %zd rows, which %zd ranks cannot share equally", side->name, rows,
                     size);
        return false;
    }
    if (!reader->call.is_varied)
        return true;
    give_lists(reader, side);
    size_t row_bytes = rows ? side->bytes / (size_t)rows : 0;
    bool is_valid = !given || given == size;
    for (Py_ssize_t rank = 0; is_valid && rank < size; rank++) {
        Py_ssize_t split = given ? PyNumber_AsSsize_t(PyList_GetItem(splits, rank), NULL) : rows / size;
        is_valid = split >= 0 && split <= rows - sum;
        side->buffer->offsets[rank] = (size_t)sum * row_bytes;
        side->buffer->counts[rank] = (size_t)split * row_bytes;
        sum += is_valid ? split : 0;
    }
    if ((!is_valid || sum != rows) && !PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "the %s's split sizes are %S, but must be %zd that add up to its %zd rows",
                     side->name, splits, size, rows);
    return !PyErr_Occurred();
}

static struct span own_block(const struct reader *reader, const struct side *side)
{
    const struct buffer *buffer = side->buffer;
    size_t bytes = buffer->counts ? buffer->counts[reader->rank] : side->bytes / reader->size;
    size_t offset = buffer->counts ? buffer->offsets[reader->rank] : reader->rank * bytes;
    return (struct span){bytes ? buffer->address + offset : NULL, bytes};
}

static bool check_bytes(const struct reader *reader, const char *what, const struct side *side, size_t bytes,
                        size_t wanted)
{
    if (bytes != wanted)
        PyErr_Format(PyExc_ValueError, "%s %s has %zu elements, but must have %zu", what, side->name,
                     tensor_elements(&reader->tensors, bytes), tensor_elements(&reader->tensors, wanted));
    return bytes == wanted;
}

/* ---- Overlap ---- */

struct block {
    size_t start, end;
    bool is_input;
};

static int by_start(const void *left, const void *right)
{
    const struct block *first = left, *second = right;
    return (first->start > second->start) - (first->start < second->start);
}

static struct block *add_blocks(const struct reader *reader, const struct side *side, struct block *blocks)
{
    const struct buffer *buffer = side->buffer;
    for (size_t i = 0; i < (buffer->counts ? reader->size : 1); i++) {
        size_t start = (size_t)buffer->address + (buffer->counts ? buffer->offsets[i] : 0);
        size_t bytes = buffer->counts ? buffer->counts[i] : side->bytes;
        if (bytes)
            *blocks++ = (struct block){start, start + bytes, side == &reader->input};
    }
    return blocks;
}

/* Whether the input and the output share no byte. The tensors of two lists may lie between each other. */
static bool are_apart(const struct reader *reader)
{
    size_t input = (size_t)reader->call.send.address, output = (size_t)reader->call.recv.address;
    if (input >= output + reader->output.bytes || output >= input + reader->input.bytes)
        return true;
    struct block *blocks = malloc(2 * reader->size * sizeof *blocks);
    if (!blocks) {
        PyErr_NoMemory();
        return false;
    }
    size_t count = (size_t)(add_blocks(reader, &reader->output, add_blocks(reader, &reader->input, blocks)) - blocks);
    qsort(blocks, count, sizeof *blocks, by_start);
    size_t ends[2] = {0, 0}, i = 0; /* of the output's and the input's blocks so far */
    for (; i < count && blocks[i].start >= ends[!blocks[i].is_input]; i++)
        if (blocks[i].end > ends[blocks[i].is_input])
            ends[blocks[i].is_input] = blocks[i].end;
    free(blocks);
    return i == count;
}

/* ---- Collectives ---- */

static bool read_in_place(struct reader *reader, PyObject *argument)
{
    if (!read_tensor(reader, argument, &reader->input))
        return false;
    reader->call.recv = reader->call.send;
    reader->call.count = reader->input.bytes;
    return true;
}

/* A gather or a scatter: `own` is one block, and `all` has one for each rank, where this rank needs it. */
static bool read_one_and_all(struct reader *reader, PyObject *own_argument, struct side *own, PyObject *all_argument,
                             struct side *all)
{
    struct call *call = &reader->call;
    if (!read_tensor(reader, own_argument, own))
        return false;
    call->count = own->bytes;
    if ((call->kind == GATHER || call->kind == SCATTER) && call->root != (int)reader->rank)
        return true;
    if (call->is_varied ? !read_list(reader, all_argument, all)
                        : !read_tensor(reader, all_argument, all) ||
                              !check_bytes(reader, "the", all, all->bytes, own->bytes * reader->size))
        return false;
    struct span block = own_block(reader, all);
    if (!check_bytes(reader, "this rank's part of the", all, block.bytes, own->bytes))
        return false;
    /* Another input in a list may be the same tensor, which a result in place would overwrite. */
    bool may_be_in_place = own == &reader->input || !call->is_varied;
    return (may_be_in_place && block.address == own->buffer->address) || are_apart(reader);
}

/* Its arguments are two lists, or two tensors and their split sizes. */
static bool read_alltoall(struct reader *reader, PyObject *const *arguments, bool has_splits)
{
    struct side *sides[] = {&reader->output, &reader->input};
    for (int i = 0; i < 2; i++) {
        PyObject *tensor = has_splits ? read_tensor(reader, arguments[i], sides[i]) : NULL;
        if (has_splits ? !tensor || !read_splits(reader, tensor, arguments[2 + i], sides[i])
                       : !read_list(reader, arguments[i], sides[i]))
            return false;
    }
    reader->call.count = own_block(reader, &reader->input).bytes;
    return check_bytes(reader, "this rank's part of the", &reader->output, own_block(reader, &reader->output).bytes,
                       reader->call.count) &&
           are_apart(reader);
}

static bool read_sides(struct reader *reader, PyObject *const *arguments, Py_ssize_t count)
{
    switch (reader->call.kind) {
    case BARRIER: return true;
    case ALLGATHER:
    case GATHER: return read_one_and_all(reader, arguments[1], &reader->input, arguments[0], &reader->output);
    case REDUCE_SCATTER:
    case SCATTER: return read_one_and_all(reader, arguments[0], &reader->output, arguments[1], &reader->input);
    case ALLTOALL: return read_alltoall(reader, arguments, count == 4);
    default: return read_in_place(reader, arguments[0]);
    }
}

/* Whether the `count` arguments before the options have a form of the call's kind. If so, sets is_varied. */
static bool read_form(struct call *call, PyObject *const *arguments, Py_ssize_t count)
{
    switch (call->kind) {
    case BARRIER: return count == 0;
    case BROADCAST:
    case ALLREDUCE:
    case REDUCE: return count == 1;
    case ALLGATHER:
    case GATHER: call->is_varied = count == 2 && PyList_CheckExact(arguments[0]); return count == 2;
    case REDUCE_SCATTER:
    case SCATTER: call->is_varied = count == 2 && PyList_CheckExact(arguments[1]); return count == 2;
    case ALLTOALL:
        if ((count != 2 && count != 4) || !PyList_CheckExact(arguments[count - 2]) ||
            !PyList_CheckExact(arguments[count - 1]))
            return false;
        call->is_varied = count == 2 || PyList_Size(arguments[2]) || PyList_Size(arguments[3]);
        return true;
    default: return false;
    }
}

/* Only a reduction's input can be a list. Declines one whose tensors are not a whole number of elements apart. */
static bool to_elements(struct reader *reader, size_t unit)
{
    struct buffer *input = &reader->call.send;
    reader->call.count /= unit;
    for (size_t rank = 0; input->counts && rank < reader->size; rank++) {
        if (input->offsets[rank] % unit)
            return false;
        input->counts[rank] /= unit;
        input->offsets[rank] /= unit;
    }
    return true;
}

static Request *request_for(Comm *comm, struct tensors *tensors, size_t list_entries)
{
    tensors->keepalive = PyList_New(0);
    Request *request = tensors->keepalive ? request_new(comm, tensors->keepalive, list_entries) : NULL;
    Py_XDECREF(tensors->keepalive);
    return request;
}

/* Drops `request`, which may be NULL. Passes an exception on, or else returns NotImplemented. */
static PyObject *decline(Request *request)
{
    Py_XDECREF((PyObject *)request);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
}

/* Python gives the kind, and a tuple of the method's arguments, which ends in its options. */
static PyObject *start_collective(Comm *comm, PyObject *const *given, Py_ssize_t given_count, bool are_prepared,
                                  bool *is_async)
{
    enum { MOST_ARGUMENTS = 5 };
    if (given_count != 2 || !PyTuple_CheckExact(given[1]))
        return PyErr_Format(PyExc_TypeError, "a collective takes its kind and a tuple");
    struct reader reader = {.tensors = {are_prepared},
                            .call = {read_int(given[0]), .type = TUTTI_UINT8},
                            .input = {"input", &reader.call.send},
                            .output = {"output", &reader.call.recv}};
    struct call *call = &reader.call;
    PyObject *arguments[MOST_ARGUMENTS];
    Py_ssize_t count = PyTuple_Size(given[1]) - 1;
    if (PyErr_Occurred() || count < 0 || count >= MOST_ARGUMENTS)
        return decline(NULL);
    for (Py_ssize_t i = 0; i <= count; i++)
        arguments[i] = PyTuple_GetItem(given[1], i);

    PyObject *options = arguments[count];
    bool has_root = call->kind == BROADCAST || call->kind == REDUCE || call->kind == GATHER || call->kind == SCATTER;
    if (!read_form(call, arguments, count) || !options_read(options, has_root, call, is_async) || !comm_is_open(comm))
        return decline(NULL);
    reader.rank = (size_t)tutti_comm_rank(comm->tutti);
    reader.size = (size_t)tutti_comm_size(comm->tutti);
    Request *request = request_for(comm, &reader.tensors, call->is_varied ? 4 * reader.size : 0);
    if (!request)
        return NULL;
    reader.free_lists = request->operation->lists;

    size_t unit = 1;
    bool reduces = call->kind == ALLREDUCE || call->kind == REDUCE || call->kind == REDUCE_SCATTER;
    if (!read_sides(&reader, arguments, count) ||
        (reduces && !options_read_reduction(options, reader.tensors.dtype, call, &unit)))
        return decline(request);
    PyObject *result = to_elements(&reader, unit) ? comm_start_call(comm, call, request) : decline(request);
    if (call->op >= TUTTI_OP_COUNT)
        tutti_op_destroy(call->op);
    return result;
}

PyObject *comm_start_tensors(Comm *self, PyObject *const *arguments, Py_ssize_t count)
{
    bool is_async;
    return start_collective(self, arguments, count, true, &is_async);
}

PyObject *comm_run_tensors(Comm *self, PyObject *const *arguments, Py_ssize_t count)
{
    bool is_async = true;
    PyObject *request = start_collective(self, arguments, count, false, &is_async);
    if (!request || request == Py_NotImplemented || is_async)
        return request;
    PyObject *result = request_wait_for((Request *)request, INFINITY);
    Py_DECREF(request);
    Py_XDECREF(result);
    return result ? Py_NewRef(Py_None) : NULL;
}

/* ---- Messages ---- */

PyObject *comm_start_message(Comm *self, PyObject *const *arguments, Py_ssize_t count)
{
    enum { KIND, TENSOR, PEER, TAG, IS_EXACT, PREPARED_TYPE };
    if (count != PREPARED_TYPE && count != PREPARED_TYPE + 1)
        return PyErr_Format(PyExc_TypeError, "start_message() takes %d or %d arguments", PREPARED_TYPE,
                            PREPARED_TYPE + 1);
    struct tensors tensors = {.are_prepared = count > PREPARED_TYPE};
    struct call call = {read_int(arguments[KIND]),
                        .type = tensors.are_prepared ? read_int(arguments[PREPARED_TYPE]) : TUTTI_UINT8,
                        .op = read_int(arguments[TAG]), .root = read_int(arguments[PEER])};
    if (PyErr_Occurred())
        return NULL;
    if (call.op < 0 || call.op >= TUTTI_PRIVATE_TAGS)
        return PyErr_Format(PyExc_ValueError, "tag is %d, but must be 0 to %d", call.op, TUTTI_PRIVATE_TAGS - 1);
    struct span span;
    Request *request = request_for(self, &tensors, 0);
    if (!request || !tensor_read_only(&tensors, arguments[TENSOR], &span))
        return decline(request);
    call.send.address = call.recv.address = span.address;
    call.count = span.bytes;
    if (call.kind == RECV && arguments[IS_EXACT] == Py_True)
        request->operation->least_bytes = span.bytes;
    return comm_start_call(self, &call, request);
}
