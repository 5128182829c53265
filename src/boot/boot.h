/* The part of the engine's state that is private to src/boot. */
#ifndef BOOT_BOOT_H
#define BOOT_BOOT_H

#include "boot/bootstrap.h"
#include "boot/listener.h"
#include "boot/peer_info.h"

struct boot {
    struct peer_info self;
    struct list nodes; /* the roots and ranks of the bootstraps in this process */
    struct list handovers, ports;
    struct registry *registry; /* NULL unless the engine only observes */
    struct list listings;      /* the registry's */
    struct bootstrap_failure last_failure;
    double last_failure_until;
    struct interfaces {
        struct interface_address *entries, *end;
        struct addresses advertised;
    } interfaces;
    double interfaces_expire;
    struct conns {
        struct listener tcp;
        conn_handler *servers[CONN_PURPOSES];
        struct list all;
        char last_refusal[ERROR_BYTES];
        bool has_warned;
        double starved_since; /* when accept() began to fail for lack of descriptors, or 0 */
        unsigned key_file_refusals;
        unsigned redirected; /* ranks that a root here has sent on to their parents, and is still connected to */
    } conns;
    struct keys {
        struct key *all;
        struct key_file file;
        struct timer file_timer;
    } keys;
};

#endif
