#include "watch/report.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct who who_of(const struct card *card)
{
    struct who who = {card->process, card->machine, card->pid};
    memcpy(who.host, card->host, sizeof who.host);
    return who;
}

bool process_read(const struct who *who, struct process *process)
{
    char path[32], line[256] = "";
    struct stat owner;
    snprintf(path, sizeof path, "/proc/%d/stat", who->pid);
    FILE *file = who->machine == own_card.machine ? fopen(path, "re") : NULL;
    if (!file)
        return false;
    bool is_own = fread(line, 1, sizeof line - 1, file) && !fstat(fileno(file), &owner) && owner.st_uid == geteuid();
    fclose(file);
    const char *name = strchr(line, '('), *end = strrchr(line, ')'); /* as in "811 (train) T 800 ..." */
    if (!is_own || !name || !end || strlen(end) < sizeof ") T 1")
        return false;
    *process = (struct process){end[2] == 'T' || end[2] == 't', (int)strtol(end + 3, NULL, 10)};
    snprintf(process->name, sizeof process->name, "%.*s", (int)(end - name - 1), name + 1);
    text_sanitize(process->name);
    return true;
}

enum presence silence_of(const struct who *who)
{
    struct process process;
    return process_read(who, &process) && process.is_stopped ? STOPPED : SILENT;
}

struct report *report_create_absent(const struct who *who, const struct post *like, enum presence presence,
                                    const char *note)
{
    size_t bytes = sizeof(struct report) + sizeof(struct post);
    struct report *report = malloc(bytes);
    if (!report)
        return NULL;
    *report = (struct report){bytes, *who, .post_count = 1, .counters = (char *)report + bytes};
    struct post *post = report->posts;
    *post = (struct post){like->identity, 0, 0, like->rank, like->size, .presence = presence, .report = report};
    memcpy(post->name, like->name, sizeof post->name);
    text_append(post->note, sizeof post->note, "%s", note);
    return report;
}

/* ---- Reading ---- */

static void accept_text(char *text, size_t capacity)
{
    text[capacity - 1] = '\0';
    text_sanitize(text);
}

static bool accept_wait(struct wait *wait, int size)
{
    act_accept(&wait->act);
    accept_text(wait->verb, sizeof wait->verb);
    accept_text(wait->who.host, sizeof wait->who.host);
    return wait->seconds == 0 ||
           (wait->seconds > 0 && wait->seconds < 1e12 && wait->awaited >= NOBODY && wait->awaited < size);
}

static bool accept_post(struct post *post, const struct report *report, struct act **acts)
{
    size_t count = (size_t)post->collective_count + post->message_count;
    size_t room = (size_t)((const char *)report + report->bytes - (char *)*acts) / sizeof **acts;
    bool is_sound = count <= room && post->collective_count <= post->last_collective && post->size <= TUTTI_MAX_RANKS &&
                    (unsigned)post->presence <= GONE && (unsigned)post->status <= TUTTI_ERR_CANCELLED &&
                    (post->identity ? post->rank >= 0 && post->rank < post->size : post->status == TUTTI_PENDING);
    for (int kind = 0; kind < WAIT_KINDS; kind++)
        is_sound &= accept_wait(&post->waits[kind], post->size);
    if (!is_sound)
        return false;
    accept_text(post->name, sizeof post->name);
    accept_text(post->note, sizeof post->note);
    post->report = report;
    post->collectives = *acts;
    post->messages = *acts + post->collective_count;
    while (count--)
        act_accept((*acts)++);
    return true;
}

struct report *report_accept(const void *data, size_t bytes)
{
    struct report *report = bytes >= sizeof *report ? malloc(bytes) : NULL;
    if (!report)
        return NULL;
    memcpy(report, data, bytes);
    bool is_sound = report->bytes == bytes && report->post_count <= (bytes - sizeof *report) / sizeof *report->posts &&
                    report->now >= 0 && report->now < 1e12 && report->epoch > -1e12 && report->epoch < 1e12;
    struct act *acts = (struct act *)(report->posts + (is_sound ? report->post_count : 0));
    for (uint32_t i = 0; is_sound && i < report->post_count; i++)
        is_sound = accept_post(&report->posts[i], report, &acts);
    if (!is_sound) {
        free(report);
        return NULL;
    }
    accept_text(report->who.host, sizeof report->who.host);
    accept_text(report->program, sizeof report->program);
    report->counters = (const char *)acts;
    return report;
}

const struct act *post_collective(const struct post *post, uint64_t number)
{
    uint64_t age = post->last_collective - number;
    return age < post->collective_count ? &post->collectives[post->collective_count - 1 - age] : NULL;
}

/* A collective may be running behind the program's back, which the other two never are. */
const struct wait *post_wait(const struct post *post)
{
    for (int kind = WAIT_KINDS - 1; kind >= 0; kind--)
        if (post->waits[kind].seconds > 0)
            return &post->waits[kind];
    return NULL;
}

/* ---- Pictures ---- */

void picture_add(struct picture *picture, struct report *report)
{
    bool is_full = (picture->count & (picture->count - 1)) == 0;
    struct report **reports =
        report && is_full ? reallocarray(picture->reports, 2 * picture->count + 1, sizeof *reports) : picture->reports;
    if (!report || !reports) {
        free(report);
        return;
    }
    picture->reports = reports;
    reports[picture->count++] = report;
}

void picture_free(struct picture *picture)
{
    while (picture->count)
        free(picture->reports[--picture->count]);
    free(picture->reports);
    picture->reports = NULL;
}

static bool is_fellow(const struct post *post, const struct post *like)
{
    return post->identity == like->identity && post->size == like->size && (like->identity || post == like);
}

static bool outranks(const struct post *post, const struct post *rival)
{
    return !rival || (rival->presence != PRESENT && (post->presence == PRESENT || post->presence == GONE));
}

const struct post *picture_find(const struct picture *picture, const struct post *like, int rank)
{
    const struct post *found = NULL;
    picture_for_each(post, picture)
        if (is_fellow(post, like) && post->rank == rank && outranks(post, found))
            found = post;
    return found;
}

const struct post **picture_ranks(const struct picture *picture, const struct post *like)
{
    const struct post **ranks = like->identity ? calloc((size_t)like->size, sizeof *ranks) : NULL;
    picture_for_each(post, picture)
        if (ranks && is_fellow(post, like) && outranks(post, ranks[post->rank]))
            ranks[post->rank] = post;
    return ranks;
}
