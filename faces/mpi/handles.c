/* What the predefined datatypes and operators are to the engine. An index is a handle less its null handle. */
#include "face.h"

#include <limits.h>

_Static_assert(sizeof(long) == 8 && sizeof(MPI_Aint) == 8, "the table has the sizes of 64-bit Linux");

enum { INTEGER = FACE_ARITHMETIC | FACE_BITWISE | FACE_LOGICAL };

const struct face_type face_types[FACE_TYPES] = {
    [0x01] = {8, FACE_ARITHMETIC | FACE_BITWISE, TUTTI_INT64},  /* MPI_AINT */
    [0x02] = {8, FACE_ARITHMETIC | FACE_BITWISE, TUTTI_INT64},  /* MPI_COUNT */
    [0x03] = {8, FACE_ARITHMETIC | FACE_BITWISE, TUTTI_INT64},  /* MPI_OFFSET */
    [0x08] = {2, INTEGER, TUTTI_INT16},                         /* MPI_SHORT */
    [0x09] = {4, INTEGER, TUTTI_INT32},                         /* MPI_INT */
    [0x0a] = {8, INTEGER, TUTTI_INT64},                         /* MPI_LONG */
    [0x0b] = {8, INTEGER, TUTTI_INT64},                         /* MPI_LONG_LONG */
    [0x0c] = {2, INTEGER, TUTTI_UINT16},                        /* MPI_UNSIGNED_SHORT */
    [0x0d] = {4, INTEGER, TUTTI_UINT32},                        /* MPI_UNSIGNED */
    [0x0e] = {8, INTEGER, TUTTI_UINT64},                        /* MPI_UNSIGNED_LONG */
    [0x0f] = {8, INTEGER, TUTTI_UINT64},                        /* MPI_UNSIGNED_LONG_LONG */
    [0x10] = {4, FACE_ARITHMETIC, TUTTI_FLOAT32},               /* MPI_FLOAT */
    [0x14] = {8, FACE_ARITHMETIC, TUTTI_FLOAT64},               /* MPI_DOUBLE */
    [0x38] = {1, FACE_LOGICAL, TUTTI_UINT8},                    /* MPI_C_BOOL */
    [0x40] = {1, INTEGER, TUTTI_INT8},                          /* MPI_INT8_T */
    [0x41] = {1, INTEGER, TUTTI_UINT8},                         /* MPI_UINT8_T */
    [0x43] = {1, INTEGER, CHAR_MIN ? TUTTI_INT8 : TUTTI_UINT8}, /* MPI_CHAR, reduced as other MPIs allow */
    [0x44] = {1, INTEGER, TUTTI_INT8},                          /* MPI_SIGNED_CHAR */
    [0x45] = {1, INTEGER, TUTTI_UINT8},                         /* MPI_UNSIGNED_CHAR */
    [0x47] = {1, FACE_BITWISE, TUTTI_UINT8},                    /* MPI_BYTE */
    [0x48] = {2, INTEGER, TUTTI_INT16},                         /* MPI_INT16_T */
    [0x49] = {2, INTEGER, TUTTI_UINT16},                        /* MPI_UINT16_T */
    [0x50] = {4, INTEGER, TUTTI_INT32},                         /* MPI_INT32_T */
    [0x51] = {4, INTEGER, TUTTI_UINT32},                        /* MPI_UINT32_T */
    [0x58] = {8, INTEGER, TUTTI_INT64},                         /* MPI_INT64_T */
    [0x59] = {8, INTEGER, TUTTI_UINT64},                        /* MPI_UINT64_T */
};

const struct face_op face_ops[FACE_OPS] = {
    [0x01] = {FACE_ARITHMETIC, TUTTI_SUM}, [0x02] = {FACE_ARITHMETIC, TUTTI_MIN},
    [0x03] = {FACE_ARITHMETIC, TUTTI_MAX}, [0x04] = {FACE_ARITHMETIC, TUTTI_PROD},
    [0x08] = {FACE_BITWISE, TUTTI_BAND},   [0x09] = {FACE_BITWISE, TUTTI_BOR},
    [0x0a] = {FACE_BITWISE, TUTTI_BXOR},   [0x10] = {FACE_LOGICAL, TUTTI_LAND},
    [0x11] = {FACE_LOGICAL, TUTTI_LOR},    [0x12] = {FACE_LOGICAL, TUTTI_LXOR},
};
