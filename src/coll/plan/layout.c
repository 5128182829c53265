#include "coll/plan/layout.h"

#include "base/pool.h"

#include <stdlib.h>
#include <string.h>

static size_t layout_bytes(const struct spread *spread)
{
    return spread->hosts * sizeof(struct host) + spread->ranks * sizeof(int);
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
    *layout = (struct layout){.spread = {team->size, team->host_count, team->size, 0, team->machine_cores}};
    struct host *hosts = layout->hosts = pool_alloc(layout_bytes(&layout->spread));
    if (!hosts)
        return false;
    memset(hosts, 0, team->host_count * sizeof *hosts);
    for (int rank = 0; rank < team->size; rank++)
        hosts[team->members[rank].host].count++;
    int *ranks = (int *)(hosts + team->host_count);
    for (struct host *host = hosts; host < hosts + team->host_count; host++) {
        layout->spread.fewest = (int)min_size(layout->spread.fewest, host->count);
        layout->spread.most = (int)max_size(layout->spread.most, host->count);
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
    pool_free(layout->hosts, layout_bytes(&layout->spread));
}

/* One plan in the making. */
struct draft {
    struct writer writer;
    struct group group;
    algorithm_builder *build;
    const struct choice *choice;
    const struct layout *layout;
    const struct host **hosts, *home; /* in the order of the algorithm, and this rank's */
    int rank, root;                   /* -1 if there is none */
    int root_local;                   /* its number on hosts[0] */
};

static const struct host *host_of(const struct layout *layout, const struct team *team, int rank)
{
    const struct host *host = layout->hosts;
    while (team->members[host->ranks[0]].host != team->members[rank].host)
        host++;
    return host;
}

/* The root's host comes first, and then the others by their distance from it, which keeps each switch's together. */
static void order_hosts(struct draft *draft, const struct host *first)
{
    const struct host *hosts = draft->layout->hosts, **next = draft->hosts;
    *next++ = first;
    for (int shared = SWITCH_LEVELS; shared >= 0; shared--)
        for (const struct host *host = hosts; host < hosts + draft->layout->spread.hosts; host++)
            if (host != first && switches_shared(host->switches, first->switches) == shared)
                *next++ = host;
    while (draft->root >= 0 && first->ranks[draft->root_local] != draft->root)
        draft->root_local++;
}

/* Turns a number on a host into that of a carrier, and back. They are the same, except that the root is carrier 0. */
static int seat(const struct draft *draft, const struct host *host, int number)
{
    if (host != draft->hosts[0])
        return number;
    return number == 0 ? draft->root_local : number == draft->root_local ? 0 : number;
}

static void add_member(struct draft *draft, const struct host *host, int rank, struct span slice)
{
    struct group *group = &draft->group;
    if (rank == draft->rank)
        group->me = group->size;
    group->members[group->size++] = (struct member){rank, slice, host->switches};
}

/* Gives a slice of the group's blocks to each member, as far as they go. */
static void deal_slices(struct group *group)
{
    for (int i = 0; i < group->whole.count; i++)
        group->members[i].slice = (struct span){group->whole.block + i, 1};
}

static void add_host_phase(struct draft *draft, enum verb verb, struct span mine, buffer to, buffer from)
{
    if (draft->home->count > 1)
        plan_host(&draft->writer, verb, mine, to, from,
                  draft->choice->carriers > 1 ? ALL_CARRIERS : seat(draft, draft->home, 0));
}

/* The host's reduction scales inputs that are not widened by itself, which saves a pass and a rounding. */
static bool opens_inputs(const struct draft *draft)
{
    const struct choice *choice = draft->choice;
    return choice->opens_inputs && (choice->widening > 1 || !choice->carriers || draft->home->count == 1);
}

/* Gives all of INPUT as partial results. */
static buffer open_input(struct draft *draft)
{
    struct span all = {0, draft->choice->blocks};
    if (!opens_inputs(draft))
        return INPUT;
    buffer opened = plan_partial(&draft->writer, all);
    int run = kind_has_blocks(draft->group.kind) ? 1 : all.count; /* ranks' blocks need not adjoin */
    for (int block = 0; block < all.count; block += run)
        plan_open(&draft->writer, (struct span){block, run}, opened, INPUT);
    return opened;
}

/* ---- All ranks as one group, working on the call's own buffers ---- */

static void lay_flat(struct draft *draft)
{
    struct group *group = &draft->group;
    bool has_blocks = kind_has_blocks(group->kind), by_rank = draft->choice->method->traits & TRAIT_BY_RANK;
    for (int i = 0; i < draft->layout->spread.hosts; i++)
        for (int local = 0; local < draft->hosts[i]->count; local++) {
            int rank = by_rank ? group->size : draft->hosts[i]->ranks[seat(draft, draft->hosts[i], local)];
            add_member(draft, draft->hosts[i], rank, (struct span){rank, has_blocks});
        }
    group->is_team = true;
    group->whole = (struct span){0, draft->choice->blocks};
    if (!has_blocks)
        deal_slices(group);
    if (group->kind == CALL_REDUCE && draft->rank != draft->root)
        group->out = plan_scratch(&draft->writer, group->whole);
    if (group->kind != CALL_INTER_REDUCE || is_across_from_root(group->call, draft->rank))
        group->in = open_input(draft);
    draft->build(group);
    if (group->kind == CALL_BROADCAST && draft->rank == draft->root)
        plan_copy(&draft->writer, group->whole, OUTPUT, INPUT);
}

/* ---- One vector, of which each carrier takes a share across the network ---- */

static struct span share_of(const struct draft *draft, int carrier)
{
    int slices = draft->choice->slices;
    return carrier < draft->choice->carriers ? (struct span){carrier * slices, slices} : (struct span){0, 0};
}

static void carry_share(struct draft *draft, int carrier)
{
    if (carrier >= draft->choice->carriers)
        return;
    for (int i = 0; i < draft->layout->spread.hosts; i++) {
        const struct host *host = draft->hosts[i];
        add_member(draft, host, host->ranks[seat(draft, host, carrier)], (struct span){0, 0});
    }
    deal_slices(&draft->group);
    draft->build(&draft->group);
}

static void lay_broadcast(struct draft *draft, int carrier)
{
    struct span all = {0, draft->choice->blocks}, mine = draft->group.whole;
    if (draft->home != draft->hosts[0]) {
        carry_share(draft, carrier);
        add_host_phase(draft, VERB_SPREAD, mine, OUTPUT, OUTPUT);
        return;
    }
    if (carrier == 0) /* the root starts the network first, as that takes the longest */
        carry_share(draft, carrier);
    if (draft->home->count == 1)
        plan_copy(&draft->writer, all, OUTPUT, INPUT);
    else
        plan_host(&draft->writer, VERB_SPREAD, carrier ? (struct span){0, 0} : all, OUTPUT, INPUT, draft->root_local);
    draft->group.in = OUTPUT;
    if (carrier != 0)
        carry_share(draft, carrier);
}

static void lay_vector(struct draft *draft)
{
    struct writer *writer = &draft->writer;
    struct group *group = &draft->group;
    const struct host *home = draft->home;
    int carrier = seat(draft, home, draft->layout->local);
    struct span mine = group->whole = share_of(draft, carrier);
    for (int local = 0; local < home->count; local++)
        plan_share(writer, share_of(draft, seat(draft, home, local)));
    if (group->kind == CALL_BROADCAST) {
        lay_broadcast(draft, carrier);
        return;
    }
    if (group->kind == CALL_REDUCE && draft->rank != draft->root)
        group->out = plan_scratch(writer, mine);
    buffer input = open_input(draft);
    group->in = input == INPUT && home->count > 1 ? group->out : input;
    add_host_phase(draft, VERB_COLLECT, mine, group->in, input);
    carry_share(draft, carrier);
    if (group->kind == CALL_ALLREDUCE)
        add_host_phase(draft, VERB_SPREAD, mine, OUTPUT, OUTPUT);
    else if (draft->rank == draft->root)
        for (int other = 1; other < draft->choice->carriers; other++)
            plan_receive(writer, share_of(draft, other), OUTPUT, home->ranks[seat(draft, home, other)]);
    else if (home == draft->hosts[0])
        plan_send(writer, mine, group->out, draft->root);
}

/* ---- A block for each rank, staged so that those of one carrier adjoin, and within them those of one host ---- */

/* Sets out the blocks, with their ranks in `ranks`, and makes the group of this rank's carrier. */
static void stage_blocks(struct draft *draft, int *ranks)
{
    int carriers = draft->choice->carriers, block = 0;
    for (int carrier = 0; carrier < draft->home->count; carrier++) {
        struct span share = {carrier < carriers ? block : 0, 0};
        for (int i = 0; i < draft->layout->spread.hosts && carrier < carriers; i++) {
            const struct host *host = draft->hosts[i];
            int first = block;
            for (int local = carrier; local < host->count; local += carriers)
                ranks[block++] = host->ranks[local];
            if (carrier == draft->layout->local)
                add_member(draft, host, host->ranks[carrier], (struct span){first, block - first});
            share.count += block - first;
        }
        plan_share(&draft->writer, share);
        if (carrier == draft->layout->local)
            draft->group.whole = share;
    }
}

/* Moves each rank's own block between its buffer and its carrier's staging. */
static void hand_over(struct draft *draft, const int *ranks, buffer staged, bool inward)
{
    struct writer *writer = &draft->writer;
    int carrier = draft->home->ranks[draft->layout->local % draft->choice->carriers];
    if (carrier != draft->rank) {
        (inward ? plan_send : plan_receive)(writer, (struct span){draft->rank, 1}, inward ? INPUT : OUTPUT, carrier);
        return;
    }
    struct span slice = draft->group.members[draft->group.me].slice;
    for (int block = slice.block; block < slice.block + slice.count; block++) {
        struct span own = {ranks[block], 1};
        buffer place = staged + block - own.block;
        if (own.block == draft->rank)
            plan_copy(writer, own, inward ? place : OUTPUT, inward ? INPUT : place);
        else
            (inward ? plan_receive : plan_send)(writer, own, place, own.block);
    }
}

static void lay_blocks(struct draft *draft, int *ranks)
{
    struct group *group = &draft->group;
    int blocks = draft->choice->blocks;
    bool gathers = group->kind == CALL_ALLGATHER;
    buffer staged = group->in = group->out = plan_partial(&draft->writer, (struct span){0, blocks});
    stage_blocks(draft, ranks);
    if (buffer_is_wide(staged) && group->size)
        group->out = plan_scratch(&draft->writer, group->members[group->me].slice);
    for (int block = 0; block < blocks && !gathers; block++)
        (opens_inputs(draft) ? plan_open : plan_copy)(&draft->writer, (struct span){ranks[block], 1},
                                                      plan_shift(&draft->writer, staged, block - ranks[block]), INPUT);
    if (gathers)
        hand_over(draft, ranks, staged, true);
    else
        add_host_phase(draft, VERB_COLLECT, group->whole, staged, staged);
    if (group->size)
        draft->build(group);
    if (gathers)
        add_host_phase(draft, VERB_SPREAD, group->whole, staged, staged);
    else
        hand_over(draft, ranks, group->out, false);
    for (int block = 0; block < blocks && gathers; block++)
        plan_copy(&draft->writer, (struct span){ranks[block], 1}, OUTPUT, staged + block - ranks[block]);
}

bool layout_plan(struct plan *plan, const struct layout *layout, const struct team *team, const struct choice *choice,
                 const struct call *call, bool in_place, int odd)
{
    enum call_kind kind = call->kind == CALL_BARRIER ? CALL_ALLREDUCE : call->kind;
    int blocks = kind_is(kind, SPARSE) ? (int)max_size(call->sends.count, call->recvs.count) : choice->blocks;
    size_t bytes = team->size * (sizeof(struct member) + sizeof(struct host *) + sizeof(int)) + blocks * sizeof(int);
    struct member *members = pool_alloc(bytes);
    if (!members)
        return false;
    bool rooted = kind_is(kind, ROOTED | DEALT);
    struct draft draft = {.build = choice->method->builders[odd],
                          .choice = choice,
                          .layout = layout,
                          .hosts = (const struct host **)(members + team->size),
                          .home = host_of(layout, team, team->rank),
                          .rank = team->rank,
                          .root = rooted ? call->root : -1};
    int *spare = (int *)(draft.hosts + team->size);
    draft.group = (struct group){&draft.writer, call, kind, members, .in = INPUT, .out = OUTPUT, .spare = spare};
    order_hosts(&draft, rooted ? host_of(layout, team, call->root) : layout->hosts);
    plan_begin(&draft.writer, plan, blocks, choice->widening, in_place);
    if (!choice->carriers)
        lay_flat(&draft);
    else if (kind_has_blocks(kind))
        lay_blocks(&draft, spare + team->size);
    else
        lay_vector(&draft);
    pool_free(members, bytes);
    return plan_end(&draft.writer);
}
