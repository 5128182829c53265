#include "checks.h"

int rank, size;
static uint32_t common_state, own_state;

uint32_t mix(uint32_t a, uint32_t b)
{
    uint64_t word = ((uint64_t)a << 32 | b) + 0x9e3779b97f4a7c15U;
    word = (word ^ word >> 31) * 0xbf58476d1ce4e5b9U;
    word = (word ^ word >> 29) * 0x94d049bb133111ebU;
    return (uint32_t)(word >> 32);
}

int draw_common(int limit)
{
    return (int)(mix(common_state++, 0) % (unsigned)limit);
}

int draw_own(int limit)
{
    return (int)(mix(own_state++, 1) % (unsigned)limit);
}

void check_error(int code, int wanted, const char *words)
{
    char text[MPI_MAX_ERROR_STRING];
    int its_class;
    MPI_Error_string(code, text, &(int){0});
    MPI_Error_class(code, &its_class);
    if (its_class != wanted || !strstr(text, words))
        fail("'%s' is not error %d with '%s'", text, wanted, words);
}

int main(int argc, char **argv)
{
#define PROPERTY(name) {#name, check_##name, true},
#define SCENARIO(name) {#name, check_##name, false},
    static const struct check {
        const char *name;
        void (*run)(void);
        bool is_property;
    } checks[] = {PROPERTIES(PROPERTY) SCENARIOS(SCENARIO)}, *check = checks;
    CHECK(argc > 1);
    while (strcmp(check->name, argv[1]) != 0)
        CHECK(++check < checks + LENGTH(checks));
    unsigned seed = argc > 2 ? (unsigned)strtoul(argv[2], NULL, 10) : 1;
    unsigned rounds = argc > 3 && check->is_property ? (unsigned)strtoul(argv[3], NULL, 10) : 1;

    if (check->run == check_sessions) /* first with no MPI_Init, and then beside it */
        check_sessions();
    if (check->run == check_tool)
        tool_before_init();

    /* The face takes shorter paths for a program with one thread. */
    int provided, required = strstr(check->name, "threads") || seed % 2 == 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
    MPI_Init_thread(&argc, &argv, required, &provided);
    CHECK(provided >= required);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    for (unsigned round = 0; round < rounds; round++) {
        set_context("%s, seed %u, round %u, rank %d of %d", check->name, seed, round, rank, size);
        common_state = mix(seed, round);
        own_state = mix(common_state, (uint32_t)rank);
        check->run();
    }
    int error = MPI_Finalize();
    if (check->run == check_tool)
        tool_after_finalize();
    return error;
}
