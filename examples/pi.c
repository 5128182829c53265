/* One rank for each process: they estimate pi together.
 *
 *   tutti run -n 4 build/examples/pi
 */
#include <stdio.h>
#include <stdlib.h>
#include <tutti.h>

static void check(tutti_status status)
{
    if (status != TUTTI_OK) {
        fprintf(stderr, "%s\n", tutti_last_error());
        exit(1);
    }
}

int main(void)
{
    tutti_comm *world;
    check(tutti_comm_init_world(&world));
    int rank = tutti_comm_rank(world), size = tutti_comm_size(world);

    /* The area under 4 / (1 + x * x) from 0 to 1, with the strips dealt out to the ranks. */
    const int strips = 1000000;
    double share = 0, pi;
    for (int strip = rank; strip < strips; strip += size) {
        double x = (strip + 0.5) / strips;
        share += 4 / (1 + x * x) / strips;
    }

    /* With NULL for the request, the call returns when the sum is here. */
    check(tutti_allreduce(world, &share, &pi, 1, TUTTI_FLOAT64, TUTTI_SUM, NULL));
    printf("rank %d of %d: pi is about %.9f\n", rank, size, pi);

    check(tutti_comm_destroy(world));
    return 0;
}
