#include "coll/schedule/choice.h"

#include "coll/schedule/schedule.h"

#include <string.h>

#define KIND(name) (1U << CALL_##name)
#define SLICED (KIND(REDUCE_SCATTER) | KIND(ALLGATHER))
#define ROOTED (KIND(REDUCE) | KIND(BROADCAST))
#define SCANS (KIND(SCAN) | KIND(EXSCAN))

/* Of two that cost the same, the earlier is chosen. */
static const struct method methods[] = {
    {ALGORITHM_RD, "recursive doubling", KIND(ALLREDUCE), ORDER_RANKS, false, {build_recursive_doubling}},
    {ALGORITHM_RD, "recursive doubling", SCANS, ORDER_RANKS, false, {build_doubling_scan}},
    {ALGORITHM_RING, "ring", KIND(ALLREDUCE) | SLICED, ORDER_ANY, false, {build_ring}},
    {ALGORITHM_HD, "halving-doubling", KIND(ALLREDUCE) | SLICED, ORDER_ANY, true, {build_halving_doubling}},
    {ALGORITHM_NHR, "nonuniform hierarchical ring", KIND(ALLREDUCE) | SLICED, ORDER_ANY, false, {build_nhr}},
    {ALGORITHM_BINOMIAL, "binomial tree", KIND(ALLREDUCE) | ROOTED, ORDER_ANY, false, {build_binomial}},
    {ALGORITHM_TREE, "double binary tree", KIND(ALLREDUCE), ORDER_ANY, false, {build_tree, build_second_tree}},
    {ALGORITHM_TREE, "binary tree", ROOTED, ORDER_ANY, false, {build_tree}},
    {ALGORITHM_PIPELINE, "pipelined chain", ROOTED, ORDER_ANY, false, {build_pipeline}},
    {ALGORITHM_PIPELINE, "pipelined chain", SCANS, ORDER_RANKS, false, {build_pipeline_scan}},
    {ALGORITHM_MESH,
     "mesh",
     KIND(ALLREDUCE) | SLICED | ROOTED | KIND(GATHER) | KIND(SCATTER),
     ORDER_ONE_PASS,
     false,
     {build_mesh}},
    {ALGORITHM_MESH, "one-shot mesh", KIND(ALLREDUCE) | SCANS, ORDER_ONE_PASS, false, {build_one_shot_mesh}},
    {ALGORITHM_PAIRWISE, "pairwise exchange", KIND(ALLTOALL), ORDER_ONE_PASS, false, {build_pairwise}},
    {ALGORITHM_BRUCK, "Bruck", KIND(ALLTOALL), ORDER_ONE_PASS, true, {build_bruck_alltoall}},
    {ALGORITHM_BRUCK, "Bruck", SLICED, ORDER_ANY, true, {build_bruck}},
};

enum {
    LONGEST_PIECE = 256 << 10, /* stays in the cache from one step to the next */
    SHORTEST_PIECE = 16 << 10, /* below this, cutting costs more than it can save */
    LONGEST_SEGMENT = 8 << 20, /* bounds the scratch */
    CARRIER_BYTES = 1 << 20,   /* what makes one more carrier worth its messages */
};

/* Seconds that the settings do not give. */
static const double message_time = 3e-6; /* of a core, to send and receive one message */
static const double byte_time = 1e-10;   /* of a core, to reduce or copy one byte */
static const double host_phase_time = 1e-6;
static const double crowding = 0.03; /* the part of a link that is lost whenever a rank's peers double */

const struct method *method_at(int index)
{
    return index < (int)COUNT_OF(methods) ? &methods[index] : NULL;
}

static enum order order_needed(const struct call *call, const struct settings *with)
{
    int op = call->reducer.op;
    if (op == OP_USER)
        return with->reproducible ? ORDER_ONE_PASS : call->reducer.commutative ? ORDER_ANY : ORDER_RANKS;
    bool rounds = call->type >= TUTTI_FLOAT8_E4M3 && (op == TUTTI_SUM || op == TUTTI_PROD || op == TUTTI_AVG);
    bool narrow_average = op == TUTTI_AVG && call->type < TUTTI_FLOAT32; /* its partial sums could overflow */
    return op == OP_PREMUL_SUM || (rounds && (with->reproducible || narrow_average)) ? ORDER_ONE_PASS : ORDER_ANY;
}

struct problem problem_of(const struct call *call, struct spread spread, const struct settings *with)
{
    struct problem problem = {call->kind, spread, order_needed(call, with), call->varied, 0, 0, 1};
    const struct blocks *side = call->kind == CALL_REDUCE_SCATTER ? &call->send : &call->recv;
    if (call->kind == CALL_BARRIER) {
        problem.kind = CALL_ALLREDUCE;
        problem.order = ORDER_ANY;
        return problem;
    }
    problem.operand_bytes = call->reducer.operand_bytes;
    if (!call->varied) {
        problem.longest = side->bytes;
        problem.bytes = side->bytes * (kind_has_blocks(call->kind) ? spread.ranks : 1);
    } else if (1U << call->kind & SLICED) {
        for (int rank = 0; rank < spread.ranks; rank++) {
            problem.longest = max_size(problem.longest, block_bytes(side, rank));
            problem.bytes += block_bytes(side, rank);
        }
    } else {
        problem.longest = SIZE_MAX;
    }
    return problem;
}

static double larger(double a, double b)
{
    return a > b ? a : b;
}

/* What one segment costs the busiest member. Volumes are multiples of the segment. */
struct shape {
    double rounds, messages;
    int peers;
    double load;    /* through its link, in the busier direction */
    double path;    /* through the links of the longest chain of messages, one after another */
    double reduced; /* or copied */
};

static struct shape shape_of(const struct method *method, enum call_kind kind, int size, int slices)
{
    int others = size - 1, depth = ceil_log2(size), core = floor_log2(size), fanout = others < 2 ? others : 2;
    double most = (double)others / size, folds = depth - core, ways = kind == CALL_ALLREDUCE ? 2 : 1;
    double each = 1.0 / slices, halves = 1 - 1.0 / (1 << core), rounds;
    switch (method->algorithm) {
    case ALGORITHM_RING: return (struct shape){ways * others, ways * others, 1, ways * most, ways * most, most};
    case ALGORITHM_NHR: return (struct shape){ways * depth, ways * others, depth, ways * most, ways * most, most};
    case ALGORITHM_HD:
        rounds = ways * core + 2 * folds;
        return (struct shape){rounds, rounds, depth, ways * halves + folds, ways * halves + 2 * folds, halves + folds};
    case ALGORITHM_RD:
        rounds = kind == CALL_ALLREDUCE ? core + 2 * folds : depth;
        return (struct shape){rounds, rounds, depth, depth, rounds, depth};
    case ALGORITHM_BINOMIAL: return (struct shape){ways * core, ways * depth, depth, depth, ways * depth, depth};
    case ALGORITHM_TREE: return (struct shape){ways * depth, ways * fanout, fanout, fanout, ways * 2 * depth, fanout};
    case ALGORITHM_PIPELINE: return (struct shape){others, 1, 1, 1, others, 1};
    case ALGORITHM_PAIRWISE: return (struct shape){1, others, 1, most, most, 0};
    case ALGORITHM_BRUCK:
        most = kind == CALL_ALLTOALL ? depth / 2.0 : most;
        return (struct shape){depth, depth, depth, most, most, 2 * most + 1};
    default: break;
    }
    if (method->builders[0] == build_one_shot_mesh || kind == CALL_BROADCAST)
        return (struct shape){1, others, others, others, others, others};
    rounds = kind_has_blocks(kind) || (kind == CALL_REDUCE && slices == 1) ? 1 : 2;
    return (struct shape){
        rounds,       rounds * others, others, others * each + (rounds - 1) * (1 - each), rounds * others * each,
        others * each};
}

double host_seconds(const struct problem *problem)
{
    return problem->spread.most > 1 ? host_phase_time + 2 * byte_time * (double)problem->bytes : 0;
}

size_t choice_segments(const struct choice *choice, const struct problem *problem)
{
    size_t covered = choice->piece * (kind_has_blocks(problem->kind) ? 1 : choice->blocks);
    return max_size(1, divide_up(problem->longest, covered));
}

/* The first segment goes all the way. Each other one follows as soon as the link, the core and the window allow. */
static double predict(const struct choice *choice, const struct problem *problem, const struct settings *with, int size)
{
    struct shape shape = shape_of(choice->method, problem->kind, size, choice->slices);
    double segments = problem->longest == SIZE_MAX ? 1 : (double)choice_segments(choice, problem);
    double bytes = (double)problem->bytes / segments;
    double wire = bytes * 8e-9 / with->bandwidth * (1 + crowding * ceil_log2(shape.peers));
    if (!choice->carriers && choice->method->algorithm != ALGORITHM_RING &&
        choice->method->algorithm != ALGORITHM_PIPELINE && problem->kind != CALL_GATHER &&
        problem->kind != CALL_SCATTER)
        wire *= problem->spread.most; /* they all use the host's link */
    double work = shape.messages * message_time + shape.reduced * bytes * byte_time / larger(1, choice->carriers);
    double first = shape.rounds * with->latency * 1e-6 + shape.path * wire + work;
    double next = shape.load * wire + work;
    if (problem->kind == CALL_ALLREDUCE || kind_has_blocks(problem->kind)) /* a segment's end waits for its start */
        next = larger(next, first / choice->window);
    return first + (segments - 1) * next + (choice->carriers ? 2 * host_seconds(problem) / segments : 0);
}

/* Cuts into pieces of one size, of about `limit` at most. */
static size_t even_piece(const struct problem *problem, size_t blocks, size_t limit)
{
    size_t unit = problem->operand_bytes;
    if (problem->longest == SIZE_MAX)
        return limit;
    size_t pieces = blocks * max_size(1, divide_up(problem->longest, blocks * limit));
    size_t piece = max_size(1, divide_up(problem->longest, pieces));
    return round_up(piece, piece > 16 * unit * CACHE_LINE ? unit * CACHE_LINE : unit);
}

static int count_carriers(const struct method *method, const struct problem *problem)
{
    unsigned kind = 1U << problem->kind;
    const struct spread *spread = &problem->spread;
    if (problem->varied || problem->order != ORDER_ANY || spread->hosts == 1 ||
        !(kind & (KIND(ALLREDUCE) | ROOTED | SLICED)))
        return 0;
    if (kind & SLICED && spread->most == 1 && !method->packs)
        return 0; /* the blocks can travel from where they are */
    return (int)min_size(spread->fewest, 1 + problem->bytes / CARRIER_BYTES);
}

static int count_slices(const struct method *method, const struct problem *problem, int size)
{
    if (kind_has_blocks(problem->kind) || method->algorithm == ALGORITHM_RING || method->algorithm == ALGORITHM_NHR)
        return size;
    if (method->algorithm == ALGORITHM_HD)
        return 1 << floor_log2(size);
    if (method->builders[0] == build_mesh && problem->kind != CALL_BROADCAST)
        return (int)min_size(size, 1 + problem->bytes / SHORTEST_PIECE);
    return 1;
}

static bool applies(const struct method *method, const struct problem *problem, int carriers, int size)
{
    if (!(method->kinds & 1U << problem->kind))
        return false;
    if (method->packs && (problem->varied || (!carriers && problem->kind != CALL_ALLTOALL)))
        return false;
    if (method->algorithm == ALGORITHM_HD && problem->kind != CALL_ALLREDUCE && size & (size - 1))
        return false;
    if (problem->spread.hosts == 1)
        return method->keeps == ORDER_ONE_PASS;
    bool one_pass = problem->spread.ranks == 2 && method->builders[0] == build_recursive_doubling;
    return one_pass || method->keeps >= problem->order;
}

struct choice choice_with(const struct method *method, const struct problem *problem, const struct settings *with)
{
    struct choice best = {0}, choice = {method, count_carriers(method, problem), .window = MAX_WINDOW};
    int size = choice.carriers ? problem->spread.hosts : problem->spread.ranks;
    if (!applies(method, problem, choice.carriers, size))
        return best;
    bool has_blocks = kind_has_blocks(problem->kind);
    choice.slices = count_slices(method, problem, size);
    choice.blocks = has_blocks ? problem->spread.ranks : choice.slices * (choice.carriers ? choice.carriers : 1);

    size_t held = method->algorithm == ALGORITHM_MESH ? max_size(size, choice.blocks) : (size_t)choice.blocks;
    if (has_blocks && !choice.carriers && !method->packs && problem->kind != CALL_REDUCE_SCATTER)
        held = 1; /* it needs no scratch for each rank */
    size_t limit = min_size(LONGEST_PIECE, divide_up(LONGEST_SEGMENT, held));
    do {
        choice.piece = even_piece(problem, has_blocks ? 1 : choice.blocks, limit);
        choice.seconds = predict(&choice, problem, with, size);
        if (!best.method || choice.seconds < best.seconds)
            best = choice;
        limit = choice.piece / 2;
    } while (limit >= SHORTEST_PIECE &&
             (method->algorithm == ALGORITHM_PIPELINE || method->algorithm == ALGORITHM_TREE));
    return best;
}

static bool is_asked_for(enum algorithm algorithm, const struct settings *with)
{
    bool is_cut_ring = algorithm == ALGORITHM_PIPELINE && with->algorithms & 1U << ALGORITHM_RING;
    return is_cut_ring || with->algorithms & 1U << algorithm;
}

struct choice choice_best(const struct problem *problem, const struct settings *with)
{
    struct choice best[2] = {{0}}; /* of those not asked for, and of those that are */
    for (const struct method *method = methods; method < methods + COUNT_OF(methods); method++) {
        struct choice choice = choice_with(method, problem, with),
                      *rival = &best[is_asked_for(method->algorithm, with)];
        if (choice.method && (!rival->method || choice.seconds < rival->seconds))
            *rival = choice;
    }
    return best[best[1].method != NULL];
}

uint64_t schedule_settings_hash(void)
{
    uint64_t latency, bandwidth;
    memcpy(&latency, &settings.latency, sizeof latency);
    memcpy(&bandwidth, &settings.bandwidth, sizeof bandwidth);
    uint64_t algorithms = settings.algorithms & ~(1U << ALGORITHM_AUTO);
    return hash_mix(hash_mix(hash_mix(algorithms, settings.reproducible), latency), bandwidth);
}
