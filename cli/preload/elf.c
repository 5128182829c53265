/* Reads the names in a library's dynamic section. The file may be damaged, which is for the loader to report. */
#include "preload/preload.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

extern const ElfW(Ehdr) __ehdr_start; /* this library's own header, from the linker */

/* NULL if that range is not in the file. */
static const void *range(const struct elf *elf, size_t offset, size_t bytes)
{
    return offset <= elf->size && bytes <= elf->size - offset ? elf->bytes + offset : NULL;
}

static size_t value_of(const struct elf *elf, ElfW(Sxword) tag)
{
    for (size_t i = 0; elf->dynamic && i < elf->dynamic_count; i++)
        if (elf->dynamic[i].d_tag == tag)
            return elf->dynamic[i].d_un.d_val;
    return 0;
}

static bool find_strings(struct elf *elf)
{
    const ElfW(Ehdr) *header = range(elf, 0, sizeof *header);
    if (!header || memcmp(header, &__ehdr_start, EI_VERSION) != 0 || header->e_machine != __ehdr_start.e_machine)
        return false;
    const ElfW(Phdr) *segments = range(elf, header->e_phoff, header->e_phnum * sizeof *segments);
    for (int i = 0; segments && i < header->e_phnum; i++) {
        if (segments[i].p_type == PT_DYNAMIC && (elf->dynamic = range(elf, segments[i].p_offset, segments[i].p_filesz)))
            elf->dynamic_count = segments[i].p_filesz / sizeof *elf->dynamic;
    }
    size_t address = value_of(elf, DT_STRTAB);
    elf->strings_size = value_of(elf, DT_STRSZ);
    for (int i = 0; segments && i < header->e_phnum; i++)
        if (segments[i].p_type == PT_LOAD && address - segments[i].p_vaddr < segments[i].p_filesz)
            elf->strings = range(elf, address - segments[i].p_vaddr + segments[i].p_offset, elf->strings_size);
    return elf->strings && elf->strings_size && !elf->strings[elf->strings_size - 1];
}

bool elf_open(struct elf *elf, const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return false;
    struct stat status;
    void *bytes =
        fstat(fd, &status) == 0 ? mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fd, 0) : MAP_FAILED;
    close(fd);
    if (bytes == MAP_FAILED)
        return false;
    *elf = (struct elf){.bytes = bytes, .size = (size_t)status.st_size};
    if (find_strings(elf))
        return true;
    elf_close(elf);
    return false;
}

void elf_close(struct elf *elf)
{
    munmap((void *)elf->bytes, elf->size);
}

const char *elf_next(const struct elf *elf, ElfW(Sxword) tag, size_t *cursor)
{
    while (*cursor < elf->dynamic_count && elf->dynamic[*cursor].d_tag != DT_NULL) {
        const ElfW(Dyn) *entry = &elf->dynamic[(*cursor)++];
        if (entry->d_tag == tag && entry->d_un.d_val < elf->strings_size)
            return elf->strings + entry->d_un.d_val;
    }
    return NULL;
}

const char *elf_first(const struct elf *elf, ElfW(Sxword) tag)
{
    return elf_next(elf, tag, &(size_t){0});
}
