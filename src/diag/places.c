/* Says where in the program the suspects are: chooses whose stacks to ask for, and puts those into a line each. */
#include "diag/internal.h"

#include <string.h>

enum { LIBRARY_FRAMES = 4, PROGRAM_FRAMES = 4 }; /* the most that a line shows */

#define append(text, ...) text_append(text, ERROR_BYTES, __VA_ARGS__)

/* ---- Asking ---- */

void suspects_add(struct suspects *suspects, const struct rank_status *status, const struct call_record *call,
                  enum suspect_role role)
{
    for (int i = 0; status && i < suspects->count; i++)
        if (suspects->all[i].status == status)
            return;
    if (status && status->presence != GONE && suspects->count < MAX_SUSPECTS)
        suspects->all[suspects->count++] = (struct suspect){status, call, role};
}

/* A process that does not answer cannot read its own stack, but one beside it may. */
static uint64_t find_reader(const struct snapshot *snapshot, const struct rank_status *status)
{
    if (status->presence == PRESENT)
        return status->report->id.process;
    snapshot_for_each(other, snapshot)
        if (other->presence == PRESENT && other->report->id.pid_space == status->report->id.pid_space)
            return other->report->id.process;
    return 0;
}

bool suspects_request(const struct suspects *suspects, const struct snapshot *snapshot, struct stack_options *options)
{
    bool has_any = false;
    for (int i = 0; i < suspects->count; i++) {
        const struct suspect *suspect = &suspects->all[i];
        options->requests[i] =
            (struct stack_request){suspect->status->report->id.process, find_reader(snapshot, suspect->status),
                                   suspect->call ? suspect->call->site : 0, suspect->status->serial};
        has_any |= options->requests[i].reader != 0;
    }
    return has_any;
}

const char *stack_problem(const struct rank_status *status, const struct stack *stack)
{
    return stack                         ? stack->problem
           : status->presence == STOPPED ? "it is stopped"
           : status->presence == SILENT  ? "it does not answer"
                                         : "it was not read in time";
}

/* ---- Text ---- */

bool stack_has_program(const struct stack *stack)
{
    for (uint32_t i = 0; i < stack->frame_count; i++)
        if (stack->frames[i].owner == FRAME_PROGRAM)
            return true;
    return false;
}

/* A callback from there, such as an operator, is the program's again. */
uint32_t stack_first_of_interest(const struct stack *stack)
{
    uint32_t first = 0;
    for (uint32_t i = 0; i < stack->frame_count && stack->frames[i].owner != FRAME_PROGRAM; i++)
        if (stack->frames[i].owner == FRAME_COMMUNICATION)
            first = i + 1;
    return first < stack->frame_count ? first : 0;
}

/* A hash of the installed Python package that a frame is in; 0 for Python's own modules. */
static uint64_t package_of(const struct stack_frame *frame)
{
    const char *name = strstr(frame->file, "-packages/");
    uint64_t hash = 0;
    for (name = name ? name + strlen("-packages/") : ""; *name && *name != '/'; name++)
        hash = hash_mix(hash, (unsigned char)*name);
    return hash;
}

static bool is_inside_runtime(const struct stack *stack, uint32_t frame)
{
    return frame + 1 < stack->frame_count && stack->frames[frame].owner == FRAME_RUNTIME &&
           stack->frames[frame + 1].owner == FRAME_RUNTIME;
}

/* A line has room for a few frames, and the program's own say most. Of each Python package that it has called, the
 * innermost says what that is doing. Of a runtime, only the function that was called means anything to the user. */
static void choose_frames(const struct stack *stack, bool is_shown[MAX_STACK_FRAMES])
{
    const struct stack_frame *frames = stack->frames;
    uint32_t first = stack_first_of_interest(stack), own = first;
    while (own < stack->frame_count && frames[own].owner != FRAME_PROGRAM)
        own++;
    bool has_own = own < stack->frame_count;
    int room = has_own ? LIBRARY_FRAMES : LIBRARY_FRAMES + PROGRAM_FRAMES;
    for (uint32_t i = first, depth = 0; i < own && room; i++, depth++) {
        if (i > first && package_of(&frames[i]) != package_of(&frames[i - 1]))
            depth = 0;
        is_shown[i] = stack->is_python ? depth < (has_own ? 1 : 3) : !is_inside_runtime(stack, i);
        room -= is_shown[i];
    }
    room = PROGRAM_FRAMES;
    for (uint32_t i = own; i < stack->frame_count && room; i++)
        room -= is_shown[i] = frames[i].owner == FRAME_PROGRAM;
}

static void append_frames(char *text, const struct stack *stack)
{
    bool is_shown[MAX_STACK_FRAMES] = {0};
    choose_frames(stack, is_shown);
    for (uint32_t i = 0, count = 0; i < stack->frame_count; i++) {
        const struct stack_frame *frame = &stack->frames[i];
        const char *slash = strrchr(frame->file, '/');
        if (!is_shown[i])
            continue;
        if (count++)
            append(text, is_shown[i - 1] ? ", from " : ", ... from ");
        append(text, "%s (%s", frame->function, slash ? slash + 1 : frame->file);
        append(text, frame->line ? ":%d)" : ")", frame->line);
    }
}

/* Whether the thread is still in the call that returns to `site`. */
static bool is_at_site(const struct stack *stack, const struct stack *site)
{
    const struct stack_frame *frame = &stack->frames[stack_first_of_interest(stack)];
    return frame > stack->frames && frame->line == site->frames->line && strcmp(frame->file, site->frames->file) == 0 &&
           strcmp(frame->function, site->frames->function) == 0;
}

/* A return address says nothing in Python, where it is the extension's. A stack also has the callers, so it is better
 * as long as the rank is in the call. */
static void append_place(char *text, const struct suspect *suspect, const struct snapshot *stacks)
{
    const struct rank_status *status = suspect->status;
    const struct stack *stack = snapshot_find_stack(stacks, status, 0);
    const struct stack *site =
        suspect->call && suspect->call->site ? snapshot_find_stack(stacks, status, suspect->call->site) : NULL;
    bool has_stack = stack && stack->frame_count;
    bool has_site =
        site && site->frame_count && site->frames->owner != FRAME_COMMUNICATION && !(stack && stack->is_python);
    if (suspect->role != SUSPECT_LATE && has_site && !(has_stack && is_at_site(stack, site))) {
        append(text, " made the call in ");
        append_frames(text, site);
        return;
    }
    if (has_stack) {
        append(text, suspect->role == SUSPECT_PAST_CALL ? " has gone on, and is in " : " is in ");
        append_frames(text, stack);
        if (!stack->is_cut || stack_has_program(stack))
            return;
        append(text, ", from callers that are not known");
    } else {
        append(text, "'s stack is not known: %s", stack_problem(status, stack));
    }
    if (has_site) {
        append(text, "; its last %s was called in ", record_name(suspect->call));
        append_frames(text, site);
    }
}

char *text_of_place(char text[ERROR_BYTES], const struct suspect *suspect, const struct snapshot *stacks)
{
    const struct rank_status *status = suspect->status;
    if (status->comm_id)
        append(text, "%s", RANK_TEXT(status->rank, status->global_rank));
    else
        append(text, "pid %d", status->report->id.pid);
    append_place(text, suspect, stacks);
    return text;
}

/* The lines share the room that is left, so that a long one cannot crowd out the other side of a mismatch. */
void text_append_places(char text[ERROR_BYTES], const struct suspects *suspects, const struct snapshot *stacks)
{
    enum { LEAST_ROOM = 40 };
    for (int i = 0; i < suspects->count; i++) {
        size_t used = strlen(text), room = (ERROR_BYTES - used) / (size_t)(suspects->count - i);
        if (room >= LEAST_ROOM)
            text_append(text, used + room, "; %s", PLACE_TEXT(&suspects->all[i], stacks));
    }
}
