/* ROMIO's hints. An invalid value is ignored, as MPI asks, with a warning. */
#include "file.h"

#include <ctype.h>
#include <stdio.h>

enum { MAX_HINT_VALUE = 1 << 30 };

static const char *const choices[] = {"automatic", "enable", "disable"};

#define HINT(key, member, is_choice)                   \
    {                                                  \
        key, offsetof(struct hints, member), is_choice \
    }
static const struct hint {
    const char *key;
    size_t offset;
    bool is_choice;
} hints[] = {
    HINT("cb_buffer_size", collective_bytes, false),      HINT("cb_nodes", aggregators, false),
    HINT("ind_rd_buffer_size", sieve_bytes[0], false),    HINT("ind_wr_buffer_size", sieve_bytes[1], false),
    HINT("romio_cb_read", collective_buffering[0], true), HINT("romio_cb_write", collective_buffering[1], true),
    HINT("romio_ds_read", data_sieving[0], true),         HINT("romio_ds_write", data_sieving[1], true),
    HINT("striping_unit", stripe_bytes, false),
};

static MPI_Count *value_of(struct file *file, const struct hint *hint)
{
    return (MPI_Count *)((char *)&file->hints + hint->offset);
}

static bool parse(const struct hint *hint, const struct info *info, MPI_Count *value)
{
    if (hint->is_choice) {
        for (size_t choice = 0; choice < COUNT_OF(choices); choice++)
            if (info_is(info, hint->key, choices[choice]))
                return *value = (MPI_Count)choice, true;
        return false;
    }
    char *end;
    long long number = strtoll(info_value(info, hint->key), &end, 10);
    while (isspace((unsigned char)*end))
        end++;
    if (*end || number < 1)
        return false;
    *value = MIN(number, MAX_HINT_VALUE);
    return true;
}

/* A collective that turns off sieved writes unless locks work across hosts: without such locks they would overwrite
 * each other. */
static void confirm_sieving(struct file *file)
{
    char warning[512];
    if (file_require_locks(file) == MPI_SUCCESS)
        return;
    file->hints.data_sieving[true] = DISABLE;
    snprintf(warning, sizeof warning, "the hint romio_ds_write is passed over: %.400s", error_cause());
    if (file->group->rank == 0)
        tutti_warn(warning);
}

int hints_update(struct file *file, const struct info *info)
{
    bool has_sieved = file->hints.data_sieving[true] == ENABLE;
    for (const struct hint *hint = hints; file->group->rank == 0 && hint < hints + COUNT_OF(hints); hint++) {
        char warning[256];
        if (!info_value(info, hint->key) || parse(hint, info, value_of(file, hint)))
            continue;
        snprintf(warning, sizeof warning, "the hint %s is '%.64s', and is passed over: it must be %s", hint->key,
                 info_value(info, hint->key), hint->is_choice ? "automatic, enable or disable" : "a number above 0");
        tutti_warn(warning);
    }
    file->hints.aggregators = MIN(file->hints.aggregators, file->group->size);
    TRY(engine_result(
        tutti_broadcast(file->tutti, &file->hints, &file->hints, sizeof file->hints, TUTTI_UINT8, 0, NULL)));
    if (file->hints.data_sieving[true] == ENABLE && !has_sieved)
        confirm_sieving(file);
    return MPI_SUCCESS;
}

int mpi_file_set_info(struct file *file, struct info *info)
{
    file_wait_all(file);
    /* Unlocked writes must end before sieving can be turned on. */
    TRY(engine_result(tutti_barrier(file->tutti, NULL)));
    struct hints old = file->hints;
    TRY(hints_update(file, info));
    if (memcmp(&old, &file->hints, sizeof old) != 0)
        buffers_close(file);
    return MPI_SUCCESS;
}

int mpi_file_get_info(struct file *file, struct info **info_used)
{
    struct info *info = *info_used = info_create();
    for (const struct hint *hint = hints; hint < hints + COUNT_OF(hints); hint++) {
        if (hint->is_choice)
            info_put(info, hint->key, choices[*value_of(file, hint)]);
        else if (*value_of(file, hint))
            info_put_number(info, hint->key, *value_of(file, hint));
    }
    if (strlen(file->path) < MPI_MAX_INFO_VAL)
        info_put(info, "filename", file->path);
    info_put(info, "mpi_memory_alloc_kinds", "mpi,system");
    return MPI_SUCCESS;
}
