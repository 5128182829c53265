/* A peer's state: connected, connecting, suspected or lost. */
#include "link/peer.h"

#include "boot/connector.h"

#include <stdlib.h>
#include <string.h>

static const double connect_delay = 0.3; /* if both sides want a connection, the arbiter gets a head start */

const struct peer_info *peer_info(const struct peer *peer)
{
    return &peer->info;
}

bool peer_has_link(const struct peer *peer)
{
    return peer->link;
}

bool peer_is_suspected(const struct peer *peer)
{
    return peer->state == PEER_BROKEN || (peer->state == PEER_ALIVE && peer->suspected_since);
}

double peer_suspected_seconds(const struct peer *peer)
{
    return peer_is_suspected(peer) ? clock_now() - peer->suspected_since : 0;
}

static const char *detail_of(const struct peer *peer)
{
    return peer->loss_detail ? peer->loss_detail : "no memory for the reason";
}

tutti_status peer_own_error(const struct peer *peer)
{
    assert(peer->state == PEER_DROPPED);
    return fail(peer->own_error, "%s", detail_of(peer));
}

bool peer_describe_loss(const struct peer *peer, char *text, size_t capacity)
{
    if (peer_is_suspected(peer) || peer->state == PEER_DROPPED)
        text_append(text, capacity, " cannot be reached from host %s: %s", peer->engine->self->host, detail_of(peer));
    else if (peer->state == PEER_WITHDRAWN)
        text_append(text, capacity, " has withdrawn at a limit of its own");
    else if (peer->state == PEER_EXITED && !peer->link && peer->loss_detail)
        text_append(text, capacity, " exited, or is behind a firewall: %s", peer->loss_detail);
    else if (peer->state == PEER_EXITED)
        text_append(text, capacity, " exited");
    else
        return false;
    return true;
}

void peer_describe_connect(const struct peer *peer, char *text, size_t capacity)
{
    if (peer->connector) {
        text_append(text, capacity, ": ");
        connector_describe(peer->connector, text, capacity);
    }
}

void peer_stop_connecting(struct peer *peer)
{
    timer_cancel(&peer->timer);
    connector_destroy(peer->connector);
    conn_close(peer->conn);
    peer->connector = NULL;
    peer->conn = NULL;
}

void peer_schedule_connect(struct peer *peer, double delay)
{
    if (peer->state == PEER_ALIVE && !peer->connector && !peer->conn)
        timer_set(peer->engine, &peer->timer, delay, peer->engine->links->connect);
}

/* A repeated call may bring the attempt forward, but never puts it off. */
void peer_connect(struct peer *peer, bool mutual)
{
    bool defers = mutual && !peer_is_arbiter(peer);
    peer->is_required = true;
    if (!peer->link && !(defers && peer->timer.due != 0))
        peer_schedule_connect(peer, defers ? connect_delay : 0);
}

static void set_detail(struct peer *peer, const char *detail)
{
    char *copy = detail ? strdup(detail) : NULL;
    free(peer->loss_detail);
    peer->loss_detail = copy;
}

void peer_suspect(struct peer *peer, const char *detail)
{
    assert(peer->state == PEER_ALIVE);
    if (!detail == !peer->suspected_since)
        return;
    peer->suspected_since = detail ? clock_now() : 0;
    peer->was_suspected = true;
    set_detail(peer, detail);
    timer_cancel(&peer->retry_timer);
    log_later(LOG_INFO, "host %s, pid %d, %s%s", peer->info.host, peer->info.pid,
              detail ? "cannot be reached: " : "can be reached again", detail ? detail : "");
    peer->engine->links->listener(peer->engine, peer, NULL);
}

void peer_lose(struct peer *peer, enum peer_state state, const char *detail)
{
    assert(state != PEER_ALIVE);
    if (peer->state != PEER_ALIVE)
        return;
    peer->state = state;
    if (!peer->suspected_since)
        peer->suspected_since = clock_now();
    set_detail(peer, detail);
    timer_cancel(&peer->retry_timer);
    peer_stop_connecting(peer);
    if (peer->link)
        peer->link->close(peer);
    peer->engine->links->listener(peer->engine, peer, NULL);
}

void peer_drop(struct peer *peer, tutti_status status, const char *detail)
{
    if (peer->state == PEER_ALIVE)
        peer->own_error = status;
    peer_lose(peer, PEER_DROPPED, detail);
}

void peer_retain(struct peer *peer)
{
    peer->holds++;
}

void peer_release(struct peer *peer)
{
    assert(!peer || peer->holds > 0);
    if (peer)
        peer->holds--;
}

enum peer_state peer_state(const struct peer *peer)
{
    return peer->state;
}

bool peer_is_connected(const struct peer *peer)
{
    return peer->link && (peer->channel.rails_up || peer->is_self);
}

bool peer_has_refused(const struct peer *peer)
{
    return peer->has_refused && !peer->link;
}

bool link_has_given_up_init(struct mailbox_address address)
{
    return address.peer->unopened_mailbox == address.id;
}

bool peer_is_arbiter(const struct peer *peer)
{
    return peer->engine->self->process < peer->info.process;
}

struct arena_view *peer_arena(const struct peer *peer)
{
    return peer->view;
}
