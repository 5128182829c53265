#include "coll/plan/cost.h"

#include "coll/plan/executor.h"

#include <string.h>

enum {
    LONGEST_PIECE = 256 << 10, /* stays in the cache from one step to the next */
    SHORTEST_PIECE = 16 << 10, /* below this, cutting costs more than it can save */
    LONGEST_SEGMENT = 8 << 20, /* bounds the scratch */
    CARRIER_BYTES = 1 << 20,   /* what makes one more carrier worth its messages */
};

/* Seconds that the settings do not give. */
static const double message_time = 6e-6; /* of a core, to send and receive one message */
static const double byte_time = 5e-11;   /* of a core, to reduce or copy one byte */
static const double host_phase_time = 1e-6;
static const double crowding = 0.03; /* the part of a link that is lost whenever a rank's peers double */

/* The part of its time that a call may take longer, to carry bfloat16's partial results in float32. */
static const double worth_of_precision = 0.05;

static bool is_rounded(const struct call *call)
{
    int op = call->reducer.op;
    return call->type >= TUTTI_FLOAT8_E4M3 &&
           (op == TUTTI_SUM || op == TUTTI_PROD || op == TUTTI_AVG || op == OP_PREMUL_SUM);
}

static enum order order_needed(const struct call *call, const struct settings *with)
{
    if (kind_is(call->kind, INTER))
        return ORDER_RANKS;
    if (call->reducer.op == OP_USER) /* ORDER_ANY would bring host phases, which a call that needs a plan cannot have */
        return with->reproducible                               ? ORDER_ONE_PASS
               : call->reducer.commutative && !call->needs_plan ? ORDER_ANY
                                                                : ORDER_RANKS;
    return is_rounded(call) && with->reproducible ? ORDER_ONE_PASS : ORDER_ANY;
}

struct problem problem_of(const struct call *call, struct spread spread, const struct settings *with)
{
    struct problem problem = {call->kind, spread, order_needed(call, with), call->varied, 0, 0, 1, .widening = 1};
    const struct blocks *side = call->kind == CALL_REDUCE_SCATTER ? &call->send : &call->recv;
    if (call->kind == CALL_BARRIER) {
        problem.kind = CALL_ALLREDUCE;
        problem.order = ORDER_ANY;
        return problem;
    }
    if (kind_is(call->kind, SPARSE)) /* one segment, in which each block is one message */
        return problem;
    problem.is_premultiplied = call->reducer.op == OP_PREMUL_SUM;
    if (is_rounded(call) && call->type < TUTTI_FLOAT32)
        problem.widening = call->type < TUTTI_FLOAT16 ? 4 : 2;
    problem.may_round = call->type == TUTTI_BFLOAT16 && !kind_is(call->kind, INTER);
    if (!call->varied) {
        problem.longest = side->bytes;
        problem.bytes = side->bytes * (kind_has_blocks(call->kind) ? spread.ranks : 1);
    } else if (kind_is(call->kind, SLICED)) {
        for (int rank = 0; rank < spread.ranks; rank++) {
            problem.longest = max_size(problem.longest, block_bytes(side, rank));
            problem.bytes += block_bytes(side, rank);
        }
    } else {
        problem.longest = SIZE_MAX;
    }
    if (problem.longest)
        problem.operand_bytes = call->reducer.operand_bytes;
    return problem;
}

static double larger(double a, double b)
{
    return a > b ? a : b;
}

double link_latency(const struct spread *spread, const struct settings *with)
{
    return with->latency ? with->latency : spread->machine_cores ? message_time * 1e6 : 20;
}

/* How much longer a core's work takes, where hosts take turns on the cores of one machine. */
static double slowdown(const struct spread *spread)
{
    return spread->machine_cores ? larger(1, (double)spread->ranks / spread->machine_cores) : 1;
}

double host_seconds(const struct problem *problem)
{
    return problem->spread.most > 1 ? host_phase_time + 4 * byte_time * (double)problem->bytes : 0;
}

size_t choice_segments(const struct choice *choice, const struct problem *problem)
{
    size_t covered = choice->piece * (kind_has_blocks(problem->kind) ? 1 : choice->blocks);
    return max_size(1, divide_up(problem->longest, covered));
}

/* The first segment goes all the way. Each other one follows as soon as the link, the core and the window allow. */
static double predict(const struct choice *choice, const struct shape *shape, const struct problem *problem,
                      const struct settings *with)
{
    double segments = problem->longest == SIZE_MAX ? 1 : (double)choice_segments(choice, problem);
    double bytes = (double)problem->bytes / segments;
    double wire = bytes * 8e-9 / with->bandwidth * (1 + crowding * ceil_log2(shape->peers));
    wire *= shape->finished + (1 - shape->finished) * choice->widening;
    if (!choice->carriers)
        wire *= 1 + shape->shared * (problem->spread.most - 1);
    /* Between hosts on one machine a message has no way to go: its latency is all the time of a core. */
    double latency = link_latency(&problem->spread, with) * 1e-6;
    double flight = problem->spread.machine_cores ? host_phase_time : latency;
    double handling = problem->spread.machine_cores ? latency : message_time;
    double worked = (shape->worked / larger(1, choice->carriers) + choice->opens_inputs) * choice->widening;
    double work = shape->messages * handling + worked * bytes * byte_time;
    work *= slowdown(&problem->spread);
    double first = shape->rounds * flight + shape->path * wire + work;
    double next = shape->load * wire + work;
    if (!kind_is(problem->kind, ROOTED | SCANS)) /* a lane is busy until its segment has come back */
        next = larger(next, first / choice->window);
    struct problem collected = *problem;
    collected.bytes *= (size_t)choice->widening;
    double on_host = choice->carriers ? host_seconds(&collected) + host_seconds(problem) : 0;
    return first + (segments - 1) * next + on_host / segments;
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
    const struct spread *spread = &problem->spread;
    if (problem->varied || problem->order != ORDER_ANY || spread->hosts == 1 ||
        !kind_is(problem->kind, KIND(ALLREDUCE) | ROOTED | SLICED))
        return 0;
    if (kind_is(problem->kind, SLICED) && spread->most == 1 && !(method->traits & TRAIT_PACKS))
        return 0; /* the blocks can travel from where they are */
    return (int)min_size(spread->fewest, 1 + problem->bytes / CARRIER_BYTES);
}

static bool applies(const struct method *method, const struct problem *problem, int carriers)
{
    if (!kind_is(problem->kind, method->kinds))
        return false;
    if (method->traits & TRAIT_PACKS && (problem->varied || (!carriers && problem->kind != CALL_ALLTOALL)))
        return false;
    if (method->traits & TRAIT_FLAT && (carriers || problem->spread.most == 1))
        return false;
    if (method->traits & TRAIT_ORDERED && problem->order != ORDER_RANKS)
        return false;
    return method->keeps >= (problem->spread.ranks == 1 ? ORDER_ONE_PASS : problem->order);
}

/* The most blocks of one segment that a rank may hold in scratch. */
static size_t count_held(const struct choice *choice, const struct shape *shape, enum call_kind kind)
{
    if (!kind_has_blocks(kind))
        return max_size(choice->blocks, shape->peers);
    bool stages = choice->carriers || choice->method->traits & TRAIT_PACKS;
    return stages || kind == CALL_REDUCE_SCATTER ? choice->blocks : 1;
}

/* Segments that are in different rounds come from different hosts, and long bursts from several would overflow a
 * switch's queue. So a segment brings a host one piece's worth in all, or on a fast link enough to hide the messages'
 * handling. */
static size_t longest_piece(const struct choice *choice, const struct shape *shape, enum call_kind kind,
                            const struct settings *with)
{
    if (shape->burst < 2 || kind_is(kind, DEALT | KIND(ALLGATHER)))
        return SIZE_MAX;
    double efficient = 5 * message_time * with->bandwidth * 1e9 / 8;
    double piece = larger((double)LONGEST_PIECE / shape->burst, efficient) / larger(1, choice->carriers);
    return piece > LONGEST_PIECE ? SIZE_MAX : (size_t)larger(SHORTEST_PIECE, piece);
}

/* Such a choice makes no partial results, and has the bits of one host. */
static bool is_one_pass(const struct choice *choice)
{
    return choice->method->keeps == ORDER_ONE_PASS && !choice->carriers;
}

/* The best way to cut a call that runs in this form. */
static struct choice cut(const struct method *method, int carriers, int widening, const struct problem *problem,
                         const struct settings *with)
{
    struct choice best = {0}, choice = {method, carriers, .window = MAX_WINDOW, .widening = widening};
    choice.opens_inputs = widening > 1 || (problem->is_premultiplied && !is_one_pass(&choice));
    if (!applies(method, problem, choice.carriers))
        return best;
    struct shape shape = method->shape(problem->kind, choice.carriers ? problem->spread.hosts : problem->spread.ranks);
    bool has_blocks = kind_has_blocks(problem->kind);
    bool lacks_operands = !has_blocks && problem->operand_bytes > TUTTI_MAX_OPERAND &&
                          problem->longest / problem->operand_bytes < (size_t)shape.slices;
    if (!shape.slices || lacks_operands) /* the model assumes slices of one size */
        return best;
    choice.slices = shape.slices;
    choice.blocks = has_blocks ? problem->spread.ranks : shape.slices * (choice.carriers ? choice.carriers : 1);

    bool has_stages = method->traits & TRAIT_PIPELINED || (choice.carriers && problem->spread.most > 1);
    size_t limit = min_size(LONGEST_PIECE, divide_up(LONGEST_SEGMENT, count_held(&choice, &shape, problem->kind)));
    limit = divide_up(limit, (size_t)widening);
    do {
        choice.piece = even_piece(problem, has_blocks ? 1 : choice.blocks, limit);
        choice.seconds = predict(&choice, &shape, problem, with);
        if (!best.method || choice.seconds < best.seconds)
            best = choice;
        limit = choice.piece / 2;
    } while (limit >= max_size(SHORTEST_PIECE, problem->operand_bytes) && has_stages);
    limit = divide_up(longest_piece(&best, &shape, problem->kind, with), (size_t)widening);
    if (best.piece > limit) /* the time stands, since the link hides the handling of the further messages */
        best.piece = even_piece(problem, has_blocks ? 1 : best.blocks, limit);
    return best;
}

/* A partial result in float16 or float8 could overflow, and one in bfloat16 that is rounded on every host of a chain
 * would stop growing. So narrow floats travel in float32, or unreduced to the rank that finishes them; or as bfloat16
 * through a method whose roundings grow with the logarithm of the hosts. */
struct choice choice_with(const struct method *method, const struct problem *problem, const struct settings *with)
{
    int carriers = count_carriers(method, problem);
    struct choice best = cut(method, carriers, problem->widening, problem, with);
    if (problem->widening == 1)
        return best;
    bool is_among_hosts = carriers || problem->spread.most == 1;
    if (problem->may_round && is_among_hosts && !(method->traits & TRAIT_CHAINED)) {
        struct choice rounded = cut(method, carriers, 1, problem, with);
        best = rounded.seconds * (1 + worth_of_precision) < best.seconds ? rounded : best;
    }
    if (method->keeps == ORDER_ONE_PASS) {
        struct choice unreduced = cut(method, 0, 1, problem, with);
        bool gains_by_hierarchy = best.method && carriers && problem->spread.most > 1;
        best = gains_by_hierarchy && best.seconds < unreduced.seconds ? best : unreduced;
    }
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
    for (const struct method *method = methods; method->title; method++) {
        struct choice choice = choice_with(method, problem, with),
                      *rival = &best[is_asked_for(method->algorithm, with)];
        if (choice.method && (!rival->method || choice.seconds < rival->seconds))
            *rival = choice;
    }
    return best[best[1].method != NULL];
}

uint64_t coll_settings_hash(const struct settings *with)
{
    uint64_t latency, bandwidth;
    memcpy(&latency, &with->latency, sizeof latency);
    memcpy(&bandwidth, &with->bandwidth, sizeof bandwidth);
    uint64_t algorithms = with->algorithms & ~(1U << ALGORITHM_AUTO);
    return hash_mix(hash_mix(hash_mix(algorithms, with->reproducible), latency), bandwidth);
}
