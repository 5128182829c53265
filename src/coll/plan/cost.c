#include "coll/plan/cost.h"

#include "coll/plan/executor.h"

#include <math.h>
#include <string.h>

enum {
    LONGEST_PIECE = 256 << 10, /* stays in the cache from one step to the next */
    SHORTEST_PIECE = 16 << 10, /* below this, cutting costs more than it can save */
    LONGEST_SEGMENT = 8 << 20, /* bounds the scratch */
    MOST_STRETCH = 4,          /* of the longest piece and segment, on a fast link */
    LEADER_BYTES = 1 << 20,    /* of a call, for each node leader after the first */
};

/* Seconds that the settings do not give. */
static const double message_time = 6e-6; /* of a core, to send and receive one message */
static const double byte_time = 5e-11;   /* of a core, to reduce or copy one byte */
static const double host_phase_time = 1e-6;
static const double congestion = 0.03; /* the part of a link that is lost whenever a rank's peers double */

/* The fraction by which a call may be slower, in return for bfloat16's partial results in float32. */
static const double precision_tolerance = 0.05;

static enum order order_needed(const struct call *call, const struct settings *with)
{
    if (kind_is(call->kind, INTER))
        return ORDER_RANKS;
    if (call->reducer.op == OP_USER) /* ORDER_ANY would bring host phases, which a call that needs a plan cannot have */
        return with->reproducible                               ? ORDER_ONE_PASS
               : call->reducer.commutative && !call->needs_plan ? ORDER_ANY
                                                                : ORDER_RANKS;
    return call_is_rounded(call) && with->reproducible ? ORDER_ONE_PASS : ORDER_ANY;
}

struct problem problem_of(const struct call *call, struct placement placement, const struct settings *with)
{
    struct problem problem = {call->kind, placement, order_needed(call, with), call->varied, 0, 0, 1, .widening = 1};
    const struct blocks *side = call->kind == CALL_REDUCE_SCATTER ? &call->send : &call->recv;
    if (call->kind == CALL_BARRIER) {
        problem.kind = CALL_ALLREDUCE;
        problem.order = ORDER_ANY;
        return problem;
    }
    if (kind_is(call->kind, SPARSE)) /* one segment, in which each block is one message */
        return problem;
    problem.is_premultiplied = call->reducer.op == OP_PREMUL_SUM;
    if (call_is_rounded(call) && call->type < TUTTI_FLOAT32)
        problem.widening = call->type < TUTTI_FLOAT16 ? 4 : 2;
    problem.may_round = call->type == TUTTI_BFLOAT16 && !kind_is(call->kind, INTER);
    if (!call->varied) {
        problem.longest = side->bytes;
        problem.bytes = side->bytes * (kind_has_blocks(call->kind) ? placement.ranks : 1);
    } else if (kind_is(call->kind, SLICED)) {
        for (int rank = 0; rank < placement.ranks; rank++) {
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

/* Ranks may compute in different rounding modes, so the last bits of a time must not break a tie. */
static bool is_faster(double seconds, double than)
{
    return seconds < than * (1 - 1e-9);
}

double link_latency(const struct placement *placement, const struct settings *with)
{
    return with->latency ? with->latency : placement->machine_cores ? message_time * 1e6 : 20;
}

double link_bandwidth(const struct placement *placement, const struct settings *with)
{
    return with->bandwidth ? with->bandwidth : placement->gbits ? placement->gbits : 10;
}

double host_seconds(const struct problem *problem)
{
    return problem->placement.most > 1 ? host_phase_time + 4 * byte_time * (double)problem->bytes : 0;
}

size_t choice_segments(const struct choice *choice, const struct problem *problem)
{
    size_t covered = choice->piece * (kind_has_blocks(problem->kind) ? 1 : choice->blocks);
    return max_size(1, divide_up(problem->longest, covered));
}

/* Seconds of a message between hosts: on its way, and in the cores at its ends. */
struct message_cost {
    double flight, handling;
};

/* Between hosts on one machine there is no wire, so a message's latency is all CPU time. */
static struct message_cost message_cost(const struct placement *placement, const struct settings *with)
{
    double latency = link_latency(placement, with) * 1e-6;
    return placement->machine_cores ? (struct message_cost){host_phase_time, latency}
                                    : (struct message_cost){latency, message_time};
}

/* The first segment takes the whole latency. Each later one follows as soon as the link, the core and the window
 * allow. */
static double predict(const struct choice *choice, const struct cost *cost, const struct problem *problem,
                      const struct settings *with)
{
    double segments = problem->longest == SIZE_MAX ? 1 : (double)choice_segments(choice, problem);
    double bytes = (double)problem->bytes / segments;
    double wire = bytes * 8e-9 / link_bandwidth(&problem->placement, with) * (1 + congestion * ceil_log2(cost->peers));
    wire *= cost->finished + (1 - cost->finished) * choice->widening;
    if (!choice->leaders)
        wire *= 1 + cost->shared * (problem->placement.most - 1);
    struct message_cost message = message_cost(&problem->placement, with);
    double worked = (cost->worked / fmax(1, choice->leaders) + choice->has_pre_op) * choice->widening;
    double work = cost->messages * message.handling + worked * bytes * byte_time;
    if (problem->placement.machine_cores) /* the hosts take turns on the cores of one machine */
        work *= fmax(1, (double)problem->placement.ranks / problem->placement.machine_cores);
    double first = cost->rounds * message.flight + cost->path * wire + work;
    double next = cost->load * wire + work;
    if (!kind_is(problem->kind, ROOTED | SCANS)) /* a segment holds its place in the window until its result is back */
        next = fmax(next, first / choice->window);
    struct problem collected = *problem;
    collected.bytes *= (size_t)choice->widening;
    double on_host = choice->leaders ? host_seconds(&collected) + host_seconds(problem) : 0;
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

static int count_leaders(const struct method *method, const struct problem *problem)
{
    const struct placement *placement = &problem->placement;
    if (problem->varied || problem->order != ORDER_ANY || placement->hosts == 1 ||
        !kind_is(problem->kind, KIND(ALLREDUCE) | ROOTED | SLICED))
        return 0;
    if (kind_is(problem->kind, SLICED) && placement->most == 1 && !(method->traits & TRAIT_PACKS))
        return 0; /* the blocks can travel from where they are */
    return (int)min_size(placement->fewest, 1 + problem->bytes / LEADER_BYTES);
}

static bool applies(const struct method *method, const struct problem *problem, int leaders)
{
    if (!kind_is(problem->kind, method->kinds))
        return false;
    if (method->traits & TRAIT_PACKS && (problem->varied || (!leaders && problem->kind != CALL_ALLTOALL)))
        return false;
    if (method->traits & TRAIT_FLAT && (leaders || problem->placement.most == 1))
        return false;
    if (method->traits & TRAIT_ORDERED && problem->order != ORDER_RANKS)
        return false;
    return method->keeps >= (problem->placement.ranks == 1 ? ORDER_ONE_PASS : problem->order);
}

/* The most blocks of one segment that a rank may hold in scratch. */
static size_t count_held(const struct choice *choice, const struct cost *cost, enum call_kind kind)
{
    if (!kind_has_blocks(kind))
        return max_size(choice->blocks, cost->peers);
    bool stages = choice->leaders || choice->method->traits & TRAIT_PACKS;
    return stages || kind == CALL_REDUCE_SCATTER ? choice->blocks : 1;
}

/* Segments in different rounds come from different hosts, and long bursts from several would overflow a switch's queue.
 * So a segment brings a host at most LONGEST_PIECE in all, or on a fast link enough to hide the cost of messages. */
static size_t longest_piece(const struct choice *choice, const struct cost *cost, const struct problem *problem,
                            const struct settings *with)
{
    if (cost->burst < 2 || kind_is(problem->kind, GATHER_SCATTER | KIND(ALLGATHER)))
        return SIZE_MAX;
    double efficient = 5 * message_time * link_bandwidth(&problem->placement, with) * 1e9 / 8;
    double piece = fmax((double)LONGEST_PIECE / cost->burst, efficient) / fmax(1, choice->leaders);
    return piece > MOST_STRETCH * LONGEST_PIECE ? SIZE_MAX : (size_t)fmax(SHORTEST_PIECE, piece);
}

/* A segment may have just one piece in flight. So where a rank's share of the link holds more than a piece, pieces grow
 * by this factor, or the window would leave the link idle. */
static size_t stretch(const struct choice *choice, const struct problem *problem, const struct settings *with)
{
    const struct placement *placement = &problem->placement;
    double held = message_cost(placement, with).flight * link_bandwidth(placement, with) * 1e9 / 8;
    double share = held / (choice->leaders ? choice->leaders : placement->most);
    return (size_t)fmin(MOST_STRETCH, fmax(1, floor(share / LONGEST_PIECE + 0.5)));
}

/* A one-pass choice makes no partial results, so its bits are those of one host. */
static bool is_one_pass(const struct choice *choice)
{
    return choice->method->keeps == ORDER_ONE_PASS && !choice->leaders;
}

/* Finds the best segment size for a method with these leaders and this widening. */
static struct choice choose_segments(const struct method *method, int leaders, int widening,
                                     const struct problem *problem, const struct settings *with)
{
    struct choice best = {0}, choice = {method, leaders, .window = MAX_WINDOW, .widening = widening};
    choice.has_pre_op = widening > 1 || (problem->is_premultiplied && !is_one_pass(&choice));
    if (!applies(method, problem, choice.leaders))
        return best;
    struct cost cost =
        method->cost(problem->kind, choice.leaders ? problem->placement.hosts : problem->placement.ranks);
    bool has_blocks = kind_has_blocks(problem->kind);
    bool lacks_operands = !has_blocks && problem->operand_bytes > TUTTI_MAX_OPERAND &&
                          problem->longest / problem->operand_bytes < (size_t)cost.slices;
    if (!cost.slices || lacks_operands) /* the model assumes slices of one size */
        return best;
    choice.slices = cost.slices;
    choice.blocks = has_blocks ? problem->placement.ranks : cost.slices * (choice.leaders ? choice.leaders : 1);

    bool has_stages = method->traits & TRAIT_PIPELINED || (choice.leaders && problem->placement.most > 1);
    size_t limit = min_size(LONGEST_PIECE, divide_up(LONGEST_SEGMENT, count_held(&choice, &cost, problem->kind)));
    limit = divide_up(limit * stretch(&choice, problem, with), (size_t)widening);
    do {
        choice.piece = even_piece(problem, has_blocks ? 1 : choice.blocks, limit);
        choice.seconds = predict(&choice, &cost, problem, with);
        if (!best.method || is_faster(choice.seconds, best.seconds))
            best = choice;
        limit = choice.piece / 2;
    } while (limit >= max_size(SHORTEST_PIECE, problem->operand_bytes) && has_stages);
    limit = divide_up(longest_piece(&best, &cost, problem, with), (size_t)widening);
    if (best.piece > limit) /* the predicted time holds: the link hides the extra messages' handling */
        best.piece = even_piece(problem, has_blocks ? 1 : best.blocks, limit);
    return best;
}

/* ---- Aggregated all-to-all ---- */

/* The wire carries what it does in a pairwise exchange. Node leaders share the messages between hosts, and pay for that
 * with messages inside the host. Each byte is copied four times by its two ranks, and four times by node leaders. */
static double predict_aggregated(const struct choice *choice, const struct problem *problem,
                                 const struct settings *with)
{
    const struct placement *placement = &problem->placement;
    struct message_cost message = message_cost(placement, with);
    double segments = problem->longest == SIZE_MAX ? 1 : (double)choice_segments(choice, problem);
    double ranks = placement->most, leaders = choice->leaders, copies = 4 * byte_time * (double)problem->bytes;
    double of_rank = segments * leaders * host_phase_time + copies;
    double of_leaders = segments * (placement->hosts - 1) * message.handling + ranks * copies;
    double work = of_rank + segments * ranks * host_phase_time + of_leaders / fmin(leaders, placement->hosts - 1);
    if (placement->machine_cores) /* the hosts take turns on the cores of one machine */
        work = fmax(work, placement->hosts * (ranks * (2 * of_rank - copies) + of_leaders) / placement->machine_cores);
    double load = ranks * choice->method->cost(problem->kind, placement->ranks).load;
    return message.flight + load * (double)problem->bytes * 8e-9 / link_bandwidth(placement, with) + work;
}

/* Finds the best number of node leaders. Each holds four copies of its share of the host's blocks. */
static struct choice choose_leaders(const struct method *method, const struct problem *problem,
                                    const struct settings *with)
{
    const struct placement *placement = &problem->placement;
    struct choice best = {0}, choice = {method, .blocks = placement->ranks, .window = MAX_WINDOW, .widening = 1};
    for (choice.leaders = 1; choice.leaders <= (int)min_size(placement->most, placement->hosts); choice.leaders++) {
        size_t held = (size_t)placement->ranks * (2 + 4 * divide_up(placement->most, choice.leaders));
        choice.piece = even_piece(problem, 1, divide_up(LONGEST_SEGMENT, held));
        choice.seconds = predict_aggregated(&choice, problem, with);
        if (!best.method || is_faster(choice.seconds, best.seconds))
            best = choice;
    }
    return best;
}

/* In an all-to-all-v no rank knows all sizes, so each pair decides by its own. A block is short if an all-to-all of
 * such blocks would fit one segment, and be faster aggregated than by pairwise exchange. */
static struct choice choose_aggregated(const struct method *method, const struct problem *problem,
                                       const struct settings *with)
{
    if (problem->kind != CALL_ALLTOALL || problem->placement.hosts == 1 || problem->placement.most == 1)
        return (struct choice){0};
    if (!problem->varied)
        return choose_leaders(method, problem, with);
    struct problem even = *problem;
    struct choice choice, direct;
    even.longest = 2 * (size_t)SHORTEST_PIECE;
    do {
        even.longest /= 2;
        even.bytes = even.longest * problem->placement.ranks;
        choice = choose_leaders(method, &even, with);
        direct = choose_segments(method, 0, 1, &even, with); /* the method's `cost` is that of a pairwise exchange */
    } while (even.longest > 1 && (choice.piece < even.longest || !is_faster(choice.seconds, direct.seconds)));
    choice.short_bytes = even.longest;
    choice.piece = LONGEST_PIECE;
    choice.seconds = predict_aggregated(&choice, problem, with);
    return choice;
}

/* ---- The choice ---- */

/* A partial result in float16 or float8 could overflow, and one in bfloat16 that is rounded on every host of a chain
 * would stop growing. So narrow floats travel in float32, or unreduced to the rank that finishes them; or as bfloat16
 * through a method whose roundings grow with the logarithm of the hosts. */
struct choice choice_with(const struct method *method, const struct problem *problem, const struct settings *with)
{
    if (method->traits & TRAIT_AGGREGATES)
        return choose_aggregated(method, problem, with);
    int leaders = count_leaders(method, problem);
    struct choice best = choose_segments(method, leaders, problem->widening, problem, with);
    if (problem->widening == 1)
        return best;
    bool is_among_hosts = leaders || problem->placement.most == 1;
    if (problem->may_round && is_among_hosts && !(method->traits & TRAIT_CHAINED)) {
        struct choice rounded = choose_segments(method, leaders, 1, problem, with);
        best = is_faster(rounded.seconds * (1 + precision_tolerance), best.seconds) ? rounded : best;
    }
    if (method->keeps == ORDER_ONE_PASS) {
        struct choice unreduced = choose_segments(method, 0, 1, problem, with);
        bool gains_by_hierarchy = best.method && leaders && problem->placement.most > 1;
        best = gains_by_hierarchy && is_faster(best.seconds, unreduced.seconds) ? best : unreduced;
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
        if (choice.method && (!rival->method || is_faster(choice.seconds, rival->seconds)))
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
