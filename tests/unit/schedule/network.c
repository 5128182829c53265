/* Stands in for the links. Nothing is buffered, so a send ends only after its receive. */
#include "world.h"

#include <stdlib.h>
#include <string.h>

/* This network knows a rank by its mailbox's id alone, so no rank has a peer, nor waits to get one. */
struct peer {
    char nothing;
} unused_peer;

struct peer *contact_peer(struct engine *engine, contact_id id)
{
    (void)engine, (void)id;
    abort();
}

bool link_poll(struct engine *polled)
{
    (void)polled;
    return false;
}

static size_t checksum(const struct transfer *transfer)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < transfer->bytes / sizeof sum; i++)
        sum = hash_mix(sum, ((const uint64_t *)transfer->buffer)[i]);
    return sum;
}

/* A message to deliver or, with no receive, a send to acknowledge. */
static struct event {
    struct transfer *send, *receive;
} events[MANY * MAX_WINDOW * MOST_POSTED];
int event_count;

static void acknowledge(struct transfer *send)
{
    REQUIRE(send->moved == checksum(send));
    store_relaxed(&send->status, TUTTI_OK);
}

static void deliver(const struct transfer *send, struct transfer *receive)
{
    bool is_alike = receive->signature == send->signature;
    bool may_be_shorter = trial.varied && trial.kind == CALL_ALLTOALL && world.hosts < world.size; /* if aggregated */
    REQUIRE(receive->moved == checksum(receive));
    REQUIRE(!is_alike || receive->bytes == send->bytes || (may_be_shorter && receive->bytes > send->bytes));
    if (is_alike && send->bytes)
        memcpy(receive->buffer, send->buffer, send->bytes);
    store_relaxed(&receive->status, is_alike ? TUTTI_OK : TUTTI_ERR_MISMATCH);
}

/* Removes the oldest of those for that rank. NULL if there is none. */
static struct transfer *take_posted(struct posted *posted, int rank)
{
    int place = 0;
    while (place < posted->count && posted->ranks[place] != rank)
        place++;
    if (place == posted->count)
        return NULL;
    struct transfer *transfer = posted->transfers[place];
    for (posted->count--; place < posted->count; place++) {
        posted->ranks[place] = posted->ranks[place + 1];
        posted->transfers[place] = posted->transfers[place + 1];
    }
    return transfer;
}

/* Neither buffer may change while the link has it. A transfer is listed with its own rank, which has few at a time. */
static void post(int own, struct transfer *transfer, bool sends)
{
    int slot = TUTTI_ANY_TAG - 1 - transfer->tag, peer = transfer->rank;
    REQUIRE(slot >= 0 && slot < MAX_WINDOW && (peer != own || kind_is(trial.kind, SPARSE)) && peer >= 0 &&
            peer < world.size);
    store_relaxed(&transfer->status, TUTTI_PENDING);
    transfer->moved = checksum(transfer);
    transfer->mailbox = &world.ranks[own].team.mailbox;
    struct transfer *other = take_posted(&world.posted[slot][peer][!sends], own);
    if (other) {
        events[event_count++] = sends ? (struct event){transfer, other} : (struct event){other, transfer};
        return;
    }
    struct posted *posted = &world.posted[slot][own][sends];
    REQUIRE(posted->count < MOST_POSTED);
    posted->ranks[posted->count] = (int16_t)peer;
    posted->transfers[posted->count++] = transfer;
}

static void note_talk(int from, int to)
{
    uint64_t *word = &world.talked[from][to / 64], bit = (uint64_t)1 << to % 64;
    for (int level = 0; !(*word & bit) && level < SWITCH_LEVELS; level++)
        trial.crossings[level] += world.members[from].switches[level] != world.members[to].switches[level];
    *word |= bit;
}

void link_send(struct mailbox *from, struct mailbox_address to, struct transfer *send)
{
    REQUIRE(to.id == (uint64_t)send->rank);
    post(from->rank, send, true);
    if (trial.minds_switches)
        note_talk(from->rank, send->rank);
    trial.messages += world.members[from->rank].host != world.members[send->rank].host;
}

bool link_send_fast(struct mailbox *from, struct mailbox_address to, int tag, uint64_t signature, const void *data,
                    size_t bytes)
{
    (void)from, (void)to, (void)tag, (void)signature, (void)data, (void)bytes;
    return false; /* this network buffers nothing */
}

void link_recv(struct mailbox *mailbox, struct transfer *receive)
{
    for (size_t i = 0; i < receive->bytes / sizeof(struct symbol); i++)
        memset((struct symbol *)receive->buffer + i, IN_FLIGHT, sizeof(struct symbol));
    post(mailbox->rank, receive, false);
}

/* Every send here waits for its receive, as a bulk one does. */
void link_send_part(struct mailbox *from, struct mailbox_address to, struct transfer *send,
                    struct memory_region *region, bool is_bulk)
{
    (void)region, (void)is_bulk;
    link_send(from, to, send);
}

void link_recv_part(struct mailbox *mailbox, struct mailbox_address from, struct transfer *receive,
                    struct memory_region *region, bool is_bulk)
{
    (void)region, (void)is_bulk;
    REQUIRE(from.id == (uint64_t)receive->rank);
    link_recv(mailbox, receive);
}

bool link_has_nics(struct engine *unused)
{
    (void)unused;
    return false;
}

void memory_region_release(struct memory_region *region)
{
    REQUIRE(!region);
}

static void take_event(struct event *event)
{
    if (event->receive) {
        deliver(event->send, event->receive);
        wake(event->receive->mailbox->rank, true);
        event->receive = NULL;
    } else {
        acknowledge(event->send);
        wake(event->send->mailbox->rank, false);
        *event = events[--event_count];
    }
}

/* Ends any one transfer, or a burst of the newest, which spares many ranks a turn for each. */
void take_events(void)
{
    if (!trial.has_bursts)
        take_event(&events[draw(event_count)]);
    for (int left = trial.has_bursts ? 1 + draw(LONGEST_BURST) : 0; left && event_count; left--)
        take_event(&events[event_count - 1]);
}
