/* The biased lock excludes, while other threads keep revoking its bias. */
#include "base/lock.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { OTHERS = 2, VISITS = 20000 };

THREAD_LOCAL bool holds_engine_lock;

static struct lock lock;
static volatile long count; /* an update is lost if two threads hold the lock */
static atomic_int others_left = OTHERS;
static atomic_long revocations;

static void add_one(void)
{
    long before = count;
    for (volatile int i = 0; i < 4; i++)
        continue;
    count = before + 1;
}

static void *visit(void *tries)
{
    for (int i = 0; i < VISITS; i++) {
        for (int polls = 0; polls < 20000 && !load_relaxed(&lock.biased_to); polls++)
            continue;
        revocations += load_relaxed(&lock.biased_to) != 0;
        if (!tries || !lock_try(&lock))
            lock_acquire(&lock);
        add_one();
        lock_release(&lock);
    }
    others_left--;
    return NULL;
}

static void excludes_while_the_bias_comes_and_goes(void **state)
{
    pthread_t threads[OTHERS];
    long own = 0;
    lock_favour(&lock);
    for (int i = 0; i < OTHERS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, visit, i ? state : NULL), 0);
    for (; load_relaxed(&others_left); own++) {
        lock_acquire(&lock);
        add_one();
        lock_release(&lock);
    }
    for (int i = 0; i < OTHERS; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(count, own + (long)OTHERS * VISITS);
    assert_true(revocations > 0 || !lock.favourite);
}

/* As exit() in a signal handler does. */
static void refuses_its_own_holder(void **state)
{
    (void)state;
    struct lock own = {0};
    lock_favour(&own);
    for (int i = 0; i < 5000; i++) {
        lock_acquire(&own);
        if (i % 700 == 0)
            assert_false(lock_try(&own));
        assert_true(lock_is_busy(&own));
        lock_release(&own);
        assert_false(lock_is_busy(&own));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(excludes_while_the_bias_comes_and_goes),
                                       cmocka_unit_test(refuses_its_own_holder)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
