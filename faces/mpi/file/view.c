/* Views: which bytes of the file a rank sees. The filetype is never flattened, so its size costs no memory. */
#include "file.h"

/* Neither form can tell alone. An element may be smaller in the file than in memory, and the stored form is made of
 * bytes, so there an overlap goes backward too. */
static int check_forward(const struct datatype *type, const struct datatype *stored, const char *name)
{
    if (type->goes_backward && stored->goes_backward)
        return fail(MPI_ERR_TYPE, "%s has a displacement that is lower than the one before it", name);
    return MPI_SUCCESS;
}

int view_init(struct view *view, MPI_Offset disp, struct datatype *etype, struct datatype *filetype, const char *name)
{
    struct datatype *stored_etype;
    *view = (struct view){disp, object_hold(etype), object_hold(filetype)};
    text_copy(view->name, sizeof view->name, name);
    if (disp < 0)
        return fail_negative(MPI_ERR_ARG, "disp", disp);
    TRY(datatype_require_committed(etype, "etype"));
    TRY(datatype_require_committed(filetype, "filetype"));
    TRY(datarep_find(name, &view->datarep));
    TRY(datarep_lay_out(view->datarep, etype, &stored_etype));
    view->unit = stored_etype->size;
    int error = check_forward(etype, stored_etype, "etype");
    object_release(stored_etype);
    TRY(error);
    TRY(datarep_lay_out(view->datarep, filetype, &view->tile));
    TRY(check_forward(filetype, view->tile, "filetype"));
    const struct datatype *tile = view->tile;
    if (tile->size && (!view->unit || tile->size % view->unit))
        return fail(MPI_ERR_TYPE, "filetype has %lld bytes, which are no whole number of etypes of %lld",
                    (long long)tile->size, (long long)view->unit);
    if (tile->size && (tile->true_lb < -disp || tile->extent < 0))
        return fail(MPI_ERR_TYPE, "filetype reaches back past the start of the file");
    view->unit = MAX(view->unit, 1);
    view->is_nonmonotonic = tile->is_nonmonotonic || tile->extent < tile->true_extent;
    return MPI_SUCCESS;
}

void view_release(struct view *view)
{
    object_release(view->etype);
    object_release(view->filetype);
    object_release(view->tile);
}

int view_check(const struct view *view, int128 position, size_t bytes)
{
    const struct datatype *tile = view->tile;
    int128 last = position + (int128)bytes - 1;
    if (!tile->size)
        return bytes ? fail(MPI_ERR_TYPE, "the view's filetype is empty") : MPI_SUCCESS;
    if (last >= INT64_MAX ||
        (int128)view->displacement + tile->true_lb + tile->true_extent + last / tile->size * tile->extent > INT64_MAX)
        return fail(MPI_ERR_ARG, "offset and count reach past the largest possible file");
    return MPI_SUCCESS;
}

/* ---- From positions to offsets, and back ---- */

struct run_summary {
    struct walk walk;
    MPI_Offset start, end; /* of the last run */
    MPI_Count runs;
};

static void summarize_runs(struct walk *walk, const struct runs *runs)
{
    struct run_summary *run_summary = (struct run_summary *)walk;
    run_summary->runs += runs->count - (runs->start == run_summary->end);
    run_summary->start = runs->start + (runs->count - 1) * runs->stride;
    run_summary->end = run_summary->start + runs->bytes;
}

static struct run_summary summarize(const struct view *view, MPI_Count position, MPI_Count bytes)
{
    struct run_summary run_summary = {{summarize_runs}, .end = -1};
    datatype_walk(&run_summary.walk, view->tile, view->displacement, position, bytes);
    return run_summary;
}

MPI_Offset view_offset(const struct view *view, MPI_Count position)
{
    return summarize(view, position, 1).start;
}

MPI_Count view_count_runs(const struct view *view, MPI_Count position, MPI_Count bytes)
{
    return summarize(view, position, bytes).runs;
}

MPI_Count view_search(const struct view *view, MPI_Offset offset, MPI_Count low, MPI_Count high)
{
    if (low == high || view_offset(view, low) >= offset)
        return low;
    if (view_offset(view, high - 1) < offset)
        return high;
    while (low < high) {
        MPI_Count middle = low + (high - low) / 2;
        if (view_offset(view, middle) < offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

int view_find_end(const struct file *file, MPI_Offset *end)
{
    const struct view *view = &file->view;
    const struct datatype *tile = view->tile;
    MPI_Offset size;
    TRY(storage_size(file, &size));
    int128 span = MAX((int128)size - view->displacement - tile->true_lb, 0);
    int128 most = (tile->extent ? span / tile->extent + 1 : 1) * tile->size;
    *end = (view_search(view, size, 0, (MPI_Count)MIN(most, INT64_MAX / 2)) + view->unit - 1) / view->unit;
    return MPI_SUCCESS;
}

/* ---- The calls ---- */

int mpi_file_get_view(struct file *file, MPI_Offset *disp, struct datatype **etype, struct datatype **filetype,
                      char *datarep_name)
{
    *disp = file->view.displacement;
    *etype = object_hold(file->view.etype);
    *filetype = object_hold(file->view.filetype);
    text_copy(datarep_name, MPI_MAX_DATAREP_STRING, file->view.name);
    return MPI_SUCCESS;
}

int mpi_file_get_type_extent(struct file *file, struct datatype *datatype, MPI_Count *extent)
{
    struct datatype *stored;
    TRY(datarep_lay_out(file->view.datarep, datatype, &stored));
    *extent = stored->extent;
    object_release(stored);
    return MPI_SUCCESS;
}

int mpi_file_get_byte_offset(struct file *file, MPI_Offset offset, MPI_Offset *disp)
{
    if (offset < 0)
        return fail_negative(MPI_ERR_ARG, "offset", offset);
    TRY(view_check(&file->view, (int128)offset * file->view.unit, 1));
    *disp = view_offset(&file->view, offset * file->view.unit);
    return MPI_SUCCESS;
}
