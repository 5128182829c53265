/* What a program can ask about the library, its ABI, the host and the clock. */
#include "datatype.h"

#include <stdio.h>
#include <time.h>
#include <unistd.h>

int mpi_get_version(int *version, int *subversion)
{
    *version = MPI_VERSION;
    *subversion = MPI_SUBVERSION;
    return MPI_SUCCESS;
}

int mpi_get_library_version(char *version, int *resultlen)
{
    *resultlen = snprintf(version, MPI_MAX_LIBRARY_VERSION_STRING, "Tutti %s", tutti_version());
    return MPI_SUCCESS;
}

int mpi_get_processor_name(char *name, int *resultlen)
{
    gethostname(name, MPI_MAX_PROCESSOR_NAME); /* cannot fail: Linux's names have at most 64 bytes */
    *resultlen = (int)strlen(name);
    return MPI_SUCCESS;
}

int mpi_abi_get_version(int *abi_major, int *abi_minor)
{
#ifdef MPI_ABI_VERSION
    *abi_major = MPI_ABI_VERSION;
    *abi_minor = MPI_ABI_SUBVERSION;
#else
    *abi_major = *abi_minor = -1;
#endif
    return MPI_SUCCESS;
}

int mpi_abi_get_info(struct info **info)
{
    info_put_number(*info = info_create(), "mpi_aint_size", sizeof(MPI_Aint));
    info_put_number(*info, "mpi_count_size", sizeof(MPI_Count));
    info_put_number(*info, "mpi_offset_size", sizeof(MPI_Offset));
    return MPI_SUCCESS;
}

/* Programs for Open MPI were built with its own mpi.h, which lacks some of Fortran's datatypes. */
static bool is_in_header(const char *type)
{
#ifdef OPEN_MPI
    static const char *const absent[] = {"logical16", "integer16", "real2", "complex4"};
    for (size_t i = 0; i < COUNT_OF(absent); i++)
        if (strcmp(type, absent[i]) == 0)
            return false;
#else
    (void)type;
#endif
    return true;
}

/* Fortran's datatypes are fixed in predefined_datatypes.c, so the getters report those and the setters fail. */
int mpi_abi_get_fortran_info(struct info **info)
{
    static const char *const types[] = {"logical1", "logical2",  "logical4",  "logical8",      "logical16",
                                        "integer1", "integer2",  "integer4",  "integer8",      "integer16",
                                        "real2",    "real4",     "real8",     "real16",        "complex4",
                                        "complex8", "complex16", "complex32", "double_complex"};
    info_put_number(*info = info_create(), "mpi_logical_size", datatype_of(MPI_LOGICAL)->size);
    info_put_number(*info, "mpi_integer_size", datatype_of(MPI_INTEGER)->size);
    info_put_number(*info, "mpi_real_size", datatype_of(MPI_REAL)->size);
    info_put_number(*info, "mpi_double_precision_size", datatype_of(MPI_DOUBLE_PRECISION)->size);
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        char key[MPI_MAX_INFO_KEY];
        snprintf(key, sizeof key, "mpi_%s_supported", types[i]);
        info_put(*info, key, is_in_header(types[i]) ? "true" : "false");
    }
    return MPI_SUCCESS;
}

int mpi_abi_get_fortran_booleans(int logical_size, void *logical_true, void *logical_false, int *is_set)
{
    if (logical_size < 1 || logical_size > (int)sizeof(int128) || logical_size & (logical_size - 1))
        return fail(MPI_ERR_ARG, "logical_size is %d, which no LOGICAL has", logical_size);
    memcpy(logical_true, &(int128){1}, (size_t)logical_size);
    memset(logical_false, 0, (size_t)logical_size);
    *is_set = true;
    return MPI_SUCCESS;
}

int mpi_abi_set_fortran_info(struct info *info)
{
    (void)info;
    return fail(MPI_ERR_ABI, "Fortran's types are set already");
}

int mpi_abi_set_fortran_booleans(int logical_size, void *logical_true, void *logical_false)
{
    (void)logical_size, (void)logical_true, (void)logical_false;
    return mpi_abi_set_fortran_info(NULL);
}

/* ---- Time ---- */

static double seconds_of(int (*ask)(clockid_t, struct timespec *))
{
    struct timespec time;
    ask(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

double mpi_wtime(void)
{
    return seconds_of(clock_gettime);
}

double mpi_wtick(void)
{
    return seconds_of(clock_getres);
}

int mpi_pcontrol(int level)
{
    (void)level; /* only a profiling library acts on it */
    return MPI_SUCCESS;
}
