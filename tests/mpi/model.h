/* Random nested datatypes, each with a model that lists every element's place. All ranks draw the same ones. */
#ifndef MODEL_H
#define MODEL_H

#include "checks.h"

enum { MAX_CELLS = 40000, UNTOUCHED = 0xee };

struct cell {
    MPI_Aint place;
    int bytes;
};

struct model { /* NOLINT(clang-analyzer-optin.performance.Padding): there are only a few */
    MPI_Datatype type;
    int combiner, count;
    struct cell *cells;
    MPI_Aint lb, ub;
    bool is_bounded, is_resized; /* it has bounds at all; they were explicit */
    bool is_padded;              /* some struct in it is */
};

/* Some elements of a type in memory, and what must come of them. */
struct sample {
    struct model all;
    MPI_Datatype type;
    int count, bytes;
    MPI_Aint low;
    size_t span;
    bool overlaps;
    unsigned char *memory, *stream, *scratch, *blank;
};

struct model draw_model(int depth);
void model_free(struct model *model);
MPI_Aint extent_of(const struct model *model);
void measure(const struct model *model, int *bytes, MPI_Aint *low, MPI_Aint *high);

struct sample sample_create(const struct model *model, int count);
void sample_free(struct sample *sample);

/* One that can be received into, of a new model. */
struct sample draw_sample(struct model *model, int most_bytes);

/* What to pass to MPI for the sample's `memory` or `blank`. */
void *origin(const struct sample *sample, const unsigned char *memory);

/* The first `cells` have arrived in the blank memory, and nothing else has. It is blank again afterward. */
void check_arrival(const struct sample *sample, int cells);

#endif
