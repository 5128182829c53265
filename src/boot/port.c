/* A client sends its message as soon as it has connected. The server's service thread queues it, and sends a greeting
 * by which the client can name the server. The reply comes when the program accepts. */
#include "boot/port.h"

#include "boot/boot.h"
#include "boot/connector.h"

#include <ctype.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#define NAME_PREFIX "tutti:"
enum { NAME_ENCODING = sodium_base64_VARIANT_URLSAFE_NO_PADDING };

_Static_assert(sizeof NAME_PREFIX + sodium_base64_ENCODED_LEN(sizeof(struct bootstrap_id), NAME_ENCODING) <=
                   TUTTI_PORT_NAME_BYTES,
               "a name has room for an id");

struct port {
    struct list in_all;
    const struct key *key;
    struct list line; /* of struct queued_client, the earliest first */
};

struct queued_client {
    struct list in_line;
    struct conn *conn;
    struct port_message message;
};

/* All that a server sends. */
struct reply {
    enum { REPLY_QUEUED, REPLY_ACCEPTED, REPLY_CLOSED } kind;
    int32_t pid;
    char host[sizeof(struct peer_info){0}.host];
    struct port_message message; /* with REPLY_ACCEPTED */
};

void port_name_write(char name[TUTTI_PORT_NAME_BYTES], const struct bootstrap_id *id)
{
    sodium_bin2base64(stpcpy(name, NAME_PREFIX), TUTTI_PORT_NAME_BYTES - strlen(NAME_PREFIX), (const void *)id,
                      sizeof *id, NAME_ENCODING);
}

/* A name often comes through a file or a terminal, so white space does not count. An error quotes too little of it to
 * give its key away. */
tutti_status port_name_read(struct bootstrap_id *id, const char *name)
{
    tutti_id decoded;
    size_t bytes = 0;
    while (isspace((unsigned char)*name))
        name++;
    if (strncmp(name, NAME_PREFIX, strlen(NAME_PREFIX)) != 0)
        return fail(TUTTI_ERR_ARGUMENT, "\"%.40s\" is not the name of a port that Tutti has opened", name);
    name += strlen(NAME_PREFIX);
    if (sodium_base642bin((void *)&decoded, sizeof decoded, name, strlen(name), " \t\r\n", &bytes, NULL,
                          NAME_ENCODING) != 0 ||
        bytes != sizeof decoded)
        return fail(TUTTI_ERR_ARGUMENT, "the port's name is cut short or damaged");
    tutti_status status = bootstrap_id_read(id, &decoded);
    return status == TUTTI_OK && !id->process ? fail(TUTTI_ERR_ARGUMENT, "the port's name is damaged") : status;
}

/* ---- The server ---- */

static struct port *find_by_key(struct engine *engine, const struct key *key)
{
    list_for_each(struct port, port, &engine->boot->ports, in_all)
        if (port->key == key)
            return port;
    return NULL;
}

static tutti_status find_own(struct engine *engine, const struct bootstrap_id *id, struct port **port)
{
    if (id->process != engine->self->process)
        return fail(TUTTI_ERR_ARGUMENT, "the port was opened by another process");
    *port = find_by_key(engine, bootstrap_id_key(engine, id));
    return *port ? TUTTI_OK : fail(TUTTI_ERR_CANCELLED, "the port has been closed");
}

/* `message` may be NULL. */
static void send_reply(struct conn *conn, int kind, const struct port_message *message)
{
    struct reply reply = {.kind = kind, .pid = conn->engine->self->pid};
    if (message)
        reply.message = *message;
    memcpy(reply.host, conn->engine->self->host, sizeof reply.host);
    conn_send(conn, &reply, sizeof reply, NULL, 0, -1);
}

static void dequeue(struct queued_client *client)
{
    conn_close(client->conn);
    list_remove(&client->in_line);
    free(client);
}

/* A client in line sends nothing more, so it has given up or exited. */
static void on_queued_client(struct conn *conn, void *message, size_t bytes)
{
    (void)message, (void)bytes;
    dequeue(conn->owner);
}

void port_on_client(struct conn *conn, void *message, size_t bytes)
{
    struct port *port = find_by_key(conn->engine, conn->key);
    struct queued_client *client = port && bytes == sizeof client->message ? malloc(sizeof *client) : NULL;
    if (!client) {
        if (message && !port)
            send_reply(conn, REPLY_CLOSED, NULL);
        conn_close(conn);
        return;
    }
    *client = (struct queued_client){.conn = conn, .message = *(struct port_message *)message};
    list_append(&port->line, &client->in_line);
    conn->owner = client;
    conn->handler = on_queued_client;
    send_reply(conn, REPLY_QUEUED, NULL);
    engine_wake_locked(conn->engine);
}

tutti_status port_open(struct engine *engine, struct bootstrap_id *id, bool is_local)
{
    tutti_status status = is_local ? TUTTI_OK : conns_listen_on_network(engine);
    if (status != TUTTI_OK)
        return status;
    *id = bootstrap_id_new(engine, is_local ? &(struct addresses){0} : &engine->self->addresses, SEED_PRIVATE);
    const struct key *key = bootstrap_id_key(engine, id);
    struct port *port = key ? malloc(sizeof *port) : NULL;
    if (!port)
        return fail(TUTTI_ERR_MEMORY, "out of memory");
    port->key = key;
    list_init(&port->line);
    list_append(&engine->boot->ports, &port->in_all);
    return TUTTI_OK;
}

tutti_status port_close(struct engine *engine, const struct bootstrap_id *id)
{
    struct port *port;
    tutti_status status = find_own(engine, id, &port);
    if (status != TUTTI_OK)
        return status;
    list_for_each(struct queued_client, client, &port->line, in_line) {
        send_reply(client->conn, REPLY_CLOSED, NULL);
        dequeue(client);
    }
    list_remove(&port->in_all);
    free(port);
    engine_wake_locked(engine); /* another thread may be waiting to accept */
    return TUTTI_OK;
}

tutti_status port_accept(struct engine *engine, const struct bootstrap_id *id, struct port_message *message)
{
    struct port *port;
    tutti_status status = find_own(engine, id, &port);
    if (status != TUTTI_OK)
        return status;
    if (list_is_empty(&port->line))
        return TUTTI_PENDING;
    struct queued_client *client = container_of(port->line.next, struct queued_client, in_line);
    send_reply(client->conn, REPLY_ACCEPTED, message);
    *message = client->message;
    dequeue(client);
    return TUTTI_OK;
}

/* ---- A client ---- */

void port_client_stop(struct port_client *client)
{
    connector_destroy(client->connector);
    conn_close(client->conn);
    client->connector = NULL;
    client->conn = NULL;
}

static void finish(struct port_client *client, tutti_status status)
{
    port_client_stop(client);
    client->status = status;
    engine_wake_locked(client->engine);
}

static void on_reply(struct conn *conn, void *message, size_t bytes)
{
    struct port_client *client = conn->owner;
    struct reply *reply = message;
    if (!reply && conn->reason == CONN_DISMISSED) { /* the server has not read the message */
        port_client_stop(client);
        port_client_start(client->engine, client);
        return;
    }
    if (!reply || bytes != sizeof *reply) {
        text_append(client->cause, ERROR_BYTES, "the port's process%s has exited, or cannot be reached",
                    client->server);
        finish(client, TUTTI_ERR_LOST);
        return;
    }
    *client->server = '\0';
    text_sanitize(text_append(client->server, sizeof client->server, " (host %.*s, pid %d)", (int)sizeof reply->host,
                              reply->host, reply->pid));
    if (reply->kind == REPLY_ACCEPTED) {
        client->message = reply->message;
        finish(client, TUTTI_OK);
    } else if (reply->kind != REPLY_QUEUED) {
        text_append(client->cause, ERROR_BYTES, "the port's process%s has closed it", client->server);
        finish(client, TUTTI_ERR_CANCELLED);
    }
}

static void on_connected(void *owner, enum connect_result result, struct conn *conn)
{
    static const char *const causes[] = {
        [CONNECT_GONE] = "the port's process has exited, or is behind a firewall",
        [CONNECT_DENIED] = "the port's process does not admit this one",
        [CONNECT_UNREACHABLE] = "the port's process cannot be reached",
        [CONNECT_STARVED] = "cannot open a socket",
    };
    struct port_client *client = owner;
    if (result != CONNECT_OPEN) {
        text_append(client->cause, ERROR_BYTES, "%s: ", causes[result]);
        connector_describe(client->connector, client->cause, ERROR_BYTES);
        finish(client, result == CONNECT_DENIED ? TUTTI_ERR_SETTING : TUTTI_ERR_LOST);
        return;
    }
    port_client_stop(client);
    client->conn = conn;
    conn->owner = client;
    conn->handler = on_reply;
    conn_send(conn, &client->message, sizeof client->message, NULL, 0, -1);
}

void port_client_start(struct engine *engine, struct port_client *client)
{
    const struct bootstrap_id *id = &client->id;
    const struct key *key = bootstrap_id_key(engine, id);
    struct connect_target target = {id->process, id->process, true, id->addresses, NULL};
    client->engine = engine;
    client->status = TUTTI_PENDING;
    if (!key || !(client->connector = connector_start(engine, &target, key, CONN_PORT, on_connected, client))) {
        text_append(client->cause, ERROR_BYTES, "out of memory");
        client->status = TUTTI_ERR_MEMORY;
    }
}

void port_client_describe(const struct port_client *client, char *text, size_t capacity)
{
    if (*client->server) {
        text_append(text, capacity, "the port's process%s has not accepted this one", client->server);
        return;
    }
    text_append(text, capacity, "the port's process does not answer%s", client->connector ? ": " : "");
    if (client->connector)
        connector_describe(client->connector, text, capacity);
}
