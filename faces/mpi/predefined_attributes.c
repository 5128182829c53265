/* MPI_Comm_get_attr and its like, which answer for the predefined keys before they look for a cached value. */
#include "face.h"

static int universe;

/* Only on demand, since it may take a request to the launcher. */
static void find_universe(void)
{
    int given = tutti_launcher_universe_size();
    universe = MAX(given, process.size);
}

static const int *universe_size(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_universe);
    return &universe;
}

/* Returns whether `keyval` is a predefined key of communicators. Sets *value to NULL if that attribute is not set. */
static bool comm_predefines(int keyval, const int **value)
{
    static const int tag_limit = TUTTI_PRIVATE_TAGS - 1, any = MPI_ANY_SOURCE, none = MPI_PROC_NULL, truth[] = {0, 1};
    switch (keyval) {
    case MPI_TAG_UB: *value = &tag_limit; return true;
    case MPI_IO: *value = &any; return true;
    case MPI_HOST: *value = &none; return true;
    case MPI_WTIME_IS_GLOBAL: *value = &truth[false]; return true;
    case MPI_LASTUSEDCODE: *value = &last_used_error_code; return true;
    case MPI_UNIVERSE_SIZE: *value = universe_size(); return true;
    case MPI_APPNUM: *value = process.appnum < 0 ? NULL : &process.appnum; return true;
#ifdef MPIX_FT
    case MPIX_FT: *value = &truth[process.tolerates_faults]; return true;
#endif
    default: return false;
    }
}

/* C gets a pointer to the value of a predefined attribute, except for MPI_WIN_BASE. Fortran gets the value itself. */
static void *predefined_in_fortran(int keyval, void *in_c)
{
    return keyval == MPI_WIN_BASE ? in_c : (void *)(keyval == MPI_WIN_SIZE ? *(MPI_Aint *)in_c : *(int *)in_c);
}

int mpi_attribute_get(struct object *object, int keyval, void *attribute_val, int *flag, int type)
{
    const int *predefined;
    void *value;
    if (object->kind == KIND_COMM && comm_predefines(keyval, &predefined)) {
        value = (void *)predefined;
        *flag = value != NULL;
    } else if (object->kind == KIND_WIN && win_predefines((struct win *)object, keyval, &value)) {
        *flag = true;
    } else {
        return attribute_get(object, keyval, attribute_val, flag, type);
    }
    if (!*flag)
        return MPI_SUCCESS;
    if (type != MPII_ATTR_POINTER)
        value = predefined_in_fortran(keyval, value);
    memcpy(attribute_val, &value, sizeof value);
    return MPI_SUCCESS;
}
