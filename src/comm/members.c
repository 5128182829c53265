#include "comm/members.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static int count_cores(const uint64_t cpus[CPU_MASK_WORDS])
{
    int cores = 0;
    for (int i = 0; i < CPU_MASK_WORDS; i++)
        cores += __builtin_popcountll(cpus[i]);
    return cores;
}

/* The ranks are oversubscribed if those that may run on this rank's cores outnumber those cores, or if the host's ranks
 * exceed the CPU quota. */
static void count_resources(struct team *team)
{
    const struct peer_info *self = team->engine->self;
    uint64_t all_cpus[CPU_MASK_WORDS] = {0}, shared_cpus[CPU_MASK_WORDS] = {0};
    int on_machine = 0, on_host = 0, sharers = 0;
    struct nic_rates rates = self->rates;
    for (int rank = 0; rank < team->size; rank++) {
        on_host += team->members[rank].host == team->members[team->rank].host;
        rates = nic_rates_slowest(rates, contact_rates(team->engine, team->members[rank].contact));
        if (!contact_is_on_machine(team->engine, team->members[rank].contact))
            continue;
        const struct peer_info *info = team_info(team, rank);
        uint64_t overlap = 0;
        for (int i = 0; i < CPU_MASK_WORDS; i++)
            overlap |= info->cpus[i] & self->cpus[i];
        for (int i = 0; i < CPU_MASK_WORDS; i++) {
            all_cpus[i] |= info->cpus[i];
            shared_cpus[i] |= overlap ? info->cpus[i] : 0;
        }
        sharers += overlap != 0;
        on_machine++;
    }
    team->machine_cores = on_machine == team->size ? count_cores(all_cpus) : 0;
    team->gbits = on_machine == team->size ? 0 : nic_rates_gbits(rates);
    if (sharers > count_cores(shared_cpus) || on_host > ceil(team->engine->machine.cpu_quota))
        team->engine->is_oversubscribed = true;
}

static bool begin(struct creation *creation)
{
    struct team *team = &creation->comm->team;
    size_t size = (size_t)creation->size;
    assert(!team->members && creation->rank >= 0 && creation->rank < creation->size);
    team->mailbox.rank = creation->rank;
    team->mailbox.size = creation->size;
    if (creation->kind != CREATE_SUBSET) { /* whose collectives may be reading these already */
        team->rank = creation->rank;
        team->size = creation->size;
    }
    /* NOLINTNEXTLINE(clang-analyzer-optin.portability.UnixAPI): this rank is a member, so size is not 0 */
    return (team->members = calloc(size, sizeof *team->members)) &&
           (creation->shm_handles = calloc(size, sizeof *creation->shm_handles));
}

static bool finish(tutti_comm *comm)
{
    struct team *team = &comm->team;
    size_t size = (size_t)team->size;
    comm->rank = team->rank;
    comm->size = team->size;
    if (!(comm->diag.members = calloc(size, sizeof *comm->diag.members)) ||
        !(comm->is_gone = calloc(size, sizeof *comm->is_gone)) ||
        !(comm->members = calloc(size, sizeof *comm->members)))
        return false;
    comm->diag.id = hash_mix(team_info(team, 0)->process, team->members->mailbox.id >> 32) | 1;
    return true;
}

/* ---- From a table ---- */

/* Numbers the hosts in the order of their lowest ranks, with a hash table of those ranks. */
static bool number_hosts(struct team *team, const struct bootstrap_entry *table)
{
    size_t slots = 2 * (size_t)team->size;
    int *firsts = calloc(slots, sizeof *firsts); /* from 1 */
    if (!firsts)
        return false;
    for (int rank = 0; rank < team->size; rank++) {
        size_t slot = hash_mix(0, table[rank].host) % slots;
        while (firsts[slot] && table[firsts[slot] - 1].host != table[rank].host)
            slot = (slot + 1) % slots;
        team->members[rank].host = firsts[slot] ? team->members[firsts[slot] - 1].host : team->host_count++;
        firsts[slot] = firsts[slot] ? firsts[slot] : rank + 1;
    }
    free(firsts);
    return true;
}

bool members_from_table(struct creation *creation, const struct bootstrap_entry *table, const struct key *key)
{
    struct team *team = &creation->comm->team;
    if (!begin(creation) || !number_hosts(team, table) || !contacts_reserve(team->engine, (size_t)team->size))
        return false;
    for (int rank = 0; rank < team->size; rank++) {
        /* The parent of a grow still needs its links, and a key would replace those that are suspected. */
        bool is_new = !creation->parent || rank >= creation->parent->team.size;
        struct team_member *member = &team->members[rank];
        member->mailbox = (struct mailbox_address){&unused_peer, table[rank].address[0]};
        member->contact = contact_hold(team->engine, &table[rank].info, is_new ? key : NULL);
        member->parent_rank = NOBODY;
        memcpy(member->switches, table[rank].info.switches, sizeof member->switches);
        creation->shm_handles[rank] = table[rank].address[1];
    }
    count_resources(team);
    return finish(creation->comm);
}

/* ---- From a parent ---- */

struct place {
    int key, entry;
};

static int by_key(const void *left, const void *right)
{
    const struct place *a = left, *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->entry - b->entry;
}

static int parent_rank_of(const struct creation *creation, int entry)
{
    return creation->members ? creation->members[entry] : entry;
}

/* Lists the entries of this rank's color in their new order, and sets creation->rank and creation->size. A subset or a
 * shrink has one color and one key. A rank that is not among the survivors has no address. */
static void order_entries(struct creation *creation, const struct split_entry *entries, struct place *places)
{
    int count = creation->size;
    bool is_sorted = true;
    creation->size = 0;
    for (int entry = 0; entry < count; entry++) {
        if (entries[entry].color != creation->own.split.color || !entries[entry].address[0])
            continue;
        is_sorted &= !creation->size || places[creation->size - 1].key <= entries[entry].key;
        places[creation->size++] = (struct place){entries[entry].key, entry};
    }
    if (!is_sorted)
        qsort(places, (size_t)creation->size, sizeof *places, by_key);
    for (int rank = 0; rank < creation->size; rank++)
        if (parent_rank_of(creation, places[rank].entry) == creation->parent->team.rank)
            creation->rank = rank;
}

/* `hosts` has a 0 for each of the parent's, and `parent_ranks` has room for the new ranks. */
static bool inherit(struct creation *creation, const struct split_entry *entries, const struct place *places,
                    int *hosts, int *parent_ranks)
{
    struct team *team = &creation->comm->team;
    const struct team *parent = &creation->parent->team;
    for (int rank = 0; rank < team->size; rank++) {
        const struct split_entry *entry = &entries[places[rank].entry];
        struct team_member *member = &team->members[rank];
        parent_ranks[rank] = parent_rank_of(creation, places[rank].entry);
        *member = parent->members[parent_ranks[rank]];
        if (!hosts[member->host])
            hosts[member->host] = ++team->host_count;
        member->host = hosts[member->host] - 1;
        member->mailbox = (struct mailbox_address){&unused_peer, entry->address[0]};
        member->parent_rank = parent_ranks[rank];
        contact_retain(team->engine, member->contact);
        creation->shm_handles[rank] = entry->address[1];
    }
    if (team->size == parent->size) {
        team->machine_cores = parent->machine_cores;
        team->gbits = parent->gbits;
    } else {
        count_resources(team);
    }
    return creation_knows_ranks(creation) ||
           rank_map_inherit(&team->global_ranks, &parent->global_ranks, parent_ranks, team->size);
}

bool members_from_split(struct creation *creation, const struct split_entry *entries)
{
    const struct team *parent = &creation->parent->team;
    if (!creation->members)
        creation->size = parent->size;
    struct place *places = calloc((size_t)creation->size, sizeof *places);
    int *numbers = calloc((size_t)parent->host_count + (size_t)creation->size, sizeof *numbers);
    if (places)
        order_entries(creation, entries, places);
    bool has_memory = places && numbers && begin(creation) &&
                      inherit(creation, entries, places, numbers, numbers + parent->host_count);
    free(places);
    free(numbers);
    return has_memory && finish(creation->comm);
}
