/* The parts of `tutti run`. Two processes run a job: the launcher, which the user started and which only passes on
 * signals, and its child the keeper, which is the parent of the ranks. Each cleans up if the other is killed. */
#ifndef TUTTI_RUN_H
#define TUTTI_RUN_H

#include "cli.h"

#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/types.h>

/* ---- options.c: the command line ---- */

enum binding { BIND_SHARE, BIND_NONE, BIND_CORE };

enum tolerance { TOLERANCE_UNSET, TOLERANCE_OFF, TOLERANCE_ULFM }; /* from --with-ft */

struct program {
    char **argv;
    int ranks; /* 0 for the default; with several programs it is never 0 */
};

struct options {
    struct program *programs;
    int program_count;
    enum binding binding;
    enum tolerance tolerance;
    bool tag, keep_going, respawn, keeps_mpi;
    int grace;            /* seconds from a signal that ends the job to SIGKILL, or 0 */
    int nodes, node_rank; /* 1 and 0 on one host */
    char *master_host;    /* or NULL */
    int master_port;
    const char *hostfile; /* or NULL */
    int host_slots;       /* in place of the hostfile's, or 0 */
    char **forwarded;     /* more variables for other hosts: names, and then NULL; or NULL */
    char *faces;          /* separated by commas, or NULL */
};

/* Exits on --help or a mistake. The programs' arguments stay in `argv`. */
void options_parse(struct options *options, int argc, char **argv, bool follows_kubeflow);
int options_total_ranks(const struct options *options);

/* ---- environment.c: what the ranks inherit ---- */

void environment_set(const char *name, const char *value);
void environment_set_default(const char *name, const char *value); /* unless it has a value */
void environment_set_number(const char *name, int value);
void environment_prepend(const char *name, const char *entry); /* to a list with colons */
void environment_set_job(const struct options *options);
void environment_clear_rank(void);
bool environment_has_launcher(void);
bool environment_is_program(const char *folder, const char *name);
char *environment_own_path(void); /* of this executable; the caller frees it */

/* ---- faces.c: the libraries that Tutti replaces ---- */

/* Preloads the faces that --as names, and sets TUTTI_AS for gloo. If this process `is_launcher`, it also replaces any
 * MPI, unless --keep-mpi is given. */
void faces_set(const struct options *options, bool is_launcher);
bool faces_other_mpi_started(void);

/* ---- jax.c ---- */

/* Repeats RANK and the job's variables in the form that JAX reads, if the job asks for JAX's MPI collectives. */
bool jax_wants_mpi(void);
void jax_set_rank(const struct options *options);
void jax_clear_rank(void); /* of an outer job, if `tutti run` set it */

/* ---- cores.c: placement ---- */

enum { CORES_MASK_SETS = 8 }; /* Linux allows 8,192 processors, and a cpu_set_t holds 1,024 */

struct cores {
    int count;
    cpu_set_t (*masks)[CORES_MASK_SETS]; /* each core's hardware threads, in topology order */
};

void cores_find(struct cores *cores); /* finds the cores that this process may use */

/* Fills in where a rank runs, or returns false if it is not to be bound. */
bool cores_place(const struct cores *cores, enum binding binding, int rank, int ranks, cpu_set_t *mask);

/* ---- launcher.c: the two processes ---- */

struct launcher {
    pid_t pid, group;       /* the group is 0 if it is outside our PID namespace */
    sigset_t handled;       /* blocked in both processes, for sigwaitinfo(): SIGCHLD and the forwarded signals */
    sigset_t original_mask; /* the launcher's signal mask at its start, which the ranks get */
};

/* Forks. Returns in the keeper alone; the launcher exits with the keeper's status. */
void launcher_start_keeper(struct launcher *launcher);

/* Kills and reaps every descendant of the calling process. */
void launcher_kill_descendants(void);

/* ---- job.c: the life of the ranks ---- */

int job_run(const struct options *options, const struct cores *cores); /* returns the exit status */
int job_explain_exec_error(const char *program, int error); /* prints the cause, and returns the exit status */

/* ---- output.c: whole lines ---- */

void output_start(int ranks, bool tag);

/* A descriptor whose text goes to the launcher's `target` (1 or 2), or -1 and errno. */
int output_open(int target, int rank, bool may_prompt);

/* Prints a line from the keeper among the ranks' standard error. It never blocks. */
void output_note(const char *text);

/* Waits until all output is written, and then prints `summary` unless that is NULL. Returns false if output was
 * lost. */
bool output_finish(const char *summary);

/* ---- hostfile.c and mpi_launcher.c: jobs that Hydra or Open MPI starts ---- */

/* The hostfile's slots if it names only this host, or else 0. */
int hostfile_local_slots(const struct options *options);
_Noreturn void mpi_launcher_exec(const struct options *options);

/* ---- run.c ---- */

int run_with(struct options *options); /* returns the exit status */

#endif
