/* Buffers that Tutti has allocated, or has been told of. */
#include "base/base.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>

struct tutti_region {
    const void *handle; /* what the program ends it by: an allocation's start, or else the region itself */
    void *start;
    size_t bytes;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *allocated, *registered; /* trees of regions */

static int compare(const void *left, const void *right)
{
    uintptr_t a = (uintptr_t)((const tutti_region *)left)->handle, b = (uintptr_t)((const tutti_region *)right)->handle;
    return (a > b) - (a < b);
}

static tutti_region *add(void **tree, void *start, size_t bytes)
{
    tutti_region *region = malloc(sizeof *region);
    if (!region)
        return NULL;
    *region = (tutti_region){tree == &allocated ? start : region, start, bytes};
    pthread_mutex_lock(&lock);
    bool is_added = tsearch(region, tree, compare);
    pthread_mutex_unlock(&lock);
    if (is_added)
        return region;
    free(region);
    return NULL;
}

/* The caller frees the result, which is NULL if there is no such handle. */
static tutti_region *take(void **tree, const void *handle)
{
    pthread_mutex_lock(&lock);
    tutti_region **node = tfind(&(tutti_region){handle}, tree, compare), *region = node ? *node : NULL;
    if (region)
        tdelete(region, tree, compare);
    pthread_mutex_unlock(&lock);
    return region;
}

tutti_status tutti_mem_alloc(void **memory, size_t bytes)
{
    if (!memory)
        return fail(TUTTI_ERR_ARGUMENT, "memory is NULL");
    *memory = NULL;
    if (!bytes)
        return TUTTI_OK;
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return fail(TUTTI_ERR_MEMORY, "cannot allocate %zu bytes: %m", bytes);
    if (!add(&allocated, start, bytes)) {
        munmap(start, bytes);
        return fail(TUTTI_ERR_MEMORY, "no memory to keep track of another buffer");
    }
    madvise(start, bytes, MADV_HUGEPAGE);
    *memory = start;
    return TUTTI_OK;
}

tutti_status tutti_mem_free(void *memory)
{
    tutti_region *region = take(&allocated, memory);
    if (!region)
        return memory ? fail(TUTTI_ERR_ARGUMENT, "%p is not memory that Tutti allocated, or has been freed", memory)
                      : TUTTI_OK;
    munmap(region->start, region->bytes);
    free(region);
    return TUTTI_OK;
}

tutti_status tutti_register(void *buffer, size_t bytes, tutti_region **region)
{
    if (!region || (bytes && !buffer))
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", region ? "buffer" : "region");
    *region = add(&registered, buffer, bytes);
    return *region ? TUTTI_OK : fail(TUTTI_ERR_MEMORY, "no memory to keep track of another buffer");
}

tutti_status tutti_deregister(tutti_region *region)
{
    tutti_region *found = take(&registered, region);
    if (region && !found)
        return fail(TUTTI_ERR_ARGUMENT, "%p is not a region that is registered", (void *)region);
    free(found);
    return TUTTI_OK;
}
