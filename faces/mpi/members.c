/* Numbers the processes of other jobs, so that groups can compare them. A job that meets none keeps nothing here. */
#include "comm.h"

#include <search.h>

struct known_process {
    unsigned long long process; /* as tutti_comm_process() gives it */
    int member;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* guards `tree` */
static void *tree;
static atomic_int foreign_count;

static int compare(const void *left, const void *right)
{
    const struct known_process *a = left, *b = right;
    return (a->process > b->process) - (a->process < b->process);
}

static void insert(const struct known_process *known)
{
    require_memory(tsearch(duplicate(known, 1, sizeof *known), &tree, compare));
}

int member_of(const tutti_comm *tutti, int rank)
{
    struct known_process wanted = {tutti_comm_process(tutti, rank)};
    pthread_mutex_lock(&mutex);
    for (int member = tree ? process.size : 0; member < process.size; member++)
        insert(&(struct known_process){tutti_comm_process(process.world, member), member});
    struct known_process **found = tfind(&wanted, &tree, compare);
    wanted.member = found ? (*found)->member : process.size + foreign_count++;
    if (!found)
        insert(&wanted);
    pthread_mutex_unlock(&mutex);
    return wanted.member;
}

int member_count(void)
{
    return process.size + foreign_count;
}

void members_close(void)
{
    tdestroy(tree, free);
    tree = NULL;
}
