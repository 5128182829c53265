/* The target of fuzz.py. It joins one world after another, and in each sends back what it receives until something
 * fails. Every buffer is allocated to its size, for AddressSanitizer. It ends when its standard input does. */
#include "harness.h"

#include <poll.h>

static void echo(tutti_comm *world)
{
    static const size_t rooms[] = {100, 300 * KIB, 0, 5000}, long_bytes = 2 * MIB;
    int size = tutti_comm_size(world), peer = (tutti_comm_rank(world) + 1) % size;
    char *long_message = allocate(long_bytes, 1), *sum = allocate(1000, 1);
    tutti_request *pending[2] = {NULL, NULL};
    tutti_status status = tutti_send(world, long_message, long_bytes, TUTTI_UINT8, peer, 0, &pending[0]);
    if (status == TUTTI_OK)
        status = tutti_allreduce(world, sum, sum, 1000, TUTTI_UINT8, TUTTI_SUM, &pending[1]);
    for (size_t turn = 0; status == TUTTI_OK || status == TUTTI_ERR_TRUNCATED; turn++) {
        size_t room = rooms[turn % LENGTH(rooms)];
        char *buffer = allocate(room, 1);
        tutti_envelope from;
        status = tutti_recv(world, buffer, room, TUTTI_UINT8, TUTTI_ANY_SOURCE, TUTTI_ANY_TAG, &from, NULL);
        if (status == TUTTI_OK) {
            CHECK(from.bytes <= room && from.tag >= 0 && from.source >= 0 && from.source < size);
            status = tutti_send(world, buffer, from.bytes, TUTTI_UINT8, peer, from.tag, NULL);
        }
        free(buffer);
    }
    tutti_comm_abort(world, NULL);
    for (size_t i = 0; i < LENGTH(pending); i++)
        tutti_wait(pending[i]);
    free(long_message);
    free(sum);
}

int main(void)
{
    tutti_comm *anchor; /* keeps the process's identity and ports from one world to the next */
    OK(tutti_comm_init_all(&anchor, 1));
    while (poll(&(struct pollfd){0, POLLIN, 0}, 1, 0) == 0) {
        tutti_comm *world;
        if (tutti_comm_init_world(&world) == TUTTI_OK)
            echo(world);
        tutti_comm_destroy(world);
    }
    OK(tutti_comm_destroy(anchor));
    return 0;
}
