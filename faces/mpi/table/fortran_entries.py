"""The entry points that Fortran calls. They are in C: each converts its arguments and calls the PMPI_ function.

All arguments come by address, and the lengths of strings follow them. A handle is its number, and a type(MPI_Comm) has
only that in it, so one entry point serves all three styles. An ierror that mpi_f08 leaves out is NULL. Only a function
whose buffer outlives the call needs a second entry point, since the modules pass it a descriptor.
"""

from collections.abc import Iterator

from tables import HANDLES, Function, Parameter, c_alias, c_definition, c_type, full_name

# What Fortran treats differently from its C type, by the standard's name for the parameter.
ROLES = {
    **dict.fromkeys(("attribute_val", "extra_state"), "opaque"),
    **dict.fromkeys(("index", "array_of_indices"), "position"),
    **dict.fromkeys(("weights", "sourceweights", "destweights"), "weights"),
    **dict.fromkeys(("buflen", "pset_len"), "capacity"),
    **dict.fromkeys(("logical_true", "logical_false"), "logical"),
    "array_of_errcodes": "errcodes",
    "baseptr": "address",
    "buffer_addr": "detached",
}

# These take callbacks or attributes, and go through fortran/callbacks.c. By implementation.
WRAPPED = {
    *("op_create", "op_create_c", "errhandler_create", "keyval_create", "grequest_start"),
    *("register_datarep", "register_datarep_c"),
}

# Open MPI's MPI_SIZEOF is generic, and has a procedure for each rank of each of these types.
SIZES = {"character": 1, "logical": 4}
SIZES |= {f"int{bits}": bits // 8 for bits in (8, 16, 32, 64)}
SIZES |= {f"{name}{bits}": bits // 8 * parts for name, parts in (("real", 1), ("complex", 2)) for bits in (32, 64, 128)}


def role(p: Parameter) -> str:
    if p.kind == "void" and p.name not in ROLES:
        return "choice"
    is_graphs = p.name == "index" and p.length is not None  # it counts edges, in any language
    return "" if is_graphs else ROLES.get(p.name, "")


def parameters(function: Function) -> list[Parameter]:
    """Those that Fortran passes, but for ierror."""
    has_command_line = any(p.name == "argc" for p in function.parameters)
    return [p for p in function.public() if p.kind != "..." and not (has_command_line and p.name in ("argc", "argv"))]


def has_ierror(function: Function) -> bool:
    return not function.result and function.name not in ("Pcontrol", "F_sync_reg")


def takes_descriptors(function: Function) -> bool:
    """Whether MPI uses a buffer after the call, when the compiler's copy of a section would be gone. A split collective
    on a file is complete when it has begun."""
    names = {p.name for p in parameters(function)}
    outlives_call = names & {"request", "win", "base", "location"} or function.implementation == "buffer_attach"
    return has_role(function, "choice") and bool(outlives_call) and "mpi1" not in function.flags


def has_role(function: Function, wanted: str) -> bool:
    return any(role(p) == wanted for p in parameters(function))


def converter(kind: str, direction: str) -> str:
    return f"PMPI_{'Type' if kind == 'datatype' else kind.capitalize()}_{direction}int"


def with_site(function: Function, *statements: str) -> list[str]:
    """The statements, with the engine's reports giving the place in Fortran that has called this entry point."""
    if not function.is_caller():
        return [*statements]
    return ["tutti_caller outer = site_enter();", *statements, "site_leave(outer);"]


class Entry:
    """The entry point that takes choice buffers by address."""

    def __init__(self, function: Function, returns_buffer: bool = False) -> None:
        self.function = function
        self.returns_buffer = returns_buffer
        self.is_mpi1 = "mpi1" in function.flags
        self.before: list[str] = []
        self.after: list[str] = []
        given = parameters(function)
        self.found = "!error && *flag" if any(p.name == "flag" for p in given) else "!error"
        self.arguments = [self.convert(p) if p in given else "0" for p in function.public() if p.kind != "..."]

    def declaration(self, p: Parameter) -> str:
        kind = p.kind_in(self.function.large)
        if "function" in kind:
            return f"procedure *{p.name}"
        if role(p) == "opaque":
            kind = "Aint"
        if role(p) == "weights" or kind in (*HANDLES, "status", "ranges") or (self.is_mpi1 and kind == "Aint"):
            kind = "int"
        return f"{c_type(kind.rstrip('*'))}*{p.name}"

    def signature(self, name: str, descriptors: bool = False) -> str:
        given = parameters(self.function)
        described = [p for p in given if descriptors and role(p) == "choice"]
        words = [f"CFI_cdesc_t *{p.name}" if p in described else self.declaration(p) for p in given]
        words += ["int *ierror"] * has_ierror(self.function)
        words += [f"int {p.name}_length" for p in given if p.kind.startswith("char")]
        return f"{c_type(self.function.result or 'void')}{name}({', '.join(words) or 'void'})"

    def convert_handle(self, p: Parameter) -> str:
        handle = f"{converter(p.kind, 'from')}(*{p.name})"
        if not p.direction:
            return handle
        start = handle if p.direction == "<>" else f"MPI_{p.kind.upper()}_NULL"
        self.before.append(f"{c_type(p.kind)}{p.name}_ = {start};")
        self.after.append(f"*{p.name} = {converter(p.kind, 'to')}({p.name}_);")
        return f"&{p.name}_"

    def convert_array(self, p: Parameter) -> str:
        """One whose elements have another type in C. Those of MPI 1 are not const, but are only read."""
        direction, local = "" if self.is_mpi1 else p.direction, f"{p.name}_"
        if p.length:
            length = f"*{p.length}"
        elif p.name == "array_of_info":
            length = "command_count"
        elif "Neighbor" in self.function.name.title():
            length = f"neighbor_count(*comm, {str(p.name == 'sendtypes').lower()})"
        else:
            length = f"{'buffer_of(sendbuf) == MPI_IN_PLACE ? 0 : ' * (p.name == 'sendtypes')}peer_count(*comm)"
        each = f"for (MPI_Count i = 0; i < {local}count; i++)"
        element = f"{converter(p.kind, 'from')}({p.name}[i])" if p.kind in HANDLES else f"{p.name}[i]"
        self.before += [
            f"MPI_Count {local}count = {length};",
            f"{c_type(p.kind)}{local}few[FEW], *{local} = array_open({local}few, {local}count, sizeof *{local});",
            f"{each} {local}[i] = {f'MPI_{p.kind.upper()}_NULL' if direction == '>' else element};",
        ]
        if direction:
            self.after.append(f"{each} {p.name}[i] = {converter(p.kind, 'to')}({local}[i]);")
        self.after.append(f"array_close({local}, {local}few);")
        return local

    def convert_string(self, p: Parameter) -> str:
        local = f"{p.name}_"
        if not p.direction:
            self.before.append(f"char *{local} = string_to_c({p.name}, {p.name}_length);")
            self.after.append(f"free({local});")
            return local
        # A capacity of 0 only asks for the length. It is tested here, before that length replaces it.
        wanted = "".join(f" && *{other.name}" for other in parameters(self.function) if role(other) == "capacity")
        self.before.append(f"char {local}[STRING_BYTES];")
        self.after.insert(0, f"if ({self.found}{wanted}) string_from_c({p.name}, {p.name}_length, {local});")
        return local

    def convert_strings(self, p: Parameter) -> str:
        """A spawn's commands or arguments. Only its root may read them, since other ranks can pass anything."""
        if p.name == "argv":
            value, release = "is_root(*comm, *root) ? argv_to_c(argv, argv_length, 1) : NULL", "strings_free"
        elif p.kind == "char**":
            self.before.append("int command_count = is_root(*comm, *root) ? *count : 0;")
            value, release = f"strings_to_c({p.name}, {p.name}_length, 1, command_count)", "strings_free"
        else:
            value, release = f"argvs_to_c({p.name}, {p.name}_length, command_count)", "argvs_free"
        self.before.append(f"{c_type(p.kind)}{p.name}_ = {value};")
        self.after.append(f"{release}({p.name}_);")
        return f"{p.name}_"

    def convert_role(self, p: Parameter) -> str:
        name, local = p.name, f"{p.name}_"
        if role(p) == "opaque" and self.function.name == "Grequest_start":
            return name
        if role(p) == "opaque" and p.leniency:
            return f"(void *)(intptr_t)*{name}"
        if role(p) == "opaque":
            self.before.append(f"void *{local};")
            self.after.append(
                f"if ({self.found}) *{name} = ({'int' if self.is_mpi1 else 'MPI_Aint'})(intptr_t){local};"
            )
            return f"&{local}"
        if role(p) == "detached":  # outside mpi_f08 programs pass the buffer itself, or any variable
            return name if self.returns_buffer else "&(void *){0}"
        if role(p) == "capacity":  # C counts a string's NUL
            self.before.append(f"int {local} = capacity_to_c(*{name});")
            self.after.append(f"if ({self.found}) *{name} = {local} - 1;")
            return f"&{local}"
        if role(p) == "position":
            count = "*outcount" if p.length else f"*{name} != MPI_UNDEFINED"
            self.before.append(f"*{'outcount' if p.length else name} = MPI_UNDEFINED;")
            self.after.append(f"count_from_one({name}, {count});")
        converters = {"choice": "buffer_of", "weights": "weights_of", "errcodes": "errcodes_of"}
        return f"{converters[role(p)]}({name})" if role(p) in converters else name

    def convert(self, p: Parameter) -> str:
        is_array = p.length is not None
        if role(p):
            return self.convert_role(p)
        if p.is_object():
            return self.convert_handle(p)
        if p.kind == "char":
            return self.convert_string(p)
        if p.kind.startswith("char*"):
            return self.convert_strings(p)
        if is_array and (p.kind in HANDLES or (self.is_mpi1 and p.kind == "Aint")):
            return self.convert_array(p)
        if self.is_mpi1 and p.kind == "Aint" and p.direction:
            self.before.append(f"MPI_Aint {p.name}_;")
            self.after.append(f"if (!error) *{p.name} = (int){p.name}_;")
            return f"&{p.name}_"
        if p.kind in ("status", "ranges"):
            return f"status_of({p.name})" if p.kind == "status" else f"(int (*)[3]){p.name}"
        return p.name if is_array or p.direction or "function" in p.kind else f"*{p.name}"

    def call(self) -> str:
        function, arguments = self.function, ", ".join(self.arguments)
        if function.implementation in WRAPPED or "fortran" in function.flags:
            return f"fortran_{function.name.lower()}({arguments})"
        if function.implementation in ("attribute_set", "attribute_get"):
            kind, verb = function.name.split("_")[0].replace("Attr", "Comm"), function.implementation[-3:]
            return f"PMPII_{kind}_{verb}_attr({arguments}, MPII_ATTR_{'INT' if self.is_mpi1 else 'AINT'})"
        return f"P{full_name(function.name)}({arguments})"

    def definition(self, name: str) -> str:
        if not has_ierror(self.function):
            return c_definition(self.signature(name), [f"{'return ' * bool(self.function.result)}{self.call()};"])
        call = with_site(self.function, f"int error = {self.call()};")
        statements = [*self.before, *call, *self.after, "report(ierror, error);"]
        return c_definition(self.signature(name), statements)


def descriptor_entry(function: Function, name: str, plain: str) -> str:
    """Takes choice buffers as descriptors, and calls the `plain` entry point. See fortran/sections.c."""
    given, before, arguments = parameters(function), [], []
    for p in given:
        if p.name == "location":
            arguments.append(f"{p.name}->base_addr")
        elif role(p) != "choice":
            arguments.append(p.name)
        elif p.name == "base" or function.implementation in ("buffer_attach", "partitioned_init"):  # a copy cannot do
            before.append(f'if (section_refuse({p.name}, "{full_name(function.name)}", "{p.name}", ierror)) return;')
            arguments.append(f"{p.name}->base_addr")
        else:
            before.append(f"void *{p.name}_ = section_open(&copies, {p.name}, {str(bool(p.direction)).lower()});")
            arguments.append(f"{p.name}_")
    names = [p.name for p in given if p.kind in HANDLES]
    ending = "sections_close(copies)"
    if "request" in names:
        ending = "error ? sections_close(copies) : sections_close_with_request(copies, *request)"
    elif "win" in names and any(p.name == "target_rank" for p in given):
        ending = "error = sections_close_with_window(copies, *win, error)"
    call = with_site(function, f"{plain}({', '.join(arguments)}, &error);", f"if (copies) {ending};")
    statements = ["struct section *copies = NULL;", "int error;", *before, *call]
    return c_definition(Entry(function).signature(name, descriptors=True), [*statements, "report(ierror, error);"])


def source(definitions: Iterator[str], *headers: str) -> str:
    return "".join(f'#include "fortran/{header}"\n' for header in headers) + "\n" + "".join(definitions)


def external(function: Function) -> str:
    return full_name(function.name).lower()


def plain_entries(functions: list[Function]) -> Iterator[str]:
    for function in functions:
        name = external(function)
        yield Entry(function).definition(f"p{name}_")
        names = [] if function.large else [f"{name}_"]
        if has_role(function, "address") and not function.large:
            names += [f"{name}_cptr_", f"p{name}_cptr_"]
        if has_role(function, "detached"):
            yield Entry(function, returns_buffer=True).definition(f"p{name}_f08_")
            yield c_alias(f"{name}_f08_", f"p{name}_f08_")
        elif not takes_descriptors(function) and "mpi1" not in function.flags:
            names += [f"{name}_f08_", f"p{name}_f08_"]
        yield from (c_alias(alias, f"p{name}_") for alias in names)


def descriptor_entries(functions: list[Function]) -> Iterator[str]:
    for function in functions:
        if takes_descriptors(function):
            name = external(function)
            yield descriptor_entry(function, f"p{name}_f08ts", f"p{name}_")
            names = [f"{name}_f08ts"] + [f"{name}_fts", f"p{name}_fts"] * (not function.large)
            yield from (c_alias(alias, f"p{name}_f08ts") for alias in names)


def files(functions: list[Function]) -> dict[str, str]:
    definitions = (text for entries in (plain_entries, descriptor_entries) for text in entries(functions))
    return {"fortran_entries.c": source(definitions, "fortran.h", "sections.h")}


def openmpi_entries(functions: list[Function]) -> Iterator[str]:
    """Under each compiler's spelling, and under the name that Open MPI's mpi_f08 calls."""
    for function in functions:
        if function.large:
            continue
        target = f"o{external(function)}_f"
        yield Entry(function).definition(target)
        for suffix in ("", "_cptr") if has_role(function, "address") else ("",):
            name = full_name(function.name) + suffix
            spellings = [name.upper(), f"{name}_f", f"{name}_f08", *(name.lower() + "_" * n for n in range(3))]
            spellings += [("p" if spelling.islower() else "P") + spelling for spelling in spellings]
            yield from (c_alias(alias, target) for alias in spellings + [f"o{name.lower()}_f"] * bool(suffix))
    for name, size in SIZES.items():
        target = f"pmpi_sizeof_{name}_scalar_"
        yield c_definition(
            f"void {target}(void *x, int *size, int *ierror)", [f"*size = {size};", "report(ierror, 0);"]
        )
        yield c_alias(target[1:], target)
        yield from (c_alias(f"{p}mpi_sizeof_{name}_r{rank}_", target) for p in ("", "p") for rank in range(1, 16))


def files_for_openmpi(functions: list[Function]) -> dict[str, str]:
    return {"fortran_entries.c": source(openmpi_entries(functions), "fortran.h")}
