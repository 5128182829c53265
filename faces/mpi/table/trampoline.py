"""The names that MPItrampoline looks up, on top of the standard ABI. trampoline/trampoline.h has the differences."""

from c_binding import declaration
from tables import Constant, Function, Parameter, c_definition, c_type, full_name

BY_HAND = ("Comm_split", "Finalize", "Grequest_start", "Init_thread", "Is_thread_main")  # in trampoline/


def exported(name: str) -> str:
    """MPI_Send is MPIABI_Send, and MPIX_Query_cuda_support is MPIXABI_Query_cuda_support."""
    return name.replace("_", "ABI_", 1)


def is_forwarded(function: Function) -> bool:
    """MPItrampoline has MPI 3.1 without the tool interface. Others are exported too, since the table has no dates."""
    is_by_hand = function.name in BY_HAND or function.implementation == "status_copy"  # or it is Fortran 2008's
    return not (is_by_hand or function.large or function.is_internal() or function.name.startswith("T_"))


def is_looked_up(constant: Constant) -> bool:
    """The lengths of strings and the layout of a status are compiled into MPItrampoline."""
    return not constant.is_extension and not constant.name.startswith(("MPI_T_", "MPI_MAX_", "MPI_F_"))


def outer_declaration(p: Parameter) -> str:
    return declaration(p, False).replace("MPI_Status", "struct trampoline_status")


def forwarder(function: Function) -> str:
    name, result = full_name(function.name), c_type(function.result or "int")
    parameters = [p for p in function.public() if p.kind != "..."]
    arguments, after = [], []
    for p in parameters:
        if p.kind != "status":
            arguments.append(p.name)
        elif not p.direction:
            arguments.append(f"status_to_standard({p.name}, &(MPI_Status){{0}})")
        else:
            count = "1" if p.length is None else parameters[0].name
            arguments.append(f"statuses_to_standard({p.name}, {count})")
            after.append(f"statuses_from_standard({p.name}, {count});")
    call = f"{result}returned = STANDARD({name})({', '.join(arguments)});"
    signature = f"{result}{exported(name)}({', '.join(map(outer_declaration, parameters)) or 'void'})"
    return c_definition(signature, [call, *after, "return returned;"])


def files(functions: list[Function], constants: list[Constant]) -> dict[str, str]:
    values = (f"{c.c_type} const {exported(c.name)} = {c.name};\n" for c in constants if is_looked_up(c))
    forwarders = (f"\n{forwarder(function)}" for function in functions if is_forwarded(function))
    return {"trampoline_entries.c": "".join(['#include "trampoline/trampoline.h"\n\n', *values, *forwarders])}
