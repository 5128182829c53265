#include "diag/report.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct process_id process_id_of(const struct peer_info *info)
{
    struct process_id who = {info->process, info->machine, info->pid};
    memcpy(who.host, info->host, sizeof who.host);
    return who;
}

bool process_read(const struct process_id *who, struct process *process)
{
    char path[32], line[256] = "";
    struct stat owner;
    snprintf(path, sizeof path, "/proc/%d/stat", who->pid);
    FILE *file = who->machine == own_info.machine ? fopen(path, "re") : NULL;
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

enum presence silence_of(const struct process_id *who)
{
    struct process process;
    return process_read(who, &process) && process.is_stopped ? STOPPED : SILENT;
}

struct report *report_create_absent(const struct process_id *who, const struct rank_status *like,
                                    enum presence presence, const char *note)
{
    size_t bytes = sizeof(struct report) + sizeof(struct rank_status);
    struct report *report = malloc(bytes);
    if (!report)
        return NULL;
    *report = (struct report){bytes, *who, .rank_count = 1, .counters = (char *)report + bytes};
    struct rank_status *rank_status = report->ranks;
    *rank_status =
        (struct rank_status){like->identity, 0, 0, like->rank, like->size, .presence = presence, .report = report};
    memcpy(rank_status->name, like->name, sizeof rank_status->name);
    text_append(rank_status->note, sizeof rank_status->note, "%s", note);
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
    record_accept(&wait->record);
    accept_text(wait->verb, sizeof wait->verb);
    accept_text(wait->who.host, sizeof wait->who.host);
    return wait->seconds == 0 ||
           (wait->seconds > 0 && wait->seconds < 1e12 && wait->awaited >= NOBODY && wait->awaited < size);
}

static bool accept_status(struct rank_status *rank_status, const struct report *report, struct call_record **records)
{
    size_t count = (size_t)rank_status->collective_count + rank_status->message_count;
    size_t room = (size_t)((const char *)report + report->bytes - (char *)*records) / sizeof **records;
    bool is_sound = count <= room && rank_status->collective_count <= rank_status->last_collective &&
                    rank_status->size <= TUTTI_MAX_RANKS && (unsigned)rank_status->presence <= GONE &&
                    (unsigned)rank_status->status <= TUTTI_ERR_CANCELLED &&
                    (rank_status->identity ? rank_status->rank >= 0 && rank_status->rank < rank_status->size
                                           : rank_status->status == TUTTI_PENDING);
    for (int kind = 0; kind < WAIT_KINDS; kind++)
        is_sound &= accept_wait(&rank_status->waits[kind], rank_status->size);
    if (!is_sound)
        return false;
    accept_text(rank_status->name, sizeof rank_status->name);
    accept_text(rank_status->note, sizeof rank_status->note);
    rank_status->report = report;
    rank_status->collectives = *records;
    rank_status->messages = *records + rank_status->collective_count;
    while (count--)
        record_accept((*records)++);
    return true;
}

struct report *report_accept(const void *data, size_t bytes)
{
    struct report *report = bytes >= sizeof *report ? malloc(bytes) : NULL;
    if (!report)
        return NULL;
    memcpy(report, data, bytes);
    bool is_sound = report->bytes == bytes && report->rank_count <= (bytes - sizeof *report) / sizeof *report->ranks &&
                    report->now >= 0 && report->now < 1e12 && report->epoch > -1e12 && report->epoch < 1e12;
    struct call_record *records = (struct call_record *)(report->ranks + (is_sound ? report->rank_count : 0));
    for (uint32_t i = 0; is_sound && i < report->rank_count; i++)
        is_sound = accept_status(&report->ranks[i], report, &records);
    if (!is_sound) {
        free(report);
        return NULL;
    }
    accept_text(report->who.host, sizeof report->who.host);
    accept_text(report->program, sizeof report->program);
    report->counters = (const char *)records;
    return report;
}

const struct call_record *status_collective(const struct rank_status *rank_status, uint64_t number)
{
    uint64_t age = rank_status->last_collective - number;
    return age < rank_status->collective_count ? &rank_status->collectives[rank_status->collective_count - 1 - age]
                                               : NULL;
}

/* A collective may be running behind the program's back, which the other two never are. */
const struct wait *status_wait(const struct rank_status *rank_status)
{
    for (int kind = WAIT_KINDS - 1; kind >= 0; kind--)
        if (rank_status->waits[kind].seconds > 0)
            return &rank_status->waits[kind];
    return NULL;
}

/* ---- Snapshots ---- */

void snapshot_add(struct snapshot *snapshot, struct report *report)
{
    bool is_full = (snapshot->count & (snapshot->count - 1)) == 0;
    struct report **reports = report && is_full
                                  ? reallocarray(snapshot->reports, 2 * snapshot->count + 1, sizeof *reports)
                                  : snapshot->reports;
    if (!report || !reports) {
        free(report);
        return;
    }
    snapshot->reports = reports;
    reports[snapshot->count++] = report;
}

void snapshot_free(struct snapshot *snapshot)
{
    while (snapshot->count)
        free(snapshot->reports[--snapshot->count]);
    free(snapshot->reports);
    snapshot->reports = NULL;
}

static bool is_fellow(const struct rank_status *rank_status, const struct rank_status *like)
{
    return rank_status->identity == like->identity && rank_status->size == like->size &&
           (like->identity || rank_status == like);
}

static bool outranks(const struct rank_status *rank_status, const struct rank_status *rival)
{
    return !rival ||
           (rival->presence != PRESENT && (rank_status->presence == PRESENT || rank_status->presence == GONE));
}

const struct rank_status *snapshot_find(const struct snapshot *snapshot, const struct rank_status *like, int rank)
{
    const struct rank_status *found = NULL;
    snapshot_for_each(rank_status, snapshot) if (is_fellow(rank_status, like) && rank_status->rank == rank &&
                                                 outranks(rank_status, found)) found = rank_status;
    return found;
}

const struct rank_status **snapshot_ranks(const struct snapshot *snapshot, const struct rank_status *like)
{
    const struct rank_status **ranks = like->identity ? calloc((size_t)like->size, sizeof *ranks) : NULL;
    snapshot_for_each(rank_status, snapshot) if (ranks && is_fellow(rank_status, like) &&
                                                 outranks(rank_status, ranks[rank_status->rank]))
        ranks[rank_status->rank] = rank_status;
    return ranks;
}
