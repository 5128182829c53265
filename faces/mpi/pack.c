/* MPI_Pack, MPI_Unpack and their external32 forms. */
#include "datatype.h"

struct packing {
    struct data data;
    char *place;
};

/* Checks the arguments, and moves the position past `count` elements. `datarep` is NULL for the native one. */
static int packing_start(struct packing *packing, bool unpacks, const char *datarep, const void *buffer,
                         MPI_Count count, struct datatype *type, const void *packed, MPI_Count size,
                         MPI_Count *position)
{
    static const struct data_names names[] = {{"inbuf", "incount", "datatype"}, {"outbuf", "outcount", "datatype"}};
    MPI_Count bytes = 0;
    TRY(data_describe(&packing->data, buffer, count, type, &names[unpacks]));
    TRY(datarep ? mpi_pack_external_size(datarep, count, type, &bytes) : mpi_pack_size(count, type, NULL, &bytes));
    if (process.may_have_devices && (datarep || !type->is_contiguous) && (is_on_device(buffer) || is_on_device(packed)))
        return fail(MPI_ERR_BUFFER, "on a device, only contiguous data in the native form can be packed or unpacked");
    if (*position < 0)
        return fail_negative(MPI_ERR_ARG, "position", *position);
    if (size < *position || bytes > size - *position)
        return fail(MPI_ERR_TRUNCATE, "%lld bytes from position %lld do not fit in %s, which is %lld", (long long)bytes,
                    (long long)*position, unpacks ? "insize" : "outsize", (long long)size);
    if (bytes && !packed)
        return fail(MPI_ERR_BUFFER, "%s is NULL", names[!unpacks].buffer);
    packing->place = (char *)((uintptr_t)packed + (uintptr_t)*position);
    *position += bytes;
    return MPI_SUCCESS;
}

int mpi_pack(const void *inbuf, MPI_Count incount, struct datatype *datatype, void *outbuf, MPI_Count outsize,
             MPI_Count *position, struct comm *comm)
{
    (void)comm;
    return mpi_pack_external(NULL, inbuf, incount, datatype, outbuf, outsize, position);
}

int mpi_unpack(const void *inbuf, MPI_Count insize, MPI_Count *position, void *outbuf, MPI_Count outcount,
               struct datatype *datatype, struct comm *comm)
{
    (void)comm;
    return mpi_unpack_external(NULL, inbuf, insize, position, outbuf, outcount, datatype);
}

int mpi_pack_external(const char *datarep, const void *inbuf, MPI_Count incount, struct datatype *datatype,
                      void *outbuf, MPI_Count outsize, MPI_Count *position)
{
    struct packing packing;
    TRY(packing_start(&packing, false, datarep, inbuf, incount, datatype, outbuf, outsize, position));
    if (datarep)
        external_pack(&packing.data, 0, packing.place, packing.data.bytes);
    else
        data_pack(&packing.data, 0, packing.place, packing.data.bytes);
    return MPI_SUCCESS;
}

int mpi_unpack_external(const char *datarep, const void *inbuf, MPI_Count insize, MPI_Count *position, void *outbuf,
                        MPI_Count outcount, struct datatype *datatype)
{
    struct packing packing;
    TRY(packing_start(&packing, true, datarep, outbuf, outcount, datatype, inbuf, insize, position));
    if (datarep)
        external_unpack(&packing.data, 0, packing.place, packing.data.bytes);
    else
        data_unpack(&packing.data, 0, packing.place, packing.data.bytes);
    return MPI_SUCCESS;
}

static int total_size(MPI_Count incount, MPI_Count each, MPI_Count *size)
{
    if (__builtin_mul_overflow(incount, each, size))
        return fail(MPI_ERR_VALUE_TOO_LARGE, "incount is %lld, which is more than any buffer holds",
                    (long long)incount);
    return MPI_SUCCESS;
}

int mpi_pack_size(MPI_Count incount, struct datatype *datatype, struct comm *comm, MPI_Count *size)
{
    (void)comm;
    return total_size(incount, datatype->size, size);
}

int mpi_pack_external_size(const char *datarep, MPI_Count incount, struct datatype *datatype, MPI_Count *size)
{
    if (strcasecmp(datarep, "external32") != 0)
        return fail(MPI_ERR_UNSUPPORTED_DATAREP, "datarep is '%s', but must be external32", datarep);
    return total_size(incount, datatype->external_size, size);
}
