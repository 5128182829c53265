/* The life of objects: handles, references and names. */
#include "face.h"

#include <pthread.h>

struct object **object_pages[1 << (SLOT_BITS - PAGE_BITS)];
struct object no_object = {.kind = KIND_COUNT};
__extension__ struct object *predefined_objects[] = {[0 ... COUNT_OF(predefined_objects) - 1] = &no_object};

#define KIND_ROW(name, words, error_class) {#name, words, error_class},
static const struct {
    const char *name, *words;
    int error_class;
} kinds[] = {KINDS(KIND_ROW)};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    uint32_t used;   /* slots handed out so far */
    uint32_t *spare; /* a stack of freed handle numbers, with room for `used` */
    uint32_t spare_count;
} handles;

void face_lock(void)
{
    pthread_mutex_lock(&lock);
}

void face_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

void *object_create(enum kind kind, size_t bytes, void (*destroy)(void *self))
{
    struct object *object = require_memory(malloc(bytes)); /* calloc() would bypass the thread's cache */
    *object = (struct object){.kind = kind, .references = 1, .destroy = destroy};
    memset(object + 1, 0, bytes - sizeof *object);
    return object;
}

void object_predefine(void *any, enum kind kind, uintptr_t handle, const char *name)
{
    struct object *object = any;
    object->handle = handle;
    object->kind = kind;
    object->predefined = true;
    object->name = name ? text_duplicate(name) : NULL;
    *predefined_slot(object->handle) = object;
}

/* The object stays in predefined_objects, since emptying its entry would break the probe sequence of other handles. */
void object_invalidate(void *predefined)
{
    ((struct object *)predefined)->kind = KIND_COUNT;
}

uintptr_t handle_of_number(enum kind kind, int number)
{
    const struct numbering *listed = &numberings[kind];
    return number >= 0 && number < listed->count ? (uintptr_t)listed->handles[number] : handle_base + (uintptr_t)number;
}

int number_of_handle(enum kind kind, uintptr_t handle)
{
    const struct numbering *listed = &numberings[kind];
    for (int number = 0; number < listed->count && !is_run_time_number(handle - handle_base); number++)
        if ((uintptr_t)listed->handles[number] == handle)
            return number;
    return (int)(handle - handle_base);
}

/* The next number of the same slot. */
static uint32_t number_after(uint32_t number)
{
    uint32_t next = number + FIRST_NUMBER;
    return next < NUMBER_LIMIT ? next : next - (NUMBER_LIMIT - FIRST_NUMBER);
}

SHORT_PATH void object_recycle(struct object *object)
{
    object->kind = KIND_COUNT;
    object->handle = handle_base + number_after((uint32_t)(object->handle - handle_base));
}

static uint32_t number_alloc(void)
{
    if (handles.spare_count)
        return number_after(handles.spare[--handles.spare_count]);
    if (handles.used == 1U << SLOT_BITS)
        process_abort("MPI", "all 16,777,216 handles are in use", MPI_ERR_NO_MEM);
    if (handles.used % (1U << PAGE_BITS) == 0) {
        struct object **page = allocate(1U << PAGE_BITS, sizeof(struct object *));
        for (size_t i = 0; i < 1U << PAGE_BITS; i++)
            page[i] = &no_object;
        /* Pairs with the dependent loads of an object_find() with no lock. */
        __atomic_store_n(&object_pages[handles.used >> PAGE_BITS], page, __ATOMIC_RELEASE);
        handles.spare = reallocate(handles.spare, handles.used + (1U << PAGE_BITS), sizeof *handles.spare);
    }
    return FIRST_NUMBER + handles.used++;
}

static NOINLINE uintptr_t handle_alloc(enum kind kind, struct object *object)
{
#define MPI_KEYVAL_NULL MPI_KEYVAL_INVALID
#define NULL_HANDLE(name, ...) (uintptr_t) MPI_##name##_NULL,
    static const uintptr_t null_handles[] = {KINDS(NULL_HANDLE)};
    if (!object)
        return null_handles[kind];
    bool locks = !process.serial;
    if (locks)
        face_lock();
    if (!object->handle) {
        object->handle = handle_base + number_alloc();
        *run_time_slot(object->handle) = object;
    }
    if (locks)
        face_unlock();
    return object->handle;
}

SHORT_PATH uintptr_t object_get_handle(enum kind kind, void *any)
{
    struct object *object = any;
    return object && process.serial && object->handle ? object->handle : handle_alloc(kind, object);
}

uintptr_t object_give(enum kind kind, void *any)
{
    struct object *object = any;
    if (object && !object->predefined)
        object->handles++;
    return object_get_handle(kind, object);
}

bool object_take_back(void *any)
{
    struct object *object = any;
    if (object->predefined || object->handles-- > 0)
        return true;
    object->handles++;
    return false;
}

static void handle_free(uintptr_t handle)
{
    bool locks = !process.serial;
    if (locks)
        face_lock();
    *run_time_slot(handle) = &no_object;
    handles.spare[handles.spare_count++] = (uint32_t)(handle - handle_base);
    if (locks)
        face_unlock();
}

int fail_handle(enum kind kind, const char *argument, uintptr_t handle)
{
    if (kind == KIND_COMM && (handle == (uintptr_t)MPI_COMM_WORLD || handle == (uintptr_t)MPI_COMM_SELF))
        TRY(require_phase(RUNNING));
    if (handle == object_get_handle(kind, NULL))
        return fail(kinds[kind].error_class, "%s is MPI_%s_NULL", argument, kinds[kind].name);
    return fail(kinds[kind].error_class, "%s (%#x) is no %s, or has been freed", argument,
                number_of_handle(kind, handle), kinds[kind].words);
}

void objects_visit(enum kind kind, void (*visit)(void *object))
{
    for (uint32_t slot = 0; slot < handles.used; slot++) {
        struct object *object = *run_time_slot(handle_base + FIRST_NUMBER + slot);
        if (object->kind == kind && !object->predefined)
            visit(object);
    }
}

void object_release(void *any)
{
    struct object *object = any;
    if (!object || object->predefined)
        return;
    /* The acquire load and the decrement both pair with the other holders' decrements. The load spares a sole holder
     * the costly atomic decrement. */
    if (atomic_load_explicit(&object->references, memory_order_acquire) > 1 &&
        atomic_fetch_sub_explicit(&object->references, 1, memory_order_acq_rel) > 1)
        return;
    if (object->destroy)
        object->destroy(object);
    if (object->handle)
        handle_free(object->handle);
    object_release(object->errhandler);
    free(object->name);
    free(object);
}

int mpi_object_free(struct object **object)
{
    enum kind kind = (*object)->kind;
    if ((*object)->predefined && kind != KIND_ERRHANDLER && kind != KIND_GROUP) {
        return fail(kinds[kind].error_class, "%s is predefined, and cannot be freed",
                    (*object)->name ? (*object)->name : "it");
    }
    object_release(*object);
    *object = NULL;
    return MPI_SUCCESS;
}

int mpi_object_set_name(struct object *object, const char *name)
{
    char *copy = allocate(MPI_MAX_OBJECT_NAME, 1);
    for (int length = text_copy(copy, MPI_MAX_OBJECT_NAME, name); length > 0 && copy[length - 1] == ' '; length--)
        copy[length - 1] = '\0';
    face_lock();
    free(object->name);
    object->name = copy;
    face_unlock();
    return MPI_SUCCESS;
}

int mpi_object_get_name(struct object *object, char *name, int *resultlen, int kind)
{
    const char *null_name = kind == KIND_COMM  ? "MPI_COMM_NULL"
                            : kind == KIND_WIN ? "MPI_WIN_NULL"
                                               : "MPI_DATATYPE_NULL";
    face_lock();
    *resultlen = text_copy(name, MPI_MAX_OBJECT_NAME, !object ? null_name : object->name ? object->name : "");
    face_unlock();
    return MPI_SUCCESS;
}
