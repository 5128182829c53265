/* The parts of `tutti run`. Two processes run a job: the launcher, which the user started and which only passes on
 * signals, and its child the keeper, which is the parent of the ranks. Each cleans up if the other is killed. */
#ifndef TUTTI_RUN_H
#define TUTTI_RUN_H

#include "placement.h"

#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/types.h>

/* ---- options.c: the command line ---- */

enum tolerance { TOLERANCE_UNSET, TOLERANCE_OFF, TOLERANCE_ULFM }; /* from --with-ft */

enum dialect { HYDRA, OPEN_MPI }; /* the launchers that reach other hosts */

/* Which variables are sent to other hosts. By default Hydra sends all, and Open MPI those that are named. */
struct passing {
    enum { PASSES_DEFAULT, PASSES_ALL, PASSES_NAMED } kind;
    struct cli_words names;
};

struct program {
    char **argv;
    const char *name; /* for messages, since argv[0] may be a wrapper; or NULL */
    int ranks;        /* 0 for the default; with several programs it is never 0 */
    struct passing passing;
    int first_line, end_line; /* of the list of hosts: those that its own flags gave */
};

/* How the ranks' output is shown. pattern_expand() reads the patterns. */
struct style {
    bool tags, has_timestamps, merges;
    const char *prefix;   /* a pattern that replaces the tag, or NULL */
    const char *files[3]; /* patterns for standard output and error, by descriptor; or NULL */
    const char *folder;   /* where a relative one of those starts */
    bool copies;          /* what goes to a file is shown too */
    bool shows_one;       /* only `shown_rank` is shown */
    int shown_rank;
};

enum { NO_RANK = -1 };

struct options {
    struct program *programs;
    int program_count;
    struct policy policy;
    struct style style;
    enum tolerance tolerance;
    bool keep_going, respawn, keeps_mpi;
    int time_limit;       /* seconds, or 0 */
    bool shows_stacks;    /* at that limit */
    int grace;            /* seconds from a signal that ends the job to SIGKILL, or 0 */
    int nodes, node_rank; /* 1 and 0 on one host */
    char *master_host;    /* or NULL */
    int master_port;
    const char *hostfile; /* or NULL */
    char *faces;          /* separated by commas, or NULL */

    /* Only mpirun sets the rest. */
    bool is_mpirun, reports_bindings, shows_map, is_dry_run;
    int input_rank;                                            /* who gets standard input, or NO_RANK */
    int gpus_per_rank;                                         /* or 0 */
    struct cli_words forwarded;                                /* the names of variables that other hosts must get */
    const int *host_of;                                        /* each rank's index in the list of hosts */
    struct cli_words rank_flags, launcher_flags[OPEN_MPI + 1]; /* across hosts: for each rank, and each launcher */
};

/* Exits on --help or a mistake. The programs' arguments stay in `argv`. */
void options_parse(struct options *options, int argc, char **argv, bool follows_kubeflow);
int options_total_ranks(const struct options *options);
void options_add_face(struct options *options, const char *name);
enum tolerance options_parse_tolerance(const char *text);
int options_parse_time_limit(const char *what, const char *text);

/* ---- environment.c: what the ranks inherit ---- */

void environment_set(const char *name, const char *value);
void environment_set_default(const char *name, const char *value); /* unless it has a value */
void environment_set_number(const char *name, int value);
void environment_prepend(const char *name, const char *entry); /* to a list with colons */
void environment_set_job(const struct options *options);
void environment_clear_rank(void);
void environment_record_launcher(void); /* once PMI's variables are as a rank gets them */

/* Sets a variable that is true of this rank alone. environment_clear_added() unsets those, here or in a job that the
 * rank starts. */
void environment_add(const char *name, const char *value);
void environment_clear_added(void);

bool environment_has_launcher(void);
bool environment_is_program(const char *folder, const char *name);
char *environment_own_path(void); /* of this executable; the caller frees it */

/* ---- faces.c: the libraries that Tutti replaces ---- */

/* Preloads the faces that --as names, and sets TUTTI_AS for gloo. If this process `is_launcher`, it also replaces any
 * MPI, unless --keep-mpi is given. */
void faces_set(const struct options *options, bool is_launcher);
bool faces_other_mpi_started(void);

/* ---- variables.c: a rank's place, under the names that other launchers give it ---- */

struct seat {
    int rank, size;
    int local_rank, local_size;
};

bool variables_are_for_jax(void); /* the job asks for JAX's MPI collectives */

/* `is_launcher` is false under Hydra or Open MPI's launcher. */
void variables_set(const struct options *options, struct seat seat, bool is_launcher);
struct seat variables_read(enum dialect dialect);

/* ---- time_limit.c ---- */

enum { TIME_LIMIT_STATUS = 110 }; /* as under Open MPI */

/* Prints, a line at a time, what the ranks are doing that descend from this process, and their peers on other hosts. */
void time_limit_report(const struct options *options, void (*print)(const char *line));

/* Forks, and returns in the child, which is to become another program. The parent sends it SIGTERM after
 * the time limit, and SIGKILL after `grace` more seconds. */
void time_limit_start(const struct options *options, int grace);

/* ---- launcher.c: the two processes ---- */

struct launcher {
    pid_t pid, group;       /* the group is 0 if it is outside our PID namespace */
    sigset_t handled;       /* blocked in both processes, for sigwaitinfo(): SIGCHLD and the forwarded signals */
    sigset_t original_mask; /* the launcher's signal mask at its start, which the ranks get */
};

/* Forks. Returns in the keeper alone; the launcher exits with the keeper's status. */
void launcher_start_keeper(struct launcher *launcher);

pid_t launcher_parent_of(pid_t process); /* 0 if the process is gone */

/* Kills and reaps every descendant of the calling process. */
void launcher_kill_descendants(void);

/* ---- job.c: the life of the ranks ---- */

int job_run(const struct options *options, const struct plan *plan); /* returns the exit status */
int job_explain_exec_error(const char *program, int error);          /* prints the cause, and returns the exit status */

/* ---- pattern.c: Hydra's patterns for a line's start and a file's name ---- */

struct origin {
    int rank, size;
    const char *host;
};

void pattern_check(const char *flag, const char *pattern);
char *pattern_quote(const char *text); /* the caller frees it */

/* Returns the length. A text that does not fit is cut. */
size_t pattern_expand(char *text, size_t capacity, const char *pattern, struct origin origin);

/* Opens the file for a rank's standard output or error. On failure it says why, and returns -1. */
int pattern_open_file(const struct style *style, int target, struct origin origin);

/* Ranks only append to a file that they share, so it is emptied before they start. */
void pattern_empty_shared_files(const struct style *style, const char *host);

/* ---- output.c: whole lines ---- */

void output_start(const struct style *chosen, int ranks, int world_size);

/* Whether the style asks for more than tags, which any launcher can give. */
bool output_needs_filter(const struct style *chosen);

/* Under another launcher: sends this process's output through a new one, which applies the style. */
void output_start_filter(const struct style *chosen, struct seat seat);

/* A descriptor whose text goes to the launcher's `target` (1 or 2), or -1 and errno. */
int output_open(int target, int rank, bool may_prompt);

/* Prints a line from the keeper among the ranks' standard error. It never blocks. */
void output_note(const char *text);

/* Waits until all output is written, and then prints `summary` unless that is NULL. Returns false if output was
 * lost. */
bool output_finish(const char *summary);

/* ---- mpi_launcher.c: jobs that Hydra or Open MPI starts ---- */

_Noreturn void mpi_launcher_exec(const struct options *options);

/* ---- run.c ---- */

int run_with(struct options *options); /* returns the exit status */

#endif
