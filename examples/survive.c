/* Training that goes on while its ranks die. It fits a line by gradient descent, kills ranks on the way, and checks at
 * the end that it has the very model that one undisturbed process would have.
 *
 *   tutti run -n 4 --respawn build/examples/survive rejoin       each dead rank is replaced
 *   tutti run -n 4 --keep-going build/examples/survive shrink    the survivors share its work
 */
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

enum { STEPS = 600, SAMPLES = 4096, STEPS_BETWEEN_DEATHS = 150 };

struct model {
    int64_t step;
    double slope, intercept;
};

/* In fixed point, so that the sum does not depend on how the samples are dealt out. */
static void add_gradient(const struct model *model, int rank, int size, int64_t gradient[2])
{
    for (int sample = rank; sample < SAMPLES; sample += size) {
        double x = (double)sample / SAMPLES, error = model->slope * x + model->intercept - (3 * x + 2);
        gradient[0] += (int64_t)(error * x * 1e12);
        gradient[1] += (int64_t)(error * 1e12);
    }
}

static void descend(struct model *model, const int64_t gradient[2])
{
    model->slope -= (double)gradient[0] * 1e-12 / SAMPLES;
    model->intercept -= (double)gradient[1] * 1e-12 / SAMPLES;
    model->step++;
}

/* Survivors may disagree on whether the last step finished, and a new rank knows nothing. So the rank with the highest
 * step broadcasts its model. */
static tutti_status catch_up(tutti_comm *comm, struct model *model)
{
    int size = tutti_comm_size(comm);
    int64_t own = model->step * size + tutti_comm_rank(comm), best;
    struct model latest;
    tutti_status status = tutti_allreduce(comm, &own, &best, 1, TUTTI_INT64, TUTTI_MAX, NULL);
    if (status == TUTTI_OK)
        status = tutti_broadcast(comm, model, &latest, sizeof latest, TUTTI_UINT8, (int)(best % size), NULL);
    if (status == TUTTI_OK)
        *model = latest;
    return status;
}

/* Simulates a failing machine. Each original rank but the last kills itself once. */
static void maybe_die(int first_rank, int first_size, int64_t step)
{
    if (!getenv("TUTTI_RESPAWNED") && first_rank < first_size - 1 && step == (first_rank + 1L) * STEPS_BETWEEN_DEATHS)
        raise(SIGKILL);
}

static tutti_status train(tutti_comm *comm, struct model *model, int first_rank, int first_size)
{
    tutti_status status = catch_up(comm, model);
    while (status == TUTTI_OK && model->step < STEPS) {
        int64_t gradient[2] = {0};
        maybe_die(first_rank, first_size, model->step);
        add_gradient(model, tutti_comm_rank(comm), tutti_comm_size(comm), gradient);
        if ((status = tutti_allreduce(comm, gradient, gradient, 2, TUTTI_INT64, TUTTI_SUM, NULL)) == TUTTI_OK)
            descend(model, gradient);
    }
    return status;
}

static tutti_status join(tutti_comm **world)
{
    tutti_status status = TUTTI_ERR_LOST;
    while (status == TUTTI_ERR_LOST)
        status = tutti_comm_init_world(world);
    return status;
}

static bool is_right(const struct model *model)
{
    struct model alone = {0};
    while (alone.step < STEPS) {
        int64_t gradient[2] = {0};
        add_gradient(&alone, 0, 1, gradient);
        descend(&alone, gradient);
    }
    return alone.slope == model->slope && alone.intercept == model->intercept;
}

int main(int argc, char **argv)
{
    bool shrinks = argc == 2 && strcmp(argv[1], "shrink") == 0;
    if (!shrinks && (argc != 2 || strcmp(argv[1], "rejoin") != 0)) {
        fputs("Usage: survive rejoin|shrink\n", stderr);
        return 2;
    }
    struct model model = {0};
    tutti_comm *comm, *next;
    tutti_status status = join(&comm);
    int first_rank = tutti_comm_rank(comm), first_size = tutti_comm_size(comm);
    while (status == TUTTI_OK && (status = train(comm, &model, first_rank, first_size)) == TUTTI_ERR_LOST) {
        if (first_rank == first_size - 1)
            printf("step %d: %s\n", (int)model.step, tutti_last_error());
        status = shrinks ? tutti_comm_shrink_to_survivors(comm, &next, NULL) : join(&next);
        tutti_comm_destroy(comm);
        comm = next;
    }
    bool succeeded = status == TUTTI_OK && is_right(&model);
    if (status != TUTTI_OK)
        fprintf(stderr, "%s\n", tutti_last_error());
    else
        printf("rank %d of %d: y = %.4f x + %.4f, which is %s\n", tutti_comm_rank(comm), tutti_comm_size(comm),
               model.slope, model.intercept, succeeded ? "right" : "WRONG");
    tutti_comm_destroy(comm);
    return !succeeded;
}
