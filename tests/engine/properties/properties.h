/* The property test. Every choice follows from the seed, so each rank can work out what it must get on its own. */
#ifndef PROPERTIES_H
#define PROPERTIES_H

#include "../harness.h"

struct options {
    uint64_t seed;
    size_t max_bytes;
    bool shared;
    bool builtin_only; /* none of the user's own operators */
    bool any_order;    /* the library may reduce floats in any order, as it may across hosts */
};
extern struct options options;

enum { TEAMS = 4 };

/* A rank's place in one communicator. Team 0 is the world; the others are split from it and from each other. */
struct team {
    tutti_comm *comm; /* NULL if the rank is not in it */
    int rank, size;
    uint64_t id; /* the same on its ranks, and on no others */
};

/* The ranks that one thread drives: one, or all of them. With more than one, it must not block on any. */
struct driver {
    int rank_count;
    struct team (*teams)[TEAMS];
    int round;
    uint64_t digest; /* of the results that depend on the order of reduction */
};

/* ---- data.c ---- */

uint64_t hash(uint64_t a, uint64_t b);
size_t draw(uint64_t *random, size_t bound); /* 0 to bound - 1 */
void shuffle(uint64_t *random, int *order, int count);

/* A number of `unit`-byte items, of about `max_bytes` at most, and most often beside a likely switch of method. */
size_t draw_count(uint64_t *random, size_t unit, int ranks, size_t max_bytes);

/* Data repeats with a prime number of items, so that the reference costs little however long the message is. */
struct pattern {
    unsigned char *bytes;
    size_t length;
};
size_t draw_period(uint64_t *random);
struct pattern pattern_random(uint64_t seed, size_t length);
void pattern_tile(struct pattern pattern, size_t phase, unsigned char *to, size_t bytes);

/* Memory of any alignment between guard bytes, and a twin that holds what it should. */
struct buffer {
    unsigned char *data, *expected;
    size_t before, bytes, after;
};
struct buffer buffer_create(uint64_t *random, size_t bytes);
void buffer_fill(struct buffer *buffer, size_t offset, size_t bytes, struct pattern pattern, size_t phase);
void buffer_check_and_free(struct buffer *buffer, const char *name);

/* ---- reference.c ---- */

enum { OP_PREMUL = TUTTI_OP_COUNT, OP_USER, OP_USER_ORDERED, OP_KINDS };

struct reduction {
    uint64_t seed;
    tutti_type type;
    int op; /* built in, or one of the above */
    int ranks;
    size_t operand_bytes;
    bool exact; /* take inputs that no order of reduction can round */
};

extern _Thread_local bool in_program_thread;

bool type_is_float(tutti_type type);
double float_decode(tutti_type type, uint64_t bits);
uint64_t float_encode(tutti_type type, double value);
const char *reduction_name(const struct reduction *reduction);
tutti_op reduction_make_op(struct reduction *reduction, int rank);
struct pattern reduction_input(const struct reduction *reduction, int rank, size_t length);
struct pattern reduction_result(const struct reduction *reduction, int ranks, size_t length);

/* ---- call.c ---- */

struct call;

struct call *call_prepare(const struct team *team, int round, size_t number, size_t max_bytes);
void call_describe(const struct call *call); /* as the context of a failure */

/* Has the call use a copy, at `to`, of its first or second buffer and the guard bytes. That one's data may be NULL. */
struct buffer *call_relocate(struct call *call, int which, void *to);
void call_start(struct call *call, tutti_request **request);
void call_release_op(struct call *call);

/* Checks and frees it. Returns a digest of the result if the reference cannot give its bits, or else 0. */
uint64_t call_check_and_free(struct call *call);

/* ---- accuracy.c, collectives.c, messages.c, main.c ---- */

void check_accuracy(tutti_comm *world);
void run_collectives(struct driver *driver, uint64_t random, size_t first_number, int calls);
void run_messages(struct driver *driver, uint64_t random);

/* Waits by one of the three means. */
void complete(uint64_t *random, tutti_request *request);

#endif
