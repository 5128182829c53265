/* The simulator. It runs the real builders and executor for all ranks at once, on symbols in place of numbers, over a
 * network that buffers nothing: a send ends only after its receive. Things arrive late: one by one in a
 * random order or, in most trials of many ranks, in bursts of a random length.
 *
 *   schedule_test [--full] [SEED]
 */
#include "coll/plan/cost.h"
#include "coll/plan/executor.h"
#include "coll/plan/layout.h"
#include "coll/shm/shm.h"

#include <limits.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    FEW = 16,
    MANY = 4096,
    MOST_POSTED = 15,
    LONGEST_BURST = 1024,
    DISORDERED = 2 * MANY - 1,
    SCALE = 3, /* every rank's scalar */
    UNTOUCHED = 0xa5,
    IN_FLIGHT = 0x5a
};

/* What went into an element. */
struct symbol {
    uint64_t terms;                 /* the sum of a hash of each input, so the same in any order */
    uint64_t first : 13, last : 13; /* the ranks, if they met in order */
    uint64_t bracketing : 16;       /* a hash of how they met; equal ones give equal bits */
    uint64_t passes : 2, divisor : 13;
    uint64_t roundings : 7; /* to the call's own type, on the longest way here; at most 127 */
};

struct rank {
    struct team team;
    struct call call;
    struct symbol *memory[2];
    size_t *arrays;
    tutti_block *blocks;
    const struct call *host_call;
    bool host_done, ended;
    enum step result;
};

/* One rank's sends or receives of one tag that nothing has matched, the oldest first. */
struct posted {
    int16_t count, ranks[MOST_POSTED];
    struct transfer *transfers[MOST_POSTED];
};

enum need { NEED_AVERAGE, NEED_SCALING, NEED_RANK_ORDER, NEED_ONE_PASS, NEEDS };

static struct trial {
    uint64_t seed;
    enum call_kind kind;
    const struct method *method; /* NULL for the cost model's own choice */
    enum need need;
    bool varied;
    int root, boundary;
    size_t count;
    tutti_type type;
    struct choice choice;
    bool has_bursts;
    bool minds_switches;
    int crossings[SWITCH_LEVELS]; /* pairs of a sender and a receiver under different switches */
    size_t messages;              /* between hosts */
} trial;

static struct {
    int size, hosts;
    struct placement placement;
    struct team_member members[MANY];
    int next_on_host[MANY], first_on_host[MANY];
    uint64_t weights[MANY + 1]; /* sums of the ranks' hashes */
    struct rank ranks[MANY];
    struct posted posted[MAX_WINDOW][MANY][2]; /* receives, and sends */
    int switches[SWITCH_LEVELS];
    struct list ready, turns[MANY];
    struct layout common_layout;
    uint64_t talked[MANY][MANY / 64];
} world;

static uint64_t random_state;

#define REQUIRE(condition) ((condition) ? (void)0 : refute(#condition, __LINE__))

static _Noreturn void refute(const char *claim, int line)
{
    fprintf(stderr, "line %d: not so: %s\nin %s%s by %s of %zu, root %d, need %d, %d ranks on %d hosts, %d leaders\n",
            line, claim, call_kind_name(trial.kind), trial.varied ? "v" : "",
            trial.choice.method ? trial.choice.method->title : "nothing", trial.count, trial.root, trial.need,
            world.size, world.hosts, trial.choice.leaders);
    exit(1);
}

static uint64_t hash(uint64_t a, uint64_t b)
{
    return hash_mix(hash_mix(hash_mix(1, a), b), 0);
}

static int draw(int bound)
{
    return (int)((hash(random_state++, 0) >> 32) * bound >> 32);
}

/* The next turn goes to the rank that was last given data, so that a ring is swept the way it flows. */
static void wake(int rank, bool is_next)
{
    struct list *turn = &world.turns[rank];
    if (!is_next && !list_is_empty(turn))
        return;
    list_remove(turn);
    list_append(is_next ? world.ready.next : &world.ready, turn);
}

/* ---- Stand-ins: arithmetic ---- */

const char *call_kind_name(enum call_kind kind)
{
#define NAME(enumerator, name) name,
    return (const char *[]){CALL_KINDS(NAME)}[kind];
}

size_t tutti_type_size(tutti_type type)
{
    (void)type;
    return 1;
}

void call_copy_packed(const struct call *call, void *to, const void *from, size_t bytes)
{
    (void)call, (void)to, (void)from, (void)bytes;
    abort(); /* no call here is packed */
}

static void copy_plainly(void *to, const void *from, size_t bytes)
{
    memcpy(to, from, bytes);
}

const struct kernel_set *kernels = &(const struct kernel_set){.copy = copy_plainly};

static uint64_t scale_of(const struct call *call)
{
    return call->reducer.op == OP_PREMUL_SUM ? SCALE : 1;
}

/* A wide element is a symbol with room after it. */
void call_reduce(const struct call *call, struct kernel_args *args, size_t bytes)
{
    size_t stride = call->reducer.operand_bytes / sizeof(struct symbol);
    REQUIRE(bytes % call->reducer.operand_bytes == 0 && (stride > 1) == (call->type != trial.type));
    for (size_t i = 0; i < bytes / sizeof(struct symbol); i += stride) {
        struct symbol sum = ((const struct symbol *)args->inputs[0])[i];
        for (int input = 1; input < args->input_count; input++) {
            struct symbol next = ((const struct symbol *)args->inputs[input])[i];
            sum.terms += next.terms;
            sum.last = sum.last + 1 == next.first ? next.last : DISORDERED;
            sum.bracketing = (uint16_t)hash(sum.bracketing, next.bracketing);
            sum.passes |= next.passes;
            sum.divisor |= next.divisor;
            sum.roundings = max_size(sum.roundings, next.roundings);
        }
        REQUIRE(!sum.divisor);
        sum.terms *= scale_of(call);
        sum.passes = sum.passes ? 2 : 1;
        sum.divisor = call->reducer.op == TUTTI_AVG ? args->divisor : 0;
        sum.roundings = min_size(sum.roundings + (stride == 1), 127);
        ((struct symbol *)args->output)[i] = sum;
    }
}

void call_reduce_user(const struct call *call, const struct kernel_args *args, size_t bytes, char *buffers,
                      size_t buffer_bytes)
{
    (void)call, (void)args, (void)bytes, (void)buffers, (void)buffer_bytes;
    abort(); /* a symbol is a short operand */
}

static size_t widening_of(const struct call *call)
{
    REQUIRE(call->type != TUTTI_FLOAT32);
    return call->type == TUTTI_FLOAT8_E4M3 ? 4 : 2;
}

void call_widen(const struct call *call, void *to, const void *from, size_t bytes)
{
    memset(to, 0, bytes * widening_of(call));
    for (size_t i = 0; i < bytes / sizeof(struct symbol); i++) {
        struct symbol *wide = (struct symbol *)to + i * widening_of(call);
        *wide = ((const struct symbol *)from)[i];
        wide->terms *= scale_of(call);
    }
}

void call_narrow(const struct call *call, void *to, const void *from, size_t bytes)
{
    for (size_t i = 0; i < bytes / sizeof(struct symbol); i++) {
        struct symbol *narrow = (struct symbol *)to + i;
        *narrow = ((const struct symbol *)from)[i * widening_of(call)];
        narrow->roundings++;
    }
}

/* ---- Stand-ins: the network ---- */

static struct engine shared_engine;

/* This network knows a rank by its mailbox's id alone, so no rank has a peer, nor waits to get one. */
struct peer {
    char nothing;
} unused_peer;

struct peer *contact_peer(struct engine *engine, contact_id id)
{
    (void)engine, (void)id;
    abort();
}

bool link_poll(struct engine *polled)
{
    (void)polled;
    return false;
}

static size_t checksum(const struct transfer *transfer)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < transfer->bytes / sizeof sum; i++)
        sum = hash_mix(sum, ((const uint64_t *)transfer->buffer)[i]);
    return sum;
}

/* A message to deliver or, with no receive, a send to acknowledge. */
static struct event {
    struct transfer *send, *receive;
} events[MANY * MAX_WINDOW * MOST_POSTED];
static int event_count;

static void acknowledge(struct transfer *send)
{
    REQUIRE(send->moved == checksum(send));
    store_relaxed(&send->status, TUTTI_OK);
}

static void deliver(const struct transfer *send, struct transfer *receive)
{
    bool is_alike = receive->signature == send->signature;
    bool may_be_shorter = trial.varied && trial.kind == CALL_ALLTOALL && world.hosts < world.size; /* if aggregated */
    REQUIRE(receive->moved == checksum(receive));
    REQUIRE(!is_alike || receive->bytes == send->bytes || (may_be_shorter && receive->bytes > send->bytes));
    if (is_alike && send->bytes)
        memcpy(receive->buffer, send->buffer, send->bytes);
    store_relaxed(&receive->status, is_alike ? TUTTI_OK : TUTTI_ERR_MISMATCH);
}

/* Removes the oldest of those for that rank. NULL if there is none. */
static struct transfer *take_posted(struct posted *posted, int rank)
{
    int place = 0;
    while (place < posted->count && posted->ranks[place] != rank)
        place++;
    if (place == posted->count)
        return NULL;
    struct transfer *transfer = posted->transfers[place];
    for (posted->count--; place < posted->count; place++) {
        posted->ranks[place] = posted->ranks[place + 1];
        posted->transfers[place] = posted->transfers[place + 1];
    }
    return transfer;
}

/* Neither buffer may change while the link has it. A transfer is listed with its own rank, which has few at a time. */
static void post(int own, struct transfer *transfer, bool sends)
{
    int slot = TUTTI_ANY_TAG - 1 - transfer->tag, peer = transfer->rank;
    REQUIRE(slot >= 0 && slot < MAX_WINDOW && (peer != own || kind_is(trial.kind, SPARSE)) && peer >= 0 &&
            peer < world.size);
    store_relaxed(&transfer->status, TUTTI_PENDING);
    transfer->moved = checksum(transfer);
    transfer->mailbox = &world.ranks[own].team.mailbox;
    struct transfer *other = take_posted(&world.posted[slot][peer][!sends], own);
    if (other) {
        events[event_count++] = sends ? (struct event){transfer, other} : (struct event){other, transfer};
        return;
    }
    struct posted *posted = &world.posted[slot][own][sends];
    REQUIRE(posted->count < MOST_POSTED);
    posted->ranks[posted->count] = (int16_t)peer;
    posted->transfers[posted->count++] = transfer;
}

static void note_talk(int from, int to)
{
    uint64_t *word = &world.talked[from][to / 64], bit = (uint64_t)1 << to % 64;
    for (int level = 0; !(*word & bit) && level < SWITCH_LEVELS; level++)
        trial.crossings[level] += world.members[from].switches[level] != world.members[to].switches[level];
    *word |= bit;
}

void link_send(struct mailbox *from, struct mailbox_address to, struct transfer *send)
{
    REQUIRE(to.id == (uint64_t)send->rank);
    post(from->rank, send, true);
    if (trial.minds_switches)
        note_talk(from->rank, send->rank);
    trial.messages += world.members[from->rank].host != world.members[send->rank].host;
}

bool link_send_fast(struct mailbox *from, struct mailbox_address to, int tag, uint64_t signature, const void *data,
                    size_t bytes)
{
    (void)from, (void)to, (void)tag, (void)signature, (void)data, (void)bytes;
    return false; /* this network buffers nothing */
}

void link_recv(struct mailbox *mailbox, struct transfer *receive)
{
    for (size_t i = 0; i < receive->bytes / sizeof(struct symbol); i++)
        memset((struct symbol *)receive->buffer + i, IN_FLIGHT, sizeof(struct symbol));
    post(mailbox->rank, receive, false);
}

/* Every send here waits for its receive, as a bulk one does. */
void link_send_part(struct mailbox *from, struct mailbox_address to, struct transfer *send,
                    struct memory_region *region, bool is_bulk)
{
    (void)region, (void)is_bulk;
    link_send(from, to, send);
}

void link_recv_part(struct mailbox *mailbox, struct mailbox_address from, struct transfer *receive,
                    struct memory_region *region, bool is_bulk)
{
    (void)region, (void)is_bulk;
    REQUIRE(from.id == (uint64_t)receive->rank);
    link_recv(mailbox, receive);
}

bool link_has_nics(struct engine *unused)
{
    (void)unused;
    return false;
}

void memory_region_release(struct memory_region *region)
{
    REQUIRE(!region);
}

static void take_event(struct event *event)
{
    if (event->receive) {
        deliver(event->send, event->receive);
        wake(event->receive->mailbox->rank, true);
        event->receive = NULL;
    } else {
        acknowledge(event->send);
        wake(event->send->mailbox->rank, false);
        *event = events[--event_count];
    }
}

/* Ends any one transfer, or a burst of the newest, which spares many ranks a turn for each. */
static void take_events(void)
{
    if (!trial.has_bursts)
        take_event(&events[draw(event_count)]);
    for (int left = trial.has_bursts ? 1 + draw(LONGEST_BURST) : 0; left && event_count; left--)
        take_event(&events[event_count - 1]);
}

/* ---- Stand-ins: hosts, on which nothing happens until all ranks are there ---- */

static void run_host_call(const struct call **calls, int count)
{
    static const void *inputs[MANY];
    const struct call *first = calls[0];
    for (int local = 0; local < count; local++) {
        const struct call *call = calls[local];
        REQUIRE(call->kind == first->kind && call->root == first->root);
        REQUIRE(call->varied || (call->send.bytes == first->send.bytes && call->recv.bytes == first->send.bytes));
        bool scatters = call->kind == CALL_REDUCE_SCATTER;
        if (call->recv.bytes && (scatters || (call->kind == CALL_REDUCE && local == call->root))) {
            for (int other = 0; other < count; other++) {
                REQUIRE(block_bytes(&calls[other]->send, local) == call->recv.bytes);
                inputs[other] = block_start(&calls[other]->send, scatters ? local : 0);
            }
            call_reduce(call, &(struct kernel_args){inputs, count, .output = call->recv.base}, call->recv.bytes);
        }
        if (call->kind == CALL_BROADCAST && call->recv.bytes)
            memmove(call->recv.base, calls[call->root]->send.base, call->recv.bytes);
        for (int other = 0; call->kind == CALL_ALLGATHER && other < count; other++) {
            REQUIRE(block_bytes(&call->recv, other) == calls[other]->send.bytes);
            if (calls[other]->send.bytes)
                memmove(block_start(&call->recv, other), calls[other]->send.base, calls[other]->send.bytes);
        }
    }
}

void shm_coll_start(struct team *team, const struct call *call, uint64_t signature)
{
    static const struct call *calls[MANY];
    int first = world.first_on_host[team->members[team->rank].host], count = 0;
    REQUIRE(signature == trial.seed && !world.ranks[team->rank].host_call);
    world.ranks[team->rank].host_call = call;
    for (int rank = first; rank >= 0; rank = world.next_on_host[rank])
        if (!(calls[count++] = world.ranks[rank].host_call) || world.ranks[rank].host_done)
            return;
    run_host_call(calls, count);
    for (int rank = first; rank >= 0; rank = world.next_on_host[rank]) {
        world.ranks[rank].host_done = true;
        wake(rank, false);
    }
}

enum step shm_coll_step(struct team *team)
{
    if (!world.ranks[team->rank].host_done)
        return STEP_IDLE;
    shm_coll_stop(team);
    return STEP_DONE;
}

void shm_coll_stop(struct team *team)
{
    world.ranks[team->rank].host_done = false;
    world.ranks[team->rank].host_call = NULL;
}

/* The linker sends the executor here, so that a few symbols can take the paths of gigabytes. */
struct choice __real_choice_best(const struct problem *problem, const struct settings *with);
struct choice __wrap_choice_best(const struct problem *problem, const struct settings *with);

struct choice __wrap_choice_best(const struct problem *problem, const struct settings *with)
{
    return trial.method ? trial.choice : __real_choice_best(problem, with);
}

/* Ranks that are each a host all have one layout, whose sorting would take longer than most trials. */
bool __real_layout_init(struct layout *layout, const struct team *team);
bool __wrap_layout_init(struct layout *layout, const struct team *team);
void __real_layout_free(struct layout *layout);
void __wrap_layout_free(struct layout *layout);

bool __wrap_layout_init(struct layout *layout, const struct team *team)
{
    if (world.hosts < world.size)
        return __real_layout_init(layout, team);
    REQUIRE(world.common_layout.hosts || __real_layout_init(&world.common_layout, team));
    *layout = world.common_layout;
    return true;
}

void __wrap_layout_free(struct layout *layout)
{
    if (layout->hosts != world.common_layout.hosts)
        __real_layout_free(layout);
}

/* ---- Calls and their results ---- */

static int count_switches(int level)
{
    int count = 0;
    for (int rank = 0; rank < world.size; rank++) {
        int first = 0;
        while (world.members[first].switches[level] != world.members[rank].switches[level])
            first++;
        count += first == rank;
    }
    return count;
}

/* Each host gets a rank and the rest fall anywhere, so hosts are uneven and their ranks scattered. */
static void make_world(int size, int hosts)
{
    int numbers[MANY], counts[MANY] = {0}, levels = draw(SWITCH_LEVELS + 1), last[MANY], even = draw(2) ? size : hosts;
    uint64_t cabling = draw(1 << 30);
    __real_layout_free(&world.common_layout);
    world.common_layout = (struct layout){0};
    world.size = size;
    world.hosts = 0;
    for (int rank = 0; rank < size; rank++) {
        int other = draw(rank + 1);
        world.members[rank].host = world.members[other].host;
        world.members[other].host = rank < even ? rank % hosts : draw(hosts);
        numbers[rank] = -1;
    }
    for (int rank = 0; rank < size; rank++) {
        int *number = &numbers[world.members[rank].host];
        if (*number < 0)
            world.first_on_host[ *number = world.hosts++] = rank;
        else
            world.next_on_host[last[*number]] = rank;
        last[*number] = rank;
        counts[*number]++;
        world.next_on_host[rank] = -1;
        world.members[rank] = (struct team_member){{NULL, rank}, *number, {0}};
        for (uint32_t level = 0, path = 0; (int)level < levels; level++)
            world.members[rank].switches[level] = path = hash(path, hash(cabling + level, *number) % 3) | 1;
        world.weights[rank + 1] = world.weights[rank] + (hash(rank, 1) | 1);
    }
    for (int level = 0; level < SWITCH_LEVELS; level++)
        world.switches[level] = count_switches(level);
    world.placement = (struct placement){size, hosts, size, 0};
    for (int host = 0; host < hosts; host++) {
        world.placement.fewest = (int)min_size(world.placement.fewest, counts[host]);
        world.placement.most = (int)max_size(world.placement.most, counts[host]);
    }
}

static bool sends_many(void)
{
    return trial.kind == CALL_REDUCE_SCATTER || trial.kind == CALL_SCATTER || trial.kind == CALL_ALLTOALL;
}

static bool receives_many(void)
{
    return trial.kind == CALL_ALLGATHER || trial.kind == CALL_GATHER || trial.kind == CALL_ALLTOALL;
}

/* The symbols that go from one rank to another. Odd seeds make it the same both ways, as all-to-all in place needs. */
static size_t count_between(int from, int to)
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
static size_t lay_out(struct blocks *side, size_t *arrays, int rank, bool sends)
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

static struct call describe_call(void)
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

static void check_blocks(int rank)
{
    const struct block_list *list = &world.ranks[rank].call.recvs;
    for (const tutti_block *block = list->blocks; block < list->blocks + list->count; block++)
        for (size_t n = block->bytes / sizeof(struct symbol), j = 0; j < n; j++)
            REQUIRE(((struct symbol *)block->buffer)[j].terms == terms_of(block->rank, block->rank + 1, rank, n + j));
}

static void prepare(int number)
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

static void check_input(int rank)
{
    const struct call *call = &world.ranks[rank].call;
    bool in_place = call->send.base != (char *)world.ranks[rank].memory[1];
    for (int block = 0; call->send.base && !in_place && block < (sends_many() ? world.size : 1); block++) {
        const struct symbol *input = (struct symbol *)block_start(&call->send, block);
        for (size_t i = 0; (char *)input != call->recv.base && i < block_bytes(&call->send, block) / sizeof *input; i++)
            REQUIRE(input[i].terms == terms_of(rank, rank + 1, block, i));
    }
}

/* A logarithmic method rounds bfloat16 at each level, and once on the host. Each level of switches may add one to a
 * tree. */
static int most_roundings(const struct call *call)
{
    int levels = 1;
    for (int level = 0; level < SWITCH_LEVELS; level++)
        levels += world.switches[level] > 1;
    if (call->reducer.op == OP_USER || trial.type == TUTTI_FLOAT32)
        return INT_MAX;
    return trial.type == TUTTI_BFLOAT16 && !trial.boundary ? ceil_log2(world.hosts) + levels : 1;
}

static void check_output(int rank)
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
