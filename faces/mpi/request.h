/* Requests. Every message and collective off the fast path is one, whether blocking, nonblocking or persistent.
 *
 * A request consists of parts, each an operation of the engine. All parts start at once, so the engine completes
 * them without help from this layer, whatever the program waits for meanwhile. */
#ifndef TUTTI_MPI_REQUEST_H
#define TUTTI_MPI_REQUEST_H

#include "comm.h"
#include "datatype.h"

#pragma GCC visibility push(hidden)

struct part {
    /* request_start() skips PART_OTHER, which the class's `start` may start. */
    enum { PART_OTHER, PART_SEND, PART_SYNCHRONOUS_SEND, PART_RECV } kind;
    int peer, tag;    /* in the engine's numbering */
    struct data data; /* the request holds its type */
    tutti_envelope envelope;
    tutti_request *pending;
    tutti_receipt receipt; /* of a send that was complete at once; or 0 */
};

/* What differs between kinds of request. Any member may be NULL. */
struct request_class {
    int (*start)(struct request *request); /* before the sends and receives start */
    /* For a request whose operations cannot all start at once. Sets the `pending` of its one part to an operation that
     * it waits for, and that the class will free; or to NULL once there is none. `blocks` if the program waits too. */
    void (*find_pending)(struct request *request, bool blocks);
    int (*finish)(struct request *request); /* once all parts are complete, unless one failed */
    /* Fills the status, each time that the program asks for it. */
    int (*report)(struct request *request, MPI_Status *status);
    int (*cancel)(struct request *request);
    int (*retire)(struct request *request); /* once, when the program completes or frees the request */
    void (*destroy)(struct request *request);
};

struct request {
    struct object object;
    const struct request_class *class;
    struct comm *comm;   /* held; or NULL */
    void *owner;         /* the object whose error handler is used; `comm` by default */
    tutti_caller caller; /* of a persistent request: the function that has made it */
    tutti_comm *tutti;   /* where the parts run; comm->tutti by default */
    bool is_blocking, is_persistent, is_cancelled, is_orphan, owns_tutti;
    bool is_simple;      /* for request_wait_simple(): one part, and no hook, error, cancel or fault tolerance */
    bool is_interrupted; /* the latest request_advance() found a receive from any source, and an unacknowledged death */
    enum { REQUEST_INACTIVE, REQUEST_ACTIVE, REQUEST_COMPLETE } state;
    atomic_bool is_marked_done; /* see request_start_manual() */
    uint64_t number;            /* orders the process's requests by when they started */
    int error;
    char *cause;
    int part_count, parts_done;
    struct part *parts;
    MPII_Request_hook_function *hook; /* of a language binding, or NULL */
    void *hook_state;
    bool hook_copies_back; /* the hook copies received data to the program's buffer on completion */

    struct request *next; /* in a detached_list, or among the spares */
    size_t cost;          /* bytes that it counts for in that list */
};

/* ---- short_send.c ---- */

/* Stands for every nonblocking send that is complete at once, as most short ones are. It has no state, and its handles
 * are the sends' receipts, in a range that no ABI predefines. So that no handle can name two sends, they all get that
 * of receipt 0 once the range is used up. */
extern struct request complete_send;
enum { FIRST_RECEIPT_NUMBER = 7 << 28, RECEIPT_NUMBERS = 1 << 28 };

static inline MPI_Request handle_of_receipt(tutti_receipt receipt)
{
    return (MPI_Request)(handle_base + FIRST_RECEIPT_NUMBER + (receipt < RECEIPT_NUMBERS ? receipt : 0));
}

static inline tutti_receipt receipt_of_handle(MPI_Request handle)
{
    return (uintptr_t)handle - handle_base - FIRST_RECEIPT_NUMBER;
}

/* One of those sends that MPI_Cancel has given a request, which its handle now stands for. */
struct short_send {
    struct request request;
    tutti_receipt receipt;
    struct short_send *next;
};

void short_send_add(struct short_send *send);
void short_send_remove(struct request *request);

/* One of those, or else complete_send. NULL if the handle is no receipt. */
struct request *short_send_of(MPI_Request handle);

/* NULL for a null, stale or wild handle. */
static ALWAYS_INLINE struct request *request_of(MPI_Request handle)
{
    return likely(is_run_time_number((uintptr_t)handle - handle_base)) ? object_find(KIND_REQUEST, (uintptr_t)handle)
                                                                       : short_send_of(handle);
}

/* ---- request.c ---- */

/* Returns a zeroed request. `bytes` is the size of a struct whose first member is the struct request. */
void *request_create(const struct request_class *class, size_t bytes, struct comm *comm, int part_count);

void part_set(struct part *part, int kind, const struct data *data, int peer, int tag);

/* Takes ownership of a new request. If `error` is set, releases the request and returns that. Otherwise runs it to
 * completion (BLOCKING), starts it (NONBLOCKING) or leaves it inactive (PERSISTENT). The last two forms set *handle. */
int request_launch(struct request *request, int error, enum form form, MPI_Status *status, struct request **handle);

int request_start(struct request *request);

/* The end of request_start(), for a caller that has started the one part itself, with that result. */
void request_set_started(struct request *request, tutti_status status);

/* A nonblocking request that request_wait_simple() has completed, with its handle; or NULL. Only its part must be set.
 */
struct request *request_reuse(struct comm *comm);
void requests_free_spares(void);

/* Does all of MPI_Wait for a request that is_simple, and returns true. If it returns false, the general path must go
 * on. *handle is cleared if the request is gone. */
bool request_wait_simple(struct request **handle, MPI_Status *status);

static inline bool request_is_active(const struct request *request)
{
    return request && request->state != REQUEST_INACTIVE;
}

/* Sets the status and returns the error of a request, which may be NULL. Unless `keep` is set, a complete one becomes
 * inactive if it is persistent, and is otherwise released and *handle cleared. */
int request_return_result(struct request **handle, MPI_Status *status, bool keep);

/* A class's `start` for a request with one part, which stays pending until some thread calls request_mark_done().
 * The request may be freed as soon as it is marked. */
int request_start_manual(struct request *request);
void request_mark_done(struct request *request);

/* Tells whether an active request is complete, after waiting if asked to. An interruption ends the wait too. */
bool request_advance(struct request *request, bool wait);

/* ---- pt2pt.c ---- */

extern const struct request_class pt2pt_class;

/* A nonblocking request with one part, which holds no data: its buffer is plain and on the host. */
struct request *plain_request_create(const struct request_class *class, struct comm *comm, int kind);

/* ---- request_array.c ---- */

void request_arrays_close(void);

/* ---- status.c ---- */

/* Both accept NULL. status_set() leaves MPI_ERROR unchanged. */
void status_set(MPI_Status *status, int source, int tag, size_t bytes);
void status_set_empty(MPI_Status *status);

/* ---- detached.c: requests that go on with no handle ---- */

/* An orphan is a request that the program has freed before it was complete. */
void orphans_sweep(void); /* frees those that are complete */
int orphans_finish_sends(void);
void orphans_abandon(void);

/* MPI_Bsend: sends a copy of the part's data, counted against the communicator's attached buffer, or else its
 * session's, or else the process's. *detached gets a reference to that send. */
int buffer_send(struct comm *comm, const struct part *send, struct request **detached);

/* Takes such a send out of its buffer, and returns whether its part is now the caller's to complete. It is not while a
 * flush or another thread has it. */
bool buffer_take_back(struct request *send);

/* Waits for the buffered sends, and detaches the buffer. *buffer may be NULL. */
int buffer_close(struct detached_list **buffer);

extern struct detached_list *process_buffer;

struct session {
    struct object object;
    struct detached_list *buffer;
};

#pragma GCC visibility pop

#endif
