/* process_vm_readv() saves a copy, but pins every page. Which costs more depends on the processor, the kernel and the
 * size, so both ways are timed as messages come, and the slower is tried again now and then. */
#include "link/shm/cma.h"

#include "base/settings.h"
#include "base/wait.h"
#include "kernel/copy.h"
#include "link/peer.h"

#include <errno.h>
#include <sys/uio.h>

enum way { BY_FETCH, BY_FIFO };
enum { FIRST_TRIALS = 8, TRIAL_EVERY = 64 };

/* For each power of two of bytes. */
static struct record {
    double seconds_a_byte[2];
    unsigned messages;
} records[64];

static struct record *record_of(const struct transfer *receive)
{
    return &records[63 - __builtin_clzll(receive->wanted)];
}

/* An exchange is slowest when its two sides choose differently, so a near tie always goes the same way. Ranks that
 * share cores take turns, so for them only the sum of the work counts. */
static enum way choose(struct record *record)
{
    double tolerance = load_relaxed(&wait_is_oversubscribed) ? 1 : 1.2;
    unsigned number = record->messages++;
    if (number < FIRST_TRIALS)
        return number % 2 ? BY_FIFO : BY_FETCH;
    bool prefers_fetch = record->seconds_a_byte[BY_FETCH] < tolerance * record->seconds_a_byte[BY_FIFO];
    return prefers_fetch == (number % TRIAL_EVERY != 0) ? BY_FETCH : BY_FIFO;
}

/* A page fault or an interruption only ever adds time, so a figure falls at once and rises slowly. */
static void note(const struct transfer *receive, enum way way, double seconds)
{
    double *known = &record_of(receive)->seconds_a_byte[way], seen = seconds / (double)receive->wanted;
    *known = *known > 0 && seen > 1.05 * *known ? 1.05 * *known : seen;
}

struct cma_source cma_source_of(const struct transfer *send)
{
    return (struct cma_source){send->buffer, &own_info.process};
}

/* The peer's name is read along, since a pid may be stale, and gVisor gives a wrong one. */
static size_t fetch(const struct transfer *receive)
{
    struct peer *peer = receive->remote.peer;
    uint64_t process = 0;
    size_t bytes = receive->wanted - 1;
    struct iovec to[] = {{&process, sizeof process}, {receive->buffer, bytes}};
    struct iovec from[] = {{receive->origin.process, sizeof process}, {receive->origin.buffer, bytes}};
    ssize_t read = process_vm_readv(peer->readable_pid, to, COUNT_OF(to), from, COUNT_OF(from), 0);
    if (process == peer->info.process)
        return (size_t)read - sizeof process;
    log_line(LOG_INFO, "pid %d cannot be read, so its messages are copied twice: %s", peer->readable_pid,
             strerror(read < 0 ? errno : ESRCH));
    peer->readable_pid = 0;
    return 0;
}

size_t cma_try_read(struct transfer *receive)
{
    if (!receive->remote.peer->readable_pid || !settings.single_copy || receive->packer || !receive->wanted)
        return 0;
    if (choose(record_of(receive)) == BY_FIFO) {
        receive->stopwatch = 0;
        receive->has_stopwatch = true;
        return 0;
    }
    double start = clock_now();
    size_t fetched = fetch(receive);
    if (fetched == receive->wanted - 1)
        note(receive, BY_FETCH, clock_now() - start);
    return fetched;
}

void cma_time_fifo(struct transfer *receive, const void *data, size_t bytes)
{
    double start = clock_now();
    copy_bytes((char *)receive->buffer + receive->moved, data, bytes);
    receive->stopwatch += clock_now() - start;
    double both_copies =
        load_relaxed(&wait_is_oversubscribed) ? 2 : 1.5; /* the sender's is cheaper into bounce buffers that are warm */
    if (receive->moved + bytes == receive->wanted)
        note(receive, BY_FIFO, both_copies * receive->stopwatch);
}
