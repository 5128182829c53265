/* Builds this process's report for a status query. */
#include "diag/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

static const double stale_seconds = 1; /* a wait is over once diag_note_wait() has not renewed it for this long */

struct diag_comm *diag_comm_find(struct engine *engine, uint32_t serial)
{
    list_for_each(struct diag_comm, comm, &engine->diag->comms, in_all)
        if (comm->serial == serial)
            return comm;
    return NULL;
}

bool member_is_gone(const struct diag_comm *comm, int rank)
{
    const struct peer *peer = team_used_peer(comm->team, rank);
    return rank != comm->team->rank && (comm->members[rank].fate != FATE_PRESENT || (peer && peer_has_refused(peer)));
}

char *text_of_member(char text[ERROR_BYTES], const struct team *team, int rank)
{
    const struct peer_info *info = team_info(team, rank);
    return text_append_rank(text, rank, team_global_rank(team, rank), info->host, info->pid);
}

/* This process's own link to the rank has more detail, but does not show that the rank has withdrawn. */
char *text_append_ending(char text[ERROR_BYTES], const struct diag_comm *comm, int rank)
{
    const struct diag_member *member = &comm->members[rank];
    const struct peer *peer = team_used_peer(comm->team, rank);
    const char *far_host = team_info(comm->team, member->witness)->host;
    bool is_refused_locally = peer && !peer_has_link(peer) &&
                              (peer_state(peer) == PEER_EXITED || peer_has_refused(peer)) &&
                              comm->team->members[rank].host == comm->team->members[comm->team->rank].host;
    if (is_refused_locally && member->fate == FATE_PRESENT) /* no firewall is in the way */
        return text_append(text, ERROR_BYTES, " exited");
    if (member->fate < FATE_NO_QUORUM && !is_refused_locally && peer && peer_describe_loss(peer, text, ERROR_BYTES))
        return text;
    switch (member->fate) {
    case FATE_PRESENT:
        return text_append(text, ERROR_BYTES,
                           peer && peer_has_refused(peer) ? " exited, or is behind a firewall" : " is lost");
    case FATE_EXITED: return text_append(text, ERROR_BYTES, " exited");
    case FATE_EVICTED: return text_append(text, ERROR_BYTES, " cannot be reached from host %s", far_host);
    case FATE_NO_QUORUM:
        return text_append(text, ERROR_BYTES, " cannot be reached from host %s, and has withdrawn for lack of a quorum",
                           far_host);
    case FATE_CUT_LINK:
        return text_append(text, ERROR_BYTES,
                           " cannot be reached from host %s, and has withdrawn as one end of that link", far_host);
    case FATE_OWN_LIMIT: return text_append(text, ERROR_BYTES, " has withdrawn at a limit of its own");
    default: return text_append(text, ERROR_BYTES, " has destroyed its communicator");
    }
}

char *text_of_operation(char text[ERROR_BYTES], struct diag_comm *comm, unsigned kind)
{
    struct call_record record = {kind};
    uint64_t number = UINT64_MAX;
    record_set_caller(&record, tutti_current_caller);
    if (kind < CALL_SEND)
        history_read(&comm->recorder.collectives, &number, 1, &record);
    text_append_record(text, ERROR_BYTES, &record, number);
    return text_append(text, ERROR_BYTES, " on \"%s\"", comm->team->name);
}

bool wait_is_current(const struct diag_comm *comm, enum wait_kind kind, double now)
{
    const struct current_wait *current = &comm->waits[kind];
    return current->waiter && now < current->noted_at + stale_seconds &&
           (kind != WAIT_COLLECTIVE || current->number > load_acquire(&comm->recorder.finished));
}

bool waits_read(const struct diag_comm *comm, struct wait waits[WAIT_KINDS])
{
    double now = clock_now();
    bool has_any = false;
    memset(waits, 0, WAIT_KINDS * sizeof *waits);
    for (int kind = 0; kind < WAIT_KINDS; kind++) {
        if (!wait_is_current(comm, (enum wait_kind)kind, now))
            continue;
        waits[kind] = comm->waits[kind].wait;
        waits[kind].seconds += now - comm->waits[kind].noted_at;
        if (waits[kind].awaited != NOBODY)
            waits[kind].id = process_id_of(team_info(comm->team, waits[kind].awaited));
        waits[kind].global_rank = team_global_rank(comm->team, waits[kind].awaited);
        has_any = true;
    }
    return has_any;
}

/* ---- Reports ---- */

static bool is_wanted(struct diag_comm *comm, const struct report_options *options, uint32_t *others)
{
    struct wait waits[WAIT_KINDS];
    if (options->subject && comm->id == options->subject)
        return true;
    if (options->is_subject_alone || (comm->failure && !comm->id))
        return false;
    if (waits_read(comm, waits))
        return true;
    return (comm->id || !comm->is_created) && (*others)++ < options->max_idle_comms;
}

static void write_status(struct rank_status *status, struct diag_comm *comm, const struct report_options *options,
                         FILE *records_stream)
{
    struct recorder *recorder = &comm->recorder;
    struct call_record records[RECORDER_DEPTH];
    *status = (struct rank_status){comm->id,         comm->bootstrap_id,
                                   comm->serial,     comm->team->rank,
                                   comm->team->size, comm->failure || comm->is_created ? comm->failure : TUTTI_PENDING};
    status->global_rank = team_global_rank(comm->team, comm->team->rank);
    status->is_ended_on_purpose = comm->is_revoked;
    status->is_observed = comm->is_observed;
    status->is_queued = comm->is_queued;
    status->is_superseded = recovery_has_superseded(comm);
    status->finished = load_acquire(&recorder->finished);
    status->started = load_acquire(&recorder->collectives.started);
    waits_read(comm, status->waits);
    memcpy(status->name, comm->team->name, sizeof status->name);
    if (status->result != TUTTI_OK)
        text_append(status->note, sizeof status->note, "%s", comm->note);

    uint64_t last_message = UINT64_MAX;
    bool looks_back = options->around && comm->id == options->subject && options->depth < RECORDER_DEPTH;
    status->last_collective =
        looks_back ? min_size(status->started, options->around + options->depth / 2) : status->started;
    status->collective_count = history_read(&recorder->collectives, &status->last_collective, options->depth, records);
    fwrite(records, sizeof *records, status->collective_count, records_stream);
    status->message_count = history_read(&recorder->messages, &last_message, options->depth, records);
    fwrite(records, sizeof *records, status->message_count, records_stream);
}

/* Whether the process has only Tutti's threads and one more. Even an idle thread may yet make a call. */
static bool has_one_caller(const struct engine *engine)
{
    enum { FOLDER_LINKS = 2, THREADS = 2 }; /* /proc/self/task has a link for each thread, besides its own */
    struct stat tasks;
    return stat("/proc/self/task", &tasks) == 0 &&
           tasks.st_nlink == (nlink_t)FOLDER_LINKS + THREADS + engine->diag->has_stack_thread;
}

static void write_heading(struct engine *engine, struct report *report, uint32_t rank_count)
{
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    *report = (struct report){.id = process_id_of(engine->self), .now = clock_now(), .rank_count = rank_count};
    report->epoch = (double)wall.tv_sec + (double)wall.tv_nsec * 1e-9 - report->now;
    double blocked_since = load_relaxed(&engine->blocked_since);
    if (blocked_since != 0 && has_one_caller(engine))
        report->blocked_seconds = report->now - blocked_since;
    snprintf(report->program, sizeof report->program, "%s", program_invocation_short_name);
}

struct report *report_create(struct engine *engine, const struct report_options *options)
{
    size_t most = 0, tail_bytes = 0;
    uint32_t count = 0, others = 0;
    char *tail = NULL;
    list_for_each(struct diag_comm, comm, &engine->diag->comms, in_all) {
        recovery_review(comm);
        most++;
    }
    struct report *partial = malloc(sizeof *partial + most * sizeof *partial->ranks), *report = NULL;
    FILE *stream = partial ? open_memstream(&tail, &tail_bytes) : NULL;
    if (!stream) {
        free(partial);
        return NULL;
    }
    list_for_each(struct diag_comm, comm, &engine->diag->comms, in_all)
        if (is_wanted(comm, options, &others))
            write_status(&partial->ranks[count++], comm, options, stream);
    if (options->has_counters)
        counters_write(engine, stream);
    size_t head_bytes = sizeof *partial + count * sizeof *partial->ranks;
    struct report *whole = fclose(stream) == 0 ? realloc(partial, head_bytes + tail_bytes) : NULL;
    if (whole) {
        write_heading(engine, partial = whole, count);
        const struct recent_query *other = &engine->diag->recent[engine->diag->recent->subject == options->subject];
        whole->other_query = clock_now() < other->until ? other->subject : 0;
        whole->bytes = head_bytes + tail_bytes;
        memcpy((char *)whole + head_bytes, tail, tail_bytes);
        report = report_parse(whole, whole->bytes);
    }
    free(partial);
    free(tail);
    return report;
}

tutti_status diag_counters_each(struct engine *engine, counter_visitor *visit, void *context)
{
    engine_lock(engine);
    bool has_any = !list_is_empty(&engine->comms) /* so the engine is running */;
    struct report *report = has_any ? report_create(engine, &(struct report_options){.has_counters = true}) : NULL;
    engine_unlock(engine);
    if (report)
        counters_visit(report, visit, context);
    free(report);
    return report || !has_any ? TUTTI_OK : fail(TUTTI_ERR_MEMORY, "no memory for the counters");
}
