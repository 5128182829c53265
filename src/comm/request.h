/* A request: an operation whose arguments have been checked, from its start until the program has its result. */
#ifndef COMM_REQUEST_H
#define COMM_REQUEST_H

#include "base/pool.h"
#include "comm/fault.h"
#include "comm/progress.h"
#include "comm/watchdog.h"

#include <string.h>

enum request_kind {
    REQUEST_COLLECTIVE,
    REQUEST_SEND,
    REQUEST_RECV,
    REQUEST_PROBE,
    REQUEST_FINALIZE,
    REQUEST_CREATION,
    REQUEST_AGREEMENT,
    REQUEST_GROUP,
    REQUEST_TASK,
};

/* A result, with a copy of its last error for whichever thread reads it. */
struct outcome {
    _Atomic tutti_status status;
    char *cause;
};

struct tutti_request {
    enum request_kind kind;
    tutti_comm *comm;    /* held, unless on_complete is set; NULL in a group or a task */
    tutti_caller caller; /* that has made it; not set in a group */
    union {
        struct list in_group;
        tutti_request *next_spare;
    };
    struct watchdog watchdog;
    union {
        struct { /* a collective */
            struct call call;
            _Atomic tutti_status status;
            struct list in_queue;
            bool is_started;
            void *extra; /* from the pool, for as long as the request lasts */
            size_t extra_bytes;
            double timeout_set_at; /* valid if its watchdog has a timeout */

            struct work *work; /* if a rank has a device, the steps are this work's */

            /* Set in a collective that the engine has started for itself. It frees the request, under the lock. */
            void (*on_complete)(tutti_request *request, tutti_status status);
            struct creation *creation; /* that this allgather is for; NULL once that has ended */
        };
        struct { /* a send, a receive, a probe or a finalize */
            tutti_envelope *envelope;
            union {
                uint64_t number; /* of a send or a receive, in the recorder */
                int *ticket;     /* of a probe that claims its message */
            };
            struct transfer transfer;
            struct alarm *alarm; /* of a send or a receive; valid if its watchdog has a timeout */
        };
        struct {                /* a creation */
            tutti_comm *parent; /* held, or NULL */
            bool is_hidden;     /* with TUTTI_NO_COLOR: the program never sees `comm`, so the request destroys it */
        };
        struct {                         /* an agreement on flags */
            struct agreement *agreement; /* NULL if it could not start */
            unsigned long long *flags;
        };
        struct {                 /* a group */
            struct list members; /* that are not complete */
            struct outcome first_error;
        };
        struct task {
            tutti_status (*step)(void *context);
            void *context;
            bool serves; /* the library's threads step it too */
            struct list in_tasks;
            struct outcome outcome;
            tutti_request *inner; /* the one operation that it stands for, until its last step; or NULL */
        } task;
    };
};

static inline bool is_message(enum request_kind kind)
{
    return kind == REQUEST_SEND || kind == REQUEST_RECV;
}

/* These two are pool_alloc() and pool_free() for a holder of the engine's lock. */
static inline tutti_request *request_take_spare(struct engine *engine)
{
    tutti_request *request = engine->spare_requests;
    if (unlikely(!request))
        return pool_alloc(sizeof *request);
    engine->spare_requests = request->next_spare;
    engine->spare_count--;
    return request;
}

static inline void request_keep_spare(struct engine *engine, tutti_request *request)
{
    enum { MOST_SPARES = 1 << 16 };
    if (unlikely(engine->spare_count == MOST_SPARES)) {
        pool_free(request, sizeof *request);
        return;
    }
    request->next_spare = engine->spare_requests;
    engine->spare_requests = request;
    engine->spare_count++;
}

static inline void outcome_set(struct outcome *outcome, tutti_status status)
{
    outcome->cause = status == TUTTI_OK ? NULL : strdup(tutti_last_error());
    store_release(&outcome->status, status); /* pairs with outcome_get(), after which the request may be gone */
}

extern THREAD_LOCAL int group_depth;

/* Returns `status`. An operation's error in its arguments passes through here, so that an open group fails too. */
tutti_status refuse(tutti_status status) __attribute__((cold));

/* Fills in what all kinds have, and holds the communicator. */
static inline void request_init(tutti_request *request, enum request_kind kind, tutti_comm *comm, tutti_caller caller)
{
    request->kind = kind;
    request->comm = comm;
    request->caller = caller;
    request->watchdog = (struct watchdog){0};
    comm_hold(comm);
}

/* Takes over a request that has not started, and which may be on the stack. Inside a group, it only adds it to the
 * group. Otherwise it starts it, and puts it in *handle or, with no handle, waits for it. */
tutti_status request_submit(tutti_request *request, tutti_request **handle);

/* Starts a send or a receive. Needs the engine's lock. */
void message_start(tutti_request *request, bool is_batched);

/* Takes the first steps of messages that no thread waits for yet. Needs the engine's lock. */
void messages_leave_running(struct engine *engine);

/* Waits for a started request, until clock_now() reaches `deadline`. */
tutti_status request_await(tutti_request *request, double deadline);

/* Releases all that a request holds, apart from its own memory. `status` is its result, or why it never started. */
void request_end(tutti_request *request, tutti_status status);

/* The host's part of tutti_group_end(). `end_on_devices` is NULL unless the group has operations on devices too. */
tutti_status group_end(tutti_request **request, tutti_status (*end_on_devices)(tutti_status status));

/* The cost model's time for this thread's group, whose operations it discards. */
double group_discard(bool predicts);

/* In blocking.c. Runs a collective in this thread, or returns TUTTI_PENDING if others are ahead of it. */
tutti_status collective_run_directly(tutti_comm *comm, const struct call *call, tutti_caller caller);

#endif
