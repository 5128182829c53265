"""Writes one ABI's mpi.h, entry points, implementations' prototypes and coverage page from the tables beside it.

generate.py standard|mpich FOLDER
"""

import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

HERE = Path(__file__).parent
HANDLES = ("comm", "datatype", "errhandler", "file", "group", "info", "message", "op", "request", "session", "win")
OWNERS = ("comm", "file", "session", "win")  # of error handlers
TOOL_HANDLES = ("enum", "cvar_handle", "pvar_handle", "pvar_session", "event_registration", "event_instance")

# A kind, and the error class of a value below 0.
ALIASES = {
    "count": ("int|Count", "MPI_ERR_COUNT"),
    "number": ("int|Count", ""),
    "bytes": ("Aint|Count", ""),
    "place": ("int|Aint", ""),
    "length": ("int", "MPI_ERR_COUNT"),
    "natural": ("int", "MPI_ERR_ARG"),
}


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str
    direction: str = ""
    length: str | None = None
    leniency: str = ""
    value: str = ""
    negative: str = ""
    generic: bool = False  # the implementation serves several kinds, and takes any object

    def base_type(self, large: bool) -> str:
        kind = self.kind.split("|")[-large]
        word = kind.rstrip("*")
        name = word if word in ("int", "char", "void", "double") else f"MPI_{word[0].upper()}{word[1:]}"
        stars = kind[len(word) :]
        is_data = stars == "*" and "function" not in word
        return f"{'const ' * is_data}{name} {stars}"

    def declaration(self, large: bool) -> str:
        if self.kind in ("...", "ranges"):
            return "..." if self.kind == "..." else f"int {self.name}[][3]"
        base, const = self.base_type(large), "" if self.direction else "const "
        if self.length is not None and self.kind != "status":  # GCC would take MPI_STATUSES_IGNORE for too short
            return f"{const}{base}{self.name}[]"
        return f"{const}{base}*{self.name}" if self.is_pointer() else base + self.name

    def is_pointer(self) -> bool:
        return bool(self.direction) or self.kind in ("void", "char", "status")

    def is_object(self) -> bool:
        return self.kind in HANDLES and self.length is None

    def inner_declaration(self) -> str:
        """As the implementation takes it."""
        star = "*" if self.direction else ""
        if self.is_object():
            return f"struct {'object' if self.generic else self.kind} *{star}{self.name}"
        if "|" in self.kind:
            return f"struct integers {self.name}" if self.length is not None else f"MPI_Count {star}{self.name}"
        return self.declaration(False)


@dataclass(frozen=True)
class Function:
    chapter: str
    name: str
    implementation: str
    parameters: list[Parameter]
    result: str
    flags: list[str]
    large: bool = False

    def public(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if not parameter.value]

    def signature(self, prefix: str) -> str:
        declarations = ", ".join(parameter.declaration(self.large) for parameter in self.public())
        return f"{Parameter('', self.result).base_type(False)}{prefix}{self.name}({declarations or 'void'})"


def rows(name: str) -> list[str]:
    text = re.sub(r"\n +", " ", (HERE / name).read_text())
    return [line for line in text.splitlines() if line and not line.startswith("#")]


def parse_parameter(word: str, own_kind: str) -> Parameter:
    if word == "...":
        return Parameter("", word)
    word = re.sub(r":out$", ":void!", ">" + word) if word.endswith(":out") else re.sub(r":in$", ":void!", word)
    match = re.fullmatch(r"(<?>?)(\w+)(?::([\w|*]+))?(?:\[(\w*)\])?([?!]?)(?:=(\S+))?", word)
    if not match:
        sys.exit(f"functions.txt: '{word}' is not a parameter")
    direction, name, kind, length, leniency, value = match.groups()
    if name == "self":
        return Parameter(own_kind, own_kind, direction, None, leniency, value or "", generic=True)
    kind = kind or (name if name in (*HANDLES, *ALIASES, "status", "ranges") else "int")
    kind, negative = ALIASES.get(kind, (kind, ""))
    return Parameter(name, kind, direction, length, leniency, value or "", negative)


def forms(function: Function) -> Iterator[Function]:
    """The blocking, nonblocking and persistent functions of a row."""
    match = re.fullmatch(r"(\w*)\(([IiR])\)(\w+)(?:\(_init(\+?)\))?", function.name)
    if not match:
        yield function
        return
    head, letter, tail, hinted = match.groups()
    request = Parameter("request", "request", ">")
    no_status = [replace(p, value="NULL") if p.kind == "status" else p for p in function.parameters]
    flags = [flag for flag in function.flags if flag != "shortcut"]

    def form(name: str) -> Parameter:
        return Parameter("form", "int", value=name)

    blocking = [*function.parameters, form("BLOCKING"), replace(request, value="NULL")]
    yield replace(function, name=head + tail, parameters=blocking)
    nonblocking = [*no_status, form("NONBLOCKING"), request]
    yield replace(function, name=head + letter + tail.lower(), parameters=nonblocking, flags=flags)
    if hinted is not None:
        hints = [Parameter("hints", "info", leniency="?")] * bool(hinted)
        yield replace(
            function, name=f"{tail}_init", parameters=[*no_status, form("PERSISTENT"), *hints, request], flags=flags
        )


def read_functions() -> Iterator[Function]:
    chapter = ""
    lists: dict[str, str] = {}
    for row in rows("functions.txt"):
        first, _, rest = row.partition(" ")
        rest = re.sub(r"\$\w+", lambda name: lists[name[0]], rest)
        if first == "==":
            chapter = rest
            continue
        if first.startswith("$"):
            lists[first] = rest.removeprefix("= ")
            continue
        rest, _, flags = rest.partition(";")
        rest, _, result = rest.partition("->")
        pattern, _, implementation = first.partition("=")
        choices = re.search(r"\{(.*)\}", pattern)
        for choice in choices[1].split(",") if choices else ["Comm"]:
            name, kind = re.sub(r"\{.*\}", choice, pattern), "datatype" if choice == "Type" else choice.lower()
            words = re.sub(r"=KIND\b", f"=KIND_{kind.upper()}", rest).replace("@", choice).split()
            row_function = Function(
                chapter,
                name,
                implementation or re.sub(r"\(.*?\)", "", name).lower(),
                [parse_parameter(word, kind) for word in words],
                result.strip().replace("self", kind) or "int",
                flags.split(),
            )
            for function in forms(row_function):
                yield function
                if any("|" in parameter.kind for parameter in function.parameters):
                    yield replace(function, name=f"{function.name}_c", large=True)


def constants(mpich: bool) -> Iterator[str]:
    for row in rows("constants.txt"):
        c_type, _, entries = row.partition(": ")
        pairs = [entry.split("=") for entry in entries.split()]
        named = {("MPI" if n.startswith("X_") else "MPI_") + n: values.split("|")[-mpich] for n, values in pairs}
        if c_type.startswith("enum "):
            enumerators = "".join(f"\n    {name} = {value}," for name, value in named.items())
            yield f"typedef {c_type} {{{enumerators[:-1]}\n}} {c_type.split()[1]};"
            continue
        cast = "" if c_type == "int" else f"({c_type})"
        yield from (f"#define {name} ({cast}{value})" if cast or value[0] == "-" else f"#define {name} {value}"
                    for name, value in named.items() if value != "-")  # fmt: skip


def handle_types(mpich: bool) -> Iterator[str]:
    for name in map(str.capitalize, HANDLES):
        in_mpich = "struct ADIOI_FileD *" if name == "File" else "int "
        yield f"typedef {in_mpich if mpich else f'struct MPI_ABI_{name} *'}MPI_{name};"
    for name in TOOL_HANDLES:
        yield f"typedef struct {f'MPIR_T_{name}_s' if mpich else f'MPI_T_{name}_t'} *MPI_T_{name};"


def header(abi: str, functions: list[Function]) -> str:
    parts = {
        "abi": "MPICH's binary interface" if abi == "mpich" else "the standard binary interface of MPI 5",
        "handles": "\n".join(handle_types(abi == "mpich")),
        "constants": "\n".join(constants(abi == "mpich")),
        "functions": "\n".join(f"{f.signature(prefix)};" for prefix in ("MPI_", "PMPI_") for f in functions),
    }
    text = re.sub(rf"(?m)^{abi}\| ?", "", (HERE / "mpi.h.in").read_text())
    return re.sub(r"@(\w+)@", lambda name: parts[name[1]], re.sub(r"(?m)^\w+\|.*\n", "", text))


class Body:
    """The statements of an entry point."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.before: list[str] = []
        self.checks: list[str] = []
        self.after: list[str] = []
        self.owner = "NULL"
        arguments = [self.convert(parameter) for parameter in function.parameters if parameter.kind != "..."]
        self.arguments = [argument for argument in arguments if argument != "hints_"]

    def check(self, fault: str, refusal: str) -> None:
        self.checks.append(f"{fault} ? {refusal} :")

    def convert_object(self, p: Parameter) -> str:
        kind, local = f"KIND_{p.kind.upper()}", f"{p.name}_"
        handle = f"({p.name} ? *{p.name} : MPI_{p.kind.upper()}_NULL)" if p.direction else p.name
        found = "NULL" if p.direction == ">" else f"object_find({kind}, (uintptr_t){handle})"
        self.before.append(f"struct {'object' if p.generic else p.kind} *{local} = {found};")
        if p.direction != ">" and p.leniency != "!":
            allowed = f" && {handle} != MPI_{p.kind.upper()}_NULL" if p.leniency else ""
            self.check(f"!{local}{allowed}", f'fail_handle({kind}, "{p.name}", (uintptr_t){handle})')
        if p.direction == ">":
            self.after.append(f"if (!error) *{p.name} = ({p.base_type(False)})object_publish({kind}, {local});")
        elif p.direction:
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
            narrow = "count_narrow" if p.base_type(self.function.large) == "int " else ""
            self.before.append(f"MPI_Count {p.name}_ = {start};")
            self.after.append(f"if (!error) *{p.name} = {narrow}({p.name}_);")
            return f"&{p.name}_"
        if "function" in p.kind:  # those of different kinds of object differ only in the handle's type
            return f"(__extension__(void *) {p.name})"
        return f"(void *){p.name}" if p.kind == "request" or "mpich" in self.function.flags else p.name

    def statements(self) -> list[str]:
        function = self.function
        if "files" in function.flags:
            self.owner = "fh_ ? (void *)fh_ : &null_file" if self.owner == "fh_" else "&null_file"
        raise_error = f'error_raise("MPI_{function.name}", {self.owner}, '
        call = f"mpi_{function.implementation}({', '.join(self.arguments)})"
        if "cast" in function.flags:
            return [f"return ({Parameter('', function.result).base_type(False)})(intptr_t){function.public()[0].name};"]
        if "later" in function.flags:
            owner = [line for line in self.before if f"*{self.owner} =" in line]
            return [*owner, f'return {raise_error}fail_unsupported("{function.chapter}"));']
        if function.result != "int":
            return [f"return {call};"]
        outcome = f"return error ? {raise_error}error) : MPI_SUCCESS;"
        return [*self.before, "int error =", *self.checks, f"{call};", *self.after, outcome]


def definition(signature: str, statements: list[str]) -> str:
    return f"{signature}\n{{\n" + "".join(f"    {statement}\n" for statement in statements) + "}\n"


def entry_point(function: Function) -> str:
    name, statements, text = function.name, Body(function).statements(), ""
    if "shortcut" in function.flags:
        arguments = ", ".join(parameter.name for parameter in function.public())
        text = definition(f"static __attribute__((noinline)) {function.signature('general_')}", statements)
        buffers = " || ".join(f"is_on_device({p.name})" for p in function.public() if "buf" in p.name)
        on_device = f"(process.may_have_devices && ({buffers})) || " if buffers else ""
        statements = [
            "tutti_status result;",
            f"if ({on_device}!shortcut_{function.implementation}({arguments}, &result))",
            f"    return general_{name}({arguments});",
            f'return result == TUTTI_OK ? MPI_SUCCESS : error_raise_engine("MPI_{name}", comm, result);',
        ]
    text += definition(function.signature("PMPI_"), statements)
    return text + f'extern __typeof__(PMPI_{name}) MPI_{name} __attribute__((weak, alias("PMPI_{name}")));\n'


def prototypes(functions: list[Function]) -> str:
    """An implementation has the parameters of the first row that names it."""
    lines: dict[str, str] = {}
    for f in functions:
        if not {"later", "cast"} & {*f.flags}:
            declarations = ", ".join(p.inner_declaration() for p in f.parameters if p.kind != "...")
            result = Parameter("", f.result).base_type(False)
            lines.setdefault(f.implementation, f"{result}mpi_{f.implementation}({declarations or 'void'});\n")
    check = "(readability-inconsistent-declaration-parameter-name)"  # these are the standard's names
    return f"/* NOLINTBEGIN{check} */\n{''.join(lines.values())}/* NOLINTEND{check} */\n"


def coverage(functions: list[Function]) -> str:
    refused = sum("later" in function.flags for function in functions)
    text = f"# MPI coverage\n\n{len(functions) - refused} functions work. The other {refused} are exported, and raise "
    text += "`MPI_ERR_UNSUPPORTED_OPERATION`.\n"
    for chapter in dict.fromkeys(function.chapter for function in functions):
        text += f"\n## {chapter}\n"
        for label, later in (("Supported", False), ("Not supported", True)):
            names = sorted(f"`MPI_{f.name}`" for f in functions if (f.chapter, "later" in f.flags) == (chapter, later))
            text += f"\n{textwrap.fill(f'{label}: ' + ', '.join(names), 120)}\n" if names else ""
    return text


def main(abi: str, folder: str) -> None:
    functions = [function for function in read_functions() if abi == "mpich" or "mpich" not in function.flags]
    files = {
        "mpi.h": header(abi, functions),
        "implementations.h": prototypes(functions),
        "entries.c": '#include "shortcuts.h"\n\n' + "\n".join(map(entry_point, functions)),
        "mpi-coverage.md": coverage(functions),
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        Path(folder, name).write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
