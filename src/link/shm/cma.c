/* CMA, or process_vm_readv(), saves one of the FIFO's two copies, but pins every page. Which is quicker depends on the
 * processor, the kernel and the size. So messages are timed both ways, and the slower way is retried now and then. */
#include "boot/process.h"
#include "kernel/copy.h"
#include "link/transfer.h"

#include <errno.h>
#include <sys/uio.h>

enum way { BY_CMA, BY_FIFO };
enum { FIRST_TRIALS = 8, TRIAL_EVERY = 128, TIMED_EVERY = 8 }; /* reading the clock slows the FIFO by a tenth */

static struct cma_record *record_of(const struct transfer *receive)
{
    return &receive->mailbox->engine->links->cma_records[floor_log2(receive->wanted)];
}

/* An exchange is slowest when its two sides choose differently, so a near tie always goes to CMA. Oversubscribed ranks
 * take turns on their cores, so for them only the total time counts. */
static enum way choose(struct engine *engine, const struct cma_record *record, unsigned number)
{
    double tolerance = load_relaxed(&engine->is_oversubscribed) ? 1 : 1.2;
    if (number < FIRST_TRIALS)
        return number % 2 ? BY_FIFO : BY_CMA;
    bool prefers_cma = record->seconds_per_byte[BY_CMA] < tolerance * record->seconds_per_byte[BY_FIFO];
    return prefers_cma == (number % TRIAL_EVERY != 0) ? BY_CMA : BY_FIFO;
}

/* Page faults and interrupts only ever add time, so the estimate falls at once and rises slowly. */
static void record_time(const struct transfer *receive, enum way way, double seconds)
{
    double *known = &record_of(receive)->seconds_per_byte[way], seen = seconds / (double)receive->wanted;
    *known = *known > 0 && seen > 1.05 * *known ? 1.05 * *known : seen;
}

void cma_allow(struct peer *peer)
{
    if (!peer->is_allowed_to_read && peer->readable_pid && peer->engine->settings.single_copy)
        process_allow_reader(peer->readable_pid);
    peer->is_allowed_to_read = true;
}

/* After a refusal each CTS asks the peer for cma_allow(). It has called that once it has answered one with data. */
static bool may_yet_be_allowed(const struct peer *peer)
{
    return !peer->was_read_refused || has_cts_to_send(&peer->protocol) || !list_is_empty(&peer->protocol.incoming);
}

/* It reads the peer's process id with the payload, to verify the pid: that may be stale, or wrong under gVisor. */
bool cma_try_read(struct transfer *receive)
{
    struct peer *peer = receive->remote.peer;
    pid_t pid = peer->readable_pid;
    if (!pid || !peer->engine->settings.single_copy || receive->packer || !receive->wanted)
        return true;
    unsigned number = record_of(receive)->messages++;
    if (choose(peer->engine, record_of(receive), number) == BY_FIFO) {
        receive->fifo_seconds = 0;
        receive->is_timed = number < FIRST_TRIALS || number % TIMED_EVERY == 0;
        return true;
    }
    uint64_t process = 0;
    struct iovec to[] = {{&process, sizeof process}, {receive->buffer, receive->wanted - 1}};
    struct iovec from[] = {{receive->origin.process, sizeof process}, {receive->origin.buffer, receive->wanted - 1}};
    double start = clock_now();
    copy_begin(receive);
    ssize_t read = process_vm_readv(pid, to, COUNT_OF(to), from, COUNT_OF(from), 0);
    int error = read < 0 ? errno : ESRCH;
    if (!copy_end(peer->engine))
        return false;
    if (error == EPERM && may_yet_be_allowed(peer)) {
        peer->was_read_refused = true;
    } else if (process != peer->info.process) {
        log_later(LOG_INFO, "pid %d cannot be read, so its messages are copied twice: %s", pid, strerror(error));
        peer->readable_pid = 0;
    } else if ((receive->moved = (size_t)read - sizeof process) == receive->wanted - 1) {
        record_time(receive, BY_CMA, clock_now() - start);
    }
    return true;
}

/* The sender's copy counts for half of the receiver's, as its bounce buffers are warm, unless the cores are shared. */
void cma_time_fifo(struct transfer *receive, const void *data, size_t bytes)
{
    struct engine *engine = receive->mailbox->engine;
    double start = clock_now();
    copy_bytes((char *)receive->buffer + receive->moved, data, bytes);
    receive->fifo_seconds += clock_now() - start;
    if (receive->moved + bytes == receive->wanted)
        record_time(receive, BY_FIFO, (load_relaxed(&engine->is_oversubscribed) ? 2 : 1.5) * receive->fifo_seconds);
}
