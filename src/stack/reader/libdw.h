/* elfutils' library, loaded at run time. */
#ifndef STACK_READER_LIBDW_H
#define STACK_READER_LIBDW_H

#include "stack/reader/target.h"

#include <dwarf.h>
#include <elfutils/libdwfl.h>

/* clang-format off */
#define LIBDW_CALLS(X)                                                                                           \
    X(dwfl_version) X(dwfl_begin) X(dwfl_report_elf) X(dwfl_report_end) X(dwfl_standard_find_debuginfo)          \
    X(dwfl_module_eh_cfi) X(dwfl_module_dwarf_cfi) X(dwfl_module_nextcu) X(dwfl_module_addrinfo)                 \
    X(dwarf_cfi_addrframe) X(dwarf_frame_info) X(dwarf_frame_cfa) X(dwarf_frame_register)                        \
    X(dwarf_haspc) X(dwarf_child) X(dwarf_siblingof) X(dwarf_tag) X(dwarf_attr) X(dwarf_attr_integrate)          \
    X(dwarf_formstring) X(dwarf_formudata) X(dwarf_getsrc_die) X(dwarf_lineno) X(dwarf_linesrc)                  \
    X(dwarf_getsrcfiles) X(dwarf_filesrc)
/* clang-format on */

#define LIBDW_DECLARE(name) __typeof__(name) *(name);
extern struct libdw {
    LIBDW_CALLS(LIBDW_DECLARE)
} libdw;

/* NULL once it is loaded, or else why it cannot be. */
const char *libdw_load(void);

/* The module at its file's own addresses; or NULL, as without libdw. Debug information is read only when needed. */
Dwfl_Module *libdw_module(struct module *module);

#endif
