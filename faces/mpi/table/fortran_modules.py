"""What Fortran programs compile against: mpif.h, the modules mpi and mpi_f08, and their twins for extensions."""

from collections.abc import Iterator

from fortran_entries import has_ierror, has_role, parameters, role, takes_descriptors
from tables import HANDLES, Constant, Function, Parameter, fill, full_name

LOGICALS = ("flag", "commute", "high", "periods", "remain_dims", "reorder", "weighted", "is_set")
TYPES = {
    "int": "integer",
    "Aint": "integer(MPI_ADDRESS_KIND)",
    "Count": "integer(MPI_COUNT_KIND)",
    "Offset": "integer(MPI_OFFSET_KIND)",
    "double": "double precision",
}
DESCRIBED, UNCHECKED = "type(*), dimension(..)", "type(*), dimension(*)"  # choice buffers


def constants_in(style: str, constants: list[Constant]) -> Iterator[str]:
    for constant in constants:
        name, is_handle = constant.name, constant.handle_kind() is not None
        if not (is_handle or constant.c_type in ("int", "MPI_Offset")) or name.startswith(("MPI_T_", "MPI_F_")):
            continue
        value = int(constant.value, 0) - name.startswith("MPI_MAX_")  # C counts a string's NUL
        if is_handle and style == "mpi_f08":
            yield f"type({constant.c_type}), parameter :: {name} = {constant.c_type}({value})"
        else:
            yield f"{'integer(8)' if constant.c_type == 'MPI_Offset' else 'integer'}, parameter :: {name} = {value}"
    in_c = {constant.name: int(constant.value) for constant in constants if constant.name.startswith("MPI_F_")}
    yield f"integer, parameter :: MPI_STATUS_SIZE = {in_c.pop('MPI_F_STATUS_SIZE')}"
    yield from (f"integer, parameter :: MPI_{name[6:]} = {index + 1}" for name, index in in_c.items())


def type_and_shape(function: Function, p: Parameter, modern: bool, c_pointer: bool) -> tuple[str, str]:
    kind, shape = p.kind_in(function.large), "" if p.length is None else "(*)"
    if role(p) == "choice" and takes_descriptors(function):
        return DESCRIBED, ""
    if c_pointer and role(p) in ("address", "detached"):
        return "type(c_ptr)", ""
    if role(p) in ("choice", "detached"):
        return UNCHECKED, ""
    if role(p) in ("opaque", "address", "weights"):
        return ("integer", "(*)") if role(p) == "weights" else (TYPES["Aint"], "")
    if "function" in kind:
        return f"procedure({full_name(kind.rstrip('*'))})" if modern else "external", ""
    if kind.startswith("char"):
        return "character(len=*)", {"char": "", "char**": "(*)", "char***": "(count, *)"}[kind]
    if kind == "ranges":
        return "integer", "(3, *)"
    if p.name == "f08_status" or (modern and kind in (*HANDLES, "status") and p.name != "f_status"):
        return f"type(MPI_{kind.capitalize()})", shape
    if kind == "status":
        return "integer", f"(MPI_STATUS_SIZE{', *' * bool(shape)})"
    is_logical = role(p) == "logical" or (p.name in LOGICALS and function.implementation != "comm_agree")
    return "logical" if is_logical else TYPES.get(kind, "integer"), shape


def dummy(function: Function, p: Parameter, modern: bool, c_pointer: bool) -> str:
    """What is written to has no intent, since it may be a sentinel, or be left as it was."""
    its_type, shape = type_and_shape(function, p, modern, c_pointer)
    is_input = "function" not in p.kind and (not p.direction or (role(p) == "opaque" and bool(p.leniency)))
    if its_type == UNCHECKED:  # which takes no other attribute
        return f"!GCC$ ATTRIBUTES NO_ARG_CHECK :: {p.name}\n      {its_type} :: {p.name}"
    outlives_call = its_type == DESCRIBED or (function.name, p.name) == ("X_Comm_iagree", "flag")
    return f"{its_type}{', intent(in)' * is_input}{', asynchronous' * outlives_call} :: {p.name}{shape}"


def interface_body(function: Function, name: str, modern: bool, c_pointer: bool, binding: str = "") -> Iterator[str]:
    names = [p.name for p in parameters(function)] + ["ierror"] * has_ierror(function)
    unit = "function" if function.result else "subroutine"
    yield f"    {unit} {name}({', '.join(names)}){binding}"
    yield "      import"
    yield from (f"      {dummy(function, p, modern, c_pointer)}" for p in parameters(function))
    if has_ierror(function):
        yield f"      integer, {'optional, ' * modern}intent(out) :: ierror"
    if function.result:
        yield f"      {TYPES[function.result]} :: {name}"
    yield f"    end {unit}"


def mpi_interfaces(functions: list[Function], prefix: str) -> Iterator[str]:
    """Generic only where they must be: a generic one would refuse an element in place of an array."""
    for function in functions:
        if function.large:
            continue
        name, has_two = prefix + full_name(function.name), has_role(function, "address")
        binding = f' bind(C, name="{name.lower()}_fts")' * takes_descriptors(function)
        yield f"  interface{f' {name}' * has_two}"
        yield from interface_body(function, name, False, False, binding)
        if has_two:
            yield from interface_body(function, f"{name}_cptr", False, True)
        yield "  end interface"


def mpi_f08_interfaces(functions: list[Function], prefix: str) -> Iterator[str]:
    """A large-count form shares its generic name, unless only a callback tells the two apart."""
    generics: dict[str, dict[tuple[str, ...], Function]] = {}
    for function in functions:
        has_callback = any("function" in p.kind for p in function.parameters)
        kinds = tuple("int" if p.kind_in(function.large) == "int" else "other" for p in parameters(function))
        name = function.name if has_callback else function.name.removesuffix("_c")
        generics.setdefault(name, {}).setdefault(kinds, function)
    for name, specifics in generics.items():
        yield f"  interface {prefix}{full_name(name)}"
        for function in specifics.values():
            suffix, binding = ("_f08ts", " bind(C)") if takes_descriptors(function) else ("_f08", "")
            yield from interface_body(function, prefix + full_name(function.name) + suffix, True, True, binding)
        yield "  end interface"


def handle_types() -> Iterator[str]:
    for name in map(str.capitalize, HANDLES):
        yield f"  type, bind(C) :: MPI_{name}\n    integer(c_int) :: MPI_VAL\n  end type"
    for operator, word in (("==", "equal"), ("/=", "unequal")):
        yield f"  interface operator({operator})"
        yield from (f"    module procedure {kind}_{word}" for kind in HANDLES)
        yield "  end interface"
        yield from (f"  private :: {kind}_{word}" for kind in HANDLES)


def comparisons() -> Iterator[str]:
    for kind in HANDLES:
        for operator, word in (("==", "equal"), ("/=", "unequal")):
            yield f"  elemental logical function {kind}_{word}(a, b)"
            yield f"    type(MPI_{kind.capitalize()}), intent(in) :: a, b"
            yield f"    {kind}_{word} = a%MPI_VAL {operator} b%MPI_VAL"
            yield "  end function"


def attribute_callbacks() -> Iterator[str]:
    """Those of each kind of object: the two abstract interfaces, and the predefined procedures."""
    for name, kind in (("Comm", "Comm"), ("Type", "Datatype"), ("Win", "Win")):
        yield fill("attribute_callbacks.f90.in", "", name=[name], kind=[kind]).rstrip()


def errhandler_callbacks() -> Iterator[str]:
    for name in ("Comm", "File", "Session", "Win"):
        yield f"    subroutine MPI_{name}_errhandler_function(owner, error_code)"
        yield f"      import\n      type(MPI_{name}) :: owner\n      integer :: error_code\n    end subroutine"


def files(functions: list[Function], constants: list[Constant]) -> dict[str, str]:
    current = [function for function in functions if "mpi1" not in function.flags]

    def declarations(style: str) -> str:
        lines = (f"      {line}" for line in constants_in(style, constants))
        return fill("declarations.f90.in", style, constants=lines)

    extensions = [prefix + full_name(f.name) for prefix in ("", "P") for f in current if f.is_extension()]
    extensions += [constant.name for constant in constants if constant.is_extension]
    modules = fill(
        "modules.f90.in",
        "",
        handles=handle_types(),
        comparisons=comparisons(),
        attribute_callbacks=attribute_callbacks(),
        errhandler_callbacks=errhandler_callbacks(),
        mpi_declarations=[declarations("mpi")],
        mpi_f08_declarations=[declarations("mpi_f08")],
        mpi_interfaces=(line for prefix in ("", "P") for line in mpi_interfaces(current, prefix)),
        mpi_f08_interfaces=(line for prefix in ("", "P") for line in mpi_f08_interfaces(current, prefix)),
        mpi_extensions=(f"  use mpi, only: {name}" for name in extensions),
        mpi_f08_extensions=(f"  use mpi_f08, only: {name}" for name in extensions),
    )
    # A line of free form has 132 characters at most, and the lists of arguments can be longer.
    lines = (line.replace(", ", ", &\n        ") if len(line) > 132 else line for line in modules.splitlines())
    return {
        "mpif.h": declarations("mpif"),
        "mpif-ext.h": fill("mpif-ext.h.in", ""),
        "modules.f90": "\n".join(lines) + "\n",
    }
