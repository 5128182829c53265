/* `dynamic ROLE [ARGUMENT...]` plays one part in a spawn or a connection. It is built for each binary interface. */
#include "../engine/harness.h"

#include <mpi.h>

#include <mpi-ext.h>
#include <signal.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

/* clang-format off */
#define ROLES(X) \
    X(parent) X(child) X(grandparent) X(cousin) X(refusals) X(server) X(client) X(impatient) X(joiner) X(spawn) \
    X(survivor) X(replacement)
/* clang-format on */

static char *self, **arguments;
static int rank, size;

/* Each has a meaning to some launcher, or to the encoding that gets it past them. */
static char *odd_arguments[] = {"child", ":", "", "a b", "-n", "x=%41\ny", "+", "\xc3\xa9\xff", NULL};

static int rank_in(MPI_Comm comm)
{
    int result;
    MPI_Comm_rank(comm, &result);
    return result;
}

static int size_of(MPI_Comm comm)
{
    int result;
    MPI_Comm_size(comm, &result);
    return result;
}

static MPI_Info info_of(const char *key, const char *value)
{
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, key, value);
    return info;
}

static void check_error(int code, int wanted, const char *words)
{
    char text[MPI_MAX_ERROR_STRING];
    int its_class;
    MPI_Error_string(code, text, &(int){0});
    MPI_Error_class(code, &its_class);
    if (its_class != wanted || !strstr(text, words))
        fail("'%s' is not error %d with '%s'", text, wanted, words);
}

static void check_sum_of_ranks(MPI_Comm comm, int summed)
{
    enum { COUNT = 100000 };
    int *own = allocate(COUNT, sizeof(int)), *sum = allocate(COUNT, sizeof(int));
    for (int i = 0; i < COUNT; i++)
        own[i] = rank_in(comm) + i;
    MPI_Allreduce(own, sum, COUNT, MPI_INT, MPI_SUM, comm);
    for (int i = 0; i < COUNT; i++)
        CHECK(sum[i] == summed * (summed - 1) / 2 + summed * i);
    free(own);
    free(sum);
}

/* The two sides number each other's processes differently, which nothing here may show. */
static void check_groups(MPI_Comm merged, MPI_Comm inter, bool is_high)
{
    MPI_Group all, local, remote, reversed, both;
    int last = size_of(merged) - 1, first = 0, found, comparison;
    MPI_Comm_group(merged, &all);
    MPI_Comm_group(inter, &local);
    MPI_Comm_remote_group(inter, &remote);
    MPI_Group_translate_ranks(remote, 1, &first, all, &found);
    CHECK(found == (is_high ? 0 : size_of(inter)));
    MPI_Group_union(is_high ? remote : local, is_high ? local : remote, &both);
    MPI_Group_compare(both, all, &comparison);
    CHECK(comparison == MPI_IDENT);

    MPI_Comm backward[2];
    MPI_Group_range_incl(all, 1, (int[][3]){{last, 0, -1}}, &reversed);
    MPI_Comm_create(merged, reversed, &backward[0]);
    MPI_Comm_create_group(merged, reversed, 5, &backward[1]);
    for (size_t i = 0; i < LENGTH(backward); i++) {
        CHECK(rank_in(backward[i]) == last - rank_in(merged));
        check_sum_of_ranks(backward[i], last + 1);
        MPI_Comm_free(&backward[i]);
    }
    for (MPI_Group *group = (MPI_Group[]){all, local, remote, reversed, both}, *end = group + 5; group < end; group++)
        MPI_Group_free(group);
}

static void check_split_by_job(MPI_Comm merged)
{
    MPI_Comm own_job;
    MPI_Group all, world, both;
    MPI_Info info = info_of("mpi_pset_name", "mpi://WORLD");
    int expected;
    MPI_Comm_split_type(merged, MPI_COMM_TYPE_RESOURCE_GUIDED, 0, info, &own_job);
    MPI_Comm_group(merged, &all);
    MPI_Comm_group(WORLD, &world);
    MPI_Group_intersection(all, world, &both);
    MPI_Group_size(both, &expected);
    CHECK(size_of(own_job) == expected);
    MPI_Group_free(&all);
    MPI_Group_free(&world);
    MPI_Group_free(&both);
    MPI_Comm_free(&own_job);
    MPI_Info_free(&info);
}

static void check_window(MPI_Comm merged)
{
    MPI_Win window;
    int *cell, own = rank_in(merged), count = size_of(merged);
    MPI_Win_allocate(sizeof *cell, sizeof *cell, MPI_INFO_NULL, merged, &cell, &window);
    MPI_Win_fence(0, window);
    MPI_Put(&own, 1, MPI_INT, (own + 1) % count, 0, 1, MPI_INT, window);
    MPI_Win_fence(0, window);
    CHECK(*cell == (own + count - 1) % count);
    MPI_Win_free(&window);
}

/* Both sides call this, one of them with `is_high`. */
static void use_and_disconnect(MPI_Comm *inter, bool is_high)
{
    MPI_Comm merged, firsts;
    int remote_size;
    MPI_Comm_remote_size(*inter, &remote_size);
    check_sum_of_ranks(*inter, remote_size);
    MPI_Comm_split(*inter, rank_in(*inter) ? MPI_UNDEFINED : 0, 0, &firsts);
    if (firsts != MPI_COMM_NULL) {
        int own = is_high, theirs;
        MPI_Sendrecv(&own, 1, MPI_INT, 0, 0, &theirs, 1, MPI_INT, MPI_ANY_SOURCE, 0, firsts, MPI_STATUS_IGNORE);
        CHECK(theirs == !is_high);
        MPI_Comm_free(&firsts);
    }
    MPI_Intercomm_merge(*inter, is_high, &merged);
    CHECK(rank_in(merged) == rank_in(*inter) + (is_high ? remote_size : 0));
    check_groups(merged, *inter, is_high);
    check_split_by_job(merged);
    check_window(merged);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(inter);
    CHECK(*inter == MPI_COMM_NULL);
}

/* ---- Spawning ---- */

/* parent [HOSTS] */
static void play_parent(void)
{
    MPI_Comm children;
    MPI_Comm_get_parent(&children);
    CHECK(children == MPI_COMM_NULL);
    MPI_Info infos[] = {info_of("wdir", "/"), info_of("env", "FIRST=1 2\nSECOND=")};
    MPI_Info_set(infos[1], "soft", "1:7:2, 0");
    for (size_t i = 0; *arguments && i < LENGTH(infos); i++)
        MPI_Info_set(infos[i], "host", *arguments);
    char port[MPI_MAX_PORT_NAME] = "a port";
    if (rank == 0)
        MPI_Publish_name("the parents' service", MPI_INFO_NULL, port);

    int codes[5] = {-1, -1, -1, -1, -1}, root = size - 1;
    if (rank == root)
        MPI_Comm_spawn_multiple(2, (char *[]){self, self}, (char **[]){odd_arguments, odd_arguments}, (int[]){2, 2},
                                infos, root, WORLD, &children, codes);
    else
        MPI_Comm_spawn_multiple(-1, NULL, NULL, NULL, NULL, root, WORLD, &children, codes);
    CHECK(!codes[0] && !codes[1] && !codes[2] && codes[3] == MPI_ERR_SPAWN && codes[4] == -1);
    use_and_disconnect(&children, false);
    for (size_t i = 0; i < LENGTH(infos); i++)
        MPI_Info_free(&infos[i]);
}

static void play_child(void)
{
    for (int i = 0; odd_arguments[i] || arguments[i - 1]; i++)
        CHECK(odd_arguments[i] && arguments[i - 1] && strcmp(odd_arguments[i], arguments[i - 1]) == 0);
    char text[MPI_MAX_PORT_NAME], folder[4096];
    int *appnum, flag;
    MPI_Comm_get_attr(WORLD, MPI_APPNUM, &appnum, &flag);
    CHECK(size == 3 && flag && *appnum == rank / 2);
    CHECK(getcwd(folder, sizeof folder) && (strcmp(folder, "/") == 0) == (rank < 2));
    const char *first = getenv("FIRST");
    CHECK(rank < 2 ? !first : first && strcmp(first, "1 2") == 0 && getenv("SECOND"));
    MPI_Lookup_name("the parents' service", MPI_INFO_NULL, text);
    CHECK(strcmp(text, "a port") == 0);

    MPI_Comm parent, again;
    MPI_Comm_get_parent(&parent);
    MPI_Comm_get_parent(&again);
    MPI_Comm_get_name(parent, text, &flag);
    CHECK(parent == again && strcmp(text, "MPI_COMM_PARENT") == 0);
    use_and_disconnect(&parent, true);
    MPI_Comm_get_parent(&parent);
    CHECK(parent == MPI_COMM_NULL);
    gethostname(text, sizeof text);
    printf("child %d on %s\n", rank, text);
}

/* Two spawned jobs, which share no communicator, are joined through their parents. One then spawns in its turn. */
static void play_grandparent(void)
{
    MPI_Comm first, second, merged, inter;
    MPI_Comm_spawn(self, (char *[]){"cousin", "first", NULL}, 2, MPI_INFO_NULL, 0, WORLD, &first, MPI_ERRCODES_IGNORE);
    MPI_Comm_spawn(self, (char *[]){"cousin", "second", NULL}, 1, MPI_INFO_NULL, 0, WORLD, &second,
                   MPI_ERRCODES_IGNORE);
    MPI_Intercomm_merge(first, false, &merged);
    MPI_Intercomm_create(merged, 0, second, 0, 7, &inter);
    use_and_disconnect(&inter, false);
}

static void play_cousin(void)
{
    MPI_Comm parent, merged, inter;
    MPI_Comm_get_parent(&parent);
    bool is_first = strcmp(*arguments, "first") == 0;
    if (is_first)
        MPI_Intercomm_merge(parent, true, &merged);
    MPI_Intercomm_create(is_first ? merged : WORLD, 0, is_first ? MPI_COMM_NULL : parent, 0, 7, &inter);
    use_and_disconnect(&inter, !is_first);
    if (is_first)
        return;
    MPI_Comm_spawn(self, (char *[]){"replacement", NULL}, 1, MPI_INFO_NULL, 0, WORLD, &inter, MPI_ERRCODES_IGNORE);
    use_and_disconnect(&inter, false);
}

static void check_refusal(const char *command, const char *key, const char *value, int wanted, const char *words)
{
    MPI_Comm children;
    MPI_Info info = info_of(key, value);
    int codes[2] = {0};
    check_error(MPI_Comm_spawn(command, MPI_ARGV_NULL, 2, info, 0, WORLD, &children, codes), wanted, words);
    CHECK(codes[0] == MPI_ERR_SPAWN && codes[1] == MPI_ERR_SPAWN);
    MPI_Info_free(&info);
}

static void play_refusals(void)
{
    MPI_Comm comm;
    char port[MPI_MAX_PORT_NAME], found[MPI_MAX_PORT_NAME];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    check_refusal("no-such-program", "unknown", "key", MPI_ERR_SPAWN, "cannot run 'no-such-program'");
    check_refusal("true", "wdir", "/no/such/folder", MPI_ERR_SPAWN, "cannot enter the folder '/no/such/folder'");
    check_refusal("true", "soft", "1:x", MPI_ERR_INFO_VALUE, "soft is '1:x'");
    check_refusal("true", "soft", "3:9", MPI_ERR_SPAWN, "allow no process");
    check_refusal("true", "unknown", "key", MPI_ERR_SPAWN, "'true' ended with status 0 before");
    check_refusal("false", "unknown", "key", MPI_ERR_SPAWN, "'false' ended with status 1 before");
    check_error(MPI_Comm_accept("", MPI_INFO_NULL, size, WORLD, &comm), MPI_ERR_ROOT, "root is");
    check_error(MPI_Comm_connect("host:27", MPI_INFO_NULL, 0, WORLD, &comm), MPI_ERR_PORT, "\"host:27\" is not");
    check_error(MPI_Comm_join(-1, &comm), MPI_ERR_ARG, "fd -1");

    MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Info info = info_of("timeout", "0.05");
    check_error(MPI_Comm_accept(port, info, 0, WORLD, &comm), MPI_ERR_PORT, "no client has connected");
    MPI_Info_free(&info);
    check_error(MPI_Lookup_name("nobody's", MPI_INFO_NULL, found), MPI_ERR_NAME, "'nobody's' is not published");
    check_error(MPI_Unpublish_name("nobody's", MPI_INFO_NULL, port), MPI_ERR_SERVICE, "is not published");
    CHECK(MPI_Close_port(port) == MPI_SUCCESS);
    check_error(MPI_Close_port(port), MPI_ERR_PORT, "has been closed");
    check_error(MPI_Comm_connect(port, MPI_INFO_NULL, 0, WORLD, &comm), MPI_ERR_PORT, "has closed it");
    port[strlen(port) - 1] = '\0';
    check_error(MPI_Comm_connect(port, MPI_INFO_NULL, 0, WORLD, &comm), MPI_ERR_PORT, "cut short");
    check_sum_of_ranks(WORLD, size);
}

/* spawn WHAT COMMAND...: starts two processes, and then goes on to "sleep", "disconnect" or "finalize". */
static void play_spawn(void)
{
    MPI_Comm children;
    MPI_Comm_spawn(arguments[1], arguments + 2, 2, MPI_INFO_NULL, 0, WORLD, &children, MPI_ERRCODES_IGNORE);
    printf("spawned by %d\n", getpid());
    fflush(stdout);
    if (strcmp(*arguments, "sleep") == 0) {
        MPI_Send(NULL, 0, MPI_INT, 1, 0, children); /* by which a child can know that this rank is out of the spawn */
        sleep(600);
    }
    if (strcmp(*arguments, "disconnect") == 0)
        MPI_Comm_disconnect(&children);
}

static void play_replacement(void)
{
    MPI_Comm parent;
    MPI_Comm_get_parent(&parent);
    use_and_disconnect(&parent, true);
    puts("replaced");
}

static void play_survivor(void)
{
    MPI_Comm rest, inter;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank == 1)
        raise(SIGKILL);
    check_error(MPI_Barrier(WORLD), MPIX_ERR_PROC_FAILED, "rank 1");
    CHECK(MPIX_Comm_shrink(WORLD, &rest) == MPI_SUCCESS);
    MPI_Comm_set_errhandler(rest, MPI_ERRORS_ARE_FATAL);
    MPI_Comm_spawn(self, (char *[]){"replacement", NULL}, 1, MPI_INFO_NULL, 0, rest, &inter, MPI_ERRCODES_IGNORE);
    use_and_disconnect(&inter, false);
}

/* ---- Connecting ---- */

/* server CLIENTS: prints its port's name, and waits for a line before it accepts anybody. */
static void play_server(void)
{
    char port[MPI_MAX_PORT_NAME] = "";
    if (rank == 0) {
        MPI_Open_port(MPI_INFO_NULL, port);
        MPI_Publish_name("ocean", MPI_INFO_NULL, port);
        puts(port);
        fflush(stdout);
        CHECK(getchar() == '\n');
    }
    for (long left = strtol(*arguments, NULL, 10); left > 0; left--) {
        MPI_Comm client;
        MPI_Comm_accept(rank ? NULL : port, MPI_INFO_NULL, 0, WORLD, &client);
        use_and_disconnect(&client, false);
    }
}

/* client [PORT] */
static void play_client(void)
{
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm server;
    if (!*arguments)
        MPI_Lookup_name("ocean", MPI_INFO_NULL, port);
    MPI_Comm_connect(*arguments ? *arguments : port, MPI_INFO_NULL, size - 1, WORLD, &server);
    use_and_disconnect(&server, true);
}

static void play_impatient(void)
{
    MPI_Comm server;
    MPI_Comm_connect(*arguments, info_of("timeout", " 1 "), 0, WORLD, &server);
}

/* joiner FD SIDE: the socket is as good afterwards as before. */
static void play_joiner(void)
{
    MPI_Comm other;
    int fd = (int)strtol(*arguments, NULL, 10);
    char side = *arguments[1], theirs;
    MPI_Comm_join(fd, &other);
    CHECK(write(fd, &side, 1) == 1 && read(fd, &theirs, 1) == 1 && theirs == '0' + '1' - side);
    use_and_disconnect(&other, side == '1');
}

int main(int argc, char **argv)
{
#define ROLE(name) {#name, play_##name},
    static const struct role {
        const char *name;
        void (*play)(void);
    } roles[] = {ROLES(ROLE)}, *role = roles;
    CHECK(argc > 1);
    while (strcmp(role->name, argv[1]) != 0)
        CHECK(++role < roles + LENGTH(roles));
    self = argv[0];
    arguments = argv + 2;
    MPI_Init(&argc, &argv);
    rank = rank_in(WORLD);
    size = size_of(WORLD);
    set_context("%s, rank %d of %d", role->name, rank, size);
    role->play();
    return MPI_Finalize();
}
