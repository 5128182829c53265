#include "stack/reader/cpython.h"

#include "stack/reader/target.h"

#include <string.h>

enum { OLDEST = 9, FIRST_WITH_DEBUG_OFFSETS = 13, NEWEST = 14 };

/* From each version's headers, for 64 bits. From 3.13 on, a number is instead the index of the word of _Py_DebugOffsets
 * that holds the offset. That struct starts _PyRuntime, and keeps its layout within a minor version. */
/* clang-format off */
static const struct cpython_offsets layouts[NEWEST - OLDEST + 1] = {
    /*      runtime interpreter thread        cframe frame             code                     copies  bytes   string */
    /*  9 */ {32,   0, 8,       8,  176, 24,  0,     24, 32, 104, 116, 104, 112, 120, 40, 0,    0,  0,  16, 32, 16, 32, 48},
    /* 10 */ {32,   0, 8,       8,  176, 24,  0,     24, 32, 96,  108, 104, 112, 120, 40, 0,    0,  0,  16, 32, 16, 32, 48},
    /* 11 */ {40,   0, 16,      8,  152, 56,  8,     48, 32, 56,  69,  112, 120, 136, 72, 184,  0,  0,  16, 32, 16, 32, 48},
    /* 12 */ {40,   0, 72,      8,  144, 56,  0,     8,  0,  56,  70,  112, 120, 136, 68, 192,  0,  0,  16, 32, 16, 32, 40},
    /* 13 */ {5,    8, 9,       21, 25,  23,  0,     29, 30, 31,  33,  35,  36,  38,  39, 43,   0,  0,  65, 66, 69, 68, 70},
    /* 14 */ {5,    8, 9,       24, 28,  26,  0,     32, 33, 34,  36,  40,  41,  43,  44, 48,   38, 49, 75, 76, 79, 78, 80},
};
/* clang-format on */

/* The interpreter is linked into the executable, or is a library; extensions need its symbols either way. */
static uint64_t find_export(const char *name)
{
    for (struct module *module = target.modules; module < target.modules + target.module_count; module++) {
        if (!module->is_executable && strncmp(module_name(module), "libpython3", strlen("libpython3")) != 0)
            continue;
        uint64_t address = image_find_export(&module_at(module->start)->image, name);
        if (address)
            return address + module->bias;
    }
    return 0;
}

/* Py_Version came with 3.11. Each version before it is known by a function that it has added. */
static int find_minor_version(void)
{
    uint64_t address = find_export("Py_Version");
    if (!address)
        return find_export("Py_NewRef") ? 10 : find_export("PyCMethod_New") ? 9 : 0;
    uint64_t version = target_word(address);
    return version >> 24 == 3 ? (int)(version >> 16 & 0xff) : 0;
}

static bool apply_debug_offsets(struct cpython *python)
{
    enum { FREE_THREADED = 2, WORDS = 81 };
    uint64_t words[WORDS], offsets[sizeof python->at / sizeof(uint64_t)];
    if (!target_read(python->runtime, words, sizeof words) || memcmp(words, "xdebugpy", sizeof *words) != 0)
        return false;
    python->is_free_threaded = words[FREE_THREADED];
    memcpy(offsets, &python->at, sizeof offsets);
    for (size_t i = 0; i < COUNT_OF(offsets); i++)
        offsets[i] = offsets[i] ? words[offsets[i]] : 0;
    memcpy(&python->at, offsets, sizeof offsets);
    return true;
}

const struct cpython *cpython_find(void)
{
    static struct cpython python;
    python.runtime = find_export("_PyRuntime");
    python.minor = python.runtime ? find_minor_version() : 0;
    if (python.minor < OLDEST || python.minor > NEWEST)
        return NULL;
    python.at = layouts[python.minor - OLDEST];
    return python.minor < FIRST_WITH_DEBUG_OFFSETS || apply_debug_offsets(&python) ? &python : NULL;
}
