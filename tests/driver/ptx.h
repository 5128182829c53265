/* The stand-in's version of src/device/kernel/ptx.h. Each thread of a kernel is a thread of the process, and each flag
 * is an atomic with the order that the PTX has, so the thread sanitizer judges the kernels' own synchronization.
 *
 * STANDIN_RELAX=FUNCTION takes the fences and barriers out of one function of the kernels, to show that it does. */
#ifndef PTX_H
#define PTX_H

#include "device/kernel/args.h"
#include "kernel/types.h"

#include <stdatomic.h>

#define FUNCTION static
#define NOT_INLINED static __attribute__((noinline))
#define UNROLLED_FOR(i, count) for (int i = 0; i < (count); i++) /* NOLINT(bugprone-macro-parentheses) */

enum access { ACCESS_LOAD, ACCESS_STORE, ACCESS_FLAG, ACCESS_ADD };

/* Checks an access as the hardware would, counts it, and returns the address at which this process can make it. */
void *thread_access(uint64_t address, size_t bytes, size_t alignment, enum access access);

#define LOAD(type, address) \
    (*(const type *)thread_access((uint64_t)(address), sizeof(type), _Alignof(type), ACCESS_LOAD))
#define STORE(type, address, value) \
    (*(type *)thread_access((uint64_t)(address), sizeof(type), _Alignof(type), ACCESS_STORE) = (value))

extern _Thread_local struct thread_place {
    int thread, threads, block, blocks;
} own_place;

#define THREAD own_place.thread
#define THREADS own_place.threads
#define WARP_THREADS 1
#define BLOCK own_place.block
#define BLOCKS own_place.blocks

bool is_relaxed(const char *function);
bool block_vote(bool condition);
void spin_pause(void);
void spin_reset(void);

#define block_sync() (is_relaxed(__func__) ? (void)0 : (void)block_vote(true))
#define block_all(condition) block_vote(condition)
#define fence_system() __sync_synchronize()

#define FLAG_AT(word, access) ((flag *)thread_access((uint64_t)(word), sizeof(flag), sizeof(flag), access))
#define ORDER(order) (is_relaxed(__func__) ? memory_order_relaxed : memory_order_##order)

#define flag_load_relaxed(word) atomic_load_explicit(FLAG_AT(word, ACCESS_FLAG), memory_order_relaxed)
#define flag_load_acquire(word) atomic_load_explicit(FLAG_AT(word, ACCESS_FLAG), ORDER(acquire))
#define flag_store_relaxed(word, value) atomic_store_explicit(FLAG_AT(word, ACCESS_FLAG), value, memory_order_relaxed)
#define flag_store_release(word, value) \
    (spin_reset(), atomic_store_explicit(FLAG_AT(word, ACCESS_FLAG), value, ORDER(release)))

/* Not inlined: GCC 12.2 miscompiles `value + atomic_fetch_add(word, value)` here. */
uint64_t thread_add(flag *word, uint64_t value, memory_order order);
#define flag_fetch_add(word, value) thread_add(FLAG_AT(word, ACCESS_ADD), value, ORDER(acq_rel))

#endif
