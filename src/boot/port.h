/* A port, in MPI's sense: where clients that know its name wait in line for a server to accept them. The two exchange
 * one message each, from which they can make a communicator. Every call here needs the engine's lock. */
#ifndef BOOT_PORT_H
#define BOOT_PORT_H

#include "boot/bootstrap.h"

struct port_message {
    unsigned char bytes[TUTTI_PORT_MESSAGE_BYTES];
};

/* A port is named by an id, which has its address and its key. These two need no lock. */
void port_name_write(char name[TUTTI_PORT_NAME_BYTES], const struct bootstrap_id *id);
tutti_status port_name_read(struct bootstrap_id *id, const char *name);

/* ---- The server ---- */

/* With `is_local`, it opens no TCP port. */
tutti_status port_open(struct engine *engine, struct bootstrap_id *id, bool is_local);
tutti_status port_close(struct engine *engine, const struct bootstrap_id *id);

/* Gives the first client in line *message, which it then replaces with the client's. TUTTI_PENDING if there is none. */
tutti_status port_accept(struct engine *engine, const struct bootstrap_id *id, struct port_message *message);

/* The handler of CONN_PORT. */
void port_on_client(struct conn *conn, void *message, size_t bytes);

/* ---- A client ---- */

struct port_client {
    struct bootstrap_id id;
    struct port_message message; /* its own, until the server's has come */
    tutti_status status;         /* TUTTI_PENDING until then */
    char cause[ERROR_BYTES];     /* of an error */

    /* The rest is private to port.c. */
    struct engine *engine;
    char server[96]; /* its host and pid in words, once it has answered */
    struct connector *connector;
    struct conn *conn;
};

/* `id` and `message` must be set. port_client_stop() must follow, whatever the status. */
void port_client_start(struct engine *engine, struct port_client *client);
void port_client_stop(struct port_client *client);

/* Appends what a pending client waits for. */
void port_client_describe(const struct port_client *client, char *text, size_t capacity);

#endif
