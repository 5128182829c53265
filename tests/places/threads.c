/* A job of NCCL's whose ranks are threads. The main thread creates their communicators, and rank 2 is late. */
#include <nccl.h>
#include <pthread.h>
#include <unistd.h>

enum { RANKS = 4 };

static ncclComm_t comms[RANKS];

static void *work(void *comm)
{
    for (float loss = 0; ncclAllReduce(&loss, &loss, 1, ncclFloat, ncclSum, *(ncclComm_t *)comm, NULL) == ncclSuccess;)
        if (comm == &comms[2])
            pause(); /* works */
    return NULL;
}

int main(void)
{
    pthread_t threads[RANKS];
    if (ncclCommInitAll(comms, RANKS, NULL) != ncclSuccess)
        return 1;
    for (int rank = 0; rank < RANKS; rank++)
        if (pthread_create(&threads[rank], NULL, work, &comms[rank]) != 0)
            return 1;
    return pthread_join(threads[0], NULL);
}
