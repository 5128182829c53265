/* The entry points for ports, which wait for what src/boot/port.c does. */
#include "boot/port.h"
#include "comm/progress.h"

#include <math.h>
#include <string.h>

static struct engine *const engine = &process_engine;

/* The engine is entered if this succeeds. */
static tutti_status enter(struct bootstrap_id *id, const char *name)
{
    tutti_status status = name ? port_name_read(id, name) : fail(TUTTI_ERR_ARGUMENT, "name is NULL");
    return status == TUTTI_OK ? engine_enter(engine) : status;
}

tutti_status tutti_port_open(char name[TUTTI_PORT_NAME_BYTES], unsigned flags)
{
    if (!name)
        return fail(TUTTI_ERR_ARGUMENT, "name is NULL");
    if (flags & ~(unsigned)TUTTI_ID_LOCAL)
        return fail(TUTTI_ERR_ARGUMENT, "flags is %#x, but a port takes only TUTTI_ID_LOCAL", flags);
    struct bootstrap_id id;
    tutti_status status = engine_enter(engine);
    if (status != TUTTI_OK)
        return status;
    engine_lock(engine);
    status = port_open(engine, &id, flags & TUTTI_ID_LOCAL);
    engine_unlock(engine);
    engine_leave(engine, false);
    if (status == TUTTI_OK)
        port_name_write(name, &id);
    return status;
}

tutti_status tutti_port_close(const char *name)
{
    struct bootstrap_id id;
    tutti_status status = enter(&id, name);
    if (status != TUTTI_OK)
        return status;
    engine_lock(engine);
    status = port_close(engine, &id);
    engine_unlock(engine);
    engine_leave(engine, false);
    return status;
}

int tutti_port_is_local(const char *name)
{
    struct bootstrap_id id;
    return name && port_name_read(&id, name) == TUTTI_OK && !id.addresses.port;
}

/* ---- Accept and connect ---- */

struct port_wait {
    const char *call;
    bool (*is_done)(void *wait); /* this and `describe` need the engine's lock */
    void (*describe)(const struct port_wait *wait, char text[ERROR_BYTES]);
};

/* Warns once of a stall. After a timeout it returns false, with a last error. Returns with the engine's lock held, so
 * that the result cannot change before the caller has acted on it. */
static bool await_and_lock(struct port_wait *wait, double seconds)
{
    const struct settings *settings = &engine->settings;
    double limit = fmin(seconds > 0 ? seconds : INFINITY, settings->timeout ? settings->timeout : INFINITY);
    double waited = 0, until = settings->stall ? fmin(settings->stall, limit) : limit;
    for (;;) {
        char awaited[ERROR_BYTES] = "";
        engine_wait(engine, POLL_ALL, wait->is_done, wait, until - waited);
        engine_lock(engine);
        if (wait->is_done(wait))
            return true;
        wait->describe(wait, awaited);
        if (until == limit) {
            last_error_set("after %g s, %s", limit, awaited);
            return false;
        }
        engine_unlock(engine);
        log_line(LOG_WARN, "%s: after %g s, %s", caller_name(tutti_current_caller, wait->call), until, awaited);
        waited = until;
        until = limit;
    }
}

static tutti_status copy_message(struct port_message *copy, const void *message, size_t bytes)
{
    if (!message || bytes > sizeof *copy)
        return fail(TUTTI_ERR_ARGUMENT, "message is NULL, or has more than %zu bytes", sizeof *copy);
    memcpy(copy, message, bytes);
    return TUTTI_OK;
}

struct accept {
    struct port_wait wait;
    const char *awaited;
    tutti_status status;
    struct bootstrap_id id;
    struct port_message message;
};

static bool try_to_accept(void *wait)
{
    struct accept *accept = wait;
    if (accept->status == TUTTI_PENDING)
        accept->status = port_accept(engine, &accept->id, &accept->message);
    return accept->status != TUTTI_PENDING;
}

static void describe_accept(const struct port_wait *wait, char text[ERROR_BYTES])
{
    text_sanitize(text_append(text, ERROR_BYTES, "%s", ((const struct accept *)wait)->awaited));
}

tutti_status tutti_port_accept(const char *name, void *message, size_t bytes, double seconds, const char *awaited)
{
    struct accept accept = {
        {"accept", try_to_accept, describe_accept}, awaited ? awaited : "no client has connected", TUTTI_PENDING};
    tutti_status status;
    if ((status = copy_message(&accept.message, message, bytes)) || (status = enter(&accept.id, name)))
        return status;
    status = await_and_lock(&accept.wait, seconds) ? accept.status : TUTTI_ERR_TIMEOUT;
    engine_unlock(engine);
    engine_leave(engine, false);
    memcpy(message, &accept.message, bytes);
    return status;
}

struct connect {
    struct port_wait wait;
    struct port_client client;
};

static bool is_answered(void *wait)
{
    return ((struct connect *)wait)->client.status != TUTTI_PENDING;
}

static void describe_connect(const struct port_wait *wait, char text[ERROR_BYTES])
{
    port_client_describe(&((const struct connect *)wait)->client, text, ERROR_BYTES);
}

tutti_status tutti_port_connect(const char *name, void *message, size_t bytes, double seconds)
{
    struct connect connect = {{"connect", is_answered, describe_connect}};
    struct port_client *client = &connect.client;
    tutti_status status;
    if ((status = copy_message(&client->message, message, bytes)) || (status = enter(&client->id, name)))
        return status;
    engine_lock(engine);
    port_client_start(engine, client);
    engine_unlock(engine);
    status = await_and_lock(&connect.wait, seconds) ? client->status : TUTTI_ERR_TIMEOUT;
    port_client_stop(client);
    engine_unlock(engine);
    engine_leave(engine, false);
    memcpy(message, &client->message, bytes);
    return *client->cause ? fail(status, "%s", client->cause) : status;
}
