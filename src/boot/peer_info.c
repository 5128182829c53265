#include "boot/peer_info.h"

#include "boot/sysfs.h"
#include "boot/topology.h"

#include <limits.h>
#include <math.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

_Static_assert(sizeof(struct peer_info) == 272, "peer info has no padding, and changes only with WIRE_VERSION");

uint64_t random_word(void)
{
    uint64_t word = 0;
    while (!word)
        randombytes_buf(&word, sizeof word);
    return word;
}

uint64_t machine_id(void)
{
    static _Atomic uint64_t id;
    char line[64];
    if (!id)
        id = hash_text(0, read_line("/proc/sys/kernel/random", "boot_id", line, sizeof line));
    return id;
}

uint64_t pid_namespace_id(void)
{
    struct stat file;
    return stat("/proc/self/ns/pid", &file) == 0 ? file.st_ino : 0;
}

/* The lowest CPU quota of a cgroup and its ancestors, in cores, under cgroup v1 or v2. */
static double quota_under(const char *root, const char *group)
{
    char folder[PATH_MAX], line[64], *rest;
    double quota = INFINITY;
    snprintf(folder, sizeof folder, "%s%s", root, group);
    for (; strlen(folder) >= strlen(root); *strrchr(folder, '/') = '\0') {
        long time = strtol(read_line(folder, "cpu.max", line, sizeof line), &rest, 10), period = strtol(rest, NULL, 10);
        if (time <= 0) {
            time = strtol(read_line(folder, "cpu.cfs_quota_us", line, sizeof line), NULL, 10);
            period = strtol(read_line(folder, "cpu.cfs_period_us", line, sizeof line), NULL, 10);
        }
        if (time > 0 && period > 0)
            quota = fmin(quota, (double)time / (double)period);
    }
    return quota;
}

static double cpu_quota(void)
{
    char line[PATH_MAX];
    double quota = INFINITY;
    FILE *groups = fopen("/proc/self/cgroup", "re");
    while (groups && fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = '\0';
        const char *group = strchr(line, '/');
        bool unified = strncmp(line, "0::", 3) == 0;
        if (group && (unified || strstr(line, ":cpu,") || strstr(line, ":cpu:") || strstr(line, ",cpu:")))
            quota = fmin(quota, quota_under(unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu", group));
    }
    if (groups)
        fclose(groups);
    return quota;
}

static struct machine measure_machine(hwloc_topology_t topology)
{
    struct machine machine = {512 << 10, 16 << 20, cpu_quota()}; /* defaults: a sandbox may hide the caches */
    hwloc_obj_t above = topology ? hwloc_get_obj_by_type(topology, HWLOC_OBJ_PU, 0) : NULL;
    for (; above; above = above->parent) {
        if (above->type == HWLOC_OBJ_L2CACHE && above->attr->cache.size)
            machine.core_cache_bytes = above->attr->cache.size;
        if (above->type >= HWLOC_OBJ_L2CACHE && above->type <= HWLOC_OBJ_L3CACHE && above->attr->cache.size)
            machine.shared_cache_bytes = above->attr->cache.size;
    }
    return machine;
}

/* Fills in the CPUs that this process may run on, and returns the first NUMA node that has any of them. */
static unsigned read_binding(hwloc_topology_t topology, uint64_t cpus[CPU_MASK_WORDS])
{
    hwloc_bitmap_t bound = hwloc_bitmap_alloc();
    hwloc_obj_t node = NULL;
    if (topology && bound && hwloc_get_cpubind(topology, bound, HWLOC_CPUBIND_PROCESS) == 0) {
        for (int word = 0; word < hwloc_bitmap_nr_ulongs(bound); word++)
            cpus[word % CPU_MASK_WORDS] |= hwloc_bitmap_to_ith_ulong(bound, (unsigned)word);
        node = hwloc_get_next_obj_covering_cpuset_by_type(topology, bound, HWLOC_OBJ_NUMANODE, NULL);
    } else {
        memset(cpus, 0xff, CPU_MASK_WORDS * sizeof *cpus);
    }
    hwloc_bitmap_free(bound);
    return node ? node->os_index : 0;
}

/* Hashes each prefix of the switch path. If the path is too long, the levels nearest to the host are kept. */
static void read_switches(struct engine *engine, uint32_t switches[SWITCH_PATH_LEVELS])
{
    char path[SETTING_TEXT_BYTES];
    const char *slurm = getenv("SLURM_TOPOLOGY_ADDR");
    if (*engine->settings.switch_path || !slurm || !strchr(slurm, '.'))
        snprintf(path, sizeof path, "%s", engine->settings.switch_path);
    else /* Slurm's path ends in the host's own name */
        snprintf(path, sizeof path, "%.*s", (int)(strrchr(slurm, '.') - slurm), slurm);

    uint64_t hash = 0;
    size_t levels = 0;
    for (char *rest, *name = strtok_r(path, ". ", &rest); name; name = strtok_r(NULL, ". ", &rest)) {
        if (levels == SWITCH_PATH_LEVELS)
            memmove(switches, switches + 1, --levels * sizeof *switches);
        hash = hash_text(hash_mix(hash, '.'), name);
        switches[levels++] = (uint32_t)hash | 1;
    }
}

tutti_status peer_info_init(struct engine *engine)
{
    char host[256] = "";
    if (sodium_init() < 0)
        return fail(TUTTI_ERR_SYSTEM, "libsodium cannot start");
    *engine->self = (struct peer_info){
        .process = random_word(),
        .machine = machine_id(),
        .shm_domain = engine->settings.transports & TRANSPORT_SHM ? hash_text(0, engine->settings.host_id) | 1 : 0,
        .pid = getpid(),
        .pid_namespace = pid_namespace_id(),
        .rates = nic_rates_of_host(&engine->settings),
    };
    gethostname(host, sizeof host - 1);
    text_append(engine->self->host, sizeof engine->self->host, "%s",
                *engine->settings.host_id ? engine->settings.host_id : host);
    read_switches(engine, engine->self->switches);

    hwloc_topology_t topology = engine->only_observes ? NULL : topology_load(); /* hwloc may load GPUs' libraries */
    engine->machine = measure_machine(topology);
    engine->self->core_cache_bytes = (uint32_t)engine->machine.core_cache_bytes;
    engine->self->numa_node = read_binding(topology, engine->self->cpus);
    if (topology && *engine->settings.topology_file &&
        hwloc_topology_export_xml(topology, engine->settings.topology_file, 0) != 0)
        log_line(LOG_WARN, "cannot write the topology to %s: %m", engine->settings.topology_file);
    if (topology)
        hwloc_topology_destroy(topology);
    return addresses_of_host(engine, &engine->self->addresses);
}

bool peer_info_validate(struct peer_info *info)
{
    info->host[sizeof info->host - 1] = '\0';
    text_sanitize(info->host);
    return info->process != 0 && info->addresses.count <= ADDRESSES_MAX;
}

void machine_describe(fact_visitor *visit, void *context)
{
    static const struct {
        const char *name;
        hwloc_obj_type_t type;
    } parts[] = {{"packages", HWLOC_OBJ_PACKAGE},
                 {"NUMA nodes", HWLOC_OBJ_NUMANODE},
                 {"cores", HWLOC_OBJ_CORE},
                 {"hardware threads", HWLOC_OBJ_PU}};
    hwloc_topology_t topology = topology_load();
    for (size_t i = 0; topology && i < COUNT_OF(parts); i++) {
        visit(
            &(tutti_fact){"topology", parts[i].name, TEXT("%d", hwloc_get_nbobjs_by_type(topology, parts[i].type)), ""},
            context);
    }
    struct machine machine = measure_machine(topology);
    visit(&(tutti_fact){"topology", "cache of a core", TEXT("%zu KiB", machine.core_cache_bytes >> 10), ""}, context);
    visit(&(tutti_fact){"topology", "last-level cache", TEXT("%zu KiB", machine.shared_cache_bytes >> 10), ""},
          context);
    visit(&(tutti_fact){"topology", "CPU quota",
                        isinf(machine.cpu_quota) ? "none" : TEXT("%g cores", machine.cpu_quota), ""},
          context);
    if (topology)
        hwloc_topology_destroy(topology);
}
