/* From addresses to functions, files and lines. */
#include "stack/reader/libdw.h"
#include "stack/reader/reader.h"

#include <inttypes.h>
#include <string.h>

/* The functions that have an address: those that are inlined, the innermost first, and last the one that was called. */
struct scopes {
    int count;
    Dwarf_Die functions[MAX_STACK_FRAMES];
};

/* Not by .debug_aranges, which Clang leaves out. */
static Dwarf_Die *find_unit(Dwfl_Module *file, uint64_t address, Dwarf_Addr *bias)
{
    Dwarf_Die *unit = NULL;
    while ((unit = libdw.dwfl_module_nextcu(file, unit, bias)) && libdw.dwarf_haspc(unit, address - *bias) <= 0)
        continue;
    return unit;
}

static bool may_hold_code(int tag)
{
    return tag == DW_TAG_subprogram || tag == DW_TAG_inlined_subroutine || tag == DW_TAG_lexical_block ||
           tag == DW_TAG_namespace || tag == DW_TAG_module || tag == DW_TAG_structure_type || tag == DW_TAG_class_type;
}

/* A lambda, or a procedure that another contains, is listed inside a function whose addresses do not include its own.
 * Returns whether the list is complete. */
static bool find_scopes(Dwarf_Die *parent, uint64_t address, struct scopes *scopes)
{
    Dwarf_Die child;
    for (int end = libdw.dwarf_child(parent, &child); !end && !scopes->count;
         end = libdw.dwarf_siblingof(&child, &child)) {
        int tag = libdw.dwarf_tag(&child);
        if (!may_hold_code(tag))
            continue;
        if (find_scopes(&child, address, scopes))
            return true;
        if ((tag == DW_TAG_subprogram || tag == DW_TAG_inlined_subroutine) && libdw.dwarf_haspc(&child, address) > 0) {
            scopes->functions[scopes->count++] = child;
            return tag == DW_TAG_subprogram || scopes->count == MAX_STACK_FRAMES;
        }
    }
    return false;
}

static const char *text_of(Dwarf_Die *entry, unsigned name)
{
    return libdw.dwarf_formstring(libdw.dwarf_attr_integrate(entry, name, &(Dwarf_Attribute){0}));
}

static Dwarf_Word number_of(Dwarf_Die *entry, unsigned name)
{
    Dwarf_Word number;
    return libdw.dwarf_formudata(libdw.dwarf_attr(entry, name, &(Dwarf_Attribute){0}), &number) == 0 ? number : 0;
}

/* A mangled symbol has the class or module too. Of the others, only Fortran's differ from the source, by underscores.
 */
static void name_function(struct stack_frame *frame, Dwarf_Die *function, const char *symbol)
{
    symbol = symbol ? symbol : text_of(function, DW_AT_linkage_name);
    bool is_mangled = symbol && *symbol && frame_set_symbol(frame, symbol);
    const char *name = text_of(function, DW_AT_name);
    if (name && *name && !is_mangled && (!symbol || !*symbol || frame->function[strlen(frame->function) - 1] == '_'))
        frame_set_symbol(frame, name);
}

/* Appends the frames of an address, each starting as a copy of `plain`. Fails if it has no debug information. */
static bool add_source_frames(Dwfl_Module *file, uint64_t address, const char *symbol, const struct stack_frame *plain,
                              struct stack *stack)
{
    Dwarf_Addr bias;
    Dwarf_Die *unit = find_unit(file, address, &bias);
    Dwarf_Line *row = unit ? libdw.dwarf_getsrc_die(unit, address - bias) : NULL;
    Dwarf_Files *sources;
    int line;
    if (!row || libdw.dwarf_lineno(row, &line) != 0 || libdw.dwarf_getsrcfiles(unit, &sources, NULL) != 0)
        return false;
    const char *path = libdw.dwarf_linesrc(row, NULL, NULL);
    struct scopes scopes = {0};
    find_scopes(unit, address - bias, &scopes);
    struct stack_frame *frame;
    for (int i = 0; i < (scopes.count ? scopes.count : 1) && (frame = stack_push(stack)); i++) {
        *frame = *plain;
        if (path && line > 0) {
            frame_set_file(frame, path);
            frame->line = line;
            frame->owner = owner_of_source(path, plain->owner);
        }
        if (!scopes.count) /* as in assembly, or with split debug information */
            break;
        Dwarf_Die *function = &scopes.functions[i];
        name_function(frame, function, libdw.dwarf_tag(function) == DW_TAG_subprogram ? symbol : NULL);
        path = libdw.dwarf_filesrc(sources, number_of(function, DW_AT_call_file), NULL, NULL);
        line = (int)number_of(function, DW_AT_call_line);
    }
    return true;
}

/* From a separate debug file, or the compressed table that Fedora leaves in a stripped one. */
static const char *find_debug_symbol(Dwfl_Module *file, uint64_t address)
{
    GElf_Off offset;
    GElf_Sym symbol;
    const char *name = libdw.dwfl_module_addrinfo(file, address, &offset, &symbol, NULL, NULL, NULL);
    return name && *name && offset < symbol.st_size ? name : NULL;
}

static void add_frames(uint64_t address, enum detail detail, struct stack *stack)
{
    struct module *module = module_at(address);
    struct stack_frame plain = {.owner = module ? owner_of_module(module) : FRAME_PROGRAM}, *frame;
    bool wants_lines = plain.owner == FRAME_PROGRAM ? detail >= PROGRAM_LINES
                                                    : plain.owner != FRAME_COMMUNICATION && detail >= LIBRARY_LINES;
    Dwfl_Module *file = module && wants_lines ? libdw_module(module) : NULL;
    address -= module ? module->bias : 0;
    const char *symbol = module ? image_function_name(&module->image, address) : NULL;
    if (!symbol && file)
        symbol = find_debug_symbol(file, address);
    if (symbol)
        frame_set_symbol(&plain, symbol);
    else
        frame_set_function(&plain, TEXT("0x%" PRIx64, address));
    frame_set_file(&plain, module ? module->path : "[unmapped]");
    if (!(file && add_source_frames(file, address, symbol, &plain, stack)) && (frame = stack_push(stack)))
        *frame = plain;
}

void symbolize(const struct backtrace *backtrace, enum detail detail, struct stack *stack)
{
    stack->frame_count = 0;
    stack->is_cut = backtrace->is_cut;
    for (int i = 0; i < backtrace->count; i++)
        add_frames(backtrace->addresses[i], detail, stack);
}
