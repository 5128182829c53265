/* The program that every rank runs: init, some steps of work, and a recovery whenever those fail. */
#ifndef PROGRAM_H
#define PROGRAM_H

#include "base/engine.h"
#include "checks.h"

enum style {
    STYLE_SURVIVORS, /* tutti_comm_shrink_to_survivors() */
    STYLE_LIST,      /* tutti_comm_lost() and tutti_comm_shrink(), until that succeeds */
    STYLE_ULFM,      /* tolerate losses, abort on an error, and agree on whether to shrink */
    STYLES,
};

/* What the seed has picked for all ranks. */
extern struct job {
    enum style style;
    int host_count;
    int step_count;     /* between two agreements, or on one communicator */
    unsigned step_mask; /* a bit for each kind of step that is in use */
    double longest_thought, timeout;
} job;

/* The state of one process's program. */
struct program {
    struct group *group; /* of `comm`; for a rank that joins by a grow, of the parent */
    tutti_comm *comm;
    int rank, size; /* in `comm` */
    tutti_id id;    /* of the init that makes the first `comm` */
    uint64_t salt;  /* of the grow that this rank joins */
    bool is_root;   /* of any bootstrap */
    struct parent {
        tutti_comm *comm;
        struct parent *next;
    } * kept_parents;
    struct engine engine;
};

#define CALL(program, phase, name, call) (call_begin(phase, name), call_end((program)->group, call))

/* ---- program.c ---- */

/* Picks the hosts, the job and its faults, and starts its first process. */
void job_start(void);

/* ---- steps.c ---- */

struct program *program_create(struct group *group, int rank, int size);

/* Makes program->comm from program->id. */
tutti_status program_init(struct program *program);

tutti_status program_create_id(struct program *program, tutti_id *id);

/* Computes for a while, outside the library. */
void think(void);

void program_abort(tutti_comm *comm);

/* Destroys the communicators, unless the program `has_failed` and chooses to exit as it is. */
void program_exit(struct program *program, bool has_failed);

/* The phases that the steps of `script` go through, a bit for each. */
unsigned steps_phases(uint64_t script);

/* Takes the steps that `script` picks, up to the first error. All ranks must take part in the last. */
tutti_status steps_take(struct program *program, uint64_t script);

#endif
