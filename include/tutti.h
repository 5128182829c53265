/* Tutti: collective communication over shared memory and networks. This header is the reference.
 *
 * Results      Every call returns TUTTI_OK or the kind of error; tutti_last_error() then has the cause in words.
 *              A call refused for its arguments has no effect. Any other error, a truncated message apart, fails
 *              the communicator: its pending and later operations return the same first cause.
 * Waiting      An operation's last argument is where to put its request. Given NULL, the call returns when the
 *              operation is complete. Otherwise it returns at once, and the buffers and arrays that it was given
 *              belong to Tutti until tutti_wait(). Operations advance while the program computes.
 * Order        All ranks start a communicator's collectives in the same order, and they run in that order.
 * Threads      Any thread may call any function. A process may hold several ranks, one a thread, or all driven
 *              by one thread with requests or inside a group.
 * Buffers      need no alignment, and may be NULL where no element is read or written. Input and output do not
 *              overlap, except exactly as each operation gives under "in place".
 * Numbers      All ranks get the same bits, and the same job gets the same bits every time, on every instruction
 *              set. On one host, inputs are combined in rank order, and 8- and 16-bit floats in float32 with one
 *              rounding, so an element's result depends on neither the count nor its offset. TUTTI_REPRODUCIBLE=1
 *              gives those same bits on any number of hosts. Without it, float16 and float8 are still rounded once,
 *              and bfloat16 at most about log2(hosts) + 2 times.
 */
#ifndef TUTTI_H
#define TUTTI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TUTTI_VERSION_MAJOR 0
#define TUTTI_VERSION_MINOR 1
#define TUTTI_VERSION_PATCH 0

/* ---- Results ---- */

#define TUTTI_STATUSES(X)                                              \
    X(TUTTI_OK, "success")                                             \
    X(TUTTI_PENDING, "not complete yet")                               \
    X(TUTTI_ERR_ARGUMENT, "invalid argument")                          \
    X(TUTTI_ERR_USAGE, "call not allowed here")                        \
    X(TUTTI_ERR_SETTING, "invalid setting")                            \
    X(TUTTI_ERR_MEMORY, "out of memory")                               \
    X(TUTTI_ERR_SYSTEM, "system call failed")                          \
    X(TUTTI_ERR_DEVICE, "a device's driver failed")                    \
    X(TUTTI_ERR_TRUNCATED, "message longer than the receive buffer")   \
    X(TUTTI_ERR_MISMATCH, "ranks made different calls")                \
    X(TUTTI_ERR_LOST, "a rank exited, left or cannot be reached")      \
    X(TUTTI_ERR_TIMEOUT, "deadline passed")                            \
    X(TUTTI_ERR_ABORTED, "a rank aborted or revoked the communicator") \
    X(TUTTI_ERR_CANCELLED, "request cancelled")                        \
    X(TUTTI_ERR_QUORUM, "this rank is not among those that may go on") \
    X(TUTTI_ERR_UNACKNOWLEDGED, "a rank is lost, and the receive is still pending")

#define TUTTI_ENUMERATOR(name, ...) name,
typedef enum tutti_status { TUTTI_STATUSES(TUTTI_ENUMERATOR) } tutti_status;

/* The fixed text of a status, as listed above. */
const char *tutti_status_text(tutti_status status);

/* Why this thread's last failed call failed, in one line. Valid until its next failed call; "" before the first. */
const char *tutti_last_error(void);

/* The loaded library's version, as "MAJOR.MINOR.PATCH". */
const char *tutti_version(void);

/* ---- Types and operators ---- */

/* Enumerator, name, bytes. Floats are IEEE 754's, apart from bfloat16 and the two 8-bit formats of the Open Compute
 * Project: e5m2 overflows to infinity; e4m3 has none, and saturates at 448. */
#define TUTTI_TYPES(X)               \
    X(TUTTI_INT8, "int8", 1)         \
    X(TUTTI_UINT8, "uint8", 1)       \
    X(TUTTI_INT16, "int16", 2)       \
    X(TUTTI_UINT16, "uint16", 2)     \
    X(TUTTI_INT32, "int32", 4)       \
    X(TUTTI_UINT32, "uint32", 4)     \
    X(TUTTI_INT64, "int64", 8)       \
    X(TUTTI_UINT64, "uint64", 8)     \
    X(TUTTI_FLOAT8_E4M3, "e4m3", 1)  \
    X(TUTTI_FLOAT8_E5M2, "e5m2", 1)  \
    X(TUTTI_FLOAT16, "float16", 2)   \
    X(TUTTI_BFLOAT16, "bfloat16", 2) \
    X(TUTTI_FLOAT32, "float32", 4)   \
    X(TUTTI_FLOAT64, "float64", 8)

typedef enum tutti_type { TUTTI_TYPES(TUTTI_ENUMERATOR) TUTTI_TYPE_COUNT } tutti_type;

size_t tutti_type_size(tutti_type type);      /* 0 if there is no such type */
const char *tutti_type_name(tutti_type type); /* NULL if there is no such type */

/* Data that does not lie in one piece. Added to an operation's type, each flag says that this buffer argument points to
 * a packer, which copies any part of the buffer that it stands for out or in. Other ranks see no difference, and
 * one packer for both buffers is "in place". A packer needs both functions. They may run in any thread, even the
 * library's own; they must not wait, and must not call Tutti. */
enum { TUTTI_PACKED_SEND = 1 << 8, TUTTI_PACKED_RECV = 1 << 9 };

typedef struct tutti_packer {
    void (*pack)(const struct tutti_packer *packer, size_t offset, void *to, size_t bytes);
    void (*unpack)(const struct tutti_packer *packer, size_t offset, const void *from, size_t bytes);
} tutti_packer;

/* Integers wrap; their average is the wrapped sum, divided toward zero. Floats round to nearest even and keep
 * subnormals, whatever the thread's floating-point mode; their average is divided before it is rounded. In min and
 * max, NaN wins and -0 is less than +0. A NaN result is always the same one: all bits set but the sign.
 * Bitwise and logical operators take integers only; logical ones give 0 or 1. */
#define TUTTI_OPS(X)      \
    X(TUTTI_SUM, "sum")   \
    X(TUTTI_PROD, "prod") \
    X(TUTTI_MIN, "min")   \
    X(TUTTI_MAX, "max")   \
    X(TUTTI_AVG, "avg")   \
    X(TUTTI_BAND, "band") \
    X(TUTTI_BOR, "bor")   \
    X(TUTTI_BXOR, "bxor") \
    X(TUTTI_LAND, "land") \
    X(TUTTI_LOR, "lor")   \
    X(TUTTI_LXOR, "lxor")

enum { TUTTI_OPS(TUTTI_ENUMERATOR) TUTTI_OP_COUNT };
typedef int tutti_op; /* one of the above, or one made below, which serves all of the process's communicators */

const char *tutti_op_name(tutti_op op); /* "premulsum" or "user" for one made below; NULL if there is none */

/* A sum in which this rank's input is first multiplied by *scalar, an element of `type`. Ranks' scalars may differ.
 * Products are formed in the precision of the sum, so on one host 8- and 16-bit floats are still rounded once. */
tutti_status tutti_op_create_premul_sum(tutti_op *op, const void *scalar, tutti_type type);

/* Sets right[i] = left[i] OP right[i] for `count` operands, where `left` comes from the lower ranks. It must be
 * associative and must not call Tutti. It runs only in the program's threads, inside their calls to Tutti. */
typedef void tutti_combine(const void *left, void *right, size_t count, void *context);

/* The longest operand that the ranks of a host combine in shared memory. Longer ones travel as messages, which is
 * slower, and are bracketed as the algorithm has it unless TUTTI_REPRODUCIBLE is set. */
enum { TUTTI_MAX_OPERAND = 256 };

/* The user's own operator. An operand is `operand_bytes` long, such as a struct: a call's counts, in elements of its
 * type, must come to whole operands. Unless `commutative`, operands meet in rank order on any number of hosts. */
tutti_status tutti_op_create(tutti_op *op, tutti_combine *combine, void *context, size_t operand_bytes,
                             int commutative);

/* Operations already started with it are not affected. */
tutti_status tutti_op_destroy(tutti_op op);

/* Sets right[i] = left[i] OP right[i] in this process, with the bits that two ranks would get. `op` is built in. */
tutti_status tutti_reduce_local(const void *left, void *right, size_t count, tutti_type type, tutti_op op);

/* ---- Requests and groups ---- */

typedef struct tutti_request tutti_request;

/* Each returns the operation's result and frees the request, or returns TUTTI_PENDING and keeps it.
 * A NULL request is complete, and is what an operation may give if it succeeds at once. */
tutti_status tutti_wait(tutti_request *request);
tutti_status tutti_wait_for(tutti_request *request, double seconds);
tutti_status tutti_test(tutti_request *request);

/* Neither frees a request. tutti_is_complete() makes no progress. tutti_wait_any() gives TUTTI_OK once any request is
 * complete, or TUTTI_PENDING after `seconds`. */
int tutti_is_complete(tutti_request *request);
tutti_status tutti_wait_any(tutti_request *const *requests, size_t count, double seconds);

/* Gives one pending operation, or each in a group, a timeout of its own in place of tutti_comm_set_timeout()'s:
 * shorter, longer, or 0 for never. It has the same effects, and passes even if no thread waits, except in a finalize or
 * with a user's operator, which advance only in the program's calls. A request that is NULL or complete is left alone,
 * and a task has no timeout. A message's counts from its own last progress, and a collective's on a subset from the end
 * of that subset's creation.
 *
 * While a collective with a timeout of its own runs, no other timeout applies to those queued behind it. While one
 * without runs, the timeouts that they have of their own apply as well as the communicator's. */
tutti_status tutti_request_set_timeout(tutti_request *request, double seconds);

/* An operation of the program's own. Whatever its threads wait for in Tutti, they call `step`, one at a time, until it
 * returns anything but TUTTI_PENDING. A step may start and test operations, but must not wait. If it depends on
 * anything else, a change of that is followed by tutti_task_wake(). */
tutti_status tutti_task_start(tutti_status (*step)(void *context), void *context, tutti_request **request);
void tutti_task_wake(void);

/* A task that the library's own thread steps too, so it answers messages while the program computes. Its step looks at
 * a request with tutti_is_complete(), and waits only for one that is complete. */
tutti_status tutti_task_serve(tutti_status (*step)(void *context), void *context, tutti_request **request);

/* For a thread that a library starts behind the program's back. Like Tutti's own, it will run none of the user's
 * operators, and only the tasks that serve. */
void tutti_thread_hide(void);

/* Operations that this thread calls between the two are only noted, and must pass NULL for their request. The
 * outermost end starts them all, and is complete when they all are; so their order cannot deadlock. If one was
 * refused, the end returns its error and starts none. */
tutti_status tutti_group_start(void);
tutti_status tutti_group_end(tutti_request **request);

/* Ends the group like tutti_group_end(), but the outermost end starts nothing. *seconds, unless NULL, is how long the
 * cost model expects its collectives and messages to take. */
tutti_status tutti_group_discard(double *seconds);

/* ---- Communicators ---- */

typedef struct tutti_comm tutti_comm;

enum { TUTTI_MAX_RANKS = 1 << 20, TUTTI_MAX_HOST_RANKS = 1024 };

/* The address of one communicator's bootstrap, and a random key. Pass it to the ranks by a private channel.
 * TUTTI_SECRET, if it is set, must be the same on all. Without it, another user's process on this host is refused. */
typedef struct tutti_id {
    char bytes[128];
} tutti_id;

/* The calling process is the bootstrap root, so it must live until all ranks have joined. It need not be a rank. */
tutti_status tutti_id_create(tutti_id *id);

enum {
    TUTTI_ID_PUBLIC = 1, /* anybody may read it, so hosts must also prove TUTTI_SECRET, or else the user's key file */
    TUTTI_ID_LOCAL = 2,  /* all ranks are in this network namespace, so no port is opened for the bootstrap */
};

tutti_status tutti_id_create_with(tutti_id *id, unsigned flags);

/* Fails unless the id is public. Check each id that comes from a store that outsiders can write to. */
tutti_status tutti_id_check_public(const tutti_id *id);

/* An id that each rank can compute: rank 0 will be the bootstrap root at `address`, "HOST:PORT" or "[IPV6]:PORT".
 * It is public, and serves one communicator after another. */
tutti_status tutti_id_at(tutti_id *id, const char *address);

/* Closes the bootstrap of an id that will not be used, if this process is its root. */
tutti_status tutti_id_discard(const tutti_id *id);

/* The calls that make a communicator are operations like any other. One that blocks sets *comm to NULL if it fails.
 * With a request or in a group, *comm is set at once, may be named, given a timeout or aborted meanwhile, and must be
 * destroyed whatever the result. */
tutti_status tutti_comm_init(tutti_comm **comm, const tutti_id *id, int rank, int size, tutti_request **request);

/* One rank for each process that the launcher started, named "world". With no launcher, a world of one rank.
 * Calling it again on all ranks makes a new world, which takes in the ranks that the launcher has replaced. A process
 * that such a rank starts has a world of its own. */
tutti_status tutti_comm_init_world(tutti_comm **comm);

/* Asks the launcher to kill all of the job's processes, this one too, and to give it that exit status. Does nothing
 * unless tutti_comm_init_world() has found PMI or PMIx. It may return, and the caller should then exit. */
void tutti_launcher_abort(int status, const char *reason);

/* Which of the job's programs this process is, as in `mpirun a : b`, from 0; or -1 if the launcher does not say. Call
 * it after tutti_comm_init_world(), and not during another. */
int tutti_launcher_appnum(void);

/* A TUTTI_SECRET with this prefix was made up by a launcher for a job on one host. It guards that world, and no id. */
#define TUTTI_MADE_UP_SECRET "made-by-tutti-run:"

/* All `size` ranks in this process: comms[r] is rank r. */
tutti_status tutti_comm_init_all(tutti_comm **comms, int size);

enum { TUTTI_NO_COLOR = -1 };

/* A collective of `parent`. Ranks of one color (0 or more) form a communicator, ordered by key and then by their
 * rank in the parent. A rank with TUTTI_NO_COLOR gets NULL. */
tutti_status tutti_comm_split(tutti_comm *parent, int color, int key, tutti_comm **comm, tutti_request **request);
tutti_status tutti_comm_dup(tutti_comm *parent, tutti_comm **comm, tutti_request **request);

/* Frees this rank's communicator; NULL is allowed. It waits for no other rank, but lets what this rank has sent arrive.
 * Operations still pending end with TUTTI_ERR_ABORTED, as after tutti_comm_abort(). A process that exits without
 * this call counts as lost. */
tutti_status tutti_comm_destroy(tutti_comm *comm);

/* A destroy that is prompt whatever the other ranks do: what this rank has sent gets a quarter of a second to arrive.
 * Unlike tutti_comm_abort(), it fails no rank that has all it needs from this one. */
tutti_status tutti_comm_abandon(tutti_comm *comm);

/* The first half of a destroy or an abandon, one of which must be the next call on `comm`. It ends the pending
 * operations, but does not wait for the device. A destroy does wait, perhaps behind another communicator's operation on
 * the same stream. So to end several communicators, close them all first. */
tutti_status tutti_comm_close(tutti_comm *comm);

int tutti_comm_rank(const tutti_comm *comm); /* -1 for NULL, or until a split is complete */
int tutti_comm_size(const tutti_comm *comm); /* likewise */

/* The host of a rank, numbered from 0 in the order of the hosts' lowest ranks; -1 if there is no such rank. */
int tutti_comm_host(const tutti_comm *comm, int rank);

/* A random number that stands for a rank's process, in every communicator and job; 0 if there is no such rank. */
unsigned long long tutti_comm_process(const tutti_comm *comm, int rank);

/* The number that a rank has in the parent, of a complete split, subset or shrink; otherwise -1. */
int tutti_comm_parent_rank(const tutti_comm *comm, int rank);

/* The name in this rank's messages, cut to 63 bytes. */
tutti_status tutti_comm_set_name(tutti_comm *comm, const char *name);

/* The numbers by which the user knows the ranks: ranks[r], 0 or more, is rank r's. Where they are not the ranks' own,
 * errors, warnings and `tutti status` give both, as in "rank 1 (global rank 3)". Any rank may write the text that all
 * get, so all should pass the same list, which is copied. It needs tutti_comm_size(), so an init may still be pending.
 *
 * By default they are the ranks in the first ancestor: a communicator inherits those that its parent has as it is made.
 * Ranks that a grow adds have none, unless the parent's are its own ranks. */
tutti_status tutti_comm_set_global_ranks(tutti_comm *comm, const int *ranks);
int tutti_comm_global_rank(tutti_comm *comm, int rank); /* -1 unless reports give one beside that rank */

/* An operation that waits this long with no progress fails with TUTTI_ERR_TIMEOUT; 0 means never. The default is the
 * parent's, or the setting TUTTI_TIMEOUT. */
tutti_status tutti_comm_set_timeout(tutti_comm *comm, double seconds);

/* ---- Ports, by which jobs that were started apart meet ----
 *
 * A port's name is text, and like an id it carries a random key. Any number of clients may connect, and wait in line.
 */

enum { TUTTI_PORT_NAME_BYTES = 192, TUTTI_PORT_MESSAGE_BYTES = 256 };

/* `flags` is 0 or TUTTI_ID_LOCAL. The port stays open until this process closes it or exits. */
tutti_status tutti_port_open(char name[TUTTI_PORT_NAME_BYTES], unsigned flags);
tutti_status tutti_port_close(const char *name);
int tutti_port_is_local(const char *name);

/* The port's process accepts the earliest client, and the two swap their messages, such as an id for a communicator.
 * Each gives TUTTI_ERR_CANCELLED once the port is closed, and TUTTI_ERR_TIMEOUT after TUTTI_TIMEOUT, or after `seconds`
 * if that is sooner and not 0. `awaited` says in the reports of a long wait who has not come, and may be NULL. */
tutti_status tutti_port_accept(const char *name, void *message, size_t bytes, double seconds, const char *awaited);
tutti_status tutti_port_connect(const char *name, void *message, size_t bytes, double seconds);

/* ---- Starting more processes, through the launcher that tutti_comm_init_world() has found ---- */

typedef struct tutti_program {
    char **argv;                  /* ends in NULL; each word is letters, digits and "/._-+%" */
    int count;                    /* of processes */
    const char *hosts, *hostfile; /* in the launcher's own syntax; NULL leaves the choice to it */
} tutti_program;

/* Hydra and Open MPI's launcher can. They start the programs as one new job, which is told the name of `port`. */
int tutti_launcher_can_spawn(void);
tutti_status tutti_launcher_spawn(const tutti_program *programs, int count, const char *port);

/* The port that this job was told of, or "". Tutti's own launcher passes it in TUTTI_PARENT_PORT. */
tutti_status tutti_launcher_parent_port(char name[TUTTI_PORT_NAME_BYTES]);

/* How many processes the launcher has room for in all, or 0 if it does not say. */
int tutti_launcher_universe_size(void);

/* ---- Failure and recovery ---- */

/* TUTTI_OK, TUTTI_PENDING while the communicator is being made, or the error that failed it. A rank that only polls
 * this learns of a lost rank too, unless losses are tolerated: the loss fails the communicator, after up to 5 s if a
 * message from the lost rank has yet to be received. */
tutti_status tutti_comm_status(tutti_comm *comm);

/* Fails the communicator on every rank with TUTTI_ERR_ABORTED, naming this rank and `reason` (or NULL). It waits for no
 * peer, and ends no shrink or agreement. The communicator must still be destroyed, and can be shrunk first. */
tutti_status tutti_comm_abort(tutti_comm *comm, const char *reason);

/* An abort that also ends the process of every rank, whatever it is doing: `tutti run` ends its job, and a process that
 * still runs after 3 s exits. Returns the exit status (0 to 255) of the first such call that this rank knows of. The
 * caller should pass that to tutti_launcher_abort(), and exit with it. With NULL, it only returns `status`. */
int tutti_comm_abort_job(tutti_comm *comm, int status, const char *reason);

/* Ends this rank's pending operations and refuses new ones, like abort, but as a planned step: once all ranks have
 * revoked, split, dup and grow work again. */
tutti_status tutti_comm_revoke(tutti_comm *comm);

/* Refuses new operations, and is complete when those pending are, and all that this rank has sent has arrived. */
tutti_status tutti_comm_finalize(tutti_comm *comm, tutti_request **request);

/* A rank is lost for good if it has exited, if a quorum cannot reach it and has evicted it, or if it has withdrawn: for
 * lack of a quorum, at a limit of its own, or as one end of a link that stays cut. A quorum is more than half of all
 * the communicator's ranks, or exactly half with rank 0. A rank that is stopped or slow is never lost.
 *
 * Each call writes the first `capacity` of the other ranks that this one knows to be lost, and returns their number:
 * in the order of the ranks, and in the order in which this rank has learned of them. */
int tutti_comm_lost(tutti_comm *comm, int *ranks, int capacity);
int tutti_comm_losses(tutti_comm *comm, int *ranks, int capacity);

/* Makes a communicator of the parent's ranks that are not lost, in their order. They all call it; the parent may have
 * failed. All that succeed get the same members, though one may have been lost meanwhile, and at most one group
 * succeeds. A rank that is itself lost gets TUTTI_ERR_QUORUM, or the error of its own limit. */
tutti_status tutti_comm_shrink_to_survivors(tutti_comm *parent, tutti_comm **comm, tutti_request **request);

/* The same, of all but the `excluded` ranks, which do not call it. If the callers' lists differ (TUTTI_ERR_MISMATCH) or
 * one of them is lost (TUTTI_ERR_LOST), they can all try again. Callers that are no quorum must first reach each
 * excluded rank that is not lost. They get TUTTI_ERR_QUORUM if they cannot, or if an excluded rank has already left
 * them out of a parent that had failed or been revoked. */
tutti_status tutti_comm_shrink(tutti_comm *parent, const int *excluded, int excluded_count, tutti_comm **comm,
                               tutti_request **request);

/* Sets *flags to the bitwise AND of the flags of all ranks that are not lost. It works on a failed communicator, and
 * has an order of its own, apart from the collectives'. All ranks that finish get the same flags and the same result:
 * TUTTI_ERR_LOST, with valid flags, if a rank is missing whose loss some rank had not acknowledged before its call. */
tutti_status tutti_comm_agree(tutti_comm *comm, unsigned long long *flags, tutti_request **request);

/* From now on a loss does not fail this communicator, nor those made from it, as in MPI's ULFM. All ranks must call it,
 * and none may have a device. After a loss, these end in TUTTI_ERR_LOST: collectives that wait for any rank, messages
 * to and from the lost rank and, until the loss is acknowledged, probes and blocking receives from any source. A
 * request to receive from any source counts as complete then, but a wait for it returns TUTTI_ERR_UNACKNOWLEDGED and
 * keeps it. */
tutti_status tutti_comm_tolerate_losses(tutti_comm *comm);

/* Acknowledges the first `count` of tutti_comm_losses(), and returns how many are acknowledged in all. */
int tutti_comm_acknowledge(tutti_comm *comm, int count);

/* Makes a communicator whose rank r is the parent's rank members[r]. Only they call it, all with the same list and tag
 * (0 or more); calls that differ in either may run at the same time. A collective with a request may be started on it
 * before it is complete, and then waits for that. */
tutti_status tutti_comm_subset(tutti_comm *parent, const int *members, int size, int tag, tutti_comm **comm,
                               tutti_request **request);

/* A collective of `parent` that makes a communicator of `size` ranks, in which the parent's keep their numbers. Each
 * new rank calls tutti_comm_init() with the same id. At least one of the parent's ranks passes it, others NULL. */
tutti_status tutti_comm_grow(tutti_comm *parent, const tutti_id *id, int size, tutti_comm **comm,
                             tutti_request **request);

/* ---- Collectives ----
 *
 * Counts and offsets are in elements of `type`. A buffer of "blocks" has one for each rank: `count` elements each and
 * back to back or, in the forms that end in v, counts[r] elements at offsets[r]. NULL offsets mean back to back.
 * An argument marked "root" is ignored on the other ranks. */

/* Returns on no rank before all have called it. */
tutti_status tutti_barrier(tutti_comm *comm, tutti_request **request);

/* Every rank's recv = the root's send (root). In place: send == recv. */
tutti_status tutti_broadcast(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, int root,
                             tutti_request **request);

/* recv[i] = send[i] of rank 0 OP send[i] of rank 1 OP ... In place, here and in the next three: send == recv. */
tutti_status tutti_allreduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, tutti_op op,
                             tutti_request **request);

/* The same, into recv (root) alone. */
tutti_status tutti_reduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, tutti_op op,
                          int root, tutti_request **request);

/* Rank r gets the reduction over ranks 0 to r. */
tutti_status tutti_scan(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, tutti_op op,
                        tutti_request **request);

/* Rank r gets the reduction over ranks 0 to r - 1. Rank 0's recv is ignored. */
tutti_status tutti_exscan(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, tutti_op op,
                          tutti_request **request);

/* Rank r's recv = the reduction of every rank's block r of send. In place: recv is this rank's block of send. */
tutti_status tutti_reduce_scatter(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                  tutti_op op, tutti_request **request);
tutti_status tutti_reduce_scatterv(tutti_comm *comm, const void *send, const size_t *counts, const size_t *offsets,
                                   void *recv, tutti_type type, tutti_op op, tutti_request **request);

/* Block r of every rank's recv = rank r's send. In place: send is this rank's block of recv. */
tutti_status tutti_allgather(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                             tutti_request **request);
tutti_status tutti_allgatherv(tutti_comm *comm, const void *send, void *recv, const size_t *counts,
                              const size_t *offsets, tutti_type type, tutti_request **request);

/* Block r of recv (root, as are its counts and offsets) = rank r's send. In place: send is the root's block of recv. */
tutti_status tutti_gather(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, int root,
                          tutti_request **request);
tutti_status tutti_gatherv(tutti_comm *comm, const void *send, size_t send_count, void *recv, const size_t *recv_counts,
                           const size_t *recv_offsets, tutti_type type, int root, tutti_request **request);

/* Rank r's recv = block r of send (root, as are its counts and offsets). In place: recv is the root's block of send. */
tutti_status tutti_scatter(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type, int root,
                           tutti_request **request);
tutti_status tutti_scatterv(tutti_comm *comm, const void *send, const size_t *send_counts, const size_t *send_offsets,
                            void *recv, size_t recv_count, tutti_type type, int root, tutti_request **request);

/* Block s of rank r's recv = block r of rank s's send. In place: send == recv, with the same counts and offsets. */
tutti_status tutti_alltoall(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                            tutti_request **request);
tutti_status tutti_alltoallv(tutti_comm *comm, const void *send, const size_t *send_counts, const size_t *send_offsets,
                             void *recv, const size_t *recv_counts, const size_t *recv_offsets, tutti_type type,
                             tutti_request **request);

/* The next two are reductions between two groups: the ranks below `boundary`, and the rest. A group's inputs are
 * combined in rank order, with the same bits on any number of hosts. `op` is no average and no premultiplied sum.
 * Here each rank's recv = the reduction over the other group. */
tutti_status tutti_inter_allreduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                   tutti_op op, int boundary, tutti_request **request);

/* The same, into recv (root) alone. The root's group gives no input, and its other ranks need not know the arguments:
 * they may pass a count of 0, any operator that suits their type, and any other rank of their group as the root. */
tutti_status tutti_inter_reduce(tutti_comm *comm, const void *send, void *recv, size_t count, tutti_type type,
                                tutti_op op, int root, int boundary, tutti_request **request);

/* What one rank sends to another, or receives from it. */
typedef struct tutti_block {
    int rank;
    void *buffer;
    size_t bytes;
    const tutti_packer *packer; /* takes the place of `buffer`, unless it is NULL */
} tutti_block;

typedef enum tutti_pattern {
    TUTTI_SPARSE_BROADCAST,
    TUTTI_SPARSE_GATHER,
    TUTTI_SPARSE_SCATTER,
    TUTTI_SPARSE_ALLGATHER,
    TUTTI_SPARSE_ALLTOALL,
} tutti_pattern;

/* A collective in which each rank lists its own partners, if any: its neighbors, say, or the ranks of another group.
 * The nth block that a rank sends to another, or to itself, is the nth that the other receives from it, and has the
 * same size. `pattern` only names the call in reports, and must be the same on all ranks. */
tutti_status tutti_sparse(tutti_comm *comm, tutti_pattern pattern, const tutti_block *sends, int send_count,
                          const tutti_block *recvs, int recv_count, tutti_request **request);

/* ---- Messages ----
 *
 * A receive takes the earliest message that fits its source and tag (0 or more), and a message goes to the earliest
 * receive that it fits; messages from one rank never overtake each other. They are apart from the collectives. */

enum { TUTTI_ANY_SOURCE = -1, TUTTI_ANY_TAG = -1 };

/* TUTTI_ANY_TAG fits no tag from TUTTI_PRIVATE_TAGS on, so a library can keep its messages from the program's. Tags
 * from TUTTI_TICKETS on are given out by tutti_claim(), and cannot be sent. */
enum { TUTTI_PRIVATE_TAGS = 1 << 30, TUTTI_TICKETS = 3 << 29 };

typedef struct tutti_envelope {
    int source;
    int tag;
    size_t bytes; /* as sent */
} tutti_envelope;

/* Added to the type of a send or a receive, this says that its buffer may be on a device, and has Tutti look. Such a
 * message is on no stream: all work that uses the buffer must be complete before the call, and the data is in place
 * once the receive is. The other end may be anywhere. Between CUDA devices of one host the data goes from device to
 * device, unless the message is short and its receive is late, or the receiver's device is slow to take it. An attached
 * communicator ignores the flag. */
enum { TUTTI_ANY_MEMORY = 1 << 10 };

/* Added beside TUTTI_ANY_MEMORY, this keeps the message off its buffer until the work that is on the device's legacy
 * default stream at the time of the call is complete. The call itself does not wait for that work. */
enum { TUTTI_AFTER_DEFAULT_STREAM = 1 << 11 };

/* Complete when the buffer may be changed, which for a large message is after its receive has started. */
tutti_status tutti_send(tutti_comm *comm, const void *send, size_t count, tutti_type type, int destination, int tag,
                        tutti_request **request);

/* Complete only after its receive has started, whatever its size. */
tutti_status tutti_send_synchronous(tutti_comm *comm, const void *send, size_t count, tutti_type type, int destination,
                                    int tag, tutti_request **request);

/* A message may be shorter than the buffer. A longer one fills it and gives TUTTI_ERR_TRUNCATED. *envelope, unless
 * NULL, is written when the receive is complete. */
tutti_status tutti_recv(tutti_comm *comm, void *recv, size_t count, tutti_type type, int source, int tag,
                        tutti_envelope *envelope, tutti_request **request);

/* Tells which message such a receive would take, or returns TUTTI_PENDING if none arrives within `seconds`. */
tutti_status tutti_probe(tutti_comm *comm, int source, int tag, double seconds, tutti_envelope *envelope);

/* The same, but sets the message aside: it then fits only a receive whose tag is *ticket. */
tutti_status tutti_claim(tutti_comm *comm, int source, int tag, double seconds, tutti_envelope *envelope, int *ticket);

/* Ends a receive that no message has matched yet with TUTTI_ERR_CANCELLED; any other operation goes on. The request
 * must still be waited for. */
tutti_status tutti_cancel(tutti_request *request);

/* A short send is complete at once, and has no request. A receipt names it instead, and stays valid until the process
 * has been given TUTTI_RECEIPTS more. They count from 1, and a send that has a request gets 0. */
typedef unsigned long long tutti_receipt;
enum { TUTTI_RECEIPTS = 1024 };

tutti_status tutti_send_with_receipt(tutti_comm *comm, const void *send, size_t count, tutti_type type, int destination,
                                     int tag, tutti_request **request, tutti_receipt *receipt);

/* Withdraws a message that no receive has matched and no probe has claimed. A NULL *request gets a new request, if the
 * receipt is valid. A wait for *request then gives TUTTI_ERR_CANCELLED if and only if the message is withdrawn. That
 * takes the receiver's process to answer, but no call of its program. */
tutti_status tutti_cancel_send(tutti_request **request, tutti_receipt receipt);

/* ---- Devices ----
 *
 * A communicator that is attached to a device enqueues its operations on a stream. A call returns once it has, with no
 * request, and the buffers belong to Tutti until the stream has passed it. Operations run in the order of their calls,
 * or of their graphs' launches, whatever their streams. Ranks that are all in one process, or that share a GPU in one,
 * wait for each other in each collective, and the latter in messages too; so a thread that drives several uses a group.
 * One thread at a time calls a rank's operations.
 *
 * A failure never leaves a stream stuck. It is held until a call has returned the error, or for a second. The outputs
 * of what is pending are then filled with bytes of all ones, a NaN in floats, and tutti_comm_status() has the cause.
 *
 * If any rank has a device, no rank can use packers, the user's own operators, sparse or inter collectives, probes,
 * wildcards or synchronous sends; messages have tag 0, and exactly the size of their receive. */

#define TUTTI_VENDORS(X)  \
    X(TUTTI_HOST, "host") \
    X(TUTTI_CUDA, "cuda") \
    X(TUTTI_MUSA, "musa") \
    X(TUTTI_HIP, "hip")   \
    X(TUTTI_ASCEND, "ascend")

typedef enum tutti_vendor { TUTTI_VENDORS(TUTTI_ENUMERATOR) TUTTI_VENDOR_COUNT } tutti_vendor;

typedef struct tutti_device {
    tutti_vendor vendor;
    int index; /* as the vendor's runtime counts them */
} tutti_device;

const char *tutti_vendor_name(tutti_vendor id); /* NULL if there is no such vendor */

/* Loads the vendor's driver. If the result is 0, tutti_last_error() says why. */
int tutti_device_count(tutti_vendor id);

/* The calling thread's device of that vendor, as set by cudaSetDevice() or its like; the host if it has none. */
tutti_device tutti_device_current(tutti_vendor id);

/* The device whose memory this is; the host for all that the processor can touch. It starts no driver. */
tutti_device tutti_device_of(const void *address);

/* 0 if tutti_device_of() need never be called: this host shows no sign of a device, or TUTTI_DEVICE is host. */
int tutti_device_is_possible(void);

/* For programs that are not linked with the vendor's runtime. A copy has either end on the device or on the host, and
 * is complete on return. An allocation counts as registered until it is freed. */
tutti_status tutti_device_alloc(tutti_device device, size_t bytes, void **memory);
tutti_status tutti_device_free(tutti_device device, void *memory);
tutti_status tutti_device_copy(tutti_device device, void *to, const void *from, size_t bytes);

/* A collective, called at most once and with no operation pending, by which each rank says where its buffers are. Any
 * may name the host, and ranks may share a device. It is never part of a group. The communicator's creation may
 * still be pending. Communicators that are made from it are not attached. */
tutti_status tutti_comm_attach(tutti_comm *comm, tutti_device device, tutti_request **request);

tutti_device tutti_comm_device(const tutti_comm *comm); /* the host, unless it is attached to another */

/* The stream (a cudaStream_t or its like) of the operations that are called from now on; at first, one of Tutti's own.
 * A rank on the host ignores it. */
tutti_status tutti_comm_set_stream(tutti_comm *comm, void *stream);

/* Waits until the device has run all of this rank's operations so far, and returns tutti_comm_status(). */
tutti_status tutti_comm_synchronize(tutti_comm *comm);

/* A premultiplied sum whose scalar is in device memory, where each operation reads it when it runs. */
tutti_status tutti_op_create_device_premul_sum(tutti_op *op, const void *scalar, tutti_type type);

/* ---- Memory ----
 *
 * Any buffer serves any operation, so none of this is needed. */

/* Zeroed memory that the other ranks of the host can map. Where all of them use such buffers, allreduce,
 * reduce_scatter, allgather and alltoall read each other's directly. A forked child shares it too. 0 bytes give NULL,
 * which may be freed. */
tutti_status tutti_mem_alloc(void **memory, size_t bytes);
tutti_status tutti_mem_free(void *memory);

/* A number for these bytes of such memory, or 0 if they are anywhere else. With it, another rank of the host gets an
 * address for them, which holds until their owner frees them or `comm` is destroyed. The first map of a rank's memory
 * may wait for a connection to its process. */
size_t tutti_mem_key(const void *memory, size_t bytes);
tutti_status tutti_mem_map(tutti_comm *comm, int rank, size_t key, size_t bytes, void **memory);

typedef struct tutti_region tutti_region;

/* Says that a buffer will be used again and again. An RDMA port then keeps it registered from its first use, so it must
 * stay mapped until it is deregistered. If it is on a CUDA device, in an allocation that is a multiple of 2 MiB, the
 * other ranks of the host map that and read it in place; deregister it while none of them has operations pending. */
tutti_status tutti_register(void *buffer, size_t bytes, tutti_region **region);
tutti_status tutti_deregister(tutti_region *region);

/* ---- Watching ---- */

/* Each adds a line to the log, which TUTTI_DEBUG and TUTTI_DEBUG_FILE govern: a warning, or one at the level info. */
void tutti_warn(const char *text);
void tutti_inform(const char *text);

/* A function of a library that is built on Tutti, such as MPI_File_close. */
typedef struct tutti_function {
    char name[39];
    char is_composite; /* its operations do not have the program's arguments, so reports leave those out */
} tutti_function;

/* A call by the program, in one word. Its low 48 bits are its site, which is the call's return address, or 0. The
 * others name the function that was called, and make the word negative. So a positive caller is a site alone. */
typedef long long tutti_caller;

/* Returns the caller that has this function and no site, to be ORed with one; or 0, once a process has registered 4,096
 * functions. Register each once. It must outlast the communicators. */
tutti_caller tutti_function_register(const tutti_function *function);

/* A library's function sets this as it starts, and restores it as it returns. The operations that this thread starts,
 * and those of its tasks, are recorded with that site; while it is 0, with the return address of their own call. If it
 * names a function, then errors, `tutti status` and traces on all ranks give that name in place of those operations',
 * and of those that the thread waits for. It is a variable, since a call would slow the quickest. */
extern __thread tutti_caller tutti_current_caller __attribute__((tls_model("initial-exec")));

enum { TUTTI_MAX_LABELS = 8 };

typedef struct tutti_label {
    const char *name, *value;
} tutti_label;

/* A number that only grows. Its texts are UTF-8 with no control characters, and last as long as it does. */
typedef struct tutti_counter {
    const char *name, *help;
    double value;
    int label_count;
    tutti_label labels[TUTTI_MAX_LABELS];
} tutti_counter;

/* Calls `visit` with each counter of this process's communicators and links. */
tutti_status tutti_counters_each(void (*visit)(const tutti_counter *counter, void *context), void *context);

/* The counters by name, numbered from 0. Each is summed over its labels, and over all communicators and links that the
 * process has ever had. Past the last, it gives TUTTI_ERR_ARGUMENT. */
tutti_status tutti_counter_total(int index, tutti_counter *total);

/* Asks all ranks for their last calls, and writes them as one trace in Chrome's format, which Perfetto opens. The
 * others need not call it, and the communicator may have failed. It waits a second at most for those that are silent.
 */
tutti_status tutti_comm_write_trace(tutti_comm *comm, const char *path);

/* One rank of one communicator. */
typedef struct tutti_rank_state {
    const char *comm; /* its name there */
    unsigned comm_id; /* the same on all its ranks */
    int rank, size;   /* -1 if not known */
    int global_rank;  /* -1 if it has none, or if its communicator's ranks are the global ones */
    const char *host;
    int pid;
    const char *state; /* "computing", "calling", "waiting", "failed", "revoked", "stopped", "silent" or "gone" */
    const char *call;  /* its current or last one, like "allreduce #412 (1024 float32, sum)"; may be "" */
    const char *note;  /* why it has failed or is gone, or what its init waits for; may be "" */
    double waited;     /* seconds with no progress */
    int awaited;       /* a rank, or -1 */
    int is_odd;        /* its call differs, it holds up the others, or it does not answer */
} tutti_rank_state;

/* The processes that communicators join together. Its texts are like a counter's. */
typedef struct tutti_job {
    const char *program;
    const char *health;  /* "healthy", "stalled", "mismatched", "failed" or "incomplete" */
    const char *verdict; /* one line */
    size_t rank_count;
    const tutti_rank_state *ranks; /* by communicator, the largest first; at most 256 idle ones of each process */
} tutti_job;

enum { TUTTI_WITH_COUNTERS = 1, TUTTI_WITH_CALLS = 2 };

/* Calls `visit` with each of this user's jobs that has a process on this host, within 3 seconds whatever state it is
 * in. The job lasts for that call, in which tutti_job_counters_each() needs TUTTI_WITH_COUNTERS in `details`, and
 * tutti_job_write_trace() needs TUTTI_WITH_CALLS for more than the last few calls. */
tutti_status tutti_jobs_each(unsigned details, void (*visit)(const tutti_job *job, void *context), void *context);
tutti_status tutti_job_counters_each(const tutti_job *job, void (*visit)(const tutti_counter *counter, void *context),
                                     void *context);
tutti_status tutti_job_write_trace(const tutti_job *job, const char *path);

/* Asks where the ranks that the verdict blames are, and calls `visit` with a line for each, like "rank 2 is in fetch
 * (data.py:88), from step (train.py:141)". With `may_stop`, a native thread that is running and cannot be sampled is
 * stopped for a moment, which can interrupt a system call. A host has 2 seconds to read them. */
tutti_status tutti_job_places_each(const tutti_job *job, int may_stop, void (*visit)(const char *line, void *context),
                                   void *context);

typedef struct tutti_frame {
    const char *function;
    const char *file; /* of the source or, if `line` is 0, the executable or library; a long path loses its start */
    int line;
} tutti_frame;

/* The stack that some ranks have in common. */
typedef struct tutti_stack {
    const char *who; /* like "ranks 0-1,3" */
    size_t rank_count;
    const int *ranks; /* the global ones, ascending */
    size_t frame_count;
    const tutti_frame *frames; /* the innermost first, but no native ones inside a call of Tutti's */
    int is_cut;                /* its outer frames are missing */
    const char *problem;       /* why it has no frames; or "" */
} tutti_stack;

/* Asks all ranks for their stacks, as with `may_stop`, and calls `visit` with each different one, the rarest first. A
 * host has 10 seconds to read them. */
tutti_status tutti_job_stacks_each(const tutti_job *job, void (*visit)(const tutti_stack *stack, void *context),
                                   void *context);

/* ---- Observing another library ---- */

/* One rank of a communicator that another library runs, such as NVIDIA's NCCL. It is told of that rank's calls, and
 * gives them `tutti status`, traces, and warnings of stalls and mismatches; docs/nccl-plugin.md says how ranks find
 * each other. No call here waits or fails, only the first allocates, and each ignores NULL and arguments that are out
 * of range. */
typedef struct tutti_observer tutti_observer;
typedef struct tutti_running_call tutti_running_call;

typedef enum tutti_observed_kind {
    TUTTI_OBSERVED_BROADCAST,
    TUTTI_OBSERVED_REDUCE,
    TUTTI_OBSERVED_ALLGATHER,
    TUTTI_OBSERVED_REDUCE_SCATTER,
    TUTTI_OBSERVED_ALLREDUCE,
    TUTTI_OBSERVED_SEND,
    TUTTI_OBSERVED_RECV
} tutti_observed_kind;

typedef struct tutti_observed_call {
    tutti_observed_kind kind;
    tutti_type type;
    size_t count;      /* of one block */
    int rank;          /* the root or the peer, or else 0 */
    uint64_t sequence; /* of a collective among those of its kind, from 0. The observer withdraws if one is missed. */
} tutti_observed_call;

/* What tutti_observer_start() and tutti_observer_stop() tell of when calls run. Unless they are exact, a rank also
 * counts as waiting once it has started a collective that another has not enqueued. */
typedef enum tutti_observed_parts {
    TUTTI_PARTS_NONE,
    TUTTI_PARTS_EARLY, /* a part may be told of before it has started, or stopped */
    TUTTI_PARTS_EXACT
} tutti_observed_parts;

/* NULL if there is no memory or thread for it, or in a child that was forked after the first. */
tutti_observer *tutti_observer_create(tutti_observed_parts parts);

/* Must come before the calls; only the first counts. `id` is the same on all ranks. `size` is 0 if it is unknown. */
void tutti_observer_join(tutti_observer *observer, uint64_t id, const char *name, int rank, int size);

/* The program has called a collective, which the library may not enqueue until it has connected to the other ranks.
 * Either all ranks tell of a call in this way, or none. */
void tutti_observer_begin(tutti_observer *observer, tutti_observed_kind kind);

/* For one thread at a time. Returns the call's ticket, which is odd; or 0 if it is ignored. */
uint64_t tutti_observer_enqueue(tutti_observer *observer, const tutti_observed_call *call);

/* A part of a call, such as one channel of its kernel, starts or stops. For one thread at a time. */
tutti_running_call *tutti_observer_start(tutti_observer *observer, uint64_t ticket);
void tutti_observer_stop(tutti_running_call *run);

/* The thread whose stack is the rank's, from gettid(). Until then, and once that has ended, it is the main thread. */
void tutti_observer_set_thread(tutti_observer *observer, int thread);

/* For an observer that cannot be told of all calls: the other ranks no longer see it. */
void tutti_observer_withdraw(tutti_observer *observer);

/* Parts may still start and stop for a few seconds. */
void tutti_observer_destroy(tutti_observer *observer);

/* ---- The cost model ---- */

typedef struct tutti_cluster {
    int hosts, host_ranks;
    double latency;   /* microseconds between hosts; 0 for the setting TUTTI_LATENCY */
    double bandwidth; /* Gbit/s of each host; 0 for the setting TUTTI_BANDWIDTH, or else the rate of this host's NICs */
} tutti_cluster;

typedef struct tutti_plan {
    const char *algorithm; /* as in TUTTI_ALGO; "shm" on one host */
    const char *title;     /* in words */
    int carriers;          /* node leaders: how many ranks of each host use the network */
    size_t segments;       /* the data is pipelined in this many parts */
    double seconds;
} tutti_plan;

/* Calls `visit` with each plan that could run an operation, such as "allreduce" or "reduce_scatter", on that cluster:
 * first the one that the settings would choose. `bytes` is the larger buffer of a rank, in float32, to be summed.
 * Fills in the cluster's figures that are 0. */
tutti_status tutti_plan_each(tutti_cluster *cluster, const char *operation, size_t bytes,
                             void (*visit)(const tutti_plan *plan, void *context), void *context);

/* ---- This installation ---- */

/* The facts of a section adjoin. */
typedef struct tutti_fact {
    const char *section; /* "build", "components", "kernels", "devices", "topology", "settings", "aliases" */
    const char *name;
    const char *value;
    const char *note; /* a setting's help, or why a component is off; may be "" */
} tutti_fact;

/* Calls `visit` with each fact about the library, this host and the settings; the strings last for that call. If a
 * setting is invalid, it still visits all, and returns the error that init would. */
tutti_status tutti_describe(void (*visit)(const tutti_fact *fact, void *context), void *context);

/* The levels of a host's hardware, with hwloc's names. */
#define TUTTI_LEVELS(X)            \
    X(TUTTI_PACKAGE, "Package")    \
    X(TUTTI_DIE, "Die")            \
    X(TUTTI_NUMA_NODE, "NUMANode") \
    X(TUTTI_L3_CACHE, "L3Cache")   \
    X(TUTTI_L2_CACHE, "L2Cache")   \
    X(TUTTI_L1_CACHE, "L1Cache")   \
    X(TUTTI_CORE, "Core")          \
    X(TUTTI_PU, "PU")

enum { TUTTI_LEVELS(TUTTI_ENUMERATOR) TUTTI_LEVEL_COUNT };
enum { TUTTI_NOT_BOUND = -1, TUTTI_NO_LEVEL = -2 };

/* For each level, the instance inside which all of this process's threads are now bound, as the number of its first
 * CPU. TUTTI_NOT_BOUND if they may run in several, and TUTTI_NO_LEVEL if the host has none. */
tutti_status tutti_binding(int instances[TUTTI_LEVEL_COUNT]);

enum { TUTTI_SETTING_BYTES = 512 };

/* The text of a setting, such as "TUTTI_COMM_ID": the environment's, its alias's or the default. */
tutti_status tutti_setting(const char *name, char value[TUTTI_SETTING_BYTES]);

/* Gives a setting this text in place of the environment's, or with "" its default. Settings are read as the process's
 * first communicator is made, so while it has one this gives TUTTI_ERR_USAGE. */
tutti_status tutti_setting_override(const char *name, const char *value);

typedef struct tutti_setting_info {
    const char *name, *help;
    enum { TUTTI_SETTING_TEXT, TUTTI_SETTING_REAL, TUTTI_SETTING_INTEGER, TUTTI_SETTING_CHOICE } kind;
    const char *const *choices;    /* of a choice, whose number is an index into them; they end in NULL */
    double number, default_number; /* unless it is a text */
} tutti_setting_info;

/* The settings but TUTTI_SECRET, numbered from 0. Past the last, it gives TUTTI_ERR_ARGUMENT. */
tutti_status tutti_setting_at(int index, tutti_setting_info *info);

#ifdef __cplusplus
}
#endif

#endif
