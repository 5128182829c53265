/* The table of methods: each is an algorithm for some kinds of call, with its order of reduction and its cost. */
#ifndef COLL_PLAN_METHODS_H
#define COLL_PLAN_METHODS_H

#include "base/settings.h"
#include "coll/plan/algorithms.h"

/* The order of combining that a reduction needs, or a method keeps. Each implies those before it. */
enum order {
    ORDER_ANY,
    ORDER_RANKS,    /* lower ranks on the left */
    ORDER_ONE_PASS, /* all inputs at once, as on one host */
};

/* What one segment costs the busiest of `size` members. Volumes are multiples of the segment. */
struct cost {
    int slices; /* 0 if the method cannot serve that many */
    int rounds, messages, peers;
    double load;     /* through its link, in the busier direction */
    double path;     /* through the links of the longest chain of messages, one after another */
    double worked;   /* reduced or copied */
    double shared;   /* the part of the load that each further member on its host adds to the link */
    double finished; /* the part of the load and the path that carries finished results */
    int burst;       /* in a reduction, how many slices may be on their way to it at once; 0 for one */
};

enum trait {
    TRAIT_PACKS = 1,       /* joins ranks' blocks into one message, so they must be of one size */
    TRAIT_BY_RANK = 2,     /* with no node leaders, takes its members in rank order instead of host by host */
    TRAIT_PIPELINED = 4,   /* has stages that only further segments keep busy */
    TRAIT_CHAINED = 8,     /* reduces an element once on each member, and not a logarithmic number of times */
    TRAIT_FLAT = 16,       /* is of use only where several ranks of a host are members */
    TRAIT_ORDERED = 32,    /* ignores the hosts, so is of use only for ORDER_RANKS */
    TRAIT_AGGREGATES = 64, /* all ranks are members, and the builder itself sends their blocks by way of node leaders */
};

struct method { /* NOLINT(clang-analyzer-optin.performance.Padding): in the order in which a row reads best */
    enum algorithm algorithm;
    const char *title;
    unsigned kinds; /* KIND() of each call that it serves */
    enum order keeps;
    unsigned traits;
    struct cost (*cost)(enum call_kind kind, int size);
    algorithm_builder *builders[2]; /* for even and, if they differ, odd segments */
};

/* The last row has no title. Of two methods that cost the same, the earlier is chosen. */
extern const struct method methods[];

#endif
