/* The protocols that launchers speak, for launcher.c. Each connects once, and signs off when the process exits with
 * status 0. Any other end is a failure that the launcher must see. */
#ifndef BOOT_PMI_H
#define BOOT_PMI_H

#include "boot/launcher.h"

/* PMI-1 on `fd`. The rank, the size and the launcher's word on `is_one_host` must be filled in already. */
tutti_status pmi_open(struct launcher *launcher, int fd);

tutti_status pmix_open(struct launcher *launcher);

/* Warns once of a wait for the launcher that began at `start`. The first two ranks do, since either may be late. */
void pmi_note_wait(int rank, double stall, double start, bool *has_warned);

/* The library's version, or NULL with the reason as the last error. */
const char *pmix_version(void);

#endif
