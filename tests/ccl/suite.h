/* The suite of the NCCL face. It knows only nccl.h, so it builds with NVIDIA's header too, and for MCCL once its names
 * are replaced. A failed check prints its cause and ends the process with status 1. */
#ifndef SUITE_H
#define SUITE_H

#include <nccl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) ((condition) ? (void)0 : give_up(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == ncclSuccess)
#define FAILS(call, result, words) CHECK((call) == (result) && strstr(ncclGetLastError(NULL), words))

extern int rank, size; /* in the world, which has at least three */
extern ncclComm_t world;

_Noreturn void give_up(const char *file, int line, const char *condition);

/* An id that the world's rank `root` has made. */
ncclUniqueId shared_id(int root);

/* Checks a communicator's rank and size, and an allreduce on it. */
void check_comm(ncclComm_t comm, int its_rank, int its_size);

void barrier(void);
ncclResult_t settle(ncclComm_t comm); /* polls while it is in progress */

/* clang-format off */
#define SCENARIOS(X) \
    X(collectives) X(types) X(premul) X(messages) X(groups) X(simulation) X(refusals) X(memory) X(one_thread) \
    X(configs) X(nonblocking) X(scalable) X(split) X(shrink) X(grow) X(revoke) X(endings) X(mismatch) X(aborts)
/* clang-format on */

#define DECLARE(name) void test_##name(void);
SCENARIOS(DECLARE)
DECLARE(loss)
DECLARE(stopped)

#endif
