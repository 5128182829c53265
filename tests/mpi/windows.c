/* Windows of every flavor under every kind of epoch: random datatypes against their models, and then scenarios. */
#include "model.h"

#include <stdatomic.h>

enum flavor { CREATED, CREATED_MAPPABLE, ALLOCATED, SHARED, DYNAMIC, FLAVOR_COUNT };
enum epoch { FENCE, POST, LOCK, LOCK_ALL, EPOCH_COUNT };

struct window {
    MPI_Win win;
    enum flavor flavor;
    unsigned char *memory;
    MPI_Aint starts[64]; /* the displacement of each rank's memory */
};

static bool is_one_host(void)
{
    MPI_Comm host;
    int host_size;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &host_size);
    MPI_Comm_free(&host);
    return host_size == size;
}

static struct window window_create(enum flavor flavor, size_t bytes, int fill)
{
    struct window window = {.flavor = flavor == SHARED && !is_one_host() ? ALLOCATED : flavor};
    if (window.flavor == ALLOCATED || window.flavor == SHARED) {
        (window.flavor == SHARED ? MPI_Win_allocate_shared : MPI_Win_allocate)((MPI_Aint)bytes, 1, MPI_INFO_NULL, WORLD,
                                                                               &window.memory, &window.win);
    } else if (flavor == DYNAMIC) {
        MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window.win);
        MPI_Win_attach(window.win, window.memory = allocate(bytes, 1), (MPI_Aint)bytes);
        MPI_Allgather(&window.memory, 1, MPI_AINT, window.starts, 1, MPI_AINT, WORLD);
    } else {
        MPI_Alloc_mem((MPI_Aint)(bytes + MIB), MPI_INFO_NULL, &window.memory);
        if (flavor == CREATED) {
            MPI_Free_mem(window.memory);
            window.memory = allocate(bytes, 1);
        }
        MPI_Win_create(window.memory, (MPI_Aint)bytes, 1, MPI_INFO_NULL, WORLD, &window.win);
    }
    if (bytes)
        memset(window.memory, fill, bytes);
    MPI_Barrier(WORLD);
    return window;
}

static void window_free(struct window *window)
{
    MPI_Win_free(&window->win);
    if (window->flavor == CREATED_MAPPABLE)
        MPI_Free_mem(window->memory);
    else if (window->flavor == CREATED || window->flavor == DYNAMIC)
        free(window->memory);
}

static void epoch_open(MPI_Win win, enum epoch epoch)
{
    MPI_Group all;
    MPI_Barrier(WORLD);
    MPI_Win_get_group(win, &all);
    if (epoch == FENCE)
        MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
    if (epoch == POST) {
        MPI_Win_post(all, 0, win);
        MPI_Win_start(all, 0, win);
    }
    for (int target = 0; epoch == LOCK && target < size; target++)
        MPI_Win_lock(target % 2 ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE, target, 0, win);
    if (epoch == LOCK_ALL)
        MPI_Win_lock_all(0, win);
    MPI_Group_free(&all);
}

static void epoch_close(MPI_Win win, enum epoch epoch)
{
    if (epoch == FENCE)
        MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    if (epoch == POST) {
        MPI_Win_complete(win);
        MPI_Win_wait(win);
    }
    for (int target = 0; epoch == LOCK && target < size; target++)
        MPI_Win_unlock(target, win);
    if (epoch == LOCK_ALL)
        MPI_Win_unlock_all(win);
    if (epoch >= LOCK)
        MPI_Barrier(WORLD);
}

/* Each rank puts the sample into a slot of its own at one target, and another rank gets it from there. */
static void check_transfers(void)
{
    struct model model;
    struct sample sample = draw_sample(&model, draw_common(3) ? 1000 : 200000);
    struct window window = window_create((enum flavor)draw_common(FLAVOR_COUNT), sample.span + 64, UNTOUCHED);
    int shift = draw_common(size), skip = draw_common(64), target = (rank + shift) % size;
    MPI_Datatype shifted; /* so that its first byte is at the displacement */
    MPI_Type_create_hindexed_block(1, sample.count, (MPI_Aint[]){-sample.low}, sample.type, &shifted);
    MPI_Type_commit(&shifted);
    for (int puts = 1; puts >= 0; puts--, target = (target + 1) % size) {
        enum epoch epoch = (enum epoch)draw_common(EPOCH_COUNT);
        bool is_typed = draw_common(2), has_request = epoch >= LOCK && draw_common(2);
        void *buffer = is_typed ? origin(&sample, puts ? sample.memory : sample.blank)
                       : puts   ? sample.stream
                                : sample.scratch;
        MPI_Request request = MPI_REQUEST_NULL;
        epoch_open(window.win, epoch);
#define ARGUMENTS                                                                              \
    buffer, is_typed ? sample.count : sample.bytes, is_typed ? sample.type : MPI_BYTE, target, \
        window.starts[target] + skip, 1, shifted, window.win
        if (has_request)
            puts ? MPI_Rput(ARGUMENTS, &request) : MPI_Rget(ARGUMENTS, &request);
        else
            puts ? MPI_Put(ARGUMENTS) : MPI_Get(ARGUMENTS);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (!has_request)
            epoch_close(window.win, epoch);
        if (!puts && is_typed)
            check_arrival(&sample, sample.all.count);
        CHECK(puts || is_typed || memcmp(sample.scratch, sample.stream, (size_t)sample.bytes) == 0);
        if (has_request)
            epoch_close(window.win, epoch);
    }
    memcpy(sample.blank, window.memory + skip, sample.span);
    check_arrival(&sample, sample.all.count);
    for (size_t i = 0; i < 64; i++)
        CHECK(window.memory[(int)i < skip ? i : sample.span + i] == UNTOUCHED);
    window_free(&window);
    MPI_Type_free(&shifted);
    sample_free(&sample);
    model_free(&model);
}

/* All ranks update the same scattered elements at once: sums of ints, or the greatest of pairs with a gap in them. */
static void check_updates(void)
{
    struct pair {
        short value;
        int index;
    };
    bool has_pairs = draw_common(2), fetches = draw_common(2);
    int count = 1 + draw_common(draw_common(3) ? 20 : 9000), span = 0, target = draw_common(size);
    int *places = allocate((size_t)count, sizeof *places), *ints = allocate(2 * (size_t)count, sizeof *ints);
    struct pair *pairs = allocate(2 * (size_t)count, sizeof *pairs);
    for (int i = 0, gaps = 1 + draw_common(3); i < count; i++) {
        span = (places[i] = span + draw_common(gaps)) + 1;
        ints[i] = i + 1;
        pairs[i] = (struct pair){(short)((rank + i) % size + 1), rank};
    }
    MPI_Datatype element = has_pairs ? MPI_SHORT_INT : MPI_INT, scattered;
    MPI_Type_create_indexed_block(count, 1, places, element, &scattered);
    MPI_Type_commit(&scattered);
    struct window window = window_create((enum flavor)draw_common(FLAVOR_COUNT), (size_t)span * sizeof *pairs, 0);
    enum epoch epoch = (enum epoch)draw_common(EPOCH_COUNT);
    void *given = has_pairs ? (void *)pairs : ints, *taken = has_pairs ? (void *)(pairs + count) : ints + count;
    MPI_Op op = has_pairs ? MPI_MAXLOC : MPI_SUM;
    epoch_open(window.win, epoch);
    if (fetches)
        MPI_Get_accumulate(given, count, element, taken, count, element, target, window.starts[target], 1, scattered,
                           op, window.win);
    else
        MPI_Accumulate(given, count, element, target, window.starts[target], 1, scattered, op, window.win);
    epoch_close(window.win, epoch);
    for (int place = 0, i = 0; rank == target && place < span; place++) {
        bool is_hit = places[i] == place;
        struct pair pair = ((struct pair *)window.memory)[place];
        if (has_pairs)
            CHECK(pair.value == (is_hit ? size : 0) && pair.index == (is_hit ? size - 1 - i % size : 0));
        else
            CHECK(((int *)window.memory)[place] == (is_hit ? size * (i + 1) : 0));
        i += is_hit;
    }
    /* Each rank saw another of the partial sums. */
    MPI_Allreduce(MPI_IN_PLACE, ints + count, count, MPI_INT, MPI_SUM, WORLD);
    for (int i = 0; fetches && !has_pairs && i < count; i++)
        CHECK(ints[count + i] == (i + 1) * size * (size - 1) / 2);
    window_free(&window);
    MPI_Type_free(&scattered);
    free(places);
    free(ints);
    free(pairs);
}

void check_windows(void)
{
    check_transfers();
    check_updates();
}

/* ---- Scenarios ---- */

enum { TURNS = 60 };

/* Rank 0 reads until rank 2 has read too, which asks only once rank 1 waits to write. */
static void check_readers_pass_a_writer(MPI_Win win)
{
    MPI_Barrier(WORLD);
    if (rank == 0)
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, win);
    MPI_Barrier(WORLD);
    if (rank == 2)
        sleep_for(0.01);
    if (rank == 1 || rank == 2)
        MPI_Win_lock(rank == 1 ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, 0, 0, win);
    if (rank == 0 || rank == 2)
        MPI_Sendrecv(NULL, 0, MPI_INT, 2 - rank, 0, NULL, 0, MPI_INT, 2 - rank, 0, WORLD, MPI_STATUS_IGNORE);
    if (rank <= 2)
        MPI_Win_unlock(0, win);
}

/* Writers add to two counters by plain gets and puts, and readers never find them apart. */
void check_locks(void)
{
    for (enum flavor flavor = 0; flavor < FLAVOR_COUNT; flavor++) {
        struct window window = window_create(flavor, 2 * sizeof(int), 0);
        for (int turn = 0; turn < 2 * TURNS; turn++) {
            int counters[2];
            turn % 4 == 3 ? MPI_Win_lock_all(0, window.win)
                          : MPI_Win_lock(turn % 2 ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE, 0, 0, window.win);
            MPI_Get(counters, 2, MPI_INT, 0, window.starts[0], 2, MPI_INT, window.win);
            MPI_Win_flush_local(0, window.win);
            CHECK(counters[0]++ == counters[1]++);
            for (int i = 0; i < 2 && turn % 2 == 0; i++) {
                MPI_Put(&counters[i], 1, MPI_INT, 0, window.starts[0] + 4L * i, 1, MPI_INT, window.win);
                MPI_Win_flush(0, window.win);
            }
            turn % 4 == 3 ? MPI_Win_unlock_all(window.win) : MPI_Win_unlock(0, window.win);
        }
        MPI_Barrier(WORLD);
        CHECK(rank || *(int *)window.memory == size * TURNS);
        if (size > 2)
            check_readers_pass_a_writer(window.win);
        window_free(&window);
    }
}

void check_atomics(void)
{
    for (enum flavor flavor = 0; flavor < FLAVOR_COUNT; flavor++) {
        struct window window = window_create(flavor, 2 * sizeof(long), 0);
        long tickets = 0, ticket, seen = 0, total = (long)size * TURNS;
        MPI_Win_lock_all(0, window.win);
        for (int turn = 0; turn < TURNS; turn++, tickets += ticket) {
            MPI_Fetch_and_op(&(long){1}, &ticket, MPI_LONG, 0, window.starts[0], MPI_SUM, window.win);
            for (long expected = -1; expected != seen; MPI_Win_flush(0, window.win)) {
                expected = seen;
                MPI_Compare_and_swap(&(long){expected + 1}, &expected, &seen, MPI_LONG, 0, window.starts[0] + 8,
                                     window.win);
            }
        }
        MPI_Allreduce(MPI_IN_PLACE, &tickets, 1, MPI_LONG, MPI_SUM, WORLD);
        MPI_Fetch_and_op(NULL, &seen, MPI_LONG, 0, window.starts[0] + 8, MPI_NO_OP, window.win);
        MPI_Win_unlock_all(window.win);
        CHECK(tickets == total * (total - 1) / 2 && seen == total);
        window_free(&window);
    }
    window_create(ALLOCATED, 8, 0); /* and MPI_Finalize finds it there */
}

/* Rank 0 makes no call until all others have locked its window, changed it and unlocked it many times. */
void check_busy_target(void)
{
    for (enum flavor flavor = 0; flavor < FLAVOR_COUNT; flavor++) {
        struct window window = window_create(flavor, MIB, 0);
        char *block = allocate(MIB, 1);
        for (int turn = 0; rank && turn < 20; turn++) {
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window.win);
            MPI_Put(block, MIB - 4, MPI_BYTE, 0, window.starts[0] + 4, MIB - 4, MPI_BYTE, window.win);
            MPI_Accumulate(&(int){1}, 1, MPI_INT, 0, window.starts[0], 1, MPI_INT, MPI_SUM, window.win);
            MPI_Win_unlock(0, window.win);
        }
        while (rank == 0 && *(atomic_int *)window.memory < 20 * (size - 1))
            sleep_for(1e-3);
        window_free(&window);
        free(block);
    }
}

void check_window_errors(void)
{
    static int data[10000];
    MPI_Aint bytes;
    MPI_Win win;
    char *first, *own;
    int unit, next = (rank + 1) % size;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    check_error(MPI_Win_create(data, rank ? 4 : -4, 1, MPI_INFO_NULL, WORLD, &win), MPI_ERR_SIZE, "size is -4");
    check_error(MPI_Win_create(data, 4, 0, MPI_INFO_NULL, WORLD, &win), MPI_ERR_DISP, "disp_unit is 0");
    int error = MPI_Win_allocate_shared(10, 2, MPI_INFO_NULL, WORLD, &own, &win);
    if (is_one_host()) {
        MPI_Win_shared_query(win, MPI_PROC_NULL, &bytes, &unit, &first);
        CHECK(!error && bytes == 10 && unit == 2 && own == first + 10L * rank);
        MPI_Win_free(&win);
    } else {
        check_error(error, MPI_ERR_RMA_SHARED, "share no memory");
    }

    MPI_Win_create(data, 16, 4, MPI_INFO_NULL, WORLD, &win);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    check_error(MPI_Put(data, 1, MPI_INT, next, 0, 1, MPI_INT, win), MPI_ERR_RMA_SYNC, "no fence, start or lock");
    check_error(MPI_Win_unlock(next, win), MPI_ERR_RMA_SYNC, "has not locked");
    check_error(MPI_Win_lock(77, next, 0, win), MPI_ERR_LOCKTYPE, "lock_type is 77");
    check_error(MPI_Win_attach(win, data, 4), MPI_ERR_RMA_FLAVOR, "dynamic");
    MPI_Win_lock_all(0, win);
    check_error(MPI_Put(data, 2, MPI_INT, next, 3, 2, MPI_INT, win), MPI_ERR_RMA_RANGE, "bytes 12 to 19");
    check_error(MPI_Put(data, 2, MPI_INT, next, 0, 1, MPI_INT, win), MPI_ERR_TRUNCATE, "origin_count");
    check_error(MPI_Get(data, 1, MPI_INT, size, 0, 1, MPI_INT, win), MPI_ERR_RANK, "target_rank");
    check_error(MPI_Accumulate(data, 1, MPI_INT, next, 0, 1, MPI_FLOAT, MPI_SUM, win), MPI_ERR_TYPE, "different");
#ifndef OPEN_MPI /* which allows it */
    check_error(MPI_Accumulate(data, 1, MPI_BYTE, next, 0, 1, MPI_BYTE, MPI_SUM, win), MPI_ERR_OP, "MPI_BYTE");
#endif
    check_error(MPI_Accumulate(data, 0, MPI_BYTE, next, 0, 0, MPI_BYTE, MPI_SUM, win), MPI_SUCCESS, "");
    check_error(MPI_Win_free(&win), MPI_ERR_RMA_SYNC, "still locked");
    CHECK(MPI_Win_unlock_all(win) == MPI_SUCCESS && MPI_Win_free(&win) == MPI_SUCCESS);

    /* Only the target knows what it has attached. It changes nothing, and the origin learns at its flush. */
    struct window window = window_create(DYNAMIC, 8, 1);
    MPI_Win_set_errhandler(window.win, MPI_ERRORS_RETURN);
    check_error(MPI_Win_attach(window.win, window.memory + 4, 1), MPI_ERR_RMA_ATTACH, "overlap");
    MPI_Win_lock_all(0, window.win);
    for (int count = 3; count < (int)LENGTH(data); count *= 50) {
        MPI_Put(data, count, MPI_INT, next, window.starts[next], count, MPI_INT, window.win);
        MPI_Get(data, count, MPI_INT, next, window.starts[next], count, MPI_INT, window.win);
        check_error(MPI_Win_flush(next, window.win), MPI_ERR_RMA_RANGE, "outside the memory");
    }
    CHECK(MPI_Win_unlock_all(window.win) == MPI_SUCCESS);
    MPI_Barrier(WORLD);
    CHECK(window.memory[0] == 1 && data[0] == 0 && MPI_Win_detach(window.win, window.memory) == MPI_SUCCESS);
    window_free(&window);
}
