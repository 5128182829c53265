/* The NCCL_ and MCCL_ variables of existing job scripts, as other names of rows in the settings' table. */
#ifndef BASE_ALIASES_H
#define BASE_ALIASES_H

#include "base/settings.h"

/* Copies what an alias makes of a setting, puts the alias's name in *source, and returns the length; or returns 0. */
size_t aliases_read(const char *setting, char value[SETTING_TEXT_BYTES], const char **source);

/* Each tells of every such variable that is set: what it does, or why it does nothing. */
void aliases_describe(void (*visit)(const tutti_fact *fact, void *context), void *context);
void aliases_log(void);

#endif
