/* An engine is one process's end of all communication, and owns all of its state. A program has one, process_engine. A
 * test may run many in one process, where each is a process of its own to the others. */
#ifndef BASE_ENGINE_H
#define BASE_ENGINE_H

#include "base/arena.h"
#include "base/lock.h"
#include "base/loop.h"
#include "base/settings.h"

#include <pthread.h>

struct peer;

struct machine {
    size_t core_cache_bytes;   /* the largest cache that a core has to itself */
    size_t shared_cache_bytes; /* the last-level cache */
    double cpu_quota;          /* cores' worth of time that the cgroup allows; infinity if it sets no limit */
};

enum { GPUS_MAX = 16, PCI_ADDRESS_BYTES = 20 };

/* The GPUs that this process works on, by which its NICs are ranked; see links_add_gpu(). */
struct gpus {
    int count;
    bool are_attached;                           /* if not, they have only been the current device of a thread */
    char addresses[GPUS_MAX][PCI_ADDRESS_BYTES]; /* as in /sys/bus/pci/devices */
};

struct engine { /* NOLINT(clang-analyzer-optin.performance.Padding): its fields are grouped by owner */
    /* Guards the whole engine, unless a field says otherwise. No wait, reduction, long copy, user's callback, dlopen()
     * or write to a file runs under it. docs/architecture.md lists the exceptions. */
    struct lock lock;

    /* Constant while the engine runs. */
    struct arena *arena; /* the header of `view` */
    struct arena_view *view;
    struct peer_info *self;
    struct machine machine;
    bool only_observes; /* another library's job; see src/comm/observer */

    /* The state of the layers above, each opaque outside its folder. */
    struct boot *boot;
    struct links *links;
    struct shm_pool *shm_pool;
    struct diag *diag;

    /* How threads wait; see wait.h. These need no lock. */
    atomic_bool is_oversubscribed; /* ranks outnumber their cores, so a spin would take the awaited rank's core */
    atomic_bool has_sockets;       /* LOOP_DATA has sockets to poll */
    atomic_bool takes_datagrams;   /* see wakeup_accept_datagrams() */
    atomic_bool has_caller;        /* set by callers as they poll, so that the service thread does not */
    atomic_int sleeping_callers;
    _Atomic double blocked_since; /* see engine_note_blocked(); 0 if no caller is */
    _Atomic double pinged_at;     /* when a control message, a rail's probe or its reply was last sent */
    double (*_Atomic before_sleep)(struct engine *engine); /* arms the NICs, and returns how long the sleep may last */
    struct descriptor wake_socket;

    /* Owned by src/comm. */
    struct list comms, queued, with_events; /* communicators: all, those with collectives, and those with events */
    struct list creations;
    tutti_request *spare_requests; /* for messages, which would otherwise take the pool's lock too */
    size_t spare_count;
    struct receipt *receipts; /* see comm/receipt.h; NULL until the first */
    uint64_t last_receipt;    /* survives a restart of the engine */
    atomic_int queued_count;
    int queue_drivers;
    unsigned queue_rounds;
    bool has_peer_events, has_peer_losses;
    pthread_t service_thread;
    _Atomic uint8_t service_turns; /* a coarse clock, which ticks at least ten times a second while there is work */
    bool has_new_work, ticks_fast, must_stop;
    pthread_mutex_t task_lock; /* guards `tasks`; held during steps, so that a step's own tests start no other step */
    struct list tasks;
    atomic_int task_count, serving_count; /* incomplete tasks; and those from tutti_task_serve() */
    pthread_mutex_t life_lock;            /* guards `users` and `is_running`; taken before `lock` */
    int users;
    bool is_running;

    struct {                  /* owned by src/device */
        pthread_mutex_t lock; /* guards all but `ipc_groups`; taken before an IPC group's lock and the engine's */
        struct list contexts, retired, ipc_groups;
        int batches; /* batches that are being enqueued */
    } devices;
    struct gpus gpus;          /* they survive a restart of the engine */
    struct list regions;       /* from tutti_register(); they survive a restart of the engine */
    void *region_tree;         /* the same by address, so that tutti_deregister() can refuse a stale handle */
    double ended_counters[16]; /* src/diag's, of communicators and links that are gone; they survive a restart */
    struct heap heap;
    struct arena_allocator allocator;
    struct loop loop;
    struct settings settings; /* read at each start */
};

#define ENGINE_INITIALIZER(name)                                                   \
    {                                                                              \
        .task_lock = PTHREAD_MUTEX_INITIALIZER, .tasks = LIST_EMPTY((name).tasks), \
        .life_lock = PTHREAD_MUTEX_INITIALIZER, .comms = LIST_EMPTY((name).comms), \
        .regions = LIST_EMPTY((name).regions)                                      \
    }

static inline bool note_lock(bool holds)
{
#ifndef NDEBUG
    holds_engine_lock = holds;
#endif
    return holds;
}

static ALWAYS_INLINE void engine_lock(struct engine *engine)
{
    assert(!holds_engine_lock);
    lock_acquire(&engine->lock);
    note_lock(true);
}

static ALWAYS_INLINE bool engine_try_lock(struct engine *engine)
{
    return lock_try(&engine->lock) && note_lock(true);
}

static ALWAYS_INLINE void engine_unlock(struct engine *engine)
{
    assert(holds_engine_lock);
    note_lock(false);
    lock_release(&engine->lock);
}

/* Wakes the threads that sleep on `wakeup`. Call it after changing anything that they may wait for. */
static inline void wakeup_signal(struct engine *engine, struct wakeup *wakeup)
{
    fence(); /* pairs with waiter_arm(): either the sleeper sees the change, or this thread sees the wakeup armed */
    if (unlikely(wakeup_is_armed(wakeup)))
        wakeup_sleepers(engine, wakeup);
}

static inline void engine_wake(struct engine *engine)
{
    wakeup_signal(engine, &engine->arena->wakeup);
}

/* The same for the lock's holder, which needs no fence: waiter_arm() passes through the lock. */
static inline void engine_wake_locked(struct engine *engine)
{
    assert(holds_engine_lock);
    if (unlikely(wakeup_is_armed(&engine->arena->wakeup)))
        wakeup_sleepers(engine, &engine->arena->wakeup);
}

/* Set by a thread of Tutti's that waits as the program's do, but must run none of the program's code. */
extern THREAD_LOCAL bool is_library_thread;

/* The kernel's id of this thread. It takes a system call. */
int thread_id(void);

/* Starts a thread that takes none of the program's signals. */
tutti_status thread_start(pthread_t *thread, void *(*run)(void *context), void *context, const char *name);

#endif
