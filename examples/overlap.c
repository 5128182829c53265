/* Four ranks in one process and one thread. They average each layer's gradients while the next are computed.
 *
 *   build/examples/overlap
 */
#include <stdio.h>
#include <stdlib.h>
#include <tutti.h>

enum { RANKS = 4, LAYERS = 3, WEIGHTS = 100000 };

static float gradients[LAYERS][RANKS][WEIGHTS];

static void check(tutti_status status)
{
    if (status != TUTTI_OK) {
        fprintf(stderr, "%s\n", tutti_last_error());
        exit(1);
    }
}

int main(void)
{
    tutti_comm *comms[RANKS];
    tutti_request *requests[LAYERS][RANKS];
    check(tutti_comm_init_all(comms, RANKS));

    for (int layer = 0; layer < LAYERS; layer++) {
        for (int rank = 0; rank < RANKS; rank++) {
            float *gradient = gradients[layer][rank];
            for (int i = 0; i < WEIGHTS; i++)
                gradient[i] = (float)(10 * layer + rank);
            /* With a request, the call returns at once, and the buffer is Tutti's until the wait. Here a blocking call
             * would wait for ranks that this same thread has yet to start. */
            check(tutti_allreduce(comms[rank], gradient, gradient, WEIGHTS, TUTTI_FLOAT32, TUTTI_AVG,
                                  &requests[layer][rank]));
        }
    }

    for (int layer = 0; layer < LAYERS; layer++) {
        printf("layer %d:", layer);
        for (int rank = 0; rank < RANKS; rank++) {
            check(tutti_wait(requests[layer][rank]));
            printf(" %g", gradients[layer][rank][WEIGHTS - 1]);
        }
        printf("\n");
    }

    for (int rank = 0; rank < RANKS; rank++)
        check(tutti_comm_destroy(comms[rank]));
    return 0;
}
