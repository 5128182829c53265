/* A claim is an abstract Unix socket, which the kernel drops when its process ends. A variable would not do: setenv()
 * is not safe among threads, and Python passes children the copy of the environment that it made at its start. */
#include "boot/claim.h"

#include "base/wait.h"
#include "boot/daemon.h"
#include "boot/process.h"

#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { ANY_PROCESS = 0 };

static int claim = -1;
static bool is_lasting;

static socklen_t address_of(uint64_t key, pid_t holder, struct sockaddr_un *address)
{
    return unix_address(hash_mix(hash_mix(key, geteuid()), (uint64_t)holder), address);
}

/* A forked child may outlive the rank, whose replacement must then find no claim. */
static void drop_claim(void)
{
    if (claim >= 0)
        close(claim);
    claim = -1;
}

static __attribute__((constructor)) void drop_claim_in_forks(void)
{
    pthread_atfork(NULL, NULL, drop_claim);
}

void claim_take(uint64_t key, bool is_unique, bool lasts_until_exit)
{
    struct sockaddr_un address;
    if (claim >= 0 || (claim = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)) < 0)
        return;
    is_lasting = lasts_until_exit;
    if (bind(claim, (void *)&address, address_of(key, is_unique ? ANY_PROCESS : getpid(), &address)) != 0 ||
        shutdown(claim, SHUT_RD) != 0)
        drop_claim();
}

void claim_release(void)
{
    if (!is_lasting)
        drop_claim();
}

static bool is_held(int probe, uint64_t key, pid_t holder)
{
    struct sockaddr_un address;
    return connect(probe, (void *)&address, address_of(key, holder, &address)) == 0;
}

/* Above a launcher's daemon, the same variables are those of an outer job. */
bool claim_is_taken(uint64_t key)
{
    int probe = claim < 0 ? socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0) : -1;
    if (probe < 0)
        return false;
    bool is_taken = is_held(probe, key, ANY_PROCESS);
    for (pid_t pid = getppid(); !is_taken && pid && !daemon_is_named(pid); pid = process_parent(pid))
        is_taken = is_held(probe, key, pid);
    close(probe);
    return is_taken;
}
