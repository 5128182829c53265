/* Values that the program caches on communicators, datatypes and windows. */
#include "face.h"

/* MPI_Comm, MPI_Datatype and MPI_Win have one representation in every ABI, so MPI_Comm's callback types serve all
 * three. */
struct keyval {
    struct object object;
    enum kind owner_kind;
    MPI_Comm_copy_attr_function *copy;
    MPI_Comm_delete_attr_function *delete;
    void *extra_state;
    MPII_Copy_proxy_function *copy_proxy; /* NULL if `copy` and `delete` are C functions */
    MPII_Delete_proxy_function *delete_proxy;
};

struct attribute {
    struct attribute *next;
    struct keyval *key;
    void *value;
    int type; /* MPII_ATTR_POINTER, or the kind of integer that Fortran stored in `value` */
};

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the address of a value is also that of an int in it");

/* An attribute that Fortran set is an integer, which C gets a pointer to. */
static void *value_in_c(void **value, int type)
{
    return type == MPII_ATTR_POINTER ? *value : value;
}

int attribute_duplicate(MPI_Comm owner, int keyval, void *extra_state, void *in, void *out, int *flag)
{
    (void)owner, (void)keyval, (void)extra_state;
    memcpy(out, &in, sizeof in);
    *flag = true;
    return MPI_SUCCESS;
}

static int number_of(struct object *object)
{
    return number_of_handle(object->kind, object_get_handle(object->kind, object));
}

int mpi_keyval_create(MPI_Comm_copy_attr_function *copy_fn, MPI_Comm_delete_attr_function *delete_fn, int *keyval,
                      void *extra_state, int kind)
{
    struct keyval *key = object_create(KIND_KEYVAL, sizeof *key, NULL);
    key->owner_kind = kind;
    key->copy = copy_fn;
    key->delete = delete_fn;
    key->extra_state = extra_state;
    *keyval = number_of_handle(KIND_KEYVAL, object_give(KIND_KEYVAL, key));
    return MPI_SUCCESS;
}

static int key_find(int keyval, enum kind kind, struct keyval **key)
{
    *key = object_find(KIND_KEYVAL, handle_of_number(KIND_KEYVAL, keyval));
    if (!*key || (*key)->owner_kind != kind)
        return fail(MPI_ERR_KEYVAL, "keyval %#x is not a key that was created for this kind of object", keyval);
    return MPI_SUCCESS;
}

int mpi_keyval_set_proxy(int keyval, MPII_Copy_proxy_function *copy, MPII_Delete_proxy_function *delete)
{
    struct keyval *key = object_find(KIND_KEYVAL, handle_of_number(KIND_KEYVAL, keyval));
    if (!key)
        return fail(MPI_ERR_KEYVAL, "keyval %#x is not a key", keyval);
    key->copy_proxy = copy;
    key->delete_proxy = delete;
    return MPI_SUCCESS;
}

int mpi_keyval_free(int *keyval, int kind)
{
    struct keyval *key;
    TRY(key_find(*keyval, kind, &key));
    if (object_take_back(key)) /* as in MPICH, each of a key's attributes may free it in its delete function */
        object_release(key);
    *keyval = MPI_KEYVAL_INVALID;
    return MPI_SUCCESS;
}

/* The list link that points to the key's attribute, or the NULL link at the end. Needs face_lock(). */
static struct attribute **link_to(struct object *object, const struct keyval *key)
{
    struct attribute **link = &object->attributes;
    while (*link && (*link)->key != key)
        link = &(*link)->next;
    return link;
}

/* Returns NULL if the key is not set. Another thread may free the attribute once face_lock() is released, so read
 * *copy, never the result. */
static struct attribute *attribute_find(struct object *object, const struct keyval *key, struct attribute *copy)
{
    face_lock();
    struct attribute *attribute = *link_to(object, key);
    if (attribute)
        *copy = *attribute;
    face_unlock();
    return attribute;
}

static void attribute_add(struct object *object, struct keyval *key, void *value, int type)
{
    struct attribute *attribute = allocate(1, sizeof *attribute);
    face_lock();
    *attribute = (struct attribute){object->attributes, object_hold(key), value, type};
    object->attributes = attribute;
    face_unlock();
}

static MPI_Comm handle_of(struct object *object)
{
    return (MPI_Comm)object_get_handle(object->kind, object);
}

static int call_delete(struct object *object, struct attribute attribute)
{
    struct keyval *key = attribute.key;
    int keyval = number_of(&key->object);
    if (key->delete_proxy)
        return key->delete_proxy(key->delete, number_of(object), keyval, attribute.type, attribute.value,
                                 key->extra_state);
    return key->delete (handle_of(object), keyval, value_in_c(&attribute.value, attribute.type), key->extra_state);
}

/* Calls the key's copy callback, and replaces the value in *attribute with the one that the callback gives. */
static int call_copy(struct object *object, struct attribute *attribute, int *keep)
{
    struct keyval *key = attribute->key;
    int keyval = number_of(&key->object);
    if (key->copy_proxy)
        return key->copy_proxy(key->copy, number_of(object), keyval, key->extra_state, attribute->type,
                               attribute->value, &attribute->value, keep);
    MPI_Comm_copy_attr_function *function = key->copy;
#ifdef MPI_ABI_VERSION /* in the standard ABI, MPI_COMM_DUP_FN is a constant that cannot be called */
    if (function == MPI_COMM_DUP_FN)
        function = attribute_duplicate;
#endif
    void *original = value_in_c(&attribute->value, attribute->type), *copy = original;
    int error = function(handle_of(object), keyval, key->extra_state, original, &copy, keep);
    if (copy != original) {
        attribute->value = copy;
        attribute->type = MPII_ATTR_POINTER;
    }
    return error;
}

/* The attribute stays if its callback fails. */
static int attribute_delete(struct object *object, struct keyval *key)
{
    struct attribute found;
    if (!attribute_find(object, key, &found))
        return MPI_SUCCESS;
    int error = key->delete ? call_delete(object, found) : MPI_SUCCESS;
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
        TRY(attribute_delete(object, object->attributes->key));
    return MPI_SUCCESS;
}

void attributes_destroy(struct object *object)
{
    if (object->attributes) {
        object->references = INT_MAX / 2; /* the delete callbacks may hold and release the object */
        attributes_delete(object);
    }
}

static int copy_one(struct object *from, struct object *to, struct attribute *attribute)
{
    int keep = false, error = attribute->key->copy ? call_copy(from, attribute, &keep) : MPI_SUCCESS;
    if (error)
        return fail(error, "the copy function of an attribute returned %d", error);
    if (keep)
        attribute_add(to, attribute->key, attribute->value, attribute->type);
    return MPI_SUCCESS;
}

/* Works from a copy of the list, which the callbacks may change. */
int attributes_copy(struct object *from, struct object *to)
{
    struct attribute *oldest = NULL;
    face_lock();
    for (const struct attribute *attribute = from->attributes; attribute; attribute = attribute->next) {
        struct attribute copy = {oldest, object_hold(attribute->key), attribute->value, attribute->type};
        oldest = duplicate(&copy, 1, sizeof copy);
    }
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

int mpi_attribute_set(struct object *object, int keyval, void *attribute_val, int type)
{
    struct keyval *key;
    TRY(key_find(keyval, object->kind, &key));
    object_hold(key);
    int error = attribute_delete(object, key);
    if (!error)
        attribute_add(object, key, attribute_val, type);
    object_release(key);
    return error;
}

int attribute_get(struct object *object, int keyval, void *attribute_val, int *flag, int type)
{
    struct keyval *key;
    TRY(key_find(keyval, object->kind, &key));
    struct attribute found, *attribute = attribute_find(object, key, &found);
    *flag = attribute != NULL;
    if (attribute) {
        void *value = type == MPII_ATTR_POINTER && found.type != MPII_ATTR_POINTER ? &attribute->value : found.value;
        memcpy(attribute_val, &value, sizeof value);
    }
    return MPI_SUCCESS;
}

int mpi_attribute_delete(struct object *object, int keyval)
{
    struct keyval *key;
    TRY(key_find(keyval, object->kind, &key));
    return attribute_delete(object, key);
}
