#include "stack/reader/target.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct target target;

bool target_read(uint64_t address, void *into, size_t bytes)
{
    return pread(MEMORY_DESCRIPTOR, into, bytes, (off_t)address) == (ssize_t)bytes;
}

uint64_t target_word(uint64_t address)
{
    uint64_t word;
    return target_read(address, &word, sizeof word) ? word : 0;
}

/* The line is "START-END PERMISSIONS OFFSET DEVICE INODE PATH". */
static void add_module(char *line, const char *executable)
{
    static const char deleted[] = " (deleted)";
    struct module module = {.start = strtoull(line, &line, 16), .file = -1};
    module.end = strtoull(line + 1, &line, 16);
    if (line[strlen(" rw")] != 'x')
        return;
    module.offset = strtoull(line + strlen(" rwxp"), &line, 16);
    line[strcspn(line, "\n")] = '\0';
    line += strcspn(line, "/[");
    module.is_executable = *line && strcmp(line, executable) == 0;
    size_t length = strlen(line);
    module.is_deleted = length > strlen(deleted) && strcmp(line + length - strlen(deleted), deleted) == 0;
    module.path = length ? strndup(line, length - module.is_deleted * strlen(deleted)) : strdup("[anonymous]");
    target.modules = reallocarray(target.modules, target.module_count + 1, sizeof module);
    if (!module.path || !target.modules)
        exit(ENOMEM);
    target.modules[target.module_count++] = module;
}

int target_open(pid_t process)
{
    char executable[PATH_MAX] = "", *line = NULL;
    size_t capacity = 0;
    FILE *maps = NULL;
    target.process = process;
    if (readlink(TEXT("/proc/%d/exe", process), executable, sizeof executable - 1) < 0 ||
        !(maps = fopen(TEXT("/proc/%d/maps", process), "re")))
        return errno;
    while (getline(&line, &capacity, maps) > 0)
        add_module(line, executable);
    free(line);
    fclose(maps);
    return 0;
}

/* The kernel's own library has no file, but is mapped whole. */
static int copy_vdso(const struct module *module)
{
    size_t bytes = module->end - module->start;
    char *copy = malloc(bytes);
    int file = copy && target_read(module->start, copy, bytes) ? memfd_create("vdso", MFD_CLOEXEC) : -1;
    if (file >= 0 && write(file, copy, bytes) < 0) {
        close(file);
        file = -1;
    }
    free(copy);
    return file;
}

/* What now has a deleted library's name is another library. An executable can be had even so. */
static int open_file(const struct module *module)
{
    if (module->is_executable)
        return open(TEXT("/proc/%d/exe", target.process), O_RDONLY | O_CLOEXEC);
    if (strcmp(module->path, "[vdso]") == 0)
        return copy_vdso(module);
    return *module->path == '/' && !module->is_deleted ? open(module->path, O_RDONLY | O_CLOEXEC) : -1;
}

struct module *module_at(uint64_t address)
{
    for (struct module *module = target.modules; module < target.modules + target.module_count; module++) {
        if (address < module->start || address >= module->end)
            continue;
        if (!module->is_open) {
            module->is_open = true;
            module->file = open_file(module);
            image_open(&module->image, module->file);
            module->bias = module->start - image_code_address(&module->image, module->offset);
        }
        return module;
    }
    return NULL;
}

const char *module_name(const struct module *module)
{
    const char *slash = strrchr(module->path, '/');
    return slash ? slash + 1 : module->path;
}
