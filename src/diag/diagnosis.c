/* When to query the ranks, and which rank reports the result.
 *
 * Many ranks notice a fault at once, but one query is enough. So low ranks start first, a rank that has been queried
 * delays its own query, and where two queries overlap, the higher rank cancels. */
#include "base/tree.h"
#include "diag/internal.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const double deadlock_seconds = 1.5; /* a wait this long is checked for a deadlock */
static const double stall_timeout = 0.5, quiet_seconds = 0.6;
static const double missing_rank_seconds = 0.6, retry_seconds = 0.03; /* to await ranks that lack the call */
static const double overrun_seconds = 0.8;
static const double stacks_allowed_seconds = 2.8; /* more than a query for stacks can take */

/* A query reads all of a process's communicators, so thousands that wait must not start one each at once. */
static const double rest_per_comm = 20e-6;

enum { MAX_DEFERRALS = 3, MAX_FINAL_REPORTS = 64 };

/* What a query has found. It is reported once a second query has brought the suspects' stacks. */
struct finding {
    struct query *query;
    bool is_failure;
    struct snapshot snapshot; /* which `suspects` point into */
    struct suspects suspects;
    char text[ERROR_BYTES];
};

struct cause_message {
    int32_t status;
    uint32_t awaits_stacks; /* so the reporter needs more time */
    char cause[ERROR_BYTES];
};

struct stall_logged {
    uint32_t kind, severity;
};

/* Low ranks start their queries first. */
static double start_delay(const struct diag_comm *comm)
{
    return fmin((comm->team->rank >> 3) * 1e-3, 0.2);
}

static const struct rank_status *find_own(const struct snapshot *snapshot, const struct diag_comm *comm)
{
    return snapshot_find(snapshot, &(struct rank_status){comm->id, .size = comm->team->size}, comm->team->rank);
}

/* Opens no new connection. Returns whether it sent. */
static bool send_if_connected(const struct diag_comm *comm, int rank, int kind, const void *data, size_t bytes)
{
    const struct team *team = comm->team;
    bool sends = rank != team->rank && team_has_link(team, rank) && comm->members[rank].fate == FATE_PRESENT;
    if (sends)
        link_send_notice(&team->mailbox, team_address(team, rank), kind, data, bytes);
    return sends;
}

/* Tells all ranks, or passes on a flood that has come from `sender`. Opens no new connection. */
static void send_to_all(const struct diag_comm *comm, int sender, int kind, const void *data, size_t bytes)
{
    struct tree_node node = tree_node_of(comm->team->rank, comm->team->size, NULL);
    for (int i = 0; is_flooded(comm) && i < tree_neighbour_count(&node); i++)
        if (tree_neighbour(&node, i) != sender)
            send_if_connected(comm, tree_neighbour(&node, i), kind, data, bytes);
    for (int rank = 0; !is_flooded(comm) && sender == NOBODY && rank < comm->team->size; rank++)
        send_if_connected(comm, rank, kind, data, bytes);
}

static void note_recent_query(struct recent_query recent[2], uint64_t subject, double now)
{
    if (recent[0].subject != subject)
        recent[1] = recent[0];
    recent[0] = (struct recent_query){subject, now + quiet_seconds};
}

static void cancel_query(struct diagnosis *diagnosis)
{
    query_cancel(diagnosis->query);
    diagnosis->query = NULL;
}

static void finding_free(struct finding *finding)
{
    query_cancel(finding->query);
    snapshot_free(&finding->snapshot);
    free(finding);
}

/* The other ranks have been told that a stall is logged, so it must be, with or without its stacks. */
static void drop_finding(struct diagnosis *diagnosis)
{
    if (!diagnosis->finding)
        return;
    if (!diagnosis->finding->is_failure)
        log_later(LOG_WARN, "%s", diagnosis->finding->text);
    finding_free(diagnosis->finding);
    diagnosis->finding = NULL;
}

static void stop(struct diagnosis *diagnosis)
{
    cancel_query(diagnosis);
    drop_finding(diagnosis);
    timer_cancel(&diagnosis->timer);
    timer_cancel(&diagnosis->deadline);
}

static void start_query(struct diag_comm *comm, enum query_purpose purpose, double timeout, query_handler *handler)
{
    struct engine *engine = comm->team->engine;
    struct diagnosis *diagnosis = &comm->diagnosis;
    struct report_options options = {.around = diagnosis->number, .depth = RECORDER_DEPTH, .max_idle_comms = 8};
    cancel_query(diagnosis);
    diagnosis->purpose = purpose;
    diagnosis->queried_at[purpose] = clock_now();
    if (purpose != QUERY_FAILURE)
        note_recent_query(engine->diag->recent, comm->id, clock_now());
    diagnosis->query = query_start(comm, &options, purpose, timeout, handler, comm);
}

static void set_note(struct diag_comm *comm, const char *text)
{
    snprintf(comm->note, sizeof comm->note, "%.*s", ERROR_BYTES - 1, text);
    text_sanitize(comm->note);
}

/* Asks for the suspects' stacks, and takes over the snapshot. Returns false, and takes nothing, if none can be had.
 * Only a job that is failing anyway may have its threads stopped. */
static bool ask_for_stacks(struct diag_comm *comm, struct finding found, query_handler *handler)
{
    struct report_options options = {.stacks.may_stop = found.is_failure && !comm->is_observed};
    drop_finding(&comm->diagnosis);
    struct finding *finding =
        suspects_request(&found.suspects, &found.snapshot, &options.stacks) ? malloc(sizeof *finding) : NULL;
    if (!finding || !(found.query = query_start(comm, &options, QUERY_USER, QUERY_SECONDS, handler, comm))) {
        free(finding);
        return false;
    }
    *finding = found;
    comm->diagnosis.finding = finding;
    return true;
}

static struct finding *take_finding(struct diag_comm *comm)
{
    struct finding *finding = comm->diagnosis.finding;
    comm->diagnosis.finding = NULL;
    finding->query = NULL; /* it has ended */
    return finding;
}

/* ---- Failures ---- */

static double time_allowed(tutti_status status)
{
    return status == TUTTI_ERR_LOST ? 0.4 : 1.2;
}

static void fail_now(struct timer *deadline)
{
    struct diag_comm *comm = container_of(deadline, struct diag_comm, diagnosis.deadline);
    char cause[ERROR_BYTES];
    comm->fail_everywhere(comm, comm->diagnosis.status, memcpy(cause, comm->note, sizeof cause));
    if (!comm->failure) { /* only its collectives have failed */
        stop(&comm->diagnosis);
        comm->diagnosis.status = TUTTI_OK;
        comm->diagnosis.is_reporter = false;
        set_note(comm, "");
    }
}

static bool wants_trace(const char *setting)
{
    return strcasecmp(setting, "none") != 0;
}

static void write_trace(const char *setting, const struct snapshot *snapshot, const char *cause, bool is_observed)
{
    char path[PATH_MAX];
    const char *folder = secure_getenv("TMPDIR");
    if (*setting)
        snprintf(path, sizeof path, "%s", setting);
    else
        snprintf(path, sizeof path, "%s/tutti-%u-%s.json", folder && *folder ? folder : "/tmp", geteuid(),
                 program_invocation_short_name);
    if (trace_write(snapshot, cause, path) == TUTTI_OK)
        log_line(LOG_WARN, "a communicator has %s; its ranks' last calls are in %s",
                 is_observed ? "a mismatch" : "failed", path);
    else
        log_line(LOG_WARN, "%s", tutti_last_error());
}

static void set_deadline(struct diag_comm *comm, double seconds)
{
    comm->diagnosis.due = clock_now() + seconds;
    timer_set(comm->team->engine, &comm->diagnosis.deadline, seconds, fail_now);
}

static void send_cause(struct diag_comm *comm, bool awaits_stacks)
{
    struct cause_message diagnosed = {comm->diagnosis.status, awaits_stacks, ""};
    text_append(diagnosed.cause, sizeof diagnosed.cause, "%s", comm->note);
    send_to_all(comm, NOBODY, CONTROL_CAUSE, &diagnosed, sizeof diagnosed);
}

/* A rank that fails may end the job, so the communicator fails only once the trace is written. A slow disk may make the
 * other ranks' deadlines fire first, so they are sent the cause before the write. */
static void report_failure(struct diag_comm *comm, struct finding *finding, const struct snapshot *stacks)
{
    struct engine *engine = comm->team->engine;
    uint32_t serial = comm->serial;
    bool is_observed = comm->is_observed;
    text_append_places(finding->text, &finding->suspects, stacks);
    set_note(comm, finding->text);
    if (wants_trace(engine->settings.trace)) {
        send_cause(comm, false);
        engine_unlock(engine);
        write_trace(engine->settings.trace, &finding->snapshot, finding->text, is_observed);
        engine_lock(engine);
    }
    if (diag_comm_find(engine, serial))
        fail_now(&comm->diagnosis.deadline);
    snapshot_free(&finding->snapshot);
}

static void on_failure_stacks(void *owner, struct snapshot *stacks)
{
    struct finding *finding = take_finding(owner);
    report_failure(owner, finding, stacks);
    free(finding);
    snapshot_free(stacks);
}

/* A rank of each side or, if the records match and only the sizes of blocks differ, the two that have found that. */
static void suspect_both_sides(struct finding *found, const struct diag_comm *comm, const struct rank_status *own,
                               const struct mismatch *mismatch)
{
    const struct diagnosis *diagnosis = &comm->diagnosis;
    found->suspects = mismatch->suspects;
    if (found->suspects.count || diagnosis->other_rank == NOBODY)
        return;
    suspect_of_collective(&found->suspects, snapshot_find(&found->snapshot, own, diagnosis->other_rank),
                          diagnosis->number);
    suspect_of_collective(&found->suspects, own, diagnosis->number);
}

static void query_failure(struct timer *timer);

static void on_failure_snapshot(void *owner, struct snapshot *snapshot)
{
    struct diag_comm *comm = owner;
    struct diagnosis *diagnosis = &comm->diagnosis;
    const struct rank_status *own = find_own(snapshot, comm);
    struct mismatch mismatch = {diagnosis->number};
    struct finding found = {.is_failure = true, *snapshot};
    diagnosis->query = NULL;
    if (own && !comm->may_diverge && diagnose_mismatch(snapshot, own, &mismatch, found.text))
        diagnosis->status = TUTTI_ERR_MISMATCH;
    if (own && !comm->may_diverge && diagnosis->status == TUTTI_ERR_MISMATCH)
        suspect_both_sides(&found, comm, own, &mismatch);
    else if (own && diagnosis->status == TUTTI_ERR_TIMEOUT && status_wait(own))
        found.suspects = diagnose_stall(snapshot, own, found.text).suspects;
    if (*found.text)
        set_note(comm, found.text);
    memcpy(found.text, comm->note, sizeof found.text);

    if (mismatch.has_missing_rank && clock_now() < diagnosis->started_at + missing_rank_seconds) {
        timer_set(comm->team->engine, &diagnosis->timer, retry_seconds, query_failure);
        snapshot_free(snapshot);
    } else if (ask_for_stacks(comm, found, on_failure_stacks)) {
        set_deadline(comm, stacks_allowed_seconds);
        send_cause(comm, true);
    } else {
        report_failure(comm, &found, &(struct snapshot){0});
    }
}

/* Starts the query that explains a failure, unless another rank's query may still be under way. */
static void query_failure(struct timer *timer)
{
    struct diag_comm *comm = container_of(timer, struct diag_comm, diagnosis.timer);
    struct diagnosis *diagnosis = &comm->diagnosis;
    double timeout = diagnosis->status == TUTTI_ERR_LOST ? 0.15 : 0.3;
    double others_time = diagnosis->queried_at[QUERY_FAILURE] + timeout + 0.2 - clock_now();
    if (!diagnosis->is_reporter && others_time > 0) {
        timer_set(timer->engine, timer, others_time + start_delay(comm), query_failure);
        return;
    }
    diagnosis->is_reporter = true;
    start_query(comm, QUERY_FAILURE, timeout, on_failure_snapshot);
}

/* A better cause replaces the text, but does not restart the deadline. */
static void set_cause(struct diag_comm *comm, tutti_status status, const char *cause)
{
    if (comm->diagnosis.status == TUTTI_OK) {
        comm->diagnosis.started_at = clock_now();
        set_deadline(comm, time_allowed(status));
    }
    comm->diagnosis.status = status;
    set_note(comm, cause);
}

static void explain(struct diag_comm *comm, tutti_status status, const char *cause, uint64_t number, int other_rank)
{
    struct diagnosis *diagnosis = &comm->diagnosis;
    if (comm->failure)
        return;
    if (diagnosis->status == TUTTI_OK) {
        set_cause(comm, status, cause);
        diagnosis->number = number;
        diagnosis->other_rank = other_rank;
        timer_set(comm->team->engine, &diagnosis->timer, start_delay(comm), query_failure);
    } else if (clock_now() > diagnosis->due + 0.1) {
        fail_now(&diagnosis->deadline); /* the service thread has missed the deadline */
    }
}

void diag_explain(struct diag_comm *comm, tutti_status status, const char *cause, bool is_certain)
{
    if (is_certain && comm->diagnosis.status == TUTTI_OK && !wants_trace(comm->team->engine->settings.trace))
        comm->fail_everywhere(comm, status, cause);
    else
        explain(comm, status, cause, 0, NOBODY);
}

void diag_explain_mismatch(struct diag_comm *comm, const struct call *call, int rank)
{
    const struct team *team = comm->team;
    char *cause = TEXT("%s: %s and %s differ in ", OPERATION_TEXT(comm, CALL_BARRIER), MEMBER_TEXT(team, rank),
                       MEMBER_TEXT(team, team->rank));
    if (call && call_has_private_sizes(call) && (call->kind != CALL_GATHER || call->root == team->rank))
        text_append(cause, ERROR_BYTES, "the size of a block: %s expects %zu %s", TEAM_RANK_TEXT(team, team->rank),
                    block_bytes(&call->recv, rank) / tutti_type_size(call->type), tutti_type_name(call->type));
    else
        text_append(cause, ERROR_BYTES, "the operation, count, type, operator or root, here or in an earlier call");
    explain(comm, TUTTI_ERR_MISMATCH, cause, comm->recorder.collectives.started, rank);
}

/* Two mismatched calls may exchange no message, so their signatures are never compared. If `rank` is so far ahead that
 * it has overwritten the record, it has sent all its data for the call, so a long wait for it is a mismatch too. */
void diag_compare(struct diag_comm *comm, int rank, uint64_t number, uint64_t hash)
{
    struct wait waits[WAIT_KINDS];
    uint64_t own = recorder_hash(&comm->recorder, number);
    waits_read(comm, waits);
    bool is_overrun = waits[WAIT_COLLECTIVE].awaited == rank && waits[WAIT_COLLECTIVE].seconds >= overrun_seconds;
    if (own > HASH_OVERWRITTEN && number > load_acquire(&comm->recorder.finished) &&
        (hash == HASH_OVERWRITTEN ? is_overrun : hash != HASH_NOT_CALLED && hash != own))
        diag_explain_mismatch(comm, NULL, rank);
}

/* No report is needed after a synchronizing collective, which has checked all calls so far against every rank. Of the
 * other ranks, the root of the last call is the likeliest to need the report, so it is exempt from the limit. */
void diag_send_final_report(struct diag_comm *comm)
{
    const struct team *team = comm->team;
    if (!comm->recorder.collectives.started || recorder_is_synchronizing(&comm->recorder, UINT64_MAX, team->rank))
        return;
    struct report *report =
        report_create(team->engine, &(struct report_options){comm->id, .depth = 16, .is_subject_alone = true});
    const struct call_record *last = report ? status_collective(report->ranks, report->ranks->started) : NULL;
    for (int i = 1, sent = 0; last && i < team->size; i++) {
        int rank = (team->rank + i) % team->size;
        if (sent < MAX_FINAL_REPORTS || rank == last->rank)
            sent += send_if_connected(comm, rank, CONTROL_FINAL_REPORT, report, report->bytes);
    }
    free(report);
}

/* ---- Stalls ---- */

/* Tells the other waiting ranks that the stall is logged. A later query may reach them without reaching this rank. */
static void mark_logged(struct diag_comm *comm, const struct snapshot *snapshot, enum wait_kind kind,
                        enum severity severity)
{
    struct stall_logged logged = {kind, severity};
    comm->waits[kind].wait.reported = severity;
    snapshot_for_each(other, snapshot)
        if (other->comm_id == comm->id && other->size == comm->team->size && other->waits[kind].seconds > 0)
            send_if_connected(comm, other->rank, CONTROL_STALL_LOGGED, &logged, sizeof logged);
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
    struct finding *finding = take_finding(owner);
    log_stall(finding, stacks);
    free(finding);
    snapshot_free(stacks);
}

static void on_stall_snapshot(void *owner, struct snapshot *snapshot)
{
    struct diag_comm *comm = owner;
    struct diagnosis *diagnosis = &comm->diagnosis;
    const struct rank_status *own = find_own(snapshot, comm);
    struct mismatch mismatch = {0};
    char text[ERROR_BYTES] = "";
    bool defers = false;
    diagnosis->query = NULL;
    if (own && !comm->failure && !comm->may_diverge && diagnose_mismatch(snapshot, own, &mismatch, text)) {
        explain(comm, TUTTI_ERR_MISMATCH, text, mismatch.number, NOBODY);
    } else if (own && status_wait(own) && comm->team->engine->settings.stall > 0) {
        enum wait_kind kind = (enum wait_kind)(status_wait(own) - own->waits);
        struct stall stall = diagnose_stall(snapshot, own, text);
        /* With devices no cycle is certain: the call that would end it may still be queued on a stream. */
        bool is_due = diagnosis->purpose == QUERY_STALL || (stall.severity == SEVERITY_CERTAIN && !comm->has_devices);
        if (is_due && stall.severity > stall.reported && wait_is_current(comm, kind, clock_now()) &&
            !(defers = defer_to_other_queries(comm, snapshot))) {
            /* A cycle names the same ranks when it becomes certain, so it is logged only once. */
            mark_logged(comm, snapshot, kind, stall.is_cycle ? SEVERITY_CERTAIN : stall.severity);
            struct finding found = {.snapshot = *snapshot, stall.suspects};
            memcpy(found.text, text, sizeof text);
            *snapshot = (struct snapshot){0};
            if (diagnosis->finding || !ask_for_stacks(comm, found, on_stall_stacks))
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
    double seconds = wait->seconds - start_delay(comm), start = now - wait->seconds;
    if (diagnosis->query || (diagnosis->status != TUTTI_OK && !comm->failure) || now < diagnosis->quiet_until ||
        now < engine->diag->last_stall_query + (double)engine->diag->comm_count * rest_per_comm)
        return;
    if (engine->settings.stall > 0 && seconds >= engine->settings.stall && diagnosis->queried_at[QUERY_STALL] < start)
        start_query(comm, QUERY_STALL, stall_timeout, on_stall_snapshot);
    else if (seconds >= deadlock_seconds && diagnosis->queried_at[QUERY_DEADLOCK] < start + 1)
        start_query(comm, QUERY_DEADLOCK, stall_timeout, on_stall_snapshot);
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

/* ---- Control messages ---- */

/* Another rank's query has arrived. A stall may span communicators, so a stall query delays those of all of them. */
static void yield_to(struct engine *engine, const struct query_origin *origin)
{
    double now = clock_now();
    bool is_failure = origin->purpose == QUERY_FAILURE;
    if (!is_failure)
        note_recent_query(engine->diag->recent, origin->subject, now);
    list_for_each(struct diag_comm, comm, &engine->diag->comms, in_all) {
        struct diagnosis *diagnosis = &comm->diagnosis;
        bool is_subject = comm->id == origin->subject;
        bool yields = is_subject ? origin->rank < comm->team->rank : origin->subject < comm->id;
        if (is_failure && !is_subject)
            continue;
        if (diagnosis->query && yields && is_failure == (diagnosis->purpose == QUERY_FAILURE)) {
            cancel_query(diagnosis);
            diagnosis->queried_at[diagnosis->purpose] = 0;
        }
        if (is_failure && yields)
            diagnosis->is_reporter = false;
        if (!is_failure)
            diagnosis->quiet_until = fmax(diagnosis->quiet_until, now + quiet_seconds);
        if (is_subject)
            diagnosis->queried_at[origin->purpose] = now;
    }
}

static void keep_final_report(struct diag_comm *comm, struct report *report)
{
    const struct rank_status *status = report && report->rank_count ? report->ranks : NULL;
    if (status && status->comm_id == comm->id && status->size == comm->team->size &&
        !comm->members[status->rank].final_report)
        comm->members[status->rank].final_report = report;
    else
        free(report);
}

void diag_receive(struct diag_comm *comm, const struct control_message *message, int sender)
{
    const struct cause_message *diagnosed = (const void *)message->data;
    const struct stall_logged *logged = (const void *)message->data;
    struct query_origin origin;
    if (message->kind == CONTROL_FINAL_REPORT) {
        keep_final_report(comm, report_parse(message->data, message->bytes));
    } else if (message->kind == CONTROL_STALL_LOGGED) {
        if (message->bytes == sizeof *logged && logged->kind < WAIT_KINDS && logged->severity <= SEVERITY_CERTAIN)
            comm->waits[logged->kind].wait.reported = (enum severity)logged->severity;
    } else if (message->kind == CONTROL_CAUSE) {
        if (message->bytes != sizeof *diagnosed || !is_error(diagnosed->status) || comm->failure)
            return;
        send_to_all(comm, sender, CONTROL_CAUSE, diagnosed, sizeof *diagnosed);
        cancel_query(&comm->diagnosis);
        timer_cancel(&comm->diagnosis.timer);
        set_cause(comm, (tutti_status)diagnosed->status, diagnosed->cause);
        if (diagnosed->awaits_stacks)
            set_deadline(comm, stacks_allowed_seconds);
    } else if (query_receive(comm, message, sender, &origin) && (unsigned)origin.purpose < QUERY_USER) {
        yield_to(comm->team->engine, &origin);
    }
}

/* ---- A communicator's life ---- */

void diag_comm_open(struct diag_comm *comm)
{
    struct diag *diag = comm->team->engine->diag;
    list_append(&diag->comms, &comm->in_all);
    comm->serial = diag->last_serial = diag->last_serial % UINT32_MAX + 1;
    comm->recovery.faults_at_open = diag->faults;
    comm->thread = thread_id();
    diag->comm_count++;
}

void diag_note_creation(struct diag_comm *comm, const char *awaited)
{
    if (comm->diagnosis.status == TUTTI_OK)
        set_note(comm, awaited);
}

void diag_note_failure(struct diag_comm *comm, tutti_status status, const char *cause)
{
    stop(&comm->diagnosis);
    set_note(comm, cause);
    if (!list_is_empty(&comm->in_all))
        recovery_note_failure(comm);
    comm->failure = status;
    comm->waits[WAIT_COLLECTIVE].waiter = comm->waits[WAIT_MESSAGE].waiter = NULL;
}

void diag_comm_close(struct diag_comm *comm)
{
    stop(&comm->diagnosis);
    query_end_batches(comm);
    recovery_review(comm);
    counters_end_comm(comm);
    list_remove(&comm->in_all);
    comm->team->engine->diag->comm_count--;
}

void diag_comm_free(struct diag_comm *comm)
{
    for (int rank = 0; comm->members && rank < comm->team->size; rank++)
        free(comm->members[rank].final_report);
    free(comm->members);
}

tutti_status diag_open(struct engine *engine)
{
    if (!(engine->diag = calloc(1, sizeof(struct diag))))
        return fail(TUTTI_ERR_MEMORY, "out of memory");
    LISTS_INIT(&engine->diag->comms, &engine->diag->queries, &engine->diag->batches);
    return monitor_open(engine);
}

void diag_close(struct engine *engine)
{
    monitor_close(engine);
    stack_reader_close(engine);
    counters_end_links(engine);
    free(engine->diag);
}
