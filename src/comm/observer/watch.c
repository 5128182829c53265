/* The watchdog of an observed communicator. Its calls do not tell whom they wait for, and nothing compares them on the
 * way. So neighbours in the tree tell each other of their progress, and a message that waits long probes its peer. */
#include "comm/observer/observer.h"

#include <math.h>
#include <string.h>

static const double probe_seconds = 0.5;  /* of a message's wait, before its peer is asked */
static const double settle_seconds = 0.5; /* after a rank has come into view, until the others see it too */
static const double share_seconds = 1;    /* over which busy_share is averaged */
enum { MAX_PROBES = 16, PERCENT_STEP = 5 };

static const struct least no_least = {UINT64_MAX, NOBODY};

/* Asks whether the peer has started its side of a message. The answer is the same with `is_matched`. */
struct probe {
    uint64_t number;
    uint32_t ordinal;
    uint16_t is_send, is_matched;
};

static void send_to(const tutti_comm *comm, int rank, enum control_kind kind, const void *data, size_t bytes)
{
    peer_connect(comm_peer(comm, rank), false);
    link_send_notice(&comm->team.mailbox, team_address(&comm->team, rank), kind, data, bytes);
}

static uint64_t count_started(const tutti_observer *observer)
{
    return load_acquire(&observer->comm->diag.recorder.collectives.started);
}

static bool is_in_view(const tutti_comm *comm, int64_t rank)
{
    return rank >= 0 && rank < comm->team.size && comm_fate(comm, (int)rank) != FATE_UNSEEN;
}

/* ---- Neighbours ---- */

static struct neighbour *find_neighbour(tutti_observer *observer, int rank)
{
    for (int i = 0; i < observer->neighbour_count; i++)
        if (observer->neighbours[i].rank == rank)
            return &observer->neighbours[i];
    return NULL;
}

/* The tree changes as ranks come and go. */
static void update_neighbours(tutti_observer *observer)
{
    const tutti_comm *comm = observer->comm;
    struct tree_node node = tree_node_of(comm->team.rank, comm->team.size, comm->is_gone);
    for (int i = observer->neighbour_count - 1; i >= 0; i--)
        if (tree_find_neighbour(&node, observer->neighbours[i].rank) < 0)
            observer->neighbours[i] = observer->neighbours[--observer->neighbour_count];
    for (int i = 0; i < tree_neighbour_count(&node); i++)
        if (!find_neighbour(observer, tree_neighbour(&node, i)))
            observer->neighbours[observer->neighbour_count++] =
                (struct neighbour){tree_neighbour(&node, i), .sent.started = no_least};
}

static struct least lesser(struct least a, struct least b)
{
    return b.value < a.value || (b.value == a.value && b.rank < a.rank) ? b : a;
}

/* Sums up this rank and all that its neighbours but `excluded` have told it. */
static struct progress_note sum_up(const tutti_observer *observer, const struct neighbour *excluded)
{
    struct call_record unused;
    struct progress_note note = {.number = count_started(observer)};
    note.started = lesser((struct least){note.number, observer->rank}, observer->started_by_leavers);
    note.enqueued = (struct least){load_relaxed(&observer->collectives.enqueued), observer->rank};
    note.busy_percent =
        (struct least){(uint64_t)(observer->busy_share * 100) / PERCENT_STEP * PERCENT_STEP, observer->rank};
    note.begun = (struct least){load_relaxed(&observer->begun), observer->rank};
    if (!calls_read(&observer->collectives, note.number, &unused, &note.digest))
        note.number = note.digest = 0;
    for (const struct neighbour *other = observer->neighbours; other < observer->neighbours + observer->neighbour_count;
         other++) {
        if (other == excluded || !other->has_heard)
            continue;
        note.started = lesser(note.started, other->heard.started);
        note.enqueued = lesser(note.enqueued, other->heard.enqueued);
        note.begun = lesser(note.begun, other->heard.begun);
        note.busy_percent = lesser(note.busy_percent, other->heard.busy_percent);
    }
    return note;
}

static void tell_neighbours(tutti_observer *observer, bool is_last)
{
    for (int i = 0; i < observer->neighbour_count; i++) {
        struct neighbour *neighbour = &observer->neighbours[i];
        struct progress_note note = sum_up(observer, neighbour);
        note.has_heard = neighbour->has_heard;
        note.is_last = is_last;
        if (memcmp(&note, &neighbour->sent, sizeof note) != 0)
            send_to(observer->comm, neighbour->rank, CONTROL_PROGRESS, &note, sizeof note);
        neighbour->sent = note;
    }
}

/* Calls that differ need not hang: they may as well give wrong results. There is one report, so it waits for the ranks
 * that are still arriving. */
static void compare(tutti_observer *observer, int rank, const struct progress_note *note)
{
    tutti_comm *comm = observer->comm;
    struct call_record record;
    uint64_t digest;
    if (comm_has_failed(comm) || clock_now() < observer->changed_at + settle_seconds ||
        note->number > count_started(observer) || !calls_read(&observer->collectives, note->number, &record, &digest) ||
        digest == note->digest)
        return;
    char cause[ERROR_BYTES] = "";
    text_append_record(cause, sizeof cause, &record, note->number);
    text_append(cause, sizeof cause,
                " on \"%s\": %s and %s differ in the operation, count or root, here or in an earlier call", comm->name,
                MEMBER_TEXT(&comm->team, rank), MEMBER_TEXT(&comm->team, observer->rank));
    diag_explain(&comm->diag, TUTTI_ERR_MISMATCH, cause, false);
}

/* A note is dropped while its receiver does not know the sender as a neighbour, so each side asks until it has one. */
static void receive_note(tutti_observer *observer, const struct progress_note *note, int sender)
{
    struct neighbour *neighbour = find_neighbour(observer, sender);
    if (note->is_last && note->number)
        observer->started_by_leavers = lesser(observer->started_by_leavers, (struct least){note->number, sender});
    if (!neighbour)
        return;
    neighbour->heard = *note;
    neighbour->has_heard = true;
    if (!note->has_heard)
        neighbour->sent.started = no_least;
}

/* ---- Waits ---- */

static void charge(tutti_comm *comm, int64_t rank, double seconds)
{
    if (!is_in_view(comm, rank) || rank == comm->team.rank || seconds <= 0)
        return;
    _Atomic double *account = &comm->diag.members[rank].awaited_seconds;
    store_relaxed(account, load_relaxed(account) + seconds);
}

static double count_wait(struct observed_wait *wait, bool is_waiting, uint64_t moves, double seconds)
{
    wait->seconds = is_waiting && moves == wait->moves ? wait->seconds + seconds : 0;
    wait->moves = is_waiting ? moves : UINT64_MAX;
    return wait->seconds;
}

/* Whether this rank has started a call that it cannot finish without the laggard, which has not made it. */
static bool needs_laggard(tutti_observer *observer, struct least laggard)
{
    struct call_record record;
    uint64_t last = count_started(observer), digest;
    for (uint64_t number = last; number > laggard.value && number + RECORDER_DEPTH > last; number--)
        if (recorder_is_synchronizing(&observer->comm->diag.recorder, number, observer->rank) ||
            (calls_read(&observer->collectives, number, &record, &digest) && record.kind == CALL_BROADCAST &&
             record.rank == laggard.rank))
            return true;
    return false;
}

static void update_busy_share(tutti_observer *observer, double seconds)
{
    const struct call_queue *queue = &observer->collectives;
    double busy = load_relaxed(&queue->busy_seconds);
    if (load_relaxed(&queue->running))
        busy += clock_now() - load_relaxed(&queue->busy_since);
    double share = fmin(fmax(busy - observer->busy_seconds, 0) / seconds, 1);
    observer->busy_share += (share - observer->busy_share) * fmin(seconds / share_seconds, 1);
    observer->busy_seconds = busy;
}

/* Short waits fall between the ticks. But all ranks leave a collective at about the same time, so the one that spends
 * the least time in them comes last, and the others wait for it by the difference. */
static void watch_collectives(tutti_observer *observer, double seconds)
{
    tutti_comm *comm = observer->comm;
    const struct call_queue *queue = &observer->collectives;
    struct progress_note all = sum_up(observer, NULL);
    uint64_t started = count_started(observer);
    bool is_behind = all.started.value < started && is_in_view(comm, all.started.rank);
    struct least laggard = observer->has_parts ? all.enqueued : all.started;
    bool is_running = load_relaxed(&queue->running);
    bool is_inferred =
        observer->infers_waits && !is_running && is_in_view(comm, laggard.rank) && needs_laggard(observer, laggard);
    if (is_inferred || !observer->has_parts)
        store_release(&comm->diag.recorder.finished, is_inferred ? laggard.value : started);
    uint64_t moves = load_relaxed(&queue->stops) + (is_inferred ? laggard.value : 0);
    struct wait wait = {count_wait(&observer->collective_wait, is_running || is_inferred, moves, seconds),
                        .awaited = is_behind ? (int)all.started.rank : NOBODY};
    diag_note_wait(&comm->diag, WAIT_COLLECTIVE, observer, &wait);
    struct least idlest = all.busy_percent;
    if (wait.seconds > 0 && is_behind)
        charge(comm, wait.awaited, seconds);
    else if (observer->busy_share * 100 >= (double)idlest.value + 2 * PERCENT_STEP)
        charge(comm, idlest.rank, seconds * (observer->busy_share - (double)idlest.value / 100));
}

/* NCCL connects its ranks inside the first call that needs them, so one that is late for that holds up no kernel. */
static void watch_launch(tutti_observer *observer, double seconds)
{
    tutti_comm *comm = observer->comm;
    struct least latest = sum_up(observer, NULL).begun;
    unsigned kind = load_relaxed(&observer->begun_kind);
    bool is_waiting = kind && latest.value < load_relaxed(&observer->begun) && latest.rank != observer->rank &&
                      is_in_view(comm, latest.rank) && !load_relaxed(&observer->collectives.running);
    struct wait wait = {count_wait(&observer->launch_wait, is_waiting, latest.value, seconds), .awaited = NOBODY};
    if (is_waiting) {
        wait.awaited = (int)latest.rank;
        wait_set_name(&wait, 0, call_kind_name(kind - 1));
    }
    diag_note_wait(&comm->diag, WAIT_CREATION, observer, &wait);
}

/* The first running message after number `after`, or NULL. With `must_be_seen`, its peer is another rank in view. */
static const tutti_running_call *find_running(const tutti_observer *observer, uint64_t after, bool must_be_seen,
                                              struct call_record *record)
{
    const struct call_queue *queue = &observer->messages;
    uint64_t last = load_acquire(&observer->comm->diag.recorder.messages.started), digest;
    for (uint64_t number = max_size(after, last - min_size(last, RUNNING_CALLS)) + 1; number <= last; number++) {
        const tutti_running_call *run = &queue->runs[number % RUNNING_CALLS];
        if (load_relaxed(&run->parts) && load_relaxed(&run->number) == number &&
            calls_read(queue, number, record, &digest) &&
            (!must_be_seen || (is_in_view(observer->comm, record->rank) && record->rank != observer->rank)))
            return run;
    }
    return NULL;
}

/* A kernel ends all messages of a group together, so most of those that run may have been matched. Returns the first
 * that is not known to be, after asking its peer. */
static const tutti_running_call *probe_next(tutti_observer *observer, struct call_record *record)
{
    struct probing *probing = &observer->probing;
    const tutti_running_call *run =
        probing->count <= MAX_PROBES ? find_running(observer, probing->matched, true, record) : NULL;
    if (!run || observer->message_wait.seconds < probe_seconds || observer->comm->is_gone[record->rank] ||
        probing->pending == load_relaxed(&run->number))
        return run;
    struct probe probe = {load_relaxed(&run->number), load_relaxed(&run->ordinal), record->kind == CALL_SEND};
    probing->pending = probe.number;
    probing->count++;
    send_to(observer->comm, record->rank, CONTROL_PROBE, &probe, sizeof probe);
    return run;
}

static void watch_messages(tutti_observer *observer, double seconds)
{
    const struct call_queue *queue = &observer->messages;
    struct wait wait = {
        count_wait(&observer->message_wait, load_relaxed(&queue->running), load_relaxed(&queue->stops), seconds),
        .awaited = NOBODY};
    if (wait.seconds == 0)
        observer->probing = (struct probing){0};
    else if (probe_next(observer, &wait.record))
        wait.awaited = wait.record.rank;
    else if (!find_running(observer, 0, false, &wait.record))
        wait.seconds = 0;
    diag_note_wait(&observer->comm->diag, WAIT_MESSAGE, observer, &wait);
    charge(observer->comm, wait.awaited, seconds);
}

static void receive_probe(tutti_observer *observer, struct probe probe, bool is_reply, int sender)
{
    if (!is_reply) {
        uint32_t count = load_relaxed(&observer->message_counts[sender][probe.is_send != 0]);
        probe.is_matched = count - probe.ordinal <= INT32_MAX; /* the counts wrap around */
        send_to(observer->comm, sender, CONTROL_PROBE_REPLY, &probe, sizeof probe);
    } else if (probe.number == observer->probing.pending) {
        observer->probing.pending = 0;
        if (!probe.is_matched) { /* the next tick asks again, which does not count */
            observer->probing.count--;
            return;
        }
        observer->probing.matched = probe.number;
        probe_next(observer, &(struct call_record){0});
    }
}

/* ---- Events ---- */

static bool has_queued(const struct call_queue *queue)
{
    return load_relaxed(&queue->enqueued) > load_relaxed(&queue->reached);
}

void watch_tick(tutti_observer *observer, double seconds)
{
    calls_record(observer);
    observer->comm->diag.is_queued = has_queued(&observer->collectives) || has_queued(&observer->messages);
    update_neighbours(observer);
    update_busy_share(observer, seconds);
    tell_neighbours(observer, false);
    for (int i = 0; i < observer->neighbour_count; i++)
        compare(observer, observer->neighbours[i].rank, &observer->neighbours[i].heard);
    watch_collectives(observer, seconds);
    watch_launch(observer, seconds);
    watch_messages(observer, seconds);
}

void watch_receive(tutti_comm *comm, const struct control_message *message, int sender)
{
    struct progress_note note;
    struct probe probe;
    if (message->kind == CONTROL_PROGRESS && message->bytes == sizeof note) {
        receive_note(comm->observer, memcpy(&note, message->data, sizeof note), sender);
    } else if (message->kind != CONTROL_PROGRESS && message->bytes == sizeof probe) {
        memcpy(&probe, message->data, sizeof probe);
        receive_probe(comm->observer, probe, message->kind == CONTROL_PROBE_REPLY, sender);
    }
}

void watch_close(tutti_observer *observer)
{
    calls_record(observer);
    tell_neighbours(observer, true);
}
