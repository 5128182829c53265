/* A question travels along a route, from communicator to communicator, and its answer retraces it. Those on the way
 * keep nothing. Routes reach processes that the asker has never heard of, and spare it a connection to every rank. */
#include "comm/inquiry/survey.h"

#include "comm/failure.h"
#include "comm/inquiry/testimony.h"
#include "link/peer.h"

#include <stdlib.h>
#include <string.h>

enum {
    MOST_HOPS = 16,
    MOST_CALLS = 64,     /* new connections that a survey opens itself */
    MOST_STRANGERS = 64, /* processes outside the communicator */
    MOST_ACTS = 1 << 15, /* of one communicator, from all of its ranks together */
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
struct errand {
    uint64_t survey;
    struct query query;
    uint32_t target, purpose, is_gone;
    int32_t asker;
    struct way_back out, back;
};

struct target {
    struct who who;
    struct way_back route; /* empty until it is asked */
    int rank;
    const struct post *named_by; /* a stranger's: the post that waits for it */
    bool is_twin;                /* its process is the target's before it */
    bool is_settled, has_answered;
};

struct survey {
    struct list in_all;
    struct timer timer, alarm;
    struct errand errand;
    struct post subject; /* names the communicator, which may be destroyed meanwhile */
    double start, deadline;
    survey_handler *handler;
    void *owner;
    struct picture picture;
    size_t members, count;
    struct target targets[]; /* the members in the order of their processes, and then the strangers */
};

static struct list surveys;

/* ---- Errands ---- */

static void send_errand(tutti_comm *comm, int rank, enum notice_kind kind, const struct errand *errand,
                        const void *tail, size_t tail_bytes)
{
    size_t bytes = sizeof *errand + tail_bytes;
    struct errand *whole = bytes <= NOTICE_MAX_BYTES ? malloc(bytes) : NULL;
    if (!whole)
        return;
    *whole = *errand;
    if (tail_bytes)
        memcpy(whole + 1, tail, tail_bytes);
    link_notify(&comm->team.mailbox, comm->team.members[rank].address, kind, whole, bytes);
    free(whole);
}

/* The communicator that a hop is made on, or NULL if there can be no such hop. */
static tutti_comm *comm_of(struct hop hop, tutti_comm *arrived_on)
{
    tutti_comm *comm = hop.serial ? comm_find(hop.serial) : arrived_on;
    return comm && comm->standings && hop.rank >= 0 && hop.rank < comm->team.size ? comm : NULL;
}

static void send_back(struct errand *errand, const void *tail, size_t tail_bytes)
{
    struct hop hop = errand->back.hops[--errand->back.length];
    tutti_comm *comm = comm_of(hop, NULL);
    if (comm)
        send_errand(comm, hop.rank, NOTICE_REPORT, errand, tail, tail_bytes);
}

/* The asker may never have been connected to the ranks that have left. */
static void pass_on_last_words(tutti_comm *comm, int asker)
{
    for (int rank = 0; rank < comm->team.size; rank++) {
        const struct report *words = comm->standings[rank].last_words;
        if (words)
            link_notify(&comm->team.mailbox, comm->team.members[asker].address, NOTICE_LAST_WORDS, words, words->bytes);
    }
}

static void take_question(tutti_comm *comm, struct errand *errand, int sender)
{
    errand->back.hops[errand->back.length++] = (struct hop){comm->serial, sender};
    if (errand->back.length == errand->out.length) {
        struct report *report = report_create(&errand->query);
        inquests_note_survey(errand->query.subject, errand->asker, (enum survey_purpose)errand->purpose);
        if (errand->purpose == SURVEY_FAILURE && errand->out.length == 1)
            pass_on_last_words(comm, sender);
        if (report)
            send_back(errand, report, report->bytes);
        free(report);
        return;
    }
    struct hop next = errand->out.hops[errand->back.length];
    char fate[ERROR_BYTES] = "";
    if (!(comm = comm_of(next, comm)))
        return;
    if (comm_has_lost_touch(comm, next.rank)) {
        errand->is_gone = true;
        text_append_ending(fate, sizeof fate, comm, next.rank);
        send_back(errand, fate, strlen(fate));
    } else {
        send_errand(comm, next.rank, NOTICE_SURVEY, errand, NULL, 0);
    }
}

/* ---- Asking ---- */

static void ask(struct survey *survey, tutti_comm *comm, struct target *target)
{
    survey->errand.target = (uint32_t)(target - survey->targets);
    survey->errand.out = target->route;
    if ((comm = comm_of(target->route.hops[0], comm)))
        send_errand(comm, target->route.hops[0].rank, NOTICE_SURVEY, &survey->errand, NULL, 0);
}

static int by_process(const void *left, const void *right)
{
    const struct target *a = left, *b = right;
    return (a->who.process > b->who.process) - (a->who.process < b->who.process);
}

static bool is_target(const struct survey *survey, const struct who *who)
{
    for (size_t i = survey->members; i < survey->count; i++)
        if (survey->targets[i].who.process == who->process)
            return true;
    return bsearch(&(struct target){*who}, survey->targets, survey->members, sizeof *survey->targets, by_process);
}

static void follow_waits(struct survey *survey, const struct report *report, const struct way_back *route)
{
    for (const struct post *post = report->posts; post < report->posts + report->post_count; post++) {
        for (const struct wait *wait = post->waits; wait < post->waits + WAIT_KINDS; wait++) {
            if (wait->seconds == 0 || wait->awaited == NOBODY || route->length == MOST_HOPS ||
                survey->count == survey->members + MOST_STRANGERS || is_target(survey, &wait->who))
                continue;
            struct target *stranger = &survey->targets[survey->count++];
            *stranger = (struct target){wait->who, *route, wait->awaited, post};
            stranger->route.hops[stranger->route.length++] = (struct hop){post->serial, wait->awaited};
            ask(survey, NULL, stranger);
        }
    }
}

static void take_report(struct survey *survey, struct target *target, struct report *report)
{
    size_t count = survey->picture.count;
    picture_add(&survey->picture, report);
    if (survey->picture.count == count)
        return;
    target->is_settled = target->has_answered = true;
    follow_waits(survey, report, &target->route);
}

static void note_absence(struct survey *survey, struct target *target, enum presence presence, const char *note)
{
    struct post like = target->named_by ? *target->named_by : survey->subject;
    like.rank = target->rank;
    picture_add(&survey->picture, report_create_absent(&target->who, &like, presence, note));
    target->is_settled = true;
}

static void take_answer(const struct errand *errand, const char *tail, size_t tail_bytes)
{
    list_for_each(struct survey, survey, &surveys, in_all) {
        if (survey->errand.survey != errand->survey || errand->target >= survey->count ||
            survey->targets[errand->target].is_settled)
            continue;
        char fate[ERROR_BYTES] = "";
        if (errand->is_gone) {
            text_append(fate, sizeof fate, "%.*s", (int)min_size(tail_bytes, sizeof fate), tail);
            note_absence(survey, &survey->targets[errand->target], GONE, fate);
        } else {
            take_report(survey, &survey->targets[errand->target], report_accept(tail, tail_bytes));
        }
    }
}

void survey_take_notice(tutti_comm *comm, const struct notice *notice, int sender)
{
    struct errand errand;
    if (notice->bytes < sizeof errand)
        return;
    memcpy(&errand, notice->data, sizeof errand);
    const char *tail = notice->data + sizeof errand;
    if (errand.out.length > MOST_HOPS || errand.back.length >= errand.out.length)
        return;
    if (notice->kind == NOTICE_SURVEY)
        take_question(comm, &errand, sender);
    else if (errand.back.length)
        send_back(&errand, tail, notice->bytes - sizeof errand);
    else
        take_answer(&errand, tail, notice->bytes - sizeof errand);
}

/* The next member that has answered a direct question, going round from `*turn`; NULL if none has. */
static const struct target *next_relay(const struct survey *survey, size_t *turn)
{
    for (size_t looks = 0; looks < survey->members; looks++) {
        const struct target *relay = &survey->targets[(*turn)++ % survey->members];
        if (relay->has_answered && relay->route.length == 1)
            return relay;
    }
    return NULL;
}

/* Asks the far members through those that have answered, and repeats what a relay may since have learned more of. */
static void tick(struct timer *timer)
{
    struct survey *survey = container_of(timer, struct survey, timer);
    tutti_comm *comm = comm_find(survey->subject.serial);
    size_t turn = 0;
    timer_set(timer, clock_now() < survey->start + 2 * tick_seconds ? tick_seconds : 3 * tick_seconds, tick);
    for (struct target *target = survey->targets; comm && target < survey->targets + survey->count; target++) {
        if (target->is_settled || target->is_twin)
            continue;
        const struct target *relay = target->route.length ? NULL : next_relay(survey, &turn);
        if (relay)
            target->route = (struct way_back){2, {{0, relay->rank}, {0, target->rank}}};
        if (relay || target->route.length > 1)
            ask(survey, comm, target);
    }
    loop_kick();
}

static void end_in_time(struct timer *timer)
{
    (void)timer;
    loop_kick();
}

static void ask_members(struct survey *survey, tutti_comm *comm)
{
    int calls = 0;
    for (int rank = 0; rank < comm->team.size; rank++)
        survey->targets[rank] = (struct target){who_of(&comm->team.members[rank].address.peer->card), .rank = rank};
    qsort(survey->targets, survey->members, sizeof *survey->targets, by_process);
    for (struct target *target = survey->targets; target < survey->targets + survey->members; target++) {
        bool is_own = target->who.process == own_card.process;
        bool is_gone = comm_has_lost_touch(comm, target->rank);
        target->is_twin = target > survey->targets && by_process(target - 1, target) == 0 &&
                          !comm_has_lost_touch(comm, target[-1].rank);
        if (target->is_twin || is_gone)
            continue;
        if (is_own) {
            take_report(survey, target, report_create(&survey->errand.query));
        } else if (comm->team.members[target->rank].address.peer->link || calls++ < MOST_CALLS) {
            target->route = (struct way_back){1, {{0, target->rank}}};
            ask(survey, comm, target);
        }
    }
}

struct survey *survey_start(tutti_comm *comm, const struct query *query, enum survey_purpose purpose, double patience,
                            survey_handler *handler, void *owner)
{
    size_t members = (size_t)comm->team.size;
    struct survey *survey = calloc(1, sizeof *survey + (members + MOST_STRANGERS) * sizeof *survey->targets);
    if (!survey)
        return NULL;
    survey->errand = (struct errand){random_word(), *query, .purpose = purpose, .asker = comm->team.rank};
    survey->errand.query.subject = comm->identity;
    survey->errand.query.depth = (uint32_t)min_size(query->depth, max_size(MOST_ACTS / members, 8));
    survey->subject = (struct post){comm->identity, 0, comm->serial, .size = comm->team.size};
    memcpy(survey->subject.name, comm->name, sizeof comm->name);
    text_sanitize(survey->subject.name);
    survey->start = clock_now();
    survey->deadline = survey->start + patience;
    survey->handler = handler;
    survey->owner = owner;
    survey->members = survey->count = members;
    list_append(&surveys, &survey->in_all);
    ask_members(survey, comm);
    timer_set(&survey->timer, tick_seconds / 5, tick);
    timer_set(&survey->alarm, patience, end_in_time);
    loop_kick();
    return survey;
}

/* ---- Ending ---- */

static void note_gone(struct survey *survey, const tutti_comm *comm, struct target *target)
{
    const struct report *last_words = comm->standings[target->rank].last_words;
    struct report *copy = last_words ? report_accept(last_words, last_words->bytes) : NULL;
    char fate[ERROR_BYTES] = "";
    text_append_ending(fate, sizeof fate, comm, target->rank);
    if (!copy) {
        note_absence(survey, target, GONE, fate);
        return;
    }
    copy->posts->presence = GONE;
    *copy->posts->note = '\0';
    text_append(copy->posts->note, sizeof copy->posts->note, "%s", fate);
    picture_add(&survey->picture, copy);
    target->is_settled = true;
}

static bool is_complete(struct survey *survey)
{
    const tutti_comm *comm = comm_find(survey->subject.serial);
    bool lacks_any = false;
    for (struct target *target = survey->targets; comm && target < survey->targets + survey->count; target++) {
        if (target->is_twin && target[-1].has_answered)
            target->has_answered = true;
        if (!target->is_settled && !target->named_by && comm_has_lost_touch(comm, target->rank))
            note_gone(survey, comm, target);
        lacks_any |= !target->is_settled && !target->is_twin;
    }
    return !lacks_any || clock_now() >= survey->deadline;
}

void survey_cancel(struct survey *survey)
{
    if (!survey)
        return;
    list_remove(&survey->in_all);
    timer_cancel(&survey->timer);
    timer_cancel(&survey->alarm);
    picture_free(&survey->picture);
    free(survey);
}

static void conclude(struct survey *survey)
{
    for (struct target *target = survey->targets; target < survey->targets + survey->count; target++)
        if (!target->is_settled && !target->has_answered)
            note_absence(survey, target, silence_of(&target->who), "");
    struct picture picture = survey->picture;
    survey_handler *handler = survey->handler;
    void *owner = survey->owner;
    survey->picture = (struct picture){0};
    survey_cancel(survey);
    handler(owner, &picture);
}

static struct survey *find_complete(void)
{
    list_for_each(struct survey, survey, &surveys, in_all)
        if (is_complete(survey))
            return survey;
    return NULL;
}

void surveys_review(void)
{
    for (struct survey *survey; (survey = find_complete());)
        conclude(survey);
}

void surveys_open(void)
{
    list_init(&surveys);
}
