/* The calls that create communicators. */
#include "face.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(ncclUniqueId) == sizeof(tutti_id), "one is passed as the other");

/* ---- Configs ---- */

/* How many bytes of the config are valid. Newer fields sit in older structs' padding, so the version counts as well as
 * the size. MCCL's version numbers do not map to NCCL's, so there only the size counts. */
static size_t bytes_of_config(const ncclConfig_t *config)
{
    size_t known = sizeof *config;
#ifndef FACE_IS_MCCL
    if (config->version < NCCL_VERSION(2, 14, 0))
        known = offsetof(ncclConfig_t, blocking);
    else if (config->version < NCCL_VERSION(2, 17, 0))
        known = offsetof(ncclConfig_t, cgaClusterSize);
    else if (config->version < NCCL_VERSION(2, 18, 0))
        known = offsetof(ncclConfig_t, splitShare);
    else if (config->version < NCCL_VERSION(2, 27, 0))
        known = offsetof(ncclConfig_t, trafficClass);
#endif
    return config->size < known ? config->size : known;
}

static ncclResult_t check_field(const char *call, const char *name, int value, int least, int most)
{
    if (value == NCCL_CONFIG_UNDEF_INT || (value >= least && value <= most))
        return ncclSuccess;
    return most == INT_MAX
               ? fail(call, ncclInvalidArgument, "config.%s is %d, but must be %d or more", name, value, least)
               : fail(call, ncclInvalidArgument, "config.%s is %d, but must be %d to %d", name, value, least, most);
}

static ncclResult_t read_config(const char *call, const ncclConfig_t *given, ncclConfig_t *config)
{
    if (given->size < offsetof(ncclConfig_t, blocking) || given->magic != NCCL_API_MAGIC)
        return fail(call, ncclInvalidArgument, "config was not set to " MACRO_PREFIX "_CONFIG_INITIALIZER");
    memcpy(config, given, bytes_of_config(given));
    if (config->size < offsetof(ncclConfig_t, collnetEnable))
        config->commName = NULL;
    if (check_field(call, "blocking", config->blocking, 0, 1) ||
        check_field(call, "cgaClusterSize", config->cgaClusterSize, 0, INT_MAX) ||
        check_field(call, "minCTAs", config->minCTAs, 1, INT_MAX) ||
        check_field(call, "maxCTAs", config->maxCTAs, config->minCTAs > 1 ? config->minCTAs : 1, INT_MAX) ||
        check_field(call, "splitShare", config->splitShare, 0, 1))
        return ncclInvalidArgument;
    return ncclSuccess;
}

/* ---- Shared by all calls ---- */

struct creation {
    const char *call;
    ncclComm_t parent; /* or NULL */
    ncclComm_t *output;
    ncclConfig_t config;
    tutti_comm *tutti;
    tutti_device device;
};

/* On success, the caller starts the creation in the engine and then calls creation_finish(). */
static ncclResult_t creation_begin(struct creation *creation, const char *call, ncclComm_t parent, ncclComm_t *output,
                                   const ncclConfig_t *config)
{
    *creation = (struct creation){call, parent, output, NCCL_CONFIG_INITIALIZER, .tutti = NULL};
    if (!output)
        return fail(call, ncclInvalidArgument, "the pointer to the new communicator is NULL");
    if (parent && !config)
        creation->config.blocking = parent->is_blocking;
    *output = NULL;
    ncclResult_t result = config ? read_config(call, config, &creation->config) : ncclSuccess;
    if (parent)
        creation->device = parent->device;
    else if (result == ncclSuccess)
        result = current_device(call, &creation->device);
    return result ? result : group_enter(call);
}

static ncclResult_t wrap_engine_comm(const struct creation *creation)
{
    ncclComm_t parent = creation->parent;
    if (parent && !group_add_task(creation->call, TASK_BUSY, parent)) {
        tutti_comm_destroy(creation->tutti);
        return ncclSystemError;
    }
    if (!creation->tutti) /* a split's rank with no color */
        return ncclSuccess;
    ncclComm_t comm = comm_alloc(creation->config.blocking != 0, creation->device);
    struct task *task = comm ? group_add_task(creation->call, TASK_CREATE, comm) : NULL;
    if (!task) {
        free(comm);
        tutti_comm_destroy(creation->tutti);
        return fail(creation->call, ncclSystemError, "out of memory");
    }
    comm->tutti = creation->tutti;
    if (creation->config.commName)
        tutti_comm_set_name(comm->tutti, creation->config.commName);
    task->is_blocking = parent ? parent->is_blocking : comm->is_blocking;
    *(task->output = creation->output) = comm;
    return ncclSuccess;
}

static ncclResult_t creation_finish(const struct creation *creation, tutti_status status)
{
    return group_leave(creation->call,
                       status == TUTTI_OK ? wrap_engine_comm(creation) : engine_error(creation->call, status));
}

/* ---- Without a parent ---- */

API(ncclResult_t, GetUniqueId, ncclUniqueId *uniqueId)
{
    char address[TUTTI_SETTING_BYTES];
    ncclResult_t result = check_pointer(__func__, uniqueId);
    if (result || (result = from_engine(__func__, tutti_setting("TUTTI_COMM_ID", address))))
        return result;
    if (!*address)
        return from_engine(__func__, tutti_id_create((tutti_id *)uniqueId));
    tutti_status status = tutti_id_at((tutti_id *)uniqueId, address);
    return status == TUTTI_ERR_ARGUMENT
               ? fail(__func__, ncclInvalidArgument, MACRO_PREFIX "_COMM_ID: %s", tutti_last_error())
               : from_engine(__func__, status);
}

static ncclResult_t init(const char *call, ncclComm_t *comm, int size, const ncclUniqueId *id, int rank,
                         const ncclConfig_t *config)
{
    struct creation creation;
    ncclResult_t result = creation_begin(&creation, call, NULL, comm, config);
    return result
               ? result
               : creation_finish(&creation, tutti_comm_init(&creation.tutti, (const tutti_id *)id, rank, size, NULL));
}

API(ncclResult_t, CommInitRank, ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank)
{
    KEEP_SITE();
    return init(__func__, comm, nranks, &commId, rank, NULL);
}

API(ncclResult_t, CommInitRankConfig, ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank, ncclConfig_t *config)
{
    KEEP_SITE();
    return init(__func__, comm, nranks, &commId, rank, config);
}

/* Bootstrap uses a tree, so the first id is enough. The others are discarded. */
API(ncclResult_t, CommInitRankScalable, ncclComm_t *comm, int nranks, int rank, int nId, ncclUniqueId *commIds,
    ncclConfig_t *config)
{
    KEEP_SITE();
    if (check_pointer(__func__, commIds))
        return ncclInvalidArgument;
    if (nId < 1 || nId > nranks)
        return fail(__func__, ncclInvalidArgument, "nId is %d, but must be 1 to nranks, which is %d", nId, nranks);
    for (int i = 1; i < nId; i++) {
        tutti_status status =
            memcmp(&commIds[i], commIds, sizeof *commIds) ? tutti_id_discard((tutti_id *)&commIds[i]) : TUTTI_OK;
        if (status != TUTTI_OK)
            return engine_error(__func__, status);
    }
    return init(__func__, comm, nranks, commIds, rank, config);
}

/* Takes ownership of the engine's communicators, even on failure. */
static ncclResult_t wrap_comms(const char *call, ncclComm_t *comms, tutti_comm **created, const tutti_device *devices,
                               int count)
{
    tutti_request *attach_requests[TUTTI_MAX_HOST_RANKS] = {0};
    ncclResult_t result = ncclSuccess;
    for (int rank = 0; rank < count; rank++) {
        if ((comms[rank] = comm_alloc(true, devices[rank])))
            comms[rank]->tutti = created[rank];
        if (result == ncclSuccess)
            result = comms[rank]
                         ? from_engine(call, tutti_comm_attach(created[rank], devices[rank], &attach_requests[rank]))
                         : fail(call, ncclSystemError, "out of memory");
    }
    for (int rank = 0; rank < count; rank++) {
        if (result != ncclSuccess)
            tutti_comm_revoke(created[rank]);
        tutti_status status = tutti_wait(attach_requests[rank]);
        result = result ? result : from_engine(call, status);
    }
    for (int rank = 0; rank < count && result != ncclSuccess; rank++) {
        tutti_comm_destroy(created[rank]);
        free(comms[rank]);
        comms[rank] = NULL;
    }
    return result;
}

API(ncclResult_t, CommInitAll, ncclComm_t *comms, int ndev, const int *devlist)
{
    KEEP_SITE();
    tutti_comm *created[TUTTI_MAX_HOST_RANKS];
    tutti_device devices[TUTTI_MAX_HOST_RANKS], current;
    ncclResult_t result = check_pointer(__func__, comms);
    if (result || (result = current_device(__func__, &current)))
        return result;
    if (ndev < 0 || ndev > TUTTI_MAX_HOST_RANKS)
        return fail(__func__, ncclInvalidArgument, "ndev is %d, but must be 0 to %d", ndev, TUTTI_MAX_HOST_RANKS);
    int present = current.vendor == TUTTI_HOST ? INT_MAX : tutti_device_count(current.vendor);
    if (!devlist && ndev > present)
        return fail(__func__, ncclInvalidArgument, "ndev is %d, but the devices are 0 to %d", ndev, present - 1);
    for (int rank = 0; rank < ndev; rank++) {
        devices[rank] = (tutti_device){current.vendor, devlist ? devlist[rank] : rank};
        comms[rank] = NULL;
        if (devices[rank].index < 0 || devices[rank].index >= present)
            return fail(__func__, ncclInvalidArgument, "devlist[%d] is %d, which is no device", rank,
                        devices[rank].index);
    }
    if (!ndev || (result = from_engine(__func__, tutti_comm_init_all(created, ndev))))
        return result;
    return wrap_comms(__func__, comms, created, devices, ndev);
}

/* ---- From a parent ---- */

API(ncclResult_t, CommSplit, ncclComm_t comm, int color, int key, ncclComm_t *newcomm, ncclConfig_t *config)
{
    KEEP_SITE();
    struct creation creation;
    ncclResult_t result = comm_check(__func__, comm);
    if (result == ncclSuccess && color < NCCL_SPLIT_NOCOLOR)
        return fail(__func__, ncclInvalidArgument,
                    "color is %d, but must be 0 or more, or " MACRO_PREFIX "_SPLIT_NOCOLOR", color);
    if (result || (result = creation_begin(&creation, __func__, comm, newcomm, config)))
        return result;
    return creation_finish(&creation, tutti_comm_split(comm->tutti, color, key, &creation.tutti, NULL));
}

API(ncclResult_t, CommShrink, ncclComm_t comm, int *excludeRanksList, int excludeRanksCount, ncclComm_t *newcomm,
    ncclConfig_t *config, int shrinkFlags)
{
    KEEP_SITE();
    struct creation creation;
    ncclResult_t result = comm_check(__func__, comm);
    if (result == ncclSuccess && shrinkFlags & ~NCCL_SHRINK_ABORT)
        return fail(__func__, ncclInvalidArgument, "shrinkFlags is %d, but must be 0 or 1", shrinkFlags);
    if (result || (result = creation_begin(&creation, __func__, comm, newcomm, config)))
        return result;
    tutti_status status = tutti_comm_shrink(comm->tutti, excludeRanksList, excludeRanksCount, &creation.tutti, NULL);
    if (status == TUTTI_OK && shrinkFlags == NCCL_SHRINK_ABORT && comm->state < COMM_SHRINK_ABORTED) {
        comm->state = COMM_SHRINK_ABORTED;
        tutti_comm_revoke(comm->tutti);
    }
    return creation_finish(&creation, status);
}

API(ncclResult_t, CommGetUniqueId, ncclComm_t comm, ncclUniqueId *uniqueId)
{
    ncclResult_t result = comm_check(__func__, comm);
    if (result || (result = check_pointer(__func__, uniqueId)))
        return result;
    return from_engine(__func__, tutti_id_create((tutti_id *)uniqueId));
}

API(ncclResult_t, CommGrow, ncclComm_t comm, int nRanks, const ncclUniqueId *uniqueId, int rank, ncclComm_t *newcomm,
    ncclConfig_t *config)
{
    KEEP_SITE();
    if (!comm)
        return init(__func__, newcomm, nRanks, uniqueId, rank, config);
    struct creation creation;
    ncclResult_t result = comm_check(__func__, comm);
    if (result)
        return result;
    if (rank != -1)
        return fail(__func__, ncclInvalidArgument, "rank is %d, but the parent's ranks must pass -1", rank);
    if (nRanks <= tutti_comm_size(comm->tutti))
        return fail(__func__, ncclInvalidArgument, "nRanks is %d, but must be more than the parent's %d", nRanks,
                    tutti_comm_size(comm->tutti));
    if ((result = creation_begin(&creation, __func__, comm, newcomm, config)))
        return result;
    return creation_finish(&creation,
                           tutti_comm_grow(comm->tutti, (const tutti_id *)uniqueId, nRanks, &creation.tutti, NULL));
}
