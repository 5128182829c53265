/* Memory that the other ranks of the host can map: the program's, and that of windows and files. */
#include "face.h"

enum { SHARED_FROM = 16 << 10 }; /* from this size on, collectives gain by reading a peer's buffer directly */

int mpi_alloc_mem(MPI_Aint size, struct info *info, void *baseptr)
{
    if (size < 0)
        return fail_negative(MPI_ERR_SIZE, "size", size);
    const char *hint = info_value(info, "mpi_minimum_memory_alignment");
    size_t alignment = hint ? strtoull(hint, NULL, 10) : 0;
    void *memory;
    if (alignment <= 64 || (alignment & (alignment - 1)))
        alignment = 64;
    bool is_shared = size >= SHARED_FROM && alignment <= 4096 && tutti_mem_alloc(&memory, (size_t)size) == TUTTI_OK;
    if (!is_shared && posix_memalign(&memory, alignment, size ? (size_t)size : 1) != 0)
        return fail(MPI_ERR_NO_MEM, "there is no memory for a size of %lld bytes", (long long)size);
    memcpy(baseptr, &memory, sizeof memory);
    return MPI_SUCCESS;
}

int mappable_allocate(size_t bytes, void *address)
{
    return tutti_mem_alloc(address, bytes) == TUTTI_OK ? MPI_SUCCESS : buffer_allocate(bytes, address);
}

void *mappable_find(tutti_comm *tutti, int rank, size_t key, size_t bytes)
{
    void *memory;
    bool is_near = tutti_comm_host(tutti, rank) == tutti_comm_host(tutti, tutti_comm_rank(tutti));
    return key && is_near && tutti_mem_map(tutti, rank, key, bytes, &memory) == TUTTI_OK ? memory : NULL;
}

int mpi_free_mem(void *base)
{
    if (tutti_mem_free(base) != TUTTI_OK)
        free(base);
    return MPI_SUCCESS;
}
