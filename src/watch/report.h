/* What a process says of itself when it is asked, and the picture that several such reports make. */
#ifndef WATCH_REPORT_H
#define WATCH_REPORT_H

#include "boot/card.h"
#include "watch/journal.h"

enum { NAME_BYTES = 64, NOBODY = -1 };

struct who {
    uint64_t process, machine;
    int32_t pid;
    char host[sizeof own_card.host];
};

enum wait_kind { WAIT_COLLECTIVE, WAIT_MESSAGE, WAIT_MAKING, WAIT_KINDS };

/* Of a stall: whether it may yet end by itself. */
enum gravity { GRAVITY_NONE, GRAVITY_LATE, GRAVITY_CERTAIN };

struct wait {
    double seconds;  /* with no progress; 0 if there is no such wait */
    struct act act;  /* of a message */
    char verb[12];   /* of a making */
    int32_t awaited; /* or NOBODY */
    struct who who;  /* that is */
    enum gravity reported;
};

/* One rank of one communicator. */
struct post {
    uint64_t identity; /* the communicator's, the same on all its ranks; 0 until it knows them */
    uint64_t meeting;  /* until then, the same for ranks that have one id */
    uint32_t serial;   /* its number in this process */
    int32_t rank, size, status;
    enum presence {
        PRESENT,
        SILENT, /* these are said of it by another */
        STOPPED,
        GONE,
    } presence;
    uint32_t is_ended_by_choice;
    uint64_t started, finished;
    struct wait waits[WAIT_KINDS];
    uint64_t last_collective; /* the number of the last that is given */
    uint32_t collective_count, message_count;
    char name[NAME_BYTES];
    char note[ERROR_BYTES / 2]; /* why it has failed, what its making waits for, or what became of it */

    /* Set on arrival. */
    const struct report *report;
    const struct act *collectives, *messages;
};

/* Its posts follow it, then their acts, then its counters. It travels as it is. */
struct report {
    uint64_t bytes; /* of all that */
    struct who who;
    char program[NAME_BYTES];
    double now, epoch;   /* its clock, and what to add for the time since 1970 */
    uint64_t rival;      /* a communicator, not the subject, whose survey of a stall may still be under way; or 0 */
    uint32_t is_blocked; /* one of the program's threads sleeps in a call */
    uint32_t post_count;
    const char *counters; /* set on arrival */
    struct post posts[];
};

/* What to put in a report. */
struct query {
    uint64_t subject;    /* the communicator that matters most, or 0 */
    uint64_t around;     /* the number of its collective that does, or 0 for its last */
    uint32_t depth;      /* of each ring */
    uint32_t most_posts; /* of communicators that are neither the subject nor waiting */
    uint8_t has_counters, is_subject_alone;
};

struct who who_of(const struct card *card);

/* What the kernel shows of a process, if it is on this machine and this user's. */
struct process {
    bool is_stopped;
    int parent;
    char name[NAME_BYTES];
};

bool process_read(const struct who *who, struct process *process);

/* SILENT, or STOPPED where the kernel shows that. */
enum presence silence_of(const struct who *who);

/* Reports come from malloc, and are NULL if it fails. This one stands in for one that has not come. `like` gives the
 * post's communicator and rank. */
struct report *report_create_absent(const struct who *who, const struct post *like, enum presence presence,
                                    const char *note);

/* A copy of one that came off the wire, which is safe to use; NULL if it makes no sense. */
struct report *report_accept(const void *data, size_t bytes);

/* Its collective of that number, or NULL if it is not given. */
const struct act *post_collective(const struct post *post, uint64_t number);

/* The wait that holds it up, or NULL. */
const struct wait *post_wait(const struct post *post);

/* ---- Pictures ---- */

struct picture {
    struct report **reports;
    size_t count;
};

/* Takes over the report, which may be NULL. */
void picture_add(struct picture *picture, struct report *report);
void picture_free(struct picture *picture);

/* Declares `item` as each one in the picture in turn. */
/* NOLINTBEGIN(bugprone-macro-parentheses): it declares `item` */
#define picture_for_each(item, picture)                                                            \
    for (size_t item##_report = 0; item##_report < (picture)->count; item##_report++)              \
        for (const struct post *item = (picture)->reports[item##_report]->posts,                   \
                               *item##_end = item + (picture)->reports[item##_report]->post_count; \
             item < item##_end; item++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* The post of that rank in the communicator of `like`, or NULL. A rank's own word comes before another's. */
const struct post *picture_find(const struct picture *picture, const struct post *like, int rank);

/* The same for each of its ranks, from malloc. */
const struct post **picture_ranks(const struct picture *picture, const struct post *like);

/* ---- trace.c ---- */

/* Writes all the calls in the picture, in the format of Chrome's traces. */
tutti_status trace_write(const struct picture *picture, const char *verdict, const char *path);

#endif
