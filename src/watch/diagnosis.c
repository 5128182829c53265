#include "watch/diagnosis.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_GROUPS = 4, MOST_LINKS = 16 };
static const double settled_seconds = 0.9; /* of each wait in a cycle, since the reports are not of one moment */

#define say(text, ...) text_append(text, ERROR_BYTES, __VA_ARGS__)

void text_append_who(char *text, int rank, const struct who *who)
{
    say(text, "rank %d (host %s, pid %d)", rank, who->host, who->pid);
}

static void say_post(char *text, const struct post *post)
{
    text_append_who(text, post->rank, &post->report->who);
}

void text_append_call(char *text, size_t capacity, const struct post *post)
{
    const struct wait *wait = post_wait(post);
    const struct act *last = post_collective(post, post->started);
    if (wait == &post->waits[WAIT_MAKING])
        text_append(text, capacity, "%s", wait->verb);
    else if (wait == &post->waits[WAIT_MESSAGE])
        text_append_act(text, capacity, &wait->act, 0);
    else if (last)
        text_append_act(text, capacity, last, post->started);
    else if (post->started)
        text_append(text, capacity, "collective #%" PRIu64, post->started);
}

/* A communicator's ranks, and some of them. */
struct roster {
    int size;
    const struct post **posts;
    bool *chosen;
};

static bool roster_open(struct roster *roster, const struct picture *picture, const struct post *like)
{
    *roster = (struct roster){like->size, picture_ranks(picture, like)};
    if (roster->posts && !(roster->chosen = calloc((size_t)like->size, sizeof *roster->chosen)))
        free(roster->posts);
    return roster->chosen;
}

static void roster_close(struct roster *roster)
{
    free(roster->posts);
    free(roster->chosen);
}

/* ---- Mismatches ---- */

struct group {
    uint64_t digest;
    int count, first;
};

static uint64_t digest_at(const struct post *post, uint64_t number)
{
    const struct act *act = post ? post_collective(post, number) : NULL;
    return act ? act_digest(act) : post && post->started >= number ? FORGOTTEN : NOT_MADE;
}

bool mismatch_involves(const struct mismatch *mismatch, const struct post *post)
{
    uint64_t digest = digest_at(post, mismatch->number);
    return digest > FORGOTTEN && digest != mismatch->usual;
}

static uint64_t find_difference(const struct roster *roster, const struct post *post, uint64_t known)
{
    for (uint64_t number = post->last_collective - post->collective_count + 1; number <= post->last_collective;
         number++) {
        uint64_t own = digest_at(post, number);
        for (int rank = 0; rank < roster->size; rank++) {
            uint64_t theirs = digest_at(roster->posts[rank], number);
            if (theirs != own && (theirs > FORGOTTEN || (theirs == FORGOTTEN && number == known)))
                return number;
        }
    }
    return 0;
}

static int by_count(const void *left, const void *right)
{
    const struct group *a = left, *b = right;
    return a->count != b->count ? a->count - b->count : a->first - b->first;
}

/* Sorts the ranks by their calls, the smallest group first. Returns the number of groups. */
static int find_groups(const struct roster *roster, uint64_t number, struct group groups[MOST_GROUPS], bool *has_more)
{
    int count = 0;
    for (int rank = 0; rank < roster->size; rank++) {
        uint64_t digest = digest_at(roster->posts[rank], number);
        struct group *group = groups;
        while (group < groups + count && group->digest != digest)
            group++;
        *has_more |= digest != NOT_MADE && group == groups + MOST_GROUPS;
        if (digest == NOT_MADE || group == groups + MOST_GROUPS)
            continue;
        if (group == groups + count)
            groups[count++] = (struct group){digest, 0, rank};
        group->count++;
    }
    qsort(groups, (size_t)count, sizeof *groups, by_count);
    return count;
}

static void say_group(char *text, struct roster *roster, uint64_t number, const struct group *group, bool is_odd)
{
    for (int rank = 0; rank < roster->size; rank++)
        roster->chosen[rank] = digest_at(roster->posts[rank], number) == group->digest;
    if (group->count == 1 && is_odd)
        say_post(text, roster->posts[group->first]);
    else
        text_append_ranks(text, ERROR_BYTES, roster->chosen, roster->size);
}

static void say_deed(char *text, const struct act *act, const struct act *other, bool kinds_differ)
{
    char arguments[ERROR_BYTES] = "";
    if (act)
        text_append_arguments(arguments, sizeof arguments, act, kinds_differ ? NULL : other);
    if (!act)
        say(text, " made another call, too long ago to be remembered");
    else if (kinds_differ)
        say(text, *arguments ? " called %s (%s)" : " called %s%s", act_name(act->kind), arguments);
    else
        say(text, " passed %s", *arguments ? arguments : "nothing");
}

static void say_mismatch(char *text, struct roster *roster, const struct post *post, struct mismatch *mismatch)
{
    struct group groups[MOST_GROUPS];
    const struct act *acts[MOST_GROUPS], *heading = NULL;
    bool has_more = false, kinds_differ = false;
    int count = find_groups(roster, mismatch->number, groups, &has_more), last = count - 1;
    for (int i = 0; i < count; i++) {
        acts[i] = post_collective(roster->posts[groups[i].first], mismatch->number);
        kinds_differ |= heading && acts[i] && acts[i]->kind != heading->kind;
        heading = acts[i] ? acts[i] : heading;
    }
    if (count < 2 || !heading)
        return;
    mismatch->usual = groups[last].count > groups[last - 1].count ? groups[last].digest : 0;
    text_append_act(text, ERROR_BYTES, heading, mismatch->number);
    say(text, " on \"%s\": ", post->name);
    for (int i = 0; i < count; i++) {
        say(text, "%s", i ? ", " : "");
        say_group(text, roster, mismatch->number, &groups[i], groups[i].digest != mismatch->usual);
        say_deed(text, acts[i], count == 2 ? acts[last - i] : NULL, kinds_differ);
    }
    say(text, "%s", has_more ? ", and others differ again" : "");

    for (int rank = 0; rank < roster->size; rank++)
        mismatch->has_latecomer |= roster->chosen[rank] = digest_at(roster->posts[rank], mismatch->number) == NOT_MADE;
    if (mismatch->has_latecomer) {
        say(text, "; no call yet from ");
        text_append_ranks(text, ERROR_BYTES, roster->chosen, roster->size);
    }
}

bool diagnose_mismatch(const struct picture *picture, const struct post *post, struct mismatch *mismatch, char *text)
{
    struct roster roster;
    if (!roster_open(&roster, picture, post))
        return false;
    if ((*mismatch = (struct mismatch){find_difference(&roster, post, mismatch->number)}).number)
        say_mismatch(text, &roster, post, mismatch);
    roster_close(&roster);
    return mismatch->number;
}

/* ---- Stalls ---- */

static bool wait_is_collective(const struct post *post)
{
    return post_wait(post) == &post->waits[WAIT_COLLECTIVE];
}

static bool waits_in_collective(const struct post *post, uint64_t number)
{
    return post && post->presence == PRESENT && post->started == number && post->waits[WAIT_COLLECTIVE].seconds > 0;
}

/* Ranks in one collective wait for each other in whatever order its algorithm has, so this goes on to the first that
 * does not. If that one is not to blame either, it looks for any rank that could be. */
static const struct post *find_holdout(struct roster *roster, const struct post *post)
{
    const struct post *at = post;
    for (int steps = 0; steps < roster->size && waits_in_collective(at, post->started); steps++) {
        int awaited = at->waits[WAIT_COLLECTIVE].awaited;
        at = awaited == NOBODY ? NULL : roster->posts[awaited];
    }
    if (at && (at->presence != PRESENT || at->started < post->started || at->status != TUTTI_OK))
        return at;
    for (int rank = 0; rank < roster->size; rank++) {
        const struct post *other = roster->posts[rank];
        if (other && other->started < post->started) /* the silent have started nothing, as far as is known */
            return other;
    }
    return at;
}

/* A rank that a stopped one keeps from making the communicator is silent in it, and gone once it gives up. */
static const struct post *prefer_stopped(const struct roster *roster, const struct post *holdout)
{
    bool is_in_doubt = holdout && (holdout->presence == SILENT || holdout->presence == GONE);
    for (int rank = 0; is_in_doubt && rank < roster->size; rank++)
        if (roster->posts[rank] && roster->posts[rank]->presence == STOPPED)
            return roster->posts[rank];
    return holdout;
}

/* What keeps the awaited rank's process. One that holds several ranks may have a thread for each, or not. */
static const struct post *find_distraction(const struct post *awaited)
{
    const struct report *report = awaited->report;
    const struct post *found = NULL;
    for (const struct post *post = report->posts; post < report->posts + report->post_count; post++) {
        if (post != awaited && post->identity == awaited->identity)
            return post_wait(awaited) ? awaited : NULL;
        if (post_wait(post) && (!found || post_wait(post)->seconds > post_wait(found)->seconds))
            found = post;
    }
    return found;
}

static void say_absence(char *text, const struct post *post)
{
    if (post->presence == GONE)
        say(text, ", which%s", post->note);
    else if (post->presence == STOPPED)
        say(text, ", which is stopped");
    else
        say(text, ", which does not answer: it is stopped or starved, or its host is cut off");
}

static void say_lateness(char *text, const struct post *post, const struct post *waiter)
{
    bool is_collective = wait_is_collective(waiter);
    if (post->status > TUTTI_PENDING && post_wait(waiter) != &waiter->waits[WAIT_MAKING]) {
        say(text, ", where the communicator has ended: %s", post->note);
    } else if (is_collective && post->started >= waiter->started) {
        say(text, ", which has made the call, and %s", post->finished < post->started ? "is busy in it" : "gone on");
    } else {
        say(text, ", which has not made the call");
        if (post->started) {
            say(text, " (its last collective there was ");
            text_append_call(text, ERROR_BYTES, post);
            say(text, ")");
        }
    }
}

static void say_others_late(char *text, struct roster *roster, const struct post *post, const struct post *named)
{
    bool any = false;
    for (int rank = 0; rank < roster->size; rank++)
        any |= roster->chosen[rank] =
            roster->posts[rank] && roster->posts[rank] != named && roster->posts[rank]->started < post->started;
    if (any) {
        say(text, "; also missing: ");
        text_append_ranks(text, ERROR_BYTES, roster->chosen, roster->size);
    }
}

static void say_opening(char *text, struct roster *roster, const struct post *post)
{
    const struct wait *wait = post_wait(post);
    double longest = wait->seconds;
    int count = 0;
    for (int rank = 0; rank < roster->size; rank++) {
        const struct post *other = roster->posts[rank];
        bool is_fellow = wait == &post->waits[WAIT_COLLECTIVE] && waits_in_collective(other, post->started);
        count += roster->chosen[rank] = is_fellow || rank == post->rank;
        longest = is_fellow ? fmax(longest, other->waits[WAIT_COLLECTIVE].seconds) : longest;
    }
    text_append_call(text, ERROR_BYTES, post);
    say(text, " on \"%s\": ", post->name);
    text_append_ranks(text, ERROR_BYTES, roster->chosen, roster->size);
    say(text, " %s waited %d.%d s for ", count == 1 ? "has" : "have", (int)longest, (int)(longest * 10) % 10);
}

static const struct post *find_awaited(const struct picture *picture, const struct post *post)
{
    const struct wait *wait = post_wait(post);
    const struct post *awaited = NULL;
    struct roster roster;
    if (wait == &post->waits[WAIT_COLLECTIVE] && roster_open(&roster, picture, post)) {
        awaited = prefer_stopped(&roster, find_holdout(&roster, post));
        roster_close(&roster);
    }
    return awaited ? awaited : picture_find(picture, post, wait->awaited);
}

/* A process that is absent is in the picture as a rank of only one of its communicators. */
static const struct post *find_absent(const struct picture *picture, const struct who *who)
{
    picture_for_each(post, picture)
        if (post->presence != PRESENT && post->report->who.process == who->process)
            return post;
    return NULL;
}

/* Any rank that waits for the same thing may have reported it. */
static void note_reports(const struct picture *picture, const struct post *post, struct stall *stall)
{
    const struct wait *wait = post_wait(post);
    picture_for_each(other, picture) {
        const struct wait *theirs = &other->waits[wait - post->waits];
        bool is_alike = wait != &post->waits[WAIT_MESSAGE] || theirs->awaited == wait->awaited;
        if (other->identity == post->identity && is_alike && theirs->reported > stall->reported)
            stall->reported = theirs->reported;
    }
}

static bool waits_beside(const struct post *post, const struct post *other)
{
    return post->identity == other->identity && waits_in_collective(post, other->started) && wait_is_collective(post) &&
           wait_is_collective(other);
}

/* The place in the chain that `next` leads back to, or `length` if there is none. */
static int find_return(const struct post *const *chain, int length, const struct post *next)
{
    int place = 0;
    while (place < length && chain[place] != next && !waits_beside(chain[place], next))
        place++;
    return place;
}

/* Whether the awaited rank is through the waiter's collective, or waits in it too. */
static bool has_done_its_part(const struct post *awaited, const struct post *next, const struct post *waiter)
{
    return waits_beside(waiter, next) || (wait_is_collective(waiter) && awaited->finished >= waiter->started);
}

/* As when its stream has yet to come to the collective. */
static bool waits_for_itself(const struct post *post)
{
    return post_wait(post)->awaited == post->rank;
}

/* A survey need not reach every rank of a communicator other than its own. */
static void say_no_cycle(char *text, const struct picture *picture, const struct post *waiter)
{
    const struct post **posts = picture_ranks(picture, waiter);
    bool is_whole = posts;
    for (int rank = 0; is_whole && rank < waiter->size; rank++)
        is_whole = posts[rank];
    free(posts);
    say(text, is_whole ? ": messages are held up on the way" : ": a rank there that has not reported may be late");
}

/* Returns the first rank on the way. */
static const struct post *say_chain(char *text, const struct picture *picture, const struct post *post,
                                    struct stall *stall)
{
    const struct post *chain[MOST_LINKS], *first = NULL;
    bool is_stuck = true;
    int last_blameless = -1;
    for (int length = 0; length < MOST_LINKS;) {
        const struct wait *wait = post_wait(chain[length++] = post);
        const struct post *awaited = stall->culprit = find_awaited(picture, post);
        first = first ? first : awaited;
        if (!awaited && wait->awaited == NOBODY)
            say(text, post->identity ? "any rank" : "others: %s", post->note);
        else
            text_append_who(text, awaited ? awaited->rank : wait->awaited,
                            awaited ? &awaited->report->who : &wait->who);
        if (!awaited && (wait->awaited == NOBODY || !(awaited = stall->culprit = find_absent(picture, &wait->who))))
            break;
        if (awaited->presence != PRESENT) {
            say_absence(text, awaited);
            stall->gravity = GRAVITY_CERTAIN;
            break;
        }
        const struct post *next = find_distraction(awaited);
        if (!next || (waits_beside(post, next) && waits_for_itself(next))) {
            say_lateness(text, awaited, post);
            break;
        }
        wait = post_wait(next);
        note_reports(picture, next, stall);
        is_stuck &= next->report->is_blocked && wait->seconds >= settled_seconds;
        say(text, ", which waits in ");
        text_append_call(text, ERROR_BYTES, next);
        say(text, " on \"%s\"", next->name);
        if (has_done_its_part(awaited, next, post))
            last_blameless = length - 1;
        int place = find_return(chain, length, next);
        if (place < length) {
            stall->is_cycle = place > last_blameless;
            if (stall->is_cycle)
                say(text, ": a cycle");
            else
                say_no_cycle(text, picture, chain[last_blameless]);
            stall->culprit = NULL;
            stall->gravity = stall->is_cycle && is_stuck ? GRAVITY_CERTAIN : GRAVITY_LATE;
            break;
        }
        say(text, " for %s", length == MOST_LINKS ? "another" : "");
        post = next;
    }
    return first;
}

struct stall diagnose_stall(const struct picture *picture, const struct post *post, char *text)
{
    struct stall stall = {GRAVITY_LATE};
    struct roster roster;
    if (!roster_open(&roster, picture, post)) {
        say(text, "%s of \"%s\": after %d s, %s", post_wait(post)->verb, post->name, (int)post_wait(post)->seconds,
            *post->note ? post->note : "it still waits");
        return stall;
    }
    say_opening(text, &roster, post);
    note_reports(picture, post, &stall);
    const struct post *first = say_chain(text, picture, post, &stall);
    if (wait_is_collective(post))
        say_others_late(text, &roster, post, first);
    roster_close(&roster);
    return stall;
}
