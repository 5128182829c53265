/* Intrusive circular lists. A node that is on no list points to itself. */
#ifndef BASE_LIST_H
#define BASE_LIST_H

#include <stdbool.h>
#include <stddef.h>

struct list {
    struct list *next, *previous;
};

#define LIST_EMPTY(name) \
    {                    \
        &(name), &(name) \
    }
#define container_of(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

/* Declares `item` as each `type` on the list in turn. The body may remove that item, but no other. */
/* NOLINTBEGIN(bugprone-macro-parentheses): its arguments are a type and names */
#define list_for_each(type, item, head, member)                               \
    for (type *item = container_of((head)->next, type, member), *item##_next; \
         (void *)((char *)item + offsetof(type, member)) != (head) &&         \
         (item##_next = container_of(item->member.next, type, member), true); \
         item = item##_next)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline void list_init(struct list *list)
{
    list->next = list->previous = list;
}

#define LISTS_INIT(...)                                                               \
    for (struct list **each_ = (struct list *[]){__VA_ARGS__, NULL}; *each_; each_++) \
    list_init(*each_)

static inline bool list_is_empty(const struct list *list)
{
    return list->next == list;
}

/* Inserts `node` before `place`. If `place` is the list's head, that is at the end. */
static inline void list_append(struct list *place, struct list *node)
{
    node->next = place;
    node->previous = place->previous;
    place->previous->next = node;
    place->previous = node;
}

/* Leaves the node's own pointers stale, for a node that is freed or appended next. */
static inline void list_unlink(const struct list *node)
{
    struct list *next = node->next, *previous = node->previous;
    previous->next = next;
    next->previous = previous;
}

static inline void list_remove(struct list *node)
{
    list_unlink(node);
    list_init(node);
}

static inline void list_move(struct list *place, struct list *node)
{
    list_remove(node);
    list_append(place, node);
}

#endif
