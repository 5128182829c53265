/* The tool interface's own life, which may begin before MPI's and end after it. */
#include "tool.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int users;

void tool_lock(void)
{
    pthread_mutex_lock(&lock);
}

void tool_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

bool tool_is_initialized(void)
{
    return users > 0;
}

int mpi_t_init_thread(int required, int *provided)
{
    if (required != MPI_THREAD_SINGLE && required != MPI_THREAD_FUNNELED && required != MPI_THREAD_SERIALIZED &&
        required != MPI_THREAD_MULTIPLE)
        return MPI_T_ERR_INVALID;
    cvars_open();
    users++;
    TELL(provided, required);
    return MPI_SUCCESS;
}

int mpi_t_finalize(void)
{
    if (--users == 0) {
        cvars_close();
        pvars_close();
    }
    return MPI_SUCCESS;
}
