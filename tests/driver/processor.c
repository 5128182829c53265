/* The thread that runs the streams. Each stream has a random priority for a while, and copies run in steps, so that a
 * missing dependency shows as a wrong order. Kernels run beside it, in threads of their own. */
#include "driver.h"

#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { STEP_BYTES = 8 << 10 };

CUstream all_streams;

static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER, has_moved = PTHREAD_COND_INITIALIZER;
static CUstream *busy; /* the streams that have operations */
static size_t busy_count, busy_capacity;
static uint64_t tickets;
static atomic_uint wakes;

static unsigned draw(unsigned bound)
{
    config.seed = config.seed * 6364136223846793005 + 1442695040888963407;
    return (unsigned)(config.seed >> 33) % bound;
}

static _Atomic uint64_t *word_of(CUstream stream)
{
    return (_Atomic uint64_t *)resolve(stream->context, stream->first->to, sizeof(uint64_t), false);
}

static bool is_ready(CUstream stream)
{
    const struct operation *next = stream->first;
    for (size_t i = 0; i < busy_count && config.is_serial; i++)
        if (busy[i]->context == stream->context && busy[i]->first->ticket < next->ticket)
            return false;
    if (next->grid)
        return grid_has_ended(next->grid);
    return next->kind == OP_WAIT ? *word_of(stream) == next->value : has_passed(next->mark);
}

/* Copies from the end, so that a reader that starts too early does not find the data by luck. */
static uint64_t take_step(struct operation *operation, uint64_t most)
{
    uint64_t left = operation->value - operation->done, step = left < most ? left : most;
    operation->done += step;
    return step;
}

/* Tells whether the operation is complete. */
static bool step(CUstream stream)
{
    struct operation *operation = stream->first;
    if (operation->kind == OP_WRITE)
        *word_of(stream) = operation->value;
    stream->context->counts.stream_waits += operation->kind == OP_WAIT;
    if (operation->kind == OP_KERNEL && !operation->grid) {
        operation->grid = grid_start(stream->context, operation);
        return false;
    }
    if (operation->kind == OP_KERNEL)
        grid_finish(operation->grid);
    if (operation->kind == OP_RELEASE)
        objects_release(operation->objects);
    if (operation->kind == OP_COPY) {
        uint64_t bytes = take_step(operation, STEP_BYTES), start = operation->value - operation->done;
        memcpy(resolve(stream->context, operation->to + start, bytes, true),
               resolve(stream->context, operation->from + start, bytes, true), bytes);
    }
    return operation->kind != OP_COPY || operation->done == operation->value;
}

static bool run_one(void)
{
    size_t chosen = busy_count;
    for (size_t i = 0; i < busy_count; i++)
        if ((chosen == busy_count || busy[i]->priority > busy[chosen]->priority) && is_ready(busy[i]))
            chosen = i;
    if (chosen == busy_count)
        return false;
    CUstream stream = busy[chosen];
    if (draw(16) == 0)
        stream->priority = draw(1000);
    if (!step(stream))
        return true;
    struct operation *operation = stream->first;
    if (!(stream->first = operation->next))
        busy[chosen] = busy[--busy_count];
    stream->finished++;
    free(operation);
    return true;
}

static void *process(void *unused)
{
    pthread_mutex_lock(&lock);
    for (long nap = 0;;) {
        int steps = 0;
        unsigned seen_wakes = atomic_load_explicit(&wakes, memory_order_relaxed);
        while (steps < 512 && run_one())
            steps++;
        if (steps)
            pthread_cond_broadcast(&has_moved);
        nap = steps ? 1000 : nap < 1000000 ? nap + nap / 2 + 10000 : nap;
        for (; !busy_count; nap = draw(100000)) /* lets calls pile up */
            pthread_cond_wait(&has_work, &lock);
        pthread_mutex_unlock(&lock);
        syscall(SYS_futex, &wakes, FUTEX_WAIT_PRIVATE, seen_wakes, &(struct timespec){0, nap}, NULL, 0);
        pthread_mutex_lock(&lock);
    }
    return unused;
}

struct operation *operation_copy(struct operation operation)
{
    struct operation *copy = zeroed(sizeof *copy + operation.args_bytes);
    *copy = operation;
    copy->next = NULL;
    if (operation.args)
        copy->args = memcpy(copy + 1, operation.args, operation.args_bytes);
    return copy;
}

void processor_enqueue(CUstream stream, struct operation operation)
{
    pthread_t thread;
    if (!tickets && (pthread_create(&thread, NULL, process, NULL) || pthread_detach(thread)))
        abort();
    if (busy_count == busy_capacity && !(busy = reallocarray(busy, busy_capacity += 64, sizeof(CUstream))))
        abort();
    if (!stream->first) {
        busy[busy_count++] = stream;
        stream->priority = draw(1000);
    }
    operation.ticket = ++tickets;
    struct operation *kept = operation_copy(operation);
    *(stream->first ? &stream->last->next : &stream->first) = kept;
    stream->last = kept;
    stream->enqueued++;
    pthread_cond_signal(&has_work);
}

void processor_wake(void)
{
    atomic_fetch_add_explicit(&wakes, 1, memory_order_relaxed);
    syscall(SYS_futex, &wakes, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

void processor_await(struct mark mark)
{
    while (!has_passed(mark))
        pthread_cond_wait(&has_moved, &lock);
}
