/* Many ranks notice one fault at once, but one survey is enough. The low ranks start first, a rank that is asked holds
 * back, and of two surveys that cross, the higher rank's gives way. */
#include "base/settings.h"
#include "comm/failure.h"
#include "comm/inquiry/survey.h"
#include "link/peer.h"
#include "watch/diagnosis.h"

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

/* The last two communicators whose surveys of stalls have begun in this process or reached it, the later first. */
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

uint64_t inquests_find_rival(uint64_t subject)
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

static const struct post *own_post(const struct picture *picture, const tutti_comm *comm)
{
    return picture_find(picture, &(struct post){comm->identity, .size = comm->team.size}, comm->team.rank);
}

static void cancel_survey(struct inquest *inquest)
{
    survey_cancel(inquest->survey);
    inquest->survey = NULL;
}

static void start_survey(tutti_comm *comm, enum survey_purpose purpose, double patience, survey_handler *handler)
{
    struct inquest *inquest = &comm->inquest;
    struct query query = {.around = inquest->number, .depth = JOURNAL_DEPTH, .most_posts = 8};
    cancel_survey(inquest);
    inquest->surveyed[inquest->purpose = purpose] = clock_now();
    if (purpose != SURVEY_FAILURE)
        note_passer(comm->identity);
    inquest->survey = survey_start(comm, &query, purpose, patience, handler, comm);
}

/* ---- Failures ---- */

static void adjourn(struct timer *timer)
{
    tutti_comm *comm = container_of(timer, tutti_comm, inquest.deadline);
    char cause[ERROR_BYTES];
    comm_fail_everywhere(comm, comm->inquest.status, memcpy(cause, comm->cause, sizeof cause));
}

/* Lets go of the lock, since a disk may take its time. The ranks hear of the failure afterward, or they would exit. */
static void record(const struct picture *picture, const char *verdict)
{
    char path[PATH_MAX];
    const char *folder = secure_getenv("TMPDIR");
    if (*settings.trace)
        snprintf(path, sizeof path, "%s", settings.trace);
    else
        snprintf(path, sizeof path, "%s/tutti-%u-%s.json", folder && *folder ? folder : "/tmp", geteuid(),
                 program_invocation_short_name);
    engine_unlock();
    if (trace_write(picture, verdict, path) == TUTTI_OK)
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
    struct finding finding = {comm->inquest.status, ""};
    text_append(finding.cause, sizeof finding.cause, "%s", comm->cause);
    for (int rank = 0; rank < team->size; rank++)
        if (rank != team->rank && team->members[rank].address.peer->link && !comm_has_lost_touch(comm, rank))
            link_notify(&team->mailbox, team->members[rank].address, NOTICE_FINDING, &finding, sizeof finding);
}

void inquest_take_finding(tutti_comm *comm, const struct notice *notice)
{
    struct inquest *inquest = &comm->inquest;
    const struct finding *finding = (const void *)notice->data;
    if (notice->bytes != sizeof *finding || finding->status <= TUTTI_PENDING || finding->status > TUTTI_ERR_CANCELLED ||
        comm_has_failed(comm))
        return;
    if (inquest->status == TUTTI_OK) {
        inquest->opened = clock_now();
        timer_set(&inquest->deadline, time_allowed((tutti_status)finding->status), adjourn);
    }
    cancel_survey(inquest);
    timer_cancel(&inquest->timer);
    inquest->status = (tutti_status)finding->status;
    snprintf(comm->cause, sizeof comm->cause, "%.*s", ERROR_BYTES - 1, finding->cause);
    text_sanitize(comm->cause);
}

static void convene(struct timer *timer);

static void on_evidence(void *owner, struct picture *picture)
{
    tutti_comm *comm = owner;
    struct inquest *inquest = &comm->inquest;
    const struct post *own = own_post(picture, comm);
    struct mismatch mismatch = {inquest->number};
    char cause[ERROR_BYTES] = "";
    inquest->survey = NULL;
    if (own && diagnose_mismatch(picture, own, &mismatch, cause))
        inquest->status = TUTTI_ERR_MISMATCH;
    else if (own && inquest->status == TUTTI_ERR_TIMEOUT && post_wait(own))
        diagnose_stall(picture, own, cause);
    if (*cause)
        memcpy(comm->cause, cause, sizeof cause);

    uint32_t serial = comm->serial;
    if (mismatch.has_latecomer && clock_now() < inquest->opened + latecomer_seconds) {
        timer_set(&inquest->timer, retry_seconds, convene);
    } else {
        if (wants_trace()) {
            share_finding(comm);
            record(picture, memcpy(cause, comm->cause, sizeof cause));
        }
        if (comm_find(serial))
            adjourn(&inquest->deadline);
    }
    picture_free(picture);
}

static void convene(struct timer *timer)
{
    tutti_comm *comm = container_of(timer, tutti_comm, inquest.timer);
    struct inquest *inquest = &comm->inquest;
    double patience = patience_with(inquest->status);
    double others_time = inquest->surveyed[SURVEY_FAILURE] + patience + 0.2 - clock_now();
    if (!inquest->is_chair && others_time > 0) {
        timer_set(timer, others_time + turn_of(comm), convene);
        return;
    }
    inquest->is_chair = true;
    start_survey(comm, SURVEY_FAILURE, patience, on_evidence);
}

static void open_about(tutti_comm *comm, tutti_status status, const char *cause, uint64_t number)
{
    struct inquest *inquest = &comm->inquest;
    if (comm_has_failed(comm))
        return;
    if (inquest->status != TUTTI_OK) {
        if (clock_now() > inquest->opened + time_allowed(inquest->status) + 0.1)
            adjourn(&inquest->deadline); /* the service thread is held up */
        return;
    }
    snprintf(comm->cause, sizeof comm->cause, "%s", cause);
    text_sanitize(comm->cause);
    inquest->status = status;
    inquest->number = number;
    inquest->opened = clock_now();
    timer_set(&inquest->timer, turn_of(comm), convene);
    timer_set(&inquest->deadline, time_allowed(status), adjourn);
    if (status == TUTTI_ERR_LOST && comm->lost_since && !wants_trace())
        adjourn(&inquest->deadline);
}

void inquest_open(tutti_comm *comm, tutti_status status, const char *cause)
{
    open_about(comm, status, cause, status == TUTTI_ERR_MISMATCH ? comm->journal.collectives.started : 0);
}

void inquest_close(tutti_comm *comm)
{
    cancel_survey(&comm->inquest);
    timer_cancel(&comm->inquest.timer);
    timer_cancel(&comm->inquest.deadline);
}

/* ---- Stalls ---- */

static bool goes_on(const tutti_comm *comm, enum wait_kind kind, double now)
{
    const struct held_wait *held = &comm->inquest.waits[kind];
    return held->waiter && now < held->noted + stale_seconds &&
           (kind != WAIT_COLLECTIVE || held->number > load_acquire(&comm->journal.finished));
}

bool inquest_read_waits(const tutti_comm *comm, struct wait waits[WAIT_KINDS])
{
    double now = clock_now();
    bool has_any = false;
    memset(waits, 0, WAIT_KINDS * sizeof *waits);
    for (int kind = 0; kind < WAIT_KINDS; kind++) {
        const struct held_wait *held = &comm->inquest.waits[kind];
        if (!goes_on(comm, (enum wait_kind)kind, now))
            continue;
        waits[kind] = held->wait;
        waits[kind].seconds += now - held->noted;
        if (held->wait.awaited != NOBODY)
            waits[kind].who = who_of(&comm->team.members[held->wait.awaited].address.peer->card);
        has_any = true;
    }
    return has_any;
}

struct logged {
    uint32_t kind, gravity;
};

/* Tells the others that wait, since a survey of another communicator may reach them and not this rank. */
static void mark_logged(tutti_comm *comm, const struct picture *picture, enum wait_kind kind, enum gravity gravity)
{
    const struct team *team = &comm->team;
    comm->inquest.waits[kind].wait.reported = gravity;
    picture_for_each(post, picture)
        if (post->identity == comm->identity && post->size == team->size && post->rank != team->rank &&
            post->waits[kind].seconds > 0 && team->members[post->rank].address.peer->link)
            link_notify(&team->mailbox, team->members[post->rank].address, NOTICE_LOGGED,
                        &(struct logged){kind, gravity}, sizeof(struct logged));
}

void inquest_take_logged(tutti_comm *comm, const struct notice *notice)
{
    const struct logged *logged = (const void *)notice->data;
    if (notice->bytes == sizeof *logged && logged->kind < WAIT_KINDS && logged->gravity <= GRAVITY_CERTAIN)
        comm->inquest.waits[logged->kind].wait.reported = (enum gravity)logged->gravity;
}

/* Two surveys of one stall need not ask each other's process, but both ask those in the stall, and there the later
 * learns of the earlier. It looks again once that has had its time. So does one that has outlasted its own hush. */
static bool defer_to_rivals(tutti_comm *comm, const struct picture *picture)
{
    struct inquest *inquest = &comm->inquest;
    double now = clock_now();
    int turns = now > inquest->surveyed[inquest->purpose] + hush_seconds;
    for (size_t i = 0; i < picture->count && turns < 2; i++)
        if (picture->reports[i]->rival)
            turns = picture->reports[i]->rival < comm->identity ? 2 : 1; /* each may have learned of the other */
    if (!turns || inquest->deferrals == MOST_DEFERRALS)
        return false;
    inquest->surveyed[inquest->purpose] = 0;
    inquest->hushed_until = now + turns * hush_seconds;
    return true;
}

static void on_stall(void *owner, struct picture *picture)
{
    tutti_comm *comm = owner;
    struct inquest *inquest = &comm->inquest;
    const struct post *own = own_post(picture, comm);
    struct mismatch mismatch = {0};
    char text[ERROR_BYTES] = "";
    bool defers = false;
    inquest->survey = NULL;
    if (own && !comm_has_failed(comm) && diagnose_mismatch(picture, own, &mismatch, text)) {
        open_about(comm, TUTTI_ERR_MISMATCH, text, mismatch.number);
    } else if (own && post_wait(own) && settings.stall > 0) {
        enum wait_kind kind = (enum wait_kind)(post_wait(own) - own->waits);
        struct stall stall = diagnose_stall(picture, own, text);
        /* With devices, what would end a cycle may still be on its way through a stream. */
        bool is_due = inquest->purpose == SURVEY_STALL || (stall.gravity == GRAVITY_CERTAIN && !comm->relay);
        if (is_due && stall.gravity > stall.reported && goes_on(comm, kind, clock_now()) &&
            !(defers = defer_to_rivals(comm, picture))) {
            log_line(LOG_WARN, "%s", text);
            /* A cycle reads the same when it has become certain. */
            mark_logged(comm, picture, kind, stall.is_cycle ? GRAVITY_CERTAIN : stall.gravity);
        }
    }
    inquest->deferrals = defers ? inquest->deferrals + 1 : 0;
    picture_free(picture);
}

/* A survey that came in the wait's first moments has told nothing of it. */
static void consider_survey(tutti_comm *comm, const struct wait *wait, double now)
{
    struct inquest *inquest = &comm->inquest;
    double seconds = wait->seconds - turn_of(comm), start = now - wait->seconds;
    if (inquest->survey || (inquest->status != TUTTI_OK && !comm_has_failed(comm)) || now < inquest->hushed_until)
        return;
    if (settings.stall > 0 && seconds >= settings.stall && inquest->surveyed[SURVEY_STALL] < start)
        start_survey(comm, SURVEY_STALL, stall_patience, on_stall);
    else if (seconds >= first_look_seconds && inquest->surveyed[SURVEY_FIRST_LOOK] < start + stale_seconds)
        start_survey(comm, SURVEY_FIRST_LOOK, stall_patience, on_stall);
}

void inquest_note_wait(tutti_comm *comm, enum wait_kind kind, const void *waiter, const struct wait *wait)
{
    struct held_wait *held = &comm->inquest.waits[kind];
    double now = clock_now();
    bool has_one = goes_on(comm, kind, now);
    if (has_one && held->waiter != waiter && held->wait.seconds >= wait->seconds)
        return;
    enum gravity reported = has_one && wait->seconds >= held->wait.seconds ? held->wait.reported : GRAVITY_NONE;
    *held = (struct held_wait){*wait, wait->seconds > 0 ? waiter : NULL, comm->journal.collectives.started, now};
    held->wait.reported = reported;
    if (comm->is_made && comm->standings)
        consider_survey(comm, wait, now);
}

void inquest_forget_wait(tutti_comm *comm, enum wait_kind kind, const void *waiter)
{
    if (comm->inquest.waits[kind].waiter == waiter)
        comm->inquest.waits[kind].waiter = NULL;
}

/* A stall may run through several communicators, so its survey also hushes the others that it passes. */
void inquests_note_survey(uint64_t subject, int asker, enum survey_purpose purpose)
{
    double now = clock_now();
    if (purpose < SURVEY_FAILURE)
        note_passer(subject);
    list_for_each(tutti_comm, comm, &all_comms, in_all) {
        struct inquest *inquest = &comm->inquest;
        bool is_subject = comm->identity == subject, is_failure = purpose == SURVEY_FAILURE;
        bool gives_way = is_subject ? asker < comm->team.rank : subject < comm->identity;
        if (purpose >= SURVEY_CURIOSITY || (is_failure && !is_subject))
            continue;
        if (inquest->survey && gives_way && is_failure == (inquest->purpose == SURVEY_FAILURE)) {
            cancel_survey(inquest);
            inquest->surveyed[inquest->purpose] = 0;
        }
        if (is_failure && gives_way)
            inquest->is_chair = false;
        if (!is_failure)
            inquest->hushed_until = fmax(inquest->hushed_until, now + hush_seconds);
        if (is_subject)
            inquest->surveyed[purpose] = now;
    }
}
