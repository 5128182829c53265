/* What a run prints. The history is not kept: a seed that fails is run again to show it. */
#ifndef HISTORY_H
#define HISTORY_H

#include "process.h"

extern bool history_is_shown;

void history_begin(uint64_t seed, bool is_shown);

/* One line, with the time. `process` may be NULL. */
void history_add(const struct proc *process, const char *format, ...) PRINTF_LIKE(2);

/* Prints the seed and the check that it has violated, and ends the run with VIOLATION_STATUS. */
enum { VIOLATION_STATUS = 3 };
_Noreturn void violation(const char *check, const char *format, ...) PRINTF_LIKE(2);

#endif
