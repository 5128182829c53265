/* A status query at its origin: whom it asks and by which route, and when it is complete. reply.h has the protocol. */
#include "base/tree.h"
#include "diag/reply.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_NEW_CONNECTIONS = 64, /* other members are reached through those that have answered */
    MAX_OUTSIDERS = 64,       /* processes outside the communicator that waits lead to */
    MAX_RECORDS = 1 << 15,    /* for all ranks of the communicator together */
};
static const double tick_seconds = 0.05;
static const double stack_margin_seconds = 0.3; /* for what a reader has found by its deadline to arrive */

struct target {
    struct process_id id;
    struct hops route; /* empty until the origin has sent it a query, or has its answer */
    int rank, global_rank;
    const struct rank_status *waiter; /* for an outsider: the rank that waits for it */
    bool is_duplicate;                /* the previous target is in the same process */
    bool is_done, has_answered, has_sent_stacks;
    bool is_passed; /* the flood has been restarted behind it */
};

struct query {
    struct engine *engine;
    struct list in_all;
    struct timer timer;
    struct query_header header;
    struct rank_status subject; /* a copy, since the communicator may be destroyed meanwhile */
    double start, deadline;
    query_handler *handler;
    void *owner;
    struct snapshot snapshot;
    size_t members, count;
    size_t new_connections;
    size_t forwarder_turn;
    bool has_news;           /* a reply has come since the last tick */
    uint32_t *places;        /* among the targets, by rank */
    struct target targets[]; /* the members, sorted by process; then the outsiders */
};

/* ---- Querying ---- */

static struct query *query_find(struct engine *engine, uint64_t id)
{
    list_for_each(struct query, query, &engine->diag->queries, in_all)
        if (query->header.query == id)
            return query;
    return NULL;
}

static struct target *member_at(struct query *query, int rank)
{
    return &query->targets[query->places[rank]];
}

/* For the `target` of a header or a reply. */
static struct target *target_at(struct query *query, uint32_t index)
{
    return index < query->members ? member_at(query, (int)index) : &query->targets[index];
}

static void add_stacks(struct query *query, struct target *target, const void *report, size_t bytes)
{
    while (target->is_duplicate)
        target--;
    if (!target->has_sent_stacks)
        snapshot_add(&query->snapshot, report_parse(report, bytes));
    target->has_sent_stacks = true;
}

static void send_query(struct query *query, struct diag_comm *comm, struct target *target, int behind)
{
    query->header.target = (uint32_t)(target->waiter ? target - query->targets : target->rank);
    query->header.behind = behind;
    query->header.out = target->route;
    if ((comm = hop_comm(query->engine, target->route.hops[0], comm)))
        hop_send(comm, target->route.hops[0].rank, CONTROL_QUERY, &query->header, NULL, 0);
}

static int by_process(const void *left, const void *right)
{
    const struct target *a = left, *b = right;
    return (a->id.process > b->id.process) - (a->id.process < b->id.process);
}

static bool is_target(const struct query *query, const struct process_id *id)
{
    for (size_t i = query->members; i < query->count; i++)
        if (query->targets[i].id.process == id->process)
            return true;
    return bsearch(&(struct target){*id}, query->targets, query->members, sizeof *query->targets, by_process);
}

static void follow_waits(struct query *query, const struct report *report, const struct hops *route)
{
    for (const struct rank_status *status = report->ranks; status < report->ranks + report->rank_count; status++) {
        for (const struct wait *wait = status->waits; wait < status->waits + WAIT_KINDS; wait++) {
            if (wait->seconds == 0 || wait->awaited == NOBODY || route->length == MAX_HOPS ||
                query->count == query->members + MAX_OUTSIDERS || is_target(query, &wait->id))
                continue;
            struct target *outsider = &query->targets[query->count++];
            *outsider = (struct target){wait->id, *route, wait->awaited, wait->global_rank, status};
            outsider->route.hops[outsider->route.length++] = (struct hop){status->serial, wait->awaited};
            send_query(query, NULL, outsider, NOBODY);
        }
    }
}

static void add_report(struct query *query, struct target *target, struct report *report)
{
    size_t count = query->snapshot.count;
    snapshot_add(&query->snapshot, report);
    if (query->snapshot.count == count)
        return;
    target->is_done = target->has_answered = true;
    follow_waits(query, report, &target->route);
}

static void note_absence(struct query *query, struct target *target, enum presence presence, const char *note,
                         bool is_lost)
{
    struct rank_status like = target->waiter ? *target->waiter : query->subject;
    like.rank = target->rank;
    like.global_rank = target->global_rank;
    like.is_ended_on_purpose = presence == GONE && !is_lost;
    snapshot_add(&query->snapshot, report_create_absent(&target->id, &like, presence, note));
    target->is_done = true;
}

/* A flood reaches each rank of a process, but the process has one report. */
static bool has_twin_answered(const struct query *query, const struct target *target)
{
    while (target->is_duplicate)
        target--;
    for (; !target->has_answered; target++)
        if (target + 1 == query->targets + query->members || !target[1].is_duplicate)
            return false;
    return true;
}

static void handle_reply(struct query *query, const struct reply *reply, const char *data)
{
    struct target *target = target_at(query, reply->target);
    char ending[ERROR_BYTES] = "";
    if (reply->has_stacks)
        add_stacks(query, target, data, reply->bytes);
    if (reply->has_stacks || target->is_done)
        return;
    query->has_news = true;
    if (reply->is_gone) {
        text_append(ending, sizeof ending, "%.*s", (int)min_size(reply->bytes, sizeof ending), data);
        note_absence(query, target, GONE, ending, reply->is_lost);
    } else if (!target->waiter && has_twin_answered(query, target)) {
        target->is_done = target->has_answered = true;
    } else {
        target->route = reply->route;
        add_report(query, target, report_parse(data, reply->bytes));
    }
}

static void handle_replies(struct query *query, const char *next, const char *end)
{
    for (struct reply reply; (size_t)(end - next) >= sizeof reply; next += reply.bytes) {
        memcpy(&reply, next, sizeof reply);
        next += sizeof reply;
        if (reply.bytes > (size_t)(end - next) || reply.target >= query->count || reply.route.length > MAX_HOPS)
            return;
        handle_reply(query, &reply, next);
    }
}

bool query_receive(struct diag_comm *comm, const struct control_message *message, int sender,
                   struct query_origin *origin)
{
    struct query_header header;
    if (message->bytes < sizeof header)
        return false;
    memcpy(&header, message->data, sizeof header);
    const char *tail = message->data + sizeof header;
    if (header.out.length > MAX_HOPS || header.back.length >= header.out.length)
        return false;
    if (message->kind == CONTROL_QUERY) {
        query_answer(comm, header, sender);
    } else if (!header.back.length) {
        struct query *query = query_find(comm->team->engine, header.query);
        if (query)
            handle_replies(query, tail, message->data + message->bytes);
    } else if (message->bytes > sizeof header) {
        replies_relay(comm->team->engine, header, tail, message->bytes - sizeof header);
    }
    *origin = header.origin;
    return message->kind == CONTROL_QUERY && header.back.length + 1 == header.out.length;
}

/* The next member, round-robin, that has answered a direct query; NULL if none has. */
static const struct target *next_forwarder(struct query *query)
{
    for (size_t tries = 0; tries < query->members; tries++) {
        const struct target *forwarder = &query->targets[query->forwarder_turn++ % query->members];
        if (forwarder->has_answered && forwarder->route.length == 1)
            return forwarder;
    }
    return NULL;
}

/* Queries one member: directly if the limit on connections allows, or else through one that has answered. */
static void ask(struct query *query, struct diag_comm *comm, struct target *target, int behind)
{
    const struct target *forwarder;
    if (team_has_link(comm->team, target->rank) || query->new_connections++ < MAX_NEW_CONNECTIONS)
        target->route = (struct hops){1, {{0, target->rank}}};
    else if ((forwarder = next_forwarder(query)))
        target->route = (struct hops){2, {{0, forwarder->rank}, {0, target->rank}}};
    else
        return;
    send_query(query, comm, target, behind);
}

/* Visits the tree from `rank` on, away from `behind`. Where the flood has stopped at a rank, it starts again at that
 * rank's neighbours. Only with `is_stuck` does a rank that has merely not answered count as having stopped it. */
static void restart_flood(struct query *query, struct diag_comm *comm, int rank, int behind, bool is_stuck)
{
    struct target *target = member_at(query, rank);
    struct tree_node node = tree_node_of(rank, comm->team->size, NULL);
    bool is_gone = member_is_gone(comm, rank) || (target->is_done && !target->has_answered);
    bool is_silent = behind != NOBODY && !is_gone && !target->has_answered && !target->is_passed;
    if (is_silent && !is_stuck)
        return;
    bool restarts = !target->is_passed && (is_gone || is_silent || behind == NOBODY);
    target->is_passed |= restarts;
    if (is_silent && !target->route.length) /* only the link that the flood took may be cut */
        ask(query, comm, target, NOBODY);
    for (int i = 0; i < tree_neighbour_count(&node); i++) {
        int next = tree_neighbour(&node, i);
        if (next == behind)
            continue;
        if (restarts && !member_is_gone(comm, next))
            ask(query, comm, member_at(query, next), rank);
        restart_flood(query, comm, next, rank, is_stuck && !restarts);
    }
}

/* A stuck flood gets one step further with each tick, which may be too slow where many ranks are stopped. So once half
 * of the time is over, all that are missing are asked. Queries that go through others are repeated, since those may
 * have learned meanwhile that the target is gone. */
static void tick(struct timer *timer)
{
    struct query *query = container_of(timer, struct query, timer);
    struct engine *engine = query->engine;
    struct diag_comm *comm = diag_comm_find(engine, query->subject.serial);
    double now = clock_now(), pause = now < query->start + 2 * tick_seconds ? tick_seconds : 3 * tick_seconds;
    bool is_over = now >= query->deadline; /* it may still wait for stacks */
    timer_set(engine, timer, is_over ? pause : fmin(pause, fmax((query->deadline - now) / 2, tick_seconds / 5)), tick);
    loop_wake(engine); /* for diag_progress() */
    if (is_over)
        return;
    bool is_stuck = !query->has_news && now >= query->start + tick_seconds;
    bool asks_all = is_stuck && now >= (query->start + query->deadline) / 2;
    query->has_news = false;
    for (struct target *target = query->targets; comm && target < query->targets + query->count; target++) {
        if (target->is_done || target->is_duplicate)
            continue;
        if (target->route.length > 1)
            send_query(query, comm, target, NOBODY);
        else if (asks_all && !target->route.length && !member_is_gone(comm, target->rank))
            ask(query, comm, target, NOBODY);
    }
    if (comm && is_flooded(comm))
        restart_flood(query, comm, comm->team->rank, NOBODY, is_stuck && !asks_all);
}

/* `context` is the query's header, with this process's rank as its target. */
static void add_own_stacks(struct engine *engine, const void *context, const struct report *stacks)
{
    const struct query_header *header = context;
    struct query *query = query_find(engine, header->query);
    if (query)
        add_stacks(query, target_at(query, header->target), stacks, stacks->bytes);
}

static void answer_own(struct query *query, struct target *target)
{
    add_report(query, target, report_create(query->engine, &query->header.options));
    query->header.target = (uint32_t)target->rank;
    stack_reader_start(query->engine, &query->header.options.stacks, query->header.query, add_own_stacks,
                       &query->header, sizeof query->header);
}

static void query_members(struct query *query, struct diag_comm *comm)
{
    for (int rank = 0; rank < comm->team->size; rank++)
        query->targets[rank] = (struct target){process_id_of(team_info(comm->team, rank)), .rank = rank,
                                               .global_rank = team_global_rank(comm->team, rank)};
    qsort(query->targets, query->members, sizeof *query->targets, by_process);
    for (struct target *target = query->targets; target < query->targets + query->members; target++) {
        bool is_own = target->id.process == query->engine->self->process;
        bool is_gone = member_is_gone(comm, target->rank);
        target->is_duplicate =
            target > query->targets && by_process(target - 1, target) == 0 && !member_is_gone(comm, target[-1].rank);
        query->places[target->rank] = (uint32_t)(target - query->targets);
        if (target->is_duplicate || is_gone)
            continue;
        if (is_own)
            answer_own(query, target);
        else if (!is_flooded(comm))
            ask(query, comm, target, NOBODY);
    }
    if (is_flooded(comm))
        restart_flood(query, comm, comm->team->rank, NOBODY, false);
}

struct query *query_start(struct diag_comm *comm, const struct report_options *options, enum query_purpose purpose,
                          double timeout, query_handler *handler, void *owner)
{
    struct engine *engine = comm->team->engine;
    size_t members = (size_t)comm->team->size;
    struct query *query =
        calloc(1, sizeof *query + (members + MAX_OUTSIDERS) * sizeof *query->targets + members * sizeof *query->places);
    if (!query)
        return NULL;
    query->places = (uint32_t *)(query->targets + members + MAX_OUTSIDERS);
    query->header = (struct query_header){random_word(), *options, {comm->id, comm->team->rank, purpose}};
    query->header.options.subject = comm->id;
    query->header.options.depth = (uint32_t)min_size(options->depth, max_size(MAX_RECORDS / members, 8));
    query->subject = (struct rank_status){comm->id, 0, comm->serial, .size = comm->team->size};
    memcpy(query->subject.name, comm->team->name, NAME_BYTES);
    text_sanitize(query->subject.name);
    query->start = clock_now();
    query->deadline = query->start + timeout;
    query->handler = handler;
    query->engine = engine;
    query->owner = owner;
    query->members = query->count = members;
    list_append(&engine->diag->queries, &query->in_all);
    query_members(query, comm);
    timer_set(engine, &query->timer, tick_seconds / 5, tick);
    loop_wake(engine);
    return query;
}

/* ---- Ending ---- */

static void note_gone(struct query *query, const struct diag_comm *comm, struct target *target)
{
    const struct report *final_report = comm->members[target->rank].final_report;
    struct report *copy = final_report ? report_parse(final_report, final_report->bytes) : NULL;
    const char *ending = text_append_ending(EMPTY_TEXT, comm, target->rank);
    if (!copy) {
        note_absence(query, target, GONE, ending, comm->members[target->rank].fate >= FATE_EXITED);
        return;
    }
    copy->ranks->presence = GONE;
    copy->ranks->is_ended_on_purpose = true; /* only a destroy sends a final report */
    *copy->ranks->note = '\0';
    text_append(copy->ranks->note, sizeof copy->ranks->note, "%s", ending);
    snapshot_add(&query->snapshot, copy);
    target->is_done = true;
}

/* Whether only some stacks are asked for, and all of their readers have sent them. */
static bool has_requested_stacks(const struct query *query)
{
    const struct stack_options *stacks = &query->header.options.stacks;
    bool has_all = stack_seconds(stacks) > 0 && !stacks->has_all;
    for (int i = 0; has_all && i < MAX_SUSPECTS; i++) {
        const struct target *target = query->targets, *end = target + query->count;
        while (target < end && !(target->id.process == stacks->requests[i].reader && target->has_sent_stacks))
            target++;
        has_all = target < end || !stacks->requests[i].reader;
    }
    return has_all;
}

static bool is_complete(struct query *query)
{
    const struct diag_comm *comm = diag_comm_find(query->engine, query->subject.serial);
    const struct stack_options *stacks = &query->header.options.stacks;
    bool lacks_any = false, awaits_stacks = false;
    for (struct target *target = query->targets; comm && target < query->targets + query->count; target++) {
        if (target->is_duplicate && target[-1].has_answered)
            target->has_answered = true;
        target->is_done |= !target->waiter && comm->members[target->rank].fate == FATE_UNSEEN;
        if (!target->is_done && !target->waiter && member_is_gone(comm, target->rank))
            note_gone(query, comm, target);
        lacks_any |= !target->is_done && !target->is_duplicate;
        awaits_stacks |= target->has_answered && !target->is_duplicate && !target->has_sent_stacks &&
                         stacks_are_asked_of(stacks, target->id.process) &&
                         (target->waiter || !member_is_gone(comm, target->rank));
    }
    if (awaits_stacks)
        return clock_now() >= query->start + stack_seconds(stacks) + stack_margin_seconds;
    return !lacks_any || clock_now() >= query->deadline || has_requested_stacks(query);
}

void query_cancel(struct query *query)
{
    if (!query)
        return;
    list_remove(&query->in_all);
    timer_cancel(&query->timer);
    snapshot_free(&query->snapshot);
    free(query);
}

static void complete(struct query *query)
{
    for (struct target *target = query->targets; target < query->targets + query->count; target++)
        if (!target->is_done && !target->has_answered)
            note_absence(query, target, presence_of_silent(&target->id), "", false);
    struct snapshot snapshot = query->snapshot;
    query_handler *handler = query->handler;
    void *owner = query->owner;
    query->snapshot = (struct snapshot){0};
    query_cancel(query);
    handler(owner, &snapshot);
}

static struct query *find_complete(struct engine *engine)
{
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): complete() takes a query off this list before it frees it */
    list_for_each(struct query, query, &engine->diag->queries, in_all)
        if (is_complete(query))
            return query;
    return NULL;
}

bool diag_is_querying(const struct engine *engine)
{
    return !list_is_empty(&engine->diag->queries);
}

void diag_progress(struct engine *engine)
{
    stack_reader_progress(engine);
    for (struct query *query; (query = find_complete(engine));)
        complete(query);
}

static void complete_trace(void *owner, struct snapshot *snapshot)
{
    struct trace_query *trace = owner;
    trace->snapshot = *snapshot;
    trace->is_complete = true;
    engine_wake(trace->engine);
}

bool diag_start_trace(struct diag_comm *comm, struct trace_query *trace)
{
    struct report_options options = {.depth = RECORDER_DEPTH, .max_idle_comms = MAX_IDLE_COMMS};
    *trace = (struct trace_query){comm->team->engine};
    return query_start(comm, &options, QUERY_USER, QUERY_SECONDS, complete_trace, trace);
}
