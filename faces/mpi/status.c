/* MPI_Status. The byte count and the cancelled flag are encoded as in MPICH, whose programs may pass statuses
 * around. */
#include "request.h"

static MPI_Count bytes_of(const MPI_Status *status)
{
    return (MPI_Count)((uint64_t)((uint32_t)status->MPI_internal[1] >> 1) << 32 | (uint32_t)status->MPI_internal[0]);
}

static void set_bytes(MPI_Status *status, uint64_t bytes, bool is_cancelled)
{
    status->MPI_internal[0] = (int)(uint32_t)bytes;
    status->MPI_internal[1] = (int)(uint32_t)(bytes >> 32 << 1 | is_cancelled);
}

void status_set(MPI_Status *status, int source, int tag, size_t bytes)
{
    if (!status)
        return;
    status->MPI_SOURCE = source;
    status->MPI_TAG = tag;
    set_bytes(status, bytes, false);
}

void status_set_empty(MPI_Status *status)
{
    status_set(status, MPI_ANY_SOURCE, MPI_ANY_TAG, 0);
    if (status)
        status->MPI_ERROR = MPI_SUCCESS;
}

int mpi_test_cancelled(const MPI_Status *status, int *flag)
{
    *flag = status->MPI_internal[1] & 1;
    return MPI_SUCCESS;
}

int mpi_status_set_cancelled(MPI_Status *status, int flag)
{
    set_bytes(status, (uint64_t)bytes_of(status), flag);
    return MPI_SUCCESS;
}

int mpi_status_get(const MPI_Status *status, int *field, int offset)
{
    memcpy(field, (const char *)status + offset, sizeof *field);
    return MPI_SUCCESS;
}

int mpi_status_set(MPI_Status *status, int field, int offset)
{
    memcpy((char *)status + offset, &field, sizeof field);
    return MPI_SUCCESS;
}

/* A status has one layout in C and in both styles of Fortran. */
int mpi_status_copy(const MPI_Status *from, MPI_Fint *to)
{
    memcpy(to, from, sizeof *from);
    return MPI_SUCCESS;
}

int mpi_get_count(const MPI_Status *status, struct datatype *datatype, MPI_Count *count)
{
    MPI_Count bytes = bytes_of(status);
    *count = !bytes ? 0 : datatype->size && bytes % datatype->size == 0 ? bytes / datatype->size : MPI_UNDEFINED;
    return MPI_SUCCESS;
}

MPI_Count length_convert(const struct datatype *type, MPI_Count length, bool from_bytes)
{
    for (MPI_Count result = 0, whole;;) { /* once for each level of the type */
        if (!length || !type->size)
            return length ? -1 : result;
        MPI_Count from = from_bytes ? type->size : type->elements, to = from_bytes ? type->elements : type->size;
        if (__builtin_mul_overflow(length / from, to, &whole) || whole > INT64_MAX - to - result)
            return -1;
        result += whole;
        if (!(length %= from) || !type->block_count)
            return length ? -1 : result;
        result += length / (from / type->repeats) * (to / type->repeats);
        length %= from / type->repeats;
        for (const struct block *block = type->blocks;; block++) {
            type = block->type;
            if (length < block->length * (from_bytes ? type->size : type->elements))
                break;
            length -= block->length * (from_bytes ? type->size : type->elements);
            result += block->length * (from_bytes ? type->elements : type->size);
        }
    }
}

int mpi_get_elements(const MPI_Status *status, struct datatype *datatype, MPI_Count *count)
{
    MPI_Count elements = length_convert(datatype, bytes_of(status), true);
    *count = elements < 0 ? MPI_UNDEFINED : elements;
    return MPI_SUCCESS;
}

int mpi_status_set_elements(MPI_Status *status, struct datatype *datatype, MPI_Count count)
{
    MPI_Count bytes = count < 0 ? -1 : length_convert(datatype, count, false);
    if (bytes < 0)
        return fail(MPI_ERR_COUNT, "count is %lld, which no message of this datatype has", (long long)count);
    set_bytes(status, (uint64_t)bytes, status->MPI_internal[1] & 1);
    return MPI_SUCCESS;
}
