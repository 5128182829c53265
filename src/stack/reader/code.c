/* What a few machine instructions say about a frame, where the unwinding tables are not enough. */
#include "stack/reader/reader.h"

#include <string.h>
#include <sys/syscall.h>

static bool find_function(uint64_t address, uint64_t *start, uint64_t *end)
{
    const struct module *module = module_at(address);
    if (!module || !image_function_range(&module->image, address - module->bias, start, end))
        return false;
    *start += module->bias;
    *end = min_size(*end, module->end - module->bias) + module->bias;
    return true;
}

#ifdef __x86_64__

/* ---- Calls ---- */

static int64_t displacement_at(const uint8_t *code)
{
    int32_t value;
    memcpy(&value, code, sizeof value);
    return value;
}

/* The length of an indirect call, from its second byte. */
static int indirect_call_length(const uint8_t *code)
{
    int mode = code[1] >> 6, base = code[1] & 7;
    bool has_index = mode != 3 && base == 4, is_absolute = mode == 0 && (has_index ? code[2] & 7 : base) == 5;
    return 2 + has_index + (mode == 1 ? 1 : mode == 2 || is_absolute ? 4 : 0);
}

/* It follows a call, or is where a signal's handler returns to. */
static bool is_return_address(uint64_t address)
{
    enum { LONGEST = 7 };
    static const uint8_t sigreturn[] = {0x48, 0xc7, 0xc0, SYS_rt_sigreturn, 0, 0, 0, 0x0f, 0x05};
    uint8_t code[LONGEST + sizeof sigreturn];
    if (!module_at(address) || !target_read(address - LONGEST, code, sizeof code))
        return false;
    for (int i = 0; i < LONGEST - 1; i++)
        if (code[i] == 0xff && (code[i + 1] >> 3 & 7) == 2 && i + indirect_call_length(code + i) == LONGEST)
            return true;
    return code[LONGEST - 5] == 0xe8 || memcmp(code + LONGEST, sigreturn, sizeof sigreturn) == 0;
}

/* Where a direct call leads, also through the PLT or the GOT; or 0. */
static uint64_t find_callee(uint64_t address)
{
    uint8_t code[11];
    if (!module_at(address) || !target_read(address - 6, code, 6))
        return 0;
    uint64_t operand = address + (uint64_t)displacement_at(code + 2);
    if (code[0] == 0xff && code[1] == 0x15) /* call *operand(%rip) */
        return target_word(operand);
    if (code[1] != 0xe8 || !target_read(operand, code, sizeof code))
        return 0;
    size_t at = memcmp(code, "\xf3\x0f\x1e\xfa", 4) == 0 ? 4 : 0; /* endbr64 */
    at += code[at] == 0xf2;                                       /* bnd */
    bool is_stub = code[at] == 0xff && code[at + 1] == 0x25;      /* jmp *slot(%rip) */
    return is_stub ? target_word(operand + at + 6 + (uint64_t)displacement_at(code + at + 2)) : operand;
}

/* ---- The frame pointer ---- */

/* How far the prologue has lowered the stack pointer after its pushes. Fails if anything else may have moved it:
 * alloca(), an alignment, a call's arguments, or an epilogue. Bytes that only look like such instructions err on the
 * safe side. */
static bool measure_locals(uint64_t start, uint64_t end, uint64_t pc, uint64_t *bytes)
{
    enum { PADDING = 8, PROLOGUE = 128, SUB_RSP = 0xec, ADD_RSP = 0xc4, AND_RSP = 0xe4, PAGE = 4096 };
    static uint8_t code[(1 << 20) + PADDING];
    size_t length = end - start, here = pc - start;
    if (length > sizeof code - PADDING || !target_read(start, code, length) ||
        !memmem(code, min_size(here, PROLOGUE), "\x48\x89\xe5", 3)) /* mov %rsp,%rbp */
        return false;
    memset(code + length, 0, PADDING);
    *bytes = 0;
    for (const uint8_t *at = code; at < code + length; at++) {
        if ((at[0] & ~4) != 0x48) /* a prefix for 64 bits, whose destination may be %rsp */
            continue;
        bool has_constant = at[1] == 0x81 || at[1] == 0x83, is_from_register = (at[2] & 0xc7) == 0xc4;
        if (((at[1] == 0x29 || at[1] == 0x89) && is_from_register) || (has_constant && at[2] == AND_RSP))
            return false;
        bool lowers = has_constant && (at[2] == SUB_RSP || (at[1] == 0x83 && at[2] == ADD_RSP && at[3] == 0x80));
        if (lowers && !*bytes && at < code + min_size(here, PROLOGUE))
            *bytes = at[1] == 0x83 ? at[3] : (uint64_t)displacement_at(at + 3);
    }
    const uint8_t *next = code + here;
    bool pops =
        (next[next[0] == 0x41] & ~7) == 0x58 || (next[0] == 0x48 && (next[1] & ~2) == 0x81 && next[2] == ADD_RSP);
    return !pops && *bytes != PAGE; /* a large frame may be made a page at a time */
}

/* /proc gives no frame pointer, and a system call's wrapper seldom saves it. It points to the caller's, which is
 * followed by the return address. Locals may hold such pairs from earlier calls, so a pair counts only if it is just
 * where the prologue has put it, or if no other one returns from this function. */
uint64_t code_find_frame_pointer(const struct snapshot *snapshot, const struct registers *registers, uint64_t address,
                                 uint64_t saved_bytes)
{
    enum { ALIGNMENT = 16 };
    uint64_t start, end, locals, found = 0;
    uint64_t base = snapshot->registers.values[STACK_POINTER], lowest = registers->values[STACK_POINTER] + saved_bytes;
    if (!find_function(address, &start, &end))
        return 0;
    bool is_measured = measure_locals(start, end, registers->pc, &locals) && (lowest + locals) % ALIGNMENT == 0;
    if (is_measured && lowest + locals + ALIGNMENT > base + snapshot->length)
        return code_follows_call_of(target_word(lowest + locals + 8), address) ? lowest + locals : 0;
    for (uint64_t pair = round_up(is_measured ? lowest + locals : lowest, ALIGNMENT);
         pair >= base && pair + ALIGNMENT <= base + snapshot->length; pair += ALIGNMENT) {
        uint64_t return_address;
        memcpy(&return_address, snapshot->memory + (pair - base) + 8, sizeof return_address);
        if (is_measured && pair == lowest + locals && is_return_address(return_address))
            return pair;
        if (find_callee(return_address) != start)
            continue;
        if (found)
            return 0;
        found = pair;
    }
    return found;
}

#else

/* BL's six bits are followed by a signed number of instructions. */
static uint64_t find_callee(uint64_t address)
{
    uint32_t instruction;
    if (!module_at(address) || !target_read(address - 4, &instruction, 4) || instruction >> 26 != 0x25)
        return 0;
    return address - 4 + (uint64_t)((int64_t)(int32_t)(instruction << 6) / 16);
}

/* Here a function that needs its frame pointer to be unwound is rare, and so is a callee that does not save it. */
uint64_t code_find_frame_pointer(const struct snapshot *snapshot, const struct registers *registers, uint64_t address,
                                 uint64_t saved_bytes)
{
    (void)snapshot, (void)registers, (void)address, (void)saved_bytes;
    return 0;
}

#endif

bool code_follows_call_of(uint64_t address, uint64_t callee)
{
    uint64_t start, end;
    return find_function(callee, &start, &end) && find_callee(address) == start;
}
