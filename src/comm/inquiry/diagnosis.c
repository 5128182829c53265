/* Many ranks control message one fault at once, but one status query is enough. The low ranks start first, a rank that
 * is asked holds back, and of two status queries that cross, the higher rank's gives way. */
#include "base/settings.h"
#include "comm/fault.h"
#include "comm/inquiry/query.h"
#include "diag/explain.h"
#include "link/peer.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const double stale_seconds = 1;        /* after which a wait that nobody has noted is taken to be over */
static const double first_look_seconds = 1.5; /* when a wait is checked for what cannot end by itself */
static const double stall_patience = 0.5, hush_seconds = 0.6;
static const double latecomer_seconds = 0.6, retry_seconds = 0.03; /* it takes all ranks to tell which is the odd one */

enum { MOST_DEFERRALS = 3 };

/* The last two communicators whose status queries of stalls have begun in this process or reached it, the later first.
 */
static struct passer {
    uint64_t subject;
    double until;
} passers[2];

static void note_passer(uint64_t subject)
{
    if (passers[0].subject != subject)
        passers[1] = passers[0];
    passers[0] = (struct passer){subject, clock_now() + hush_seconds};
}

uint64_t diagnoses_find_rival(uint64_t subject)
{
    const struct passer *other = &passers[passers[0].subject == subject];
    return clock_now() < other->until ? other->subject : 0;
}

static double patience_with(tutti_status status)
{
    return status == TUTTI_ERR_LOST ? 0.15 : 0.3;
}

static double time_allowed(tutti_status status)
{
    return status == TUTTI_ERR_LOST ? 0.4 : 1.2;
}

/* The head start that the low ranks get. */
static double turn_of(const tutti_comm *comm)
{
    return fmin((comm->team.rank >> 3) * 1e-3, 0.2);
}

static const struct rank_status *own_status(const struct snapshot *snapshot, const tutti_comm *comm)
{
    return snapshot_find(snapshot, &(struct rank_status){comm->comm_id, .size = comm->team.size}, comm->team.rank);
}

static void cancel_query(struct diagnosis *diagnosis)
{
    query_cancel(diagnosis->query);
    diagnosis->query = NULL;
}

static void start_query(tutti_comm *comm, enum query_purpose purpose, double timeout, query_handler *handler)
{
    struct diagnosis *diagnosis = &comm->diagnosis;
    struct report_options options = {.around = diagnosis->number, .depth = RECORDER_DEPTH, .max_idle_comms = 8};
    cancel_query(diagnosis);
    diagnosis->surveyed[diagnosis->purpose = purpose] = clock_now();
    if (purpose != QUERY_FAILURE)
        note_passer(comm->comm_id);
    diagnosis->query = query_start(comm, &options, purpose, timeout, handler, comm);
}

/* ---- Failures ---- */

static void adjourn(struct timer *timer)
{
    tutti_comm *comm = container_of(timer, tutti_comm, diagnosis.deadline);
    char cause[ERROR_BYTES];
    comm_fail_everywhere(comm, comm->diagnosis.status, memcpy(cause, comm->cause, sizeof cause));
}

/* Lets go of the lock, since a disk may take its time. The ranks hear of the failure afterward, or they would exit. */
static void record(const struct snapshot *snapshot, const char *verdict)
{
    char path[PATH_MAX];
    const char *folder = secure_getenv("TMPDIR");
    if (*settings.trace)
        snprintf(path, sizeof path, "%s", settings.trace);
    else
        snprintf(path, sizeof path, "%s/tutti-%u-%s.json", folder && *folder ? folder : "/tmp", geteuid(),
                 program_invocation_short_name);
    engine_unlock();
    if (trace_write(snapshot, verdict, path) == TUTTI_OK)
        log_line(LOG_WARN, "a communicator has failed; its ranks' last calls are in %s", path);
    else
        log_line(LOG_WARN, "%s", tutti_last_error());
    engine_lock();
}

static bool wants_trace(void)
{
    return strcasecmp(settings.trace, "none") != 0;
}

struct finding {
    int32_t status;
    char cause[ERROR_BYTES];
};

/* Goes out before the trace is written, in case the disk outlasts the others' deadlines. */
static void share_finding(const tutti_comm *comm)
{
    const struct team *team = &comm->team;
    struct finding finding = {comm->diagnosis.status, ""};
    text_append(finding.cause, sizeof finding.cause, "%s", comm->cause);
    for (int rank = 0; rank < team->size; rank++)
        if (rank != team->rank && team->members[rank].address.peer->link && !comm_has_lost_touch(comm, rank))
            link_send_control(&team->mailbox, team->members[rank].address, CONTROL_FINDING, &finding, sizeof finding);
}

void diagnosis_take_finding(tutti_comm *comm, const struct control_message *control)
{
    struct diagnosis *diagnosis = &comm->diagnosis;
    const struct finding *finding = (const void *)control->data;
    if (control->bytes != sizeof *finding || finding->status <= TUTTI_PENDING ||
        finding->status > TUTTI_ERR_CANCELLED || comm_has_failed(comm))
        return;
    if (diagnosis->status == TUTTI_OK) {
        diagnosis->opened = clock_now();
        timer_set(&diagnosis->deadline, time_allowed((tutti_status)finding->status), adjourn);
    }
    cancel_query(diagnosis);
    timer_cancel(&diagnosis->timer);
    diagnosis->status = (tutti_status)finding->status;
    snprintf(comm->cause, sizeof comm->cause, "%.*s", ERROR_BYTES - 1, finding->cause);
    text_sanitize(comm->cause);
}

static void convene(struct timer *timer);

static void on_evidence(void *owner, struct snapshot *snapshot)
{
    tutti_comm *comm = owner;
    struct diagnosis *diagnosis = &comm->diagnosis;
    const struct rank_status *own = own_status(snapshot, comm);
    struct mismatch mismatch = {diagnosis->number};
    char cause[ERROR_BYTES] = "";
    diagnosis->query = NULL;
    if (own && diagnose_mismatch(snapshot, own, &mismatch, cause))
        diagnosis->status = TUTTI_ERR_MISMATCH;
    else if (own && diagnosis->status == TUTTI_ERR_TIMEOUT && status_wait(own))
        diagnose_stall(snapshot, own, cause);
    if (*cause)
        memcpy(comm->cause, cause, sizeof cause);

    uint32_t serial = comm->serial;
    if (mismatch.has_latecomer && clock_now() < diagnosis->opened + latecomer_seconds) {
        timer_set(&diagnosis->timer, retry_seconds, convene);
    } else {
        if (wants_trace()) {
            share_finding(comm);
            record(snapshot, memcpy(cause, comm->cause, sizeof cause));
        }
        if (comm_find(serial))
            adjourn(&diagnosis->deadline);
    }
    snapshot_free(snapshot);
}

static void convene(struct timer *timer)
{
    tutti_comm *comm = container_of(timer, tutti_comm, diagnosis.timer);
    struct diagnosis *diagnosis = &comm->diagnosis;
    double timeout = patience_with(diagnosis->status);
    double others_time = diagnosis->surveyed[QUERY_FAILURE] + timeout + 0.2 - clock_now();
    if (!diagnosis->is_chair && others_time > 0) {
        timer_set(timer, others_time + turn_of(comm), convene);
        return;
    }
    diagnosis->is_chair = true;
    start_query(comm, QUERY_FAILURE, timeout, on_evidence);
}

static void open_about(tutti_comm *comm, tutti_status status, const char *cause, uint64_t number)
{
    struct diagnosis *diagnosis = &comm->diagnosis;
    if (comm_has_failed(comm))
        return;
    if (diagnosis->status != TUTTI_OK) {
        if (clock_now() > diagnosis->opened + time_allowed(diagnosis->status) + 0.1)
            adjourn(&diagnosis->deadline); /* the service thread is held up */
        return;
    }
    snprintf(comm->cause, sizeof comm->cause, "%s", cause);
    text_sanitize(comm->cause);
    diagnosis->status = status;
    diagnosis->number = number;
    diagnosis->opened = clock_now();
    timer_set(&diagnosis->timer, turn_of(comm), convene);
    timer_set(&diagnosis->deadline, time_allowed(status), adjourn);
    if (status == TUTTI_ERR_LOST && comm->lost_since && !wants_trace())
        adjourn(&diagnosis->deadline);
}

void diagnosis_open(tutti_comm *comm, tutti_status status, const char *cause)
{
    open_about(comm, status, cause, status == TUTTI_ERR_MISMATCH ? comm->recorder.collectives.started : 0);
}

void diagnosis_close(tutti_comm *comm)
{
    cancel_query(&comm->diagnosis);
    timer_cancel(&comm->diagnosis.timer);
    timer_cancel(&comm->diagnosis.deadline);
}

/* ---- Stalls ---- */

static bool goes_on(const tutti_comm *comm, enum wait_kind kind, double now)
{
    const struct held_wait *held = &comm->diagnosis.waits[kind];
    return held->waiter && now < held->noted + stale_seconds &&
           (kind != WAIT_COLLECTIVE || held->number > load_acquire(&comm->recorder.finished));
}

bool diagnosis_read_waits(const tutti_comm *comm, struct wait waits[WAIT_KINDS])
{
    double now = clock_now();
    bool has_any = false;
    memset(waits, 0, WAIT_KINDS * sizeof *waits);
    for (int kind = 0; kind < WAIT_KINDS; kind++) {
        const struct held_wait *held = &comm->diagnosis.waits[kind];
        if (!goes_on(comm, (enum wait_kind)kind, now))
            continue;
        waits[kind] = held->wait;
        waits[kind].seconds += now - held->noted;
        if (held->wait.awaited != NOBODY)
            waits[kind].id = process_id_of(&comm->team.members[held->wait.awaited].address.peer->info);
        has_any = true;
    }
    return has_any;
}

struct logged {
    uint32_t kind, severity;
};

/* Tells the others that wait, since a status query of another communicator may reach them and not this rank. */
static void mark_logged(tutti_comm *comm, const struct snapshot *snapshot, enum wait_kind kind, enum severity severity)
{
    const struct team *team = &comm->team;
    comm->diagnosis.waits[kind].wait.reported = severity;
    snapshot_for_each(status, snapshot) if (status->comm_id == comm->comm_id && status->size == team->size &&
                                            status->rank != team->rank && status->waits[kind].seconds > 0 &&
                                            team->members[status->rank].address.peer->link)
        link_send_control(&team->mailbox, team->members[status->rank].address, CONTROL_LOGGED,
                          &(struct logged){kind, severity}, sizeof(struct logged));
}

void diagnosis_take_logged(tutti_comm *comm, const struct control_message *control)
{
    const struct logged *logged = (const void *)control->data;
    if (control->bytes == sizeof *logged && logged->kind < WAIT_KINDS && logged->severity <= SEVERITY_CERTAIN)
        comm->diagnosis.waits[logged->kind].wait.reported = (enum severity)logged->severity;
}

/* Two status queries of one stall need not ask each other's process, but both ask those in the stall, and there the
 * later learns of the earlier. It looks again once that has had its time. So does one that has outlasted its own hush.
 */
static bool defer_to_rivals(tutti_comm *comm, const struct snapshot *snapshot)
{
    struct diagnosis *diagnosis = &comm->diagnosis;
    double now = clock_now();
    int turns = now > diagnosis->surveyed[diagnosis->purpose] + hush_seconds;
    for (size_t i = 0; i < snapshot->count && turns < 2; i++)
        if (snapshot->reports[i]->other_query)
            turns = snapshot->reports[i]->other_query < comm->comm_id ? 2 : 1; /* each may have learned of the other */
    if (!turns || diagnosis->deferrals == MOST_DEFERRALS)
        return false;
    diagnosis->surveyed[diagnosis->purpose] = 0;
    diagnosis->hushed_until = now + turns * hush_seconds;
    return true;
}

static void on_stall(void *owner, struct snapshot *snapshot)
{
    tutti_comm *comm = owner;
    struct diagnosis *diagnosis = &comm->diagnosis;
    const struct rank_status *own = own_status(snapshot, comm);
    struct mismatch mismatch = {0};
    char text[ERROR_BYTES] = "";
    bool defers = false;
    diagnosis->query = NULL;
    if (own && !comm_has_failed(comm) && diagnose_mismatch(snapshot, own, &mismatch, text)) {
        open_about(comm, TUTTI_ERR_MISMATCH, text, mismatch.number);
    } else if (own && status_wait(own) && settings.stall > 0) {
        enum wait_kind kind = (enum wait_kind)(status_wait(own) - own->waits);
        struct stall stall = diagnose_stall(snapshot, own, text);
        /* With devices, what would end a cycle may still be on its way through a stream. */
        bool is_due = diagnosis->purpose == QUERY_STALL || (stall.severity == SEVERITY_CERTAIN && !comm->proxy);
        if (is_due && stall.severity > stall.reported && goes_on(comm, kind, clock_now()) &&
            !(defers = defer_to_rivals(comm, snapshot))) {
            log_line(LOG_WARN, "%s", text);
            /* A cycle reads the same when it has become certain. */
            mark_logged(comm, snapshot, kind, stall.is_cycle ? SEVERITY_CERTAIN : stall.severity);
        }
    }
    diagnosis->deferrals = defers ? diagnosis->deferrals + 1 : 0;
    snapshot_free(snapshot);
}

/* A status query that came in the wait's first moments has told nothing of it. */
static void consider_query(tutti_comm *comm, const struct wait *wait, double now)
{
    struct diagnosis *diagnosis = &comm->diagnosis;
    double seconds = wait->seconds - turn_of(comm), start = now - wait->seconds;
    if (diagnosis->query || (diagnosis->status != TUTTI_OK && !comm_has_failed(comm)) || now < diagnosis->hushed_until)
        return;
    if (settings.stall > 0 && seconds >= settings.stall && diagnosis->surveyed[QUERY_STALL] < start)
        start_query(comm, QUERY_STALL, stall_patience, on_stall);
    else if (seconds >= first_look_seconds && diagnosis->surveyed[QUERY_FIRST_LOOK] < start + stale_seconds)
        start_query(comm, QUERY_FIRST_LOOK, stall_patience, on_stall);
}

void diagnosis_note_wait(tutti_comm *comm, enum wait_kind kind, const void *waiter, const struct wait *wait)
{
    struct held_wait *held = &comm->diagnosis.waits[kind];
    double now = clock_now();
    bool has_one = goes_on(comm, kind, now);
    if (has_one && held->waiter != waiter && held->wait.seconds >= wait->seconds)
        return;
    enum severity reported = has_one && wait->seconds >= held->wait.seconds ? held->wait.reported : SEVERITY_NONE;
    *held = (struct held_wait){*wait, wait->seconds > 0 ? waiter : NULL, comm->recorder.collectives.started, now};
    held->wait.reported = reported;
    if (comm->is_made && comm->members)
        consider_query(comm, wait, now);
}

void diagnosis_forget_wait(tutti_comm *comm, enum wait_kind kind, const void *waiter)
{
    if (comm->diagnosis.waits[kind].waiter == waiter)
        comm->diagnosis.waits[kind].waiter = NULL;
}

/* A stall may run through several communicators, so its status query also hushes the others that it passes. */
void diagnoses_note_query(uint64_t subject, int asker, enum query_purpose purpose)
{
    double now = clock_now();
    if (purpose < QUERY_FAILURE)
        note_passer(subject);
    list_for_each(tutti_comm, comm, &all_comms, in_all) {
        struct diagnosis *diagnosis = &comm->diagnosis;
        bool is_subject = comm->comm_id == subject, is_failure = purpose == QUERY_FAILURE;
        bool gives_way = is_subject ? asker < comm->team.rank : subject < comm->comm_id;
        if (purpose >= QUERY_CURIOSITY || (is_failure && !is_subject))
            continue;
        if (diagnosis->query && gives_way && is_failure == (diagnosis->purpose == QUERY_FAILURE)) {
            cancel_query(diagnosis);
            diagnosis->surveyed[diagnosis->purpose] = 0;
        }
        if (is_failure && gives_way)
            diagnosis->is_chair = false;
        if (!is_failure)
            diagnosis->hushed_until = fmax(diagnosis->hushed_until, now + hush_seconds);
        if (is_subject)
            diagnosis->surveyed[purpose] = now;
    }
}
