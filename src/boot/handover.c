/* The sender connects to the receiver's Unix socket and sends the token with the file, and the receiver echoes the
 * token. It is the sender that connects, so a file goes only to a process that the sender has chosen. */
#include "boot/handover.h"

#include "boot/boot.h"
#include "boot/connector.h"

#include <stdlib.h>
#include <string.h>

static const double retry_seconds = 0.01;

struct delivery {
    struct handover *handover;
    struct list in_handover;
    uint64_t process, token;
    const struct key *key;
    int rank;
    struct connector *connector;
    struct conn *conn;
    struct timer timer;
    tutti_status status;
    char cause[ERROR_BYTES];
};

static void stop(struct delivery *delivery)
{
    timer_cancel(&delivery->timer);
    connector_destroy(delivery->connector);
    conn_close(delivery->conn);
    delivery->connector = NULL;
    delivery->conn = NULL;
}

static void finish(struct delivery *delivery, tutti_status status)
{
    stop(delivery);
    delivery->status = status;
    delivery->handover->listener(delivery->handover);
}

static void connect_to_receiver(struct timer *timer);

/* With no echo, the receiver may not have the file. If it has exited, the next attempt shows that. */
static void on_echo(struct conn *conn, void *message, size_t bytes)
{
    struct delivery *delivery = conn->owner;
    (void)bytes;
    if (message) {
        finish(delivery, TUTTI_OK);
    } else if (conn->reason == CONN_STARVED) {
        text_append(delivery->cause, ERROR_BYTES, "%s", strerror(conn->error));
        finish(delivery, TUTTI_ERR_SYSTEM);
    } else {
        stop(delivery);
        timer_set(delivery->handover->engine, &delivery->timer, retry_seconds, connect_to_receiver);
    }
}

static void on_connected(void *owner, enum connect_result result, struct conn *conn)
{
    struct delivery *delivery = owner;
    if (result != CONNECT_OPEN) {
        connector_describe(delivery->connector, delivery->cause, ERROR_BYTES);
        finish(delivery, result == CONNECT_GONE ? TUTTI_OK : TUTTI_ERR_SYSTEM);
        return;
    }
    stop(delivery);
    delivery->conn = conn;
    conn->owner = delivery;
    conn->handler = on_echo;
    conn_send(conn, &delivery->token, sizeof delivery->token, NULL, 0, delivery->handover->file.fd);
}

static void connect_to_receiver(struct timer *timer)
{
    struct delivery *delivery = container_of(timer, struct delivery, timer);
    struct connect_target target = {delivery->process, delivery->process};
    delivery->connector = connector_start(timer->engine, &target, delivery->key, CONN_HANDOVER, on_connected, delivery);
    if (!delivery->connector) {
        text_append(delivery->cause, ERROR_BYTES, "out of memory");
        finish(delivery, TUTTI_ERR_MEMORY);
    }
}

bool handover_send(struct handover *handover, uint64_t process, const struct key *key, uint64_t token, int rank)
{
    struct delivery *delivery = malloc(sizeof *delivery);
    assert(descriptor_is_open(&handover->file));
    if (!delivery)
        return false;
    *delivery = (struct delivery){handover,   .process = process, .token = token,
                                  .key = key, .rank = rank,       .status = TUTTI_PENDING};
    list_append(&handover->deliveries, &delivery->in_handover);
    timer_set(handover->engine, &delivery->timer, 0, connect_to_receiver);
    return true;
}

tutti_status handover_status(const struct handover *handover, int *rank)
{
    tutti_status status = TUTTI_OK;
    list_for_each(struct delivery, delivery, &handover->deliveries, in_handover) {
        if (delivery->status == TUTTI_OK)
            continue;
        *rank = delivery->rank;
        if ((status = delivery->status) != TUTTI_PENDING)
            return fail(status, "%s", delivery->cause);
    }
    return status;
}

void handover_receive(struct conn *conn, void *message, size_t bytes)
{
    if (bytes != sizeof(uint64_t) || !conn->local) {
        conn_close(conn);
        return;
    }
    list_for_each(struct handover, handover, &conn->engine->boot->handovers, in_all) {
        if (handover->token != *(uint64_t *)message || handover->has_arrived)
            continue;
        handover->has_arrived = true;
        if (descriptor_is_open(&conn->passed))
            descriptor_open(conn->engine, &handover->file, descriptor_release(&conn->passed));
        handover->listener(handover);
    }
    conn_send(conn, message, bytes, NULL, 0, -1);
    conn_close(conn);
}

void handover_open(struct engine *engine, struct handover *handover, uint64_t token, handover_listener *listener)
{
    *handover = (struct handover){engine, token, listener};
    list_init(&handover->deliveries);
    list_append(&engine->boot->handovers, &handover->in_all);
}

void handover_close(struct handover *handover)
{
    list_for_each(struct delivery, delivery, &handover->deliveries, in_handover) {
        stop(delivery);
        free(delivery);
    }
    list_remove(&handover->in_all);
    descriptor_close(&handover->file);
}
