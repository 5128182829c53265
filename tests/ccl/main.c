/* suite ID_FILE [SCENARIO], as each rank of a job. With "-" for the file, each rank makes the id itself. */
#include "suite.h"

int rank, size;
ncclComm_t world;

void give_up(const char *file, int line, const char *condition)
{
    fprintf(stderr, "rank %d: %s:%d: %s is false; last error: %s\n", rank, file, line, condition,
            ncclGetLastError(NULL));
    _exit(1);
}

ncclUniqueId shared_id(int root)
{
    ncclUniqueId id;
    if (rank == root)
        OK(ncclGetUniqueId(&id));
    OK(ncclBcast(&id, sizeof id, ncclChar, root, world, NULL));
    return id;
}

void check_comm(ncclComm_t comm, int its_rank, int its_size)
{
    int value = -1;
    CHECK(ncclCommUserRank(comm, &value) == ncclSuccess && value == its_rank);
    CHECK(ncclCommCount(comm, &value) == ncclSuccess && value == its_size);
    value = its_rank + 1;
    OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL));
    CHECK(value == its_size * (its_size + 1) / 2);
}

void barrier(void)
{
    check_comm(world, rank, size);
}

ncclResult_t settle(ncclComm_t comm)
{
    ncclResult_t state;
    for (OK(ncclCommGetAsyncError(comm, &state)); state == ncclInProgress; OK(ncclCommGetAsyncError(comm, &state)))
        usleep(100);
    return state;
}

static ncclUniqueId first_id(const char *path)
{
    ncclUniqueId id;
    bool is_shared = strcmp(path, "-") != 0;
    if (rank == 0 || !is_shared)
        OK(ncclGetUniqueId(&id));
    for (bool is_done = !is_shared; !is_done; usleep(1000)) {
        FILE *file = fopen(path, rank == 0 ? "w" : "r");
        is_done = file && (rank == 0 ? fwrite(&id, sizeof id, 1, file) : fread(&id, sizeof id, 1, file));
        if (file)
            fclose(file);
    }
    return id;
}

static int number_in(const char *variable)
{
    const char *text = getenv(variable);
    CHECK(text);
    return (int)strtol(text, NULL, 10);
}

int main(int argc, char **argv)
{
    CHECK(argc > 1);
    rank = number_in("RANK");
    size = number_in("WORLD_SIZE");
    const char *chosen = argc > 2 ? argv[2] : NULL;
    OK(ncclCommInitRank(&world, size, first_id(argv[1]), rank));
    barrier();
#define RUN(name)                              \
    if (!chosen || strcmp(chosen, #name) == 0) \
        test_##name();
    SCENARIOS(RUN)
    if (chosen && strcmp(chosen, "loss") == 0)
        test_loss();
    if (chosen && strcmp(chosen, "stopped") == 0)
        test_stopped();
    OK(ncclCommDestroy(world));
    int version = 0;
    OK(ncclGetVersion(&version));
    printf("rank %d passed on version %d\n", rank, version);
    return 0;
}
