/* What this process says of its communicators when it is asked. */
#ifndef COMM_INQUIRY_STATUS_H
#define COMM_INQUIRY_STATUS_H

#include "diag/report.h"

/* From malloc, and NULL if that fails. Needs the engine's lock. */
struct report *report_create(const struct report_options *options);

#endif
