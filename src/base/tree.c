#include "base/tree.h"

_Static_assert(TUTTI_MAX_RANKS <= 1 << 2 * (TREE_MAX_CHILDREN / (TREE_RADIX - 1)), "the root's children must fit");

/* The first place of [start, end) that is not gone, or `end`. */
static int leader_of(int start, int end, const bool *is_gone)
{
    while (start < end && is_gone && is_gone[start])
        start++;
    return start;
}

struct tree_node tree_node_of(int place, int count, const bool *is_gone)
{
    struct tree_node node = {TREE_NO_PARENT, place + 1};
    for (int span = 1; span < count; span *= TREE_RADIX) { /* `place` leads its block of `span` places */
        int start = place - place % (span * TREE_RADIX), leader = leader_of(start, place, is_gone);
        if (leader < place) {
            node.parent = leader;
            break;
        }
        while (node.end < count && node.end < start + span * TREE_RADIX) {
            int end = node.end + span < count ? node.end + span : count, child = leader_of(node.end, end, is_gone);
            if (child < end)
                node.children[node.child_count++] = child;
            node.end = end;
        }
    }
    return node;
}

int tree_find_neighbour(const struct tree_node *node, int place)
{
    int index = tree_neighbour_count(node) - 1;
    while (index >= 0 && tree_neighbour(node, index) != place)
        index--;
    return index;
}
