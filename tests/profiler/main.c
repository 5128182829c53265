/* mock_nccl PLUGIN VERSION BOARD WORD...: one process of a job on a mock NCCL. Each communicator has a proxy thread,
 * which runs its kernels in order. A kernel ends once the ranks that it needs have started theirs, which they show in
 * the file BOARD.
 *
 *   init:ID:RANK:SIZE[:NAME]    creates a communicator, with an ID under 8, and uses it from now on
 *   use:N                       uses the Nth that this process has created, from 0
 *   AllReduce:COUNT, Broadcast:COUNT:ROOT, Send:COUNT:PEER and so on
 *   [ ... ]                     a group
 *   times:N                     repeats the next call or group, after pause:MILLISECONDS each time if that is set
 *   replay                      a graph launches the next call or group
 *   connect                     the next call or group first waits for all ranks, as NCCL's first does
 *   miss                        the next call or group sends no events
 *   early                       from now on, a kernel seems to stop as it starts, as after a message to oneself
 *   sync                        waits for the communicator's kernels
 *   load:FILE                   sleeps until that exists
 *   hold:FILE                   the stream starts no kernel until then
 *   foreign, fork, finalize, say:TEXT */
#include "mock.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_COMMS = 8, MAX_RANKS = 32, MAX_TASKS = 1 << 14, MAX_GROUP = 2 * MAX_RANKS };

/* The calls that have started, by communicator, rank, function and peer. */
static _Atomic uint64_t (*board)[MAX_RANKS][FUNCTIONS][MAX_RANKS];

static uint64_t first_id; /* differs from job to job, as NCCL's ids do */

static struct stream {
    struct comm comm;
    pthread_t proxy;
    sem_t has_finished;
    struct task *tasks;
    size_t *group_sizes; /* at each group's first task */
    atomic_size_t launched, finished;
    const char *_Atomic held_by;
    atomic_bool must_stop, is_early;
} streams[MAX_COMMS];

static _Atomic uint64_t *counter(const struct task *task, int rank, enum function function, int peer)
{
    return &board[task->comm->id % MAX_COMMS][rank][function][task->function >= SEND ? peer : 0];
}

static bool is_done(const struct task *task)
{
    const struct comm *comm = task->comm;
    if (task->function >= SEND)
        return *counter(task, task->rank, SEND + RECV - task->function, comm->rank) >= task->sequence;
    for (int rank = 0; rank < comm->size; rank++)
        if (*counter(task, rank, task->function, 0) < *counter(task, comm->rank, task->function, 0) &&
            (task->function != BROADCAST || rank == task->rank))
            return false;
    return true;
}

static void *run_proxy(void *context)
{
    struct stream *stream = context;
    while (!stream->must_stop) {
        if (stream->finished == stream->launched || (stream->held_by && access(stream->held_by, F_OK) != 0)) {
            usleep(1000);
            continue;
        }
        struct task *first = stream->tasks + stream->finished, *end = first + stream->group_sizes[stream->finished];
        for (struct task *task = first; task < end; task++) {
            send_kernel_starts(task);
            if (stream->is_early)
                send_kernel_stops(task);
            task->sequence = ++*counter(task, task->comm->rank, task->function, task->rank);
        }
        for (struct task *task = first; task < end; task++)
            for (int turns = 0; !is_done(task) && !stream->must_stop; turns++)
                usleep(turns < 10 ? 20 : 1000);
        for (struct task *task = first; task < end && !stream->is_early; task++)
            send_kernel_stops(task);
        stream->finished += (size_t)(end - first);
        sem_post(&stream->has_finished);
    }
    return NULL;
}

static struct {
    struct task tasks[MAX_GROUP];
    size_t count;
    long times, pause;
    bool is_open, is_replay, is_missed, connects;
} group;

static void send_events_of_group(void *tasks)
{
    send_task_events(tasks, group.count);
}

static void connect_ranks(const struct comm *comm)
{
    const struct task task = {(struct comm *)comm, SEND_RECV};
    for (++*counter(&task, comm->rank, SEND_RECV, 0); !is_done(&task);)
        usleep(1000);
}

static void launch(struct stream *stream)
{
    for (long time = 0; time < group.times || time == 0; time++) {
        if (stream->launched + group.count > MAX_TASKS)
            abort();
        struct task *tasks = memcpy(stream->tasks + stream->launched, group.tasks, group.count * sizeof *tasks);
        usleep((useconds_t)group.pause * 1000);
        for (struct task *task = tasks; task < tasks + group.count; task++) {
            task->sequence = stream->comm.sequences[task->function];
            if (!group.is_replay || version <= 2 || version == 4) /* the others leave a replay out of their count */
                stream->comm.sequences[task->function]++;
            if (!group.is_replay || time == 0)
                send_call_events(task, group.is_replay);
        }
        if (group.connects)
            connect_ranks(&stream->comm);
        if (group.is_replay)
            run_on_driver_thread(send_events_of_group, tasks);
        else if (!group.is_missed)
            send_events_of_group(tasks);
        stream->group_sizes[stream->launched] = group.count;
        stream->launched += group.count;
    }
    memset(&group, 0, sizeof group);
}

/* Neither this nor `sync` polls: the stack of a thread that keeps waking may not be read. */
static __attribute__((noinline)) void load_shard(const char *path)
{
    char events[PATH_MAX];
    int folder = inotify_init();
    snprintf(events, sizeof events, "%s", path);
    inotify_add_watch(folder, dirname(events), IN_CREATE);
    while (access(path, F_OK) != 0)
        if (read(folder, events, sizeof events) < 0) /* the line that a stack shows */
            abort();
    close(folder);
}

static int number(const char *text)
{
    return text ? (int)strtol(text, NULL, 10) : 0;
}

static struct stream *init(const char *plugin, char *const fields[5])
{
    static int count;
    struct stream *stream = &streams[count++];
    stream->comm =
        (struct comm){first_id + (uint64_t)number(fields[1]), number(fields[2]), number(fields[3]), fields[4]};
    stream->tasks = calloc(MAX_TASKS, sizeof *stream->tasks);
    stream->group_sizes = calloc(MAX_TASKS, sizeof *stream->group_sizes);
    sem_init(&stream->has_finished, 0, 0);
    plugin_init(plugin, &stream->comm);
    pthread_create(&stream->proxy, NULL, run_proxy, stream);
    return stream;
}

static void add_call(struct stream *stream, char *const fields[5])
{
    enum function function = BROADCAST;
    while (strcmp(function_names[function], fields[0]) != 0)
        if (++function == FUNCTIONS)
            abort();
    group.tasks[group.count++] = (struct task){&stream->comm, function, (size_t)number(fields[1]), number(fields[2])};
    if (!group.is_open)
        launch(stream);
}

/* The child stays, as a data loader's worker does. */
static void fork_worker(void)
{
    if (fork() == 0)
        for (;;)
            pause();
}

int main(int argc, char **argv)
{
    int file = argc > 3 ? open(argv[3], O_RDWR | O_CREAT, 0600) : -1;
    if (file < 0 || ftruncate(file, MAX_COMMS * sizeof *board) != 0)
        return 2;
    board = mmap(NULL, MAX_COMMS * sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    for (const char *letter = argv[3]; *letter; letter++)
        first_id = first_id * 131 + (uint64_t)*letter * MAX_COMMS;
    version = number(argv[2]);
    struct stream *stream = streams;
    for (char **word = argv + 4; *word; word++) {
        char *fields[5], *rest = *word;
        for (int i = 0; i < 5; i++)
            fields[i] = strsep(&rest, ":");
#define IS(name) (strcmp(fields[0], name) == 0)
        if (IS("init"))
            stream = init(argv[1], fields);
        else if (IS("use"))
            stream = &streams[number(fields[1])];
        else if (IS("["))
            group.is_open = true;
        else if (IS("]"))
            launch(stream);
        else if (IS("times") || IS("pause"))
            *(IS("times") ? &group.times : &group.pause) = number(fields[1]);
        else if (IS("replay") || IS("miss"))
            *(IS("replay") ? &group.is_replay : &group.is_missed) = true;
        else if (IS("connect"))
            group.connects = true;
        else if (IS("load"))
            load_shard(fields[1]);
        else if (IS("hold"))
            stream->held_by = fields[1];
        else if (IS("early"))
            stream->is_early = true;
        else if (IS("foreign"))
            send_foreign_event();
        else if (IS("fork"))
            fork_worker();
        else if (IS("say"))
            dprintf(STDOUT_FILENO, "%s\n", fields[1]);
        else if (!IS("sync") && !IS("finalize"))
            add_call(stream, fields);
        while (IS("sync") && stream->finished != stream->launched)
            sem_wait(&stream->has_finished);
        if (IS("finalize")) {
            stream->must_stop = true;
            pthread_join(stream->proxy, NULL);
            plugin_finalize(&stream->comm);
        }
    }
    return 0;
}
