/* An empty library with the soname that Debian gives MPICH. Once it is loaded, the loader resolves libmpich.so.12 to
 * it, and so to libmpi.so.12, which it depends on. */
typedef int nothing; /* C wants a declaration in each file */
