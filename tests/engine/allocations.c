/* Checks that a warmed collective allocates nothing in any thread, by standing in for the C library's allocator. */
#include "harness.h"

#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static atomic_long allocations;

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t nmemb, size_t size);
void *__libc_realloc(void *ptr, size_t size);
void *__libc_memalign(size_t alignment, size_t size);

void *malloc(size_t size)
{
    allocations++;
    return __libc_malloc(size);
}

void *calloc(size_t nmemb, size_t size)
{
    allocations++;
    return __libc_calloc(nmemb, size);
}

void *realloc(void *ptr, size_t size)
{
    allocations++;
    return __libc_realloc(ptr, size);
}

void *aligned_alloc(size_t alignment, size_t size)
{
    allocations++;
    return __libc_memalign(alignment, size);
}

int posix_memalign(void **memptr, size_t alignment, size_t size)
{
    *memptr = aligned_alloc(alignment, size);
    return !*memptr;
}

void *mmap(void *addr, size_t len, int prot, int flags, int fd, off_t offset)
{
    allocations++;
    return (void *)syscall(SYS_mmap, addr, len, prot, flags, fd, offset);
}

static void call_all(tutti_comm *world, uint32_t *send, uint32_t *recv, size_t count)
{
    const tutti_type type = TUTTI_UINT32;
    size_t counts[tutti_comm_size(world)];
    for (int rank = 0; rank < tutti_comm_size(world); rank++)
        counts[rank] = count;
    check_sum_in(world, send, count);
    OK(tutti_broadcast(world, send, recv, count, type, 0, NULL));
    OK(tutti_reduce(world, send, recv, count, type, TUTTI_SUM, 0, NULL));
    OK(tutti_scan(world, send, recv, count, type, TUTTI_SUM, NULL));
    OK(tutti_reduce_scatter(world, send, recv, count, type, TUTTI_SUM, NULL));
    OK(tutti_allgather(world, send, recv, count, type, NULL));
    OK(tutti_gather(world, send, recv, count, type, 0, NULL));
    OK(tutti_scatter(world, send, recv, count, type, 0, NULL));
    OK(tutti_alltoall(world, send, recv, count, type, NULL));
    OK(tutti_alltoallv(world, send, counts, NULL, recv, counts, NULL, type, NULL));
    tutti_request *request;
    OK(tutti_allreduce(world, send, recv, count, type, TUTTI_SUM, &request));
    OK(tutti_wait(request));
    OK(tutti_group_start());
    OK(tutti_allreduce(world, send, recv, count, type, TUTTI_SUM, NULL));
    OK(tutti_barrier(world, NULL));
    OK(tutti_group_end(NULL));
}

/* A rank that has waited for 0.1 s asks the others why, which allocates at both ends. */
static const double long_wait = 0.1, inquiry_seconds = 1;
static double looked_at, inquiry_ends;

static bool may_be_inquiring(void)
{
    double before = looked_at;
    looked_at = now();
    if (looked_at - before >= long_wait)
        inquiry_ends = looked_at + inquiry_seconds;
    return before < inquiry_ends;
}

/* Whether the call allocated nothing. An allocation is excused only if some rank had a long wait. */
static bool try_size(tutti_comm *world, uint32_t *send, uint32_t *recv, size_t count)
{
    enum { ROUNDS = 5 };
    long before = 0, after = 0;
    bool is_disturbed = false;
    for (int round = -ROUNDS; round < ROUNDS; round++) {
        if (round == 0)
            before = allocations;
        call_all(world, send, recv, count);
        after = allocations;
        is_disturbed |= may_be_inquiring();
    }
    int64_t most[] = {after - before, is_disturbed};
    OK(tutti_allreduce(world, most, most, LENGTH(most), TUTTI_INT64, TUTTI_MAX, NULL));
    set_context("%lld allocations in %d rounds of %zu elements", (long long)most[0], ROUNDS, count);
    CHECK(most[0] == 0 || most[1]);
    return most[0] == 0;
}

static void count_allocations(tutti_comm *world)
{
    enum { MOST = 1 << 18, MOST_TRIES = 30 };
    CHECK(allocations > 0); /* so the library's calls do come here */
    size_t room = MOST * tutti_comm_size(world);
    uint32_t *send = allocate(room, sizeof *send), *recv = allocate(room, sizeof *recv);
    for (size_t count = 1; count <= MOST; count *= 8)
        for (int tries = 1; !try_size(world, send, recv, count); tries++)
            CHECK(tries < MOST_TRIES);
    free(send);
    free(recv);
}

int main(void)
{
    looked_at = now();
    run_ranks(0, count_allocations);
    return 0;
}
