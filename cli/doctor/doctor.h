/* The parts of `tutti doctor`. */
#ifndef TUTTI_DOCTOR_H
#define TUTTI_DOCTOR_H

#include "cli.h"

#include <jansson.h>
#include <stdbool.h>
#include <tutti.h>

enum level { FINE, WARNING, PROBLEM };

/* Appends a finding to the array, as [level, topic, text, advice]. The advice may be "". */
void find(json_t *findings, enum level level, const char *topic, const char *advice, const char *format, ...)
    __attribute__((format(printf, 5, 6)));

/* ---- host.c ---- */

/* Looks at this process's surroundings, before it has any thread. `facts` gets {name: value} of what ranks should
 * have in common. Tells whether the settings are valid. */
bool examine_host(json_t *findings, json_t *facts);

/* What depends on the job's shape. */
void examine_place(json_t *findings, const json_t *facts, tutti_comm *world);

/* ---- links.c ---- */

/* A collective. Rank 0 gets the findings, and gives the name of each rank's host. */
tutti_status examine_links(json_t *findings, const json_t *facts, const char *const *host_names, tutti_comm *world);

#endif
