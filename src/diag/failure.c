/* Finds the best cause of a failure, and then has the communicator fail with it on all ranks. */
#include "base/tree.h"
#include "diag/diagnosis.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const double missing_rank_seconds = 0.6, retry_seconds = 0.03; /* to await ranks that lack the call */
static const double overrun_seconds = 0.8;
static const double stacks_allowed_seconds = 2.8; /* more than a query for stacks can take */

enum { MAX_FINAL_REPORTS = 64 };

struct cause_message {
    int32_t status;
    uint32_t awaits_stacks; /* so the reporter needs more time */
    char cause[ERROR_BYTES];
};

/* Tells all ranks, or passes on a flood that has come from `sender`. Opens no new connection. */
static void send_to_all(const struct diag_comm *comm, int sender, int kind, const void *data, size_t bytes)
{
    struct tree_node node = tree_node_of(comm->team->rank, comm->team->size, NULL);
    for (int i = 0; is_flooded(comm) && i < tree_neighbour_count(&node); i++)
        if (tree_neighbour(&node, i) != sender)
            diag_send_if_connected(comm, tree_neighbour(&node, i), kind, data, bytes);
    for (int rank = 0; !is_flooded(comm) && sender == NOBODY && rank < comm->team->size; rank++)
        diag_send_if_connected(comm, rank, kind, data, bytes);
}

static double time_allowed(tutti_status status)
{
    return status == TUTTI_ERR_LOST ? 0.4 : 1.2;
}

static void fail_now(struct timer *deadline)
{
    struct diag_comm *comm = container_of(deadline, struct diag_comm, diagnosis.deadline);
    char cause[ERROR_BYTES];
    comm->fail_everywhere(comm, comm->diagnosis.status, memcpy(cause, comm->note, sizeof cause));
    if (!comm->failure) { /* only its collectives have failed */
        diagnosis_stop(&comm->diagnosis);
        comm->diagnosis.status = TUTTI_OK;
        comm->diagnosis.is_reporter = false;
        diag_set_note(comm, "");
    }
}

static bool wants_trace(const char *setting)
{
    return strcasecmp(setting, "none") != 0;
}

static void write_trace(const char *setting, const struct snapshot *snapshot, const char *cause, bool is_observed)
{
    char path[PATH_MAX];
    const char *folder = secure_getenv("TMPDIR");
    if (*setting)
        snprintf(path, sizeof path, "%s", setting);
    else
        snprintf(path, sizeof path, "%s/tutti-%u-%s.json", folder && *folder ? folder : "/tmp", geteuid(),
                 program_invocation_short_name);
    if (trace_write(snapshot, cause, path) == TUTTI_OK)
        log_line(LOG_WARN, "a communicator has %s; its ranks' last calls are in %s",
                 is_observed ? "a mismatch" : "failed", path);
    else
        log_line(LOG_WARN, "%s", tutti_last_error());
}

static void set_deadline(struct diag_comm *comm, double seconds)
{
    comm->diagnosis.due = clock_now() + seconds;
    timer_set(comm->team->engine, &comm->diagnosis.deadline, seconds, fail_now);
}

static void send_cause(struct diag_comm *comm, bool awaits_stacks)
{
    struct cause_message diagnosed = {comm->diagnosis.status, awaits_stacks, ""};
    text_append(diagnosed.cause, sizeof diagnosed.cause, "%s", comm->note);
    send_to_all(comm, NOBODY, CONTROL_CAUSE, &diagnosed, sizeof diagnosed);
}

/* A rank that fails may end the job, so the communicator fails only once the trace is written. A slow disk may make the
 * other ranks' deadlines fire first, so they are sent the cause before the write. */
static void report_failure(struct diag_comm *comm, struct finding *finding, const struct snapshot *stacks)
{
    struct engine *engine = comm->team->engine;
    uint32_t serial = comm->serial;
    bool is_observed = comm->is_observed;
    text_append_places(finding->text, &finding->suspects, stacks);
    diag_set_note(comm, finding->text);
    if (wants_trace(engine->settings.trace)) {
        send_cause(comm, false);
        engine_unlock(engine);
        write_trace(engine->settings.trace, &finding->snapshot, finding->text, is_observed);
        engine_lock(engine);
    }
    if (diag_comm_find(engine, serial))
        fail_now(&comm->diagnosis.deadline);
    snapshot_free(&finding->snapshot);
}

static void on_failure_stacks(void *owner, struct snapshot *stacks)
{
    struct finding *finding = finding_take(owner);
    report_failure(owner, finding, stacks);
    free(finding);
    snapshot_free(stacks);
}

/* A rank of each side or, if the records match and only the sizes of blocks differ, the two that have found that. */
static void suspect_both_sides(struct finding *found, const struct diag_comm *comm, const struct rank_status *own,
                               const struct mismatch *mismatch)
{
    const struct diagnosis *diagnosis = &comm->diagnosis;
    found->suspects = mismatch->suspects;
    if (found->suspects.count || diagnosis->other_rank == NOBODY)
        return;
    suspect_of_collective(&found->suspects, snapshot_find(&found->snapshot, own, diagnosis->other_rank),
                          diagnosis->number);
    suspect_of_collective(&found->suspects, own, diagnosis->number);
}

static void query_failure(struct timer *timer);

static void on_failure_snapshot(void *owner, struct snapshot *snapshot)
{
    struct diag_comm *comm = owner;
    struct diagnosis *diagnosis = &comm->diagnosis;
    const struct rank_status *own = snapshot_find_own(snapshot, comm);
    struct mismatch mismatch = {diagnosis->number};
    struct finding found = {.is_failure = true, *snapshot};
    diagnosis->query = NULL;
    if (own && !comm->may_diverge && diagnose_mismatch(snapshot, own, &mismatch, found.text))
        diagnosis->status = TUTTI_ERR_MISMATCH;
    if (own && !comm->may_diverge && diagnosis->status == TUTTI_ERR_MISMATCH)
        suspect_both_sides(&found, comm, own, &mismatch);
    else if (own && diagnosis->status == TUTTI_ERR_TIMEOUT && status_wait(own))
        found.suspects = diagnose_stall(snapshot, own, found.text).suspects;
    if (*found.text)
        diag_set_note(comm, found.text);
    memcpy(found.text, comm->note, sizeof found.text);

    if (mismatch.has_missing_rank && clock_now() < diagnosis->started_at + missing_rank_seconds) {
        timer_set(comm->team->engine, &diagnosis->timer, retry_seconds, query_failure);
        snapshot_free(snapshot);
    } else if (finding_ask_for_stacks(comm, found, on_failure_stacks)) {
        set_deadline(comm, stacks_allowed_seconds);
        send_cause(comm, true);
    } else {
        report_failure(comm, &found, &(struct snapshot){0});
    }
}

/* Starts the query that explains a failure, unless another rank's query may still be under way. */
static void query_failure(struct timer *timer)
{
    struct diag_comm *comm = container_of(timer, struct diag_comm, diagnosis.timer);
    struct diagnosis *diagnosis = &comm->diagnosis;
    double timeout = diagnosis->status == TUTTI_ERR_LOST ? 0.15 : 0.3;
    double others_time = diagnosis->queried_at[QUERY_FAILURE] + timeout + 0.2 - clock_now();
    if (!diagnosis->is_reporter && others_time > 0) {
        timer_set(timer->engine, timer, others_time + diagnosis_start_delay(comm), query_failure);
        return;
    }
    diagnosis->is_reporter = true;
    diagnosis_start_query(comm, QUERY_FAILURE, timeout, on_failure_snapshot);
}

/* A better cause replaces the text, but does not restart the deadline. */
static void set_cause(struct diag_comm *comm, tutti_status status, const char *cause)
{
    if (comm->diagnosis.status == TUTTI_OK) {
        comm->diagnosis.started_at = clock_now();
        set_deadline(comm, time_allowed(status));
    }
    comm->diagnosis.status = status;
    diag_set_note(comm, cause);
}

void failure_explain(struct diag_comm *comm, tutti_status status, const char *cause, uint64_t number, int other_rank)
{
    struct diagnosis *diagnosis = &comm->diagnosis;
    if (comm->failure)
        return;
    if (diagnosis->status == TUTTI_OK) {
        set_cause(comm, status, cause);
        diagnosis->number = number;
        diagnosis->other_rank = other_rank;
        timer_set(comm->team->engine, &diagnosis->timer, diagnosis_start_delay(comm), query_failure);
    } else if (clock_now() > diagnosis->due + 0.1) {
        fail_now(&diagnosis->deadline); /* the service thread has missed the deadline */
    }
}

void diag_explain(struct diag_comm *comm, tutti_status status, const char *cause, bool is_certain)
{
    if (is_certain && comm->diagnosis.status == TUTTI_OK && !wants_trace(comm->team->engine->settings.trace))
        comm->fail_everywhere(comm, status, cause);
    else
        failure_explain(comm, status, cause, 0, NOBODY);
}

void diag_explain_mismatch(struct diag_comm *comm, const struct call *call, int rank)
{
    const struct team *team = comm->team;
    char *cause = TEXT("%s: %s and %s differ in ", OPERATION_TEXT(comm, CALL_BARRIER), MEMBER_TEXT(team, rank),
                       MEMBER_TEXT(team, team->rank));
    if (call && call_has_private_sizes(call) && (call->kind != CALL_GATHER || call->root == team->rank))
        text_append(cause, ERROR_BYTES, "the size of a block: %s expects %zu %s", TEAM_RANK_TEXT(team, team->rank),
                    block_bytes(&call->recv, rank) / tutti_type_size(call->type), tutti_type_name(call->type));
    else
        text_append(cause, ERROR_BYTES, "the operation, count, type, operator or root, here or in an earlier call");
    failure_explain(comm, TUTTI_ERR_MISMATCH, cause, comm->recorder.collectives.started, rank);
}

/* Two mismatched calls may exchange no message, so their signatures are never compared. If `rank` is so far ahead that
 * it has overwritten the record, it has sent all its data for the call, so a long wait for it is a mismatch too. */
void diag_compare(struct diag_comm *comm, int rank, uint64_t number, uint64_t hash)
{
    struct wait waits[WAIT_KINDS];
    uint64_t own = recorder_hash(&comm->recorder, number);
    waits_read(comm, waits);
    bool is_overrun = waits[WAIT_COLLECTIVE].awaited == rank && waits[WAIT_COLLECTIVE].seconds >= overrun_seconds;
    if (own > HASH_OVERWRITTEN && number > load_acquire(&comm->recorder.finished) &&
        (hash == HASH_OVERWRITTEN ? is_overrun : hash != HASH_NOT_CALLED && hash != own))
        diag_explain_mismatch(comm, NULL, rank);
}

/* No report is needed after a synchronizing collective, which has checked all calls so far against every rank. Of the
 * other ranks, the root of the last call is the likeliest to need the report, so it is exempt from the limit. */
void diag_send_final_report(struct diag_comm *comm)
{
    const struct team *team = comm->team;
    if (!comm->recorder.collectives.started || recorder_is_synchronizing(&comm->recorder, UINT64_MAX, team->rank))
        return;
    struct report *report =
        report_create(team->engine, &(struct report_options){comm->id, .depth = 16, .is_subject_alone = true});
    const struct call_record *last = report ? status_collective(report->ranks, report->ranks->started) : NULL;
    for (int i = 1, sent = 0; last && i < team->size; i++) {
        int rank = (team->rank + i) % team->size;
        if (sent < MAX_FINAL_REPORTS || rank == last->rank)
            sent += diag_send_if_connected(comm, rank, CONTROL_FINAL_REPORT, report, report->bytes);
    }
    free(report);
}

void failure_receive_final_report(struct diag_comm *comm, const struct control_message *message)
{
    struct report *report = report_parse(message->data, message->bytes);
    const struct rank_status *status = report && report->rank_count ? report->ranks : NULL;
    if (status && status->comm_id == comm->id && status->size == comm->team->size &&
        !comm->members[status->rank].final_report)
        comm->members[status->rank].final_report = report;
    else
        free(report);
}

void failure_receive_cause(struct diag_comm *comm, const struct control_message *message, int sender)
{
    const struct cause_message *diagnosed = (const void *)message->data;
    if (message->bytes != sizeof *diagnosed || !is_error(diagnosed->status) || comm->failure)
        return;
    send_to_all(comm, sender, CONTROL_CAUSE, diagnosed, sizeof *diagnosed);
    diagnosis_cancel_query(&comm->diagnosis);
    timer_cancel(&comm->diagnosis.timer);
    set_cause(comm, (tutti_status)diagnosed->status, diagnosed->cause);
    if (diagnosed->awaits_stacks)
        set_deadline(comm, stacks_allowed_seconds);
}
