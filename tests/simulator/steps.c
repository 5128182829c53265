/* The work of a program. The ranks take the same steps, since a step is a function of the script. */
#include "chance.h"
#include "comm/progress.h"
#include "history.h"
#include "memory.h"
#include "program.h"

#include <stdlib.h>

static const char right_results[] = "results are right";

enum { MAX_NEWCOMERS = 2, LONG_COUNT = 20000 /* too long to be sent eagerly */ };

/* ---- A program's start and end ---- */

struct program *program_create(struct group *group, int rank, int size)
{
    struct program *program = allocate(sizeof *program);
    program->group = group;
    program->rank = rank;
    program->size = size;
    program->engine = (struct engine)ENGINE_INITIALIZER(program->engine);
    return program;
}

tutti_status program_create_id(struct program *program, tutti_id *id)
{
    program->is_root = true;
    return CALL(program, PHASE_INIT, "id_create", id_create(&program->engine, id, 0));
}

/* Nobody can notice a rank that dies before it joins, so init and grow need a timeout. No other call gets one. */
static tutti_status await_bootstrap(tutti_status status, tutti_comm *const *comm, tutti_request *const *request)
{
    if (status != TUTTI_OK)
        return status;
    tutti_comm_set_timeout(*comm, job.timeout);
    status = tutti_wait(*request);
    tutti_comm_set_timeout(*comm, 0);
    return status;
}

tutti_status program_init(struct program *program)
{
    tutti_request *request;
    call_begin(PHASE_INIT, "init");
    tutti_status status =
        comm_init(&program->engine, &program->comm, &program->id, program->rank, program->size, "world", &request);
    return call_end(program->group, await_bootstrap(status, &program->comm, &request));
}

void program_exit(struct program *program, bool has_failed)
{
    struct proc *process = this_thread->process;
    process->is_exiting = true;
    if (!has_failed || one_in(2)) {
        CALL(program, PHASE_NONE, "destroy", tutti_comm_destroy(program->comm));
        for (const struct parent *parent = program->kept_parents; parent; parent = parent->next)
            CALL(program, PHASE_NONE, "destroy of a parent", tutti_comm_destroy(parent->comm));
        if (!program->is_root || !program->engine.is_running) /* a root stays open for ranks that have not joined */
            check_descriptors();
    }
    history_add(process, "exit");
}

void think(void)
{
    thread_sleep(pick_scale(job.longest_thought / 100, job.longest_thought));
}

void program_abort(tutti_comm *comm)
{
    check_abort();
    tutti_comm_abort(comm, NULL);
}

/* ---- Collectives and messages. Element i of a rank's data is i + 1 times a hash of the rank and of the step. ---- */

static size_t count_for(uint64_t salt, int size)
{
    uint64_t choice = hash_mix(salt, 'c') % 64;
    return choice == 0 && size <= 8 ? LONG_COUNT : choice < 8 ? 300 : 2;
}

static uint64_t *data_create(uint64_t factor, size_t count)
{
    uint64_t *data = allocate(count * sizeof *data);
    for (size_t i = 0; i < count; i++)
        data[i] = factor * (i + 1);
    return data;
}

static void check_data(const char *call, const uint64_t *data, uint64_t factor, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (data[i] != factor * (i + 1))
            violation(right_results, "%s in pid %d is wrong at element %zu", call, this_thread->process->pid, i);
}

static tutti_status sum_on(struct program *program, tutti_comm *comm, uint64_t salt)
{
    int size = tutti_comm_size(comm);
    size_t count = count_for(salt, size);
    uint64_t *data = data_create(hash_mix(salt, (uint64_t)tutti_comm_rank(comm)), count), total = 0;
    tutti_request *request = NULL;
    call_begin(PHASE_WORK, comm == program->comm ? "allreduce" : "allreduce on the child");
    tutti_status status =
        tutti_allreduce(comm, data, data, count, TUTTI_UINT64, TUTTI_SUM, one_in(8) ? &request : NULL);
    if (request) {
        think();
        status = tutti_wait(request);
    }
    for (int rank = 0; rank < size; rank++)
        total += hash_mix(salt, (uint64_t)rank);
    if (call_end(program->group, status) == TUTTI_OK)
        check_data("allreduce", data, total, count);
    free(data);
    return status;
}

static tutti_status step_sum(struct program *program, uint64_t salt)
{
    return sum_on(program, program->comm, salt);
}

/* Each rank sends to the one that is some way ahead of it, which may take a new connection. */
static tutti_status step_exchange(struct program *program, uint64_t salt)
{
    int size = program->size, stride = (int)(hash_mix(salt, 's') % (uint64_t)size);
    int to = (program->rank + stride) % size, from = (program->rank + size - stride) % size;
    size_t count = count_for(salt, size);
    uint64_t *sent = data_create(hash_mix(salt, (uint64_t)program->rank), count), *received = data_create(0, count);
    tutti_request *request;
    tutti_status status = CALL(program, PHASE_WORK, "start of recv",
                               tutti_recv(program->comm, received, count, TUTTI_UINT64, from, 0, NULL, &request));
    if (status == TUTTI_OK) {
        status = CALL(program, PHASE_WORK, "send", tutti_send(program->comm, sent, count, TUTTI_UINT64, to, 0, NULL));
        if (status != TUTTI_OK)
            program_abort(program->comm); /* to end the receive */
        tutti_status of_receive = CALL(program, PHASE_WORK, "recv", tutti_wait(request));
        status = status ? status : of_receive;
    }
    if (status == TUTTI_OK)
        check_data("recv", received, hash_mix(salt, (uint64_t)from), count);
    free(sent);
    free(received);
    return status;
}

static tutti_status step_think(struct program *program, uint64_t salt)
{
    if (one_in(2))
        think();
    return TUTTI_OK;
}

/* One rank starts a recovery for no reason, so that even a run with only pauses has some. */
static tutti_status step_abort(struct program *program, uint64_t salt)
{
    if (program->group->generation > 1 || hash_mix(salt, 'a') % (uint64_t)program->size != (uint64_t)program->rank)
        return TUTTI_OK;
    program_abort(program->comm);
    return TUTTI_ERR_ABORTED;
}

/* ---- Children. A creation may succeed on only some ranks, so a child serves for one sum and no recovery. ---- */

/* `status` is that of the creation. The parent need not fail with its child, so abort it to start the recovery. */
static tutti_status use_child(struct program *program, tutti_status status, tutti_comm *child, int size, uint64_t salt)
{
    if (status == TUTTI_OK && tutti_comm_size(child) != size)
        violation(right_results, "pid %d has a child of %d ranks, not %d", this_thread->process->pid,
                  tutti_comm_size(child), size);
    if (status == TUTTI_OK)
        status = sum_on(program, child, salt);
    if (status != TUTTI_OK) {
        program->group->dropped_child |= 1ULL << program->rank;
        program_abort(program->comm);
        if (child)
            program_abort(child);
    }
    CALL(program, PHASE_WORK, "destroy of the child", tutti_comm_destroy(child));
    return status;
}

static tutti_status step_dup(struct program *program, uint64_t salt)
{
    tutti_comm *child;
    tutti_status status = CALL(program, PHASE_CREATE, "dup", tutti_comm_dup(program->comm, &child, NULL));
    return use_child(program, status, child, program->size, salt);
}

/* Lists the ranks whose bit in `salt` is the same as this rank's, and returns their number. */
static int list_half(const struct program *program, uint64_t salt, int members[MAX_RANKS])
{
    int count = 0;
    for (int rank = 0; rank < program->size; rank++)
        if ((salt >> rank & 1) == (salt >> program->rank & 1))
            members[count++] = rank;
    return count;
}

static tutti_status step_split(struct program *program, uint64_t salt)
{
    tutti_comm *child;
    int members[MAX_RANKS], color = (int)(salt >> program->rank & 1);
    tutti_status status =
        CALL(program, PHASE_CREATE, "split", tutti_comm_split(program->comm, color, -program->rank, &child, NULL));
    return use_child(program, status, child, list_half(program, salt, members), salt);
}

static tutti_status step_subset(struct program *program, uint64_t salt)
{
    tutti_comm *child;
    int members[MAX_RANKS], count = list_half(program, salt, members), tag = (int)(hash_mix(salt, 't') % 2);
    tutti_status status =
        CALL(program, PHASE_CREATE, "subset", tutti_comm_subset(program->comm, members, count, tag, &child, NULL));
    return use_child(program, status, child, count, salt);
}

static void *run_newcomer(void *argument)
{
    struct program *program = argument;
    program_exit(program, program_init(program) || sum_on(program, program->comm, program->salt));
    return NULL;
}

/* One rank makes the id and starts the newcomers. */
static tutti_status step_grow(struct program *program, uint64_t salt)
{
    int size = program->size + 1 + (int)(hash_mix(salt, 'n') % MAX_NEWCOMERS);
    bool is_root = hash_mix(salt, 'r') % (uint64_t)program->size == (uint64_t)program->rank;
    tutti_comm *child = NULL;
    tutti_request *request;
    tutti_id id;
    tutti_status status = is_root ? program_create_id(program, &id) : TUTTI_OK;
    for (int rank = program->size; is_root && status == TUTTI_OK && rank < size; rank++) {
        struct program *newcomer = program_create(program->group, rank, size);
        newcomer->id = id;
        newcomer->salt = salt;
        struct proc *process = process_create(pick(0, (int)min_size((size_t)job.host_count, MAX_SEEDED_HOSTS - 1)));
        process_start(process, run_newcomer, newcomer, pick_scale(1e-4, 1));
    }
    if (status == TUTTI_OK) {
        call_begin(PHASE_GROW, "grow");
        status = tutti_comm_grow(program->comm, is_root ? &id : NULL, size, &child, &request);
        status = call_end(program->group, await_bootstrap(status, &child, &request));
    }
    return use_child(program, status, child, size, salt);
}

/* ---- Scripts ---- */

static const struct step_kind {
    tutti_status (*take)(struct program *program, uint64_t salt);
    enum phase phase;
} kinds[] = {{step_sum, PHASE_WORK},      {step_exchange, PHASE_WORK}, {step_think, PHASE_WORK},
             {step_abort, PHASE_WORK},    {step_dup, PHASE_CREATE},    {step_split, PHASE_CREATE},
             {step_subset, PHASE_CREATE}, {step_grow, PHASE_GROW}};

static const struct step_kind *kind_for(uint64_t salt)
{
    uint64_t index = hash_mix(salt, 'k') % COUNT_OF(kinds);
    return job.step_mask >> index & 1 ? &kinds[index] : kinds;
}

unsigned steps_phases(uint64_t script)
{
    unsigned phases = 1U << PHASE_WORK;
    for (int number = 1; number < job.step_count; number++)
        phases |= 1U << kind_for(hash_mix(script, (uint64_t)number))->phase;
    return phases;
}

tutti_status steps_take(struct program *program, uint64_t script)
{
    bool may_grow = program->group->generation < 2; /* so that a run stays short */
    tutti_status status = TUTTI_OK;
    for (int number = 1; number < job.step_count && status == TUTTI_OK; number++) {
        uint64_t salt = hash_mix(script, (uint64_t)number);
        const struct step_kind *kind = kind_for(salt);
        if (kind->phase != PHASE_GROW || may_grow)
            status = kind->take(program, salt);
        may_grow &= kind->phase != PHASE_GROW;
    }
    return status ? status : step_sum(program, script);
}
