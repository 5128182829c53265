#include "stack/reader/libdw.h"

#include <dlfcn.h>

#define LOAD(name) &&(*(void **)&libdw.name = dlsym(library, #name))

struct libdw libdw;

const char *libdw_load(void)
{
    static bool is_tried;
    static char problem[ERROR_BYTES];
    if (!is_tried) {
        is_tried = true;
        void *library = dlopen("libdw.so.1", RTLD_LAZY);
        if (!(library LIBDW_CALLS(LOAD)))
            text_append(problem, sizeof problem, "%s", dlerror());
    }
    return *problem ? problem : NULL;
}

/* The standard search finds separate debug files by build id and by debug link. It would ask a server only if
 * DEBUGINFOD_URLS were set. */
Dwfl_Module *libdw_module(struct module *module)
{
    static Dwfl_Callbacks callbacks;
    if (module->dwfl || !module->image.length || libdw_load())
        return module->dwfl;
    callbacks.find_debuginfo = libdw.dwfl_standard_find_debuginfo;
    Dwfl *session = libdw.dwfl_begin(&callbacks);
    if (session) {
        module->dwfl = libdw.dwfl_report_elf(session, module->path, module->path, module->file, 0, true);
        libdw.dwfl_report_end(session, NULL, NULL);
    }
    return module->dwfl;
}
