/* What a process with peers asks of the kernel for itself. */
#ifndef BOOT_PROCESS_H
#define BOOT_PROCESS_H

#include "base/settings.h"

/* Raises the soft limit on open files, and lets the host's other ranks read this one. Either may be refused. */
void process_prepare_for_peers(const struct settings *settings);

#endif
