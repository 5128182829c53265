/* The simulator. It runs the real builders and executor for all ranks at once, on symbols in place of numbers, over a
 * network that buffers nothing: a send ends only after its receive. Things arrive late: one by one in a
 * random order or, in most trials of many ranks, in bursts of a random length.
 *
 *   schedule_test [--full] [SEED]
 */
#include "world.h"

#include <limits.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

/* The linker sends the executor here, so that a few symbols can take the paths of gigabytes. */
struct choice __real_choice_best(const struct problem *problem, const struct settings *with);
struct choice __wrap_choice_best(const struct problem *problem, const struct settings *with);

struct choice __wrap_choice_best(const struct problem *problem, const struct settings *with)
{
    return trial.method ? trial.choice : __real_choice_best(problem, with);
}

static bool minds_switches(const struct method *method)
{
    return method && method->keeps == ORDER_ANY &&
           (method->algorithm == ALGORITHM_RING || method->algorithm == ALGORITHM_TREE ||
            method->algorithm == ALGORITHM_BINOMIAL || method->algorithm == ALGORITHM_PIPELINE);
}

/* Joining g switches takes g links in a ring, and g - 1 in a chain or in each direction of a tree. */
static void check_crossings(void)
{
    const struct method *method = trial.choice.method;
    bool is_ring = method->algorithm == ALGORITHM_RING;
    int ways = (trial.kind == CALL_ALLREDUCE || trial.kind == CALL_BARRIER ? 2 : 1) * (method->builders[1] ? 2 : 1);
    for (int level = 0; level < SWITCH_LEVELS; level++)
        REQUIRE(trial.crossings[level] <=
                (int)max_size(1, trial.choice.leaders) * ways * (world.switches[level] - !is_ring));
}

/* A host sends each other host one message for each segment. Long blocks of a v form go by themselves, in pieces. */
static void check_aggregation(void)
{
    const struct choice *choice = &trial.choice;
    size_t expected = (size_t)world.hosts * (world.hosts - 1);
    if (!trial.varied)
        expected *= max_size(1, divide_up(trial.count * sizeof(struct symbol), choice->piece));
    for (int from = 0; trial.varied && from < world.size; from++)
        for (int to = 0; to < world.size; to++) {
            size_t bytes = count_between(from, to) * sizeof(struct symbol);
            if (world.members[from].host != world.members[to].host && bytes > choice->short_bytes)
                expected += divide_up(bytes, choice->piece);
        }
    REQUIRE(trial.messages == expected);
}

static void run_until_stuck(void)
{
    while (!list_is_empty(&world.ready) || event_count) {
        if (list_is_empty(&world.ready))
            take_events();
        struct rank *rank = &world.ranks[world.ready.next - world.turns];
        list_remove(world.ready.next);
        while (!rank->ended && (rank->result = executor_step(&rank->team)) != STEP_IDLE)
            rank->ended = rank->result != STEP_MOVED;
    }
}

/* Makes one rank expect another size from a peer, and returns that rank. */
static int spoil_a_size(int *peer)
{
    int victim = trial.kind == CALL_SCATTER ? (trial.root + 1) % world.size : trial.root;
    *peer = trial.kind == CALL_SCATTER ? trial.root : (trial.root + 1) % world.size;
    struct rank *rank = &world.ranks[victim];
    size_t *size = trial.kind == CALL_SCATTER ? &rank->call.recv.bytes : &rank->arrays[*peer];
    if (!*size)
        return -1;
    *size = draw(2) || trial.kind == CALL_SCATTER ? 0 : *size - 1;
    return victim;
}

static void run_trial(void)
{
    int late = draw(world.size), peer = -1, victim = -1;
    trial.minds_switches = minds_switches(trial.method);
    for (int rank = 0; rank < world.size; rank++)
        prepare(rank);
    if (trial.varied && trial.kind >= CALL_GATHER && world.size > 1 && trial.seed % 4 == 0)
        victim = spoil_a_size(&peer);
    for (int rank = 0; rank < world.size; rank++) {
        REQUIRE(executor_start(&world.ranks[rank].team, &world.ranks[rank].call, trial.seed) == TUTTI_OK);
        if (rank != late)
            wake(rank, true);
    }
    world.ranks[late].ended = true;
    run_until_stuck();
    world.ranks[late].ended = false;
    for (int rank = 0;
         rank < world.size && kind_is(trial.kind, KIND(BARRIER) | KIND(ALLREDUCE) | KIND(INTER_ALLREDUCE)); rank++)
        REQUIRE(!world.ranks[rank].ended);
    wake(late, true);
    run_until_stuck();

    if (victim >= 0) {
        const struct rank *rank = &world.ranks[victim];
        REQUIRE(rank->result == STEP_FAILED && rank->team.failure == TUTTI_ERR_MISMATCH && rank->team.culprit == peer);
    } else {
        for (int rank = 0; rank < world.size; rank++)
            REQUIRE(world.ranks[rank].result == STEP_DONE); /* or else it is a deadlock */
        for (int rank = 0; rank < world.size; rank++) {
            check_input(rank);
            check_output(rank);
            if (kind_is(trial.kind, SPARSE))
                check_blocks(rank);
        }
        if (trial.minds_switches)
            check_crossings();
        if (trial.method && trial.method->traits & TRAIT_AGGREGATES)
            check_aggregation();
    }
    for (struct rank *rank = world.ranks; rank < world.ranks + world.size; rank++) {
        if (rank->team.runs_plan)
            executor_stop(&rank->team);
        executor_destroy(rank->team.executor);
        free(rank->memory[0]);
        free(rank->memory[1]);
        free(rank->arrays);
        free(rank->blocks);
    }
}

/* All segments run the same plan or two, so more ranks get fewer segments. */
static int draw_segments(const struct method *method)
{
    if (world.size == MANY)
        return method && method->builders[1] ? 2 : 1;
    return 1 + draw(2) * draw((int)min_size(10, 400 / world.size));
}

/* Draws the rest of a trial, and runs it if the method applies. */
static bool try_method(const struct method *method, enum call_kind kind, enum need need, bool varied)
{
    static size_t arrays[2 * MANY];
    bool rooted = kind_is(kind, ROOTED | GATHER_SCATTER | KIND(INTER_REDUCE));
    if (kind_is(kind, INTER) && world.size == 1)
        return false;
    trial = (struct trial){draw(1 << 30), kind, method, need, varied, rooted ? draw(world.size) : 0, .count = 1};
    trial.boundary = kind_is(kind, INTER) ? 1 + draw(world.size - 1) : 0;
    static const tutti_type types[] = {TUTTI_FLOAT32, TUTTI_BFLOAT16, TUTTI_FLOAT16, TUTTI_FLOAT8_E4M3};
    trial.type = types[draw(world.size == MANY && world.hosts == MANY ? 1 : COUNT_OF(types))];
    shared_engine.settings.reproducible = need == NEED_ONE_PASS;
    struct call call = describe_call();
    lay_out(&call.send, arrays, 0, true);
    lay_out(&call.recv, arrays, 0, false);
    struct problem problem = problem_of(&call, world.placement, &shared_engine.settings);
    problem.bytes = kind == CALL_BARRIER ? 0 : (size_t)1 << draw(27);
    trial.choice = method ? choice_with(method, &problem, &shared_engine.settings) : (struct choice){.blocks = 1};
    if (method && !trial.choice.method)
        return false;
    int piece = world.size == MANY ? 1 : 1 + draw(2), segments = draw_segments(method);
    trial.has_bursts = world.size == MANY ? world.hosts == MANY || !trial.choice.leaders : draw(world.size) >= FEW;
    int full = piece * segments * (kind_has_blocks(kind) ? 1 : trial.choice.blocks);
    trial.choice.piece = piece * sizeof(struct symbol);
    trial.choice.window = 1 << draw(floor_log2(MAX_WINDOW) + 1);
    trial.count = kind == CALL_BARRIER ? 0 : draw(2) || world.size == MANY ? full : draw(full + 1);
    if (method && method->traits & TRAIT_AGGREGATES) {
        trial.choice.leaders = 1 + draw((int)min_size(world.placement.most, world.hosts));
        trial.choice.short_bytes = varied ? (1 + draw(full)) * sizeof(struct symbol) : 0;
    }
    run_trial();
    return true;
}

/* Tries one in `sample` of the ways in which a kind can be asked of a method, but no more than `most`. */
static int try_kind(const struct method *method, enum call_kind kind, int sample, int most)
{
    int needs = kind_is(kind, REDUCTIONS) ? NEEDS : 1;
    int ways = needs * (1 + kind_has_blocks(kind)), first = draw(ways), tried = 0;
    for (int way = first; way < first + ways && tried < most; way++)
        if (!draw(sample))
            tried += try_method(method, kind, way % needs, way % ways >= needs);
    return tried;
}

static int try_all(int sample)
{
    int tried = 0;
    for (int index = -1; index < 0 || methods[index].title; index++)
        for (enum call_kind kind = 0; kind < CALL_SEND; kind++)
            tried += try_kind(index < 0 ? NULL : &methods[index], kind, sample, INT_MAX);
    return tried;
}

/* A trial among so many takes seconds, so each method gets one of each of those kinds. Where ranks share hosts it is
 * the one that takes the hierarchical form. */
static int try_each_schedule(unsigned kinds)
{
    int tried = 0;
    for (const struct method *method = methods; method->title; method++)
        for (enum call_kind kind = 0; kind < CALL_SEND; kind++)
            if (kind_is(kind, kinds))
                tried += world.hosts < world.size ? try_method(method, kind, NEED_AVERAGE, false)
                                                  : try_kind(method, kind, 1, 1);
    return tried;
}

/* The plans of the most ranks take gigabytes. Huge pages that the heap keeps spare each trial a million faults. */
static void prepare_heap(void)
{
    size_t bytes = (size_t)8 << 30, page = 2 << 20;
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, -1);
    void *heap = aligned_alloc(page, bytes);
    if (heap)
        madvise(heap, bytes, MADV_HUGEPAGE);
    free(heap);
}

int main(int argc, char **argv)
{
    bool full = argc > 1 && strcmp(argv[1], "--full") == 0;
    random_state = hash(argc > 1 + full ? strtoull(argv[1 + full], NULL, 0) : 1, 0);
    shared_engine.settings.latency = 25;
    shared_engine.settings.bandwidth = 10;
    if (full)
        prepare_heap();
    list_init(&world.ready);
    int tried = 0;
    for (int size = 1; size <= 130; size++) {
        int sample = full || size <= 12 ? 1 : size / 2;
        make_world(size, size);
        tried += try_all(sample);
        make_world(size, 1 + (size > 1) + draw(size / 2 + (size == 1)));
        tried += try_all(sample);
        make_world(size, 1); /* for the calls that need a plan even there */
        tried += try_all(4 * sample);
    }
    printf("%d schedules of 1 to 130 ranks\n", tried);
#ifndef NDEBUG
    if (!full)
        return 0; /* more ranks take up to a minute and reach no other code, so only the release tries them */
#endif
    make_world(MANY, full ? 128 : 100 + draw(100)); /* halving-doubling serves some kinds only on a power of two */
    tried =
        try_each_schedule(full ? ~(SCANS | KIND(ALLTOALL) | INTER | SPARSE) : KIND(ALLREDUCE)); /* those ignore hosts */
    if (full) {
        make_world(MANY, MANY);
        tried += try_each_schedule(~(KIND(BARRIER) | SPARSE)); /* the plans of an allreduce, and of an all-to-all */
    }
    printf("%d schedules of %d ranks\n", tried, MANY);
    return 0;
}
