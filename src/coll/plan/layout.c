#include "coll/plan/layout.h"

#include "base/pool.h"

#include <stdlib.h>
#include <string.h>

static size_t layout_bytes(const struct placement *placement)
{
    return placement->hosts * sizeof(struct host) + placement->ranks * sizeof(int);
}

static int compare_hosts(const void *left, const void *right)
{
    const struct host *a = left, *b = right;
    int level = switches_shared(a->switches, b->switches);
    if (level < SWITCH_LEVELS)
        return a->switches[level] < b->switches[level] ? -1 : 1;
    return a->ranks[0] - b->ranks[0];
}

bool layout_init(struct layout *layout, const struct team *team)
{
    *layout =
        (struct layout){.placement = {team->size, team->host_count, team->size, 0, team->machine_cores, team->gbits}};
    struct host *hosts = layout->hosts = pool_alloc(layout_bytes(&layout->placement));
    if (!hosts)
        return false;
    memset(hosts, 0, team->host_count * sizeof *hosts);
    for (int rank = 0; rank < team->size; rank++)
        hosts[team->members[rank].host].count++;
    int *ranks = (int *)(hosts + team->host_count);
    for (struct host *host = hosts; host < hosts + team->host_count; host++) {
        layout->placement.fewest = (int)min_size(layout->placement.fewest, host->count);
        layout->placement.most = (int)max_size(layout->placement.most, host->count);
        host->ranks = ranks;
        ranks += host->count;
        host->count = 0;
    }
    for (int rank = 0; rank < team->size; rank++) {
        struct host *host = &hosts[team->members[rank].host];
        if (!host->count)
            host->switches = team->members[rank].switches;
        if (rank == team->rank)
            layout->local = host->count;
        host->ranks[host->count++] = rank;
    }
    layout->local_count = hosts[team->members[team->rank].host].count;
    layout->local_ranks = hosts[team->members[team->rank].host].ranks;
    qsort(hosts, team->host_count, sizeof *hosts, compare_hosts);
    return true;
}

void layout_free(struct layout *layout)
{
    pool_free(layout->hosts, layout_bytes(&layout->placement));
}

struct leaders *leaders_create(const struct layout *layout, const struct team *team)
{
    int count = team->host_count;
    struct leaders *leaders = calloc(1, sizeof *leaders + count * (sizeof *leaders->members + sizeof *leaders->ranks));
    if (!leaders)
        return NULL;
    leaders->ranks = (int *)(leaders->members + count);
    leaders->team = (struct team){.rank = team->members[team->rank].host,
                                  .size = count,
                                  .host_count = count,
                                  .machine_cores = team->machine_cores,
                                  .gbits = team->gbits,
                                  .members = leaders->members};
    for (const struct host *host = layout->hosts; host < layout->hosts + count; host++) {
        assert(layout->local < host->count);
        const struct team_member *member = &team->members[host->ranks[layout->local]];
        leaders->members[member->host].host = member->host; /* its `mailbox` needs the engine's lock */
        memcpy(leaders->members[member->host].switches, member->switches, sizeof member->switches);
        leaders->ranks[member->host] = host->ranks[layout->local];
    }
    if (layout_init(&leaders->layout, &leaders->team))
        return leaders;
    free(leaders);
    return NULL;
}

void leaders_destroy(struct leaders *leaders)
{
    if (leaders)
        layout_free(&leaders->layout);
    free(leaders);
}

/* The state of layout_plan(). */
struct builder {
    struct writer writer;
    struct group group;
    algorithm_builder *build;
    const struct choice *choice;
    const struct layout *layout;
    const struct host **hosts, *own_host; /* all hosts in the algorithm's order, and this rank's */
    int rank, root;                       /* -1 if there is none */
    int root_local;                       /* the root's number within hosts[0] */
};

static const struct host *host_of(const struct layout *layout, const struct team *team, int rank)
{
    const struct host *host = layout->hosts;
    while (team->members[host->ranks[0]].host != team->members[rank].host)
        host++;
    return host;
}

/* The root's host comes first, and then the others by their distance from it, which keeps each switch's together. */
static void order_hosts(struct builder *builder, const struct host *first)
{
    const struct host *hosts = builder->layout->hosts, **next = builder->hosts;
    *next++ = first;
    for (int shared = SWITCH_LEVELS; shared >= 0; shared--)
        for (const struct host *host = hosts; host < hosts + builder->layout->placement.hosts; host++)
            if (host != first && switches_shared(host->switches, first->switches) == shared)
                *next++ = host;
    while (builder->root >= 0 && first->ranks[builder->root_local] != builder->root)
        builder->root_local++;
}

/* Converts a rank's number within its host to its number as a leader, or back. The root must be leader 0, so it swaps
 * with the first rank of its host. */
static int swap_with_root(const struct builder *builder, const struct host *host, int number)
{
    if (host != builder->hosts[0])
        return number;
    return number == 0 ? builder->root_local : number == builder->root_local ? 0 : number;
}

static void add_member(struct builder *builder, const struct host *host, int rank, struct span slice)
{
    struct group *group = &builder->group;
    if (rank == builder->rank)
        group->me = group->size;
    group->members[group->size++] = (struct member){rank, slice, host->switches};
}

/* Gives a slice of the group's blocks to each member, as far as they go. */
static void assign_slices(struct group *group)
{
    for (int i = 0; i < group->whole.count; i++)
        group->members[i].slice = (struct span){group->whole.block + i, 1};
}

static void add_host_phase(struct builder *builder, enum opcode opcode, struct span mine, buffer to, buffer from)
{
    if (builder->own_host->count > 1)
        plan_host(&builder->writer, opcode, mine, to, from,
                  builder->choice->leaders > 1 ? ALL_LEADERS : swap_with_root(builder, builder->own_host, 0));
}

/* A host phase applies a premultiplied sum's scalars itself unless inputs are widened. That saves a pass and a
 * rounding. */
static bool has_pre_op(const struct builder *builder)
{
    const struct choice *choice = builder->choice;
    return choice->has_pre_op && (choice->widening > 1 || !choice->leaders || builder->own_host->count == 1);
}

/* Returns a buffer that has all of INPUT as partial results. */
static buffer pre_op_input(struct builder *builder)
{
    struct span all = {0, builder->choice->blocks};
    if (!has_pre_op(builder))
        return INPUT;
    buffer partial = plan_partial(&builder->writer, all);
    int run = kind_has_blocks(builder->group.kind) ? 1 : all.count; /* ranks' blocks need not adjoin */
    for (int block = 0; block < all.count; block += run)
        plan_move(&builder->writer, PLAN_PRE_OP, (struct span){block, run}, partial, INPUT);
    return partial;
}

/* ---- All ranks as one group, working on the call's own buffers ---- */

static void layout_flat(struct builder *builder)
{
    struct group *group = &builder->group;
    bool has_blocks = kind_has_blocks(group->kind), by_rank = builder->choice->method->traits & TRAIT_BY_RANK;
    for (int i = 0; i < builder->layout->placement.hosts; i++)
        for (int local = 0; local < builder->hosts[i]->count; local++) {
            int rank =
                by_rank ? group->size : builder->hosts[i]->ranks[swap_with_root(builder, builder->hosts[i], local)];
            add_member(builder, builder->hosts[i], rank, (struct span){rank, has_blocks});
        }
    group->is_team = true;
    group->hosts = builder->layout->hosts;
    group->own_host = builder->own_host;
    group->host_count = builder->layout->placement.hosts;
    group->leaders = builder->choice->leaders;
    group->whole = (struct span){0, builder->choice->blocks};
    if (!has_blocks)
        assign_slices(group);
    if (group->kind == CALL_REDUCE && builder->rank != builder->root)
        group->out = plan_scratch(&builder->writer, group->whole);
    if (group->kind != CALL_INTER_REDUCE || is_across_from_root(group->call, builder->rank))
        group->in = pre_op_input(builder);
    builder->build(group);
    if (group->kind == CALL_BROADCAST && builder->rank == builder->root)
        plan_copy(&builder->writer, group->whole, OUTPUT, INPUT);
}

/* ---- One vector, of which each node leader takes a share across the network ---- */

static struct span share_of(const struct builder *builder, int leader)
{
    int slices = builder->choice->slices;
    return leader < builder->choice->leaders ? (struct span){leader * slices, slices} : (struct span){0, 0};
}

static void build_share(struct builder *builder, int leader)
{
    if (leader >= builder->choice->leaders)
        return;
    for (int i = 0; i < builder->layout->placement.hosts; i++) {
        const struct host *host = builder->hosts[i];
        add_member(builder, host, host->ranks[swap_with_root(builder, host, leader)], (struct span){0, 0});
    }
    assign_slices(&builder->group);
    builder->build(&builder->group);
}

static void layout_broadcast(struct builder *builder, int leader)
{
    struct span all = {0, builder->choice->blocks}, mine = builder->group.whole;
    if (builder->own_host != builder->hosts[0]) {
        build_share(builder, leader);
        add_host_phase(builder, PLAN_HOST_GATHER, mine, OUTPUT, OUTPUT);
        return;
    }
    if (leader == 0) /* the root starts the network first, as that takes the longest */
        build_share(builder, leader);
    if (builder->own_host->count == 1)
        plan_copy(&builder->writer, all, OUTPUT, INPUT);
    else
        plan_host(&builder->writer, PLAN_HOST_GATHER, leader ? (struct span){0, 0} : all, OUTPUT, INPUT,
                  builder->root_local);
    builder->group.in = OUTPUT;
    if (leader != 0)
        build_share(builder, leader);
}

static void layout_vector(struct builder *builder)
{
    struct writer *writer = &builder->writer;
    struct group *group = &builder->group;
    const struct host *own_host = builder->own_host;
    int leader = swap_with_root(builder, own_host, builder->layout->local);
    struct span mine = group->whole = share_of(builder, leader);
    for (int local = 0; local < own_host->count; local++)
        plan_share(writer, share_of(builder, swap_with_root(builder, own_host, local)));
    if (group->kind == CALL_BROADCAST) {
        layout_broadcast(builder, leader);
        return;
    }
    if (group->kind == CALL_REDUCE && builder->rank != builder->root)
        group->out = plan_scratch(writer, mine);
    buffer input = pre_op_input(builder);
    group->in = input == INPUT && own_host->count > 1 ? group->out : input;
    add_host_phase(builder, PLAN_HOST_REDUCE, mine, group->in, input);
    build_share(builder, leader);
    if (group->kind == CALL_ALLREDUCE)
        add_host_phase(builder, PLAN_HOST_GATHER, mine, OUTPUT, OUTPUT);
    else if (builder->rank == builder->root)
        for (int other = 1; other < builder->choice->leaders; other++)
            plan_receive(writer, share_of(builder, other), OUTPUT,
                         own_host->ranks[swap_with_root(builder, own_host, other)]);
    else if (own_host == builder->hosts[0])
        plan_send(writer, mine, group->out, builder->root);
}

/* ---- A block for each rank, staged so that those of one node leader adjoin, and within them those of one host ---- */

/* Orders the staged blocks, writes the rank of each to `ranks`, and makes the group that this rank leads in, if any. */
static void stage_blocks(struct builder *builder, int *ranks)
{
    int leaders = builder->choice->leaders, block = 0;
    for (int leader = 0; leader < builder->own_host->count; leader++) {
        struct span share = {leader < leaders ? block : 0, 0};
        for (int i = 0; i < builder->layout->placement.hosts && leader < leaders; i++) {
            const struct host *host = builder->hosts[i];
            int first = block;
            for (int local = leader; local < host->count; local += leaders)
                ranks[block++] = host->ranks[local];
            if (leader == builder->layout->local)
                add_member(builder, host, host->ranks[leader], (struct span){first, block - first});
            share.count += block - first;
        }
        plan_share(&builder->writer, share);
        if (leader == builder->layout->local)
            builder->group.whole = share;
    }
}

/* Moves each rank's own block between its buffer and its node leader's staging. */
static void move_own_blocks(struct builder *builder, const int *ranks, buffer staged, bool inward)
{
    struct writer *writer = &builder->writer;
    int leader = builder->own_host->ranks[builder->layout->local % builder->choice->leaders];
    if (leader != builder->rank) {
        (inward ? plan_send : plan_receive)(writer, (struct span){builder->rank, 1}, inward ? INPUT : OUTPUT, leader);
        return;
    }
    struct span slice = builder->group.members[builder->group.me].slice;
    for (int block = slice.block; block < slice.block + slice.count; block++) {
        struct span own = {ranks[block], 1};
        buffer place = staged + block - own.block;
        if (own.block == builder->rank)
            plan_copy(writer, own, inward ? place : OUTPUT, inward ? INPUT : place);
        else
            (inward ? plan_receive : plan_send)(writer, own, place, own.block);
    }
}

static void layout_blocks(struct builder *builder, int *ranks)
{
    struct group *group = &builder->group;
    int blocks = builder->choice->blocks;
    bool gathers = group->kind == CALL_ALLGATHER;
    buffer staged = group->in = group->out = plan_partial(&builder->writer, (struct span){0, blocks});
    stage_blocks(builder, ranks);
    if (buffer_is_wide(staged) && group->size)
        group->out = plan_scratch(&builder->writer, group->members[group->me].slice);
    for (int block = 0; block < blocks && !gathers; block++)
        plan_move(&builder->writer, has_pre_op(builder) ? PLAN_PRE_OP : PLAN_COPY, (struct span){ranks[block], 1},
                  plan_shift(&builder->writer, staged, block - ranks[block]), INPUT);
    if (gathers)
        move_own_blocks(builder, ranks, staged, true);
    else
        add_host_phase(builder, PLAN_HOST_REDUCE, group->whole, staged, staged);
    if (group->size)
        builder->build(group);
    if (gathers)
        add_host_phase(builder, PLAN_HOST_GATHER, group->whole, staged, staged);
    else
        move_own_blocks(builder, ranks, group->out, false);
    for (int block = 0; block < blocks && gathers; block++)
        plan_copy(&builder->writer, (struct span){ranks[block], 1}, OUTPUT, staged + block - ranks[block]);
}

bool layout_plan(struct plan *plan, const struct layout *layout, const struct team *team, const struct choice *choice,
                 const struct call *call, bool in_place, int which)
{
    enum call_kind kind = call->kind == CALL_BARRIER ? CALL_ALLREDUCE : call->kind;
    int blocks = kind_is(kind, SPARSE) ? (int)max_size(call->sends.count, call->recvs.count) : choice->blocks;
    size_t bytes = team->size * (sizeof(struct member) + sizeof(struct host *) + sizeof(int)) + blocks * sizeof(int);
    struct member *members = pool_alloc(bytes);
    if (!members)
        return false;
    bool rooted = kind_is(kind, ROOTED | GATHER_SCATTER);
    struct builder builder = {.build = which && choice->short_bytes ? build_pairwise : choice->method->builders[which],
                              .choice = choice,
                              .layout = layout,
                              .hosts = (const struct host **)(members + team->size),
                              .own_host = host_of(layout, team, team->rank),
                              .rank = team->rank,
                              .root = rooted ? call->root : -1};
    int *temp = (int *)(builder.hosts + team->size);
    builder.group = (struct group){&builder.writer, call, kind, members, .in = INPUT, .out = OUTPUT, .temp = temp};
    order_hosts(&builder, rooted ? host_of(layout, team, call->root) : layout->hosts);
    plan_begin(&builder.writer, plan, blocks, choice->widening, in_place);
    if (!choice->leaders || choice->method->traits & TRAIT_AGGREGATES)
        layout_flat(&builder);
    else if (kind_has_blocks(kind))
        layout_blocks(&builder, temp + team->size);
    else
        layout_vector(&builder);
    pool_free(members, bytes);
    return plan_end(&builder.writer);
}
