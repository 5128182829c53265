/* All that a process can learn about its host. Nothing of the real one shows, so a seed repeats on any machine. */
#include "host.h"

#include "chance.h"
#include "process.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdio.h>
#include <time.h>

enum { SUBNET = 10 << 24, SUBNET_MASK = ~0xffff };

static struct {
    double uptime; /* when the run began */
    uint16_t next_port;
    bool has_new_kernel;
} hosts[MAX_HOSTS];

void hosts_init(int count)
{
    for (int host = 0; host < count; host++) {
        hosts[host].uptime = pick(100, 100000);
        hosts[host].next_port = (uint16_t)pick(1024, 2048);
        hosts[host].has_new_kernel = one_in(2);
    }
}

uint32_t host_ip(int host)
{
    return SUBNET + 1U + (uint32_t)host;
}

int host_at(uint32_t ip, int own_host)
{
    return (ip & (uint32_t)SUBNET_MASK) == SUBNET ? (int)(ip - host_ip(0)) : own_host;
}

uint16_t host_take_port(int host)
{
    if (hosts[host].next_port == UINT16_MAX)
        hosts[host].next_port = 4096; /* past the listeners */
    return hosts[host].next_port++;
}

bool host_has_new_kernel(int host)
{
    return hosts[host].has_new_kernel;
}

uid_t host_user(void)
{
    return 1000;
}

/* ---- The library's calls ---- */

int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
    int64_t nanoseconds = (int64_t)((hosts[this_thread->process->host].uptime + world_time) * 1e9);
    *now = (struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000};
    return 0;
}

pid_t __wrap_getpid(void)
{
    return this_thread->process->pid;
}

uid_t __wrap_geteuid(void)
{
    return host_user();
}

int __wrap_gethostname(char *name, size_t capacity)
{
    snprintf(name, capacity, "h%d", this_thread->process->host);
    return 0;
}

/* The library is done with the list before its next system call. */
int __wrap_getifaddrs(struct ifaddrs **list)
{
    static struct sockaddr_in address, mask;
    static struct ifaddrs interface = {NULL, "eth0", IFF_UP | IFF_RUNNING, (void *)&address, (void *)&mask};
    address = (struct sockaddr_in){AF_INET, 0, {htonl(host_ip(this_thread->process->host))}};
    mask = (struct sockaddr_in){AF_INET, 0, {htonl((uint32_t)SUBNET_MASK)}};
    *list = &interface;
    return 0;
}

void __wrap_freeifaddrs(struct ifaddrs *list)
{
}

void __wrap_randombytes_buf(void *buffer, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        ((unsigned char *)buffer)[i] = (unsigned char)chance_word();
}

/* A host has no files, and so no topology either. The library must bear that in a sandbox too. */

FILE *__wrap_fopen(const char *path, const char *mode)
{
    errno = ENOENT;
    return NULL;
}

int __wrap_access(const char *path, int mode)
{
    return system_error(ENOENT);
}

int __wrap_hwloc_topology_init(void *topology)
{
    return system_error(ENOENT);
}

int __wrap_hwloc_linux_read_path_as_cpumask(const char *path, void *set)
{
    return system_error(ENOENT);
}
