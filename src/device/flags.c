/* Streams of different processes or graphs, and the host, order their work by words in pinned memory. A graph repeats
 * the values that it was captured with, so a flag is set, awaited and reset. Before each wait a stream notes what it
 * waits for: the host can then name the culprit, or let the stream go, with no call to the driver. */
#include "device/device.h"

/* A note is the value, the kind of call, and 1 + the flag's index. */
enum { INDEX_BITS = 20, KIND_BITS = 64 - FLAG_VALUE_BITS - INDEX_BITS };

static void flush(struct signals *signals)
{
    if (signals->count)
        vendor->signal(signals->stream, signals->list, signals->count);
    signals->count = 0;
}

static void add(struct signals *signals, bool waits, flag *target, uint64_t value)
{
    const struct pinned *pinned = &signals->work->station->pinned;
    if (signals->count == MOST_SIGNALS)
        flush(signals);
    signals->list[signals->count++] = (struct signal){waits, pinned->device + ((char *)target - pinned->host), value};
}

static struct note *note_of(const struct signals *signals)
{
    return &signals->work->station->notes[signals->work->track];
}

void signals_start(struct signals *signals, const struct work *work, void *stream)
{
    signals->work = work;
    signals->stream = stream;
    signals->count = 0;
    signals->waits = false;
}

static void end_waits(struct signals *signals)
{
    if (!signals->waits)
        return;
    add(signals, false, &note_of(signals)->wait, 0);
    add(signals, false, &note_of(signals)->pulse, 1);
    signals->waits = false;
}

void signals_set(struct signals *signals, flag *target, uint64_t value)
{
    end_waits(signals);
    add(signals, false, target, value);
}

void signals_await(struct signals *signals, flag *target, uint64_t value)
{
    uint64_t index = (uint64_t)(target - signals->work->station->flags);
    add(signals, false, &note_of(signals)->wait,
        (value << KIND_BITS | signals->work->call.kind) << INDEX_BITS | (1 + index));
    add(signals, true, target, value);
    signals->waits = true;
}

void signals_send(struct signals *signals)
{
    end_waits(signals);
    flush(signals);
}

bool track_is_held(const struct station *station, int track, struct hitch *hitch)
{
    flag *note = &station->notes[track].wait;
    uint64_t wait = atomic_load(note);
    if (!wait)
        return false;
    hitch->index = wait % (1 << INDEX_BITS) - 1;
    hitch->kind = (wait >> INDEX_BITS) % (1 << KIND_BITS);
    hitch->wanted = wait >> (INDEX_BITS + KIND_BITS);
    hitch->found = atomic_load(&station->flags[hitch->index]);
    return hitch->found != hitch->wanted && atomic_load(note) == wait;
}

bool track_has_moved(const struct station *station, int track)
{
    flag *pulse = &station->notes[track].pulse;
    bool has_moved = atomic_load(pulse);
    if (has_moved)
        atomic_store(pulse, 0);
    return has_moved;
}

void track_release(const struct station *station, const struct hitch *hitch)
{
    atomic_store(&station->flags[hitch->index], hitch->wanted);
}
