/* Groups, communicators and their topologies. */
#ifndef TUTTI_MPI_COMM_H
#define TUTTI_MPI_COMM_H

#include "face.h"

#pragma GCC visibility push(hidden)

/* ---- group.c ---- */

/* Never changed once it is made, so communicators share it. */
struct group {
    struct object object;
    int size;
    int rank;      /* of this process, or MPI_UNDEFINED */
    int members[]; /* their ranks in the job */
};

struct group *group_create(const int *members, int size);
struct group *group_create_range(int first, int size);

/* For each rank of the job, its rank in the group or MPI_UNDEFINED. The caller frees it. */
int *group_invert(const struct group *group);

/* The ranks in `whole` of a group's members. The caller frees them, even after an error. */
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
    bool weighted;
    int dimensions, *dims, *periods;
    int node_count, *index, *edges;
};

struct topology *topology_copy(const struct topology *topology); /* both take NULL */
void topology_free(struct topology *topology);

/* ---- comm.c, comm_create.c ---- */

/* The tags of the face's own messages. The last two start ranges of TAG_RANGE. */
enum {
    TAG_RANGE = 1 << 27,
    TAG_EXCHANGE = TUTTI_PRIVATE_TAGS, /* plus a direction, in a grid */
    TAG_TREE = TAG_EXCHANGE + TAG_RANGE,
    TAG_LEADERS = TAG_TREE + TAG_RANGE,
};

/* Where nonblocking collectives run. MPI wants all collectives in one order, but in other libraries a nonblocking one
 * may pass a blocking one, and programs have come to count on it. */
struct shadow {
    tutti_comm *engine; /* NULL until the first of them */
    tutti_request *creation;
    uint64_t deferred;         /* how many were called before it was made, or behind those */
    _Atomic uint64_t released; /* how many of them have started */
};

/* An intercommunicator is one communicator of the engine with both groups in it, one after the other. */
struct comm {
    struct object object;
    tutti_comm *engine;
    bool is_inter;
    int rank;
    int peer_count;              /* the ranks that a message can go to: those of `peers` */
    int first_peer, first_own;   /* where each group starts in the engine's numbering */
    struct group *group, *peers; /* the same, unless it is an intercommunicator */
    struct topology *topology;   /* or NULL */
    struct info *hints;          /* or NULL */
    struct backlog *buffer;      /* for buffered sends, or NULL */
    unsigned trees;              /* started so far; see tree.c */
    struct shadow shadow;
};

/* Takes over the references to both groups. `remote` is NULL for an intracommunicator. */
struct comm *comm_create(tutti_comm *engine, struct group *group, struct group *remote, struct errhandler *errhandler);

/* The same with the parent's error handler. */
struct comm *comm_derive(struct comm *parent, tutti_comm *engine, struct group *group, struct group *remote);

/* Starts to make the shadow communicator, unless that has been done. It waits for no other rank. */
int comm_open_shadow(struct comm *comm);

int comm_require_intra(const struct comm *comm, const char *argument);
int comm_check_rank(const struct comm *comm, int rank, const char *argument);
int check_tag(int tag, const char *argument);

/* The engine's tag for a communicator that is made from a string. */
int tag_of_string(const char *text, uint32_t salt);

int comms_open_world(void);
void comms_close_world(void);
void comms_close_all(void); /* those that the program has not freed */

#pragma GCC visibility pop

#endif
