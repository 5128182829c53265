/* The host's watch over a device: it names the rank that a kernel waits for, and ends the waits after a failure. */
#include "comm/device/attached.h"

#include <inttypes.h>

static const double comparing_seconds = 1; /* for the diagnosis to explain a mismatch that the kernel has found */
static const double hold_seconds = 1;      /* for a program that polls for errors to act before its stream goes on */

/* A kernel does not say which call it is in. So the site is known only if all recent calls like it have the same. */
static tutti_caller find_site(struct recorder *recorder, enum call_kind kind, int rank, size_t bytes)
{
    struct call_record records[RECORDER_DEPTH];
    struct history *history = kind < CALL_SEND ? &recorder->collectives : &recorder->messages;
    uint64_t last = UINT64_MAX, site = 0;
    for (uint32_t i = history_read(history, &last, RECORDER_DEPTH, records); i-- > 0;) {
        const struct call_record *record = &records[i];
        if (record->kind % RECORD_VARIED != kind || (kind >= CALL_SEND && record->rank != rank) ||
            (kind == CALL_RECV && record->bytes != bytes))
            continue;
        if (site && site != record->site)
            return NO_CALLER;
        site = record->site;
    }
    return (tutti_caller)site;
}

/* While a collective is in the host's queue, its own watchdog gives the better diagnosis. */
void watch_wait(tutti_comm *comm, struct watched_wait *wait, enum call_kind kind, int rank, size_t bytes)
{
    engine_lock(comm->engine);
    bool is_queued = kind < CALL_SEND && !list_is_empty(&comm->queue);
    engine_unlock(comm->engine);
    if (is_queued || wait->awaited.rank != rank)
        watch_end(comm, wait);
    wait->awaited = (struct transfer){.bytes = kind == CALL_RECV ? bytes : 0, .rank = rank, .status = TUTTI_PENDING};
    if (is_queued)
        return;
    tutti_caller outer = tutti_current_caller;
    tutti_current_caller = caller_function(outer) ? outer : find_site(&comm->diag.recorder, kind, rank, bytes);
    watchdog_check(&wait->watchdog, comm, kind, &wait->awaited);
    tutti_current_caller = outer;
}

void watch_end(tutti_comm *comm, struct watched_wait *wait)
{
    if (wait->watchdog.needs_end)
        watchdog_end(&wait->watchdog, comm, 0);
    wait->watchdog = (struct watchdog){0};
}

/* ---- The kernel's reports ---- */

struct wait_report {
    enum call_kind kind;
    int rank; /* NOBODY for the host */
    uint64_t bytes;
};

static uint64_t take(flag *word)
{
    return load_relaxed(word) ? atomic_exchange(word, 0) : 0;
}

static struct wait_report decode(const struct device_context *context, uint64_t word)
{
    int peer = (int)((word & 0xff) >> WAIT_PEER_SHIFT) - 1;
    return (struct wait_report){word >> WAIT_KIND_SHIFT & 0xff, peer < 0 ? NOBODY : context->local_ranks[peer],
                                word >> WAIT_BYTES_SHIFT};
}

static void check_mismatch(struct proxy *proxy)
{
    tutti_comm *comm = proxy->comm;
    const struct mismatch *mismatch = &proxy->context.words->mismatch;
    uint64_t word = load_acquire(&mismatch->wait); /* pairs with refuse_peer() */
    if (!word)
        return;
    struct wait_report found = decode(&proxy->context, word);
    proxy->mismatch_since = proxy->mismatch_since ? proxy->mismatch_since : clock_now();
    engine_lock(comm->engine);
    bool may_compare =
        proxy->context.forwards || !list_is_empty(&comm->queue); /* a forwarded call may not be queued yet */
    bool may_be_explained = comm->diag.diagnosis.status != TUTTI_OK ||
                            (may_compare && clock_now() < proxy->mismatch_since + comparing_seconds);
    const char *what = !mismatch->is_same_call
                           ? "their calls, or in the graphs that they launched"
                           : TEXT("the size of a %s: the first sent %" PRIu64 " bytes, and the second expects %" PRIu64,
                                  found.kind == CALL_RECV ? "message" : "block", mismatch->sent_bytes, found.bytes);
    if (mismatch->is_same_call || !may_be_explained)
        comm_fail_everywhere(comm, TUTTI_ERR_MISMATCH,
                             TEXT("%s on \"%s\": %s and %s differ in %s", call_kind_name(found.kind), comm->name,
                                  MEMBER_TEXT(&comm->team, found.rank), MEMBER_TEXT(&comm->team, comm->team.rank),
                                  what));
    engine_unlock(comm->engine);
}

/* Returns the kernel's report since the last call, or 0. */
static uint64_t take_report(struct proxy *proxy, enum wait_class which)
{
    struct host_words *words = proxy->context.words;
    bool has_moved = take(&words->has_moved[which]);
    uint64_t word = take(&words->waits[which]);
    proxy->waits[which].is_blocked = !has_moved && (word || proxy->waits[which].is_blocked);
    return word;
}

/* The host cannot see the kernel's flags, and the kernel may not be running. So only a second report with no progress
 * since the first shows that the wait goes on. */
static void check_waits(struct proxy *proxy, enum wait_class which)
{
    struct device_context *context = &proxy->context;
    struct kernel_wait *wait = &proxy->waits[which];
    uint64_t word = take_report(proxy, which);
    if (!wait->is_blocked) {
        wait->report = 0;
        watch_end(proxy->comm, &wait->watched);
    } else if (word && wait->report) {
        struct wait_report first = decode(context, wait->report);
        watch_wait(proxy->comm, &wait->watched, first.kind, first.rank, first.bytes);
    } else if (word && decode(context, word).rank != NOBODY) {
        wait->report = word;
    }
    if (which == WAITS_IN_COLLECTIVE)
        context->awaited = wait->report ? decode(context, wait->report).rank : context->team->rank;
}

void watch_kernel(struct proxy *proxy)
{
    check_mismatch(proxy);
    for (enum wait_class which = 0; which < WAIT_CLASSES; which++)
        check_waits(proxy, which);
}

/* ---- After a failure ---- */

static bool is_blocked(struct proxy *proxy)
{
    if (!proxy->context.has_kernels)
        return forward_has_posted_slots(&proxy->context);
    take_report(proxy, WAITS_IN_COLLECTIVE);
    take_report(proxy, WAITS_IN_MESSAGE);
    return proxy->waits[WAITS_IN_COLLECTIVE].is_blocked || proxy->waits[WAITS_IN_MESSAGE].is_blocked;
}

/* A program may never ask for errors, or never print their text, so the culprit goes to the log unless the program
 * knows of an abort. One that polls for errors gets a while to do so before its stream goes on. */
static bool may_release(struct proxy *proxy)
{
    tutti_comm *comm = proxy->comm;
    if (!proxy->held_since && is_blocked(proxy)) {
        proxy->held_since = clock_now();
        engine_lock(comm->engine);
        const char *own = TEAM_RANK_TEXT(&comm->team, comm->team.rank);
        engine_unlock(comm->engine);
        if (!comm->is_told || comm->status != TUTTI_ERR_ABORTED)
            log_line(LOG_WARN, "%s fills the outputs of its pending operations with NaN, or all ones: %s", own,
                     comm->cause);
    }
    return comm->is_told || (proxy->held_since && clock_now() > proxy->held_since + hold_seconds);
}

bool release_device(struct proxy *proxy)
{
    const struct device_context *context = &proxy->context;
    bool has_moved = context->forwards && forward_take_work(context); /* the kernel needs its spans to fill them */
    if (!may_release(proxy))
        return has_moved;
    if (context->has_kernels) {
        store_release(&context->words->must_abort, true); /* pairs with must_abort() */
    } else if (forward_has_posted_slots(context)) {
        forward_fail_slots(context);
        has_moved = true;
    }
    return has_moved;
}
