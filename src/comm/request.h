/* An operation that has been accepted, from its start until its result is handed over. */
#ifndef COMM_REQUEST_H
#define COMM_REQUEST_H

#include "comm/engine.h"
#include "comm/fault.h"

enum request_kind {
    REQUEST_COLLECTIVE,
    REQUEST_SEND,
    REQUEST_RECV,
    REQUEST_PROBE,
    REQUEST_FINALIZE,
    REQUEST_CREATION,
    REQUEST_GROUP,
    REQUEST_TASK,
};

struct tutti_request {
    enum request_kind kind;
    tutti_comm *comm; /* held, but by an exchange; NULL in a group or a task */
    struct list in_group;
    struct watchdog watchdog;
    union {
        struct { /* a collective */
            struct call call;
            _Atomic tutti_status status;
            struct list in_queue;
            bool is_started;
            void *extra; /* from the pool, for as long as the request lasts */
            size_t extra_bytes;

            /* The engine's own call, which frees itself. It is for this making, unless that has ended. */
            bool is_exchange;
            struct creation *creation;

            /* If a rank has a device, the steps are this work's. A relayed request is the proxy's own. */
            struct work *work;
            bool is_proxied;
        };
        struct { /* a send, a receive, a probe or a finalize */
            struct transfer transfer;
            tutti_envelope *envelope;
            int *ticket;     /* of a probe that claims its message */
            uint64_t number; /* in the recorder */
        };
        struct {                /* a making */
            tutti_comm *parent; /* held, or NULL */
            bool is_hidden;     /* the program never sees the communicator */
        };
        struct {                 /* a group */
            struct list members; /* that are not complete */
            tutti_status result;
            char *cause;
        };
        struct task {
            tutti_status (*step)(void *context);
            void *context;
            bool serves; /* the library's threads step it too */
            struct list in_tasks;
            _Atomic tutti_status status;
            char *cause;
        } task;
    };
};

extern THREAD_LOCAL int group_depth;

/* Every operation returns its refusal through this, so that a group can remember it. */
tutti_status refuse(tutti_status status) __attribute__((cold));

/* Fills in what all kinds have, and holds the communicator. */
static inline void request_init(tutti_request *request, enum request_kind kind, tutti_comm *comm)
{
    request->kind = kind;
    request->comm = comm;
    request->watchdog = (struct watchdog){0};
    comm_hold(comm);
}

/* Takes over a request that is not started, and which may be on the stack. It is noted in this thread's group, or
 * started and put in *handle, or with no handle waited for. */
tutti_status request_submit(tutti_request *request, tutti_request **handle);

/* The same, but it is run on the host whether or not a rank has a device. */
tutti_status request_accept(tutti_request *request, tutti_request **handle);

/* Waits for a started request, until clock_now() == deadline. */
tutti_status request_await(tutti_request *request, double deadline);

/* Lets go of all that a request has, apart from its own memory. `status` is its result, or why it never started. */
void request_end(tutti_request *request, tutti_status status);

/* ---- queue.c ---- */

/* Runs a blocking collective, unless others are ahead of it: then it returns TUTTI_PENDING. */
tutti_status queue_bypass(tutti_comm *comm, const struct call *call);

/* These need the engine's lock, which the last two let go of meanwhile. The service thread runs no user's operator. */
void queue_append(tutti_comm *comm, tutti_request *request);
enum progress queue_drive(tutti_comm *comm, bool in_service);
enum progress queues_drive(bool in_service);

bool queues_are_empty(void);
void queues_open(void);

/* Ends the collectives of a communicator that has failed, and waits for any thread that is inside one. */
void queue_drain(tutti_comm *comm);

/* ---- task.c ---- */

extern atomic_int task_count, serving_count; /* of those that are not complete; of those among them that serve */

enum progress tasks_drive(bool in_service); /* without the engine's lock */
tutti_status task_result(const struct task *task);

/* ---- messages.c ---- */

void message_start(tutti_request *request); /* needs the engine's lock */
tutti_status message_result(tutti_request *request, tutti_status status);

#endif
