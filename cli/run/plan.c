/* Maps, binds and numbers the ranks of one host. */
#include "topology.h"

#include <hwloc/glibc-sched.h>
#include <stdlib.h>
#include <string.h>

static hwloc_obj_type_t cpu_type(const struct policy *policy)
{
    return policy->counts_threads ? HWLOC_OBJ_PU : HWLOC_OBJ_CORE;
}

static int count_objects(hwloc_obj_type_t type, hwloc_const_cpuset_t within)
{
    struct sets objects = topology_objects(type, within);
    int count = objects.count;
    sets_free(&objects);
    return count;
}

/* The union of `count` neighbours from `first`, which wraps around. */
static hwloc_cpuset_t unite(struct sets sets, int first, int count)
{
    hwloc_cpuset_t set = set_copy(NULL);
    for (int i = 0; i < count; i++)
        hwloc_bitmap_or(set, set, sets.items[(first + i) % sets.count]);
    return set;
}

static hwloc_cpuset_t find_usable(const struct policy *policy)
{
    if (!policy->cpu_set)
        return set_copy(topology_all());
    struct sets cpus = topology_parse_cpus(policy->cpu_set, cpu_type(policy));
    hwloc_cpuset_t usable = unite(cpus, 0, cpus.count);
    sets_free(&cpus);
    return usable;
}

/* The first of the sets that has a processor of `set`. */
static int locate(struct sets sets, hwloc_const_cpuset_t set)
{
    int i = 0;
    while (i < sets.count - 1 && !hwloc_bitmap_intersects(sets.items[i], set))
        i++;
    return i;
}

int plan_count_objects(const struct policy *policy)
{
    if (policy->map.count && policy->map.type == HWLOC_OBJ_MACHINE)
        return 1;
    hwloc_cpuset_t usable = find_usable(policy);
    int count = count_objects(policy->map.count ? policy->map.type : cpu_type(policy), usable);
    hwloc_bitmap_free(usable);
    return count;
}

int plan_count_slots(const struct policy *policy)
{
    hwloc_cpuset_t usable = find_usable(policy);
    int width = policy->cpus_per_rank                                         ? policy->cpus_per_rank
                : policy->bind.count && policy->bind.type == cpu_type(policy) ? policy->bind.count
                                                                              : 1;
    int slots = count_objects(cpu_type(policy), usable) / width;
    hwloc_bitmap_free(usable);
    return slots ? slots : 1;
}

/* ---- Binding ---- */

/* Oversubscribed ranks wait by yielding, so all look busy and the kernel spreads them badly. Bind them if they divide
 * evenly among the CPUs. */
static void share_out(struct plan *plan, struct sets cpus)
{
    for (int rank = 0; rank < plan->ranks; rank++) {
        int first = rank * cpus.count / plan->ranks, end = (rank + 1) * cpus.count / plan->ranks;
        if (plan->ranks <= cpus.count)
            plan->cpus[rank] = unite(cpus, first, end - first);
        else if (plan->ranks % cpus.count == 0)
            plan->cpus[rank] = unite(cpus, rank, 1);
    }
}

static void bind_in_turn(struct plan *plan, struct sets sets, bool wraps)
{
    for (int rank = 0; rank < plan->ranks && (wraps || rank < sets.count); rank++)
        plan->cpus[rank] = unite(sets, rank, 1);
    sets_free(&sets);
}

/* The mapping's objects, in groups of `count`. As in Hydra, groups wrap around until one ends at the last object. */
static struct sets find_domains(struct sets objects, int count)
{
    struct sets domains = {0};
    do {
        hwloc_cpuset_t group = unite(objects, domains.count * count, count);
        hwloc_bitmap_copy(sets_add(&domains), group);
        hwloc_bitmap_free(group);
    } while (domains.count * count % objects.count);
    return domains;
}

/* The CPUs of the rank that comes to `domain` after `turn` others: the next `count` objects from `start`, in the
 * domain. If it has too few, they go on past its end. */
static hwloc_cpuset_t choose(struct sets objects, int count, hwloc_const_cpuset_t domain, hwloc_const_cpuset_t start,
                             int turn)
{
    struct sets inside = {cli_alloc((size_t)objects.count, sizeof *objects.items), 0}; /* borrows its sets */
    for (int i = 0; i < objects.count; i++)
        if (hwloc_bitmap_intersects(objects.items[i], domain))
            inside.items[inside.count++] = objects.items[i];
    hwloc_cpuset_t set = count <= inside.count ? unite(inside, locate(inside, start) + turn * count, count)
                                               : unite(objects, locate(objects, start), count);
    free(inside.items);
    return set;
}

static void map_and_bind(struct plan *plan, const struct policy *policy, struct level map, struct level bind,
                         hwloc_const_cpuset_t usable)
{
    struct sets mapped = topology_objects(map.type, usable), domains = find_domains(mapped, map.count);
    struct sets objects = topology_objects(bind.type, usable);
    if (bind.count > objects.count)
        cli_usage_error("a rank asks for %d of type %s, but on %s the job may use only %d", bind.count,
                        hwloc_obj_type_string(bind.type), cli_host_name(), objects.count);
    int width = bind.type == cpu_type(policy) ? bind.count : 1;
    struct bin *bins = cli_alloc((size_t)domains.count, sizeof *bins);
    for (int i = 0; i < domains.count; i++) {
        int fitting = count_objects(cpu_type(policy), domains.items[i]) / width;
        bins[i].slots = policy->per_object ? policy->per_object : fitting ? fitting : 1;
    }
    int *domain_of = cli_alloc((size_t)plan->ranks, sizeof *domain_of);
    int *turns = cli_alloc((size_t)domains.count, sizeof *turns);
    deal(bins, domains.count, policy->per_object ? policy->per_object : 1, plan->ranks, domain_of);
    for (int rank = 0; rank < plan->ranks; rank++) {
        int domain = domain_of[rank];
        hwloc_const_cpuset_t start = mapped.items[domain * map.count % mapped.count];
        plan->cpus[rank] = choose(objects, bind.count, domains.items[domain], start, turns[domain]++);
    }
    free(turns);
    free(domain_of);
    free(bins);
    sets_free(&objects);
    sets_free(&domains);
    sets_free(&mapped);
}

static bool has_overlap(const struct plan *plan)
{
    int weight = 0;
    for (int rank = 0; rank < plan->ranks; rank++)
        weight += hwloc_bitmap_weight(plan->cpus[rank]);
    hwloc_cpuset_t all = unite((struct sets){plan->cpus, plan->ranks}, 0, plan->ranks);
    bool overlaps = weight > hwloc_bitmap_weight(all);
    hwloc_bitmap_free(all);
    return overlaps;
}

static void bind_by_levels(struct plan *plan, const struct policy *policy, hwloc_const_cpuset_t usable)
{
    const struct level host = {HWLOC_OBJ_MACHINE, 1};
    struct level map = policy->map.count ? policy->map : host, bind = policy->bind;
    bool maps_cpus = map.type == HWLOC_OBJ_PU || map.type == cpu_type(policy);
    struct sets cpus = topology_objects(cpu_type(policy), usable);
    if (policy->cpus_per_rank) {
        if (bind.count && bind.type != HWLOC_OBJ_PU && bind.type != HWLOC_OBJ_CORE)
            cli_usage_error("PE=%d binds a rank to that many CPUs, so --bind-to must be core, hwthread or none",
                            policy->cpus_per_rank);
        bind = (struct level){bind.count ? bind.type : cpu_type(policy), policy->cpus_per_rank};
        map_and_bind(plan, policy, maps_cpus && !policy->per_object ? host : map, bind, usable);
        plan->is_overloaded = policy->oversubscription != OVERSUBSCRIBE_YES && has_overlap(plan);
    } else if (bind.count) {
        map_and_bind(plan, policy, map, bind, usable);
    } else if (map.type == HWLOC_OBJ_MACHINE || (maps_cpus && !policy->per_object && plan->ranks > cpus.count)) {
        share_out(plan, cpus);
    } else {
        map_and_bind(plan, policy, map, map, usable);
    }
    sets_free(&cpus);
}

/* ---- Ranking ---- */

struct place {
    hwloc_cpuset_t cpus;
    int keys[3]; /* the last is its position after mapping */
};

static int compare_places(const void *a, const void *b)
{
    const int *left = ((const struct place *)a)->keys, *right = ((const struct place *)b)->keys;
    int key = left[0] != right[0] ? 0 : left[1] != right[1] ? 1 : 2;
    return left[key] - right[key];
}

/* Numbers the ranks object by object if the policy `fills`, and otherwise one from each object in turn. */
static void renumber(struct plan *plan, const struct policy *policy, hwloc_const_cpuset_t usable)
{
    struct level level = policy->rank.count || policy->rank_order != ORDER_SPAN ? policy->rank : policy->map;
    if (!plan->cpus[0] || (!level.count && !policy->fills))
        return;
    struct sets objects = topology_objects(level.count ? level.type : HWLOC_OBJ_PU, usable);
    struct place *places = cli_alloc((size_t)plan->ranks, sizeof *places);
    int *turns = cli_alloc((size_t)objects.count, sizeof *turns);
    for (int rank = 0; rank < plan->ranks; rank++) {
        int object = locate(objects, plan->cpus[rank]);
        places[rank] = (struct place){plan->cpus[rank], {policy->fills ? 0 : turns[object]++, object, rank}};
    }
    qsort(places, (size_t)plan->ranks, sizeof *places, compare_places);
    for (int rank = 0; rank < plan->ranks; rank++)
        plan->cpus[rank] = places[rank].cpus;
    free(turns);
    free(places);
    sets_free(&objects);
}

/* ---- The plan ---- */

void plan_make(struct plan *plan, const struct policy *policy, int ranks, char *const *slots)
{
    *plan = (struct plan){ranks, cli_alloc((size_t)ranks, sizeof *plan->cpus), false};
    if (policy->binding == BIND_NONE && !policy->cpu_set)
        return;
    if (slots) {
        for (int rank = 0; rank < ranks; rank++)
            plan->cpus[rank] = slots[rank] ? topology_parse_slot(slots[rank], policy) : NULL;
        return;
    }
    if ((policy->binding == BIND_CPU_SET || policy->binding == BIND_ORDERED) && !policy->cpu_set)
        cli_usage_error("binding to a list of CPUs needs the list: add --cpu-list");
    hwloc_cpuset_t usable = find_usable(policy);
    if (policy->binding == BIND_PROCESSORS) {
        bind_in_turn(plan, topology_parse_processors(policy->processors), !policy->processors); /* as in Hydra */
    } else if (policy->binding == BIND_ORDERED) {
        bind_in_turn(plan, topology_parse_cpus(policy->cpu_set, cpu_type(policy)), true);
    } else if (policy->binding == BIND_DEFAULT || policy->binding == BIND_LEVEL) {
        bind_by_levels(plan, policy, usable);
        renumber(plan, policy, usable);
    }
    for (int rank = 0; rank < ranks && policy->cpu_set; rank++)
        if (!plan->cpus[rank])
            plan->cpus[rank] = set_copy(usable);
    hwloc_bitmap_free(usable);
}

void plan_warn(const struct plan *plan)
{
    if (plan->is_overloaded)
        cli_error(
            "the %d ranks on %s ask for more CPUs than they can have, so some share them; --oversubscribe allows it",
            plan->ranks, cli_host_name());
}

bool plan_mask(const struct plan *plan, int local_rank, cpu_set_t *mask)
{
    return plan->cpus[local_rank] && hwloc_cpuset_to_glibc_sched_affinity(topology_get(), plan->cpus[local_rank], mask,
                                                                          PLAN_MASK_SETS * sizeof *mask) == 0;
}

char *plan_describe(const struct plan *plan, int local_rank, int number)
{
    char *cpus = plan->cpus[local_rank] ? topology_describe(plan->cpus[local_rank]) : NULL;
    char *text = cli_format("rank %d on %s: %s", number, cli_host_name(), cpus ? cpus : "not bound");
    free(cpus);
    return text;
}

void plan_bind_memory(const struct policy *policy)
{
    const char *text = policy->memory;
    if (!text || cli_is_word(text, "none"))
        return;
    hwloc_membind_policy_t kind = strncasecmp(text, "bind:", 5) == 0          ? HWLOC_MEMBIND_BIND
                                  : strncasecmp(text, "interleave:", 11) == 0 ? HWLOC_MEMBIND_INTERLEAVE
                                                                              : HWLOC_MEMBIND_FIRSTTOUCH;
    hwloc_nodeset_t nodes = set_copy(NULL);
    bool is_valid = cli_is_word(text, "firsttouch");
    if (kind == HWLOC_MEMBIND_FIRSTTOUCH) {
        hwloc_bitmap_fill(nodes);
    } else {
        const char *at = strchr(text, ':');
        for (int first, last; *at && (is_valid = strchr(":,", *at++) && policy_read_range(&at, &first, &last));)
            hwloc_bitmap_set_range(nodes, (unsigned)first, last);
    }
    if (!is_valid)
        cli_usage_error("-membind must be none, firsttouch, bind:NODES or interleave:NODES, not '%s'", text);
    int flags = HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET | HWLOC_MEMBIND_STRICT;
    if (hwloc_set_membind(topology_get(), nodes, kind, flags) != 0)
        cli_fail("-membind %s cannot be applied on %s: %m", text, cli_host_name());
    hwloc_bitmap_free(nodes);
}
