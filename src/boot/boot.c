/* Starting and stopping src/boot, and the state of all of a process's bootstraps. */
#include "boot/claim.h"
#include "boot/handover.h"
#include "boot/node.h"
#include "boot/port.h"

#include <stdlib.h>

tutti_status boot_open(struct engine *engine)
{
    struct boot *boot = engine->boot = calloc(1, sizeof *boot);
    if (!boot)
        return fail(TUTTI_ERR_MEMORY, "out of memory");
    engine->self = &boot->self;
    LISTS_INIT(&boot->nodes, &boot->handovers, &boot->ports, &boot->listings, &boot->conns.all);
    conns_serve(engine, CONN_HANDOVER, handover_receive);
    conns_serve(engine, CONN_PORT, port_on_client);
    conns_serve(engine, CONN_BOOTSTRAP, nodes_on_first_message);
    return peer_info_init(engine);
}

bool bootstraps_are_open(struct engine *engine)
{
    list_for_each(struct node, node, &engine->boot->nodes, in_all)
        if (node->rank == NO_RANK && container_of(node, struct root, node)->status == TUTTI_OK)
            return true;
    return !list_is_empty(&engine->boot->ports);
}

bool bootstraps_are_joined(struct engine *engine)
{
    list_for_each(struct node, node, &engine->boot->nodes, in_all)
        if (node->rank != NO_RANK)
            return true;
    return !list_is_empty(&engine->boot->listings);
}

struct bootstrap_failure bootstraps_last_failure(struct engine *engine)
{
    return clock_now() < engine->boot->last_failure_until ? engine->boot->last_failure : (struct bootstrap_failure){0};
}

void boot_close(struct engine *engine)
{
    list_for_each(struct node, node, &engine->boot->nodes, in_all) /* only failed roots are left */
        root_destroy(container_of(node, struct root, node));
    conns_close(engine);
    listener_close(&engine->boot->conns.tcp);
    keys_close(engine);
    claim_release();
    free(engine->boot->interfaces.entries);
    free(engine->boot);
}
