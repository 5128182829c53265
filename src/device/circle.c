/* The memory that ranks of one host share. Device memory is freed once every other process has closed it or died, and
 * the board once they have all stopped looking at it. */
#include "device/device.h"
#include "link/link.h"

#include <stdlib.h>

enum { PAGE_BYTES = 4096 };

size_t board_bytes(int ranks)
{
    size_t needed =
        sizeof(struct board) + (size_t)ranks * TRACKS * sizeof(struct note) + staged_flag_count(ranks) * sizeof(flag);
    size_t bytes = PAGE_BYTES;
    while (bytes < needed)
        bytes *= 2;
    return bytes;
}

static struct circle *create(const struct team *team, uint64_t identity, uint32_t offset)
{
    struct engine *engine = team->engine;
    const struct peer *first = team->members[0].address.peer;
    struct arena *arena = peer_info(first)->process == engine->self->process ? engine->arena : peer_arena(first);
    struct board *board = arena ? arena_at(arena, offset, board_bytes(team->size)) : NULL;
    struct circle *circle = board ? malloc(sizeof *circle) : NULL;
    if (!circle) {
        fail(TUTTI_ERR_MEMORY, board ? "no memory for a device's peers" : "rank 0's shared memory is out of reach");
        return NULL;
    }
    *circle = (struct circle){engine, .identity = identity, .size = team->size, .board = board,
                              .lock = PTHREAD_MUTEX_INITIALIZER};
    for (int rank = 0; rank < team->size; rank++) {
        struct peer *peer = circle->peers[rank] = team->members[rank].address.peer;
        peer_retain(peer);
        circle->locals |= (uint32_t)(peer_info(peer)->process == engine->self->process) << rank;
    }
    list_append(&engine->circles, &circle->in_all);
    return circle;
}

struct circle *circle_join(const struct team *team, uint64_t identity, uint32_t board)
{
    struct circle *found = NULL;
    engine_lock(team->engine);
    list_for_each(struct circle, circle, &team->engine->circles, in_all)
        found = circle->identity == identity && !circle->has_freed ? circle : found;
    if (found || (found = create(team, identity, board)))
        found->stations++;
    engine_unlock(team->engine);
    return found;
}

static void set_states(const struct circle *circle, unsigned state)
{
    for (int rank = 0; rank < circle->size; rank++)
        if (circle->locals >> rank & 1)
            circle->board->states[rank] = state;
}

static bool all_are(const struct circle *circle, unsigned state)
{
    for (int rank = 0; rank < circle->size; rank++)
        if (circle->board->states[rank] < state && peer_state(circle->peers[rank]) == PEER_ALIVE)
            return false;
    return true;
}

void circle_leave(struct circle *circle)
{
    engine_lock(circle->engine);
    if (--circle->stations == 0)
        set_states(circle, RANK_CLOSED);
    engine_unlock(circle->engine);
}

/* Needs the engine's lock. Takes the device memory of one circle that is done with it, and tells whether there was one.
 */
static bool take_unused(struct engine *engine, tutti_device devices[JOB_RANKS], char *staging[JOB_RANKS])
{
    list_for_each(struct circle, circle, &engine->circles, in_all) {
        bool owns_board = circle->locals & 1;
        if (circle->stations || (!circle->has_freed && !all_are(circle, RANK_CLOSED)))
            continue;
        if (!circle->has_freed) {
            for (int rank = 0; rank < JOB_RANKS; rank++) {
                devices[rank] = circle->devices[rank];
                staging[rank] = circle->staging[rank];
            }
            set_states(circle, RANK_GONE);
            return circle->has_freed = true;
        }
        if (owns_board && !all_are(circle, RANK_GONE))
            continue;
        if (owns_board)
            arena_free(engine, circle->board, board_bytes(circle->size));
        for (int rank = 0; rank < circle->size; rank++)
            peer_release(circle->peers[rank]);
        list_remove(&circle->in_all);
        free(circle);
    }
    return false;
}

void circles_sweep(struct engine *engine)
{
    for (bool found = true; found;) {
        tutti_device devices[JOB_RANKS];
        char *staging[JOB_RANKS];
        engine_lock(engine);
        found = take_unused(engine, devices, staging);
        engine_unlock(engine);
        for (int rank = 0; found && rank < JOB_RANKS; rank++)
            if (staging[rank])
                tutti_device_free(devices[rank], staging[rank]);
    }
}

bool circles_linger(struct engine *engine)
{
    list_for_each(struct circle, circle, &engine->circles, in_all)
        if (!circle->stations && !circle->has_freed && !all_are(circle, RANK_CLOSED))
            return true;
    return false;
}

void circles_forget(struct engine *engine)
{
    list_for_each(struct circle, circle, &engine->circles, in_all)
        free(circle);
}
