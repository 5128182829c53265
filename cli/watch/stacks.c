/* Where a job's ranks are in their program, as JSON and as text. */
#include "watch.h"

#include <jansson.h>

static void add_place(const char *line, void *places)
{
    json_array_append_new(places, cli_json_string(line));
}

json_t *stacks_find_places(const tutti_job *job, bool may_stop)
{
    json_t *places = json_array();
    if (tutti_job_places_each(job, may_stop, add_place, places) != TUTTI_OK)
        cli_error("%s", tutti_last_error());
    return places;
}

static void add_stack(const tutti_stack *stack, void *stacks)
{
    json_t *ranks = json_array(), *frames = json_array();
    for (size_t i = 0; i < stack->rank_count; i++)
        json_array_append_new(ranks, json_integer(stack->ranks[i]));
    for (const tutti_frame *frame = stack->frames; frame < stack->frames + stack->frame_count; frame++)
        json_array_append_new(frames, json_pack("{ss ss so}", "function", frame->function, "file", frame->file, "line",
                                                frame->line ? json_integer(frame->line) : json_null()));
    json_array_append_new(stacks, json_pack("{ss so so sb ss}", "who", stack->who, "ranks", ranks, "frames", frames,
                                            "cut", stack->is_cut, "problem", stack->problem));
}

json_t *stacks_of_job(const tutti_job *job)
{
    json_t *stacks = json_array();
    if (tutti_job_stacks_each(job, add_stack, stacks) != TUTTI_OK)
        cli_error("%s", tutti_last_error());
    return stacks;
}

static const char *text_at(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

static void print_stack(FILE *stream, const json_t *stack)
{
    const json_t *frames = json_object_get(stack, "frames");
    fprintf(stream, "\n%s\n", text_at(stack, "who"));
    if (!json_array_size(frames))
        fprintf(stream, "  not known: %s\n", text_at(stack, "problem"));
    for (size_t i = 0; i < json_array_size(frames); i++) {
        const json_t *frame = json_array_get(frames, i);
        int line = (int)json_integer_value(json_object_get(frame, "line"));
        fprintf(stream, line ? "  %s (%s:%d)\n" : "  %s (%s)\n", text_at(frame, "function"), text_at(frame, "file"),
                line);
    }
    if (json_is_true(json_object_get(stack, "cut")))
        fputs("  ...\n", stream);
}

void stacks_print(FILE *stream, const json_t *stacks)
{
    for (size_t i = 0; i < json_array_size(stacks); i++)
        print_stack(stream, json_array_get(stacks, i));
}
