/* What MPI 5's standard binary interface has beside the tables. */
#include "abi/abi.h"

const uintptr_t handle_base = 0; /* a handle is its own number */
const bool byte_is_integer = false;
