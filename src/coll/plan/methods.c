#include "coll/plan/methods.h"

/* An allreduce has two passes: it reduces, and then distributes the result. */
static int ways(enum call_kind kind)
{
    return kind == CALL_ALLREDUCE || kind == CALL_INTER_ALLREDUCE ? 2 : 1;
}

static double way_back(enum call_kind kind)
{
    return 1 - 1.0 / ways(kind);
}

/* Each member sends and receives all slices but its own, which is the lower bound. */
static struct cost sliced(enum call_kind kind, int size, int rounds, int messages, int peers)
{
    double most = 1 - 1.0 / size, load = ways(kind) * most;
    return (struct cost){size, ways(kind) * rounds, ways(kind) * messages, peers, load, load, most, 1, way_back(kind)};
}

static struct cost ring(enum call_kind kind, int size)
{
    struct cost cost = sliced(kind, size, size - 1, size - 1, 1);
    cost.shared = 0;
    return cost;
}

static struct cost nhr(enum call_kind kind, int size)
{
    struct cost cost = sliced(kind, size, ceil_log2(size), size - 1, ceil_log2(size));
    cost.burst = size - 1;
    return cost;
}

static struct cost bruck(enum call_kind kind, int size)
{
    int depth = ceil_log2(size);
    double load = kind == CALL_ALLTOALL ? depth / 2.0 : 1 - 1.0 / size;
    return (struct cost){size, depth, depth, depth, load, load, 2 * load + 1, 1};
}

/* Adds the cost of fold_to_power_of_two(), unless `size` is a power of two. */
static struct cost folded(struct cost core, int size)
{
    if (!(size & (size - 1)))
        return core;
    return (struct cost){core.slices,   core.rounds + 2, core.messages + 2, core.peers + 1,
                         core.load + 1, core.path + 2,   core.worked + 1,   1,
                         core.finished};
}

static struct cost halving(enum call_kind kind, int size)
{
    int depth = floor_log2(size);
    if (kind != CALL_ALLREDUCE && size != 1 << depth)
        return (struct cost){0};
    struct cost cost = folded(sliced(kind, 1 << depth, depth, depth, depth), size);
    cost.burst = cost.slices / 2;
    return cost;
}

static struct cost doubling(enum call_kind kind, int size)
{
    int depth = kind == CALL_ALLREDUCE ? floor_log2(size) : ceil_log2(size);
    return folded((struct cost){1, depth, depth, depth, depth, depth, depth, 1}, kind == CALL_ALLREDUCE ? size : 1);
}

static struct cost binomial(enum call_kind kind, int size)
{
    int depth = ceil_log2(size);
    return (struct cost){1,
                         ways(kind) * floor_log2(size),
                         ways(kind) * depth,
                         depth,
                         depth,
                         ways(kind) * depth,
                         depth,
                         1,
                         way_back(kind)};
}

static struct cost tree(enum call_kind kind, int size)
{
    int depth = ceil_log2(size), peers = (int)min_size(size - 1, ways(kind) + 1), load = peers < 2 ? peers : 2;
    return (struct cost){1, ways(kind) * depth, ways(kind) * peers, peers, load, ways(kind) * (2 * depth - 1), load,
                         1, way_back(kind)};
}

static struct cost chain(enum call_kind kind, int size)
{
    return (struct cost){1, size - 1, 2, 1, 1, size - 1, kind != CALL_BROADCAST, 0};
}

static struct cost mesh(enum call_kind kind, int size)
{
    struct cost cost = sliced(kind == CALL_REDUCE ? CALL_ALLREDUCE : kind, size, 1, size - 1, size - 1);
    cost.shared = kind_is(kind, GATHER_SCATTER) ? 0 : kind == CALL_REDUCE ? 0.5 : 1;
    cost.burst = size - 1;
    return cost;
}

static struct cost mesh_then_ring(enum call_kind kind, int size)
{
    struct cost cost = mesh(kind, size);
    cost.rounds = size;
    cost.shared = 0.5;
    cost.burst = 0; /* short pieces would leave the ring's links idle */
    return cost;
}

static struct cost one_shot(enum call_kind kind, int size)
{
    (void)kind;
    return (struct cost){1, 1, size - 1, size - 1, size - 1, size - 1, size - 1, 1};
}

static struct cost star(enum call_kind kind, int size)
{
    int others = size - 1;
    return (struct cost){1,      ways(kind), ways(kind) * others, others, others, ways(kind) * others,
                         others, 0,          way_back(kind)};
}

static struct cost pairwise(enum call_kind kind, int size)
{
    return sliced(kind, size, 1, size - 1, 1);
}

/* clang-format off */
const struct method methods[] = {
    {ALGORITHM_RD, "recursive doubling", KIND(ALLREDUCE),
     ORDER_RANKS, TRAIT_BY_RANK, doubling, {build_recursive_doubling}},
    {ALGORITHM_RD, "recursive doubling", SCANS,
     ORDER_RANKS, TRAIT_BY_RANK, doubling, {build_doubling_scan}},
    {ALGORITHM_RING, "ring", KIND(ALLREDUCE) | SLICED,
     ORDER_ANY, TRAIT_CHAINED, ring, {build_ring}},
    {ALGORITHM_HD, "halving-doubling", KIND(ALLREDUCE) | SLICED,
     ORDER_ANY, TRAIT_PACKS, halving, {build_halving_doubling}},
    {ALGORITHM_NHR, "nonuniform hierarchical ring", KIND(ALLREDUCE) | SLICED,
     ORDER_ANY, 0, nhr, {build_nhr}},
    {ALGORITHM_BINOMIAL, "binomial tree", KIND(ALLREDUCE) | ROOTED,
     ORDER_ANY, 0, binomial, {build_binomial}},
    {ALGORITHM_TREE, "double binary tree", KIND(ALLREDUCE),
     ORDER_ANY, TRAIT_PIPELINED, tree, {build_tree, build_second_tree}},
    {ALGORITHM_TREE, "binary tree", ROOTED,
     ORDER_ANY, TRAIT_PIPELINED, tree, {build_tree}},
    {ALGORITHM_PIPELINE, "pipelined chain", ROOTED,
     ORDER_ANY, TRAIT_PIPELINED | TRAIT_CHAINED, chain, {build_pipeline}},
    {ALGORITHM_PIPELINE, "pipelined chain", SCANS,
     ORDER_RANKS, TRAIT_BY_RANK | TRAIT_PIPELINED | TRAIT_CHAINED, chain, {build_pipeline_scan}},
    {ALGORITHM_MESH, "mesh", KIND(ALLREDUCE) | KIND(REDUCE) | SLICED | GATHER_SCATTER,
     ORDER_ONE_PASS, 0, mesh, {build_mesh}},
    {ALGORITHM_MESH, "mesh with one owner", KIND(ALLREDUCE) | ROOTED,
     ORDER_ONE_PASS, 0, star, {build_mesh}},
    {ALGORITHM_MESH, "mesh, then ring", KIND(ALLREDUCE),
     ORDER_ONE_PASS, TRAIT_FLAT, mesh_then_ring, {build_mesh_then_ring}},
    {ALGORITHM_MESH, "one-shot mesh", KIND(ALLREDUCE) | SCANS,
     ORDER_ONE_PASS, TRAIT_BY_RANK, one_shot, {build_one_shot_mesh}},
    {ALGORITHM_PAIRWISE, "pairwise exchange", KIND(ALLTOALL),
     ORDER_ONE_PASS, TRAIT_BY_RANK, pairwise, {build_pairwise}},
    {ALGORITHM_BRUCK, "Bruck", KIND(ALLTOALL),
     ORDER_ONE_PASS, TRAIT_BY_RANK | TRAIT_PACKS, bruck, {build_bruck_alltoall}},
    {ALGORITHM_AGGREGATE, "aggregated exchange", KIND(ALLTOALL),
     ORDER_ONE_PASS, TRAIT_BY_RANK | TRAIT_AGGREGATES, pairwise, {build_aggregated}},
    {ALGORITHM_BRUCK, "Bruck", SLICED,
     ORDER_ANY, TRAIT_PACKS, bruck, {build_bruck}},
    {ALGORITHM_BINOMIAL, "binomial tree in rank order", KIND(ALLREDUCE) | KIND(REDUCE) | INTER,
     ORDER_RANKS, TRAIT_BY_RANK | TRAIT_ORDERED, binomial, {build_ordered_binomial}},
    {ALGORITHM_MESH, "sparse mesh", SPARSE,
     ORDER_ONE_PASS, TRAIT_BY_RANK, one_shot, {build_sparse}},
    {0},
};
/* clang-format on */
