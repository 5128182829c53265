/* The table of mailboxes, by id. */
#include "link/peer.h"

#include <stdlib.h>

enum { INDEX_BITS = 20, INDEX_MASK = (1 << INDEX_BITS) - 1 }; /* an id is an index under random bits */

SHORT_PATH struct mailbox *mailbox_find(struct engine *engine, uint64_t id)
{
    struct mailbox *mailbox =
        (id & INDEX_MASK) < engine->links->mailbox_count ? engine->links->mailboxes[id & INDEX_MASK].mailbox : NULL;
    return mailbox && mailbox->id == id ? mailbox : NULL;
}

static bool grow_table(struct links *links)
{
    size_t count = max_size(2 * links->mailbox_count, 16);
    struct mailbox_slot *entries = count <= INDEX_MASK + 1 ? realloc(links->mailboxes, count * sizeof *entries) : NULL;
    if (!entries)
        return false;
    for (links->mailboxes = entries; links->mailbox_count < count; links->mailbox_count++)
        entries[links->mailbox_count] = (struct mailbox_slot){NULL, links->mailbox_count + 1};
    return true;
}

bool mailbox_open(struct engine *engine, struct mailbox *mailbox)
{
    struct links *links = engine->links;
    if (links->first_free_mailbox == links->mailbox_count && !grow_table(links))
        return false;
    struct mailbox_slot *entry = &links->mailboxes[links->first_free_mailbox];
    *mailbox =
        (struct mailbox){engine, .id = (random_word() | 1) << INDEX_BITS | links->first_free_mailbox, .rank = -1};
    LISTS_INIT(&mailbox->posted, &mailbox->unexpected, &mailbox->moving, &mailbox->controls, &mailbox->publications);
    links->first_free_mailbox = entry->next_free;
    entry->mailbox = mailbox;
    return true;
}

void mailbox_remove(const struct mailbox *mailbox)
{
    struct links *links = mailbox->engine->links;
    assert(mailbox_find(mailbox->engine, mailbox->id) == mailbox);
    links->mailboxes[mailbox->id & INDEX_MASK] = (struct mailbox_slot){NULL, links->first_free_mailbox};
    links->first_free_mailbox = mailbox->id & INDEX_MASK;
}
