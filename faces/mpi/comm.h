/* Groups, communicators and their topologies. */
#ifndef TUTTI_MPI_COMM_H
#define TUTTI_MPI_COMM_H

#include "face.h"

#pragma GCC visibility push(hidden)

/* ---- members.c ----
 *
 * A member is this process's number for a process. Those of its own job have their ranks in process.world. Those of
 * other jobs are numbered on from there as this process meets them, so their numbers mean nothing to any other. */

int member_of(const tutti_comm *tutti, int rank);
int member_count(void);
void members_close(void);

static inline bool is_of_own_job(int member)
{
    return member < process.size;
}

/* ---- group.c ---- */

/* Immutable, so communicators share a group by reference. */
struct group {
    struct object object;
    uintptr_t session; /* the handle of the session that it derives from, or 0 */
    int size;
    int rank; /* of this process, or MPI_UNDEFINED */
    int members[];
};

/* NULL in the World Model, once the session is finalized, and for a NULL group. */
static inline struct session *group_session(const struct group *group)
{
    return group && group->session ? object_find(KIND_SESSION, group->session) : NULL;
}

/* Makes a group that has no session yet derive from the parent's. */
static inline struct group *group_inherit(struct group *group, const struct group *parent)
{
    if (parent->session && !group->session && !group->object.predefined)
        group->session = parent->session;
    return group;
}

struct group *group_create(const int *members, int size);
struct group *group_create_range(int first, int size);

bool group_is_of_own_job(const struct group *group);

/* Maps each member to its rank in the group, or to MPI_UNDEFINED. The caller frees the array. */
int *group_invert(const struct group *group);

/* Sets *ranks to the ranks in `whole` of the group's members. The caller frees *ranks, even after an error. */
int group_locate(const struct group *group, const struct group *whole, const char *whole_name, int **ranks);

int group_check_rank(const struct group *group, int rank, const char *argument);

/* ---- topology/ ---- */

struct neighbors {
    int count;
    int *ranks, *weights;
};

struct topology {
    int kind;                               /* MPI_CART, MPI_GRAPH or MPI_DIST_GRAPH */
    struct neighbors sources, destinations; /* of this rank */
    struct neighbors connected;             /* of a graph: all ranks that have a neighbor, in order */
    bool weighted;
    int dimensions, *dims, *periods;
    int node_count, *index, *edges;
};

struct topology *topology_copy(const struct topology *topology); /* topology_copy() and topology_free() accept NULL */
void topology_free(struct topology *topology);

/* ---- comm.c, comm_create.c ---- */

/* A range of tags for the leaders that create an intercommunicator, and the tag of process_abort_comm(). */
enum { TAG_LEADERS = TUTTI_PRIVATE_TAGS, TAG_RANGE = 1 << 27, TAG_ABORT = TAG_LEADERS + TAG_RANGE };

/* Two more ranges, for partitioned messages. */
enum { TAG_PARTITION_HEADERS = TUTTI_PRIVATE_TAGS + 2 * TAG_RANGE, TAG_PARTITIONS = TAG_PARTITION_HEADERS + TAG_RANGE };

/* A second engine communicator, on which nonblocking collectives run. MPI requires one order for all collectives,
 * but other libraries let a nonblocking collective overtake a blocking one, and programs rely on that. */
struct shadow {
    tutti_comm *tutti; /* NULL until comm_open_shadow() */
    tutti_request *creation;
};

/* An intercommunicator is one communicator of the engine with both groups in it, one after the other. */
struct comm {
    struct object object;
    tutti_comm *tutti;
    bool is_inter;
    int rank;
    int peer_count;               /* peers->size: the ranks that a message can go to */
    int first_peer, first_own;    /* the engine's rank of the first member of `peers`, and of `group` */
    struct group *group, *peers;  /* `peers` is the remote group of an intercommunicator, and otherwise `group` */
    struct topology *topology;    /* or NULL */
    struct info *hints;           /* or NULL */
    struct detached_list *buffer; /* for buffered sends, or NULL */
    struct shadow shadow;
    struct object *connection; /* shared by all that descend from one connection_open(); or NULL */
};

static inline int comm_engine_size(const struct comm *comm)
{
    return comm->group->size + (comm->is_inter ? comm->peer_count : 0);
}

static inline bool is_peer(const struct comm *comm, int rank)
{
    return (unsigned)rank < (unsigned)comm->peer_count;
}

static inline bool is_tag(int tag)
{
    return (unsigned)tag < TUTTI_PRIVATE_TAGS;
}

/* Translates a receive's source and tag to the engine's values. It changes neither, and returns false, if one is
 * invalid or the source is MPI_PROC_NULL. */
static ALWAYS_INLINE bool translate_valid_match(const struct comm *comm, int *source, int *tag)
{
    bool has_source = is_peer(comm, *source);
    if (!has_source && *source != MPI_ANY_SOURCE)
        return false;
    if (!is_tag(*tag)) {
        if (*tag != MPI_ANY_TAG)
            return false;
        *tag = TUTTI_ANY_TAG;
    }
    *source = has_source ? comm->first_peer + *source : TUTTI_ANY_SOURCE;
    return true;
}

/* Translates a rank of comm->tutti to a member. */
static inline int comm_member(const struct comm *comm, int engine_rank)
{
    int own = engine_rank - comm->first_own;
    return own >= 0 && own < comm->group->size ? comm->group->members[own]
                                               : comm->peers->members[engine_rank - comm->first_peer];
}

/* Takes over the references to both groups. `remote` is NULL for an intracommunicator. */
struct comm *comm_alloc(tutti_comm *tutti, struct group *group, struct group *remote, struct errhandler *errhandler);

/* comm_alloc() with the parent's error handler, connection, and order of the groups. */
struct comm *comm_derive(struct comm *parent, tutti_comm *tutti, struct group *group, struct group *remote);

/* Says which group of an intercommunicator comes first in comm->tutti. */
void comm_order_groups(struct comm *comm, bool remote_is_first);

/* comm_derive() with the parent's groups, and with no engine communicator yet. */
struct comm *comm_copy(struct comm *parent);

/* For a comm_copy() whose engine communicator has only some of the parent's ranks: drops the others from its groups. */
void comm_drop_absent(struct comm *comm);

/* Creates comm->shadow, if it needs one and has none. That takes all ranks, so a graph has it from the start. */
int comm_open_shadow(struct comm *comm, enum form form);

static inline void note_shadow_use(void)
{
    if (!atomic_load_explicit(&process.uses_shadows, memory_order_relaxed))
        process.uses_shadows = true;
}

int comm_require_intra(const struct comm *comm, const char *argument);
int comm_require_inter(const struct comm *comm, const char *argument);
int comm_check_rank(const struct comm *comm, int rank, const char *argument);
bool comm_is_revoked(const struct comm *comm);
int comm_check_revoked(const struct comm *comm); /* for calls that do not reach comm->tutti, which would refuse them */
int check_tag(int tag, const char *argument);

/* Hashes a string into a tag for tutti_comm_subset(). */
int tag_of_string(const char *text, uint32_t salt);

/* What MPI_Comm_get_parent gives, until the program frees it. */
void comm_set_parent(struct comm *parent);

int comms_open_world(void);
void comms_close_world(void);
void comms_close_all(void); /* destroys the engine communicators of those not yet freed */

/* ---- connection.c: intercommunicators between groups that have no communicator in common ---- */

/* What the two leaders tell each other. The client's has created the id, and the server's group comes first. */
struct connection_offer {
    tutti_id id;
    int size; /* of the sender's group */
    unsigned long long name_scope;
};

/* Creates the id if `is_client`, with those flags. */
int connection_offer(struct connection_offer *offer, const struct comm *local, bool is_client, unsigned id_flags);

/* Turns the other leader's offer into the terms that connection_open() takes, or after an error discards the id. */
int connection_settle(struct connection_offer *theirs, const struct connection_offer *own, bool is_client, int error);

/* A collective of both groups. Only the leader's *terms count, and all ranks get them. If any rank passes an error, all
 * of its group return one. */
int connection_open(struct comm *local, int leader, bool is_client, struct connection_offer *terms, int error,
                    struct comm **intercomm);

/* The rest of connection_open(), for an engine communicator that has both groups. It destroys that on failure. */
int connection_adopt(struct comm *local, tutti_comm *both, bool is_client, struct comm **intercomm);

bool comm_is_on_one_host(const struct comm *comm);

#pragma GCC visibility pop

#endif
