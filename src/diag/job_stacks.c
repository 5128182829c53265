/* The stacks of a job's ranks, for `tutti status`: the suspects' in a line each, and all ranks' with equal ones merged.
 */
#include "diag/job.h"

#include <stdlib.h>
#include <string.h>

tutti_status tutti_job_places_each(const tutti_job *job, int may_stop, void (*visit)(const char *line, void *context),
                                   void *context)
{
    if (!job || !visit)
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", job ? "visit" : "job");
    const struct job *whole = (const struct job *)job;
    struct stack_options options = {.may_stop = may_stop != 0};
    struct snapshot stacks = {0};
    tutti_status status = TUTTI_OK;
    if (suspects_request(&whole->suspects, &whole->snapshot, &options))
        status = gather_stacks(&stacks, &whole->snapshot, &options);
    for (int i = 0; status == TUTTI_OK && i < whole->suspects.count; i++)
        visit(PLACE_TEXT(&whole->suspects.all[i], &stacks), context);
    snapshot_free(&stacks);
    return status;
}

/* ---- All ranks ---- */

struct rank_stack {
    const struct rank_status *status;
    int rank;                  /* the global one; -1 if only the pid is known */
    const struct stack *stack; /* or NULL */
    uint32_t first;            /* of the frames that are shown */
    uint64_t hash;             /* of those */
    size_t alike;              /* the number of ranks with that hash */
    int lowest;                /* of those ranks */
};

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static int by_owner(const void *left, const void *right)
{
    const struct rank_status *a = ((const struct rank_stack *)left)->status;
    const struct rank_status *b = ((const struct rank_stack *)right)->status;
    uint64_t a_process = a->report->id.process, b_process = b->report->id.process;
    return a_process != b_process ? COMPARE(a_process, b_process) : COMPARE(a->serial, b->serial);
}

static int by_rarity(const void *left, const void *right)
{
    const struct rank_stack *a = left, *b = right;
    return a->alike != b->alike     ? COMPARE(a->alike, b->alike)
           : a->lowest != b->lowest ? COMPARE(a->lowest, b->lowest)
           : a->hash != b->hash     ? COMPARE(a->hash, b->hash)
                                    : COMPARE(a->rank, b->rank);
}

/* A process's ranks are those of its largest communicator, as in stack_reader.c. */
static size_t list_ranks(const struct snapshot *job, struct rank_stack *ranks)
{
    size_t count = 0;
    for (size_t i = 0; i < job->count; i++) {
        const struct rank_status *first = job->reports[i]->ranks, *end = first + job->reports[i]->rank_count;
        const struct rank_status *largest = first;
        for (const struct rank_status *status = first; status < end; status++)
            largest = status->size > largest->size ? status : largest;
        for (const struct rank_status *status = first; status < end; status++)
            if (status->comm_id == largest->comm_id && status->presence != GONE &&
                (status->presence == PRESENT || snapshot_find(job, status, status->rank) == status))
                ranks[count++] =
                    (struct rank_stack){status, status->global_rank >= 0 ? status->global_rank : status->rank};
    }
    return count;
}

static void attach_stacks(struct rank_stack *ranks, size_t count, const struct snapshot *stacks)
{
    qsort(ranks, count, sizeof *ranks, by_owner);
    for (size_t i = 0; i < stacks->count; i++) {
        for (const struct stack_owner *owner = NULL; (owner = report_next_stack(stacks->reports[i], owner));) {
            struct report report = {.id.process = owner->process};
            struct rank_status status = {.serial = (uint32_t)owner->serial, .report = &report};
            struct rank_stack *rank = bsearch(&(struct rank_stack){&status}, ranks, count, sizeof *ranks, by_owner);
            if (rank)
                rank->stack = stack_of(owner);
        }
    }
}

/* Ranks in one call may be anywhere inside it, so of the library's native frames only the outermost counts. */
static void hash_stack(struct rank_stack *rank)
{
    const struct stack *stack = rank->stack;
    rank->hash = hash_text(rank->rank < 0 ? rank->status->report->id.process : 0, stack_problem(rank->status, stack));
    rank->first = stack && !stack->is_python ? (uint32_t)max_size(stack_first_of_interest(stack), 1) - 1 : 0;
    for (uint32_t i = rank->first; stack && i < stack->frame_count; i++)
        rank->hash = hash_mix(hash_text(hash_text(rank->hash, stack->frames[i].function), stack->frames[i].file),
                              (uint32_t)stack->frames[i].line);
}

static void sort_into_groups(struct rank_stack *ranks, size_t count)
{
    for (size_t i = 0; i < count; i++)
        hash_stack(&ranks[i]);
    qsort(ranks, count, sizeof *ranks, by_rarity); /* so far, that is by hash and rank */
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && ranks[end].hash == ranks[first].hash)
            end++;
        for (size_t i = first; i < end; i++) {
            ranks[i].alike = end - first;
            ranks[i].lowest = ranks[first].rank;
        }
    }
    qsort(ranks, count, sizeof *ranks, by_rarity);
}

static tutti_status visit_group(const struct rank_stack *group, void (*visit)(const tutti_stack *, void *),
                                void *context)
{
    const struct process_id *id = &group->status->report->id;
    int size = group[group->alike - 1].rank + 1;
    int *ranks = malloc(group->alike * sizeof *ranks);
    bool *chosen = calloc((size_t)size + 1, sizeof *chosen);
    tutti_frame frames[MAX_STACK_FRAMES];
    char who[ERROR_BYTES] = "";
    tutti_stack stack = {who, .ranks = ranks, .frames = frames, .problem = stack_problem(group->status, group->stack)};
    for (const struct rank_stack *rank = group; ranks && chosen && rank < group + group->alike; rank++) {
        if (rank->rank >= 0 && !chosen[rank->rank]) {
            chosen[rank->rank] = true;
            ranks[stack.rank_count++] = rank->rank;
        }
    }
    for (uint32_t i = group->first; group->stack && i < group->stack->frame_count; i++) {
        const struct stack_frame *frame = &group->stack->frames[i];
        frames[stack.frame_count++] = (tutti_frame){frame->function, frame->file, frame->line};
        stack.is_cut = group->stack->is_cut != 0;
    }
    if (stack.rank_count > 1)
        text_append_ranks(who, sizeof who, chosen, size, &(struct rank_map){0});
    else if (stack.rank_count)
        text_append_rank(who, group->rank, NO_GLOBAL_RANK, id->host, id->pid);
    else
        text_append(who, sizeof who, "pid %d", id->pid);
    tutti_status status = ranks && chosen ? TUTTI_OK : fail(TUTTI_ERR_MEMORY, "out of memory");
    if (status == TUTTI_OK)
        visit(&stack, context);
    free(chosen);
    free(ranks);
    return status;
}

tutti_status tutti_job_stacks_each(const tutti_job *job, void (*visit)(const tutti_stack *stack, void *context),
                                   void *context)
{
    if (!job || !visit)
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", job ? "visit" : "job");
    const struct snapshot *reports = &((const struct job *)job)->snapshot;
    struct rank_stack *ranks = calloc(job->rank_count + 1, sizeof *ranks);
    if (!ranks)
        return fail(TUTTI_ERR_MEMORY, "no memory for %zu ranks", job->rank_count);
    size_t count = list_ranks(reports, ranks);
    assert(count <= job->rank_count);

    struct suspects silent = {0}; /* these need another process to read them */
    for (size_t i = 0; i < count; i++)
        if (ranks[i].status->presence != PRESENT)
            suspects_add(&silent, ranks[i].status, NULL, SUSPECT_LATE);
    struct stack_options options = {.has_all = true, .may_stop = true};
    struct snapshot stacks = {0};
    suspects_request(&silent, reports, &options);
    tutti_status status = gather_stacks(&stacks, reports, &options);
    attach_stacks(ranks, count, &stacks);
    sort_into_groups(ranks, count);
    for (size_t i = 0; status == TUTTI_OK && i < count; i += ranks[i].alike)
        status = visit_group(&ranks[i], visit, context);
    snapshot_free(&stacks);
    free(ranks);
    return status;
}
