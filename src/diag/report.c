#include "diag/report.h"

#include "boot/process.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct process_id process_id_of(const struct peer_info *info)
{
    struct process_id id = {info->process, hash_mix(info->machine, info->pid_namespace), info->pid};
    memcpy(id.host, info->host, sizeof id.host);
    return id;
}

uint64_t own_pid_space(void)
{
    return hash_mix(machine_id(), pid_namespace_id());
}

bool stacks_are_asked_of(const struct stack_options *options, uint64_t process)
{
    bool is_asked = options->has_all;
    for (int i = 0; i < MAX_SUSPECTS; i++)
        is_asked |= options->requests[i].reader == process;
    return is_asked;
}

/* With `has_all`, the readers of a host compete for its cores. */
double stack_seconds(const struct stack_options *options)
{
    bool has_any = false;
    for (int i = 0; i < MAX_SUSPECTS; i++)
        has_any |= options->requests[i].reader != 0;
    return options->has_all ? 10 : has_any ? 2 : 0;
}

bool process_read(const struct process_id *id, struct process *process)
{
    struct stat owner;
    struct process_stat facts;
    if (id->pid_space != own_pid_space() || !process_stat(id->pid, &facts) ||
        stat(TEXT("/proc/%d/stat", id->pid), &owner) != 0 || owner.st_uid != geteuid())
        return false;
    *process = (struct process){facts.state == 'T' || facts.state == 't', facts.parent};
    snprintf(process->name, sizeof process->name, "%s", facts.name);
    text_sanitize(process->name);
    return true;
}

enum presence presence_of_silent(const struct process_id *id)
{
    struct process process;
    return process_read(id, &process) && process.is_stopped ? STOPPED : SILENT;
}

struct report *report_create_absent(const struct process_id *id, const struct rank_status *like, enum presence presence,
                                    const char *note)
{
    size_t bytes = sizeof(struct report) + sizeof(struct rank_status);
    struct report *report = malloc(bytes);
    if (!report)
        return NULL;
    *report = (struct report){bytes, *id, .rank_count = 1};
    report->stacks = report->counters = (char *)report + bytes;
    struct rank_status *status = report->ranks;
    *status = (struct rank_status){like->comm_id, 0, 0, like->rank, like->size, .presence = presence, .report = report};
    status->global_rank = like->global_rank;
    status->is_ended_on_purpose = like->is_ended_on_purpose;
    memcpy(status->name, like->name, sizeof status->name);
    text_append(status->note, sizeof status->note, "%s", note);
    return report;
}

/* ---- Reading ---- */

static void sanitize_field(char *text, size_t capacity)
{
    text[capacity - 1] = '\0';
    text_sanitize(text);
}

static bool validate_wait(struct wait *wait, int size)
{
    record_sanitize(&wait->record);
    sanitize_field(wait->id.host, sizeof wait->id.host);
    return wait->seconds == 0 ||
           (wait->seconds > 0 && wait->seconds < 1e12 && wait->awaited >= NOBODY && wait->awaited < size);
}

static bool validate_status(struct rank_status *status, const struct report *report, struct call_record **records)
{
    size_t count = (size_t)status->collective_count + status->message_count;
    size_t room = (size_t)((const char *)report + report->bytes - (char *)*records) / sizeof **records;
    bool is_valid =
        count <= room && status->collective_count <= status->last_collective && status->size <= TUTTI_MAX_RANKS &&
        (unsigned)status->presence <= GONE && (unsigned)status->result <= TUTTI_ERR_CANCELLED &&
        (status->comm_id ? status->rank >= 0 && status->rank < status->size : status->result == TUTTI_PENDING);
    for (int kind = 0; kind < WAIT_KINDS; kind++)
        is_valid &= validate_wait(&status->waits[kind], status->size);
    if (!is_valid)
        return false;
    sanitize_field(status->name, sizeof status->name);
    sanitize_field(status->note, sizeof status->note);
    status->report = report;
    status->collectives = *records;
    status->messages = *records + status->collective_count;
    while (count--)
        record_sanitize((*records)++);
    return true;
}

static bool validate_stack(const struct report *report, char **next)
{
    size_t room = (size_t)((const char *)report + report->bytes - *next);
    if (room < sizeof(struct stack_owner) + offsetof(struct stack, frames))
        return false;
    struct stack *stack = (struct stack *)(*next + sizeof(struct stack_owner));
    if (stack->frame_count > MAX_STACK_FRAMES || sizeof(struct stack_owner) + stack_bytes(stack) > room)
        return false;
    sanitize_field(stack->problem, sizeof stack->problem);
    for (struct stack_frame *frame = stack->frames; frame < stack->frames + stack->frame_count; frame++) {
        sanitize_field(frame->function, sizeof frame->function);
        sanitize_field(frame->file, sizeof frame->file);
    }
    *next = (char *)stack + stack_bytes(stack);
    return true;
}

struct report *report_parse(const void *data, size_t bytes)
{
    struct report *report = bytes >= sizeof *report ? malloc(bytes) : NULL;
    if (!report)
        return NULL;
    memcpy(report, data, bytes);
    bool is_valid = report->bytes == bytes && report->rank_count <= (bytes - sizeof *report) / sizeof *report->ranks &&
                    report->now >= 0 && report->now < 1e12 && report->epoch > -1e12 && report->epoch < 1e12;
    struct call_record *records = (struct call_record *)(report->ranks + (is_valid ? report->rank_count : 0));
    for (uint32_t i = 0; is_valid && i < report->rank_count; i++)
        is_valid = validate_status(&report->ranks[i], report, &records);
    char *next = (char *)records;
    for (uint32_t i = 0; is_valid && i < report->stack_count; i++)
        is_valid = validate_stack(report, &next);
    if (!is_valid) {
        free(report);
        return NULL;
    }
    sanitize_field(report->id.host, sizeof report->id.host);
    sanitize_field(report->program, sizeof report->program);
    report->stacks = (const char *)records;
    report->counters = next;
    return report;
}

const struct stack_owner *report_next_stack(const struct report *report, const struct stack_owner *owner)
{
    const char *next = owner ? (const char *)stack_of(owner) + stack_bytes(stack_of(owner)) : report->stacks;
    return next < report->counters ? (const struct stack_owner *)next : NULL;
}

const struct call_record *status_collective(const struct rank_status *status, uint64_t number)
{
    uint64_t age = status->last_collective - number;
    return age < status->collective_count ? &status->collectives[status->collective_count - 1 - age] : NULL;
}

/* A collective may be running in the background, so prefer a creation or a message, which the program does wait for. */
const struct wait *status_wait(const struct rank_status *status)
{
    for (int kind = WAIT_KINDS - 1; kind >= 0; kind--)
        if (status->waits[kind].seconds > 0)
            return &status->waits[kind];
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

static bool is_same_comm(const struct rank_status *status, const struct rank_status *like)
{
    return status->comm_id == like->comm_id && status->size == like->size && (like->comm_id || status == like);
}

static bool is_better_source(const struct rank_status *status, const struct rank_status *other)
{
    return !other || (other->presence != PRESENT && (status->presence == PRESENT || status->presence == GONE));
}

const struct rank_status *snapshot_find(const struct snapshot *snapshot, const struct rank_status *like, int rank)
{
    const struct rank_status *found = NULL;
    snapshot_for_each(status, snapshot)
        if (is_same_comm(status, like) && status->rank == rank && is_better_source(status, found))
            found = status;
    return found;
}

const struct stack *snapshot_find_stack(const struct snapshot *snapshot, const struct rank_status *status,
                                        uint64_t site)
{
    for (size_t i = 0; i < snapshot->count; i++)
        for (const struct stack_owner *owner = NULL; (owner = report_next_stack(snapshot->reports[i], owner));)
            if (owner->process == status->report->id.process && owner->serial == status->serial &&
                stack_of(owner)->key.site == site)
                return stack_of(owner);
    return NULL;
}

struct rank_table *snapshot_ranks(const struct snapshot *snapshot, const struct rank_status *like)
{
    size_t size = (size_t)like->size;
    size_t bytes = sizeof(struct rank_table) + size * (sizeof(void *) + sizeof(int) + sizeof(bool));
    struct rank_table *table = like->comm_id ? calloc(1, bytes) : NULL;
    if (!table)
        return NULL;
    int *global_ranks = (int *)(table->ranks + size);
    *table = (struct rank_table){like->size, {like->size, .table = global_ranks}, (bool *)(global_ranks + size)};
    snapshot_for_each(status, snapshot) {
        if (is_same_comm(status, like) && is_better_source(status, table->ranks[status->rank]))
            table->ranks[status->rank] = status;
    }
    for (size_t rank = 0; rank < size; rank++)
        global_ranks[rank] = table->ranks[rank] ? table->ranks[rank]->global_rank : NO_GLOBAL_RANK;
    return table;
}
