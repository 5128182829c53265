#include "coll/plan/plan.h"

#include "base/pool.h"

#include <string.h>

/* For one block of memory: how many steps, sends and receives the plan had, up to the last of each that used it. */
struct use {
    int steps, sends, receives;
};

/* Returns the first of `count` new items, cleared, or NULL. */
static void *extend(struct writer *writer, struct array *array, int count, size_t item_bytes)
{
    size_t used = array->count * item_bytes, added = count * item_bytes;
    if (!array->items || used + added > array->room) {
        size_t room = max_size(2 * array->room, used + added + CACHE_LINE);
        void *items = pool_alloc(room);
        if (!items) {
            writer->out_of_memory = true;
            return NULL;
        }
        if (array->items)
            memcpy(items, array->items, used);
        pool_free(array->items, array->room);
        array->items = items;
        array->room = room;
    }
    array->count += count;
    return memset((char *)array->items + used, 0, added);
}

void plan_free(struct plan *plan)
{
    pool_free(plan->steps.items, plan->steps.room);
    pool_free(plan->receives.items, plan->receives.room);
    pool_free(plan->inputs.items, plan->inputs.room);
    pool_free(plan->shares.items, plan->shares.room);
    *plan = (struct plan){0};
}

void plan_begin(struct writer *writer, struct plan *plan, int blocks, int widening, bool in_place)
{
    plan_free(plan);
    *writer = (struct writer){.plan = plan, .blocks = blocks, .widening = widening, .in_place = in_place};
    extend(writer, &writer->uses, 2 * blocks, sizeof(struct use));
}

bool plan_end(struct writer *writer)
{
    pool_free(writer->uses.items, writer->uses.room);
    return !writer->out_of_memory;
}

buffer plan_scratch(struct writer *writer, struct span span)
{
    extend(writer, &writer->uses, span.count, sizeof(struct use));
    writer->plan->slots += span.count;
    return writer->plan->slots - span.count - span.block;
}

buffer plan_partial(struct writer *writer, struct span span)
{
    int widening = writer->widening;
    return plan_scratch(writer, (struct span){span.block * widening, span.count * widening}) +
           (widening > 1 ? WIDE : 0);
}

buffer plan_shift(const struct writer *writer, buffer scratch, int by)
{
    return scratch + by * (buffer_is_wide(scratch) ? writer->widening : 1);
}

/* The index of a buffer's block in writer->uses. */
static int use_of(const struct writer *writer, buffer place, int block)
{
    if (place == INPUT || place == OUTPUT)
        return block + (place == INPUT || writer->in_place ? 0 : writer->blocks);
    return 2 * writer->blocks + slot_of(place, block, writer->widening);
}

static void raise_to(int *value, int least)
{
    *value = *value < least ? least : *value;
}

/* Makes `step` depend on the earlier steps that may still use these blocks, and records its own use of them. */
static void touch(struct writer *writer, struct plan_step *step, struct span span, buffer place, bool writes)
{
    assert(span.count >= 0);
    for (int block = span.block; block < span.block + span.count; block++) {
        assert(place == INPUT || place == OUTPUT
                   ? block >= 0 && block < writer->blocks
                   : (unsigned)slot_of(place, block, writer->widening) < (unsigned)writer->plan->slots);
        struct use *use = (struct use *)writer->uses.items + use_of(writer, place, block);
        if (writes)
            raise_to(&step->after_sends, use->sends);
        if (step->opcode == PLAN_RECEIVE) {
            raise_to(&step->after_steps, use->steps);
            use->receives = writer->plan->receives.count;
        } else {
            raise_to(&step->after_receives, use->receives);
            use->steps = writer->plan->steps.count;
        }
        if (step->opcode == PLAN_SEND)
            use->sends = writer->sends;
    }
}

static struct plan_step *add(struct writer *writer, struct plan_step step)
{
    if (writer->out_of_memory || (!step.span.count && step.opcode < PLAN_HOST_REDUCE))
        return NULL;
    struct array *list = step.opcode == PLAN_RECEIVE ? &writer->plan->receives : &writer->plan->steps;
    struct plan_step *added = extend(writer, list, 1, sizeof step);
    if (added)
        *added = step;
    return added;
}

void plan_send(struct writer *writer, struct span span, buffer from, int peer)
{
    struct plan_step *step = add(writer, (struct plan_step){PLAN_SEND, span, .from = from, .peer = peer});
    if (!step)
        return;
    writer->sends++;
    touch(writer, step, span, from, false);
}

void plan_receive(struct writer *writer, struct span span, buffer to, int peer)
{
    struct plan_step *step = add(writer, (struct plan_step){PLAN_RECEIVE, span, .to = to, .peer = peer});
    if (step)
        touch(writer, step, span, to, true);
}

void plan_move(struct writer *writer, enum opcode opcode, struct span span, buffer to, buffer from)
{
    struct plan_step *step = add(writer, (struct plan_step){opcode, span, .to = to, .from = from});
    if (!step)
        return;
    touch(writer, step, span, from, false);
    touch(writer, step, span, to, true);
}

void plan_copy(struct writer *writer, struct span span, buffer to, buffer from)
{
    assert(!buffer_is_wide(to) && !buffer_is_wide(from));
    if (to != from && !(writer->in_place && to == OUTPUT && from == INPUT))
        plan_move(writer, PLAN_COPY, span, to, from);
}

void plan_reduce(struct writer *writer, struct span span, buffer to, const buffer *inputs, int count, bool finish)
{
    buffer result = finish && writer->widening > 1 ? plan_partial(writer, span) : to;
    struct array *all = &writer->plan->inputs;
    struct plan_step *step = add(writer, (struct plan_step){finish ? PLAN_FINISH : PLAN_REDUCE, span, .to = result,
                                                            .first_input = all->count, .input_count = count});
    buffer *kept = step ? extend(writer, all, count, sizeof *kept) : NULL;
    if (!kept)
        return;
    for (int i = 0; i < count; i++) {
        assert(buffer_is_wide(inputs[i]) == buffer_is_wide(result));
        touch(writer, step, span, kept[i] = inputs[i], false);
    }
    touch(writer, step, span, result, true);
    if (result != to)
        plan_move(writer, PLAN_NARROW, span, to, result);
}

void plan_host(struct writer *writer, enum opcode opcode, struct span span, buffer to, buffer from, int leader)
{
    struct plan_step *step = add(writer, (struct plan_step){opcode, span, .to = to, .from = from, .leader = leader});
    if (!step)
        return;
    writer->plan->host_phases++;
    int end = span.block + span.count;
    touch(writer, step, opcode == PLAN_HOST_REDUCE ? (struct span){0, writer->blocks} : span, from, false);
    touch(writer, step, span, to, opcode == PLAN_HOST_REDUCE || use_of(writer, to, 0) != use_of(writer, from, 0));
    if (opcode == PLAN_HOST_GATHER) {
        touch(writer, step, (struct span){0, span.block}, to, true);
        touch(writer, step, (struct span){end, writer->blocks - end}, to, true);
    }
}

void plan_share(struct writer *writer, struct span span)
{
    struct span *share = extend(writer, &writer->plan->shares, 1, sizeof span);
    if (share)
        *share = span;
}
