/* A report is one process's answer to a status query. A snapshot is the reports that a query has collected. */
#ifndef DIAG_REPORT_H
#define DIAG_REPORT_H

#include "base/ranks.h"
#include "boot/peer_info.h"
#include "diag/recorder.h"
#include "stack/stack.h"

enum { NAME_BYTES = 64, NOBODY = -1, MAX_SUSPECTS = 4 };

struct process_id {
    uint64_t process;
    uint64_t pid_space; /* equal where a pid means the same process: under one kernel, in one PID namespace */
    int32_t pid;
    char host[sizeof((struct peer_info *)0)->host];
};

enum wait_kind { WAIT_COLLECTIVE, WAIT_MESSAGE, WAIT_CREATION, WAIT_KINDS };

/* A stall that is LATE may yet end by itself; one that is CERTAIN cannot. */
enum severity { SEVERITY_NONE, SEVERITY_LATE, SEVERITY_CERTAIN };

struct wait {
    double seconds;            /* with no progress; 0 if there is no such wait */
    struct call_record record; /* for WAIT_MESSAGE; in WAIT_CREATION, only its name and site count */
    uint64_t agreement;        /* for WAIT_CREATION: equal on the ranks that wait in one agreement; 0 in other waits */
    int32_t awaited;           /* a rank, or NOBODY */
    struct process_id id;      /* the awaited rank's process */
    int32_t global_rank;       /* the awaited rank's, from rank_map_get() */
    enum severity reported;
};

/* Names a WAIT_CREATION after the function of `caller` or, if it has none, with `verb`, like "split". */
static inline void wait_set_name(struct wait *wait, tutti_caller caller, const char *verb)
{
    text_append(wait->record.caller.name, sizeof wait->record.caller.name, "%s", caller_name(caller, verb));
    wait->record.site = caller_site(caller);
}

/* One rank of one communicator. */
struct rank_status {
    uint64_t comm_id;   /* diag_comm.id: 0 until the members are known */
    uint64_t bootstrap; /* diag_comm.bootstrap_id; for a silent process, 1 + its parent's pid */
    uint32_t serial;    /* diag_comm.serial */
    int32_t rank, size, result;
    enum presence {
        PRESENT,
        SILENT, /* no answer; see report_create_absent() for this and the next two */
        STOPPED,
        GONE,
    } presence;
    uint16_t is_ended_on_purpose; /* the rank has revoked the communicator or, if it is GONE, is not known to be lost */
    uint16_t is_superseded;       /* see recovery_has_superseded() */
    int32_t global_rank;          /* from rank_map_get() */
    uint32_t is_observed, is_queued; /* as in diag_comm */
    uint64_t started, finished;
    struct wait waits[WAIT_KINDS];
    uint64_t last_collective; /* the number of the last record in `collectives` */
    uint32_t collective_count, message_count;
    char name[NAME_BYTES];
    char note[ERROR_BYTES / 2]; /* the cause of its failure, what its creation awaits, or how it ended */

    /* Set by report_parse(). */
    const struct report *report;
    const struct call_record *collectives, *messages;
};

/* In a report, the rank that the following struct stack is of. */
struct stack_owner {
    uint64_t process;
    uint64_t serial; /* as in its rank_status */
};

/* Sent as it is. The rank statuses follow it, then their call records, the stacks and the counters. */
struct report {
    uint64_t bytes; /* with all that follows */
    struct process_id id;
    char program[NAME_BYTES];
    double now, epoch;      /* the process's clock, and what to add to that for Unix time */
    uint64_t other_query;   /* another communicator whose stall query may be under way; or 0 */
    double blocked_seconds; /* for which the program's only thread has been blocked; 0 if it is not, or has others */
    uint32_t rank_count, stack_count;
    const char *stacks, *counters; /* set by report_parse() */
    struct rank_status ranks[];
};

/* Which stacks to read. That takes time, so they follow a process's report, in a second one that has no ranks. */
struct stack_options {
    struct stack_request {
        uint64_t process;
        uint64_t reader; /* that process or, if it does not answer, one beside it; 0 if this request is not used */
        uint64_t site;   /* of a call that the rank has made, to be looked up too; or 0 */
        uint64_t serial; /* as in its rank_status */
    } requests[MAX_SUSPECTS];
    uint32_t has_all;  /* each process also reads its own */
    uint32_t may_stop; /* see stacks_read() */
};

/* Whether `process` has any to read. */
bool stacks_are_asked_of(const struct stack_options *options, uint64_t process);

/* The time that each has for them; 0 if none are asked for. */
double stack_seconds(const struct stack_options *options);

/* What to put in a report. */
struct report_options {
    uint64_t subject;        /* the id of the communicator that is queried, or 0 */
    uint64_t around;         /* report the subject's collectives around this number; 0 for the last */
    uint32_t depth;          /* the most records from each history */
    uint32_t max_idle_comms; /* the most communicators that are neither the subject nor waiting */
    uint8_t has_counters, is_subject_alone;
    struct stack_options stacks;
};

struct process_id process_id_of(const struct peer_info *info);
uint64_t own_pid_space(void);

/* What /proc shows of a process. process_read() fails unless it is in own_pid_space() and this user's. */
struct process {
    bool is_stopped;
    int parent;
    char name[NAME_BYTES];
};

bool process_read(const struct process_id *id, struct process *process);

/* For a process that has not answered: STOPPED if /proc shows that, or else SILENT. */
enum presence presence_of_silent(const struct process_id *id);

/* A report in place of one that has not arrived, with the communicator, ranks and is_ended_on_purpose of `like`. From
 * malloc, or NULL. */
struct report *report_create_absent(const struct process_id *id, const struct rank_status *like, enum presence presence,
                                    const char *note);

/* Validates a report from a peer, and returns a copy from malloc; NULL if it is malformed. */
struct report *report_parse(const void *data, size_t bytes);

/* NULL if the report does not include collective `number`. */
const struct call_record *status_collective(const struct rank_status *status, uint64_t number);

/* The wait that holds up the rank, or NULL. */
const struct wait *status_wait(const struct rank_status *status);

/* Of a stack in a report, which ends with its last frame. */
static inline size_t stack_bytes(const struct stack *stack)
{
    return offsetof(struct stack, frames) + stack->frame_count * sizeof *stack->frames;
}

static inline const struct stack *stack_of(const struct stack_owner *owner)
{
    return (const struct stack *)(owner + 1);
}

/* The stack after `owner`, or with NULL the first. NULL after the last. */
const struct stack_owner *report_next_stack(const struct report *report, const struct stack_owner *owner);

/* ---- Snapshots ---- */

struct snapshot {
    struct report **reports;
    size_t count;
};

/* Takes ownership of `report`, which may be NULL. */
void snapshot_add(struct snapshot *snapshot, struct report *report);
void snapshot_free(struct snapshot *snapshot);

/* Declares `item` as each rank status in the snapshot in turn. */
/* NOLINTBEGIN(bugprone-macro-parentheses): it declares `item` */
#define snapshot_for_each(item, snapshot)                                                                  \
    for (size_t item##_report = 0; item##_report < (snapshot)->count; item##_report++)                     \
        for (const struct rank_status *item = (snapshot)->reports[item##_report]->ranks,                   \
                                      *item##_end = item + (snapshot)->reports[item##_report]->rank_count; \
             item < item##_end; item++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* The status of `rank` in the communicator of `like`, or NULL. The rank's own report wins over an absent one. */
const struct rank_status *snapshot_find(const struct snapshot *snapshot, const struct rank_status *like, int rank);

/* The stack of the rank in `status`, or with a `site`, the frames of that call. NULL if it has not come. */
const struct stack *snapshot_find_stack(const struct snapshot *snapshot, const struct rank_status *status,
                                        uint64_t site);

/* snapshot_find() for each rank of a communicator. From malloc; NULL if that fails or the members are not known yet. */
struct rank_table {
    int size;
    struct rank_map global_ranks; /* as far as the reports have them */
    bool *chosen;                 /* scratch space for text_append_ranks() */
    const struct rank_status *ranks[];
};

struct rank_table *snapshot_ranks(const struct snapshot *snapshot, const struct rank_status *like);

/* ---- trace.c ---- */

/* Writes all the calls in the snapshot, in the format of Chrome's traces. */
tutti_status trace_write(const struct snapshot *snapshot, const char *verdict, const char *path);

#endif
