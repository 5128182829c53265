/* Times writes and reads of one file through any MPI, and checks what is read back.
 *
 *     files OPERATIONS SIZES        each a list with commas; a size is a rank's bytes, of which "fine" takes a 128th
 *
 * An operation is a layout, then _write or _read, and then _alone if the calls are to be independent and not
 * collective. The file is in the working folder and is not flushed, so this measures the library and not the disk. It
 * prints the median call in microseconds, from a barrier until all ranks have done. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MIN_CALLS = 3, MAX_CALLS = 41, EDGE = 256, PAGE = 4096 };
static const double enough_seconds = 0.15; /* for one cell */

static int rank, size;

static _Noreturn void quit(const char *cause, const char *subject)
{
    fprintf(stderr, "files: %s: %s\n", subject, cause);
    MPI_Abort(MPI_COMM_WORLD, 1);
    abort();
}

/* This rank's part of the file, in doubles. Rounds *count down to what the layout can hold. */
static MPI_Datatype lay_out(const char *operation, int *count)
{
    MPI_Datatype type;
    int sizes[3] = {*count, size, 1}, lengths[3] = {*count, 1, 1}, starts[3] = {0, rank, 0};
    if (strncmp(operation, "fine_", 5) == 0) {
        /* The ranks' doubles take turns. */
    } else if (strncmp(operation, "block_", 6) ==
               0) { /* of an array whose faces are EDGE by EDGE, cut along rows first */
        int grid[3] = {0};
        MPI_Dims_create(size, 3, grid);
        lengths[2] = EDGE / grid[0];
        lengths[1] = EDGE / grid[1];
        lengths[0] = *count / lengths[1] / lengths[2];
        for (int d = 2, rest = rank; d >= 0; rest /= grid[2 - d--]) {
            sizes[d] = lengths[d] * grid[2 - d];
            starts[d] = lengths[d] * (rest % grid[2 - d]);
        }
    } else if (strncmp(operation, "whole_", 6) == 0) {
        sizes[0] = lengths[0] = 1;
        sizes[2] = lengths[2] = *count;
    } else {
        quit("the layouts are fine, block and whole", operation);
    }
    if (!(*count = lengths[0] * lengths[1] * lengths[2]))
        quit("the size is too small", operation);
    MPI_Type_create_subarray(3, sizes, lengths, starts, MPI_ORDER_C, MPI_DOUBLE, &type);
    MPI_Type_commit(&type);
    return type;
}

static double time_call(MPI_File file, double *data, int count, int writes, int is_alone)
{
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = -MPI_Wtime();
    if (writes)
        (is_alone ? MPI_File_write_at : MPI_File_write_at_all)(file, 0, data, count, MPI_DOUBLE, MPI_STATUS_IGNORE);
    else
        (is_alone ? MPI_File_read_at : MPI_File_read_at_all)(file, 0, data, count, MPI_DOUBLE, MPI_STATUS_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD); /* else a late rank would hide that the kernel serializes writes */
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static int by_value(const void *left, const void *right)
{
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

static double measure(const char *operation, long bytes)
{
    int count = (int)(bytes / (long)sizeof(double)), writes = strstr(operation, "_write") != NULL;
    int is_alone = strstr(operation, "_alone") != NULL;
    MPI_Datatype type = lay_out(operation, &count);
    double *data = aligned_alloc(PAGE, ((size_t)count * sizeof *data / PAGE + 1) * PAGE), times[MAX_CALLS];
    int calls = 0;
    MPI_File file;
    if (!data)
        quit("out of memory", operation);
    for (int i = 0; i < count; i++)
        data[i] = (double)i * size + rank;
    MPI_File_open(MPI_COMM_WORLD, "files.data", MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE,
                  MPI_INFO_NULL, &file);
    MPI_File_set_view(file, 0, MPI_DOUBLE, type, "native", MPI_INFO_NULL);
    time_call(file, data, count, 1, is_alone); /* so that the file has its pages */
    for (double spent = 0; calls < MIN_CALLS || (calls < MAX_CALLS && spent < enough_seconds);)
        spent += times[calls++] = time_call(file, data, count, writes, is_alone);
    qsort(times, (size_t)calls, sizeof *times, by_value);
    memset(data, 0, (size_t)count * sizeof *data);
    time_call(file, data, count, 0, 0);
    for (int i = 0; i < count; i++)
        if (data[i] != (double)i * size + rank)
            quit("wrong data", operation);
    MPI_File_close(&file);
    MPI_Type_free(&type);
    free(data);
    return times[calls / 2];
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    if (argc != 3)
        quit("files OPERATIONS SIZES", "usage");
    for (char *rest, *operation = strtok_r(argv[1], ",", &rest); operation; operation = strtok_r(NULL, ",", &rest)) {
        for (char *next = argv[2]; *next; next += *next == ',') {
            /* Open MPI takes microseconds for each byte of that layout. */
            long bytes = strtol(next, &next, 10) / (strncmp(operation, "fine_", 5) == 0 ? 128 : 1);
            double seconds = measure(operation, bytes);
            if (rank == 0)
                printf("%s %ld %.2f\n", operation, bytes, seconds * 1e6);
        }
    }
    return MPI_Finalize();
}
