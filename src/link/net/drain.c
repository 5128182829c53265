/* Getting a buffer back from a NIC. Neither library can cancel an operation that has begun, and closing the NIC would
 * interrupt every other transfer on it. So when a transfer fails or its rail breaks, the operations on its buffer are
 * left to end by themselves, and the transfer stays pending meanwhile. The NIC is closed only if they make no progress,
 * if they hold up a destroy, or if failover has delivered the data on another rail. */
#include "link/net/fabric.h"
#include "link/transfer.h"

/* Checks are 10 ms apart. They are counted, not timed, since this process may itself have been stopped. */
enum { MAX_IDLE_CHECKS = 50, MAX_CLOSING_CHECKS = 10 };

struct census {
    int count;
    bool delays_success, delays_close;
};

static void count_draining(struct census *census, const struct list *operations)
{
    list_for_each(struct operation, operation, operations, in_nic) {
        const struct transfer *owner = operation->owner;
        if (owner && (owner->is_draining || !operation->endpoint)) {
            census->count++;
            census->delays_success |= owner->is_draining && owner->outcome == TUTTI_OK;
            census->delays_close |= !mailbox_find(owner->mailbox->engine, owner->mailbox->id);
        }
    }
}

/* A process that is gone reads no payload, and sends none. */
static void end_waits_for_exited(struct nic *nic)
{
    list_for_each(struct operation, operation, &nic->posted, in_nic) {
        const struct peer *peer = operation->owner ? operation->owner->remote.peer : NULL;
        if (!peer || (peer->state != PEER_EXITED && peer->state != PEER_LEFT))
            continue;
        if (nic->reads_payloads && operation->is_send)
            operation_complete(operation, "its reader is gone");
        else if (!nic->reads_payloads && !operation->is_send)
            nic->driver->cancel(operation);
    }
}

/* Returns whether the NIC needs another check. */
static bool check_nic(struct nic *nic)
{
    struct census census = {0};
    if (nic->is_open) {
        nic_progress(nic);
        end_waits_for_exited(nic);
    }
    count_draining(&census, &nic->posted);
    count_draining(&census, &nic->unposted);
    list_for_each(struct endpoint, endpoint, &nic->endpoints, in_nic)
        count_draining(&census, &endpoint->waiting);
    bool is_stuck = census.count && census.count == nic->drain.count;
    nic->drain.idle_checks = is_stuck ? nic->drain.idle_checks + 1 : 0;
    nic->drain.count = census.count;
    nic->drain.closing_checks = census.delays_close ? nic->drain.closing_checks + 1 : 0;
    if (census.delays_success || nic->drain.idle_checks >= MAX_IDLE_CHECKS ||
        nic->drain.closing_checks >= MAX_CLOSING_CHECKS)
        nic_reset(nic);
    if (!list_is_empty(&nic->completed))
        engine_wake_locked(nic->engine); /* the thread that would handle them may be asleep */
    return census.count;
}

void drain_check(struct timer *timer)
{
    struct nics *nics = &timer->engine->links->nics;
    bool is_draining = false;
    for (int i = 0; i < nics->count; i++)
        is_draining |= check_nic(&nics->all[i]);
    if (is_draining)
        drain_watch(timer->engine);
}
