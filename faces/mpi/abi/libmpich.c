/* A library with nothing in it but the soname that Debian gives MPICH. Once it is loaded, whatever asks for that name
 * gets it, and through it libmpi.so.12. */
typedef int nothing; /* C wants a declaration in each file */
