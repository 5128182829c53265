/* One allreduce through the face that a macro names. Each rank prints the sum of the ranks' ones. */
#include <stdio.h>
#include <stdlib.h>

#if defined FACE_nccl
#include <nccl.h>
#define CCL(name) nccl##name
#elif defined FACE_mccl
#include <mccl.h>
#define CCL(name) mccl##name
#elif defined FACE_mpi || defined FACE_mpich
#include <mpi.h>
#else
#include <tutti.h>
#endif

static int allreduce(const int *one, int *sum)
{
#if defined CCL
    CCL(Comm_t) comms[2];
    int other;
    return CCL(CommInitAll)(comms, 2, NULL) || CCL(GroupStart)() ||
           CCL(AllReduce)(one, sum, 1, CCL(Int), CCL(Sum), comms[0], NULL) ||
           CCL(AllReduce)(one, &other, 1, CCL(Int), CCL(Sum), comms[1], NULL) || CCL(GroupEnd)() ||
           CCL(CommDestroy)(comms[0]) || CCL(CommDestroy)(comms[1]);
#elif defined MPI_VERSION
    return MPI_Init(NULL, NULL) || MPI_Allreduce(one, sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD) || MPI_Finalize();
#else
    tutti_comm *world;
    return tutti_comm_init_world(&world) || tutti_allreduce(world, one, sum, 1, TUTTI_INT32, TUTTI_SUM, NULL) ||
           tutti_comm_destroy(world);
#endif
}

int main(void)
{
    int one = 1, sum = 0;
    if (allreduce(&one, &sum))
        return EXIT_FAILURE;
    printf("%d\n", sum);
    return EXIT_SUCCESS;
}
