/* Info objects: short lists of keys and values. */
#include "face.h"

#include <errno.h>
#include <stdio.h>
#include <sys/utsname.h>
#include <unistd.h>

struct info {
    struct object object;
    int count;
    struct entry {
        char *key, *value;
    } * entries;
};

static struct info environment;

__attribute__((constructor)) static void predefine_environment(void)
{
    object_predefine(&environment, KIND_INFO, (uintptr_t)MPI_INFO_ENV, "MPI_INFO_ENV");
}

static void info_destroy(void *self)
{
    struct info *info = self;
    for (int i = 0; i < info->count; i++) {
        free(info->entries[i].key);
        free(info->entries[i].value);
    }
    free(info->entries);
}

struct info *info_create(void)
{
    return object_create(KIND_INFO, sizeof(struct info), info_destroy);
}

/* Needs face_lock(). */
static struct entry *entry_find(const struct info *info, const char *key)
{
    for (int i = 0; info && i < info->count; i++)
        if (strcmp(info->entries[i].key, key) == 0)
            return &info->entries[i];
    return NULL;
}

const char *info_value(const struct info *info, const char *key)
{
    face_lock();
    const struct entry *entry = entry_find(info, key);
    const char *value = entry ? entry->value : NULL;
    face_unlock();
    return value;
}

void info_put(struct info *info, const char *key, const char *value)
{
    char *copy = text_duplicate(value);
    face_lock();
    struct entry *entry = entry_find(info, key);
    if (!entry) {
        info->entries = reallocate(info->entries, (size_t)info->count + 1, sizeof *entry);
        entry = &info->entries[info->count++];
        *entry = (struct entry){text_duplicate(key), NULL};
    }
    free(entry->value);
    entry->value = copy;
    face_unlock();
}

void info_put_number(struct info *info, const char *key, long long value)
{
    char text[24];
    snprintf(text, sizeof text, "%lld", value);
    info_put(info, key, text);
}

struct info *info_copy(const struct info *info)
{
    struct info *copy = info_create();
    face_lock();
    copy->count = info ? info->count : 0;
    copy->entries = allocate((size_t)copy->count, sizeof *copy->entries);
    for (int i = 0; i < copy->count; i++)
        copy->entries[i] = (struct entry){text_duplicate(info->entries[i].key), text_duplicate(info->entries[i].value)};
    face_unlock();
    return copy;
}

static void describe(struct info *info, int argc, char **argv)
{
    char text[MPI_MAX_INFO_VAL] = "";
    struct utsname host;
    info_put(info, "command", argc > 0 ? argv[0] : program_invocation_name);
    for (int i = 1, length = 0; i < argc && length < (int)sizeof text; i++)
        length += snprintf(text + length, sizeof text - (size_t)length, "%s%s", i > 1 ? " " : "", argv[i]);
    if (argc > 1)
        info_put(info, "argv", text);
    if (uname(&host) == 0) {
        info_put(info, "host", host.nodename);
        info_put(info, "arch", host.machine);
    }
    if (getcwd(text, sizeof text))
        info_put(info, "wdir", text);
}

void info_describe_environment(void)
{
    describe(&environment, 0, NULL);
    /* Not in MPI_Info_create_env, which must give the same before MPI_Init as after it. */
    info_put_number(&environment, "maxprocs", process.size);
}

int mpi_info_create(struct info **info)
{
    *info = info_create();
    return MPI_SUCCESS;
}

int mpi_info_create_env(int argc, char **argv, struct info **info)
{
    describe(*info = info_create(), argv ? argc : 0, argv);
    return MPI_SUCCESS;
}

int mpi_info_dup(struct info *info, struct info **newinfo)
{
    *newinfo = info_copy(info);
    return MPI_SUCCESS;
}

static int check_key(const char *key)
{
    if (!*key || strlen(key) >= MPI_MAX_INFO_KEY)
        return fail(MPI_ERR_INFO_KEY, "key must have from 1 to %d bytes, not %zu", MPI_MAX_INFO_KEY - 1, strlen(key));
    return MPI_SUCCESS;
}

int mpi_info_set(struct info *info, const char *key, const char *value)
{
    TRY(check_key(key));
    if (strlen(value) > MPI_MAX_INFO_VAL)
        return fail(MPI_ERR_INFO_VALUE, "value is longer than %d bytes", MPI_MAX_INFO_VAL);
    info_put(info, key, value);
    return MPI_SUCCESS;
}

int mpi_info_delete(struct info *info, const char *key)
{
    TRY(check_key(key));
    face_lock();
    struct entry *entry = entry_find(info, key);
    if (entry) {
        free(entry->key);
        free(entry->value);
        memmove(entry, entry + 1, (size_t)(info->entries + --info->count - entry) * sizeof *entry);
    }
    face_unlock();
    return entry ? MPI_SUCCESS : fail(MPI_ERR_INFO_NOKEY, "key '%s' is not set", key);
}

int mpi_info_get_string(struct info *info, const char *key, int *buflen, char *value, int *flag)
{
    TRY(check_key(key));
    if (*buflen < 0)
        return fail_negative(MPI_ERR_ARG, "buflen", *buflen);
    if (*buflen && !value)
        return fail_null("value");
    face_lock();
    const struct entry *entry = entry_find(info, key);
    if (entry && *buflen)
        text_copy(value, (size_t)*buflen, entry->value);
    if (entry)
        *buflen = (int)strlen(entry->value) + 1;
    face_unlock();
    *flag = entry != NULL;
    return MPI_SUCCESS;
}

int mpi_info_get(struct info *info, const char *key, int valuelen, char *value, int *flag)
{
    return mpi_info_get_string(info, key, &(int){MIN(valuelen, MPI_MAX_INFO_VAL) + 1}, value, flag);
}

int mpi_info_get_valuelen(struct info *info, const char *key, int *valuelen, int *flag)
{
    int bytes = 0;
    TRY(mpi_info_get_string(info, key, &bytes, NULL, flag));
    if (*flag)
        *valuelen = bytes - 1;
    return MPI_SUCCESS;
}

int mpi_info_get_nkeys(struct info *info, int *nkeys)
{
    face_lock();
    *nkeys = info->count;
    face_unlock();
    return MPI_SUCCESS;
}

int mpi_info_get_nthkey(struct info *info, int n, char *key)
{
    face_lock();
    int count = info->count;
    if (n >= 0 && n < count)
        text_copy(key, MPI_MAX_INFO_KEY, info->entries[n].key);
    face_unlock();
    return n >= 0 && n < count ? MPI_SUCCESS : fail(MPI_ERR_ARG, "n is %d, but there are %d keys", n, count);
}

bool info_is(const struct info *info, const char *key, const char *word)
{
    static const char spaces[] = " \t\r\n";
    const char *value = info_value(info, key);
    size_t length = strlen(word);
    if (!value)
        return false;
    value += strspn(value, spaces);
    return strncasecmp(value, word, length) == 0 && !value[length + strspn(value + length, spaces)];
}
