/* For a program that defines a function of the C library's. */
#ifndef NEXT_H
#define NEXT_H

#include <dlfcn.h>

/* The definition that the program's hides. It may be a sanitizer's, which a bare system call would bypass:
 * ThreadSanitizer would then take a closed descriptor for open, and report a race when its number is used again. */
#define NEXT(name) (__extension__(__typeof__(name) *) dlsym(RTLD_NEXT, #name))

#endif
