/* Enqueues the works of a call or a group. A lone work goes on the caller's stream. Several fork from there onto their
 * tracks and join again, so that none waits behind another, even if ranks were given the same stream. */
#include "device/device.h"

#define PER_THREAD_STREAM ((void *)2) /* means another stream in each thread, so no other can enqueue on it */

/* NOLINTBEGIN(bugprone-macro-parentheses): their first arguments are names */
#define each_station(station, stations) \
    for (struct station *station = (stations); station; station = station->part.next)
#define each_work(work, works) for (struct work *work = (works); work; work = work->next)
/* NOLINTEND(bugprone-macro-parentheses) */

/* ---- Planning ---- */

/* Ranks that capture separate graphs cannot share events, and need not capture at the same time. */
static bool is_direct(const struct work *work, struct station *stations)
{
    const struct station *own = work->station;
    int capturing = 0;
    if (own->forwards || !own->is_whole || !work->capture)
        return !own->forwards && own->is_whole;
    each_station(station, stations)
        capturing += station->circle == own->circle && station->part.first->capture == work->capture;
    return capturing == own->team->size;
}

static int distance_of(const struct work *work)
{
    const struct team *team = work->station->team;
    int ahead = work->call.root - team->rank;
    return work_is_message(work) ? ((work->call.kind == CALL_SEND ? ahead : -ahead) + team->size) % team->size : 0;
}

/* Messages that share a track go by distance: the nearest that is pending is then first in line at both its ends. */
static void queue_on_track(struct work *work)
{
    int distance = distance_of(work);
    work->track = work_is_message(work) ? 1 + 2 * (distance % LANES) + (work->call.kind == CALL_RECV) : 0;
    struct work **place = &work->station->part.queues[work->track];
    while (*place && distance_of(*place) <= distance)
        place = &(*place)->next_on_track;
    work->next_on_track = *place;
    *place = work;
    work->station->part.tracks |= 1U << work->track;
}

struct station *batch_plan(struct work *works)
{
    struct station *stations = NULL, **last = &stations;
    each_work(work, works)
        work->station->part.first = NULL;
    each_work(work, works) {
        struct part *part = &work->station->part;
        if (part->first)
            continue;
        *part = (struct part){.first = work};
        *last = work->station;
        last = &part->next;
    }
    direct_pair(works);
    each_work(work, works) {
        struct part *part = &work->station->part;
        if (!work_is_message(work))
            work->is_direct = is_direct(work, stations);
        if (!work->is_direct)
            queue_on_track(work);
        part->is_forked |= work->stream != part->first->stream ||
                           (work->is_direct ? work->stream == PER_THREAD_STREAM : works->next != NULL);
    }
    return stations;
}

/* ---- Enqueuing ---- */

static void station_hop(struct station *station, void *stream, void *waiter)
{
    if (stream == waiter)
        return;
    vendor->record(stream, station->hop, false);
    vendor->await(waiter, station->hop, false);
}

static void *stream_of(struct station *station, int track)
{
    const struct part *part = &station->part;
    return part->is_forked ? station_stream(station, part->first->capture, track) : part->first->stream;
}

/* These link the lead with the caller's streams, and with the tracks, in the one direction or the other. */
static void link_streams(struct station *station, struct work *works, bool forks)
{
    void *lead = station->part.lead, *last = lead;
    each_work(work, works) {
        if (work->station == station && work->stream != last)
            station_hop(station, forks ? work->stream : lead, forks ? lead : work->stream);
        last = work->station == station ? work->stream : last;
    }
}

static void link_tracks(struct station *station, bool forks)
{
    void *lead = station->part.lead;
    for (int track = 1; track < TRACKS; track++)
        if (station->part.tracks >> track & 1)
            station_hop(station, forks ? lead : stream_of(station, track), forks ? stream_of(station, track) : lead);
}

/* In a graph, the wait for the last operation is a node, which sees the one before each launch. */
static void await_last_operation(struct station *station)
{
    uint64_t capture = station->part.first->capture;
    if (capture && capture == station->last_capture)
        vendor->await(station->part.lead, station->order_in_capture, false);
    else
        vendor->await(station->part.lead, station->order, capture);
}

static void record_last_operation(struct station *station)
{
    uint64_t capture = station->part.first->capture;
    vendor->record(station->part.lead, station->order, capture);
    if (capture) {
        vendor->record(station->part.lead, station->order_in_capture, false);
        station->last_capture = capture;
    }
}

/* Tells whether that was the work's last. */
static bool take_turn(struct station *station, int track)
{
    struct work **queue = &station->part.queues[track];
    device_select(station->device);
    bool is_last = (station->forwards ? forward_turn : staged_turn)(*queue, stream_of(station, track));
    *queue = is_last ? (*queue)->next_on_track : *queue;
    return is_last;
}

static bool can_only_end(const struct station *station)
{
    return station->forwards && forward_is_ending(station->part.queues[0]);
}

/* Ranks may differ in the number of a collective's turns, so those of two are never mixed. All ranks take their
 * communicators in one order. Tells whether there was a collective left. */
static bool enqueue_collective(struct station *stations)
{
    const struct station *first = NULL;
    each_station(station, stations)
        if (station->part.queues[0] && (!first || station->identity < first->identity))
            first = station;
    if (!first)
        return false;
    each_station(station, stations)
        station->part.is_due = station->part.queues[0] && station->identity == first->identity;
    for (bool has_more = true; has_more && vendor_status == TUTTI_OK;) {
        has_more = false;
        each_station(station, stations) {
            if (station->part.is_due && !can_only_end(station)) {
                station->part.is_due = !take_turn(station, 0);
                has_more = true;
            }
        }
    }
    each_station(station, stations)
        if (station->part.is_due)
            take_turn(station, 0);
    return true;
}

/* One turn on each track. Tells whether there was any to take. */
static bool enqueue_messages(struct station *stations)
{
    bool has_any = false;
    each_station(station, stations) {
        for (int track = 1; station->part.tracks >> track; track++) {
            if (station->part.queues[track]) {
                take_turn(station, track);
                has_any = true;
            }
        }
    }
    return has_any;
}

void batch_begin(struct station *stations, struct work *works)
{
    stations_count_batch(1);
    each_station(station, stations) {
        device_select(station->device);
        station->part.lead = stream_of(station, 0);
        link_streams(station, works, true);
        await_last_operation(station);
        link_tracks(station, true);
    }
    while (vendor_status == TUTTI_OK && (enqueue_collective(stations) || enqueue_messages(stations)))
        continue;
    direct_copy_pairs(works);
}

void batch_end(struct station *stations, struct work *works)
{
    each_station(station, stations) {
        device_select(station->device);
        link_tracks(station, false);
        record_last_operation(station);
        link_streams(station, works, false);
    }
    stations_count_batch(-1);
}
