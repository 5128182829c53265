/* Keeps each rank's longest waits, queries the others when one has lasted, and logs the stall once. */
#include "diag/diagnosis.h"

#include <stdlib.h>

static const double deadlock_seconds = 1.5; /* a wait this long is checked for a deadlock */
static const double stall_timeout = 0.5;

/* A query reads all of a process's communicators, so thousands that wait must not start one each at once. */
static const double rest_per_comm = 20e-6;

enum { MAX_DEFERRALS = 3 };

struct stall_logged {
    uint32_t kind, severity;
};

/* Tells the other waiting ranks that the stall is logged. A later query may reach them without reaching this rank. */
static void mark_logged(struct diag_comm *comm, const struct snapshot *snapshot, enum wait_kind kind,
                        enum severity severity)
{
    struct stall_logged logged = {kind, severity};
    comm->waits[kind].wait.reported = severity;
    snapshot_for_each(other, snapshot)
        if (other->comm_id == comm->id && other->size == comm->team->size && other->waits[kind].seconds > 0)
            diag_send_if_connected(comm, other->rank, CONTROL_STALL_LOGGED, &logged, sizeof logged);
}

/* Keeps one stall from being logged twice. Queries of two communicators can find the same stall without reaching each
 * other's process, but both reach the stalled ranks, whose reports name the other query. This query then logs nothing,
 * and is repeated once the other has had time to log. The same goes for a query that outlasted quiet_seconds, since
 * other ranks may have started theirs. */
static bool defer_to_other_queries(struct diag_comm *comm, const struct snapshot *snapshot)
{
    struct diagnosis *diagnosis = &comm->diagnosis;
    double now = clock_now();
    int turns = now > diagnosis->queried_at[diagnosis->purpose] + quiet_seconds;
    for (size_t i = 0; i < snapshot->count && turns < 2; i++)
        if (snapshot->reports[i]->other_query) /* both queries may defer, so the lower id retries first */
            turns = snapshot->reports[i]->other_query < comm->id ? 2 : 1;
    if (!turns || diagnosis->deferrals == MAX_DEFERRALS)
        return false;
    diagnosis->queried_at[diagnosis->purpose] = 0;
    diagnosis->quiet_until = now + turns * quiet_seconds;
    return true;
}

static void log_stall(struct finding *finding, const struct snapshot *stacks)
{
    log_later(LOG_WARN, "%s", finding->text);
    for (int i = 0; i < finding->suspects.count; i++)
        log_later(LOG_WARN, "%s", PLACE_TEXT(&finding->suspects.all[i], stacks));
    snapshot_free(&finding->snapshot);
}

static void on_stall_stacks(void *owner, struct snapshot *stacks)
{
    struct finding *finding = finding_take(owner);
    log_stall(finding, stacks);
    free(finding);
    snapshot_free(stacks);
}

static void on_stall_snapshot(void *owner, struct snapshot *snapshot)
{
    struct diag_comm *comm = owner;
    struct diagnosis *diagnosis = &comm->diagnosis;
    const struct rank_status *own = snapshot_find_own(snapshot, comm);
    struct mismatch mismatch = {0};
    struct finding found = {0};
    bool defers = false;
    diagnosis->query = NULL;
    if (own && !comm->failure && !comm->may_diverge && diagnose_mismatch(snapshot, own, &mismatch, found.text)) {
        failure_explain(comm, TUTTI_ERR_MISMATCH, found.text, mismatch.number, NOBODY);
    } else if (own && status_wait(own) && comm->team->engine->settings.stall > 0) {
        enum wait_kind kind = (enum wait_kind)(status_wait(own) - own->waits);
        struct stall stall = diagnose_stall(snapshot, own, found.text);
        /* With devices no cycle is certain: the call that would end it may still be queued on a stream. */
        bool is_due = diagnosis->purpose == QUERY_STALL || (stall.severity == SEVERITY_CERTAIN && !comm->has_devices);
        if (is_due && stall.severity > stall.reported && wait_is_current(comm, kind, clock_now()) &&
            !(defers = defer_to_other_queries(comm, snapshot))) {
            /* A cycle names the same ranks when it becomes certain, so it is logged only once. */
            mark_logged(comm, snapshot, kind, stall.is_cycle ? SEVERITY_CERTAIN : stall.severity);
            found.snapshot = *snapshot;
            found.suspects = stall.suspects;
            *snapshot = (struct snapshot){0};
            if (diagnosis->finding || !finding_ask_for_stacks(comm, found, on_stall_stacks))
                log_stall(&found, &(struct snapshot){0});
        }
    }
    diagnosis->deferrals = defers ? diagnosis->deferrals + 1 : 0;
    snapshot_free(snapshot);
}

/* Each wait gets one query for a deadlock and one for a stall. A query from the wait's first second does not count,
 * since a cycle is certain only after cycle_seconds. */
static void consider_query(struct diag_comm *comm, const struct wait *wait, double now)
{
    struct engine *engine = comm->team->engine;
    struct diagnosis *diagnosis = &comm->diagnosis;
    double seconds = wait->seconds - diagnosis_start_delay(comm), start = now - wait->seconds;
    if (diagnosis->query || (diagnosis->status != TUTTI_OK && !comm->failure) || now < diagnosis->quiet_until ||
        now < engine->diag->last_stall_query + (double)engine->diag->comm_count * rest_per_comm)
        return;
    if (engine->settings.stall > 0 && seconds >= engine->settings.stall && diagnosis->queried_at[QUERY_STALL] < start)
        diagnosis_start_query(comm, QUERY_STALL, stall_timeout, on_stall_snapshot);
    else if (seconds >= deadlock_seconds && diagnosis->queried_at[QUERY_DEADLOCK] < start + 1)
        diagnosis_start_query(comm, QUERY_DEADLOCK, stall_timeout, on_stall_snapshot);
    else
        return;
    engine->diag->last_stall_query = now;
}

void diag_note_wait(struct diag_comm *comm, enum wait_kind kind, const void *waiter, const struct wait *wait)
{
    struct current_wait *current = &comm->waits[kind];
    double now = clock_now();
    bool has_one = wait_is_current(comm, kind, now);
    if (has_one && current->waiter != waiter && current->wait.seconds >= wait->seconds)
        return;
    enum severity reported = has_one && wait->seconds >= current->wait.seconds ? current->wait.reported : SEVERITY_NONE;
    *current = (struct current_wait){*wait, wait->seconds > 0 ? waiter : NULL, comm->recorder.collectives.started, now};
    current->wait.reported = reported;
    if (comm->is_created && comm->id && !(comm->is_observed && comm->failure)) /* that failure explains the wait */
        consider_query(comm, wait, now);
}

void diag_forget_wait(struct diag_comm *comm, enum wait_kind kind, const void *waiter)
{
    if (comm->waits[kind].waiter == waiter)
        comm->waits[kind].waiter = NULL;
}

void diag_note_destroy(struct engine *engine, const void *waiter, const struct peer *peer, double seconds)
{
    list_for_each(struct diag_comm, comm, &engine->diag->comms, in_all) {
        if (!peer)
            diag_forget_wait(comm, WAIT_CREATION, waiter);
        for (int rank = 0; peer && comm->is_created && comm->id && rank < comm->team->size; rank++) {
            if (team_used_peer(comm->team, rank) == peer) {
                struct wait wait = {seconds, .awaited = rank};
                wait_set_name(&wait, tutti_current_caller, "destroy");
                diag_note_wait(comm, WAIT_CREATION, waiter, &wait);
                return;
            }
        }
    }
}

void stall_receive_logged(struct diag_comm *comm, const struct control_message *message)
{
    const struct stall_logged *logged = (const void *)message->data;
    if (message->bytes == sizeof *logged && logged->kind < WAIT_KINDS && logged->severity <= SEVERITY_CERTAIN)
        comm->waits[logged->kind].wait.reported = (enum severity)logged->severity;
}
