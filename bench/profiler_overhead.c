/* What the profiler plug-in adds to a collective: the time of all its callbacks, with the events that NCCL 2.28 to 2.30
 * send for its mask. NCCL sends the kernel's from its proxy thread, so they do not delay the program; they are counted
 * all the same. What NCCL itself spends on the events is not. Usage: profiler_overhead PLUGIN */
#include "../faces/profiler/interface.h"

#include <dlfcn.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { CALLS = 1000, BATCHES = 500, MAX_CHANNELS = 64 /* NCCL's */ };
enum { EVENT_GROUP_CALL = 1 << 8, STATE_CHANNEL_STOP = 22 };

static const PLUGIN(init_v5, struct event_v5, stop_v1) * plugin;
static void *context, *tasks[CALLS];

static double thread_seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void *start(const struct event_v5 *event)
{
    void *handle;
    plugin->start_event(context, &handle, event);
    return handle;
}

static void stop(void *handle)
{
    if (handle)
        plugin->stop_event(handle);
}

static void enqueue_all(void)
{
    static struct event_v5 allreduce = {
        EVENT_COLLECTIVE, .task.collective = {.function = "AllReduce", .count = 1024, .type = "ncclBfloat16"}};
    static const struct event_v5 group_call = {.type = EVENT_GROUP_CALL},
                                 call = {EVENT_COLLECTIVE_CALL, .task.call.function = "AllReduce"},
                                 group = {.type = EVENT_GROUP};
    for (int i = 0; i < CALLS; i++, allreduce.task.collective.sequence++) {
        void *outer = start(&group_call);
        stop(start(&call));
        void *inner = start(&group);
        stop(tasks[i] = start(&allreduce));
        stop(inner);
        stop(outer);
    }
}

static void run_all(int channels)
{
    struct event_v5 event = {.type = EVENT_KERNEL_CHANNEL};
    void *handles[MAX_CHANNELS];
    for (int i = 0; i < CALLS; i++) {
        event.parent = tasks[i];
        for (int channel = 0; channel < channels; channel++)
            handles[channel] = start(&event);
        for (int channel = 0; channel < channels; channel++) {
            plugin->record_state(handles[channel], STATE_CHANNEL_STOP, &event);
            stop(handles[channel]);
        }
    }
}

int main(int argc, char **argv)
{
    void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
    if (!library || !(plugin = dlsym(library, "ncclProfiler_v6"))) {
        fprintf(stderr, "%s\n", argc == 2 ? dlerror() : "usage: profiler_overhead PLUGIN");
        return 2;
    }
    int mask;
    plugin->init(&context, 1, &mask, "bench", 1, 2, 0, NULL);
    sleep(1); /* until its engine has started, the plug-in does less */
    printf("nanoseconds for a collective\nchannels  program's thread  proxy thread   all\n");
    for (int channels = 1; channels <= MAX_CHANNELS; channels *= 2) {
        double enqueue = 0, run = 0;
        for (int batch = 0; batch < BATCHES; batch++) {
            double first = thread_seconds();
            enqueue_all();
            double second = thread_seconds();
            run_all(channels);
            enqueue += (second - first) * 1e9 / (CALLS * BATCHES);
            run += (thread_seconds() - second) * 1e9 / (CALLS * BATCHES);
        }
        printf("%8d %17.0f %13.0f %5.0f\n", channels, enqueue, run, enqueue + run);
    }
    plugin->finalize(context);
    return 0;
}
