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

/* Where the code at `address` leads if it is a stub of the PLT, or else that address; 0 if it cannot be read. */
static uint64_t follow_stub(uint64_t address)
{
    uint8_t code[11];
    if (!target_read(address, code, sizeof code))
        return 0;
    size_t at = memcmp(code, "\xf3\x0f\x1e\xfa", 4) == 0 ? 4 : 0; /* endbr64 */
    at += code[at] == 0xf2;                                       /* bnd */
    bool is_stub = code[at] == 0xff && code[at + 1] == 0x25;      /* jmp *slot(%rip) */
    return is_stub ? target_word(address + at + 6 + (uint64_t)displacement_at(code + at + 2)) : address;
}

/* Where a direct call leads, also through the PLT or the GOT; or 0. */
static uint64_t find_callee(uint64_t address)
{
    uint8_t code[6];
    if (!module_at(address) || !target_read(address - sizeof code, code, sizeof code))
        return 0;
    uint64_t operand = address + (uint64_t)displacement_at(code + 2);
    if (code[0] == 0xff && code[1] == 0x15) /* call *operand(%rip) */
        return target_word(operand);
    return code[1] == 0xe8 ? follow_stub(operand) : 0;
}

/* Whether the function at `caller` has a jump to `function`, as a tail call or a wrapper does. */
static bool jumps_to(uint64_t caller, uint64_t function)
{
    enum { JUMP_BYTES = 5 };
    uint8_t code[4096];
    uint64_t start, end;
    size_t length = find_function(caller, &start, &end) ? min_size(end - start, sizeof code) : 0;
    if (!length || !target_read(start, code, length))
        return false;
    for (size_t i = 0; i + 2 <= length; i++) {
        if (code[i] == 0xeb && start + i + 2 + (uint64_t)(int8_t)code[i + 1] == function)
            return true;
        if (code[i] == 0xe9 && i + JUMP_BYTES <= length &&
            follow_stub(start + i + JUMP_BYTES + (uint64_t)displacement_at(code + i + 1)) == function)
            return true;
    }
    return false;
}

/* Whether the call that returns to `address` can have entered `function`. One by a pointer can enter any. */
static bool may_enter(uint64_t address, uint64_t function)
{
    uint64_t callee = find_callee(address);
    return !callee || callee == function || jumps_to(callee, function);
}

/* ---- The frame pointer ---- */

/* How far the stack pointer is below the registers that the prologue has pushed, at a call. */
struct frame_size {
    uint64_t locals;
    uint64_t slack; /* the most that an alignment and the call's arguments can add */
};

/* Fails if the size has no bound, as with alloca(). This decodes no instructions, but only searches for those that move
 * %rsp, so other bytes that look like them make it fail or widen the slack. */
static bool measure_frame(uint64_t start, uint64_t end, struct frame_size *size)
{
    enum { ADD = 0xc4, AND = 0xe4, SUB = 0xec, PROLOGUE = 96, PADDING = 8, PAGE = 4096 };
    static uint8_t code[(1 << 20) + PADDING];
    size_t length = end - start;
    if (length > sizeof code - PADDING || !target_read(start, code, length))
        return false;
    const uint8_t *prologue = memmem(code, length, "\x48\x89\xe5", 3); /* mov %rsp,%rbp */
    uint64_t alignment = 0, arguments = 16;                            /* so few may be popped without an add */
    uint64_t later = 0;
    size->locals = 0;
    for (const uint8_t *at = prologue; at && at < code + length; at++) {
        if ((at[0] & ~4) != 0x48) /* a prefix for 64 bits, whose destination may be %rsp */
            continue;
        if ((at[1] == 0x29 || at[1] == 0x89) && (at[2] & 0xc7) == 0xc4) /* sub or mov, from a register */
            return false;
        if (at[1] != 0x81 && at[1] != 0x83)
            continue;
        int64_t constant = at[1] == 0x81 ? displacement_at(at + 3) : at[3] - 2 * (at[3] & 0x80);
        int64_t lowers = at[2] == SUB ? constant : at[2] == ADD ? -constant : 0;
        if (at[2] == AND)
            alignment = (uint64_t)-constant;
        else if (lowers > 0 && !size->locals && at < prologue + PROLOGUE)
            size->locals = (uint64_t)lowers;
        else if (lowers > 0)
            later = max_size(later, (uint64_t)lowers);
        else if (lowers < 0 && (uint64_t)-lowers != size->locals)
            arguments = max_size(arguments, (uint64_t)-lowers);
    }
    size->slack = alignment + arguments;
    /* What is lowered later and never raised is an alloca() of a constant. A large frame may be made by pages. */
    return prologue && later <= arguments && size->locals != PAGE && size->slack <= PAGE;
}

/* A frame pointer points to a record of two words: the caller's frame pointer, and the return address. Gives the record
 * from `low` to `high` that must be the function's, or 0. It is the only one there; or else no other follows
 * a call that can have entered the function. */
static uint64_t find_record(const struct snapshot *snapshot, uint64_t function, uint64_t low, uint64_t high)
{
    enum { ALIGNMENT = 16 };
    uint64_t last = 0, own = 0, caller, return_address;
    int records = 0, rivals = 0;
    for (uint64_t record = low / ALIGNMENT * ALIGNMENT; record <= high; record += ALIGNMENT) {
        if (!snapshot_word(snapshot, record, &caller) || !snapshot_word(snapshot, record + 8, &return_address) ||
            !is_return_address(return_address))
            continue;
        last = record;
        records++;
        if (!may_enter(return_address, function))
            continue;
        own = record;
        rivals++;
        if (caller == record + ALIGNMENT) /* the next is that of a caller that has no locals */
            break;
    }
    return records == 1 ? last : rivals == 1 ? own : 0;
}

/* A push, a pop or a sub from %rsp: the frame may be only partly there. */
static bool is_in_prologue_or_epilogue(uint64_t pc)
{
    uint8_t code[3];
    return !target_read(pc, code, sizeof code) || code[code[0] == 0x41] >> 4 == 5 ||
           (code[0] == 0x48 && (code[1] & ~2) == 0x81 && code[2] == 0xec);
}

/* The arguments of a function's last call are left for its epilogue to pop, by a `lea` from the frame pointer. */
static uint64_t bound_last_arguments(uint64_t return_address)
{
    enum { MOST = 64 };
    uint8_t code[3];
    return target_read(return_address, code, sizeof code) && memcmp(code, "\x48\x8d\x65", sizeof code) == 0 ? MOST : 0;
}

/* /proc gives no frame pointer, and a system call's wrapper seldom saves it. Locals may hold the records of earlier
 * calls, so the search starts past them. It covers them too if that proves nothing.
 */
uint64_t code_find_frame_pointer(const struct snapshot *snapshot, uint64_t address, uint64_t stack_pointer,
                                 uint64_t saved_bytes)
{
    uint64_t start, end;
    struct frame_size size;
    if (!find_function(address, &start, &end) || !measure_frame(start, end, &size))
        return 0;
    uint64_t low = stack_pointer + saved_bytes + size.locals, return_address;
    uint64_t high = low + max_size(size.slack, bound_last_arguments(address + 1));
    if (!snapshot_word(snapshot, high + 8, &return_address) && snapshot->length == sizeof snapshot->memory)
        return find_callee(target_word(low + 8)) == start ? low : 0;
    bool is_whole = address != snapshot->registers.pc || !is_in_prologue_or_epilogue(address);
    uint64_t record = is_whole ? find_record(snapshot, start, low, high) : 0;
    if (record && snapshot_word(snapshot, record + 8, &return_address) && may_enter(return_address, start))
        return record;
    return find_record(snapshot, start, stack_pointer, high);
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
uint64_t code_find_frame_pointer(const struct snapshot *snapshot, uint64_t address, uint64_t stack_pointer,
                                 uint64_t saved_bytes)
{
    (void)snapshot, (void)address, (void)stack_pointer, (void)saved_bytes;
    return 0;
}

#endif

bool code_follows_call_of(uint64_t address, uint64_t callee)
{
    uint64_t start, end;
    return find_function(callee, &start, &end) && find_callee(address) == start;
}
