/* What /proc shows of a thread, read by bare system calls: stdio and preloaded wrappers take locks. */
#ifndef STACK_PROC_H
#define STACK_PROC_H

#include "stack/request.h"

/* A descriptor for reading, or -1 with errno. */
int proc_open(const char *path);
void proc_close(int descriptor);

/* The number after `label` in an open `status` file, or -1. */
long proc_status_number(int status, const char *label);

/* Takes a snapshot of the lookup's thread if it is blocked or stopped, or becomes so before `deadline`; or else says
 * why not. The thread is not disturbed. Yama lets only the process's own threads do this. */
void proc_take_snapshot(pid_t process, int memory, struct lookup *lookup, double deadline);

#endif
