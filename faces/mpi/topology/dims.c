/* MPI_Dims_create: the grid whose longest and shortest sides differ least, as in MPICH. */
#include "face.h"

enum { MOST_DIVISORS = 1600, MOST_FACTORS = 31 }; /* of an int; no factor is 1 */

struct search {
    int divisors[MOST_DIVISORS], divisor_count; /* of the product, in increasing order */
    int count;                                  /* of sides; those past the factors are 1 */
    int factors[MOST_FACTORS];                  /* non-increasing */
    int best[MOST_FACTORS], best_count, best_spread;
};

static void list_divisors(struct search *search, int product)
{
    int small = 0;
    for (int divisor = 1; divisor <= product / divisor; divisor++)
        if (product % divisor == 0)
            search->divisors[small++] = divisor;
    search->divisor_count = small;
    while (small--)
        if (product / search->divisors[small] != search->divisors[small])
            search->divisors[search->divisor_count++] = product / search->divisors[small];
}

static bool power_exceeds(int base, int exponent, int limit)
{
    long long power = 1;
    for (; base > 1 && exponent && power <= limit; exponent--)
        power *= base;
    return power > limit;
}

/* Of two grids with one spread, the better has the longer short sides. */
static bool is_better(const struct search *search, int done, int spread)
{
    if (spread != search->best_spread)
        return spread < search->best_spread;
    if (done != search->best_count)
        return done > search->best_count;
    while (--done > 0 && search->factors[done] == search->best[done])
        continue;
    return search->factors[done] > search->best[done];
}

/* Tries each way to go on from `done` factors, which leave `rest`. */
static void extend(struct search *search, int done, int rest)
{
    int open = search->count - done;
    if (rest == 1) {
        int spread = done ? search->factors[0] - (open ? 1 : search->factors[done - 1]) : 0;
        if (is_better(search, done, spread)) {
            memcpy(search->best, search->factors, sizeof search->best);
            search->best_count = done;
            search->best_spread = spread;
        }
        return;
    }
    for (int i = 1; i < search->divisor_count && search->divisors[i] <= (done ? search->factors[done - 1] : rest);
         i++) {
        int factor = search->factors[done] = search->divisors[i];
        if (rest % factor || !power_exceeds(factor, open, rest - 1))
            continue;
        int least = search->factors[0] - search->best_spread; /* that any side of a better grid has */
        if (power_exceeds(least, open - 1, rest / factor))
            return;
        extend(search, done + 1, rest / factor);
    }
}

int mpi_dims_create(int nnodes, int ndims, int dims[])
{
    if (nnodes < 1)
        return fail(MPI_ERR_ARG, "nnodes is %d, but must be 1 or more", nnodes);
    if (ndims < 0)
        return fail_negative(MPI_ERR_DIMS, "ndims", ndims);
    struct search search = {.best_spread = INT_MAX};
    int rest = nnodes;
    for (int i = 0; i < ndims; i++) {
        if (dims[i] < 0 || (dims[i] && rest % dims[i]))
            return fail(MPI_ERR_DIMS, "dims[%d] is %d, which does not fit %d nodes", i, dims[i], nnodes);
        rest /= dims[i] ? dims[i] : 1;
        search.count += !dims[i];
    }
    if (rest > 1 && !search.count)
        return fail(MPI_ERR_DIMS, "dims do not come to %d nodes", nnodes);
    list_divisors(&search, rest);
    extend(&search, 0, rest);
    for (int i = 0, next = 0; i < ndims; i++)
        if (!dims[i])
            dims[i] = next < search.best_count ? search.best[next++] : 1;
    return MPI_SUCCESS;
}
