/* Values that the program caches on communicators, datatypes and windows. */
#include "face.h"

/* Those three kinds of handle have one representation, so the callbacks of the first serve for all. */
struct keyval {
    struct object object;
    enum kind owner_kind;
    MPI_Comm_copy_attr_function *copy;
    MPI_Comm_delete_attr_function *delete;
    void *extra_state;
};

struct attribute {
    struct attribute *next;
    struct keyval *key;
    void *value;
};

int mpi_keyval_create(MPI_Comm_copy_attr_function *copy_fn, MPI_Comm_delete_attr_function *delete_fn, int *keyval,
                      void *extra_state, int kind)
{
    struct keyval *key = object_create(KIND_KEYVAL, sizeof *key, NULL);
    key->owner_kind = kind;
    key->copy = copy_fn;
    key->delete = delete_fn;
    key->extra_state = extra_state;
    *keyval = (int)object_publish(KIND_KEYVAL, key);
    return MPI_SUCCESS;
}

static int key_find(int keyval, enum kind kind, struct keyval **key)
{
    *key = object_find(KIND_KEYVAL, (uintptr_t)keyval);
    if (!*key || (*key)->owner_kind != kind)
        return fail(MPI_ERR_KEYVAL, "keyval %#x is not a key that was created for this kind of object", keyval);
    return MPI_SUCCESS;
}

int mpi_keyval_free(int *keyval, int kind)
{
    struct keyval *key;
    TRY(key_find(*keyval, kind, &key));
    object_release(key);
    *keyval = MPI_KEYVAL_INVALID;
    return MPI_SUCCESS;
}

/* Needs the lock. */
static struct attribute **link_to(struct object *object, const struct keyval *key)
{
    struct attribute **link = &object->attributes;
    while (*link && (*link)->key != key)
        link = &(*link)->next;
    return link;
}

static bool look_up(struct object *object, const struct keyval *key, void **value)
{
    face_lock();
    const struct attribute *attribute = *link_to(object, key);
    if (attribute)
        *value = attribute->value;
    face_unlock();
    return attribute;
}

static void add(struct object *object, struct keyval *key, void *value)
{
    struct attribute *attribute = allocate(1, sizeof *attribute);
    face_lock();
    *attribute = (struct attribute){object->attributes, object_hold(key), value};
    object->attributes = attribute;
    face_unlock();
}

static MPI_Comm handle_of(struct object *object)
{
    return (MPI_Comm)object_publish(object->kind, object);
}

/* The attribute stays if its callback fails. */
static int drop(struct object *object, struct keyval *key)
{
    void *value;
    if (!look_up(object, key, &value))
        return MPI_SUCCESS;
    int error = key->delete ? key->delete (handle_of(object), (int)key->object.handle, value, key->extra_state) : 0;
    if (error)
        return fail(error, "the delete function of an attribute returned %d", error);
    face_lock();
    struct attribute **link = link_to(object, key), *attribute = *link;
    if (attribute)
        *link = attribute->next;
    face_unlock();
    if (attribute)
        object_release(attribute->key);
    free(attribute);
    return MPI_SUCCESS;
}

int attributes_delete(struct object *object)
{
    while (object->attributes)
        TRY(drop(object, object->attributes->key));
    return MPI_SUCCESS;
}

static int copy_one(struct object *from, struct object *to, const struct attribute *attribute)
{
    struct keyval *key = attribute->key;
    void *value = attribute->value;
    int keep = key->copy == MPI_COMM_DUP_FN, error = MPI_SUCCESS;
    if (key->copy && !keep)
        error = key->copy(handle_of(from), (int)key->object.handle, key->extra_state, attribute->value, &value, &keep);
    if (error)
        return fail(error, "the copy function of an attribute returned %d", error);
    if (keep)
        add(to, key, value);
    return MPI_SUCCESS;
}

/* Works from a copy of the list, which the callbacks may change. */
int attributes_copy(struct object *from, struct object *to)
{
    struct attribute *oldest = NULL;
    face_lock();
    for (const struct attribute *attribute = from->attributes; attribute; attribute = attribute->next)
        oldest =
            duplicate(&(struct attribute){oldest, object_hold(attribute->key), attribute->value}, 1, sizeof *oldest);
    face_unlock();
    int error = MPI_SUCCESS;
    while (oldest) {
        struct attribute *attribute = oldest;
        oldest = attribute->next;
        error = error ? error : copy_one(from, to, attribute);
        object_release(attribute->key);
        free(attribute);
    }
    return error;
}

int mpi_attribute_set(struct object *object, int keyval, void *attribute_val)
{
    struct keyval *key;
    TRY(key_find(keyval, object->kind, &key));
    object_hold(key);
    int error = drop(object, key);
    if (!error)
        add(object, key, attribute_val);
    object_release(key);
    return error;
}

/* Tells whether MPI defines the key. Its value is NULL if it is not set. */
static bool comm_predefines(int keyval, const int **value)
{
    static const int tag_limit = TUTTI_PRIVATE_TAGS - 1, any = MPI_ANY_SOURCE, none = MPI_PROC_NULL, no = 0;
    switch (keyval) {
    case MPI_TAG_UB: *value = &tag_limit; return true;
    case MPI_IO: *value = &any; return true;
    case MPI_HOST: *value = &none; return true;
    case MPI_WTIME_IS_GLOBAL: *value = &no; return true;
    case MPI_LASTUSEDCODE: *value = &last_used_error_code; return true;
    case MPI_UNIVERSE_SIZE: *value = &process.size; return true;
    case MPI_APPNUM: *value = NULL; return true;
    default: return false;
    }
}

int mpi_attribute_get(struct object *object, int keyval, void *attribute_val, int *flag)
{
    const int *predefined;
    void *value;
    if (object->kind == KIND_COMM && comm_predefines(keyval, &predefined)) {
        value = (void *)predefined;
        *flag = value != NULL;
    } else if (object->kind == KIND_WIN && win_predefines((struct win *)object, keyval, &value)) {
        *flag = true;
    } else {
        struct keyval *key;
        TRY(key_find(keyval, object->kind, &key));
        *flag = look_up(object, key, &value);
    }
    if (*flag)
        memcpy(attribute_val, &value, sizeof value);
    return MPI_SUCCESS;
}

int mpi_attribute_delete(struct object *object, int keyval)
{
    struct keyval *key;
    TRY(key_find(keyval, object->kind, &key));
    return drop(object, key);
}
