#include "network.h"

#include "comm/progress.h"
#include "link/peer.h"

#include <math.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

static const double shortest_delay = 10e-6, longest_delay = 200e-6, longest_step = 0.02;

/* One end of a connection. */
struct simulated_rail {
    struct rail rail;
    int own, far; /* engines */
};

struct packet {
    struct list in_flight; /* in the order of arrival */
    double arrival;
    int from, to;
    uint64_t connection; /* 0 in a request to connect */
    struct frame frame;
    char payload[];
};

static struct {
    int count;
    struct engine storage[MAX_ENGINES], *engines[MAX_ENGINES];
    bool is_dead[MAX_ENGINES];
    struct simulated_rail *rails[MAX_ENGINES][MAX_ENGINES];
    struct list packets;
    double now;
    uint64_t random, connections, history;
} network;

static uint64_t next_random(void)
{
    return hash_mix(hash_mix(0, ++network.random), 0);
}

static void *allocate(size_t bytes)
{
    void *memory = calloc(1, bytes);
    assert(memory);
    return memory;
}

static int index_of(const struct peer *peer)
{
    int index = 0;
    while (!network.engines[index]->is_running || network.engines[index]->self->process != peer->info.process)
        index++;
    return index;
}

static struct packet *send_packet(int from, int to, uint64_t connection, size_t payload_bytes)
{
    struct packet *packet = allocate(sizeof *packet + payload_bytes);
    double delay = shortest_delay + (longest_delay - shortest_delay) * (double)(next_random() % 1024) / 1024;
    *packet = (struct packet){.arrival = network.now + delay, from, to, connection};
    struct list *before = network.packets.previous;
    while (before != &network.packets && container_of(before, struct packet, in_flight)->arrival > packet->arrival)
        before = before->previous;
    list_append(before->next, &packet->in_flight);
    return packet;
}

/* ---- The transport ---- */

static struct simulated_rail *own_rail(struct rail *rail)
{
    return container_of(rail, struct simulated_rail, rail);
}

static bool flush(struct rail *rail)
{
    bool has_any = rail->queued;
    while (!list_is_empty(&rail->queue)) {
        struct fragment *fragment = container_of(rail->queue.next, struct fragment, in_rail);
        size_t bytes = fragment->frame.payload;
        struct packet *packet = send_packet(own_rail(rail)->own, own_rail(rail)->far, rail->connection, bytes);
        packet->frame = fragment->frame;
        if (bytes)
            memcpy(packet->payload, fragment->payload, bytes);
        rail->sent += frame_bytes(&packet->frame);
        rail->queued -= frame_bytes(&packet->frame);
        channel_release(rail->peer, fragment);
    }
    return has_any;
}

/* network_step() hands each frame over as it arrives. */
static bool receive(struct rail *rail)
{
    (void)rail;
    return false;
}

static size_t backlog(struct rail *rail)
{
    (void)rail;
    return 0;
}

static void disconnect(struct rail *rail, bool discards)
{
    (void)rail, (void)discards;
}

static void reconnect(struct rail *rail)
{
    send_packet(own_rail(rail)->own, own_rail(rail)->far, 0, 0);
}

static void destroy(struct rail *rail)
{
    network.rails[own_rail(rail)->own][own_rail(rail)->far] = NULL;
    free(own_rail(rail));
}

static const struct transport transport = {.name = "simulated",
                                           .flush = flush,
                                           .receive = receive,
                                           .backlog = backlog,
                                           .disconnect = disconnect,
                                           .reconnect = reconnect,
                                           .destroy = destroy};

/* ---- Arrivals ---- */

static void connect_end(int own, int far, uint64_t connection)
{
    struct engine *engine = network.engines[own];
    struct simulated_rail **end = &network.rails[own][far];
    engine_lock(engine);
    struct peer *peer = peer_find(engine, network.engines[far]->self->process);
    if (!*end) {
        *end = allocate(sizeof **end);
        **end = (struct simulated_rail){.own = own, .far = far};
        peer->link = &net_link;
        rail_add(peer, &(*end)->rail, &transport);
    }
    rail_connect(&(*end)->rail, connection);
    engine_unlock(engine);
}

static void lose(int own, int far)
{
    struct engine *engine = network.engines[own];
    engine_lock(engine);
    struct peer *peer = peer_find(engine, network.engines[far]->self->process);
    if (peer)
        peer_lose(peer, PEER_EXITED, NULL);
    engine_unlock(engine);
}

static void deliver(const struct packet *packet)
{
    struct engine *engine = network.engines[packet->to];
    struct rail *rail = (struct rail *)network.rails[packet->to][packet->from];
    network.history = hash_mix(hash_mix(network.history, (uint64_t)(packet->arrival * 1e9)), packet->frame.kind);
    if (network.is_dead[packet->from] || network.is_dead[packet->to]) {
        lose(packet->from, packet->to);
    } else if (!packet->connection && (!rail || rail->state == RAIL_DOWN)) {
        connect_end(packet->to, packet->from, ++network.connections);
        connect_end(packet->from, packet->to, network.connections);
    } else if (rail && rail->state != RAIL_DOWN && rail->connection == packet->connection) {
        engine_lock(engine);
        rail->received += frame_bytes(&packet->frame);
        channel_begin(rail, &packet->frame);
        if (packet->frame.payload)
            channel_fill(rail->peer, &packet->frame, 0, packet->payload, packet->frame.payload);
        channel_end_batch(rail->peer);
        engine_unlock(engine);
    }
}

/* An engine's wakeup is armed as a sleeping thread's would be, which makes its watchdogs due. */
void network_step(void)
{
    double next = network.now + longest_step;
    for (int i = 0; i < network.count; i++) {
        if (!network.engines[i]->is_running)
            continue;
        waiter_arm(&(struct waiter){network.engines[i]});
        next = engine_poll(network.engines[i]) == PROGRESS_MADE ? network.now : next;
        next = fmin(next, service_turn(network.engines[i]));
    }
    struct packet *first = container_of(network.packets.next, struct packet, in_flight);
    bool has_arrival = !list_is_empty(&network.packets) && first->arrival <= next;
    network.now = fmax(network.now, has_arrival ? first->arrival : next);
    if (!has_arrival)
        return;
    list_remove(&first->in_flight);
    if (network.engines[first->to]->is_running && network.engines[first->from]->is_running)
        deliver(first);
    free(first);
}

void network_break(int a, int b)
{
    for (int end = 0; end < 2; end++) {
        struct engine *engine = network.engines[end ? a : b];
        engine_lock(engine);
        rail_break(end ? &network.rails[a][b]->rail : &network.rails[b][a]->rail, NULL);
        engine_unlock(engine);
    }
}

void network_kill(int victim)
{
    network.is_dead[victim] = true;
    for (int other = 0; other < network.count; other++)
        if (network.rails[other][victim])
            send_packet(other, victim, 0, 0); /* its failure is how the other end finds out */
}

/* ---- The engines ---- */

double network_now(void)
{
    return network.now;
}

static void connect_peer(struct peer *peer)
{
    send_packet((int)(peer->engine - network.storage), index_of(peer), 0, 0);
}

static const char *random_name(void)
{
    return "seeded";
}

static uint32_t random_word32(void)
{
    return (uint32_t)next_random();
}

static void random_bytes(void *buffer, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        ((unsigned char *)buffer)[i] = (unsigned char)next_random();
}

struct engine *const *network_open(int count, uint64_t seed)
{
    static const struct simulator simulator = {network_now, network_step, connect_peer};
    static randombytes_implementation seeded = {random_name, random_word32, .buf = random_bytes};
    memset(&network, 0, sizeof network);
    list_init(&network.packets);
    network.count = count;
    network.now = 1;
    randombytes_set_implementation(&seeded); /* the engines' ids decide who does what */
    int is_ready = sodium_init();
    assert(is_ready >= 0 && count <= MAX_ENGINES);
    network.random = hash_mix(0, seed);
    setenv("TUTTI_TRANSPORTS", "tcp", true);
    for (int i = 0; i < count; i++) {
        char host[] = {'h', (char)('a' + i), '\0'};
        network.engines[i] = &network.storage[i];
        network.storage[i] = (struct engine)ENGINE_INITIALIZER(network.storage[i], &simulator);
        setenv("TUTTI_HOSTID", host, true);
        tutti_status status = engine_enter(network.engines[i]);
        assert(status == TUTTI_OK);
    }
    unsetenv("TUTTI_TRANSPORTS");
    unsetenv("TUTTI_HOSTID");
    return network.engines;
}

uint64_t network_close(void)
{
    for (int i = 0; i < network.count; i++)
        engine_leave(network.engines[i], true);
    list_for_each(struct packet, packet, &network.packets, in_flight)
        free(packet);
    randombytes_set_implementation(&randombytes_sysrandom_implementation);
    return network.history;
}
