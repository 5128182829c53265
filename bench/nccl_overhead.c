/* What ncclAllReduce costs beyond tutti_allreduce, for 8 bytes: `tutti run -n 2 nccl_overhead`, or alone. The two
 * alternate in short rounds, so that both see the same load. */
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <tutti.h>

enum { COPIES = 15, ROUNDS = 41, CALLS = 2000 };

static double nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, compare);
    return values[count / 2];
}

static void check(int failed)
{
    if (failed) {
        fprintf(stderr, "nccl_overhead: %s\n", tutti_last_error());
        exit(1);
    }
}

int main(void)
{
    static double direct[COPIES * ROUNDS], through_face[COPIES * ROUNDS];
    tutti_comm *world, *own[COPIES];
    ncclComm_t faces[COPIES];
    check(tutti_comm_init_world(&world));
    int rank = tutti_comm_rank(world), size = tutti_comm_size(world);

    /* Where a communicator's cache lines happen to lie changes its time by more than the face does. */
    for (int copy = 0; copy < COPIES; copy++) {
        ncclUniqueId id;
        check(rank == 0 && ncclGetUniqueId(&id));
        check(tutti_broadcast(world, &id, &id, sizeof id, TUTTI_UINT8, 0, NULL));
        check(ncclCommInitRank(&faces[copy], size, id, rank) || tutti_comm_dup(world, &own[copy], NULL));
    }
    float input[2] = {1, 2}, output[2];
    for (int round = 0; round < COPIES * ROUNDS; round++) {
        double start = nanoseconds();
        for (int i = 0; i < CALLS; i++)
            check(tutti_allreduce(own[round % COPIES], input, output, 2, TUTTI_FLOAT32, TUTTI_SUM, NULL));
        double middle = nanoseconds();
        for (int i = 0; i < CALLS; i++)
            check(ncclAllReduce(input, output, 2, ncclFloat, ncclSum, faces[round % COPIES], NULL));
        direct[round] = (middle - start) / CALLS;
        through_face[round] = (nanoseconds() - middle) / CALLS;
    }
    double without = median(direct, COPIES * ROUNDS), with = median(through_face, COPIES * ROUNDS);
    if (rank == 0)
        printf("ranks %d: tutti_allreduce %.1f ns, ncclAllReduce %.1f ns, difference %.1f ns\n", size, without, with,
               with - without);
    for (int copy = 0; copy < COPIES; copy++)
        check(ncclCommDestroy(faces[copy]) || tutti_comm_destroy(own[copy]));
    return tutti_comm_destroy(world) != TUTTI_OK;
}
