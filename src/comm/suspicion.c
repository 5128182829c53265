#include "comm/suspicion.h"

#include "comm/eviction.h"
#include "comm/fault.h"

#include <math.h>

static int host_of(void *comm, int rank)
{
    return ((tutti_comm *)comm)->team.members[rank].host;
}

static bool suspects(void *comm, int rank)
{
    const struct peer *peer = team_used_peer(&((tutti_comm *)comm)->team, rank);
    return peer && peer_is_suspected(peer);
}

static void send_to(void *comm, int rank, const void *data, size_t bytes)
{
    if (bytes)
        fault_send(comm, rank, CONTROL_EVICTION, data, bytes);
    else
        peer_connect(comm_peer(comm, rank), false);
}

static void convict(void *comm, int rank, enum eviction_verdict verdict, int witness)
{
    static const enum fate fates[] = {
        [VERDICT_EVICTED] = FATE_EVICTED, [VERDICT_NO_QUORUM] = FATE_NO_QUORUM, [VERDICT_CUT_LINK] = FATE_CUT_LINK};
    fault_note_lost(comm, rank, fates[verdict], witness);
}

static bool open_eviction(tutti_comm *comm)
{
    struct eviction_owner owner = {
        comm->team.rank, comm->team.size, comm->engine->settings.quorum, comm->is_gone, comm, host_of, suspects,
        send_to,         convict};
    if (!comm->eviction && !(comm->eviction = eviction_create(&owner)))
        fault_withdraw(comm, fail(TUTTI_ERR_MEMORY, "out of memory"));
    return comm->eviction;
}

static void on_timer(struct timer *timer)
{
    suspicion_review(container_of(timer, tutti_comm, eviction_timer));
}

/* `news` is the communicator's from before the protocol ran. */
static void tick(tutti_comm *comm, uint32_t news)
{
    double now = clock_now(), due = eviction_tick(comm->eviction, now);
    if (isinf(due))
        timer_cancel(&comm->eviction_timer);
    else
        timer_set(comm->engine, &comm->eviction_timer, due - now, on_timer);
    if (comm->news != news)
        fault_spread(comm);
}

void suspicion_review(tutti_comm *comm)
{
    if (open_eviction(comm))
        tick(comm, comm->news);
}

/* A rank that polls though it is lost has yet to hear that. */
void suspicion_receive(tutti_comm *comm, const struct control_message *message, int sender)
{
    uint32_t news = comm->news;
    if (comm->is_gone[sender] || comm->is_gone[comm->team.rank]) {
        fault_update(comm, sender);
    } else if (open_eviction(comm)) {
        eviction_receive(comm->eviction, sender, message->data, message->bytes, clock_now());
        tick(comm, news);
    }
}

void suspicion_close(tutti_comm *comm)
{
    timer_cancel(&comm->eviction_timer);
    eviction_destroy(comm->eviction);
    comm->eviction = NULL;
}
