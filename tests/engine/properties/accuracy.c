/* Sums of 8- and 16-bit floats across hosts, beside what one host would give. Rank 0 prints the worst ratio of their
 * RMS errors for each type. */
#include "properties.h"

#include <math.h>

/* The sorts of data, which take turns by element. */
enum sort { CENTERED, POSITIVE, CANCELLING, LOPSIDED, SORTS };
enum { PERIOD = SORTS * 4093 };
enum kind { ALLREDUCE, REDUCE, REDUCE_SCATTER, SCAN, KINDS };

struct trial {
    tutti_comm *world;
    tutti_type type;
    int op, ranks;
    uint64_t own[PERIOD];
    double sums[PERIOD]; /* exact */
};

/* Two of them overflow, or in bfloat16 come near that. */
static double large(tutti_type type)
{
    return type == TUTTI_FLOAT8_E4M3 ? 256 : type == TUTTI_BFLOAT16 ? 0x1p100 : 32768;
}

/* The last place of a quarter of that. Adding half of it changes nothing. */
static double last_place(tutti_type type)
{
    static const int fraction_bits[] = {3, 2, 10, 7};
    return ldexp(large(type) / 4, -fraction_bits[type - TUTTI_FLOAT8_E4M3]);
}

static double uniform(uint64_t *random)
{
    return ldexp((double)draw(random, 1 << 30), -30);
}

static uint64_t input(const struct trial *trial, int rank, int column)
{
    uint64_t random = hash(hash(options.seed, column), rank);
    int half = trial->ranks / 2;
    double value;
    switch (column % SORTS) {
    case CENTERED: value = uniform(&random) + uniform(&random) - uniform(&random) - uniform(&random); break;
    case POSITIVE: value = uniform(&random); break;
    case CANCELLING: value = large(trial->type) * (rank < half ? 1 : rank < 2 * half ? -1 : 0); break;
    default: value = rank == column / SORTS % trial->ranks ? large(trial->type) / 4 : last_place(trial->type) / 2;
    }
    return float_encode(trial->type, value);
}

static double scalar(const struct trial *trial)
{
    return trial->op == OP_PREMUL ? 0.75 : 1;
}

static void prepare(struct trial *trial)
{
    for (int column = 0; column < PERIOD; column++) {
        trial->own[column] = input(trial, tutti_comm_rank(trial->world), column);
        trial->sums[column] = 0;
        for (int rank = 0; rank < trial->ranks; rank++)
            trial->sums[column] += float_decode(trial->type, input(trial, rank, column));
    }
}

/* Returns the worse ratio of the two random sorts. `first` is the index of the first element. */
static double judge(const struct trial *trial, const char *results, size_t first, size_t count)
{
    double squares[2][2] = {{0}}; /* by sort: here, and on one host */
    size_t size = tutti_type_size(trial->type);
    double factor = scalar(trial) / (trial->op == TUTTI_AVG ? trial->ranks : 1);
    for (size_t i = 0; i < count; i += i < 2 * (size_t)PERIOD ? 1 : 97) {
        uint64_t bits = 0;
        memcpy(&bits, results + i * size, size);
        enum sort sort = (first + i) % SORTS;
        double exact = trial->sums[(first + i) % PERIOD] * factor, got = float_decode(trial->type, bits);
        double one_host = float_decode(trial->type, float_encode(trial->type, exact));
        if (sort == CANCELLING) {
            CHECK(got == 0);
        } else if (sort == LOPSIDED) { /* bfloat16 may lose half a place in each of a few roundings */
            CHECK(got == one_host ||
                  (trial->type == TUTTI_BFLOAT16 && fabs(got - one_host) <= 2 * last_place(trial->type) * factor));
        } else {
            squares[sort][0] += (got - exact) * (got - exact);
            squares[sort][1] += (one_host - exact) * (one_host - exact);
        }
    }
    return sqrt(fmax(squares[0][0] / squares[0][1], squares[1][0] / squares[1][1]));
}

static double measure(const struct trial *trial, enum kind kind, size_t count)
{
    tutti_comm *world = trial->world;
    tutti_type type = trial->type;
    tutti_op op = trial->op;
    int rank = tutti_comm_rank(world), last = trial->ranks - 1;
    size_t size = tutti_type_size(type), total = kind == REDUCE_SCATTER ? count * (size_t)trial->ranks : count;
    char *send = allocate(total, size), *recv = allocate(count, size);
    for (size_t i = 0; i < total; i++)
        memcpy(send + i * size, &trial->own[i % PERIOD], size);
    set_context("--seed=%llu rank %d: kind %d, op %d, of %zu %s", (unsigned long long)options.seed, rank, kind, op,
                count, tutti_type_name(type));
    if (op == OP_PREMUL)
        OK(tutti_op_create_premul_sum(&op, &(uint64_t){float_encode(type, scalar(trial))}, type));
    OK(kind == ALLREDUCE ? tutti_allreduce(world, send, recv, count, type, op, NULL)
       : kind == REDUCE  ? tutti_reduce(world, send, recv, count, type, op, last, NULL)
       : kind == SCAN    ? tutti_scan(world, send, recv, count, type, op, NULL)
                         : tutti_reduce_scatter(world, send, recv, count, type, op, NULL));
    if (trial->op == OP_PREMUL)
        OK(tutti_op_destroy(op));
    double ratio = rank == last ? judge(trial, recv, total - count, count) : 0;
    CHECK(ratio <= 3);
    free(send);
    free(recv);
    return ratio;
}

void check_accuracy(tutti_comm *world)
{
    static const int ops[] = {TUTTI_SUM, TUTTI_AVG, OP_PREMUL};
    struct trial *trial = allocate(1, sizeof *trial);
    *trial = (struct trial){.world = world, .ranks = tutti_comm_size(world)};
    for (trial->type = TUTTI_FLOAT8_E4M3; trial->type < TUTTI_FLOAT32; trial->type++) {
        double worst = 0;
        prepare(trial);
        for (size_t i = 0; i < LENGTH(ops) * KINDS; i++) {
            enum kind kind = i % KINDS;
            size_t most =
                options.max_bytes / tutti_type_size(trial->type) / (kind == REDUCE_SCATTER ? trial->ranks : 1);
            trial->op = ops[i / KINDS];
            for (size_t count = PERIOD; count == PERIOD || count <= most; count *= 7)
                worst = fmax(worst, measure(trial, kind, count));
        }
        OK(tutti_allreduce(world, &worst, &worst, 1, TUTTI_FLOAT64, TUTTI_MAX, NULL));
        if (tutti_comm_rank(world) == 0)
            printf("%s %.2f\n", tutti_type_name(trial->type), worst);
    }
    free(trial);
}
