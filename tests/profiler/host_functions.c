/* Stands for CUDA's driver, which runs the host functions of a graph on a thread of its own. */
#include "mock.h"

#include <pthread.h>

struct host_function {
    void (*run)(void *argument);
    void *argument;
};

static void *run_function(void *context)
{
    const struct host_function *function = context;
    function->run(function->argument);
    return context; /* no tail call, so that this frame stays on the stack */
}

void run_on_driver_thread(void (*run)(void *argument), void *argument)
{
    pthread_t thread;
    struct host_function function = {run, argument};
    pthread_create(&thread, NULL, run_function, &function);
    pthread_join(thread, NULL);
}
