#include "scenarios.h"

#define RANK_ROW(name) {#name, scenario_##name, NULL},
#define PROCESS_ROW(name) {#name, NULL, scenario_##name},
static const struct scenario {
    const char *name;
    void (*rank)(tutti_comm *world);
    void (*process)(void);
} scenarios[] = {RANK_SCENARIOS(RANK_ROW) PROCESS_SCENARIOS(PROCESS_ROW)};

const char *scenario_argument = "";

int main(int argc, char **argv)
{
    static const char option[] = "--threads=";
    char **words = argv + 1, **end = argv + argc;
    int threads = 0;
    if (words < end && !strncmp(*words, option, strlen(option)))
        threads = (int)strtol(*words++ + strlen(option), NULL, 10);
    for (const struct scenario *scenario = scenarios; scenario < scenarios + LENGTH(scenarios); scenario++)
        if (words < end && !strcmp(*words, scenario->name)) {
            scenario_argument = words + 1 < end ? words[1] : "";
            if (scenario->rank)
                run_ranks(threads, scenario->rank);
            else
                scenario->process();
            return 0;
        }
    fputs("usage: scenarios [--threads=N] NAME [ARGUMENT]\n", stderr);
    return 2;
}
