/* What MPI 5's standard binary interface has beside the tables. */
#include "face.h"

const uintptr_t handle_base = 0; /* a handle is its own number */
