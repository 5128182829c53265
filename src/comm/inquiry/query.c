/* A question travels along a route, from communicator to communicator, and its answer retraces it. Those on the way
 * keep nothing. Routes reach processes that the asker has never heard of, and spare it a connection to every rank. */
#include "comm/inquiry/query.h"

#include "comm/fault.h"
#include "comm/inquiry/status.h"
#include "link/peer.h"

#include <stdlib.h>
#include <string.h>

enum {
    MOST_HOPS = 16,
    MOST_CALLS = 64,        /* new connections that a status query opens itself */
    MOST_STRANGERS = 64,    /* processes outside the communicator */
    MOST_RECORDS = 1 << 15, /* of one communicator, from all of its ranks together */
};
static const double tick_seconds = 0.05;

struct hop {
    uint32_t serial; /* of a communicator in the process that the hop leaves; 0 for the one that the errand came on */
    int32_t rank;
};

struct way_back {
    uint32_t length;
    struct hop hops[MOST_HOPS];
};

/* Opens a question and its answer. In the second, a report follows, or the text of what became of the target. */
struct query_header {
    uint64_t query;
    struct report_options options;
    uint32_t target, purpose, is_gone;
    int32_t asker;
    struct way_back out, back;
};

struct target {
    struct process_id id;
    struct way_back route; /* empty until it is asked */
    int rank;
    const struct rank_status *named_by; /* a stranger's: the rank status that waits for it */
    bool is_twin;                       /* its process is the target's before it */
    bool is_settled, has_answered;
};

struct query {
    struct list in_all;
    struct timer timer, alarm;
    struct query_header errand;
    struct rank_status subject; /* names the communicator, which may be destroyed meanwhile */
    double start, deadline;
    query_handler *handler;
    void *owner;
    struct snapshot snapshot;
    size_t members, count;
    struct target targets[]; /* the members in the order of their processes, and then the strangers */
};

static struct list queries;

/* ---- Errands ---- */

static void send_errand(tutti_comm *comm, int rank, enum control_kind kind, const struct query_header *errand,
                        const void *tail, size_t tail_bytes)
{
    size_t bytes = sizeof *errand + tail_bytes;
    struct query_header *whole = bytes <= CONTROL_MAX_BYTES ? malloc(bytes) : NULL;
    if (!whole)
        return;
    *whole = *errand;
    if (tail_bytes)
        memcpy(whole + 1, tail, tail_bytes);
    link_send_control(&comm->team.mailbox, comm->team.members[rank].address, kind, whole, bytes);
    free(whole);
}

/* The communicator that a hop is made on, or NULL if there can be no such hop. */
static tutti_comm *comm_of(struct hop hop, tutti_comm *arrived_on)
{
    tutti_comm *comm = hop.serial ? comm_find(hop.serial) : arrived_on;
    return comm && comm->members && hop.rank >= 0 && hop.rank < comm->team.size ? comm : NULL;
}

static void send_back(struct query_header *errand, const void *tail, size_t tail_bytes)
{
    struct hop hop = errand->back.hops[--errand->back.length];
    tutti_comm *comm = comm_of(hop, NULL);
    if (comm)
        send_errand(comm, hop.rank, CONTROL_REPORT, errand, tail, tail_bytes);
}

/* The asker may never have been connected to the ranks that have left. */
static void pass_on_last_words(tutti_comm *comm, int asker)
{
    for (int rank = 0; rank < comm->team.size; rank++) {
        const struct report *words = comm->members[rank].final_report;
        if (words)
            link_send_control(&comm->team.mailbox, comm->team.members[asker].address, CONTROL_LAST_WORDS, words,
                              words->bytes);
    }
}

static void take_question(tutti_comm *comm, struct query_header *errand, int sender)
{
    errand->back.hops[errand->back.length++] = (struct hop){comm->serial, sender};
    if (errand->back.length == errand->out.length) {
        struct report *report = report_create(&errand->options);
        diagnoses_note_query(errand->options.subject, errand->asker, (enum query_purpose)errand->purpose);
        if (errand->purpose == QUERY_FAILURE && errand->out.length == 1)
            pass_on_last_words(comm, sender);
        if (report)
            send_back(errand, report, report->bytes);
        free(report);
        return;
    }
    struct hop next = errand->out.hops[errand->back.length];
    char state[ERROR_BYTES] = "";
    if (!(comm = comm_of(next, comm)))
        return;
    if (comm_has_lost_touch(comm, next.rank)) {
        errand->is_gone = true;
        text_append_ending(state, sizeof state, comm, next.rank);
        send_back(errand, state, strlen(state));
    } else {
        send_errand(comm, next.rank, CONTROL_QUERY, errand, NULL, 0);
    }
}

/* ---- Asking ---- */

static void ask(struct query *query, tutti_comm *comm, struct target *target)
{
    query->errand.target = (uint32_t)(target - query->targets);
    query->errand.out = target->route;
    if ((comm = comm_of(target->route.hops[0], comm)))
        send_errand(comm, target->route.hops[0].rank, CONTROL_QUERY, &query->errand, NULL, 0);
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

static void follow_waits(struct query *query, const struct report *report, const struct way_back *route)
{
    for (const struct rank_status *status = report->ranks; status < report->ranks + report->rank_count; status++) {
        for (const struct wait *wait = status->waits; wait < status->waits + WAIT_KINDS; wait++) {
            if (wait->seconds == 0 || wait->awaited == NOBODY || route->length == MOST_HOPS ||
                query->count == query->members + MOST_STRANGERS || is_target(query, &wait->id))
                continue;
            struct target *stranger = &query->targets[query->count++];
            *stranger = (struct target){wait->id, *route, wait->awaited, status};
            stranger->route.hops[stranger->route.length++] = (struct hop){status->serial, wait->awaited};
            ask(query, NULL, stranger);
        }
    }
}

static void take_report(struct query *query, struct target *target, struct report *report)
{
    size_t count = query->snapshot.count;
    snapshot_add(&query->snapshot, report);
    if (query->snapshot.count == count)
        return;
    target->is_settled = target->has_answered = true;
    follow_waits(query, report, &target->route);
}

static void note_absence(struct query *query, struct target *target, enum presence presence, const char *note)
{
    struct rank_status like = target->named_by ? *target->named_by : query->subject;
    like.rank = target->rank;
    snapshot_add(&query->snapshot, report_create_absent(&target->id, &like, presence, note));
    target->is_settled = true;
}

static void take_answer(const struct query_header *errand, const char *tail, size_t tail_bytes)
{
    list_for_each(struct query, query, &queries, in_all) {
        if (query->errand.query != errand->query || errand->target >= query->count ||
            query->targets[errand->target].is_settled)
            continue;
        char state[ERROR_BYTES] = "";
        if (errand->is_gone) {
            text_append(state, sizeof state, "%.*s", (int)min_size(tail_bytes, sizeof state), tail);
            note_absence(query, &query->targets[errand->target], GONE, state);
        } else {
            take_report(query, &query->targets[errand->target], report_accept(tail, tail_bytes));
        }
    }
}

void query_take_control(tutti_comm *comm, const struct control_message *control, int sender)
{
    struct query_header errand;
    if (control->bytes < sizeof errand)
        return;
    memcpy(&errand, control->data, sizeof errand);
    const char *tail = control->data + sizeof errand;
    if (errand.out.length > MOST_HOPS || errand.back.length >= errand.out.length)
        return;
    if (control->kind == CONTROL_QUERY)
        take_question(comm, &errand, sender);
    else if (errand.back.length)
        send_back(&errand, tail, control->bytes - sizeof errand);
    else
        take_answer(&errand, tail, control->bytes - sizeof errand);
}

/* The next member that has answered a direct question, going round from `*turn`; NULL if none has. */
static const struct target *next_proxy(const struct query *query, size_t *turn)
{
    for (size_t polls = 0; polls < query->members; polls++) {
        const struct target *proxy = &query->targets[(*turn)++ % query->members];
        if (proxy->has_answered && proxy->route.length == 1)
            return proxy;
    }
    return NULL;
}

/* Asks the far members through those that have answered, and repeats what a proxy may since have learned more of. */
static void tick(struct timer *timer)
{
    struct query *query = container_of(timer, struct query, timer);
    tutti_comm *comm = comm_find(query->subject.serial);
    size_t turn = 0;
    timer_set(timer, clock_now() < query->start + 2 * tick_seconds ? tick_seconds : 3 * tick_seconds, tick);
    for (struct target *target = query->targets; comm && target < query->targets + query->count; target++) {
        if (target->is_settled || target->is_twin)
            continue;
        const struct target *proxy = target->route.length ? NULL : next_proxy(query, &turn);
        if (proxy)
            target->route = (struct way_back){2, {{0, proxy->rank}, {0, target->rank}}};
        if (proxy || target->route.length > 1)
            ask(query, comm, target);
    }
    loop_wake();
}

static void end_in_time(struct timer *timer)
{
    (void)timer;
    loop_wake();
}

static void ask_members(struct query *query, tutti_comm *comm)
{
    int calls = 0;
    for (int rank = 0; rank < comm->team.size; rank++)
        query->targets[rank] =
            (struct target){process_id_of(&comm->team.members[rank].address.peer->info), .rank = rank};
    qsort(query->targets, query->members, sizeof *query->targets, by_process);
    for (struct target *target = query->targets; target < query->targets + query->members; target++) {
        bool is_own = target->id.process == own_info.process;
        bool is_gone = comm_has_lost_touch(comm, target->rank);
        target->is_twin = target > query->targets && by_process(target - 1, target) == 0 &&
                          !comm_has_lost_touch(comm, target[-1].rank);
        if (target->is_twin || is_gone)
            continue;
        if (is_own) {
            take_report(query, target, report_create(&query->errand.options));
        } else if (comm->team.members[target->rank].address.peer->link || calls++ < MOST_CALLS) {
            target->route = (struct way_back){1, {{0, target->rank}}};
            ask(query, comm, target);
        }
    }
}

struct query *query_start(tutti_comm *comm, const struct report_options *options, enum query_purpose purpose,
                          double timeout, query_handler *handler, void *owner)
{
    size_t members = (size_t)comm->team.size;
    struct query *query = calloc(1, sizeof *query + (members + MOST_STRANGERS) * sizeof *query->targets);
    if (!query)
        return NULL;
    query->errand = (struct query_header){random_word(), *options, .purpose = purpose, .asker = comm->team.rank};
    query->errand.options.subject = comm->comm_id;
    query->errand.options.depth = (uint32_t)min_size(options->depth, max_size(MOST_RECORDS / members, 8));
    query->subject = (struct rank_status){comm->comm_id, 0, comm->serial, .size = comm->team.size};
    memcpy(query->subject.name, comm->name, sizeof comm->name);
    text_sanitize(query->subject.name);
    query->start = clock_now();
    query->deadline = query->start + timeout;
    query->handler = handler;
    query->owner = owner;
    query->members = query->count = members;
    list_append(&queries, &query->in_all);
    ask_members(query, comm);
    timer_set(&query->timer, tick_seconds / 5, tick);
    timer_set(&query->alarm, timeout, end_in_time);
    loop_wake();
    return query;
}

/* ---- Ending ---- */

static void note_gone(struct query *query, const tutti_comm *comm, struct target *target)
{
    const struct report *final_report = comm->members[target->rank].final_report;
    struct report *copy = final_report ? report_accept(final_report, final_report->bytes) : NULL;
    char state[ERROR_BYTES] = "";
    text_append_ending(state, sizeof state, comm, target->rank);
    if (!copy) {
        note_absence(query, target, GONE, state);
        return;
    }
    copy->ranks->presence = GONE;
    *copy->ranks->note = '\0';
    text_append(copy->ranks->note, sizeof copy->ranks->note, "%s", state);
    snapshot_add(&query->snapshot, copy);
    target->is_settled = true;
}

static bool is_complete(struct query *query)
{
    const tutti_comm *comm = comm_find(query->subject.serial);
    bool lacks_any = false;
    for (struct target *target = query->targets; comm && target < query->targets + query->count; target++) {
        if (target->is_twin && target[-1].has_answered)
            target->has_answered = true;
        if (!target->is_settled && !target->named_by && comm_has_lost_touch(comm, target->rank))
            note_gone(query, comm, target);
        lacks_any |= !target->is_settled && !target->is_twin;
    }
    return !lacks_any || clock_now() >= query->deadline;
}

void query_cancel(struct query *query)
{
    if (!query)
        return;
    list_remove(&query->in_all);
    timer_cancel(&query->timer);
    timer_cancel(&query->alarm);
    snapshot_free(&query->snapshot);
    free(query);
}

static void conclude(struct query *query)
{
    for (struct target *target = query->targets; target < query->targets + query->count; target++)
        if (!target->is_settled && !target->has_answered)
            note_absence(query, target, silence_of(&target->id), "");
    struct snapshot snapshot = query->snapshot;
    query_handler *handler = query->handler;
    void *owner = query->owner;
    query->snapshot = (struct snapshot){0};
    query_cancel(query);
    handler(owner, &snapshot);
}

static struct query *find_complete(void)
{
    list_for_each(struct query, query, &queries, in_all)
        if (is_complete(query))
            return query;
    return NULL;
}

void queries_review(void)
{
    for (struct query *query; (query = find_complete());)
        conclude(query);
}

void queries_open(void)
{
    list_init(&queries);
}
