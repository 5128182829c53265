/* How the library treats the program's process: signals, forks, and what it leaves behind. */
#include "scenarios.h"

#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static int count_entries(const char *path)
{
    DIR *folder = opendir(path);
    CHECK(folder);
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static int count_shared_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    int count = 0;
    for (char line[512], access[5]; fgets(line, sizeof line, maps);)
        count += sscanf(line, "%*s %4s", access) == 1 && access[3] == 's';
    fclose(maps);
    return count;
}

/* Opens every connection, and leaves the others time to fall asleep. */
static void use_everything(tutti_comm *world)
{
    int rank = tutti_comm_rank(world);
    uint8_t(*data)[MIB] = allocate(1 + tutti_comm_size(world), sizeof *data);
    if (rank == 0)
        sleep_for(0.05);
    scenario_sum(world);
    OK(tutti_group_start());
    for (int peer = 0; peer < tutti_comm_size(world); peer++) {
        OK(tutti_send(world, data[0], MIB, TUTTI_UINT8, peer, 0, NULL));
        OK(tutti_recv(world, data[1 + peer], MIB, TUTTI_UINT8, peer, 0, NULL, NULL));
    }
    OK(tutti_group_end(NULL));
    scenario_ids(world);
    free(data);
}

static struct signals {
    void (*handlers[NSIG])(int);
    bool blocked[NSIG];
} read_signals(void)
{
    struct signals signals = {0};
    sigset_t mask;
    CHECK(!pthread_sigmask(SIG_BLOCK, NULL, &mask));
    for (int signal = 1; signal < NSIG; signal++) {
        struct sigaction action = {0};
        sigaction(signal, NULL, &action);
        signals.handlers[signal] = action.sa_handler;
        signals.blocked[signal] = sigismember(&mask, signal) == 1;
    }
    return signals;
}

void scenario_signals_untouched(void)
{
    struct signals before = read_signals();
    tutti_comm *world;
    OK(tutti_comm_init_world(&world));
    use_everything(world);
    struct signals after = read_signals();
    for (int signal = 1; signal < NSIG; signal++)
        CHECK(before.handlers[signal] == after.handlers[signal] && before.blocked[signal] == after.blocked[signal]);

    /* If a thread of the library took this signal, it would end the process. */
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGUSR1);
    CHECK(!pthread_sigmask(SIG_BLOCK, &set, NULL) && !kill(getpid(), SIGUSR1));
    check_sum(world, 1);
    CHECK(sigwaitinfo(&set, NULL) == SIGUSR1);
    OK(tutti_comm_destroy(world));
}

static volatile sig_atomic_t interruptions;

static void note_interruption(int signal)
{
    interruptions += signal == SIGALRM;
}

void scenario_interrupted(void)
{
    CHECK(!sigaction(SIGALRM, &(struct sigaction){.sa_handler = note_interruption}, NULL)); /* no SA_RESTART */
    CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL));
    run_ranks(0, use_everything);
    run_ranks(0, scenario_time_limits);
    CHECK(interruptions > 100);
}

void scenario_forked_child(void)
{
    int descriptors = count_entries("/proc/self/fd"), status;
    tutti_comm *world;
    OK(tutti_comm_init_world(&world));
    use_everything(world);
    CHECK(count_entries("/proc/self/fd") > descriptors);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        set_context("the child of rank %d", tutti_comm_rank(world));
        CHECK(count_entries("/proc/self/fd") == descriptors);
        exit(0); /* with the library's destructors, which must not harm the parent */
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    use_everything(world);
    OK(tutti_comm_destroy(world));
}

static void ignore_fact(const tutti_fact *fact, void *context)
{
    (void)fact, (void)context;
}

static void *describe(void *is_done)
{
    OK(tutti_describe(ignore_fact, NULL));
    atomic_store((atomic_bool *)is_done, true);
    return NULL;
}

/* While a fabric library loads, the signal handlers and the environment are its own. */
void scenario_fork_in_describe(void)
{
    struct signals before = read_signals();
    atomic_bool is_done = false;
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, describe, &is_done));
    while (!is_done) {
        int status;
        pid_t child = fork();
        if (child == 0)
            _exit(read_signals().handlers[SIGSEGV] != before.handlers[SIGSEGV] || getenv("FI_OFI_RXM_USE_SRX"));
        CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
    }
    CHECK(!pthread_join(thread, NULL));
}

void scenario_no_leaks(void)
{
    int descriptors = count_entries("/proc/self/fd"), threads = count_entries("/proc/self/task");
    int mappings = count_shared_mappings();
    for (int round = 0; round < 3; round++) {
        run_ranks(0, use_everything);
        CHECK(count_entries("/proc/self/fd") == descriptors);
        CHECK(count_shared_mappings() == mappings);
        /* A joined thread stays in /proc for a moment. */
        for (double deadline = now() + 5; count_entries("/proc/self/task") != threads; sleep_for(1e-3))
            CHECK(now() < deadline);
    }
}
