/* What a process says of itself when it is asked, and the snapshot that several such reports make. */
#ifndef DIAG_REPORT_H
#define DIAG_REPORT_H

#include "boot/peer_info.h"
#include "diag/recorder.h"

enum { NAME_BYTES = 64, NOBODY = -1 };

struct process_id {
    uint64_t process, machine;
    int32_t pid;
    char host[sizeof((struct peer_info *)0)->host];
};

enum wait_kind { WAIT_COLLECTIVE, WAIT_MESSAGE, WAIT_CREATION, WAIT_KINDS };

/* Of a stall: whether it may yet end by itself. */
enum severity { SEVERITY_NONE, SEVERITY_LATE, SEVERITY_CERTAIN };

struct wait {
    double seconds;            /* with no progress; 0 if there is no such wait */
    struct call_record record; /* of a message */
    char verb[12];             /* of a making */
    int32_t awaited;           /* or NOBODY */
    struct process_id id;      /* that is */
    enum severity reported;
};

/* One rank of one communicator. */
struct rank_status {
    uint64_t comm_id;   /* the communicator's, the same on all its ranks; 0 until it knows them */
    uint64_t bootstrap; /* until then, the same for ranks that have one id */
    uint32_t serial;    /* its number in this process */
    int32_t rank, size, result;
    enum presence {
        PRESENT,
        SILENT, /* these are said of it by another */
        STOPPED,
        GONE,
    } presence;
    uint32_t is_ended_on_purpose;
    uint64_t started, finished;
    struct wait waits[WAIT_KINDS];
    uint64_t last_collective; /* the number of the last that is given */
    uint32_t collective_count, message_count;
    char name[NAME_BYTES];
    char note[ERROR_BYTES / 2]; /* why it has failed, what its making waits for, or what became of it */

    /* Set on arrival. */
    const struct report *report;
    const struct call_record *collectives, *messages;
};

/* Its rank statuses follow it, then their acts, then its counters. It travels as it is. */
struct report {
    uint64_t bytes; /* of all that */
    struct process_id id;
    char program[NAME_BYTES];
    double now, epoch; /* its clock, and what to add for the time since 1970 */
    uint64_t
        other_query; /* a communicator, not the subject, whose status query of a stall may still be under way; or 0 */
    uint32_t is_blocked; /* one of the program's threads sleeps in a call */
    uint32_t rank_count;
    const char *counters; /* set on arrival */
    struct rank_status ranks[];
};

/* What to put in a report. */
struct report_options {
    uint64_t subject;        /* the communicator that matters most, or 0 */
    uint64_t around;         /* the number of its collective that does, or 0 for its last */
    uint32_t depth;          /* of each ring */
    uint32_t max_idle_comms; /* of communicators that are neither the subject nor waiting */
    uint8_t has_counters, is_subject_alone;
};

struct process_id process_id_of(const struct peer_info *info);

/* What the kernel shows of a process, if it is on this machine and this user's. */
struct process {
    bool is_stopped;
    int parent;
    char name[NAME_BYTES];
};

bool process_read(const struct process_id *id, struct process *process);

/* SILENT, or STOPPED where the kernel shows that. */
enum presence presence_of_silent(const struct process_id *id);

/* Reports come from malloc, and are NULL if it fails. This one stands in for one that has not come. `like` gives the
 * rank status's communicator and rank. */
struct report *report_create_absent(const struct process_id *id, const struct rank_status *like, enum presence presence,
                                    const char *note);

/* A copy of one that came off the wire, which is safe to use; NULL if it makes no sense. */
struct report *report_parse(const void *data, size_t bytes);

/* Its collective of that number, or NULL if it is not given. */
const struct call_record *status_collective(const struct rank_status *status, uint64_t number);

/* The wait that holds it up, or NULL. */
const struct wait *status_wait(const struct rank_status *status);

/* ---- Snapshots ---- */

struct snapshot {
    struct report **reports;
    size_t count;
};

/* Takes over the report, which may be NULL. */
void snapshot_add(struct snapshot *snapshot, struct report *report);
void snapshot_free(struct snapshot *snapshot);

/* Declares `item` as each one in the snapshot in turn. */
/* NOLINTBEGIN(bugprone-macro-parentheses): it declares `item` */
#define snapshot_for_each(item, snapshot)                                                                  \
    for (size_t item##_report = 0; item##_report < (snapshot)->count; item##_report++)                     \
        for (const struct rank_status *item = (snapshot)->reports[item##_report]->ranks,                   \
                                      *item##_end = item + (snapshot)->reports[item##_report]->rank_count; \
             item < item##_end; item++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* The rank status of that rank in the communicator of `like`, or NULL. A rank's own word comes before another's. */
const struct rank_status *snapshot_find(const struct snapshot *snapshot, const struct rank_status *like, int rank);

/* snapshot_find() for each rank of a communicator. From malloc; NULL if that fails, or the members are not known yet.
 */
struct rank_table {
    int size;
    bool *chosen; /* scratch space for text_append_ranks() */
    const struct rank_status *ranks[];
};

struct rank_table *snapshot_ranks(const struct snapshot *snapshot, const struct rank_status *like);

/* ---- trace.c ---- */

/* Writes all the calls in the snapshot, in the format of Chrome's traces. */
tutti_status trace_write(const struct snapshot *snapshot, const char *verdict, const char *path);

#endif
