/* From a snapshot to its return addresses, by DWARF's call frame information. libdw only looks up the rules: its own
 * unwinder guesses where they fail, and cannot be given a frame pointer that is found on the way. */
#include "stack/reader/libdw.h"
#include "stack/reader/reader.h"

#include <stdlib.h>
#include <string.h>

struct cursor {
    const struct snapshot *snapshot;
    struct registers registers;
    uint64_t address; /* inside the frame's instruction, which for a caller is the call before its pc */
    uint64_t cfa;     /* the canonical frame address: the caller's stack pointer */
    bool is_past_snapshot;
};

enum step { STEPPED, OUTERMOST, LOST, LACKS_REGISTER };

static bool is_known(const struct registers *registers, uint64_t number)
{
    return number < REGISTER_COUNT && registers->known >> number & 1;
}

static bool read_stack(struct cursor *cursor, uint64_t address, uint64_t *word)
{
    if (snapshot_word(cursor->snapshot, address, word))
        return true;
    cursor->is_past_snapshot = true;
    return target_read(address, word, sizeof *word);
}

/* The expressions that compilers emit for a function's frame, and glibc for a signal's. */
static bool evaluate(struct cursor *cursor, const Dwarf_Op *ops, size_t count, uint64_t *value)
{
    for (const Dwarf_Op *op = ops; op < ops + count; op++) {
        bool is_short = op->atom >= DW_OP_breg0 && op->atom <= DW_OP_breg31;
        if (op == ops && (is_short || op->atom == DW_OP_bregx || op->atom == DW_OP_regx)) {
            uint64_t number = is_short ? (uint64_t)op->atom - DW_OP_breg0 : op->number;
            if (!is_known(&cursor->registers, number))
                return false;
            *value = cursor->registers.values[number] + (is_short ? op->number : op->number2);
        } else if (op == ops && op->atom == DW_OP_call_frame_cfa) {
            *value = cursor->cfa;
            if (count > 1 && op[1].atom != DW_OP_plus_uconst && op[1].atom != DW_OP_stack_value)
                return evaluate(cursor, ops + 1, count - 1, value); /* libdw puts it before any other expression */
        } else if (op > ops && op->atom == DW_OP_plus_uconst) {
            *value += op->number;
        } else if (op == ops || op->atom != DW_OP_deref || !read_stack(cursor, *value, value)) {
            return false;
        }
    }
    return count;
}

static bool is_callee_saved(int number)
{
#ifdef __x86_64__
    return number == 3 || number == FRAME_POINTER || (number >= 12 && number <= 15);
#else
    return number >= 19 && number <= LINK_REGISTER;
#endif
}

/* The caller's value of a register. An epilogue's rules may still point to a slot that it has popped. */
static bool recover(struct cursor *cursor, Dwarf_Frame *rules, int number, uint64_t *value)
{
    Dwarf_Op room[3], *ops;
    size_t count;
    if (libdw.dwarf_frame_register(rules, number, room, &ops, &count) != 0)
        return false;
    if (count) {
        bool is_value = ops[count - 1].atom == DW_OP_stack_value;
        if (!evaluate(cursor, ops, count - is_value, value))
            return false;
        if (is_value || ops->atom == DW_OP_regx)
            return true;
        if (*value >= cursor->registers.values[STACK_POINTER])
            return read_stack(cursor, *value, value);
    }
    *value = cursor->registers.values[number];
    return is_callee_saved(number) && is_known(&cursor->registers, (uint64_t)number);
}

/* The bytes of registers that the prologue has pushed after the return address and the frame pointer. */
static uint64_t count_saved_bytes(Dwarf_Frame *rules)
{
    uint64_t depth = 16;
    for (int number = 0; number < REGISTER_COUNT; number++) {
        Dwarf_Op room[3], *ops;
        size_t count;
        if (libdw.dwarf_frame_register(rules, number, room, &ops, &count) == 0 && count == 2 &&
            ops[1].atom == DW_OP_plus_uconst)
            depth = max_size(depth, -ops[1].number);
    }
    return depth - 16;
}

static bool find_cfa(struct cursor *cursor, Dwarf_Frame *rules)
{
    Dwarf_Op *ops;
    size_t count;
    if (libdw.dwarf_frame_cfa(rules, &ops, &count) != 0)
        return false;
    if (count == 1 && ops->atom == DW_OP_bregx && ops->number == FRAME_POINTER &&
        !is_known(&cursor->registers, FRAME_POINTER)) {
        uint64_t found = code_find_frame_pointer(cursor->snapshot, cursor->address,
                                                 cursor->registers.values[STACK_POINTER], count_saved_bytes(rules));
        if (found)
            register_set(&cursor->registers, FRAME_POINTER, found);
    }
    return evaluate(cursor, ops, count, &cursor->cfa);
}

static bool is_outermost(Dwarf_Frame *rules)
{
    Dwarf_Op room[3], *ops;
    size_t count; /* its return address is "undefined" */
    return libdw.dwarf_frame_register(rules, LINK_REGISTER, room, &ops, &count) == 0 && !count && ops;
}

static enum step step_by(struct cursor *cursor, Dwarf_Frame *rules)
{
    bool is_signal = false;
    libdw.dwarf_frame_info(rules, NULL, NULL, &is_signal);
    if (is_outermost(rules))
        return OUTERMOST;
    if (!find_cfa(cursor, rules))
        return LACKS_REGISTER;
    struct registers caller = {0};
    uint64_t value = 0;
    for (int number = 0; number < REGISTER_COUNT; number++)
        if (recover(cursor, rules, number, &value))
            register_set(&caller, number, value);
    register_set(&caller, STACK_POINTER, cursor->cfa);
    if (!is_known(&caller, LINK_REGISTER))
        return LACKS_REGISTER;
    caller.pc = caller.values[LINK_REGISTER] % (UINT64_C(1) << 48); /* aarch64 may sign it, in the top bits */
    caller.known &= ~(UINT64_C(1) << LINK_REGISTER);
    /* Past the snapshot, the thread may have changed its stack since. */
    if (cursor->is_past_snapshot && !code_follows_call_of(caller.pc, cursor->address))
        return LOST;
    cursor->registers = caller;
    cursor->address = caller.pc - !is_signal;
    return module_at(cursor->address) ? STEPPED : LOST;
}

/* The second table is in the debug information, which is slow to load. */
static enum step step(struct cursor *cursor)
{
    struct module *module = module_at(cursor->address);
    Dwfl_Module *file = module ? libdw_module(module) : NULL;
    for (int i = 0; file && i < 2; i++) {
        Dwarf_Addr bias;
        Dwarf_Frame *rules;
        Dwarf_CFI *table = (i ? libdw.dwfl_module_dwarf_cfi : libdw.dwfl_module_eh_cfi)(file, &bias);
        if (table && libdw.dwarf_cfi_addrframe(table, cursor->address - module->bias - bias, &rules) == 0) {
            enum step result = step_by(cursor, rules);
            free(rules);
            return result;
        }
    }
    return LOST;
}

/* A thread that is caught in a stub is shown at the call. The stub has left its caller's registers as they were. */
static void leave_plt(struct cursor *cursor)
{
    const struct module *module = module_at(cursor->address);
    if (!module || !image_is_in_plt(&module->image, cursor->address - module->bias))
        return;
    struct registers caller = cursor->registers;
#ifdef __x86_64__
    if (!read_stack(cursor, caller.values[STACK_POINTER], &caller.pc))
        return;
    caller.values[STACK_POINTER] += sizeof caller.pc;
#else
    caller.pc = caller.values[LINK_REGISTER];
#endif
    if (module_at(caller.pc - 1)) { /* not so while the stub calls the loader */
        cursor->registers = caller;
        cursor->address = caller.pc - 1;
    }
}

static bool is_in_main(uint64_t address)
{
    const struct module *module = module_at(address);
    const char *name = module ? image_function_name(&module->image, address - module->bias) : NULL;
    return name && (strcmp(name, "main") == 0 || strcmp(name, "MAIN__") == 0);
}

/* Leaves out the entry point of the process or thread, and what the C library has called from there. */
static void drop_start(struct backtrace *backtrace)
{
    while (backtrace->count > 1) {
        const struct module *module = module_at(backtrace->addresses[--backtrace->count - 1]);
        if (strncmp(module_name(module), "libc.so", strlen("libc.so")) != 0)
            break;
    }
}

void unwind(const struct snapshot *snapshot, struct backtrace *backtrace)
{
    struct cursor cursor = {snapshot, snapshot->registers, snapshot->registers.pc};
    enum step result = STEPPED;
    leave_plt(&cursor);
    for (backtrace->count = 0; result == STEPPED && backtrace->count < MAX_STACK_FRAMES;) {
        backtrace->addresses[backtrace->count++] = cursor.address;
        if (is_in_main(cursor.address))
            result = OUTERMOST;
        else if ((result = step(&cursor)) == OUTERMOST)
            drop_start(backtrace);
    }
    backtrace->is_cut = result != OUTERMOST;
    backtrace->lacks_register = result == LACKS_REGISTER;
}
