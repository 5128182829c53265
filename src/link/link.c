/* The links as a whole: their peers, their poll, and their start and end. */
#include "link/net/fabric.h"
#include "link/transfer.h"

#include <stdlib.h>
#include <string.h>

/* The other side may have given up a link that was cut, and forgotten its frames. So a bootstrap starts a new one, and
 * the old peer stays only for those that hold it. */
static bool needs_new_link(const struct peer *peer)
{
    return !peer->is_self && (peer->state >= PEER_BROKEN || (peer->state == PEER_ALIVE && peer->was_suspected));
}

contact_id contact_hold(struct engine *engine, const struct peer_info *info, const struct key *key)
{
    struct directory *directory = &engine->links->directory;
    contact_id id = contact_find(directory, info->process);
    struct peer *peer = directory->peers[id];
    if (key && peer && needs_new_link(peer)) {
        peer_lose(peer, PEER_BROKEN, peer->loss_detail);
        contact_unhash(directory, id);
        id = NO_CONTACT;
        peer = NULL;
    }
    if (!id)
        id = contact_add(engine, info);

    /* An earlier bootstrap may have given no TCP port, or a key that needs the key file. */
    if (key && !peer) {
        directory->contacts[id].info = *info;
        directory->contacts[id].key = key->id;
    } else if (key && !peer->link) {
        peer->info = *info;
        peer->key = key;
    }
    contact_retain(engine, id);
    return id;
}

static void peer_destroy(struct peer *peer)
{
    contact_remove(&peer->engine->links->directory, peer->contact);
    list_remove(&peer->in_all);
    list_remove(&peer->protocol.in_backlogged);
    peer_stop_connecting(peer);
    timer_cancel(&peer->retry_timer);
    rails_close(peer);
    list_remove(&peer->channel.in_watched);
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel) {
        list_remove(&rail->in_channel);
        rail->transport->destroy(rail);
    }
    channel_drop_fragments(&peer->channel);
    channel_drop_arrivals(&peer->channel);
    fifos_destroy(peer);
    if (!peer->is_self)
        arena_view_close(peer->view);
    free(peer->loss_detail);
    free(peer);
}

bool links_flush(struct engine *engine, enum flush_scope scope)
{
    bool is_flushed = true;
    list_for_each(struct peer, peer, &engine->links->peers, in_all)
        is_flushed &= channel_flush(peer, scope, 0);
    return is_flushed;
}

/* A peer that has a link takes an exit with no goodbye for a fault. So a socket is used even if it has yet to bring the
 * peer's first frame. */
void links_say_goodbye(struct engine *engine)
{
    list_for_each(struct peer, peer, &engine->links->peers, in_all) {
        if (!peer->link || peer->is_self)
            continue;
        list_for_each(struct rail, rail, &peer->channel.rails, in_channel)
            if (!peer->channel.rails_up && rail->state == RAIL_CONNECTING && !rail->transport->is_fabric)
                rail_mark_up(rail);
        channel_send_copy(peer, &(struct frame){.kind = FRAME_GOODBYE}, NULL);
    }
}

void peer_drain(struct peer *peer)
{
    while (fifo_receive(peer) || channel_receive(peer))
        continue;
}

/* The parts that an idle poll on one host skips. */
static __attribute__((noinline)) bool poll_own_work(struct engine *engine)
{
    bool moved = link_poll_cma(engine);
    moved |= link_finish_copies(engine);
    if (unlikely(!list_is_empty(&engine->links->devices.copies)))
        link_poll_devices(engine);
    list_for_each(struct peer, peer, &engine->links->backlogged, protocol.in_backlogged)
        moved |= protocol_progress(peer);
    return moved;
}

SHORT_PATH bool link_poll(struct engine *engine)
{
    struct links *links = engine->links;
    bool moved = false;
    links->polls++;
    if (!list_is_empty(&links->backlogged) || !list_is_empty(&links->copies) || !list_is_empty(&links->cma_receives) ||
        !list_is_empty(&links->devices.copies))
        moved = poll_own_work(engine);
    fifos_find_opened(engine);
    list_for_each(struct peer, peer, &links->open_fifos, fifos.in_list)
        if (fifo_has_frame(&peer->fifos))
            moved |= fifo_receive(peer);
    if (unlikely(links->nics.count))
        moved |= fabrics_poll(engine);
    return (links->flows.polled_count && tcp_poll(engine)) || moved;
}

/* Visits the sum of the rails that share `first`'s transport and, with `by_interface`, its interface. Only the first
 * rail of such a group does so. */
static void visit_rails(const struct rail *first, bool by_interface, traffic_visitor *visit, void *context)
{
    struct traffic sum = {&first->peer->info, first->transport->name, by_interface ? first->interface : NULL,
                          first->far_end, .is_down = true};
    bool is_reached = false;
    list_for_each(struct rail, rail, &first->peer->channel.rails, in_channel) {
        is_reached |= rail == first;
        if (rail->transport != first->transport || (by_interface && strcmp(rail->interface, first->interface) != 0))
            continue;
        if (!is_reached)
            return;
        sum.sent += rail->sent;
        sum.received += rail->received;
        sum.failures = rail->failures > sum.failures ? rail->failures : sum.failures;
        sum.is_down &= rail->is_faulty || !rail->connection;
    }
    sum.round_trips = first->transport->is_fabric ? first->peer->protocol.round_trips : 0;
    if (sum.sent || sum.received)
        visit(&sum, context);
}

static void visit_traffic(const struct peer *peer, traffic_visitor *visit, void *context)
{
    if (peer->fifos.out.position || peer->fifos.in.position)
        visit(&(struct traffic){&peer->info, shm_link.name, .sent = peer->fifos.out.position, peer->fifos.in.position},
              context);
    list_for_each(struct rail, rail, &peer->channel.rails, in_channel)
        for (int by_interface = 0; !peer->arena && by_interface <= 1; by_interface++)
            visit_rails(rail, by_interface, visit, context);
}

void links_each_traffic(struct engine *engine, traffic_visitor *visit, void *context)
{
    list_for_each(struct peer, peer, &engine->links->peers, in_all)
        visit_traffic(peer, visit, context);
}

/* A peer that was dropped stays a while, so that it can be told whose fault that was. */
void peers_collect(struct engine *engine, traffic_visitor *visit, void *context)
{
    static const double dropped_seconds = 60;
    list_for_each(struct peer, peer, &engine->links->peers, in_all) {
        if (peer->state != PEER_ALIVE && !peer_is_held(peer) &&
            (peer->state != PEER_DROPPED || clock_now() > peer->suspected_since + dropped_seconds)) {
            visit_traffic(peer, visit, context);
            peer_destroy(peer);
        }
    }
}

tutti_status links_open(struct engine *engine, link_listener *listener)
{
    struct links *links = engine->links = malloc(sizeof *links);
    if (!links)
        return fail(TUTTI_ERR_MEMORY, "out of memory");
    *links = (struct links){.listener = listener,
                            .connect = connect_now,
                            .check = rails_check,
                            .check_drain = drain_check,
                            .on_wireup = wireup_receive,
                            .self_link = &shm_link};
    peer_init(&links->unallocated_peer, engine, &(struct peer_info){0});
    links->unallocated_peer.state = PEER_DROPPED;
    links->unallocated_peer.own_error = TUTTI_ERR_MEMORY;
    links->unallocated_peer.loss_detail = "out of memory";
    LISTS_INIT(&links->peers, &links->backlogged, &links->copies, &links->cma_receives, &links->open_fifos,
               &links->unopened_fifos, &links->flows.polled, &links->watched_peers);
    LISTS_INIT(&links->devices.copiers, &links->devices.copies, &links->devices.eager_offers, &links->devices.exports,
               &links->devices.imports);
    conns_serve(engine, CONN_LINK, connect_on_handshake);
    conns_serve(engine, CONN_FLOW, flow_on_request);
    if (!listener_open_local(engine, &links->local_socket, engine->self->process))
        return fail(TUTTI_ERR_SYSTEM, "cannot open a Unix socket: %m");
    if (!fabric_is_required(&engine->settings))
        return TUTTI_OK; /* the NICs wait for the first peer on another host */
    engine_lock(engine);
    nics_open(engine);
    engine_unlock(engine);
    if (!links->nics.count)
        return fail(TUTTI_ERR_SETTING, "TUTTI_TRANSPORTS leaves out tcp, but no fabric is available: %s",
                    links->nics.report);
    return TUTTI_OK;
}

void links_close(struct engine *engine)
{
    list_for_each(struct peer, peer, &engine->links->peers, in_all)
        peer_destroy(peer);
    for (int i = 0; i < engine->links->nics.count; i++) {
        nic_close(&engine->links->nics.all[i]);
        slots_free(&engine->links->nics.all[i]);
    }
    listener_close(&engine->links->local_socket);
    timer_cancel(&engine->links->check_timer);
    timer_cancel(&engine->links->nics.drain_timer);
    timer_cancel(&engine->links->devices.offer_timer);
    directory_free(&engine->links->directory);
    free(engine->links->index.buckets);
    free(engine->links->mailboxes);
    free(engine->links);
}
