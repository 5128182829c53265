/* A rank comes late to broadcasts whose root has sent its part and left. Another thread copies that data out, and ends
 * its copy while the rank is off its core, between a poll and the watchdog's check. No broadcast may fail.
 *
 * The library reads the clock in that gap, so this program's clock_gettime() stands in for the preemption. Run it on
 * two hosts. */
#include "harness.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { BROADCASTS = 28, BYTES = 128 << 10 }; /* eager, yet too long to be copied under the lock */

static _Thread_local bool is_preempted;
static atomic_bool is_unpacking, must_stop;

int clock_gettime(clockid_t clock, struct timespec *time) /* NOLINT(readability-inconsistent-*): glibc's are reserved */
{
    if (is_preempted)
        usleep(3000);
    return (int)syscall(SYS_clock_gettime, clock, time);
}

/* One thread copies at a time, so the rank's own copy waits for this thread. */
static void unpack_slowly(const tutti_packer *packer, size_t offset, const void *data, size_t bytes)
{
    static unsigned calls;
    (void)packer, (void)offset, (void)data, (void)bytes;
    is_unpacking = true;
    usleep(calls++ * 7 % 30 * 1000);
    is_unpacking = false;
}

static void *keep_copying(void *self)
{
    static tutti_packer packer = {.unpack = unpack_slowly};
    while (!must_stop) {
        tutti_request *receive;
        OK(tutti_recv(self, &packer, 1, TUTTI_UINT8 | TUTTI_PACKED_RECV, 0, 0, NULL, &receive));
        OK(tutti_send(self, "", 1, TUTTI_UINT8, 0, 0, NULL));
        OK(tutti_wait(receive));
    }
    return NULL;
}

static void receive_late(tutti_comm **comms, char *data)
{
    tutti_comm *self;
    pthread_t copier;
    OK(tutti_comm_init_all(&self, 1));
    CHECK(!pthread_create(&copier, NULL, keep_copying, self));
    for (int i = 0; i < BROADCASTS; i++) {
        while (!is_unpacking)
            usleep(100);
        is_preempted = true;
        OK(tutti_broadcast(comms[i], NULL, data, BYTES, TUTTI_UINT8, 1, NULL));
        is_preempted = false;
        CHECK(data[0] == i && data[BYTES - 1] == i);
    }
    must_stop = true;
    CHECK(!pthread_join(copier, NULL));
    OK(tutti_comm_destroy(self));
}

int main(void)
{
    static char data[BYTES];
    tutti_comm *world, *comms[BROADCASTS];
    OK(tutti_comm_init_world(&world));
    for (int i = 0; i < BROADCASTS; i++)
        OK(tutti_comm_dup(world, &comms[i], NULL));
    if (tutti_comm_rank(world) == 0) {
        EXPECT(tutti_recv(world, data, 1, TUTTI_UINT8, 1, 0, NULL, NULL), TUTTI_ERR_LOST);
        receive_late(comms, data);
    } else {
        for (int i = 0; i < BROADCASTS; i++)
            OK(tutti_broadcast(comms[i], memset(data, i, BYTES), data, BYTES, TUTTI_UINT8, 1, NULL));
    }
    for (int i = 0; i < BROADCASTS; i++)
        OK(tutti_comm_destroy(comms[i]));
    OK(tutti_comm_destroy(world));
    return 0;
}
