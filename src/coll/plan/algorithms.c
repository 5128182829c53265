#include "coll/plan/algorithms.h"

#include <string.h>

/* Member numbers wrap around, in both directions. */
static int wrap(const struct group *group, int member)
{
    return (member % group->size + group->size) % group->size;
}

static struct span slice_of(const struct group *group, int member)
{
    return group->members[wrap(group, member)].slice;
}

static void send_to(const struct group *group, struct span span, buffer from, int member)
{
    plan_send(group->writer, span, from, group->members[wrap(group, member)].rank);
}

static void recv_from(const struct group *group, struct span span, buffer to, int member)
{
    plan_receive(group->writer, span, to, group->members[wrap(group, member)].rank);
}

static buffer recv_partial(const struct group *group, struct span span, int member)
{
    buffer scratch = plan_partial(group->writer, span);
    recv_from(group, span, scratch, member);
    return scratch;
}

static void combine(const struct group *group, struct span span, buffer to, buffer left, buffer right, bool finish)
{
    plan_reduce(group->writer, span, to, (buffer[]){left, right}, 2, finish);
}

/* ---- Reduce-scatter, and allgather as the same rounds run backward ---- */

/* The slices of `count` members, `stride` apart. With a stride of 1, neighbors travel as one message. */
struct slices {
    int first, count, stride;
};

struct round {
    int to, from;
    struct slices sent, received;
};

typedef struct round pattern(int size, int me, int round);

static struct round ring_round(int size, int me, int round)
{
    (void)size;
    return (struct round){me + 1, me - 1, {me - round - 1, 1, 1}, {me - round - 2, 1, 1}};
}

static struct round nhr_round(int size, int me, int round)
{
    int reach = 1 << round, count = (size - 1 + reach) / (2 * reach);
    return (struct round){me - reach, me + reach, {me - reach, count, -2 * reach}, {me, count, -2 * reach}};
}

/* For a power of two. */
static struct round halving_round(int size, int me, int round)
{
    int half = size >> (round + 1), partner = me ^ half;
    return (struct round){partner, partner, {partner & -half, half, 1}, {me & -half, half, 1}};
}

static struct round bruck_round(int size, int me, int round)
{
    int reach = 1 << (ceil_log2(size) - 1 - round), count = size - reach < reach ? size - reach : reach;
    return (struct round){me + reach, me - reach, {me + reach, count, 1}, {me, count, 1}};
}

/* Removes the next message's slices from *slices, and sets *member to the owner of the first. */
static struct span next_message(const struct group *group, struct slices *slices, int *member)
{
    *member = wrap(group, slices->first);
    int count = slices->stride == 1 ? (int)min_size(slices->count, group->size - *member) : 1;
    slices->first += count * slices->stride;
    slices->count -= count;
    struct span first = slice_of(group, *member), last = slice_of(group, *member + count - 1);
    return (struct span){first.block, last.block + last.count - first.block};
}

static void reduce_scatter(struct group *group, pattern *round_of, int rounds)
{
    buffer *partial = group->temp; /* where the sum so far of each member's slice is */
    for (int member = 0; member < group->size; member++)
        partial[member] = group->in;
    for (int number = 0, member; number < rounds; number++) {
        struct round round = round_of(group->size, group->me, number);
        while (round.sent.count) {
            struct span span = next_message(group, &round.sent, &member);
            send_to(group, span, partial[member], round.to);
        }
        for (int left; (left = round.received.count);) {
            struct span span = next_message(group, &round.received, &member);
            bool last = number == rounds - 1;
            buffer theirs = recv_partial(group, span, round.from);
            buffer sum = last ? group->out : group->in == INPUT ? theirs : group->in;
            combine(group, span, sum, theirs, partial[member], last);
            while (left-- > round.received.count)
                partial[member++] = sum;
        }
    }
}

static void allgather(struct group *group, pattern *round_of, int rounds)
{
    for (int member; rounds--;) {
        struct round round = round_of(group->size, group->me, rounds);
        while (round.received.count)
            send_to(group, next_message(group, &round.received, &member), group->out, round.from);
        while (round.sent.count)
            recv_from(group, next_message(group, &round.sent, &member), group->out, round.to);
    }
}

static void build_pattern(struct group *group, pattern *round_of, int rounds)
{
    if (group->kind == CALL_ALLGATHER)
        plan_copy(group->writer, slice_of(group, group->me), group->out, group->in);
    else
        reduce_scatter(group, round_of, rounds);
    if (group->kind != CALL_REDUCE_SCATTER)
        allgather(group, round_of, rounds);
}

void build_ring(struct group *group)
{
    build_pattern(group, ring_round, group->size - 1);
}

void build_nhr(struct group *group)
{
    build_pattern(group, nhr_round, ceil_log2(group->size));
}

void build_bruck(struct group *group)
{
    build_pattern(group, bruck_round, ceil_log2(group->size));
}

/* ---- Powers of two ---- */

/* Runs an allreduce that needs a power of two. Each extra member sends its input to a neighbor, and gets the result
 * back. */
static void fold_to_power_of_two(struct group *group, algorithm_builder *build)
{
    int core = 1 << floor_log2(group->size), extra = group->size - core, me = group->me;
    if (me < 2 * extra && me % 2) {
        send_to(group, group->whole, group->in, me - 1);
        recv_from(group, group->whole, group->out, me - 1);
        return;
    }
    int neighbor = me < 2 * extra ? group->members[me + 1].rank : -1;
    if (neighbor >= 0) {
        buffer theirs = recv_partial(group, group->whole, me + 1);
        combine(group, group->whole, theirs, group->in, theirs, false);
        group->in = theirs;
    }
    for (int i = 0; i < core; i++)
        group->members[i].rank = group->members[i < extra ? 2 * i : i + extra].rank;
    group->size = core;
    group->me = me < 2 * extra ? me / 2 : me - extra;
    build(group);
    if (neighbor >= 0)
        plan_send(group->writer, group->whole, group->out, neighbor);
}

/* Both partners put the lower member's sum on the left, so that they get the same bits. */
static void double_recursively(struct group *group)
{
    buffer sum = group->in;
    for (int reach = 1; reach < group->size; reach *= 2) {
        bool lower = !(group->me & reach), last = 2 * reach == group->size;
        send_to(group, group->whole, sum, group->me ^ reach);
        buffer theirs = recv_partial(group, group->whole, group->me ^ reach);
        combine(group, group->whole, last ? group->out : theirs, lower ? sum : theirs, lower ? theirs : sum, last);
        sum = theirs;
    }
}

void build_recursive_doubling(struct group *group)
{
    fold_to_power_of_two(group, double_recursively);
}

static int reverse_bits(int number, int size)
{
    int reversed = 0;
    for (; size > 1; size /= 2, number /= 2)
        reversed = 2 * reversed + number % 2;
    return reversed;
}

/* In an allreduce any member may own any slice, so the largest halves can pass between the nearest members. */
static void halve_nearest_first(struct group *group)
{
    for (int i = 0; i < group->size; i++)
        group->temp[i] = group->members[reverse_bits(i, group->size)].rank;
    for (int i = 0; i < group->size; i++)
        group->members[i].rank = group->temp[i];
    group->me = reverse_bits(group->me, group->size);
    build_pattern(group, halving_round, floor_log2(group->size));
}

void build_halving_doubling(struct group *group)
{
    if (group->kind == CALL_ALLREDUCE)
        fold_to_power_of_two(group, halve_nearest_first);
    else
        build_pattern(group, halving_round, floor_log2(group->size));
}

/* ---- Trees ---- */

enum { MAX_CHILDREN = 32 }; /* a binomial tree has 20 at TUTTI_MAX_RANKS, and each level of switches may add one */

struct tree_node {
    int parent; /* -1 at the top */
    int child_count, children[MAX_CHILDREN];
};

/* Returns the parent of any place but 0 in a tree of `count` places. */
typedef int parent_function(int place, int count);

static int binomial_parent(int place, int count)
{
    (void)count;
    return place & (place - 1);
}

/* Odd places are leaves, so two such trees that are one place apart share the work evenly. */
static int binary_parent(int place, int count)
{
    int bit = place & -place, above = (place ^ bit) | 2 * bit;
    return above < count ? above : place ^ bit;
}

/* The members under each switch form a tree, and those trees' roots form the tree of the switch above, so only one edge
 * leaves any switch. A tree's root is its first member, or its last if `turn` is 1. */
static struct tree_node find_tree_node(const struct group *group, parent_function *parent_of, int turn)
{
    struct tree_node node = {.parent = -1};
    const struct member *members = group->members;
    for (int level = SWITCH_LEVELS; level >= 0 && node.parent < 0; level--) {
        int *heads = group->temp, count = 0, mine = 0;
        for (int i = 0, beside = turn ? 1 : -1; i < group->size; i++, beside++) {
            if (switches_shared(members[i].switches, members[group->me].switches) < level)
                continue;
            if (i == group->me)
                mine = count;
            if (beside < 0 || beside == group->size ||
                switches_shared(members[i].switches, members[beside].switches) <= level)
                heads[count++] = i;
        }
        mine = mine + turn == count ? 0 : mine + turn;
        for (int place = 1; place < count; place++) {
            int parent = parent_of(place, count);
            if (parent == mine)
                node.children[node.child_count++] = heads[place - turn];
            if (place == mine)
                node.parent = heads[(parent - turn + count) % count];
        }
    }
    return node;
}

static void reduce_up(const struct group *group, const struct tree_node *node)
{
    buffer inputs[1 + MAX_CHILDREN] = {group->in};
    for (int i = 0; i < node->child_count; i++)
        inputs[1 + i] = recv_partial(group, group->whole, node->children[i]);
    buffer sum = node->parent < 0 ? group->out : inputs[node->child_count];
    if (node->child_count || node->parent < 0)
        plan_reduce(group->writer, group->whole, sum, inputs, 1 + node->child_count, node->parent < 0);
    if (node->parent >= 0)
        send_to(group, group->whole, sum, node->parent);
}

static void broadcast_down(const struct group *group, struct tree_node node)
{
    buffer from = node.parent < 0 && group->kind == CALL_BROADCAST ? group->in : group->out;
    if (node.parent >= 0)
        recv_from(group, group->whole, from, node.parent);
    while (node.child_count) /* the farthest first, as it has the most to pass on */
        send_to(group, group->whole, from, node.children[--node.child_count]);
}

static void build_from_node(const struct group *group, struct tree_node node)
{
    if (group->kind != CALL_BROADCAST)
        reduce_up(group, &node);
    if (group->kind != CALL_REDUCE)
        broadcast_down(group, node);
}

void build_tree(struct group *group)
{
    build_from_node(group, find_tree_node(group, binary_parent, 0));
}

void build_second_tree(struct group *group)
{
    build_from_node(group, find_tree_node(group, binary_parent, 1));
}

void build_binomial(struct group *group)
{
    build_from_node(group, find_tree_node(group, binomial_parent, 0));
}

/* Each subtree is a range of ranks, so inputs meet in rank order at the first rank: the leader. An INTER call has one
 * such tree in each of its two groups. A leader sends its result on to the root, or else to the other leader. */
void build_ordered_binomial(struct group *group)
{
    int me = group->me, root = group->call->root;
    bool is_inter = kind_is(group->kind, INTER), is_rooted = kind_is(group->kind, KIND(REDUCE) | KIND(INTER_REDUCE));
    int boundary = is_inter ? group->call->boundary : group->size;
    int leader = me < boundary ? 0 : boundary, count = (me < boundary ? boundary : group->size) - leader;
    int source = is_inter ? boundary - leader : leader, target = is_rooted ? root : source, place = me - leader;
    struct tree_node node = {place ? leader + binomial_parent(place, count) : -1};
    for (int bit = 1; !(place & bit) && place + bit < count; bit *= 2)
        node.children[node.child_count++] = me + bit;

    if (group->kind != CALL_INTER_REDUCE || is_across_from_root(group->call, me)) {
        bool sends_result = me == leader && me != target;
        if (sends_result && group->out == OUTPUT)
            group->out = plan_scratch(group->writer, group->whole);
        reduce_up(group, &node);
        if (sends_result)
            send_to(group, group->whole, group->out, target);
        group->out = OUTPUT;
    }
    if (me == (is_rooted ? root : leader) && me != source)
        recv_from(group, group->whole, OUTPUT, source);
    if (!is_rooted)
        broadcast_down(group, node);
}

void build_pipeline(struct group *group)
{
    build_from_node(group, (struct tree_node){group->me - 1, group->me + 1 < group->size, {group->me + 1}});
}

/* ---- Meshes. All take their peers in order of distance, so that sends and receives match in the order started.
 * ---- */

/* Where a member's input goes in a reduction. */
static buffer *input_of(const struct group *group, int member)
{
    return &group->temp[group->is_team ? group->members[wrap(group, member)].rank : wrap(group, member)];
}

static void mesh_reduce_scatter(const struct group *group)
{
    struct span mine = slice_of(group, group->me);
    *input_of(group, group->me) = group->in;
    for (int distance = 1; distance < group->size; distance++) {
        send_to(group, slice_of(group, group->me + distance), group->in, group->me + distance);
        *input_of(group, group->me - distance) = recv_partial(group, mine, group->me - distance);
    }
    plan_reduce(group->writer, mine, group->out, group->temp, group->size, true);
}

/* Each slice goes from its owner to the root, or to all. */
static void mesh_gather(const struct group *group, buffer from, bool to_all)
{
    bool gathers = to_all || group->me == 0;
    for (int distance = 1; distance < group->size; distance++) {
        if (to_all || group->me + distance == group->size)
            send_to(group, slice_of(group, group->me), from, group->me + distance);
        if (gathers)
            recv_from(group, slice_of(group, group->me - distance), group->out, group->me - distance);
    }
    if (gathers && group->kind != CALL_BROADCAST)
        plan_copy(group->writer, slice_of(group, group->me), group->out, from);
}

static void mesh_scatter(const struct group *group)
{
    if (group->me != 0) {
        recv_from(group, slice_of(group, group->me), group->out, 0);
        return;
    }
    for (int member = 1; member < group->size; member++)
        send_to(group, slice_of(group, member), group->in, member);
    plan_copy(group->writer, slice_of(group, 0), group->out, group->in);
}

void build_mesh(struct group *group)
{
    enum call_kind kind = group->kind;
    bool reduces = kind == CALL_ALLREDUCE || kind == CALL_REDUCE || kind == CALL_REDUCE_SCATTER;
    if (reduces)
        mesh_reduce_scatter(group);
    if (kind == CALL_SCATTER)
        mesh_scatter(group);
    else if (kind != CALL_REDUCE_SCATTER)
        mesh_gather(group, reduces ? group->out : group->in, kind != CALL_REDUCE && kind != CALL_GATHER);
}

/* A ring brings each result to a host once, where a mesh brings it once for each rank there. */
void build_mesh_then_ring(struct group *group)
{
    mesh_reduce_scatter(group);
    allgather(group, ring_round, group->size - 1);
}

/* Each member's whole input goes to every member whose result it is part of. */
void build_one_shot_mesh(struct group *group)
{
    bool all = group->kind == CALL_ALLREDUCE;
    int me = group->me, count = all ? group->size : me + (group->kind == CALL_SCAN);
    buffer *inputs = group->temp;
    inputs[me] = group->in;
    for (int distance = 1; distance < group->size; distance++) {
        if (all || me + distance < group->size)
            send_to(group, group->whole, group->in, me + distance);
        if (all || me - distance >= 0)
            inputs[wrap(group, me - distance)] = recv_partial(group, group->whole, me - distance);
    }
    if (count)
        plan_reduce(group->writer, group->whole, group->out, inputs, count, true);
}

/* Block b is entry b of one of the call's lists. Blocks for the same peer keep their order. */
static void add_sparse_steps(const struct group *group, const struct block_list *list, bool sends)
{
    int *first_at = group->temp, *next = group->temp + group->size; /* a linked list for each distance */
    memset(first_at, -1, group->size * sizeof *first_at);
    for (int block = list->count - 1; block >= 0; block--) {
        int distance = wrap(group, (list->blocks[block].rank - group->me) * (sends ? 1 : -1));
        next[block] = first_at[distance];
        first_at[distance] = block;
    }
    for (int distance = 0; distance < group->size; distance++)
        for (int block = first_at[distance]; block >= 0; block = next[block])
            (sends ? send_to : recv_from)(group, (struct span){block, 1}, sends ? INPUT : OUTPUT,
                                          list->blocks[block].rank);
}

void build_sparse(struct group *group)
{
    add_sparse_steps(group, &group->call->sends, true);
    add_sparse_steps(group, &group->call->recvs, false);
}

/* ---- Scans ---- */

/* `parts` add up to this member's prefix, and the last of them is its own input. */
static void finish_scan(const struct group *group, const buffer *parts, int count)
{
    count -= group->kind == CALL_EXSCAN;
    if (count)
        plan_reduce(group->writer, group->whole, group->out, parts, count, true);
}

void build_doubling_scan(struct group *group)
{
    buffer *end = group->temp + group->size, *parts = end, sum = *--parts = group->in;
    for (int reach = 1; reach < group->size; reach *= 2) {
        if (group->me + reach < group->size)
            send_to(group, group->whole, sum, group->me + reach);
        if (group->me < reach)
            continue;
        *--parts = recv_partial(group, group->whole, group->me - reach);
        if (group->me + 2 * reach < group->size) {
            buffer longer = plan_partial(group->writer, group->whole);
            combine(group, group->whole, longer, *parts, sum, false);
            sum = longer;
        }
    }
    finish_scan(group, parts, (int)(end - parts));
}

void build_pipeline_scan(struct group *group)
{
    bool first = group->me == 0;
    buffer parts[] = {first ? group->in : recv_partial(group, group->whole, group->me - 1), group->in};
    if (group->me + 1 < group->size) {
        buffer sum = first ? group->in : plan_partial(group->writer, group->whole);
        if (!first)
            combine(group, group->whole, sum, parts[0], parts[1], false);
        send_to(group, group->whole, sum, group->me + 1);
    }
    finish_scan(group, parts, first ? 1 : 2);
}

/* ---- All-to-all, in which block b is member b's ---- */

/* In each round the members swap in pairs, which lets a block be replaced in place. */
void build_pairwise(struct group *group)
{
    enum { SAVED = 4 };
    bool in_place = group->writer->in_place;
    buffer saved = plan_scratch(group->writer, (struct span){0, in_place ? SAVED : 0});
    for (int round = 0; round < group->size; round++) {
        int partner = wrap(group, round - group->me);
        if (partner == group->me)
            continue;
        buffer from = in_place ? saved + round % SAVED - partner : INPUT;
        plan_copy(group->writer, slice_of(group, partner), from, INPUT);
        send_to(group, slice_of(group, partner), from, partner);
        recv_from(group, slice_of(group, partner), OUTPUT, partner);
    }
    plan_copy(group->writer, slice_of(group, group->me), OUTPUT, INPUT);
}

/* Copies the blocks whose number has the bit `reach` to or from a message, and returns the message's span. */
static struct span pack(const struct group *group, buffer held, buffer message, int reach, bool unpack)
{
    struct span packed = {0, 0};
    for (int block = reach; block < group->size; block += 2 * reach) {
        struct span run = {block, (int)min_size(reach, group->size - block)};
        buffer place = message + packed.count - block;
        plan_copy(group->writer, run, unpack ? held : place, unpack ? place : held);
        packed.count += run.count;
    }
    return packed;
}

/* Block d of `held` is bound for the member d further on, and moves by one bit of d in each round. */
void build_bruck_alltoall(struct group *group)
{
    struct writer *writer = group->writer;
    struct span half = {0, group->size / 2};
    buffer held = plan_scratch(writer, group->whole);
    buffer outgoing = plan_scratch(writer, half), incoming = plan_scratch(writer, half);
    for (int distance = 0; distance < group->size; distance++) {
        struct span slice = slice_of(group, group->me + distance);
        plan_copy(writer, slice, held + distance - slice.block, INPUT);
    }
    for (int reach = 1; reach < group->size; reach *= 2) {
        struct span message = pack(group, held, outgoing, reach, false);
        send_to(group, message, outgoing, group->me + reach);
        recv_from(group, message, incoming, group->me - reach);
        pack(group, held, incoming, reach, true);
    }
    for (int distance = 0; distance < group->size; distance++) {
        struct span slice = slice_of(group, group->me - distance);
        plan_copy(writer, slice, OUTPUT, held + distance - slice.block);
    }
}
