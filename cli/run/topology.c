#include "topology.h"

#include <stdlib.h>
#include <string.h>
#include <tutti.h>

hwloc_cpuset_t set_copy(hwloc_const_cpuset_t set)
{
    hwloc_cpuset_t copy = set ? hwloc_bitmap_dup(set) : hwloc_bitmap_alloc();
    if (!copy)
        cli_fail("out of memory");
    return copy;
}

hwloc_cpuset_t sets_add(struct sets *sets)
{
    sets->items = cli_realloc(sets->items, (size_t)sets->count + 1, sizeof *sets->items);
    return sets->items[sets->count++] = set_copy(NULL);
}

void sets_free(struct sets *sets)
{
    while (sets->count)
        hwloc_bitmap_free(sets->items[--sets->count]);
    free(sets->items);
    sets->items = NULL;
}

hwloc_topology_t topology_get(void)
{
    static hwloc_topology_t topology;
    if (topology)
        return topology;
    /* hwloc omits the cores that the cgroup forbids. hwloc_topology_restrict() also omits those outside the inherited
     * affinity. */
    hwloc_cpuset_t allowed = set_copy(NULL);
    if (hwloc_topology_init(&topology) != 0 ||
        hwloc_topology_set_icache_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_ALL) != 0 ||
        hwloc_topology_load(topology) != 0 || hwloc_get_cpubind(topology, allowed, HWLOC_CPUBIND_THREAD) != 0 ||
        hwloc_topology_restrict(topology, allowed, 0) != 0)
        cli_fail("hwloc cannot find this host's cores (%m); give -n, and do not bind");
    hwloc_bitmap_free(allowed);
    return topology;
}

hwloc_const_cpuset_t topology_all(void)
{
    return hwloc_topology_get_topology_cpuset(topology_get());
}

static bool has(hwloc_obj_type_t type)
{
    return hwloc_get_nbobjs_by_type(topology_get(), type) > 0;
}

struct sets topology_objects(hwloc_obj_type_t type, hwloc_const_cpuset_t within)
{
    if (!has(type) && (type == HWLOC_OBJ_CORE || type == HWLOC_OBJ_PACKAGE)) /* a virtual machine may hide them */
        type = type == HWLOC_OBJ_CORE ? HWLOC_OBJ_PU : HWLOC_OBJ_MACHINE;
    if (!has(type))
        cli_usage_error("hwloc finds no %s on %s", hwloc_obj_type_string(type), cli_host_name());
    struct sets sets = {0};
    hwloc_cpuset_t left = set_copy(within); /* two kinds of memory are two NUMA nodes with the same processors */
    for (hwloc_obj_t object = NULL; (object = hwloc_get_next_obj_by_type(topology_get(), type, object));) {
        if (hwloc_bitmap_intersects(object->cpuset, left))
            hwloc_bitmap_and(sets_add(&sets), object->cpuset, left);
        hwloc_bitmap_andnot(left, left, object->cpuset);
    }
    hwloc_bitmap_free(left);
    return sets;
}

/* ---- Lists ---- */

struct reader {
    const char *what, *text, *example; /* for messages */
    const char *at;
};

static _Noreturn void refuse(const struct reader *reader)
{
    cli_usage_error("%s '%s' is not like %s", reader->what, reader->text, reader->example);
}

static bool skip(struct reader *reader, char separator)
{
    bool found = *reader->at == separator;
    reader->at += found;
    return found;
}

/* Reads "*" or ranges with commas, and adds those of the objects in `within`, by hwloc's logical order. */
static void read_objects(struct reader *reader, hwloc_obj_type_t type, hwloc_const_cpuset_t within, struct sets *chosen)
{
    struct sets objects = topology_objects(type, within);
    do {
        int first = 0, last = objects.count - 1;
        if (!skip(reader, '*') && !policy_read_range(&reader->at, &first, &last))
            refuse(reader);
        if (last >= objects.count)
            cli_usage_error("%s '%s' names %s %d, but on %s the job may use only 0 to %d", reader->what, reader->text,
                            type == HWLOC_OBJ_PACKAGE ? "package"
                            : type == HWLOC_OBJ_CORE  ? "core"
                                                      : "hardware thread",
                            last, cli_host_name(), objects.count - 1);
        for (int i = first; objects.items && i <= last; i++)
            hwloc_bitmap_copy(sets_add(chosen), objects.items[i]);
    } while (skip(reader, ','));
    sets_free(&objects);
}

/* Reads ranges of the kernel's numbers, with `separator` between them. */
static void read_processors(struct reader *reader, char separator, hwloc_cpuset_t set)
{
    do {
        int first, last;
        if (!policy_read_range(&reader->at, &first, &last))
            refuse(reader);
        for (int i = first; i <= last; i++)
            if (!hwloc_bitmap_isset(topology_all(), (unsigned)i))
                cli_usage_error("%s '%s' names processor %d, which the job may not use on %s", reader->what,
                                reader->text, i, cli_host_name());
        hwloc_bitmap_set_range(set, (unsigned)first, last);
    } while (skip(reader, separator));
}

struct sets topology_parse_cpus(const char *text, hwloc_obj_type_t cpu)
{
    struct reader reader = {"the list of CPUs", text, "0,2-5", text};
    struct sets sets = {0};
    read_objects(&reader, cpu, topology_all(), &sets);
    if (*reader.at)
        refuse(&reader);
    return sets;
}

struct sets topology_parse_processors(const char *text)
{
    struct sets sets = {0};
    if (!text) {
        for (int i = -1; (i = hwloc_bitmap_next(topology_all(), i)) >= 0;)
            hwloc_bitmap_only(sets_add(&sets), (unsigned)i);
        return sets;
    }
    struct reader reader = {"the list after user:", text, "0+2,1,4-7x2", text};
    do {
        hwloc_cpuset_t set = sets_add(&sets);
        read_processors(&reader, '+', set);
        int copies = 1;
        if (skip(&reader, 'x') && (!policy_read_range(&reader.at, &(int){0}, &copies) || !copies))
            refuse(&reader);
        while (--copies && sets.count < TUTTI_MAX_HOST_RANKS)
            hwloc_bitmap_copy(sets_add(&sets), set);
    } while (skip(&reader, ','));
    if (*reader.at)
        refuse(&reader);
    return sets;
}

/* Reads `fields` lists with colons between them. Each list counts inside every object that the one before it chose. */
static void read_path(struct reader *reader, const hwloc_obj_type_t *types, int fields, hwloc_const_cpuset_t within,
                      hwloc_cpuset_t set)
{
    struct sets chosen = {0};
    read_objects(reader, *types, within, &chosen);
    if (fields > 1 && !skip(reader, ':'))
        refuse(reader);
    const char *inner = reader->at;
    for (int i = 0; i < chosen.count; i++) {
        reader->at = inner;
        if (fields > 1)
            read_path(reader, types + 1, fields - 1, chosen.items[i], set);
        else
            hwloc_bitmap_or(set, set, chosen.items[i]);
    }
    sets_free(&chosen);
}

static void read_logical_slot(struct reader *reader, hwloc_obj_type_t cpu, hwloc_cpuset_t set)
{
    static const hwloc_obj_type_t path[] = {HWLOC_OBJ_PACKAGE, HWLOC_OBJ_CORE, HWLOC_OBJ_PU};
    int fields = 1;
    for (const char *at = reader->at; *at && *at != ';'; at++)
        fields += *at == ':';
    if (fields > (int)CLI_COUNT(path))
        refuse(reader);
    const hwloc_obj_type_t in_package[] = {HWLOC_OBJ_PACKAGE, cpu};
    read_path(reader, fields == 1 ? &cpu : fields == 2 ? in_package : path, fields, topology_all(), set);
}

/* Adds the other hardware threads of each core that has one in the set. */
static void widen_to_cores(hwloc_cpuset_t set)
{
    struct sets cores = topology_objects(HWLOC_OBJ_CORE, topology_all());
    for (int i = 0; i < cores.count; i++)
        if (hwloc_bitmap_intersects(set, cores.items[i]))
            hwloc_bitmap_or(set, set, cores.items[i]);
    sets_free(&cores);
}

hwloc_cpuset_t topology_parse_slot(const char *text, const struct policy *policy)
{
    struct reader reader = {"the slot", text, "2, 0-3, 1:0-2 or 0:*;1:0", text};
    hwloc_cpuset_t set = set_copy(NULL);
    do {
        if (policy->slots_are_physical)
            read_processors(&reader, ',', set);
        else
            read_logical_slot(&reader, policy->counts_threads ? HWLOC_OBJ_PU : HWLOC_OBJ_CORE, set);
    } while (skip(&reader, ';'));
    if (*reader.at)
        refuse(&reader);
    if (policy->slots_are_physical && !policy->counts_threads)
        widen_to_cores(set);
    return set;
}

/* ---- Words ---- */

static char *describe_numbers(const char *noun, hwloc_const_bitmap_t numbers)
{
    char *list;
    if (hwloc_bitmap_list_asprintf(&list, numbers) < 0)
        cli_fail("out of memory");
    char *text = cli_format("%s%s %s", noun, hwloc_bitmap_weight(numbers) > 1 ? "s" : "", list);
    free(list);
    return text;
}

static char *describe_objects(const char *noun, hwloc_obj_type_t type, hwloc_const_cpuset_t set)
{
    struct sets objects = topology_objects(type, topology_all());
    hwloc_bitmap_t numbers = set_copy(NULL);
    for (int i = 0; i < objects.count; i++)
        if (hwloc_bitmap_intersects(objects.items[i], set))
            hwloc_bitmap_set(numbers, (unsigned)i);
    char *text = describe_numbers(noun, numbers);
    hwloc_bitmap_free(numbers);
    sets_free(&objects);
    return text;
}

char *topology_describe(hwloc_const_cpuset_t set)
{
    char *parts[] = {describe_objects("package", HWLOC_OBJ_PACKAGE, set), describe_objects("core", HWLOC_OBJ_CORE, set),
                     describe_numbers("processor", set)};
    char *text = cli_format("%s, %s, %s", parts[0], parts[1], parts[2]);
    for (size_t i = 0; i < CLI_COUNT(parts); i++)
        free(parts[i]);
    return text;
}
