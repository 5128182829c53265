/* The tree over which a communicator's ranks spread faults and agree. It is a 4-nomial tree that mends itself: an
 * aligned block of 4^k places is led by its first place that is not gone. So a node has at most 3 log4(n) children
 * however many are gone, and an edge lasts as long as both of its ends. */
#ifndef BASE_TREE_H
#define BASE_TREE_H

#include "base/base.h"

enum { TREE_RADIX = 4, TREE_MAX_CHILDREN = 30, TREE_NO_PARENT = -1 };

struct tree_node {
    int parent;
    int end; /* the node's subtree is the places from its own up to this one */
    int child_count;
    int children[TREE_MAX_CHILDREN];
};

/* The node of `place`, among `count` places. `is_gone` may be NULL. */
struct tree_node tree_node_of(int place, int count, const bool *is_gone);

/* A node's neighbours are its children, and then its parent if it has one. */
static inline int tree_neighbour_count(const struct tree_node *node)
{
    return node->child_count + (node->parent != TREE_NO_PARENT);
}

static inline int tree_neighbour(const struct tree_node *node, int index)
{
    return index < node->child_count ? node->children[index] : node->parent;
}

/* The index of `place` among the neighbours, or -1. */
int tree_find_neighbour(const struct tree_node *node, int place);

#endif
