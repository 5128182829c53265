/* MPI_Comm_split_type and MPI_Get_hw_resource_info. A process uses an instance of a level, such as one package, if it
 * is bound inside that instance. */
#include "comm.h"

/* After the engine's levels, those that do not depend on the binding. */
enum { HOST = TUTTI_LEVEL_COUNT, JOB, CLUSTER, PROCESS, LEVELS, NO_LEVEL = LEVELS };

#define LEVEL_URI(level, name) "hwloc://" name,
static const char *const uris[] = {TUTTI_LEVELS(LEVEL_URI) "hwloc://Machine"};

/* The names of MPICH and Open MPI, where they are not hwloc's. */
static const struct {
    const char *name;
    int level;
} aliases[] = {
    {"mpi_shared_memory", HOST},
    {"node", HOST},
    {"host", HOST},
    {"board", HOST},
    {"cu", HOST},
    {"cluster", CLUSTER},
    {"socket", TUTTI_PACKAGE},
    {"numa", TUTTI_NUMA_NODE},
    {"ddr", TUTTI_NUMA_NODE},
    {"l3ucache", TUTTI_L3_CACHE},
    {"l3dcache", TUTTI_L3_CACHE},
    {"l2ucache", TUTTI_L2_CACHE},
    {"l2dcache", TUTTI_L2_CACHE},
    {"l1ucache", TUTTI_L1_CACHE},
    {"l1dcache", TUTTI_L1_CACHE},
    {"cpu", TUTTI_CORE},
    {"hwthread", TUTTI_PU},
};

static const char type_key[] = "mpi_hw_resource_type";

/* What a rank tells the others. */
struct place {
    int instances[LEVELS]; /* below 0 at a level in which it has none, or that it has not asked for */
};

int mpi_get_hw_resource_info(struct info **hw_info)
{
    int instances[TUTTI_LEVEL_COUNT];
    TRY(engine_result(tutti_binding(instances)));
    info_put(*hw_info = info_create(), uris[HOST], "true");
    for (int level = 0; level < TUTTI_LEVEL_COUNT; level++)
        if (instances[level] != TUTTI_NO_LEVEL)
            info_put(*hw_info, uris[level], instances[level] == TUTTI_NOT_BOUND ? "false" : "true");
    return MPI_SUCCESS;
}

/* ---- The level that a rank asks for ---- */

static int level_of_info(const struct info *info)
{
    for (int level = 0; level <= HOST; level++)
        if (info_is(info, type_key, uris[level]) || info_is(info, type_key, uris[level] + strlen("hwloc://")))
            return level;
    for (size_t i = 0; i < COUNT_OF(aliases); i++)
        if (info_is(info, type_key, aliases[i].name))
            return aliases[i].level;
    return info_is(info, "mpi_pset_name", "mpi://WORLD")  ? JOB
           : info_is(info, "mpi_pset_name", "mpi://SELF") ? PROCESS
                                                          : NO_LEVEL;
}

static int level_of_open_mpi(int split_type)
{
    switch (split_type) {
#ifdef OPEN_MPI
    case OMPI_COMM_TYPE_HWTHREAD: return TUTTI_PU;
    case OMPI_COMM_TYPE_CORE: return TUTTI_CORE;
    case OMPI_COMM_TYPE_L1CACHE: return TUTTI_L1_CACHE;
    case OMPI_COMM_TYPE_L2CACHE: return TUTTI_L2_CACHE;
    case OMPI_COMM_TYPE_L3CACHE: return TUTTI_L3_CACHE;
    case OMPI_COMM_TYPE_SOCKET: return TUTTI_PACKAGE;
    case OMPI_COMM_TYPE_NUMA: return TUTTI_NUMA_NODE;
    case OMPI_COMM_TYPE_BOARD:
    case OMPI_COMM_TYPE_HOST:
    case OMPI_COMM_TYPE_CU: return HOST;
    case OMPI_COMM_TYPE_CLUSTER: return CLUSTER;
#endif
    default: return NO_LEVEL;
    }
}

/* A communicator may span jobs. Each is numbered by its lowest rank in comm->tutti. */
static int find_job(const struct comm *comm)
{
    int rank = 0;
    while (!is_of_own_job(comm_member(comm, rank)))
        rank++;
    return rank;
}

/* Where hwloc fails, the rank is in no instance: an error would leave the others waiting. */
static struct place find_place(const struct comm *comm, int wanted, bool wants_all)
{
    struct place place = {
        {[HOST] = 0, [JOB] = find_job(comm), [CLUSTER] = 0, [PROCESS] = tutti_comm_rank(comm->tutti)}};
    bool is_known = (wants_all || wanted < HOST) && tutti_binding(place.instances) == TUTTI_OK;
    for (int level = 0; level < LEVELS; level++)
        if ((!wants_all && level != wanted) || (level < HOST && !is_known))
            place.instances[level] = TUTTI_NOT_BOUND;
    return place;
}

/* ---- The split ---- */

/* The lowest rank in the same instance as `rank`, or MPI_UNDEFINED. */
static int color_of(const tutti_comm *tutti, const struct place *places, int level, int rank)
{
    if (level == NO_LEVEL || places[rank].instances[level] < 0)
        return MPI_UNDEFINED;
    int first = 0;
    while (places[first].instances[level] != places[rank].instances[level] ||
           (level <= HOST && tutti_comm_host(tutti, first) != tutti_comm_host(tutti, rank)))
        first++;
    return first;
}

/* The level that cuts the ranks into the fewest parts, but does cut them. A rank in no instance is a part of its own.
 * Levels have no fixed order: a package may hold several NUMA nodes, or the reverse. */
static int choose_level(const tutti_comm *tutti, const struct place *places)
{
    int size = tutti_comm_size(tutti), chosen = NO_LEVEL, fewest = INT_MAX;
    for (int rank = 0; rank < size; rank++)
        if (tutti_comm_host(tutti, rank) != 0 || places[rank].instances[HOST] < 0)
            return HOST;
    for (int level = 0; level < HOST; level++) {
        int instances = 0, unbound = 0;
        for (int rank = 0; rank < size; rank++) {
            int color = color_of(tutti, places, level, rank);
            instances += color == rank;
            unbound += color == MPI_UNDEFINED;
        }
        if (instances && instances + unbound > 1 && instances + unbound < fewest) {
            fewest = instances + unbound;
            chosen = level;
        }
    }
    return chosen;
}

int mpi_comm_split_type(struct comm *comm, int split_type, int key, struct info *info, struct comm **newcomm)
{
    bool is_guided = split_type == MPI_COMM_TYPE_HW_GUIDED || split_type == MPI_COMM_TYPE_RESOURCE_GUIDED;
    bool is_unguided = split_type == MPI_COMM_TYPE_HW_UNGUIDED;
    int level = is_guided                            ? level_of_info(info)
                : split_type == MPI_COMM_TYPE_SHARED ? HOST
                                                     : level_of_open_mpi(split_type);
    if (level == NO_LEVEL && !is_guided && !is_unguided && split_type != MPI_UNDEFINED)
        return fail(MPI_ERR_ARG, "split_type is %d, which is no way to split", split_type);

    int rank = tutti_comm_rank(comm->tutti), color = MPI_UNDEFINED;
    struct place own = find_place(comm, level, is_unguided);
    struct place *places = allocate((size_t)tutti_comm_size(comm->tutti), sizeof *places);
    int error = engine_result(tutti_allgather(comm->tutti, &own, places, sizeof own, TUTTI_UINT8, NULL));
    if (!error) {
        level = is_unguided ? choose_level(comm->tutti, places) : level;
        color = color_of(comm->tutti, places, level, rank);
    }
    free(places);
    if (color == MPI_UNDEFINED && level_of_open_mpi(split_type) != NO_LEVEL) /* Open MPI leaves such a rank alone */
        color = rank;
    if (is_unguided && info && color != MPI_UNDEFINED)
        info_put(info, type_key, level < HOST ? uris[level] : "mpi_shared_memory");
    return error ? error : mpi_comm_split(comm, color, key, newcomm);
}
