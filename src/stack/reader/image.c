#include "stack/reader/image.h"

#include <elf.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

/* NULL unless the file holds all of it. */
static const void *part(const struct image *image, uint64_t offset, uint64_t bytes)
{
    return offset < image->length && bytes <= image->length - offset ? image->bytes + offset : NULL;
}

void image_open(struct image *image, int file)
{
    struct stat status;
    *image = (struct image){0};
    if (fstat(file, &status) != 0 || (size_t)status.st_size < sizeof(Elf64_Ehdr))
        return;
    const char *bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (bytes != MAP_FAILED && memcmp(bytes, ELFMAG, SELFMAG) == 0 && bytes[EI_CLASS] == ELFCLASS64)
        *image = (struct image){bytes, (size_t)status.st_size};
}

/* These two give NULL past the last. */
static const Elf64_Phdr *segment_at(const struct image *image, size_t index)
{
    const Elf64_Ehdr *header = part(image, 0, sizeof *header);
    size_t bytes = sizeof(Elf64_Phdr);
    return header && index < header->e_phnum ? part(image, header->e_phoff + index * bytes, bytes) : NULL;
}

static const Elf64_Shdr *section_at(const struct image *image, size_t index)
{
    const Elf64_Ehdr *header = part(image, 0, sizeof *header);
    size_t bytes = sizeof(Elf64_Shdr);
    return header && index < header->e_shnum ? part(image, header->e_shoff + index * bytes, bytes) : NULL;
}

uint64_t image_code_address(const struct image *image, uint64_t offset)
{
    const Elf64_Phdr *segment;
    for (size_t i = 0; (segment = segment_at(image, i)); i++)
        if (segment->p_type == PT_LOAD && segment->p_flags & PF_X && offset < segment->p_offset + segment->p_filesz)
            return segment->p_vaddr - segment->p_offset + offset;
    return offset;
}

bool image_is_in_plt(const struct image *image, uint64_t address)
{
    static const char prefix[] = ".plt"; /* also of .plt.sec and .plt.got */
    const Elf64_Ehdr *header = part(image, 0, sizeof *header);
    const Elf64_Shdr *section, *names = header ? section_at(image, header->e_shstrndx) : NULL;
    for (size_t i = 0; names && (section = section_at(image, i)); i++) {
        const char *name = part(image, names->sh_offset + section->sh_name, strlen(prefix));
        if (name && memcmp(name, prefix, strlen(prefix)) == 0 && address - section->sh_addr < section->sh_size)
            return true;
    }
    return false;
}

/* ---- Symbols ---- */

struct symbols {
    const Elf64_Sym *first, *end;
    const char *names;
    size_t name_bytes;
};

static struct symbols find_symbols(const struct image *image, Elf64_Word type)
{
    const Elf64_Shdr *table, *strings;
    for (size_t i = 0; (table = section_at(image, i)); i++) {
        if (table->sh_type != type || !(strings = section_at(image, table->sh_link)))
            continue;
        const Elf64_Sym *first = part(image, table->sh_offset, table->sh_size);
        const char *names = part(image, strings->sh_offset, strings->sh_size);
        if (first && names && strings->sh_size && !names[strings->sh_size - 1])
            return (struct symbols){first, first + table->sh_size / sizeof *first, names, strings->sh_size};
    }
    return (struct symbols){0};
}

static const char *symbol_name(const struct symbols *symbols, const Elf64_Sym *symbol)
{
    return symbol->st_name < symbols->name_bytes ? symbols->names + symbol->st_name : "";
}

uint64_t image_find_export(const struct image *image, const char *name)
{
    struct symbols symbols = find_symbols(image, SHT_DYNSYM);
    for (const Elf64_Sym *symbol = symbols.first; symbol != symbols.end; symbol++)
        if (symbol->st_shndx != SHN_UNDEF && strcmp(symbol_name(&symbols, symbol), name) == 0)
            return symbol->st_value;
    return 0;
}

/* Of a function's aliases, the shortest is the one that programs call: read, and not __libc_read. */
static const char *function_name(struct symbols symbols, uint64_t address)
{
    const char *best = NULL;
    for (const Elf64_Sym *symbol = symbols.first; symbol != symbols.end; symbol++) {
        if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC || address - symbol->st_value >= symbol->st_size)
            continue;
        const char *name = symbol_name(&symbols, symbol);
        if (symbol->st_shndx != SHN_UNDEF && *name && (!best || strlen(name) < strlen(best)))
            best = name;
    }
    return best;
}

const char *image_function_name(const struct image *image, uint64_t address)
{
    const char *name = function_name(find_symbols(image, SHT_DYNSYM), address);
    return name ? name : function_name(find_symbols(image, SHT_SYMTAB), address);
}

/* ---- The index of the unwinding tables ---- */

/* .eh_frame_hdr, in the encodings that linkers use. Its entries are sorted, and relative to its own address. */
struct frame_index {
    uint8_t version_and_encodings[4];
    int32_t tables;
    uint32_t count;
    struct {
        int32_t function, table;
    } entries[];
};

bool image_function_range(const struct image *image, uint64_t address, uint64_t *start, uint64_t *end)
{
    const Elf64_Phdr *segment;
    for (size_t i = 0; (segment = segment_at(image, i)) && segment->p_type != PT_GNU_EH_FRAME; i++)
        continue;
    const struct frame_index *index = segment ? part(image, segment->p_offset, sizeof *index) : NULL;
    if (!index || memcmp(index->version_and_encodings, "\x01\x1b\x03\x3b", 4) != 0 ||
        !part(image, segment->p_offset, sizeof *index + index->count * sizeof *index->entries))
        return false;
    *start = 0;
    *end = UINT64_MAX;
    for (uint32_t low = 0, high = index->count; low < high;) {
        uint32_t middle = low + (high - low) / 2;
        uint64_t function = segment->p_vaddr + (uint64_t)(int64_t)index->entries[middle].function;
        if (function <= address) {
            *start = function;
            low = middle + 1;
        } else {
            *end = function;
            high = middle;
        }
    }
    return *start;
}
