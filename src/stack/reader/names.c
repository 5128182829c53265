/* Functions and files as a report shows them. */
#include "stack/reader/reader.h"

#include <ctype.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static bool is_inside_character(char byte)
{
    return (byte & 0xc0) == 0x80; /* in UTF-8 */
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

void frame_set_function(struct stack_frame *frame, const char *name)
{
    size_t length = strlen(name);
    bool is_cut = length >= sizeof frame->function;
    if (is_cut)
        for (length = sizeof frame->function - sizeof "..."; length && is_inside_character(name[length]);)
            length--;
    memset(frame->function, 0, sizeof frame->function);
    text_append(frame->function, sizeof frame->function, "%.*s%s", (int)length, name, is_cut ? "..." : "");
}

void frame_set_file(struct stack_frame *frame, const char *path)
{
    size_t length = strlen(path);
    bool is_cut = length >= sizeof frame->file;
    if (is_cut)
        for (path += length - (sizeof frame->file - sizeof "..."); is_inside_character(*path);)
            path++;
    memset(frame->file, 0, sizeof frame->file);
    text_append(frame->file, sizeof frame->file, "%s%s", is_cut ? "..." : "", path);
}

/* ---- C++ ---- */

/* A process that has C++ functions has a C++ library, but for a static one. The caller frees the result. */
static char *demangle(const char *symbol)
{
    static const char *const libraries[] = {"libstdc++.so.6", "libc++abi.so.1"};
    static char *(*cxa_demangle)(const char *symbol, char *buffer, size_t *length, int *status);
    for (size_t i = 0; i < COUNT_OF(libraries) && !cxa_demangle; i++) {
        void *library = dlopen(libraries[i], RTLD_LAZY);
        *(void **)&cxa_demangle = library ? dlsym(library, "__cxa_demangle") : NULL;
    }
    return cxa_demangle ? cxa_demangle(symbol, NULL, NULL, &(int){0}) : NULL;
}

/* The length of "operator<<", "operator()", "operator new[]" or the like at `text`; or 0. */
static size_t operator_length(const char *text)
{
    size_t length = strlen("operator");
    if (!starts_with(text, "operator"))
        return 0;
    if (text[length] == ' ')
        return length + strcspn(text + length, "(<");
    if (text[length] == '(')
        return length + strlen("()");
    /* A template's arguments follow, after a space if the operator ends in their bracket. */
    return length + strspn(text + length, text[length] == '<' ? "<=>" : "+-*/%^&|~!=>,[]");
}

/* The length of " const &" or the like, after the parameters that end at `text`. */
static size_t qualifiers_length(const char *text)
{
    size_t length = 0;
    while (starts_with(text + length, " const") || starts_with(text + length, " volatile") ||
           starts_with(text + length, " &"))
        length += 1 + strcspn(text + length + 1, " :");
    return length;
}

/* Keeps the qualified name: "void a::b<int>::c(int) const" becomes "a::b::c". */
static void shorten(const char *text, char name[ERROR_BYTES])
{
    static const char anonymous[] = "(anonymous namespace)::";
    for (int depth = 0; *text;) {
        size_t length = depth ? 0 : operator_length(text);
        if (length) {
            text_append(name, ERROR_BYTES, "%.*s", (int)length, text);
        } else if (starts_with(text, anonymous)) {
            length = strlen(anonymous);
        } else if (strchr("(<[", *text)) {
            depth++;
        } else if (depth) {
            depth -= strchr(")>]", *text) != NULL;
            length = !depth && *text == ')' ? 1 + qualifiers_length(text + 1) : 1;
        } else if (*text != ' ') {
            text_append(name, ERROR_BYTES, "%c", *text);
        } else if (text[1] != '<') {
            *name = '\0'; /* that was the return type */
        }
        text += length ? length : 1;
    }
}

/* ---- Fortran ---- */

/* A module's procedure, as gfortran, Intel's compilers and Flang spell it. Their names are in lower case. */
static bool name_procedure(const char *symbol, char name[ERROR_BYTES])
{
    static const struct {
        const char *start, *middle, *end;
    } schemes[] = {{"__", "_MOD_", ""}, {"", "_mp_", "_"}, {"_QM", "P", ""}};
    for (size_t i = 0; i < COUNT_OF(schemes); i++) {
        if (!starts_with(symbol, schemes[i].start))
            continue;
        const char *module = symbol + strlen(schemes[i].start), *middle = strstr(module, schemes[i].middle);
        if (!middle || !islower((unsigned char)*module))
            continue;
        const char *procedure = middle + strlen(schemes[i].middle);
        int length = (int)strlen(procedure) - (int)strlen(schemes[i].end);
        if (length > 0 && strcmp(procedure + length, schemes[i].end) == 0)
            return text_append(name, ERROR_BYTES, "%.*s::%.*s", (int)(middle - module), module, length, procedure);
    }
    return false;
}

/* A dot starts the name of a copy that the compiler has made, like ".constprop.0", and "@" a version. */
bool frame_set_symbol(struct stack_frame *frame, const char *symbol)
{
    char name[ERROR_BYTES] = "", *plain = strndup(symbol, strcspn(symbol + 1, ".@") + 1);
    char *demangled = plain && starts_with(plain, "_Z") ? demangle(plain) : NULL;
    if (demangled)
        shorten(demangled, name);
    bool is_mangled = *name || (plain && name_procedure(plain, name));
    frame_set_function(frame, is_mangled ? name : plain ? plain : symbol);
    free(demangled);
    free(plain);
    return is_mangled;
}
