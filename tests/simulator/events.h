/* The simulated clock. Code takes no time: the clock jumps from one event to the next. */
#ifndef EVENTS_H
#define EVENTS_H

#include "base/base.h"

/* Seconds since the run began. */
extern double world_time;

/* All zero is an event that is not set. */
struct event {
    void (*fire)(struct event *event);
    int place; /* in the queue, from 1 */
};

void event_set(struct event *event, double time, void (*fire)(struct event *));
void event_cancel(struct event *event);

/* Fires the earliest event. There must be one. */
void events_fire_next(void);

/* A hash of the times of all events so far. Two runs that differ in anything soon differ in this. */
uint64_t events_digest(void);

#endif
