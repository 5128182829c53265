"""Reads functions.txt and constants.txt, whose first lines explain their rows."""

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

HERE = Path(__file__).parent
ABIS = ("standard", "mpich", "openmpi")  # in the order of a constant's values
HANDLES = ("comm", "datatype", "errhandler", "file", "group", "info", "message", "op", "request", "session", "win")

# A kind, and the error class of a value below 0.
ALIASES = {
    "count": ("int|Count", "MPI_ERR_COUNT"),
    "number": ("int|Count", ""),
    "bytes": ("Aint|Count", ""),
    "place": ("int|Aint", ""),
    "length": ("int", "MPI_ERR_COUNT"),
    "natural": ("int", "MPI_ERR_ARG"),
}


def full_name(name: str) -> str:
    return f"MPI{name}" if name.startswith(("X_", "I_")) else f"MPI_{name}"


def c_type(kind: str) -> str:
    """Ends in a space or a star, ready for a name."""
    word = kind.rstrip("*")
    name = word if word in ("int", "char", "void", "double") else full_name(word[0].upper() + word[1:])
    stars = kind[len(word) :]
    is_data = stars == "*" and "function" not in word
    return f"{'const ' * is_data}{name} {stars}"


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

    def kind_in(self, large: bool) -> str:
        return self.kind.split("|")[-large]

    def is_pointer(self) -> bool:
        return bool(self.direction) or self.kind in ("void", "char", "status")

    def is_object(self) -> bool:
        return self.kind in HANDLES and self.length is None


@dataclass(frozen=True)
class Function:
    chapter: str
    name: str
    implementation: str
    parameters: list[Parameter]
    result: str  # empty if it returns an error code
    flags: list[str]
    large: bool = False

    def public(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if not parameter.value]

    def is_in(self, abi: str) -> bool:
        return abi in self.flags or not {*ABIS} & {*self.flags}

    def is_extension(self) -> bool:
        return self.name.startswith("X_")

    def is_internal(self) -> bool:
        return self.name.startswith("I_")

    def is_caller(self) -> bool:
        """Whether the engine's reports name it, and give the place of its call."""
        return not (self.result or {"anonymous", "later", "tool"} & {*self.flags})


@dataclass(frozen=True)
class Constant:
    c_type: str
    name: str
    value: str  # of a handle that is an address, its number in Fortran
    exported: str  # the object at that address, or empty
    is_extension: bool

    def handle_kind(self) -> str | None:
        kind = self.c_type.removeprefix("MPI_").lower()
        return kind if kind in HANDLES else None


def rows(name: str) -> list[str]:
    text = re.sub(r"\n +", " ", (HERE / name).read_text())
    return [line for line in text.splitlines() if line and not line.startswith("#")]


def parse_parameter(word: str, own_kind: str) -> Parameter:
    if word == "...":
        return Parameter("", word)
    word = re.sub(r"^(\w+):out$", r">\1:void!", re.sub(r":in$", ":void!", word))
    match = re.fullmatch(r"(<?>?)(\w+)(?::([\w|*]+))?(?:\[(\w*)\])?([?!]?)(?:=(\S+))?", word)
    if not match:
        sys.exit(f"functions.txt: '{word}' is not a parameter")
    direction, name, kind, length, leniency, value = match.groups()
    if name == "self":
        return Parameter(own_kind, own_kind, direction, None, leniency, value or "", generic=True)
    kind = kind or (name if name in (*HANDLES, *ALIASES, "status", "ranges") else "int")
    kind, negative = ALIASES.get(kind, (kind, ""))
    return Parameter(name.lower(), kind, direction, length, leniency, value or "", negative)


def forms(function: Function) -> Iterator[Function]:
    """The blocking, nonblocking and persistent functions of a row."""
    match = re.fullmatch(r"(\w*)\(([IiR])\)(\w+)(?:\(_init(\+?)\))?", function.name)
    if not match:
        yield function
        return
    head, letter, tail, hinted = match.groups()
    request = Parameter("request", "request", ">")
    no_status = [replace(p, value="NULL") if p.kind == "status" else p for p in function.parameters]
    flags = [flag for flag in function.flags if not flag.startswith("fast_")]
    fast_forms = ["fast_forms"] * ("fast_forms" in function.flags)

    def form(name: str) -> Parameter:
        return Parameter("form", "int", value=name)

    blocking = [*function.parameters, form("BLOCKING"), replace(request, value="NULL")]
    yield replace(function, name=head + tail, parameters=blocking)
    nonblocking = [*no_status, form("NONBLOCKING"), request]
    yield replace(function, name=head + letter + tail.lower(), parameters=nonblocking, flags=flags + fast_forms)
    if hinted is not None:
        hints = [Parameter("info", "info", leniency="?")] * bool(hinted)
        parameters = [*no_status, form("PERSISTENT"), *hints, request]
        persistent = replace(function, name=f"{tail}_init", parameters=parameters, flags=[*flags, "persistent"])
        yield persistent
        if hinted:  # Open MPI 4.1 had the persistent collectives before the standard did
            yield replace(persistent, name=f"X_{persistent.name}", flags=[*persistent.flags, "openmpi"])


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
                implementation or re.sub(r"^[XI]_|\(.*?\)", "", name).lower(),
                [parse_parameter(word, kind) for word in words],
                result.strip().replace("self", kind),
                flags.split(),
            )
            for function in forms(row_function):
                yield function
                if any("|" in p.kind for p in function.parameters) and "openmpi" not in function.flags:
                    yield replace(function, name=f"{function.name}_c", large=True)


def read_constants(abi: str) -> Iterator[Constant]:
    for row in rows("constants.txt"):
        row_type, _, entries = row.removeprefix("extension ").partition(": ")
        is_extension = row.startswith("extension ")
        for name, values in (entry.split("=") for entry in entries.split()):
            exported, _, value = (values.split("|") * len(ABIS))[ABIS.index(abi)].rpartition("/")
            if value != "-":
                yield Constant(row_type, full_name(name), value, exported and f"ompi_{exported}", is_extension)


def fill(template: str, variant: str, **parts: Iterable[str]) -> str:
    """A file beside the tables. A line that starts with "A,B|" is only for those variants, and @NAME@ is a part."""
    text = re.sub(rf"(?m)^(\w+,)*{variant}(,\w+)*\| ?", "", (HERE / template).read_text())
    return re.sub(r"@(\w+)@", lambda name: "\n".join(parts[name[1]]), re.sub(r"(?m)^[\w,]+\|.*\n", "", text))


def c_definition(signature: str, statements: Iterable[str]) -> str:
    return f"{signature}\n{{\n" + "".join(f"    {statement}\n" for statement in statements) + "}\n"


def c_alias(name: str, target: str) -> str:
    """Weak, so that a profiler can replace it."""
    return f'extern __typeof__({target}) {name} __attribute__((weak, alias("{target}")));\n'
