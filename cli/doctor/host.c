/* The checks of `tutti doctor` that need no other rank. */
#include "doctor.h"

#include <errno.h>
#include <glob.h>
#include <math.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SPARE_DESCRIPTORS = 64 };

struct host_info {
    json_t *facts, *notes;
    json_t *addresses; /* {interface: the note on its best address} */
};

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static void collect(const tutti_fact *fact, void *context)
{
    static const char *const may_differ[] = {"TUTTI_HOSTID", "TUTTI_SWITCH", "TUTTI_DEBUG_FILE",
                                             "TUTTI_TRACE",  "compiler",     "available"};
    struct host_info *info = context;
    if (starts_with(fact->name, "address ") &&
        (starts_with(fact->note, "advertised") || !json_object_get(info->addresses, fact->value)))
        json_object_set_new(info->addresses, fact->value, cli_json_string(fact->note));
    json_object_set_new(info->notes, fact->name, cli_json_string(fact->note));
    for (size_t i = 0; i < CLI_COUNT(may_differ); i++)
        if (strcmp(fact->name, may_differ[i]) == 0)
            return;
    if (strcmp(fact->section, "topology") != 0 || strcmp(fact->name, "CPU quota") == 0)
        json_object_set_new(info->facts, strcmp(fact->name, "chosen") == 0 ? "kernels" : fact->name,
                            cli_json_string(fact->value));
}

static double limit_of(int resource)
{
    struct rlimit limit;
    return getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY ? INFINITY : (double)limit.rlim_cur;
}

static void check_memory_limits(json_t *findings)
{
    glob_t adapters;
    if (glob("/sys/class/infiniband/*", 0, NULL, &adapters) == 0 && limit_of(RLIMIT_MEMLOCK) != INFINITY)
        add_finding(findings, LEVEL_WARNING, "limits", "Run `ulimit -l unlimited` before the job.",
                    "this host has an RDMA adapter, but a process may lock only %.0f KiB",
                    limit_of(RLIMIT_MEMLOCK) / 1024);
    globfree(&adapters);
    if (limit_of(RLIMIT_AS) != INFINITY)
        add_finding(findings, LEVEL_WARNING, "limits",
                    "Run `ulimit -v unlimited` if a job fails to map memory: a rank maps what it reads of others'.",
                    "a process may have only %.0f MiB of address space", limit_of(RLIMIT_AS) / (1 << 20));
    if (limit_of(RLIMIT_FSIZE) != INFINITY)
        add_finding(findings, LEVEL_WARNING, "limits",
                    "Run `ulimit -f unlimited`: the kernel counts shared memory as a file.",
                    "a file may have only %.0f MiB", limit_of(RLIMIT_FSIZE) / (1 << 20));
}

/* A child reads this process, which Yama forbids as it does between ranks. Like a rank, this process first allows it.
 * Returns an errno, or 0. */
static int try_single_copy(void)
{
    static char word = 1;
    int status = 0;
    prctl(PR_SET_PTRACER, (unsigned long)getpid(), 0, 0, 0);
    pid_t reader = fork();
    if (reader == 0) {
        struct iovec part = {&word, 1};
        _exit(process_vm_readv(getppid(), &part, 1, &part, 1, 0) == 1 ? 0 : errno);
    }
    return reader < 0 || waitpid(reader, &status, 0) < 0 ? errno : WIFEXITED(status) ? WEXITSTATUS(status) : ENOSYS;
}

static void check_single_copy(json_t *findings)
{
    int error = try_single_copy();
    if (!error)
        add_finding(findings, LEVEL_OK, "single copy", "", "ranks may read each other's memory");
    else
        add_finding(
            findings, LEVEL_OK, "single copy",
            "Tutti copies twice instead, which may slow exchanges of long messages. To allow it, set the sysctl "
            "kernel.yama.ptrace_scope to 1, or give the container CAP_SYS_PTRACE.",
            "ranks may not read each other's memory: %s", strerror(error));
}

static void check_interfaces(json_t *findings, struct host_info *info)
{
    int socket_fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    for (void *at = json_object_iter(info->addresses); at; at = json_object_iter_next(info->addresses, at)) {
        if (!starts_with(json_string_value(json_object_iter_value(at)), "advertised"))
            continue;
        struct ifreq request = {0};
        snprintf(request.ifr_name, sizeof request.ifr_name, "%s", json_object_iter_key(at));
        ioctl(socket_fd, SIOCGIFMTU, &request);
        add_finding(findings, LEVEL_OK, "interface", "", "%s is advertised to other hosts, with MTU %d",
                    request.ifr_name, request.ifr_mtu);
        if (!json_object_get(info->facts, "MTU"))
            json_object_set_new(info->facts, "MTU", json_sprintf("%d", request.ifr_mtu));
    }
    close(socket_fd);
    if (!json_object_get(info->facts, "MTU"))
        add_finding(
            findings, LEVEL_WARNING, "interface",
            "A job on one host needs none. For more, see TUTTI_SOCKET_IFNAME, and the addresses in `tutti info`.",
            "no interface can be advertised to other hosts");
}

/* "12.4" is 1204. */
static long parse_version(const char *version)
{
    char *rest;
    long major = strtol(version, &rest, 10);
    return 100 * major + (*rest ? strtol(rest + 1, NULL, 10) : 0);
}

/* Machine code runs on any driver of its toolkit's major version, but PTX only on one that is as new. */
static void check_cuda(json_t *findings, const struct host_info *info)
{
    static const char oldest[] = "12.0";
    const char *driver = cli_json_text(info->facts, "cuda driver"),
               *toolkit = cli_json_text(info->facts, "cuda toolkit");
    if (!*driver)
        return;
    const char *needed = parse_version(toolkit) > parse_version(oldest) ? toolkit : oldest;
    bool is_too_old = parse_version(driver) < parse_version(oldest);
    char *advice = cli_format("Install a driver for CUDA %s or later%s.", needed,
                              is_too_old ? "" : ", or build Tutti with a toolkit that is no newer than the driver");
    if (is_too_old)
        add_finding(findings, LEVEL_PROBLEM, "CUDA", advice, "the driver is for CUDA %s, and Tutti needs %s", driver,
                    needed);
    else if (parse_version(driver) < parse_version(toolkit))
        add_finding(findings,
                    parse_version(driver) / 100 < parse_version(toolkit) / 100 ? LEVEL_PROBLEM : LEVEL_WARNING, "CUDA",
                    advice, "the driver is for CUDA %s, but the kernels were built with %s", driver, toolkit);
    else if (strcmp(cli_json_text(info->facts, "cuda"), "on") != 0)
        add_finding(
            findings, LEVEL_WARNING, "CUDA", "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or set TUTTI_DEVICE=host.",
            "the driver is for CUDA %s, but no GPU can be used: %s", driver, cli_json_text(info->notes, "cuda"));
    else
        add_finding(findings, LEVEL_OK, "CUDA", "", "the driver is for CUDA %s", driver);
    free(advice);
}

bool check_host(json_t *findings, json_t *facts, json_t *nics)
{
    struct host_info info = {facts, json_object(), json_object()};
    bool is_valid = tutti_describe(collect, &info) == TUTTI_OK;
    if (is_valid)
        add_finding(findings, LEVEL_OK, "settings", "", "all are valid, for Tutti %s", tutti_version());
    else
        add_finding(findings, LEVEL_PROBLEM, "settings", "`tutti info` explains each one.", "%s", tutti_last_error());
    check_memory_limits(findings);
    check_single_copy(findings);
    check_interfaces(findings, &info);
    list_interfaces(nics, info.addresses);
    check_rdma(findings, facts, nics, info.notes);
    check_cuda(findings, &info);
    json_decref(info.notes);
    json_decref(info.addresses);
    return is_valid;
}

static void check_descriptors(json_t *findings, int size)
{
    int needed = size + SPARE_DESCRIPTORS;
    char *advice = cli_format("Run `ulimit -n %d`, or more, before the job.", needed < 1024 ? 1024 : needed);
    if (limit_of(RLIMIT_NOFILE) < needed)
        add_finding(findings, LEVEL_WARNING, "limits", advice,
                    "a process may open %.0f files, but a rank of %d may need %d", limit_of(RLIMIT_NOFILE), size,
                    needed);
    else
        add_finding(findings, LEVEL_OK, "limits", "", "a process may open %.0f files", limit_of(RLIMIT_NOFILE));
    free(advice);
}

void check_job_resources(json_t *findings, const json_t *facts, tutti_comm *world)
{
    int local_ranks = 0, own = tutti_comm_host(world, tutti_comm_rank(world));
    for (int rank = 0; rank < tutti_comm_size(world); rank++)
        local_ranks += tutti_comm_host(world, rank) == own;
    check_descriptors(findings, tutti_comm_size(world));

    const char *quota = json_string_value(json_object_get(facts, "CPU quota"));
    double cores = (double)sysconf(_SC_NPROCESSORS_ONLN), allowed = quota ? strtod(quota, NULL) : 0;
    if (allowed > 0 && local_ranks > ceil(allowed))
        add_finding(findings, LEVEL_WARNING, "cores",
                    "Raise the CPU limit of the container, or start fewer ranks in it.",
                    "%d ranks share a quota of %g cores", local_ranks, allowed);
    else if (local_ranks > cores)
        add_finding(findings, LEVEL_WARNING, "cores",
                    "Start fewer ranks on each host: these take turns, and small calls are slow.",
                    "%d ranks share %g hardware threads", local_ranks, cores);
}
