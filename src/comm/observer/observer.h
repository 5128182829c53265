/* An observer: one rank of another library's communicator. That library's threads only write to memory here, in
 * calls.c. All else is done on the ticks of the observers' thread, in an engine of their own. There each has a
 * tutti_comm that runs no operation, but carries the flight recorder, the status queries and the ranks' fates. */
#ifndef COMM_OBSERVER_H
#define COMM_OBSERVER_H

#include "base/tree.h"
#include "boot/registry.h"
#include "comm/comm.h"

/* A host may enqueue far ahead of its GPU, and a group may run many calls at once. */
enum { QUEUED_CALLS = 4096, RUNNING_CALLS = 1024 };

/* The collectives of a rank, or its messages. Each has a number, from 1. */
struct call_queue {
    /* Written by the thread that enqueues. */
    _Atomic uint64_t enqueued;
    struct queued_call {
        _Atomic uint64_t number; /* 0 while it is being written */
        _Atomic uint64_t packed, bytes;
        _Atomic uint64_t digest; /* of this call and all before it */
    } calls[QUEUED_CALLS];

    /* Written by the thread that starts and stops the calls' parts. */
    _Atomic uint64_t reached; /* the last call of which a part has started */
    _Atomic uint64_t stops;   /* of whole calls */
    atomic_int running;
    _Atomic double busy_since, busy_seconds;
    struct tutti_running_call {
        tutti_observer *observer;
        struct call_queue *queue;
        _Atomic uint64_t number;
        atomic_int parts;
        _Atomic uint32_t ordinal; /* of a message, among those of its kind with its peer; by calls_record() */
    } runs[RUNNING_CALLS];
};

/* The least value that any rank has in a part of the tree, and that rank. */
struct least {
    uint64_t value;
    int64_t rank;
};

/* What a rank tells its neighbours in the tree, whenever it changes. */
struct progress_note {
    struct least started; /* counts of collectives, on the sender's side of the tree */
    struct least enqueued, begun;
    struct least busy_percent; /* of the time, in collectives */
    uint64_t number, digest;   /* of the last collective that the sender has started */
    uint32_t has_heard;        /* from the receiver */
    uint32_t is_last;
};

struct observed_wait {
    uint64_t moves;
    double seconds;
};

struct tutti_observer {
    struct call_queue collectives, messages;
    uint64_t digest, next_sequence[TUTTI_OBSERVED_SEND]; /* the enqueuing thread's own */

    /* A lock that is only ever tried, for writing to the recorder. It is also held while `comm` is NULL. */
    atomic_bool is_recording;
    tutti_comm *comm;
    _Atomic uint32_t (*message_counts)[2]; /* by peer: sends and receives that have started */

    _Atomic uint64_t begun;  /* the program's calls of collectives that need all ranks */
    atomic_uchar begun_kind; /* 1 + the enum call_kind of the last, until a collective is enqueued; or 0 */
    atomic_int thread;
    atomic_bool has_withdrawn, is_destroyed;
    bool has_parts, infers_waits;

    /* Constant once `is_joined` is set. */
    atomic_bool is_joined;
    uint64_t id;
    int rank, size;
    char name[NAME_BYTES];

    /* The rest belongs to the observers' thread, or needs the engine's lock. */
    tutti_observer *next;
    bool is_over;
    double destroyed_at;
    struct subscription subscription;
    uint64_t changes_seen;
    double changed_at;
    int *global_ranks;

    /* watch.c's own. */
    struct neighbour {
        int rank;
        bool has_heard;
        struct progress_note sent, heard;
    } neighbours[TREE_MAX_CHILDREN + 1];
    int neighbour_count;
    struct least started_by_leavers;
    double busy_seconds, busy_share;
    struct observed_wait collective_wait, message_wait, launch_wait;
    struct probing {
        uint64_t matched; /* the peers of all running messages up to this one have started theirs */
        uint64_t pending; /* the message whose peer has yet to answer, or 0 */
        int count;
    } probing;
};

/* ---- calls.c ---- */

/* Copies call `number`. False if it has not been enqueued, or has been overwritten. */
bool calls_read(const struct call_queue *queue, uint64_t number, struct call_record *record, uint64_t *digest);

/* Brings the recorder up to date, unless another thread is doing so. */
void calls_record(tutti_observer *observer);

/* ---- watch.c; these need the engine's lock ---- */

/* Tells the neighbours of this rank's progress, and diagnosis of its waits. `seconds` have passed since the last. */
void watch_tick(tutti_observer *observer, double seconds);
void watch_receive(tutti_comm *comm, const struct control_message *message, int sender);
void watch_close(tutti_observer *observer);

/* ---- ranks.c; only ranks_update() is called with the engine's lock ---- */

/* Gives a joined observer its communicator, and publishes the rank. False if out of memory. */
bool ranks_open(struct engine *engine, tutti_observer *observer, int global_rank);

/* Adds the ranks that the registry has learned of. */
void ranks_update(tutti_observer *observer);
void ranks_close(tutti_observer *observer);

#endif
