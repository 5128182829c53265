/* Status queries that are made on request: for `tutti status` and its like, or for the program itself. */
#ifndef COMM_INQUIRY_VISITS_H
#define COMM_INQUIRY_VISITS_H

#include <tutti.h>

/* When the engine starts, and when it stops. */
tutti_status visits_open(void);
void visits_close(void);

#endif
