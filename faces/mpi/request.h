/* Requests. Every operation is one, whether it is blocking, nonblocking or persistent.
 *
 * A request consists of parts, each an operation of the engine. They all start at once, so the engine alone takes them
 * to their end, whatever the program waits for meanwhile. */
#ifndef TUTTI_MPI_REQUEST_H
#define TUTTI_MPI_REQUEST_H

#include "comm.h"
#include "datatype.h"

#pragma GCC visibility push(hidden)

struct part {
    enum { PART_OTHER, PART_SEND, PART_SYNCHRONOUS_SEND, PART_RECV } kind; /* the class itself starts the first */
    int peer, tag;                                                         /* the engine's */
    struct data data;                                                      /* the request holds its type */
    struct staging *staging;                                               /* or NULL */
    tutti_envelope envelope;
    tutti_request *pending;
};

/* Any of these may be NULL. */
struct request_class {
    int (*start)(struct request *request);                      /* before the sends and receives start */
    int (*finish)(struct request *request);                     /* once all parts are complete, unless one failed */
    int (*report)(struct request *request, MPI_Status *status); /* each time that the program is told the outcome */
    int (*cancel)(struct request *request);
    int (*retire)(struct request *request); /* when the program has learned the outcome for good */
    void (*destroy)(struct request *request);
};

struct request {
    struct object object;
    const struct request_class *class;
    struct comm *comm;  /* held; or NULL */
    void *owner;        /* whose error handler it uses; at first `comm` */
    tutti_comm *engine; /* where the parts run; at first the communicator's */
    bool is_blocking, is_persistent, is_cancelled, owns_engine;
    enum { REQUEST_INACTIVE, REQUEST_ACTIVE, REQUEST_COMPLETE } state;
    atomic_bool is_marked_done; /* see request_start_manual() */
    uint64_t number;            /* grows with each start in the process */
    int error;
    char *cause;
    int part_count, parts_done;
    struct part *parts;
    MPII_Request_hook_function *hook; /* of a language binding, or NULL */
    void *hook_state;
    bool hook_copies_back; /* the program has its data only once the hook has seen the completion */

    struct request *next; /* in a backlog */
    size_t cost;          /* to that backlog */
};

/* ---- request.c ---- */

/* `bytes` is the size of a struct that starts with the request. All is zeroed. */
void *request_create(const struct request_class *class, size_t bytes, struct comm *comm, int part_count);

void part_set(struct part *part, int kind, const struct data *data, int peer, int tag);

/* Takes over a new request, unless there was an `error` in making it: runs it to its end, or starts it, or keeps it for
 * MPI_Start. In the last two cases it goes to *handle. */
int request_launch(struct request *request, int error, enum form form, MPI_Status *status, struct request **handle);

int request_start(struct request *request);

/* A `start` for a request whose one part lasts until any thread calls the second, after which the request may be gone.
 */
int request_start_manual(struct request *request);
void request_mark_done(struct request *request);

/* Tells whether an active request is complete, after waiting if asked to. */
bool request_advance(struct request *request, bool wait);

/* ---- status.c ---- */

/* Both take NULL. The first leaves MPI_ERROR alone. */
void status_set(MPI_Status *status, int source, int tag, size_t bytes);
void status_set_empty(MPI_Status *status);

/* ---- backlog.c: requests that go on with no handle ---- */

/* An orphan is a request that the program has freed before it was complete. */
void orphans_sweep(void); /* frees those that are complete */
int orphans_finish_sends(void);
void orphans_abandon(void);

/* Sends a copy of the part's data, at the cost of the buffer that serves the communicator. */
int buffer_send(struct comm *comm, const struct part *send);

/* Waits for the buffer's messages, and detaches it. There may be none. */
int buffer_close(struct backlog **buffer);

extern struct backlog *process_buffer;

struct session {
    struct object object;
    struct backlog *buffer;
};

#pragma GCC visibility pop

#endif
