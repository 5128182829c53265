/* Each rank's call and buffers in a trial, and the results that it must have. */
#include "world.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

static bool sends_many(void)
{
    return trial.kind == CALL_REDUCE_SCATTER || trial.kind == CALL_SCATTER || trial.kind == CALL_ALLTOALL;
}

static bool receives_many(void)
{
    return trial.kind == CALL_ALLGATHER || trial.kind == CALL_GATHER || trial.kind == CALL_ALLTOALL;
}

/* The symbols that go from one rank to another. Odd seeds make it the same both ways, as all-to-all in place needs. */
size_t count_between(int from, int to)
{
    uint64_t a = receives_many() ? from : 0, b = sends_many() ? to : 0;
    return trial.varied ? hash(trial.seed, trial.seed % 2 ? a + b : hash(a, b)) % (trial.count + 1) : trial.count;
}

/* Element i of a block, summed over the ranks from `first` to before `end`. */
static uint64_t terms_of(int first, int end, int block, size_t i)
{
    return (world.weights[end] - world.weights[first]) * (hash(block, i) | 1);
}

/* Blocks of a v form lie backward, with gaps. Returns the symbols that the side needs. */
size_t lay_out(struct blocks *side, size_t *arrays, int rank, bool sends)
{
    bool many = sends ? sends_many() : receives_many();
    size_t total = many ? 0 : count_between(rank, rank);
    *side = (struct blocks){.bytes = (many ? trial.count : total) * sizeof(struct symbol)};
    if (!many || !trial.varied)
        return many ? trial.count * world.size : total;
    *side = (struct blocks){NULL, 0, arrays, arrays + world.size, sizeof(struct symbol)};
    for (int peer = world.size; peer--; total += arrays[peer] + 1) {
        arrays[peer] = sends ? count_between(rank, peer) : count_between(peer, rank);
        arrays[world.size + peer] = total;
    }
    return total;
}

static bool is_across(int rank, int other)
{
    return (rank < trial.boundary) != (other < trial.boundary);
}

static bool has_input(int rank)
{
    if (trial.kind == CALL_INTER_REDUCE)
        return is_across(rank, trial.root);
    return rank == trial.root || (trial.kind != CALL_BROADCAST && trial.kind != CALL_SCATTER);
}

static bool has_output(int rank)
{
    if (trial.kind == CALL_REDUCE || trial.kind == CALL_GATHER || trial.kind == CALL_INTER_REDUCE)
        return rank == trial.root;
    return rank > 0 || trial.kind != CALL_EXSCAN;
}

struct call describe_call(void)
{
    static const int ops[NEEDS] = {TUTTI_AVG, OP_PREMUL_SUM, OP_USER, OP_PREMUL_SUM};
    struct reducer reducer = {ops[trial.need], ops[trial.need] != OP_USER, .operand_bytes = sizeof(struct symbol)};
    if (kind_is(trial.kind, INTER) && reducer.op != OP_USER)
        reducer.op = TUTTI_SUM;
    struct call call = {trial.kind,         trial.varied,       .type = trial.type,
                        .root = trial.root, .reducer = reducer, .boundary = trial.boundary};
    if (reducer.op == OP_PREMUL_SUM)
        call.reducer.scales = world.weights; /* which are copied, but not used */
    if (!kind_is(trial.kind, REDUCTIONS))
        call.reducer.op = OP_NONE;
    return call;
}

/* How many blocks a sparse call has from one rank to another. Among few ranks, more than a queue holds. */
static int count_edges(int from, int to)
{
    return (int)(hash(trial.seed, hash(from, to)) % 4 * (hash(trial.seed, from) % 3 > 0));
}

/* Lists the blocks with the peers in a rank's own order. Block n of a pair has n symbols. */
static struct block_list list_blocks(int rank, bool sends, tutti_block *blocks)
{
    struct symbol *next = world.ranks[rank].memory[sends] = calloc(3 * world.size, sizeof *next);
    int count = 0, start = draw(world.size);
    for (int n = 0; n < 3; n++)
        for (int i = 0; i < world.size; i++) {
            int peer = (start + i) % world.size;
            if (n >= (sends ? count_edges(rank, peer) : count_edges(peer, rank)))
                continue;
            blocks[count++] = (tutti_block){peer, next, n * sizeof *next};
            for (int j = 0; j < n; j++)
                next++->terms = sends ? terms_of(rank, rank + 1, peer, n + j) : 0;
        }
    return (struct block_list){blocks, count};
}

void check_blocks(int rank)
{
    const struct block_list *list = &world.ranks[rank].call.recvs;
    for (const tutti_block *block = list->blocks; block < list->blocks + list->count; block++)
        for (size_t n = block->bytes / sizeof(struct symbol), j = 0; j < n; j++)
            REQUIRE(((struct symbol *)block->buffer)[j].terms == terms_of(block->rank, block->rank + 1, rank, n + j));
}

void prepare(int number)
{
    struct rank *rank = &world.ranks[number];
    *rank = (struct rank){
        {&shared_engine, number, world.size, world.hosts, .members = world.members, .mailbox.rank = number},
        .call = describe_call()};
    for (int slot = 0; slot < MAX_WINDOW; slot++)
        world.posted[slot][number][0].count = world.posted[slot][number][1].count = 0;
    list_init(&world.turns[number]);
    memset(world.talked[number], 0, sizeof *world.talked);
    if (kind_is(trial.kind, SPARSE)) {
        rank->blocks = malloc(6 * world.size * sizeof *rank->blocks);
        rank->call.sends = list_blocks(number, true, rank->blocks);
        rank->call.recvs = list_blocks(number, false, rank->blocks + 3 * world.size);
        return;
    }
    rank->arrays = malloc(trial.varied ? world.size * sizeof(size_t[4]) : 1);
    struct blocks *send = &rank->call.send, *recv = &rank->call.recv;
    for (int sends = 0; sends < 2; sends++) {
        size_t *arrays = rank->arrays + (trial.varied && sends ? 2 * world.size : 0);
        size_t bytes = lay_out(sends ? send : recv, arrays, number, sends) * sizeof(struct symbol);
        if (bytes && (sends ? has_input(number) : has_output(number)))
            rank->memory[sends] = memset(malloc(bytes), UNTOUCHED, bytes);
    }
    send->base = (char *)rank->memory[1];
    recv->base = (char *)rank->memory[0];
    if (send->base && recv->base && draw(2) && (trial.kind != CALL_ALLTOALL || trial.seed % 2)) { /* in place */
        if (sends_many() && !receives_many())
            recv->base = block_start(send, number);
        else
            send->base = block_start(recv, receives_many() && !sends_many() ? number : 0);
        if (trial.kind == CALL_ALLTOALL)
            send->base = recv->base;
    }
    for (int block = 0; send->base && block < (sends_many() ? world.size : 1); block++)
        for (size_t i = 0; i < block_bytes(send, block) / sizeof(struct symbol); i++)
            ((struct symbol *)block_start(send, block))[i] =
                (struct symbol){terms_of(number, number + 1, block, i), number, number, number, 0, 0, 0};
}

void check_input(int rank)
{
    const struct call *call = &world.ranks[rank].call;
    bool in_place = call->send.base != (char *)world.ranks[rank].memory[1];
    for (int block = 0; call->send.base && !in_place && block < (sends_many() ? world.size : 1); block++) {
        const struct symbol *input = (struct symbol *)block_start(&call->send, block);
        for (size_t i = 0; (char *)input != call->recv.base && i < block_bytes(&call->send, block) / sizeof *input; i++)
            REQUIRE(input[i].terms == terms_of(rank, rank + 1, block, i));
    }
}

/* A logarithmic method rounds bfloat16 at each level, and once on the host. The model's own choice may be a tree. */
static int most_roundings(const struct call *call)
{
    int levels = trial.minds_switches || !trial.method ? world.tree_depth : ceil_log2(world.hosts);
    if (call->reducer.op == OP_USER || trial.type == TUTTI_FLOAT32)
        return INT_MAX;
    return trial.type == TUTTI_BFLOAT16 && !trial.boundary ? levels + 1 : 1;
}

void check_output(int rank)
{
    const struct call *call = &world.ranks[rank].call;
    bool reduces = call->reducer.op != OP_NONE, scans = trial.kind == CALL_SCAN || trial.kind == CALL_EXSCAN;
    for (int block = 0; call->recv.base && block < (receives_many() ? world.size : 1); block++) {
        int first = reduces ? 0 : receives_many() ? block : trial.root;
        int end = !reduces ? first + 1 : scans ? rank + (trial.kind == CALL_SCAN) : world.size;
        if (kind_is(trial.kind, INTER)) {
            first = rank < trial.boundary ? trial.boundary : 0;
            end = rank < trial.boundary ? world.size : trial.boundary;
        }
        const struct symbol *output = (struct symbol *)block_start(&call->recv, block);
        size_t count = block_bytes(&call->recv, block) / sizeof *output;
        for (size_t i = 0; i < count; i++) {
            REQUIRE(output[i].terms == scale_of(call) * terms_of(first, end, sends_many() ? rank : 0, i));
            REQUIRE(output[i].roundings <= most_roundings(call));
            REQUIRE(output[i].divisor == (call->reducer.op == TUTTI_AVG ? end : 0) && !output[i].passes == !reduces);
            REQUIRE(!reduces || (trial.need < NEED_RANK_ORDER && !trial.boundary) ||
                    (output[i].first == first && output[i].last == end - 1));
            REQUIRE(!reduces || trial.need < NEED_ONE_PASS || trial.boundary || output[i].passes == 1);
            if (trial.kind == CALL_ALLREDUCE)
                REQUIRE(output[i].bracketing == ((struct symbol *)world.ranks[0].call.recv.base)[i].bracketing);
        }
        if (call->recv.counts)
            REQUIRE(*(const unsigned char *)&output[count] == UNTOUCHED);
    }
}
