/* The queue of events is a binary heap, whose root is at index 1. */
#include "events.h"

enum { MAX_EVENTS = 1 << 22 };

double world_time;

static struct entry {
    double time;
    struct event *event;
} heap[MAX_EVENTS];
static int count;
static uint64_t digest;

static void put(int place, struct entry entry)
{
    heap[place] = entry;
    entry.event->place = place;
}

/* Fills the hole at `place` with `entry`, which may belong above or below it. */
static void sift(int place, struct entry entry)
{
    for (; place > 1 && entry.time < heap[place / 2].time; place /= 2)
        put(place, heap[place / 2]);
    for (int child; (child = 2 * place) <= count; place = child) {
        child += child < count && heap[child + 1].time < heap[child].time;
        if (entry.time <= heap[child].time)
            break;
        put(place, heap[child]);
    }
    put(place, entry);
}

void event_set(struct event *event, double time, void (*fire)(struct event *))
{
    assert(time >= world_time && count + 1 < MAX_EVENTS);
    event->fire = fire;
    sift(event->place ? event->place : ++count, (struct entry){time, event});
}

void event_cancel(struct event *event)
{
    if (event->place && event->place <= --count)
        sift(event->place, heap[count + 1]);
    event->place = 0;
}

void events_fire_next(void)
{
    assert(count > 0);
    struct event *event = heap[1].event;
    world_time = heap[1].time;
    digest = hash_mix(digest, (uint64_t)(world_time * 1e9));
    event_cancel(event);
    event->fire(event);
}

uint64_t events_digest(void)
{
    return digest;
}
