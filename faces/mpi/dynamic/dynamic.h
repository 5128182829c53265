/* MPI's dynamic processes: ports, published names, and spawning. */
#ifndef TUTTI_MPI_DYNAMIC_H
#define TUTTI_MPI_DYNAMIC_H

#include "comm.h"

#pragma GCC visibility push(hidden)

/* ---- port.c ---- */

/* The leader's part of MPI_Comm_accept and MPI_Comm_connect. Each sets the terms for connection_open(). */
int port_accept(const char *name, const struct comm *local, double seconds, const char *awaited,
                struct connection_offer *terms);
int port_connect(const char *name, const struct comm *local, double seconds, struct connection_offer *terms,
                 bool *is_closed);

/* The arguments that all ranks of an accept, a connect or a spawn pass. */
int check_rooted(const struct comm *comm, int root);

void ports_close_all(void); /* those that the program has left open */

/* ---- names.c ---- */

void names_unpublish_all(void); /* those that this process has published */

/* ---- command.c ---- */

/* One of the programs of a spawn, as a launcher is to start it. Its `hosts` and `hostfile` point into the info. */
int command_prepare(tutti_program *program, int appnum, const char *command, char **argv, int maxprocs,
                    const struct info *info);
const char *command_name(const tutti_program *program);
void command_free(tutti_program *program);

/* ---- spawned_job.c: a job that Tutti's own launcher runs, as a child of this process ---- */

struct spawned_job;

/* If the job ends before spawned_job_settle(), `port` is closed. `name` is for messages. */
int spawned_job_start(struct spawned_job **started, const tutti_program *programs, int count, const char *name,
                      const char *port);

/* Follows each start that has succeeded. If `error` says that the job has not connected, it is killed, and the error is
 * returned with the job's exit as its cause, if that came first. Otherwise `connection` is that of the
 * intercommunicator. */
int spawned_job_settle(struct spawned_job *job, int error, struct object *connection);

/* From now on no job's failure aborts this process, which is leaving its own. */
void spawned_jobs_disown(void);

/* For the exit: waits for all jobs to end, and if one has failed exits with its status. */
void spawned_jobs_await(void);

/* ---- spawn.c ---- */

/* For MPI_Init. Does nothing unless this job was spawned. */
int spawn_connect_to_parent(void);

#pragma GCC visibility pop

#endif
