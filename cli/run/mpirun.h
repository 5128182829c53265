/* The parts of `mpirun`, which fill in the options of `tutti run`. All that they allocate lasts until the job ends. */
#ifndef TUTTI_MPIRUN_H
#define TUTTI_MPIRUN_H

#include "flags.h"
#include "run.h"

/* One use of a flag. A value that it does not take is "". */
struct use {
    const struct flag *flag;
    const char *name; /* as it was typed */
    char *value, *second;
};

/* ---- layout.c: the host of each rank ---- */

struct layout {
    int per_host;         /* slots, in place of the hosts' own; or 0 */
    int sort;             /* 1 for the hosts with the fewest slots first, -1 for the most, or 0 */
    const char *rank_map; /* Hydra's, or NULL */
    bool counts_slots;    /* the caller needs hostfile_slots() to be right */
};

/* Sets options->host_of, and the number of ranks if none was given. Returns whether no other host is named. */
bool layout_make(struct options *options, const struct layout *layout);

/* ---- rankfile.c ---- */

/* Sets policy->slots for `*ranks` ranks, or if that is 0 for all in the file, and returns their hosts. */
int *rankfile_read(struct policy *policy, int *ranks);

/* ---- slurm.c ---- */

/* Adds the allocation's nodes to the list of hosts. Inside a step or another job it adds none. */
void slurm_read_allocation(void);

/* ---- mpirun_environment.c ---- */

/* `settings` collects NAME=VALUE for `program` alone. */
void mpirun_apply_environment(struct options *options, struct program *program, struct cli_words *settings,
                              const struct use *use);
void mpirun_export(struct options *options, const char *setting); /* NAME=VALUE, NAME, or a pattern of names */

bool mpirun_universe_needs_slots(void);
void mpirun_finish_environment(struct options *options, int slots);

/* ---- mpirun_rank.c: the flags that act on a rank, and a rank under another launcher ---- */

void mpirun_apply_to_rank(struct options *options, const struct use *use);

/* If this process is a rank that another launcher has started for mpirun, it becomes the program. */
void mpirun_exec_if_rank(struct options *options);

#endif
