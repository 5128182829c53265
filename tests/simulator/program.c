/* The job, and the three ways in which its ranks recover. A rank exits as soon as its own work is done, or when it is
 * told that it cannot go on. So the others may have to recover without it. */
#include "program.h"

#include "chance.h"
#include "coll/shm/shm.h"
#include "connection.h"
#include "faults.h"
#include "history.h"
#include "host.h"
#include "memory.h"

enum { MAX_STEPS = 7, MAX_ATTEMPTS = 1000, ULFM_ROUNDS = 2 };

struct job job;

/* Another rank's limit may fail a communicator with the same status, and is no reason to give up. */
static bool is_fatal(tutti_status status)
{
    return status == TUTTI_ERR_QUORUM ||
           ((status == TUTTI_ERR_MEMORY || status == TUTTI_ERR_SYSTEM) && this_thread->process->has_hit_limit);
}

/* ---- Shrinking ---- */

static tutti_status shrink_to_survivors(struct program *program, tutti_comm **child)
{
    tutti_request *request = NULL;
    call_begin(PHASE_SHRINK, "shrink_to_survivors");
    tutti_status status = tutti_comm_shrink_to_survivors(program->comm, child, one_in(4) ? &request : NULL);
    if (request) {
        think();
        status = tutti_wait(request);
    }
    if (call_end(program->group, status) != TUTTI_OK && !is_fatal(status))
        violation("errors are true", "shrink_to_survivors fails a survivor: pid %d has \"%s\"",
                  this_thread->process->pid, tutti_last_error());
    return status;
}

static tutti_status shrink_by_list(struct program *program, tutti_comm **child)
{
    for (int attempts = 0; attempts < MAX_ATTEMPTS; attempts++) {
        int lost[MAX_RANKS], count = tutti_comm_lost(program->comm, lost, MAX_RANKS);
        tutti_status status =
            CALL(program, PHASE_SHRINK, "shrink", tutti_comm_shrink(program->comm, lost, count, child, NULL));
        if (status != TUTTI_ERR_LOST && status != TUTTI_ERR_MISMATCH)
            return status;
        check_lost(program->group, program->comm);
    }
    violation("calls end", "shrink has failed %d times in pid %d: %s", MAX_ATTEMPTS, this_thread->process->pid,
              tutti_last_error());
}

static void retire_parent(struct program *program)
{
    if (one_in(3)) {
        struct parent *parent = allocate(sizeof *parent);
        *parent = (struct parent){program->comm, program->kept_parents};
        program->kept_parents = parent;
    } else {
        program->group->destroyed |= 1ULL << program->rank;
        CALL(program, PHASE_SHRINK, "destroy of the parent", tutti_comm_destroy(program->comm));
    }
}

/* Replaces the program's communicator, or returns false. */
static bool recover(struct program *program)
{
    tutti_comm *child = NULL;
    check_lost(program->group, program->comm);
    if (one_in(4))
        think();
    tutti_status status = (job.style == STYLE_LIST ? shrink_by_list : shrink_to_survivors)(program, &child);
    check_lost(program->group, program->comm);
    struct group *group = status == TUTTI_OK ? check_shrink(program->group, program->rank, child) : program->group;
    if (child) {
        retire_parent(program);
        program->comm = child;
        program->group = group;
        program->rank = tutti_comm_rank(child);
        program->size = tutti_comm_size(child);
    }
    return status == TUTTI_OK;
}

/* ---- Agreeing ---- */

struct vote {
    int number;
    unsigned long long flags;
    tutti_request *request;
    tutti_status status;
};

static void start_vote(struct program *program, struct vote *vote, bool is_success, bool blocks)
{
    uint64_t own = 1ULL << program->rank;
    program->group->failed_work |= is_success ? 0 : own;
    *vote = (struct vote){program->group->agreements[program->rank]++, ~own & ~(is_success ? 0 : FLAG_SUCCESS)};
    call_begin(PHASE_AGREE, "agree");
    vote->status = tutti_comm_agree(program->comm, &vote->flags, blocks ? NULL : &vote->request);
}

static tutti_status finish_vote(struct program *program, struct vote *vote)
{
    if (!this_thread->process->call)
        call_begin(PHASE_AGREE, "agree");
    tutti_status status = call_end(program->group, vote->request ? tutti_wait(vote->request) : vote->status);
    if (status == TUTTI_OK || status == TUTTI_ERR_LOST)
        check_agreement(program->group, vote->number, program->rank, status, vote->flags);
    return status;
}

/* Sometimes two agreements are pending at once. Returns the result of the first, unless the second's is fatal. */
static tutti_status agree(struct program *program, uint64_t script, bool *is_success)
{
    struct vote first, second;
    bool has_second = hash_mix(script, 'v') % 4 == 0;
    start_vote(program, &first, *is_success, !has_second && !one_in(4));
    if (has_second && !is_fatal(first.status))
        start_vote(program, &second, *is_success, false);
    else
        has_second = false;
    if (first.request && one_in(2))
        think();
    tutti_status of_second = has_second ? finish_vote(program, &second) : TUTTI_OK;
    tutti_status status = finish_vote(program, &first);
    *is_success = first.flags & FLAG_SUCCESS;
    return is_fatal(of_second) ? of_second : status;
}

/* The loop by which ULFM's programs come to know of the same losses. */
static tutti_status acknowledge_losses(struct program *program, uint64_t script)
{
    tutti_status status = TUTTI_ERR_LOST;
    for (int attempts = 0; status == TUTTI_ERR_LOST; attempts++) {
        if (attempts > program->size)
            violation("calls end", "agree has found more losses than ranks, in pid %d", this_thread->process->pid);
        tutti_comm_acknowledge(program->comm, program->size);
        status = agree(program, hash_mix(script, (uint64_t)attempts), &(bool){true});
    }
    return status;
}

/* All ranks get the same result from an agreement, so they leave this loop together. */
static tutti_status work_as_ulfm(struct program *program)
{
    for (int round = 0; round < ULFM_ROUNDS; round++) {
        uint64_t script = round ? hash_mix(program->group->script, 'u') : program->group->script;
        tutti_status status = steps_take(program, script);
        bool is_success = status == TUTTI_OK;
        if (is_fatal(status))
            return status;
        if (!is_success)
            program_abort(program->comm);
        if ((status = agree(program, script, &is_success)) == TUTTI_OK && is_success)
            continue;
        if (status == TUTTI_ERR_LOST && hash_mix(script, 'l') % 2)
            status = acknowledge_losses(program, script);
        return status ? status : TUTTI_ERR_ABORTED;
    }
    return TUTTI_OK;
}

/* ---- The ranks ---- */

static bool work(struct program *program)
{
    if (job.style == STYLE_ULFM)
        CALL(program, PHASE_WORK, "tolerate_losses", tutti_comm_tolerate_losses(program->comm));
    for (;;) {
        history_add(this_thread->process, "is rank %d of %d in generation %d", program->rank, program->size,
                    program->group->generation);
        tutti_status status =
            job.style == STYLE_ULFM ? work_as_ulfm(program) : steps_take(program, program->group->script);
        if (status == TUTTI_OK)
            return true;
        if (is_fatal(status) || !recover(program))
            return false;
    }
}

static void *run_rank(void *argument)
{
    struct program *program = argument;
    program_exit(program, program_init(program) != TUTTI_OK || !work(program));
    return NULL;
}

/* The bootstrap's root stands in for a launcher: it starts the other ranks once it has an id for them. */
static void *run_root(void *argument)
{
    struct program *program = argument;
    if (program_create_id(program, &program->id) != TUTTI_OK) {
        program_exit(program, true);
        return NULL;
    }
    double spread = pick_scale(1e-4, 1);
    for (int rank = 0; rank < program->size; rank++) {
        if (rank == program->rank)
            continue;
        struct program *other = program_create(program->group, rank, program->size);
        other->id = program->id;
        process_start(program->group->members[rank], run_rank, other, pick_scale(spread / 100, spread));
    }
    return run_rank(program);
}

/* Most faults show with few ranks, and small jobs are quick. */
static int pick_size(void)
{
    int most = job.style == STYLE_ULFM ? MAX_RANKS - 1 : MAX_RANKS; /* FLAG_SUCCESS takes a bit */
    return one_in(100) ? pick(17, most) : one_in(12) ? pick(9, 16) : pick(2, 8);
}

void job_start(void)
{
    static const char *const style_names[] = {"shrink_to_survivors", "lost and shrink", "ULFM"};
    static struct group world;
    hosts_init(MAX_SEEDED_HOSTS);
    struct scheduling scheduling = {pick_scale(10e-6, 500e-6), .busy_call_seconds = 1e-3};
    scheduling.calls_per_preemption = (int)pick_scale(20, 20000);
    processes_init(scheduling);
    double latency = pick_scale(10e-6, 2e-3);
    connections_init(MAX_SEEDED_HOSTS, latency, (size_t)pick_scale(64 << 10, 1 << 20));

    job.style = (enum style)pick(0, STYLES - 1);
    job.step_count = pick(2, job.style == STYLE_ULFM ? MAX_STEPS / ULFM_ROUNDS + 1 : MAX_STEPS);
    job.step_mask = (unsigned)chance_word();
    job.longest_thought = one_in(30) ? 12 : pick_scale(1e-4, 1); /* a stall is reported after 10 s */
    world.script = chance_word();
    world.size = pick_size();

    int per_host = one_in(2) ? 1 : pick(2, one_in(4) ? 8 : 3);
    if (world.size > SHM_MAX_MESH_RANKS && one_in(2))
        per_host = pick(SHM_MAX_MESH_RANKS + 1, world.size);
    bool is_round_robin = one_in(2);
    job.host_count = (world.size + per_host - 1) / per_host;
    for (int rank = 0; rank < world.size; rank++)
        world.members[rank] = process_create(is_round_robin ? rank % job.host_count : rank / per_host);
    history_add(NULL, "%d ranks on %d hosts, %s, recover by %s", world.size, job.host_count,
                is_round_robin ? "round-robin" : "in blocks", style_names[job.style]);

    unsigned of_recovery = 1U << PHASE_SHRINK | (job.style == STYLE_ULFM ? 1U << PHASE_AGREE : 0);
    faults_plan(job.host_count, 1U << PHASE_INIT | steps_phases(world.script) | of_recovery);
    job.timeout = 5 + faults_slack() + job.step_count * job.longest_thought;
    checks_init(job.timeout);
    int root = one_in(4) ? pick(0, world.size - 1) : 0;
    process_start(world.members[root], run_root, program_create(&world, root, world.size), 0);
}
