/* A rank that joins the world, and takes the steps on its command line. "@R" after a step keeps it to rank R. */
#include "harness.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static tutti_comm *world;

static void join(const char *unused)
{
    (void)unused;
    OK(tutti_comm_destroy(world));
    OK(tutti_comm_init_world(&world));
    set_context("rank %d of %d", tutti_comm_rank(world), tutti_comm_size(world));
}

static void say(const char *word)
{
    printf("rank %d of %d: %s\n", tutti_comm_rank(world), tutti_comm_size(world), word);
    fflush(stdout);
}

static void sum(const char *unused)
{
    (void)unused;
    check_sum(world, 1);
    check_sum(world, 100000);
    say("right");
}

static void await_file(const char *path)
{
    while (access(path, F_OK) != 0)
        sleep_for(0.01);
}

/* These two make a pair out of two worlds, through an id in a file. */
static void pair_up(const tutti_id *id, int rank)
{
    tutti_comm *pair;
    OK(tutti_comm_init(&pair, id, rank, 2, NULL));
    check_sum(pair, 100000);
    OK(tutti_comm_destroy(pair));
    say("paired");
}

static void invite(const char *path)
{
    tutti_id id;
    OK(tutti_id_create(&id));
    FILE *file = fopen(path, "w");
    CHECK(file && fwrite(&id, sizeof id, 1, file) == 1 && fclose(file) == 0);
    say("invites");
    pair_up(&id, 0);
}

static void visit(const char *path)
{
    tutti_id id;
    FILE *file = fopen(path, "r");
    CHECK(file && fread(&id, sizeof id, 1, file) == 1 && fclose(file) == 0);
    pair_up(&id, 1);
}

/* Small, eager and rendezvous messages in turn, until rank 0 sees the file. */
static void sum_until(const char *path)
{
    for (uint8_t done = 0; !done;) {
        for (size_t count = 3; count < 4 * MIB; count *= 30)
            check_sum(world, count);
        done = access(path, F_OK) == 0;
        OK(tutti_broadcast(world, &done, &done, 1, TUTTI_UINT8, 0, NULL));
    }
    say("right");
}

static void sum_registered(const char *unused)
{
    (void)unused;
    tutti_region *region;
    uint32_t *data = allocate(MIB, sizeof *data);
    OK(tutti_register(data, MIB * sizeof *data, &region));
    for (int i = 0; i < 5; i++)
        check_sum_in(world, data, MIB - (size_t)i);
    OK(tutti_deregister(region));
    check_sum_in(world, data, MIB);
    free(data);
}

/* Aborts in the middle of long messages. Nothing may touch their buffers afterward, and the world must go on. */
static void withdraw(const char *unused)
{
    (void)unused;
    const size_t bytes = 32 * MIB;
    int rank = tutti_comm_rank(world), size = tutti_comm_size(world);
    char *out = memset(allocate(bytes, 1), 'o', bytes), *in = allocate(bytes, 1);
    tutti_comm *doomed;
    tutti_request *send, *receive;
    OK(tutti_comm_dup(world, &doomed, NULL));
    check_sum(doomed, 1);
    OK(tutti_recv(doomed, in, bytes, TUTTI_UINT8, (rank + size - 1) % size, 0, NULL, &receive));
    OK(tutti_send(doomed, out, bytes, TUTTI_UINT8, (rank + 1) % size, 0, &send));
    tutti_status status;
    while ((status = tutti_test(receive)) == TUTTI_PENDING && !((volatile char *)in)[MIB])
        continue;
    OK(tutti_barrier(world, NULL));
    OK(tutti_comm_abort(doomed, "on purpose"));
    tutti_wait(send);
    if (status == TUTTI_PENDING)
        tutti_wait(receive);
    CHECK(!memchr(in, 'x', bytes));
    for (size_t i = bytes; i-- > 0;)
        in[i] = out[i] = 'x';
    check_sum(world, MIB);
    CHECK(memcmp(in, out, bytes) == 0);
    tutti_comm_destroy(doomed);
    free(out);
    free(in);
}

/* The child runs the exit handlers. */
static void fork_child(const char *unused)
{
    (void)unused;
    int status;
    pid_t child = fork();
    if (child == 0)
        exit(0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void crash(const char *unused)
{
    (void)unused;
    raise(SIGKILL);
}

static void exit_with(const char *status)
{
    exit((int)strtol(status, NULL, 10));
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*take)(const char *argument);
    } steps[] = {{"join", join},         {"say", say},         {"sum", sum},
                 {"await", await_file},  {"until", sum_until}, {"fork", fork_child},
                 {"crash", crash},       {"exit", exit_with},  {"register", sum_registered},
                 {"withdraw", withdraw}, {"invite", invite},   {"visit", visit}};
    join("");
    for (int i = 1; i < argc; i++) {
        char *rank = argv[i], *argument = strsep(&rank, "@"), *name = strsep(&argument, "=");
        size_t step = 0;
        while (strcmp(steps[step].name, name) != 0)
            CHECK(++step < LENGTH(steps));
        if (!rank || strtol(rank, NULL, 10) == tutti_comm_rank(world))
            steps[step].take(argument ? argument : "");
    }
    OK(tutti_comm_destroy(world));
    return 0;
}
