/* What started this process: a launcher that sets variables, one that speaks PMI-1 or PMIx, or none. */
#ifndef BOOT_LAUNCHER_H
#define BOOT_LAUNCHER_H

#include "base/settings.h"
#include "boot/daemon.h"

struct launcher;

/* A launcher that can start more processes, as the tutti_launcher_ functions of these names. Only `spawn` is needed. */
struct spawner {
    tutti_status (*spawn)(struct launcher *launcher, const tutti_program *programs, int count, const char *port);
    tutti_status (*parent_port)(struct launcher *launcher, char name[TUTTI_PORT_NAME_BYTES]);
    int (*universe_size)(struct launcher *launcher);
};

struct launcher {
    const struct settings *settings;
    const char *name; /* for messages */
    int rank, size;   /* 0 and 1 with no launcher */
    bool is_one_host; /* the launcher has started all ranks on this host */

    /* Broadcasts rank 0's id to all ranks, and may be repeated. Fails after `seconds`, unless that is 0. NULL if the
     * launcher has no PMI: the ranks then bootstrap at master_host and master_port. */
    tutti_status (*share_id)(tutti_id *id, double seconds);

    const struct spawner *spawner; /* or NULL */
    int pmi_fd;

    char master_host[256]; /* rank 0's; "" if all ranks are on this host */
    int master_port;
    char job[512];   /* distinguishes this job and restart from others on the same port; may be "" */
    bool has_secret; /* `job` includes a secret that `tutti run` made up */

    uint64_t claim_key; /* see claim.h */
    bool is_claim_unique;
};

/* Fails, naming the launcher, if there is one that Tutti cannot talk to. A rank's child finds none. */
tutti_status launcher_find(struct launcher *launcher, const struct settings *settings);

/* For a job that another library runs: what the variables alone tell of its rank, or -1, and of a place to meet. It
 * speaks to no launcher, claims no rank, and picks a port that the job does not use. */
void launcher_peek(struct launcher *launcher, const struct settings *settings);

/* This process has become the launcher's rank, so its children will not. */
void launcher_note_joined(const struct launcher *launcher);

/* `rank` has aborted the job. Tells `tutti run`, if that has started this process's world. */
void launcher_note_abort(int rank, int status);

/* For spawn.c: the launcher of the world. */
void launcher_keep(const struct launcher *launcher);

/* The most processes that any launcher's variables tell of, or 0. It connects to none, and is good only as a hint. */
int launcher_guess_size(void);

/* For `tutti info`: which launcher protocols are available. */
void launcher_describe(fact_visitor *visit, void *context);

/* ---- pmi.c and pmix.c. Each connects once, and finalizes only at exit(0), so the launcher sees failures ---- */

/* PMI-1 on `fd`. `rank`, `size` and the launcher's claim of `is_one_host` must be set already. */
tutti_status pmi_open(struct launcher *launcher, int fd);

tutti_status pmix_open(struct launcher *launcher);

extern const struct spawner hydra_spawner, openmpi_spawner;

/* These give -1 unless this process has connected. */
int pmi_appnum(void);
int pmix_appnum(void);

/* These do nothing unless this process has connected. An exit in failure calls them too, once a rank is known to have
 * exited before it joined: the launcher would leave the other hosts' ranks waiting for it. */
void pmi_abort(int status);
void pmix_abort(int status, const char *reason);

/* Waits until `fd` is readable. Gives TUTTI_ERR_TIMEOUT, with no last error, after `seconds` unless that is 0, or else
 * the error of daemon_check_ranks(). Ranks 0 and 1 both log a wait longer than `stall`, since either may be late. */
tutti_status pmi_wait(int fd, double seconds, int rank, double stall, struct daemon *daemon);

/* The library's version, or NULL with the reason as the last error. */
const char *pmix_version(void);

#endif
