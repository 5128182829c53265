/* The entry points that create communicators. Each checks its arguments, and describes a creation for create.c. */
#include "boot/launcher.h"
#include "comm/create.h"
#include "comm/device/attached.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

tutti_status id_create(struct engine *engine, tutti_id *id, unsigned flags)
{
    if (!id)
        return fail(TUTTI_ERR_ARGUMENT, "id is NULL");
    if (flags & ~(unsigned)(TUTTI_ID_PUBLIC | TUTTI_ID_LOCAL))
        return fail(TUTTI_ERR_ARGUMENT, "flags is %#x, which has bits that are no flag of an id", flags);
    struct bootstrap_id created;
    tutti_status status = engine_enter(engine);
    if (status != TUTTI_OK)
        return status;
    engine_lock(engine);
    status = bootstrap_create(engine, &created, flags & TUTTI_ID_PUBLIC ? SEED_PUBLIC : SEED_PRIVATE,
                              flags & TUTTI_ID_LOCAL);
    engine_unlock(engine);
    engine_leave(engine, false);
    memcpy(id, &created, sizeof *id);
    return status;
}

tutti_status tutti_id_create_with(tutti_id *id, unsigned flags)
{
    return id_create(&process_engine, id, flags);
}

tutti_status tutti_id_create(tutti_id *id)
{
    return tutti_id_create_with(id, 0);
}

tutti_status tutti_id_check_public(const tutti_id *id)
{
    struct bootstrap_id found;
    tutti_status status = id ? bootstrap_id_read(&found, id) : fail(TUTTI_ERR_ARGUMENT, "id is NULL");
    if (status == TUTTI_OK && found.seed_kind != SEED_PUBLIC)
        return fail(TUTTI_ERR_ARGUMENT,
                    "id is not a public one, so a stranger may have put it in the right one's place");
    return status;
}

static tutti_status resolve(struct addresses *addresses, const char *address)
{
    char host[SETTING_TEXT_BYTES], *end = NULL;
    const char *colon = strrchr(address, ':');
    long port = colon ? strtol(colon + 1, &end, 10) : 0;
    if (port < 1 || port > UINT16_MAX || *end || colon == address || (size_t)(colon - address) >= sizeof host ||
        (strchr(address, ':') != colon && colon[-1] != ']'))
        return fail(TUTTI_ERR_ARGUMENT, "the address is \"%.300s\", but must be HOST:PORT or [IPV6]:PORT", address);
    *(char *)mempcpy(host, address, (size_t)(colon - address)) = '\0';
    addresses->port = (uint16_t)port;
    return addresses_resolve(addresses, host) == TUTTI_OK ? TUTTI_OK : TUTTI_ERR_ARGUMENT;
}

tutti_status tutti_id_at(tutti_id *id, const char *address)
{
    if (!id || !address)
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", id ? "address" : "id");
    struct addresses addresses = {0};
    tutti_status status = resolve(&addresses, address);
    if (status != TUTTI_OK)
        return status;
    struct bootstrap_id found = bootstrap_id_at(&addresses, "", SEED_PUBLIC);
    memcpy(id, &found, sizeof *id);
    return TUTTI_OK;
}

tutti_status tutti_id_discard(const tutti_id *id)
{
    struct bootstrap_id found;
    tutti_status status = id ? bootstrap_id_read(&found, id) : fail(TUTTI_ERR_ARGUMENT, "id is NULL");
    if (status != TUTTI_OK || !found.process || (status = engine_enter(&process_engine)))
        return status;
    engine_lock(&process_engine);
    bootstrap_discard(&process_engine, &found);
    engine_unlock(&process_engine);
    engine_leave(&process_engine, false);
    return TUTTI_OK;
}

static bool inherit_global_ranks(struct rank_map *map, const struct creation *spec)
{
    if (!spec->parent || !creation_knows_ranks(spec))
        return true;
    engine_lock(spec->parent->engine);
    bool has_memory = rank_map_inherit(map, &spec->parent->team.global_ranks, spec->members, spec->size);
    engine_unlock(spec->parent->engine);
    return has_memory;
}

/* Allocates the communicator and its creation, which takes over spec->members. */
static tutti_status prepare(struct engine *engine, const struct creation *spec, tutti_comm **comm)
{
    struct rank_map global_ranks = {0};
    struct creation *creation = inherit_global_ranks(&global_ranks, spec) ? malloc(sizeof *creation) : NULL;
    tutti_status status = creation ? comm_alloc(engine, comm, spec->parent) : fail(TUTTI_ERR_MEMORY, "out of memory");
    if (!creation || status != TUTTI_OK) {
        free(creation);
        free(global_ranks.table);
        free(spec->members);
        return status;
    }
    *creation = *spec;
    creation->comm = *comm;
    if (spec->parent) /* the bootstrap's own errors all say "init" */
        creation->verb = caller_name(creation->caller, spec->verb);
    engine_lock(engine);
    list_append(&engine->creations, &creation->in_all);
    (*comm)->creation = creation;
    if (creation_knows_ranks(spec)) {
        (*comm)->team.global_ranks = global_ranks;
        (*comm)->rank = (*comm)->team.rank = spec->rank;
        (*comm)->size = (*comm)->team.size = spec->size;
    }
    engine_unlock(engine);
    return TUTTI_OK;
}

static tutti_status submit(struct engine *engine, const struct creation *spec, const char *name, tutti_comm **created,
                           tutti_request **handle)
{
    tutti_comm *comm;
    tutti_request request;
    tutti_status status = prepare(engine, spec, &comm);
    if (status != TUTTI_OK)
        return refuse(status);
    if (name)
        tutti_comm_set_name(comm, name);
    request_init(&request, REQUEST_CREATION, comm, spec->caller);
    if ((request.parent = spec->parent))
        comm_hold(spec->parent);
    bool is_hidden = request.is_hidden = spec->kind == CREATE_SPLIT && spec->own.split.color == TUTTI_NO_COLOR;
    status = request_submit(&request, handle);
    if (status == TUTTI_OK && !is_hidden)
        *created = comm;
    else if (!is_hidden)
        tutti_comm_destroy(comm);
    return status;
}

static tutti_status check_outputs(tutti_comm **comm, tutti_request **request)
{
    if (request)
        *request = NULL;
    if (!comm)
        return fail(TUTTI_ERR_ARGUMENT, "comm is NULL");
    *comm = NULL;
    return TUTTI_OK;
}

static tutti_status check_size(int size, int least, int most)
{
    return size >= least && size <= most
               ? TUTTI_OK
               : fail(TUTTI_ERR_ARGUMENT, "size is %d, but must be %d to %d", size, least, most);
}

/* ---- With no parent ---- */

tutti_status comm_init(struct engine *engine, tutti_comm **comm, const tutti_id *id, int rank, int size,
                       const char *name, tutti_request **request)
{
    struct creation spec = {CREATE_INIT, "init", .rank = rank, .size = size, .caller = tutti_current_caller};
    tutti_status status;
    if ((status = check_outputs(comm, request)) || (status = check_size(size, 1, TUTTI_MAX_RANKS)) ||
        (status = id ? bootstrap_id_read(&spec.own.id, id) : fail(TUTTI_ERR_ARGUMENT, "id is NULL")))
        return refuse(status);
    if (rank < 0 || rank >= size)
        return refuse(fail(TUTTI_ERR_ARGUMENT, "rank is %d, but must be 0 to %d", rank, size - 1));
    return submit(engine, &spec, name, comm, request);
}

tutti_status tutti_comm_init(tutti_comm **comm, const tutti_id *id, int rank, int size, tutti_request **request)
{
    return comm_init(&process_engine, comm, id, rank, size, NULL, request);
}

tutti_status comm_init_all(struct engine *const *engines, tutti_comm **comms, int size)
{
    tutti_status status = comms ? check_size(size, 1, TUTTI_MAX_HOST_RANKS) : fail(TUTTI_ERR_ARGUMENT, "comms is NULL");
    if (!comms || status != TUTTI_OK)
        return status;
    memset(comms, 0, (size_t)size * sizeof(tutti_comm *));
    for (int rank = 0; rank < size && status == TUTTI_OK; rank++)
        status = prepare(engines ? engines[rank] : &process_engine,
                         &(struct creation){CREATE_INIT, "init", .rank = rank, .size = size}, &comms[rank]);
    if (status == TUTTI_OK)
        creation_start_all(comms, size);
    for (int rank = 0; rank < size && status == TUTTI_OK; rank++)
        status = comm_has_failed(comms[rank]) ? comm_error(comms[rank]) : TUTTI_OK;
    for (int rank = 0; rank < size && status != TUTTI_OK; rank++) {
        tutti_comm_destroy(comms[rank]);
        comms[rank] = NULL;
    }
    return status;
}

tutti_status tutti_comm_init_all(tutti_comm **comms, int size)
{
    return comm_init_all(NULL, comms, size);
}

/* Waits for MASTER_ADDR to resolve: a scheduler such as Kubernetes may publish the name after the ranks have started.
 */
static tutti_status find_master(const struct launcher *launcher, tutti_id *id)
{
    static const double warning_seconds = 10;
    struct addresses addresses = {0};
    tutti_status status = TUTTI_OK;
    bool has_warned = false;
    for (double start = clock_now();
         *launcher->master_host && (status = addresses_resolve(&addresses, launcher->master_host)) == TUTTI_PENDING;) {
        if (launcher->settings->timeout && clock_now() - start >= launcher->settings->timeout)
            return fail(TUTTI_ERR_TIMEOUT, "init: after %g s, MASTER_ADDR: %s", launcher->settings->timeout,
                        tutti_last_error());
        if (clock_now() - start >= warning_seconds && !has_warned && (has_warned = true))
            log_line(LOG_WARN, "init: still waiting for MASTER_ADDR: %s", tutti_last_error());
        nanosleep(&(struct timespec){0, 200 * 1000 * 1000}, NULL);
    }
    if (launcher->is_one_host && addresses_are_loopback(&addresses))
        addresses = (struct addresses){0};
    addresses.port = (uint16_t)launcher->master_port;
    struct bootstrap_id found =
        bootstrap_id_at(&addresses, launcher->job, launcher->has_secret ? SEED_LAUNCHED : SEED_PUBLIC);
    memcpy(id, &found, sizeof *id);
    return status;
}

/* A rank that has joined fails the init on all hosts, through the root. So one that has not waits until it has, unless
 * the root's own rank has exited. */
static void fail_if_rank_has_exited(tutti_comm *comm, struct daemon *daemon)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): refuse() never gives TUTTI_OK */
    engine_lock(comm->engine);
    const struct bootstrap *bootstrap = comm->creation ? comm->creation->bootstrap : NULL;
    enum bootstrap_wait wait = bootstrap ? bootstrap_awaits(bootstrap) : AWAITS_TABLE;
    engine_unlock(comm->engine);
    if (wait == AWAITS_TABLE || daemon_check_ranks(daemon, wait == AWAITS_ROOT) == TUTTI_OK)
        return;
    engine_lock(comm->engine);
    if (comm->creation && comm->creation->bootstrap)
        comm_fail(comm, TUTTI_ERR_LOST, TEXT("init: %s", tutti_last_error()));
    creations_review(comm->engine);
    engine_unlock(comm->engine);
}

static tutti_status join_world(struct engine *engine, const struct launcher *launcher, const tutti_id *id,
                               tutti_comm **comm)
{
    static const double check_seconds = 0.25;
    tutti_request *init;
    tutti_status status = comm_init(engine, comm, id, launcher->rank, launcher->size, "world", &init);
    if (status == TUTTI_OK && (status = tutti_wait_for(init, check_seconds)) == TUTTI_PENDING) {
        struct daemon daemon = daemon_find(launcher->rank, launcher->size);
        while ((status = tutti_wait_for(init, check_seconds)) == TUTTI_PENDING)
            fail_if_rank_has_exited(*comm, &daemon);
    }
    if (status == TUTTI_OK) {
        launcher_note_joined(launcher);
    } else {
        tutti_comm_destroy(*comm);
        *comm = NULL;
    }
    return status;
}

static tutti_status init_world(struct engine *engine, tutti_comm **comm)
{
    struct launcher launcher;
    tutti_id id = {0};
    tutti_status status = launcher_find(&launcher, &engine->settings);
    if (status != TUTTI_OK)
        return status;
    launcher_keep(&launcher);
    if (launcher.size == 1 && launcher.share_id) /* PMIx would take a child for this rank */
        launcher_note_joined(&launcher);
    if (launcher.size == 1)
        return (status = tutti_comm_init_all(comm, 1)) ? status : tutti_comm_set_name(*comm, "world");
    if (!launcher.share_id)
        status = find_master(&launcher, &id);
    else if (launcher.rank > 0 ||
             (status = id_create(engine, &id, launcher.is_one_host ? TUTTI_ID_LOCAL : 0)) == TUTTI_OK)
        status = launcher.share_id(&id, engine->settings.timeout);
    if (status != TUTTI_OK)
        return status;
    return group_depth ? comm_init(engine, comm, &id, launcher.rank, launcher.size, "world", NULL)
                       : join_world(engine, &launcher, &id, comm);
}

tutti_status tutti_comm_init_world(tutti_comm **comm)
{
    tutti_status status;
    if ((status = check_outputs(comm, NULL)) || (status = engine_enter(&process_engine)))
        return refuse(status);
    status = init_world(&process_engine, comm);
    engine_leave(&process_engine, status != TUTTI_OK);
    return status != TUTTI_OK ? refuse(status) : status;
}

/* ---- From a parent ---- */

static tutti_status check_parent(tutti_comm *parent, bool may_have_failed)
{
    if (!parent || parent->is_inherited || !parent->is_created)
        return comm_explain(parent, "parent");
    /* Forwarded collectives reach the host's queue only as the stream runs, and the creation must come after them. */
    if (parent->proxy && parent->proxy->context.forwards && !may_have_failed)
        device_is_idle(parent, true);
    engine_lock(parent->engine);
    bool is_usable = parent->is_open || parent->diag.is_revoked || may_have_failed;
    engine_unlock(parent->engine);
    return is_usable ? TUTTI_OK : comm_explain(parent, "parent");
}

static tutti_status split(const char *verb, tutti_caller caller, tutti_comm *parent, int color, int key,
                          tutti_comm **comm, tutti_request **request)
{
    tutti_status status;
    if ((status = check_outputs(comm, request)) || (status = check_parent(parent, false)))
        return refuse(status);
    if (color < TUTTI_NO_COLOR)
        return refuse(fail(TUTTI_ERR_ARGUMENT, "color is %d, but must be 0 or more, or TUTTI_NO_COLOR", color));
    struct creation spec = {CREATE_SPLIT, verb, .parent = parent, .own.split = {color, key}, .caller = caller};
    return submit(parent->engine, &spec, NULL, comm, request);
}

tutti_status tutti_comm_split(tutti_comm *parent, int color, int key, tutti_comm **comm, tutti_request **request)
{
    return split("split", entry_caller(), parent, color, key, comm, request);
}

tutti_status tutti_comm_dup(tutti_comm *parent, tutti_comm **comm, tutti_request **request)
{
    return split("dup", entry_caller(), parent, 0, 0, comm, request);
}

tutti_status tutti_comm_grow(tutti_comm *parent, const tutti_id *id, int size, tutti_comm **comm,
                             tutti_request **request)
{
    struct creation spec = {
        CREATE_GROW, "grow", .parent = parent, .rank = tutti_comm_rank(parent), .size = size, .caller = entry_caller()};
    tutti_status status;
    memset(&spec.own, 0, sizeof spec.own);
    if ((status = check_outputs(comm, request)) || (status = check_parent(parent, false)) ||
        (status = check_size(size, parent->team.size, TUTTI_MAX_RANKS)) ||
        (id && (status = bootstrap_id_read(&spec.own.id, id))))
        return refuse(status);
    return submit(parent->engine, &spec, NULL, comm, request);
}

/* Sets (*marks)[r] to 1 for each rank r in the list. The caller frees *marks, also after an error. */
static tutti_status mark_ranks(const tutti_comm *parent, const int *list, int count, const char *name, bool may_repeat,
                               int **marks)
{
    int size = parent->team.size;
    if (count && !list)
        return fail(TUTTI_ERR_ARGUMENT, "%s is NULL", name);
    if (!(*marks = calloc((size_t)size, sizeof **marks)))
        return fail(TUTTI_ERR_MEMORY, "no memory for %d ranks", size);
    for (int i = 0; i < count; i++) {
        if (list[i] < 0 || list[i] >= size)
            return fail(TUTTI_ERR_ARGUMENT, "%s[%d] is %d, but the ranks are 0 to %d", name, i, list[i], size - 1);
        if ((*marks)[list[i]] && !may_repeat)
            return fail(TUTTI_ERR_ARGUMENT, "%s has rank %d twice", name, list[i]);
        (*marks)[list[i]] = 1;
    }
    return TUTTI_OK;
}

/* Takes over spec->members. Unless `status` is an error, finds this rank among them and starts the creation. */
static tutti_status submit_list(tutti_status status, struct creation *spec, const char *complaint, tutti_comm **comm,
                                tutti_request **request)
{
    while (status == TUTTI_OK && spec->rank < spec->size && spec->members[spec->rank] != spec->parent->team.rank)
        spec->rank++;
    if (status == TUTTI_OK && spec->rank < spec->size)
        return submit(spec->parent->engine, spec, NULL, comm, request);
    free(spec->members);
    return refuse(status ? status
                         : fail(TUTTI_ERR_ARGUMENT, "%s the caller, rank %d", complaint, spec->parent->team.rank));
}

tutti_status tutti_comm_shrink(tutti_comm *parent, const int *excluded, int excluded_count, tutti_comm **comm,
                               tutti_request **request)
{
    struct creation spec = {CREATE_SHRINK, "shrink", .parent = parent, .caller = entry_caller()};
    tutti_status status;
    if ((status = check_outputs(comm, request)) || (status = check_parent(parent, true)))
        return refuse(status);
    if (excluded_count < 0)
        return refuse(fail(TUTTI_ERR_ARGUMENT, "excluded_count is %d, but must be 0 or more", excluded_count));
    status = mark_ranks(parent, excluded, excluded_count, "excluded", true, &spec.members);
    for (int rank = 0; status == TUTTI_OK && rank < parent->team.size; rank++)
        if (!spec.members[rank])
            spec.members[spec.size++] = rank; /* in place: it overwrites only marks that have been read */
    return submit_list(status, &spec, "excluded has", comm, request);
}

tutti_status tutti_comm_shrink_to_survivors(tutti_comm *parent, tutti_comm **comm, tutti_request **request)
{
    tutti_status status;
    if ((status = check_outputs(comm, request)) || (status = check_parent(parent, true)))
        return refuse(status);
    struct creation spec = {CREATE_SURVIVORS, "shrink", .parent = parent, .caller = entry_caller()};
    return submit(parent->engine, &spec, NULL, comm, request);
}

tutti_status tutti_comm_subset(tutti_comm *parent, const int *members, int size, int tag, tutti_comm **comm,
                               tutti_request **request)
{
    struct creation spec = {CREATE_SUBSET,           "subset", .parent = parent, .size = size, .tag = (uint64_t)tag,
                            .caller = entry_caller()};
    tutti_status status;
    if ((status = check_outputs(comm, request)) || (status = check_parent(parent, false)) ||
        (status = check_size(size, 1, parent->team.size)))
        return refuse(status);
    if (tag < 0)
        return refuse(fail(TUTTI_ERR_ARGUMENT, "tag is %d, but must be 0 or more", tag));
    if ((status = mark_ranks(parent, members, size, "members", false, &spec.members)) == TUTTI_OK)
        memcpy(spec.members, members, (size_t)size * sizeof *members);
    return submit_list(status, &spec, "members lacks", comm, request);
}
