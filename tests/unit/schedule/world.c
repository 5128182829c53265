/* The ranks, their hosts and their switches, drawn from the seed. */
#include "world.h"

#include <stdio.h>
#include <stdlib.h>

struct trial trial;
struct world world;
struct engine shared_engine;
uint64_t random_state;

_Noreturn void refute(const char *claim, const char *file, int line)
{
    fprintf(stderr, "%s:%d: not so: %s\nin %s%s by %s of %zu, root %d, need %d, %d ranks on %d hosts, %d leaders\n",
            file, line, claim, call_kind_name(trial.kind), trial.varied ? "v" : "",
            trial.choice.method ? trial.choice.method->title : "nothing", trial.count, trial.root, trial.need,
            world.size, world.hosts, trial.choice.leaders);
    exit(1);
}

uint64_t hash(uint64_t a, uint64_t b)
{
    return hash_mix(hash_mix(hash_mix(1, a), b), 0);
}

int draw(int bound)
{
    return (int)((hash(random_state++, 0) >> 32) * bound >> 32);
}

/* The next turn goes to the rank that was last given data, so that a ring is swept the way it flows. */
void wake(int rank, bool is_next)
{
    struct list *turn = &world.turns[rank];
    if (!is_next && !list_is_empty(turn))
        return;
    list_remove(turn);
    list_append(is_next ? world.ready.next : &world.ready, turn);
}

/* Ranks that are each a host all have one layout, whose sorting would take longer than most trials. */
bool __real_layout_init(struct layout *layout, const struct team *team);
bool __wrap_layout_init(struct layout *layout, const struct team *team);
void __real_layout_free(struct layout *layout);
void __wrap_layout_free(struct layout *layout);

bool __wrap_layout_init(struct layout *layout, const struct team *team)
{
    if (world.hosts < world.size)
        return __real_layout_init(layout, team);
    REQUIRE(world.common_layout.hosts || __real_layout_init(&world.common_layout, team));
    *layout = world.common_layout;
    return true;
}

void __wrap_layout_free(struct layout *layout)
{
    if (layout->hosts != world.common_layout.hosts)
        __real_layout_free(layout);
}

static int count_switches(int level)
{
    int count = 0;
    for (int rank = 0; rank < world.size; rank++) {
        int first = 0;
        while (world.members[first].switches[level] != world.members[rank].switches[level])
            first++;
        count += first == rank;
    }
    return count;
}

/* The first host under the same `levels` switches from the top. */
static int first_under(int host, int levels)
{
    const uint32_t *path = world.members[world.first_on_host[host]].switches;
    int first = 0;
    while (switches_shared(world.members[world.first_on_host[first]].switches, path) < levels)
        first++;
    return first;
}

/* Each level adds the logarithm of the most switches, or at last hosts, that hang from one of its own. */
static int find_tree_depth(void)
{
    int depth = 0;
    for (int level = 0; level <= SWITCH_LEVELS; level++) {
        int below[MANY] = {0}, most = 0;
        for (int host = 0; host < world.hosts; host++)
            if (level == SWITCH_LEVELS || first_under(host, level + 1) == host)
                most = (int)max_size(most, ++below[first_under(host, level)]);
        depth += ceil_log2(most);
    }
    return depth;
}

/* Each host gets a rank and the rest fall anywhere, so hosts are uneven and their ranks scattered. */
void make_world(int size, int hosts)
{
    int numbers[MANY], counts[MANY] = {0}, levels = draw(SWITCH_LEVELS + 1), last[MANY], even = draw(2) ? size : hosts;
    uint64_t cabling = draw(1 << 30);
    __real_layout_free(&world.common_layout);
    world.common_layout = (struct layout){0};
    world.size = size;
    world.hosts = 0;
    for (int rank = 0; rank < size; rank++) {
        int other = draw(rank + 1);
        world.members[rank].host = world.members[other].host;
        world.members[other].host = rank < even ? rank % hosts : draw(hosts);
        numbers[rank] = -1;
    }
    for (int rank = 0; rank < size; rank++) {
        int *number = &numbers[world.members[rank].host];
        if (*number < 0)
            world.first_on_host[ *number = world.hosts++] = rank;
        else
            world.next_on_host[last[*number]] = rank;
        last[*number] = rank;
        counts[*number]++;
        world.next_on_host[rank] = -1;
        world.members[rank] = (struct team_member){{NULL, rank}, *number, {0}};
        for (uint32_t level = 0, path = 0; (int)level < levels; level++)
            world.members[rank].switches[level] = path = hash(path, hash(cabling + level, *number) % 3) | 1;
        world.weights[rank + 1] = world.weights[rank] + (hash(rank, 1) | 1);
    }
    for (int level = 0; level < SWITCH_LEVELS; level++)
        world.switches[level] = count_switches(level);
    world.tree_depth = find_tree_depth();
    world.placement = (struct placement){size, hosts, size, 0};
    for (int host = 0; host < hosts; host++) {
        world.placement.fewest = (int)min_size(world.placement.fewest, counts[host]);
        world.placement.most = (int)max_size(world.placement.most, counts[host]);
    }
}
