/* The memory that is attached to a dynamic window. */
#include "window.h"

#include <search.h>

struct region {
    MPI_Aint start, size;
};

/* Regions that overlap compare equal. An empty region counts as one byte, so that it can be found. */
static int region_compare(const void *left, const void *right)
{
    const struct region *a = left, *b = right;
    return (a->start - MAX(b->size, 1) >= b->start) - (b->start - MAX(a->size, 1) >= a->start);
}

static int require_dynamic(const struct win *win)
{
    return win->flavor == MPI_WIN_FLAVOR_DYNAMIC ? MPI_SUCCESS : fail(MPI_ERR_RMA_FLAVOR, "win is not a dynamic one");
}

int mpi_win_attach(struct win *win, void *base, MPI_Aint size)
{
    TRY(require_dynamic(win));
    if (size < 0)
        return fail_negative(MPI_ERR_SIZE, "size", size);
    struct data memory = data_of_bytes(base, (size_t)size);
    TRY(data_require_host(&memory, "base"));
    struct region *region = duplicate(&(struct region){(MPI_Aint)base, size}, 1, sizeof *region);
    face_lock();
    struct region **found = tsearch(region, &win->regions, region_compare);
    bool is_new = found && *found == region;
    face_unlock();
    if (is_new)
        return MPI_SUCCESS;
    free(region);
    return fail(MPI_ERR_RMA_ATTACH, "%lld bytes at %p overlap memory that is attached", (long long)size, base);
}

/* Needs face_lock(). */
static struct region *region_at(struct win *win, MPI_Aint address)
{
    struct region **found = address < 0 ? NULL : tfind(&(struct region){address, 1}, &win->regions, region_compare);
    return found ? *found : NULL;
}

int mpi_win_detach(struct win *win, const void *base)
{
    TRY(require_dynamic(win));
    face_lock();
    struct region *region = region_at(win, (MPI_Aint)base);
    bool is_there = region && region->start == (MPI_Aint)base;
    if (is_there)
        tdelete(region, &win->regions, region_compare);
    face_unlock();
    if (!is_there)
        return fail(MPI_ERR_BASE, "base (%p) is not where any attached memory starts", base);
    free(region);
    return MPI_SUCCESS;
}

/* Whether the range is all attached. It may span adjacent regions. */
static bool covers(struct win *win, MPI_Aint start, MPI_Count bytes)
{
    MPI_Aint reached = start;
    for (struct region *region; reached - start < bytes && (region = region_at(win, reached)) && region->size;)
        reached = region->start + region->size;
    return reached - start >= bytes;
}

bool win_has_attached(struct win *win, const struct runs *runs)
{
    MPI_Aint reach = (runs->count - 1) * runs->stride;
    MPI_Count checked = 0;
    face_lock();
    if (covers(win, runs->start + MIN(reach, 0), llabs(reach) + runs->bytes))
        checked = runs->count;
    while (checked < runs->count && covers(win, runs->start + checked * runs->stride, runs->bytes))
        checked++;
    face_unlock();
    return checked == runs->count;
}
