/* What started this process: a launcher that sets variables, one that speaks PMI-1 or PMIx, or none. */
#ifndef BOOT_LAUNCHER_H
#define BOOT_LAUNCHER_H

#include "base/settings.h"

struct launcher {
    const struct settings *settings;
    const char *name; /* for messages */
    int rank, size;   /* 0 and 1 with no launcher */
    bool is_one_host; /* it has started all ranks on this host */

    /* A collective of the job's processes, which may be repeated: all get rank 0's id. It fails after `seconds`,
     * unless that is 0. NULL where the launcher carries nothing, and the ranks meet as below. */
    tutti_status (*share_id)(tutti_id *id, double seconds);

    char master_host[256]; /* rank 0's; "" if all ranks are on this host */
    int master_port;
    char job[512];   /* tells this job, and this restart of it, from others that use the same port; may be "" */
    bool has_secret; /* in `job`, which `tutti run` made up */
};

/* Fails, naming the launcher, if there is one that Tutti cannot talk to. */
tutti_status launcher_find(struct launcher *launcher, const struct settings *settings);

/* Visits the "components" facts about launchers' protocols. */
void launcher_describe(fact_visitor *visit, void *context);

/* ---- pmi.c and pmix.c, for launcher.c ---- */

/* PMI-1 on `fd`. The rank, the size and the launcher's word on `is_one_host` must be filled in already. */
tutti_status pmi_open(struct launcher *launcher, int fd);

tutti_status pmix_open(struct launcher *launcher);

/* Waits until `fd` is readable. False after `seconds`, unless that is 0. Ranks 0 and 1 both log a wait longer than
 * `stall`, since either may be the late rank. */
bool pmi_wait(int fd, double seconds, int rank, double stall);

/* The library's version, or NULL with the reason as the last error. */
const char *pmix_version(void);

#endif
