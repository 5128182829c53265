/* Runs rounds of collectives and of messages, on communicators that come and go. */
#include "properties.h"

#include <getopt.h>
#include <malloc.h>

static const char usage[] =
    "usage: properties [OPTION...]    under a launcher, or alone\n"
    "  --seed=N\n"
    "  --calls=N       how many collectives; 3332 go through every kind, type and operator\n"
    "  --from=ROUND    skip the calls of earlier rounds, to get to a failure sooner\n"
    "  --max-bytes=N\n"
    "  --threads=N     N ranks in this process, one a thread\n"
    "  --one-thread=N  N ranks, all driven by one thread\n"
    "  --shared        take most buffers from tutti_mem_alloc()\n"
    "  --accuracy      in place of all that, compare sums of 8- and 16-bit floats with one host's\n"
    "  --any-order     allow any order of reduction; rank 0 prints a digest of the results that show it\n";

struct options options = {.seed = 1, .max_bytes = 4 * MIB};
static size_t total_calls = 200;
static int first_round;

void complete(uint64_t *random, tutti_request *request)
{
    tutti_status status = TUTTI_PENDING;
    size_t means = draw(random, 4);
    for (int tries = 0; means == 0 && status == TUTTI_PENDING && tries < 100; tries++)
        status = tutti_test(request);
    while (status == TUTTI_PENDING)
        status = means == 1 ? tutti_wait_for(request, 1e-3) : tutti_wait(request);
    OK(status);
}

/* ---- Splitting ---- */

static int color_of(const struct team *parent, uint64_t random, int rank)
{
    uint64_t bits = hash(hash(random, parent->id), rank);
    return bits % 8 == 0 ? TUTTI_NO_COLOR : (int)(bits / 8 % (1 + random % 3)) * 1000003;
}

static int key_of(const struct team *parent, uint64_t random, int rank)
{
    return (int)(hash(hash(~random, parent->id), rank) % 5) - 2;
}

/* Where a split must put this rank. */
static struct team split_of(const struct team *parent, uint64_t random)
{
    int color = color_of(parent, random, parent->rank), key = key_of(parent, random, parent->rank);
    struct team team = {.id = hash(hash(parent->id, random), color)};
    for (int rank = 0; rank < parent->size && color != TUTTI_NO_COLOR; rank++)
        if (color_of(parent, random, rank) == color) {
            int its_key = key_of(parent, random, rank);
            team.size++;
            team.rank += its_key < key || (its_key == key && rank < parent->rank);
        }
    return team;
}

/* Replaces a team with a split or dup of any, itself included. */
static void replace_team(struct driver *driver, uint64_t random)
{
    size_t place = 1 + draw(&random, TEAMS - 1), source = draw(&random, 2) ? 0 : draw(&random, TEAMS);
    bool dup = draw(&random, 3) == 0, grouped = draw(&random, 2);
    bool requests = !grouped && (draw(&random, 2) || driver->rank_count > 1);
    struct team *made = allocate(driver->rank_count, sizeof *made);
    tutti_request **pending = allocate(driver->rank_count, sizeof *pending);
    set_context("--seed=%llu round %d: %s", (unsigned long long)options.seed, driver->round, dup ? "dup" : "split");

    if (grouped)
        OK(tutti_group_start());
    for (int i = 0; i < driver->rank_count; i++) {
        const struct team *parent = &driver->teams[i][source];
        tutti_request **request = requests ? &pending[i] : NULL;
        if (parent->comm && dup) {
            made[i] = (struct team){NULL, parent->rank, parent->size, hash(parent->id, random)};
            OK(tutti_comm_dup(parent->comm, &made[i].comm, request));
        } else if (parent->comm) {
            made[i] = split_of(parent, random);
            OK(tutti_comm_split(parent->comm, color_of(parent, random, parent->rank),
                                key_of(parent, random, parent->rank), &made[i].comm, request));
        }
    }
    if (grouped)
        OK(tutti_group_end(NULL));
    for (int i = 0; i < driver->rank_count; i++)
        OK(tutti_wait(pending[i]));
    for (int i = 0; i < driver->rank_count; i++) {
        if (made[i].size)
            CHECK(tutti_comm_rank(made[i].comm) == made[i].rank && tutti_comm_size(made[i].comm) == made[i].size);
        else
            CHECK(!made[i].comm);
        OK(tutti_comm_destroy(driver->teams[i][place].comm));
        driver->teams[i][place] = made[i];
    }
    free(made);
    free(pending);
}

/* ---- Driving ---- */

static void drive(tutti_comm **worlds, int count)
{
    struct driver driver = {.rank_count = count, .teams = allocate(count, sizeof *driver.teams)};
    for (int i = 0; i < count; i++)
        driver.teams[i][0] =
            (struct team){worlds[i], tutti_comm_rank(worlds[i]), tutti_comm_size(worlds[i]), hash(options.seed, 0)};
    in_program_thread = true;
    for (size_t number = 0; number < total_calls; driver.round++) {
        uint64_t random = hash(hash(options.seed, 1), driver.round);
        if (driver.round < TEAMS || draw(&random, 8) == 0)
            replace_team(&driver, hash(random, 1));
        int calls = 1 + (int)draw(&random, draw(&random, 32) ? 4 : 64);
        if (driver.round >= first_round)
            run_collectives(&driver, hash(random, 2), number, calls);
        if (driver.round >= first_round && draw(&random, 8) == 0)
            run_messages(&driver, hash(random, 3));
        number += calls;
    }
    if (options.any_order && driver.teams[0][0].rank == 0)
        printf("%016llx\n", (unsigned long long)driver.digest);
    for (int i = 0; i < count; i++)
        for (int team = 1; team < TEAMS; team++)
            OK(tutti_comm_destroy(driver.teams[i][team].comm));
    free(driver.teams);
}

static void drive_one(tutti_comm *world)
{
    drive(&world, 1);
}

static void drive_all(int ranks)
{
    tutti_comm *worlds[ranks];
    OK(tutti_comm_init_all(worlds, ranks));
    drive(worlds, ranks);
    for (int rank = 0; rank < ranks; rank++)
        OK(tutti_comm_destroy(worlds[rank]));
}

int main(int argc, char **argv)
{
    static const struct option known[] = {
        {"seed", required_argument, NULL, 's'},    {"calls", required_argument, NULL, 'c'},
        {"from", required_argument, NULL, 'f'},    {"max-bytes", required_argument, NULL, 'm'},
        {"threads", required_argument, NULL, 't'}, {"one-thread", required_argument, NULL, 'o'},
        {"any-order", no_argument, NULL, 'a'},     {"shared", no_argument, NULL, 'h'},
        {"accuracy", no_argument, NULL, 'r'},      {0},
    };
    int threads = 0, together = 0;
    void (*body)(tutti_comm * world) = drive_one;
    for (int option; (option = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        uint64_t value = optarg ? strtoull(optarg, NULL, 0) : 0;
        switch (option) {
        case 's': options.seed = value; break;
        case 'c': total_calls = value; break;
        case 'f': first_round = (int)value; break;
        case 'm': options.max_bytes = value | 1; break;
        case 't': threads = (int)value; break;
        case 'o': together = (int)value; break;
        case 'h': options.shared = true; break;
        case 'a': options.any_order = true; break;
        case 'r': body = check_accuracy; break;
        default: fputs(usage, stderr); return 2;
        }
    }
    /* Without these, page faults in fresh buffers take most of the time. */
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 256 << 20);
    if (together)
        drive_all(together);
    else
        run_ranks(threads, body);
    return 0;
}
