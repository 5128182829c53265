/* Listening sockets. Each connection that one accepts becomes a conn. Every call here needs the engine's lock. */
#ifndef BOOT_LISTENER_H
#define BOOT_LISTENER_H

#include "boot/conn.h"

struct listener {
    struct descriptor socket;
    struct timer backoff;
};

/* Both set errno if they fail. A *port of 0 asks for any, and is replaced. */
bool listener_open_local(struct engine *engine, struct listener *listener, uint64_t name);
bool listener_open_tcp(struct engine *engine, struct listener *listener, uint16_t *port);
void listener_close(struct listener *listener);

/* Opens this process's TCP port, unless it is open or the transports need none, and puts it in engine->self. */
tutti_status conns_listen_on_network(struct engine *engine);

#endif
