/* The tool interface. Its calls need no MPI_Init, run under tool_lock(), and return errors that go to no handler. */
#ifndef TUTTI_MPI_TOOL_H
#define TUTTI_MPI_TOOL_H

#include "face.h"

#pragma GCC visibility push(hidden)

/* The program may pass NULL for any fact about a variable that it does not want. */
#define TELL(pointer, value) ((pointer) ? (void)(*(pointer) = (value)) : (void)0)

/* *length counts the terminator. It is the capacity on entry, and with no buffer or no capacity gets the whole length.
 */
static inline void tell_text(char *buffer, int *length, const char *text)
{
    if (length)
        *length = 1 + (buffer && *length > 0 ? text_copy(buffer, (size_t)*length, text) : (int)strlen(text));
}

/* The first member of a handle or a session. Those of one owner form a list, so that none is followed unchecked. */
struct tool_item {
    struct tool_item *next;
};

/* Returns a zeroed item. */
static inline void *item_add(struct tool_item **list, size_t bytes)
{
    struct tool_item *item = allocate(1, bytes);
    item->next = *list;
    return *list = item;
}

/* The link that points to the item, or the NULL link at the end. */
static inline struct tool_item **item_link(struct tool_item **list, const void *item)
{
    while (*list && *list != item)
        list = &(*list)->next;
    return list;
}

/* Returns whether the list had it. */
static inline bool item_free(struct tool_item **list, void *item)
{
    struct tool_item **link = item_link(list, item), *found = *link;
    if (!found)
        return false;
    *link = found->next;
    free(found);
    return true;
}

/* ---- cvar.c and pvar.c ---- */

enum { TOOL_NAME_BYTES = 64 };

/* Each returns false past the last variable. */
bool cvar_name(int index, char name[TOOL_NAME_BYTES]);
bool pvar_name(int index, char name[TOOL_NAME_BYTES]);

/* For the first MPI_T_init_thread, and each last MPI_T_finalize. */
void cvars_open(void);
void cvars_close(void);
void pvars_close(void);

#pragma GCC visibility pop

#endif
