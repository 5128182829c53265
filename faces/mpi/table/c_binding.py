"""The C binding of one ABI: its headers, its predefined handles and its entry points."""

from collections.abc import Iterator
from itertools import groupby

from tables import HANDLES, Constant, Function, Parameter, c_definition, c_type, fill, full_name

OWNERS = ("comm", "file", "session", "win")  # of error handlers
PLAIN_CHAPTERS = ("Messages", "Collectives")  # whose calls pass the program's arguments on to the engine
RETURN_ADDRESS = "__builtin_return_address(0)"
TOOL_HANDLES = ("enum", "cvar_handle", "pvar_handle", "pvar_session", "event_registration", "event_instance")
TOOL_REFUSALS = {"no_index": "MPI_T_ERR_INVALID_INDEX", "no_handle": "MPI_T_ERR_INVALID_HANDLE"}

# What Open MPI calls the struct behind a handle, where that is not ompi_KIND_t.
OPENMPI_STRUCTS = {
    "comm": "ompi_communicator_t",
    "session": "ompi_instance_t",
    "enum": "mca_base_var_enum_t",
    "cvar_handle": "ompi_mpit_cvar_handle_t",
    "pvar_handle": "mca_base_pvar_handle_t",
    "pvar_session": "mca_base_pvar_session_t",
}

# Of Open MPI's predefined objects. A program has room for its own copy of each, and the loader compares the sizes.
OPENMPI_BYTES = {"comm": 512, "datatype": 512, "errhandler": 1024, "file": 1536, "op": 2048, "session": 512, "win": 512}
OPENMPI_OTHER_BYTES = 256


def declaration(p: Parameter, large: bool) -> str:
    if p.kind in ("...", "ranges"):
        return "..." if p.kind == "..." else f"int {p.name}[][3]"
    base, const = c_type(p.kind_in(large)), "" if p.direction else "const "
    if p.length is not None and p.kind != "status":  # GCC would take MPI_STATUSES_IGNORE for too short
        return f"{const}{base}{p.name}[]"
    return f"{const}{base}*{p.name}" if p.is_pointer() else base + p.name


def inner_declaration(p: Parameter) -> str:
    """As the implementation takes it."""
    star = "*" if p.direction else ""
    if p.is_object():
        return f"struct {'object' if p.generic else p.kind} *{star}{p.name}"
    if "|" in p.kind:
        return f"struct integers {p.name}" if p.length is not None else f"MPI_Count {star}{p.name}"
    return declaration(p, False)


def signature(function: Function, prefix: str) -> str:
    declarations = ", ".join(declaration(parameter, function.large) for parameter in function.public())
    return f"{c_type(function.result or 'int')}{prefix}{full_name(function.name)}({declarations or 'void'})"


# ---- Headers


def handle_types(abi: str) -> Iterator[str]:
    for kind in (*HANDLES, *TOOL_HANDLES):
        name = kind.capitalize() if kind in HANDLES else f"T_{kind}"
        struct = {
            "standard": f"MPI_ABI_{name}" if kind in HANDLES else f"MPI_{name}_t",
            "mpich": "ADIOI_FileD" if kind == "file" else None if kind in HANDLES else f"MPIR_{name}_s",
            "openmpi": OPENMPI_STRUCTS.get(kind, f"ompi_{kind}_t"),
        }[abi]
        yield f"typedef {f'struct {struct} *' if struct else 'int '}MPI_{name};"


def exported_objects(constants: list[Constant]) -> Iterator[str]:
    for name, kind in {constant.exported: constant.handle_kind() for constant in constants}.items():
        if name and kind:
            yield f"char {name}[{OPENMPI_BYTES.get(kind, OPENMPI_OTHER_BYTES)}];"


def definitions(constants: list[Constant]) -> Iterator[str]:
    yield from (f"extern {line}" for line in exported_objects(constants))
    for row_type, row in groupby(constants, lambda constant: constant.c_type):
        if row_type.startswith("enum "):
            enumerators = ",".join(f"\n    {constant.name} = {constant.value}" for constant in row)
            yield f"typedef {row_type} {{{enumerators}\n}} {row_type.split()[1]};"
            continue
        cast = "" if row_type == "int" else f"({row_type})"
        for constant in row:
            value = constant.exported or constant.value
            yield f"#define {constant.name} {f'({cast}{value})' if cast or value[0] == '-' else value}"


def header(template: str, abi: str, functions: list[Function], constants: list[Constant]) -> str:
    prototypes = (f"{signature(function, prefix)};" for prefix in ("", "P") for function in functions)
    return fill(template, abi, handles=handle_types(abi), constants=definitions(constants), functions=prototypes)


def implementations(functions: list[Function]) -> str:
    """An implementation has the parameters of the first row that names it."""
    lines: dict[str, str] = {}
    for f in functions:
        if not {"later", "cast", *TOOL_REFUSALS} & {*f.flags}:
            given = [p for p in f.parameters if p.kind != "..."]
            is_tool = "tool" in f.flags
            declarations = (
                ", ".join(declaration(p, False) if is_tool else inner_declaration(p) for p in given) or "void"
            )
            lines.setdefault(f.implementation, f"{c_type(f.result or 'int')}mpi_{f.implementation}({declarations});\n")
    check = "(readability-inconsistent-declaration-parameter-name)"  # these are the standard's names
    return f"/* NOLINTBEGIN{check} */\n{''.join(lines.values())}/* NOLINTEND{check} */\n"


def handles(abi: str, constants: list[Constant]) -> str:
    """Defines the objects that handles point to, and lists each kind's by their numbers."""
    kinds = []
    for kind in HANDLES:
        numbered = {int(c.value): c.exported for c in constants if c.exported and c.handle_kind() == kind}
        addresses = ", ".join(f"[{number}] = {name}" for number, name in sorted(numbered.items()))
        row = f"{max(numbered) + 1}, (const void *const[]){{{addresses}}}" if numbered else "0"
        kinds.append(f"    [KIND_{kind.upper()}] = {{{row}}},")
    return fill("handles.c.in", abi, objects=exported_objects(constants), numberings=kinds)


# ---- Entry points


def caller_name(function: Function) -> str:
    return function.name.removesuffix("_c")


def as_caller(function: Function, statements: list[str], site: str = RETURN_ADDRESS) -> list[str]:
    """The statements, with the engine's reports giving this function and that site meanwhile."""
    if not function.is_caller():
        return statements
    caller = f"caller_of(&callers[CALLER_{caller_name(function)}], {site})"
    return [f"tutti_caller outer = caller_enter({caller});", *statements, "caller_leave(outer);"]


class Body:
    """The statements of an entry point."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.before: list[str] = []
        self.checks: list[str] = []
        self.after: list[str] = []
        self.owner = "NULL"
        self.arguments = [self.convert(parameter) for parameter in function.parameters if parameter.kind != "..."]
        if "persistent" in function.flags and "info_" in self.arguments:  # no hint is used
            self.arguments.remove("info_")

    def check(self, fault: str, refusal: str) -> None:
        self.checks.append(f"{fault} ? {refusal} :")

    def count_of(self, datatype: Parameter) -> str:
        """The count of a buffer's datatype, which may be the null handle if that is 0. Any type then does as well."""
        given = self.function.public()
        count = given[given.index(datatype) - 1]
        is_count = count.name.endswith("count") and count.length is None and not count.direction
        return count.name if is_count and any(p.kind == "void" for p in given) else ""

    def convert_object(self, p: Parameter) -> str:
        kind, local = f"KIND_{p.kind.upper()}", f"{p.name}_"
        handle = f"({p.name} ? *{p.name} : MPI_{p.kind.upper()}_NULL)" if p.direction else p.name
        found = f"request_of({handle})" if p.kind == "request" else f"object_find({kind}, (uintptr_t){handle})"
        found = "NULL" if p.direction == ">" else found
        self.before.append(f"struct {'object' if p.generic else p.kind} *{local} = {found};")
        if p.kind == "datatype" and not p.direction and (count := self.count_of(p)):
            is_unused = f"!{local} && !{count} && {p.name} == MPI_DATATYPE_NULL"
            self.before.append(f"if ({is_unused}) {local} = datatype_of(MPI_INT);")
        if p.direction != ">" and p.leniency != "!":
            allowed = f" && {handle} != MPI_{p.kind.upper()}_NULL" if p.leniency else ""
            self.check(f"!{local}{allowed}", f'fail_handle({kind}, "{p.name}", (uintptr_t){handle})')
        is_counted = p.kind not in ("request", "message")  # a wait or a receive ends these
        if p.direction == ">":
            getter = "object_give" if is_counted else "object_get_handle"
            self.after.append(f"if (!error) *{p.name} = ({c_type(p.kind)}){getter}({kind}, {local});")
            self.after.append(f"else if ({p.name}) *{p.name} = MPI_{p.kind.upper()}_NULL;")
        elif p.direction:
            if is_counted:
                self.before.append(f"bool took_{local} = false;")
                refusal = f'fail_handle({kind}, "{p.name}", (uintptr_t){handle})'
                self.check(f"!(took_{local} = object_take_back({local}))", refusal)
                self.after.append(f"if (took_{local} && {local}) object_give({kind}, {local});")
            self.after.append(f"if ({p.name} && !{local} && had_{local}) *{p.name} = MPI_{p.kind.upper()}_NULL;")
            self.before.append(f"bool had_{local} = {local};")
        if p.kind in OWNERS and p.direction != ">" and self.owner == "NULL":
            self.owner = local
        return f"&{local}" if p.direction else local if not self.is_shared() else f"(void *){local}"

    def is_shared(self) -> bool:
        """Whether it borrows the implementation of a row for several kinds."""
        return self.function.implementation.startswith(("attribute_", "errhandler_"))

    def convert(self, p: Parameter) -> str:
        if p.value:
            return str(self.function.large).lower() if p.value == "LARGE" else p.value
        if p.kind == "status" and p.direction == ">":
            return f"{p.name} == MPI_STATUS_IGNORE ? NULL : {p.name}"
        if p.kind == "status":
            self.check(f"!{p.name} || {p.name} == MPI_STATUS_IGNORE", f'fail_null("{p.name}")')
        elif p.length:
            self.check(f"{p.length} > 0 && !{p.name}", f'fail_null("{p.name}")')
        elif p.length is None and (p.is_pointer() or "*" in p.kind) and p.leniency != "!":
            self.check(f"!{p.name}", f'fail_null("{p.name}")')
        if p.negative:
            self.check(f"{p.name} < 0", f'fail_negative({p.negative}, "{p.name}", {p.name})')
        if p.is_object():
            return self.convert_object(p)
        if "|" in p.kind and p.length is not None:
            return f"INTEGERS({p.name})"
        if "|" in p.kind and p.direction:
            start = f"{p.name} ? *{p.name} : 0" if p.direction == "<>" else "0"
            narrow = "count_narrow" if p.kind_in(self.function.large) == "int" else ""
            self.before.append(f"MPI_Count {p.name}_ = {start};")
            self.after.append(f"if (!error) *{p.name} = {narrow}({p.name}_);")
            return f"&{p.name}_"
        if "function" in p.kind:  # those of different kinds of object differ only in the handle's type
            return f"(__extension__(void *) {p.name})"
        return f"(void *){p.name}" if p.kind == "request" or self.function.implementation == "status_copy" else p.name

    def cast(self) -> str:
        result, given = self.function.result, self.function.public()[0]
        if result in HANDLES:
            return f"({c_type(result)})handle_of_number(KIND_{result.upper()}, {given.name})"
        return f"number_of_handle(KIND_{given.kind.upper()}, (uintptr_t){given.name})"

    def raising(self) -> str:
        """The start of the call that raises an error. With no owner, that goes to the handler that the new object is to
        have, or to the session of a group."""
        name = f'"{full_name(self.function.name)}"'
        objects = [p for p in self.function.public() if p.is_object()]
        given = {p.kind: f"{p.name}_" for p in reversed(objects) if not p.direction}
        if self.owner == "NULL" and "errhandler" in given and objects[-1].direction:
            return f"error_raise_for_new({name}, KIND_{objects[-1].kind.upper()}, {given['errhandler']}, "
        if self.owner == "NULL" and "group" in given:
            return f"error_raise({name}, group_session({given['group']}), "
        return f"error_raise({name}, {self.owner}, "

    def statements(self, site: str = RETURN_ADDRESS) -> list[str]:
        function = self.function
        if "files" in function.flags:
            self.owner = "fh_ ? (void *)fh_ : &null_file" if self.owner == "fh_" else "&null_file"
        raise_error = self.raising()
        call = f"mpi_{function.implementation}({', '.join(self.arguments)})"
        if "later" in function.flags:
            owner = [line for line in self.before if f"*{self.owner} =" in line]
            return [*owner, f'return {raise_error}fail_unsupported("{function.chapter}"));']
        if function.result:
            return [f"return {self.cast() if 'cast' in function.flags else call};"]
        outcome = f"return error ? {raise_error}error) : MPI_SUCCESS;"
        statements = as_caller(function, ["int error =", *self.checks, f"{call};"], site)
        return [*self.before, *statements, *self.after, outcome]


def tool_statements(function: Function) -> list[str]:
    call = f"mpi_{function.implementation}({', '.join(p.value or p.name for p in function.parameters)})"
    result = next((TOOL_REFUSALS[flag] for flag in function.flags if flag in TOOL_REFUSALS), call)
    if function.name != "T_init_thread":
        result = f"tool_is_initialized() ? {result} : MPI_T_ERR_NOT_INITIALIZED"
    return ["tool_lock();", f"int error = {result};", "tool_unlock();", "return error;"]


def entry_point(function: Function) -> str:
    name, text = full_name(function.name), ""
    statements = tool_statements(function) if "tool" in function.flags else Body(function).statements()
    if {"fast_path", "fast_forms"} & {*function.flags}:
        arguments = ", ".join(parameter.name for parameter in function.public())
        is_nonblocking = function.public()[-1].kind == "request"
        no_request = ", NULL" if "fast_forms" in function.flags and not is_nonblocking else ""
        general = f"static NOINLINE {signature(function, 'general_').removesuffix(')')}, const void *site)"
        text = c_definition(general, Body(function).statements("site"))
        buffers = " || ".join(f"is_on_device({p.name})" for p in function.public() if "buf" in p.name)
        unfit = f"(process.may_have_devices && ({buffers})) || " if buffers else ""
        unfit += "!request || " if is_nonblocking else ""
        attempt = f"fast_{function.implementation}({arguments}{no_request}, &result)"
        statements = [
            "tutti_status result;",
            *as_caller(function, [f"bool is_done = !({unfit}!{attempt});"]),
            "if (!is_done)",
            f"    return general_{name}({arguments}, {RETURN_ADDRESS});",
            f'return result == TUTTI_OK ? MPI_SUCCESS : error_raise_engine("{name}", comm, result);',
        ]
    alias = f'__asm__(".weak {name}; .set {name}, P{name}");\n'  # link-time optimization would make C's alias strong
    return text + c_definition(signature(function, "P"), statements) + alias


def entries(abi: str, functions: list[Function]) -> str:
    named = {caller_name(f): f.chapter not in PLAIN_CHAPTERS for f in functions if f.is_caller()}
    indexes = (f"    CALLER_{name}," for name in named)
    rows = (f'    {{"{full_name(name)}", {str(is_composite).lower()}}},' for name, is_composite in named.items())
    return fill("entries.c.in", abi, indexes=indexes, functions=rows, entries=map(entry_point, functions))


def files(abi: str, functions: list[Function], constants: list[Constant]) -> dict[str, str]:
    standard = [f for f in functions if not f.is_extension() and not f.is_internal()]
    extensions = [f for f in functions if f.is_extension()]
    return {
        "mpi.h": header("mpi.h.in", abi, standard, [c for c in constants if not c.is_extension]),
        "mpi-ext.h": header("mpi-ext.h.in", abi, extensions, [c for c in constants if c.is_extension]),
        "mpii.h": header("mpii.h.in", abi, [f for f in functions if f.is_internal()], []),
        "implementations.h": implementations(functions),
        "handles.c": handles(abi, constants),
        "entries.c": entries(abi, functions),
    }
