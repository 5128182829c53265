/* What the files of the schedule test share: all ranks, and the trial that they are running. */
#ifndef SCHEDULE_WORLD_H
#define SCHEDULE_WORLD_H

#include "coll/plan/cost.h"
#include "coll/plan/executor.h"
#include "coll/plan/layout.h"
#include "coll/shm/shm.h"

enum {
    FEW = 16,
    MANY = 4096,
    MOST_POSTED = 15,
    LONGEST_BURST = 1024,
    DISORDERED = 2 * MANY - 1,
    SCALE = 3, /* every rank's scalar */
    UNTOUCHED = 0xa5,
    IN_FLIGHT = 0x5a
};

/* What went into an element. */
struct symbol {
    uint64_t terms;                 /* the sum of a hash of each input, so the same in any order */
    uint64_t first : 13, last : 13; /* the ranks, if they met in order */
    uint64_t bracketing : 16;       /* a hash of how they met; equal ones give equal bits */
    uint64_t passes : 2, divisor : 13;
    uint64_t roundings : 7; /* to the call's own type, on the longest way here; at most 127 */
};

struct rank {
    struct team team;
    struct call call;
    struct symbol *memory[2];
    size_t *arrays;
    tutti_block *blocks;
    const struct call *host_call;
    bool host_done, ended;
    enum step result;
};

/* One rank's sends or receives of one tag that nothing has matched, the oldest first. */
struct posted {
    int16_t count, ranks[MOST_POSTED];
    struct transfer *transfers[MOST_POSTED];
};

enum need { NEED_AVERAGE, NEED_SCALING, NEED_RANK_ORDER, NEED_ONE_PASS, NEEDS };

extern struct trial {
    uint64_t seed;
    enum call_kind kind;
    const struct method *method; /* NULL for the cost model's own choice */
    enum need need;
    bool varied;
    int root, boundary;
    size_t count;
    tutti_type type;
    struct choice choice;
    bool has_bursts;
    bool minds_switches;
    int crossings[SWITCH_LEVELS]; /* pairs of a sender and a receiver under different switches */
    size_t messages;              /* between hosts */
} trial;

extern struct world {
    int size, hosts;
    struct placement placement;
    struct team_member members[MANY];
    int next_on_host[MANY], first_on_host[MANY];
    uint64_t weights[MANY + 1]; /* sums of the ranks' hashes */
    struct rank ranks[MANY];
    struct posted posted[MAX_WINDOW][MANY][2]; /* receives, and sends */
    int switches[SWITCH_LEVELS];
    int tree_depth; /* at most, of a tree that has one edge out of each switch */
    struct list ready, turns[MANY];
    struct layout common_layout;
    uint64_t talked[MANY][MANY / 64];
} world;

extern struct engine shared_engine;
extern uint64_t random_state;

#define REQUIRE(condition) ((condition) ? (void)0 : refute(#condition, __FILE__, __LINE__))

/* ---- world.c ---- */

_Noreturn void refute(const char *claim, const char *file, int line);
uint64_t hash(uint64_t a, uint64_t b);
int draw(int bound);
void wake(int rank, bool is_next);
void make_world(int size, int hosts);

/* ---- arithmetic.c ---- */

uint64_t scale_of(const struct call *call);

/* ---- network.c ---- */

extern int event_count;
void take_events(void);

/* ---- calls.c ---- */

size_t count_between(int from, int to);
size_t lay_out(struct blocks *side, size_t *arrays, int rank, bool sends);
struct call describe_call(void);
void prepare(int number);
void check_input(int rank);
void check_output(int rank);
void check_blocks(int rank);

#endif
