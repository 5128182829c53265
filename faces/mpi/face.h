/* Turns MPI's arguments into the engine's. All of it is inline, since a small collective takes only 100 ns.
 * `call` is always the entry point's __func__, for the message of a failure. */
#ifndef TUTTI_MPI_FACE_H
#define TUTTI_MPI_FACE_H

#include "mpi.h"

#include <tutti.h>

#pragma GCC visibility push(hidden)

/* Follows the definition of PMPI_name. Weak, so that a profiler can replace it. */
#define FACE_EXPORT(name) extern __typeof__(PMPI_##name) MPI_##name __attribute__((weak, alias("PMPI_" #name)))

/* Predefined handles of one kind are small numbers that follow its null handle. */
#define FACE_INDEX(handle, null) ((uintptr_t)(handle) - (uintptr_t)(null))
enum { FACE_COMMS = 3, FACE_OPS = 0x20, FACE_TYPES = 0x60 };

/* MPI defines each operator on some families of types. */
enum face_family { FACE_ARITHMETIC = 1, FACE_BITWISE = 2, FACE_LOGICAL = 4 };

struct face_type {
    uint8_t bytes; /* 0: no such handle */
    uint8_t families;
    uint16_t engine;
};

struct face_op {
    uint8_t family; /* 0: no such handle */
    uint8_t engine;
};

extern tutti_comm *face_comms[FACE_COMMS]; /* NULL before MPI_Init and after MPI_Finalize */
extern const struct face_type face_types[FACE_TYPES];
extern const struct face_op face_ops[FACE_OPS];

/* MPI_ERRORS_ARE_FATAL: for a cause that the face found, for a bad communicator, and for the engine's last error. */
__attribute__((cold, noreturn, format(printf, 3, 4))) void face_fail(const char *call, int error_class,
                                                                     const char *format, ...);
__attribute__((cold, noreturn)) void face_fail_comm(const char *call, MPI_Comm comm);
__attribute__((cold, noreturn)) void face_fail_engine(const char *call, tutti_status status);

static inline int face_result(const char *call, tutti_status status)
{
    if (status != TUTTI_OK)
        face_fail_engine(call, status);
    return MPI_SUCCESS;
}

static inline void face_require(const char *call, const void *pointer, const char *name)
{
    if (!pointer)
        face_fail(call, MPI_ERR_ARG, "%s is NULL", name);
}

static inline void face_refuse_in_place(const char *call, const void *buffer, const char *name)
{
    if (buffer == MPI_IN_PLACE)
        face_fail(call, MPI_ERR_BUFFER, "%s cannot be MPI_IN_PLACE", name);
}

static inline tutti_comm *face_comm(const char *call, MPI_Comm comm)
{
    uintptr_t index = FACE_INDEX(comm, MPI_COMM_NULL);
    if (index >= FACE_COMMS || !face_comms[index])
        face_fail_comm(call, comm);
    return face_comms[index];
}

static inline const struct face_type *face_type(const char *call, MPI_Datatype datatype)
{
    uintptr_t index = FACE_INDEX(datatype, MPI_DATATYPE_NULL);
    if (index >= FACE_TYPES || !face_types[index].bytes)
        face_fail(call, MPI_ERR_TYPE, "datatype %p is not one of those in Tutti's mpi.h", (void *)datatype);
    return &face_types[index];
}

static inline tutti_op face_op(const char *call, MPI_Op op, const struct face_type *type)
{
    uintptr_t index = FACE_INDEX(op, MPI_OP_NULL);
    if (index >= FACE_OPS || !(face_ops[index].family & type->families))
        face_fail(call, MPI_ERR_OP, "op %p is not an operator on this datatype", (void *)op);
    return face_ops[index].engine;
}

static inline size_t face_count(const char *call, int count)
{
    if (count < 0)
        face_fail(call, MPI_ERR_COUNT, "count %d is negative", count);
    return (size_t)count;
}

/* Whatever is not reduced travels as bytes, since its two ends may name different datatypes. */
static inline size_t face_bytes(const char *call, int count, MPI_Datatype datatype)
{
    return face_count(call, count) * face_type(call, datatype)->bytes;
}

#pragma GCC visibility pop

#endif
